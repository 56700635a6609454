# Particular pages, torn on purpose, and what repair must leave alone.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Files;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch('node', 'pg_headway.double_write_log_size' => '2MB');
$node->query(
	q{CREATE TABLE t (id int PRIMARY KEY, version int, filler text) WITH (fillfactor = 50);
	INSERT INTO t SELECT i, 0, md5(i::text) FROM generate_series(1, 5000) i;
	CREATE TABLE small (id int PRIMARY KEY);
	VACUUM (FREEZE) t; CHECKPOINT});
my $heap = $node->path_of('t');

sub recovers
{
	my ($what, $expected) = @_;
	$node->start;
	cmp_ok($node->double_writes('pages_restored'), '>', 0, "$what: pages were restored");
	is($node->contents('t'), $expected, "$what: the rows are right");
	is($node->page_problems, '', "$what: every page is whole");
	return;
}

# Until its copy stays in the log: a page that has been synced cannot tear.
sub change_first_page
{
	my $trims;
	do
	{
		$trims = $node->double_writes('log_trims');
		$node->query('UPDATE t SET version = version + 1 WHERE id = 1');
		$node->write_out;
	} until $node->query("SELECT log_trims = $trims AND log_bytes_used < (2^21 - 2^14) * 3 / 4 FROM headway.double_writes") eq 't';
	return $node->contents('t');
}

{
	$node->query(
		"INSERT INTO small VALUES (1); UPDATE pg_database SET datconnlimit = 40 WHERE datname = 'postgres'");
	my $expected = change_first_page();
	$node->crash_and_tear($heap, "${heap}_vm", map { $node->path_of($_) } qw(small_pkey pg_database));
	recovers('block 0 of a table, its map, an index and a catalog', $expected);
}

{
	$node->query('UPDATE t SET version = version + 1 WHERE id = 2; CHECKPOINT');
	my $expected = $node->contents('t');
	$node->write_out;
	$node->crash_and_tear($heap);
	recovers('a page written for its hint bits alone', $expected);
}

{
	$node->query(
		q{DO $$ BEGIN FOR i IN 1..40 LOOP
			UPDATE t SET version = version + 1, filler = md5(random()::text) WHERE id % 5 = i % 5;
			COMMIT; PERFORM pg_buffercache_evict_relation('t');
			IF i % 2 = 0 THEN CHECKPOINT; END IF;
		END LOOP; END $$});
	my $expected = change_first_page();
	cmp_ok($node->double_writes('log_bytes'), '>', 2 * 2**21, 'the log has wrapped');
	$node->crash_and_tear($heap);
	recovers('many versions of a page', $expected);
}

for my $seed (1 .. 3)
{
	change_first_page();
	$node->query('UPDATE t SET version = version + 1');
	my $expected = $node->contents('t');
	$node->inject_fault(path => 'pg_serial/*write_log', on => 'sync', action => 'cut');
	my $eviction = $node->in_background("SELECT pg_buffercache_evict_relation('t')");
	$node->wait_for_fault;
	cmp_ok($node->power_cut(seed => $seed), '>', 0, 'the cut tears the last batch');
	$eviction->finish;
	recovers("a torn last batch, seed $seed", $expected);
}

{
	$node->query('UPDATE t SET version = version + 1 WHERE id < 1000');
	my $expected = change_first_page();
	$node->crash_and_tear($heap);

	$node->inject_fault(path => 'base/*', on => 'write', action => 'cut', skip => 5);
	my $start = $node->start_in_background;
	$node->wait_for_fault;
	$node->power_cut;
	$start->finish;
	recovers('a second cut during repair', $expected);
}

$node->query('CREATE TABLE shrinking (id int)');

sub fill_and_delete
{
	$node->query('INSERT INTO shrinking SELECT generate_series(1, 50000); CHECKPOINT; DELETE FROM shrinking');
	return change_first_page();
}

