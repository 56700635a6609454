# preserve_commit_order = off: each transaction is still applied exactly once.
use strict;
use warnings FATAL => 'all';

use Headway::Releases;
use Headway::Subscriber;
use Headway::Wait;
use IO::Socket::INET;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, 'pg_headway.preserve_commit_order' => 'off');

# Without a key, a second application would go unnoticed by all but the count.
$subscriber->both('CREATE TABLE log (what text); CREATE TABLE u (id int PRIMARY KEY, code int UNIQUE)');
$subscriber->join_publisher;

sub markers
{
	my @markers = glob $subscriber->state_file('apply_gaps_*');
	return scalar @markers;
}

sub make_gap
{
	my ($ahead) = @_;
	$subscriber->set('pg_headway.preserve_commit_order' => 'off');
	$subscriber->prime;
	$publisher->query("TRUNCATE log; INSERT INTO log VALUES ('first')");
	$subscriber->catch_up;
	$subscriber->hold_at_gate("INSERT INTO log VALUES ('behind')");
	my $gap_end = $publisher->lsn('flush');
	$publisher->query($ahead // "INSERT INTO log VALUES ('ahead')");
	$subscriber->wait_until('SELECT batches_out_of_order = 1 FROM headway.apply');
	return $gap_end;
}

sub crash
{
	$subscriber->query('CHECKPOINT');
	$subscriber->power_cut;
	$subscriber->open_gate;
	return;
}

# Runs a statement that writes to the records, which SQL otherwise cannot.
sub as_table
{
	my ($sql) = @_;
	my $kind = "UPDATE pg_class SET relkind = '%s', relreplident = 'f' WHERE oid = 'headway.applied_ahead'::regclass;";
	my $rule = "UPDATE pg_class SET relhasrules = %s WHERE oid = 'headway.applied_ahead'::regclass;";
	$subscriber->query(sprintf($kind . $rule, 'r', 'false') . "$sql;" . sprintf($kind . $rule, 'm', 'true'));
	return;
}

sub ends_equal
{
	my ($what) = @_;
	$subscriber->catch_up;
	is($subscriber->contents('log'), $publisher->contents('log'), $what);
	return;
}

my $gap_end = make_gap();
is($subscriber->query("SELECT string_agg(what, ' ' ORDER BY what) FROM log"), 'ahead first', 'a transaction commits ahead of an older one');
is($subscriber->query("SELECT remote_lsn < '$gap_end' FROM pg_replication_origin_status"), 't', 'the origin stays behind the gap');
is($publisher->query("SELECT flush_lsn < '$gap_end' FROM pg_stat_replication"), 't', 'and so does the feedback');
like($subscriber->error_of('DROP EXTENSION pg_headway'), qr/applies transactions out of order.*HINT/s, 'its record cannot be dropped');
$subscriber->open_gate;
ends_equal('the gap closes');
$subscriber->wait_until('SELECT count(*) = 0 FROM headway.applied_ahead');

{
	# The last of the transactions finds no row, so its commit leaves the origin alone.
	$subscriber->backlog("INSERT INTO u VALUES (-1, -1)");
	make_gap();
	$subscriber->query('DELETE FROM u');
	my $ahead_end = $subscriber->query('SELECT max(end_lsn) FROM headway.applied_ahead');
	$publisher->query('DELETE FROM u');
	$subscriber->wait_for_turn_waiters(1);
	my $leader = $subscriber->query('SELECT pid FROM pg_stat_subscription');
	kill 'STOP', $leader;
	$subscriber->open_gate;
	$subscriber->wait_until("SELECT bool_and(state = 'idle') FROM headway.apply_workers");
	kill 'CONT', $leader;
	$subscriber->catch_up;
	is($subscriber->query("SELECT remote_lsn >= '$ahead_end' FROM pg_replication_origin_status"), 't', 'the origin passes all that committed ahead');
}

make_gap();
crash();
$subscriber->configure(shared_preload_libraries => '');
like($subscriber->refusal, qr/only pg_headway can recover/, 'with a gap, the server needs the library');
$subscriber->configure(shared_preload_libraries => 'pg_headway', 'pg_headway.apply_workers' => 0, 'pg_headway.preserve_commit_order' => 'on');
$subscriber->start;
ends_equal('after a crash the record is honoured, whatever the settings');
wait_for('the marker to go', sub { !markers() });
$subscriber->set('pg_headway.apply_workers' => 4);

make_gap();
crash();
$subscriber->configure(max_logical_replication_workers => 0);
$subscriber->start;
$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
$subscriber->configure(max_logical_replication_workers => 4);
$subscriber->restart;
{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; LOCK log');
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->wait_until('SELECT count(*) = 1 FROM pg_locks WHERE NOT granted');
	like($subscriber->status_detail, qr/^f\|.*until it has passed the transactions that were applied out of order/, 'until then, the status says why apply is as on stock');
	$user->quit;
}
$subscriber->catch_up;
wait_for('the marker to go', sub { !markers() });

{
	# The delete finds no row, so its commit leaves the origin alone.  Nor does the publisher hear of it.
	$subscriber->both('CREATE TABLE keyed (id int PRIMARY KEY)');
	$publisher->query('INSERT INTO keyed VALUES (1)');
	$subscriber->catch_up;
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)');
	$subscriber->set('pg_headway.preserve_commit_order' => 'off');
	$subscriber->prime;
	$subscriber->set(wal_receiver_status_interval => 0);
	my $offset = -s $subscriber->logfile;
	$publisher->query('DELETE FROM keyed');
	$subscriber->wait_for_log(qr/conflict=delete_missing/, $offset);
	$subscriber->hold_at_gate('SELECT');
	$publisher->query('INSERT INTO keyed VALUES (1)');
	$subscriber->wait_until('SELECT count(*) = 1 FROM keyed');
	crash();
	$subscriber->start;
	$subscriber->set(wal_receiver_status_interval => '10s');
	$subscriber->catch_up;
	is($subscriber->query('TABLE keyed'), 1, 'a transaction that wrote nothing is not applied again after a later one that went ahead');
	wait_for('the marker to go', sub { !markers() });
}

