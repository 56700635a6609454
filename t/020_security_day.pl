# The manual's steps for a security release take a loaded cluster with every
# feature to stock and back, one server at a time.
use strict;
use warnings FATAL => 'all';

use Headway::AllFeatures;
use Headway::Manual;
use PostgreSQL::Test::Utils;
use Test::More;

my ($turn_off, $stop_and_check) = commands_under('docs/operations.md', 'To stock');
my ($restore) = commands_under('docs/operations.md', 'Back to pg_headway');

my $cluster = Headway::AllFeatures->new;
my ($primary, $standby, $subscriber) = my @nodes = $cluster->nodes;
my $ledger = $cluster->ledger;
$subscriber->set('pg_headway.preserve_commit_order' => 'off');

sub follow
{
	my ($node, $commands, $name) = @_;
	local %ENV = ($node->_get_env, PGDATA => $node->data_dir, PGDATABASE => 'postgres');
	command_ok([ 'timeout', $PostgreSQL::Test::Utils::timeout_default, 'bash', '-ec', $commands ], $node->name . ": $name");
	return;
}

# The load goes on throughout, but for the primary's own restart.
sub switch_binaries
{
	my ($node, $stock, $stop) = @_;
	$stop->();
	$node->stop('fast', fail_ok => 1);
	$ledger->stop(errors_ok => 1) if $node == $primary;
	$node->use_stock($stock);
	$node->start;
	$ledger->start($primary, clients => 8) if $node == $primary;
	$cluster->work;
	return;
}

sub settings
{
	return join "\n", map { $_->query(q{SELECT name, setting FROM pg_settings WHERE name LIKE 'pg\_headway.%' ORDER BY name}) } @nodes;
}

$ledger->start($primary, clients => 8);
$cluster->every_feature_runs('at first');
my $settings = settings();

follow($_, $turn_off, 'the features are turned off') for $primary, $subscriber, $standby;
for my $node ($standby, $subscriber, $primary)
{
	switch_binaries($node, 1, sub { follow($node, $stop_and_check, 'it stops, and passes the check') });
}
like($_->error_of('TABLE headway.status'), qr/could not access file/, $_->name . ' runs stock binaries') for @nodes;

$_->power_off for @nodes;
$_->power_cut for @nodes;
$ledger->stop(errors_ok => 1);
$_->start for @nodes;
$cluster->nodes_are_equal('after a power cut on stock');

$ledger->start($primary, clients => 8);
switch_binaries($_, 0, sub { }) for $standby, $subscriber, $primary;
for my $node (@nodes)
{
	follow($node, $restore, 'the settings are restored');
	$node->set;
}
is(settings(), $settings, 'each is what it was');
$cluster->every_feature_runs('again');
$ledger->stop;
$cluster->nodes_are_equal('back on pg_headway');
is($_->page_problems(restart => 0), '', $_->name . ' has whole pages') for reverse @nodes;

done_testing();
