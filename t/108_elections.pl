# The standby with the highest pg_last_wal_receive_lsn() has every acknowledged
# commit, and another can catch up from it before being promoted.
use strict;
use warnings FATAL => 'all';

use File::Copy;
use Headway::EarlySender;
use Headway::Relay;
use Headway::Rewind;
use PostgreSQL::Test::Utils;
use Test::More;

sub catch_up
{
	my ($follower, $leader) = @_;
	my $target = $leader->query('SELECT pg_last_wal_receive_lsn()');
	follow($follower, $leader);
	$follower->reload;
	$follower->wait_until("SELECT pg_last_wal_receive_lsn() >= '$target'");
	return;
}

subtest 'standbys with different settings, restarted' => sub {
	my ($primary, $early, $plain) = Headway::EarlySender->launch_cluster(2);
	$plain->set('pg_headway.early_send' => 'off');
	$primary->commit_unflushed('both', $early);
	$primary->finish_commits;
	$early->stop;
	$primary->query("INSERT INTO t VALUES ('acknowledged')");
	my $commit_end = $plain->received;
	$_->power_cut(loss => 100) for $primary, $plain;

	# Replay is to say nothing about the position.
	$plain->configure(recovery_min_apply_delay => '1h');
	$_->start for $early, $plain;
	cmp_ok($plain->received, '>=', $commit_end, 'one that takes no early WAL reports all that it has');
	cmp_ok($plain->received, '>', $early->received, 'and wins');
	$plain->promote;
	is($plain->rows, 'acknowledged both', 'with the commit');
	$_->stop('immediate') for $early, $plain;
};

for my $restarted (0, 1)
{
	subtest 'catching up from a ' . ($restarted ? 'restarted' : 'running') . ' standby' => sub {
		my ($primary, $leader, $chosen) = Headway::EarlySender->launch_cluster(2);
		my $stock = $leader->new_standby('stock' . $restarted, stock => 1);
		$stock->start;
		$chosen->stop;
		$chosen->configure('pg_headway.early_send' => $restarted ? 'off' : 'on');
		my $link = $leader->link_to($primary);
		$primary->wait_until_early($leader);
		$primary->commit_unflushed('acknowledged', $leader);
		$link->cut;
		$primary->finish_commits;
		$primary->power_cut;
		if ($restarted)
		{
			$leader->power_cut(loss => 100);
			$leader->configure(primary_conninfo => '');
			$leader->start;
		}

		$chosen->start;
		catch_up($chosen, $leader);
		cmp_ok($leader->counter('wal_senders', 'early_bytes'), '>', 0, 'the leader passes unconfirmed WAL on');
		is($chosen->rows, '', 'which the follower does not replay');
		$leader->wait_for_catchup($stock, 'replay', $leader->lsn('replay'));
		cmp_ok($stock->received, '<', $leader->received, 'and a stock follower is not given');

		$_->power_cut(loss => 100) for $chosen, $leader;
		$chosen->start_and_settle;
		is($chosen->rows, '', 'not after a power cut either');
		$chosen->promote;
		is($chosen->rows, 'acknowledged', 'but keeps at its promotion');
		$_->stop('immediate') for $chosen, $stock;
	};
}

subtest 'catching up to a recovery target, as pg_auto_failover does' => sub {
	my ($primary, $leader, $chosen) = Headway::EarlySender->launch_cluster(2);
	$chosen->stop;
	$primary->commit_unconfirmed('acknowledged', $leader);
	$_->power_cut(loss => 100) for $primary, $leader;
	$leader->start_and_settle;
	my $target = $leader->query('SELECT pg_last_wal_receive_lsn()');
	follow($chosen, $leader);
	$chosen->configure(recovery_target_lsn => $target);
	for my $when ('when the WAL arrives', 'and after a power cut')
	{
		$chosen->power_cut(loss => 100) if $when =~ /cut/;
		$chosen->start;
		$chosen->wait_until("SELECT pg_last_wal_replay_lsn() >= '$target'");
		is($chosen->rows, 'acknowledged', "replay reaches the target, $when");
	}
	$chosen->configure(recovery_target_lsn => '');
	$chosen->restart;
	$chosen->promote;
	is($chosen->rows, 'acknowledged', 'and keeps the commit');
	like($chosen->timeline_history(2), qr/\tshared up to /, 'the promotion records where the histories part');
	$_->stop('immediate') for $leader, $chosen;
};

