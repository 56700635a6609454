# A primary loses WAL that its standby holds, restarts, and writes other WAL.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Files;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::EarlySender->launch('primary', init => { has_archiving => 1 });
my $own_archive = PostgreSQL::Test::Utils::tempdir();
my $standby = $primary->add_standby('standby', archive_mode => 'always', archive_command => "cp %p $own_archive/%f");
my $cascade = $standby->new_standby('cascade');
$cascade->configure(archive_mode => 'off');
$cascade->start;
$primary->set(synchronous_standby_names => 'standby');

my ($limit_file, $tail_file) = map { $standby->state_file("$_.required") } qw(replay_limit tail);

sub lose_wal
{
	my %options = @_;
	$primary->query('TRUNCATE t');
	$primary->start_segment($standby);
	$primary->commit_unflushed('lost', $standby);
	my $end = $standby->received;
	$standby->power_cut(loss => 100) if $options{standby_crashes};
	$primary->lose_unflushed;
	return $end;
}

sub standbys_follow
{
	my ($what, $dead_end) = @_;
	$primary->query("INSERT INTO t VALUES ('new')");
	$primary->wait_for_catchup($standby);
	$standby->wait_for_catchup($cascade, 'replay', $primary->lsn('flush'));
	is(join('|', map { $_->rows } $primary, $standby, $cascade), 'new|new|new', "$what: all nodes agree");
	cmp_ok($standby->received, '>', $dead_end, 'new commits lie beyond the dead WAL');
	return;
}

my $dead_end = lose_wal();
$primary->configure(wal_keep_size => 0);
$primary->start;
standbys_follow('a plain restart, with no WAL kept by any setting', $dead_end);
$primary->set(wal_keep_size => '256MB');
cmp_ok($standby->counter('wal_receiver', 'bytes_discarded'), '>', 0, 'the dead WAL was discarded');

for my $crashes (0, 1)
{
	$dead_end = lose_wal(standby_crashes => $crashes);
	$standby->stop unless $crashes;
	ok(-e ($crashes ? $limit_file : $tail_file), 'a stopped standby keeps its unconfirmed WAL');
	$standby->start_and_settle;
	is($standby->rows, '', 'a restarted standby does not replay unconfirmed WAL');
	cmp_ok($standby->received, '>=', $dead_end, 'but reports it');
	$primary->start;
	standbys_follow('the standby restarted first', $dead_end);
}

# The second crash comes while the padding is being flushed.
$dead_end = lose_wal();
$primary->inject_fault(path => 'pg_wal/0*', on => 'write', action => 'cut');
my $start = $primary->start_in_background;
$primary->wait_for_fault;
$primary->power_cut(seed => 3);
$start->finish;
$primary->start;
standbys_follow('two crashes in a row', $dead_end);

$dead_end = lose_wal();
my $flag = $primary->state_file('fence.required');
overwrite($flag, 20, 'rot');
$primary->start;
standbys_follow('a damaged padding flag', $dead_end);

$dead_end = lose_wal();
unlink $flag;
$primary->start;
standbys_follow('a lost padding flag', $dead_end);

# One page image, for a hint bit, would complete a segment that was padded to its last page.
$primary->query('TRUNCATE t');
$primary->start_segment($standby);
$primary->query("SELECT pg_logical_emit_message(true, '', repeat('x', 980000))");
$primary->commit_unflushed('lost', $standby);
$primary->lose_unflushed;
$primary->start;
cmp_ok($primary->query("SELECT 1048576 - (pg_current_wal_insert_lsn() - '0/0') % 1048576"),
	'>', 16384, 'padding near the end of a segment leaves room');
standbys_follow('after that padding', 0);

$dead_end = lose_wal();
$primary->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
$standby->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
$standby->restart;
$primary->start;
$primary->query("INSERT INTO t VALUES ('full')");
$standby->wait_until('TABLE t', 'full');
pass('both start, and replicate, with no room left on their WAL disks');
$_->clear_faults for $primary, $standby;
$primary->restart;

$dead_end = lose_wal();
$primary->start;
$primary->wait_until_early($standby);
$primary->commit_unflushed('lost again', $standby);
$primary->lose_unflushed;
$primary->start;
standbys_follow('two losses in a row', $dead_end);

