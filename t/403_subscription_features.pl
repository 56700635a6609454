# What subscriptions can do, with a pool, in the middle of a backlog.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, 'pg_headway.apply_buffer_size' => '256kB');
$subscriber->both(
	'CREATE TABLE t (id int PRIMARY KEY, a text, b text, twice int GENERATED ALWAYS AS (id * 2) STORED)');
$subscriber->join_publisher(with => 'two_phase');
$subscriber->wait_until("SELECT subtwophasestate = 'e' FROM pg_subscription");

my $next_id = 0;

sub small_transactions
{
	return join '', map { "INSERT INTO t (id, a, b) VALUES (" . ++$next_id . ", 'a', 'b');" } 1 .. $_[0] // 100;
}

sub large_insert
{
	my $first = $next_id + 1;
	$next_id += 2000;
	return "INSERT INTO t (id, a, b) SELECT i, md5(i::text), 'b' FROM generate_series($first, $next_id) i;";
}

sub around
{
	my ($what, $sql, $counter) = @_;
	$subscriber->query('SELECT headway.reset_stats()');
	$subscriber->backlog(small_transactions() . $sql . small_transactions() . "UPDATE t SET b = id WHERE id % 500 = 0");
	$subscriber->catch_up;
	is($subscriber->contents('(SELECT id, a, b, twice FROM t)'), $publisher->contents('(SELECT id, a, b, twice FROM t)'), $what);
	cmp_ok($subscriber->applied($_), '>', 0, "with $_") for 'parallel_transactions', $counter // ();
	return;
}

around('a plain backlog', '');
cmp_ok($subscriber->applied('batches'), '<', $subscriber->applied('parallel_transactions'), 'is merged');
around('a prepared transaction', 'BEGIN;' . small_transactions(1) . "PREPARE TRANSACTION 'p';" . small_transactions() . "COMMIT PREPARED 'p';", 'serial_streamed');
around('one that is rolled back', 'BEGIN;' . small_transactions(1) . "PREPARE TRANSACTION 'p';" . small_transactions() . "ROLLBACK PREPARED 'p';");
$subscriber->backlog(sub { $subscriber->query('ALTER SUBSCRIPTION subscriber SET (two_phase = off)') });

my $swap = 'ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b;';
for my $streaming (qw(parallel on off))
{
	$subscriber->query("ALTER SUBSCRIPTION subscriber SET (streaming = $streaming)");
	around("a large transaction with streaming = $streaming", large_insert(), $streaming eq 'off' ? 'serial_oversized' : 'serial_streamed');

	# The new description may come only inside the streamed transaction.
	$subscriber->backlog("TRUNCATE t; INSERT INTO t (id, a, b) VALUES (-1, 'a', 'b'); BEGIN; $swap" . large_insert() . "COMMIT; INSERT INTO t (id, a, b) VALUES (-2, 'a', 'b')");
	$subscriber->catch_up;
	is($subscriber->query('SELECT a, b FROM t WHERE id < 0'), "a|b\na|b", 'swapped columns keep their names');
	$publisher->query('TRUNCATE t');
}

$subscriber->query('ALTER TABLE t ADD c int');
around('a new column', 'ALTER TABLE t ADD c int;', 'serial_schema');

{
	$subscriber->both('CREATE TABLE late (id int PRIMARY KEY)');
	$subscriber->hold_at_gate('INSERT INTO late VALUES (0)');
	$publisher->query(join '', map { "INSERT INTO late VALUES ($_);" } 1 .. 50);
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION');
	$publisher->query(join '', map { "INSERT INTO late VALUES ($_);" } 51 .. 100);
	$subscriber->open_gate;
	$subscriber->wait_for_subscription_sync($publisher, 'subscriber');
	$subscriber->prime;
	is($subscriber->contents('late'), $publisher->contents('late'), 'REFRESH PUBLICATION during a backlog');
}

for my $workers (0, 2)
{
	$subscriber->hold_at_gate(small_transactions(1));
	$publisher->query(small_transactions());
	$subscriber->set('pg_headway.apply_workers' => $workers);
	$subscriber->open_gate;
	$subscriber->catch_up;
	$subscriber->prime;
	$subscriber->wait_until("SELECT count(*) <= $workers FROM headway.apply_workers");
	is($subscriber->query('SELECT count(*) FROM t'), $publisher->query('SELECT count(*) FROM t'), "a reload to $workers workers during a backlog");
	$subscriber->set('pg_headway.apply_workers' => 1);
	$subscriber->prime;
}

