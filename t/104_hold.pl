# hold_async_senders: nobody is given WAL that the quorum has not flushed.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Ledger;
use Headway::Rewind;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::EarlySender->launch('primary', 'pg_headway.hold_async_senders' => 'on');
my $ledger = Headway::Ledger->new($primary);
like($primary->query("SELECT active, detail FROM headway.status WHERE feature = 'hold_async_senders'"),
	qr/^f\|.*synchronous_standby_names/, 'without a quorum there is nothing to wait for');
$primary->query("SELECT pg_create_logical_replication_slot('$_', 'test_decoding')") for qw(streamed polled for_get for_advance);

$primary->set(synchronous_standby_names => 'sync');
command_ok(
	[
		qw(pg_basebackup -c fast -N -C -S rebuild -D), $primary->backup_dir . '/named',
		'-d' => $primary->connstr . ' application_name=rebuild'
	],
	'a backup with a name and a slot of its own ends without a quorum');
$primary->wait_until('SELECT NOT bool_or(active) FROM pg_replication_slots');
$primary->query("SELECT pg_drop_replication_slot('rebuild')");
my $sync = $primary->add_standby('sync');
pass('the first standby can be built with pg_basebackup -X stream');
my $async = $primary->add_standby('async');

my $decoded = PostgreSQL::Test::Utils::tempdir() . '/decoded';

sub start_logical_client
{
	my $client = IPC::Run::start(
		[ qw(pg_recvlogical --start --no-loop --slot=streamed -s 1 -f), $decoded, '-d', $primary->connstr('postgres') ]);
	$primary->wait_until("SELECT active FROM pg_replication_slots WHERE slot_name = 'streamed'");
	return $client;
}

sub polled
{
	return $primary->safe_psql('postgres',
		"SELECT count(*) FROM pg_logical_slot_get_changes('polled', NULL, NULL) WHERE data LIKE 'table public.t:%'", @_);
}

# Returns once the given number of senders have seen the commit, and are held.
sub commit_past_quorum
{
	my ($what, $held) = @_;
	$sync->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('$what')");
	$primary->wait_until("SELECT count(*) = $held FROM headway.wal_senders WHERE held AND waiting_for_quorum");
	return;
}

sub release_quorum
{
	my ($what) = @_;
	$sync->clear_faults;
	$primary->wait_for_catchup($async);
	wait_for('the logical client', sub { -e $decoded && slurp_file($decoded) =~ /$what/ });
	return;
}

my $client = start_logical_client();
commit_past_quorum('first', 2);
is($async->rows, '', 'an async standby is held');
unlike(-e $decoded ? slurp_file($decoded) : '', qr/first/, 'a logical walsender is held');
is(polled(), 0, 'the SQL functions are held');
is(polled(replication => 'database', connstr => $primary->connstr('postgres') . ' application_name=sync'),
	0, "also on a replication connection with a candidate's name");
is($primary->query("SELECT held FROM headway.wal_senders JOIN pg_stat_replication USING (pid) WHERE application_name = 'sync'"),
	'f', 'a synchronous candidate is not');

$client->kill_kill;
$primary->wait_until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'streamed'");
pass('a held client that disconnects frees its slot');
$client = start_logical_client();

my $heard = $async->query('SELECT last_msg_receipt_time FROM pg_stat_wal_receiver');
$async->set(wal_receiver_timeout => '4s');
my $receiver = $async->query('SELECT pid FROM pg_stat_wal_receiver');
$async->wait_until("SELECT last_msg_receipt_time > '$heard' FROM pg_stat_wal_receiver WHERE pid = $receiver");
$async->set(wal_receiver_timeout => '60s');
is($async->rows, '', 'a held sender keeps its connection alive');

release_quorum('first');
is($async->rows . polled(), 'first1', 'all are released when the quorum has flushed');

