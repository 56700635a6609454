# A node with early send on, and ways to give its standbys real unconfirmed WAL.
package Headway::EarlySender;

use strict;
use warnings FATAL => 'all';

use feature 'state';
use parent 'Headway::Node';

use Headway::Link;
use Headway::Rewind;
use PostgreSQL::Test::Utils;

# Takes settings, and "init" for the options of init.  Returns a running primary
# with 1 MB segments and a table t.
sub launch
{
	my ($class, $name, %settings) = @_;
	my $self = $class->new($name, disk => { power_cuts => 1 });
	$self->init(allows_streaming => 'logical', extra => ['--wal-segsize=1'], %{ delete $settings{init} // {} });
	$self->configure(
		'pg_headway.early_send' => 'on',
		wal_keep_size => '256MB',
		autovacuum => 'off',
		checkpoint_timeout => '1h',
		%settings);
	$self->start;
	$self->query('CREATE EXTENSION pg_headway; CREATE EXTENSION amcheck; CREATE TABLE t (what text)');
	create_rewind_role($self);

	# Page images for hint bits would use up the lead.
	$self->query('VACUUM (FREEZE)');
	return $self;
}

# Returns a primary and its standbys, which are a quorum of one, at the start of
# a segment.  Takes the settings of launch.
sub launch_cluster
{
	my ($class, $standby_count, %settings) = @_;
	state $serial = 0;
	$serial++;
	my $primary = $class->launch("primary$serial", %settings);
	my @standbys = map { $primary->add_standby("standby${serial}_$_") } 1 .. $standby_count;
	$primary->set(synchronous_standby_names => 'ANY 1 (' . join(',', map { $_->name } @standbys) . ')');
	$primary->start_segment(@standbys);
	return ($primary, @standbys);
}

# Has a running standby stream over a Headway::Link, and returns that.
sub link_to
{
	my ($self, $upstream) = @_;
	my $link = Headway::Link->new($upstream);
	my $receiver = $self->query('SELECT coalesce(max(pid), 0) FROM pg_stat_wal_receiver');
	$self->set(primary_conninfo => $link->connstr($upstream) . ' application_name=' . $self->name);
	$self->wait_until("SELECT pid <> $receiver AND status = 'streaming' FROM pg_stat_wal_receiver");
	$upstream->wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE application_name = '" . $self->name . "'");
	$upstream->wait_for_catchup($self);
	return $link;
}

sub signal_receiver
{
	my ($self, $signal) = @_;
	kill $signal, $self->query('SELECT pid FROM pg_stat_wal_receiver');
	return;
}

# Returns a running standby that has caught up.
sub add_standby
{
	my ($self, $name, %settings) = @_;
	my $standby = $self->new_standby($name, disk => { power_cuts => 1 });
	$standby->configure(%settings) if %settings;
	$standby->start;
	$self->wait_for_catchup($standby);
	return $standby;
}

sub wait_until_early
{
	my ($self, @standbys) = @_;
	$self->wait_until(
		"SELECT sends_early AND sync_priority > 0 FROM headway.wal_senders JOIN pg_stat_replication USING (pid)
		WHERE application_name = '" . $_->name . "'") for @standbys;
	return;
}

sub rows
{
	my ($self) = @_;
	return $self->query("SELECT string_agg(left(what, 20), ' ' ORDER BY what) FROM t");
}

# So that what follows fits in one segment.
sub start_segment
{
	my ($self, @standbys) = @_;
	$self->query('SET synchronous_commit = local; SELECT pg_switch_wal()');
	$self->wait_for_catchup($_) for @standbys;
	$self->query('CHECKPOINT');
	$self->wait_for_catchup($_) for @standbys;
	$self->wait_until_early(@standbys);
	return;
}

# Starts a commit whose flush never ends, and returns once the standbys have
# synced it.  Its client ends with the server, or with finish_commits.
sub commit_unflushed
{
	my ($self, $what, @standbys) = @_;
	$self->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall') unless @{ $self->{_clients} // [] };
	push @{ $self->{_clients} }, $self->in_background("INSERT INTO t VALUES ('$what')");
	my $waiting = @{ $self->{_clients} };
	$self->wait_until(
		"SELECT count(*) = $waiting FROM pg_stat_activity
		WHERE query LIKE 'INSERT%' AND wait_event IN ('WalSync', 'WALWrite')");

	# Asking for a flush sends whatever else has been logged meanwhile.
	my $end = $self->query('SELECT pg_current_wal_insert_lsn()');
	push @{ $self->{_flushers} }, $self->in_background("SELECT pg_logical_emit_message(false, '', '', true)");
	$_->wait_until("SELECT synced_lsn > '$end' FROM headway.wal_receiver") for @standbys;
	return;
}

sub finish_commits
{
	my ($self) = @_;
	$self->clear_faults;
	$_->finish for map { @{ delete $self->{$_} // [] } } qw(_clients _flushers);
	return;
}

# The commit returns to its client, and no confirmation reaches the standbys,
# whose walreceivers are left paused.
sub commit_unconfirmed
{
	my ($self, $what, @standbys) = @_;
	$self->commit_unflushed($what, @standbys);
	for my $standby (@standbys)
	{
		$standby->wait_until("SELECT wait_event = 'WalReceiverMain' FROM pg_stat_activity WHERE backend_type = 'walreceiver'");
		$standby->signal_receiver('STOP');
	}
	$self->finish_commits;
	return;
}

# Text that does not compress, of about so many bytes.
sub noise
{
	my ($self, $bytes) = @_;
	return join '', map { sprintf '%08x', rand 2**32 } 1 .. $bytes / 8;
}

sub timeline_history
{
	my ($self, $timeline) = @_;
	return slurp_file(sprintf '%s/pg_wal/%08X.history', $self->data_dir, $timeline);
}

# Exactly what was synced remains.
sub lose_unflushed
{
	my ($self) = @_;
	$self->power_cut(loss => 100);
	$self->finish_commits;
	return;
}

sub received
{
	my ($self) = @_;
	my ($high, $low) = split m{/}, $self->query("SELECT coalesce(pg_last_wal_receive_lsn(), '0/0')");
	return hex($high) * 2**32 + hex $low;
}

# Returns once the startup process has read all that it may, and asked for more.
sub start_and_settle
{
	my ($self) = @_;
	my $offset = -s $self->logfile;
	$self->start;

	# It logs no wait if a try to connect took longer than the time between tries.
	$self->wait_for_log(qr/waiting for WAL to become available|started streaming|(?:could not connect to the primary.*){2}/s,
		$offset);
	return;
}

1;
