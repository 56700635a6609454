#!/usr/bin/perl
# Copies tables and charts into the manual: publish.pl RESULTS_DIR [FEATURE...]
# Without features, it takes all that have results.  Other sections stay as they are.
use v5.36;
use warnings FATAL => 'all';
use autodie qw(open close);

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

my ($results, @features) = @ARGV;
die "usage: $0 RESULTS_DIR [FEATURE...]\n" unless defined $results;
my $docs = "$FindBin::Bin/../docs";
my $page = contents("$docs/benchmarks.md");

@features = map { basename(dirname($_)) } glob qq{"$results"/*/tables.md} unless @features;
die "$results has no results; run make bench\n" unless @features;

# The README's chart exists once each of the demo's workloads has a result.
my @charts = grep { -e "$results/$_" } 'gains.svg';
for my $feature (@features)
{
	die "$results has no results for $feature; run make bench ONLY=$feature\n" unless -e "$results/$feature/tables.md";
	my $heading = ucfirst $feature =~ tr/_/ /r;
	my $tables = contents("$results/$feature/tables.md");

	# A feature's tables are all that follows its introduction.
	$page =~ s{^(\#\#\ \Q$heading\E\n (?:(?!\#).*\n)*) (?s:.*?) (?=^\#\#\ |\z)}{$1$tables}mx
	  or die "docs/benchmarks.md has no section \"## $heading\"; add one\n";
	push @charts, $page =~ m{\]\(benchmarks/(\Q$feature\E/\S+\.svg)\)}g;
}
-e "$results/$_" or die "the manual shows $_, which is not in $results; run the workload that draws it\n" for @charts;

for my $chart (@charts)
{
	make_path(dirname("$docs/benchmarks/$chart"));
	copy("$results/$chart", "$docs/benchmarks/$chart") or die "could not copy $results/$chart: $!\n";
}
open my $file, '>', "$docs/benchmarks.md";
print $file $page =~ s/\n+\z/\n/r;
close $file;
say "Published $_" for @features;
