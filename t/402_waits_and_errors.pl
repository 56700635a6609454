# Ordering causes no hang and cancels no query; errors are stock's.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher');
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, deadlock_timeout => '500ms');
$subscriber->both('CREATE TABLE t (id int PRIMARY KEY, value int); CREATE TABLE u (id int PRIMARY KEY, code int UNIQUE)');
$subscriber->join_publisher(with => 'disable_on_error');

sub prime
{
	$subscriber->prime;
	$publisher->query('DELETE FROM t; DELETE FROM u; INSERT INTO t VALUES (1, 0), (2, 0); INSERT INTO u VALUES (0, 0)');
	$subscriber->catch_up;
	return;
}

sub ends_equal
{
	my ($what) = @_;
	$subscriber->catch_up;
	is($subscriber->contents(qw(t u)), $publisher->contents(qw(t u)), $what);
	return;
}

my $leader_waits = "SELECT count(*) = 1 FROM pg_stat_activity
	WHERE backend_type = 'logical replication apply worker' AND wait_event_type = 'Lock'";

prime();
{
	$subscriber->query('INSERT INTO t VALUES (10, -1)');
	$subscriber->hold_at_gate('INSERT INTO t VALUES (10, 0)');
	my $failing_end = $publisher->lsn('flush');
	$publisher->query('INSERT INTO t VALUES (11, 0)');
	$subscriber->wait_for_turn_waiters(1);
	is($subscriber->query('SELECT count(*) FROM headway.apply_workers a JOIN headway.apply_workers b ON a.waits_for_pid = b.pid'),
		1, 'the view says whom a worker waits for');
	is($publisher->query("SELECT greatest(write_lsn, flush_lsn, replay_lsn) < '$failing_end' FROM pg_stat_replication"),
		't', 'nothing unapplied is acknowledged');

	my $log = $subscriber->log_of(
		sub {
			$subscriber->open_gate;
			$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
		});
	is($subscriber->query('SELECT count(*) FROM t WHERE id = 11'), 0, 'the successor of a failed transaction does not commit');
	my @errors = $log =~ /ERROR: +(.*)/g;
	is_deeply(\@errors, ['conflict detected on relation "public.t": conflict=insert_exists'], "stock's error is logged, once");
	$subscriber->wait_until('SELECT apply_error_count, confl_insert_exists FROM pg_stat_subscription_stats', '1|1');

	my ($finish) = $log =~ /finished at (\S+)/;
	$subscriber->query("ALTER SUBSCRIPTION subscriber SKIP (lsn = '$finish'); ALTER SUBSCRIPTION subscriber ENABLE");
	$subscriber->catch_up;
	is($subscriber->query("SELECT string_agg(id || ':' || value, ' ' ORDER BY id) FROM t WHERE id > 9"),
		'10:-1 11:0', 'its finish LSN skips it, and it alone');
}

prime();
{
	$subscriber->query('INSERT INTO t VALUES (23, -1)');
	my $log = $subscriber->log_of(
		sub {
			$subscriber->backlog(join '', map { "INSERT INTO t VALUES ($_, 0);" } 20 .. 26);
			$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
		});
	is($subscriber->query('SELECT max(id) FROM t WHERE value = 0'), 22, 'a merged batch is applied up to its failing transaction');
	$subscriber->query('DELETE FROM t WHERE id = 23; ALTER SUBSCRIPTION subscriber ENABLE');
	ends_equal('and goes on from there');
}

prime();
{
	$subscriber->query('DELETE FROM t WHERE id = 2; SELECT pg_stat_reset_subscription_stats(NULL)');
	$subscriber->backlog('UPDATE t SET value = 1 WHERE id = 2; UPDATE t SET value = 1 WHERE id = 1; DELETE FROM t WHERE id = 2');
	$subscriber->wait_until('SELECT confl_update_missing, confl_delete_missing FROM pg_stat_subscription_stats', '1|1');
	ends_equal('a missing row is counted once, and passed over');
}

