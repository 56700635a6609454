# A seeded load on a seeded schema, applied by stock, and by a subscriber that
# changes between inline and pooled, is written to, locked, altered, killed and
# loses power.  t/README.md lists the draws.  CLUSTER_BUILD=0.2.0 plays them on
# that release.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Releases;
use Headway::Seeds;
use Headway::Subscriber;
use PostgreSQL::Test::Utils;
use Test::More;

my @tables = qw(log keyed uniq numbers keyless parted gappy labelled audit typed sited_here);
my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $pooled = Headway::Subscriber->launch(
	'pooled', $publisher,
	deadlock_timeout => '100ms',
	wal_retrieve_retry_interval => '50ms',
	max_logical_replication_workers => 8,
	maintenance_work_mem => '384kB',
	$ENV{CLUSTER_BUILD} ? (install_path => release_prefix($ENV{CLUSTER_BUILD})) : ());
my $stock = Headway::Subscriber->launch_stock('stock', $publisher);
$_->query(slurp_file('t/lib/Headway/mixed_load.sql')) for $publisher, $pooled, $stock;
$publisher->query('INSERT INTO gappy SELECT generate_series(0, 99)');

for my $subscriber ($pooled, $stock)
{
	$subscriber->query(
		q{ALTER TABLE uniq ADD seen bigint DEFAULT 7;
		INSERT INTO audit VALUES (0);
		CREATE FUNCTION audited() RETURNS bigint LANGUAGE sql AS 'SELECT state FROM public.audit';
		CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN UPDATE public.audit SET state = (state * 31 + NEW.id) % 1000003; RETURN NEW; END';
		CREATE TRIGGER audit BEFORE INSERT ON keyed FOR EACH ROW EXECUTE FUNCTION audit();
		CREATE TRIGGER audit AFTER INSERT OR UPDATE ON parted_1 FOR EACH ROW EXECUTE FUNCTION audit();
		ALTER TABLE audit REPLICA IDENTITY FULL;

		CREATE FUNCTION is_logged(wanted int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
			RETURN current_setting('session_replication_role') = 'origin' OR EXISTS (SELECT FROM public.log WHERE n = wanted); END $$;
		CREATE ROLE app; GRANT SELECT ON log TO app;
		ALTER TABLE typed ADD doubled int GENERATED ALWAYS AS (2 * value) STORED, ENABLE ROW LEVEL SECURITY, OWNER TO app;

		DROP TABLE sited; CREATE EXTENSION postgres_fdw; CREATE SERVER others FOREIGN DATA WRAPPER postgres_fdw;
		CREATE TABLE sited (id int, value int) PARTITION BY RANGE (id);
		CREATE TABLE sited_here PARTITION OF sited (PRIMARY KEY (id)) FOR VALUES FROM (0) TO (MAXVALUE);
		CREATE FOREIGN TABLE sited_others PARTITION OF sited DEFAULT SERVER others;

		CREATE EXTENSION amcheck; TRUNCATE common});
	$subscriber->join_publisher(with => 'synchronous_commit = local');
	$subscriber->query('DELETE FROM gappy WHERE id % 25 = 1');
}

# The peer publishes another column of "common", and at times subscribes in turn.
my $peer = Headway::Subscriber->new_publisher('peer', stock => 1);
$peer->query(
	'CREATE TABLE common AS SELECT generate_series(0, 39) AS id, 0 AS second; ALTER TABLE common ADD PRIMARY KEY (id);
	CREATE TABLE two_way (id bigint PRIMARY KEY); CREATE TABLE log (n int); CREATE PUBLICATION shared FOR TABLE common, two_way');
$peer->set(wal_retrieve_retry_interval => '50ms');
$pooled->query(
	'ALTER TABLE common ADD second int DEFAULT 0, ADD own int DEFAULT 0; CREATE TABLE two_way (id bigint PRIMARY KEY);
	CREATE PUBLICATION back FOR TABLE two_way; CREATE PUBLICATION onward FOR TABLE log');
$pooled->subscribe($peer, 'shared', name => 'second', with => 'copy_data = off, origin = none');

my $scripts = PostgreSQL::Test::Utils::tempdir;
append_to_file("$scripts/reader", "SELECT 1 / (count(*) = coalesce(max(n), 0))::int FROM log;\n\\sleep 2 ms\n");

# On stock, a user who takes one row at a time is in no deadlock, and never waits for long.
append_to_file(
	"$scripts/writer", q{\set id random(0, 39)
	SET lock_timeout = '20s';
	WITH one AS (UPDATE common SET own = own + 1 WHERE id = :id RETURNING id) INSERT INTO own_log TABLE one;
	INSERT INTO two_way VALUES (random(1, 1e15::bigint));
	\sleep 1 ms
});
$pooled->query('CREATE TABLE own_log (id int)');

sub start_user
{
	my ($script, $output) = @_;
	return IPC::Run::start([ qw(pgbench --no-vacuum --time=600 --file), "$scripts/$script", $pooled->connstr('postgres') ], '>&' => $output);
}

sub terminate
{
	my ($node, $type) = @_;
	$node->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		WHERE backend_type = '$type' AND application_name <> 'stock' ORDER BY random() LIMIT 1");
	return;
}

sub briefly
{
	my ($sql) = @_;
	$pooled->error_of("SET lock_timeout = '1s'; $sql");
	return;
}

my %faults = (
	worker => sub { terminate($pooled, 'pg_headway apply worker') },
	leader => sub { terminate($pooled, (map { "logical replication $_ worker" } qw(apply apply tablesync))[ rand 3 ]) },
	connection => sub { terminate($publisher, 'walsender') },
	mode => sub { $pooled->set('pg_headway.debug_force_apply_pool' => $pooled->query('SHOW pg_headway.debug_force_apply_pool') eq 'on' ? 'off' : 'on') },
	lock => sub { briefly("BEGIN; LOCK $tables[ rand @tables ] IN SHARE MODE; SELECT pg_sleep(0.05); COMMIT") },
	row_lock => sub { briefly('BEGIN; SELECT FROM gappy FOR SHARE SKIP LOCKED; SELECT pg_sleep(0.03); COMMIT') },
	ddl => sub { briefly(sprintf 'CREATE INDEX IF NOT EXISTS %s_extra ON %1$s (id DESC); DROP INDEX %1$s_extra', qw(keyed fresh parted_0)[ rand 3 ]) },
	analyze => sub { briefly('CREATE TEMP TABLE report (a int); ANALYZE keyed, parted, keyless') },
	row_security => sub { $pooled->query('ALTER TABLE typed FORCE ROW LEVEL SECURITY; SELECT pg_sleep(0.03); ALTER TABLE typed NO FORCE ROW LEVEL SECURITY') },
	restart => sub { $pooled->restart },
	power => sub { $pooled->power_cut(seed => int rand 1000); $pooled->start });
my @gentle_faults = qw(mode lock row_lock ddl analyze);

# A sync worker drops its slot before it commits that its table is done, and if it
# ends in between, the table is stuck, on stock too.  The lock keeps it out of that step.
my $is_copying = 0;
for my $kind (qw(leader connection restart power))
{
	my $fault = $faults{$kind};
	$faults{$kind} = sub {
		return $fault->() unless $is_copying;
		my $locker = $pooled->background_psql('postgres');
		$locker->query_safe('BEGIN; LOCK pg_subscription_rel IN SHARE MODE');
		$fault->();
		$locker->quit;
	};
}

# Each of these has the leader redo a merge or a batch.  A trigger in a partition does so too, at any time.
for my $cause (qw(lock row_lock row_security))
{
	$faults{"$cause+power"} = sub { $faults{$_}->() for $cause, 'power' };
}

# Returns the conflicts, the rows written, and the live rows of "log", and starts the counts anew.
sub settled_counts
{
	my ($subscriber) = @_;
	my $counts = $subscriber->statistics(
		"SELECT confl_insert_exists, confl_update_exists, confl_update_missing, confl_delete_missing FROM pg_stat_subscription_stats WHERE subname <> 'second';
		SELECT sum(n_tup_ins), sum(n_tup_upd), sum(n_tup_del) FROM pg_stat_user_tables WHERE relname = ANY ('{keyed,numbers,keyless,typed,sited_here,parted_0}');
		SELECT pg_stat_get_live_tuples('log'::regclass)");
	$subscriber->query('SELECT pg_stat_reset_subscription_stats(NULL), pg_stat_reset()');
	return split /\n/, $counts;
}

sub size_of
{
	my ($subscriber) = @_;
	return $subscriber->query('SELECT ' . join ' + ', map { "pg_total_relation_size('$_')" } qw(keyed uniq numbers gappy labelled typed sited_here parted_0));
}

# What a subscriber may add to a table.  Each is a statement to add it, and one to take it away.
my @extras = (
	[ 'ALTER TABLE keyed ENABLE REPLICA TRIGGER audit', 'ALTER TABLE keyed DISABLE TRIGGER audit' ],
	[ 'ALTER TABLE parted_1 ENABLE ALWAYS TRIGGER audit', 'ALTER TABLE parted_1 DISABLE TRIGGER audit' ],
	[ 'ALTER TABLE uniq ALTER seen SET DEFAULT audited()', 'ALTER TABLE uniq ALTER seen SET DEFAULT 7' ],
	[ 'ALTER TABLE numbers ADD CONSTRAINT positive CHECK (value > 0)', 'ALTER TABLE numbers DROP CONSTRAINT IF EXISTS positive' ],
	[ 'ALTER DOMAIN positive ADD CONSTRAINT logged CHECK (public.is_logged(VALUE)) NOT VALID', 'ALTER DOMAIN positive DROP CONSTRAINT IF EXISTS logged' ],
	[ 'CREATE INDEX keyless_id ON keyless (id)', 'DROP INDEX IF EXISTS keyless_id' ]);

# Has the subscriber copy "fresh" again, while it takes rows of its own.
sub start_first_copy
{
	$publisher->query('INSERT INTO fresh SELECT i * 7919 % 10007 + 1, md5(i::text) FROM generate_series(1, 8000) i ON CONFLICT DO NOTHING');
	$pooled->catch_up;
	$pooled->query(
		'DROP TABLE fresh; CREATE TABLE fresh (id int PRIMARY KEY, code text); CREATE INDEX ON fresh (code);
		ALTER SUBSCRIPTION pooled REFRESH PUBLICATION');
	$is_copying = 1;
	return;
}

sub subscribe_peer
{
	$peer->query('TRUNCATE log');
	$pooled->query('TRUNCATE two_way');
	$peer->query('TRUNCATE two_way');
	$peer->wait_for_catchup('second');
	$peer->subscribe($pooled, 'back', name => 'back', with => 'copy_data = off, origin = none');
	$peer->subscribe($pooled, 'onward', name => 'onward', with => 'copy_data = off');
	return;
}

sub check_peer
{
	my ($seed) = @_;
	$pooled->wait_for_catchup($_) for qw(back onward);
	is($peer->query('SELECT count(*), count(DISTINCT xmin::text) FROM log'), '600|600', "seed $seed: a cascaded subscriber gets each transaction on its own");
	is($pooled->contents('two_way'), $peer->contents('two_way'), "seed $seed: rows go both ways, once");
	$peer->query('DROP SUBSCRIPTION back; DROP SUBSCRIPTION onward');
	return;
}

my %ran = map { $_ => 0 } qw(parallel_transactions batches_out_of_order merged_transactions fast_changes batched_inserts retries),
  $ENV{CLUSTER_BUILD} ? () : qw(sorted_index_entries hashed_lookups);

# A restart takes the counters with it.  Returns the retries.
sub collect_counters
{
	my %counts;
	@counts{ sort keys %ran } = split /\|/, $pooled->query('SELECT ' . join(', ', map { "coalesce(sum($_), 0)" } sort keys %ran) . ' FROM headway.apply');
	$pooled->query('SELECT headway.reset_stats()');
	$ran{$_} += $counts{$_} for keys %ran;
	return $counts{retries};
}

my %growth = (pooled => 0, stock => 0);
for my $seed (seeds(8, 500))
{
	srand $seed;
	my $ordered = $seed % 4 != 3;
	my ($copies, $has_writer, $is_upstream) = ($seed % 3 == 2, rand() < 0.6, $seed % 5 == 1);

	# A process that is killed takes its counts with it, and leaves dead rows.
	my $gentle = $seed % 2 == 0;
	my @kinds = $gentle ? @gentle_faults : sort keys %faults;
	my @faults = map { $kinds[ rand @kinds ] } 1 .. 4;
	my $schema = join ';', map({ $_->[1] } @extras), map { $_->[0] } grep { rand() < 0.2 } @extras;
	$_->query("SET client_min_messages = warning; $schema") for $pooled, $stock;
	$pooled->set(
		'pg_headway.preserve_commit_order' => $ordered ? 'on' : 'off',
		'pg_headway.debug_force_apply_pool' => !$ordered || rand() < 0.5 ? 'on' : 'off',
		'pg_headway.apply_workers' => 2 + int rand 5,
		'pg_headway.apply_batch_size' => (1, 4, 64, 64)[ rand 4 ]);
	$pooled->query('ALTER SUBSCRIPTION pooled SET (synchronous_commit = ' . ($copies || rand() < 0.3 ? 'local' : 'off') . ')');
	$publisher->query('TRUNCATE log');
	$_->catch_up for $pooled, $stock;
	settled_counts($_) for $pooled, $stock;
	collect_counters();
	subscribe_peer() if $is_upstream;
	start_first_copy() if $copies;
	$growth{ $_->name } -= size_of($_) for $gentle ? ($pooled, $stock) : ();

	my $seen = '';
	for my $step (0 .. $#faults)
	{
		my @outputs = ('', '');
		my @users = (start_user('reader', \$outputs[0]), $has_writer ? start_user('writer', \$outputs[1]) : ());

		# Only a backlog is merged.
		my @stopped = rand() < 0.6 ? split /\n/, $pooled->query("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply' AND pid > 0") : ();
		kill 'STOP', @stopped;
		my @loads = (
			$publisher->in_background(sprintf 'CALL random_load(%d, %d, %d)', $seed, 150 * $step + 1, 150 * $step + 150),
			$peer->in_background(
				"DO \$\$ BEGIN FOR i IN 1..100 LOOP PERFORM set_config('synchronous_commit', (i % 25 = 0)::text, true), pg_sleep((i % 25 = 1)::int * 0.01);
				UPDATE common SET second = second + 1 WHERE id = (SELECT random(0, 39)); INSERT INTO two_way VALUES (-random(1, 1e15::bigint)); COMMIT; END LOOP; END \$\$"));
		$publisher->query('SELECT pg_sleep(' . rand(0.06) . ')');
		kill 'CONT', @stopped;
		$pooled->query("INSERT INTO fresh VALUES (-$step - 1)") if $copies;
		collect_counters() unless $gentle;
		$faults{ $faults[$step] }->();
		$_->finish or die 'a load failed' for @loads;
		$_->kill_kill for @users;
		$seen .= join '', @outputs;
	}
	$pooled->wait_until("SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
	$is_copying = 0;
	$_->catch_up for $pooled, $stock;
	$peer->wait_for_catchup('second');
	$pooled->wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
	my $retries = collect_counters();

	my @compared = (@tables, '(SELECT id, value FROM common)', '(SELECT * FROM fresh WHERE id > 0)');
	is($pooled->contents(@compared), $stock->contents(@compared), "seed $seed (@faults): the tables are equal")
	  or die 'stopping at the first difference';
	is($pooled->query('SELECT sum(second), sum(own) - (SELECT count(*) FROM own_log) FROM common'),
		$peer->query('SELECT sum(second), 0 FROM common'),
		"seed $seed: no change of the second subscription or of a user is lost");
	is( $pooled->error_of(
			"SELECT bt_index_check(oid, true) FROM pg_class WHERE relkind = 'i' AND relnamespace = 'public'::regnamespace AND (relname ~ '^fresh' OR $seed % 8 = 0)"),
		'',
		"seed $seed: the indexes have every row");
	unlike($seen, $ordered ? qr/division by zero|deadlock|lock timeout/ : qr/deadlock|lock timeout/,
		"seed $seed: no user's query failed" . ($ordered ? ', and a reader saw only prefixes' : ''));
	check_peer($seed) if $is_upstream;
	next unless $gentle;

	$growth{ $_->name } += size_of($_) for $pooled, $stock;
	my ($our, $stocks) = map { [ settled_counts($_) ] } $pooled, $stock;
	is("@$our[0, 2]", "@$stocks[0, 2]", "seed $seed: the counts of conflicts and of live rows are stock's");
	is($our->[1], $stocks->[1], "seed $seed: and so are those of rows written, since nothing was rolled back") if $retries == 0;
}
note "$_: $ran{$_}" for sort keys %ran;
note "growth of $_: $growth{$_}" for sort keys %growth;
cmp_ok($growth{pooled}, '<=', 1.1 * $growth{stock} + 200_000, "the tables have grown as stock's have");
cmp_ok($ran{$_}, '>', 0, "there were $_") for $ENV{SEEDS} ? 'fast_changes' : sort keys %ran;
$pooled->query('DROP SUBSCRIPTION second');
$_->stop for $stock, $peer;

# What a synchronous publisher was told is flushed is never sent again.
$pooled->set('pg_headway.preserve_commit_order' => 'on');
$pooled->set_disk(power_cuts => 1, sync_ms => 1);
my $ledger = Headway::Ledger->new($publisher);
$ledger->create_tables($pooled);
$pooled->query('ALTER SUBSCRIPTION pooled REFRESH PUBLICATION');
$pooled->wait_for_subscription_sync($publisher, 'pooled');
$publisher->set(synchronous_standby_names => 'pooled');
for my $seed (grep { $_ <= 50 } seeds(4, 50))
{
	srand $seed;
	$pooled->set('pg_headway.debug_force_apply_pool' => $seed % 4 < 2 ? 'on' : 'off');
	$pooled->query("ALTER SUBSCRIPTION pooled SET (synchronous_commit = '" . ($seed % 2 ? 'off' : 'on') . "')");
	$ledger->start($publisher, clients => 8);
	for my $fault (qw(worker leader connection)[ rand 3 ])
	{
		$ledger->wait_for_commits(100);
		$faults{$fault}->();
	}
	$ledger->wait_for_commits(1 + int rand 100);
	$pooled->power_cut(seed => $seed, loss => 100);
	$ledger->stop;
	$pooled->configure(max_logical_replication_workers => 0);
	$pooled->start;
	is($ledger->problems($pooled), '', "seed $seed: every commit that the publisher acknowledged survives the subscriber's cut");
	$pooled->configure(max_logical_replication_workers => 4);
	$pooled->restart;
}

done_testing();
