# A node with early send on, and ways to give its standbys a real unconfirmed tail.
package Headway::EarlySender;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Headway::Rewind;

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
	return $self;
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
		"SELECT sends_early FROM headway.wal_senders JOIN pg_stat_replication USING (pid)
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
	$self->wait_for_log(qr/waiting for WAL to become available|started streaming/, $offset);
	return;
}

1;