for my $restores (0, 1)
{
	subtest 'a leader that delays replay, and has ' . ($restores ? 'restored its last segment' : 'restarted') => sub {
		my $archive = PostgreSQL::Test::Utils::tempdir();
		my ($primary, $leader, $chosen) = Headway::EarlySender->launch_cluster(2);
		$chosen->stop;
		my $link = $leader->link_to($primary);
		$primary->wait_until_early($leader);
		$leader->set(recovery_min_apply_delay => '1h');
		$primary->commit_unflushed('acknowledged', $leader);
		$link->cut if $restores;
		$primary->finish_commits;
		my $acknowledged = $leader->received;
		if ($restores)
		{
			my $segment = $primary->query('SELECT pg_walfile_name(pg_switch_wal())');
			copy($primary->data_dir . "/pg_wal/$segment", $archive) or die $!;
			$primary->power_cut;
			$leader->set(restore_command => "cp $archive/%f %p");
		}
		else
		{
			$primary->stop;
			$leader->restart;
		}
		$leader->wait_until("SELECT wait_event = 'RecoveryApplyDelay' FROM pg_stat_activity WHERE backend_type = 'startup'");
		cmp_ok($leader->received, '>=', $acknowledged, 'reports all that it has acknowledged');

		$chosen->start;
		catch_up($chosen, $leader);
		$chosen->promote;
		is($chosen->rows, 'acknowledged', 'and passes it on');
		$_->stop('immediate') for $leader, $chosen;
	};
}

subtest 'catching up from a standby whose WAL ends with a restored segment, within a record' => sub {
	my ($primary, $leader, $chosen) = Headway::EarlySender->launch_cluster(2);
	my $archive = PostgreSQL::Test::Utils::tempdir;
	$chosen->stop;
	$leader->set(primary_slot_name => 'missing');
	$primary->wait_until('SELECT count(*) FROM pg_stat_replication', 0);
	my $segment = $primary->query('SELECT pg_walfile_name(pg_current_wal_insert_lsn())');
	$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('restored')");
	$primary->query("SELECT pg_logical_emit_message(false, '', repeat('x', 1024 * 1024), true)");
	copy($primary->data_dir . "/pg_wal/$segment", $archive) or die $!;
	$leader->set(restore_command => "cp $archive/%f %p");
	$leader->wait_until("SELECT pg_last_wal_receive_lsn() - '0/0' = (segment_number + 1) * 1024 * 1024 FROM pg_split_walfile_name('$segment')");
	$primary->power_cut;

	$chosen->start;
	catch_up($chosen, $leader);
	$chosen->promote;
	is($chosen->rows, 'restored', 'it passes on all that it reports');
	$_->stop('immediate') for $leader, $chosen;
};

subtest 'dead WAL that was passed on' => sub {
	my ($primary, $leader) = Headway::EarlySender->launch_cluster(1);
	my $follower = $leader->new_standby('follower');
	$follower->start;
	$primary->commit_unflushed('dead', $leader, $follower);
	$primary->lose_unflushed;
	$primary->start;
	$primary->query("INSERT INTO t VALUES ('new')");
	$follower->wait_until('TABLE t', 'new');
	cmp_ok($follower->counter('wal_receiver', 'bytes_discarded'), '>', 0, 'is discarded when the primary returns');

	$primary->wait_until_early($leader);
	$primary->commit_unflushed('promoted', $leader, $follower);
	$primary->lose_unflushed;
	$leader->promote;
	$follower->wait_until("SELECT count(*) FROM t WHERE what = 'promoted'", 1);
	pass('and replayed when the leader is promoted');
	$_->stop('immediate') for $leader, $follower;
};

