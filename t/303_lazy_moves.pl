# Slots move between stock and hooked servers; walsenders and standbys decode too.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = decoding_node('node');
$node->start;
$node->query('CREATE EXTENSION pg_headway; CREATE TABLE t (id int)');
create_slots($node);

my $round = 0;

# Leaves a prepared transaction open across a storm and a serialized snapshot.
sub open_history ()
{
	$round++;
	$node->query("BEGIN; INSERT INTO t VALUES ($round); PREPARE TRANSACTION 'long'");
	$node->query(storm(30) . "; CREATE TABLE made_$round (id int); CHECKPOINT; INSERT INTO probed VALUES (1); CHECKPOINT");
	return;
}

sub close_history ()
{
	$node->query("INSERT INTO made_$round VALUES (1); " . storm(5) . "; COMMIT PREPARED 'long'");
	return;
}

sub switch_to ($stock)
{
	$node->stop;
	$node->use_stock($stock);
	$node->start;
	return;
}

sub digests ($from, %way)
{
	return [ map { $_->[0] } decode($from, map { +{ %way, slot => $_, digest => 1 } } @plugins) ];
}

for my $starts_on_stock (1, 0)
{
	switch_to($starts_on_stock);
	$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');
	$node->query("SET pg_headway.lazy_snapshots = on; SELECT pg_create_logical_replication_slot('$_', '$_')") for @plugins;
	open_history();
	digests($node, lazy => 'on', consume => 1);
	ok(scalar(() = glob $node->data_dir . '/pg_logical/snapshots/*.snap'), 'a snapshot has been serialized');
	close_history();
	my $before = digests($node, lazy => 'on');

	switch_to(!$starts_on_stock);
	same_rows(digests($node, lazy => 'on'), $before, $starts_on_stock ? "stock's slots decode lazily" : 'lazy slots decode on stock');
	cmp_ok($node->counter('decoding', 'snapshots_deferred'), '>', 0, 'as the counter shows') if $starts_on_stock;
}
switch_to(0);
digests($node, consume => 1);

my $standby = $node->new_standby('standby');
$standby->configure(hot_standby_feedback => 'on', 'pg_headway.lazy_snapshots' => 'on');
$standby->start;
$standby->create_logical_slot_on_standby($node, $_, 'postgres') for qw(polled streamed);
open_history();
close_history();
$node->wait_for_catchup($standby);

my ($lazy, $eager) = decode($standby, map { +{ slot => 'polled', plugin => 'test_decoding', lazy => $_ } } qw(on off));
same_rows($lazy, $eager, 'a standby decodes alike');
my $streamed = $standby->pg_recvlogical_upto('postgres', 'streamed', $node->lsn('flush'), $PostgreSQL::Test::Utils::timeout_default);
is($streamed, join('', map { "$_->[2]\n" } @$eager), 'and so does a walsender');
is($standby->query('SELECT count(*) FROM headway.decoding WHERE snapshots_deferred > 0'), 2, 'both lazily');

done_testing();
