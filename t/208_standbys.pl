# Setting double writes on the primary alone is safe: a hooked standby protects
# itself, and images stay on for any other.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch(
	'primary',
	init => { has_archiving => 1, extra => ['--wal-segsize=1'] },
	'pg_headway.torn_page_protection' => 'full_pages',
	'pg_headway.double_write_log_size' => '4MB',
	wal_keep_size => '1GB');
$primary->query('CREATE TABLE t AS SELECT generate_series(1, 20000) AS id');
my $heap = $primary->query("SELECT pg_relation_filepath('t')");

my %on_disk = (disk => { power_cuts => 1 });
my ($streaming, $cascaded) = map { $primary->new_standby($_, %on_disk) } qw(streaming cascaded);
follow($cascaded, $streaming);
$primary->backup('base');
my $from_archive = Headway::DoubleWriter->new('from_archive', %on_disk);
$from_archive->init_from_backup($primary, 'base', has_restoring => 1);
my $stock = $primary->new_standby('stock', stock => 1);
$_->start for $streaming, $cascaded, $from_archive, $stock;

sub replayed_by
{
	my (@nodes) = @_;
	my $lsn = $primary->query('SELECT pg_switch_wal()');
	$_->wait_until("SELECT pg_last_wal_replay_lsn() >= '$lsn' OR pg_last_wal_replay_lsn() >= '" . $primary->lsn('flush') . "'") for @nodes;
	return;
}

$primary->wait_until('SELECT count(*) = 2 FROM headway.wal_senders WHERE standby_protects_pages IS NOT NULL');
$primary->set('pg_headway.torn_page_protection' => 'double_writes');
$primary->wait_until_active('double_writes');
$primary->images_are('on', 'for a stock standby');
like($primary->status, qr/^t\|Full-page images are on for standby "stock" \(it lacks double writes\)\./, 'the status names it');
is($streaming->status, 'f|', 'the others need no double writes yet');

$stock->stop;
$primary->images_are('on', 'while it is away');
$primary->power_cut;
$primary->start;
$primary->images_are('on', 'and after the primary has crashed meanwhile');
like($primary->status, qr/"stock" \(.*not connected now\)/, 'the status says that it is away');

{
	my $successor = $primary->new_standby('successor');
	$successor->configure(archive_mode => 'off');
	$successor->start;
	$successor->restartpoint_after($primary);
	$successor->restart;
	$primary->query('UPDATE t SET id = id WHERE id = 1');
	$primary->wait_for_catchup($successor);
	$successor->promote;
	is($successor->query('SHOW full_page_writes'), 'on', 'a promoted standby keeps images on for it, before it has connected');
	like($successor->status, qr/^t\|Full-page images are on for a standby of the former primary/, 'and says so');
	$successor->set('pg_headway.allow_unprotected_standbys' => 'on');
	$successor->wait_until('SHOW full_page_writes', 'off');
	$successor->stop;
}

follow($stock, $streaming);
$stock->start;
$primary->wait_until(qq{SELECT detail ~ '"streaming" \\(a standby, slot or archive below it' FROM headway.status WHERE feature = 'double_writes'});
$primary->set('pg_headway.allow_unprotected_standbys' => 'on');
$primary->images_are('off', 'once the operator allows unprotected standbys');
like($primary->status, qr/^t\|Standbys that do not protect their pages: 1/, 'which the status counts');
$primary->set('pg_headway.allow_unprotected_standbys' => 'off');
$primary->images_are('on', 'for a stock standby at the end of a cascade');

$stock->stop;
$stock->use_stock(0);
$stock->start;
$primary->images_are('off', 'once that has pg_headway');
$stock->stop;

$primary->query("SELECT pg_create_physical_replication_slot('for_stock')");
$stock->use_stock(1);
follow($stock, $primary);
$stock->configure(primary_slot_name => 'for_stock');
my $log_offset = -s $primary->logfile;
$stock->start;
$primary->images_are('on', 'again for a stock standby with a slot');
ok($primary->wait_for_log(qr/WARNING: +standby "stock" follows WAL without full-page images/, $log_offset), 'which is warned of the WAL that it missed');
$stock->stop;
$primary->wait_until('SELECT NOT active FROM pg_replication_slots');
$primary->query("SELECT pg_drop_replication_slot('for_stock'); CHECKPOINT");
$primary->images_are('off', 'once its slot is dropped');

