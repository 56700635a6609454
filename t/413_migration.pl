# A first copy and a long load fill their B-trees in key order, and survive what stock survives.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch(
	'subscriber', $publisher,
	'pg_headway.debug_force_apply_pool' => 'off',
	shared_buffers => '4MB',
	maintenance_work_mem => '1400kB',
	max_locks_per_transaction => 10,
	wal_retrieve_retry_interval => '100ms');
$publisher->query('CREATE PUBLICATION chosen FOR TABLE gate');
$subscriber->query('CREATE EXTENSION amcheck');
$subscriber->subscribe($publisher, 'chosen', with => 'synchronous_commit = on');

my $columns = '(id int NOT NULL, code text, serial int)';
my $count = 20_000;

sub rows
{
	my ($from, $to) = @_;
	return "SELECT i::bigint * 7919 % 1000003 * 104729 % 1000003, md5(i::text), i FROM generate_series($from, $to) i";
}

# Publishes a full table, and starts its copy into the subscriber's definition.
sub start_copy
{
	my ($name, $definition) = @_;
	$publisher->query("CREATE TABLE $name $columns; INSERT INTO $name " . rows(1, $count) . "; ALTER PUBLICATION chosen ADD TABLE $name");
	$subscriber->query("$definition; SELECT headway.reset_stats(); ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION");
	return;
}

