# The benchmark's arithmetic, on figures whose answers are known.
use v5.36;
use warnings FATAL => 'all';

use lib 'bench/lib';
use Headway::Bench::Process;
use Headway::Bench::Statistics;
use Test::More;

sub result ($off, $on, %more)
{
	my %rounds = (off => [ map { { TPS => $_ } } @$off ], on => [ map { { TPS => $_ } } @$on ]);
	return { variants => [qw(off on)], metrics => ['TPS'], rounds => \%rounds, %more };
}

sub gain ($result)
{
	return sprintf '%.3f %.3f %.3f', ratio($result, 'on', 'off')->@{qw(low value high)};
}

my $drifting = result([ 100, 200, 50 ], [ 150, 300, 75 ]);
is(gain($drifting), '1.500 1.500 1.500', 'a drift that hits both variants cancels out');
ok(is_precise($drifting, 0.01), '... and needs no more rounds');
is(gain({ %$drifting, lower_is_better => 1 }), '0.667 0.667 0.667', 'more of a cost is a loss');

# The logarithms to base 2 are 0, 1 and 2, so the ends are 2 ** (1 +- 4.303 / sqrt 3).
my $noisy = result([ 1, 1, 1 ], [ 1, 2, 4 ]);
is(gain($noisy), '0.357 2.000 11.192', "the interval is Student's");
ok(!is_precise($noisy, 0.5), 'a wide interval needs more rounds');

my @targets = map { ({ at_least => $_ }, { at_most => $_ }) } 0.3, 2, 12;
is( join(' ', map { verdict($_, ratio($noisy, 'on', 'off')) } @targets),
	'met missed undecided undecided missed met',
	'only the whole interval decides a target');

my $before = family_cpu_seconds($$);
system $^X, '-e', '1 while (times)[0] < 0.2';
cmp_ok(family_cpu_seconds($$) - $before, '>=', 0.18, 'the CPU time of a child that has ended counts');

done_testing();