{
	make_gap();
	$subscriber->backup('in_gap');
	my $restored = Headway::Node->new('restored');
	$restored->init_from_backup($subscriber, 'in_gap');
	$restored->configure(max_logical_replication_workers => 0);
	$restored->start;
	like($restored->error_of('DROP EXTENSION pg_headway'), qr/applies transactions out of order/, 'a backup, which has no marker, keeps its records too');
	like($restored->error_of("BEGIN; $_; ROLLBACK"), qr/applies transactions out of order/, "and refuses $_")
		for 'ALTER TABLE headway.applied_ahead RENAME TO other', 'ALTER TABLE headway.applied_ahead SET SCHEMA public',
		'ALTER EXTENSION pg_headway DROP MATERIALIZED VIEW headway.applied_ahead';

	my $silent = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 1) or die "could not listen: $!";
	$restored->query("ALTER SUBSCRIPTION subscriber CONNECTION 'host=127.0.0.1 port=" . $silent->sockport . "'");
	$restored->configure(max_logical_replication_workers => 4);
	$restored->restart;
	$restored->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'LibpqwalreceiverConnect'");
	like($restored->error_of('DROP EXTENSION pg_headway'), qr/applies transactions out of order/, 'also while its leader waits for a connection');
	$restored->stop;
	$subscriber->open_gate;
	$subscriber->catch_up;
}

make_gap();
$subscriber->query('CREATE ROLE upkeep IN ROLE pg_maintain, pg_monitor');
$subscriber->query("SET ROLE upkeep; REFRESH MATERIALIZED VIEW headway.applied_ahead $_") for '', 'WITH NO DATA';
$subscriber->query('DO $$ BEGIN REFRESH MATERIALIZED VIEW headway.applied_ahead; END $$; VACUUM FULL headway.applied_ahead');
crash();
$subscriber->start;
ends_equal('maintenance leaves the records alone');

