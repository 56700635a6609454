# Turns measured rounds into tables, CSV and charts.
package Headway::Bench::Report;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use File::Path qw(make_path);
use Headway::Bench::Chart;
use JSON::PP;
use List::Util qw(max min);
use PostgreSQL::Test::Utils qw(slurp_file);

our @EXPORT = qw(demo_table workload_table save_result save_headline);

sub _values ($result, $variant, $metric)
{
	return grep { defined }
	  map { $_->{$metric} } ($result->{rounds}{$variant} // [])->@*;
}

sub _rounds ($result)
{
	return max map { scalar @$_ } values $result->{rounds}->%*;
}

sub _median ($result, $variant, $metric)
{
	my @sorted = sort { $a <=> $b } _values($result, $variant, $metric);
	return @sorted
	  ? ($sorted[ $#sorted / 2 ] + $sorted[ @sorted / 2 ]) / 2
	  : undef;
}

# The gain, where above 1 is better; or the plain quotient of a named metric.
sub _ratio ($result, $variant, $over, $metric = undef)
{
	my @pair = map { _median($result, $_, $metric // $result->{metrics}[0]) } $variant, $over;
	@pair = reverse @pair if $result->{lower_is_better} && !$metric;
	return defined $pair[0] && $pair[1] ? $pair[0] / $pair[1] : undef;
}

sub _times ($ratio)
{
	return defined $ratio ? sprintf('%.2fx', $ratio) : '-';
}

sub _disk_name ($disk)
{
	return 'real disk' unless ref $disk;
	my @limits = (
		$disk->{sync_ms} ? "$disk->{sync_ms} ms syncs" : (),
		$disk->{read_ms} ? "$disk->{read_ms} ms reads" : (),
		$disk->{megabytes_per_second}
		? "$disk->{megabytes_per_second} MB/s"
		: ());
	return 'modelled disk, ' . (join(', ', @limits) || 'no delay');
}

sub _table (@rows)
{
	my @widths = map {
		my $column = $_;
		max map { length $_->[$column] } @rows
	} 0 .. $rows[0]->$#*;
	splice @rows, 1, 0, [ map { '-' x $_ } @widths ];
	my $format = join(' ', '|', map { "%-${_}s |" } @widths) . "\n";
	return join '', map { sprintf $format, @$_ } @rows;
}

sub _demo_row ($result)
{
	my $metric = $result->{metrics}[0];
	return [
		$result->{feature},
		(   map { round_figure(_median($result, $_, $metric)) . " $metric" }
			  qw(off on)),
		_times(_ratio($result, 'on', 'off')),
		_disk_name($result->{disk})
	];
}

sub demo_table (@results)
{
	return _table([qw(feature off on gain disk)], map { _demo_row($_) } @results)
	  . "\nThe data was checked after each workload.\n";
}

sub _variant_row ($result, $variant)
{
	my $metric = $result->{metrics}[0];
	my @values = _values($result, $variant, $metric);
	my $median = _median($result, $variant, $metric);
	return [
		$variant,
		round_figure($median),
		$median
		? sprintf('%.0f%%', 100 * (max(@values) - min(@values)) / $median)
		: '-',
		_times(_ratio($result, $variant, $result->{variants}[0])),
		map { round_figure(_median($result, $variant, $_)) }
		  $result->{metrics}->@[ 1 .. $result->{metrics}->$#* ]
	];
}

sub _target_line ($result, $target)
{
	my $metric = $target->{metric} // 'gain';
	my $ratio = _ratio($result, $target->@{qw(variant over metric)});
	return '' unless defined $ratio;

	# A time does not repeat even to the second decimal; a single count does.
	$ratio = sprintf _rounds($result) == 1 ? '%.3f' : '%.2f', $ratio;
	my ($least, $most) = $target->@{qw(at_least at_most)};
	return sprintf "- %s over %s, %s: %s; the target, %s, is %s.\n",
	  $target->@{qw(variant over)}, $metric, "${ratio}x",
	  defined $least ? "at least ${least}x" : "at most ${most}x",
	  (defined $least ? $ratio >= $least : $ratio <= $most) ? 'met' : 'missed';
}

sub workload_table ($result)
{
	my ($first, @others) = $result->{metrics}->@*;
	my $rounds = _rounds($result);
	my $targets = join '',
	  map { _target_line($result, $_) } ($result->{targets} // [])->@*;
	my @rows = ([ 'variant', $first, 'spread', 'gain', @others ], map { _variant_row($result, $_) } $result->{variants}->@*);

	if ($result->{no_gains}) { splice @$_, 3, 1 for @rows }
	if ($rounds == 1) { splice @$_, 2, 1 for @rows }
	return ucfirst(_disk_name($result->{disk}))
	  . ($rounds == 1 ? "; one round.\n\n" : "; medians of $rounds rounds.\n\n")
	  . _table(@rows)
	  . ($targets && "\n$targets");
}

sub _csv_lines ($result)
{
	my @lines;
	for my $variant ($result->{variants}->@*)
	{
		while (my ($index, $round) = each $result->{rounds}{$variant}->@*)
		{
			push @lines, map {
				sprintf qq{%s,"%s","%s",%d,"%s",%s\n}, $result->{name},
				  _disk_name($result->{disk}), $variant, $index + 1, $_,
				  $round->{$_}
			} grep { defined $round->{$_} } $result->{metrics}->@*;
		}
	}
	return @lines;
}

sub _bars ($result)
{
	my ($base, @others) = $result->{variants}->@*;
	return if $result->{no_gains};
	return map { [ "$result->{name}: $_", $_, _ratio($result, $_, $base) ] }
	  grep { _ratio($result, $_, $base) } @others;
}

sub _write ($path, @text)
{
	open my $file, '>', $path or die "could not write $path: $!\n";
	print $file @text;
	close $file or die "could not write $path: $!\n";
	return;
}

sub save_headline ($results_directory, @results)
{
	_write("$results_directory/gains.svg",
		ratio_chart(map { [ $_->{feature} =~ tr/_/ /r, 'on', _ratio($_, 'on', 'off') ] } @results));
	return;
}

# Stores one result, and rewrites its feature's report from all that is stored.
sub save_result ($results_directory, $result, @workload_names)
{
	my $directory = "$results_directory/$result->{feature}";
	make_path($directory);
	_write("$directory/$result->{name}.json", encode_json($result));
	for my $name (keys $result->{charts}->%*)
	{
		_write("$directory/$name.svg", line_chart($result->{charts}{$name}->%*));
	}

	my @results = map { decode_json(slurp_file($_)) }
	  grep { -e } map { "$directory/$_.json" } @workload_names;
	_write("$directory/results.md",
		map { ('### ', $_->{title} =~ s/^(?!\w+bench)(.)/\u$1/r, "\n\n", workload_table($_), "\n") }
		  @results);
	_write(
		"$directory/results.csv",
		"workload,disk,variant,round,metric,value\n",
		map { _csv_lines($_) } @results);
	_write("$directory/gains.svg", ratio_chart(map { _bars($_) } @results));
	return;
}

1;
