# What the hooks and the loaded module cost where no feature has anything to do.
use v5.36;
use warnings FATAL => 'all';

use Headway::Bench;
use Headway::Bench::Instructions;

sub overhead_workload ($name, $title, $prepare, $work, %settings)
{
	return workload(
		name => $name,
		title => $title,
		disk => 'real',
		rounds => 1,    # the count repeats
		lower_is_better => 1,
		metrics => ['instructions each'],
		variants => [qw(stock loaded)],
		targets => [ { variant => 'loaded', over => 'stock', metric => 'instructions each', at_most => 1.01 } ],
		measure => sub ($run, $variant) {
			my $node = $run->node($variant);
			$node->init(allows_streaming => 'logical');
			$node->configure(autovacuum => 'off', fsync => 'off', io_method => 'sync', shared_buffers => '128MB', %settings);
			$node->use_stock($variant eq 'stock');
			$node->start;
			$prepare->($node);
			$node->stop;
			return { 'instructions each' => instructions_each($node, 200, 2200, sub ($units) { $work->($node, $units) }) };
		});
}

overhead_workload(
	'pgbench',
	'pgbench with everything off, against a stock build',
	sub ($node) { pgbench($node, '--initialize') },
	sub ($node, $units) { pgbench($node, qw(--no-vacuum --random-seed=1), "--transactions=$units") });

overhead_workload(
	'decoding',
	'decoding pgbench with lazy snapshots on, against a stock build',
	sub ($node) {
		pgbench($node, '--initialize');
		$node->query("CREATE PUBLICATION p FOR ALL TABLES; SELECT pg_create_logical_replication_slot('slot', 'pgoutput')");
		pgbench($node, qw(--no-vacuum --random-seed=1 --transactions=2500));
	},
	sub ($node, $units) {
		$node->query("SELECT count(*) FROM pg_logical_slot_peek_binary_changes('slot', NULL, 6 * $units,
			'proto_version', '1', 'publication_names', 'p')");
	},
	'pg_headway.lazy_snapshots' => 'on');

1;
