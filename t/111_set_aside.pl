# Outside a running stream a standby's segments hold only confirmed WAL, and what
# is set aside survives whatever starts, stops, timelines and targets come.
use strict;
use warnings FATAL => 'all';

use File::Copy;
use Headway::EarlySender;
use Headway::Files;
use Headway::Rewind;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

# Returns a primary that has died, and its standbys.  The first of them has
# acknowledged a commit that is not confirmed.  The others lack it.
sub cluster_with_tail
{
	my ($standby_count, %settings) = @_;
	my ($primary, $standby, @others) = Headway::EarlySender->launch_cluster($standby_count, %settings);
	$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$primary->wait_for_catchup($_) for $standby, @others;
	$_->stop for @others;
	$primary->commit_unconfirmed('acknowledged', $standby);
	$_->power_cut(loss => 100) for $primary, $standby;
	return ($primary, $standby, @others);
}

sub segments_have
{
	my ($standby, $text) = @_;
	return scalar grep { index(slurp_file($_), $text) >= 0 } glob $standby->data_dir . '/pg_wal/' . '?' x 24;
}

sub promotion_gives
{
	my ($standby, $rows, $name) = @_;
	$standby->promote;
	is($standby->rows, $rows, $name);
	$standby->stop('immediate');
	return;
}

subtest 'starts that are stopped, fail, or lose power' => sub {
	my (undef, $standby) = cluster_with_tail(1);
	ok(segments_have($standby, 'acknowledged'), 'a crash leaves unconfirmed WAL in the segment');

	# One cut at each sync of setting it aside.
	for my $syncs (0 .. 9)
	{
		$standby->inject_fault(path => 'pg_wal/*', on => 'sync', action => 'cut', skip => $syncs);
		my $start = $standby->start_in_background;
		wait_for('the cut, or the start', sub { $standby->faults_fired || !$standby->psql('postgres', 'SELECT') });
		$standby->power_cut(seed => $syncs);
		$start->finish;
	}

	my $asked = PostgreSQL::Test::Utils::tempdir() . '/asked';
	$standby->configure(restore_command => "touch $asked; sleep 60");
	my $start = $standby->start_in_background;
	wait_for('restore_command', sub { -e $asked });
	command_ok([ qw(pg_ctl stop -m fast -D), $standby->data_dir ], 'a fast stop ends a start');
	$start->finish;
	$standby->configure(restore_command => '', recovery_target_timeline => 7);
	like($standby->refusal, qr/timeline 7 does not exist/, 'a start fails');
	ok(!segments_have($standby, 'acknowledged'), 'the WAL is set aside by then');

	$standby->configure(recovery_target_timeline => 'latest', shared_preload_libraries => '');
	like($standby->refusal, qr/only pg_headway can recover/, 'and keeps out a server that would lose it');
	$standby->configure(shared_preload_libraries => 'pg_headway');
	$standby->start_and_settle;
	is($standby->rows, '', 'no start has replayed it');
	promotion_gives($standby, 'acknowledged', 'and none has lost it');
};

subtest 'the end of a stream' => sub {
	my ($primary, $standby, $other) = Headway::EarlySender->launch_cluster(2);
	$other->stop;
	$primary->commit_unflushed('unconfirmed', $standby);
	$standby->inject_fault(path => 'pg_wal/*', on => 'write', action => 'full');
	$primary->lose_unflushed;
	wait_for('the limit to go', sub { !-e $standby->state_file('replay_limit.required') });
	ok(!segments_have($standby, 'unconfirmed'), 'sets the WAL aside, also on a full disk');
	$standby->clear_faults;

	$other->start;
	$other->promote;
	$_->stop for $other, $standby;
	command_ok([ 'pg_rewind', '--target-pgdata' => $other->data_dir, '--source-pgdata' => $standby->data_dir ],
		'a stopped standby is a source for pg_rewind');
	$other->configure(primary_conninfo => '', port => $other->port);
	$other->start_and_settle;
	is($other->rows, '', 'which does not get the unconfirmed WAL');
	$other->stop('immediate');
};

