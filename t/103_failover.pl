# Promotion keeps every acknowledged commit, and the others can follow.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Rewind;
use Test::More;

sub new_cluster
{
	my @arguments = @_;
	return Headway::EarlySender->launch_cluster(@arguments);
}

sub rejoins
{
	my ($old, $new, $expected) = @_;

	# Its recovery writes the padding, and then checkpoints.
	$old->configure(wal_keep_size => 0);
	my ($succeeded, $output) = rewind($old, $new);
	like($output, qr/rewinding from last common checkpoint.*Done!/s, 'the old primary is rewound');
	$old->start;
	$new->query("INSERT INTO t VALUES ('rejoined')");
	$new->wait_for_catchup($old);
	is($old->rows, $expected, 'and follows the new one');
	$_->stop for $old, $new;
	return;
}

{
	my ($primary, $standby) = new_cluster(1);
	$primary->commit_unconfirmed('acknowledged', $standby);
	$_->power_cut(loss => 100) for $primary, $standby;
	$standby->start_and_settle;
	is($standby->rows, '', 'after both lost power, the commit is still unconfirmed');
	$standby->promote;
	is($standby->rows, 'acknowledged', 'and survives promotion');
	is_deeply([ glob $standby->state_file('{replay_limit,tail}*') ], [], "which removes the standby's files");
	rejoins($primary, $standby, 'acknowledged rejoined');
}

{
	my ($primary, $standby) = new_cluster(1);
	$primary->commit_unflushed('ahead', $standby);
	$primary->lose_unflushed;
	$standby->promote;
	is($standby->rows, 'ahead', 'a promoted standby can be ahead of all that the old primary kept');
	rejoins($primary, $standby, 'ahead rejoined');
}

{
	my ($primary, $long, $short) = new_cluster(2, archive_mode => 'always', archive_command => 'true');
	$primary->commit_unflushed('both', $long, $short);
	$short->signal_receiver('STOP');
	$primary->commit_unconfirmed('one', $long);
	$_->power_cut(loss => 100) for $primary, $long, $short;
	$_->start_and_settle for $long, $short;
	cmp_ok($long->received, '>', $short->received, 'more unconfirmed WAL wins the election');
	$long->promote;
	follow($short, $long);
	$short->reload;
	$long->query("INSERT INTO t VALUES ('promoted')");
	$long->wait_for_catchup($short);
	is($short->rows, 'both one promoted', 'and the other standby follows');
	$short->stop;
	rejoins($primary, $long, 'both one promoted rejoined');
}

{
	# The old primary came back, and only one standby saw that.
	my ($primary, $current, $dead) = new_cluster(2);
	$primary->commit_unflushed($primary->noise(32000), $current, $dead);
	$primary->lose_unflushed;
	$dead->stop;
	$primary->start;
	$primary->query("INSERT INTO t VALUES ('after')");
	$primary->power_cut;
	$dead->start_and_settle;
	cmp_ok($current->received, '>', $dead->received, 'a short new commit outranks long dead WAL');
	$current->promote;
	follow($dead, $current);
	$dead->reload;
	$current->wait_for_catchup($dead);
	is($dead->rows, 'after', 'whose owner follows without it');
	$_->stop for $dead, $current;
}

{
	my ($primary, $standby) = new_cluster(1);

	# Nothing else may be flushed after the switch: no hint bit, and no snapshot.
	$primary->query(
		"CREATE EXTENSION injection_points; SELECT injection_points_attach('skip-log-running-xacts', 'notice');
		VACUUM (FREEZE); CHECKPOINT; SELECT pg_switch_wal()");
	$primary->wait_for_catchup($standby);
	my $boundary = $primary->lsn('flush');
	$primary->commit_unflushed('first in its segment');
	is($primary->query('SELECT sent_lsn FROM pg_stat_replication'), $boundary, 'a flush can stall at the start of a segment');
	$primary->lose_unflushed;
	$standby->promote;
	is($standby->rows, '', 'and nothing goes early there');
	$standby->stop;
}

{
	# The stream breaks when WAL ends in the last 24 bytes of a segment.
	my ($primary, $standby) = new_cluster(1, wal_retrieve_retry_interval => '1s');
	$primary->commit_unflushed('first', $standby);
	$primary->finish_commits;
	$primary->query(
		q{DO $$ DECLARE room int; BEGIN
			LOOP
				room := 1048576 - (pg_current_wal_insert_lsn() - '0/0') % 1048576;
				EXIT WHEN room < 6000;
				PERFORM pg_logical_emit_message(false, '', repeat('x', 4000));
			END LOOP;
			PERFORM pg_logical_emit_message(false, '', repeat('x', room - 16 - 54), true);
		END $$});
	$primary->wait_for_catchup($standby);
	my $offset = -s $standby->logfile;
	$standby->signal_receiver('TERM');
	$standby->wait_for_log(qr/started streaming|is ahead of/, $offset);
	$primary->query("INSERT INTO t VALUES ('acknowledged')");
	$primary->power_cut;
	$standby->promote;
	is($standby->rows, 'acknowledged first', 'no commit is acknowledged beyond a hole');
	$standby->stop;
}

{
	my ($primary, $standby, $other) = new_cluster(2);
	$primary->commit_unflushed('unconfirmed', $standby);
	$primary->lose_unflushed;
	$other->promote;
	$other->stop;
	like((rewind($other, $standby))[1], qr/Done!/, 'pg_rewind works from a running standby');
	$other->configure(primary_conninfo => '');
	$other->start_and_settle;
	is($other->rows, '', 'and leaves its unconfirmed WAL out');
	$_->stop for $other, $standby;
}

{
	# As Patroni does: the crashed leader starts as a standby, and is promoted.
	my ($primary, $standby) = new_cluster(1);
	$primary->commit_unflushed('lost', $standby);
	$primary->lose_unflushed;
	my $dead_end = $standby->received;
	$primary->set_standby_mode;
	$primary->start_and_settle;
	$primary->promote;
	$primary->query("INSERT INTO t VALUES ('new')");
	$primary->wait_for_catchup($standby);
	is($standby->rows, 'new', 'a standby follows a timeline that forks before its unconfirmed WAL');
	cmp_ok($standby->received, '>', $dead_end, 'which has the padding too');
	$standby->restart;
	is($standby->rows, 'new', 'also after a restart');
	$_->stop for $standby, $primary;
}

{
	my ($primary, $standby) = new_cluster(1, synchronous_commit => 'remote_write');
	$primary->set_disk(power_cuts => 1, sync_ms => 200);
	$standby->set_disk(power_cuts => 1, sync_ms => 2000);
	$primary->query("INSERT INTO t VALUES ('written')");
	$standby->kill_all;
	$standby->set_disk(power_cuts => 1);
	$primary->power_cut;
	$standby->start;
	$standby->promote;
	is($standby->rows, 'written', "under remote_write, a commit survives a crash of the standby's postgres");
}

done_testing();
