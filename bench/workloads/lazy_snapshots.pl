# Lazy snapshots: decoding a storm of DDL beside open transactions.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use Headway::Decoding;

my @metrics = ('CPU seconds', 'MB spilled', 'MB of memory');
my $tenth = 'on, a tenth of the load';

sub storm_node ($run)
{
	my $node = $run->{node} = $run->node('primary');
	$node->init(allows_streaming => 'logical');
	$node->configure(autovacuum => 'off', synchronous_commit => 'off', max_prepared_transactions => 500, shared_buffers => '128MB', max_wal_size => '4GB');
	$node->start;
	$node->query('CREATE EXTENSION pg_headway; CREATE EXTENSION dblink; CREATE ROLE reader; CREATE TABLE t (id int); CREATE PUBLICATION p FOR ALL TABLES');
	return;
}

# Makes a slot whose WAL has the "storm", beside "open" transactions of one row.
# The storm is a function of the size, and "before" another, for what precedes the slot.
sub record_storm ($run, $slot, $size, %load)
{
	my $node = $run->{node};
	my $connection = $node->connstr('postgres') =~ s/'/''/gr;

	# To a slot without two-phase decoding, a prepared transaction is an open one.
	my @others = 2 .. ($load{open} ? $load{open}->($size) : 1);
	$node->query(
		join ';',
		"CREATE SCHEMA $slot; SET search_path = $slot, public",
		$load{before} ? $load{before}->($size) : (),
		"CHECKPOINT; SELECT pg_create_logical_replication_slot('$slot', 'pgoutput')",
		"SELECT dblink_connect('open', '$connection'), dblink_exec('open', 'BEGIN; INSERT INTO t VALUES (1)')",
		map({ "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION '$_'" } @others),
		$load{storm}->($size),
		"SELECT dblink_exec('open', 'COMMIT')",
		map { "COMMIT PREPARED '$_'" } @others);
	$run->{end}{$slot} = $node->query("SELECT pg_logical_emit_message(false, '', '', true)");
	return;
}

