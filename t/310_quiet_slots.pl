# With batched output, a walsender sleeps through other databases' commits, and
# through no commit of its own.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use Headway::Decoding::Client;
use PostgreSQL::Test::Utils;
use Test::More;

my $setting = 'pg_headway.batch_decoded_output';
my $node = decoding_node('primary');
$node->configure(fsync => 'off', $setting => 'on');
$node->start;
$node->query("CREATE EXTENSION pg_headway; CREATE EXTENSION dblink; CREATE TABLE t (id int); CREATE DATABASE busy;
	SELECT pg_create_logical_replication_slot('test_decoding', 'test_decoding')");
$node->safe_psql('busy', 'CREATE TABLE t (id int)');

sub trickle ($count, $pause = 0.002)
{
	return "DO \$\$BEGIN FOR i IN 1..$count LOOP INSERT INTO t VALUES (i); COMMIT; PERFORM pg_sleep($pause); END LOOP; END\$\$";
}

sub wakeups_during ($client, $database, $sql)
{
	my $status = '/proc/' . $client->walsender . '/status';
	my $sleeps = sub { (slurp_file($status) =~ /^voluntary_ctxt_switches:\s*(\d+)/m)[0] };
	my $before = $sleeps->();
	$node->safe_psql($database, $sql);
	return $sleeps->() - $before;
}

# 15 times, runs each statement on the primary once the walsender of that server naps.
# Returns how often it typically took to look, 1 ms apart, until the last was sent.
sub looks_until_sent ($server, @statements)
{
	my $round = join ';',
	  map({ ("SELECT dblink_exec('busy', \$q\$" . trickle(12) . '$q$)', "SELECT dblink_exec('postgres', \$q\$$_\$q\$)") } @statements),
	  "SELECT looks_until(lsn) FROM dblink('postgres', 'SELECT pg_current_wal_flush_lsn()') AS primary_has (lsn pg_lsn);";
	my $connect = join '', map { "SELECT dblink_connect('$_', \$q\$" . $node->connstr($_) . '$q$);' } qw(busy postgres);
	return (sort { $a <=> $b } $server->query($connect . $round x 15) =~ /^(\d+)$/mg)[7];
}

$node->query(
	q{CREATE FUNCTION looks_until(goal pg_lsn) RETURNS int LANGUAGE plpgsql AS $$BEGIN
		FOR looks IN 1..100000 LOOP
			IF (SELECT sent_lsn >= goal FROM pg_stat_replication) THEN RETURN looks; END IF;
			PERFORM pg_sleep(0.001);
		END LOOP;
	END$$});

sub own_records_end_a_nap ($server)
{
	for my $case (
		[ 'a commit', 'INSERT INTO t VALUES (1)' ],
		[ 'a message', "DO 'BEGIN PERFORM pg_logical_emit_message(false, ''m'', '''', true); END'" ],
		[ 'the commit of earlier rows', 'BEGIN; INSERT INTO t VALUES (1)', 'COMMIT' ],
		[ 'COMMIT PREPARED', "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'g'", "COMMIT PREPARED 'g'" ])
	{
		my ($name, @statements) = @$case;
		my $naps = $server->counter('decoding', 'naps');
		cmp_ok(looks_until_sent($server, @statements), '<', 60, "no nap of 200 ms delays $name");
		cmp_ok($server->counter('decoding', 'naps'), '>', $naps, 'though there were naps');
	}
	return;
}

my $client = Headway::Decoding::Client->new($node, slot => 'test_decoding');

cmp_ok(wakeups_during($client, 'busy', trickle(500)), '<', 125, '500 commits elsewhere seldom wake a walsender');
$node->wait_until("SELECT sent_lsn >= '" . $node->lsn('flush') . "' FROM pg_stat_replication");
pass('which still gets past them');

$node->set($setting => 'off');
cmp_ok(wakeups_during($client, 'busy', trickle(200)), '>', 100, 'with the setting off they do');
$node->set($setting => 'on');

cmp_ok(wakeups_during($client, 'postgres', trickle(50, 0.03)), '<', 75, 'its own commits wake it once each, and no timer does');

subtest 'on a primary' => \&own_records_end_a_nap, $node;

subtest 'a synchronous walsender' => sub {
	$node->set(synchronous_standby_names => '*', synchronous_commit => 'local');
	$node->wait_until('SELECT sync_priority FROM pg_stat_replication', 1);
	my $naps = $node->counter('decoding', 'naps');
	$node->safe_psql('busy', trickle(100));
	is($node->counter('decoding', 'naps'), $naps, 'takes no nap, since all commits may wait for it');
	$node->set(synchronous_standby_names => '');
};

# The walsender stands still meanwhile, so that it finds both records at once.
subtest 'a commit before the rollback of a large transaction' => sub {
	my $large = $node->background_psql('postgres');
	$large->query_safe('BEGIN; INSERT INTO t SELECT generate_series(1, 20000)');
	$node->query('INSERT INTO t VALUES (-1)');
	$client->wait_to_receive(qr/:-1\nCOMMIT/);
	$node->wait_until("SELECT wait_event = 'WalSenderWaitForWal' FROM pg_stat_activity WHERE pid = " . $client->walsender);
	$node->query('SELECT headway.reset_stats()');

	kill 'STOP', $client->walsender;
	$node->query('INSERT INTO t VALUES (-2)');
	$large->query_safe('ROLLBACK');
	$node->query('INSERT INTO t VALUES (-3)');
	kill 'CONT', $client->walsender;
	$client->wait_to_receive(qr/:-3\nCOMMIT/);
	cmp_ok($node->counter('decoding', 'sends'), '>=', 2, 'is sent before that is freed');
	$large->quit;
};
$client->stop;

subtest 'on a standby' => sub {
	my $standby = $node->new_standby('standby');
	$standby->configure(hot_standby_feedback => 'on');
	$standby->start;
	$standby->create_logical_slot_on_standby($node, 'test_decoding', 'postgres');
	$client = Headway::Decoding::Client->new($standby, slot => 'test_decoding');
	$client->walsender;
	own_records_end_a_nap($standby);
	$client->stop;
};

done_testing();
