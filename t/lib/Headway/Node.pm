
=pod

=head1 NAME

Headway::Node - a PostgreSQL::Test::Cluster with pg_headway and a modelled disk

=head1 METHODS

Those for the disk are in L<Headway::Node::Disk>.

=over

=cut

package Headway::Node;

use strict;
use warnings FATAL => 'all';

use parent qw(PostgreSQL::Test::Cluster Headway::Node::Disk);

use Carp;
use Headway::Wait;
use PostgreSQL::Test::Utils;

# A server that fails to start ends its own test, and not all the others.
{
	no warnings qw(once redefine);    ## no critic (ProhibitNoWarnings)
	*PostgreSQL::Test::Cluster::BAIL_OUT = \&croak;
}

=item Headway::Node->new($name, %options)

C<< disk => { power_cuts => 1, sync_ms => 2, read_ms => 0.2, megabytes_per_second => 125 } >>
runs the server on the disk model; any of the keys will do, or none, for faults
alone. C<< stock => 1 >> uses the server without the patch. A node that is stock,
has an C<install_path> or has C<< preload => 0 >> does not load pg_headway.

=cut

sub new
{
	my ($class, $name, %options) = @_;
	$options{install_path} = $ENV{STOCK_PREFIX} if $options{stock};
	my $self = $class->SUPER::new($name, %options);
	$self->{_preload} = $options{preload} // !$options{install_path};
	$self->set_disk(%{ $options{disk} }) if $options{disk};
	return $self;
}

=item $node->use_stock($stock)

Switches a stopped node to the stock binaries, or back, with the preloading.

=cut

sub use_stock
{
	my ($self, $stock) = @_;
	$self->{_install_path} = $stock ? $ENV{STOCK_PREFIX} : undef;
	$self->{_preload} = !$stock;
	$self->_configure_preload;
	return;
}

sub _configure_preload
{
	my ($self) = @_;
	$self->configure(
		shared_preload_libraries => $self->{_preload} ? 'pg_headway' : '');
	return;
}

=item $node->init(%options)

As inherited, but with C<fsync> on, no statement log, C<wal_log_hints> off,
16 MB of buffers and 50 connections.

=cut

sub init
{
	my ($self, %options) = @_;
	local $ENV{INITDB_TEMPLATE} = $ENV{INITDB_TEMPLATE};
	delete $ENV{INITDB_TEMPLATE}
	  if !defined $ENV{INITDB_TEMPLATE} || $self->install_path;
	$self->SUPER::init(%options);
	$self->configure(
		fsync => 'on',
		log_statement => 'none',
		wal_log_hints => 'off',
		shared_buffers => '16MB',
		max_connections => 50,
		wal_retrieve_retry_interval => '50ms');
	$self->_configure_preload;
	return;
}

sub init_from_backup
{
	my ($self, @arguments) = @_;
	$self->SUPER::init_from_backup(@arguments);
	$self->_configure_preload;
	return;
}

=item $node->new_standby($name, %options)

Returns a new node, not yet started, that streams from this one and has its
configuration. The options are those of C<new>.

=cut

sub new_standby
{
	my ($self, $name, %options) = @_;
	my $standby = ref($self)->new($name, %options);
	$self->backup($name);
	$standby->init_from_backup($self, $name, has_streaming => 1);
	File::Path::rmtree($self->backup_dir . "/$name");
	return $standby;
}