{
	my $reader = $primary->background_psql('postgres');
	my $peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('polled', NULL, NULL) WHERE data LIKE '%in flight%'";
	my $confirmed = $primary->query("SELECT flush_lsn FROM pg_stat_replication WHERE application_name = 'sync'");
	$sync->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$primary->query("SELECT pg_logical_emit_message(false, '', 'in flight', true)");

	# A wait for the stalled quorum would outlast this timeout.
	my $at_once = "SET statement_timeout = '4s'; $peek";
	is($primary->query($at_once =~ s/NULL/'$confirmed'/r), 0, 'an SQL function does not wait for WAL past its upto_lsn');
	$primary->set(synchronous_standby_names => 'ANY 2 (sync, absent)');
	is($primary->query($at_once =~ s/peek/get/r), 0, 'one that consumes all there is does not wait for a quorum that lacks a member');
	my $end = $primary->lsn('flush');
	my @calls = map { $primary->background_psql('postgres', on_error_stop => 0) } 1 .. 3;
	my @must_reach = ($peek, "SELECT pg_logical_slot_get_changes('for_get', '$end', NULL)", "SELECT pg_replication_slot_advance('for_advance', '$end')");
	$calls[$_]->query_until(qr/begun/, "\\echo begun\n$must_reach[$_];\n") for 0 .. 2;
	for my $call (@calls)
	{
		like(($call->query('\echo :LAST_ERROR_MESSAGE'))[0], qr/which the synchronous standbys have not flushed/, 'any other fails rather than skip a change');
		$call->quit;
	}
	is($primary->query("SELECT bool_and(confirmed_flush_lsn < '$end') FROM pg_replication_slots"), 't', 'and no slot has moved past it');
	$primary->set(synchronous_standby_names => 'sync');

	$reader->query_until(qr/begun/, "\\echo begun\n$peek \\gset\n");
	$primary->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'HeadwayQuorumBeforeDecoding'");
	$sync->clear_faults;
	is($reader->query('SELECT :count'), 1, 'it waits for a slow quorum, and returns what stock would');
	$reader->quit;
}

$ledger->start($primary);
for my $value (qw(off on off on))
{
	$primary->set('pg_headway.hold_async_senders' => $value);
	$ledger->wait_for_commits(100);
}
$ledger->stop;
$primary->wait_for_catchup($async);
is($ledger->problems($async), '', 'the hold can be toggled under load');

commit_past_quorum('shutdown', 2);
$sync->kill_all;
$sync->clear_faults;
$primary->stop;
$client->finish;
$async->wait_until("SELECT count(*) FROM t WHERE what = 'shutdown'", 1);
pass('a clean stop without the quorum hands a held standby everything');
unlike(slurp_file($decoded), qr/shutdown/, 'and a logical client nothing');

$primary->start;
$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('restarted')");
$primary->wait_until('SELECT count(*) = 1 FROM headway.wal_senders WHERE waiting_for_quorum');
is($async->rows, 'first shutdown', 'after a restart the hold is back');
ok($primary->restart, 'and it stops again, though the held standby has more than it was sent');
$sync->start;
$primary->wait_for_catchup($_) for $sync, $async;

$primary->stop;
my ($checkpoint) = (run_command([ 'pg_controldata', $primary->data_dir ]))[0] =~ /Latest checkpoint location: +(\S+)/;
$async->wait_until("SELECT pg_last_wal_replay_lsn() > '$checkpoint'");
pass('with its quorum, it hands everyone its last checkpoint');
$primary->start;
$primary->wait_for_catchup($_) for $sync, $async;

commit_past_quorum('never', 1);
$_->power_cut(loss => 100) for $primary, $sync;
$sync->configure(synchronous_standby_names => '');
$sync->start;
$sync->promote;
follow($async, $sync);
$async->reload;
$sync->query("INSERT INTO t VALUES ('promoted')");
$sync->wait_for_catchup($async);
is($async->rows, 'first promoted restarted shutdown', 'when the stalled standby is promoted, the held one follows without a rewind');

# A lagging cascade is the quorum of its upstream, once that is promoted.
my ($cascade, $at_fork) = map { $async->new_standby($_) } qw(cascade at_fork);
$_->start for $cascade, $at_fork;
$async->set(synchronous_standby_names => 'ANY 1 (cascade, at_fork)');
$async->wait_for_catchup($cascade, 'replay', $sync->lsn('flush'));
my $paused = $cascade->query('SELECT pid FROM pg_stat_wal_receiver');
kill 'STOP', $paused;
$sync->query('INSERT INTO t SELECT generate_series(1, 40000)');
$sync->wait_for_catchup($async);
$async->set(primary_conninfo => '');
$async->wait_until('SELECT count(*) = 0 FROM pg_stat_wal_receiver');
$async->wait_for_catchup($at_fork, 'replay', $async->lsn('receive'));
$at_fork->signal_receiver('STOP');
$async->promote;

