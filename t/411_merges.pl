# A merge is for when nobody could notice: by locks, by waiting, by bloat or by statistics.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Headway::Wait;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch(
	'subscriber', $publisher,
	'pg_headway.debug_force_apply_pool' => 'off',
	deadlock_timeout => '1ms',
	log_lock_waits => 'on');
my $stock = Headway::Subscriber->launch_stock('stock', $publisher);
my $tables = q{CREATE TABLE t (id int PRIMARY KEY, value int); INSERT INTO t SELECT generate_series(1, 3), 0;
	CREATE TABLE costly (n int); CREATE TABLE stall (ms int); CREATE TABLE line (id int PRIMARY KEY, filler text, state int);
	CREATE TABLE filled AS SELECT id, repeat('x', 100) AS filler, 0 AS state FROM generate_series(1, 3000) id;
	ALTER TABLE filled ADD PRIMARY KEY (id); CREATE TABLE hot (id int PRIMARY KEY, n int, filler char(100));
	INSERT INTO hot SELECT generate_series(1, 4), 0, ''};
$_->query($tables) for $publisher, $subscriber, $stock;
$_->join_publisher(with => 'copy_data = off, disable_on_error') for $subscriber, $stock;
$subscriber->query('ALTER TABLE costly ADD CHECK (factorial(n) > 0); ALTER TABLE stall ADD CHECK (public.slow(ms))');

# Only tables that the leader knows are merged, and none is for a while after a merge has failed.
sub warm_up
{
	$subscriber->backlog('UPDATE t SET value = 0; INSERT INTO costly VALUES (0); INSERT INTO stall VALUES (0)');
	$subscriber->catch_up;
	$subscriber->query('SELECT headway.reset_stats()');
	return;
}

warm_up();
{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 2 FOR UPDATE');
	my $log = $subscriber->log_of(
		sub {
			$subscriber->send_together('UPDATE t SET value = 1 WHERE id = 1; UPDATE t SET value = 1 WHERE id = 2');
			$subscriber->wait_until('SELECT value = 1 FROM t WHERE id = 1');
			$subscriber->wait_until("SELECT count(*) = 1 FROM pg_locks WHERE waitstart < now() - interval '0.1s'");
		});
	$user->quit;
	$subscriber->catch_up;
	is($subscriber->applied('retries'), 1, 'a merge that meets a lock gives way');
	is(scalar(() = $log =~ /still waiting for/g), 1, 'without queueing: the one wait is that of the transaction on its own');
}

warm_up();
$subscriber->send_together('UPDATE t SET value = 2 WHERE id = 1; INSERT INTO gate VALUES (0); UPDATE t SET value = 2 WHERE id = 2');
$subscriber->catch_up;
is($subscriber->query("SELECT count(DISTINCT xmin::text) FROM (SELECT xmin FROM t WHERE value = 2 UNION ALL (SELECT xmin FROM gate ORDER BY ctid DESC LIMIT 1))"),
	3, "a transaction that runs a user's function shares no local one");
is($subscriber->applied('retries'), 0, 'which is known beforehand');

$subscriber->set(transaction_timeout => '1900ms');
warm_up();
$subscriber->send_together('UPDATE t SET value = 7 WHERE id = 1; UPDATE t SET value = 7 WHERE id = 2');
$subscriber->catch_up;
is($subscriber->query('SELECT count(DISTINCT xmin::text) FROM t WHERE value = 7'), 2, 'transactions do not share a short transaction_timeout');
$subscriber->set(transaction_timeout => 0);

warm_up();
{
	$subscriber->send_together('UPDATE t SET value = 3 WHERE id = 1; INSERT INTO costly SELECT 32000 FROM generate_series(1, 150)');
	$subscriber->wait_until('SELECT value = 3 FROM t WHERE id = 1');
	is($subscriber->query('SELECT max(n) FROM costly'), 0, 'a quick transaction does not wait for a slow one behind it');
	is($subscriber->applied('retries'), 1, 'although they had been merged');

	# The next leader would run the slow check again, if it got the table's lock first.
	$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
	$subscriber->query('SELECT pg_terminate_backend(pid) FROM pg_stat_subscription; ALTER TABLE costly DROP CONSTRAINT costly_n_check');
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->catch_up;
}

