# Migrations: first copies, the catch-up after them, and large changes, all from a stock publisher.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use Time::HiRes qw(time);

my $columns = '(id uuid, number int, name text, token uuid)';
my $four_indexes = 'ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t (number); CREATE INDEX ON t (name); CREATE INDEX ON t (token)';
my $plain_table = 'CREATE TABLE t (id int PRIMARY KEY, number int, name text)';
my $all_ready = "(SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel)";

sub random_rows ($count)
{
	return "INSERT INTO t SELECT gen_random_uuid(), random(1, 1000000), md5(g::text), gen_random_uuid() FROM generate_series(1, $count) g";
}

sub numbered_rows ($first, $last)
{
	return "INSERT INTO t SELECT g, 0, md5(g::text) FROM generate_series($first, $last) g";
}

sub in_transactions ($count, $statements)
{
	return "SET synchronous_commit = off; DO \$\$ BEGIN FOR i IN 1..$count LOOP $statements; COMMIT; END LOOP; END \$\$; RESET synchronous_commit";
}

# The servers have their defaults, but for these settings.
sub stock_and_subscriber ($run, $published, %settings)
{
	my @nodes = $run->@{qw(publisher subscriber)} = ($run->node('publisher', stock => 1), $run->node('subscriber'));
	for my $node (@nodes)
	{
		$node->init(allows_streaming => 'logical', extra => ['--encoding=UTF8']);
		$node->configure(
			shared_buffers => '512MB',
			max_wal_size => '4GB',
			autovacuum => 'off',
			$node == $nodes[1] ? %settings : (listen_addresses => '127.0.0.1'));
		$node->start;
	}
	$run->{publisher}->set_disk();
	$run->{publisher}->query("$published; CREATE TABLE done (id int); VACUUM FREEZE; CREATE PUBLICATION everything FOR ALL TABLES");
	$run->{subscriber}->create_extension;
	return;
}