for my $damage (
	[ 'tail.required', sub { overwrite($_[0], 20, 'rot') } ],
	[ 'tail.required', sub { unlink $_[0] } ],
	[ 'replay_limit.required', sub { replace_file($_[0], 'rot') } ],
	[ 'tail_bytes', sub { unlink $_[0] } ],
	[ 'tail_bytes', sub { replace_file($_[0], "\0" x 2**20) } ])
{
	my ($name, $inflict) = @$damage;
	my (undef, $standby) = cluster_with_tail(1);
	$standby->start_and_settle;
	$standby->stop;
	$inflict->($standby->state_file($name));
	like($standby->log_of(sub { $standby->start_and_settle }), qr/WARNING: +file .*\Q$name/, "a damaged or lost $name is reported");
	is($standby->rows, '', 'the tail is not replayed');
	promotion_gives($standby, $name eq 'tail_bytes' ? '' : 'acknowledged', 'and a promotion finds what is left of it');
}

{
	my (undef, $standby) = cluster_with_tail(1);
	$standby->start_and_settle;
	unlink $standby->state_file('tail_bytes');
	like($standby->log_of(sub { $standby->promote }), qr/WARNING: +file .*tail_bytes/, 'a tail that is lost while the standby runs is reported');
	$standby->stop('immediate');
}

for my $arrives (qw(history segment))
{
	subtest "another server's $arrives reaches the archive" => sub {
		my $archive = PostgreSQL::Test::Utils::tempdir();
		my (undef, $standby, $remote) = cluster_with_tail(2);
		$remote->configure(synchronous_standby_names => '');
		$remote->start;
		$remote->promote;
		$remote->query("INSERT INTO t VALUES ('remote')");
		my $segment = $remote->query('SELECT pg_walfile_name(pg_switch_wal())');
		copy($remote->data_dir . "/pg_wal/$_", $archive) or die $! for '00000002.history', $arrives eq 'segment' ? $segment : ();

		$standby->configure(restore_command => "cp $archive/%f %p", $arrives eq 'segment' ? (primary_conninfo => '') : ());
		for (1, 2)
		{
			$standby->start_and_settle;
			$standby->power_cut(loss => 100);
		}
		my $log = $standby->log_of(sub { $standby->start_and_settle });
		like($log, qr/lacks a commit that this standby has received/, 'the standby says why it stays') if $arrives eq 'segment';
		$standby->stop;
		$standby->settle_disk;
		$standby->backup_fs_cold('same');
		$standby->start;
		$standby->promote;
		is($standby->rows, 'acknowledged', 'its promotion keeps the commit');
		like($standby->timeline_history(3), qr/\A1\t[^\n]*\n\z/, 'on a timeline that does not descend from the other');
		$standby->restart;
		$standby->stop('immediate');

		my $twin = Headway::EarlySender->new("twin_$arrives");
		$twin->init_from_backup($standby, 'same');
		follow($twin, $remote);
		$twin->start;
		$twin->wait_until('TABLE t', 'remote');
		pass('pointed at the other server, it follows');
		$_->stop('immediate') for $twin, $remote;
	};
}

for my $then ('restarts and is promoted', 'reconnects to its primary')
{
	subtest "a standby that has seen a foreign history $then" => sub {
		my $archive = PostgreSQL::Test::Utils::tempdir();
		my ($primary, $standby, $remote) = Headway::EarlySender->launch_cluster(2, restore_command => "cp $archive/%f %p");
		my $link = $standby->link_to($primary);
		$primary->wait_until_early($standby);
		$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
		$primary->wait_for_catchup($_) for $standby, $remote;
		$remote->stop;
		$primary->query("INSERT INTO t VALUES ('confirmed')") if $then =~ /restarts/;
		$primary->wait_for_catchup($standby);
		$primary->commit_unflushed('acknowledged', $standby);
		$link->cut;
		$primary->finish_commits;
		$standby->power_cut(loss => 100);
		$remote->configure(primary_conninfo => '');
		$remote->start;
		$remote->promote;
		copy($remote->data_dir . '/pg_wal/00000002.history', $archive) or die $!;
		$standby->start_and_settle;
		if ($then =~ /restarts/)
		{
			promotion_gives($standby, 'acknowledged confirmed', 'it keeps its commits, though it has replayed beyond the fork');
		}
		else
		{
			$link->mend;
			$primary->query("INSERT INTO t VALUES ('later')");
			$primary->wait_for_catchup($standby);
			is($standby->rows, 'acknowledged later', 'it stays on its timeline');
		}
		$_->kill_all for $primary, $standby, $remote;
	};
}

