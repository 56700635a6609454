# Backups, PITR, pg_upgrade and single-user mode, with double writes on.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch(
	'node',
	init => { has_archiving => 1 },
	shared_buffers => '1MB',
	summarize_wal => 'on');
my $ledger = Headway::Ledger->new($node, accounts => 20_000);
my @tables = qw(ledger_accounts ledger_entries);

sub restored_from
{
	my ($name, $backup, %options) = @_;
	my $copy = Headway::DoubleWriter->new($name);
	my $settings = delete $options{settings} // {};
	$copy->init_from_backup($node, $backup, %options);
	$copy->configure(archive_mode => 'off', %$settings);
	$copy->start;
	$copy->wait_until('SELECT NOT pg_is_in_recovery()');
	return $copy;
}

$ledger->start($node);
$ledger->wait_for_commits(300);
$node->backup('full');
$ledger->wait_for_commits(300);
$node->backup('incremental', backup_options => [ '--incremental', $node->backup_dir . '/full/backup_manifest' ]);
$ledger->wait_for_commits(300);
$ledger->stop;
$ledger->wait_until_settled($node);
my $at_target = $node->contents(@tables);
$node->query("SELECT pg_create_restore_point('target'); UPDATE ledger_accounts SET filler = ''");
my $segment = $node->query('SELECT pg_walfile_name(pg_switch_wal())');
$node->wait_until("SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");
cmp_ok($node->double_writes('pages_written'), '>', 0, 'double writes ran during the backups');
is_deeply([ glob $node->backup_dir . '/*/*/pg_headway*' ], [], 'which leave its files out');

for my $backup ([ 'full' ], [ 'incremental', combine_with_prior => ['full'] ])
{
	my $copy = restored_from("from_$backup->[0]", @$backup);
	is($ledger->problems($copy, acknowledged => 0) . $copy->page_problems(restart => 0),
		'', "the $backup->[0] backup restores");
}

my $pitr = restored_from(
	'pitr', 'full',
	has_restoring => 1,
	standby => 0,
	settings => { recovery_target_name => 'target', recovery_target_action => 'promote' });
is($pitr->contents(@tables), $at_target, 'PITR reaches its target');
is($pitr->page_problems(restart => 0), '', 'with whole pages');

# A file-system snapshot inside pg_backup_start() has both a label and the log.
{
	my $session = $node->background_psql('postgres');
	$session->query_safe("SELECT pg_backup_start('snapshot', true)");
	$node->query('UPDATE ledger_accounts SET filler = repeat(md5(account::text), 3)');
	$node->write_out;
	my $path = $node->backup_dir . '/snapshot';
	PostgreSQL::Test::RecursiveCopy::copypath($node->data_dir, $path, filterfn => sub { $_[0] ne 'postmaster.pid' });
	append_to_file("$path/backup_label", $session->query('SELECT labelfile FROM pg_backup_stop()'));
	$session->quit;

	my $copy = restored_from('snapshot', 'snapshot', has_restoring => 1, standby => 0);
	ok($copy->log_contains(qr/discarding the double-write log/), 'a backup label discards the log');
	is($ledger->problems($copy) . $copy->page_problems(restart => 0), '', 'and the backup restores');
}

$node->query('CREATE TABLE torn AS SELECT 0 AS version; CHECKPOINT; UPDATE torn SET version = 1');
$node->write_out;
$node->crash_and_tear($node->path_of('torn'));
ok( IPC::Run::run(
		[ qw(postgres --single -D), $node->data_dir, 'postgres' ],
		'<' => \"UPDATE ledger_accounts SET balance = balance\nSELECT pages_restored > 0 AND pages_written + pages_staged > 300 AS ran FROM headway.double_writes\n",
		'>&' => \my $output),
	'single-user mode starts on a torn page');
like($output, qr/ran = "t"/, 'repairs it, and writes through the log');
ok(!-e $node->marker, 'and retires the log');
command_ok([ qw(pg_checksums --check), $node->data_dir ], 'pg_checksums agrees');

my $upgraded = Headway::DoubleWriter->new('upgraded');
$upgraded->init;
$upgraded->configure('pg_headway.torn_page_protection' => 'double_writes', 'pg_headway.double_write_log_size' => '8MB');
chdir $upgraded->basedir or die "could not change directory: $!";
command_ok(
	[
		qw(pg_upgrade --no-sync),
		'--old-bindir' => $node->config_data('--bindir'),
		'--old-datadir' => $node->data_dir,
		'--new-datadir' => $upgraded->data_dir,
		'--socketdir' => $node->host,
		'--old-port' => $node->port,
		'--new-port' => $upgraded->port
	],
	'pg_upgrade runs with double writes on both sides');
$upgraded->start;
is($ledger->problems($upgraded) . $upgraded->page_problems(restart => 0), '', 'and carries the data over');
chdir '/';

done_testing();
