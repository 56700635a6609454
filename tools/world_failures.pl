#!/usr/bin/perl
# Reads the output of "make check-world" and prints the path of each test that
# failed, or the directory if make failed there for another reason.
use v5.36;

my ($directory, %explained, %failed);
while (my $line = <>)
{
	if ($line =~ /^# \+\+\+ \w+ check in (\S+) \+\+\+/)
	{
		$directory = $1;
	}
	elsif ($line =~ /^not ok +\d+ +[-+] (\S+)/ || $line =~ m{^(t/\S+\.pl) +\(Wstat: [1-9]})
	{
		$failed{"$directory/$1"} = $explained{$directory} = 1;
	}
	elsif ($line =~ /^make.*: \*\*\* \[.*: (?!.*-recurse)\S+\] Error/ && !$explained{ $directory // '' })
	{
		$failed{ $directory // 'the build' } = 1;
	}
}
say for sort keys %failed;
