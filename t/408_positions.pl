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

done_testing();
