# What Linux knows of the processes of a server: their CPU time and memory.
package Headway::Bench::Process;

use v5.36;
use warnings FATAL => 'all';

use Exporter 'import';
use List::Util qw(all sum0);
use POSIX qw(sysconf _SC_CLK_TCK);

our @EXPORT = qw(process_cpu_seconds family_cpu_seconds peak_megabytes);

# A file in /proc, or '' if its process has gone.
sub _read ($path)
{
	open my $file, '<', "/proc/$path" or return '';
	local $/ = undef;
	my $text = <$file>;
	close $file;
	return $text // '';
}

sub process_cpu_seconds ($pid)
{
	return ((split ' ', _read("$pid/schedstat"))[0] // 0) / 1e9;
}

# The fields of a process's stat file, from the one after its name.
sub _stat ($pid)
{
	return split ' ', _read("$pid/stat") =~ s/.*\)//sr;
}

sub _children ($pid)
{
	return grep { ((_stat($_))[1] // 0) == $pid } map { m{(\d+)$} } glob '/proc/[0-9]*';
}

# Of the children that a process has waited for; Linux gives it in ticks of 10 ms.
sub _ended_children_seconds ($pid)
{
	return sum0(grep { defined } (_stat($pid))[ 13, 14 ]) / sysconf(_SC_CLK_TCK);
}

# Of a process and all its children, living or not.
sub family_cpu_seconds ($pid)
{
	my (@children, $seconds);

	# A child that ends meanwhile would count twice, or not at all.
	do
	{
		@children = _children($pid);
		$seconds = sum0(_ended_children_seconds($pid), map { process_cpu_seconds($_) } $pid, @children);
	} until all { -e "/proc/$_" } @children;
	return $seconds;
}

sub peak_megabytes ($pid)
{
	my ($kilobytes) = _read("$pid/status") =~ /VmHWM:\s*(\d+)/;
	return $kilobytes / 1024;
}

1;
