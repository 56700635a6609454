# After a crash, nothing starts without the repair, and a start that fails loses nothing.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch('node', 'pg_headway.double_write_log_size' => '2MB');
my $guard = $node->guard;
my $disk = PostgreSQL::Test::Utils::tempdir_short() . '/disk';
mkdir $disk or die "could not create $disk: $!";
$node->query("CREATE TABLESPACE other LOCATION '$disk';
	CREATE TABLE near AS SELECT 0 AS version; CREATE TABLE far TABLESPACE other AS TABLE near; CHECKPOINT");
my @heaps = map { $node->path_of($_) } qw(near far);
my $version = 0;

sub crash_with_torn_pages
{
	$version++;
	$node->query("UPDATE near SET version = $version; UPDATE far SET version = $version");
	$node->write_out;
	$node->crash_and_tear(@heaps);
	return;
}

sub recovers
{
	my ($when) = @_;
	$node->start;
	is($node->query('TABLE near UNION TABLE far'), $version, "the pages are repaired $when");
	return;
}

sub move
{
	my ($from, $to) = @_;
	rename $from, $to or die "could not rename $from: $!";
	return;
}

crash_with_torn_pages();
$node->use_stock(1);
my $refusal = $node->refusal;
like($refusal, qr/pg_replslot\/pg_headway\.double_writes\.required/, 'stock binaries refuse, and name pg_headway');
unlike($refusal, qr/redo starts/, 'before redo');
$node->use_stock(0);

move($_, "$_.lost") for $node->marker, $node->log_file;
like($node->refusal, qr/cannot repair torn pages: .* is missing.*To start without repair, remove .*pg_replslot/s,
	'a data directory that has lost the log is refused, with the way out');
command_checks_all([ 'pg_headway_check', $node->data_dir ], 1, [qr/NOT safe.*pg_replslot/s], [], 'pg_headway_check knows');
$node->configure(shared_preload_libraries => '');
like($node->refusal, qr/only pg_headway can recover.*pg_replslot/, 'and so does the server without the library');
$node->configure(shared_preload_libraries => 'pg_headway');
move("$_.lost", $_) for $node->marker, $node->log_file;
recovers('once the log is back');

for my $mount_point ($disk, $node->data_dir . '/base')
{
	crash_with_torn_pages();
	move($mount_point, "$mount_point.unmounted");
	mkdir $mount_point or die "could not create $mount_point: $!";
	like($node->refusal, qr/cannot repair torn pages: the files of directory .* are missing.*Mount the disk/s,
		'a start with a disk that is not mounted is refused');
	move("$mount_point.unmounted", $mount_point);
	recovers('once it is mounted');
}

# Release 0.1.0 made no guard.
crash_with_torn_pages();
rmdir $guard or die "could not remove $guard: $!";
recovers('from a marker that has no guard');
ok(-d $guard, 'which gets one');

$node->query('UPDATE far SET version = 0');
$node->write_out;
$node->query('DROP TABLE far');
$node->power_cut(loss => 0);
File::Path::rmtree(glob "$disk/PG_*");
is($node->refusal, '', 'a cut that removes a tablespace of dropped tables does not stop the start');

$node->query('DROP TABLESPACE other');
$node->stop;
is_deeply([ glob $node->data_dir . '/pg_replslot/*' ], [], 'a clean stop leaves nothing in pg_replslot');
$node->use_stock(1);
is($node->refusal, '', 'so that stock starts');
$node->stop;

$node->use_stock(0);
File::Path::rmtree($node->data_dir . '/pg_stat_tmp');
$node->start;
ok(-d $guard, 'a server without pg_stat_tmp, where the spare guard waits, makes a new guard');
$node->stop;
ok(!-e $guard, 'and takes it away');

$node->configure('pg_headway.torn_page_protection' => 'full_pages', 'pg_headway.early_send' => 'on', synchronous_standby_names => '*');
$node->start;
my $standby = $node->new_standby('standby');
$standby->start;
$node->wait_until_active('early_send');
$node->query('UPDATE near SET version = 0');
$_->stop('immediate') for $standby, $node;
$node->use_stock(1);
like($node->refusal, qr/pg_replslot\/pg_headway\.\w+\.required/, "the guard covers early send's files too");

# This start waits for its first WAL, and so never comes to the repair.
$node->use_stock(0);
$node->configure('pg_headway.torn_page_protection' => 'double_writes', 'pg_headway.early_send' => 'off');
$_->start for $node, $standby;
$standby->restartpoint_after($node);
$standby->wait_until_active('double_writes');
$_->stop('immediate') for $standby, $node;
unlink grep { -f } glob $standby->data_dir . '/pg_wal/*';
my $offset = -s $standby->logfile;
$standby->start_in_background->finish;
$standby->wait_for_log(qr/waiting for WAL to become available/, $offset);
system_or_bail(qw(pg_ctl stop -m fast -D), $standby->data_dir);
ok(-d $standby->guard, 'a start that is stopped before the repair leaves the guard');

done_testing();
