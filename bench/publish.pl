#!/usr/bin/perl
# Copies a full run's tables and charts into the manual: publish.pl RESULTS_DIR
use v5.36;
use warnings FATAL => 'all';
use autodie;

use File::Basename;
use File::Copy;
use File::Path qw(make_path);
use FindBin;

sub contents ($path)
{
	open my $file, '<', $path;
	local $/ = undef;
	return <$file>;
}

my $results = shift // die "usage: $0 RESULTS_DIR\n";
my $docs = "$FindBin::Bin/../docs";
my $page = contents("$docs/benchmarks.md");

# A feature's tables are all that follows its introduction.
$page =~ s{^(\#\#\ (.+)\n(?:(?!\#).*\n)*) \#\#\#\ (?s:.*?) (?=^\#\#\ |\z)}
  {$1 . contents("$results/" . (lc($2) =~ tr/ /_/r) . '/results.md')}gmex;

for my $chart ('gains.svg', $page =~ m{\]\(benchmarks/(\S+\.svg)\)}g)
{
	make_path(dirname("$docs/benchmarks/$chart"));
	copy("$results/$chart", "$docs/benchmarks/$chart") or die "could not copy $results/$chart: $!\n";
}
open my $file, '>', "$docs/benchmarks.md";
print $file $page =~ s/\n+\z/\n/r;
close $file;
