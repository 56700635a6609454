# Parallel apply: a synchronous subscriber, and draining a backlog.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;

my $accounts = 1_000_000;

# "on" is 4 workers, merging, in order; the other names say what differs from that.
sub pool_settings ($variant)
{
	return (
		'pg_headway.apply_workers' => $variant =~ /^off|^limit/ ? 0 : $variant =~ /(\d) worker/ ? $1 : 4,
		'pg_headway.apply_batch_size' => $variant =~ /unbatched/ ? 1 : 64,
		'pg_headway.preserve_commit_order' => $variant =~ /unordered/ ? 'off' : 'on');
}

sub new_pair ($run, %settings)
{
	my ($publisher, $subscriber) = my @nodes = $run->@{qw(publisher subscriber)} =
	  map { $run->node($_) } qw(publisher subscriber);
	for my $node (@nodes)
	{
		$node->init(allows_streaming => 'logical');
		$node->configure(
			shared_buffers => '512MB',
			max_wal_size => '4GB',
			checkpoint_timeout => '1h',
			autovacuum => 'off',
			max_worker_processes => 16,
			$node == $subscriber ? %settings : ());
		$node->start;
		$node->set_disk() if ref $run->disk;
	}

	# The subscriber's own default notes when it got there, and is a barrier.
	$publisher->query('CREATE TABLE stamps (what text); CREATE PUBLICATION everything FOR ALL TABLES');
	$subscriber->query('CREATE EXTENSION pg_headway; CREATE TABLE stamps (what text, at timestamptz DEFAULT clock_timestamp())');
	return @nodes;
}

sub pgbench_pair ($run, %settings)
{
	my ($publisher, $subscriber) = new_pair($run, %settings);
	pgbench($_, qw(--initialize --init-steps=dtGvp --scale=10)) for $publisher, $subscriber;
	$subscriber->subscribe($publisher, 'everything', with => 'copy_data = off, streaming = off');
	$publisher->query(
		qq{CREATE PROCEDURE load(transactions int, hot_rows bool) LANGUAGE plpgsql AS \$\$
		DECLARE account int; teller int; branch int; change int;
		BEGIN
			FOR i IN 1..transactions LOOP
				account = random(1, $accounts); teller = random(1, 100); branch = random(1, 10); change = random(-5000, 5000);
				UPDATE pgbench_accounts SET abalance = abalance + change WHERE aid = account;
				IF hot_rows THEN
					UPDATE pgbench_tellers SET tbalance = tbalance + change WHERE tid = teller;
					UPDATE pgbench_branches SET bbalance = bbalance + change WHERE bid = branch;
				END IF;
				INSERT INTO pgbench_history VALUES (teller, branch, account, change, now());
				COMMIT;
			END LOOP;
		END \$\$});

	# Or the first variant alone would pay for each page's image and first use.
	$publisher->query('UPDATE pgbench_accounts SET abalance = 0 WHERE aid % 30 = 0');
	$publisher->wait_for_catchup('subscriber');
	$_->set_disk($run->disk->%*) for ref $run->disk ? ($publisher, $subscriber) : ();
	return;
}

sub stop_subscription ($run, $variant, $commits)
{
	my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
	$publisher->wait_for_catchup('subscriber');
	$subscriber->query("ALTER SUBSCRIPTION subscriber DISABLE; ALTER SUBSCRIPTION subscriber SET (synchronous_commit = $commits)");
	$publisher->wait_until('SELECT NOT active FROM pg_replication_slots');
	$subscriber->set(pool_settings($variant));
	$subscriber->query('SELECT headway.reset_stats()');
	return;
}

sub pool_ran ($run, $variant)
{
	my ($transactions, $batches) = map { $run->{subscriber}->counter('apply', $_) } qw(parallel_transactions batches);
	expect_equal('the pool ran', $transactions > 0, !!($variant !~ /^off|^limit/));
	return ('transactions a batch' => $batches ? $transactions / $batches : undef);
}

