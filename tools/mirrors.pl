#!/usr/bin/env perl
# Compares patched PostgreSQL source with the sums in extension/mirrors.txt.
#
#   mirrors.pl check SOURCE [RELEASE]    fail if a listed part differs
#   mirrors.pl record SOURCE             take the source's sums and release
#   mirrors.pl refresh SOURCE            record, unless the release is another
use strict;
use warnings FATAL => 'all';

use Digest::SHA qw(sha256_hex);
use File::Glob  qw(bsd_glob);
use FindBin;

my ($action, $source, $server_release) = @ARGV;
die "usage: $0 check|record|refresh SOURCE\n" unless defined $source && $action =~ /\A(check|record|refresh)\z/;
my $list = "$FindBin::RealBin/../extension/mirrors.txt";

sub contents
{
	my ($path) = @_;
	open my $file, '<', $path or die "could not read $path: $!\n";
	local $/ = undef;
	my $text = <$file>;
	close $file;
	return $text;
}

# The sum of a function, or of the lines that match /PATTERN/.  Comments and
# spacing do not count.
sub sum_of
{
	my ($paths, $part) = @_;
	my $code = join '', map { contents($_) } grep { -f } bsd_glob(quotemeta($source) . "/$paths");
	my ($pattern) = $part =~ m{\A/(.*)/\z};
	$code =~ s{/\*.*?\*/}{}gs;
	my @found = defined $pattern ? grep { /$pattern/ } split /\n/, $code : $code =~ /^\Q$part\E\(.*?^}/msg;
	return @found ? substr(sha256_hex(join('', @found) =~ s/\s+//gr), 0, 8) : 'absent';
}

my ($release) = -f "$source/configure" ? contents("$source/configure") =~ /^PACKAGE_VERSION='(.*)'/m : ();
die "$source is not the source of PostgreSQL ${\ ($server_release // 18)}; name the patched source of this server with PG_SOURCE=\n"
  if !defined $release || $release ne ($server_release // $release);

my $text = contents($list);
my ($recorded_release) = $text =~ /^release (\S+)/m;
exit if $action eq 'refresh' && $release ne $recorded_release;

my @paragraphs = split /(?<=\n\n)/, $text;
my $complaints = '';
for my $paragraph (@paragraphs)
{
	my $changed = '';
	for my $line ($paragraph =~ /^\S+ +(?:src|contrib)\/.*/mg)
	{
		my ($recorded, $paths, $part) = split ' ', $line, 3;
		my $sum = sum_of($paths, $part);
		die "$paths has no $part; correct $list\n" if $sum eq 'absent' && $action ne 'check';
		$changed .= "\t$part in $paths\n" if $sum ne $recorded;
		$paragraph =~ s/^\Q$line\E$/$sum $paths $part/m;
	}
	$complaints .= join('', $paragraph =~ /^# (.*\n)/mg) . $changed if $changed;
}

if ($action ne 'check')
{
	my $updated = join('', @paragraphs) =~ s/^release \K\S+/$release/mr;
	exit if $updated eq $text;
	open my $file, '>', $list or die "could not write $list: $!\n";
	print {$file} $updated;
	close $file or die "could not write $list: $!\n";
}
elsif ($complaints)
{
	die "This source of PostgreSQL $release changes code that pg_headway mirrors from $recorded_release:\n\n$complaints\n"
	  . "Use a release of pg_headway that is made for $release.  Or review each change, adapt the extension,\n"
	  . "and run: tools/mirrors.pl record $source\n";
}