# Within one long step, which heeds no interrupt, the merge is both cancelled and asked to close its files.
$subscriber->query("ALTER TABLE costly ADD CHECK (translate(repeat('x', n), repeat('y', 5000), '') <> 'y') NOT VALID");
$subscriber->query('CREATE DATABASE dropped');
warm_up();
{
	my ($user, $dropper) = map { $subscriber->background_psql('postgres') } 1 .. 2;
	my $leader = $subscriber->query("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply'");
	$subscriber->send_together('UPDATE t SET value = 6 WHERE id = 1; INSERT INTO costly SELECT 20000 FROM generate_series(1, 150)');
	$subscriber->wait_until("SELECT count(*) > 0 FROM pg_locks WHERE pid = $leader AND relation = 'costly'::regclass");
	kill 'STOP', $leader or die "could not stop the leader: $!";
	$user->query_until(qr/sent/, "\\echo sent\nBEGIN; LOCK costly; COMMIT;\n");
	$dropper->query_until(qr/sent/, "\\echo sent\nDROP DATABASE dropped;\n");
	$subscriber->wait_until("SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event IN ('relation', 'ProcSignalBarrier')");
	kill 'CONT', $leader;
	$subscriber->wait_until("SELECT count(*) = 0 FROM pg_database WHERE datname = 'dropped'");
	$subscriber->wait_until('SELECT value = 6 FROM t WHERE id = 1');
	is($subscriber->applied('retries'), 1, 'a merge that is cancelled does not keep DROP DATABASE waiting');
	$subscriber->query("SELECT pg_terminate_backend($leader); ALTER TABLE costly DROP CONSTRAINT costly_n_check");
	$_->quit for $user, $dropper;
	$subscriber->catch_up;
}

# More invalidations arrive than their queue holds, and the merge is refused a catalog while it resets its caches.
$_->query('CREATE TABLE swapped (id int)') for $publisher, $subscriber, $stock;
$_->query('ALTER SUBSCRIPTION ' . $_->name . ' REFRESH PUBLICATION WITH (copy_data = off)') for $subscriber, $stock;
$subscriber->query('ALTER TABLE costly ADD CHECK (factorial(n) > 0) NOT VALID');
warm_up();
$publisher->query('INSERT INTO swapped VALUES (1)');
$subscriber->catch_up;
{
	my $user = $subscriber->background_psql('postgres');
	my $columns = join ', ', map { "c$_ int" } 1 .. 1500;
	$user->query_safe('BEGIN; ALTER TABLE swapped RENAME id TO old_id; ALTER TABLE swapped ADD id int;'
		  . join('', map { "CREATE TABLE wide$_ ($columns);" } 1 .. 2));
	my $leader = $subscriber->query("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply'");
	$subscriber->send_together('INSERT INTO costly SELECT 4000 FROM generate_series(1, 250); UPDATE t SET value = 5');
	$subscriber->wait_until("SELECT backend_xid IS NOT NULL FROM pg_stat_activity WHERE pid = $leader");
	kill 'STOP', $leader or die "could not stop the leader: $!";
	$user->query_safe('COMMIT; BEGIN; LOCK pg_attribute');
	kill 'CONT', $leader;
	wait_for('the redo to queue', sub { $user->query_safe("SELECT count(*) FROM pg_locks WHERE pid = $leader AND NOT granted") });
	$user->query_safe('COMMIT');
	$user->quit;
	$publisher->query('INSERT INTO swapped VALUES (2)');
	$subscriber->catch_up;
	is($subscriber->applied('retries'), 1, 'a merge is refused a catalog');
	is($subscriber->query('SELECT old_id, id FROM swapped ORDER BY 1, 2'), "1|\n|2", "and still hears of another table's new columns");
	$subscriber->query('ALTER TABLE costly DROP CONSTRAINT costly_n_check');
}

