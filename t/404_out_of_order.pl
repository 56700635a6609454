# preserve_commit_order = off: each transaction is still applied exactly once.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Headway::Wait;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher');
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, 'pg_headway.preserve_commit_order' => 'off');

# Without a key, a second application would go unnoticed by all but the count.
$subscriber->both('CREATE TABLE log (what text); CREATE TABLE u (id int PRIMARY KEY, code int UNIQUE)');
$subscriber->join_publisher;

sub markers
{
	my @markers = glob $subscriber->state_file('apply_gaps_*');
	return scalar @markers;
}

sub make_gap
{
	my ($ahead) = @_;
	$subscriber->set('pg_headway.preserve_commit_order' => 'off');
	$subscriber->prime;
	$publisher->query("TRUNCATE log; INSERT INTO log VALUES ('first')");
	$subscriber->catch_up;
	$subscriber->hold_at_gate("INSERT INTO log VALUES ('behind')");
	my $gap_end = $publisher->lsn('flush');
	$publisher->query($ahead // "INSERT INTO log VALUES ('ahead')");
	$subscriber->wait_until('SELECT batches_out_of_order = 1 FROM headway.apply');
	return $gap_end;
}

sub ends_equal
{
	my ($what) = @_;
	$subscriber->catch_up;
	is($subscriber->contents('log'), $publisher->contents('log'), $what);
	return;
}

my $gap_end = make_gap();
is($subscriber->query("SELECT string_agg(what, ' ' ORDER BY what) FROM log"), 'ahead first', 'a transaction commits ahead of an older one');
is($subscriber->query("SELECT remote_lsn < '$gap_end' FROM pg_replication_origin_status"), 't', 'the origin stays behind the gap');
is($publisher->query("SELECT flush_lsn < '$gap_end' FROM pg_stat_replication"), 't', 'and so does the feedback');
like($subscriber->error_of('DROP EXTENSION pg_headway'), qr/applies transactions out of order.*HINT/s, 'its record cannot be dropped');
$subscriber->open_gate;
ends_equal('the gap closes');
$subscriber->wait_until('SELECT count(*) = 0 FROM headway.applied_ahead');

make_gap();
$subscriber->query('CHECKPOINT');
$subscriber->power_cut;
$subscriber->open_gate;
$subscriber->configure(shared_preload_libraries => '');
like($subscriber->refusal, qr/only pg_headway can recover/, 'with a gap, the server needs the library');
$subscriber->configure(shared_preload_libraries => 'pg_headway', 'pg_headway.apply_workers' => 0, 'pg_headway.preserve_commit_order' => 'on');
$subscriber->start;
ends_equal('after a crash the record is honoured, whatever the settings');
wait_for('the marker to go', sub { !markers() });
$subscriber->set('pg_headway.apply_workers' => 4);

# The second time, the publisher would stream the transaction that is ahead.
$publisher->set(logical_decoding_work_mem => '64MB');
make_gap("INSERT INTO log SELECT md5(i::text) FROM generate_series(1, 2000) i");
$publisher->set(logical_decoding_work_mem => '64kB');
$subscriber->query('CHECKPOINT');
$subscriber->power_cut;
$subscriber->open_gate;
$subscriber->start;
$subscriber->wait_for_log(qr/will restart to resume streaming/);
ends_equal('also for a transaction that would now be streamed');

make_gap();
$subscriber->stop;
$subscriber->open_gate;
is(markers(), 0, 'a clean stop closes the gap');
$subscriber->use_stock(1);
$subscriber->start;
ends_equal('so that stock can go on');
$subscriber->stop;
$subscriber->use_stock(0);
$subscriber->start;

$subscriber->prime;
$publisher->query('INSERT INTO u VALUES (0, 0)');
$subscriber->catch_up;
$subscriber->hold_at_gate('INSERT INTO u VALUES (1, 1); DELETE FROM u WHERE id = 1');
$publisher->query('INSERT INTO u VALUES (2, 1)');
$subscriber->wait_for_turn_waiters(1);
$subscriber->open_gate;
$subscriber->catch_up;
is($subscriber->contents('u'), $publisher->contents('u'), 'a table with another unique index keeps its order');

$subscriber->set('pg_headway.preserve_commit_order' => 'on');
wait_for('the marker to go', sub { !markers() });
$subscriber->query('DROP EXTENSION pg_headway');
$subscriber->set('pg_headway.preserve_commit_order' => 'off');
$publisher->query("INSERT INTO log VALUES ('no extension')");
ends_equal('without the extension it still applies');
$subscriber->create_extension;
like($subscriber->status_detail, qr/^t\|.*keeps the commit order. Run CREATE EXTENSION/, 'in order, and says why');

make_gap();
$subscriber->query('CHECKPOINT');
$subscriber->power_cut;
$subscriber->open_gate;
$subscriber->configure(max_logical_replication_workers => 0);
$subscriber->start;
$subscriber->query('DROP SUBSCRIPTION subscriber');
is(markers() . $subscriber->query('SELECT count(*) FROM headway.applied_ahead'), '00', 'DROP SUBSCRIPTION removes the marker and the records');

done_testing();
