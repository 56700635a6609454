# Ratios between variants, taken round by round, with confidence intervals.
#
# A result has "rounds": for each variant, a list with one hash of metrics a round.
package Headway::Bench::Statistics;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use List::Util qw(all any max sum);

our @EXPORT = qw(round_count typical ratio gains verdict is_precise);

# Student's t for a 95% interval.  Past the table, the series is within 0.1%.
sub _student ($degrees_of_freedom)
{
	my @table = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262);
	return $table[ $degrees_of_freedom - 1 ] // 1.96 + 2.372 / $degrees_of_freedom + 3.1 / $degrees_of_freedom**2;
}

# The geometric mean of positive numbers; from two on, with the ends of its interval.
sub _estimate (@samples)
{
	return unless @samples;
	my @logs = map { log } @samples;
	my $mean = sum(@logs) / @logs;
	return { value => exp $mean } if @logs == 1;

	my $margin = _student($#logs) * sqrt(sum(map { ($_ - $mean)**2 } @logs) / $#logs / @logs);
	return { value => exp $mean, low => exp($mean - $margin), high => exp($mean + $margin) };
}

sub _series ($result, $variant, $metric)
{
	return map { $_->{$metric} } ($result->{rounds}{$variant} // [])->@*;
}

sub round_count ($result)
{
	return max 0, map { scalar @$_ } values $result->{rounds}->%*;
}

# A variant's figure: the geometric mean, so that the quotient of two figures is
# their ratio, or the plain mean of a metric that was ever zero.
sub typical ($result, $variant, $metric)
{
	my @values = grep { defined } _series($result, $variant, $metric);
	return !@values ? undef : (any { $_ <= 0 } @values) ? sum(@values) / @values : _estimate(@values)->{value};
}

# The gain of $variant over $over, where above 1 is better; or the plain quotient
# of a named metric.  Returns { value, low, high }, or undef if one did not run.
sub ratio ($result, $variant, $over, $metric = undef)
{
	($variant, $over) = ($over, $variant) if $result->{lower_is_better} && !$metric;
	my ($above, $below) = map { [ _series($result, $_, $metric // $result->{metrics}[0]) ] } $variant, $over;
	return scalar _estimate(map { $above->[$_] / $below->[$_] } grep { $above->[$_] && $below->[$_] } 0 .. $#$above);
}

# Maps each variant that has the same load as the first to its gain over that.
sub gains ($result)
{
	my ($base, @others) = $result->{variants}->@*;
	my $exempt = $result->{no_gains};
	my %has_none = map { $_ => 1 } ref $exempt ? @$exempt : $exempt ? @others : ();
	return { map { $_ => ratio($result, $_, $base) } grep { !$has_none{$_} } @others };
}

# A target is met or missed only if the whole interval says so.
sub verdict ($target, $ratio)
{
	my ($least, $most) = $target->@{qw(at_least at_most)};
	my @ends = map { $_ // $ratio->{value} } $ratio->@{qw(low high)};
	my $good_ends = grep { defined $least ? $_ >= $least : $_ <= $most } @ends;
	return (qw(missed undecided met))[$good_ends];
}

# Does every interval of a gain or a target reach no further than $fraction from
# its value?  A workload with neither is judged by its first metric.
sub is_precise ($result, $fraction)
{
	my @estimates = grep { defined } (
		values gains($result)->%*,
		map { ratio($result, $_->@{qw(variant over metric)}) } ($result->{targets} // [])->@*);
	@estimates = map { _estimate(grep { $_ } _series($result, $_, $result->{metrics}[0])) } $result->{variants}->@*
	  unless @estimates;
	return all { $_->{high} && $_->{high} <= $_->{value} * (1 + $fraction) } @estimates;
}

1;
