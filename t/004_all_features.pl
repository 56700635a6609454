# Every feature at once on a primary, its synchronous standby and a subscriber,
# turned off and on under load and through power cuts.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use Headway::Seeds;
use List::Util qw(shuffle);
use Test::More;

my %values = (
	early_send => [qw(off on)],
	hold_async_senders => [qw(off on)],
	torn_page_protection => [qw(full_pages double_writes)],
	lazy_snapshots => [qw(off on)],
	batch_decoded_output => [qw(off on)],
	skip_unpublished_changes => [qw(off on)],
	apply_workers => [ 0, 4 ]);

my $cluster = Headway::AllFeatures->new;
my ($primary, $standby, $subscriber) = my @nodes = $cluster->nodes;
my $ledger = $cluster->ledger;

sub switch_feature
{
	my ($feature, $on) = @_;
	$_->set("pg_headway.$feature" => $values{$feature}[$on]) for shuffle @nodes;
	return;
}

for my $seed (seeds(2, 10))
{
	srand $seed;
	$ledger->start($primary, clients => 8);
	$cluster->every_feature_runs("at the start of round $seed");
	for my $on (0, 1)
	{
		for my $feature (shuffle sort keys %values)
		{
			switch_feature($feature, $on);
			$cluster->work;
			is($ledger->problems($subscriber, acknowledged => 0),
				'', "the subscriber is consistent with $feature = $values{$feature}[$on]");
		}
	}
	$cluster->every_feature_runs("again after the toggling of round $seed");
	$ledger->stop;
	$cluster->nodes_are_equal("after the toggling of round $seed");

	$ledger->start($primary, clients => 8);
	$cluster->work;
	$_->power_off for @nodes;
	$_->power_cut(seed => $seed) for @nodes;
	$ledger->stop;
	$_->start for @nodes;
	$primary->query('INSERT INTO long_running DEFAULT VALUES');
	$cluster->nodes_are_equal("after the power cut of round $seed");
}

is($_->page_problems(restart => 0), '', $_->name . ' has whole pages')
  for $subscriber, $standby, $primary;

done_testing();