subtest "a foreign segment from before the tail's own" => sub {
	my $archive = PostgreSQL::Test::Utils::tempdir();
	my ($primary, $standby, $remote) = Headway::EarlySender->launch_cluster(2);
	$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$primary->wait_for_catchup($_) for $standby, $remote;
	$remote->stop;

	# The WAL writer flushes this record's whole pages, so its end is unconfirmed.
	$primary->set(wal_writer_delay => '10s');
	my $end = $primary->query("SELECT pg_logical_emit_message(false, '', repeat('x', 1100000))");
	$primary->query('SET synchronous_commit = off; SELECT pg_current_xact_id()');
	$standby->wait_until("SELECT published_lsn > '$end'::pg_lsn - 8192 FROM headway.wal_receiver");
	$primary->commit_unconfirmed('acknowledged', $standby);
	$_->power_cut(loss => 100) for $primary, $standby;

	$remote->start;
	$remote->promote;
	my $segment = $remote->query('SELECT pg_walfile_name(pg_switch_wal())');
	copy($remote->data_dir . "/pg_wal/$_", $archive) or die $! for '00000002.history', $segment;
	$remote->kill_all;
	$standby->configure(restore_command => "cp $archive/%f %p");
	like($standby->log_of(sub { $standby->start_and_settle }), qr/lacks a commit that this standby has received/, 'is refused');
	promotion_gives($standby, 'acknowledged', 'so the commit stays');
};

subtest 'a standby whose replay lags behind a fork' => sub {
	my $archive = PostgreSQL::Test::Utils::tempdir();
	my ($primary, $standby, $new) = Headway::EarlySender->launch_cluster(2);
	$new->stop;
	$standby->query('SELECT pg_wal_replay_pause()');
	$primary->query("INSERT INTO t VALUES ('mistake')");
	$primary->commit_unconfirmed('unconfirmed', $standby);
	$primary->power_cut(loss => 100);

	# After a power cut it might not know that the mistake was confirmed, and would then stay.
	$standby->kill_all;
	$new->start;
	$new->promote;
	$new->query("INSERT INTO t VALUES ('new')");
	my $segment = $new->query('SELECT pg_walfile_name(pg_switch_wal())');
	copy($new->data_dir . "/pg_wal/$_", $archive) or die $! for '00000002.history', $segment;
	$standby->configure(restore_command => "cp $archive/%f %p");
	$standby->start_and_settle;
	is($standby->rows, 'new', 'follows the later timeline from the archive, as on stock');
	$_->kill_all for $standby, $new;
};

subtest 'the target "immediate"' => sub {
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
	$standby->query('CHECKPOINT');
	$primary->commit_unflushed('beyond', $standby);
	$primary->lose_unflushed;
	$standby->stop;
	$standby->configure(recovery_target => 'immediate', recovery_target_action => 'promote');
	$standby->start;
	$standby->wait_until('SELECT NOT pg_is_in_recovery()');
	is($standby->rows, '', 'is reached when only the tail follows it');
	$standby->kill_all;
};

