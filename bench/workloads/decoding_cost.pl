# What a slot costs the server: large transactions, polling by SQL, and quiet slots.
use v5.36;
use warnings FATAL => 'all';

use Digest::MD5 qw(md5_hex);
use Headway::Bench;
use Headway::Decoding;
use Headway::Decoding::Client;
use List::Util qw(sum);
use PostgreSQL::Test::Utils ();

sub new_decoding_server ($run)
{
	my $node = $run->{publisher} = $run->node('publisher');
	$node->init(allows_streaming => 'logical');
	$node->configure(
		autovacuum => 'off', shared_buffers => '128MB', max_wal_size => '4GB', checkpoint_timeout => '1h',
		max_wal_senders => 30, max_replication_slots => 30, max_prepared_transactions => 1);
	$node->configure("pg_headway.$_" => 'on') for qw(lazy_snapshots batch_decoded_output skip_unpublished_changes);
	$node->start;
	$node->query(
		'CREATE EXTENSION pg_headway; CREATE TABLE t (id int, body text STORAGE EXTERNAL); CREATE TABLE unpublished (LIKE t INCLUDING ALL);
		CREATE PUBLICATION everything FOR TABLE t');
	return $node;
}

sub switch_build ($run, $variant)
{
	my $node = $run->{publisher};
	$node->stop;
	$node->use_stock($variant eq 'stock');
	$node->start;
	return $node;
}

sub decode_transaction ($run, $variant, %load)
{
	my $node = switch_build($run, $variant);
	$node->query("SELECT pg_copy_logical_replication_slot('start', 'drained')");
	my $client = Headway::Decoding::Client->new($node, slot => 'drained', plugin => 'pgoutput');
	my $walsender = $client->walsender;
	$client->wait_to_receive(qr/last\nC.{25}\n\z/s);

	my %result = (
		'CPU seconds' => process_cpu_seconds($walsender),
		'MB of memory' => peak_megabytes($walsender),
		'MB spilled' => $node->query("SELECT spill_bytes / 1e6 FROM pg_stat_replication_slots WHERE slot_name = 'drained'"));
	my $digest = md5_hex($client->stop);
	expect_equal('the decoded output', $digest, $run->{digest} //= $digest);
	expect_equal('changes were skipped', $node->counter('decoding', 'changes_skipped') > 0, !!$load{skips}) if $variant eq 'on';
	$node->query("SELECT pg_drop_replication_slot('drained')");
	return \%result;
}

sub transaction_workload ($name, $title, $target, $sql, %load)
{
	return workload(
		name => $name,
		title => "one transaction to pg_recvlogical: $title",
		disk => 'real',
		lower_is_better => 1,
		metrics => [ 'CPU seconds', 'MB spilled', 'MB of memory' ],
		variants => [qw(stock on)],
		targets => [ { variant => 'on', over => 'stock', at_least => $target } ],
		setup => sub ($run) {
			new_decoding_server($run)->query(($load{before} // '') . ";SELECT pg_create_logical_replication_slot('start', 'pgoutput');
				BEGIN; $sql; INSERT INTO t VALUES (0, 'last'); COMMIT");
		},
		measure => sub ($run, $variant) { decode_transaction($run, $variant, %load) });
}

sub inserting ($table, $count, $body = 'md5(i::text)')
{
	return "INSERT INTO $table SELECT i, $body FROM generate_series(1, $count) i";
}

transaction_workload('published', 'a million rows', 6, inserting('t', 1_000_000));
transaction_workload('unpublished', 'a million rows that are not published', 12, inserting('unpublished', 1_000_000), skips => 1);
transaction_workload('rewrite', 'a rewrite of a million published rows', 12, 'ALTER TABLE t ALTER id TYPE bigint', before => inserting('t', 1_000_000), skips => 1);
transaction_workload('savepoints', '100,000 rows of 1 kB, each in a savepoint', 2,
	"DO \$\$BEGIN FOR i IN 1..100000 LOOP BEGIN INSERT INTO t VALUES (i, repeat('x', 1000)); EXCEPTION WHEN unique_violation THEN END; END LOOP; END\$\$");
transaction_workload('toast', '2,000 rows of 100 kB', 1, inserting('t', 2000, 'repeat(md5(i::text), 3125)'));
transaction_workload('wide', 'an update of 3,000 rows of 64 kB, with REPLICA IDENTITY FULL', 1, 'UPDATE t SET id = -id',
	before => 'ALTER TABLE t REPLICA IDENTITY FULL;' . inserting('t', 3000, 'repeat(md5(i::text), 2000)'));
transaction_workload('fits', '100,000 rows, which fit in memory', 1, inserting('t', 100_000));

# The slot cannot restart after the open transaction's first row, so each poll reads all WAL since.
my $poll = "SELECT count(*) FROM pg_logical_slot_get_binary_changes('polled', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything');";
workload(
	name => 'polling',
	title => '20 polls by SQL, beside a transaction that has been open for 30,000 others',
	disk => {},
	lower_is_better => 1,
	metrics => ['CPU seconds'],
	variants => [qw(stock on)],
	targets => [ { variant => 'on', over => 'stock', at_least => 1 } ],
	setup => sub ($run) {
		new_decoding_server($run)->query(
			"SELECT pg_create_logical_replication_slot('polled', 'pgoutput'); BEGIN; INSERT INTO t VALUES (0); PREPARE TRANSACTION 'open';
			SET synchronous_commit = off;" . each_number(30_000, "INSERT INTO t VALUES (%s, 'x'), (0, 'y')") . "; CHECKPOINT; $poll CHECKPOINT");
	},
	measure => sub ($run, $variant) {
		my $used = "SELECT split_part(pg_read_file('/proc/self/schedstat'), ' ', 1);";
		my @lines = split /\n/, switch_build($run, $variant)->query($used . "INSERT INTO t VALUES (1); $poll" x 20 . $used);
		expect_equal('the messages of a poll', $_, 4) for @lines[ 1 .. 20 ];
		return { 'CPU seconds' => ($lines[-1] - $lines[0]) / 1e9 };
	});

my ($databases, $commits) = (24, 1000);
workload(
	name => 'quiet',
	title => "$databases slots in as many databases, of which one commits every 2 ms",
	disk => {},
	lower_is_better => 1,
	metrics => [ 'quiet us each', 'busy us each' ],
	variants => [qw(stock on)],
	targets => [ { variant => 'on', over => 'stock', at_least => 3 } ],
	setup => sub ($run) {
		my $node = new_decoding_server($run);
		$node->query(join '', map { "CREATE DATABASE d$_ TEMPLATE postgres;" } 1 .. $databases);
		$node->safe_psql("d$_", "SELECT pg_create_logical_replication_slot('d$_', 'pgoutput')") for 1 .. $databases;
		$run->{script} = PostgreSQL::Test::Utils::tempdir() . '/insert.sql';
		PostgreSQL::Test::Utils::append_to_file($run->{script}, "INSERT INTO t VALUES (1);\n\\sleep 2 ms\n");
	},
	measure => sub ($run, $variant) {
		my $node = switch_build($run, $variant);
		my @clients = map { Headway::Decoding::Client->new($node, slot => "d$_", plugin => 'pgoutput', connect => "dbname=d$_") } 1 .. $databases;
		my @walsenders = map { $_->walsender } @clients;
		my @before = map { process_cpu_seconds($_) } @walsenders;
		PostgreSQL::Test::Utils::system_or_bail(qw(pgbench --no-vacuum), "--file=$run->{script}", "--transactions=$commits", $node->connstr('d1'));
		my ($busy, @quiet) = map { (process_cpu_seconds($_) - shift @before) * 1e6 / $commits } @walsenders;
		expect_equal('there were naps', $node->counter('decoding', 'naps') > 0, 1) if $variant eq 'on';
		$_->stop for @clients;
		return { 'quiet us each' => sum(@quiet), 'busy us each' => $busy };
	});

# The subscriber is not synchronous, so its walsender naps between its database's commits.
workload(
	name => 'nap_latency',
	title => 'from an insert to its arrival at a subscriber that is caught up, while another database commits every 2 ms',
	disk => {},
	lower_is_better => 1,
	metrics => [ 'median ms', 'p99 ms' ],
	variants => [qw(stock on)],
	targets => [ { variant => 'on', over => 'stock', at_least => 1 } ],
	setup => sub ($run) {
		my ($node, $subscriber) = (new_decoding_server($run), $run->{subscriber} = $run->node('subscriber'));
		$node->query('CREATE EXTENSION dblink; ALTER TABLE t ADD made timestamptz DEFAULT clock_timestamp(); CREATE DATABASE busy TEMPLATE postgres');
		$subscriber->init;
		$subscriber->configure(wal_retrieve_retry_interval => '100ms');
		$subscriber->start;
		$subscriber->query('CREATE TABLE t (id int, body text, made timestamptz, arrived timestamptz DEFAULT clock_timestamp())');
		$subscriber->subscribe($node, 'everything');
	},
	measure => sub ($run, $variant) {
		my ($node, $subscriber, $rows) = (switch_build($run, $variant), $run->{subscriber}, 200);
		$subscriber->query('TRUNCATE t');
		$node->wait_until('SELECT state FROM pg_stat_replication', 'streaming');
		$node->query("SELECT dblink_connect(\$c\$" . $node->connstr('busy') . '$c$);'
			  . each_number($rows, ("SELECT dblink_exec('INSERT INTO t VALUES (1)'), pg_sleep(0.002)") x 10, 'INSERT INTO t VALUES (%s)'));
		$subscriber->wait_until('SELECT count(*) FROM t', $rows);
		expect_equal('there were naps', $node->counter('decoding', 'naps') > 0, 1) if $variant eq 'on';
		return { map { $_->[0] => $subscriber->query("SELECT extract(epoch FROM percentile_disc($_->[1]) WITHIN GROUP (ORDER BY arrived - made)) * 1000 FROM t") }
			  [ 'median ms', 0.5 ], [ 'p99 ms', 0.99 ] };
	});

1;
