# The Prometheus queries run as a monitor, and the alerts name their metrics.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use PostgreSQL::Test::Utils;
use Test::More;

my $cluster = Headway::AllFeatures->new;
my ($primary, undef, $subscriber) = my @nodes = $cluster->nodes;
$_->query('CREATE ROLE exporter IN ROLE pg_monitor') for $primary, $subscriber;
$cluster->ledger->start($primary);
$cluster->every_feature_runs('to be monitored');
$cluster->ledger->stop;

my (%metrics, %query_of);
my $queries = slurp_file('monitoring/queries.yml');
while ($queries =~ /^(\w+):\n  query: (.*)\n  metrics:\n((?:    - .*\n)+)/mg)
{
	my ($name, $query, $list) = ($1, $2, $3);
	my @columns = $list =~ /- (\w+):/g;
	my @answers = map { [ split /\n/, $_->query("SET ROLE exporter;\n\\pset tuples_only off\n\\pset footer off\n$query") ] } @nodes;
	is($answers[0][0], join('|', @columns), "$name has the columns that it declares");
	ok((grep { @$_ > 1 } @answers), 'and rows on some node');
	$metrics{"${name}_$_"} = 1 for $list =~ /- (\w+): \{usage: (?!LABEL)/g;
	$query_of{$name} = $query;
}
is(scalar keys %query_of, scalar(() = $queries =~ /^  query:/mg), 'the whole file was read');

my $collector = slurp_file('monitoring/pg_headway.collector.yml');
is_deeply({ $collector =~ /query_name: (\w+)\n +query: (.*)/g }, \%query_of, "sql_exporter's collector has the same queries");
is_deeply([ sort $collector =~ /metric_name: (\w+)/g ], [ sort keys %metrics ], 'and the same metrics');

# Counters that were released without the suffix keep their names.
my %released = map { ("headway_$_" => 1) } qw(
  early_send_commits early_send_standby_wait_seconds early_send_wait_saved_seconds
  wal_sender_early_bytes wal_sender_buffer_read_bytes wal_sender_file_read_bytes
  wal_receiver_early_bytes wal_receiver_bytes_discarded
  double_writes_pages_written double_writes_log_bytes double_writes_log_trims
  double_writes_staging_waits double_writes_wal_bytes_saved
  decoding_snapshots_deferred decoding_bytes_avoided decoding_eager_bytes decoding_messages_sent decoding_sends
  apply_inline_transactions apply_parallel_transactions apply_retries apply_serial_transactions);
is_deeply([ sort grep { !/_total\z/ } $collector =~ /metric_name: (\w+), type: counter/g ],
	[ sort keys %released ], 'every other counter ends in _total');

# An exporter fails its whole scrape for a repeated series, or a label that is not UTF-8.
$cluster->subscribe_under_awkward_names;
my $labels = join ', ', ($queries =~ /^headway_apply:\n((?: .*\n)+)/m)[0] =~ /- (\w+): \{usage: LABEL/g;
is($subscriber->query("SET ROLE exporter; SELECT count(DISTINCT ($labels)) FROM ($query_of{headway_apply}) series"),
	5, 'each subscription has labels of its own');
is( $subscriber->query("SET ROLE exporter; SELECT subname FROM ($query_of{headway_apply}) series WHERE subname LIKE 'caf%' ORDER BY 1"),
	qq{caf\\351 "\\\\x\ncaf\xc3\xa9 "\\x}, 'a name is escaped if its database is not in UTF-8');

my @used = map { /(headway_\w+)/g } slurp_file('monitoring/alerts.yml') =~ /expr: (.*)/g;
cmp_ok(scalar @used, '>', 0, 'there are alerts');
is_deeply([ grep { !$metrics{$_} } @used ], [], 'on metrics that exist');

# The primary does not know of a standby that reads its archive.
my $archiver = Headway::Node->new('archiver');
$archiver->init(allows_streaming => 1, has_archiving => 1);
$archiver->configure('pg_headway.torn_page_protection' => 'double_writes');
$archiver->start;
$archiver->query('CREATE ROLE exporter IN ROLE pg_monitor');
$archiver->backup('base');
$archiver->wait_until('SHOW full_page_writes', 'off');
$archiver->query('CHECKPOINT; CREATE TABLE marker (); SELECT pg_switch_wal()');
is($archiver->query("SET ROLE exporter; $query_of{headway_recovery}"), 0, 'a primary is no unprotected standby');
for my $stock (0, 1)
{
	my $reader = Headway::Node->new("reader_$stock", stock => $stock);
	$reader->init_from_backup($archiver, 'base', has_restoring => 1);
	$reader->start;
	$reader->wait_until("SELECT to_regclass('marker') IS NOT NULL");
	is($reader->query("CHECKPOINT; SET ROLE exporter; $query_of{headway_recovery}"),
		$stock, 'a standby that reads the archive is ' . ($stock ? 'unprotected on stock' : 'protected by pg_headway'));

	# postgres_exporter and repmgr take equal positions for no lag, even when the archive has stopped.
	is($reader->query('SELECT pg_last_wal_receive_lsn() IS NULL, pg_last_xact_replay_timestamp() < now()'),
		't|t', 'and shows its lag, because it reports no received position');
}

done_testing();
