# pg_failover_slots copies a subscriber's slot to the standby of a primary that has every
# feature on, and holds its stream back.  After a failover the subscriber has each commit once.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Node;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my %settings = (
	shared_preload_libraries => 'pg_headway, pg_failover_slots',
	hot_standby_feedback => 'on',
	autovacuum => 'off',
	'pg_failover_slots.worker_nap_time' => 1000);

my $primary = Headway::Node->new('primary', disk => { power_cuts => 1, sync_ms => 1 });
$primary->init(allows_streaming => 'logical');
$primary->append_conf('postgresql.conf', slurp_file('t/all_features.conf'));
$primary->configure(%settings);
$primary->start;
$primary->create_extension;
my $ledger = Headway::Ledger->new($primary);
$primary->query("CREATE TABLE held (id int); CREATE PUBLICATION everything FOR ALL TABLES;
	SELECT pg_create_physical_replication_slot('standby', true)");

my $standby = $primary->new_standby('standby');
$standby->configure(%settings, primary_slot_name => 'standby');
$standby->start;
$primary->set(synchronous_standby_names => 'standby');

my $subscriber = Headway::Node->new('subscriber');
$subscriber->init;
$subscriber->configure('pg_headway.apply_workers' => 2);
$subscriber->start;
$ledger->create_tables($subscriber);
$subscriber->query('CREATE TABLE held (id int)');
$subscriber->subscribe($primary, 'everything');

# Its own hold works within a batch, with ours out of the way.
$primary->set('pg_headway.hold_async_senders' => 'off', 'pg_failover_slots.standby_slot_names' => 'standby');
$standby->stop;
$primary->query('SET synchronous_commit = local; INSERT INTO held VALUES (1)');
$primary->wait_until("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE application_name = 'subscriber'");
is($subscriber->query('SELECT count(*) FROM held'), 0, 'standby_slot_names holds a commit that the standby lacks');
$standby->start;
$subscriber->wait_until('SELECT count(*) = 1 FROM held');
$primary->set('pg_headway.hold_async_senders' => 'on', 'pg_failover_slots.standby_slot_names' => '');

# A copy lacks the slot's snapshot.  If a transaction was open at its restart position, the new
# primary skips commits, on stock too.  So the last copy is made while the load pauses.
$ledger->start($primary);
$ledger->wait_for_commits(500);
$ledger->stop;
$ledger->wait_until_settled($primary);
my $position = $primary->lsn('insert');
wait_for(
	'the copy of the slot',
	sub {
		$primary->query('SELECT pg_log_standby_snapshot(); INSERT INTO held VALUES (2)');
		$standby->query("SELECT NOT active AND restart_lsn >= '$position' FROM pg_replication_slots WHERE slot_name = 'subscriber'") eq 't';
	});
$standby->set('pg_failover_slots.synchronize_slot_names' => '');

$ledger->start($primary);
$ledger->wait_for_commits(500);
cmp_ok($primary->counter(@$_), '>', 0, "$_->[1] counts") for [qw(wal_senders early_bytes)], [ 'decoding', 'messages_sent - sends' ];
$primary->power_cut;
$ledger->stop;

$standby->promote;
$subscriber->query("ALTER SUBSCRIPTION subscriber CONNECTION '" . ($standby->connstr('postgres') =~ s/'/''/gr) . "'");
$ledger->start($standby);
$ledger->wait_for_commits(500);
$ledger->stop;
$ledger->wait_until_settled($standby);
$standby->wait_for_catchup('subscriber');
my @tables = qw(ledger_accounts ledger_entries held);
is($ledger->problems($subscriber), '', 'the subscriber has every commit after the failover');
is($subscriber->contents(@tables), $standby->contents(@tables), 'and equals the new primary');

done_testing();
