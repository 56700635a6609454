# pg_backup_start() on a standby lets replay pass its snapshot, which then gives no wrong answer.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', max_standby_streaming_delay => -1, max_prepared_transactions => 2,
	allow_in_place_tablespaces => 'on');
$primary->query(
	"CREATE TABLE t AS SELECT generate_series(1, 1000) AS i;
	CREATE FUNCTION row_count() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END';
	SELECT lo_from_bytea(7000, 'bytes');
	CREATE DATABASE dropped;
	CREATE TABLESPACE dropped LOCATION '';
	CREATE TABLE parent (i int) PARTITION BY LIST (i);
	CREATE TABLE half_detached PARTITION OF parent DEFAULT;
	UPDATE pg_inherits SET inhdetachpending = true;
	CREATE FUNCTION parent_count() RETURNS bigint STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM parent); END'");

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

$standby->set(max_standby_streaming_delay => 0);
for my $case (
	[ "a table's lock", 'SELECT row_count()', 'ALTER TABLE t ADD j int', qr/relation lock/ ],
	[ "a database's lock", "SELECT pg_get_object_address('database', '{dropped}', '{}')", 'DROP DATABASE dropped', qr/relation lock/ ],
	[   'a temporary file',
		"SET work_mem = 64; SET temp_tablespaces = dropped; DECLARE c CURSOR FOR SELECT * FROM generate_series(1, 100000); MOVE c",
		'DROP TABLESPACE dropped', qr/tablespace/ ])
{
	my ($what, $hold, $conflict, $reason) = @$case;
	$primary->wait_until('SHOW full_page_writes', 'off');
	$primary->wait_for_catchup($standby);

	# Replay comes to the conflict when the call is already waiting.
	my $startup = $standby->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'");
	my $session = $standby->background_psql('postgres', on_error_stop => 0);
	kill 'STOP', $startup;
	$primary->query($conflict);
	$session->query_until(qr/sent/, "\\echo sent\nBEGIN; $hold; SELECT $start;\n");
	$standby->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'HeadwayBackupImages'");
	kill 'CONT', $startup;
	$session->query('ROLLBACK');
	like($session->{stderr}, qr/conflict with recovery.*$reason/s, "replay can cancel a call whose transaction holds $what");
	$session->quit;
}
$standby->set(max_standby_streaming_delay => -1);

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

# The planner asks the snapshot about a partition that is being detached, and many subtransactions send it to pg_subtrans.
$primary->query('BEGIN;' . 'SAVEPOINT s; INSERT INTO t VALUES (0);' x 200 . "PREPARE TRANSACTION 'overflowed'");
$primary->wait_for_catchup($standby);
like($standby->error_of("SELECT parent_count() FROM $start"), $refused, 'an overflowed snapshot is refused without a scan');
$primary->query("ROLLBACK PREPARED 'overflowed'");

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
