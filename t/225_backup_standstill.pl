# A backup from a standby starts, or fails with its cause, when replay cannot come to the WAL that was received.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

sub start_backup
{
	my ($session) = @_;
	$session->{stderr} = '';
	$session->query("SELECT pg_backup_start('b', true); SET client_min_messages = warning; SELECT pg_backup_stop(false)");
	return $session->{stderr};
}

for my $images (qw(on off))
{
	my $primary = Headway::DoubleWriter->launch("primary_$images", max_standby_streaming_delay => -1, hot_standby_feedback => 'off');
	$primary->query("SELECT pg_create_physical_replication_slot('unused')") if $images eq 'on';
	$primary->wait_until('SHOW full_page_writes', $images);
	$primary->query('CREATE TABLE rows AS SELECT generate_series(1, 1000)');
	my ($standby, $cascaded) = map { $primary->new_standby("${_}_$images") } qw(standby cascaded);
	follow($cascaded, $standby);
	$_->start for $standby, $cascaded;
	$primary->wait_for_catchup($standby);
	$primary->wait_until('SHOW full_page_writes', $images);
	$primary->query('CHECKPOINT');
	$primary->wait_for_catchup($standby);

	my $session = $standby->background_psql('postgres', on_error_stop => 0);
	$session->query_safe('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM rows');
	$primary->query('DELETE FROM rows; VACUUM (TRUNCATE off) rows; CREATE TABLE later ()');
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryConflictSnapshot'");
	like(start_backup($session), $images eq 'on' ? qr/^$/ : qr/Replay stands still.*transaction of its own/s,
		"images $images: replay waits for the caller's snapshot");
	$session->quit;

	# The WAL writer flushes whole pages, so a long record is sent without its end.  No other may follow it.
	$primary->wait_until('SHOW full_page_writes', $images);
	kill 'STOP', $primary->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'background writer'");
	$primary->query('CHECKPOINT');
	my $flushed = $primary->lsn('flush');
	$primary->query("SELECT pg_logical_emit_message(false, 'long', repeat('x', 2000000))");
	$cascaded->wait_until("SELECT pg_last_wal_replay_lsn() >= '$flushed' AND pg_last_wal_receive_lsn() - '$flushed' > 1000000");
	$primary->power_cut(seed => 1);
	$cascaded->set(wal_receiver_timeout => '2s');
	$session = $cascaded->background_psql('postgres', on_error_stop => 0);
	like(start_backup($session), $images eq 'on' ? qr/^$/ : qr/needs full-page images.*unreachable/s,
		"images $images: the WAL of a cascade ends within a record");
	$session->quit;
	is($cascaded->query('SELECT pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()'), 't', 'which replay never passed');
	$_->stop for $cascaded, $standby;
}

done_testing();
