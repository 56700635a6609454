# Whoever may replay the WAL counts as unprotected until more is known.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', wal_keep_size => '1GB', wal_sender_timeout => '5s', wal_receiver_timeout => '2s');
$primary->query('CREATE TABLE t AS SELECT 0 AS i');

# It must be heard from for some seconds, which pass during the next tests.
$primary->query("SELECT pg_create_physical_replication_slot('archiver', true)");
my $received = PostgreSQL::Test::Utils::tempdir();
my $archiver = IPC::Run::start([ qw(pg_receivewal --no-sync --slot=archiver --status-interval=1 -D), $received, '-d', $primary->connstr ]);
$primary->set('pg_headway.unprotected_clients' => 'archiver');

$primary->query("SELECT pg_create_physical_replication_slot('hooked', true)");
$primary->images_are('on', 'for a new slot');
like($primary->status, qr/^t\|Full-page images are on for slot "hooked" .*drop the slot, or name it in "pg_headway.unprotected_clients"\.$/,
	'the status names it, with the cures');
$primary->stop;
$primary->start;
is($primary->query('SHOW full_page_writes'), 'on', 'and from the first moment of a start');

my $hooked = $primary->new_standby('hooked');
$hooked->configure(primary_slot_name => 'hooked');
$hooked->start;
$primary->images_are('off', 'once its standby has reported');
$hooked->stop;
$primary->restart;
is($primary->query('SHOW full_page_writes'), 'off', 'which a restart does not forget');
$primary->stop('immediate');
$primary->start;
is($primary->query('SHOW full_page_writes'), 'off', 'nor a crash');

# Whatever may have replaced the standby makes its slot unknown again.
my %replacements = (
	'a run without pg_headway' => sub {
		$primary->configure(shared_preload_libraries => $_), $primary->restart for '', 'pg_headway';
	},
	'a base backup on the slot' => sub {
		command_ok([ qw(pg_basebackup --no-sync --checkpoint=fast --slot=hooked -D), $primary->backup_dir . '/again', '-d' => $primary->connstr ],
			'the standby is copied anew');
	});
for my $what (sort keys %replacements)
{
	$replacements{$what}->();
	$primary->images_are('on', "after $what");
	$hooked->start;
	$primary->images_are('off', 'once the standby has reported again');
	$hooked->stop;
}
$hooked->start;

{
	$hooked->query("SELECT pg_create_physical_replication_slot('member', true); SELECT pg_sleep(1)");
	$primary->query('UPDATE t SET i = i + 1');
	$primary->images_are('on', 'for a new slot on a standby');
	$hooked->wait_until("SELECT detail ~ 'slot \"member\"' FROM headway.status WHERE feature = 'double_writes'");

	my $backup = $hooked->background_psql('postgres');
	$backup->query_safe("SELECT pg_backup_start('meanwhile', true)");
	$primary->wait_until("SELECT detail ~ 'a backup is running' FROM headway.status WHERE feature = 'double_writes'");
	like($primary->status, qr/on for slot "hooked"/, "that standby's backup, which lapses if it is away, does not make its slot safe");
	$backup->quit;

	$primary->wait_for_catchup($hooked);
	$hooked->query("SELECT pg_replication_slot_advance('member', pg_last_wal_replay_lsn())");
	$primary->images_are('off', 'once a cluster manager has advanced that slot');
}

{
	my $stock = $primary->new_standby('wal-g', stock => 1);
	$stock->start;
	$primary->images_are('on', 'for a client that replies like a standby');
	$primary->set('pg_headway.unprotected_clients' => 'archiver, "wal-g"');
	$primary->images_are('off', 'once it is waived by name');
	like($primary->error_of("ALTER SYSTEM SET pg_headway.unprotected_clients = 'a,,b'"), qr/List syntax is invalid.*HINT/s, 'a bad list is refused');
	$stock->stop;
}

$primary->set('pg_headway.unprotected_clients' => 'wal-g');
$primary->images_are('off', 'for a client that only archives, with checksums');
$archiver->kill_kill;

