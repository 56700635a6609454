# A pg_recvlogical that writes what it gets to a file.
package Headway::Decoding::Client;

use v5.36;
use warnings FATAL => 'all';

use Carp;
use File::Temp;
use Headway::Decoding;
use Headway::Wait;
use IPC::Run;
use List::Util qw(pairmap);
use PostgreSQL::Test::Utils qw(slurp_file);

# Starts on a way of Headway::Decoding, of which "upto" ends the stream.  With
# "copy", it reads a copy of the slot.  "connect" adds to the connection string.
sub new ($class, $node, %way)
{
	my $self = bless { node => $node, slot => $way{slot}, copy => $way{copy}, file => File::Temp->new }, $class;
	if ($way{copy})
	{
		$self->{slot} = "$way{slot}_copy";
		$node->query("SELECT pg_copy_logical_replication_slot('$way{slot}', '$self->{slot}')");
	}

	local %ENV = $node->_get_env;
	$self->{process} = IPC::Run::start(
		[
			$node->installed_command('pg_recvlogical'), qw(--start --no-loop --fsync-interval=0),
			"--slot=$self->{slot}", "--file=$self->{file}",
			'--dbname=' . $node->connstr('postgres') . ' ' . ($way{connect} // ''),
			$way{upto} ? "--endpos=$way{upto}" : (),
			pairmap { "--option=$a=$b" } plugin_options(\%way)
		],
		'2>' => \$self->{errors});
	return $self;
}

# The pid of its walsender, once that has caught up.
sub walsender ($self)
{
	my $query = "SELECT pid FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
		WHERE slot_name = '$self->{slot}' AND state = 'streaming'";
	return $self->{walsender} //= wait_for('the walsender', sub { $self->{node}->query($query) });
}

# Each message so far, with a newline after it.
sub received ($self)
{
	return slurp_file("$self->{file}");
}

sub wait_to_receive ($self, $pattern)
{
	return wait_for("the client to get $pattern", sub { $self->received =~ $pattern });
}

sub signal ($self, $name)
{
	$self->{process}->signal($name);
	return;
}

sub is_running ($self)
{
	$self->{process}->pump_nb if $self->{process}->pumpable;
	return $self->{process}->pumpable;
}

# Returns whether it succeeded.
sub wait_for_exit ($self)
{
	return $self->{succeeded} //= $self->{process}->finish ? 1 : 0;
}

# Waits for its end, and returns what it got.  With "stopped", it may have failed.
sub finish ($self, %options)
{
	$self->wait_for_exit or $options{stopped} or croak "pg_recvlogical failed: $self->{errors}";
	if (defined $self->{node}{_pid})
	{
		$self->{node}->wait_until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = '$self->{slot}'");
		$self->{node}->query("SELECT pg_drop_replication_slot('$self->{slot}')") if $self->{copy};
	}
	return $self->received;
}

sub stop ($self)
{
	$self->signal('KILL');
	return $self->finish(stopped => 1);
}

1;
