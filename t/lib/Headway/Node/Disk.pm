
=pod

=head1 NAME

Headway::Node::Disk - a Headway::Node's disk: its speed, faults and power cuts

=head1 METHODS

=over

=cut

package Headway::Node::Disk;

use strict;
use warnings FATAL => 'all';

use Carp;
use Cwd qw(realpath);
use Headway::Wait;
use PostgreSQL::Test::Utils;

=item $node->set_disk(%disk)

Takes the keys of C<< Headway::Node->new >>'s C<disk>. A change of speed acts at once on a server
that was started on the model: load data fast, then slow the disk.

=cut

sub set_disk
{
	my ($self, %disk) = @_;
	$self->{_disk} = $self->basedir . '/disk';
	mkdir $self->{_disk};
	$self->_disk_control(
		'init',
		$disk{power_cuts} ? 1 : 0,
		int(($disk{sync_ms} // 0) * 1000),
		int(($disk{megabytes_per_second} // 0) * 1e6),
		int(($disk{read_ms} // 0) * 1000));
	return;
}

sub _disk_control
{
	my ($self, @arguments) = @_;
	croak $self->name . ' is not on the disk model' unless $self->{_disk};
	IPC::Run::run(
		[ "$ENV{RIG_DIR}/disk_control", $self->{_disk}, @arguments ],
		'>' => \my $output)
	  or croak "disk_control @arguments failed";
	chomp $output;
	return $output;
}

=item $node->on_disk(sub { ... })

Programs started within see this node's disk model, as its server does: for
pg_rewind or single-user mode. After any other change to the files of a node
that did not end in a power cut, call C<settle_disk> before.

=cut

sub on_disk
{
	my ($self, $code) = @_;
	return $code->() unless $self->{_disk};
	local $ENV{LD_PRELOAD} = "$ENV{RIG_DIR}/disk_model.so";
	local $ENV{DISK_MODEL_ROOT} = realpath($self->data_dir);
	local $ENV{DISK_MODEL_STATE} = realpath($self->{_disk});
	return $code->();
}

=item $node->settle_disk

Makes all that a stopped node wrote durable.

=cut

sub settle_disk
{
	my ($self) = @_;
	$self->_disk_control('revert', 0, 0, realpath($self->data_dir));
	return;
}

=item $node->power_off

From now on no write or sync returns. To cut several nodes at one instant,
call this on each, then C<power_cut> on each.

=cut

sub power_off
{
	my ($self) = @_;
	$self->_disk_control('off');
	return;
}

=item $node->power_cut(seed => $seed, loss => 50)

Kills the server and takes back C<loss> percent of the unsynced sectors, and of
the unsynced changes to directories; at 100, exactly what was synced remains.
Clears the faults. Returns the number of sector writes and changes undone.

=cut

sub power_cut
{
	my ($self, %options) = @_;
	$self->power_off;
	$self->kill_all;
	$self->clear_faults;
	my $undone = $self->_disk_control(
		'revert',
		$options{seed} // 1,
		$options{loss} // 50,
		realpath($self->data_dir));
	unlink $self->data_dir . '/postmaster.pid';
	print "### Power cut on ", $self->name, " undid $undone sector writes and changes to directories\n";
	return $undone;
}

# The state letter and the parent of a process, or nothing once it is gone.
sub _process_status
{
	my ($pid) = @_;
	open my $file, '<', "/proc/$pid/stat" or return;
	my $line = <$file> // '';
	close $file;
	return $line =~ /.*\) (\S) (\d+)/;
}

=item $node->kill_all

SIGKILL for the postmaster and all its children at once; returns when they are
gone. Nothing that they wrote is lost.

=cut

sub kill_all
{
	my ($self) = @_;
	my $pid_file = $self->data_dir . '/postmaster.pid';
	my ($postmaster) = -e $pid_file ? slurp_file($pid_file) =~ /^(\d+)/ : ();
	$self->{_pid} = undef;

	# The file may outlive its process, whose number may be someone else's now.
	return
	  unless $postmaster
	  && (readlink("/proc/$postmaster/cwd") // '') eq realpath($self->data_dir);

	kill 'STOP', $postmaster;
	wait_for('the postmaster to pause',
		sub { ((_process_status($postmaster))[0] // 'Z') =~ /[TZ]/ });
	my @children = grep { ((_process_status($_))[1] // 0) == $postmaster }
	  map { m{(\d+)$} } glob '/proc/[0-9]*';

	# Each child leads a process group, which holds its archive_command.
	kill 'KILL', $postmaster, map { ($_, -$_) } @children;
	wait_for(
		'the server to die',
		sub {
			!grep { ((_process_status($_))[0] // 'Z') ne 'Z' } $postmaster,
			  @children;
		});
	unlink $pid_file, $self->host . '/.s.PGSQL.' . $self->port . '.lock';
	return;
}

=item $node->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall', skip => 0, count => 1e9)

C<path> is a shell pattern below the data directory, in which C<*> matches C</>
too. C<on> is C<write>, C<sync>, or C<close> for a descriptor that has written.
C<action> is C<EIO>, C<ENOSPC>,
C<full> (ENOSPC only for a write that makes its file longer),
C<EINVAL> (only for a directory), C<short>,
C<stall> (until C<clear_faults>) or C<cut>: the write lands or the sync does not,
and the power goes off; follow it with C<wait_for_fault> and C<power_cut>.

=cut

sub inject_fault
{
	my ($self, %fault) = @_;
	$self->_disk_control(
		'fault',
		@fault{qw(path on action)},
		$fault{skip} // 0,
		$fault{count} // 1_000_000_000);
	return;
}

=item $node->faults_fired, $node->wait_for_fault, $node->clear_faults

=cut

sub faults_fired
{
	my ($self) = @_;
	return $self->_disk_control('fired');
}

sub wait_for_fault
{
	my ($self) = @_;
	return wait_for('a disk fault', sub { $self->faults_fired });
}

sub clear_faults
{
	my ($self) = @_;
	$self->_disk_control('clear');
	return;
}

=back

=cut

1;
