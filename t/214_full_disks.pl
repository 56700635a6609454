# A full disk, or a log that does not fit, stops nothing that stock keeps running.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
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
	$primary->inject_fault(path => "base/$oid/[0-9]*", on => 'write', action => 'ENOSPC', skip => 150);
	like($primary->error_of("CREATE DATABASE copy_$oid OID $oid"), qr/ERROR: .*No space left/,
		'CREATE DATABASE on a full disk fails' . ($checkpointing ? ' during a checkpoint' : ''));
	$primary->clear_faults;
	is($primary->error_of("CHECKPOINT; CREATE DATABASE copy_$oid"), '', 'and works once there is room');
	$spread->finish if $spread;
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
		$node->inject_fault(path => 'pg_wal/pg_headway*', on => 'write', action => 'full');
		my $guard = (stat($stop eq 'fast' ? $node->guard =~ s{pg_replslot/(.*)}{pg_stat_tmp/$1.tmp}r : $node->guard))[1];
		$node->start;
		like($node->status, qr/^t\|/, 'the ' . $node->name . " has double writes after a $stop stop, with no free space");
		is((stat $node->guard)[1], $guard, 'and has made no new directory for its guard');
		$node->clear_faults;
	}
}

# Half of what is free, or less, is for the log.
my $too_large = 64 * 1024;
$primary->configure('pg_headway.double_write_log_size' => $too_large, max_wal_size => '2000GB');
like($primary->log_of(sub { $primary->restart }), qr/no room in "pg_wal" for a double-write log.*double_write_log_size/s,
	'a larger log that does not fit is not made');
is($primary->status . '|' . -s $primary->log_file, 't||' . (2**22 + 4096), 'and the old one stays in use');

$primary->protect_by('full_pages');
$primary->query('CHECKPOINT');
for my $reload (1, 2)
{
	my $offset = -s $primary->logfile;
	$primary->set('pg_headway.torn_page_protection' => 'double_writes');
	$primary->wait_for_log(qr/no room in "pg_wal".*double writes could not start/s, $offset);
	is($primary->query('UPDATE t SET i = i + 1 WHERE i < 100; SHOW full_page_writes'), 'on', "with no old one, images stay on at reload $reload");
}
is_deeply([ glob $primary->log_file . '*' ], [], 'and the attempts have taken no space');

done_testing();
