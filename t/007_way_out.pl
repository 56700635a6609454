# From stock to hooked and back, with every feature used in between, and
# pg_headway_check's verdict at each step.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use PostgreSQL::Test::Utils;
use Test::More;

sub verdict_is
{
	my ($directory, $status, $pattern, $name) = @_;
	my $output;
	my $check = IPC::Run::start([ 'pg_headway_check', $directory ], '>&' => \$output);
	$check->finish;
	is($check->full_result(0) >> 8, $status, "$name: exit status");
	like($output, $pattern, "$name: message");
	return;
}

my $cluster = Headway::AllFeatures->new(stock => 1);
my ($primary, $standby, $subscriber) = my @nodes = $cluster->nodes;
my $ledger = $cluster->ledger;

sub restart_all_on
{
	my (%options) = @_;
	for my $node (@nodes)
	{
		$node->use_stock($options{stock});
		$node->append_conf('postgresql.conf', slurp_file('t/all_features.conf'))
		  unless $options{stock};
		$node->start;
	}
	return;
}

sub commit_and_compare
{
	my ($when) = @_;
	$ledger->start($primary, clients => 8);
	$cluster->work;
	$ledger->stop;
	$cluster->nodes_are_equal($when);
	return;
}

verdict_is($primary->basedir, 2, qr/name a data directory/, 'not a data directory');
verdict_is($primary->data_dir, 2, qr/is running; stop it first/, 'a running server');

commit_and_compare('on stock');
$_->stop for @nodes;
restart_all_on(stock => 0);
$_->create_extension for $primary, $subscriber;
$primary->wait_for_catchup($standby);

$ledger->start($primary, clients => 8);
$cluster->every_feature_runs('on the hooked server');
$_->power_off for @nodes;
$_->power_cut for @nodes;
$ledger->stop;
verdict_is($_->data_dir, 1, qr/NOT safe.*\.required.*stop it cleanly/s, $_->name . ' after a crash')
  for @nodes;

# The manual's steps: the primary first, then its standby once images are back.
$_->start for @nodes;
$primary->query('INSERT INTO long_running DEFAULT VALUES');
for my $node ($primary, $subscriber, $standby)
{
	$node->set(
		'pg_headway.early_send' => 'off',
		'pg_headway.hold_async_senders' => 'off',
		'pg_headway.torn_page_protection' => 'full_pages',
		'pg_headway.lazy_snapshots' => 'off',
		'pg_headway.batch_decoded_output' => 'off',
		'pg_headway.skip_unpublished_changes' => 'off',
		'pg_headway.apply_workers' => 0);
	$node->wait_until(
		"CHECKPOINT; SELECT NOT bool_or(active) FROM headway.status");
	$primary->wait_for_catchup($standby);
}
$_->query('DROP EXTENSION pg_headway; DROP SCHEMA headway') for $primary, $subscriber;
commit_and_compare('without the extension');
$_->stop for @nodes;
verdict_is($_->data_dir, 0, qr/is safe for stock/, $_->name . ' after a clean stop') for @nodes;

restart_all_on(stock => 1);
commit_and_compare('back on stock');
is($_->page_problems(restart => 0), '', $_->name . ' has whole pages') for reverse @nodes;

done_testing();