# A restored or promoted publisher can have other transactions at the same positions.
for my $difference ('commit_time', 'publisher')
{
	make_gap();
	crash();
	$subscriber->configure(max_logical_replication_workers => 0);
	$subscriber->start;
	as_table("UPDATE headway.applied_ahead SET $difference = $difference + " . ($difference eq 'publisher' ? 1 : "'1 ms'"));
	$subscriber->query("DELETE FROM log WHERE what = 'ahead'");
	$subscriber->configure(max_logical_replication_workers => 4);
	$subscriber->restart;
	ends_equal("a record with another $difference makes no transaction be skipped");
	wait_for('the marker to go', sub { !markers() });
}

{
	# The state in which version 0.1.0 leaves a gap: three columns, and a range for a batch.
	make_gap();
	crash();
	$subscriber->configure(max_logical_replication_workers => 0);
	$subscriber->start;
	my $record = $subscriber->query('SELECT format($$%s::oid, %L::pg_lsn, %L::pg_lsn$$, subid, first_commit_lsn - 1, end_lsn) FROM headway.applied_ahead
		ORDER BY end_lsn DESC LIMIT 1');
	$subscriber->query(
		"UPDATE pg_class SET relname = 'unguarded' WHERE oid = 'headway.applied_ahead'::regclass; DROP EXTENSION pg_headway;" . install_release_sql('0.1.0'));
	as_table("INSERT INTO headway.applied_ahead VALUES ($record)");
	$subscriber->query('ALTER EXTENSION pg_headway UPDATE');
	$subscriber->configure(max_logical_replication_workers => 4);
	$subscriber->restart;
	ends_equal('a record of 0.1.0 still counts after the update');
}

# The second time, the publisher would stream the transaction that is ahead.
$publisher->set(logical_decoding_work_mem => '64MB');
make_gap("INSERT INTO log SELECT md5(i::text) FROM generate_series(1, 2000) i");
$publisher->set(logical_decoding_work_mem => '64kB');
crash();
my $offset = -s $subscriber->logfile;
$subscriber->start;
$subscriber->wait_for_log(qr/will restart to resume streaming/, $offset);
ends_equal('also for a transaction that would now be streamed');

# A stock publisher may omit the rollback of a savepoint that was written before the position at which a stream starts.
for my $shift ('0 ms', '1 ms')
{
	make_gap();
	crash();
	my $large = $publisher->background_psql('postgres');
	my $rows = "INSERT INTO log SELECT 'undone' FROM generate_series(1, %d);";
	$large->query_safe(sprintf "BEGIN; INSERT INTO log VALUES ('kept'); SAVEPOINT a; $rows SAVEPOINT b; $rows", 10000, 3000);
	my $written = $publisher->query("SELECT pg_logical_emit_message(false, '', '', true)");

	$subscriber->configure(max_logical_replication_workers => 0);
	$subscriber->start;
	as_table("UPDATE headway.applied_ahead SET commit_time = commit_time + '$shift'");
	$subscriber->query("DELETE FROM log WHERE what = 'ahead'") if $shift ne '0 ms';
	$subscriber->query("ALTER SUBSCRIPTION subscriber $_") for 'DISABLE', 'SET (synchronous_commit = on)';
	$subscriber->configure(max_logical_replication_workers => 4);
	$subscriber->restart;

	# The leader finds a keepalive from beyond the savepoint right behind the gap.
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; LOCK log');
	$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
	$publisher->wait_until(
		"SELECT sent_lsn >= '$written' AND wait_event = 'WalSenderWaitForWal' FROM pg_stat_replication JOIN pg_stat_activity USING (pid)");
	$offset = -s $subscriber->logfile;
	$user->quit;
	$subscriber->wait_for_log(qr/will restart to resume streaming.*has started/s, $offset);
	$large->query_safe(sprintf $rows, 3000);
	$subscriber->catch_up;
	$large->query_safe('ROLLBACK TO a; COMMIT');
	$large->quit;
	ends_equal("that restart loses no rollback of a savepoint, with a record that is $shift off");
	$subscriber->backlog(sub { $subscriber->query('ALTER SUBSCRIPTION subscriber SET (synchronous_commit = off)') });
}

$subscriber->prime;
$subscriber->hold_at_gate('SELECT');
is($subscriber->query("SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), 't', 'a worker can be terminated within a row');
$subscriber->open_gate;
$subscriber->catch_up;

make_gap();
$subscriber->stop;
$subscriber->open_gate;
is(markers(), 0, 'a clean stop closes the gap');
$subscriber->use_stock(1);
$subscriber->start;
ends_equal('so that stock can go on');
$subscriber->stop;
$subscriber->use_stock(0);
$subscriber->start;

$subscriber->prime;
$publisher->query('INSERT INTO u VALUES (0, 0)');
$subscriber->catch_up;
$subscriber->hold_at_gate('INSERT INTO u VALUES (1, 1); DELETE FROM u WHERE id = 1');
$publisher->query('INSERT INTO u VALUES (2, 1)');
$subscriber->wait_for_turn_waiters(1);
$subscriber->open_gate;
$subscriber->catch_up;
is($subscriber->contents('u'), $publisher->contents('u'), 'a table with another unique index keeps its order');

$publisher->query('CREATE TABLE tree (id int)');
$subscriber->query(
	q{CREATE TABLE tree (id int, seen int) PARTITION BY RANGE (id);
	CREATE TABLE branch PARTITION OF tree DEFAULT PARTITION BY RANGE (id);
	CREATE TABLE leaf PARTITION OF branch DEFAULT;
	CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS
		$$BEGIN NEW.seen = (SELECT count(*) FROM public.log WHERE what = 'later'); RETURN NEW; END$$;
	CREATE TRIGGER look BEFORE INSERT ON leaf FOR EACH ROW EXECUTE FUNCTION look();
	ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)});
$publisher->query('INSERT INTO tree VALUES (0)');
$subscriber->catch_up;
$subscriber->query('ALTER TABLE leaf ENABLE REPLICA TRIGGER look');
$subscriber->hold_at_gate('INSERT INTO tree VALUES (1)');
$publisher->query("INSERT INTO log VALUES ('later')");
$subscriber->wait_until('SELECT serial_barrier + batches_out_of_order > 0 FROM headway.apply');
$subscriber->open_gate;
$subscriber->catch_up;
is($subscriber->query('SELECT seen FROM tree WHERE id = 1'), 0, "a partition's trigger sees no later transaction");

$subscriber->query("ALTER SUBSCRIPTION subscriber SET (synchronous_commit = 'on')");
$subscriber->close_gate('SELECT');
$subscriber->set(synchronous_standby_names => 'absent');
$subscriber->wait_until("SELECT detail LIKE '%keeps the commit order, because its commits wait for synchronous standbys%' FROM headway.status WHERE feature = 'parallel_apply'");
$subscriber->set(synchronous_standby_names => '');
$subscriber->open_gate;
$subscriber->query("ALTER SUBSCRIPTION subscriber SET (synchronous_commit = 'off')");

# With two_phase on, the transaction that went ahead would come again as a PREPARE, which no record names.
$subscriber->backlog(sub { $subscriber->query('ALTER SUBSCRIPTION subscriber SET (streaming = off)') });
make_gap("BEGIN; INSERT INTO log VALUES ('ahead'); PREPARE TRANSACTION 'ahead'; COMMIT PREPARED 'ahead'");
crash();
$subscriber->configure(max_logical_replication_workers => 0);
$subscriber->start;
$subscriber->query("ALTER SUBSCRIPTION subscriber $_") for 'DISABLE', 'SET (two_phase = on)', 'ENABLE';
$subscriber->configure(max_logical_replication_workers => 4);
$subscriber->restart;
ends_equal('two_phase can be turned on while a gap is open');
$publisher->query("BEGIN; INSERT INTO log VALUES ('prepared'); PREPARE TRANSACTION 'later'");
$subscriber->wait_until('SELECT count(*) = 1 FROM pg_prepared_xacts');
$publisher->query("COMMIT PREPARED 'later'");
ends_equal('and takes effect once that has closed');

$subscriber->set('pg_headway.preserve_commit_order' => 'on');
$subscriber->prime;
wait_for('the marker to go', sub { !markers() });
{
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; DROP EXTENSION pg_headway');
	$subscriber->set('pg_headway.preserve_commit_order' => 'off');
	$subscriber->close_gate('SELECT');
	$user->query_safe('COMMIT');
	$user->quit;
	is(markers(), 0, 'a pool that starts during DROP EXTENSION leaves no marker without its table');
	$subscriber->open_gate;
	$subscriber->backlog('SELECT');
}
$publisher->query("INSERT INTO log VALUES ('no extension')");
ends_equal('without the extension it still applies');
$subscriber->close_gate('SELECT');
$subscriber->create_extension;
like($subscriber->status_detail, qr/^t\|.*keeps the commit order. Run CREATE EXTENSION/, 'in order, and says why');
$subscriber->open_gate;
$subscriber->wait_until('SELECT workers = 0 FROM headway.apply');

{
	make_gap();
	my $standby = $subscriber->new_standby('standby');
	$standby->configure(max_logical_replication_workers => 0);
	$standby->start;
	crash();
	$subscriber->set_standby_mode;
	$subscriber->start;
	$subscriber->wait_for_catchup($standby, 'replay', $subscriber->lsn('replay'));
	$standby->promote;
	$subscriber->stop;
	is(markers(), 1, 'a crashed subscriber that starts as a standby keeps its marker');

	$subscriber->enable_streaming($standby);
	$subscriber->start;
	$standby->wait_for_catchup($subscriber);
	$subscriber->stop;
	is(markers(), 0, 'until it has followed another server');
	$standby->stop;
	$subscriber->start;
	$subscriber->promote;
	ends_equal('promoted again, it goes by its records');
	$subscriber->wait_until('SELECT count(*) = 0 FROM headway.applied_ahead');
	$subscriber->restart;
}

make_gap();
crash();
$subscriber->configure(max_logical_replication_workers => 0);
$subscriber->start;
$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');

# As a crash just after the commit of another subscription's DROP leaves it.
my ($marker) = glob $subscriber->state_file('apply_gaps_*');
my $orphan = $subscriber->state_file('apply_gaps_99999.required');
link $marker, $_ or die "could not link $marker: $!" for $orphan, "$marker.bak";
$subscriber->configure(max_logical_replication_workers => 4);
$subscriber->restart;
$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'LogicalLauncherMain'");
is_deeply([ glob $subscriber->state_file('apply_gaps_*') ], [ $marker, "$marker.bak" ], 'a start removes only a marker without a subscription');
unlink "$marker.bak";

my $wal_writer = $subscriber->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
kill 'STOP', $wal_writer;
is( $subscriber->query(
		'SET synchronous_commit = off; SELECT pg_current_wal_insert_lsn() AS before \gset
		DROP SUBSCRIPTION subscriber; SELECT pg_current_wal_flush_lsn() > :\'before\''),
	't',
	'DROP SUBSCRIPTION is on disk at once');
kill 'CONT', $wal_writer;
is(markers() . $subscriber->query('SELECT count(*) FROM headway.applied_ahead'), '00', 'DROP SUBSCRIPTION removes the marker and the records');

done_testing();
