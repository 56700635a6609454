# What the tests of failover tools share: every feature on, load that uses the
# features, a primary that dies behind its standbys, and the verdict.
package Headway::FailoverTool;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

our @EXPORT = qw(all_features wait_for_primary start_load cut_behind_standby nothing_is_lost);

# The settings of t/all_features.conf, and so few buffers that pages are written.
sub all_features
{
	return (slurp_file('t/all_features.conf') =~ /^([\w.]+) = '?(\w+)/mg, shared_buffers => '1MB');
}

# Returns the node that takes writes, once so many standbys are in its quorum.
sub wait_for_primary
{
	my ($standbys, @nodes) = @_;
	my $is_ready = "SELECT NOT pg_is_in_recovery() AND count(*) = $standbys
		FROM pg_stat_replication WHERE state = 'streaming' AND sync_state IN ('sync', 'quorum')";
	return wait_for(
		"a primary with $standbys standbys",
		sub {
			(grep { ($_->psql('postgres', $is_ready))[1] eq 't' } @nodes)[0];
		});
}

# Returns once the ledger's commits are sent early, and each node does double writes.
sub start_load
{
	my ($ledger, $primary, @nodes) = @_;
	$ledger->start($primary);
	$ledger->wait_for_commits(500);
	$primary->wait_until('SELECT sum(early_bytes) > 0 FROM headway.wal_senders');
	$_->wait_until('SELECT pages_written > 0 FROM headway.double_writes') for @nodes;
	return;
}

# The standby gets WAL that the primary never flushes, and so ends ahead of it.
sub cut_behind_standby
{
	my ($primary, $standby) = @_;

	# A session's first query reads the catalog, which may have to wait for the stalled WAL.
	my $session = $primary->background_psql('postgres');
	my $flushed = sub { $session->query_safe('SELECT pg_current_wal_flush_lsn()') };
	$flushed->();
	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$primary->wait_for_fault;
	$standby->wait_until("SELECT pg_last_wal_receive_lsn() > '" . $flushed->() . "'");
	$session->quit;
	$primary->power_cut(loss => 100);
	return;
}

# The primary has every acknowledged commit, and the other nodes come to equal it.
sub nothing_is_lost
{
	my ($when, $ledger, $primary, @nodes) = @_;
	my @tables = qw(ledger_accounts ledger_entries);
	$ledger->wait_until_settled($primary);
	my $position = $primary->lsn('flush');
	for my $node (grep { $_ != $primary } @nodes)
	{
		$node->wait_until("SELECT pg_last_wal_replay_lsn() >= '$position'");
		is($node->contents(@tables), $primary->contents(@tables), $node->name . " equals the primary $when");
	}
	is($ledger->problems($primary), '', "the primary has every commit $when");
	return;
}

1;
