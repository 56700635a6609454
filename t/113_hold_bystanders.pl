# A synchronous subscriber beside held clients: they never block it for long, and
# those that only resemble what the quorum waits for are held.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary =
  Headway::EarlySender->launch('primary', 'pg_headway.hold_async_senders' => 'on', logical_decoding_work_mem => '64kB');
my $held = 'FROM headway.wal_senders JOIN pg_stat_replication USING (pid) WHERE waiting_for_quorum';

{
	my $twin = $primary->add_standby('twin');
	$twin->stop;
	my $backup = IPC::Run::start(
		[ qw(pg_basebackup -c fast -X none -r 32 -t blackhole -d), $primary->connstr . ' application_name=twin' ]);
	$primary->wait_until('SELECT count(*) FROM pg_stat_progress_basebackup', 1);
	$twin->start;
	$primary->wait_until('SELECT count(replay_lsn) FROM pg_stat_replication', 1);
	$primary->set(synchronous_standby_names => 'absent');
	$primary->query("SET synchronous_commit = local; INSERT INTO t VALUES ('local'); DELETE FROM t");
	$primary->wait_until("SELECT application_name $held", 'twin');
	pass('a standby is held though it connects during a base backup of its name');
	$backup->kill_kill;
	$twin->stop;
}

{
	# The reply is there before the walsender first asks how far it may decode.
	$primary->query("SELECT pg_create_logical_replication_slot('eager', 'test_decoding')");
	$primary->query("SELECT pg_logical_emit_message(false, '', 'withheld', true)");
	my ($user, $end) = split /\|/, $primary->query("SELECT current_user, pg_current_wal_flush_lsn() - '0/0'");
	my $message = sub { $_[0] . pack('N', length($_[1]) + 4) . $_[1] };
	my $client = $primary->raw_connect;
	$client->send($message->('', pack 'N(Z*)*', 3 << 16, user => $user, database => 'postgres', replication => 'database', '')
		  . $message->('Q', "START_REPLICATION SLOT eager LOGICAL 0/0\0")
		  . $message->('d', pack 'a(Q>)4C', 'r', ($end) x 3, 0, 0));
	$primary->wait_until("SELECT flush_lsn - '0/0' $held", $end);
	is($primary->query("SELECT confirmed_flush_lsn - '0/0' < $end FROM pg_replication_slots"),
		't', "a client's first reply does not move its slot past what is withheld");
	$client->close;
	$primary->set(synchronous_standby_names => '');
}

