# Double writes ("on") beside full-page images ("off"), compressed images and no protection.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use Headway::Link;
use IPC::Run;
use PostgreSQL::Test::Utils ();
use Time::HiRes qw(time);

my $narrow_disk = { sync_ms => 1, megabytes_per_second => 125 };
my %modes = (off => 'full_pages', lz4 => 'full_pages', on => 'double_writes', unprotected => 'off');

sub at_full_speed ($run, $node, $code)
{
	$node->set_disk() if ref $run->disk;
	$code->();
	$node->set_disk($run->disk->%*) if ref $run->disk;
	return;
}

sub protected_node ($run, %settings)
{
	my $node = $run->{node} = $run->node('primary');
	$node->init(allows_streaming => 1);
	$node->configure(shared_buffers => '1GB', checkpoint_timeout => '1h', autovacuum => 'off', min_wal_size => '32MB', %settings);
	$node->start;
	$node->create_extension;
	return $node;
}

sub settings_of ($variant)
{
	return ('pg_headway.torn_page_protection' => $modes{$variant}, wal_compression => $variant eq 'lz4' ? 'lz4' : 'off');
}

sub protect ($run, $variant, $node = $run->{node})
{
	at_full_speed(
		$run, $node,
		sub {
			$node->set(settings_of($variant));
			$node->wait_until('SHOW full_page_writes', $modes{$variant} eq 'full_pages' ? 'on' : 'off');
			$node->query('CHECKPOINT');
		});
	return;
}