# Returns the seconds that the subscriber takes over what the statements did.
sub drain ($run, $variant, $commits, $sql)
{
	my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
	my $round = ++$run->{round};
	stop_subscription($run, $variant, $commits);
	$publisher->query("SET synchronous_commit = off; INSERT INTO stamps VALUES ('start $round'); $sql;
		RESET synchronous_commit; INSERT INTO stamps VALUES ('end $round')");
	return $subscriber->query(
		"ALTER SUBSCRIPTION subscriber ENABLE;
		DO \$\$ BEGIN WHILE NOT EXISTS (SELECT FROM stamps WHERE what = 'end $round') LOOP
			COMMIT; PERFORM pg_sleep(0.05);
		END LOOP; END \$\$;
		SELECT extract(epoch FROM max(at) - min(at)) FROM stamps WHERE what LIKE '% $round'");
}

sub tables_agree ($run)
{
	my @tables = map { "pgbench_$_" } qw(accounts branches tellers history);
	$run->{publisher}->wait_for_catchup('subscriber');
	$run->{subscriber}->set_disk() if ref $run->disk;
	expect_equal('the subscriber', map { $run->{$_}->contents(@tables) } qw(subscriber publisher));
	return;
}

sub over_stock ($variant, $ratio)
{
	return { variant => $variant, over => 'off', at_least => $ratio };
}

my @other_pools = ('1 worker', '2 workers', '8 workers', 'unbatched', 'unordered');

workload(
	name => 'synchronous',
	title => 'pgbench -N, 40 clients, synchronous subscriber',
	disk => { sync_ms => 1 },
	seconds => 3,
	metrics => [ 'TPS', 'transactions a batch' ],
	variants => [ qw(off on), @other_pools, 'off, default commits', 'on, default commits', 'limit' ],
	targets => [ over_stock('on', 3.5), over_stock('unbatched', 2.6) ],
	setup => sub ($run) { pgbench_pair($run); $run->{publisher}->set(synchronous_standby_names => 'subscriber') },
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		stop_subscription($run, $variant, $variant =~ /default/ ? 'off' : 'on');
		$subscriber->query('ALTER SUBSCRIPTION subscriber ENABLE');
		$publisher->query("INSERT INTO stamps VALUES ('ready')");
		local $ENV{PGOPTIONS} = $variant eq 'limit' ? '-c synchronous_commit=local' : '';
		$subscriber->query('ALTER SUBSCRIPTION subscriber DISABLE') if $variant eq 'limit';
		my $result = pgbench($publisher, qw(--no-vacuum --skip-some-updates --client=40), '--time=' . $run->seconds);
		my %pool = pool_ran($run, $variant);
		$subscriber->query('ALTER SUBSCRIPTION subscriber SET (synchronous_commit = off); ALTER SUBSCRIPTION subscriber ENABLE');
		return { %$result, %pool };
	},
	check => \&tables_agree);

sub backlog_workload ($name, $title, $target, %options)
{
	return workload(
		name => $name,
		title => "draining a backlog: $title",
		disk => $options{disk} // { sync_ms => 1 },
		demo => $options{demo},
		metrics => [ 'TPS', 'transactions a batch' ],
		variants => [ qw(off on), $options{only_four} ? () : @other_pools ],
		targets => [ over_stock('on', $target) ],
		setup => sub ($run) { pgbench_pair($run, shared_buffers => $options{buffers} // '512MB') },
		measure => sub ($run, $variant) {
			my $transactions = $variant eq 'off' && $options{few} || $options{transactions};
			my $seconds = drain($run, $variant, $options{commits} // 'off',
				"CALL load($transactions, " . ($options{hot_rows} ? 'true' : 'false') . ')');
			return { TPS => $transactions / $seconds, pool_ran($run, $variant) };
		},
		check => \&tables_agree);
}

backlog_workload('durable', 'pgbench -N, durable commits', 20, commits => 'on', transactions => 30_000, few => 1500, demo => 1);
backlog_workload('default', 'pgbench -N, default commits', 1.2, transactions => 100_000);
backlog_workload('hot_rows', 'TPC-B, default commits', 1.2, transactions => 30_000, hot_rows => 1);
backlog_workload(
	'uncached', 'pgbench -N into tables that are not cached', 2.5,
	transactions => 3000,
	buffers => '16MB',
	disk => { sync_ms => 1, read_ms => 0.2 });
backlog_workload('real_disk', 'pgbench -N, durable commits', 1, commits => 'on', transactions => 30_000, few => 3000, disk => 'real', only_four => 1);

workload(
	name => 'behind_large',
	title => 'a small transaction behind one of 20,000 rows',
	disk => { sync_ms => 1 },
	lower_is_better => 1,
	metrics => ['ms until visible'],
	variants => [qw(off on unordered)],
	setup => \&pgbench_pair,
	measure => sub ($run, $variant) {
		my ($publisher, $subscriber) = $run->@{qw(publisher subscriber)};
		my $round = ++$run->{marks};
		drain($run, $variant, 'off', 'CALL load(10, true)');
		my $watcher = $subscriber->background_psql('postgres');
		$watcher->query_until(qr/watching/,
			"\\echo watching\nDO \$\$ BEGIN WHILE NOT EXISTS (SELECT FROM pgbench_branches WHERE filler = '$round') LOOP
				PERFORM pg_sleep(0.001); END LOOP; END \$\$; SELECT 'seen ' || extract(epoch FROM clock_timestamp());\n");
		my $sent = $publisher->query(
			"UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= 20000;
			UPDATE pgbench_branches SET filler = '$round' WHERE bid = 1; SELECT extract(epoch FROM clock_timestamp())");
		my ($seen) = $watcher->query_until(qr/seen \S+\n/, '') =~ /seen (\S+)/;
		$watcher->quit;
		return { 'ms until visible' => 1000 * ($seen - $sent) };
	},
	check => \&tables_agree);

my %memory_loads = (
	'one row' => "INSERT INTO t VALUES (0, '')",
	'2 GB transaction' => "INSERT INTO t SELECT i, repeat('x', 1000) FROM generate_series(1, 2000000) i",
	'5 million transactions' => q{DO $$ BEGIN FOR i IN 1..5000000 LOOP INSERT INTO t VALUES (-i); COMMIT; END LOOP; END $$});

workload(
	name => 'memory',
	title => "the leader's peak resident memory, with the shared memory that it has touched",
	disk => 'real',
	rounds => 1,
	no_gains => 1,
	metrics => ['MB'],
	variants => [ 'one row', '2 GB transaction', '5 million transactions' ],
	setup => sub ($run) {
		my ($publisher, $subscriber) = my @nodes = new_pair($run, shared_buffers => '16MB');
		$_->query('CREATE TABLE t (id int PRIMARY KEY, filler text)') for @nodes;
		$subscriber->subscribe($publisher, 'everything', with => 'streaming = off');
	},
	measure => sub ($run, $variant) {
		drain($run, 'on', 'off', "TRUNCATE t; $memory_loads{$variant}");
		my $leader = $run->{subscriber}->query('SELECT pid FROM pg_stat_subscription');
		expect_equal('the rows', map { $run->{$_}->query('SELECT count(*) FROM t') } qw(subscriber publisher));
		return { MB => peak_megabytes($leader) };
	});

1;
