# Double writes ask no more of the disk than they must, leave standbys as good as
# stock's, and show their work.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch(
	'primary',
	shared_buffers => '64MB',
	bgwriter_lru_maxpages => 0,
	'pg_headway.double_write_log_size' => '4MB',
	wal_keep_size => '1GB');

# The sum of a column of pg_stat_io for relations, once the helpers have reported.
sub io
{
	my ($column) = @_;
	$primary->wait_until(
		"SELECT count(*) = 2 FROM pg_stat_activity, headway.double_writes
		WHERE backend_type LIKE 'pg_headway %' AND wait_event = 'HeadwayDoubleWriteHelperIdle' AND pages_staged = 0");
	return $primary->query("SELECT sum($column) FROM pg_stat_io WHERE object = 'relation'");
}

# What the statements add to that sum.  The restart makes every process report.
sub io_of
{
	my ($column, $statements) = @_;
	$primary->restart;
	my $before = io($column);
	$primary->query($statements);
	my %counted = map { $_ => $primary->double_writes($_) } qw(batches pages_written pages_bypassed);
	$primary->restart;
	return (io($column) - $before, %counted);
}

$primary->query("CREATE TABLE t AS SELECT i AS id, repeat('x', 1000) AS body FROM generate_series(1, 7000) i; VACUUM t");

# Core counts one writeback when it stages the page, which does nothing.
for my $paced (1, 0)
{
	$primary->configure(checkpoint_flush_after => $paced ? '256kB' : 0);
	my ($writebacks, %counted) = io_of('writebacks', 'DELETE FROM t WHERE id % 7 = ' . ($paced + 1) . '; CHECKPOINT');
	cmp_ok($counted{pages_written}, '>=', 1000, 'a checkpoint writes through the log');
	ok($paced ? $writebacks >= 2 * 1000 : $writebacks == 0, 'and writeback follows checkpoint_flush_after');
}

my $each_table = q{DO $$ BEGIN FOR i IN 1..200 LOOP EXECUTE format('STATEMENT', i); END LOOP; END $$;};
$primary->query($each_table =~ s/STATEMENT/CREATE TABLE many_%s AS SELECT gen_random_uuid() a FROM generate_series(1, 150)/r);
my $round = ($each_table =~ s/STATEMENT/UPDATE many_%s SET a = gen_random_uuid()/r) . 'SELECT FROM pg_buffercache_evict_all();';
{
	$primary->configure('pg_headway.double_write_log_size' => '32MB');
	my ($syncs, %counted) = io_of('fsyncs', $round x 8 . 'CHECKPOINT');
	cmp_ok($counted{pages_bypassed}, '>', 7 * 200, 'many tables are written many times');
	cmp_ok($syncs, '<=', 3 * 2 * 200 + $counted{batches}, 'with at most three syncs for each table and free space map, and one a batch');
}

# Returns the images and bytes of WAL that the same work writes in a mode, and those shown as saved.
sub wal_in_mode
{
	my ($mode) = @_;
	$primary->protect_by($mode);
	$primary->query(
		"CREATE TABLE $mode AS SELECT i AS id, md5(i::text) AS body FROM generate_series(1, 30000) i;
		CREATE INDEX ON $mode (body); CHECKPOINT; SELECT headway.reset_stats()");
	my $start = $primary->lsn('insert');
	$primary->query("UPDATE $mode SET body = reverse(body) WHERE id % 50 = 0; VACUUM $mode; DELETE FROM $mode WHERE id = 1");
	return split /\|/, $primary->query(
		"SELECT images, bytes, images_saved, wal_bytes_saved FROM headway.double_writes,
			(SELECT count(block_fpi_info) AS images FROM pg_get_wal_block_info('$start', 'FFFFFFFF/FFFFFFFF', false)) i,
			(SELECT sum(record_length) AS bytes FROM pg_get_wal_records_info('$start', 'FFFFFFFF/FFFFFFFF')) b");
}

{
	$primary->query('CREATE EXTENSION pg_walinspect');
	my ($images_off, $bytes_off, @saved_off) = wal_in_mode('full_pages');
	my ($images_on, $bytes_on, $images_saved, $bytes_saved) = wal_in_mode('double_writes');
	is("@saved_off", '0 0', 'with the feature off, the view shows no WAL saved');
	cmp_ok(abs($images_saved / ($images_off - $images_on) - 1), '<', 0.05, "it shows $images_saved images saved, of $images_off less $images_on");
	cmp_ok(abs($bytes_saved / ($bytes_off - $bytes_on) - 1), '<', 0.05, "and $bytes_saved bytes, of $bytes_off less $bytes_on");
}

{
	my $flusher = "FROM pg_stat_activity WHERE backend_type = 'pg_headway page flusher'";
	is($primary->query("SELECT backend_type FROM pg_stat_activity WHERE backend_type LIKE 'pg_headway%' ORDER BY 1"),
		"pg_headway log trimmer\npg_headway page flusher", 'pg_stat_activity lists the helpers');
	$primary->query("CHECKPOINT; SELECT pg_stat_reset_shared('io'); DELETE FROM t WHERE id = 3; SELECT pg_buffercache_evict_relation('t')");
	$primary->wait_until(
		"SELECT writes > 0 AND fsyncs = writes FROM pg_stat_io WHERE backend_type = 'background worker' AND object = 'relation' AND context = 'normal'");
	pass("pg_stat_io has their writes and syncs of the log");

	my $pid = $primary->query("SELECT pid $flusher");
	$primary->query("SELECT pg_terminate_backend($pid)");
	$primary->wait_until("SELECT count(*) = 0 $flusher AND pid = $pid");
	$primary->query('CHECKPOINT');
	$primary->wait_until("SELECT count(*) = 1 $flusher");
	pass('a helper that is terminated is back after the next checkpoint');
}

{
	$primary->query("CREATE TABLE purged AS SELECT i AS id, repeat('x', 1000) AS body FROM generate_series(1, 40000) i");
	my $standby = $primary->new_standby('standby');
	$standby->configure(wal_decode_buffer_size => '4MB');
	$standby->start;
	$primary->query('CHECKPOINT; DELETE FROM purged WHERE id <= 10000; VACUUM purged');
	$primary->wait_for_catchup($standby);

	# Replay stops at a delayed commit, with the reads for later records in flight.
	for my $depth (undef, 4)
	{
		$standby->stop;
		$primary->query('DELETE FROM purged WHERE id > 20000 AND id % 7 = ' . ($_ + ($depth // 0))) for 0, 1;
		$standby->configure(shared_buffers => '1MB', recovery_min_apply_delay => '1h', $depth ? (maintenance_io_concurrency => $depth) : ());
		$standby->start;
		$primary->wait_for_catchup($standby, 'flush');
		$standby->restart;
		$standby->wait_for_event('startup', 'RecoveryApplyDelay');
		my $in_flight = $standby->query('SELECT io_depth FROM pg_stat_recovery_prefetch');
		ok($depth ? $in_flight <= $depth : $in_flight > 100,
			"replay has $in_flight reads in flight, with " . ($depth // 'no depth') . ' set by the operator');
		$standby->set(recovery_min_apply_delay => 0);
		$primary->wait_for_catchup($standby);
	}

	$standby->promote;
	my $size = "SELECT pg_relation_size('purged')";
	my $before = $standby->query($size);
	$standby->query("INSERT INTO purged SELECT i, repeat('x', 1000) FROM generate_series(1, 9000) i");
	is($standby->query($size), $before, 'after a failover, new rows go into the room that VACUUM made');
	$standby->stop;
}

{
	my $gate = $primary->basedir . '/gate';
	$primary->configure(archive_mode => 'on', archive_command => "while test -e $gate; do sleep 0.02; done");
	for my $modes ([qw(double_writes full_pages)], [qw(double_writes double_writes)], [qw(full_pages double_writes)])
	{
		$primary->configure('pg_headway.torn_page_protection' => $modes->[0]);
		$primary->restart;
		append_to_file($gate, '');
		$primary->query('DELETE FROM t WHERE id = 4');
		my $log = $primary->log_of(
			sub {
				system_or_bail(qw(pg_ctl stop -W -m smart -D), $primary->data_dir);
				wait_for('the last checkpoint', sub { (run_command([ 'pg_controldata', $primary->data_dir ]))[0] =~ /state: +shut down$/m });
				$primary->configure('pg_headway.torn_page_protection' => $modes->[1], log_min_messages => 'debug2');
				my $offset = -s $primary->logfile;
				$primary->reload;
				$primary->wait_for_log(qr/checkpointer updated shared memory|PANIC/, $offset);
				unlink $gate;
				wait_for('the stop', sub { !-e $primary->data_dir . '/postmaster.pid' });
			});
		ok($log !~ /PANIC/ && !-e $primary->marker, "a reload from $modes->[0] to $modes->[1] does not disturb a shutdown");
		$primary->kill_all;
		$primary->configure(log_min_messages => 'warning');
		$primary->start;
	}
}

$primary->inject_fault(path => '*', on => 'sync', action => 'EINVAL');
$primary->query("$round $round UPDATE t SET id = id; SELECT FROM pg_buffercache_evict_all(); DROP TABLE t; CHECKPOINT");
$primary->stop('immediate');
$primary->start;
$primary->restart;
is($primary->status, 't|', 'double writes run on a file system that cannot sync directories');
cmp_ok($primary->faults_fired, '>', 0, 'which did refuse');

done_testing();