# Adds the WAL of each transaction, and all that it writes with the data files and the log.
# Proves by the given counter which mode ran.
sub with_wal ($node, $variant, $counter, $work)
{
	my $progress = "SELECT pg_current_wal_insert_lsn() - '0/0', $counter,
		(SELECT sum(write_bytes) FROM pg_stat_io WHERE object = 'relation') FROM headway.double_writes";
	my @before = split /\|/, $node->query($progress);
	my $result = $work->();

	# Clients report their writes when they exit.
	$node->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend'");
	my @after = split /\|/, $node->query($progress);
	my $wal = $after[0] - $before[0];
	expect_equal('double writes ran', $after[1] > $before[1], $variant eq 'on');
	my $thousands = 1000 * ($result->{transactions} // 1);
	return {
		%$result,
		'MB of WAL' => $wal / 1e6,
		'kB of WAL each' => $wal / $thousands,
		'kB written each' => ($wal + $after[2] - $before[2]) / $thousands
	};
}

my $near_stock = { variant => 'on', over => 'off', at_least => 0.97 };
my %beside_stock = (disk => $narrow_disk, variants => [qw(off on)], targets => [$near_stock]);
my %by_time = (%beside_stock, metrics => [ 'seconds', 'MB of WAL' ], lower_is_better => 1);

# Gives each variant a server of its own, which goes on where its last round
# ended.  Checkpoints then come as they would in one long run, however short the
# rounds are.  The first round follows a checkpoint, and what "warm_up" does.
sub throughput_workload (%workload)
{
	my ($settings, $load, $warm_up, $work, $check) = delete @workload{qw(settings load warm_up work check)};
	my $start_variant = sub ($run, $variant) {
		my $node = $run->node($variant);
		$node->init_from_backup($run->{node}, 'loaded');
		$node->configure(fsync => 'on', max_wal_size => '1GB', %$settings, settings_of($variant));
		at_full_speed($run, $node, sub { $node->start; $node->query('CHECKPOINT'); $warm_up->($run, $node) if $warm_up });
		return $node;
	};
	return workload(
		%beside_stock,
		metrics => [ 'TPS', 'kB of WAL each', 'kB written each' ],
		targets => [ $near_stock, { variant => 'on', over => 'off', metric => 'kB written each', at_most => 1.01 } ],
		setup => sub ($run) {
			my $node = protected_node($run, fsync => 'off', max_wal_size => '64MB');
			$node->set_disk() if ref $run->disk;
			$load->($run, $node);
			$node->stop;
			$node->backup_fs_cold('loaded');
		},
		measure => sub ($run, $variant) {
			my $node = $run->{variants}{$variant} //= $start_variant->($run, $variant);
			with_wal($node, $variant, 'pages_written + pages_bypassed + images_saved', sub { $work->($run, $node) });
		},
		check => $check && sub ($run) { $check->($_) for values $run->{variants}->%* },
		%workload);
}

sub tpcb ($run, $node, $seconds = $run->seconds)
{
	return pgbench($node, qw(--no-vacuum --protocol=prepared --client=32), "--time=$seconds");
}

sub prewarm ($run, $node)
{
	$node->query("CREATE EXTENSION pg_prewarm; SELECT pg_prewarm('pgbench_accounts'), pg_prewarm('pgbench_accounts_pkey')");
	return;
}

sub balances_agree ($node)
{
	my @sums = split /\n/, $node->query(
		'SELECT sum(abalance) FROM pgbench_accounts; SELECT sum(bbalance) FROM pgbench_branches; SELECT sum(delta) FROM pgbench_history');
	expect_equal('the balances', "@sums[0, 1]", "@sums[2, 2]");
	return;
}

sub tpcb_with_wal_chart ($run, $node)
{
	my $start = $node->lsn('insert');
	my $result = tpcb($run, $node);
	my $rates = $run->{rates}{ $node->name } //= [];
	push @$rates, [ (@$rates + 1) * $run->seconds, $node->query("SELECT pg_current_wal_insert_lsn() - '$start'") / 1e6 / $run->seconds ];
	$run->chart('wal_rate', x => 'seconds of load since the checkpoint', y => 'WAL, MB/s', series => $run->{rates});
	return $result;
}

my %pgbench = (
	load => sub ($run, $node) { pgbench($node, qw(--initialize --init-steps=dtGvp --scale=30)) },
	work => \&tpcb,
	check => \&balances_agree);

throughput_workload(
	%pgbench,
	name => 'checkpoints',
	title => 'pgbench, 32 clients, frequent checkpoints (max_wal_size 32 MB)',
	variants => [qw(off lz4 on unprotected)],
	targets => [
		{ variant => 'on', over => 'unprotected', at_least => 0.95 },
		{ variant => 'on', over => 'lz4', at_least => 1 },
		{ variant => 'on', over => 'unprotected', metric => 'kB of WAL each', at_most => 1.05 }
	],
	settings => { max_wal_size => '32MB' },
	warm_up => sub ($run, $node) {
		my $requested = 'SELECT num_requested FROM pg_stat_checkpointer';
		my $before = $node->query($requested);
		prewarm($run, $node);
		tpcb($run, $node, 1) while $node->query($requested) == $before;
	},
	demo => 1);
throughput_workload(
	%pgbench,
	name => 'rare_checkpoints',
	title => 'pgbench, 32 clients, after a checkpoint, with none to follow',
	settings => { max_wal_size => '10GB' },
	warm_up => \&prewarm,
	work => \&tpcb_with_wal_chart);
throughput_workload(
	%pgbench,
	name => 'evictions',
	title => 'pgbench, 32 clients, 32 MB of buffers',
	settings => { shared_buffers => '32MB' });
throughput_workload(
	%pgbench,
	name => 'real_disk',
	title => 'pgbench, 32 clients, 32 MB of buffers, max_wal_size 64 MB',
	settings => { shared_buffers => '32MB', max_wal_size => '64MB' },
	disk => 'real');

# Gives the node a synchronous standby, at its defaults, behind a link of 100 Mbit/s.
sub add_distant_standby ($run, $node)
{
	my $link = $run->{links}{ $node->name } = Headway::Link->new({ megabytes_per_second => 12.5 }, $node);
	my $standby = $run->node($node->name . '_standby');
	$node->backup('standby', backup_options => ['--no-verify-checksums']);
	$standby->init_from_backup($node, 'standby', has_streaming => 1);
	File::Path::rmtree($node->backup_dir . '/standby');
	$standby->configure(primary_conninfo => $link->connstr($node), 'pg_headway.torn_page_protection' => 'full_pages');
	$standby->start;
	$node->set(synchronous_standby_names => '*');
	$node->wait_until("SELECT sync_state = 'sync' FROM pg_stat_replication");
	return;
}

# A variant's server idles during the others' rounds, so each round begins a checkpoint cycle of its own.
throughput_workload(
	%pgbench,
	name => 'distant_standby',
	title => 'pgbench, 32 clients, 128 MB of buffers, a checkpoint before each round of 8 s, a synchronous standby behind 100 Mbit/s',
	variants => [qw(lz4 on)],
	targets => [ { variant => 'on', over => 'lz4', at_least => 2 } ],
	seconds => 8,
	settings => { shared_buffers => '128MB' },
	warm_up => \&add_distant_standby,
	work => sub ($run, $node) { $node->query('CHECKPOINT'); tpcb($run, $node) });

sub sysbench ($run, $node, @arguments)
{
	my $cpu_before = $run->cpu_seconds;
	IPC::Run::run(
		[
			qw(sysbench --db-driver=pgsql --pgsql-db=postgres --tables=4 --table-size=250000 --rand-type=uniform),
			'--pgsql-host=' . $node->host, '--pgsql-port=' . $node->port, '--pgsql-user=' . getpwuid($<), @arguments
		],
		'>&' => \my $output) or die "sysbench failed: $!";
	my ($transactions, $rate) = $output =~ /transactions: +(\d+) +\(([\d.]+)/;
	return { TPS => $rate, transactions => $transactions, cpu_seconds => $run->cpu_seconds - $cpu_before };
}

sub sysbench_workload ($test, %workload)
{
	return throughput_workload(
		name => $test,
		title => "sysbench $test, 16 threads, 128 MB of buffers",
		settings => { shared_buffers => '128MB' },
		load => sub ($run, $node) { sysbench($run, $node, '--threads=2', $test, 'prepare') },
		work => sub ($run, $node) { sysbench($run, $node, '--threads=16', '--time=' . $run->seconds, $test, 'run') },
		%workload);
}

sysbench_workload($_) for qw(oltp_write_only oltp_read_write);

# There is no image left to save, and no copy left to make.
my %no_images_left = (
	title => 'sysbench oltp_write_only, 16 threads, 128 MB of buffers, once every page has had its image',
	settings => { shared_buffers => '128MB', max_wal_size => '10GB' },
	warm_up => sub ($run, $node) {
		$node->query("UPDATE sbtest$_ SET k = k + 1 WHERE id % 30 = 0") for 1 .. 4;

		# A page has its copy only once it has been written.
		$node->query('CREATE EXTENSION pg_buffercache; SELECT pg_buffercache_evict_all()');
		$node->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	});

sysbench_workload('oltp_write_only', %no_images_left, name => 'no_images_left');
sysbench_workload(
	'oltp_write_only', %no_images_left,
	name => 'no_images_left_real_disk',
	title => "$no_images_left{title}, on the real disk",
	disk => 'real');

my $update_any_table = "\\set t random(1, 10000)\nUPDATE t_:t SET n = n + 1 WHERE id = 1;\n";

throughput_workload(
	name => 'many_tables',
	title => 'updates spread over 10,000 tables, 8 clients, 32 MB of buffers',
	settings => { shared_buffers => '32MB' },
	load => sub ($run, $node) {
		$node->query(
			q{DO $$ BEGIN FOR i IN 1..10000 LOOP
				EXECUTE format('CREATE TABLE t_%s AS SELECT id, 0 AS n, gen_random_uuid() FROM generate_series(1, 90) id', i);
				COMMIT;
			END LOOP; END $$});
		$run->{script} = PostgreSQL::Test::Utils::tempdir() . '/update';
		PostgreSQL::Test::Utils::append_to_file($run->{script}, $update_any_table);
	},
	work => sub ($run, $node) { pgbench($node, qw(--no-vacuum --client=8), "--file=$run->{script}", '--time=' . $run->seconds) });

sub seconds_of ($code)
{
	my $start = time;
	$code->();
	return { seconds => time - $start };
}

my $fill = 'SELECT i, md5(i::text) || md5((-i)::text), 0 FROM generate_series(1, ROWS) i';

sub bulk_workload ($name, $title, $prepare, $statement)
{
	return workload(
		%by_time,
		name => $name,
		title => "$title, and a checkpoint",
		setup => sub ($run) {
			$run->{file} = PostgreSQL::Test::Utils::tempdir() . '/rows';
			protected_node($run, shared_buffers => '128MB', max_wal_size => '1GB')
			  ->query("CREATE TABLE t (id int, filler text, value int); COPY (@{[ $fill =~ s/ROWS/500000/r ]}) TO '$run->{file}'");
		},
		measure => sub ($run, $variant) {
			my ($node, $copy) = ($run->{node}, "COPY t FROM '$run->{file}'");
			at_full_speed($run, $node, sub { $node->query($prepare =~ s/LOAD/$copy/r) });
			protect($run, $variant);
			with_wal($node, $variant, 'pages_written + pages_bypassed',
				sub { seconds_of(sub { $node->query("$statement; CHECKPOINT" =~ s/LOAD/$copy/r) }) });
		});
}

bulk_workload('copy', 'COPY of 500,000 rows', 'TRUNCATE t', 'LOAD');
bulk_workload('vacuum', 'VACUUM of 500,000 rows, a tenth of them dead', 'TRUNCATE t; LOAD; DELETE FROM t WHERE id % 10 = 0', 'VACUUM t');

# The standby is at its defaults, with empty buffers, and replays what the work has
# written while it was paused.  With "receives", it has yet to receive that WAL too.
sub replay_workload (%workload)
{
	my ($load, $work, $standby_settings) = delete @workload{qw(load work standby_settings)};
	return workload(
		%by_time,
		setup => sub ($run) {
			my $primary = protected_node($run, shared_buffers => '512MB', max_wal_size => '4GB', wal_keep_size => '1GB');
			at_full_speed($run, $primary, sub { $primary->query('CREATE EXTENSION pg_buffercache'); $load->($primary); $primary->backup('backup') });
			my $standby = $run->{standby} = $run->node('standby');
			$standby->init_from_backup($primary, 'backup', has_streaming => 1);
			$standby->configure(%$standby_settings);
			$standby->start;
		},
		measure => sub ($run, $variant) {
			my ($primary, $standby) = $run->@{qw(node standby)};
			protect($run, $variant);
			at_full_speed(
				$run, $standby,
				sub {
					$primary->wait_for_catchup($standby);
					$standby->query('CHECKPOINT');
					$standby->query('SELECT pg_wal_replay_pause(); SELECT pg_buffercache_evict_all()');
				});
			my $start = $primary->lsn('insert');
			my @held_receiver = $workload{receives} ? $standby->query('SELECT pid FROM pg_stat_wal_receiver') : ();
			kill 'STOP', @held_receiver;
			at_full_speed($run, $primary, sub { $work->($primary) });
			my $end = $primary->lsn('flush');
			$standby->wait_until("SELECT pg_last_wal_receive_lsn() >= '$end'") unless @held_receiver;

			my $result = seconds_of(
				sub {
					kill 'CONT', @held_receiver;
					$standby->query(
						"DO \$\$ BEGIN PERFORM pg_wal_replay_resume();
						WHILE pg_last_wal_replay_lsn() < '$end' LOOP COMMIT; PERFORM pg_sleep(0.002); END LOOP; END \$\$;"
						  . ($workload{restartpoint} ? 'CHECKPOINT' : ''));
				});
			expect_equal('double writes ran',
				$standby->query("SELECT active FROM headway.status WHERE feature = 'double_writes'") eq 't', $variant eq 'on');
			return { %$result, 'MB of WAL' => $primary->query("SELECT pg_lsn '$end' - '$start'") / 1e6 };
		},
		%workload);
}

my %pgbench_replay = (
	restartpoint => 1,
	standby_settings => { shared_buffers => '32MB' },
	load => sub ($primary) { pgbench($primary, qw(--initialize --init-steps=dtGvp --scale=10)) },
	work => sub ($primary) {
		pgbench($primary, qw(--no-vacuum --protocol=prepared --client=2 --transactions=2000));
		$primary->query('CHECKPOINT');
	});

replay_workload(
	%pgbench_replay,
	name => 'catch_up',
	title => 'a standby receives and replays 4,000 pgbench transactions, 32 MB of buffers, and a restartpoint',
	receives => 1);
replay_workload(
	%pgbench_replay,
	name => 'replay',
	title => 'a standby replays 4,000 pgbench transactions that it has received, 32 MB of buffers, and a restartpoint');
replay_workload(
	name => 'cold_replay',
	title => 'a standby replays 10,000 random updates of a table that is not cached, 1 ms reads',
	disk => { read_ms => 1 },
	targets => [ { variant => 'on', over => 'off', metric => 'seconds', at_most => 1.25 } ],
	standby_settings => {},
	load => sub ($primary) {
		$primary->query(
			"CREATE TABLE t (id int PRIMARY KEY, value int, filler char(700)) WITH (fillfactor = 80);
			INSERT INTO t SELECT i, 0, '' FROM generate_series(1, 150000) i; VACUUM FREEZE t");
	},
	work => sub ($primary) {
		$primary->query(
			q{SET synchronous_commit = off;
			DO $$ DECLARE chosen int; BEGIN FOR i IN 1..10000 LOOP
				chosen = random(1, 150000); UPDATE t SET value = i WHERE id = chosen; COMMIT;
			END LOOP; END $$;
			RESET synchronous_commit; UPDATE t SET value = 0 WHERE id = 1});
	});

workload(
	name => 'repair',
	title => 'repair from the largest log that the default max_wal_size allows',
	disk => $narrow_disk,
	no_gains => 1,
	metrics => [ 'seconds', 'pages', 'MB of log' ],
	variants => ['on'],
	rounds => 1,
	setup => sub ($run) {
		my $node = protected_node($run, shared_buffers => '16MB', max_wal_size => '1GB', 'pg_headway.double_write_compression' => 'off');
		at_full_speed($run, $node, sub { $node->query("CREATE TABLE t AS SELECT i AS id, repeat('x', 1990) FROM generate_series(1, 500000) i") });
	},
	measure => sub ($run, $variant) {
		my $node = $run->{node};
		protect($run, $variant);

		# One row of each page goes, which leaves the log just short of a trim.
		$node->set_disk();
		$node->query('DELETE FROM t WHERE id % 4 = 0');
		$node->kill_all;
		$node->set_disk($run->disk->%*);
		my ($pages, $kilobytes, $milliseconds) =
		  $node->log_of(sub { $node->start }) =~ /restored (\d+) pages from (\d+) kB .* in (\d+) ms/;
		return { seconds => $milliseconds / 1000, pages => $pages, 'MB of log' => $kilobytes / 1024 };
	});

# The scan's cost goes by the number of records, so these are as small as an OLTP load's.
for my $gigabytes (1, 10)
{
	next if $gigabytes > 1 && ($ENV{ONLY} // '') !~ /scan_$gigabytes/;
	workload(
		name => "scan_${gigabytes}_gb",
		title => "the scan for drops before the replay of $gigabytes GB of WAL",
		disk => 'real',
		no_gains => 1,
		metrics => [ 'seconds', 'seconds of replay' ],
		variants => ['on'],
		rounds => 1,
		setup => sub ($run) { protected_node($run, max_wal_size => '100GB', fsync => 'off') },
		measure => sub ($run, $variant) {
			my $node = $run->{node};
			protect($run, $variant);
			my $start = $node->lsn('insert');
			$node->query('CREATE TABLE t (id int, filler text)');
			$node->query("DELETE FROM t; VACUUM (TRUNCATE off) t; INSERT INTO t SELECT i, repeat('x', 100) FROM generate_series(1, 500000) i")
			  until $node->query("SELECT pg_current_wal_insert_lsn() - '$start' >= $gigabytes * 2^30") eq 't';
			$node->stop('immediate');
			local $ENV{PGCTLTIMEOUT} = $PostgreSQL::Test::Utils::timeout_default;
			my $log = $node->log_of(sub { $node->start });
			my ($milliseconds) = $log =~ /truncated files in \d+ kB of WAL in (\d+) ms/;
			my ($replay) = $log =~ /redo done .* elapsed: ([\d.]+) s/;
			return { seconds => $milliseconds / 1000, 'seconds of replay' => $replay };
		});
}

1;
