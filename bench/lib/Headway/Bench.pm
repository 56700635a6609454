# Declares workloads and runs them; bench/README.md has the interface.
package Headway::Bench;

use v5.36;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use File::Basename;
use Headway::Bench::Process;
use Headway::Bench::Report;
use Headway::Bench::Run;
use Headway::Bench::Statistics;
use IPC::Run;
use List::Util qw(uniq);
use PostgreSQL::Test::Utils ();
use Time::HiRes qw(time);

our @EXPORT = qw(workload pgbench expect_equal peak_megabytes process_cpu_seconds);

my $cpu_metric = 'CPU us each';

# The time limit cuts no workload below the first; a narrow interval from fewer
# rounds than the second is too often luck.
my ($fewest_rounds, $fewest_precise_rounds) = (3, 5);

# The README quotes these and the demo's, so they get the second number in any case.
my %is_headline = map { $_ => 1 } qw(
  early_send/local_1 double_writes/distant_standby double_writes/oltp_read_write decoding_cost/published
  decoding_cost/unpublished parallel_apply/small migration/copy migration/whole);

my (@workloads, $loading_feature, $current_run, $terminal);

# PostgreSQL::Test::Utils is about to send standard output to its log.
BEGIN
{
	open $terminal, '>&', \*STDOUT or die "could not duplicate stdout: $!";
	$terminal->autoflush(1);
}

sub workload (%workload)
{
	defined $workload{$_}
	  or croak "a workload needs $_"
	  for qw(name title disk metrics variants measure);
	croak 'the demo checks the data, so its workloads need a check'
	  if $workload{demo} && !$workload{check};
	push @workloads, { %workload, feature => $loading_feature };
	return;
}

sub expect_equal ($what, $got, $expected)
{
	die "DATA DIFFERS: $what\n  got:      $got\n  expected: $expected\n"
	  if $got ne $expected;
	return;
}

sub _latency_percentiles ($directory)
{
	my @microseconds = sort { $a <=> $b }
	  map { PostgreSQL::Test::Utils::slurp_file($_) =~ /^\d+ \d+ (\d+) /mg }
	  glob "$directory/*";
	return (
		'median ms' => $microseconds[ @microseconds * 0.5 ] / 1000,
		'p99 ms' => $microseconds[ @microseconds * 0.99 ] / 1000);
}

sub pgbench ($node, @arguments)
{
	my $logs = grep { $_ eq '--log' || $_ eq '-l' } @arguments;
	my $directory = File::Temp->newdir;
	my $cpu_before = $current_run->cpu_seconds;
	my $output;
	IPC::Run::run(
		[
			'pgbench', @arguments,
			$logs ? "--log-prefix=$directory/latency" : (),
			$node->connstr('postgres')
		],
		'>&' => \$output) or croak "pgbench @arguments failed:\n$output";
	print $output;
	return {
		TPS => ($output =~ /^tps = ([\d.]+)/m)[0] // 0,
		transactions => ($output =~ /actually processed: (\d+)/)[0] // 0,
		cpu_seconds => $current_run->cpu_seconds - $cpu_before,
		$logs ? _latency_percentiles($directory) : ()
	};
}

sub _load ($directory)
{
	for my $file (glob "$directory/*.pl")
	{
		$loading_feature = basename($file, '.pl');
		do $file;
		die "$file: $@" if $@;
	}
	return;
}

sub _variants ($workload, $demo)
{
	return qw(off on) if $demo;
	my @wanted = split /,/, $ENV{BENCH_VARIANTS} // '';
	my %wanted = map { $_ => 1 } @wanted;
	return grep { !@wanted || $wanted{$_} } $workload->{variants}->@*;
}

sub _number_from_environment ($name, $default)
{
	my $value = $ENV{$name} // '';
	return $default if $value eq '';
	die qq{$name="$value" is not a number above zero\n} unless $value =~ /^\s*\d*\.?\d+\s*$/ && $value > 0;
	return $value;
}

# Measures each variant once.  Every other round goes backwards, so that a drift
# of the machine favours none.
sub _add_round ($workload, $run, $result)
{
	my @order = $result->{variants}->@*;
	@order = reverse @order if round_count($result) % 2;
	for my $variant (@order)
	{
		my $figures = $workload->{measure}->($run, $variant);
		if ($figures->{cpu_seconds} && $figures->{transactions})
		{
			$figures->{$cpu_metric} = 1e6 * $figures->{cpu_seconds} / $figures->{transactions};
			$result->{metrics} = [ uniq $workload->{metrics}[0], $cpu_metric, $workload->{metrics}->@* ];
		}
		push $result->{rounds}{$variant}->@*, $figures;
	}
	print $terminal '.';
	return;
}

