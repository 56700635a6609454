# Apply: draining backlogs of several kinds, a synchronous subscriber, and memory.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use List::Util qw(max);

# Each schema has its tables, and a procedure load(n) that commits n transactions.
my %schemas = (
	small => [
		[qw(accounts history)],
		q{CREATE TABLE accounts AS SELECT id, 0 AS balance, ''::char(84) AS filler FROM generate_series(1, 200000) id;
		ALTER TABLE accounts ADD PRIMARY KEY (id);
		CREATE TABLE history (account int, change int)},
		q{a = random(1, 200000); UPDATE accounts SET balance = balance + i WHERE id = a; INSERT INTO history VALUES (a, i)} ],

	# Every transaction touches one of 40 hot rows; every other one orders 10 items.
	orders => [
		[qw(district customer item order_line)],
		q{CREATE TABLE district AS SELECT id, 0 AS next_order, 0::numeric(14, 2) AS takings FROM generate_series(1, 40) id;
		CREATE TABLE customer AS SELECT id, 0::numeric(12, 2) AS balance, repeat(md5(id::text), 8) AS notes FROM generate_series(1, 50000) id;
		CREATE TABLE item AS SELECT id, 100 AS quantity, repeat(md5(id::text), 8) AS notes FROM generate_series(1, 200000) id;
		CREATE TABLE order_line (district int, number int, line int, item int, PRIMARY KEY (district, number, line));
		ALTER TABLE district ADD PRIMARY KEY (id); ALTER TABLE customer ADD PRIMARY KEY (id); ALTER TABLE item ADD PRIMARY KEY (id)},
		q{a = random(1, 40);
		UPDATE district SET next_order = next_order + 1, takings = takings + 5 WHERE id = a RETURNING next_order INTO b;
		FOR line IN 1..10 * (i % 2) LOOP
			c = random(1, 200000);
			UPDATE item SET quantity = quantity - 1 WHERE id = c;
			INSERT INTO order_line VALUES (a, b, line, c);
		END LOOP;
		c = random(1, 50000);
		UPDATE customer SET balance = balance - 5 WHERE id = c} ],
	bulk => [
		['loaded'],
		'CREATE TABLE loaded (id int PRIMARY KEY, number int, filler text)',
		q{a = (SELECT coalesce(max(id), 0) FROM loaded);
		INSERT INTO loaded SELECT a + g, g, md5(g::text) FROM generate_series(1, 100000) g} ],
	documents => [
		['document'],
		'CREATE TABLE document (id int PRIMARY KEY, body text)',
		q{IF i = 1 THEN TRUNCATE document; END IF;
		INSERT INTO document SELECT i, string_agg('word' || abs(hashint4(i * 64 + g)) % 5000, ' ') FROM generate_series(1, 60) g} ],

	# Each round fills the table anew, and then updates its rows in order.
	backfill => [
		['account'],
		'CREATE TABLE account (id int PRIMARY KEY, email text UNIQUE, state int)',
		q{IF i = 1 THEN TRUNCATE account; INSERT INTO account SELECT g, md5(g::text), 0 FROM generate_series(1, n) g; END IF;
		UPDATE account SET state = 1 WHERE id = i} ],
	counters => [
		['counter'],
		'CREATE TABLE counter AS SELECT id, 0 AS hits FROM generate_series(1, 4) id; ALTER TABLE counter ADD PRIMARY KEY (id)',
		'UPDATE counter SET hits = hits + 1' ]);