# The standby's next writes to the segment are those of the zeros.
for my $seed (1 .. 2)
{
	$primary->query('TRUNCATE t');
	$primary->start_segment($standby);
	$primary->commit_unflushed($primary->noise(32000), $standby);
	$dead_end = $standby->received;
	$standby->inject_fault(path => 'pg_wal/0*', on => 'write', action => 'cut', skip => $seed);
	$primary->lose_unflushed;
	$standby->wait_for_fault;
	$standby->power_cut(seed => $seed);
	$standby->start_and_settle;
	is($standby->rows, '', 'half-zeroed WAL is not replayed');
	$primary->start;
	standbys_follow("a cut while dead WAL is zeroed, seed $seed", $dead_end);
}

for my $stalled (0, 1)
{
	$primary->query('TRUNCATE t');
	$primary->start_segment($standby);
	$primary->query("SELECT pg_logical_emit_message(true, '', repeat('x', 800000))");
	my $flushed = $primary->lsn('flush');
	my $segment = 'pg_wal/' . $primary->query("SELECT pg_walfile_name('$flushed'::pg_lsn + $stalled * 1048576)");
	my $syncs_to_create = -e $primary->data_dir . "/$segment" ? 0 : 1;
	$primary->inject_fault(path => $segment, on => 'sync', action => 'stall', skip => $syncs_to_create);
	my $client = $primary->in_background(
		"SELECT pg_logical_emit_message(true, '', repeat('x', 300000)); INSERT INTO t VALUES ('lost')");
	$primary->wait_for_fault;
	$standby->wait_until("SELECT synced_lsn > '$flushed'::pg_lsn + 20000 FROM headway.wal_receiver");
	$primary->lose_unflushed;
	$client->finish;
	$primary->start;
	standbys_follow('a record that crosses segments, ' . ($stalled ? 'its start' : 'none of it') . ' synced', 0);
}

for my $damage (
	[ 'is damaged', sub { overwrite($limit_file, 20, 'rot') } ],
	[ 'is missing', sub { unlink $limit_file } ],
	[ 'belongs to another cluster', sub { restamp_state_file($limit_file, 'cluster') } ],
	[ 'has the format of another', sub { restamp_state_file($limit_file, 'version') } ])
{
	my ($complaint, $inflict) = @$damage;
	$dead_end = lose_wal(standby_crashes => 1);
	$inflict->();
	like($standby->log_of(sub { $standby->start_and_settle }), qr/WARNING: +file .*$complaint/, "a limit file that $complaint is reported");
	unlike($standby->rows, qr/lost/, 'unconfirmed WAL is still not replayed');
	$primary->start;
	standbys_follow('after that', $dead_end);
}

{
	lose_wal(standby_crashes => 1);
	my $stale = slurp_file($limit_file);
	$_->start for $standby, $primary;
	standbys_follow('before a stale limit', 0);
	$standby->stop;
	replace_file($limit_file, $stale);
	$standby->start;
	is($standby->rows, 'new', 'a stale limit file does no harm');
}

{
	# The archive's copy of the segment arrives before any stream does.
	$dead_end = lose_wal();
	$standby->stop;
	$primary->start;
	$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('archived')");
	my $last = $primary->query('SELECT pg_walfile_name(pg_switch_wal())');
	$primary->wait_until("SELECT last_archived_wal >= '$last' FROM pg_stat_archiver");
	$standby->configure(primary_conninfo => '', restore_command => 'cp ' . $primary->archive_dir . '/%f %p');
	$standby->start;
	$standby->wait_until('TABLE t', 'archived');
	ok(!-e $tail_file, 'a restored segment replaces the tail');
	$standby->set(primary_conninfo => $primary->connstr . ' application_name=standby', restore_command => '');
}

my @archived = map { s{.*/}{}r } glob "$own_archive/0*";
cmp_ok(scalar @archived, '>', 10, 'the standby has archived');
is_deeply([ grep { -e $primary->archive_dir . "/$_" && slurp_file("$own_archive/$_") ne slurp_file($primary->archive_dir . "/$_") }
		@archived[ 0 .. $#archived - 1 ] ],
	[], "only the primary's own bytes");

lose_wal(standby_crashes => 1);
$standby->configure(shared_preload_libraries => '');
like($standby->refusal, qr/only pg_headway can recover/, 'a standby with unconfirmed WAL does not start without the library');
unlink $limit_file, $tail_file;
rmdir for glob $standby->data_dir . '/pg_replslot/pg_headway.*';
$standby->start_and_settle;
is($standby->rows, 'lost', 'without the limit it would replay what the primary lost');

done_testing();
