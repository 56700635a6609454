# Stands between a standby and its primary, to alter or delay what is sent.
package Headway::Relay;

use strict;
use warnings FATAL => 'all';

use Carp;
use IO::Select;
use IO::Socket::UNIX;
use POSIX ();
use PostgreSQL::Test::Utils;
use Time::HiRes qw(time);

# "alter" gets the body of each CopyData message of the primary's, and returns
# the bodies to send instead.  "delay_ms" holds back each direction that long.
sub new
{
	my ($class, $primary, %options) = @_;
	my $self = bless { %options, directory => PostgreSQL::Test::Utils::tempdir_short(), port => $primary->port }, $class;
	my $listener = IO::Socket::UNIX->new(Local => "$self->{directory}/.s.PGSQL.$self->{port}", Listen => 5)
	  or croak "could not listen: $!";
	my $parent = $$;

	$self->{pid} = fork // croak "could not fork: $!";
	return $self if $self->{pid};

	local $SIG{PIPE} = 'IGNORE';
	local $SIG{TERM} = 'DEFAULT';
	while (getppid == $parent)
	{
		next unless IO::Select->new($listener)->can_read(1);
		my $standby = $listener->accept;
		my $upstream = IO::Socket::UNIX->new(Peer => $primary->host . "/.s.PGSQL.$self->{port}");
		$self->_relay($standby, $upstream) if $upstream;
	}
	return POSIX::_exit(0);
}

# Takes the whole messages off the front of the input.
sub _altered
{
	my ($self, $input) = @_;
	my $output = '';
	while (length $$input >= 5 && length $$input > unpack 'xN', $$input)
	{
		my $message = substr $$input, 0, 1 + unpack('xN', $$input), '';
		$output .= $message =~ /^d/
		  ? join '', map { pack('aN', 'd', 4 + length) . $_ } $self->{alter}->(substr $message, 5)
		  : $message;
	}
	return $output;
}

sub _relay
{
	my ($self, $standby, $upstream) = @_;
	my $sockets = IO::Select->new($standby, $upstream);
	my ($unparsed, @queue) = ('');
	while (1)
	{
		my $patience = @queue ? $queue[0]{due} - time : undef;
		for my $source ($sockets->can_read(defined $patience && $patience < 0 ? 0 : $patience))
		{
			sysread $source, my $bytes, 2**20 or return;
			if ($source == $upstream && $self->{alter})
			{
				$unparsed .= $bytes;
				$bytes = $self->_altered(\$unparsed);
			}
			push @queue,
			  { due => time + ($self->{delay_ms} // 0) / 1000, to => $source == $upstream ? $standby : $upstream, bytes => $bytes };
		}
		while (@queue && $queue[0]{due} <= time)
		{
			my $packet = shift @queue;
			defined syswrite $packet->{to}, $packet->{bytes} or return;
		}
	}
	return;
}

sub connstr
{
	my ($self) = @_;
	return "host=$self->{directory} port=$self->{port}";
}

sub DESTROY
{
	my ($self) = @_;
	local $?;
	kill 'KILL', $self->{pid} and waitpid $self->{pid}, 0 if $self->{pid};
	return;
}

1;
