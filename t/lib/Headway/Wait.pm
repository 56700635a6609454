# Waiting for a condition, with a finer step than poll_query_until's.
package Headway::Wait;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use PostgreSQL::Test::Utils ();
use Time::HiRes qw(sleep time);

our @EXPORT = qw(wait_for);

# Returns the condition's first true value, or dies naming $what.
sub wait_for
{
	my ($what, $condition) = @_;
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;
	my $step = 0.002;
	while (time < $deadline)
	{
		my $value = $condition->();
		return $value if $value;
		sleep $step;
		$step *= 1.5 if $step < 0.05;
	}
	croak "timed out waiting for $what";
}

1;
