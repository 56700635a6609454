# A page is copied once for each image that WAL leaves out, so double writes write no
# more bytes than stock.  Whatever takes a copy away makes the page need another.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

my %small = (shared_buffers => '2MB', wal_keep_size => '1GB', wal_level => 'replica');
my $load = q{CREATE TABLE t (id int PRIMARY KEY, n int, body text) WITH (fillfactor = 80);
	INSERT INTO t SELECT i, 0, md5(i::text) || md5((-i)::text) FROM generate_series(1, 40000) i;};
my $updates = q{SET synchronous_commit = off;
	DO $$ BEGIN FOR i IN 1..5000 LOOP UPDATE t SET n = i WHERE id = 1 + abs(hashint4(i)) % 40000; COMMIT; END LOOP; END $$;};
my @workloads = (
	[ 'pages that are evicted again and again', $updates ],
	[ 'the same across checkpoints', "$updates CHECKPOINT; $updates" ],
	[ 'reads that set hint bits', 'DELETE FROM t WHERE id % 20 = 0; CHECKPOINT; SELECT count(*) FROM t; VACUUM t;' ],
	[ 'new pages', 'INSERT INTO t SELECT i, 0, md5(i::text) FROM generate_series(50001, 90000) i;' ]);

# The bytes of WAL, data files and the log that each node writes for the statements.
sub bytes_of
{
	my ($statements, $primary, $standby) = @_;
	my $written = "SELECT sum(write_bytes) FROM pg_stat_io WHERE object = 'relation'";
	my @before = map { $_->query($written) } $primary, $standby;
	my $start = $primary->lsn('insert');
	$primary->query($statements);
	$standby->restartpoint_after($primary);
	my $wal = $primary->query("SELECT pg_current_wal_insert_lsn() - '$start'");

	# Every process reports when it exits.
	$primary->restart;
	$standby->restartpoint_after($primary);
	$standby->restart;
	return map { $wal + $_->query($written) - shift @before } $primary, $standby;
}

for my $checksums (1, 0)
{
	my %bytes;
	for my $mode (qw(full_pages double_writes))
	{
		my $primary = Headway::DoubleWriter->launch(
			"${mode}_$checksums", %small,
			init => { no_data_checksums => !$checksums },
			fsync => 'off',
			'pg_headway.torn_page_protection' => $mode);
		$primary->query("$load VACUUM FREEZE");
		my $standby = $primary->new_standby("${mode}_${checksums}_standby");
		$standby->start;
		bytes_of('', $primary, $standby);
		$bytes{$mode} = [ map { [ bytes_of($_->[1], $primary, $standby) ] } @workloads[ $checksums ? 0 .. 3 : 2 ] ];
		$_->stop('immediate') for $standby, $primary;
	}
	for my $workload (@workloads[ $checksums ? 0 .. 3 : 2 ])
	{
		my ($stock, $ours) = map { shift @{ $bytes{$_} } } qw(full_pages double_writes);
		cmp_ok($ours->[$_] / $stock->[$_], '<=', 1.01,
			"$workload->[0], checksums $checksums: the " . (qw(primary standby))[$_] . " writes $ours->[$_] bytes, and $stock->[$_] with images")
		  for 0, 1;
	}
}

my $primary = Headway::DoubleWriter->launch('primary', %small, 'pg_headway.double_write_compression' => 'off');
$primary->query("$load CREATE TABLE one AS SELECT 0 AS version; VACUUM FREEZE");
my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
$standby->start;
my $path = $primary->query("SELECT pg_relation_filepath('one')");
my $version = 0;

sub write_version
{
	my (@nodes) = @_;
	$primary->query('UPDATE one SET version = ' . ++$version);
	$primary->wait_for_catchup($standby);
	$_->write_out for @nodes;
	return;
}

sub survives_tear
{
	my ($what, @nodes) = @_;
	$_->crash_and_tear($_->data_dir . "/$path") for @nodes;
	is($_->refusal, '', 'the ' . $_->name . " starts $what") or die 'the server is lost' for @nodes;
	$primary->wait_for_catchup($standby);
	is($_->query('TABLE one'), $version, 'with the newest row') for @nodes;
	return;
}

{
	$standby->restartpoint_after($primary);
	write_version($primary, $standby);
	$_->query('SELECT headway.reset_stats()') for $primary, $standby;
	write_version($primary, $standby) for 1 .. 3;
	is($_->query('SELECT pages_written, pages_bypassed >= 3 FROM headway.double_writes'), '0|t', 'later writes pass the log on the ' . $_->name)
	  for $primary, $standby;
	survives_tear('from the first copy, when a later write is torn', $primary, $standby);
}

{
	# The primary's checkpoint, of which the standby has made no restartpoint, lies between the two changes.
	write_version($standby);
	$primary->query('CHECKPOINT');
	write_version($standby);
	$standby->query('CHECKPOINT');
	write_version($standby);
	survives_tear('when a restartpoint comes long after its checkpoint', $standby);
}

for my $stop (qw(fast immediate))
{
	$standby->restartpoint_after($primary);
	write_version($standby);
	$standby->stop($stop);
	$standby->start;
	write_version($standby);
	survives_tear("when a $stop stop has taken the first copy away", $standby);
}

{
	# The second change is not the page's first, and does not reach the log.
	$primary->query('CHECKPOINT');
	write_version($primary);
	write_version();

	# A copy from during the checkpoint keeps the older one in the log.
	$primary->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	my $checkpoint = $primary->in_background('CHECKPOINT');
	$primary->wait_for_fault;
	$primary->query("UPDATE t SET n = -1 WHERE id = 1; SELECT pg_buffercache_evict_relation('t')");
	$primary->clear_faults;
	$checkpoint->finish;
	$primary->stop('immediate');
	$primary->start;
	is($primary->query('TABLE one'), $version, 'a copy from before the last checkpoint is not restored');
}

