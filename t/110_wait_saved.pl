# headway.early_send tells how much sooner commits return than with early send off.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Test::More;

my $commits = 6;
my ($primary, $standby) = Headway::EarlySender->launch_cluster(1);

# Returns the milliseconds of the fastest commit, which a busy machine changes
# least, and those that the view gives as saved for each.
sub run_commits
{
	my ($early) = @_;
	$primary->set('pg_headway.early_send' => $early ? 'on' : 'off');
	$primary->wait_until('SELECT sends_early FROM headway.wal_senders', $early ? 't' : 'f');
	$primary->query('SELECT headway.reset_stats()');
	my $timings = $primary->query("\\timing on\n" . "INSERT INTO t VALUES ('timed');\n" x $commits);
	my ($fastest) = sort { $a <=> $b } $timings =~ /^Time: ([\d.]+) ms/mg;
	is($primary->counter('early_send', 'commits'), $early ? $commits : 0, 'commits count only under early send');
	return ($fastest, $primary->counter('early_send', 'wait_saved_ms') / $commits);
}

# The syncs are so slow that the machine's own delays hardly count.  The shorter
# of the two is what can be saved, so the wrong one would be off by a factor of 3.
for my $syncs ([ 300, 100 ], [ 100, 300 ])
{
	# The estimate of a round trip rises slowly, so it must start afresh.
	$_->set_disk for $primary, $standby;
	$primary->restart;
	$primary->wait_for_catchup($standby);
	$primary->set_disk(sync_ms => $syncs->[0]);
	$standby->set_disk(sync_ms => $syncs->[1]);
	my ($on, $shown) = run_commits(1);
	my ($off) = run_commits(0);
	my $ratio = $shown / ($off - $on);
	ok($ratio > 0.5 && $ratio < 2, "with syncs of $syncs->[0] and $syncs->[1] ms, $shown ms are shown for a commit that took $on instead of $off");
}

done_testing();
