# The cluster of the fault run, and what an operator does to it: three nodes under
# ANY 1, one archive for all, a subscriber, a consumer that polls by SQL, and a base
# backup that recovers from the archive.  Whatever goes wrong dies with a sentence that says so.
package Headway::FaultRun::Cluster;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use File::Copy;
use File::Path qw(rmtree);
use Headway::FaultRun::Server;
use Headway::Ledger;
use Headway::Link;
use Headway::Wait;
use PostgreSQL::Test::Utils;

our @EXPORT = qw(chance one_of SEGMENT @tables);

use constant SEGMENT => 2**20;

our @tables = qw(ledger_accounts ledger_entries);

sub chance
{
	my ($probability) = @_;
	return rand() < $probability;
}

sub one_of
{
	my @choices = @_;
	return $choices[ rand @choices ];
}

my %small_and_prompt = (
	shared_buffers => '4MB',
	max_connections => 24,
	wal_log_hints => 'on',
	wal_keep_size => '24MB',
	min_wal_size => '2MB',
	max_wal_size => '64MB',
	checkpoint_timeout => '1h',
	checkpoint_completion_target => 0,
	autovacuum => 'off',
	io_method => 'sync',
	wal_retrieve_retry_interval => '100ms',
	wal_writer_delay => '50ms',
	max_standby_streaming_delay => -1,
	max_standby_archive_delay => -1,
	'pg_headway.double_write_buffers' => '512kB',
	'pg_headway.double_write_log_size' => '2MB');

# Draws the settings that last for the cluster's life, and starts it.
sub new
{
	my ($class, $label, $build) = @_;
	my $self = bless { build => $build, archive => PostgreSQL::Test::Utils::tempdir(), holds => $build ne 'stock' && chance(0.5) }, $class;
	my $archived = "$self->{archive}/%f";
	my $restore = $self->{restore_command} = "test -f $archived && cp $archived %p";

	# Standbys archive too, or stock's archive would lack what a dead primary had
	# yet to copy.  The first copy of a file stays.
	$self->{archive_command} = "test -f $archived || { cp %p $archived.\$\$ && ln $archived.\$\$ $archived; rm $archived.\$\$; }";
	my %common = (
		%small_and_prompt,
		'pg_headway.hold_async_senders' => $self->{holds} ? 'on' : 'off',
		'pg_headway.torn_page_protection' => chance(0.25) ? 'double_writes' : 'full_pages');
	my @nodes = map {
		Headway::FaultRun::Server->new(
			"$_$label", $build, %common,
			archive_mode => 'always',
			archive_command => $self->{archive_command},
			restore_command => chance(0.4) ? $restore : '',
			synchronous_standby_names => "ANY 1 (a$label, b$label, c$label)")
	} qw(a b c);
	$self->{nodes} = \@nodes;
	$self->{primary} = $nodes[0];
	$self->{links} = { map { $_->name => Headway::Link->new(@nodes) } @nodes };
	$self->{backup} = Headway::FaultRun::Server->new("backup$label", $build, %common, restore_command => $restore);
	$self->{subscriber} = Headway::FaultRun::Server->new(
		"subscriber$label", $build, %small_and_prompt,
		max_worker_processes => 12,
		'pg_headway.apply_workers' => one_of(0, 2, 2));
	return $self;
}

sub primary { my ($self) = @_; return $self->{primary} }
sub subscriber { my ($self) = @_; return $self->{subscriber} }
sub restore_command { my ($self) = @_; return $self->{restore_command} }
sub ledger { my ($self) = @_; return $self->{ledger} }
sub is_stock { my ($self) = @_; return $self->{build} eq 'stock' }
sub standbys { my ($self) = @_; return grep { $_ != $self->{primary} } @{ $self->{nodes} } }
sub servers { my ($self) = @_; return @{ $self->{nodes} }, @$self{qw(backup subscriber)} }
sub link_to { my ($self, $node) = @_; return $self->{links}{ $node->name } }

