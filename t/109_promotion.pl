# A promotion that replays unconfirmed WAL is prompt, survives a crash, and
# leaves a history that pg_rewind and the archive can work with.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Rewind;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

for my $call (
	'SELECT pg_promote()',
	'BEGIN; SELECT count(*) FROM t \gset' . "\nSELECT promote(); COMMIT",
	'BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_promote(); COMMIT',
	'BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_promote(false)',
	'SELECT pg_promote(), row_count()',
	'BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_promote(); SELECT row_count()',
	"BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_promote(); SELECT verify_heapam('t')")
{
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1, max_standby_archive_delay => -1, max_standby_streaming_delay => -1);
	$primary->query("INSERT INTO t VALUES ('removed'); CREATE FUNCTION promote() RETURNS bool LANGUAGE sql RETURN pg_promote();
		CREATE FUNCTION row_count() RETURNS bigint LANGUAGE sql STABLE RETURN (SELECT count(*) FROM t)");
	$primary->wait_for_catchup($standby);

	# The unconfirmed WAL removes a row that every snapshot on the standby can see.
	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$primary->query('SET synchronous_commit = off; DELETE FROM t; VACUUM (TRUNCATE off) t');
	$primary->commit_unflushed('last', $standby);
	$primary->lose_unflushed;
	my $report = $standby->in_background('SELECT pg_sleep(3600) FROM t');
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");

	if ($call =~ /row_count|verify_heapam/)
	{
		like($standby->error_of($call), qr/cannot read with a snapshot from before/, 'the released snapshot gives no wrong answer');
	}
	elsif ($call =~ /false/)
	{
		my $session = $standby->background_psql('postgres');
		$session->query_safe($call);
		$standby->wait_until('SELECT NOT pg_is_in_recovery()');
		is($session->query_safe('SELECT true'), 't', 'a transaction that does not wait for its promotion outlives it');
		$session->quit;
	}
	else
	{
		is($standby->query($call), 't', 'neither its own snapshot nor a long query holds up ' . $call =~ s/\n/ /r);
	}
	ok(!$report->finish, 'the query is cancelled, so there was a conflict');
	is($standby->rows, 'last', 'all is replayed');
	$standby->stop('immediate');
}

for my $case ([ 'no trace', 0, 1 ], [ 'WAL that the primary kept', 1, 0 ], [ 'WAL that the primary lost', 1, 1 ])
{
	my ($what, $reaches_disk, $is_lost) = @$case;
	subtest "an interrupted promotion leaves $what" => sub {
		my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
		$is_lost ? $primary->commit_unflushed('unconfirmed', $standby) : $primary->commit_unconfirmed('unconfirmed', $standby);
		$primary->lose_unflushed;
		$standby->power_cut(loss => 100);
		$standby->start_and_settle;

		# When replay has ended, pg_control is updated, and then the new timeline's first segment is made.
		$standby->inject_fault(path => $reaches_disk ? 'pg_wal/xlogtemp*' : 'global/pg_control', on => 'write', action => 'stall');
		$standby->query('SELECT pg_promote(false)');
		$standby->wait_for_fault;
		$standby->power_cut(loss => 100);

		my $offset = -s $standby->logfile;
		$standby->start_and_settle;
		like(
			$standby->query("SELECT detail FROM headway.status WHERE feature = 'early_send'"),
			$reaches_disk ? qr/promotion that was interrupted/ : qr/not streaming|does not offer/,
			'the status says whether replay passed the limit');
		$primary->configure(synchronous_standby_names => '');
		$primary->start;
		$primary->query("INSERT INTO t VALUES ('later')");
		if ($reaches_disk && $is_lost)
		{
			$standby->wait_for_log(qr/cannot follow this server after replaying unconfirmed WAL/, $offset);
			$standby->promote;
			is($standby->rows, 'unconfirmed', 'the standby refuses to follow, and can finish its promotion');
			like($standby->timeline_history(2), qr/\tshared up to /, 'which records where the histories part');
		}
		else
		{
			$primary->wait_for_catchup($standby);
			is($standby->rows, $is_lost ? 'later' : 'later unconfirmed', 'the standby follows its primary again');
			$primary->set(synchronous_standby_names => $standby->name);
			$standby->wait_until_active('early_send');
		}
		$_->stop('immediate') for $primary, $standby;
	};
}

for my $lost ("INSERT INTO t VALUES ('lost')", 'CHECKPOINT')
{
	subtest "a failover is undone after the primary lost: $lost" => sub {
		my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
		my $before = $primary->lsn('insert');
		$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
		my $client = $primary->in_background($lost);
		$primary->wait_for_fault;
		$standby->wait_until("SELECT synced_lsn > '$before' FROM headway.wal_receiver");
		$primary->lose_unflushed;
		$client->finish;
		$standby->set(synchronous_standby_names => '');
		$standby->promote;
		$standby->query("INSERT INTO t VALUES ('promoted')");
		$standby->stop;
		my ($shared) = $standby->timeline_history(2) =~ /\tshared up to (\S+);/;

		$primary->configure(synchronous_standby_names => '');
		$primary->start;
		$primary->query("INSERT INTO t VALUES ('restarted')");
		like((rewind($standby, $primary))[1], qr/diverged at WAL location $shared .*Done!/s, 'pg_rewind goes back to the shared WAL');
		$standby->start;
		$primary->wait_for_catchup($standby);
		is($standby->rows, 'restarted', "and the target has the source's rows");
		$_->stop('immediate') for $primary, $standby;
	};
}

