# The seeds that a randomised test runs.
package Headway::Seeds;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';

our @EXPORT = qw(seeds);

# 1..$few, 1..$many in a full run, or what SEEDS names: "7" or "100-199".
sub seeds
{
	my ($few, $many) = @_;
	return (1 .. ($ENV{FULL_RUN} ? $many : $few)) unless length $ENV{SEEDS};

	my ($first, $last) = $ENV{SEEDS} =~ /^(\d+)(?:-(\d+))?$/;
	$last //= $first;
	croak qq{SEEDS is "$ENV{SEEDS}"; give a number, or a range such as 100-199}
	  unless defined $first && $first <= $last;
	return ($first .. $last);
}

1;
