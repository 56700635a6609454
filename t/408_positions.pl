# Whatever a subscriber shows or reports has been applied, and is as durable as on stock.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, wal_receiver_status_interval => '1s', wal_writer_delay => '10s');
$subscriber->both('CREATE TABLE t (id int PRIMARY KEY, at pg_lsn)');
$subscriber->query('ALTER TABLE t ADD CHECK (public.slow(2))');
$subscriber->join_publisher(with => 'synchronous_commit = on');

my $shown = 'SELECT greatest(received_lsn, latest_end_lsn) FROM pg_stat_subscription';
my $reported = 'SELECT greatest(write_lsn, flush_lsn, replay_lsn) FROM pg_stat_replication';
my $rows = 0;

sub publish
{
	my ($count) = @_;
	$publisher->query($subscriber->each_of($count, "INSERT INTO t VALUES ($rows + i, pg_current_wal_insert_lsn())"));
	$rows += $count;
	return;
}

# Returns how many rows have certainly committed before a position of the publisher's.
sub committed_before
{
	my ($position) = @_;
	return $publisher->query("SELECT coalesce(max(id) - 1, 0) FROM t WHERE at <= '$position'");
}

$subscriber->hold_at_gate('SELECT');
my $held = $publisher->lsn('flush');
publish(3);
$subscriber->wait_until("SELECT count(*) > 0 FROM headway.apply_workers WHERE state = 'waiting to commit'");
is($subscriber->query("SELECT ($shown) < '$held' AND remote_lsn < '$held' FROM pg_replication_origin_status"),
	't', 'pg_stat_subscription and the origin stay behind a transaction in the pool');
is($publisher->query("SELECT ($reported) < '$held'"), 't', 'and so does the feedback');
$subscriber->open_gate;
$subscriber->catch_up;

