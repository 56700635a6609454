# Turns measured rounds into tables, CSV and charts.
package Headway::Bench::Report;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use File::Path qw(make_path);
use Headway::Bench::Chart;
use Headway::Bench::Statistics;
use JSON::PP;
use List::Util qw(max);
use PostgreSQL::Test::Utils qw(slurp_file);

our @EXPORT = qw(demo_table workload_report target_summary save_result);

# A single count repeats to more decimals than a time does.
sub _times ($ratio, $decimals = 2)
{
	return $ratio ? sprintf('%.*fx', $decimals, $ratio->{value}) : '-';
}

sub _interval ($ratio)
{
	return $ratio && $ratio->{high} ? sprintf('%.2f to %.2f', $ratio->@{qw(low high)}) : '-';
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
		(   map { round_figure(typical($result, $_, $metric)) . " $metric" }
			  qw(off on)),
		_times(ratio($result, 'on', 'off')),
		_disk_name($result->{disk})
	];
}

sub demo_table (@results)
{
	return _table([qw(feature off on gain disk)], map { _demo_row($_) } @results)
	  . "\nThe data was checked after each workload.\n";
}

# The table that the manual shows: a row for each variant, and no targets.
sub _workload_table ($result)
{
	my ($first, @others) = $result->{metrics}->@*;
	my ($rounds, $gains) = (round_count($result), gains($result));
	my @gain_columns = !%$gains ? () : $rounds == 1 ? 'gain' : ('gain', '95% interval');
	my @rows = [ 'variant', $first, @gain_columns, @others ];

	for my $variant ($result->{variants}->@*)
	{
		my $gain = $gains->{$variant};
		my @gain_cells = (_times($gain, $rounds == 1 ? 3 : 2), _interval($gain));
		my ($figure, @other_figures) = map { round_figure(typical($result, $variant, $_)) } $first, @others;
		push @rows, [ $variant, $figure, @gain_cells[ 0 .. $#gain_columns ], @other_figures ];
	}
	return ucfirst(_disk_name($result->{disk})) . ($rounds == 1 ? "; one round.\n\n" : "; $rounds rounds.\n\n") . _table(@rows);
}

# A row for each target whose variants ran.
sub _target_rows ($result)
{
	my @rows;
	for my $target (($result->{targets} // [])->@*)
	{
		my $ratio = ratio($result, $target->@{qw(variant over metric)}) or next;
		push @rows,
		  [
			"$result->{feature}/$result->{name}",
			"$target->{variant} over $target->{over}, " . ($target->{metric} // 'gain'),
			_times($ratio, $ratio->{high} ? 2 : 3),
			_interval($ratio),
			defined $target->{at_least} ? "at least $target->{at_least}x" : "at most $target->{at_most}x",
			verdict($target, $ratio)
		  ];
	}
	return @rows;
}

sub target_summary (@results)
{
	my @rows = map { _target_rows($_) } @results;
	return @rows ? _table([ 'workload', 'compares', 'ratio', '95% interval', 'target', 'verdict' ], @rows) : '';
}

sub workload_report ($result)
{
	return join "\n", _workload_table($result), target_summary($result) || ();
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
	my $gains = gains($result);
	return map { [ "$result->{name}: $_", $_, $gains->{$_}{value} ] } grep { $gains->{$_} } $result->{variants}->@*;
}

sub _write ($path, @text)
{
	open my $file, '>', $path or die "could not write $path: $!\n";
	print $file @text;
	close $file or die "could not write $path: $!\n";
	return;
}

sub _result_file ($results_directory, $workload)
{
	return "$results_directory/$workload->{feature}/$workload->{name}.json";
}

sub _stored_results ($results_directory, @workloads)
{
	return map { decode_json(slurp_file($_)) } grep { -e } map { _result_file($results_directory, $_) } @workloads;
}

sub _sections ($describe, @results)
{
	return map { ('### ', $_->{title} =~ s/^(?!\w+bench|pg_)(.)/\u$1/r, "\n\n", $describe->($_), "\n") } @results;
}

# Charts the demo's workloads for the README, once each has a result.
sub _save_headline ($results_directory, @workloads)
{
	my @results = grep { ratio($_, 'on', 'off') } _stored_results($results_directory, @workloads);
	return if @results < @workloads;
	_write("$results_directory/gains.svg",
		ratio_chart(map { [ $_->{feature} =~ tr/_/ /r, 'on', ratio($_, 'on', 'off')->{value} ] } @results));
	return;
}

# Stores one result, and rewrites its feature's reports from all that is stored.
sub save_result ($results_directory, $result, @all_workloads)
{
	my $directory = "$results_directory/$result->{feature}";
	make_path($directory);
	_write(_result_file($results_directory, $result), encode_json($result));
	for my $name (keys $result->{charts}->%*)
	{
		_write("$directory/$name.svg", line_chart($result->{charts}{$name}->%*));
	}

	my @results = _stored_results($results_directory, grep { $_->{feature} eq $result->{feature} } @all_workloads);
	_write("$directory/results.md", _sections(\&workload_report, @results));
	_write("$directory/tables.md", _sections(\&_workload_table, @results));
	_write("$directory/results.csv", "workload,disk,variant,round,metric,value\n", map { _csv_lines($_) } @results);
	_write("$directory/gains.svg", ratio_chart(map { _bars($_) } @results));
	_save_headline($results_directory, grep { $_->{demo} } @all_workloads);
	return;
}

1;
