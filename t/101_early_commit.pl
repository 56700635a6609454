# Commits under early send: what waits for what, and what may be seen when.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Ledger;
use Test::More;

my $primary = Headway::EarlySender->launch('primary', wal_buffers => '2MB');
$primary->query("SELECT pg_create_physical_replication_slot('slot', true)");
my $ledger = Headway::Ledger->new($primary);
my $standby = $primary->add_standby('standby', primary_slot_name => 'slot');
my $other = $primary->add_standby('other');
my $cascade = $standby->new_standby('cascade');
$cascade->configure(primary_slot_name => '');
$cascade->start;
$primary->set(synchronous_standby_names => 'standby');
$_->wait_until_active('early_send') for $primary, $standby;
like($cascade->query("SELECT active, detail FROM headway.status WHERE feature = 'early_send'"),
	qr/^f\|/, 'a cascade is not sent early WAL');

$primary->start_segment($standby);
$primary->commit_unflushed('stalled', $standby);
$primary->wait_until(
	"SELECT flush_lsn = pg_current_wal_flush_lsn() FROM pg_stat_replication WHERE application_name = 'standby'");
cmp_ok($primary->counter('wal_senders', 'early_bytes'), '>', 0, 'WAL is sent while the flush stalls');
is($primary->query("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'INSERT%'"), 1, 'the commit still waits');
is($_->rows, '', 'the row is not visible on the ' . $_->name) for $primary, $standby, $cascade;
my $flushed = $primary->lsn('flush');
is($standby->query("SELECT pg_last_wal_receive_lsn() > '$flushed', pg_last_wal_replay_lsn() <= '$flushed'"),
	't|t', 'the standby reports the unconfirmed WAL, and has not replayed it');
$cascade->wait_until("SELECT pg_last_wal_receive_lsn() > '$flushed'");
is($cascade->query("SELECT pg_last_wal_replay_lsn() <= '$flushed'"), 't', 'nor has a cascade that it passes it to');
is( $primary->query(
		"SELECT bool_and(greatest(sent_lsn, write_lsn, flush_lsn, restart_lsn) <= '$flushed')
		FROM pg_stat_replication, pg_replication_slots"),
	't', 'no position on the primary is ahead of its flush');

for my $method (qw(fetch stream))
{
	$standby->backup($method, backup_options => [ '--wal-method' => $method ]);
	my $copy = Headway::EarlySender->new("from_$method");
	$copy->init_from_backup($standby, $method);
	unlink $copy->data_dir . '/standby.signal';
	$copy->start;
	is($copy->rows, '', "a backup with -X $method leaves it out");
	$copy->stop;
}

$primary->finish_commits;
$standby->wait_until('TABLE t', 'stalled');
$cascade->wait_until('TABLE t', 'stalled');
$primary->wait_until("SELECT restart_lsn > '$flushed' FROM pg_replication_slots");
pass('the confirmation releases it everywhere');

$primary->start_segment($standby);
$primary->commit_unflushed('short', $standby);
$flushed = $primary->lsn('flush');
my $long = $primary->in_background("SELECT pg_logical_emit_message(false, '', repeat('x', 700000), true)");
my $half_way = $primary->query("SELECT (ceil((file_offset + 1048576 - 8192) / 2.0 / 8192) * 8192)::int FROM pg_walfile_name_offset('$flushed')");
my $synced = "SELECT (synced_lsn - '0/0') % 1048576 FROM headway.wal_receiver";
$standby->wait_until("SELECT ($synced) >= $half_way");
is($standby->query($synced), $half_way, "the lead is half of the way to the segment's last page, in whole pages");
$primary->finish_commits;
$long->finish;

sub run_ledger
{
	my ($level, $during) = @_;
	$primary->query('SELECT headway.reset_stats()');
	$ledger->start($primary, options => "-c synchronous_commit=$level");
	$ledger->wait_for_commits(300);
	$during->() if $during;
	$ledger->stop;
	return $primary->counter('wal_senders', 'early_bytes');
}

$_->set_disk(power_cuts => 1, sync_ms => 1) for $primary, $standby, $other;
for my $quorum ('FIRST 1 (standby, other)', 'ANY 1 (standby, other)', 'ANY 2 (standby, other)')
{
	$primary->set(synchronous_standby_names => $quorum);
	cmp_ok(run_ledger($_), '>', 0, "$_ under $quorum sends early") for qw(remote_write on remote_apply);
}
is($ledger->problems($_), '', 'remote_apply: the ' . $_->name . ' shows every acknowledged commit') for $standby, $other;

run_ledger(
	'on',
	sub {
		for my $step ([ $primary, 'off' ], [ $standby, 'off' ], [ $primary, 'on' ], [ $standby, 'on' ])
		{
			$step->[0]->set('pg_headway.early_send' => $step->[1]);
			$ledger->wait_for_commits(100);
		}
		$primary->wait_until_early($standby);
	});

# The primary's flushes are the slower, so the standby nearly always has unconfirmed WAL.
$primary->set(synchronous_standby_names => 'ANY 1 (standby, other)');
$primary->set_disk(power_cuts => 1, sync_ms => 50);
$ledger->start($primary);
for my $attempt (1 .. 3)
{
	$primary->wait_until_early($standby);
	$ledger->wait_for_commits(10);
	$standby->stop;
	ok(!-e $standby->state_file('replay_limit.required'), "a standby that stops under load needs no limit, attempt $attempt");
	$standby->start;
}
$ledger->stop;
$primary->set_disk(power_cuts => 1);

# Far more than wal_buffers holds, and than a segment does.
$primary->query('SELECT headway.reset_stats()');
$primary->query("INSERT INTO t SELECT md5(i::text) FROM generate_series(1, 100000) i");
cmp_ok($primary->counter('wal_senders', $_), '>', 0, "a large transaction has $_")
  for qw(early_bytes buffer_read_bytes file_read_bytes);

my @tables = qw(t ledger_accounts ledger_entries);
$primary->wait_for_catchup($_) for $standby, $other;
$standby->wait_for_catchup($cascade, 'replay', $primary->lsn('flush'));
is($_->contents(@tables), $primary->contents(@tables), 'the ' . $_->name . ' ends equal') for $standby, $other, $cascade;

$primary->set('pg_headway.early_send' => 'off');
$primary->query("INSERT INTO t VALUES ('off')");
Headway::Wait::wait_for('the files to go', sub { !map { glob $_->state_file('*.required') } $primary, $standby });
$primary->set('pg_headway.early_send' => 'on');
$primary->wait_until_early($standby);
$primary->query("INSERT INTO t VALUES ('on')");
ok(-e $primary->state_file('fence.required'), 'the padding flag exists while WAL goes early');

$primary->stop;
my ($checkpoint) = (PostgreSQL::Test::Utils::run_command([ 'pg_controldata', $primary->data_dir ]))[0] =~ /Latest checkpoint location: +(\S+)/;
$standby->wait_until("SELECT pg_last_wal_replay_lsn() > '$checkpoint'");
$standby->stop;
is_deeply([ map { glob $_->state_file('*.required') } $primary, $standby ], [], 'a clean stop confirms all, and leaves no file');

done_testing();