# Gives the subscriber its tables anew.
sub prepare ($run, $variant, $definitions)
{
	my $subscriber = $run->{subscriber};
	$subscriber->set('pg_headway.apply_workers' => $variant eq 'on' ? 4 : 0);
	$subscriber->set_disk();
	$subscriber->query(
		"SET client_min_messages = warning; DROP SUBSCRIPTION IF EXISTS subscriber; DROP SCHEMA public CASCADE; CREATE SCHEMA public;
		CREATE TABLE done (id int); $definitions; VACUUM FREEZE; CHECKPOINT; SELECT headway.reset_stats()");
	$subscriber->set_disk($run->disk->%*);
	return;
}

sub subscription ($run, $options = 'enabled')
{
	my $connection = $run->{publisher}->connstr('postgres') =~ s/'/''/gr;
	return "SET client_min_messages = warning; CREATE SUBSCRIPTION subscriber CONNECTION '$connection host=127.0.0.1' PUBLICATION everything WITH ($options)";
}

sub waiting_for ($condition)
{
	return "DO \$\$ BEGIN WHILE ($condition) IS NOT TRUE LOOP COMMIT; PERFORM pg_sleep(0.01); END LOOP; END \$\$";
}

# Returns the figures for statements that end when the subscriber has applied that many rows.
sub timed ($run, $variant, $rows, $counter, $statements)
{
	my $subscriber = $run->{subscriber};
	my $result = $run->timed($rows, sub { $subscriber->query($statements) });
	$subscriber->set_disk();
	expect_equal("$counter were counted", $subscriber->counter('apply', $counter) > 0, !!($variant eq 'on')) if $counter;
	return { %$result, 'rows a second' => $result->{TPS} };
}

sub table_is_equal ($run)
{
	$run->{publisher}->wait_for_catchup('subscriber');
	expect_equal('the subscriber', map { $run->{$_}->contents('t') } qw(subscriber publisher));
	return;
}

# A worker reports its counts when it exits.
sub reads_index_pages ($run, $pages)
{
	$run->{subscriber}->wait_until("SELECT sum(idx_blks_read) >= $pages FROM pg_statio_user_indexes");
	return;
}

sub migration_workload ($name, $title, $target, %parts)
{
	return workload(
		name => $name,
		title => $title,
		disk => { sync_ms => 1 },
		metrics => [ 'rows a second', 'seconds' ],
		variants => [qw(off on)],
		targets => [ { variant => 'on', over => 'off', at_least => $target } ],
		check => \&table_is_equal,
		%parts);
}

sub copy_workload ($name, $title, $target, %options)
{
	my $rows = $options{rows};
	return migration_workload(
		$name,
		"a first copy: $title",
		$target,
		disk => $options{disk} // { sync_ms => 1 },
		setup => sub ($run) {
			stock_and_subscriber($run, $options{published} // "CREATE TABLE t $columns; " . random_rows($rows), ($options{settings} // {})->%*);
		},
		measure => sub ($run, $variant) {
			prepare($run, $variant, $options{local} // "CREATE TABLE t $columns; $four_indexes");
			my $result = timed($run, $variant, $rows, 'sorted_index_entries', subscription($run) . ';' . waiting_for($all_ready));
			reads_index_pages($run, $rows / 2) if $options{disk} && $variant eq 'off';
			return $result;
		});
}

copy_workload('copy', '1,000,000 rows, four indexes on random keys', 2.5, rows => 1_000_000);
copy_workload(
	'copy_uncached', '200,000 such rows, 16 MB of buffers for 36 MB of indexes, 0.1 ms a read', 5,
	rows => 200_000,
	settings => { shared_buffers => '16MB' },
	disk => { sync_ms => 1, read_ms => 0.1 });
copy_workload('copy_small', '10,000 such rows', 0.97, rows => 10_000);
copy_workload(
	'copy_in_order', '1,000,000 rows in the order of their one key', 0.97,
	rows => 1_000_000,
	published => "$plain_table; " . numbered_rows(1, 1_000_000),
	local => $plain_table);
copy_workload(
	'copy_few_values', '1,000,000 rows with an index on a column of three values', 0.97,
	rows => 1_000_000,
	published => "$plain_table; INSERT INTO t SELECT g, 0, 'state ' || random(1, 3) FROM generate_series(1, 1000000) g",
	local => "$plain_table; CREATE INDEX ON t (name)");
copy_workload(
	'copy_collated', '300,000 rows with an index on URLs, in an ICU collation', 0.97,
	rows => 300_000,
	published => "$plain_table; INSERT INTO t SELECT g, 0, 'https://example.org/a/' || md5(g::text) FROM generate_series(1, 300000) g",
	local => qq{$plain_table; CREATE INDEX ON t (name COLLATE "en-US-x-icu")});
{
	my $tables = "$plain_table; " . in_transactions(999, "EXECUTE format('CREATE TABLE t%s (LIKE t INCLUDING ALL)', i)");
	copy_workload(
		'copy_tiny_tables', '1,000 tables of 10 rows', 0.97,
		rows => 10_000,
		settings => { max_locks_per_transaction => 256 },
		published => "$tables; " . numbered_rows(1, 10) . ';' . in_transactions(999, "EXECUTE format('INSERT INTO t%s TABLE t', i)"),
		local => $tables);
}

# The same backlog is applied to the same tables each time.
sub changes_workload ($name, $title, $target, %options)
{
	return migration_workload(
		$name, $title, $target,
		setup => sub ($run) {
			stock_and_subscriber($run, $options{tables});
			$run->{publisher}->query("SELECT pg_create_logical_replication_slot('start', 'pgoutput'); $options{load}; INSERT INTO done VALUES (1)");
		},
		measure => sub ($run, $variant) {
			prepare($run, $variant, $options{local} // $options{tables});
			$run->{publisher}->query("SELECT pg_copy_logical_replication_slot('start', 'subscriber')");
			$run->{subscriber}->query(subscription($run, 'enabled = off, copy_data = off, create_slot = off'));

			# The launcher starts a worker at most once in this time.
			$run->{subscriber}->set(wal_retrieve_retry_interval => '10ms');
			return timed($run, $variant, $options{rows}, $options{counter} // 'fast_changes',
				'ALTER SUBSCRIPTION subscriber ENABLE;' . waiting_for('EXISTS (SELECT FROM done)'));
		});
}

{
	my $partitioned = "$plain_table PARTITION BY HASH (id);"
	  . join('', map { "CREATE TABLE t$_ PARTITION OF t FOR VALUES WITH (MODULUS 32, REMAINDER $_);" } 0 .. 31);
	my %tables = (tables => "$plain_table; " . numbered_rows(1, 100_000), local => $partitioned . numbered_rows(1, 100_000));
	changes_workload(
		'partitions_load', '32 partitions on the subscriber: inserts of 50,000 rows', 2, %tables,
		rows => 300_000,
		load => in_transactions(6, numbered_rows('i * 100000 + 1', 'i * 100000 + 50000')));
	changes_workload(
		'partitions_small', '32 partitions on the subscriber: transactions of two rows', 1.5, %tables,
		rows => 100_000,
		load => in_transactions(50_000, "UPDATE t SET number = i WHERE id = 1 + abs(hashint4(i)) % 100000; INSERT INTO t VALUES (-i, i, 'x')"));
}
for my $case ([ 'keyless', 100_000, 1000, 10 ], [ 'keyless_small', 100, 20_000, 0.97 ])
{
	my ($name, $rows, $updates, $target) = @$case;
	changes_workload(
		$name, "$updates updates of one row each, in a table of $rows without an index", $target,
		tables => 'CREATE TABLE t (id int, number int, name text); ALTER TABLE t REPLICA IDENTITY FULL; ' . numbered_rows(1, $rows),
		rows => $updates,
		counter => 'hashed_lookups',
		load => 'CREATE INDEX ON t (id); ' . in_transactions($updates, "UPDATE t SET number = i WHERE id = 1 + abs(hashint4(i)) % $rows"));
}
changes_workload(
	'whole_update', 'one UPDATE of 1,000,000 rows', 1.5,
	tables => "$plain_table; " . numbered_rows(1, 1_000_000),
	rows => 1_000_000,
	load => 'UPDATE t SET number = 1');

migration_workload(
	'catch_up',
	'the catch-up after a copy: 3,000 transactions, durable commits',
	10,
	setup => sub ($run) { stock_and_subscriber($run, $plain_table) },
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		prepare($run, $variant, $plain_table);
		$publisher->query('TRUNCATE t; INSERT INTO t VALUES (0)');

		# The copy waits for this row while the backlog grows.
		my $user = $subscriber->background_psql('postgres');
		$user->query_safe('BEGIN; INSERT INTO t VALUES (0)');
		$subscriber->query(subscription($run, 'synchronous_commit = on'));
		$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'transactionid'");
		$publisher->query(in_transactions(3000, 'INSERT INTO t VALUES (i)') . '; INSERT INTO done VALUES (1)');
		$publisher->wait_for_catchup('subscriber');
		$user->quit;
		return timed($run, $variant, 3000, 'fast_changes', waiting_for('EXISTS (SELECT FROM t WHERE id = 3000)'));
	});

migration_workload(
	'whole',
	'a whole migration: 1,000,000 rows with four indexes, under 500 writes a second, from CREATE SUBSCRIPTION to caught up',
	2,
	setup => sub ($run) {
		stock_and_subscriber($run, "CREATE TABLE t $columns; " . random_rows(1_000_000) . '; ALTER TABLE t ADD PRIMARY KEY (id)');
		$run->{script} = $run->{publisher}->basedir . '/write.sql';
		PostgreSQL::Test::Utils::append_to_file($run->{script},
			'WITH new AS (' . random_rows(1) . ') UPDATE t SET number = 0 WHERE id = (SELECT id FROM t WHERE id > (SELECT gen_random_uuid()) ORDER BY id LIMIT 1);');
	},
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		prepare($run, $variant, "CREATE TABLE t $columns; $four_indexes");
		my $writers = IPC::Run::start([ qw(pgbench --no-vacuum --rate=500 --time=3600 --file), $run->{script}, $publisher->connstr('postgres') ], '>&' => \my $report);
		my $start = time;
		$subscriber->query(subscription($run) . ';' . waiting_for($all_ready));
		$publisher->query("INSERT INTO done VALUES (" . ++$run->{round} . ')');
		$subscriber->query(waiting_for("EXISTS (SELECT FROM done WHERE id = $run->{round})"));
		my $seconds = time - $start;
		$writers->kill_kill;
		expect_equal('entries were sorted', $subscriber->counter('apply', 'sorted_index_entries') > 0, !!($variant eq 'on'));
		return { 'rows a second' => 1_000_000 / $seconds, seconds => $seconds };
	});

workload(
	name => 'memory',
	title => 'peak private memory of a first copy with four indexes, with maintenance_work_mem at 64 MB',
	disk => 'real',
	rounds => 1,
	no_gains => 1,
	metrics => ['worker MB'],
	variants => [ '10,000 rows', '1,000,000 rows', '10,000,000 rows' ],
	setup => sub ($run) {
		$run->@{qw(publisher subscriber)} = map { $run->node($_, stock => $_ eq 'publisher') } qw(publisher subscriber);
		for my $node ($run->@{qw(publisher subscriber)})
		{
			$node->init(allows_streaming => 'logical');
			$node->configure(max_wal_size => '4GB', listen_addresses => '127.0.0.1', 'pg_headway.apply_workers' => 4);
			$node->start;
			$node->query("CREATE TABLE t $columns");
		}
		$run->{publisher}->query('CREATE PUBLICATION everything FOR ALL TABLES');
		$run->{subscriber}->query($four_indexes);
	},
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		my $peak = 0;
		$publisher->query('TRUNCATE t; ' . random_rows($variant =~ tr/0-9//cdr));
		$subscriber->query('TRUNCATE t; ' . subscription($run));
		while (my $state = $subscriber->query("SELECT (SELECT max(pid) FROM pg_stat_subscription WHERE relid IS NOT NULL), 1 WHERE NOT $all_ready"))
		{
			my ($pid) = $state =~ /^(\d+)/ or next;
			my ($kilobytes) = (eval { PostgreSQL::Test::Utils::slurp_file("/proc/$pid/status") } // '') =~ /^RssAnon:\s*(\d+)/m;
			$peak = $kilobytes if ($kilobytes // 0) > $peak;
		}
		expect_equal('the rows', map { $_->query('SELECT count(*) FROM t') } $subscriber, $publisher);
		$subscriber->query('SET client_min_messages = warning; DROP SUBSCRIPTION subscriber');
		return { 'worker MB' => $peak / 1024 };
	});

1;
