# Counts the instructions that a server executes, with Valgrind: unlike hardware
# counters it works in any virtual machine, and the count repeats.
package Headway::Bench::Instructions;

use v5.36;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use File::Temp;
use Headway::Wait;
use List::Util qw(sum);
use PostgreSQL::Test::Utils qw(append_to_file slurp_file system_or_bail);

our @EXPORT = qw(instructions_each);

sub _read_count ($file)
{
	my ($count) = -e $file ? slurp_file($file) =~ /^summary: (\d+)\n/m : ();
	return $count;
}

# Of all processes, from the server's start to its stop.
sub _count ($node, $work)
{
	my $directory = File::Temp->newdir;
	append_to_file("$directory/postgres", <<~'SCRIPT');
		#!/bin/sh
		exec valgrind -q --tool=cachegrind --cache-sim=no \
			--cachegrind-out-file="${0%/*}/%p.count" postgres "$@"
		SCRIPT
	chmod 0700, "$directory/postgres" or croak "could not chmod in $directory: $!";
	{
		local %ENV = $node->_get_env;
		system_or_bail(
			qw(pg_ctl start --timeout=300 -D), $node->data_dir,
			'-l', $node->logfile,
			'-p', "$directory/postgres");
	}
	$node->_update_pid(1);
	my ($postmaster) = slurp_file($node->data_dir . '/postmaster.pid') =~ /^(\d+)/;
	$work->();
	$node->stop;

	# The postmaster writes its count after pg_ctl has seen it go.
	wait_for('the last count', sub { _read_count("$directory/$postmaster.count") });
	return sum map { _read_count($_) // croak "$_ is incomplete" } glob "$directory/*.count";
}

# Runs $work->($units) on the stopped node for a small and a large number of
# units, and returns what one more unit costs.
sub instructions_each ($node, $small, $large, $work)
{
	my @counts = map {
		my $units = $_;
		_count($node, sub { $work->($units) })
	} $small, $large;
	return ($counts[1] - $counts[0]) / ($large - $small);
}

1;