# "off" is stock apply, and "on" is 4 workers in commit order.  Both are behind a
# publisher that batches its output.  The other names say what differs from that.
sub choose ($run, $variant, $commits)
{
	my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
	my $on = $variant !~ /^off/;
	$publisher->wait_for_catchup('subscriber');
	$subscriber->query("ALTER SUBSCRIPTION subscriber DISABLE; ALTER SUBSCRIPTION subscriber SET (synchronous_commit = $commits)");
	$publisher->wait_until('SELECT NOT active FROM pg_replication_slots');
	$publisher->set('pg_headway.batch_decoded_output' => $variant =~ /stock publisher/ ? 'off' : 'on');
	$subscriber->set(
		'pg_headway.apply_workers' => $on ? 4 : 0,
		'pg_headway.apply_batch_size' => $variant =~ /unmerged/ ? 1 : 64,
		'pg_headway.preserve_commit_order' => $variant =~ /out of order/ ? 'off' : 'on',
		'pg_headway.debug_force_apply_pool' => $variant =~ /forced/ ? 'on' : 'off',

		# A pool leaves a parallel query its slots.
		map { $_ => $variant =~ /inline alone/ ? 16 : 2 } qw(max_parallel_workers max_parallel_workers_per_gather));
	$subscriber->query('SELECT headway.reset_stats(); SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');
	$subscriber->query("SELECT pg_create_logical_replication_slot('downstream', 'pgoutput')") if $variant =~ /logical slot/;
	return;
}

