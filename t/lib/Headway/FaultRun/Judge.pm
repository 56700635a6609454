# What must hold after each round of the cluster fault run.  Each function dies
# with what it finds wrong.
package Headway::FaultRun::Judge;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Headway::FaultRun::Cluster;
use Headway::Wait;
use PostgreSQL::Test::Utils;

our @EXPORT = qw(check_nodes check_consumer check_subscriber check_archive check_logs check_pages);

sub _check_equal
{
	my ($cluster, $server, @compared) = @_;
	my ($found, $expected) = map { $_->contents(@compared) =~ tr/\n/ /r } $server, $cluster->primary;
	die $server->name . " has $found, and the primary has $expected\n" if $found ne $expected;
	return;
}

# The primary has every acknowledged commit, and the standbys come to equal it.
sub check_nodes
{
	my ($cluster) = @_;
	my $problems = $cluster->ledger->problems($cluster->primary);
	die $cluster->primary->name . ": $problems\n" if $problems;
	$cluster->wait_for_standbys;
	_check_equal($cluster, $_, @tables, 'scratch') for $cluster->standbys;
	return;
}

# The consumer has got every change that a slot which never skips has.
sub check_consumer
{
	my ($cluster) = @_;
	return if $cluster->{publisher} != $cluster->primary;
	my @changes = split /\n/, $cluster->primary->query(
		"SELECT lsn FROM pg_logical_slot_get_changes('witness', '" . $cluster->flush_marker . "', NULL) WHERE data LIKE 'table public.scratch:%'");
	$cluster->consume;
	my @missed = grep { !$cluster->{consumed}{$_} } @changes;
	die "the consumer never got the changes at @missed\n" if @missed;
	return;
}

# The subscriber equals the primary as soon as it reports the primary's position.
# After a failover it subscribes anew, and under the hold it was not ahead.
sub check_subscriber
{
	my ($cluster) = @_;
	my ($primary, $subscriber) = ($cluster->primary, $cluster->subscriber);
	if ($cluster->{publisher} != $primary)
	{
		$cluster->unsubscribe;
		my $entries = $subscriber->query('SELECT quote_nullable(json_agg(e)) FROM ledger_entries e');
		my $ahead = $primary->query(
			"SELECT count(*) FROM (SELECT * FROM json_populate_recordset(NULL::ledger_entries, $entries) EXCEPT TABLE ledger_entries)");
		die "despite the hold, the subscriber has $ahead commits that the failover took back\n" if $ahead && $cluster->{holds};
		$cluster->subscribe;
		return;
	}

	my $end = $cluster->flush_marker;
	$subscriber->wait_until("SELECT bool_or(latest_end_lsn >= '$end') FROM pg_stat_subscription", 'catch up');
	_check_equal($cluster, $subscriber, @tables);
	return;
}

# The base backup recovers from the archive up to this point in time.  It pauses
# there, so that the next check can go on from it.
sub check_archive
{
	my ($cluster, $point) = @_;
	my ($primary, $backup) = ($cluster->primary, $cluster->{backup});
	my $segment = $primary->query("SELECT pg_walfile_name(pg_create_restore_point('$point') - 1)");
	$primary->query('SELECT pg_switch_wal()');
	wait_for("$segment to be archived", sub { $cluster->has_archived($segment) });
	$cluster->wait_for_archiver($_) for $primary, $cluster->standbys;

	$backup->start(recovery_target_name => $point, recovery_target_action => 'pause');
	$backup->wait_until("SELECT pg_get_wal_replay_pause_state() = 'paused'", 'recover from the archive');
	_check_equal($cluster, $backup, @tables, 'scratch');
	$backup->stop;
	return;
}

# No process has crashed since the last check, but for want of space.
sub check_logs
{
	my ($cluster) = @_;
	for my $server (grep { -e $_->logfile } $cluster->servers)
	{
		my $log = slurp_file($server->logfile, $server->{_log_checked});
		$server->{_log_checked} += length $log;
		die $server->name . " logged $1\n"
		  if $log =~ /(TRAP: .*|PANIC: (?!.*No space left).*|terminated by signal (?:7|8|11)\b.*)/;
	}
	return;
}

# Stops the nodes.
sub check_pages
{
	my ($cluster) = @_;
	for my $node ($cluster->standbys, $cluster->primary)
	{
		$cluster->unsubscribe if $node == $cluster->primary;
		$node->change(synchronous_standby_names => '');
		my $problems = $node->page_problems(tables => ['public.*'], restart => 0);
		die $node->name . ": $problems\n" if $problems;
	}
	return;
}

1;