sub ends_whole
{
	my ($name, $what) = @_;
	$subscriber->wait_until("SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
	$subscriber->catch_up;
	is($subscriber->contents($name), $publisher->contents($name), "$what: the rows are equal");
	is( $subscriber->error_of(
			"SELECT bt_index_parent_check(oid, true, false, true) FROM pg_class WHERE relkind = 'i' AND relam = 403 AND relname ~ '^$name'"),
		'',
		"$what: every B-tree has them all");
	return;
}

sub indexed
{
	my ($name) = @_;
	return "CREATE TABLE $name $columns; ALTER TABLE $name ADD PRIMARY KEY (id); CREATE INDEX ON $name (upper(code) DESC) INCLUDE (serial)";
}

start_copy('copied', indexed('copied') . '; CREATE INDEX ON copied (serial); CREATE INDEX ON copied USING hash (code)');
ends_whole('copied', 'a first copy');
is(int($subscriber->applied('sorted_index_entries') / $count), 2, 'the two B-trees with scattered keys were sorted, and no other index');
$subscriber->query('CREATE INDEX rebuilt ON copied (id)');
cmp_ok($subscriber->query("SELECT pg_relation_size('copied_pkey')::float / pg_relation_size('rebuilt')"), '<', 1.05, 'and are as small as new ones');
$subscriber->query('DROP INDEX rebuilt');

start_copy('tree',
	"CREATE TABLE tree (id int PRIMARY KEY, code text, serial int) PARTITION BY HASH (id);"
	  . join '', map { "CREATE TABLE tree_$_ PARTITION OF tree FOR VALUES WITH (MODULUS 3, REMAINDER $_);" } 0 .. 2);
ends_whole('tree', 'partitions');
is($subscriber->applied('sorted_index_entries'), $count, 'are sorted too');

start_copy('few', "CREATE TABLE few $columns; CREATE INDEX ON few ((id % 3)); CREATE INDEX ON few ((id % 3), serial); CREATE INDEX ON few ((id % 3), code)");
ends_whole('few', 'indexes that begin with one of a few values');
is(int($subscriber->applied('sorted_index_entries') / $count), 1, 'are sorted only if a later column is scattered');

$subscriber->query(
	q{CREATE FUNCTION follows(n int) RETURNS bool LANGUAGE plpgsql SET enable_seqscan = off AS
		'BEGIN RETURN n <> 5000 OR EXISTS (SELECT FROM public.checked WHERE code = md5(''1'')); END'});
start_copy('checked', "CREATE TABLE checked $columns; CREATE INDEX ON checked (code); ALTER TABLE checked ADD CHECK (public.follows(serial))");
ends_whole('checked', "a table whose check looks for an earlier row");
is($subscriber->applied('sorted_index_entries'), 0, 'is left to core');

my $key = $publisher->query('SELECT id FROM (' . rows(10_000, 10_000) . ') r (id)');
my $copy_waits = "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'";

# The copy waits at its last entry before the first row of "late", which it has not locked yet.
{
	my $last = $count - 1000;
	my $user = $subscriber->background_psql('postgres');
	$subscriber->query(
		qq{CREATE TABLE split $columns PARTITION BY RANGE (serial); CREATE TABLE late PARTITION OF split DEFAULT;
		CREATE TABLE split_early PARTITION OF split FOR VALUES FROM (1) TO ($last + 1);
		CREATE INDEX ON split_early (code) WHERE id > 0; CREATE UNIQUE INDEX ON split_early (serial);
		CREATE TABLE split_seen (hit bool); CREATE INDEX ON split_seen (hit);
		CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS 'BEGIN
			INSERT INTO public.split_seen SELECT EXISTS (SELECT FROM public.split_early WHERE code = md5(''1'') AND id > 0);
			RETURN NEW; EXCEPTION WHEN raise_exception THEN RETURN NEW; END'});
	$user->query_safe("BEGIN; INSERT INTO split VALUES (0, NULL, $last)");
	start_copy('split', 'SELECT');
	$subscriber->wait_until($copy_waits);
	$subscriber->query('CREATE TRIGGER look BEFORE INSERT ON late FOR EACH ROW EXECUTE FUNCTION look(); ALTER TABLE late ENABLE ALWAYS TRIGGER look');
	$user->quit;
	ends_whole('split', 'a trigger that an empty partition gets during the copy');
	is($subscriber->query('SELECT count(*) FROM split_seen WHERE hit'), 1000, 'finds the rows that came before');
	is($subscriber->applied('sorted_index_entries'), $last, 'whose entries had waited');
}

# The last rows are for a partition that is not plain.  So the fill comes within the copy, but after the publisher's last row.
{
	my ($first, $second) = map { $subscriber->background_psql('postgres') } 1, 2;
	$subscriber->query(
		qq{CREATE TABLE sent $columns PARTITION BY RANGE (serial); CREATE TABLE sent_late PARTITION OF sent DEFAULT;
		CREATE TABLE sent_early PARTITION OF sent FOR VALUES FROM (0) TO ($count); ALTER TABLE sent_late ADD CHECK (public.follows(serial));
		CREATE UNIQUE INDEX ON sent_early (id) WHERE id > 0; CREATE UNIQUE INDEX ON sent_early (serial)});
	$first->query_safe('BEGIN; INSERT INTO sent VALUES (0, NULL, 5000)');
	$publisher->set(idle_in_transaction_session_timeout => '2s');
	my $log = $subscriber->log_of(
		sub {
			start_copy('sent', 'SELECT');
			$subscriber->wait_until($copy_waits);
			$second->query_safe("BEGIN; INSERT INTO sent VALUES ($key, NULL, 0)");
			$first->quit;
			$publisher->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE state = 'idle in transaction'");
			$publisher->query('SELECT pg_sleep(2.5)');
			$second->quit;
			ends_whole('sent', 'a long fill within a copy');
		});
	unlike($log, qr/ERROR/, "is not ended by the publisher's idle_in_transaction_session_timeout");
	$publisher->set(idle_in_transaction_session_timeout => 0);
}

# Runs the code that starts a copy of "held".  Returns the session of a user who took one of its keys meanwhile, and holds the copy up.
sub hold_key
{
	my ($start) = @_;
	my ($first, $second) = map { $subscriber->background_psql('postgres') } 1, 2;
	$first->query_safe('BEGIN; INSERT INTO held VALUES (0, NULL, 5000)');
	$start->();
	$subscriber->wait_until($copy_waits);
	$second->query_safe("BEGIN; INSERT INTO held VALUES ($key)");
	$first->quit;
	$subscriber->wait_until(
		"SELECT phase, tuples_total FROM pg_stat_progress_create_index JOIN pg_stat_activity USING (pid)
		WHERE index_relid = 'held_key'::regclass AND wait_event = 'transactionid'",
		"building index: loading tuples in tree|$count");
	return $second;
}

sub hold_key_again
{
	$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
	$subscriber->restart;
	$subscriber->query('TRUNCATE held');
	return hold_key(sub { $subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE') });
}

{
	$subscriber->query("CREATE TABLE held $columns; CREATE UNIQUE INDEX held_key ON held (id) WHERE id > 0; CREATE UNIQUE INDEX ON held (serial)");
	my $user = hold_key(sub { $publisher->set(idle_in_transaction_session_timeout => '2s'); start_copy('held', 'SELECT') });
	pass('an operator sees the phase and its progress');
	is($subscriber->query("SET lock_timeout = '1s'; SELECT count(*) FROM held WHERE id = $key; VACUUM held"), 0, 'readers and VACUUM do not wait');

	$publisher->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND state_change < now() - interval '2.5s'");
	pass("the publisher's idle_in_transaction_session_timeout does not end the copy");
	$publisher->set(idle_in_transaction_session_timeout => 0);

	my $offset = -s $subscriber->logfile;
	$user->query_safe('COMMIT');
	$user->quit;
	$subscriber->wait_for_log(qr/duplicate key value violates unique constraint "held_key"\n.*Key \(id\)=\($key\) already exists.\n.*COPY held/, $offset);
	is($subscriber->query('SELECT count(*) FROM held'), 1, "a duplicate gives COPY's error, and leaves no row of the copy");

	$user = hold_key_again();
	$offset = -s $subscriber->logfile;
	$subscriber->query("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'transactionid'");
	$subscriber->wait_for_log(qr/canceling statement due to user request/, $offset);
	is($subscriber->query('SELECT count(*) FROM held'), 0, 'so does a cancel');

	my $last_user = hold_key_again();
	$user->{run}->kill_kill;
	$subscriber->power_cut(seed => 1);
	$last_user->{run}->kill_kill;
	$subscriber->start;
	ends_whole('held', 'after a duplicate, a cancel and a power cut');
}

{
	my $temporary = $subscriber->data_dir . '/base/pgsql_tmp';
	mkdir $temporary;
	chmod 0500, $temporary or die "could not chmod $temporary: $!";
	my $log = $subscriber->log_of(sub { start_copy('cramped', indexed('cramped')); ends_whole('cramped', 'with no temporary space') });
	is(scalar(() = $log =~ /ERROR: +could not create temporary file/g), 1, 'the first try names the cause, and the second needs none');
	chmod 0700, $temporary or die "could not chmod $temporary: $!";

	$subscriber->set(temp_file_limit => 0);
	$log = $subscriber->log_of(sub { start_copy('limited', indexed('limited')); ends_whole('limited', 'with temp_file_limit') });
	unlike($log, qr/ERROR/, 'no try fails');
	$subscriber->set(temp_file_limit => -1);
}

# A fill reads no input, and tcp_user_timeout or a proxy may end the connection for that.  Here a user makes the first fill slow.
{
	my ($first, $second) = map { $subscriber->background_psql('postgres') } 1, 2;
	my $take = sub { "BEGIN; INSERT INTO cut SELECT id FROM (" . rows($_[0], $_[0]) . ') r (id); SELECT pg_backend_pid()' };
	my $waits_for = sub { $subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_progress_copy WHERE $_[0] = ANY (pg_blocking_pids(pid))") };
	$subscriber->query("CREATE TABLE cut $columns; CREATE UNIQUE INDEX ON cut (id); INSERT INTO cut SELECT -generate_series(1, 40000); DELETE FROM cut");
	$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error)');
	my $pid = $first->query_safe($take->(1500));
	start_copy('cut', 'SELECT');
	$waits_for->($pid);
	$publisher->wait_until("SELECT count(pg_terminate_backend(pid, 60000)) = 1 FROM pg_stat_activity WHERE query ~ '^COPY' AND wait_event = 'ClientWrite'");
	$first->query_safe('ROLLBACK');
	$subscriber->wait_until('SELECT count(pid) = 0 FROM pg_stat_subscription');

	$first->query_safe($take->(1500));
	my $second_pid = $second->query_safe($take->(2100));
	$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error = false); ALTER SUBSCRIPTION subscriber ENABLE');
	$waits_for->($pid);
	$first->query_safe('SELECT pg_sleep(2)');
	$first->quit;
	$waits_for->($second_pid);
	is($subscriber->query('SELECT tuples_processed FROM pg_stat_progress_copy'), 2000, 'after a lost connection, a slow fill is followed by a shorter one');
	$second->quit;
	ends_whole('cut', 'with short fills');
}

# The copy waits for a lock while the backlog grows.
{
	my $user = $subscriber->background_psql('postgres');
	my $syncs = "SELECT sum(fsyncs) FROM pg_stat_io WHERE object = 'wal' AND backend_type = 'background worker'";
	$subscriber->query("CREATE TABLE behind $columns; CREATE UNIQUE INDEX ON behind (serial)");
	$user->query_safe('BEGIN; INSERT INTO behind VALUES (0, NULL, 1)');
	start_copy('behind', 'SELECT');
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'");
	$publisher->query($subscriber->each_of(1000, 'INSERT INTO behind VALUES (0, NULL, -i)'));
	$subscriber->catch_up;
	my $before = $subscriber->query($syncs);
	$user->quit;
	ends_whole('behind', 'the catch-up after a copy');
	is($subscriber->applied('fast_changes'), 1000, 'keeps its state for the table');
	cmp_ok($subscriber->statistics($syncs) - $before, '<', 200, 'and shares its flushes');
}

$publisher->set(logical_decoding_work_mem => '64MB');
$subscriber->query('SELECT headway.reset_stats()');
$publisher->query('ALTER TABLE copied ADD PRIMARY KEY (id); BEGIN; INSERT INTO copied ' . rows(20_001, 35_000) . '; UPDATE copied SET code = NULL WHERE serial > 34990; COMMIT');
ends_whole('copied', 'a long load, and updates of its last rows');
cmp_ok($subscriber->applied('sorted_index_entries'), '>', 15_000, 'its entries were sorted');

# Only the last rows of this load have their entries wait, and only their pages must be read.
{
	my $is_filling = "SELECT count(*) = 1 FROM pg_stat_progress_create_index WHERE index_relid = 'cold_id_idx'::regclass";
	my $reply = "SELECT reply_time FROM pg_stat_replication WHERE application_name = 'subscriber'";
	start_copy('cold', "CREATE TABLE cold $columns; CREATE INDEX ON cold (id) WITH (fillfactor = 10)");
	ends_whole('cold', 'a large index');
	$subscriber->query("SET client_min_messages = error; CREATE EXTENSION pg_buffercache; $is_filling; SELECT pg_buffercache_evict_relation('cold_id_idx')");
	$subscriber->set_disk(power_cuts => 1, read_ms => 100);
	$publisher->query('INSERT INTO cold SELECT 2000000 + i * 7919 % 101 FROM generate_series(1, 3100) i UNION ALL SELECT id FROM (' . rows(1, 700) . ') r (id)');
	$subscriber->wait_until($is_filling);
	for (1 .. 3)
	{
		my $before = $publisher->query($reply);
		$publisher->wait_until("SELECT ($reply) > '$before'");
	}
	is($subscriber->query($is_filling), 't', 'the publisher hears of a subscriber whose fill is slow');
	$subscriber->set_disk(power_cuts => 1);
	ends_whole('cold', 'after that fill');
}

{
	$subscriber->query('INSERT INTO copied ' . rows(45_000, 45_000) . '; INSERT INTO copied ' . rows(45_100, 45_110));
	like($subscriber->error_of('CREATE UNIQUE INDEX CONCURRENTLY unready ON copied ((id % 2))'), qr/could not create/, 'a failed build leaves an index that takes no entries');
	$subscriber->query('ALTER SUBSCRIPTION subscriber SET (disable_on_error); ALTER SUBSCRIPTION subscriber DISABLE');
	$subscriber->wait_until('SELECT count(pid) = 0 FROM pg_stat_subscription');
	$publisher->query('INSERT INTO copied ' . rows(35_001, 46_000));
	my $error = $subscriber->next_error;
	$subscriber->set('pg_headway.apply_workers' => 0);
	like($error, qr/conflict=insert_exists/, 'duplicates in a long load');
	is($error, $subscriber->next_error, "give core's error, for the first of them");
	$subscriber->set('pg_headway.apply_workers' => 4);
	$subscriber->query('DROP INDEX unready; DELETE FROM copied WHERE serial >= 45000; ALTER SUBSCRIPTION subscriber ENABLE');
	ends_whole('copied', 'once they are gone');
}

$publisher->set(logical_decoding_work_mem => '64kB');
{
	my $log = $subscriber->log_of(
		sub {
			$publisher->query(
				q{DO $$ BEGIN FOR i IN 1..2500 LOOP BEGIN
					BEGIN INSERT INTO tree VALUES (-2 * i); EXCEPTION WHEN unique_violation THEN END;
					INSERT INTO tree VALUES (-2 * i - 1); IF i % 100 = 0 THEN RAISE 'undone'; END IF;
				EXCEPTION WHEN raise_exception THEN END; END LOOP; END $$});
			ends_whole('tree', 'a streamed transaction with more savepoints than there are locks');
		});
	is(scalar(() = $log =~ /will write the rest of remote transaction/g), 1, 'its rest goes to a file');
	unlike($log, qr/out of shared memory/, 'and the lock table was never full');
}

{
	my $share = $subscriber->query(
		"SELECT 10 * (2 + sum(setting::int)) * 3 / 4 FROM pg_settings
		WHERE name IN ('max_connections', 'autovacuum_worker_slots', 'max_worker_processes', 'max_wal_senders', 'max_prepared_transactions')");
	my $savepoints = sub {
		"DO \$\$ BEGIN FOR i IN 1..$_[0] LOOP BEGIN INSERT INTO few VALUES (i); EXCEPTION WHEN raise_exception THEN END; END LOOP; END \$\$;
		INSERT INTO few SELECT 0, repeat('x', 1000) FROM generate_series(1, 200);";
	};
	my $in_file = qr/will write the rest of remote transaction/;
	my $large = $publisher->background_psql('postgres');
	$large->query_safe('BEGIN;' . $savepoints->($share - 5));
	my $log = $subscriber->log_of(sub { $publisher->query('BEGIN;' . $savepoints->(20) . 'COMMIT'); $subscriber->catch_up });
	like($log, $in_file, 'two such transactions share the lock table');
	$large->query_safe('COMMIT');
	ends_whole('few', 'both are applied');

	# After a new connection, a stock publisher would not report the rollback of so many rows.
	my $many = "INSERT INTO few SELECT -1 FROM generate_series(1, 6000);";
	my %endings = (
		'a rollback to before the file' => 'ROLLBACK TO early;' . $savepoints->(3) . 'COMMIT',
		'a rollback within the file' => 'ROLLBACK TO late;' . $savepoints->(3) . 'COMMIT',
		'a rollback of it all' => 'ROLLBACK',
		'apply_workers set to 0 meanwhile' => $savepoints->(3) . 'ROLLBACK TO late; COMMIT');
	for my $what (sort keys %endings)
	{
		$log = $subscriber->log_of(
			sub {
				$large->query_safe("BEGIN; INSERT INTO few VALUES (-2); SAVEPOINT early; $many");
				$subscriber->catch_up;
				$large->query_safe($savepoints->($share + 5) . 'SAVEPOINT late; TRUNCATE few;' . $savepoints->(20));
				$subscriber->catch_up;
				$subscriber->set('pg_headway.apply_workers' => 0) if $what =~ /apply_workers/;
				$large->query_safe($endings{$what});
				ends_whole('few', $what);
			});
		ok($log =~ $in_file && $log !~ /ERROR|replication apply worker .* has started/, 'with a file, and no restart');
	}

	$subscriber->set('pg_headway.apply_workers' => 4);
	$subscriber->set(temp_file_limit => '600kB');
	$log = $subscriber->log_of(
		sub {
			$large->query_safe('BEGIN;' . $savepoints->($share + 5));
			$large->query_safe("SAVEPOINT late; INSERT INTO few SELECT -3, repeat('x', 1000) FROM generate_series(1, 600)");
			$subscriber->catch_up;
			$large->query_safe('ROLLBACK TO late; COMMIT');
			ends_whole('few', 'a rest that is larger than temp_file_limit');
		});
	ok($log =~ /with all its savepoints/ && $log !~ /ERROR/, 'goes to the worker without an error');
	$subscriber->set(temp_file_limit => -1);

	$subscriber->inject_fault(path => 'base/pgsql_tmp/*', on => 'write', action => 'full', skip => 3);
	$log = $subscriber->log_of(
		sub {
			$large->query_safe('BEGIN;' . $savepoints->($share + 5) . 'SAVEPOINT late;' . $savepoints->(3));
			$subscriber->catch_up;
			$large->query_safe('ROLLBACK TO late; COMMIT');
			ends_whole('few', 'a rest that fills the disk');
		});
	ok($log =~ /with all its savepoints.*No space left/ && $log !~ /ERROR/, 'goes there too');
	$subscriber->clear_faults;

	my $directory = $subscriber->data_dir . '/base/pgsql_tmp';
	chmod 0500, $directory or die $!;
	$log = $subscriber->log_of(
		sub {
			$large->query_safe('BEGIN;' . $savepoints->($share + 5) . 'COMMIT');
			ends_whole('few', 'a rest for which no file can be created');
		});
	ok($log =~ /with all its savepoints: could not create/ && $log !~ /ERROR/, 'goes to the worker at once');
	chmod 0700, $directory or die $!;

	# The worker waits for a user at two rows.  Its queue holds 16 MB.
	my @users = map { $subscriber->background_psql('postgres') } 0, 1;
	my $sending = "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'LogicalApplySendData'";
	$subscriber->both('CREATE TABLE bulky (id int PRIMARY KEY, body text)');
	$publisher->query('ALTER PUBLICATION chosen ADD TABLE bulky');
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)');
	$users[$_]->query_safe("BEGIN; INSERT INTO bulky VALUES (1 + 10 * $_)") for 0, 1;
	$large->query_safe('BEGIN;' . $savepoints->($share + 5) . "INSERT INTO bulky SELECT i, repeat('x', 1000000) FROM generate_series(1, 30) i; COMMIT");
	$subscriber->wait_until($sending);
	my $before = $publisher->query('SELECT clock_timestamp() FROM pg_sleep(0.1)');
	$users[0]->quit;
	$publisher->wait_until("SELECT reply_time > '$before' FROM pg_stat_replication WHERE application_name = 'subscriber'");
	pass('the publisher hears of a subscriber that is applying the file');
	$users[1]->quit;
	ends_whole('bulky', 'after that file');
	$large->quit;
}

# A stock publisher streams nothing of a transaction that it knows to have aborted, except the rollback of its savepoints.
$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE');
$subscriber->wait_until('SELECT count(pid) = 0 FROM pg_stat_subscription');
$publisher->query('BEGIN; SAVEPOINT a; INSERT INTO few SELECT generate_series(1, 6000); ROLLBACK');
$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
ends_whole('few', 'a rollback in a transaction that was never streamed');

# Stock descends the index for each row of a backfill, which reads two of its pages, and then locks the row.
{
	my $index_reads = "SELECT pg_stat_get_blocks_fetched('backfilled_pkey'::regclass)";
	$subscriber->both(
		'CREATE TABLE backfilled (id int PRIMARY KEY, n int) WITH (fillfactor = 40); INSERT INTO backfilled SELECT generate_series(1, 5000), 0');
	$publisher->query('ALTER PUBLICATION chosen ADD TABLE backfilled');
	$subscriber->query('CREATE EXTENSION pg_walinspect; ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)');

	# Reading ahead would count as well.
	$subscriber->set(max_parallel_workers_per_gather => 16);
	my $before = $subscriber->statistics($index_reads);
	my $start = $subscriber->query('SELECT headway.reset_stats() \gset' . "\nSELECT pg_current_wal_flush_lsn()");
	$publisher->query('UPDATE backfilled SET n = 1');
	ends_whole('backfilled', 'a streamed update of a whole table');
	is($subscriber->query('SELECT serial_streamed, fast_changes FROM headway.apply'), '1|5000', 'keeps its state for the table');
	is( $subscriber->query(
			"SELECT count(*) FILTER (WHERE record_type = 'LOCK'), count(*) FILTER (WHERE record_type = 'HOT_UPDATE')
			FROM pg_get_wal_records_info('$start', pg_current_wal_flush_lsn()) WHERE resource_manager = 'Heap'"),
		'0|5000', 'locks no row beforehand');
	cmp_ok($subscriber->statistics($index_reads) - $before, '<', 1000, 'and finds most rows without the index');
}

{
	$subscriber->both('CREATE TABLE leftover (id int, n int); ALTER TABLE leftover REPLICA IDENTITY FULL; INSERT INTO leftover SELECT i / 2, 0 FROM generate_series(1, 20) i');
	like($subscriber->error_of('CREATE UNIQUE INDEX CONCURRENTLY ON leftover (id)'), qr/could not create/, "a table's only index is invalid");
	$publisher->query('ALTER PUBLICATION chosen ADD TABLE leftover');
	$subscriber->query('SELECT headway.reset_stats(); ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = false)');
	$subscriber->backlog('UPDATE leftover SET n = 1');
	$subscriber->catch_up;
	is($subscriber->query('SELECT sum(n), (SELECT hashed_lookups > 0 FROM headway.apply) FROM leftover'), '20|t', 'and every row is found without it');
}

done_testing();
