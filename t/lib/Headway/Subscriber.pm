# A subscriber with a pool, its publisher, and a gate that holds one transaction.
package Headway::Subscriber;

use strict;
use warnings FATAL => 'all';

use parent 'Headway::Node';

use Headway::Node;

my %common = (
	autovacuum => 'off',
	max_prepared_transactions => 10,
	logical_decoding_work_mem => '64kB',
	wal_sender_timeout => '5min');

# Applying a row of "gate" waits, without a lock wait, while the gate is closed.
# CHECK (slow(n)) makes a row take n ms and no CPU.
my $gate = q{
	CREATE FUNCTION gate_is_open() RETURNS bool LANGUAGE plpgsql AS $$
	BEGIN
		WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.005); END LOOP;
		RETURN true;
	END $$;
	CREATE FUNCTION slow(ms int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$
	BEGIN
		IF ms > 0 THEN PERFORM pg_catalog.pg_sleep(ms / 1000.0); END IF;
		RETURN true;
	END $$;
	CREATE TABLE gate (id int CHECK (id = 0 OR public.gate_is_open()))};

sub new_publisher
{
	my ($class, $name, %options) = @_;
	my $publisher = Headway::Node->new($name, %options);
	$publisher->init(allows_streaming => 'logical');
	$publisher->configure(%common);
	$publisher->start;
	$publisher->query('CREATE TABLE gate (id int); CREATE PUBLICATION everything FOR ALL TABLES');
	return $publisher;
}

# Returns a running node that has not subscribed yet.  Its pool is forced.
# Among the settings, install_path may name an earlier release.
sub launch
{
	my ($class, $name, $publisher, %settings) = @_;
	my $release = delete $settings{install_path};
	my $self = $class->new($name, disk => { power_cuts => 1 }, $release ? (install_path => $release, preload => 1) : ());
	$self->init(allows_streaming => 'logical');
	$self->configure(%common, 'pg_headway.apply_workers' => 4, 'pg_headway.debug_force_apply_pool' => 'on',
		max_worker_processes => 16, %settings);
	$self->start;
	$self->query("CREATE EXTENSION pg_headway; $gate");
	$self->{_publisher} = $publisher;
	return $self;
}

# Returns a running node of stock PostgreSQL to compare with, which has not subscribed yet.
sub launch_stock
{
	my ($class, $name, $publisher, %settings) = @_;
	my $self = $class->new($name, stock => 1);
	$self->init(allows_streaming => 'logical');
	$self->configure(%common, %settings);
	$self->start;
	$self->query($gate);
	$self->{_publisher} = $publisher;
	return $self;
}

# Returns SQL that runs the statements for i in 1..$count, each time in a transaction.
sub each_of
{
	my ($self, $count, $statements) = @_;
	return "SET synchronous_commit = off; DO \$each\$ BEGIN FOR i IN 1..$count LOOP $statements; COMMIT; END LOOP; END \$each\$;
		RESET synchronous_commit; SELECT pg_logical_emit_message(false, '', '', true);";
}

sub both
{
	my ($self, $sql) = @_;
	$_->query($sql) for $self->{_publisher}, $self;
	return;
}

sub join_publisher
{
	my ($self, %options) = @_;
	$self->subscribe($self->{_publisher}, 'everything', %options);
	$self->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
	$self->prime;
	return;
}

# Sends one transaction through, which starts a pool that is forced.
sub prime
{
	my ($self) = @_;
	$self->wait_until_active('parallel_apply') if $self->query("SELECT current_setting('pg_headway.apply_workers', true)::int > 0") eq 't';
	$self->{_publisher}->query('INSERT INTO gate VALUES (0)');
	$self->catch_up;
	return;
}

sub catch_up
{
	my ($self) = @_;
	my $publisher = $self->{_publisher};
	my $end = $publisher->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$publisher->wait_until(
		"SELECT replay_lsn >= '$end' FROM pg_stat_replication WHERE application_name = '" . $self->name . "'");
	return;
}

# Runs the statements on the publisher while the subscription is stopped.
sub backlog
{
	my ($self, $sql) = @_;
	$self->query('ALTER SUBSCRIPTION ' . $self->name . ' DISABLE');
	$self->wait_until("SELECT count(pid) = 0 FROM pg_stat_subscription WHERE subname = '" . $self->name . "'");
	$self->{_publisher}->wait_until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = '" . $self->name . "'");
	ref $sql ? $sql->() : $self->{_publisher}->query($sql);
	$self->query('ALTER SUBSCRIPTION ' . $self->name . ' ENABLE');
	return;
}

# Runs the statements on the publisher so that the running leader finds all their transactions waiting.
sub send_together
{
	my ($self, $sql) = @_;
	my $publisher = $self->{_publisher};
	my $leader = $self->query("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply' AND subname = '" . $self->name . "'");
	kill 'STOP', $leader or die "could not stop the leader: $!";
	$publisher->query($sql);
	my $end = $publisher->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$publisher->wait_until("SELECT sent_lsn >= '$end' FROM pg_stat_replication WHERE application_name = '" . $self->name . "'");
	kill 'CONT', $leader;
	return;
}

# Publishes a transaction that stops at the gate before its other statements.
sub hold_at_gate
{
	my ($self, $sql) = @_;
	$self->query('SELECT headway.reset_stats()');
	$self->close_gate($sql);
	return;
}

# The same, but keeps the counters.
sub close_gate
{
	my ($self, $sql) = @_;
	$self->{_gate} = $self->background_psql('postgres');
	$self->{_gate}->query_safe('SELECT pg_advisory_lock(1)');
	$self->{_publisher}->query("BEGIN; INSERT INTO gate VALUES (1); $sql; COMMIT");
	$self->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
	return;
}

sub open_gate
{
	my ($self) = @_;
	my $session = delete $self->{_gate};
	$session->{run}->kill_kill;
	return;
}

sub wait_for_turn_waiters
{
	my ($self, $count) = @_;
	$self->wait_until("SELECT count(*) = $count FROM headway.apply_workers WHERE state = 'waiting to commit'");
	return;
}

# Returns the query's result once every process that has applied has reported its counts.
sub statistics
{
	my ($self, $sql) = @_;
	$self->backlog('SELECT');
	return $self->query($sql);
}

# Enables a subscription that has disable_on_error.  Returns the error at which it stops, without what differs between servers.
sub next_error
{
	my ($self) = @_;
	my $log = $self->log_of(
		sub {
			$self->query('ALTER SUBSCRIPTION ' . $self->name . ' ENABLE');
			$self->wait_until('SELECT NOT subenabled FROM pg_subscription');
			$self->wait_until('SELECT count(pid) = 0 FROM pg_stat_subscription');
		});
	return join "\n", map { s/(modified in transaction|origin) \S+/$1/gr } $log =~ /((?:ERROR|DETAIL|CONTEXT): .*(?:\n\t.*)*)/g;
}

sub applied
{
	my ($self, $column) = @_;
	return $self->counter('apply', $column);
}

sub conflicts
{
	my ($self) = @_;
	return $self->query(
		'SELECT confl_insert_exists, confl_update_exists, confl_update_missing, confl_delete_missing FROM pg_stat_subscription_stats');
}

sub status_detail
{
	my ($self) = @_;
	return $self->query("SELECT active, detail FROM headway.status WHERE feature = 'parallel_apply'");
}

1;
