# Particular histories: storms, overflow, wraparound, exports and a stock crash.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = decoding_node('node');
$node->configure(shared_buffers => '64MB');

# A few hundred transactions short of wraparound, with the catalogs frozen.
for my $xid (1_500_000_000, 3_000_000_000, 2**32 - 300)
{
	$node->start;
	$node->query('ALTER DATABASE template0 ALLOW_CONNECTIONS true');
	$node->safe_psql($_, 'VACUUM (FREEZE)') for qw(template0 template1 postgres);
	$node->stop;
	system_or_bail('pg_resetwal', '-x' => $xid, '-u' => $xid - 1_500_000_000 + 1000, $node->data_dir);
	append_to_file(sprintf('%s/pg_xact/%04X', $node->data_dir, $xid / 2**20), "\0" x 2**18);
}
$node->start;
$node->query('VACUUM (FREEZE); CREATE EXTENSION pg_headway; CREATE TABLE t (id int)');
create_slots($node);

sub same_either_way ($what, %way)
{
	for my $slot (@plugins)
	{
		my ($lazy, $eager) = decode($node, map { +{ %way, slot => $slot, lazy => $_, digest => 1 } } qw(on off));
		same_rows($lazy, $eager, "$what: $slot");
	}
	return;
}

sub consume ()
{
	decode($node, map { +{ slot => $_, lazy => 'on', consume => 1, digest => 1 } } @plugins);
	$node->query('SELECT headway.reset_stats(), pg_stat_reset_replication_slot(NULL)');
	return;
}

sub beside_long_transaction ($sql)
{
	my $session = $node->background_psql('postgres');
	$session->query_safe('BEGIN; INSERT INTO t VALUES (1); CREATE TABLE own (id int); DROP TABLE own');
	$node->query("SET synchronous_commit = off; $sql; CREATE TABLE latest (id int); INSERT INTO probed VALUES (1)");
	$session->query_safe('INSERT INTO t VALUES (2); INSERT INTO latest VALUES (3); COMMIT');
	$session->quit;
	$node->query('INSERT INTO t VALUES (4); DROP TABLE latest');
	return;
}

sub spilled ($lazy, $memory)
{
	$node->query('SELECT pg_stat_reset_replication_slot(NULL)');
	decode($node, { slot => 'pgoutput', lazy => $lazy, memory => $memory, digest => 1 });
	return $node->query("SELECT spill_bytes FROM pg_stat_replication_slots WHERE slot_name = 'pgoutput'");
}

beside_long_transaction(storm(400));
is($node->query("SELECT pg_current_xact_id() > '4294967296'"), 't', 'the storm has crossed the wraparound');
same_either_way('wraparound');
same_either_way('wraparound at 64 kB', memory => '64kB');
cmp_ok(spilled('off', '256kB'), '>', 1_000_000, 'stock spills the idle transaction');
is(spilled('on', '256kB'), 0, 'with lazy snapshots it accumulates nothing');
consume();

# Stock's list of distributed invalidations holds 8 MB; this is about 10.
beside_long_transaction(storm(110, 1500));
same_either_way('invalidation overflow');
same_either_way('invalidation overflow at 64 kB', memory => '64kB');
cmp_ok($node->counter('decoding', 'snapshots_deferred'), '>', 0, 'they were deferred');
is_deeply([ glob $node->data_dir . '/pg_replslot/*/xid*' ], [], 'no spill file is left');
consume();

{
	$node->set('pg_headway.lazy_snapshots' => 'on');
	my $replication = $node->background_psql('postgres', replication => 'database');
	my $blocker = $node->background_psql('postgres');
	$blocker->query_safe('BEGIN; INSERT INTO t VALUES (10)');
	$replication->query_until(qr/asked/, "\\echo asked\nCREATE_REPLICATION_SLOT exporting TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export');\n");
	$node->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'walsender' AND wait_event = 'transactionid'");
	$node->query(storm(5) . '; INSERT INTO t VALUES (11)');
	$blocker->query_safe('COMMIT');
	my ($snapshot) = $replication->query_until(qr/pgoutput/, '') =~ /\|([0-9A-F]+-[0-9A-F-]+)\|/;
	$node->query('INSERT INTO t VALUES (12)');
	is( $node->query(
			"BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '$snapshot';
			SELECT string_agg(id::text, ' ' ORDER BY id) FROM t WHERE id >= 10"),
		'10 11', 'an exported snapshot sees exactly what came before its slot');
	$_->quit for $replication, $blocker;
	consume();
}

# Stock crashes on this, or sends a STREAM ABORT that nobody asked for.
$node->query(
	'BEGIN; INSERT INTO t SELECT generate_series(1, 400); SAVEPOINT s;
	INSERT INTO t SELECT generate_series(1, 200); ROLLBACK TO s; ROLLBACK; INSERT INTO t VALUES (5)');
for my $lazy (qw(off on))
{
	my ($text, $binary) = decode($node, map { +{ slot => $_, lazy => $lazy, memory => '64kB' } } qw(test_decoding pgoutput));
	is(join('', map { substr $_->[2], 0, 1 } @$text, @$binary), 'BtCBRIC', "an aborted subtransaction yields nothing, with the setting $lazy");
}

# The subtransaction is streamed, and then spilled while empty, with the TOAST chunks.
$node->query(
	q{CREATE TABLE toasted (value text STORAGE EXTERNAL);
	SELECT pg_create_logical_replication_slot('alternating', 'test_decoding');
	BEGIN; SAVEPOINT small; INSERT INTO toasted VALUES ('x'); RELEASE small;
	INSERT INTO toasted VALUES (repeat('x', 10000)); COMMIT});
for my $lazy (qw(off on))
{
	my ($rows) = decode($node, { slot => 'alternating', plugin => 'test_decoding', lazy => $lazy, stream => 'immediate' });
	is(scalar(grep { $_->[2] =~ /^streaming change/ } @$rows), 2, "streaming and spilling alternate, with the setting $lazy");
}

# Stock streams no abort for these TOAST chunks, which are too many to read back at once.
$node->query(
	q{SELECT pg_create_logical_replication_slot('undone', 'pgoutput');
	BEGIN; INSERT INTO toasted VALUES (repeat('kept', 1000)); SAVEPOINT large; SELECT pg_logical_emit_message(true, 'undone', '');
	INSERT INTO toasted VALUES (repeat('x', 9000000)); ROLLBACK TO large; COMMIT;
	BEGIN; SAVEPOINT large; INSERT INTO toasted VALUES (repeat('x', 9000000)); ROLLBACK TO large; COMMIT});
{
	my ($rows) = decode($node, { slot => 'undone', plugin => 'pgoutput', stream => 'immediate' });
	my %aborted = map { unpack('x5 N', $_->[2]) => 1 } grep { $_->[2] =~ /^A/ } @$rows;
	is(join(' ', map { substr($_->[2], 0, 1) . ($aborted{ unpack 'x N', $_->[2] } ? '-' : '+') } grep { $_->[2] =~ /^[IM]/ } @$rows),
		'I+ M- I- I-', 'what a savepoint streamed is aborted with it, spilled rows and messages too');
}

done_testing();
