# A standby starts only if pg_control agrees with its files and its log.  It must,
# even on a server that began as a crashed primary, with no true minRecoveryPoint.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', shared_buffers => '32MB', wal_keep_size => '1GB');
$primary->query('CREATE EXTENSION pageinspect; CREATE TABLE t AS SELECT 0 AS version; CREATE TABLE dropped AS TABLE t; CHECKPOINT');

# Replay of this writes a file, where it can be held.
my $milestone = 'REINDEX INDEX pg_class_oid_index';

sub start_until_milestone
{
	my ($node) = @_;
	$node->inject_fault(path => 'base/*/pg_filenode.map*', on => 'write', action => 'stall');
	$node->start_in_background->finish;
	$node->wait_for_fault;
	return;
}

$primary->query("UPDATE t SET version = 1; SELECT pg_switch_wal(); $milestone");
$primary->stop('immediate');
$primary->backup_fs_cold('snapshot');
$primary->start;

my $standby = Headway::DoubleWriter->new('standby', disk => { power_cuts => 1 });
$standby->init_from_backup($primary, 'snapshot');
follow($standby, $primary);

{
	# The new segment makes the checkpointer look at minRecoveryPoint before there is one.
	$standby->configure(min_wal_size => '32MB', max_wal_size => '32MB', log_min_messages => 'debug2');
	start_until_milestone($standby);
	$standby->wait_for_log(qr/skipping restartpoint/);
	$standby->clear_faults;
	$standby->wait_for_log(qr/ready to accept read-only connections/);
	$standby->_update_pid(1);
	$standby->set(max_wal_size => '1GB', log_min_messages => 'warning');

	$primary->query('CHECKPOINT; UPDATE t SET version = 2');
	my $written = $primary->query("SELECT lsn FROM page_header(get_raw_page('t', 0))");
	$standby->restartpoint_after($primary, checkpoint => 0);
	is($standby->query("SELECT min_recovery_end_lsn >= '$written' FROM pg_control_recovery()"),
		't', 'a restartpoint raises minRecoveryPoint to the pages that it writes');
	$standby->power_cut;
	is($standby->refusal, '', 'so the standby starts after a cut') or die 'the server is lost';
	is($standby->query('TABLE t'), 2, 'with the newest row');
}

{
	$standby->set('pg_headway.torn_page_protection' => 'full_pages');
	$primary->protect_by('full_pages');
	$standby->restartpoint_after($primary);
	ok(!-e $standby->marker, 'with images, the standby has no log');

	# No page is dirty, so the restartpoint's only write of pg_control is its last.
	$primary->query('CHECKPOINT');
	$primary->wait_for_catchup($standby);
	$standby->write_out;
	$standby->inject_fault(path => 'global/pg_control', on => 'write', action => 'stall');
	my $restartpoint = $standby->in_background('CHECKPOINT');
	$standby->wait_for_fault;
	$primary->protect_by('double_writes');
	$primary->query('SELECT pg_switch_wal()');
	wait_for('the start of the log',
		sub { -e $standby->marker || $standby->query("SELECT wait_event FROM pg_stat_activity WHERE backend_type = 'startup'") eq 'ControlFile' });
	$standby->power_cut(loss => 0);
	$restartpoint->finish;
	is($standby->refusal, '', 'it starts after a cut that came as the log began and a restartpoint ended') or die 'the server is lost';
	$standby->set('pg_headway.torn_page_protection' => 'double_writes');
}

{
	# Until its first checkpoint ends, a primary keeps the point of its promotion.
	$standby->restartpoint_after($primary);
	$primary->stop('immediate');
	$standby->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	$standby->promote;
	$standby->query("$milestone; UPDATE dropped SET version = 1; DROP TABLE dropped; UPDATE t SET version = 3");
	$standby->power_cut(loss => 0);

	my $offset = -s $standby->logfile;
	start_until_milestone($standby);
	system_or_bail(qw(pg_ctl stop -W -m fast -D), $standby->data_dir);
	$standby->wait_for_log(qr/received fast shutdown request/, $offset);
	$standby->clear_faults;
	$standby->wait_for_log(qr/database system is shut down/, $offset);

	$standby->set_standby_mode;
	is($standby->refusal, '', 'a promoted server whose crash recovery was stopped starts as a standby') or die 'the server is lost';
	is($standby->query('TABLE t'), 3, 'and opens only at the end of its WAL');
}

done_testing();
