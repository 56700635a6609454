# headway.status in each state in which a setting of decoding is on, and does less than it could.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use Headway::Decoding::Client;
use Test::More;

my @features = qw(lazy_snapshots batch_decoded_output skip_unpublished_changes);
my $node = decoding_node('primary');
$node->configure(fsync => 'off', synchronous_commit => 'local', map { ("pg_headway.$_" => 'on') } @features);
$node->start;
$node->query('CREATE EXTENSION pg_headway; CREATE PUBLICATION everything');

sub status ($feature, $server = $node)
{
	return $server->query("SELECT active, detail FROM headway.status WHERE feature = '$feature'");
}

sub all_are ($pattern, $name, $server = $node)
{
	like(status($_, $server), $pattern, "$_: $name") for @features;
	return;
}

$node->query("SELECT pg_create_logical_replication_slot('pgoutput', 'pgoutput')");
all_are(qr/^t\|$/, 'a new slot needs no detail');

decode($node, { slot => 'pgoutput' });
like(status('batch_decoded_output'), qr/^t\|.* SQL function.*: pgoutput\.$/, 'a slot that is polled by SQL is named');

my $client = Headway::Decoding::Client->new($node, slot => 'pgoutput');
$client->walsender;
all_are(qr/^t\|$/, 'nor does a walsender');

$node->set(synchronous_standby_names => '*');
$node->wait_until('SELECT sync_priority FROM pg_stat_replication', 1);
like(status('batch_decoded_output'), qr/^t\|.*"synchronous_standby_names".*: pgoutput\.$/, 'one that takes no naps is named');
$node->set(synchronous_standby_names => '');
$client->stop;

for my $feature (@features)
{
	$client = Headway::Decoding::Client->new($node, slot => 'pgoutput', connect => "options='-c pg_headway.$feature=off'");
	$client->walsender;
	is( $node->query(q{SELECT feature FROM headway.status WHERE detail ~ 'has the setting off: pgoutput\.$'}),
		$feature, "so is one that has $feature off");
	$client->stop;
}
all_are(qr/^t\|$/, 'until it ends');

$node->set('pg_headway.lazy_snapshots' => 'off');
$client = Headway::Decoding::Client->new($node, slot => 'pgoutput');
$client->walsender;
$node->set('pg_headway.lazy_snapshots' => 'on');
$node->wait_until("SELECT active AND detail IS NULL FROM headway.status WHERE feature = 'lazy_snapshots'");
pass('or until a reload turns the setting on');
$client->stop;

$node->query(
	"SELECT pg_create_logical_replication_slot('known', 'test_decoding'), pg_create_logical_replication_slot('unknown', 'catalog_probe'),
		pg_create_logical_replication_slot('two_phase', 'pgoutput', twophase => true)");
like(status('skip_unpublished_changes'), qr/^t\|.*do not use pgoutput.*: known, unknown\.$/, 'the filter names the slots of other plugins');
like(
	status('lazy_snapshots'),
	qr/^t\|[^:]*plugin that is not known[^:]*: unknown\. [^:]*two phases[^:]*: two_phase\.$/,
	'lazy snapshots name those of unknown plugins, and of two-phase decoding');

$node->query("SELECT pg_create_physical_replication_slot('successor')");
my $successor = $node->new_standby('successor');
$successor->configure(primary_slot_name => 'successor', hot_standby_feedback => 'on', primary_conninfo => $node->connstr('postgres'));
$successor->start;
$node->wait_until("SELECT xmin IS NOT NULL FROM pg_replication_slots WHERE slot_name = 'successor'");
$node->query("SELECT pg_create_logical_replication_slot('synced', 'pgoutput', failover => true)");
$node->wait_for_catchup($successor);
$successor->query('SELECT pg_sync_replication_slots()');
$node->query("SELECT pg_logical_emit_message(true, 'onward', '')");
$node->query("SELECT pg_replication_slot_advance('synced', pg_current_wal_lsn())");
$node->wait_for_catchup($successor);
$successor->query('SELECT pg_sync_replication_slots()');
is(status('batch_decoded_output', $successor), 't|', 'a slot that a standby synchronizes needs no detail');
$successor->stop;
$node->wait_until('SELECT NOT bool_or(active) FROM pg_replication_slots');
$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');

$node->configure(wal_level => 'replica');
$node->restart;
all_are(qr/^f\|.*Set "wal_level" to "logical" and restart/, 'no logical WAL');

my $standby = $node->new_standby('standby');
$standby->configure(wal_level => 'logical');
$standby->start;
all_are(qr/^f\|.*"logical" on the primary/, 'none from the primary', $standby);
$standby->stop;

$node->configure(wal_level => 'logical', max_wal_senders => 0);
$node->restart;
like(status('batch_decoded_output'), qr/^f\|.*Raise "max_wal_senders"/, 'no walsenders');
is(status('lazy_snapshots'), 't|', 'which the SQL functions do not need');

$node->configure(max_replication_slots => 0);
$node->restart;
all_are(qr/^f\|.*Raise "max_replication_slots"/, 'no slots');

done_testing();