prime();
{
	# The youngest takes the unique value that the oldest needs.
	$subscriber->hold_at_gate('INSERT INTO u VALUES (1, 1); DELETE FROM u WHERE id = 1');
	$publisher->query('INSERT INTO u VALUES (2, 1)');
	$subscriber->wait_for_turn_waiters(1);
	$subscriber->open_gate;
	ends_equal('the oldest gets a unique value that a younger worker had taken');
	cmp_ok($subscriber->applied('retries'), '>', 0, 'by a retry');
}

prime();
{
	my $user = $subscriber->background_psql('postgres', on_error_stop => 0);
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 2 FOR UPDATE');
	$subscriber->backlog('UPDATE t SET value = 1 WHERE id = 1; UPDATE t SET value = 1 WHERE id = 2');
	$subscriber->wait_until($leader_waits);
	is($user->query_safe('SELECT value FROM t WHERE id = 1 FOR UPDATE; COMMIT'),
		1, 'a user who locks the rows of a merged batch in the other order is not held up');
	$user->quit;
	ends_equal('and neither is the batch');
}

prime();
{
	$subscriber->hold_at_gate('UPDATE t SET value = 2 WHERE id = 1');
	$subscriber->query(
		"CREATE FUNCTION count_up() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN NEW.value = (SELECT max(value) + 1 FROM public.t); RETURN NEW; END';
		CREATE TRIGGER count_up BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION count_up();
		ALTER TABLE t ENABLE ALWAYS TRIGGER count_up");
	$subscriber->open_gate;
	$subscriber->catch_up;
	is($subscriber->applied('serial_replayed'), 1, 'a worker notices DDL that came after the leader looked');
	$subscriber->query('DROP TRIGGER count_up ON t');
}

$subscriber->query(
	q{CREATE FUNCTION code_of(wanted int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
		'BEGIN RETURN (SELECT code FROM public.u WHERE id = wanted); EXCEPTION WHEN OTHERS THEN RETURN -1; END';
	ALTER TABLE t ADD code int GENERATED ALWAYS AS (public.code_of(value)) STORED});
{
	my $user = $subscriber->background_psql('postgres');
	$subscriber->backlog('SELECT');
	$subscriber->prime;
	$user->query_safe('BEGIN; LOCK u');
	$publisher->query('INSERT INTO t VALUES (40, 0)');
	$subscriber->wait_until("SELECT EXISTS (SELECT FROM t WHERE id = 40) OR ($leader_waits)");
	$user->quit;
	$subscriber->catch_up;
	is($subscriber->query('SELECT code FROM t WHERE id = 40'), 0, 'a function that catches errors waits for a lock, as on stock');

	$subscriber->backlog('SELECT');
	$subscriber->prime;
	$subscriber->hold_at_gate('INSERT INTO u VALUES (7, 70)');
	$publisher->query('INSERT INTO t VALUES (41, 7)');
	$subscriber->wait_until("SELECT retries > 0 OR EXISTS (SELECT FROM headway.apply_workers WHERE state = 'waiting to commit') FROM headway.apply");
	$subscriber->open_gate;
	$subscriber->catch_up;
	is($subscriber->query('SELECT code FROM t WHERE id = 41'), 70, 'a function that reads a table sees all earlier transactions');
	$publisher->query('INSERT INTO t VALUES (42, 7)');
	$subscriber->catch_up;
	is($subscriber->query('SELECT retries, serial_barrier, serial_reason FROM headway.apply'),
		'1|1|a function that its rows call runs a query', 'and the leader applies its table from then on');
}
$subscriber->query('ALTER TABLE t DROP code');

$subscriber->query("ALTER TABLE u ADD CONSTRAINT locks CHECK (pg_advisory_lock(2)::text = '') NOT VALID");
prime();
is($subscriber->query("SELECT count(*) FROM pg_locks JOIN headway.apply_workers USING (pid) WHERE locktype = 'advisory'"),
	0, "a worker keeps no session lock that a check has taken");
$publisher->query('BEGIN; TRUNCATE u; INSERT INTO u VALUES (0, 0); COMMIT');
ends_equal('so the leader gets it');
$subscriber->query('ALTER TABLE u DROP CONSTRAINT locks');

{
	my $create = 'CREATE SCHEMA moved; CREATE TABLE moved.t (id int PRIMARY KEY)';
	$subscriber->both($create);
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)');
	$subscriber->backlog('INSERT INTO moved.t VALUES (1)');
	$subscriber->catch_up;
	$subscriber->query("ALTER SCHEMA moved RENAME TO earlier; $create");
	$subscriber->wait_until('SELECT workers = 0 FROM headway.apply');
	$publisher->query('INSERT INTO moved.t VALUES (2)');
	$subscriber->catch_up;
	is($subscriber->query('SELECT count(*) FROM earlier.t'), 2, 'a new pool keeps to a table whose schema was renamed, as stock does');
}

prime();
{
	$subscriber->set(lock_timeout => '300ms');
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 1 FOR UPDATE');
	like(
		$subscriber->log_of(
			sub {
				$publisher->query('UPDATE t SET value = 3');
				$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
			}),
		qr/ERROR: +canceling statement due to lock timeout.*finished at/s,
		"the user's lock_timeout acts as on stock");
	$user->quit;
	$subscriber->set(lock_timeout => 0);
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
}

prime();
{
	# The leader is blocked on a full pool for longer than the publisher's patience.
	$publisher->set(wal_sender_timeout => '4s');
	my $sender = $publisher->query('SELECT pid FROM pg_stat_replication');
	$subscriber->hold_at_gate('SELECT');
	$publisher->query('TRUNCATE u');
	my $blocked_at = $publisher->query('SELECT now()');
	$publisher->wait_until("SELECT reply_time > timestamptz '$blocked_at' + '5s' FROM pg_stat_replication WHERE pid = $sender");
	pass('a blocked leader keeps answering');
	$publisher->set(wal_sender_timeout => '5min');
	$subscriber->open_gate;
}

# A worker that waits for its turn has locked more tables than it has written to.
$subscriber->both('CREATE TABLE tree (id int PRIMARY KEY); CREATE TABLE part (id int)');
$subscriber->query(
	'DROP TABLE tree; CREATE TABLE tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE branch PARTITION OF tree DEFAULT PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF branch DEFAULT;
	CREATE TABLE whole (id int) PARTITION BY RANGE (id); ALTER TABLE whole ATTACH PARTITION part FOR VALUES FROM (0) TO (9);
	ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = off)');
$publisher->query('INSERT INTO tree VALUES (1), (2)');
$subscriber->catch_up;
$subscriber->query('DELETE FROM tree');
for my $case (
	[ 'DELETE FROM tree WHERE id = 1', 'tree' ],
	[ 'DELETE FROM tree WHERE id = 2', 'leaf' ],
	[ 'INSERT INTO tree VALUES (3)', 'branch' ],
	[ 'INSERT INTO part VALUES (1)', 'whole' ])
{
	my ($change, $table) = @$case;
	$subscriber->backlog('SELECT');
	$subscriber->prime;
	$subscriber->hold_at_gate('SELECT');
	$publisher->query($change);
	$subscriber->wait_for_turn_waiters(1);
	is($subscriber->error_of("SET lock_timeout = '1500ms'; BEGIN; LOCK ONLY $table; COMMIT"), '', "$change gives way to a lock on $table");
	$subscriber->open_gate;
	$subscriber->catch_up;
}
is($subscriber->contents(qw(tree part)), $publisher->contents(qw(tree part)), 'and those changes arrive');

for my $victim ('pg_headway apply worker', 'logical replication apply worker')
{
	prime();
	$subscriber->hold_at_gate('INSERT INTO t VALUES (30, 0)');
	$publisher->query('INSERT INTO t VALUES (31, 0)');
	$subscriber->wait_for_turn_waiters(1);
	my $pool = $subscriber->query("SELECT string_agg(pid::text, ',') FROM headway.apply_workers");
	$subscriber->query("SELECT pg_terminate_backend(min(pid)) FROM pg_stat_activity WHERE backend_type = '$victim'");
	$subscriber->wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid IN ($pool)");
	$subscriber->open_gate;
	ends_equal("when a $victim is ended, the pool goes with it and nothing is lost");
}

done_testing();
