# Every link between the project's documents leads to a file, and to a heading in it.
use strict;
use warnings FATAL => 'all';

use File::Basename;
use PostgreSQL::Test::Utils;
use Test::More;

# A heading's anchor, as GitHub makes it.
sub anchors_of
{
	my ($path) = @_;
	return map { lc($_) =~ s/[^\w -]//gr =~ tr/ /-/r } slurp_file($path) =~ /^#+ (.*)/mg;
}

sub leads_somewhere
{
	my ($document, $link) = @_;
	my ($file, $anchor) = split /#/, $link;
	my $path = length $file ? dirname($document) . "/$file" : $document;
	return -e $path && (!defined $anchor || grep { $_ eq $anchor } anchors_of($path));
}

for my $document (glob '*.md */*.md extension/*/*.md')
{
	my @links = grep { !/^\w+:/ } slurp_file($document) =~ /\]\(([^)\s]+)\)/g;
	is(join(' ', grep { !leads_somewhere($document, $_) } @links), '', "the links of $document") if @links;
}

done_testing();