subtest 'dead WAL replaces no other' => sub {
	my ($primary, $dead, $current) = Headway::EarlySender->launch_cluster(2);
	$primary->commit_unflushed($primary->noise(32000), $dead);
	$primary->lose_unflushed;
	$dead->set(primary_conninfo => '');
	my $dead_end = $dead->received;

	# It gets only the first page of the padding.
	my $relay = Headway::Relay->new(
		$primary,
		alter => sub {
			my ($message) = @_;
			return $message if $message !~ /^w/;
			my $keep = $dead_end - 16384 - unpack 'xQ>', $message;
			return $keep > 0 ? substr $message, 0, 25 + $keep : ();
		});
	$current->set(primary_conninfo => $relay->connstr);
	$primary->start;
	$current->wait_until("SELECT synced_lsn - '0/0' = $dead_end - 16384 AND published_lsn = synced_lsn FROM headway.wal_receiver");
	$primary->power_cut;

	my $offset = -s $current->logfile;
	follow($current, $dead);
	$current->reload;
	$current->wait_for_log(qr/unconfirmed WAL of the upstream server differs at .* from WAL that is confirmed here/, $offset);
	is($current->received, $dead_end - 16384, 'a follower keeps its confirmed WAL');

	$primary->start;
	follow($current, $primary);
	$current->reload;
	$primary->wait_until_early($current);
	$primary->commit_unconfirmed('acknowledged', $current);
	$_->power_cut(loss => 100) for $primary, $current;
	follow($current, $dead);
	$current->start_and_settle;
	$dead->wait_until('SELECT standby_protects_pages IS NOT NULL FROM headway.wal_senders');
	$current->promote;
	is($current->rows, 'acknowledged', 'and its unconfirmed WAL, if it has more');
	$_->stop('immediate') for $dead, $current;
};

subtest 'a standby that missed a promotion' => sub {
	my ($primary, $dead, $promoted) = Headway::EarlySender->launch_cluster(2);
	$promoted->set('pg_headway.early_send' => 'off');
	$primary->wait_until('SELECT count(*) = 1 FROM headway.wal_senders WHERE sends_early');
	$primary->commit_unflushed($primary->noise(32000), $dead);
	$primary->lose_unflushed;
	$promoted->promote;
	cmp_ok(
		$promoted->query("SELECT pg_current_wal_flush_lsn() - '0/0'"),
		'>', $dead->received, 'cannot outrank the new timeline with dead WAL');
	$_->stop('immediate') for $dead, $promoted;
};

subtest 'a standby that has once started without standby.signal' => sub {
	my ($first, $second, $current) = Headway::EarlySender->launch_cluster(2);

	# It is a former primary, so it has both the padding flag and a replay limit.
	$first->power_cut(loss => 0);
	$second->promote;
	follow($_, $second) for $first, $current;
	$current->reload;
	$first->start;
	$second->set(synchronous_standby_names => 'ANY 1 (' . $first->name . ', ' . $current->name . ')');
	$second->query('CHECKPOINT');
	$second->wait_for_catchup($first);
	$second->wait_until_early($first);
	$first->query('CHECKPOINT');
	$first->power_cut(loss => 0);
	$second->query("INSERT INTO t VALUES ('" . $second->noise(4000) . "')");
	$second->power_cut;

	unlink $first->data_dir . '/standby.signal';
	$first->start;
	$first->stop;
	$first->set_standby_mode;
	$first->start;
	cmp_ok($current->received, '>', $first->received, 'does not outrank one with more commits');
	$_->stop('immediate') for $first, $current;
};

