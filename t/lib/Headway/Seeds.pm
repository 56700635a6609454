# The seeds that a randomised test runs.
package Headway::Seeds;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use List::Util qw(max);

our @EXPORT = qw(seeds);

# 1..$few and those that once found a fault, or what SEEDS names: "7" or "100-199".
# A full run has 1..$many, or the share of them that SEED_PERCENT gives.
sub seeds
{
	my ($few, $many, @once_failed) = @_;
	$many = max($few, int($many * ($ENV{SEED_PERCENT} || 100) / 100));
	return $ENV{FULL_RUN} ? (1 .. $many) : (1 .. $few, @once_failed) unless length $ENV{SEEDS};

	my ($first, $last) = $ENV{SEEDS} =~ /^(\d+)(?:-(\d+))?$/;
	$last //= $first;
	croak qq{SEEDS is "$ENV{SEEDS}"; give a number, or a range such as 100-199}
	  unless defined $first && $first <= $last;
	return ($first .. $last);
}

1;