sub _create_data_directory
{
	my ($server) = @_;
	{
		# The template was made by our build, and a clean directory serves every build.
		local $server->{_install_path} = undef;
		$server->init(allows_streaming => 'logical');
	}
	$server->run(qw(pg_resetwal --wal-segsize=1), $server->data_dir);
	return;
}

sub launch
{
	my ($self) = @_;
	my ($primary, $subscriber) = @$self{qw(primary subscriber)};
	_create_data_directory($_) for $primary, $subscriber;

	$self->start($primary, synchronous_commit => 'local');
	$self->{ledger} = Headway::Ledger->new($primary, accounts => 200);
	$primary->query($_)
	  for 'ALTER DATABASE template0 IS_TEMPLATE false', 'DROP DATABASE template0',
	  'CREATE TABLE scratch (i int); CREATE EXTENSION amcheck; CREATE PUBLICATION ledger FOR TABLE ' . join(', ', @tables);
	$primary->create_extension unless $self->is_stock;
	$primary->change(synchronous_commit => 'on');

	$self->rebuild($_) for $self->standbys;
	_take_base_backup($self->{backup}, $primary);
	$self->{backup}->set_recovery_mode;

	$subscriber->start($self->{build} eq 'ours' ? ('pg_headway.debug_force_apply_pool' => one_of(qw(on on off))) : ());
	$subscriber->create_extension unless $self->is_stock;
	$self->ledger->create_tables($subscriber);
	$self->wait_for_standbys;
	$self->subscribe;
	return;
}

# Starts one of the three nodes, each time with other settings.
sub start
{
	my ($self, $node, %settings) = @_;
	$node->set_disk(power_cuts => 1);
	$node->start(
		'pg_headway.early_send' => chance(0.85) ? 'on' : 'off',
		wal_sync_method => one_of(qw(fdatasync fsync open_datasync open_sync)),
		wal_buffers => one_of(qw(256kB 2MB)),
		wal_recycle => one_of(qw(on on off)),
		wal_init_zero => one_of(qw(on off)),
		wal_compression => one_of(qw(off lz4)),
		%settings);
	return;
}

# Makes a node stream from another, and starts it if need be.
sub follow
{
	my ($self, $node, $upstream) = @_;
	$node->set_standby_mode;
	$node->change(primary_conninfo => $self->link_to($node)->connstr($upstream), archive_command => $self->{archive_command});
	$self->link_to($node)->mend;
	$self->start($node) unless $node->is_alive;
	return;
}

# Writes a record on the primary and flushes it.  Returns where it ends.
sub flush_marker
{
	my ($self) = @_;
	return $self->primary->query("SELECT pg_logical_emit_message(false, 'marker', '', true)");
}

sub _take_base_backup
{
	my ($server, $source) = @_;
	my ($succeeded, $output) = $source->run(qw(pg_basebackup --no-sync --no-manifest --checkpoint=fast -D), $server->data_dir);
	die "pg_basebackup failed: $output" unless $succeeded;
	return;
}

