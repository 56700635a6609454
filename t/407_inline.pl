# Left to itself, the leader merges within bounds, with stock's errors, and
# calls workers only when they help.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch(
	'subscriber', $publisher,
	'pg_headway.debug_force_apply_pool' => 'off',
	max_locks_per_transaction => 16,
	exit_on_error => 'on');
$publisher->set(logical_decoding_work_mem => '64MB');
$subscriber->both(
	'CREATE TABLE t (id int PRIMARY KEY, value text); CREATE TABLE counter (id int PRIMARY KEY, n int);
	CREATE TABLE big (id int PRIMARY KEY, filler text); CREATE TABLE slow (id int PRIMARY KEY);
	CREATE TABLE cap (n int); CREATE TABLE capped (n int);'
	  . join '', map { "CREATE TABLE t$_ (id int PRIMARY KEY);" } 1 .. 40);
$publisher->query('CREATE TABLE tree (part int, id int, PRIMARY KEY (part, id))');
$subscriber->query(
	"ALTER TABLE slow ADD CHECK (public.slow(3)); ALTER TABLE t ALTER value TYPE varchar(9), ALTER value SET NOT NULL;
	CREATE TABLE tree (part int, id int, PRIMARY KEY (part, id)) PARTITION BY LIST (part);"
	  . join('', map { "CREATE TABLE tree_$_ PARTITION OF tree FOR VALUES IN ($_);" } 0 .. 29)
	  . 'CREATE ROLE before SUPERUSER LOGIN');
$subscriber->join_publisher(with => 'copy_data = off');

sub drain
{
	my ($count, $statements) = @_;
	$subscriber->query('SELECT headway.reset_stats()');
	$subscriber->backlog($subscriber->each_of($count, $statements));
	$subscriber->catch_up;
	return;
}

sub is_equal
{
	my ($table, $what) = @_;
	return is($subscriber->contents($table), $publisher->contents($table), $what);
}

sub most_merged
{
	my ($rows) = @_;
	return $subscriber->query("SELECT max(n) FROM (SELECT count(*) n FROM $rows GROUP BY xmin::text)");
}

drain(500, "INSERT INTO t VALUES (i, 'x')");
is_equal('t', 'a backlog of small transactions');
cmp_ok($subscriber->applied($_), '>', 0, "has $_") for qw(merged_transactions fast_changes batched_inserts);
cmp_ok(most_merged('t'), '<=', 64, 'up to apply_batch_size at once');

$publisher->query('INSERT INTO counter SELECT generate_series(1, 4), 0');
drain(3000, 'UPDATE counter SET n = n + 1');
is_equal('counter', 'hot rows');
cmp_ok($subscriber->query("SELECT pg_relation_size('counter') / 8192"), '<=', 3, 'do not bloat their table');

drain(200, "EXECUTE format('INSERT INTO t%s VALUES (%s)', 1 + i % 40, i)");
cmp_ok(most_merged('(' . join(' UNION ALL ', map { "SELECT xmin FROM t$_" } 1 .. 40) . ')'),
	'<=', 4, 'a merge takes at most half of max_locks_per_transaction');

