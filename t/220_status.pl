# What an operator sees in each state in which double writes do less than they could.
# t/204, t/205, t/208, t/214 and t/219 have the states that they bring about.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Wait;
use IPC::Run;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', full_page_writes => 'on', 'pg_headway.double_write_log_size' => '1MB');
$primary->query('CREATE TABLE one AS SELECT 0 AS version');

# Waits until the detail matches, and then expects "active" to be as given.
sub shows
{
	my ($node, $active, $detail, $when) = @_;
	my $status;
	wait_for("the status to match $detail", sub { ($status = $node->status) =~ /^.\|$detail/ });
	like($status, qr/^$active/, 'the status of the ' . $node->name . " is true $when");
	return;
}

my $nothing = qr/$/;
shows($primary, 't', $nothing, 'when all is well');

is($primary->query('SHOW "Full_Page_Writes"'), 'off', 'SHOW says that the WAL has no images');
command_fails_like(
	[ "$ENV{STOCK_PREFIX}/bin/pg_rewind", qw(--dry-run --target-pgdata), $primary->data_dir, '--source-server' => $primary->connstr('postgres') ],
	qr/"full_page_writes" must be enabled in the source/,
	"so stock's pg_rewind, which needs them, refuses");
is( $primary->query("SHOW full_page_writes; SELECT setting, current_setting(name), source FROM pg_settings WHERE name = 'full_page_writes'"),
	"off\non|on|configuration file",
	'but a tool that copies the configuration gets what was set');

{
	my $session = $primary->background_psql('postgres');
	$session->query_safe("BEGIN; SELECT pg_backup_start('nightly', true)");
	shows($primary, 't', qr/Full-page images are on for a backup of this server/, 'during a backup');
	$session->query_safe('SET client_min_messages = warning; SELECT FROM pg_backup_stop(false)');
	is($primary->status, 't|', 'and after it');
	$session->quit;

	my $copy = IPC::Run::start([ qw(pg_basebackup --no-sync --wal-method=none --checkpoint=fast --max-rate=32k -D), $primary->backup_dir . '/slow', '-d', $primary->connstr ]);
	shows($primary, 't', qr/Full-page images are on for a backup of this server/, 'during pg_basebackup');
	$copy->kill_kill;
	shows($primary, 't', $nothing, 'after that has failed');
}

for my $path ($primary->query("SELECT pg_relation_filepath('one')"), 'pg_serial/*write_log')
{
	$primary->query('CHECKPOINT');
	$primary->inject_fault(path => $path, on => 'write', action => 'EIO');
	$primary->query("UPDATE one SET version = version + 1; SELECT pg_buffercache_evict_relation('one')");
	shows($primary, 't', qr/A file cannot be written/, "while $path cannot be written");
	$primary->clear_faults;
	shows($primary, 't', $nothing, 'once it can');
}

{
	$primary->query('CREATE TABLE wide AS SELECT gen_random_uuid() a FROM generate_series(1, 60000); CHECKPOINT; DELETE FROM wide');
	$primary->write_out;
	shows($primary, 't', qr/The double-write log fills between checkpoints/, 'when the log is too small');
	$primary->query('DROP TABLE wide; CHECKPOINT; CHECKPOINT; CHECKPOINT');
	is($primary->status, 't|', 'and after checkpoints for which it was not');
}

{
	$primary->set(fsync => 'off');
	shows($primary, 't', qr/Double writes do not protect from a power cut, because "fsync" is off/, 'without fsync');
	$primary->set(fsync => 'on');
}

# Runs the code while the checkpointer can change nothing.
sub while_syncing
{
	my ($code) = @_;
	$primary->inject_fault(path => 'base/*', on => 'sync', action => 'stall');
	$primary->query('UPDATE one SET version = version + 1');
	my $checkpoint = $primary->in_background('CHECKPOINT');
	$primary->wait_for_fault;
	$code->();
	$primary->clear_faults;
	$checkpoint->finish;
	return;
}

my $standby = $primary->new_standby('standby');
$standby->start;
shows($standby, 't', $nothing, 'when all is well');

while_syncing(
	sub {
		$primary->query("SELECT pg_create_physical_replication_slot('unknown', true)");
		shows($primary, 't', qr/A standby or slot needs full-page images, which resume/, 'before images have resumed');
	});
shows($standby, 't', qr/The primary's WAL has full-page images, so double writes save nothing/, 'while the primary writes images');
$primary->query('CHECKPOINT');
while_syncing(
	sub {
		$primary->query("SELECT pg_drop_replication_slot('unknown')");
		shows($primary, 't', qr/Full-page images stop as soon as/, 'before they have stopped');
	});

{
	my $session = $standby->background_psql('postgres');
	$session->query_safe("SELECT pg_backup_start('nightly', true)");
	shows($standby, 't', qr/The primary is asked for full-page images for a backup of this standby/, 'during its backup');
	$session->quit;
	shows($primary, 't', $nothing, 'after that backup');
}

# How often the code makes the node warn that nothing protects its pages.
sub warnings_of
{
	my ($node, $code) = @_;
	my $log = $node->log_of(
		sub {
			$code->();
			$primary->query('UPDATE one SET version = version + 1; CHECKPOINT; UPDATE one SET version = version + 1') for 1, 2;
			$primary->wait_for_catchup($standby);
		});
	return scalar(() = $log =~ /WARNING: +nothing protects pages/g);
}

unlike(slurp_file($_->logfile), qr/nothing protects/, 'the ' . $_->name . ' has not warned so far') for $primary, $standby;
my $waive = sub {
	$standby->set('pg_headway.torn_page_protection' => 'off');
	shows($standby, 'f', qr/This standby replays WAL without full-page images, so nothing protects/, 'in mode "off"');
};
is(warnings_of($standby, $waive), 1, 'a standby warns once when nothing protects its pages');
$standby->set('pg_headway.torn_page_protection' => 'full_pages');

is(warnings_of($primary, sub { $primary->protect_by('off') }), 1, 'so does a primary');
is(warnings_of($primary, sub { $primary->restart }), 1, 'and again at its next start');
is(warnings_of($primary, sub { $primary->protect_by('double_writes') }), 0, 'but not with double writes');
is(warnings_of($primary, sub { $primary->configure('pg_headway.torn_page_protection' => 'full_pages'); $primary->restart }),
	0, 'nor when it starts with images after a stop without');
is(warnings_of($primary, sub { $primary->protect_by('double_writes'); $primary->set(full_page_writes => 'off') }),
	0, 'full_page_writes has no effect on double writes');
is(warnings_of($primary, sub { $primary->set('pg_headway.torn_page_protection' => 'full_pages') }), 1, 'but leaves no protection when they end');
shows($primary, 'f', qr/Nothing protects pages from tearing, because "full_page_writes" is off/, 'then');
is(warnings_of($primary, sub { $primary->set(full_page_writes => 'on') }), 0, 'until it is turned on');

done_testing();
