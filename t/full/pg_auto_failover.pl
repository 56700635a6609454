# pg_auto_failover with every feature on: a switchover, a failover after a power
# cut, and one in which the chosen standby must first catch up from the other.
use strict;
use warnings FATAL => 'all';

use Headway::AutoFailover;
use Headway::FailoverTool;
use Headway::Ledger;
use List::Util qw(pairmap);
use PostgreSQL::Test::Utils;
use Test::More;

my $monitor = Headway::AutoFailover->new('monitor');
$monitor->create('monitor');
$monitor->append_conf(
	'postgresql.auto.conf', q{
	pgautofailover.health_check_period = 1000
	pgautofailover.health_check_retry_delay = 500
	pgautofailover.node_considered_unhealthy_timeout = 8000
	pgautofailover.primary_demote_timeout = 2000
	pgautofailover.startup_grace_period = 1000});
$monitor->start;
$monitor->wait_until('SELECT true');

my @nodes = map { Headway::AutoFailover->new($_, disk => { power_cuts => 1, sync_ms => 1 }) } qw(one two three);
for my $node (@nodes)
{
	$node->create('postgres', '--name' => $node->name, '--pghost' => $node->host,
		'--monitor' => 'postgres://autoctl_node@127.0.0.1:' . $monitor->port . '/pg_auto_failover');

	# The standbys are copies of the first.
	$node->append_conf('postgresql.auto.conf', join "\n", pairmap { "$a = '$b'" } all_features(), logging_collector => 'off')
	  if $node == $nodes[0];
	$node->start;
	$node->wait_until('SELECT true');
}

# Returns the primary, once the monitor too takes the cluster for whole.
sub whole_cluster
{
	$monitor->poll_query_until('pg_auto_failover',
		"SELECT count(*) = 3 FROM pgautofailover.node WHERE reportedstate = goalstate AND goalstate IN ('primary', 'secondary') AND health = 1")
	  or die 'the cluster does not become whole';
	return wait_for_primary(2, @nodes);
}

my $primary = whole_cluster();
$primary->query('CREATE EXTENSION pg_headway; CREATE EXTENSION amcheck');
my $ledger = Headway::Ledger->new($primary, accounts => 20_000);

# After the primary's power cut: a standby takes over and takes writes, and the old
# primary rejoins meanwhile.
sub fail_over_and_rejoin
{
	my ($when) = @_;
	my ($failed, $log_offset) = ($primary, -s $primary->logfile);
	$ledger->stop;
	$ledger->start(wait_for_primary(1, @nodes));
	$ledger->wait_for_commits(100);
	$failed->start;
	$primary = whole_cluster();
	$ledger->stop;
	nothing_is_lost($when, $ledger, $primary, @nodes);

	# pg_autoctl may log pg_rewind's name and its message as separate lines.
	like(slurp_file($failed->logfile, $log_offset), qr/ (Done!|no rewind required)$/m, 'the old primary rejoined through pg_rewind');
	unlike(slurp_file($failed->logfile, $log_offset), qr{/pg_basebackup }, 'and was not rebuilt');
	return;
}

start_load($ledger, $primary, @nodes);
my $before = $primary;
$monitor->autoctl(qw(perform switchover));
$ledger->stop(errors_ok => 1);
$primary = whole_cluster();
isnt($primary->name, $before->name, 'a switchover moves the primary');
nothing_is_lost('after a switchover', $ledger, $primary, @nodes);

# A standby loses power under load, and the other acknowledges more commits.
sub leave_behind
{
	my ($standby) = @_;
	start_load($ledger, $primary, @nodes);

	# pg_autoctl does not sync the directory after it has made standby.signal.
	$standby->on_disk(sub { system_or_bail('sync', $standby->data_dir) });
	$standby->power_cut;
	$ledger->wait_for_commits(50);
	return;
}

my ($behind, $ahead) = grep { $_ != $primary } @nodes;
leave_behind($behind);
cut_behind_standby($primary, $ahead);
$behind->start;
fail_over_and_rejoin('after a failover');
is($primary->name, $ahead->name, 'of equal candidates, the one with more WAL took over');

# A fast-forward waits for replay to reach the other standby's received position,
# which lies in unconfirmed WAL.
(my $preferred, $ahead) = grep { $_ != $primary } @nodes;
$preferred->autoctl(qw(set node candidate-priority 90));
whole_cluster();
leave_behind($preferred);
cut_behind_standby($primary, $ahead);
$preferred->start;
fail_over_and_rejoin('after a fast-forward');
is($primary->name, $preferred->name, 'the preferred standby took over');
ok($preferred->log_contains('Fast-forward is done'), 'after it caught up from the other');
like(slurp_file((glob $preferred->data_dir . '/pg_wal/*.history')[-1]), qr/\tshared up to .*\s*\z/, 'into its unconfirmed WAL');

is($_->page_problems(restart => 0), '', $_->name . ' has whole pages') for (grep { $_ != $primary } @nodes), $primary;

done_testing();
