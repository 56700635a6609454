# The pool leaves others their share, and is stock where tables come and go.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher');
$publisher->query('CREATE TABLE t (id int); CREATE PUBLICATION chosen FOR TABLE gate, t');
my $subscriber = Headway::Subscriber->launch(
	'subscriber', $publisher,
	max_worker_processes => 8,
	max_locks_per_transaction => 10,
	max_connections => 10,
	max_wal_senders => 0,
	max_prepared_transactions => 0);
$subscriber->query('CREATE TABLE t (id int)');
$subscriber->subscribe($publisher, 'chosen', with => 'binary, disable_on_error');

sub refresh
{
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION');
	$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
	$subscriber->prime;
	return;
}

sub publish
{
	my ($sql) = @_;
	$publisher->query($sql);
	$subscriber->catch_up;
	return;
}

refresh();
publish('INSERT INTO t VALUES (1)');
$publisher->query('ALTER PUBLICATION chosen DROP TABLE t');
refresh();
$subscriber->query('TRUNCATE t');
publish('ALTER PUBLICATION chosen ADD TABLE t; INSERT INTO t VALUES (2)');
is($subscriber->query('TABLE t'), '', 'a table that has left the subscription is left alone');
refresh();
is($subscriber->contents('t'), $publisher->contents('t'), 'and has each row once when it returns');

$subscriber->query('CREATE TABLE wide (id int) PARTITION BY LIST (id);'
	  . join '', map { "CREATE TABLE wide_$_ PARTITION OF wide FOR VALUES IN ($_);" } 1 .. 1500);
$publisher->query('CREATE TABLE wide (id int); ALTER PUBLICATION chosen ADD TABLE wide');
refresh();
like($subscriber->error_of('BEGIN; LOCK wide IN SHARE MODE'), qr/out of shared memory/, 'a tree can have more partitions than there are locks');
$subscriber->query('SELECT headway.reset_stats()');
publish('INSERT INTO wide VALUES (7)');
is($subscriber->applied('parallel_transactions'), 1, 'and the pool still applies to it');

{
	$subscriber->set(wal_receiver_timeout => '4s');
	$subscriber->prime;
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; LOCK t IN SHARE MODE');
	$publisher->query('INSERT INTO t VALUES (3)');
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_locks WHERE waitstart < now() - interval '4.5s'");
	$user->quit;
	$subscriber->wait_until('SELECT count(*) = 3 FROM t');
	my $unblocked = $subscriber->query('SELECT now()');
	$subscriber->wait_until("SELECT last_msg_receipt_time > timestamptz '$unblocked' + '1s' FROM pg_stat_subscription");
	is($subscriber->query('SELECT subenabled FROM pg_subscription'), 't', 'a long lock wait is not taken for a silent publisher');
	$subscriber->set(wal_receiver_timeout => '60s');
}

$subscriber->wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'pg_headway apply worker'");
is($subscriber->query('SELECT mode, workers FROM headway.apply'), 'inline|0', 'an idle subscription has no workers');

$subscriber->hold_at_gate('SELECT');
is($subscriber->query('SELECT workers FROM headway.apply'), 4, 'a busy one takes the spare slots');
for my $name (qw(second third))
{
	$subscriber->both("CREATE TABLE $name (id int)");
	$publisher->query("INSERT INTO $name VALUES (1); CREATE PUBLICATION $name FOR TABLE $name");
	$subscriber->subscribe($publisher, $name, name => $name);
}
is($subscriber->query('TABLE second UNION ALL TABLE third'), "1\n1", 'a pool gives slots back for other subscriptions');
$subscriber->open_gate;
$subscriber->query('DROP SUBSCRIPTION second; DROP SUBSCRIPTION third');

{
	# The leader waits for a user's lock, with a batch queued behind the one that it redoes.
	$subscriber->wait_until('SELECT sum(workers) = 0 FROM headway.apply');
	my $user = $subscriber->background_psql('postgres');
	$subscriber->hold_at_gate('INSERT INTO t VALUES (5)');
	$publisher->query('INSERT INTO wide VALUES (8)');
	$subscriber->wait_for_turn_waiters(1);
	$user->query_safe('BEGIN; LOCK t IN SHARE MODE');
	$subscriber->open_gate;
	$subscriber->wait_until('SELECT count(*) = 1 FROM pg_stat_subscription JOIN pg_locks USING (pid) WHERE NOT granted');
	$subscriber->set(max_parallel_workers_per_gather => 8);
	$subscriber->wait_until('SELECT count(*) = 0 FROM headway.apply_workers');
	$user->quit;
	$subscriber->catch_up;
	is($subscriber->query("SELECT max(id) FROM t UNION ALL TABLE wide_8"), "5\n8", 'a leader that all workers have left applies their batches');
	$subscriber->set(max_parallel_workers_per_gather => 2);
}

$publisher->query('CREATE TABLE names (id text PRIMARY KEY); ALTER PUBLICATION chosen ADD TABLE names');
$subscriber->query('CREATE TABLE names (id name PRIMARY KEY)');
refresh();
like(
	$subscriber->log_of(
		sub {
			$subscriber->backlog("INSERT INTO names VALUES ('fits'); INSERT INTO names VALUES (repeat('x', 100))");
			$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
		}),
	qr/identifier too long.*finished at/s,
	"a key that cannot be read gives stock's error");
is($subscriber->query('TABLE names'), 'fits', 'after all before it is applied');

my $cramped = Headway::Subscriber->launch('cramped', $publisher, dynamic_shared_memory_type => 'mmap', exit_on_error => 'on', 'pg_headway.apply_workers' => 0);
my $segments = $cramped->data_dir . '/pg_dynshmem';
$publisher->query('CREATE PUBLICATION one FOR TABLE t');
$cramped->query('CREATE TABLE t (id int)');
$cramped->subscribe($publisher, 'one', with => 'copy_data = off');
chmod 0500, $segments or die "could not chmod $segments: $!";
$cramped->set('pg_headway.apply_workers' => 4);
$cramped->wait_until_active('parallel_apply');
$publisher->query('INSERT INTO t VALUES (4)');
$cramped->wait_for_log(qr/WARNING: .* shared memory segment/);
$publisher->wait_for_catchup('cramped');
is($cramped->query('TABLE t'), 4, 'without shared memory for a pool, rows still arrive');
is($cramped->applied('serial_no_pool'), 1, 'inline');
like($cramped->status_detail, qr/shared memory/, 'and the status says why');
chmod 0700, $segments or die "could not chmod $segments: $!";

done_testing();
