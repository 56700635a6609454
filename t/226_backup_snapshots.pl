# pg_backup_start() on a standby lets replay pass its snapshot, which then gives no wrong answer.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', max_standby_streaming_delay => -1, max_prepared_transactions => 1);
$primary->query(
	"CREATE TABLE t AS SELECT generate_series(1, 1000) AS i;
	CREATE FUNCTION row_count() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END';
	SELECT lo_from_bytea(7000, 'bytes')");

# An old transaction in another database holds every snapshot's xmin still, and keeps no row of this one.
$primary->safe_psql('template1', "BEGIN; CREATE TABLE other (); PREPARE TRANSACTION 'old'");
my $standby = $primary->new_standby('standby');
$standby->start;
$primary->wait_for_catchup($standby);

# Has replay wait to remove all the rows that the session can see, once $sql has taken a snapshot.
sub session_in_conflict
{
	my ($sql) = @_;
	$primary->wait_for_catchup($standby);
	my $session = $standby->background_psql('postgres', on_error_stop => 0);
	$session->query_until(qr/sent/, "\\echo sent\n$sql\n");
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_xmin IS NOT NULL AND pid <> pg_backend_pid()
		AND (state = 'idle in transaction' OR wait_event = 'advisory')");
	$primary->query('UPDATE t SET i = i + 1; VACUUM (TRUNCATE off) t; CREATE TABLE later (); DROP TABLE later');
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryConflictSnapshot'");
	return $session;
}

my $start = "pg_backup_start('b', true)";
my $refused = qr/cannot read with a snapshot from before/;

{
	# The call waits for as long as the primary cannot run a checkpoint.
	$primary->wait_until('SHOW full_page_writes', 'off');
	$standby->set(max_standby_streaming_delay => 0);
	$primary->wait_for_catchup($standby);
	my $checkpointer = $primary->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'");
	kill 'STOP', $checkpointer;
	my $session = $standby->background_psql('postgres', on_error_stop => 0);
	$session->query_until(qr/sent/, "\\echo sent\nBEGIN; SELECT row_count(); SELECT $start;\n");
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'HeadwayBackupImages'");
	$primary->query('ALTER TABLE t ADD j int');
	$session->query('ROLLBACK');
	like($session->{stderr}, qr/conflict with recovery.*relation lock/s, "replay can cancel a call whose transaction holds a table's lock");
	$session->quit;
	kill 'CONT', $checkpointer;
	$standby->set(max_standby_streaming_delay => -1);
}

for my $case ([ 'true', qr/^$/, 'the call gets past a conflict with its own snapshot' ],
	[ 'row_count()', $refused, 'a later function of its statement cannot read with that' ],
	[ 'lo_get(7000)', $refused, 'not even a large object' ],
	[ 'pg_current_snapshot()', $refused, 'nor show the snapshot' ],
	[ 'pg_export_snapshot()', $refused, 'nor export it' ])
{
	my ($column, $errors, $name) = @$case;
	my $gate = $standby->background_psql('postgres');
	$gate->query_safe('SELECT pg_advisory_lock(1)');
	my $session = session_in_conflict("SELECT $column FROM (SELECT pg_advisory_xact_lock(1), $start OFFSET 0) started;");
	$gate->quit;
	$session->query('SELECT');
	like($session->{stderr}, $errors, $name);
	$session->quit;
}

{
	my $session = session_in_conflict('BEGIN; DECLARE counting CURSOR FOR SELECT row_count();');
	$session->query_safe("SELECT $start");
	is($session->query_safe('SELECT row_count()'), 1000, 'the next statement reads with a snapshot of its own');
	$session->query('FETCH counting');
	like($session->{stderr}, $refused, 'an earlier cursor cannot');
	$session->quit;
}

# With images on, the backup starts though replay is held up.
$primary->protect_by('full_pages');
$standby->restartpoint_after($primary);
{
	my $session = session_in_conflict('BEGIN; SELECT pg_export_snapshot() AS exported \gset');
	$session->query_safe("SELECT $start");
	my $exported = $session->query_safe('\echo :exported');
	is($standby->query("BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '$exported'; SELECT row_count()"),
		1000, 'an exported snapshot keeps its rows');
	$session->quit;
}

done_testing();