{
	my $first_size = -s $primary->log_file;
	$primary->query(
		"CREATE TABLE wide WITH (fillfactor = 60) AS SELECT 0 AS version, repeat('x', 1500) FROM generate_series(1, 12000);
		CHECKPOINT; SELECT headway.reset_stats(); UPDATE wide SET version = 1");
	write_version($primary);
	cmp_ok(-s $primary->log_file, '>', $first_size, 'the log grows on demand');
	is($primary->double_writes('log_trims'), 0, 'with no trim');
	survives_tear('from a log that has grown', $primary);
	is($primary->query('SELECT sum(version) FROM wide'), 12_000, 'and all others');
	$primary->query('UPDATE wide SET version = 2; CHECKPOINT');
	is($primary->double_writes('log_bytes_used'), 0, 'a checkpoint frees it');
	$primary->stop;
	is(-s $primary->log_file, $first_size, 'and a stop gives its space back');
	$primary->start;
}

$_->configure('pg_headway.double_write_log_size' => '1MB'), $_->restart for $primary, $standby;
for my $change ('a change', 'hint bits')
{
	$standby->restartpoint_after($primary);
	write_version($primary, $standby);
	my %trims = map { $_ => $_->double_writes('log_trims') } $primary, $standby;
	$primary->query('UPDATE t SET n = n + 1 WHERE id % 40 = 0');
	$primary->wait_for_catchup($standby);
	$_->write_out, $_->wait_until("SELECT log_trims > $trims{$_} + 1 AND log_bytes_used < (2^20 - 2^13) * 3 / 4 FROM headway.double_writes") for $primary, $standby;

	# The cut takes back only what no trim has synced.
	$change eq 'a change' ? write_version($primary, $standby) : ($primary->query('TABLE one'), $primary->write_out);
	$_->power_cut(loss => 50, seed => 3) for $primary, $standby;
	is($_->refusal, '', 'the ' . $_->name . " starts after a trim, $change and a cut") for $primary, $standby;
	$primary->wait_for_catchup($standby);
	is($_->query('TABLE one'), $version, 'with the newest row') for $primary, $standby;
}

$_->stop for $standby, $primary;

{
	# Replay of this VACUUM sets the page's LSN on the standby alone, and so without an image.
	$primary = Headway::DoubleWriter->launch('unhinted', init => { no_data_checksums => 1 }, 'pg_headway.torn_page_protection' => 'full_pages');
	$primary->query('CREATE TABLE one AS SELECT 0 AS version; CREATE EXTENSION pg_visibility');
	$path = $primary->query("SELECT pg_relation_filepath('one')");
	$standby = $primary->new_standby('hinted', disk => { power_cuts => 1 });
	$standby->configure(wal_log_hints => 'on');
	$standby->start;
	for my $restarts (0, 1)
	{
		$primary->protect_by('full_pages');
		$primary->query('CHECKPOINT; UPDATE one SET version = version; VACUUM one; SELECT pg_truncate_visibility_map($$one$$)');
		$standby->restartpoint_after($primary);
		$primary->query('VACUUM one');
		$primary->wait_for_catchup($standby);
		$standby->write_out, $standby->restart if $restarts;
		$primary->protect_by('double_writes');
		write_version($standby);
		survives_tear('when only it logs hint bits, and images stop' . ($restarts ? ' after its restart' : ''), $standby);
	}
}

{
	# A hint during a write leaves the buffer dirty and its LSN old, and later hints then write no record.
	my $node = Headway::DoubleWriter->launch(
		'hinted_in_write',
		bgwriter_lru_maxpages => 0,
		shared_buffers => '32MB',
		'pg_headway.double_write_log_size' => '1MB',
		'pg_headway.double_write_compression' => 'off');
	$node->query(
		'CREATE TABLE filler WITH (fillfactor = 90) AS SELECT generate_series(1, 50000) AS n;
		CREATE TABLE few (n int); VACUUM FREEZE; INSERT INTO few VALUES (1), (2)');
	my $file = $node->path_of('few');
	$node->query('CHECKPOINT');

	# The checkpoint's write of the page waits for the WAL.
	$node->inject_fault(path => 'pg_wal/0*', on => 'write', action => 'stall');
	$node->query('BEGIN; INSERT INTO few VALUES (3); ROLLBACK');
	my $checkpoint = $node->in_background('CHECKPOINT');
	$node->wait_until("SELECT wait_event ILIKE 'WALWrite' FROM pg_stat_activity WHERE backend_type = 'checkpointer'");
	$node->query("SELECT * FROM few WHERE ctid = '(0,1)'");
	$node->clear_faults;
	$checkpoint->finish;

	my $trims = $node->double_writes('log_trims');
	$node->query("DELETE FROM filler WHERE n % 100 = 0; SELECT pg_buffercache_evict_relation('filler')");
	$node->wait_until("SELECT log_trims > $trims AND pages_staged = 0 FROM headway.double_writes");
	$node->query('TABLE few');
	is($node->query("SELECT buffers_flushed FROM pg_buffercache_evict_relation('few')"), 1, 'a page that was hinted during its write is written again');
	$node->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	$node->crash_and_tear($file);
	$node->start;
	is(($node->psql('postgres', 'SELECT sum(n) FROM few'))[1], 3, 'and survives a tear, though a trim came between');
	$node->stop;
}

done_testing();
