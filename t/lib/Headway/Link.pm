# The network from some servers to one standby, which a test can cut.
#
# A cut drops all that the servers send, and lets the standby's replies through.
# So a commit can be acknowledged whose confirmation the standby never hears.
package Headway::Link;

use strict;
use warnings FATAL => 'all';

use Carp;
use IO::Select;
use IO::Socket::UNIX;
use POSIX ();
use PostgreSQL::Test::Utils;
use Time::HiRes ();

# Takes the nodes that the standby may come to follow.  They need not run yet.
# A first argument of { megabytes_per_second => N } limits what they can send.
sub new
{
	my ($class, @upstreams) = @_;
	my %speed = ref $upstreams[0] eq 'HASH' ? %{ shift @upstreams } : ();
	my $self = bless { %speed, directory => PostgreSQL::Test::Utils::tempdir_short(), owner => $$ }, $class;
	my @listeners;
	for my $upstream (@upstreams)
	{
		my $name = '.s.PGSQL.' . $upstream->port;
		my $listener = IO::Socket::UNIX->new(Local => "$self->{directory}/$name", Listen => 5)
		  or croak "could not listen: $!";
		$self->{destination}{$listener} = $upstream->host . "/$name";
		push @listeners, $listener;
	}

	$self->{pid} = fork // croak "could not fork: $!";
	return $self if $self->{pid};

	# The child must never return into the test.
	eval { $self->_run(@listeners); 1 } or warn "the link failed: $@";
	return POSIX::_exit(0);
}

sub _run
{
	my ($self, @listeners) = @_;
	local $SIG{PIPE} = 'IGNORE';
	local $SIG{TERM} = 'DEFAULT';
	$self->{sockets} = IO::Select->new(@listeners);
	while (getppid == $self->{owner})
	{
		$self->_serve($_) for $self->{sockets}->can_read(0.05);

		# A connection that has lost bytes is of no more use.
		my @broken = values %{ $self->{broken} };
		$self->_hang_up($_) for @broken && !$self->_is_cut ? @broken : ();
	}
	return;
}

sub _is_cut
{
	my ($self) = @_;
	return -e "$self->{directory}/cut";
}

sub _accept
{
	my ($self, $listener) = @_;
	my $standby = $listener->accept;
	return if $self->_is_cut;
	my $server = IO::Socket::UNIX->new(Peer => $self->{destination}{$listener}) or return;
	@{ $self->{peer} }{ $standby, $server } = ($server, $standby);
	$self->{is_server}{$server} = 1;
	$self->{sockets}->add($standby, $server);
	return;
}

sub _hang_up
{
	my ($self, $socket) = @_;
	my @ends = ($socket, $self->{peer}{$socket});
	$self->{sockets}->remove(@ends);
	delete @{ $self->{$_} }{@ends} for qw(peer is_server broken);
	close $_ for @ends;
	return;
}

# Takes the time that so many bytes need.  Short waits add up first, since a sleep has a least length.
sub _carry
{
	my ($self, $bytes) = @_;
	$self->{owed_seconds} += $bytes / 1e6 / $self->{megabytes_per_second};
	$self->{owed_seconds} -= Time::HiRes::sleep($self->{owed_seconds}) if $self->{owed_seconds} > 0.001;
	return;
}

# Passes on what a socket has to read.
sub _serve
{
	my ($self, $socket) = @_;
	return $self->_accept($socket) if $self->{destination}{$socket};
	my $peer = $self->{peer}{$socket} or return;
	sysread $socket, my $bytes, 2**18 or return $self->_hang_up($socket);
	$self->{broken}{$socket} = $socket if $self->{is_server}{$socket} && $self->_is_cut;
	$self->_carry(length $bytes) if $self->{is_server}{$socket} && $self->{megabytes_per_second};
	print $peer $bytes unless $self->{broken}{$socket};
	return;
}

# For primary_conninfo.
sub connstr
{
	my ($self, $upstream) = @_;
	return "host=$self->{directory} port=" . $upstream->port;
}

sub cut
{
	my ($self) = @_;
	append_to_file("$self->{directory}/cut", '');
	return;
}

sub mend
{
	my ($self) = @_;
	unlink "$self->{directory}/cut";
	return;
}

sub DESTROY
{
	my ($self) = @_;
	local $?;
	kill 'KILL', $self->{pid} and waitpid $self->{pid}, 0 if $self->{pid} && $$ == $self->{owner};
	return;
}

1;
