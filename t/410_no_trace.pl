# Nobody can tell from errors, isolation or statistics that workers have helped.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch(
	'subscriber', $publisher,
	'pg_headway.debug_force_apply_pool' => 'off',
	default_transaction_isolation => 'serializable');
$subscriber->both('CREATE TABLE t (id int PRIMARY KEY, value int); INSERT INTO t SELECT 2 * i, 0 FROM generate_series(1, 2000) i');
$publisher->query(
	'CREATE TABLE sited (id int); CREATE TABLE computed (id int); CREATE TYPE pair AS (a int, b int); CREATE TABLE pairs (id pair)');
$subscriber->query(
	q{CREATE FUNCTION seen(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
		IF EXISTS (SELECT FROM headway.apply_workers WHERE pid = pg_backend_pid()) THEN RAISE WARNING 'called by a worker'; END IF;
		RETURN n; END $$;
	CREATE EXTENSION postgres_fdw; CREATE SERVER others FOREIGN DATA WRAPPER postgres_fdw;
	CREATE TABLE sited (id int, site text DEFAULT 'here') PARTITION BY LIST (site);
	CREATE TABLE sited_here PARTITION OF sited FOR VALUES IN ('here');
	CREATE FOREIGN TABLE sited_others PARTITION OF sited DEFAULT SERVER others;
	CREATE TABLE computed (id int) PARTITION BY RANGE ((id + public.seen(0)));
	CREATE TABLE computed_all PARTITION OF computed DEFAULT;
	CREATE DOMAIN checked AS int CHECK (public.seen(VALUE) > 0);
	CREATE TYPE pair AS (a checked, b int); CREATE TABLE pairs (id pair PRIMARY KEY);
	CREATE TABLE own (n int); INSERT INTO own VALUES (0)});
$subscriber->join_publisher(with => 'copy_data = off');

# A streamed transaction with updates gets a trial of reading ahead.
{
	my $user = $subscriber->background_psql('postgres', on_error_stop => 0);
	$user->query_safe('BEGIN; SELECT n FROM own');
	$subscriber->query('UPDATE own SET n = 1');
	my $log = $subscriber->log_of(
		sub {
			$publisher->query(
				q{DO $$ BEGIN FOR i IN 1..500 LOOP
					UPDATE t SET value = 1 WHERE id BETWEEN 8 * i - 7 AND 8 * i;
					INSERT INTO sited VALUES (i); INSERT INTO computed VALUES (i); INSERT INTO pairs VALUES ((i, i)::pair);
				END LOOP; END $$});
			$subscriber->catch_up;
		});
	cmp_ok($subscriber->applied('read_ahead_changes'), '>', 0, 'workers read ahead');
	unlike($log, qr/signal|ERROR|called by a worker/, "beside a foreign partition, without a crash, and in no user's function");
	is($user->query('INSERT INTO t VALUES (1001, 0); COMMIT; SELECT count(*) FROM t'), 2001, 'a serializable transaction is not cancelled for it');
	$user->quit;
	$subscriber->backlog('SELECT');
	$subscriber->wait_until("SELECT n_tup_upd = 2000 FROM pg_stat_user_tables WHERE relname = 't'");
	is($subscriber->query("SELECT sum(idx_scan) FROM pg_stat_user_tables WHERE relname IN ('t', 'pairs')"), 2000, 'and it counts as no scan');
}

done_testing();
