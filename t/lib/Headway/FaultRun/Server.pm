# One server of the cluster fault run.  A round asks it hundreds of questions, so
# it keeps a connection open instead of starting psql for each.
package Headway::FaultRun::Server;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Carp;
use DBI;
use Headway::Files;
use Headway::Releases;
use Headway::Wait;
use POSIX ();
use PostgreSQL::Test::Utils;

# The installation of each build that the run can test; ours is on the PATH.
my %prefixes = (ours => undef, stock => $ENV{STOCK_PREFIX}, map { $_ => release_prefix($_) } releases());

sub new
{
	my ($class, $name, $build, %settings) = @_;
	croak qq{there is no build "$build"; choose ours, stock or the version of a release} unless exists $prefixes{$build};
	my $self = $class->SUPER::new(
		$name,
		disk => { power_cuts => 1 },
		$prefixes{$build} ? (install_path => $prefixes{$build}) : ());
	$self->{_settings} = {
		port => $self->port,
		unix_socket_directories => $self->host,
		shared_preload_libraries => $build eq 'stock' ? '' : 'pg_headway',
		%settings
	};
	return $self;
}

sub setting
{
	my ($self, $name) = @_;
	return $self->{_settings}{$name};
}

# Changes settings, with a reload if the server runs.  They are written whole each
# time, as pg_rewind and pg_basebackup bring another server's files.
sub change
{
	my ($self, %settings) = @_;
	my $all = $self->{_settings} = { %{ $self->{_settings} }, %settings };
	my $file = $self->data_dir . '/postgresql.auto.conf';
	replace_file("$file.new", join '', map { "$_ = '$all->{$_}'\n" } sort keys %$all);
	rename "$file.new", $file or croak "could not rename to $file: $!";
	kill 'HUP', $self->{_pid} if $self->{_pid};
	return;
}

sub forget
{
	my ($self, $name) = @_;
	delete $self->{_settings}{$name};
	return;
}

# Starts the server, or dies with the reason why it does not.
sub start
{
	my ($self, %settings) = @_;
	$self->change(%settings);
	delete $self->{_connection};
	eval { $self->SUPER::start(fail_ok => 1) } or die $self->name . ' does not start: ' . $self->last_complaint . "\n";
	return;
}

sub is_alive
{
	my ($self) = @_;
	return -e $self->data_dir . '/postmaster.pid';
}

# The log's last error, but for those that every crash and lost link brings.
sub last_complaint
{
	my ($self) = @_;
	my @lines = grep { !/the database system is|by signal 3|could not connect|postmaster exit/ } slurp_file($self->logfile) =~ /\b((?:PANIC|FATAL|ERROR|TRAP):.*)/g;
	return $lines[-1] // 'its log has no error';
}

# Stock's own fault: a standby that has an unfinished record up to a segment's end
# panics once when it follows a new timeline.  Returns whether the log has
# that, and if so lets the next check of the log start after it.
sub excuse_stock_panic
{
	my ($self) = @_;
	my $log = slurp_file($self->logfile, $self->{_log_checked});
	return 0 unless $log =~ m{contrecord.*\n(?:.*\n){0,3}.*PANIC:  could not open file "pg_wal/\w{24}"} && substr($log, 0, $-[0]) !~ /PANIC|TRAP/;
	$self->{_log_checked} += length $log;
	return 1;
}

# As inherited, for one statement or for several of which only the last gives rows.
sub query
{
	my ($self, $sql) = @_;

	# Only a handler set this way can interrupt libpq.
	POSIX::sigaction(POSIX::SIGALRM, POSIX::SigAction->new(sub { die "no answer\n" }));
	alarm $PostgreSQL::Test::Utils::timeout_default;
	my $rows = eval {
		$self->{_connection} //= DBI->connect(
			'dbi:Pg:' . $self->connstr . " dbname=postgres options='-c synchronous_commit=local'",
			'', '', { RaiseError => 1, PrintError => 0, PrintWarn => 0, AutoInactiveDestroy => 1, pg_bool_tf => 1 });
		my $statement = $self->{_connection}->prepare($sql, { pg_direct => 1 });
		$statement->execute;
		$statement->{NUM_OF_FIELDS} ? $statement->fetchall_arrayref : [];
	};
	my $error = $@;
	alarm 0;
	if (!$rows)
	{
		delete $self->{_connection};
		die $self->name . " failed at $sql: $error";
	}
	return join "\n", map { join '|', map { $_ // '' } @$_ } @$rows;
}

# Waits for a query to give true, and says what was expected if it never does.
sub wait_until
{
	my ($self, $sql, $expectation) = @_;
	my $answer = eval {
		wait_for($sql, sub { !$self->is_alive ? 'it has died' : (eval { $self->query($sql) } // '') eq 't' && 't' });
	} // 'it timed out';
	die $self->name . ' should ' . ($expectation // "answer $sql") . ", but $answer: " . $self->last_complaint . "\n"
	  if $answer ne 't';
	return;
}

# Evaluates an expression of type pg_lsn, as a number.
sub position
{
	my ($self, $expression) = @_;
	return $self->query("SELECT coalesce($expression, '0/0') - '0/0'");
}

# A primary's timeline, as the names of its WAL files begin.
sub timeline
{
	my ($self) = @_;
	return $self->query('SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)');
}

# Returns once a standby whose upstream is gone has replayed all that it will.
sub wait_until_starved
{
	my ($self) = @_;
	$self->wait_until(
		"SELECT wait_event = 'RecoveryRetrieveRetryInterval' FROM pg_stat_activity WHERE backend_type = 'startup'",
		'run out of WAL');
	return;
}

# Runs a program of this server's build.  Returns whether it succeeded, and what it said.
sub run
{
	my ($self, @command) = @_;
	local %ENV = $self->_get_env;
	my $succeeded = IPC::Run::run(\@command, '>&' => \my $output);
	print "# @command\n$output";
	return ($succeeded, $output);
}

# Starts statements that may never end.  Returns an IPC::Run harness.
sub start_statements
{
	my ($self, @statements) = @_;
	local %ENV = $self->_get_env;
	return IPC::Run::start([ qw(psql -XAtq -d postgres), map { ('-c', $_) } 'SET synchronous_commit = off', @statements ],
		'<' => '/dev/null');
}

1;
