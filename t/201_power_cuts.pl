# Seeded power cuts under eviction, DDL, COPY, VACUUM and changes of mode.
use strict;
use warnings FATAL => 'all';

use Headway::Churn;
use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Seeds;
use Test::More;

my %small = (
	shared_buffers => '1MB',
	'pg_headway.double_write_buffers' => '512kB',
	'pg_headway.double_write_log_size' => '2MB',
	max_wal_size => '64MB',
	wal_keep_size => '128MB',
	hot_standby_feedback => 'on');

sub new_cluster
{
	my ($name, %settings) = @_;
	my $primary = Headway::DoubleWriter->launch($name, %small, %settings);
	my $cluster = {
		primary => $primary,
		ledger => Headway::Ledger->new($primary, accounts => 20_000),
		churn => Headway::Churn->new($primary)
	};
	$primary->query('CHECKPOINT');
	return $cluster if $settings{wal_level};

	$cluster->{standby} = $primary->new_standby("${name}_standby", disk => { power_cuts => 1 });
	$cluster->{standby}->start;
	return $cluster;
}

my $restored = 0;
my @changed = qw(public.* pg_class pg_attribute pg_index pg_type pg_depend);

# Runs the load, cuts the power at a random write, and returns what is wrong.
sub problems_after_cut
{
	my ($cluster, $seed, $changes_mode) = @_;
	my ($primary, $ledger, $churn) = @$cluster{qw(primary ledger churn)};
	my @nodes = grep { defined } @$cluster{qw(primary standby)};
	srand $seed;

	$ledger->start($primary);
	$churn->start($primary, $seed);
	$ledger->wait_for_commits(20 + int rand 200);
	if ($changes_mode && rand() < 0.5)
	{
		$primary->protect_by($_) for (qw(full_pages double_writes full_pages))[ 0 .. rand 3 ];
	}

	my $first = $nodes[ rand @nodes ];
	$first->inject_fault(path => '*', on => 'write', action => 'cut', skip => int rand 500);
	$first->wait_for_fault;
	$_->power_off for @nodes;
	$_->power_cut(seed => $seed) for @nodes;
	$ledger->stop;
	my $problems = $churn->stop;

	$primary->configure('pg_headway.torn_page_protection' => 'double_writes') if $changes_mode;
	for my $node (@nodes)
	{
		my $refusal = $node->refusal;
		return $node->name . " does not start: $refusal" if $refusal;
		$restored += $node->double_writes('pages_restored');
	}
	$primary->wait_for_catchup($cluster->{standby}, 'replay', $primary->lsn('flush')) if $cluster->{standby};
	$problems .= $ledger->problems($_) . $churn->problems($_) . $_->page_problems(tables => \@changed) for reverse @nodes;
	return $problems;
}

my @kinds = (
	[ 'checksums' ],
	[ 'no_checksums', init => { no_data_checksums => 1 }, 'pg_headway.double_write_compression' => 'off' ],
	[ 'minimal', wal_level => 'minimal', max_wal_senders => 0, wal_skip_threshold => '64kB' ]);

for my $index (0 .. $#kinds)
{
	my ($name, @settings) = @{ $kinds[$index] };
	my ($cluster, $age);
	for my $seed (grep { $_ % @kinds == $index } seeds(24, 1000))
	{
		# The ledger only grows, and the checks read all of it.
		if (!$cluster || ++$age % 50 == 0)
		{
			$_->stop, $_->clean_node for grep { defined } @$cluster{qw(standby primary)};
			$cluster = new_cluster("${name}_$seed", @settings);
		}
		is(problems_after_cut($cluster, $seed, 1), '', "$name: all is whole after cut $seed")
		  or die "stopping at the first damage; SEEDS=$seed repeats the cut";
	}
	$_->stop for grep { defined } @$cluster{qw(standby primary)};
}
cmp_ok($restored, '>', 0, 'pages were restored from the log');

my $control = new_cluster(
	'unprotected',
	wal_level => 'replica',
	'pg_headway.torn_page_protection' => 'off');
my $damage = '';
$damage ||= problems_after_cut($control, $_, 0) for 1 .. 10;
like($damage, qr/invalid page|checksum/, 'in mode "off" the same cuts corrupt the data');

done_testing();
