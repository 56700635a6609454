# A snapshot of the data volume is whole in itself.  It opens with WAL from another
# moment, with the right rows, and a start that gets nowhere does it no harm.
use strict;
use warnings FATAL => 'all';

use File::Path qw(rmtree);
use Headway::DoubleWriter;
use Headway::Rewind;
use PostgreSQL::Test::Utils;
use Test::More;

# Without checksums, only the rows show a torn page.
my $primary = Headway::DoubleWriter->launch(
	'primary',
	init => { has_archiving => 1, no_data_checksums => 1, extra => ['--wal-segsize=1'] },
	shared_buffers => '2MB',
	wal_keep_size => '1GB',
	'pg_headway.allow_unprotected_archive' => 'on');
$primary->query(
	"CREATE TABLE t (id int PRIMARY KEY, version int, pad char(80)) WITH (fillfactor = 70);
	INSERT INTO t SELECT i, 0, '' FROM generate_series(1, 20000) i; CREATE TABLE other (i int); CHECKPOINT");
my $change = 'UPDATE t SET version = version + 1 WHERE id % 5 = 0';
my $snapshots = 0;

# Returns a node on what a cut leaves of the data volume, with the WAL of that instant.
sub snapshot_of
{
	my ($node) = @_;
	my $name = 'snapshot_' . ++$snapshots;
	$node->write_out;
	cmp_ok($node->power_cut(seed => $snapshots), '>', 0, 'a snapshot has torn pages');
	$node->backup_fs_cold($name);
	$node->start;
	my $copy = Headway::DoubleWriter->new($name);
	$copy->init_from_backup($node, $name);
	$copy->configure(archive_mode => 'off');
	return $copy;
}

sub replace_wal
{
	my ($node, $directory) = @_;
	rmtree($node->data_dir . '/pg_wal');
	system_or_bail('cp', '-a', $directory, $node->data_dir . '/pg_wal');
	return;
}

sub archive_all
{
	my $segment = $primary->query('INSERT INTO other VALUES (0); SELECT pg_walfile_name(pg_switch_wal())');
	$primary->wait_until("SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");
	return;
}

sub opens_with
{
	my ($node, $expected, $what) = @_;
	is($node->refusal, '', "it opens $what") or return;
	$node->wait_until('SELECT NOT pg_is_in_recovery()');
	is($node->contents('t'), $expected, 'with the right rows');
	$node->stop('immediate');
	return;
}

{
	$primary->query($change);
	my $copy = snapshot_of($primary);
	$primary->query("$change; CHECKPOINT; $change");
	my $expected = $primary->contents('t');
	$primary->stop;
	replace_wal($copy, $primary->data_dir . '/pg_wal');
	$primary->start;
	opens_with($copy, $expected, 'with a later snapshot of pg_wal');
}

{
	$primary->query($change);
	my $copy = snapshot_of($primary);
	archive_all();
	replace_wal($copy, $primary->archive_dir);
	opens_with($copy, $primary->contents('t'), 'with a pg_wal that was filled from the archive');
}

{
	my $earlier = $primary->basedir . '/earlier_wal';
	$primary->query('CHECKPOINT');
	archive_all();
	system_or_bail('cp', '-a', $primary->archive_dir, $earlier);
	$primary->query($change);
	my $copy = snapshot_of($primary);
	archive_all();
	replace_wal($copy, $earlier);

	my $heap = $copy->data_dir . '/' . $primary->query("SELECT pg_relation_filepath('t')");
	my $before = slurp_file($heap);
	like($copy->refusal, qr/from a later time than the WAL.*Put the missing WAL/s, 'earlier WAL alone is refused, with the cure');
	ok(slurp_file($heap) eq $before && -d $copy->guard, 'and that start has changed nothing');
	$copy->enable_restoring($primary, 0);
	opens_with($copy, $primary->contents('t'), 'with an earlier snapshot of pg_wal and the archive');
}

# The first try has the drop in pg_wal, and so cannot stop before it.
for my $checkpoints (1, 4)
{
	$primary->query("CHECKPOINT; INSERT INTO t VALUES (-$checkpoints)");
	$primary->stop('immediate');
	$primary->backup_fs_cold("before_$checkpoints");
	$primary->start;

	# The checkpoint that ended the primary's recovery is the first.
	$primary->query("INSERT INTO other SELECT generate_series(1, 300000);" . 'CHECKPOINT;' x ($checkpoints - 1));
	my $expected = $primary->contents('t');
	archive_all();
	my $last = $primary->query("SELECT pg_walfile_name(pg_create_restore_point('before_$checkpoints'))");
	$primary->query('BEGIN; CREATE TABLE next (LIKE t INCLUDING ALL); INSERT INTO next TABLE t; DROP TABLE t; ALTER TABLE next RENAME TO t; COMMIT');
	archive_all();

	my $copy = Headway::DoubleWriter->new("second_try_$checkpoints");
	$copy->init_from_backup($primary, "before_$checkpoints", has_restoring => 1, standby => 0);
	replace_wal($copy, $primary->archive_dir);
	$copy->configure(
		archive_mode => 'off',
		recovery_target_name => "before_$checkpoints",
		recovery_target_action => 'promote',
		min_wal_size => '2MB',
		max_wal_size => '2MB',
		checkpoint_completion_target => 0);
	like($copy->refusal, qr/stop point is before consistent recovery point/, "a first try, $checkpoints checkpoints before a drop, fails as on stock");
	unlink grep { m{/(0\w+)$} && $1 ge $last } glob $copy->data_dir . '/pg_wal/0*';
	opens_with($copy, $expected, 'at the second try');
}

{
	my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
	$standby->start;
	$standby->restartpoint_after($primary);
	$primary->query($change);
	$primary->wait_for_catchup($standby);
	$standby->write_out;
	$standby->power_cut;
	$primary->stop;
	unlink grep { -f } glob $standby->data_dir . '/pg_wal/*';

	my $offset = -s $standby->logfile;
	$standby->start_in_background->finish;
	$standby->wait_for_log(qr/waiting for WAL to become available/, $offset);
	system_or_bail(qw(pg_ctl stop -m fast -D), $standby->data_dir);
	$primary->start;
	is($standby->refusal, '', "a standby's data volume opens with no WAL, after a start that was stopped");
	$primary->wait_for_catchup($standby);
	is($standby->contents('t'), $primary->contents('t'), 'with the right rows');
}

done_testing();