for my $mode (qw(pooled inline))
{
	# Serializable transactions keep the pool away, however slow they are.
	$subscriber->set(default_transaction_isolation => $mode eq 'inline' ? 'serializable' : 'read committed');

	publish(100);
	my $end = $publisher->lsn('flush');
	is( $subscriber->query(
			"SET default_transaction_isolation = 'read committed';
			DO \$\$ BEGIN WHILE (SELECT latest_end_lsn < '$end' FROM pg_stat_subscription) LOOP
				PERFORM pg_sleep(0.001);
			END LOOP; END \$\$; SELECT count(*) FROM t"),
		$rows, "$mode: once latest_end_lsn has reached a position, all before it is there");

	$subscriber->backlog(sub { publish(300) });
	$subscriber->wait_until("SELECT count(*) > $rows - 250 FROM t");
	my @positions = ($publisher->query($reported), $subscriber->query($shown));
	$subscriber->power_cut(loss => 100);
	$subscriber->configure(max_logical_replication_workers => 0);
	$subscriber->start;
	cmp_ok($subscriber->query('SELECT count(*) FROM t'), '>=', committed_before($_), "$mode: what was reported, or shown, survives a power cut")
	  for @positions;
	$subscriber->configure(max_logical_replication_workers => 4);
	$subscriber->restart;
	$subscriber->catch_up;

	$subscriber->backlog(sub { publish(500) });
	$subscriber->wait_until("SELECT count(*) > $rows - 490 FROM t");
	$subscriber->set(synchronous_standby_names => 'absent');
	publish(1);
	$subscriber->wait_until("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
	cmp_ok(committed_before($publisher->query($reported)), '<=', $subscriber->query('SELECT count(*) FROM t'),
		"$mode: a standby that is named during a backlog holds up the next commit, and the feedback");
	$subscriber->set(synchronous_standby_names => '');
	$subscriber->catch_up;
	is($subscriber->contents('t'), $publisher->contents('t'), "$mode: the tables end equal");
}

$subscriber->set(default_transaction_isolation => 'read committed');

# Commits wait only once the checkpointer has seen the setting.
sub name_absent_standby
{
	$subscriber->set(synchronous_standby_names => 'absent');
	$subscriber->query('CHECKPOINT');
	return;
}

{
	# The next leader acknowledges all that has committed here.
	$subscriber->prime;
	my $offset = -s $subscriber->logfile;
	name_absent_standby();
	publish(1);
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker' AND wait_event = 'SyncRep'");
	$subscriber->query('SET synchronous_commit = local; ALTER SUBSCRIPTION subscriber SET (origin = none)');
	publish(1);
	$subscriber->wait_for_log(qr/will restart because of a parameter change/, $offset);
	$subscriber->wait_until("SELECT count(*) <= 1 FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker'");
	$subscriber->set(synchronous_standby_names => '');
	$subscriber->catch_up;
	ok(!$subscriber->log_contains(qr/canceling the wait for synchronous replication/, $offset),
		"a leader that restarts does not cut a worker's wait for standbys short");

	name_absent_standby();
	publish(1);
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
	is($subscriber->query('SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_subscription'), 't', 'unless it is terminated');
	$subscriber->set(synchronous_standby_names => '');
	$subscriber->catch_up;
}

$subscriber->query('ALTER SUBSCRIPTION subscriber SET (synchronous_commit = off)');

# A worker commits the first transaction, whose rewritten row ends its merge.  The leader redoes the second, which writes nothing.
{
	$subscriber->both('CREATE TABLE rewritten (id int PRIMARY KEY, n int, filler text)');
	$publisher->query('CREATE TABLE event (kind int)');
	$subscriber->query(
		"CREATE TABLE event (kind int) PARTITION BY LIST (kind); CREATE TABLE unwanted PARTITION OF event DEFAULT;
		CREATE FUNCTION drop_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE TRIGGER drop_it BEFORE INSERT ON unwanted FOR EACH ROW EXECUTE FUNCTION drop_it();
		ALTER TABLE unwanted ENABLE REPLICA TRIGGER drop_it;
		ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = off)");
	$subscriber->backlog('SELECT');
	$publisher->query('INSERT INTO rewritten VALUES (0); INSERT INTO event VALUES (0)');
	$subscriber->catch_up;
	$subscriber->query('SELECT headway.reset_stats(); CHECKPOINT');
	$subscriber->send_together(
		"BEGIN; INSERT INTO rewritten VALUES (1, 0, repeat('x', 1200)); UPDATE rewritten SET n = 1 WHERE id = 1;
		UPDATE rewritten SET n = 2 WHERE id = 1; COMMIT; INSERT INTO event VALUES (1)");
	my $end = $publisher->lsn('flush');
	$publisher->wait_until("SELECT confirmed_flush_lsn >= '$end' FROM pg_replication_slots");
	is($subscriber->query('SELECT parallel_transactions, serial_replayed FROM headway.apply'), '1|1', 'a batch is redone in part');
	$subscriber->power_cut(loss => 100);
	$subscriber->start;
	is($subscriber->query('SELECT n FROM rewritten WHERE id = 1'), 2, "and the worker's part is durable once it is acknowledged");
}

# After one slow sync, the leader waits for a long silence before it makes another unasked.
$publisher->set(synchronous_standby_names => 'subscriber', synchronous_commit => 'remote_apply');
$subscriber->backlog('SELECT');
$subscriber->set_disk(power_cuts => 1, sync_ms => 300);
my $syncs = "SELECT sum(fsyncs) FROM pg_stat_io WHERE object = 'wal' AND backend_type = 'background worker'";
$subscriber->set('pg_headway.debug_force_apply_pool' => 'off');
$publisher->query('INSERT INTO gate VALUES (0)');
$publisher->wait_for_catchup('subscriber', 'flush', $publisher->lsn('flush'));
my $syncs_before = $subscriber->query($syncs);
$publisher->query('INSERT INTO gate VALUES (0);' x 50);
$subscriber->set_disk(power_cuts => 1);
$subscriber->backlog('SELECT');
cmp_ok($subscriber->query($syncs) - $syncs_before, '<', 25, 'a publisher that waits for no flush causes none for each commit');
$publisher->set(synchronous_standby_names => '', synchronous_commit => 'on');

# The walsender fails at the 51st transaction.
for my $forced (qw(off on))
{
	$subscriber->set('pg_headway.debug_force_apply_pool' => $forced);
	$subscriber->both("CREATE TABLE failing_$forced (id int PRIMARY KEY)");
	$publisher->query("CREATE PUBLICATION failing_$forced FOR TABLE failing_$forced WHERE (1 / (51 - id) < 9)");
	$subscriber->query("CREATE SUBSCRIPTION failing_$forced CONNECTION '" . $publisher->connstr . " dbname=postgres'
		PUBLICATION failing_$forced WITH (enabled = off, copy_data = off, disable_on_error)");
	$publisher->query($subscriber->each_of(60, "INSERT INTO failing_$forced VALUES (i)"));
	$subscriber->query("ALTER SUBSCRIPTION failing_$forced ENABLE");
	$subscriber->wait_until("SELECT NOT subenabled FROM pg_subscription WHERE subname = 'failing_$forced'");
	is($subscriber->query("SELECT count(*) FROM failing_$forced"), 50, "forced pool $forced: all before an error of the publisher's is applied");
}

# The leader's feedback fails while transactions that have arrived are waiting.
$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error); ALTER TABLE t ADD CHECK (public.slow(20)) NOT VALID');
for my $forced (qw(off on))
{
	$subscriber->set('pg_headway.debug_force_apply_pool' => $forced);
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->prime;
	$subscriber->close_gate('TRUNCATE t');
	publish(20);
	$publisher->query('TRUNCATE t');
	publish(10);
	my $end = $publisher->lsn('flush');
	$publisher->wait_until("SELECT sent_lsn >= '$end' FROM pg_stat_replication");
	$publisher->query('SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication');
	$subscriber->open_gate;
	$subscriber->wait_until('SELECT NOT bool_or(subenabled) FROM pg_subscription');
	is($subscriber->query("SELECT count(*) FROM t WHERE id > $rows - 10"), 10, "forced pool $forced: so is all that arrived before the publisher went away");
}

{
	# The pool still holds transactions when the leader would give a silent publisher up.
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->prime;
	$subscriber->close_gate('SELECT');
	publish(3);
	$subscriber->wait_for_turn_waiters(3);
	my $sender = $publisher->query('SELECT pid FROM pg_stat_replication');
	kill 'STOP', $sender;
	$subscriber->set(wal_receiver_timeout => '1s');
	$subscriber->wait_until("SELECT NOT bool_or(subenabled) OR EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'HeadwayApplyPool') FROM pg_subscription");
	$subscriber->open_gate;
	$subscriber->wait_until('SELECT NOT bool_or(subenabled) FROM pg_subscription');
	kill 'CONT', $sender;
	is($subscriber->query("SELECT count(*) FROM t WHERE id > $rows - 3"), 3, 'and all that arrived before it fell silent');
}

done_testing();
