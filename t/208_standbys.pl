# Standbys of a primary that writes no images: warnings, restarts and backups.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', wal_keep_size => '1GB');
$primary->query('CREATE TABLE t AS SELECT generate_series(1, 100000) AS id');
my $standby = $primary->new_standby('protected', disk => { power_cuts => 1 });
my $careless = $primary->new_standby('careless');
my $stock = $primary->new_standby('stock', stock => 1);
$careless->configure('pg_headway.torn_page_protection' => 'full_pages');
$_->start for $standby, $careless, $stock;

sub status
{
	my ($node) = @_;
	return $node->query("SELECT active, detail FROM headway.status WHERE feature = 'double_writes'");
}

sub restartpoint
{
	$primary->query('CHECKPOINT');
	$primary->wait_for_catchup($standby);
	$standby->query('CHECKPOINT');
	return;
}

my $listing = "SELECT string_agg(application_name || ' ' || standby_protects_pages, ', ' ORDER BY application_name)
	FROM headway.wal_senders JOIN pg_stat_replication USING (pid)";
$primary->wait_until($listing, 'careless false, protected true, stock false');
$primary->wait_for_log(qr/WARNING: +standby "$_" follows WAL without full-page images/) for qw(careless stock);
ok(!$primary->log_contains(qr/standby "protected" follows/), 'the primary warns of the unprotected standbys alone');
like(status($primary), qr/^t\|Standbys that do not protect their pages: 2/, 'and counts them');
ok($careless->log_contains(qr/WARNING: +this standby replays WAL without full-page images/), 'a hooked standby warns too');
like(status($careless), qr/^f\|.*nothing protects its pages/, 'and says so in its status');

$careless->protect_by('double_writes');
$primary->wait_until($listing, 'careless true, protected true, stock false');
$_->stop for $careless, $stock;

# On stock this ends in "WAL contains references to invalid pages".
$primary->query('VACUUM (FREEZE) t');
restartpoint();
$primary->query('DELETE FROM t; VACUUM t');
$primary->wait_for_catchup($standby);
$standby->stop('immediate');
is($standby->refusal, '', 'a standby restarts over a truncated visibility map');
$primary->query('INSERT INTO t SELECT generate_series(1, 100000)');
$primary->wait_for_catchup($standby);
is($standby->contents('t'), $primary->contents('t'), 'and follows on');

$standby->set('pg_headway.torn_page_protection' => 'full_pages');
restartpoint();
like(status($standby), qr/^t\|Double writes go on until/, 'they go on while WAL lacks images');
$standby->stop;
ok(!-e $standby->marker, 'a clean stop needs nothing from pg_headway');
$standby->start;
like(status($standby), qr/^t\|/, 'they go on after it');
$standby->power_cut;
$standby->start;
like(status($standby), qr/^t\|/, 'and after a crash');

my @backup = (qw(pg_basebackup --checkpoint=fast --no-sync -d), $standby->connstr, '-D');
command_fails_like([ @backup, $standby->backup_dir . '/refused' ], qr/full_page_writes=off/,
	'a backup from the standby is refused');

$primary->protect_by('full_pages');
restartpoint();
is(status($standby), 'f|', 'they end with a restartpoint after images have returned');
command_ok([ @backup, $standby->backup_dir . '/allowed' ], 'and then a backup works');

{
	my $session = $standby->background_psql('postgres', on_error_stop => 0);
	$session->query_safe("SELECT pg_backup_start('spanning', true)");
	$primary->stop;
	$primary->configure('pg_headway.torn_page_protection' => 'double_writes');
	$primary->start;
	$primary->query('UPDATE t SET id = id WHERE id = 1');
	$primary->wait_for_catchup($standby);
	$session->query('SELECT pg_backup_stop(false)');
	like($session->{stderr}, qr/full_page_writes=off/, 'a backup notices images that stop at a restart');
	$session->quit;
}

$standby->protect_by('double_writes');
restartpoint();
$standby->set('pg_headway.torn_page_protection' => 'full_pages');
$primary->query('UPDATE t SET id = -id');
$primary->wait_for_catchup($standby);
$standby->inject_fault(path => 'pg_wal/*writes.required', on => 'sync', action => 'cut');
$standby->query('SELECT FROM pg_buffercache_evict_all()');
my $promotion = $standby->in_background('SELECT pg_promote(); CHECKPOINT');
$standby->wait_for_fault;
$standby->power_cut;
$promotion->finish;
$standby->start;
is($standby->contents('t'), $primary->contents('t'), 'a cut in the first checkpoint after promotion loses nothing');
is($standby->page_problems, '', 'and leaves whole pages');

done_testing();
