# A seeded load on a seeded schema, applied by stock, and by a subscriber that
# changes between inline and pooled, is locked, altered, killed and loses power.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Seeds;
use Headway::Subscriber;
use PostgreSQL::Test::Utils;
use Test::More;

my @tables = qw(log keyed uniq numbers keyless parted gappy labelled audit);
my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $pooled = Headway::Subscriber->launch('pooled', $publisher, deadlock_timeout => '100ms');
my $stock = Headway::Subscriber->launch('stock', $publisher, 'pg_headway.apply_workers' => 0);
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
		ALTER TABLE audit REPLICA IDENTITY FULL});
	$subscriber->join_publisher;
	$subscriber->query('DELETE FROM gappy WHERE id % 25 = 1');
}
$stock->stop;
$stock->use_stock(1);
$stock->start;

my $prefix_check = PostgreSQL::Test::Utils::tempdir() . '/prefix.sql';
append_to_file($prefix_check, "SELECT 1 / (count(*) = coalesce(max(n), 0))::int FROM log;\n\\sleep 2 ms\n");

sub start_reader
{
	my ($output) = @_;
	return IPC::Run::start([ qw(pgbench --no-vacuum --time=600 --file), $prefix_check, $pooled->connstr('postgres') ], '>&' => $output);
}

sub terminate
{
	my ($node, $type) = @_;
	$node->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		WHERE backend_type = '$type' AND application_name <> 'stock' ORDER BY random() LIMIT 1");
	return;
}

my %faults = (
	worker => sub { terminate($pooled, 'pg_headway apply worker') },
	leader => sub { terminate($pooled, 'logical replication apply worker') },
	connection => sub { terminate($publisher, 'walsender') },
	mode => sub { $pooled->set('pg_headway.debug_force_apply_pool' => $pooled->query('SHOW pg_headway.debug_force_apply_pool') eq 'on' ? 'off' : 'on') },
	lock => sub { $pooled->error_of("SET lock_timeout = '1s'; BEGIN; LOCK $tables[ rand @tables ] IN SHARE MODE; SELECT pg_sleep(0.05); COMMIT") },
	ddl => sub { $pooled->error_of("SET lock_timeout = '1s'; CREATE INDEX extra ON keyed (value); DROP INDEX extra") },
	restart => sub { $pooled->restart },
	power => sub { $pooled->power_cut(seed => int rand 1000); $pooled->start });

# A worker's counts reach the statistics when it exits, at the latest.
sub settled_conflicts
{
	my ($subscriber) = @_;
	$subscriber->backlog('SELECT');
	my $conflicts = $subscriber->conflicts;
	$subscriber->query('SELECT pg_stat_reset_subscription_stats(NULL)');
	return $conflicts;
}

# What a subscriber may add to a table.  Each is a statement to add it, and one to take it away.
my @extras = (
	[ 'ALTER TABLE keyed ENABLE REPLICA TRIGGER audit', 'ALTER TABLE keyed DISABLE TRIGGER audit' ],
	[ 'ALTER TABLE parted_1 ENABLE ALWAYS TRIGGER audit', 'ALTER TABLE parted_1 DISABLE TRIGGER audit' ],
	[ 'ALTER TABLE uniq ALTER seen SET DEFAULT audited()', 'ALTER TABLE uniq ALTER seen SET DEFAULT 7' ],
	[ 'ALTER TABLE numbers ADD CONSTRAINT positive CHECK (value > 0)', 'ALTER TABLE numbers DROP CONSTRAINT IF EXISTS positive' ],
	[ 'CREATE INDEX IF NOT EXISTS keyless_id ON keyless (id)', 'DROP INDEX IF EXISTS keyless_id' ]);

my %ran = map { $_ => 0 } qw(parallel_transactions batches_out_of_order merged_transactions fast_changes batched_inserts);
for my $seed (seeds(8, 500))
{
	srand $seed;
	my $ordered = $seed % 4 != 3;

	# A process that is killed takes its conflict counts with it.
	my $gentle = $seed % 2 == 0;
	my @kinds = $gentle ? qw(mode lock ddl) : sort keys %faults;
	my @faults = map { $kinds[ rand @kinds ] } 1 .. 3;
	my $schema = join ';', $extras[3][1], map { $_->[ rand() < 0.2 ? 0 : 1 ] } @extras;
	$_->query("SET client_min_messages = warning; $schema") for $pooled, $stock;
	$pooled->set(
		'pg_headway.preserve_commit_order' => $ordered ? 'on' : 'off',
		'pg_headway.debug_force_apply_pool' => !$ordered || rand() < 0.5 ? 'on' : 'off',
		'pg_headway.apply_workers' => 2 + int rand 5,
		'pg_headway.apply_batch_size' => (1, 4, 64)[ rand 3 ]);
	$publisher->query('TRUNCATE log');
	$_->catch_up for $pooled, $stock;
	settled_conflicts($_) for $pooled, $stock;

	my $seen = '';
	my $load = $publisher->in_background("CALL random_load($seed, 600)");
	for my $step (0 .. @faults)
	{
		my $reader = start_reader(\my $output);
		my $goal = $step == @faults ? 600 : ($step + 1) * 120 + int rand 120;
		$pooled->wait_until("SELECT count(*) >= $goal FROM log");
		my @counts = split /\|/, $pooled->query('SELECT ' . join(', ', sort keys %ran) . ' FROM headway.apply');
		$ran{$_} += shift(@counts) // 0 for sort keys %ran;
		$faults{ $faults[$step] }->() if $step < @faults;
		$reader->kill_kill;
		$seen .= $output;
	}
	$load->finish or die 'the load failed';
	$_->catch_up for $pooled, $stock;

	is($pooled->contents(@tables), $stock->contents(@tables), "seed $seed (@faults): the tables are equal")
	  or die 'stopping at the first difference';
	unlike($seen, qr/division by zero/, "seed $seed: a reader saw only prefixes") if $ordered;
	is(settled_conflicts($pooled), settled_conflicts($stock), "seed $seed: so are the conflict counts") if $gentle;
}
cmp_ok($ran{$_}, '>', 0, "there were $_") for $ENV{SEEDS} ? 'fast_changes' : sort keys %ran;
$stock->stop;

# What a synchronous publisher was told is flushed is never sent again.
$pooled->set('pg_headway.preserve_commit_order' => 'on');
$pooled->set_disk(power_cuts => 1, sync_ms => 1);
my $ledger = Headway::Ledger->new($publisher);
$ledger->create_tables($pooled);
$pooled->query('ALTER SUBSCRIPTION pooled REFRESH PUBLICATION');
$pooled->wait_for_subscription_sync($publisher, 'pooled');
$publisher->set(synchronous_standby_names => 'pooled');
for my $seed (seeds(4, 50))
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