for my $extent ('ends before the tail', 'has old bytes in place of the tail', 'covers the tail')
{
	subtest "restore_command gives an unfinished segment that $extent" => sub {
		my $archive = PostgreSQL::Test::Utils::tempdir();
		my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
		my $segment = $primary->data_dir . '/pg_wal/' . $primary->query('SELECT pg_walfile_name(pg_current_wal_lsn())');
		my $end = $primary->lsn('flush');
		my $link = $standby->link_to($primary);
		$primary->wait_until_early($standby);
		$primary->commit_unflushed('acknowledged', $standby);
		$link->cut;
		$primary->finish_commits;
		$end = $primary->lsn('flush') if $extent =~ /covers/;
		my $length = $primary->query("SELECT file_offset FROM pg_walfile_name_offset('$end')");
		my $rest = ($extent =~ /old bytes/ ? 'x' : "\0") x (2**20 - $length);
		append_to_file("$archive/" . $segment =~ s{.*/}{}r, substr(slurp_file($segment), 0, $length) . $rest);

		$standby->power_cut(loss => 100);
		$standby->configure(restore_command => "cp $archive/%f %p");
		$standby->start_and_settle;
		is($standby->query("SELECT pg_last_wal_receive_lsn() <= '" . $primary->lsn('flush') . "'"), 't', 'the standby shows no more than it has');
		if ($extent =~ /covers/)
		{
			# On stock too, the copy would replace what is streamed after it.
			unlink glob "$archive/*";
			$link->mend;
			$primary->query("INSERT INTO t VALUES ('later')");
			$primary->wait_for_catchup($standby);
		}
		$primary->kill_all;
		promotion_gives($standby, $extent =~ /covers/ ? 'acknowledged later' : 'acknowledged', 'and loses nothing');
	};
}

subtest "a base backup that is given the standby's pg_wal" => sub {
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
	$primary->backup('base');
	$primary->start_segment($standby);
	$primary->commit_unconfirmed('acknowledged', $standby);
	$_->power_cut(loss => 100) for $primary, $standby;
	$standby->start_and_settle;
	$standby->stop;
	my $restored = Headway::EarlySender->new('restored');
	$restored->init_from_backup($primary, 'base');
	system_or_bail('cp', '-a', $standby->data_dir . '/pg_wal/.', $restored->data_dir . '/pg_wal');
	$restored->configure(restore_command => 'false');
	$restored->set_recovery_mode;
	$restored->start;
	$restored->wait_until('SELECT NOT pg_is_in_recovery()');
	is($restored->rows, 'acknowledged', 'recovers the tail too');
	$restored->stop('immediate');
};

for my $kind (qw(name xid time lsn))
{
	for my $how ('at a start', 'in archive recovery', 'from a leader')
	{
		my ($primary, $standby, $chosen) = Headway::EarlySender->launch_cluster(2);
		$chosen->stop;
		$primary->commit_unflushed('before', $standby);
		my %targets = (
			xid => $primary->query("SELECT backend_xid FROM pg_stat_activity WHERE query LIKE 'INSERT%'"),
			time => $primary->query('SELECT clock_timestamp()'),
			lsn => $primary->query("SELECT pg_create_restore_point('good') - 96"),
			name => 'good');
		$primary->commit_unflushed('beyond', $standby);
		$primary->lose_unflushed;

		my $node = $how eq 'from a leader' ? $chosen : $standby;
		$how eq 'from a leader' ? follow($chosen, $standby) : $standby->power_cut(loss => 100);
		$node->configure("recovery_target_$kind" => $targets{$kind}, recovery_target_action => 'promote', restore_command => 'false');
		rename $node->data_dir . '/standby.signal', $node->data_dir . '/recovery.signal' if $how eq 'in archive recovery';
		$node->start;
		$node->wait_until('SELECT NOT pg_is_in_recovery()');
		is($node->rows, 'before', "a target by $kind in the tail is reached $how");
		$_->kill_all for $standby, $chosen;
	}
}

subtest 'a target that lies elsewhere' => sub {
	my (undef, $standby) = cluster_with_tail(1);
	$standby->configure(recovery_target_name => 'absent');
	$standby->start_and_settle;
	is($standby->rows, '', 'does not open the tail');
	$standby->configure(recovery_target_name => '');
	$standby->restart;
	promotion_gives($standby, 'acknowledged', 'or lose it');
};

