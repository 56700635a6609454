# The seeds that a randomised test runs.
package Headway::Seeds;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';

our @EXPORT = qw(seeds);

# 1..$few and those that once found a fault, 1..$many in a full run, or what
# SEEDS names: "7" or "100-199".
sub seeds
{
	my ($few, $many, @once_failed) = @_;
	return $ENV{FULL_RUN} ? (1 .. $many) : (1 .. $few, @once_failed) unless length $ENV{SEEDS};

	my ($first, $last) = $ENV{SEEDS} =~ /^(\d+)(?:-(\d+))?$/;
	$last //= $first;
	croak qq{SEEDS is "$ENV{SEEDS}"; give a number, or a range such as 100-199}
	  unless defined $first && $first <= $last;
	return ($first .. $last);
}

1;