# Decodes a slot's WAL in a new session.  With streaming, only the rows are compared.
sub decode_storm ($run, $slot, $setting, %load)
{
	my $node = $run->{node};
	my $nanoseconds = "split_part(pg_read_file('/proc/self/schedstat'), ' ', 1)::numeric";
	my ($output, $options) =
	  $load{streaming}
	  ? ("count(*) FILTER (WHERE get_byte(data, 0) = ascii('I'))", "'4', 'streaming', 'on'")
	  : ("md5(string_agg(data, ''))", "'1'");

	$node->query('SELECT headway.reset_stats(), pg_stat_reset_replication_slot(NULL)');
	my ($digest, $seconds, $kilobytes) = split /\n/, $node->query(
		"SET pg_headway.lazy_snapshots = $setting;
		SELECT $nanoseconds AS start \\gset
		SELECT $output FROM pg_logical_slot_peek_binary_changes('$slot', '$run->{end}{$slot}', NULL,
			'publication_names', 'p', 'proto_version', $options);
		SELECT ($nanoseconds - :start) / 1e9;
		SELECT substring(pg_read_file('/proc/self/status') FROM 'VmHWM:\\s*(\\d+)')");

	expect_equal('lazy snapshots ran', $node->counter('decoding', 'snapshots_deferred') > 0, $setting eq 'on');
	expect_equal('the decoded output', $digest, $run->{digests}{$slot} //= $digest);
	return {
		'CPU seconds' => $seconds,
		'MB spilled' => $node->query("SELECT spill_bytes / 1e6 FROM pg_stat_replication_slots WHERE slot_name = '$slot'"),
		'MB of memory' => $kilobytes / 1024
	};
}

# Compares off with on, and on with a tenth of the load.
sub storm_workload ($name, $title, $size, %load)
{
	return workload(
		name => $name,
		title => $title,
		disk => {},
		demo => $load{demo},
		lower_is_better => 1,
		metrics => \@metrics,
		variants => [ qw(off on), $tenth ],
		no_gains => [$tenth],
		targets => [
			{ variant => 'on', over => 'off', at_least => $load{gain} // 1 },
			{ variant => 'on', over => $tenth, metric => 'CPU seconds', at_most => 15 }
		],
		setup => sub ($run) {
			storm_node($run);
			record_storm($run, 'tenth', $size / 10, %load) unless $run->is_demo;
			record_storm($run, 'whole', $size, %load);
		},
		measure => sub ($run, $variant) { decode_storm($run, $variant eq $tenth ? ('tenth', 'on') : ('whole', $variant), %load) },
		check => sub ($run) { decode_storm($run, 'whole', 'on', %load) });
}

# A storm that repeats those statements, each in its own transaction.
sub repeating (@statements)
{
	return sub ($size) { each_number($size, @statements) };
}

my @pair = ('CREATE TABLE passing%s (id int)', 'DROP TABLE passing%s');
my ($create, $write) = ('CREATE TABLE kept%s (id int)', 'INSERT INTO kept%s VALUES (1)');
my $temporary = 'CREATE TEMP TABLE scratch%s (id serial PRIMARY KEY, a text, b text, c int) ON COMMIT DROP';

storm_workload('pairs', '10,000 CREATE and DROP pairs beside a one-row transaction', 10_000, storm => repeating(@pair), gain => 9, demo => 1);
storm_workload(
	'writing', '10,000 pairs, with a write after each', 10_000,
	storm => repeating(@pair, "SELECT dblink_exec('open', 'INSERT INTO t VALUES (2)')"),
	gain => 9);
storm_workload(
	'vacuums', '4,000 runs of VACUUM ANALYZE', 4000,
	before => sub ($size) { 'CREATE TABLE analyzed AS SELECT 1 AS id' },
	storm => sub ($size) { 'VACUUM ANALYZE analyzed;' x $size });
storm_workload(
	'tables', '4,000 tables that are written and stay, with a temporary table beside each', 4000,
	storm => repeating($create, $write, 'CREATE TEMP TABLE scratch%s (id int) ON COMMIT DROP'));
storm_workload(
	'schemas', '3,000 schemas, each with a table that is written', 3000,
	storm => sub ($size) {
		each_number($size, "CREATE SCHEMA s${size}_%1\$s; CREATE TABLE s${size}_%1\$s.kept (id int)", "INSERT INTO s${size}_%s.kept VALUES (1)");
	});
storm_workload(
	'grants', 'a GRANT on each of 4,000 tables that have been written', 4000,
	before => repeating($create),
	storm => sub ($size) { join ';', map { each_number($size, $_) } $write, 'GRANT SELECT ON kept%s TO reader' });
storm_workload(
	'truncates', '4,000 TRUNCATEs of one table, with a write after each', 4000,
	before => sub ($size) { 'CREATE TABLE staging (id int PRIMARY KEY)' },
	storm => repeating('TRUNCATE staging', 'INSERT INTO staging VALUES (1)'));
storm_workload(
	'streaming', 'with streaming: 5 open transactions, 3,000 temporary tables, then writes to 3,000 tables', 3000,
	streaming => 1,
	open => sub ($size) { 5 },
	before => repeating($create),
	storm => sub ($size) { join ';', map { each_number($size, $_) } $temporary, $write });
storm_workload('idle', '500 pairs beside 500 idle transactions', 500, open => sub ($size) { $size }, storm => repeating(@pair));

my @growth_sizes = (1000, 3000, 10_000);
workload(
	name => 'growth',
	title => 'from 1,000 to 10,000 pairs',
	disk => 'real',
	rounds => 1,
	no_gains => 1,
	metrics => \@metrics,
	variants => [ map { ("off $_", "on $_") } @growth_sizes ],
	setup => sub ($run) {
		storm_node($run);
		record_storm($run, "storm$_", $_, storm => repeating(@pair)) for @growth_sizes;
	},
	measure => sub ($run, $variant) {
		my ($setting, $pairs) = split ' ', $variant;
		my $result = decode_storm($run, "storm$pairs", $setting);
		for my $metric (@metrics)
		{
			push $run->{series}{$metric}{$setting}->@*, [ 2 * $pairs, $result->{$metric} ];
			$run->chart(lc $metric =~ s/.* //r, x => 'catalog commits', y => $metric, log => $metric eq 'CPU seconds', series => $run->{series}{$metric});
		}
		return $result;
	});

1;
