# Bar and line charts as SVG text.
package Headway::Bench::Chart;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use List::Util qw(max min uniq);
use POSIX qw(ceil floor log10);

our @EXPORT = qw(line_chart ratio_chart round_figure);

# Told apart with any colour vision.
my @colours = map { "#$_" } qw(0072b2 d55e00 009e73 cc79a7 e69f00 56b4e9 555555);
my $width = 760;

# About three significant digits, with thousands separated.
sub round_figure ($number)
{
	return '-' unless defined $number;
	return 0 + sprintf('%.3g', $number) if abs $number < 100;
	return sprintf('%.0f', $number) =~ s/(?<=\d)(?=(?:\d{3})+$)/,/gr;
}

sub _text ($x, $y, $anchor, $text, $colour = '#222')
{
	return
	  sprintf
	  qq{<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s">%s</text>\n},
	  $x, $y, $anchor, $colour, $text =~ s/([<&])/'&#' . ord($1) . ';'/ger;
}

sub _rule (@ends)
{
	return sprintf qq{<path d="M%.1f %.1fL%.1f %.1f" stroke="#ccc"/>\n}, @ends;
}

sub _svg ($height, @parts)
{
	return join '',
	  qq{<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 $width $height" },
	  qq{width="$width" font-family="sans-serif" font-size="12">\n},
	  qq{<rect width="$width" height="$height" fill="#fff"/>\n}, @parts,
	  "</svg>\n";
}

# Returns a function from values to pixels, then the values to mark.
sub _axis ($logarithmic, $from, $to, @values)
{
	my @ticks;
	if ($logarithmic)
	{
		my @exponents = map { log10($_) } grep { $_ > 0 } @values;
		my $lowest = floor(min(@exponents) // 0);
		@ticks = map { 10**$_ } $lowest .. max(ceil(max(@exponents) // 0), $lowest + 1);
	}
	else
	{
		my $highest = max(@values) || 1;
		my $step = 10**floor(log10($highest));
		$step /= 2 if $highest / $step < 3;
		@ticks = map { $_ * $step } 0 .. ceil($highest / $step);
	}
	my $scale = sub ($value) { $logarithmic ? log10(max $value, $ticks[0]) : $value };
	my ($low, $high) = map { $scale->($_) } @ticks[ 0, -1 ];
	return (
		sub ($value) {
			$from + ($to - $from) * ($scale->($value) - $low) / ($high - $low);
		},
		@ticks);
}

# Each bar is [label, group, ratio], and grows from 1x on a logarithmic axis.
sub ratio_chart (@bars)
{
	my @ratios = (1, 2, map { $_->[2] } @bars);
	my ($low, $high) = (log10(min @ratios), log10(max @ratios));
	my $x = sub ($ratio) { 320 + 380 * (log10($ratio) - $low) / ($high - $low) };
	my @groups = uniq map { $_->[1] } @bars;
	my %colour = map { $groups[$_] => $colours[ $_ % @colours ] } 0 .. $#groups;
	my $height = 40 + 22 * @bars;

	my @parts = (
		_rule($x->(1), 24, $x->(1), $height - 8),
		_text($x->(1), 16, 'middle', '1x: stock behaviour'));
	while (my ($index, $bar) = each @bars)
	{
		my ($label, $group, $ratio) = @$bar;
		my ($left, $right) = sort { $a <=> $b } $x->(1), $x->($ratio);
		my $y = 30 + 22 * $index;
		push @parts, _text(310, $y + 12, 'end', $label),
		  sprintf(
			qq{<rect x="%.1f" y="%d" width="%.1f" height="16" fill="%s"/>\n},
			$left, $y, $right - $left, $colour{$group}),
		  _text($right + 5, $y + 12, 'start', round_figure($ratio) . 'x');
	}
	return _svg($height, @parts);
}

sub line_chart (%chart)
{
	my ($left, $right, $top, $bottom) = (70, $width - 150, 34, 320);
	my @points = map { @$_ } values $chart{series}->%*;
	my ($x, @x_ticks) = _axis($chart{log}, $left, $right, map { $_->[0] } @points);
	my ($y, @y_ticks) = _axis($chart{log}, $bottom, $top, map { $_->[1] } @points);

	my @parts = (
		_text(10, 18, 'start', $chart{y}),
		_text(($left + $right) / 2, $bottom + 38, 'middle', $chart{x}),
		map({ _text($x->($_), $bottom + 18, 'middle', round_figure($_)) } @x_ticks),
		map {
			(   _rule($left, $y->($_), $right, $y->($_)),
				_text($left - 6, $y->($_) + 4, 'end', round_figure($_)))
		} @y_ticks);
	my @names = sort keys $chart{series}->%*;
	while (my ($index, $name) = each @names)
	{
		my $colour = $colours[ $index % @colours ];
		my $line = join ' ',
		  map { sprintf '%.1f,%.1f', $x->($_->[0]), $y->($_->[1]) }
		  $chart{series}{$name}->@*;
		push @parts,
		  qq{<polyline points="$line" fill="none" stroke="$colour" stroke-width="2"/>\n},
		  _text($right + 14, $top + 4 + 18 * $index, 'start', $name, $colour);
	}
	return _svg($bottom + 50, @parts);
}

1;