# Its position could lie beyond the fork, and would then acknowledge new commits.
$async->wait_until("SELECT held FROM headway.wal_senders JOIN pg_stat_replication USING (pid) WHERE application_name = 'at_fork'");
is($async->query("SELECT sync_state FROM pg_stat_replication WHERE application_name = 'at_fork'"),
	'async', 'a standby that has all of the old timeline joins the quorum only on the new one');
$at_fork->kill_all;
kill 'CONT', $paused;
$async->query("INSERT INTO t VALUES ('cascaded')");
pass('a candidate that connected to a standby is not held after promotion');

# A subscriber that is the whole quorum must be able to add a table under load.
my $subscriber = Headway::Node->new('subscriber');
$subscriber->init;
$subscriber->start;
$subscriber->query('CREATE TABLE t (what text)');
$ledger->create_tables($subscriber);
$sync->query('CREATE PUBLICATION p FOR TABLE t');
$subscriber->subscribe($sync, 'p');
$sync->set(synchronous_standby_names => 'subscriber');
$sync->query('ALTER PUBLICATION p ADD TABLE ledger_accounts, ledger_entries');
$ledger->start($sync, options => '-c synchronous_commit=local');
$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION');
$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
$ledger->stop;
pass('table synchronization does not wait for its own subscription');

# Its failover slot waits for a standby that is no candidate.
$sync->query("SELECT pg_create_physical_replication_slot('spare', true)");
$sync->set(synchronous_standby_names => '');
my $spare = $sync->add_standby('spare', primary_slot_name => 'spare');
$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
$sync->wait_until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'subscriber'");
$sync->set(synchronous_standby_names => 'subscriber', synchronized_standby_slots => 'spare');
$sync->query("SET synchronous_commit = local; INSERT INTO t VALUES ('absent')");
my $spare_is_held = "SELECT held FROM headway.wal_senders JOIN pg_stat_replication USING (pid) WHERE application_name = 'spare'";
$sync->wait_until($spare_is_held);
pass('a standby in synchronized_standby_slots is held while no candidate waits for it');
$subscriber->wait_until('ALTER SUBSCRIPTION subscriber SET (failover = true)', '');
$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
$sync->query("INSERT INTO t VALUES ('failover slot')") for 1 .. 3;
is($sync->query($spare_is_held), 'f', 'and not once one does, so commits return');
$_->stop('immediate') for $subscriber, $spare, $sync, $async, $cascade;

