# A Headway::Node that pg_auto_failover's pg_autoctl creates and runs.
package Headway::AutoFailover;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Carp;

my @members;

END
{
	local $?;
	$_->kill_all for @members;
}

# Runs pg_autoctl in a process group of its own, with its files in the node's
# directory and its log in the node's.  Returns an IPC::Run harness.
sub _spawn
{
	my ($self, @arguments) = @_;
	local %ENV = %ENV;
	delete @ENV{qw(PGHOST PGPORT PGDATABASE PGAPPNAME)};
	@ENV{qw(XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR)} = ($self->basedir) x 3;
	$ENV{PG_CONFIG} = $self->config_data('--bindir') . '/pg_config';
	$ENV{PG_REGRESS_SOCK_DIR} = $self->host;

	# Or else it sizes each server for the whole machine.
	$ENV{PG_AUTOCTL_DEBUG} = 1;
	return IPC::Run::start(
		[ 'pg_autoctl', @arguments, '--pgdata' => $self->data_dir ],
		'>>' => $self->logfile, '2>&1',
		init => sub { setpgrp });
}

sub autoctl
{
	my ($self, @arguments) = @_;
	$self->_spawn(@arguments)->finish or croak "pg_autoctl @arguments failed; see " . $self->logfile;
	return;
}

# Takes "monitor" or "postgres", and options for pg_autoctl.  With a host name
# given, pg_autoctl does not probe the network for one.
sub create
{
	my ($self, $kind, @options) = @_;
	push @members, $self;
	$self->autoctl(qw(create), $kind, qw(--hostname 127.0.0.1 --listen 127.0.0.1 --auth trust --no-ssl --pgport), $self->port, @options);
	return;
}

# Starts pg_autoctl, which starts the server.
sub start
{
	my ($self) = @_;
	$self->{_autoctl} = $self->on_disk(sub { $self->_spawn('run') });
	return;
}

# pg_autoctl is paused first, so that it cannot restart the server.
sub kill_all
{
	my ($self) = @_;
	my $autoctl = delete $self->{_autoctl} or return;
	my $group = -$autoctl->{KIDS}[0]{PID};
	kill 'STOP', $group;
	$self->SUPER::kill_all;
	kill 'KILL', $group;
	$autoctl->finish;
	return;
}

# pg_autoctl stops the server cleanly when it is asked to end.
sub stop
{
	my ($self) = @_;
	my $autoctl = delete $self->{_autoctl} or return 1;
	$autoctl->signal('INT');
	$autoctl->finish;
	return !-e $self->data_dir . '/postmaster.pid';
}

1;
