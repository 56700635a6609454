# Drops, copies and rewinds that leave a page whole but outdated, or missing.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

my $primary = Headway::DoubleWriter->launch(
	'primary',
	bgwriter_lru_maxpages => 0,
	allow_in_place_tablespaces => 'on',
	wal_keep_size => '1GB');
$primary->query("CREATE EXTENSION injection_points; CREATE TABLESPACE elsewhere LOCATION ''");
create_rewind_role($primary);

# Stops a checkpoint after it has its redo pointer, and before it writes a buffer.
sub hold_checkpoint
{
	my ($node) = @_;
	$node->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	my $checkpoint = $node->in_background('CHECKPOINT');
	$node->wait_for_fault;
	return $checkpoint;
}

sub create_with_dirty_page
{
	my ($database) = @_;
	$primary->query("CREATE DATABASE $database");
	$primary->safe_psql($database, 'CREATE TABLE t (i int); INSERT INTO t VALUES (1); CHECKPOINT; INSERT INTO t VALUES (2), (3)');
	return;
}

{
	create_with_dirty_page('one');
	my $checkpoint = hold_checkpoint($primary);
	$primary->safe_psql('one', 'INSERT INTO t VALUES (4); DROP TABLE t');
	$primary->clear_faults;
	$checkpoint->finish;
	$primary->power_cut(loss => 100);
	is($primary->refusal, '', 'a table dropped during a checkpoint stays dropped through a cut');
}

{
	create_with_dirty_page('two');
	my $checkpoint = hold_checkpoint($primary);
	$primary->safe_psql('two', 'INSERT INTO t VALUES (4)');
	$primary->query("SELECT injection_points_attach('checkpoint-before-old-wal-removal', 'wait')");
	my $drop = $primary->in_background('DROP DATABASE two');
	$primary->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'CheckpointStart'");
	$primary->clear_faults;
	$primary->wait_for_event('checkpointer', 'checkpoint-before-old-wal-removal');
	$primary->power_cut(loss => 0);
	$_->finish for $drop, $checkpoint;
	is($primary->refusal, '', 'DROP DATABASE discards no page that a running checkpoint needs');
	$primary->query('DROP DATABASE two');
}

{
	create_with_dirty_page('failing');
	$primary->inject_fault(path => $primary->safe_psql('failing', "SELECT pg_relation_filepath('t')"), on => 'write', action => 'EIO');
	like($primary->error_of('CHECKPOINT'), qr/checkpoint request failed/, 'an unwritable file fails checkpoints');
	is($primary->error_of('DROP DATABASE failing; CHECKPOINT'), '', 'until its database is dropped');
	$primary->clear_faults;
}

create_with_dirty_page('original');
my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
$standby->start;

sub restartpoint
{
	$primary->query('CHECKPOINT');
	$primary->wait_for_catchup($standby);
	$standby->query('CHECKPOINT');
	return;
}

sub rows_after_cut
{
	my ($database) = @_;
	$primary->wait_for_catchup($standby);
	$standby->write_out;
	$standby->power_cut;
	$standby->start;
	$primary->wait_for_catchup($standby);
	return $standby->safe_psql($database, 'SELECT array_agg(i) FROM t');
}

restartpoint();
$primary->query('CREATE DATABASE copy TEMPLATE original STRATEGY file_copy');
$primary->safe_psql('copy', 'INSERT INTO t VALUES (100)');
$primary->safe_psql('original', 'INSERT INTO t VALUES (4)');
is(rows_after_cut('copy'), '{1,2,3,100}', 'a standby does not copy a template again as it is later');

restartpoint();
$primary->query('ALTER DATABASE copy SET TABLESPACE elsewhere');
$primary->safe_psql('copy', 'INSERT INTO t VALUES (101)');
is(rows_after_cut('copy'), '{1,2,3,100,101}', 'nor a moved database from where it is no more');

{
	$primary->safe_psql('copy', 'INSERT INTO t VALUES (102)');
	$primary->query('CHECKPOINT');
	$primary->safe_psql('copy', 'INSERT INTO t VALUES (103); DROP TABLE t');
	$primary->wait_for_catchup($standby);
	$standby->query('CHECKPOINT');
	$standby->power_cut(loss => 100);
	is($standby->refusal, '', 'a drop that was replayed before a restartpoint survives a cut');
}

{
	restartpoint();
	$primary->safe_psql('original', 'INSERT INTO t VALUES (5)');
	$primary->wait_for_catchup($standby);
	$standby->set(recovery_min_apply_delay => '1h');
	my $oid = $primary->query("SELECT oid FROM pg_database WHERE datname = 'original'");
	$primary->query('DROP DATABASE original');
	$standby->wait_until("SELECT pg_stat_file('base/$oid', true) IS NULL");
	$standby->stop('immediate');
	$standby->configure(recovery_min_apply_delay => 0);
	is($standby->refusal, '', 'a standby restarts between the removal of a database and its commit');
}

{
	$primary->query('CREATE TABLE t AS SELECT generate_series(1, 10) i');
	my $checkpoint = hold_checkpoint($primary);
	my $session = $primary->background_psql('postgres');
	$session->query_safe('BEGIN; DELETE FROM t');
	$primary->clear_faults;
	$checkpoint->finish;
	$primary->wait_for_catchup($standby);
	$standby->promote;
	$standby->query('CHECKPOINT');

	# The reader sets hint bits, for which there is no WAL.
	$session->query_safe('COMMIT; SELECT count(*) FROM t');
	$session->quit;
	$primary->stop;
	rewind($primary, $standby);
	$primary->settle_disk;
	$primary->start;
	$standby->wait_for_catchup($primary);
	is($primary->query('SELECT count(*) FROM t'), 10, 'pg_rewind copies what changed during the common checkpoint');
}

done_testing();
