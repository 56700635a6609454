# Seeded histories decode alike with lazy snapshots off and on.
use v5.36;
use warnings FATAL => 'all';

use Test2::IPC qw(cull);

use Headway::Decoding;
use Headway::Decoding::Committed;
use Headway::Decoding::History;
use Headway::Seeds;
use Parallel::ForkManager;
use Test::More;

my ($node, %total);

# The two twins of each slot start at one place; only one ever decodes lazily.
sub twins (%way)
{
	my $slot = $way{plugin} . ($way{two_phase} ? '_two_phase' : '');
	return map {
		+{
			%way,
			slot => "${slot}_$_",
			lazy => $_,
			toggle => $_ eq 'on' && $way{toggle},
			publications => 'by_schema, by_table'
		}
	} qw(on off);
}

sub create_twins ()
{
	$node->query(
		join ';',
		map {
			"SELECT pg_create_logical_replication_slot('$_->{slot}', '$_->{plugin}', twophase => $_->{two_phase}::bool)"
		  }
		  map { (twins(plugin => $_, two_phase => 0), twins(plugin => $_, two_phase => 1)) } @plugins);

	# Each slot starts where it was made, and the place from which it restarts decides
	# which invalidations precede its first row.  The first pass gives all slots one
	# confirmed position; the second moves their restart positions up to it.
	my $start = $node->lsn('flush');
	$node->query("SELECT pg_replication_slot_advance(slot_name, '$start') FROM pg_replication_slots") for 1 .. 2;
	is($node->query('SELECT count(DISTINCT (restart_lsn, confirmed_flush_lsn)) FROM pg_replication_slots'),
		1, 'all slots start at one place');
	return;
}

sub label ($seed, $way)
{
	return "seed $seed: " . join ', ', map { "$_ $way->{$_}" } grep { $way->{$_} } sort keys %$way;
}

sub compare_bytes ($seed, @ways)
{
	my @digests = decode($node, map { twins(%$_, digest => 1) } @ways);
	for my $way (@ways)
	{
		my ($lazy, $stock) = splice @digests, 0, 2;
		$total{rows} += $stock->[0][0];
		same_rows($lazy, $stock, label($seed, $way))
		  or $way->{consume}
		  or same_rows((decode($node, twins(%$way)))[ 0, 1 ], 'the rows behind those digests');
	}
	return;
}

# Stock's own stream is the reference only if its blocks are certain.
sub compare_committed ($seed, $plugin, $two_phase, @ways)
{
	my %common = (plugin => $plugin, two_phase => $two_phase);
	my ($buffered, @outputs) = decode(
		$node,
		(twins(%common))[1],
		map { (twins(%common, %$_))[ $_->{against_twin} ? (0, 1) : 0 ] } @ways);
	my $reference = committed_changes($plugin, $buffered, \my %surviving);
	for my $way (@ways)
	{
		my ($lazy, $stock) =
		  map { committed_changes($plugin, $_, \%surviving) } splice @outputs, 0, $way->{against_twin} ? 2 : 1;
		same_rows($lazy, $stock // $reference, label($seed, { %common, %$way }));
	}
	return;
}

sub add_up_and_drop_twins ()
{
	@total{qw(deferred delivered spilled streamed while_off)} = map { $_ // 0 } split /\|/,
	  $node->query(
		"SELECT sum(snapshots_deferred) FILTER (WHERE slot_name ~ 'on\$') + @{[ $total{deferred} // 0 ]},
			sum(snapshots_delivered) FILTER (WHERE slot_name ~ 'on\$') + @{[ $total{delivered} // 0 ]},
			sum(spill_count) FILTER (WHERE slot_name ~ 'on\$') + @{[ $total{spilled} // 0 ]},
			sum(stream_count) FILTER (WHERE slot_name ~ 'on\$') + @{[ $total{streamed} // 0 ]},
			sum(snapshots_deferred) FILTER (WHERE slot_name ~ 'off\$') + @{[ $total{while_off} // 0 ]}
		FROM headway.decoding JOIN pg_stat_replication_slots USING (slot_name)");
	$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');
	return;
}

sub compare_history ($seed)
{
	my $unlocked = $seed % 2;
	my $history = Headway::Decoding::History->new(
		seed => $seed,
		unlocked => $unlocked,
		wide => $seed % 5 == 0);
	$node->query($history->set_up);
	create_twins();
	my @stops = $node->query($history->script($node, 240, 3)) =~ m{^(\w+/\w+)$}mg;

	# Memory decides how much is sent of what is prepared and rolled back.
	my $uncertain = $history->rolls_back_prepared;
	compare_bytes(
		$seed,
		(   map {
				(   { plugin => $_ },
					{ plugin => $_, memory => '64kB' },
					{ plugin => $_, two_phase => 1, stream => 1 },
					$uncertain ? () : { plugin => $_, two_phase => 1, memory => '64kB' })
			} @plugins),
		{ plugin => 'catalog_probe', toggle => 1 },
		{ plugin => 'catalog_probe', toggle => 1, memory => '64kB' });

	# After an unlocked change, stock's rows depend on when it is streamed.
	my %streamed =
	  $unlocked
	  ? (stream => 'immediate', against_twin => 1)
	  : (stream => 1, memory => '64kB');
	for my $plugin (@plugins)
	{
		compare_committed($seed, $plugin, 0, \%streamed,
			$plugin eq 'catalog_probe' ? { %streamed, toggle => 1 } : ());
		next if !$unlocked && $history->rolls_back_prepared_savepoints;
		compare_committed($seed, $plugin, 1, \%streamed,
			$uncertain && !$unlocked ? { memory => '64kB' } : ());
	}

	# Each later part restarts from a serialized snapshot.
	compare_bytes(
		$seed,
		map { { plugin => $plugins[ $seed % 3 ], two_phase => $seed >> 1 & 1, consume => 1, upto => $_ } } @stops,
		undef);

	add_up_and_drop_twins();
	$node->query($history->tear_down . ($seed % 10 ? '' : '; VACUUM'));
	return;
}

# One server keeps one core busy, so each core gets a server and a share of the seeds.
my @seeds = seeds(10, 1000, 21, 62, 112);
my $share = int((@seeds + $ENV{JOBS} - 1) / $ENV{JOBS});
my $players = Parallel::ForkManager->new($ENV{JOBS});
my %sum;
$players->run_on_wait(sub { cull() }, 1);
$players->run_on_finish(
	sub ($pid, $status, $first_seed, $signal, $dumped_core, $totals)
	{
		ok($totals, "the seeds from $first_seed on ran to their end");
		$sum{$_} += $totals->{$_} for keys %{ $totals // {} };
	});
while (my @own = splice @seeds, 0, $share)
{
	next if $players->start($own[0]);
	$node = decoding_node("from_$own[0]");
	$node->configure(shared_buffers => '64MB', max_wal_size => '256MB');
	$node->start;
	$node->create_extension;
	$node->query('CREATE EXTENSION dblink');
	compare_history($_) for @own;
	$players->finish(0, \%total);
}
$players->wait_all_children;

note join ', ', map { "$_ $sum{$_}" } sort keys %sum;
cmp_ok($sum{$_}, '>', 0, "the lazy twins $_") for qw(deferred delivered spilled streamed);
cmp_ok($sum{delivered}, '<', $sum{deferred}, 'they needed only some of the snapshots');
is($sum{while_off}, 0, 'the other twins deferred nothing');

done_testing();