{
	my $from = "SELECT pg_replication_origin_session_setup('%s');" . '%s' . 'SELECT pg_replication_origin_session_reset();';
	$publisher->query("SELECT pg_replication_origin_create('$_')") for qw(x y);
	$subscriber->query('SELECT headway.reset_stats()');
	$subscriber->backlog(join '', map { sprintf $from, $_, "INSERT INTO late VALUES (-" . ++$next_id . ');' } qw(x y x y));
	$subscriber->catch_up;
	is($subscriber->query('SELECT count(DISTINCT xmin::text) FROM late WHERE id < 0'), 4, 'transactions of different origins are not merged');
}

# A second subscription, with an owner's own settings, a row filter and a column list.
$publisher->query(
	'CREATE DATABASE second');
$publisher->safe_psql('second',
	'CREATE TABLE filtered (id int PRIMARY KEY, shown int, hidden int);
	CREATE PUBLICATION part FOR TABLE filtered (id, shown) WHERE (id % 2 = 0)');
$subscriber->query(
	"CREATE ROLE subscription_owner LOGIN SUPERUSER; CREATE ROLE table_owner;
	ALTER ROLE subscription_owner SET pg_headway.apply_workers = 3;
	CREATE TABLE filtered (id int PRIMARY KEY, shown int, who name CHECK (who = current_user) DEFAULT 'table_owner');
	ALTER TABLE filtered OWNER TO table_owner; SET ROLE subscription_owner;
	CREATE SUBSCRIPTION second CONNECTION '" . $publisher->connstr . " dbname=second' PUBLICATION part WITH (disable_on_error)");
$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
$publisher->safe_psql('second', join '', map { "INSERT INTO filtered VALUES ($_, $_, 0);" } 1 .. 100);
$subscriber->wait_until("SELECT parallel_transactions FROM headway.apply WHERE subname = 'second'", 50);
like($subscriber->query("SELECT workers FROM headway.apply WHERE subname = 'second'"), qr/^[03]$/, "the owner's setting sizes the pool, until it is idle");
is($subscriber->query('SELECT count(*), sum(shown) FROM filtered'), '50|2550', "workers apply as the table's owner");
$subscriber->query(
	"ALTER SUBSCRIPTION second SET (run_as_owner); ALTER TABLE filtered ALTER who SET DEFAULT 'subscription_owner'");
$publisher->safe_psql('second', 'INSERT INTO filtered VALUES (102, 0, 0)');
$subscriber->wait_until('SELECT who FROM filtered WHERE id = 102', 'subscription_owner');
$subscriber->query('DROP SUBSCRIPTION second');
cmp_ok($subscriber->query("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker'"), '<=', 1, 'DROP SUBSCRIPTION ends its pool');

$subscriber->configure(track_commit_timestamp => 'on');
$subscriber->restart;
$subscriber->backlog('TRUNCATE late;' . join '', map { "INSERT INTO late VALUES ($_);" } 1 .. 50);
$subscriber->catch_up;
is($subscriber->query('SELECT count(DISTINCT pg_xact_commit_timestamp(xmin)) FROM late'), 50, 'commit timestamps are kept apart');

$subscriber->configure(track_commit_timestamp => 'off', synchronous_standby_names => 'standby', synchronous_commit => 'local');
$subscriber->query("ALTER SUBSCRIPTION subscriber SET (synchronous_commit = 'on')");
$subscriber->restart;
$subscriber->wait_until_active('parallel_apply');
$publisher->query('INSERT INTO late VALUES (1000)');
my $end = $publisher->lsn('flush');
$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker' AND wait_event = 'SyncRep'");
is($publisher->query("SELECT coalesce(flush_lsn < '$end', true) FROM pg_stat_replication"), 't', "workers wait for the subscriber's own standbys");

$subscriber->configure(synchronous_standby_names => '', max_worker_processes => 4);
$subscriber->restart;
$publisher->query(small_transactions());
$subscriber->catch_up;
like($subscriber->status_detail, qr/^t\|Subscription "subscriber": .*no worker slot is spare. Raise "max_worker_processes"/, 'with no spare slot, the status says why');
is($subscriber->applied('serial_no_pool'), 100, 'and it applies inline');

done_testing();
