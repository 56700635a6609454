# A backup from a standby starts, or fails with its cause, when replay stands still.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

sub launch_cascade
{
	my ($name, $images) = @_;
	my $primary = Headway::DoubleWriter->launch($name, max_standby_streaming_delay => -1, wal_receiver_status_interval => '1s');
	$primary->query("SELECT pg_create_physical_replication_slot('unused')") if $images eq 'on';
	$primary->wait_until('SHOW full_page_writes', $images);
	$primary->query('CREATE TABLE rows AS SELECT generate_series(1, 1000)');
	my ($standby, $cascaded) = map { $primary->new_standby("${name}_$_") } qw(standby cascaded);
	follow($cascaded, $standby);
	$cascaded->configure(wal_receiver_timeout => '6s', wal_sender_timeout => '2s');
	$_->start for $standby, $cascaded;
	$standby->wait_for_catchup($cascaded, 'replay', $primary->lsn('flush'));
	$primary->wait_until('SHOW full_page_writes', $images);
	$primary->query('CHECKPOINT');
	$standby->wait_for_catchup($cascaded, 'replay', $primary->lsn('flush'));
	return ($primary, $standby, $cascaded);
}

sub stop_process
{
	my ($node, $type) = @_;
	kill 'STOP', $node->query("SELECT pid FROM pg_stat_activity WHERE backend_type = '$type'");
	return;
}

my $backup = "SET client_min_messages = warning; SELECT pg_backup_start('b', true); SELECT pg_backup_stop(false)";

for my $images (qw(on off))
{
	my ($primary, $standby, $cascaded) = launch_cascade("images_$images", $images);
	my $reader = $cascaded->background_psql('postgres', on_error_stop => 0);
	$reader->query_safe('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM rows');
	$primary->query('DELETE FROM rows; VACUUM (TRUNCATE off) rows; CREATE TABLE later ()');
	$cascaded->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryConflictSnapshot'");
	my $outcome = $images eq 'on' ? qr/^$/ : qr/Replay stands still.*End that transaction/s;
	like($cascaded->error_of($backup), $outcome, "images $images: replay waits for another session's snapshot");
	$reader->query($backup);
	like($reader->{stderr}, $outcome, "images $images: or for the caller's");
	$reader->quit;

	# The WAL writer flushes whole pages, so an open transaction's last record is sent without its end.  No other may follow it.
	$primary->wait_until(q{SELECT coalesce(detail, '') !~ 'a backup' FROM headway.status WHERE feature = 'double_writes'});
	$primary->wait_until('SHOW full_page_writes', $images);
	stop_process($primary, 'background writer');
	$primary->query('CHECKPOINT');
	my $flushed = $primary->lsn('flush');
	my $writer = $primary->in_background("SELECT pg_logical_emit_message(false, 'long', repeat('x', 2000000)), pg_sleep(3600)");
	$cascaded->wait_until("SELECT pg_last_wal_replay_lsn() >= '$flushed' AND pg_last_wal_receive_lsn() - '$flushed' > 1000000");
	$primary->power_cut;
	$writer->finish;
	like($cascaded->error_of($backup), $images eq 'on' ? qr/^$/ : qr/needs full-page images.*unreachable/s,
		"images $images: the WAL of a cascade ends within a record");
	is($cascaded->query('SELECT pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()'), 't', 'which replay never passed');
	$_->stop for $cascaded, $standby;
}

{
	my ($primary, $standby, $cascaded) = launch_cascade('slow', 'off');
	stop_process($primary, $_) for 'checkpointer', 'background writer';
	my $session = $cascaded->background_psql('postgres', on_error_stop => 0);
	$session->query_until(qr/asked/, "\\echo asked\nSELECT pg_backup_start('slow', true);\n");
	my $waited = $cascaded->query('SELECT pg_sleep(11) \gset' . "\nSELECT count(*) FROM pg_stat_activity WHERE wait_event = 'HeadwayBackupImages'");
	is($waited, 1, 'a backup waits for an idle primary whose checkpoint is slow');
	$primary->power_cut;
	$session->query('SELECT');
	like($session->{stderr}, qr/needs full-page images.*has been silent/s, 'but not once that has died');
	$session->quit;
}

{
	my ($primary, $standby, $cascaded) = launch_cascade('restarted', 'off');
	my $session = $cascaded->background_psql('postgres');
	$session->query_safe("SELECT pg_backup_start('answered', true)");
	$primary->stop;
	$session->quit;
	$primary->configure('pg_headway.torn_page_protection' => 'full_pages', full_page_writes => 'off');
	$primary->start;
	my $load = $primary->in_background('DO $$ BEGIN LOOP INSERT INTO rows VALUES (0); COMMIT; PERFORM pg_sleep(0.2); END LOOP; END $$');
	$cascaded->wait_until('SELECT count(*) > 0 FROM rows WHERE generate_series = 0');
	like($cascaded->error_of($backup), qr/has been silent.*"full_page_writes" turned off/s, 'an answer from before a restart does not count, however much WAL comes');
	$load->kill_kill;
}

done_testing();
