# The cluster fault run: seeded rounds of faults and failovers on three nodes, an
# archive and a subscriber.  The modules in t/lib/Headway/FaultRun play and judge them.
#
# CLUSTER_BUILD=stock plays the same rounds on stock, which tells a fault of the
# run from one of ours.  CLUSTER_BUILD=0.2.0 plays them on that release.
use strict;
use warnings FATAL => 'all';

use Headway::FaultRun::Cluster;
use Headway::FaultRun::Judge;
use Headway::FaultRun::Round;
use Headway::Seeds;
use Parallel::ForkManager;
use Test::More;

my $build = $ENV{CLUSTER_BUILD} || 'ours';
my $rounds_a_cluster = 20;

sub cluster_number
{
	my ($seed) = @_;
	return int(($seed - 1) / $rounds_a_cluster);
}

# Plays the rounds on one cluster, or after a fault on a new one.  Returns their results.
sub play_rounds
{
	my @seeds = @_;
	my ($cluster, @results);
	for my $seed (@seeds)
	{
		my ($round, @checks);
		my $survived = eval {
			if (!$cluster)
			{
				srand cluster_number($seed);
				$cluster = Headway::FaultRun::Cluster->new($seed, $build);
				$cluster->launch;
			}
			$round = Headway::FaultRun::Round->new($cluster, $seed);
			$round->play;
			check_nodes($cluster);
			check_consumer($cluster);
			check_subscriber($cluster);
			if (chance(0.25) || $seed == $seeds[-1])
			{
				push @checks, 'the base backup recovers to a point in time';
				check_archive($cluster, "round $seed");
			}
			check_pages($cluster) if $seed == $seeds[-1];
			check_logs($cluster);
			1;
		};
		push @results,
		  {
			seed => $seed,
			fault => $survived ? '' : $@,
			story => [ $round ? $round->story : (), @checks ],
			early_bytes => $round ? $round->{early_bytes} : 0
		  };
		next if $survived && $seed != $seeds[-1];
		$cluster->destroy if $cluster;
		undef $cluster;
	}
	return \@results;
}

my (%seeds_of_cluster, %events);
my $early_bytes = 0;
my @seeds = seeds(12, 500);
push @{ $seeds_of_cluster{ cluster_number($_) } }, $_ for @seeds;

# A round waits about as much as it computes.
my $players = Parallel::ForkManager->new(2 * $ENV{JOBS});
$players->run_on_finish(
	sub {
		for my $result (@{ $_[5] // [] })
		{
			is($result->{fault}, '', "round $result->{seed}: " . join ', ', @{ $result->{story} });
			$events{$_}++ for @{ $result->{story} };
			$early_bytes += $result->{early_bytes};
		}
	});
for my $number (sort { $a <=> $b } keys %seeds_of_cluster)
{
	next if $players->start;
	$players->finish(0, play_rounds(@{ $seeds_of_cluster{$number} }));
}
$players->wait_all_children;

note sprintf '%4d  %s', $events{$_}, $_ for sort keys %events;
my $checks_early_send = $build ne 'stock' && @seeds >= 10;
if ($checks_early_send)
{
	cmp_ok($early_bytes, '>', 0, 'WAL was sent early');
	ok($events{'a standby has WAL that the primary never flushed'}, 'and some of it was never flushed');
}

# The count shows a player that died.
done_testing(@seeds + ($checks_early_send ? 2 : 0));
