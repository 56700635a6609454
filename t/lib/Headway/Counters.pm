# Proof that features ran in tests that know nothing of them.
#
# Loaded with "perl -M" into one of PostgreSQL's TAP tests, it appends the features
# that have run on each node to COUNTERS_FILE, before the node stops.
package Headway::Counters;

use strict;
use warnings FATAL => 'all';

# For each feature, the view and the count that shows its work.
my %evidence = (
	early_send => [ wal_senders => 'early_bytes' ],
	double_writes => [ double_writes => 'pages_written' ],
	lazy_snapshots => [ decoding_totals => 'snapshots_deferred' ],
	batched_output => [ decoding_totals => 'messages_sent - sends' ],
	inline_apply => [ apply => 'inline_transactions' ],
	pooled_apply => [ apply => 'parallel_transactions' ]);

# A query for the names of the features that have run since the counters were reset.
sub features_query
{
	return join ' UNION ALL ',
	  map { "SELECT '$_' FROM headway.$evidence{$_}[0] HAVING sum($evidence{$_}[1]) > 0" } sort keys %evidence;
}

sub record
{
	my ($node) = @_;
	return unless defined $node->{_pid};

	# This also runs from END, where $? is the test's exit status.
	local ($?, $@);
	my @statements = (features_query());

	# By then nothing can disturb the test.  A short one may have written no page
	# yet, and the clusters of check-world lack the extension.
	unshift @statements, 'CHECKPOINT',
	  "SET synchronous_commit = local; SET extension_control_path = '$ENV{HEADWAY_PREFIX}/share';
		SET dynamic_library_path = '$ENV{HEADWAY_PREFIX}/lib'; CREATE EXTENSION IF NOT EXISTS pg_headway"
	  if ${^GLOBAL_PHASE} eq 'END';

	# Not on stdin: psql exits at once if the server is dead, and the write would fail.
	my (undef, $rows) = $node->psql(
		'postgres', '',
		extra_params => [ map { ('--command' => $_) } @statements ],
		on_error_stop => 0,
		timeout => 5,
		timed_out => \my $timed_out);
	PostgreSQL::Test::Utils::append_to_file($ENV{COUNTERS_FILE}, "$rows\n") if $rows;
	return;
}

# check-world loads this into every Perl program, and few of them have nodes.
INIT
{
	for my $method ($ENV{COUNTERS_FILE} && $INC{'PostgreSQL/Test/Cluster.pm'} ? qw(stop restart) : ())
	{
		my $glob = $PostgreSQL::Test::Cluster::{$method};
		my $original = *{$glob}{CODE};
		no warnings 'redefine';    ## no critic (ProhibitNoWarnings)
		*{$glob} = sub { record($_[0]); goto &$original };
	}
}

1;
