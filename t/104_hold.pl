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
$primary->query("SELECT pg_create_logical_replication_slot('$_', 'test_decoding')") for qw(streamed polled);

$primary->set(synchronous_standby_names => 'sync');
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
is(polled(replication => 'database'), 0, 'also on a replication connection');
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
is($async->rows, 'first', 'the primary shuts down without its quorum, and gives nothing away');
unlike(slurp_file($decoded), qr/shutdown/, 'to a logical client either');

$primary->start;
$primary->wait_until('SELECT count(*) = 1 FROM headway.wal_senders WHERE waiting_for_quorum');
is($async->rows, 'first', 'nor after a restart');
ok($primary->restart, 'and stops again, though the held standby has more than it was sent');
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
is($async->rows, 'first promoted shutdown', 'when the stalled standby is promoted, the held one follows without a rewind');

# A lagging cascade is the quorum of its upstream, once that is promoted.
my $cascade = $async->new_standby('cascade');
$cascade->start;
$async->set(synchronous_standby_names => 'cascade');
$async->wait_for_catchup($cascade, 'replay', $sync->lsn('flush'));
my $paused = $cascade->query('SELECT pid FROM pg_stat_wal_receiver');
kill 'STOP', $paused;
$sync->query('INSERT INTO t SELECT generate_series(1, 40000)');
$sync->wait_for_catchup($async);
$async->promote;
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

done_testing();
