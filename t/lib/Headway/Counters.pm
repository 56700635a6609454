# Proof that features ran in tests that know nothing of them.
#
# Loaded with "perl -M" into one of PostgreSQL's TAP tests, it appends each
# node's counters to COUNTERS_FILE before the node stops.
package Headway::Counters;

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;

my %view_of = (
	early_bytes => 'wal_senders',
	pages_written => 'double_writes',
	snapshots_deferred => 'decoding',
	inline_transactions => 'apply',
	parallel_transactions => 'apply');

sub record
{
	my ($node) = @_;
	return unless defined $node->{_pid};

	# This also runs from END, where $? is the test's exit status.
	local ($?, $@);
	my @statements = map { "SELECT '$_', sum($_) FROM headway.$view_of{$_}" } sort keys %view_of;

	# A short test may end before any page is written.  By then, a checkpoint
	# cannot disturb it.
	unshift @statements, 'CHECKPOINT' if ${^GLOBAL_PHASE} eq 'END';

	# Not on stdin: psql exits at once if the server is dead, and the write would fail.
	my (undef, $rows) = $node->psql(
		'postgres', '',
		extra_params => [ map { ('--command' => $_) } @statements ],
		on_error_stop => 0,
		timeout => 5,
		timed_out => \my $timed_out);
	append_to_file($ENV{COUNTERS_FILE}, "$rows\n") if $rows;
	return;
}

for my $method (qw(stop restart))
{
	my $glob = $PostgreSQL::Test::Cluster::{$method};
	my $original = *{$glob}{CODE};
	no warnings 'redefine';    ## no critic (ProhibitNoWarnings)
	*{$glob} = sub { record($_[0]); goto &$original };
}

1;