# The backup of 23 MB takes longer than an archiver needs to be believed.
command_ok(
	[
		qw(pg_basebackup --no-sync --checkpoint=fast --max-rate=3M --status-interval=1 --create-slot --slot=next -D),
		$primary->backup_dir . '/next', '-d' => $primary->connstr . ' application_name=next'
	],
	'a slow base backup makes a slot');
is($primary->query('SHOW full_page_writes'), 'on', 'whose standby is still unknown');
$primary->query("SELECT pg_drop_replication_slot('next')");
$primary->images_are('off', 'once that slot is dropped');

{
	my $other = $primary->new_standby('other');
	$other->configure(primary_slot_name => '');
	$other->start;
	$other->restartpoint_after($primary);

	# The checkpointer can turn no images on while it syncs.
	$primary->query('UPDATE t SET i = i + 1');
	$primary->inject_fault(path => 'base/*', on => 'sync', action => 'stall');
	my $checkpoint = $primary->in_background('CHECKPOINT');
	$primary->wait_for_fault;
	my $backup = $other->background_psql('postgres');
	$backup->query_until(qr/asked/, "\\echo asked\nSELECT pg_backup_start('slow', true) IS NOT NULL AS started \\gset\n");
	$other->wait_until("SELECT now() - query_start > '3s' FROM pg_stat_activity WHERE wait_event = 'HeadwayBackupImages'");
	$primary->clear_faults;
	$checkpoint->finish;
	is($backup->query_safe('\echo :started'), 't', 'a backup from a standby waits for a checkpoint that outlasts wal_receiver_timeout');

	$hooked->query("SELECT pg_drop_replication_slot('member')");
	$primary->stop;
	$hooked->promote;
	like($hooked->status, qr/for a standby of the former primary \(a backup is running/, 'a new primary keeps images on for that backup');
	follow($other, $hooked);
	$other->reload;
	$hooked->query('UPDATE t SET i = i + 1');
	$hooked->wait_for_catchup($other);
	like($backup->query_safe('SET client_min_messages = warning; SELECT lsn FROM pg_backup_stop(false)'), qr{^\w+/\w+$}, 'which completes');
	$backup->quit;
	$hooked->images_are('off', 'after it');

	# The old primary writes images by its own setting.
	$hooked->protect_by('full_pages');
	$hooked->query("SELECT pg_create_physical_replication_slot('stock', true); CHECKPOINT; CHECKPOINT; UPDATE t SET i = i + 1");
	$hooked->stop;
	$other->promote;
	like($other->status, qr/^t\|Full-page images are on for a standby of the former primary/, 'a need passes through a failover in every mode');
	$other->stop;
}

{
	my $node = Headway::DoubleWriter->launch('unchecked', init => { has_archiving => 1, no_data_checksums => 1 });
	$node->images_are('on', 'for an archive without checksums');
	like($node->status, qr/on for the WAL archive .*allow_unprotected_archive/, 'the status says so, with the cure');
	$node->set('pg_headway.allow_unprotected_archive' => 'on');
	$node->images_are('off', 'once that is waived');
}

{
	my $primary = Headway::DoubleWriter->launch('lender');
	$primary->query("SELECT pg_create_physical_replication_slot('unused')");
	$primary->images_are('on', 'for a slot that is not in use');
	my $standby = $primary->new_standby('behind');
	$standby->start;
	$primary->wait_for_catchup($standby);

	# The images stop and come back for the backup, while replay is behind both.
	my $backup = $standby->background_psql('postgres', on_error_stop => 0);
	my $startup = $standby->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'");
	kill 'STOP', $startup;
	$primary->query("SELECT pg_drop_replication_slot('unused'); CHECKPOINT");
	$primary->images_are('off', 'without that slot');
	$backup->query_until(qr/asked/, "\\echo asked\nSELECT FROM pg_backup_start('first', true) \\g /dev/null\n");
	$primary->images_are('on', 'for the backup');
	kill 'CONT', $startup;
	$primary->query('CREATE TABLE later ()');
	$primary->wait_for_catchup($standby);
	like(scalar $backup->query('SET client_min_messages = warning; SELECT lsn FROM pg_backup_stop(false)'),
		qr{^\w+/\w+$}, 'a standby that has replayed nothing without images yet can be backed up');
	$backup->quit;
}

done_testing();
