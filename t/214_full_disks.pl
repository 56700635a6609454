# A full disk, or a log that does not fit, stops nothing that stock keeps running.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Wait;
use Test::More;

my $primary = Headway::DoubleWriter->launch(
	'primary',
	shared_buffers => '2MB',
	'pg_headway.double_write_buffers' => '512kB',
	'pg_headway.double_write_log_size' => '4MB',
	wal_keep_size => '1GB');
$primary->query('CREATE TABLE t AS SELECT generate_series(1, 20000) i; CHECKPOINT');

for my $checkpointing (0, 1)
{
	my $oid = 50_000 + $checkpointing;
	my $spread;
	if ($checkpointing)
	{
		$primary->query('UPDATE t SET i = i');
		$spread = $primary->in_background("SELECT pg_backup_start('spread', false)");
		$primary->wait_for_event('checkpointer', 'CheckpointWriteDelay');
	}
	$primary->inject_fault(path => "base/$oid/[0-9]*", on => 'write', action => 'full', skip => 150);
	like($primary->error_of("CREATE DATABASE copy_$oid OID $oid"), qr/ERROR: .*No space left/,
		'CREATE DATABASE on a full disk fails' . ($checkpointing ? ' during a checkpoint' : ''));
	$primary->clear_faults;
	is($primary->error_of("CHECKPOINT; CREATE DATABASE copy_$oid"), '', 'and works once there is room');
	$spread->finish if $spread;
}

{
	# The first write extends the file.  The next evicts one of its pages.
	$primary->safe_psql('copy_50000', 'CREATE TABLE big WITH (fillfactor = 10) AS SELECT generate_series(1, 10000)');
	my $file = $primary->safe_psql('copy_50000', "SELECT pg_relation_filenode('big')");
	$primary->inject_fault(path => "base/50002/$file", on => 'write', action => 'ENOSPC', skip => 1);
	like($primary->error_of('CREATE DATABASE evicting TEMPLATE copy_50000 OID 50002'),
		qr/ERROR: +could not write blocks .*No space left/, 'CREATE DATABASE fails to evict a page of its own');
	ok(!-e $primary->data_dir . '/base/50002', 'and gives its space back');
	is($primary->error_of('CHECKPOINT; DROP DATABASE copy_50000'), '', 'so that checkpoints go on');
	$primary->clear_faults;
}

my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
$standby->configure('pg_headway.torn_page_protection' => 'full_pages');
$standby->start;
for my $stop (qw(fast immediate))
{
	for my $node ($standby, $primary)
	{
		$primary->query('UPDATE t SET i = i + 1 WHERE i < 100; CHECKPOINT');
		$primary->wait_for_catchup($standby);
		$node->stop($stop);
		$node->inject_fault(path => '*/pg_headway*', on => 'write', action => 'full');
		my $guard = (stat($stop eq 'fast' ? $node->guard =~ s{pg_replslot/(.*)}{pg_stat_tmp/$1.tmp}r : $node->guard))[1];
		$node->start;
		like($node->status, qr/^t\|/, 'the ' . $node->name . " has double writes after a $stop stop, with no free space");
		is((stat $node->guard)[1], $guard, 'and has made no new directory for its guard');
		$node->clear_faults;
	}
}

$standby->stop;

# Changes and evicts 3,000 pages that do not compress, then checks that a cut loses nothing.
sub survives_without_growth
{
	my ($why) = @_;
	my $log = $primary->log_of(sub { $primary->query('CHECKPOINT; UPDATE wide SET version = version + 1'); $primary->write_out });
	like($log, qr/log .* cannot grow beyond 16 MB: No space left.*HINT: +Make room/s, "a log that cannot grow, $why, says so");
	like($primary->status, qr/^t\|The double-write log cannot grow/, 'as does the status');
	is($primary->query('SELECT log_trims > 0 FROM headway.double_writes') . '|' . -s $primary->log_file, 't|' . (2**24 + 4096), 'it is trimmed instead');
	my $expected = $primary->contents('wide');
	$primary->power_cut;
	$primary->start;
	is($primary->contents('wide'), $expected, 'and still protects');
	return;
}

$primary->configure('pg_headway.double_write_log_size' => '128MB', 'pg_headway.double_write_compression' => 'off');
$primary->protect_by('full_pages');
$primary->query("CHECKPOINT; CREATE TABLE wide WITH (fillfactor = 60) AS SELECT 0 AS version, repeat('x', 1500) FROM generate_series(1, 9000)");
$primary->configure('pg_headway.torn_page_protection' => 'double_writes');
$primary->restart;
$primary->inject_fault(path => 'pg_serial/*write_log', on => 'write', action => 'full');
survives_without_growth('on a full disk');
$primary->set(max_wal_size => '2000000GB');
survives_without_growth('beside what the WAL may need');

# Double writes are turned on under load, with a log that the disk cannot hold beside the WAL.
$primary->protect_by('full_pages');
$primary->configure('pg_headway.double_write_log_size' => '64GB');
$primary->restart;
my $ledger = Headway::Ledger->new($primary, accounts => 1000);
$ledger->start($primary, clients => 2);
for my $reload (1, 2)
{
	my $offset = -s $primary->logfile;
	$primary->inject_fault(path => 'pg_serial/*write_log.tmp', on => 'write', action => 'ENOSPC');
	$primary->set('pg_headway.torn_page_protection' => 'double_writes');
	$primary->wait_for_log(qr/No space left.*double writes could not start/s, $offset);
	is($primary->query('UPDATE t SET i = i + 1 WHERE i < 100; SHOW full_page_writes'), 'on', "with no room for a log, images stay on at reload $reload");
	$ledger->wait_for_commits(20);
}
is_deeply([ glob $primary->log_file . '*' ], [], 'and the attempts have taken no space');

$primary->clear_faults;
for my $reload (1, 2)
{
	$primary->protect_by('double_writes');
	$ledger->wait_for_commits(20);
	is(-s $primary->log_file, 2**24 + 4096, "with room for a small log, it takes no more at reload $reload");
}
ok($ledger->is_running, 'no commit has failed');
$ledger->stop;
is($ledger->problems($primary), '', 'and none is lost');

done_testing();