{
	# The WAL writer flushes an asynchronous commit's whole pages first, and the rest only a cycle later.
	my ($slow, $quorum) = Headway::EarlySender->launch_cluster(1, 'pg_headway.hold_async_senders' => 'on');
	$slow->set('pg_headway.early_send' => 'off', wal_writer_delay => '10s', wal_writer_flush_after => 0);
	$slow->query("SELECT pg_create_logical_replication_slot('polled', 'test_decoding')");
	my $link = $quorum->link_to($slow);
	wait_for(
		'a flush that ends inside a commit record',
		sub {
			$slow->query("INSERT INTO t VALUES ('flushed'); SELECT count(*) FROM pg_logical_slot_get_changes('polled', NULL, NULL)");
			$slow->query(
				q{SET synchronous_commit = off; DO $$ BEGIN FOR i IN 1..4200 LOOP
					BEGIN INSERT INTO t VALUES ('straddling'); EXCEPTION WHEN division_by_zero THEN END; END LOOP; END $$});
			$slow->wait_until('SELECT pg_current_wal_insert_lsn() - flush_lsn < 8192 FROM pg_stat_replication');
			return $slow->query(
				"SELECT flush_lsn = pg_current_wal_flush_lsn() AND (flush_lsn - '0/0') % 8192 = 0
					AND pg_current_wal_insert_lsn() - flush_lsn > 24 FROM pg_stat_replication") eq 't';
		});
	$link->cut;
	my $reader = $slow->background_psql('postgres');
	my $peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('polled', NULL, NULL) WHERE data LIKE '%straddling%'";
	$reader->query_until(qr/begun/, "\\echo begun\n" . $peek =~ s/peek/get/r . " \\gset\n");
	$slow->wait_until('SELECT active FROM pg_replication_slots');
	$slow->query("SELECT pg_logical_emit_message(false, '', '', true)");
	is($reader->query('SELECT :count'), 0, 'the SQL functions stop inside a commit record too, when the quorum is at the flush position');
	$link->mend;
	$slow->wait_until($peek, 4200);
	$reader->quit;
}

for my $how ('stays connected', 'loses its primary')
{
	my ($keeper, $quorum, $held) = Headway::EarlySender->launch_cluster(2, 'pg_headway.hold_async_senders' => 'on');
	$keeper->set(synchronous_standby_names => $quorum->name, wal_keep_size => 0);
	$keeper->query("SELECT pg_create_physical_replication_slot('quorum', true)");
	$quorum->stop;
	$keeper->query("SET synchronous_commit = local; INSERT INTO t VALUES ('withheld'); SELECT pg_switch_wal()") for 1 .. 3;
	$keeper->query("SELECT pg_drop_replication_slot('quorum')");
	if ($how eq 'loses its primary')
	{
		$keeper->query("SELECT pg_logical_emit_message(false, '', '', true)");
		wait_for('the note of what is withheld', sub { -e $keeper->state_file('withheld') });
		$held->stop;
		$keeper->set(wal_keep_size => '2MB');
		$keeper->power_cut;
		$keeper->start;
	}
	$keeper->query('CHECKPOINT') for 1, 2;
	$keeper->set(synchronous_standby_names => '');
	$held->start if $how eq 'loses its primary';
	$held->wait_until('SELECT count(*) FROM t', 3);
	pass("the hold keeps what it withholds from a standby without a slot that $how");

	my $oldest = "SELECT min(name) FROM pg_ls_waldir() WHERE name ~ '^0'";
	my $kept = $keeper->query($oldest);
	$keeper->query("INSERT INTO t VALUES ('later'); SELECT pg_switch_wal(); CHECKPOINT") for 1 .. 8;
	cmp_ok($keeper->query($oldest), 'gt', $kept, 'and not for ever');
	$_->stop('immediate') for $keeper, $held;
}

{
	# With an archive, a promotion renames the old timeline's last segment.
	my ($old, $promoted, $held) = Headway::EarlySender->launch_cluster(2,
		'pg_headway.hold_async_senders' => 'on', archive_mode => 'on', archive_command => 'true');
	$_->stop for $old, $held;
	$promoted->set(synchronous_standby_names => 'absent', wal_keep_size => 0);
	$promoted->promote;
	$promoted->query('CHECKPOINT');
	follow($held, $promoted);
	$held->start;
	$promoted->wait_until('SELECT count(*) = 1 FROM headway.wal_senders WHERE waiting_for_quorum');
	$promoted->query("SET synchronous_commit = local; INSERT INTO t VALUES ('withheld'); SELECT pg_switch_wal()") for 1 .. 3;
	$promoted->query("SELECT pg_logical_emit_message(false, '', '', true)");
	wait_for('the note of what is withheld', sub { -e $promoted->state_file('withheld') });
	$held->stop;
	$promoted->query('CHECKPOINT') for 1, 2;
	$promoted->set(synchronous_standby_names => '');
	$held->start;
	$held->wait_until('SELECT count(*) FROM t', 3);
	pass('after a failover it keeps the new timeline for a standby that is held before the fork');
	$_->stop('immediate') for $promoted, $held;
}

{
	my ($stopping, $quorum) = Headway::EarlySender->launch_cluster(1, 'pg_headway.hold_async_senders' => 'on');
	$stopping->query("SELECT pg_create_logical_replication_slot('streamed', 'test_decoding')");
	my $reader = IPC::Run::start(
		[ qw(pg_recvlogical --start --no-loop --slot=streamed -F 1 -s 1 -f), $decoded, '-d', $stopping->connstr('postgres') ]);
	$stopping->wait_until('SELECT active FROM pg_replication_slots');
	my $sender = $stopping->query('SELECT active_pid FROM pg_replication_slots');
	$quorum->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$stopping->query("SET synchronous_commit = local; INSERT INTO t VALUES ('reloaded')");
	$stopping->query("ALTER SYSTEM SET synchronous_standby_names = ''");
	system_or_bail(qw(pg_ctl stop -W -s -D), $stopping->data_dir);
	$stopping->wait_for_log(qr/LOG:  shutting down/);

	# No session can connect now.  The wait for the quorum shows in its many short sleeps.
	my $sleeps = sub { (slurp_file("/proc/$sender/status") =~ /^voluntary_ctxt_switches:\s*(\d+)/m)[0] };
	my $before = $sleeps->();
	wait_for('the wait for the quorum', sub { $sleeps->() > $before + 100 });
	kill 'HUP', $sender;
	$reader->finish;
	like(slurp_file($decoded), qr/reloaded/, 'a reload that takes the quorum away releases a client that waits for it at a stop');
	$_->kill_all for $quorum, $stopping;
}

done_testing();