# The worker of a streamed transaction fails while the leader is in a merge.
$subscriber->query('ALTER TABLE costly ADD CHECK (n <> 31000 OR factorial(n) > 0)');
warm_up();
{
	my ($user, $streamed) = map { $_->background_psql('postgres') } $subscriber, $publisher;
	$user->query_safe('BEGIN; INSERT INTO line VALUES (-700)');
	$streamed->query_safe('BEGIN; INSERT INTO line SELECT -generate_series(1, 1200)');
	$publisher->query('INSERT INTO costly VALUES (0)');
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'");
	my $offset = -s $subscriber->logfile;
	$subscriber->send_together('INSERT INTO costly SELECT 31000 FROM generate_series(1, 150); UPDATE t SET value = 4');
	$subscriber->wait_until("SELECT count(*) = 2 FROM pg_stat_subscription JOIN pg_locks USING (pid) WHERE locktype = 'transactionid' AND granted
		AND worker_type = 'apply'");
	$user->query_safe('COMMIT');
	$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
	ok($subscriber->log_contains(qr/ERROR: .*parallel apply worker exited due to error/, $offset), "a merge does not swallow a streamed transaction's error");
	$streamed->query_safe('ROLLBACK');
	$_->quit for $user, $streamed;
	$subscriber->query('ALTER TABLE costly DROP CONSTRAINT costly_n_check; DELETE FROM line; ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->catch_up;
}

# Returns the query's number on both subscribers, after a backlog.
sub after_backlog
{
	my ($count, $statements, $query) = @_;
	$subscriber->query('SELECT headway.reset_stats()');
	$subscriber->backlog($subscriber->each_of($count, $statements));
	$_->catch_up for $subscriber, $stock;
	return map { $_->statistics($query) } $subscriber, $stock;
}

my ($our, $stocks) = after_backlog(3000, 'UPDATE filled SET state = 1 WHERE id = i', "SELECT pg_stat_get_tuples_hot_updated('filled'::regclass)");
cmp_ok($our, '>=', 0.93 * $stocks, 'updates in key order stay HOT');

($our, $stocks) = after_backlog(2000, 'UPDATE hot SET n = n + 1', "SELECT pg_stat_get_tuples_hot_updated('hot'::regclass)");
cmp_ok($our, '>=', 0.99 * $stocks, 'and so do those of hot rows');
cmp_ok($subscriber->applied('merged_transactions'), '>', 1000, 'which are merged');

{
	my $before = $subscriber->query('SELECT pg_current_xact_id()');
	($our) = after_backlog(300,
		"INSERT INTO line SELECT i * 10 + g, repeat('x', 250), 0 FROM generate_series(0, 9) g; UPDATE line SET state = 1 WHERE id / 10 = i",
		"SELECT pg_current_xact_id()::text::bigint - $before");
	cmp_ok($our, '<=', 310, 'a transaction takes no more than one transaction id');
}

# Two subscriptions update the same rows in opposite orders, one row in each transaction.
{
	my $table = 'CREATE TABLE common (id int PRIMARY KEY, %s); INSERT INTO common (id) SELECT generate_series(0, 199);';
	my @names = qw(up down);
	my $connection = $publisher->connstr;
	$subscriber->query(sprintf $table, 'up int, down int');
	for my $name (@names)
	{
		$publisher->query("CREATE DATABASE $name");
		$publisher->safe_psql($name, sprintf($table, "$name int") . 'CREATE PUBLICATION common FOR TABLE common');
		$subscriber->query("CREATE SUBSCRIPTION $name CONNECTION '$connection dbname=$name' PUBLICATION common WITH (copy_data = off)");
	}
	my $user = $subscriber->background_psql('postgres');
	my $log = $subscriber->log_of(
		sub {
			$user->query_safe('BEGIN; LOCK common');
			$publisher->safe_psql('up', $subscriber->each_of(2000, 'UPDATE common SET up = i WHERE id = i % 200'));
			$publisher->safe_psql('down', $subscriber->each_of(2000, 'UPDATE common SET down = i WHERE id = 199 - i % 200'));
			$subscriber->wait_until("SELECT count(*) FROM pg_locks WHERE relation = 'common'::regclass AND NOT granted", 2);
			$user->quit;
			$subscriber->wait_until('SELECT min(up), min(down) FROM common', '1801|1801');
		});
	is($subscriber->query("SELECT count(*) FROM headway.apply WHERE subname IN ('up', 'down') AND merged_transactions > 0"),
		2, 'two subscriptions merge their updates of one table');
	unlike($log, qr/deadlock/, 'and never wait for each other in a cycle');
	$subscriber->query("DROP SUBSCRIPTION $_") for @names;
}

$subscriber->set('pg_headway.debug_force_apply_pool' => 'on');
for my $case (
	[ 'waits for its turn', 'SELECT', 'ALTER TABLE t ADD CHECK (id > 0)' ],
	[ 'waits for its turn', 'SELECT', 'SELECT FROM t WHERE id = 3 FOR UPDATE' ],
	[ 'is slow before its turn', 'INSERT INTO stall VALUES (2000)', 'UPDATE t SET value = value WHERE id = 3' ])
{
	my ($state, $more, $statement) = @$case;
	$subscriber->backlog('SELECT');
	$subscriber->prime;
	$subscriber->hold_at_gate('SELECT');
	$publisher->query("BEGIN; UPDATE t SET value = value + 1 WHERE id = 3; $more; COMMIT");
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass");
	$subscriber->wait_until("SELECT xmax <> 0 FROM t WHERE id = 3");
	is($subscriber->error_of("SET lock_timeout = '1500ms'; $statement"), '', "a worker that $state gives way to: $statement");
	$subscriber->open_gate;
	$subscriber->catch_up;
	is($subscriber->contents('t'), $publisher->contents('t'), 'and its change arrives');
}

$subscriber->backlog(
	$subscriber->each_of(200, 'INSERT INTO line VALUES (-i)') . 'TRUNCATE line;' . $subscriber->each_of(300, 'INSERT INTO line VALUES (i)'));
$_->catch_up for $subscriber, $stock;
is($subscriber->statistics("SELECT n_live_tup, n_ins_since_vacuum FROM pg_stat_user_tables WHERE relname = 'line'"),
	'300|300', "a TRUNCATE resets the workers' earlier counts, and not their later ones");

$_->set(gin_pending_list_limit => '512kB') for $subscriber, $stock;
$subscriber->set('pg_headway.apply_batch_size' => 4);
$_->query("CREATE INDEX words ON line USING gin (to_tsvector('simple', filler))") for $subscriber, $stock;
($our, $stocks) = after_backlog(3000, "INSERT INTO line SELECT -i, string_agg('w' || (i * 30 + g) % 1000, ' ') FROM generate_series(1, 30) g",
	"SELECT pg_relation_size('words')");
cmp_ok($our, '<=', 1.1 * $stocks, "workers let a GIN index's pending list grow no longer than on stock");
is($subscriber->query("SET enable_seqscan = off; SELECT count(*) FROM line WHERE to_tsvector('simple', filler) @@ 'w30'"), 90, 'and lose no entry');

done_testing();