$subscriber->query(
	"CREATE FUNCTION cap() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT max(n) FROM public.cap); END';
	ALTER TABLE capped ADD CHECK (n <= public.cap())");
drain(3, 'FOR j IN 1..2 LOOP INSERT INTO cap VALUES (2 * i + j); INSERT INTO capped VALUES (2 * i + j); END LOOP');
is_equal('capped', 'a check that calls itself immutable still sees each earlier change');

$subscriber->query(
	"CREATE ROLE alice; CREATE FUNCTION owners() RETURNS int IMMUTABLE LANGUAGE plpgsql AS
		\$\$ BEGIN ASSERT current_user = 'alice' OR current_setting('session_replication_role') = 'origin'; RETURN 1; END \$\$;
	ALTER TABLE t3 OWNER TO alice; GRANT CREATE ON SCHEMA public TO alice; SET ROLE alice; CREATE INDEX ON t3 ((id + public.owners()))");
drain(10, 'INSERT INTO t3 VALUES (-i)');
is_equal('t3', "a function in an index runs as the table's owner");

$subscriber->query('DELETE FROM t WHERE id % 50 = 0; SELECT pg_stat_reset_subscription_stats(NULL)');
drain(500, "UPDATE t SET value = 'y' WHERE id = i");
$subscriber->wait_until('SELECT confl_update_missing FROM pg_stat_subscription_stats', 10);
is($subscriber->applied('retries'), 0, 'conflicts that stock only logs roll nothing back, even with exit_on_error');

{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 2 FOR UPDATE');
	my $log = $subscriber->log_of(
		sub {
			$subscriber->backlog(join '', map { "UPDATE t SET value = 'z' WHERE id = $_;" } 1, 50, 2);
			$subscriber->wait_until("SELECT count(*) = 1 FROM pg_locks WHERE waitstart < now() - interval '0.2s'");
			is($user->query_safe('SELECT value FROM t WHERE id = 1 FOR UPDATE; COMMIT'),
				'z', 'a user who locks the rows of a merge in the other order is not held up');
			$subscriber->catch_up;
		});
	$user->quit;
	is(scalar(() = $log =~ /conflict=update_missing/g), 1, 'and a conflict in that merge is logged once');
}

{
	# A merge does not lock a row that it has found.  The check holds it there while a user changes the row.
	$subscriber->query(
		"ALTER TABLE counter ADD note text, ADD CHECK (n < 9000 OR note IS NOT NULL OR pg_sleep(2)::text = '')");
	$subscriber->backlog($subscriber->each_of(2, 'UPDATE counter SET n = 9000 + i WHERE id = 1'));
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
	$subscriber->query("UPDATE counter SET note = 'kept' WHERE id = 1");
	$subscriber->catch_up;
	is($subscriber->query('SELECT n, note FROM counter WHERE id = 1'), '9002|kept', 'when a user changes a row under a merge, both changes stay');
}

$subscriber->set(exit_on_error => 'off');
$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error)');

# Returns the error at which the subscription stops, without what differs from run to run.
sub error_with
{
	my ($workers) = @_;
	$subscriber->set('pg_headway.apply_workers' => $workers);
	my $log = $subscriber->log_of(
		sub {
			$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
			$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
		});
	return join "\n", map { s/modified locally in transaction \d+/modified locally/r } $log =~ /((?:ERROR|DETAIL|CONTEXT): .*)/g;
}

my $id = 1000;
$subscriber->query("INSERT INTO t VALUES (-1, 'local')");
for my $bad ("(-1, 'x')", "(-2, 'far too long')", '(-3, NULL)', "(-4, 'a'), (-5, 'b'), (-6, 'far too long')")
{
	my $rows = sub { join ', ', map { '(' . ++$id . ", 'x')" } 1 .. 5 };
	$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
	$subscriber->wait_until('SELECT pid IS NULL FROM pg_stat_subscription');
	$subscriber->query("INSERT INTO t VALUES (-5, 'local')") if $bad =~ /-5/;
	$publisher->query('INSERT INTO t VALUES ' . $rows->());
	my $last_good = $id;
	$publisher->query('INSERT INTO t VALUES ' . join ', ', $rows->(), $bad, $rows->());
	$publisher->query('INSERT INTO t VALUES ' . $rows->());

	my $error = error_with(4);
	is($subscriber->query('SELECT max(id) FROM t'), $last_good, "$bad: all before it commits, and nothing after");
	is($error, error_with(0), "$bad: the error is stock's");
	my ($finish) = $error =~ /finished at (\S+)/ or die "no finish LSN in: $error";
	$subscriber->set('pg_headway.apply_workers' => 4);
	$subscriber->query("ALTER SUBSCRIPTION subscriber SKIP (lsn = '$finish'); ALTER SUBSCRIPTION subscriber ENABLE");
	$subscriber->catch_up;
	is($subscriber->query("SELECT count(*) FROM t WHERE id > $last_good"), 5, "$bad: SKIP skips it alone");
}

$subscriber->query('ALTER SUBSCRIPTION subscriber OWNER TO before');
drain(400, 'INSERT INTO slow VALUES (i)');
cmp_ok($subscriber->applied('parallel_transactions'), '>', 0, 'slow transactions go to the pool');
cmp_ok($subscriber->applied('mean_busy_workers'), '>', 0, 'whose work is shown');

$subscriber->set('pg_headway.debug_force_apply_pool' => 'on', exit_on_error => 'on');
$subscriber->prime;
{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; LOCK tree_29');
	my $log = $subscriber->log_of(
		sub {
			$subscriber->query('ALTER ROLE before RENAME TO after; SELECT headway.reset_stats()');
			$subscriber->set(work_mem => '8MB');
			$publisher->query($subscriber->each_of(100, 'INSERT INTO tree VALUES (i % 3, i)') . "UPDATE t SET value = 'w' WHERE id = 50");
			$subscriber->catch_up;
		});
	$user->quit;
	is($subscriber->applied('parallel_transactions'), 101, 'a locked partition, a renamed owner and a logged conflict leave it all to the pool');
	unlike($log, qr/ERROR|FATAL|restart/, 'with no error');
}

$subscriber->hold_at_gate('SELECT');
$publisher->query('INSERT INTO tree SELECT generate_series(0, 29), 1000');
$subscriber->wait_for_turn_waiters(1);
cmp_ok($subscriber->query("SELECT count(*) FROM pg_locks JOIN pg_class ON relation = oid WHERE relname ~ '^tree_'"),
	'<=', 18, 'only the oldest batch takes more than its share of the lock table');
$subscriber->open_gate;
$subscriber->catch_up;
is_equal('tree', 'and the other goes on in its turn');

$subscriber->set('pg_headway.debug_force_apply_pool' => 'off');
$publisher->query("INSERT INTO big SELECT i, repeat('x', 1500) FROM generate_series(1, 10000) i");
$subscriber->catch_up;
for my $streaming (qw(off parallel))
{
	$publisher->set(logical_decoding_work_mem => '64kB');
	$subscriber->query("ALTER SUBSCRIPTION subscriber DISABLE; ALTER SUBSCRIPTION subscriber SET (streaming = $streaming)");
	$subscriber->restart;
	$subscriber->set_disk(read_ms => 0.5);
	drain(1, "UPDATE big SET filler = '$streaming' WHERE id % 5 = " . length($streaming) % 5 . ' AND id % 2 = 0');
	$subscriber->set_disk();
	cmp_ok($subscriber->applied('read_ahead_changes'), '>', 0, "streaming = $streaming: workers read ahead of a large transaction");
	is_equal('big', 'which is applied');
}

# The leader is off, and finds the streamed transaction waiting when the lock is released.
{
	$subscriber->set('pg_headway.apply_workers' => 0);
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('SELECT headway.reset_stats(); BEGIN; LOCK t4');
	$publisher->query('INSERT INTO t4 VALUES (-1)');
	$subscriber->wait_until('SELECT count(*) = 1 FROM pg_locks WHERE NOT granted');
	$subscriber->set('pg_headway.apply_workers' => 4);
	my $end = $publisher->query(
		"BEGIN; INSERT INTO big VALUES (-1, (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 2200) i)); COMMIT;
		SELECT pg_logical_emit_message(false, '', '', true)");
	$publisher->wait_until("SELECT sent_lsn >= '$end' FROM pg_stat_replication");
	$user->quit;
	$subscriber->catch_up;
	is($subscriber->applied('serial_streamed'), 1, 'a leader that has had no pause starts work at a streamed transaction');
}

# The streamed transaction holds a unique value, and its worker waits for the leader.
{
	$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error = off); CREATE UNIQUE INDEX clash ON t (value) WHERE id > 5000');
	$subscriber->set(exit_on_error => 'off', deadlock_timeout => '200ms');
	my $streamed = $publisher->background_psql('postgres');
	$streamed->query_safe("BEGIN; INSERT INTO t VALUES (5001, 'taken'); INSERT INTO t2 SELECT generate_series(10001, 13000)");
	my $offset = -s $subscriber->logfile;
	$subscriber->backlog("INSERT INTO t VALUES (5002, 'free'); INSERT INTO t VALUES (5003, 'taken'); INSERT INTO t VALUES (5004, 'last')");
	$subscriber->wait_for_log(qr/deadlock detected/, $offset);
	$streamed->query_safe('ROLLBACK');
	$streamed->quit;
	$subscriber->catch_up;
	is($subscriber->query('SELECT count(*) FROM t WHERE id > 5000'), 3, 'after a merge has rolled back, a deadlock with a streamed transaction is still found');
}

$subscriber->configure(track_commit_timestamp => 'on');
$subscriber->restart;
drain(100, 'INSERT INTO t1 VALUES (-i)');
is(most_merged('t1 WHERE id < 0'), 1, 'with track_commit_timestamp nothing is merged');
is($subscriber->query('SELECT fast_changes, retries FROM headway.apply'), '100|0', 'but each row is applied once, with the state kept for its table');

done_testing();
