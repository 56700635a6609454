# Workers apply under their leader's settings, however much later they start.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, timezone => 'UTC');

# The check logs the settings of the process that applies a row.
$publisher->query('CREATE TABLE days (day timestamp PRIMARY KEY, n int); CREATE TABLE probe (n int); CREATE TABLE noisy (n int)');
$subscriber->query(
	q{CREATE TABLE days (day timestamptz PRIMARY KEY, n int);
	CREATE FUNCTION show_settings() RETURNS bool LANGUAGE plpgsql AS $$
	BEGIN
		RAISE WARNING 'under % % % %', current_user, current_setting('TimeZone'), current_setting('DateStyle'), current_setting('work_mem');
		RETURN true;
	END $$;
	CREATE TABLE probe (n int CHECK (public.show_settings()));
	CREATE TABLE noisy (n int);
	CREATE FUNCTION set_locally() RETURNS trigger LANGUAGE plpgsql AS $$
	BEGIN
		SET LOCAL TimeZone = 'Europe/Paris';
		PERFORM public.gate_is_open();
		RETURN NEW;
	END $$;
	CREATE TRIGGER set_locally BEFORE INSERT ON noisy FOR EACH ROW EXECUTE FUNCTION set_locally();
	ALTER TABLE noisy ENABLE ALWAYS TRIGGER set_locally;
	CREATE ROLE team SUPERUSER; CREATE ROLE member LOGIN SUPERUSER;
	ALTER ROLE member SET role = team; ALTER ROLE member SET work_mem = '7MB';
	ALTER ROLE member SET default_transaction_read_only = on; ALTER ROLE member SET client_encoding = 'LATIN1'});
$subscriber->join_publisher(with => 'run_as_owner, streaming = off');
$subscriber->query('ALTER SUBSCRIPTION subscriber OWNER TO member');
$subscriber->backlog("INSERT INTO days SELECT '2020-01-01'::timestamp + i * interval '1 day', 0 FROM generate_series(1, 100) i");
$subscriber->catch_up;

# Returns the settings under which a worker applies a row.
sub workers_settings
{
	my $before = $subscriber->applied('parallel_transactions');
	my $log = $subscriber->log_of(
		sub {
			$publisher->query('INSERT INTO probe VALUES (0)');
			$subscriber->catch_up;
		});
	return $subscriber->applied('parallel_transactions') > $before ? join ';', $log =~ /WARNING:  under (.*)/g : 'no worker';
}

sub await_no_workers
{
	$subscriber->wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker'");
	return;
}

await_no_workers();
$subscriber->query(
	"ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'; ALTER ROLE member RESET ALL;
	ALTER ROLE member RENAME TO renamed; CREATE ROLE member");
$publisher->query('UPDATE days SET n = 1');
$subscriber->catch_up;
is($subscriber->query('SELECT sum(n) FROM days'), 100, 'a new pool finds the rows after ALTER DATABASE has set TimeZone');
is(workers_settings(), 'team UTC ISO, MDY 7MB', "it has the leader's role and settings, although the owner has lost them and its name");

$subscriber->set(DateStyle => 'ISO, DMY', work_mem => '9MB');
is(workers_settings(), 'team UTC ISO, DMY 7MB', "a reload reaches workers, and does not override the owner's settings");

# The pool is idle for so long that the leader replaces it within the transaction.
my $gate = $subscriber->background_psql('postgres');
$gate->query_safe('SELECT pg_advisory_lock(1)');
$publisher->query('INSERT INTO noisy SELECT generate_series(1, 200)');
$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
sleep 3;
$gate->quit;
$subscriber->catch_up;
is(workers_settings(), 'team UTC ISO, DMY 7MB', "a pool that starts within a transaction does not keep a trigger's SET LOCAL");

done_testing();
