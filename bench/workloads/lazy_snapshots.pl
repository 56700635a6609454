# Lazy snapshots: decoding a storm of DDL beside open transactions.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;

my @metrics = ('seconds', 'MB spilled', 'MB of memory');

sub storm_node ($run)
{
	my $node = $run->{node} = $run->node('primary');
	$node->init(allows_streaming => 'logical');
	$node->configure(autovacuum => 'off', synchronous_commit => 'off', max_connections => 70, max_wal_size => '4GB');
	$node->start;
	$node->query('CREATE EXTENSION pg_headway; CREATE EXTENSION dblink; CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t');
	return;
}

# Makes a slot whose WAL has the storm, beside "open" transactions of one row.
sub record_storm ($run, $slot, %storm)
{
	my $node = $run->{node};
	my $connection = $node->connstr('postgres') =~ s/'/''/gr;
	my @open = map { "open$_" } 1 .. $storm{open} // 1;
	my $write = $storm{writes} ? "PERFORM dblink_exec('open1', 'INSERT INTO t VALUES (2)');" : '';
	my $storm = $storm{vacuums} ? 'VACUUM ANALYZE analyzed;' x $storm{vacuums} : qq{
		DO \$\$ BEGIN FOR i IN 1..$storm{pairs} LOOP
			EXECUTE format('CREATE TABLE %s_%s (id int)', '$slot', i); COMMIT;
			EXECUTE format('DROP TABLE %s_%s', '$slot', i); COMMIT; $write
		END LOOP; END \$\$;};

	$node->query(
		"CREATE TABLE IF NOT EXISTS analyzed AS SELECT 1 AS id; VACUUM; CHECKPOINT;
		SELECT pg_create_logical_replication_slot('$slot', 'pgoutput');"
		  . join('', map { "SELECT dblink_connect('$_', '$connection'), dblink_exec('$_', 'BEGIN; INSERT INTO t VALUES (1)');" } @open)
		  . $storm
		  . join('', map { "SELECT dblink_exec('$_', 'COMMIT');" } @open));
	$run->{end}{$slot} = $node->query("SELECT pg_logical_emit_message(false, '', '', true)");
	return;
}

sub decode_storm ($run, $slot, $setting)
{
	my $node = $run->{node};
	$node->query('SELECT headway.reset_stats(), pg_stat_reset_replication_slot(NULL)');
	my ($digest, $seconds, $kilobytes) = split /\n/, $node->query(
		"SET pg_headway.lazy_snapshots = $setting;
		SELECT clock_timestamp() AS start \\gset
		SELECT md5(string_agg(data, '')) FROM pg_logical_slot_peek_binary_changes('$slot', '$run->{end}{$slot}', NULL,
			'proto_version', '1', 'publication_names', 'p');
		SELECT extract(epoch FROM clock_timestamp() - :'start');
		SELECT substring(pg_read_file('/proc/self/status') FROM 'VmHWM:\\s*(\\d+)')");

	expect_equal('lazy snapshots ran', $node->counter('decoding', 'snapshots_deferred') > 0, $setting eq 'on');
	push $run->{digests}{$slot}->@*, $digest;
	return {
		seconds => $seconds,
		'MB spilled' => $node->query("SELECT spill_bytes / 1e6 FROM pg_stat_replication_slots WHERE slot_name = '$slot'"),
		'MB of memory' => $kilobytes / 1024
	};
}

sub outputs_agree ($run)
{
	for my $digests (values $run->{digests}->%*)
	{
		expect_equal('the decoded output', $_, $digests->[0]) for @$digests;
	}
	return;
}

sub storm_workload ($name, $title, $target, %storm)
{
	return workload(
		name => $name,
		title => $title,
		disk => {},
		demo => $storm{demo},
		lower_is_better => 1,
		metrics => \@metrics,
		variants => [qw(off on)],
		targets => $target && [ { variant => 'on', over => 'off', at_least => $target } ],
		setup => sub ($run) { storm_node($run); record_storm($run, 'storm', %storm) },
		measure => sub ($run, $variant) { decode_storm($run, 'storm', $variant) },
		check => \&outputs_agree);
}

storm_workload('pairs', '10,000 CREATE and DROP pairs beside a one-row transaction', 9, pairs => 10_000, demo => 1);
storm_workload('writing', '10,000 pairs, with a write after each', 9, pairs => 10_000, writes => 1);
storm_workload('vacuums', '10,000 runs of VACUUM ANALYZE beside a one-row transaction', undef, vacuums => 10_000);
storm_workload('idle', '1,500 pairs beside 50 idle transactions', undef, pairs => 1500, open => 50);

workload(
	name => 'growth',
	title => 'from 3,000 to 100,000 pairs (stock would spill 80 GB there)',
	disk => 'real',
	no_gains => 1,
	lower_is_better => 1,
	metrics => \@metrics,
	variants => [ (map { ("off $_", "on $_") } 3000, 10_000, 30_000), 'on 100000' ],
	targets => [
		{ variant => 'on 30000', over => 'off 30000', at_least => 40 },
		{ variant => 'on 100000', over => 'on 10000', metric => 'seconds', at_most => 12 }
	],
	setup => sub ($run) {
		storm_node($run);
		record_storm($run, "storm$_", pairs => $_) for 3000, 10_000, 30_000, 100_000;
	},
	measure => sub ($run, $variant) {
		my ($setting, $pairs) = split ' ', $variant;
		my $result = $run->{last}{$setting}{$pairs} = decode_storm($run, "storm$pairs", $setting);
		for my $metric (@metrics)
		{
			my %series = map {
				my $points = $run->{last}{$_};
				$_ => [ map { [ 2 * $_, $points->{$_}{$metric} ] } sort { $a <=> $b } keys %$points ]
			} keys $run->{last}->%*;
			$run->chart(lc $metric =~ s/.* //r, x => 'catalog commits', y => $metric, log => $metric eq 'seconds', series => \%series);
		}
		return $result;
	},
	check => \&outputs_agree);

1;