# $plan has a fixed number of rounds, or else their least number, a precision and a deadline.
sub _needs_round ($result, $plan, $seconds_so_far)
{
	my $rounds = round_count($result);
	return $rounds < $plan->{rounds} if $plan->{rounds};
	return 1 if $rounds < $plan->{fewest_rounds};
	return 0 if time + $seconds_so_far / $rounds > $plan->{deadline};
	return $rounds < $fewest_precise_rounds || !is_precise($result, $plan->{precision});
}

# Returns the workload's description with its rounds and charts.
sub _measure ($workload, $run, $plan)
{
	my $result = {
		$workload->%{qw(feature name title disk metrics lower_is_better no_gains targets demo)},
		variants => [ _variants($workload, $run->is_demo) ],
		rounds => {},
		charts => $run->charts
	};
	die "BENCH_VARIANTS names none of: ", join(', ', $workload->{variants}->@*), "\n" unless $result->{variants}->@*;

	print $terminal "==> $workload->{feature}: $workload->{title} ";
	$workload->{setup}->($run) if $workload->{setup};
	my $start = time;
	_add_round($workload, $run, $result) while _needs_round($result, $plan, time - $start);
	$workload->{check}->($run) if $workload->{check};
	print $terminal "\n";
	return $result;
}

sub _full_name ($workload)
{
	return "$workload->{feature}/$workload->{name}";
}

# ONLY lists features and workloads, each by its whole name or else by its start.
sub _choose ($demo)
{
	my @candidates = grep { !$demo || $_->{demo} } @workloads;
	my @chosen;
	for my $wanted (split /\s*,\s*/, $ENV{ONLY} // '')
	{
		my @named = grep { _full_name($_) eq $wanted } @candidates;
		@named = grep { index(_full_name($_), $wanted) == 0 } @candidates unless @named;
		die qq{"$wanted" in ONLY matches none of:\n}, map { '  ' . _full_name($_) . "\n" } @candidates unless @named;
		push @chosen, @named;
	}
	return @chosen ? uniq @chosen : @candidates;
}

sub _run ($mode, $results_directory)
{
	my $demo = $mode eq 'demo';
	my $rounds = _number_from_environment('BENCH_ROUNDS', undef);
	my $precision = _number_from_environment('BENCH_PRECISION', 2) / 100;
	my $seconds_a_feature = 60 * _number_from_environment('BENCH_MINUTES', 10);
	my @waiting = _choose($demo);

	my (@results, @failed, %feature_ends);
	while (my $workload = shift @waiting)
	{
		# A workload gets an equal share of the time that its feature has left.
		my $end = $feature_ends{ $workload->{feature} } //= time + $seconds_a_feature;
		my $sharers = 1 + grep { $_->{feature} eq $workload->{feature} } @waiting;
		my %plan = (
			rounds => $demo ? 1 : $workload->{rounds} || $rounds,
			fewest_rounds => $workload->{demo} || $is_headline{ _full_name($workload) } ? $fewest_precise_rounds : $fewest_rounds,
			precision => $precision,
			deadline => time + ($end - time) / $sharers);

		$current_run = Headway::Bench::Run->new($workload, $demo);
		my $measured = eval { push @results, _measure($workload, $current_run, \%plan) };
		die $@ if $@ =~ /death by signal/;
		push @failed, _full_name($workload) . ": $@" unless $measured;
		$current_run->remove_nodes;
		print $terminal " failed\n" unless $measured;
		next if $demo || !$measured;
		print $terminal workload_report($results[-1]), "\n";
		save_result($results_directory, $results[-1], @workloads);
	}
	print $terminal $demo ? "\n" . demo_table(@results) : target_summary(@results) if @results;
	die @failed if @failed;
	return;
}

sub main ($workloads_directory, $mode, $results_directory)
{
	Test::More->builder->output(\*STDOUT);
	return 0 if eval {
		_load($workloads_directory);
		_run($mode, $results_directory);
		1;
	};
	print $terminal "\n$@";
	return 1;
}

1;
