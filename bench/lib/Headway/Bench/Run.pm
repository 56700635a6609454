# What a workload's callbacks share: its nodes, its charts and its own keys.
package Headway::Bench::Run;

use v5.36;
use warnings FATAL => 'all';

use File::Path qw(rmtree);
use Headway::Bench::Process;
use Headway::Node;
use List::Util qw(max sum0);
use Time::HiRes qw(time);

sub new ($class, $workload, $demo)
{
	return bless {
		_workload => $workload,
		_demo => $demo,
		_nodes => [],
		_charts => {}
	}, $class;
}

sub is_demo ($self)
{
	return $self->{_demo};
}

sub disk ($self)
{
	return $self->{_workload}{disk};
}

# The length of one measurement.  The demo has a single round, so it needs longer.
sub seconds ($self)
{
	return $ENV{BENCH_SECONDS} || max($self->{_workload}{seconds} // 1, $self->is_demo ? 4 : 0);
}

sub node ($self, $name, %options)
{
	my $disk = $self->{_workload}{disk};
	local $PostgreSQL::Test::Utils::tmp_check =
	  ref $disk ? $PostgreSQL::Test::Utils::tmp_check : $ENV{REAL_DISK_DIR};
	my $node =
	  Headway::Node->new($name, ref $disk ? (disk => $disk) : (), %options);
	push $self->{_nodes}->@*, $node;
	return $node;
}

# The CPU time that all running servers have used since they started.
sub cpu_seconds ($self)
{
	return sum0 map { family_cpu_seconds($_) } grep { defined } map { $_->{_pid} } $self->{_nodes}->@*;
}

# Runs code that does so many transactions, and returns the figures of that.
sub timed ($self, $transactions, $code)
{
	my ($cpu_before, $start) = ($self->cpu_seconds, time);
	$code->();
	my $seconds = time - $start;
	return {
		seconds => $seconds,
		TPS => $transactions / $seconds,
		transactions => $transactions,
		cpu_seconds => $self->cpu_seconds - $cpu_before
	};
}

sub remove_nodes ($self)
{
	for my $node (reverse splice $self->{_nodes}->@*)
	{
		$node->stop('immediate');
		rmtree($node->basedir);
	}
	return;
}

sub chart ($self, $name, %chart)
{
	$self->{_charts}{$name} = \%chart;
	return;
}

sub charts ($self)
{
	return $self->{_charts};
}

1;
