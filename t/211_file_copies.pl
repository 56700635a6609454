# A database's file copy is never replayed over a source that has changed since,
# and one whose source is missing stops no server.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use PostgreSQL::Test::RecursiveCopy;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', allow_in_place_tablespaces => 'on', wal_keep_size => '1GB');
create_rewind_role($primary);
$primary->query("CREATE TABLESPACE elsewhere LOCATION ''; CREATE TABLESPACE far LOCATION ''; CREATE DATABASE origin");
$primary->safe_psql('origin', 'CREATE TABLE near (i int); CREATE TABLE far (i int) TABLESPACE far');
my $standby = $primary->new_standby('standby', disk => { power_cuts => 1 });
$standby->start;

sub add
{
	my ($node, $database, $value) = @_;
	$node->safe_psql($database, "INSERT INTO near VALUES ($value); INSERT INTO far VALUES ($value)");
	return;
}

sub rows_in
{
	my ($node, $database) = @_;
	return $node->safe_psql($database, 'SELECT array(TABLE near), array(TABLE far)');
}

sub cut_standby
{
	$primary->wait_for_catchup($standby);
	$standby->write_out;
	$standby->power_cut;
	is($standby->refusal, '', 'the standby restarts') or die 'the standby is lost';
	$primary->wait_for_catchup($standby);
	return;
}

sub copy_origin
{
	my ($node, $name) = @_;
	$node->query("CREATE DATABASE $name TEMPLATE origin STRATEGY = 'File_Copy'");
	return;
}

add($primary, 'origin', 1);
like($primary->log_of(sub { copy_origin($primary, 'copy') }), qr/strategy "wal_log" instead/, 'a copy is logged block by block');
add($primary, 'copy', 100);
add($primary, 'origin', 2);
cut_standby();
is(rows_in($standby, 'copy'), '{1,100}|{1,100}', 'a standby keeps its rows, in every tablespace');

for my $tablespace (qw(elsewhere pg_default))
{
	$primary->query("ALTER DATABASE copy SET TABLESPACE $tablespace");
	add($primary, 'copy', length $tablespace);
}
cut_standby();
is(rows_in($standby, 'copy'), '{1,100,9,10}|{1,100,9,10}', 'also when the database has moved away and back');

# The backup has the database where it was, and its own WAL moves it and drops the old files.
{
	$primary->query('CREATE DATABASE moved TEMPLATE origin');
	my $session = $standby->background_psql('postgres');
	$session->query_safe("SELECT pg_backup_start('moved', true)");
	my $path = $standby->backup_dir . '/moved';
	PostgreSQL::Test::RecursiveCopy::copypath($standby->data_dir, $path,
		filterfn => sub { $_[0] !~ m{^(postmaster\.pid|pg_replslot/.|pg_wal|global/pg_control)} });
	add($primary, 'moved', 100);
	$primary->query('ALTER DATABASE moved SET TABLESPACE elsewhere');
	add($primary, 'moved', 101);
	$primary->wait_for_catchup($standby);
	append_to_file("$path/global/pg_control", slurp_file($standby->data_dir . '/global/pg_control'));
	PostgreSQL::Test::RecursiveCopy::copypath($standby->data_dir . '/pg_wal', "$path/pg_wal", filterfn => sub { $_[0] !~ /pg_headway/ });
	append_to_file("$path/backup_label",
		$session->query_safe('SET client_min_messages = warning; SELECT labelfile FROM pg_backup_stop(false)') . "\n");
	$session->quit;

	my $restored = Headway::DoubleWriter->new('restored');
	$restored->init_from_backup($standby, 'moved');
	follow($restored, $primary);
	$restored->start;
	$primary->wait_for_catchup($restored);
	is(rows_in($restored, 'moved'), '{1,2,100,101}|{1,2,100,101}', 'replay changes the blocks that a copy reads before they are dropped');
	$restored->stop;
}

# A real copy, made while WAL has images, is followed by WAL that has none.
$primary->protect_by('full_pages');
$standby->set('pg_headway.torn_page_protection' => 'full_pages');
$standby->restartpoint_after($primary);
copy_origin($primary, $_) for qw(kept dropped);
$primary->protect_by('double_writes');
add($primary, $_, 100) for qw(kept dropped);
add($primary, 'origin', 3);
add($primary, 'dropped', 101);
$primary->query('DROP DATABASE dropped');
cut_standby();
is(rows_in($standby, 'kept'), '{1,2,100}|{1,2,100}', 'and when images stop just after a copy');

$standby->set('pg_headway.torn_page_protection' => 'double_writes');
$standby->promote;
add($primary, 'origin', -1);
$primary->stop;
copy_origin($standby, 'after_failover');
add($standby, 'after_failover', 100);
add($standby, 'origin', 4);
rewind($primary, $standby);
$primary->settle_disk;
$primary->start;
$standby->wait_for_catchup($primary);
is(rows_in($primary, 'after_failover'), '{1,2,3,100}|{1,2,3,100}', 'a rewound server replays a copy whose template is newer');

# Replay moves a directory that the rewind has removed, so this server loses that database, as on stock.
# That rewind goes back to the checkpoint of a backup, whose end core takes for that of the rewind.
$standby->query("SELECT pg_backup_start('common', true); SELECT pg_backup_stop(false); SELECT pg_switch_wal()");
$standby->wait_for_catchup($primary);
$primary->promote;
add($standby, 'origin', -2);
$standby->stop;
$primary->query('ALTER DATABASE kept SET TABLESPACE elsewhere');
add($primary, 'kept', 101);
rewind($standby, $primary);
$standby->settle_disk;
like($standby->log_of(sub { is($standby->refusal, '', 'a server that is rewound across a move opens') }),
	qr/database \d+ lacks pages/, 'and warns of the moved database');
$standby->restartpoint_after($primary);
$standby->restart;
add($primary, $_, 5) for qw(kept origin);
$primary->wait_for_catchup($standby);
is(rows_in($standby, 'origin'), '{1,2,3,4,5}|{1,2,3,4,5}', 'after a restart too, replay goes on for the other databases');

# The checkpoint after a promotion is spread, so these pages keep it from ending.
$primary->query('CREATE TABLE ballast AS SELECT generate_series(1, 20000)');
$primary->wait_for_catchup($standby);
$standby->promote;
$standby->stop('immediate');
$standby->set_standby_mode;
is($standby->refusal, '', 'and as a standby after a crash that follows its promotion') or die 'the standby is lost';
$standby->promote;
$standby->query('CHECKPOINT');
ok(!-e $standby->state_file('moved_databases'), 'the list ends with the first checkpoint after recovery');

done_testing();