sub new_pair ($run, $schema, %settings)
{
	my ($tables, $definitions, $transaction) = $schemas{$schema}->@*;
	my ($publisher, $subscriber) = my @nodes = $run->@{qw(publisher subscriber)} = map { $run->node($_) } qw(publisher subscriber);
	for my $node (@nodes)
	{
		$node->init(allows_streaming => 'logical');
		$node->configure(
			shared_buffers => '512MB',
			max_wal_size => '4GB',
			checkpoint_timeout => '1h',
			full_page_writes => 'off',
			autovacuum => 'off',
			max_worker_processes => 16,
			$node == $subscriber ? %settings : (listen_addresses => '127.0.0.1'));
		$node->start;
		$node->set_disk() if ref $run->disk;
		$node->query("$definitions; VACUUM FREEZE");
	}
	$run->{tables} = $tables;

	# The subscriber's own default notes when it got there.
	$publisher->query(
		"CREATE TABLE stamps (what text); CREATE PUBLICATION everything FOR ALL TABLES;
		CREATE PROCEDURE load(n int) LANGUAGE plpgsql AS
			\$\$ DECLARE a int; b int; c int; BEGIN FOR i IN 1..n LOOP $transaction; COMMIT; END LOOP; END \$\$");
	$subscriber->query('CREATE EXTENSION pg_headway; CREATE TABLE stamps (what text, at timestamptz DEFAULT clock_timestamp())');
	$subscriber->subscribe($publisher, 'everything', tcp => 1, with => 'copy_data = off');
	$_->set_disk($run->disk->%*) for ref $run->disk ? @nodes : ();
	return;
}

# Proves that the feature ran, or did not, and returns how much of the work workers had a part in.
sub how_applied ($run, $variant)
{
	my ($inline, $pooled, $read_ahead) =
	  map { $run->{subscriber}->counter('apply', $_) } qw(inline_transactions parallel_transactions read_ahead_changes);
	expect_equal('the feature ran', $inline + $pooled > 0, !!($variant !~ /^off/));
	return $inline + $pooled ? ('% pooled' => 100 * $pooled / ($inline + $pooled), 'changes read ahead' => $read_ahead) : ();
}

# Returns the seconds that the subscriber takes over what the statements did, and both servers' CPU time.
sub drain ($run, $variant, $commits, $sql)
{
	my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
	my $round = ++$run->{round};
	choose($run, $variant, $commits);
	$publisher->query("SET synchronous_commit = off; INSERT INTO stamps VALUES ('start $round'); $sql;
		RESET synchronous_commit; INSERT INTO stamps VALUES ('end $round')");
	my $cpu_before = $run->cpu_seconds;
	my $seconds = $subscriber->query(
		"ALTER SUBSCRIPTION subscriber ENABLE;
		DO \$\$ BEGIN WHILE NOT EXISTS (SELECT FROM stamps WHERE what = 'end $round') LOOP
			COMMIT; PERFORM pg_sleep(0.05);
		END LOOP; END \$\$;
		SELECT extract(epoch FROM max(at) - min(at)) FROM stamps WHERE what LIKE '% $round'");
	return ($seconds, $run->cpu_seconds - $cpu_before);
}

sub tables_agree ($run)
{
	$run->{publisher}->wait_for_catchup('subscriber');
	$run->{subscriber}->set_disk() if ref $run->disk;
	expect_equal('the subscriber', map { $run->{$_}->contents($run->{tables}->@*) } qw(subscriber publisher));
	return;
}

sub over_stock ($variant, $ratio)
{
	return { variant => $variant, over => 'off', at_least => $ratio };
}

sub backlog_workload ($name, $title, $target, %options)
{
	my %more = ($options{more} // {})->%*;
	return workload(
		name => $name,
		title => "draining a backlog: $title",
		disk => $options{disk} // { sync_ms => 1 },
		demo => $options{demo},
		metrics => [ 'TPS', 'WAL bytes each', $options{refills} ? 'table MB' : (), '% pooled', 'changes read ahead' ],
		variants => [ 'off', 'on', 'off, stock publisher', 'on, stock publisher', sort keys %more ],
		targets => [
			over_stock('on', $target),
			{ variant => 'on, stock publisher', over => 'off, stock publisher', at_least => $options{stock_publisher} // 0.97 },
			map({ over_stock($_, $more{$_}) } sort keys %more),
			map { +{ variant => 'on', over => 'off', metric => $_, at_most => 1.1 } } 'WAL bytes each', $options{refills} ? 'table MB' : ()
		],
		setup => sub ($run) {
			new_pair($run, $options{schema}, ($options{settings} // {})->%*);
			$run->{subscriber}->query($options{local}) if $options{local};
		},
		measure => sub ($run, $variant) {
			my $subscriber = $run->{subscriber};
			my $transactions = $variant =~ /^off/ && $options{few} || $options{transactions};
			my $start = $subscriber->lsn('insert');
			my ($seconds, $cpu) = drain($run, $variant, $options{commits} // 'off', "CALL load($transactions)");
			return {
				TPS => $transactions / $seconds,
				transactions => $transactions,
				cpu_seconds => $cpu,
				'WAL bytes each' => $subscriber->query("SELECT pg_current_wal_insert_lsn() - '$start'") / $transactions,
				$options{refills} ? ('table MB' => $subscriber->query("SELECT pg_total_relation_size('$run->{tables}[0]')") / 2**20) : (),
				how_applied($run, $variant)
			};
		},
		check => \&tables_agree);
}

backlog_workload(
	'small', 'small transactions, default commits', 2,
	schema => 'small',
	transactions => 30_000,
	more => { 'on, inline alone' => 2, 'on, unmerged' => 1.25, 'on, logical slot' => 1.25 });
backlog_workload(
	'orders', 'order entry, cached', 1.5,
	schema => 'orders',
	transactions => 5000,
	more => { 'on, inline alone' => 1.5, 'on, unmerged' => 0.97 });
backlog_workload(
	'costly_rows', 'documents with a GIN index', 1.4,
	schema => 'documents',
	transactions => 30_000,
	refills => 1,
	stock_publisher => 1.4,
	more => { 'on, inline alone' => 0.97 },
	local => "CREATE INDEX ON document USING gin (to_tsvector('english', body))");
backlog_workload('backfill', 'updates of one row each, in key order', 0.97, schema => 'backfill', transactions => 30_000, refills => 1);
backlog_workload(
	'orders_uncached', 'order entry, 0.5 ms a read', 3,
	schema => 'orders',
	transactions => 1500,
	few => 400,
	settings => { shared_buffers => '16MB' },
	disk => { sync_ms => 1, read_ms => 0.5 });
backlog_workload('bulk', 'inserts of 100,000 rows', 2, schema => 'bulk', transactions => 2);
backlog_workload('hot_rows', 'four counters that every transaction updates', 0.97, schema => 'counters', transactions => 15_000);
backlog_workload(
	'commit_timestamps', 'small transactions, with track_commit_timestamp', 0.97,
	schema => 'small',
	transactions => 30_000,
	settings => { track_commit_timestamp => 'on' });
backlog_workload(
	'slow_rows', 'small transactions whose check waits 1 ms', 2,
	schema => 'small',
	transactions => 1500,
	few => 500,
	local => "ALTER TABLE history ADD CHECK (pg_catalog.pg_sleep(0.001)::text = '')");
backlog_workload(
	'uneven_rows', 'small transactions, of which one in 100 waits 20 ms', 0.97,
	schema => 'small',
	transactions => 5000,
	more => { 'on, out of order' => 2 },
	local => "ALTER TABLE history ADD CHECK (change % 100 <> 0 OR pg_catalog.pg_sleep(0.02)::text = '')");
backlog_workload(
	'durable', 'small transactions, durable commits', 30,
	schema => 'small',
	commits => 'on',
	transactions => 30_000,
	few => 700,
	demo => 1);

workload(
	name => 'synchronous',
	title => 'small transactions, 40 clients, synchronous subscriber',
	disk => { sync_ms => 1 },
	seconds => 2,
	metrics => [ 'TPS', '% pooled' ],
	variants => [ 'off', 'on', 'on, default commits' ],
	targets => [ over_stock('on', 4) ],
	setup => sub ($run) {
		new_pair($run, 'small');
		$run->{publisher}->set(synchronous_standby_names => 'subscriber');
		$run->{script} = $run->{publisher}->basedir . '/small.sql';
		PostgreSQL::Test::Utils::append_to_file($run->{script},
			"\\set a random(1, 200000)\nBEGIN;\nUPDATE accounts SET balance = balance + 1 WHERE id = :a;\nINSERT INTO history VALUES (:a, 1);\nEND;\n");
	},
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		choose($run, $variant, $variant =~ /default/ ? 'off' : 'on');
		$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
		$publisher->query("INSERT INTO stamps VALUES ('ready')");
		my $result = pgbench($publisher, qw(--no-vacuum --client=40), "--file=$run->{script}", '--time=' . $run->seconds);
		return { %$result, how_applied($run, $variant) };
	},
	check => \&tables_agree);

sub each_of ($count, $statement)
{
	return "DO \$\$ BEGIN FOR i IN 1..$count LOOP $statement; COMMIT; END LOOP; END \$\$";
}

my %memory_loads = (
	'1,000 transactions' => each_of(1000, 'INSERT INTO loaded VALUES (-i)'),
	'2 GB transaction' => "INSERT INTO loaded SELECT i, i, repeat('x', 1000) FROM generate_series(1, 2000000) i",
	'5 million transactions' => each_of(5_000_000, 'INSERT INTO loaded VALUES (-i)'),
	'100,000 conflicts' => each_of(100_000, 'DELETE FROM missing WHERE id = i'));

workload(
	name => 'memory',
	title => 'peak resident memory with the pool forced, with the shared memory that a process has touched',
	disk => 'real',
	rounds => 1,
	no_gains => 1,
	metrics => [ 'leader MB', 'worker MB' ],
	variants => [ '1,000 transactions', '2 GB transaction', '5 million transactions', '100,000 conflicts' ],
	setup => sub ($run) {
		new_pair($run, 'bulk', shared_buffers => '16MB');
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		$publisher->query('CREATE TABLE missing AS SELECT generate_series(1, 100000) id; ALTER TABLE missing ADD PRIMARY KEY (id)');
		$subscriber->query(
			'CREATE TABLE missing (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF missing DEFAULT');
	},
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = off); ALTER SUBSCRIPTION subscriber SET (streaming = off)');
		drain($run, 'on, forced', 'off', "TRUNCATE loaded; $memory_loads{$variant}");

		# Idle workers stay for two seconds.
		my ($leader, @workers) = split /\n/,
		  $subscriber->query('SELECT pid FROM pg_stat_subscription UNION ALL SELECT pid FROM headway.apply_workers');
		my %peaks = ('leader MB' => peak_megabytes($leader), 'worker MB' => max(map { peak_megabytes($_) } @workers));
		expect_equal('the rows', map { $_->query('SELECT count(*) FROM loaded') } $subscriber, $publisher);
		return \%peaks;
	});

1;
