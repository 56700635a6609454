# Backups from standbys, for which the primary turns images on by itself.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Rewind;
use PostgreSQL::Test::RecursiveCopy;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', shared_buffers => '1MB', summarize_wal => 'on', wal_keep_size => '1GB');
my $ledger = Headway::Ledger->new($primary, accounts => 10_000);
my ($standby, $cascaded) = map { $primary->new_standby($_) } qw(standby cascaded);
follow($cascaded, $standby);
$_->configure('pg_headway.torn_page_protection' => 'full_pages'), $_->start for $standby, $cascaded;

sub images_stop
{
	$primary->wait_until('SHOW full_page_writes', 'off');
	$ledger->wait_for_commits(50);
	return;
}

$ledger->start($primary, clients => 1);
images_stop();
$standby->backup('full');

# The second follows while the images of the first are just stopping.
$standby->backup('incremental', backup_options => [ '--incremental', $standby->backup_dir . '/full/backup_manifest' ]);
images_stop();

{
	my $session = $cascaded->background_psql('postgres');
	$session->query_safe("SELECT pg_backup_start('by hand', false)");
	like($primary->status, qr/^t\|Full-page images are on for standby "standby" \(a backup is running\)/,
		'a cascade passes the need for images up');

	$ledger->stop;
	$primary->restart;
	$ledger->start($primary, clients => 1);
	$ledger->wait_for_commits(50);
	$ledger->stop;
	$primary->wait_for_catchup($standby);
	$standby->wait_for_catchup($cascaded, 'replay', $primary->lsn('flush'));

	my $path = $cascaded->backup_dir . '/by_hand';
	PostgreSQL::Test::RecursiveCopy::copypath($cascaded->data_dir, $path,
		filterfn => sub { $_[0] !~ m{^(postmaster\.pid|pg_replslot/.|pg_wal/(pg_headway|summaries/.))} });
	append_to_file("$path/backup_label",
		$session->query_safe('SET client_min_messages = warning; SELECT labelfile FROM pg_backup_stop(false)') . "\n");
	$primary->wait_until('SHOW full_page_writes', 'off');
	pass('the need outlasts a restart of the primary, and ends with pg_backup_stop()');

	$session->query_safe("SELECT pg_backup_start('abandoned', true)");
	$session->quit;
	$primary->wait_until('SHOW full_page_writes', 'off');
}

$ledger->wait_until_settled($primary);
$primary->set('pg_headway.allow_unprotected_standbys' => 'on');
for my $backup ([ $standby, 'full' ], [ $standby, 'incremental', combine_with_prior => ['full'] ], [ $cascaded, 'by_hand' ])
{
	my ($source, $name, @options) = @$backup;
	my $copy = Headway::DoubleWriter->new("from_$name", stock => $name eq 'full');
	$copy->init_from_backup($source, $name, @options);
	follow($copy, $primary);
	$copy->start;
	$primary->wait_for_catchup($copy);
	is($ledger->problems($copy) . $copy->page_problems(restart => 0), '', "the backup \"$name\" restores");
}

$primary->query('CREATE TABLE later ()');
$primary->wait_for_catchup($standby);
$standby->query('SELECT pg_wal_replay_pause()');
like($standby->error_of("SELECT pg_backup_start('paused')"), qr/needs full-page images.*Replay is paused/s, 'a paused standby says so');
$standby->query('SELECT pg_wal_replay_resume()');
$primary->wait_until('SHOW full_page_writes', 'off');
$primary->query('CHECKPOINT');
$primary->wait_for_catchup($standby);

$primary->set('pg_headway.hold_async_senders' => 'on', synchronous_standby_names => 'absent');
$standby->set(wal_receiver_timeout => '5s');
like($standby->error_of("SELECT pg_backup_start('held')"), qr/needs full-page images.*hold_async_senders/s,
	'so does one that is held while the quorum is down');
$standby->set(wal_receiver_timeout => '1min');
$primary->stop;

$cascaded->set(wal_receiver_timeout => '2s');
like($cascaded->error_of("SELECT pg_backup_start('orphan')"), qr/needs full-page images.*unreachable/s,
	'so does a cascade whose primary is down');
command_fails_like(
	[ qw(pg_basebackup --no-sync -d), $standby->connstr, '-D', $standby->backup_dir . '/refused' ],
	qr/needs full-page images.*The primary is unreachable/s, 'and a standby whose primary is down');

done_testing();