subtest 'segments recycled from an abandoned timeline' => sub {
	my ($primary, $first, $second) = Headway::EarlySender->launch_cluster(2);
	$_->stop for $first, $second;
	my $start = $primary->lsn('insert');
	$primary->query("SET synchronous_commit = local; INSERT INTO t SELECT repeat('abandoned', 99) FROM generate_series(1, 4000)");
	my $abandoned = $primary->query("SELECT pg_walfile_name('$start'::pg_lsn + 2 * 1048576)");
	$primary->power_cut;
	$_->start for $first, $second;
	$first->promote;
	follow($second, $first);
	$second->reload;
	$first->set(synchronous_standby_names => $second->name);
	$first->wait_for_catchup($second);
	$first->wait_until_early($second);

	# Recycling can give an old segment a name on the new timeline at its own address.
	copy($primary->data_dir . "/pg_wal/$abandoned", $second->data_dir . '/pg_wal/00000002' . substr $abandoned, 8) or die $!;
	$first->commit_unconfirmed('acknowledged', $second);
	$_->power_cut(loss => 100) for $first, $second;
	$second->start_and_settle;
	cmp_ok($second->query("SELECT pg_last_wal_receive_lsn() - '$start'"), '<', 2**20, 'do not count as received');
	$second->promote;
	is($second->rows, 'acknowledged', 'and hide no commit from the promotion');
	$second->stop('immediate');
};

subtest 'the archive ends within a record' => sub {
	my $primary = Headway::EarlySender->launch('archiving', init => { has_archiving => 1 }, synchronous_commit => 'local');
	my $standby = $primary->add_standby('restoring');
	$primary->set(synchronous_standby_names => 'restoring');
	$primary->start_segment($standby);
	$standby->stop;

	# The hold keeps the rest of the record from the standby.
	$primary->set('pg_headway.hold_async_senders' => 'on', synchronous_standby_names => 'absent');
	my $end = $primary->query("SELECT pg_logical_emit_message(false, '', repeat('x', 1 << 20), true)");
	my ($boundary, $segment) = split /\|/,
	  $primary->query("SELECT lsn, pg_walfile_name(lsn - 1) FROM (SELECT '$end'::pg_lsn - file_offset AS lsn FROM pg_walfile_name_offset('$end'))");
	$primary->wait_until("SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");
	$standby->enable_restoring($primary, 1);
	$standby->start;
	$standby->wait_until("SELECT status = 'streaming' AND receive_start_lsn = '$boundary' FROM pg_stat_wal_receiver");
	$standby->wait_until("SELECT wait_event = 'WalReceiverMain' FROM pg_stat_activity WHERE backend_type = 'walreceiver'");
	is($standby->query('SELECT pg_last_wal_receive_lsn()'), $boundary, 'all before the start of the stream counts as received, as on stock');
	$_->stop('immediate') for $standby, $primary;
};

subtest 'a copy of an earlier record at the end of WAL' => sub {
	my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);
	$standby->query('CHECKPOINT');
	my ($start, $end) = map { $primary->query("SELECT pg_logical_emit_message(false, '', repeat('x', 100), true)") } 1, 2;
	$primary->wait_for_catchup($standby);
	$standby->stop;
	my ($segment, $offset, $length) = split /\|/, $primary->query("SELECT *, '$end'::pg_lsn - '$start' FROM pg_walfile_name_offset('$start')");
	$primary->stop('immediate');

	# A promotion leaves such copies, since PostgreSQL fills the new timeline's segment with its last page.
	open my $file, '+<:raw', $standby->data_dir . "/pg_wal/$segment" or die $!;
	seek $file, $offset, 0;
	read($file, my $last_record, $length);
	seek $file, $offset + $length, 0;
	print $file $last_record;
	close $file;
	$standby->start_and_settle;
	is($standby->query('SELECT pg_last_wal_receive_lsn()'), $end, 'does not count as received');
	$standby->stop('immediate');
};

done_testing();
