# What each mode writes and shows, and a power cut at every step between modes.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch('node', shared_buffers => '1MB');
my $ledger = Headway::Ledger->new($node, accounts => 20_000);
$node->query('CREATE EXTENSION pg_walinspect');

sub commit_some
{
	$ledger->start($node);
	$ledger->wait_for_commits(300);
	$ledger->stop;
	return;
}

sub images_after_checkpoint
{
	$node->query('CHECKPOINT');
	my $start = $node->lsn('flush');
	commit_some();
	return $node->query("SELECT count(block_fpi_info) FROM pg_get_wal_block_info('$start', pg_current_wal_flush_lsn(), false) WHERE relforknumber = 0");
}

sub survives_cut
{
	my ($when, $seed) = @_;
	$node->power_cut(seed => $seed // 1);
	$ledger->stop;
	$node->start;
	is($ledger->problems($node) . $node->page_problems, '', "a cut $when loses nothing");
	return;
}

is(images_after_checkpoint(), 0, 'with double writes, WAL has no images of tables and B-trees');
is($node->query('SHOW full_page_writes'), 'off', 'and SHOW says so');
is($node->status, 't|', 'and they are active');

$node->protect_by('full_pages');
cmp_ok(images_after_checkpoint(), '>', 0, 'back in full_pages, it has');
is($node->status, 'f|', 'double writes have ended with the checkpoint');
ok(!-e $node->marker && !-e $node->log_file, 'and left no file');

$node->protect_by('off');
is(images_after_checkpoint(), 0, 'mode "off" writes no images');
like($node->status, qr/^f\|Nothing protects/, 'and admits it');

# The checkpoint that the change asks for must not end before the status is read.
$node->inject_fault(path => 'global/pg_control', on => 'sync', action => 'stall');
my $offset = -s $node->logfile;
$node->set('pg_headway.torn_page_protection' => 'double_writes');
$node->wait_for_log(qr/double writes have started/, $offset);
like($node->status, qr/^f\|Protection starts when the next checkpoint/, 'from "off", protection needs a checkpoint');
$node->clear_faults;
$node->query('CHECKPOINT');
is($node->status, 't|', 'and then has begun');

for my $mode (qw(off full_pages double_writes))
{
	commit_some();
	$node->protect_by($mode);
	$node->query('CHECKPOINT');
	survives_cut("right after a checkpoint in mode $mode");
}

# Each step of a change of mode ends with the sync of one of these files.
my @steps = (
	[ 'double_writes', 'pg_serial/*write_log.tmp' ],
	[ 'double_writes', 'pg_serial/*writes.required.tmp' ],
	[ 'double_writes', 'pg_serial/*writes.required' ],
	[ 'double_writes', 'pg_serial/*write_log', 1 ],
	[ 'full_pages', 'pg_serial/*write_log' ],
	[ 'full_pages', 'base/*' ],
	[ 'full_pages', 'pg_serial/*writes.required' ],
	[ 'full_pages', 'global/pg_control' ]);
for my $index (0 .. $#steps)
{
	my ($mode, $path, $skip) = @{ $steps[$index] };
	$node->protect_by($mode eq 'full_pages' ? 'double_writes' : 'full_pages');
	$node->query('CHECKPOINT');
	$ledger->start($node);
	$ledger->wait_for_commits(200);
	$node->inject_fault(path => $path, on => 'sync', action => 'cut', skip => $skip);
	$node->configure('pg_headway.torn_page_protection' => $mode);
	$node->reload;
	my $checkpoint = $node->in_background('CHECKPOINT');
	$node->wait_for_fault;
	survives_cut("at the sync of $path on the way to $mode", $index);
	$checkpoint->finish;
}

for my $mode (qw(double_writes full_pages))
{
	$ledger->start($node);
	$node->protect_by($mode);
	$node->query('CHECKPOINT') if $mode eq 'full_pages';
	$ledger->wait_for_commits(300);
	survives_cut("just after the change to $mode");
}

$node->protect_by('double_writes');
commit_some();
$node->power_cut;
$node->configure('pg_headway.torn_page_protection' => 'full_pages');
like($node->log_of(sub { $node->start }), qr/restored [1-9].*double writes have stopped/s,
	'a crash is repaired, and replayed under double writes, whatever the setting is now');
is($ledger->problems($node), '', 'with nothing lost');

for my $spelling (qw(False no 0))
{
	$node->set(map { ("pg_headway.$_" => $spelling) } qw(torn_page_protection double_write_compression));
	is($node->query('SHOW pg_headway.torn_page_protection; SHOW pg_headway.double_write_compression'),
		"off\noff", "\"$spelling\" means off, as for stock's settings");
	$node->set('pg_headway.torn_page_protection' => 'full_pages', 'pg_headway.double_write_compression' => 'on');
}

$node->configure('pg_headway.torn_page_protection' => 'double_writes', max_worker_processes => 0);
$node->restart;
commit_some();
like($node->status, qr/^t\|.*max_worker_processes/, 'without helpers, backends do the work');
survives_cut('without helpers');

done_testing();