my @hooked = ($streaming, $cascaded, $from_archive);
replayed_by(@hooked);
$_->query('CHECKPOINT') for @hooked;
$primary->query('UPDATE t SET id = -id WHERE id < 100');
replayed_by(@hooked);
for my $node (reverse @hooked)
{
	like($node->status, qr/^t\|Double writes are on because the WAL has no/, $node->name . ' protects itself at its defaults');
	$node->write_out;
	$node->crash_and_tear($node->data_dir . "/$heap");
	$node->start;
	replayed_by($node);
	is($node->contents('t'), $primary->contents('t'), 'and survives a torn page');
}
$_->stop for $from_archive, $cascaded;

sub check_says
{
	my ($node, $status, $pattern, $name) = @_;
	command_checks_all([ 'pg_headway_check', $node->data_dir ], $status, [$pattern], [], $name);
	return;
}
ok(!-e $cascaded->marker, 'a clean stop leaves nothing to repair');
check_says($cascaded, 1, qr/NOT safe.*WAL without full-page images to replay/, 'but stock is not safe there');

# Without a log, a standby leaves that WAL alone.
unlink $cascaded->log_file;
$cascaded->inject_fault(path => 'pg_serial/*write_log.tmp', on => 'write', action => 'ENOSPC');
$primary->query('UPDATE t SET id = -id');
my $offset = -s $cascaded->logfile;
my $start = $cascaded->start_in_background;
$cascaded->wait_for_log(qr/Replay waits for them.*torn_page_protection/s, $offset);
wait_for('a second try', sub { $cascaded->faults_fired > 2 });
ok(!$cascaded->log_contains(qr/consistent recovery state/, $offset), 'a standby that cannot make its log does not replay');
$cascaded->clear_faults;
$start->finish;
replayed_by($cascaded);
is($cascaded->contents('t'), $primary->contents('t'), 'it follows again when it can');

$cascaded->set('pg_headway.torn_page_protection' => 'off');
$cascaded->wait_until("SELECT NOT active FROM headway.status WHERE feature = 'double_writes'");
$streaming->wait_until('SELECT NOT standby_protects_pages FROM headway.wal_senders');
$primary->images_are('off', 'for a standby whose own operator has waived protection');
$cascaded->kill_all;

# On stock this ends in "WAL contains references to invalid pages".
$primary->query('VACUUM (FREEZE) t');
$streaming->restartpoint_after($primary);
$primary->query('DELETE FROM t; VACUUM t');
$primary->wait_for_catchup($streaming);
$streaming->stop('immediate');
is($streaming->refusal, '', 'a standby restarts over a truncated visibility map');

$primary->protect_by('full_pages');
$streaming->restartpoint_after($primary);
is($streaming->status, 'f|', 'double writes end with a restartpoint after images have returned');

$streaming->query('SELECT pg_wal_replay_pause()');
$primary->protect_by('double_writes');
$primary->query('INSERT INTO t SELECT generate_series(1, 20000)');
$primary->wait_for_catchup($streaming, 'flush');
$streaming->stop;
check_says($streaming, 1, qr/NOT safe/, 'stock is not safe before WAL that has only been received');
$streaming->start;
$primary->wait_for_catchup($streaming);

$streaming->inject_fault(path => 'pg_serial/*writes.required', on => 'sync', action => 'cut');
$streaming->query('SELECT FROM pg_buffercache_evict_all()');
my $promotion = $streaming->in_background('SELECT pg_promote(); CHECKPOINT');
$streaming->wait_for_fault;
$streaming->power_cut;
$promotion->finish;
$streaming->start;
is($streaming->contents('t'), $primary->contents('t'), 'a cut in the first checkpoint after promotion loses nothing');
is($streaming->page_problems(restart => 0), '', 'and leaves whole pages');
check_says($streaming, 0, qr/is safe for stock/, 'after which stock is safe');

done_testing();