sub _literal
{
	my ($text) = @_;
	return "'" . ($text =~ s/'/''/gr) . "'";
}

=item $node->configure($name => $value, ...)

Appends settings to postgresql.conf, for the next start or reload.

=cut

sub configure
{
	my ($self, %settings) = @_;
	$self->append_conf(
		'postgresql.conf',
		join "\n",
		map { "$_ = " . _literal($settings{$_} =~ s/\\/\\\\/gr) }
		  sort keys %settings);
	return;
}

=item $node->set($name => $value, ...)

Configures and reloads, and returns once new sessions have the settings.

=cut

sub set
{
	my ($self, %settings) = @_;
	my $loaded = $self->query('SELECT pg_conf_load_time()');
	$self->configure(%settings);
	$self->reload;
	$self->wait_until("SELECT pg_conf_load_time() > '$loaded'");
	return;
}

# A psql that cannot connect may exit before it is sent the statements, which
# IPC::Run takes for an error of its own.
sub psql
{
	my ($self, @arguments) = @_;
	my ($wants_output, @result) = wantarray;
	eval {
		@result = $wants_output ? $self->SUPER::psql(@arguments) : scalar $self->SUPER::psql(@arguments);
		1;
	} or do
	{
		my (undef, undef, %options) = @arguments;
		die $@ if $@ !~ /^ack Broken pipe/ || $options{on_error_die};
		@result = (2, '', $@);
	};
	return $wants_output ? @result : $result[0];
}

=item $node->query($sql)

C<safe_psql> in database C<postgres>, with the default timeout.

=cut

sub query
{
	my ($self, $sql) = @_;
	return $self->safe_psql('postgres', $sql, timeout => $PostgreSQL::Test::Utils::timeout_default);
}

=item $node->wait_until($sql, $expected = 't')

Repeats the query, through errors too, until it gives that; dies on a timeout.

=cut

sub wait_until
{
	my ($self, $sql, $expected) = @_;
	$expected //= 't';
	my ($rows, $errors);
	eval {
		wait_for(
			"\"$expected\" from $sql",
			sub {
				(my $failed, $rows, $errors) = $self->psql('postgres', $sql);
				return !$failed && $rows eq $expected;
			});
	} or croak "$@ on " . $self->name . ", last answer: $rows $errors";
	return;
}

=item $node->create_extension

=cut

sub create_extension
{
	my ($self) = @_;
	$self->query('CREATE EXTENSION pg_headway');
	return;
}

=item $node->subscribe($publisher, $publication, name => $node->name, with => 'binary')

Creates a subscription, and returns once its tables are copied.  With
C<< tcp => 1 >> it connects to 127.0.0.1, where the publisher must listen.

=cut

sub subscribe
{
	my ($self, $publisher, $publication, %options) = @_;
	my $name = $options{name} // $self->name;
	$self->query("CREATE SUBSCRIPTION $name CONNECTION "
		  . _literal($publisher->connstr('postgres') . ($options{tcp} ? ' host=127.0.0.1' : ''))
		  . " PUBLICATION $publication"
		  . ($options{with} ? " WITH ($options{with})" : ''));
	$self->wait_for_subscription_sync($publisher, $name);
	return;
}

=item $node->error_of($sql)

What psql prints on standard error.

=cut

sub error_of
{
	my ($self, $sql) = @_;
	return ($self->psql('postgres', $sql))[2];
}

=item $node->log_of(sub { ... })

What the server logs while the code runs.

=cut

sub log_of
{
	my ($self, $code) = @_;
	my $offset = -s $self->logfile // 0;
	$code->();
	return slurp_file($self->logfile, $offset);
}

=item $node->refusal

What the server logs as it fails to start, or '' if it starts.

=cut

sub refusal
{
	my ($self) = @_;
	my $started;

	# pg_ctl takes a standby that exits for one that has reached its target.
	my $log = $self->log_of(sub { $started = eval { $self->start(fail_ok => 1) } });
	return $started ? '' : $log;
}

=item $node->state_file($name)

The path of one of pg_headway's files in pg_wal.

=cut

sub state_file
{
	my ($self, $name) = @_;
	return $self->data_dir . "/pg_wal/pg_headway.$name";
}

=item $node->in_background($sql)

Starts a statement that may block or fail. Returns an IPC::Run harness.

=cut

sub in_background
{
	my ($self, $sql) = @_;
	local %ENV = $self->_get_env;
	return IPC::Run::start(
		[ qw(psql -XAtq -v ON_ERROR_STOP=1 -d), $self->connstr('postgres'), '-c', $sql ],
		'<' => '/dev/null');
}

=item $node->counter($view, $column)

The column's sum over a view in schema C<headway>.

=cut

sub counter
{
	my ($self, $view, $column) = @_;
	return $self->query("SELECT coalesce(sum($column), 0) FROM headway.$view");
}

=item $node->wait_until_active($feature)

=cut

sub wait_until_active
{
	my ($self, $feature) = @_;
	$self->wait_until(
		'SELECT active FROM headway.status WHERE feature = '
		  . _literal($feature));
	return;
}

=item $node->contents(@tables)

A line for each table with its row count and a hash of its rows, in one
snapshot, to compare between nodes.

=cut

sub contents
{
	my ($self, @tables) = @_;
	my $hash = 'count(*), sum(hashtextextended(whole_row::text, 0))';
	my @parts =
	  map { 'SELECT ' . _literal($_) . ", $hash FROM $_ whole_row" } @tables;
	return $self->query(join(' UNION ALL ', @parts) . ' ORDER BY 1');
}

=item $node->page_problems

What pg_amcheck and pg_checksums find, or ''. Stops the node cleanly for the
second, and starts it again unless C<< restart => 0 >>. On a standby, amcheck
must have come from the primary. C<< tables => [...] >> limits pg_amcheck.

=cut

sub page_problems
{
	my ($self, %options) = @_;
	my $standby = $self->query('SELECT pg_is_in_recovery()') eq 't';
	my $checksums = $self->query('SHOW data_checksums') eq 'on';
	my $problems = $self->_complaint('pg_amcheck', '--heapallindexed',
		(map { "--table=$_" } @{ $options{tables} // [] }),
		$standby ? () : '--install-missing', 'postgres');
	my %in_use = map { $_ => 1 } split /\n/, $self->query('SELECT pg_relation_filenode(oid) FROM pg_class');
	$self->stop('fast', fail_ok => 1) or return "$problems no clean stop";
	$problems .= $self->_checksum_problems(\%in_use) if $checksums;
	$self->start if $options{restart} // 1;
	return $problems;
}

# As on stock, a crash leaves behind the files of unfinished transactions, which
# belong to no relation and may be torn.  So may a free space map that replay wrote:
# it has no image then, and PostgreSQL reads its torn pages as empty.
sub _checksum_problems
{
	my ($self, $in_use) = @_;
	my $complaint = $self->_complaint('pg_checksums', '--check', $self->data_dir);
	return $complaint unless $complaint =~ /^Checksum operation completed/m;
	return join "\n", grep { !/_fsm"/ && (!m{/base/5/(\d+)} || $in_use->{$1}) } $complaint =~ /error: (.*)/g;
}

sub _complaint
{
	my ($self, @command) = @_;
	local %ENV = $self->_get_env;
	my $output;
	return IPC::Run::run(\@command, '>&' => \$output)
	  ? ''
	  : "$command[0] failed: $output";
}

sub start
{
	my ($self, @options) = @_;
	return $self->on_disk(sub { $self->SUPER::start(@options) });
}

# For a start that an injected fault will keep from finishing.
sub start_in_background
{
	my ($self) = @_;
	return $self->on_disk(
		sub { IPC::Run::start([ qw(pg_ctl start -W -s -D), $self->data_dir, '-l', $self->logfile ]) });
}

sub restart
{
	my ($self, @options) = @_;
	return $self->on_disk(sub { $self->SUPER::restart(@options) });
}

=back

=cut

1;
