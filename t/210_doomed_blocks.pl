# Replay leaves alone the blocks that later WAL drops or truncates.  Such a block
# can be missing, outdated or torn, and only an image would mend it.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Files;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch(
	'primary',
	bgwriter_lru_maxpages => 0,
	max_prepared_transactions => 1,
	wal_keep_size => '1GB');
$primary->query('CREATE EXTENSION injection_points; CREATE EXTENSION bloom; CREATE TABLE kept (i int)');

sub recovers
{
	my ($node, $what) = @_;
	is($node->refusal, '', $what) or die 'the server is lost';
	cmp_ok($node->double_writes('records_skipped'), '>', 0, 'by skipping records');
	return;
}

# Stops a checkpoint after it has its redo pointer, and before it writes a buffer.
sub hold_checkpoint
{
	$primary->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	my $checkpoint = $primary->in_background('CHECKPOINT');
	$primary->wait_for_fault;
	return $checkpoint;
}

# After this the page on disk lacks rows that the next record for it counts on.
my $outdate_page = 'CREATE TABLE t (i int); INSERT INTO t VALUES (1); CHECKPOINT; INSERT INTO t VALUES (2), (3)';

{
	my @indexes = (
		'brin (i) WITH (pages_per_range = 1)', 'btree (i)', 'hash (i)', 'bloom (i)',
		'gin ((ARRAY[i]))', 'gist (point(i, i))', 'spgist (point(i, i))');
	$primary->query(
		'CREATE TABLE t AS SELECT generate_series(1, 1000) i;'
		  . join('', map { "CREATE INDEX index_$_ ON t USING $indexes[$_];" } 0 .. $#indexes)
		  . "CHECKPOINT; INSERT INTO t SELECT generate_series(1001, 3000); SELECT brin_summarize_new_values('index_0');"
		  . join('', map { "DROP INDEX index_$_;" } 0 .. $#indexes));
	$primary->power_cut(loss => 0);
	recovers($primary, 'a crash after indexes of every kind were changed and dropped');
	is($primary->query('SELECT count(*) FROM t; DROP TABLE t'), 3000, 'their table is whole');
}

{
	$primary->query($outdate_page);
	my $path = $primary->path_of('t');
	my $outdated = slurp_file($path);
	my $checkpoint = hold_checkpoint();
	$primary->query('INSERT INTO t VALUES (4); DROP TABLE t');
	$primary->clear_faults;
	$checkpoint->finish;
	$primary->power_cut(loss => 100);
	replace_file($path, substr($outdated, 0, 4096) . 'torn' x 1024);
	recovers($primary, 'a cut undoes a drop that a checkpoint passed over, and tears the table');
}

# The update's old row lies in a block that goes, and its new row in one that stays.
for my $images (0, 1)
{
	$primary->query(
		"CREATE TABLE t AS SELECT generate_series(1, 2000) i; DELETE FROM t WHERE i < 100; VACUUM t; CHECKPOINT");
	my $path = $primary->path_of('t');
	my $before = slurp_file($path);
	$primary->query(
		"SET wal_consistency_checking = '" . ($images ? 'heap' : '') . "';
		UPDATE t SET i = -i WHERE i = 1000; DELETE FROM t WHERE i > 200; VACUUM t");
	my ($expected, $size) = ($primary->contents('t'), -s $path);
	$primary->power_cut(loss => 0);
	append_to_file($path, 'torn' x ((length($before) - $size) / 4));
	recovers($primary, 'a cut undoes a truncation, and tears what comes back');
	is($primary->contents('t'), $expected, 'a row that moved out of those blocks is there');
	$primary->query('DROP TABLE t');
}

# A split that takes a deleted page, and then fails, leaves that page zero without WAL.
{
	$primary->query('CREATE EXTENSION pageinspect; CREATE TABLE t (i int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 5000); CHECKPOINT');
	$primary->query('DELETE FROM t WHERE i BETWEEN 1000 AND 3000; VACUUM t; INSERT INTO kept VALUES (0)');
	my $block = $primary->query("SELECT min(blkno) FROM bt_multi_page_stats('t_pkey', 1, -1) WHERE type = 'd'");
	my $path = $primary->path_of('t_pkey');
	$primary->power_cut(loss => 0);
	overwrite($path, $block * 8192, "\0" x 8192);
	$primary->set_standby_mode;
	recovers($primary, 'a crash after a deleted B-tree page was wiped');
	$primary->promote;
	$primary->query('CHECKPOINT');
	is($primary->query("SELECT bt_index_parent_check('t_pkey', true); DROP TABLE t"), '', 'its index is sound');
}

{
	$primary->query('CHECKPOINT; CREATE UNLOGGED TABLE unlogged AS SELECT 1 AS i');
	my $path = $primary->path_of('unlogged');
	$primary->power_cut(loss => 0);
	unlink "${path}_init" or die "could not remove the init fork: $!";
	is($primary->refusal, '', 'a cut loses the init fork of a new unlogged table, and keeps its main fork');
}

my %rollbacks = (
	'a transaction' => [ 'BEGIN', 'ROLLBACK' ],
	'a savepoint' => [ 'BEGIN; SAVEPOINT s', 'ROLLBACK TO s' ],
	'a prepared transaction' => [ 'BEGIN', "PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'" ]);
for my $what (sort keys %rollbacks)
{
	my ($begin, $roll_back) = @{ $rollbacks{$what} };
	my $session = $primary->background_psql('postgres');
	$session->query_safe("$begin; CREATE TABLE t (i int); INSERT INTO t VALUES (1); CHECKPOINT; INSERT INTO t VALUES (2)");
	$primary->query('INSERT INTO kept VALUES (1)');

	# The WAL writer must not be the one that flushes the abort record.
	kill 'STOP', $primary->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
	$session->query_safe($roll_back);
	$primary->power_cut(loss => 0);
	$session->{run}->kill_kill;

	$primary->set_standby_mode;
	recovers($primary, "a primary starts as a standby after a cut that follows the rollback of $what");
	$primary->promote;
	$primary->query('CHECKPOINT');
}

for my $images (0, 1)
{
	$primary->query('CREATE DATABASE doomed');
	$primary->safe_psql('doomed', $outdate_page);
	my $checkpoint = hold_checkpoint();
	$primary->safe_psql('doomed', 'INSERT INTO t VALUES (4)');
	$primary->query("SELECT injection_points_attach('checkpoint-before-old-wal-removal', 'wait')");

	# A backup that has begun forces an image into the record that marks the database.
	my $backup = $images && $primary->in_background("SELECT pg_backup_start('forces images')");
	$primary->wait_until("SELECT count(*) = $images FROM pg_stat_activity WHERE wait_event = 'CheckpointStart'");
	my $drop = $primary->in_background('DROP DATABASE doomed');
	$primary->wait_until("SELECT count(*) = $images + 1 FROM pg_stat_activity WHERE wait_event = 'CheckpointStart'");
	$primary->clear_faults;
	$primary->wait_for_event('checkpointer', 'checkpoint-before-old-wal-removal');
	$primary->power_cut(loss => 0);
	$_->finish for $drop, $checkpoint, $backup || ();
	recovers($primary, 'a cut inside DROP DATABASE, whose buffers a checkpoint passed over');
	$primary->query('DROP DATABASE doomed');
}

{
	$primary->query('CREATE DATABASE failing');
	$primary->safe_psql('failing', $outdate_page);
	$primary->inject_fault(path => $primary->safe_psql('failing', "SELECT pg_relation_filepath('t')"), on => 'write', action => 'EIO');
	like($primary->error_of('CHECKPOINT'), qr/checkpoint request failed/, 'an unwritable file fails checkpoints');
	is($primary->error_of('DROP DATABASE failing; CHECKPOINT'), '', 'until its database is dropped');
	$primary->clear_faults;
}

$primary->query('CREATE DATABASE doomed');
$primary->safe_psql('doomed', 'CREATE TABLE t AS SELECT 1 AS i');
my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
$standby->start;

{
	$primary->query("$outdate_page; CHECKPOINT; INSERT INTO t VALUES (4); DROP TABLE t");
	$standby->restartpoint_after($primary, checkpoint => 0);
	$standby->power_cut(loss => 100);
	recovers($standby, 'a cut undoes a drop that a standby replayed before a restartpoint');
}

{
	$standby->restartpoint_after($primary);
	$primary->safe_psql('doomed', 'INSERT INTO t VALUES (2)');
	$primary->wait_for_catchup($standby);
	$standby->set(recovery_min_apply_delay => '1h');
	my $oid = $primary->query("SELECT oid FROM pg_database WHERE datname = 'doomed'");
	$primary->query('DROP DATABASE doomed');
	$standby->wait_until("SELECT pg_stat_file('base/$oid', true) IS NULL");
	$standby->stop('immediate');
	$standby->configure(recovery_min_apply_delay => 0);
	recovers($standby, 'a standby restarts between the removal of a database and its commit');
}

{
	$primary->query('CREATE TABLE t AS SELECT 1 AS i');
	$standby->restartpoint_after($primary);
	$standby->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	$standby->promote;
	$standby->query('INSERT INTO t VALUES (2); DROP TABLE t');
	$standby->power_cut(loss => 0);
	$standby->configure(primary_conninfo => '');
	$standby->set_standby_mode;
	recovers($standby, 'a server that was cut before its first checkpoint as a primary starts as a standby');
	is($standby->query("SELECT to_regclass('t') IS NULL"), 't', 'and opens only when it has replayed all of its WAL');
}

done_testing();
