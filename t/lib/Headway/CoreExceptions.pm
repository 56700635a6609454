# Loaded with "perl -M" into PostgreSQL's TAP tests.  One that
# t/core_exceptions.txt lists gets a TEMP_CONFIG without the settings named there.
package Headway::CoreExceptions;

use strict;
use warnings FATAL => 'all';

use Cwd qw(realpath);
use File::Temp;

sub _lines
{
	my ($path) = @_;
	open my $file, '<', $path or die "could not read $path: $!";
	my @lines = <$file>;
	close $file;
	return @lines;
}

my $configuration;

INIT
{
	my $test = realpath($0) // '';
	for (_lines(__FILE__ =~ s{lib/Headway/\w+\.pm$}{core_exceptions.txt}r))
	{
		my ($path, $settings) = /^([^#\s]\S*) +([\w,]+)/ or next;
		next unless $test =~ m{/\Q$path\E$};
		$settings =~ tr/,/|/;
		$configuration = File::Temp->new;
		print $configuration grep { !/^pg_headway\.($settings) / } _lines($ENV{TEMP_CONFIG});
		$configuration->flush;
		$ENV{TEMP_CONFIG} = $configuration->filename;
	}

	# Bailing out would keep the rest of the directory's tests from running.
	no warnings qw(once redefine);    ## no critic (ProhibitNoWarnings)
	*Test::Builder::BAIL_OUT = sub { die "$_[1]\n" };
}

1;