my $subscriber = Headway::Node->new('subscriber');
$subscriber->init;
$subscriber->configure(wal_retrieve_retry_interval => '100ms', wal_receiver_status_interval => '1s', max_logical_replication_workers => 8);
$subscriber->start;
$subscriber->query('CREATE TABLE t (what text); CREATE TABLE added (i int)');
$primary->query(
	"CREATE TABLE added (i int);
	CREATE PUBLICATION truncates FOR TABLE t WITH (publish = 'truncate');
	CREATE PUBLICATION inserts FOR TABLE t WITH (publish = 'insert')");
$primary->query("SELECT pg_create_logical_replication_slot('polled', 'test_decoding')");
$subscriber->subscribe($primary, 'truncates', name => 'sync');
$subscriber->subscribe($primary, 'inserts', name => 'async', with => 'streaming = parallel, copy_data = false');
$primary->set(synchronous_standby_names => 'sync');

{
	# Apply meets the TRUNCATE before it has acknowledged the commit that would free the table.
	my $writer = $primary->background_psql('postgres');
	$writer->query_safe('SET synchronous_commit = local');
	$writer->query_safe('BEGIN; INSERT INTO t SELECT generate_series(1, 3000)');
	$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$subscriber->wait_until("SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass", 1);
	my $log = $primary->log_of(
		sub {
			$writer->query_safe('TRUNCATE t; INSERT INTO t SELECT generate_series(1, 10); COMMIT');
			$primary->query("INSERT INTO t VALUES ('synchronous')");
		});
	$writer->quit;
	like($log, qr/giving way to the synchronous standbys/, "commits return though the quorum needs a held subscription's lock");
	$subscriber->wait_until('SELECT count(*) FROM t', 3011);
	pass('and that subscription gets every change');
}

my $quorum = $subscriber->query("SELECT pid FROM pg_stat_subscription WHERE subname = 'sync' AND worker_type = 'apply'");
kill 'STOP', $quorum;
$primary->query(
	'SET synchronous_commit = local; INSERT INTO added VALUES (1); ALTER PUBLICATION inserts ADD TABLE added');
$subscriber->query('ALTER SUBSCRIPTION async REFRESH PUBLICATION');
$primary->wait_until("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'HeadwayQuorumBeforeDecoding'", 1);
is($subscriber->query('TABLE added'), '', "another subscription's table synchronization is held");
like(
	$primary->error_of("SELECT pg_logical_slot_peek_changes('polled', NULL, NULL)"),
	qr/giving way to the synchronous standbys/,
	'an SQL function gives way too');
kill 'CONT', $quorum;
$subscriber->wait_until('TABLE added', 1);
pass('the table arrives when the quorum has moved');

{
	# An error would disable a subscription with disable_on_error, and with it the quorum.
	my $blocked = 'SELECT count(*) FROM pg_locks WHERE NOT granted';
	my ($starter, $locker) = map { $subscriber->background_psql('postgres') } 1, 2;
	$subscriber->query('CREATE TABLE own (i int)');
	$primary->query('CREATE TABLE own AS SELECT 1 AS i; ALTER PUBLICATION truncates ADD TABLE own');
	$starter->query_safe('BEGIN; LOCK own IN SHARE MODE');
	$subscriber->query('ALTER SUBSCRIPTION sync REFRESH PUBLICATION');
	$subscriber->wait_until($blocked, 1);
	$locker->query_safe('BEGIN; LOCK t');
	$primary->query('SET synchronous_commit = local; TRUNCATE t');
	$subscriber->wait_until($blocked, 2);
	$starter->quit;
	$subscriber->wait_until(
		"SELECT EXISTS (TABLE own) OR sync_error_count > 0 FROM pg_stat_subscription_stats WHERE subname = 'sync'");
	is($subscriber->query('TABLE own'), 1, "the candidate's own table is copied though its apply stands still");
	$locker->quit;
	$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
}

# Adds a table to the synchronous subscription.  Returns when its worker has copied it
# and waits for apply, which waits for a lock of the session that is returned.
sub add_table_behind_lock
{
	my ($table) = @_;
	my $blocked = 'SELECT count(*) FROM pg_locks WHERE NOT granted';
	my ($key, $locker) = map { $subscriber->background_psql('postgres') } 1, 2;
	$subscriber->query("CREATE TABLE $table (i int PRIMARY KEY)");
	$key->query_safe("BEGIN; INSERT INTO $table VALUES (1)");
	$primary->query("CREATE TABLE $table AS SELECT 1 AS i; ALTER PUBLICATION truncates ADD TABLE $table");
	$subscriber->query('ALTER SUBSCRIPTION sync REFRESH PUBLICATION');
	$subscriber->wait_until($blocked, 1);
	$locker->query_safe('BEGIN; LOCK t');
	$primary->query('SET synchronous_commit = local; TRUNCATE t');
	$subscriber->wait_until($blocked, 2);
	$key->quit;
	$subscriber->wait_until("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'LogicalSyncStateChange'", 1);
	return $locker;
}

# As wal_sender_timeout does, since apply sends nothing while it waits.
sub disconnect_quorum
{
	$primary->query("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication WHERE application_name = 'sync'");
	return;
}

sub quorum_returns
{
	my ($table, $name) = @_;
	$subscriber->wait_until("SELECT srsubstate FROM pg_subscription_rel WHERE srrelid = '$table'::regclass", 'r');
	$primary->query("INSERT INTO t VALUES ('synchronous')");
	is($subscriber->query("TABLE $table"), 1, $name);
	return;
}

{
	my $locker = add_table_behind_lock('orphaned');
	disconnect_quorum();
	$locker->quit;
	quorum_returns('orphaned', 'a candidate that loses its connection is not left waiting for its table synchronization');
}

$primary->set(synchronous_standby_names => '');
$subscriber->query($_) for 'DROP SUBSCRIPTION async', 'ALTER SUBSCRIPTION sync DISABLE';
$primary->wait_until('SELECT NOT bool_or(active) FROM pg_replication_slots');
$subscriber->wait_until('ALTER SUBSCRIPTION sync SET (failover = true)', '');
$subscriber->query('ALTER SUBSCRIPTION sync ENABLE');
$primary->query("SELECT pg_create_physical_replication_slot('spare', true)");
my $spare = $primary->add_standby('spare', primary_slot_name => 'spare');
$primary->set(synchronous_standby_names => 'sync', synchronized_standby_slots => 'spare');
{
	my $locker = add_table_behind_lock('with_failover');
	$spare->stop;
	$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$locker->quit;
	$primary->wait_until("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'WaitForStandbyConfirmation'", 2);
	disconnect_quorum();

	# A reply meanwhile must change nothing.
	my $gone = $primary->query('SELECT now()');
	$primary->wait_until("SELECT reply_time > '$gone' FROM pg_stat_replication WHERE application_name ~ '_sync_'");
	$spare->start;
	quorum_returns('with_failover', 'nor is that left waiting for the standby of its failover slot');
}

{
	# The quorum has had only a standby.  The other subscription comes first, and takes both workers.
	$primary->set(synchronous_standby_names => '', synchronized_standby_slots => '');
	$subscriber->query('ALTER SUBSCRIPTION sync DISABLE');
	$subscriber->query("CREATE SUBSCRIPTION first CONNECTION '"
		  . $primary->connstr
		  . " dbname=postgres application_name=named' PUBLICATION inserts WITH (enabled = false)");
	$subscriber->configure(max_logical_replication_workers => 2, wal_retrieve_retry_interval => '1s');
	$subscriber->restart;
	$primary->set(synchronous_standby_names => 'spare');
	$primary->restart;
	$primary->query("INSERT INTO t VALUES ('synchronous')");
	$spare->stop('immediate');
	$primary->set(synchronous_standby_names => 'sync');
	$subscriber->query('ALTER SUBSCRIPTION first ENABLE');
	$primary->wait_until("SELECT count(*) $held", 2);
	$subscriber->query('ALTER SUBSCRIPTION sync ENABLE');
	$primary->query("INSERT INTO t VALUES ('synchronous')");
	pass('table synchronization does not keep the last worker from a new member of the quorum');
}

{
	# As a subscriber before PostgreSQL 14 names it.  It may be the candidate's until it names its publications.
	my $name = 'old_20000_sync_20001';
	my $copy = sub {
		my $publication = shift;
		my (undef, $rows, $error) = $primary->psql(
			'postgres', "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ;
			CREATE_REPLICATION_SLOT $name TEMPORARY LOGICAL pgoutput USE_SNAPSHOT \\g /dev/null
			SELECT FROM pg_publication WHERE pubname IN ( '$publication' );
			COPY added TO STDOUT",
			connstr => $primary->connstr('postgres') . " application_name=$name",
			replication => 'database',
			timeout => $PostgreSQL::Test::Utils::timeout_default);
		$primary->wait_until('SELECT count(*) FROM pg_replication_slots WHERE temporary', 0);
		return $rows . $error;
	};
	$subscriber->configure(max_logical_replication_workers => 3);
	$subscriber->restart;
	$subscriber->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
	$primary->wait_until("SELECT count(*) = 2 AND bool_and(state = 'streaming') FROM pg_stat_replication");
	$primary->query("INSERT INTO t VALUES ('synchronous')");
	$primary->set(synchronous_standby_names => 'ANY 2 (sync, absent)');
	$primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	is($copy->('truncates'), 1, "an old subscriber's table synchronization is known by its name");
	like($copy->('inserts'), qr/\A[^\n]*giving way/, 'one that is held before it copies gives way like any other');

	my $writer = $primary->background_psql('postgres');
	$writer->query_safe("BEGIN; INSERT INTO t VALUES ('open')");
	like($copy->('inserts'), qr/giving way/, 'its next try does not wait for transactions, which may wait for the quorum');
	$writer->quit;
}
$subscriber->stop('immediate');

$primary->configure(max_wal_senders => 1);
$primary->restart;
my (undef, undef, $refusal) = $primary->psql(
	'postgres', 'CREATE_REPLICATION_SLOT late LOGICAL pgoutput',
	replication => 'database',
	timeout => $PostgreSQL::Test::Utils::timeout_default);
like($refusal, qr/no free walsender/, 'a client that makes a slot does not keep the last walsender from an absent quorum');

done_testing();
