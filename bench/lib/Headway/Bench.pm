# Declares workloads and runs them; bench/README.md has the interface.
package Headway::Bench;

use v5.36;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use File::Basename;
use Headway::Bench::Report;
use Headway::Bench::Run;
use IPC::Run;
use PostgreSQL::Test::Utils ();

our @EXPORT = qw(workload pgbench expect_equal peak_megabytes);

my (@workloads, $loading_feature, $terminal);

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

sub peak_megabytes ($pid)
{
	my ($kilobytes) = PostgreSQL::Test::Utils::slurp_file("/proc/$pid/status") =~ /VmHWM:\s*(\d+)/;
	return $kilobytes / 1024;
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

# Returns the workload's description with its rounds and charts.
sub _measure ($workload, $run)
{
	my $demo = $run->is_demo;
	my @variants = _variants($workload, $demo);
	my %rounds;

	print $terminal "==> $workload->{feature}: $workload->{title} ";
	$workload->{setup}->($run) if $workload->{setup};
	for (1 .. ($demo ? 1 : $workload->{rounds} || $ENV{BENCH_ROUNDS} || 3))
	{
		for my $variant (@variants)
		{
			print $terminal '.';
			push $rounds{$variant}->@*, $workload->{measure}->($run, $variant);
		}
	}
	$workload->{check}->($run) if $workload->{check};
	print $terminal "\n";

	return {
		$workload->%{qw(feature name title disk metrics lower_is_better no_gains targets demo)},
		variants => \@variants,
		rounds => \%rounds,
		charts => $run->charts
	};
}

sub _run ($mode, $results_directory)
{
	my $only = $ENV{ONLY} // '';
	my $demo = $mode eq 'demo';
	my @chosen = grep {
		(!$demo || $_->{demo}) && index("$_->{feature}/$_->{name}", $only) == 0
	} @workloads;
	die qq{ONLY="$only" matches none of:\n},
	  map { "  $_->{feature}/$_->{name}\n" } @workloads
	  unless @chosen;

	my (@results, @failed);
	for my $workload (@chosen)
	{
		my $run = Headway::Bench::Run->new($workload, $demo);
		my $measured = eval { push @results, _measure($workload, $run) };
		die $@ if $@ =~ /death by signal/;
		push @failed, "$workload->{feature}/$workload->{name}: $@" unless $measured;
		$run->remove_nodes;
		print $terminal " failed\n" unless $measured;
		next if $demo || !$measured;
		print $terminal workload_table($results[-1]), "\n";
		save_result($results_directory, $results[-1],
			map { $_->{name} }
			grep { $_->{feature} eq $workload->{feature} } @workloads);
	}
	die @failed if @failed;
	save_headline($results_directory, grep { $_->{demo} } @results) unless $demo || $only || $ENV{BENCH_VARIANTS};
	print $terminal "\n", demo_table(@results) if $demo;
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
