# What a workload's callbacks share: its nodes, its charts and its own keys.
package Headway::Bench::Run;

use v5.36;
use warnings FATAL => 'all';

use File::Path qw(rmtree);
use Headway::Node;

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

sub seconds ($self)
{
	return $ENV{BENCH_SECONDS} || $self->{_workload}{seconds} || 5;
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