for my $seed (1 .. 3)
{
	my $expected = fill_and_delete();
	$node->query('VACUUM shrinking');
	$node->power_cut(seed => $seed, loss => 80);
	recovers("a cut that may undo a truncation, seed $seed", $expected);
	$node->query('VACUUM shrinking');
}

for my $seed (1 .. 3)
{
	my $expected = fill_and_delete();
	is($node->query("VACUUM shrinking; SELECT pg_relation_size('shrinking')"), 0, 'the table is truncated');
	$node->query('INSERT INTO shrinking SELECT -generate_series(1, 20000)');
	$node->power_cut(seed => $seed);
	recovers("truncation and new growth, seed $seed", $expected);
	is($node->query('SELECT count(*), max(id) FROM shrinking'), '20000|-1', 'no old page came back');
	$node->query('DELETE FROM shrinking; VACUUM shrinking');
}

$node->configure(wal_level => 'minimal', max_wal_senders => 0, wal_skip_threshold => 0);
$node->restart;
{
	# The index is rebuilt in its old file, without WAL and without buffers.
	$node->query(
		"BEGIN; CREATE TABLE rebuilt (id int PRIMARY KEY);
		INSERT INTO rebuilt SELECT generate_series(1, 5000);
		SELECT pg_buffercache_evict_relation('rebuilt_pkey');
		TRUNCATE rebuilt; COMMIT");
	my $expected = change_first_page();
	$node->power_cut;
	recovers('a file rebuilt without WAL', $expected);
	is($node->query('INSERT INTO rebuilt VALUES (7); SET enable_seqscan = off; SELECT id FROM rebuilt WHERE id > 0'),
		7, 'no old page of it came back');
}

$node->configure(wal_level => 'replica');
$node->restart;
{
	my $copy = "COPY loaded FROM PROGRAM 'seq 100000'";
	$node->query("CHECKPOINT; SELECT headway.reset_stats(); CREATE TABLE loaded (id int); $copy");
	$node->write_out;
	cmp_ok($node->double_writes('pages_bypassed'), '>', 400, 'the new pages of a bulk load need no copy');
	$node->query('CHECKPOINT; DELETE FROM loaded');
	$node->write_out;
	$node->query('VACUUM loaded; SELECT headway.reset_stats()');
	$node->query($copy);
	$node->write_out;
	cmp_ok($node->double_writes('pages_bypassed'), '>', 400, 'even if older WAL and older copies name the same blocks');
	$node->query("CREATE TABLE loaded_too (id int); " . $copy =~ s/loaded/loaded_too/r);
	my $expected = change_first_page();
	$node->power_cut;
	recovers('bulk loads', $expected);
	is($node->query('SELECT count(*) FROM (TABLE loaded UNION ALL TABLE loaded_too)'),
		200_000, 'and their rows are there');
}

# The first VACUUM changes only overflow pages, and the second the bucket's own page.
{
	$node->query(
		'CREATE TABLE chained (id int, k int); CREATE INDEX by_hash ON chained USING hash (k);
		INSERT INTO chained SELECT i, 1 FROM generate_series(1, 2500) i; CHECKPOINT');
	my $index = $node->path_of('by_hash');
	my $synced = slurp_file($index);
	$node->query("DELETE FROM chained WHERE id BETWEEN $_; VACUUM chained") for '900 AND 1500', '1 AND 300';
	my $expected = change_first_page();
	$node->power_cut(loss => 0);
	overwrite($index, $_, substr($synced, $_, 4096)) for map { $_ * 8192 + 4096 } 0 .. length($synced) / 8192 - 1;
	recovers('a hash bucket that replay locks before its image', $expected);
	is($node->query('SET enable_seqscan = off; SELECT count(*) FROM chained WHERE k = 1'), 1599, 'and the index finds its rows');
}

change_first_page();
$node->crash_and_tear($heap);
unlink $node->marker;
rmdir $node->guard;
like($node->refusal, qr/invalid page in block 0/, 'without repair, such a page stops recovery');

done_testing();
