# What the hold and early send must leave alone, and what their status says.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use IO::Socket::INET;
use PostgreSQL::Test::Utils;
use Test::More;

my ($primary, $early, $plain) = Headway::EarlySender->launch_cluster(2, 'pg_headway.hold_async_senders' => 'on');
my ($early_name, $plain_name) = map { $_->name } $early, $plain;

sub status_becomes
{
	my ($node, $feature, $pattern, $name) = @_;
	$node->wait_until("SELECT concat(active, '|', detail) ~ '$pattern' FROM headway.status WHERE feature = '$feature'");
	pass($name);
	return;
}

status_becomes($primary, $_, '^t\|$', "$_ has nothing to report") for qw(early_send hold_async_senders);
$plain->set('pg_headway.early_send' => 'off');
for my $case (
	[ "ANY 2 ($early_name, $plain_name)", 'early_send', '^t.* 1 of the 2 standbys' ],
	[ "FIRST 1 ($plain_name, $early_name)", 'early_send', '^t.* 1 of the 1 standbys' ],
	[ "FIRST 1 ($early_name, $plain_name)", 'early_send', '^t\|$' ],
	[ "ANY 2 ($early_name, absent)", 'early_send', '^t.*too few' ],
	[ '*', 'hold_async_senders', '^t.*Only the SQL functions' ])
{
	my ($names, $feature, $pattern) = @$case;
	$primary->set(synchronous_standby_names => $names);
	status_becomes($primary, $feature, $pattern, "the status of $feature with $names");
}
$primary->set(synchronous_standby_names => '');

my $archived = PostgreSQL::Test::Utils::tempdir() . '/000000010000000100000001';
append_to_file($archived, 'archived');
is($early->query("SELECT pg_read_binary_file('$archived') = 'archived'"), 't', 'a standby reads a segment outside pg_wal as it is');

my $mute = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 1) or die $!;
$early->set(primary_conninfo => 'host=127.0.0.1 port=' . $mute->sockport);
$early->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'LibpqwalreceiverConnect'");
status_becomes($early, 'early_send', '^f.*is not streaming', 'a standby that is still connecting says so');
$_->stop for $early, $plain;

$primary->set(synchronous_standby_names => 'absent', wal_keep_size => 0);
$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('removed'); SELECT pg_switch_wal(); CHECKPOINT") for 1 .. 3;
$primary->restart;
$plain->start;
$plain->wait_for_log(qr/requested WAL segment \w+ has already been removed/);
ok(!-e $primary->state_file('withheld'), 'no WAL is kept for a standby whose own is gone');
$plain->stop;

# Apply meets a TRUNCATE of a table whose worker has locked it, and has yet to make its slot.
$primary->set(synchronous_standby_names => '');
my $subscriber = Headway::Node->new('subscriber');
$subscriber->init;
$subscriber->start;
$subscriber->query('CREATE TABLE t (what text); CREATE TABLE added (i int)');
$primary->query('CREATE TABLE added (i int); CREATE PUBLICATION p FOR TABLE t');
$subscriber->subscribe($primary, 'p');
$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
$primary->set(synchronous_standby_names => 'subscriber');
my $locker = $subscriber->background_psql('postgres');
$locker->query_safe('BEGIN; LOCK added IN SHARE MODE');
$primary->query('ALTER PUBLICATION p ADD TABLE added');
$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION');
my $waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'added'::regclass AND NOT granted";
$subscriber->wait_until($waiting, 1);
$primary->query('SET synchronous_commit = local; TRUNCATE added');
$subscriber->wait_until($waiting, 2);
$locker->query_safe('COMMIT');
$locker->quit;
$primary->query('INSERT INTO added VALUES (1)');
$subscriber->wait_until('TABLE added', 1);
pass("the hold does not block a candidate through its table synchronization's lock");
$_->stop('immediate') for $subscriber, $primary;

{
	# The WAL writer flushes only the whole pages of an open transaction, so the tail begins inside a record.
	my ($dying, $standby) = Headway::EarlySender->launch_cluster(1);
	my $writer = $dying->background_psql('postgres');
	$writer->query_safe("BEGIN; SELECT pg_logical_emit_message(true, '', repeat('x', 30000))");
	$dying->wait_until('SELECT pg_current_wal_insert_lsn() - pg_current_wal_flush_lsn() < 8192');
	$standby->wait_until("SELECT published_lsn >= '" . $dying->lsn('flush') . "' FROM headway.wal_receiver");
	$dying->commit_unflushed('unconfirmed', $standby);
	$standby->stop;
	$dying->lose_unflushed;
	$writer->{run}->kill_kill;
	$standby->configure(primary_conninfo => '');
	$standby->start_and_settle;
	is($standby->query('SELECT published_lsn <= pg_last_wal_replay_lsn() FROM headway.wal_receiver'),
		't', 'a start shows the WAL summarizer no position that a stream would take back');
}

{
	my ($stuck, $standby) = Headway::EarlySender->launch_cluster(1);
	$standby->configure(recovery_target_name => 'target');
	$standby->restart;
	$stuck->start_segment($standby);
	$stuck->commit_unflushed('before', $standby);
	my $target = $stuck->query("SELECT pg_create_restore_point('target')");
	$stuck->commit_unflushed('beyond', $standby);
	$standby->wait_until('SELECT pg_is_wal_replay_paused()');
	is($standby->query('SELECT published_lsn FROM headway.wal_receiver'),
		$target, 'it is shown no unconfirmed WAL beyond a recovery target');
	$_->kill_all for $stuck, $standby;
}

done_testing();
