# The manual's own commands, for the tests that follow it.
package Headway::Manual;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';

our @EXPORT = qw(commands_under);

# Each block of shell commands between that heading and the next.
sub commands_under
{
	my ($page, $heading) = @_;
	open my $file, '<', $page or croak "could not read $page: $!";
	my $text = do { local $/ = undef; <$file> };
	close $file;

	my ($section) = $text =~ /^#+ \Q$heading\E\n(.*?)(?:^#+ |\z)/ms or croak "$page has no heading \"$heading\"";
	my @blocks;
	while ($section =~ /^( *)```sh\n(.*?)^\1```/msg)
	{
		my ($indentation, $block) = ($1, $2);
		push @blocks, $block =~ s/^$indentation//mgr;
	}
	return @blocks ? @blocks : croak "$page has no commands under \"$heading\"";
}

1;
