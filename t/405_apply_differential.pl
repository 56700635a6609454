# A seeded load, applied by stock and by a pool that is killed and loses power.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Seeds;
use Headway::Subscriber;
use PostgreSQL::Test::Utils;
use Test::More;

my @tables = qw(log keyed uniq numbers keyless parted gappy);
my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $pooled = Headway::Subscriber->launch('pooled', $publisher, deadlock_timeout => '100ms');
my $stock = Headway::Subscriber->launch('stock', $publisher, 'pg_headway.apply_workers' => 0);
$_->query(slurp_file('t/lib/Headway/mixed_load.sql')) for $publisher, $pooled, $stock;
$publisher->query('INSERT INTO gappy SELECT generate_series(0, 99)');

for my $subscriber ($pooled, $stock)
{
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

my ($parallel, $ahead) = (0, 0);
for my $seed (seeds(8, 500))
{
	srand $seed;
	my $ordered = $seed % 4 != 3;
	my @faults = $seed % 4 == 0 ? () : map { (sort keys %faults)[ rand keys %faults ] } 1 .. 3;
	$pooled->set(
		'pg_headway.preserve_commit_order' => $ordered ? 'on' : 'off',
		'pg_headway.apply_workers' => 2 + int rand 5,
		'pg_headway.apply_batch_size' => (1, 4, 64)[ rand 3 ]);
	$publisher->query('TRUNCATE log');
	$_->catch_up for $pooled, $stock;
	settled_conflicts($_) for $pooled, $stock;

	my $seen = '';
	my $load = $publisher->in_background("CALL random_load($seed, 1500)");
	for my $step (0 .. @faults)
	{
		my $reader = start_reader(\my $output);
		my $goal = $step == @faults ? 1500 : ($step + 1) * 300 + int rand 300;
		$pooled->wait_until("SELECT count(*) >= $goal FROM log");
		$parallel += $pooled->applied('parallel_transactions');
		$ahead += $pooled->applied('batches_out_of_order');
		$faults{ $faults[$step] }->() if $step < @faults;
		$reader->kill_kill;
		$seen .= $output;
	}
	$load->finish or die 'the load failed';
	$_->catch_up for $pooled, $stock;

	is($pooled->contents(@tables), $stock->contents(@tables), "seed $seed (@faults): the tables are equal")
	  or die 'stopping at the first difference';
	unlike($seen, qr/division by zero/, "seed $seed: a reader saw only prefixes") if $ordered;
	is(settled_conflicts($pooled), settled_conflicts($stock), "seed $seed: so are the conflict counts") unless @faults;
}
cmp_ok($parallel, '>', 0, 'the pool ran');
cmp_ok($ahead, '>', 0, 'also out of order') unless $ENV{SEEDS};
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