subtest 'the archive' => sub {
	my $archive = PostgreSQL::Test::Utils::tempdir();
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1,
		archive_mode => 'always', archive_command => "test -f $archive/%f || { cp %p $archive/%f.\$\$ && mv $archive/%f.\$\$ $archive/%f; }");
	$primary->backup('base');
	$primary->query("INSERT INTO t VALUES ('before')");
	my $before = $primary->lsn('insert');
	my $segment = $primary->query("SELECT pg_walfile_name('$before')");
	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	my $client = $primary->in_background('SELECT pg_switch_wal()');
	$primary->wait_for_fault;
	my $flusher = $primary->in_background("SELECT pg_logical_emit_message(false, '', '', true)");
	$primary->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE query LIKE '%emit_message%' AND wait_event = 'WALWrite'");
	is($standby->query("SELECT synced_lsn < '$before'::pg_lsn + 8192 FROM headway.wal_receiver"), 't', 'a segment switch is not sent early');
	$primary->lose_unflushed;
	$_->finish for $client, $flusher;

	$standby->set(synchronous_standby_names => '');
	$standby->promote;
	$standby->query("INSERT INTO t VALUES ('promoted')");
	my $last = $standby->query('SELECT pg_walfile_name(pg_switch_wal())');
	is(substr($last, 8), substr($segment, 8), 'so the new timeline begins in the same segment');
	wait_for('the archive', sub { -e "$archive/$last" });

	$primary->start;
	is($primary->query('SELECT pg_walfile_name(pg_current_wal_insert_lsn())'), $segment, 'the deposed primary restarts in its segment');
	$primary->stop('immediate');
	ok(!-e "$archive/$segment", 'and archives nothing');

	my $restored = Headway::EarlySender->new('restored');
	$restored->init_from_backup($primary, 'base');
	$restored->configure(restore_command => "cp $archive/%f %p", archive_mode => 'off', synchronous_standby_names => '');
	$restored->set_recovery_mode;
	$restored->start;
	$restored->wait_until('SELECT NOT pg_is_in_recovery()');
	is($restored->rows, 'before promoted', 'a base backup recovers through the failover');
	$_->stop('immediate') for $restored, $standby;
};

subtest 'the archive, when the promoted standby has caught up to a recovery target' => sub {
	my $archive = PostgreSQL::Test::Utils::tempdir();
	my ($primary, $leader, $chosen) =
	  Headway::EarlySender->launch_cluster(2, archive_mode => 'on', archive_command => "cp %p $archive/%f");
	$primary->backup('base');
	$chosen->stop;
	$primary->query("INSERT INTO t VALUES ('before')");
	$primary->commit_unflushed('early', $leader);
	cmp_ok($leader->counter('wal_receiver', 'early_bytes'), '>', 0, 'the leader takes early WAL');
	$primary->finish_commits;
	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	my $client = $primary->in_background('SELECT pg_switch_wal()');
	$primary->wait_for_fault;
	my $flusher = $primary->in_background("SELECT pg_logical_emit_message(false, '', '', true)");
	$primary->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE query LIKE '%emit_message%' AND wait_event = 'WALWrite'");
	$primary->lose_unflushed;
	$_->finish for $client, $flusher;

	$leader->wait_until("SELECT count(*) = 0 FROM pg_stat_wal_receiver WHERE status = 'streaming'");
	my $target = $leader->query('SELECT pg_last_wal_receive_lsn()');
	follow($chosen, $leader);
	$chosen->configure(recovery_target_lsn => $target, synchronous_standby_names => '');
	$chosen->start;
	$chosen->wait_until("SELECT pg_last_wal_replay_lsn() >= '$target'");
	$chosen->configure(recovery_target_lsn => '');
	$chosen->restart;
	$chosen->promote;
	$chosen->query("INSERT INTO t VALUES ('promoted')");
	my $last = $chosen->query('SELECT pg_walfile_name(pg_switch_wal())');
	$chosen->wait_until("SELECT last_archived_wal = '$last' FROM pg_stat_archiver");

	my $restored = Headway::EarlySender->new('restored_past_target');
	$restored->init_from_backup($primary, 'base');
	$restored->configure(restore_command => "cp $archive/%f %p", archive_mode => 'off', synchronous_standby_names => '');
	$restored->set_recovery_mode;
	$restored->start;
	$restored->wait_until('SELECT NOT pg_is_in_recovery()');
	is($restored->rows, 'before early promoted', 'a base backup recovers through a failover during a segment switch');
	$_->stop('immediate') for $restored, $leader, $chosen;
};

for my $method (qw(fdatasync fsync open_datasync open_sync))
{
	my ($primary, $promoted, $standby) = Headway::EarlySender->launch_cluster(2);
	$standby->configure(wal_sync_method => $method);
	$standby->restart;
	$primary->query("INSERT INTO t VALUES ('shared')");
	$primary->wait_until_early($standby);

	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$primary->wait_for_catchup($_, 'replay', $primary->lsn('flush')) for $promoted, $standby;
	$promoted->stop;
	$primary->commit_unflushed('dead', $standby);
	$primary->lose_unflushed;
	$promoted->start;
	$promoted->promote;

	# The history arrives before any WAL of the new timeline.
	my $offset = -s $standby->logfile;
	$standby->set(restore_command => 'echo %f | grep -q history && cp ' . $promoted->data_dir . '/pg_wal/%f %p');
	$standby->wait_for_log(qr/new target timeline is 2/, $offset);
	$standby->power_cut(loss => 100);
	$standby->start_and_settle;
	is($standby->rows, 'shared', "zeroed WAL stays gone after a power cut, under $method");
	$_->stop('immediate') for $promoted, $standby;
}

done_testing();