# Replaces a stopped node by a base backup of another, and makes it follow the primary.
sub rebuild
{
	my ($self, $node, $source) = @_;
	$node->settle_disk if -d $node->data_dir;
	rmtree($node->data_dir);
	_take_base_backup($node, $source // $self->primary);
	$self->follow($node, $self->primary);
	return;
}

# Makes a stopped node, whose history has parted from the primary's, its standby.
sub rewind
{
	my ($self, $node) = @_;
	$node->settle_disk;
	my ($succeeded, $output) =
	  $node->run(qw(pg_rewind --no-sync -D), $node->data_dir, '--source-server' => $self->primary->connstr('postgres'));
	die 'pg_rewind of ' . $node->name . ' failed: ' . join(' ', $output =~ /^pg_rewind: error: (.*)/mg) . "\n" unless $succeeded;

	# The node opens only once it has replayed up to the source's insert position.
	$self->flush_marker;
	$self->follow($node, $self->primary);
	return;
}

# What an election compares.  A restarted standby of stock's reports too little as
# received, so there replay counts too.
sub reported_position
{
	my ($self) = @_;
	return $self->is_stock ? 'greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())' : 'pg_last_wal_receive_lsn()';
}

sub archive
{
	my ($self, $node, $name) = @_;
	copy($node->data_dir . "/pg_wal/$name", "$self->{archive}/$name") or die "could not archive $name: $!\n";
	return;
}

# Peeks up to the flushed position, and moves the slot there.  Under the hold
# either call may time out.  Counts each row of scratch once, by its position.
sub consume
{
	my ($self) = @_;
	my $primary = $self->primary;
	my $upto = $primary->query('SELECT pg_current_wal_flush_lsn()');
	my $patience = "SET LOCAL statement_timeout = '" . ($self->{holds} ? '6s' : 0) . "'";
	eval {
		$self->{consumed}{$_} = 1 for split /\n/, $primary->query(
			"$patience; SELECT lsn FROM pg_logical_slot_peek_changes('consumer', '$upto', NULL) WHERE data LIKE 'table public.scratch:%'");
		$primary->query("$patience; SELECT pg_replication_slot_advance('consumer', '$upto')");
		1;
	} or $self->{holds} && $@ =~ /statement timeout|have not flushed/ or die $@;
	return;
}

sub has_archived
{
	my ($self, $name) = @_;
	return -e "$self->{archive}/$name";
}

sub wait_for_archiver
{
	my ($self, $node) = @_;
	wait_for($node->name . "'s archiver", sub { !(() = glob $node->data_dir . '/pg_wal/archive_status/*.ready') });
	return;
}

# Returns once both standbys stream, and have replayed all.
sub wait_for_standbys
{
	my ($self) = @_;
	my $end = $self->flush_marker;
	$_->wait_until("SELECT pg_last_wal_replay_lsn() >= '$end' AND (SELECT status = 'streaming' FROM pg_stat_wal_receiver)",
		'follow ' . $self->primary->name)
	  for $self->standbys;
	return;
}

# Subscribes to the primary, on which nothing may be writing, and copies its rows.
sub subscribe
{
	my ($self) = @_;
	my ($primary, $subscriber) = @$self{qw(primary subscriber)};
	for my $table (@tables)
	{
		my $rows = $primary->query("SELECT quote_nullable(json_agg(t)) FROM $table t");
		$subscriber->query("DELETE FROM $table; INSERT INTO $table SELECT * FROM json_populate_recordset(NULL::$table, $rows)");
	}

	# A former primary that needed no rewind still has the slot.
	$primary->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');
	$primary->query("SELECT pg_create_logical_replication_slot('$_', 'test_decoding')") for qw(consumer witness);
	$self->{consumed} = {};
	$subscriber->query("CREATE SUBSCRIPTION ledger CONNECTION '" . $primary->connstr
		  . " dbname=postgres' PUBLICATION ledger WITH (copy_data = false, synchronous_commit = " . one_of(qw(off on)) . ')');
	$self->{publisher} = $primary;
	return;
}

# Leaves a publisher that may be gone.
sub unsubscribe
{
	my ($self) = @_;
	$self->subscriber->query($_)
	  for 'ALTER SUBSCRIPTION ledger DISABLE', 'ALTER SUBSCRIPTION ledger SET (slot_name = NONE)', 'DROP SUBSCRIPTION ledger';
	return;
}

sub destroy
{
	my ($self) = @_;
	for my $server ($self->servers)
	{
		$server->kill_all if -d $server->data_dir;
		$server->clean_node unless $ENV{PG_TEST_NOCLEAN};
	}
	$self->ledger->stop(errors_ok => 1) if $self->ledger;
	delete $self->{links};
	return;
}

1;