for my $is_lost (0, 1)
{
	subtest 'the archive after a target, in WAL that the primary ' . ($is_lost ? 'lost' : 'kept') => sub {
		my ($primary, $standby) = Headway::EarlySender->launch_cluster(1, init => { has_archiving => 1 });
		my $cascade = $standby->new_standby("cascade$is_lost");
		my $target = $primary->query('SELECT pg_current_wal_insert_lsn() + 8');
		$is_lost ? $primary->commit_unflushed('first', $standby) : $primary->commit_unconfirmed('first', $standby);
		$primary->lose_unflushed;
		$standby->power_cut(loss => 100);
		$standby->configure(recovery_target_lsn => $target, primary_conninfo => '');
		$standby->start;
		$standby->wait_until("SELECT pg_get_wal_replay_pause_state() = 'paused'");
		$cascade->start;
		$cascade->wait_until("SELECT pg_last_wal_receive_lsn() > '$target'");
		is($cascade->query("SELECT pg_last_wal_replay_lsn() < '$target'"), 't', 'a cascade does not replay what the target opened');
		ok($standby->stop('fast', timeout => 60), 'the standby stops');

		$primary->configure(synchronous_standby_names => '');
		$primary->start;
		$primary->query("INSERT INTO t VALUES ('archived')");
		my $last = $primary->query('SELECT pg_walfile_name(pg_switch_wal())');
		$primary->wait_until("SELECT last_archived_wal >= '$last' FROM pg_stat_archiver");
		$standby->configure(recovery_target_lsn => '', restore_command => 'cp ' . $primary->archive_dir . '/%f %p');
		my $log = $standby->log_of(sub { $standby->start_and_settle });
		like($log, qr/not using segment .* after replaying unconfirmed WAL/, 'the other WAL is refused') if $is_lost;
		promotion_gives($standby, $is_lost ? 'first' : 'archived first', 'the standby has one history');
		$_->stop('immediate') for $primary, $cascade;
	};
}

subtest 'a promotion that dies after writing its history' => sub {
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1, recovery_end_command => 'sleep 60');
	my $cascade = $standby->new_standby('cascade');
	$cascade->start;
	$primary->commit_unflushed('dead', $standby, $cascade);
	$primary->lose_unflushed;
	$standby->query('SELECT pg_promote(false)');
	$standby->wait_until("SELECT wait_event = 'RecoveryEndCommand' FROM pg_stat_activity WHERE backend_type = 'startup'");
	$standby->power_cut(loss => 100);

	$primary->configure(synchronous_standby_names => '');
	$primary->start;
	$primary->query("INSERT INTO t VALUES ('new')");
	follow($cascade, $primary);
	$cascade->reload;
	$primary->wait_for_catchup($cascade);
	is($cascade->rows, 'new', 'has confirmed no dead WAL to its cascade');
	$_->stop('immediate') for $primary, $cascade;
};

subtest 'a power cut in a quiet stream' => sub {
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
	my $cascade = $standby->new_standby('ahead');
	$cascade->start;
	$primary->query("SET synchronous_commit = remote_apply;" . "INSERT INTO t VALUES ('shown');" x 20);
	$standby->wait_for_catchup($cascade, 'replay', $primary->lsn('flush'));

	# Stalls the second sync of the limit from here on, so the first has ended.
	$standby->inject_fault(path => 'pg_wal/pg_headway.replay_limit*', on => 'sync', action => 'stall', skip => 1);
	wait_for(
		'two syncs of the limit',
		sub {
			$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('later'); SELECT pg_sleep(0.2)");
			return $standby->faults_fired;
		});
	$_->power_cut(loss => 100) for $standby, $primary;
	$standby->start_and_settle;
	is($standby->query("SELECT count(*) FROM t WHERE what = 'shown'"), 20, 'takes back no row that was shown');
	$standby->wait_until('SELECT count(flush_lsn) = 1 FROM pg_stat_replication');
	ok($standby->stop('fast', timeout => 60), 'and the standby stops, though its cascade may be ahead');
	$cascade->stop('immediate');
};

subtest 'a follower that has heard one confirmation more' => sub {
	my ($primary, $leader, $follower) = Headway::EarlySender->launch_cluster(2);
	my $link = $leader->link_to($primary);
	$primary->wait_until_early($leader);
	$primary->commit_unflushed('acknowledged', $leader, $follower);
	$link->cut;
	$primary->finish_commits;
	$primary->wait_for_catchup($follower);
	$primary->power_cut;
	is($leader->rows . '|' . $follower->rows, '|acknowledged', 'has replayed what its leader may not');

	follow($follower, $leader);
	$follower->reload;
	$leader->wait_until('SELECT count(flush_lsn) = 1 FROM pg_stat_replication');
	ok($leader->stop('fast', timeout => 60), 'and does not keep the leader from stopping');
	$follower->stop('immediate');
};

done_testing();
