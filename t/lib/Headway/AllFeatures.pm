# A primary, its synchronous standby and a subscriber on the disk model, with a
# load that gives every feature something to do.
package Headway::AllFeatures;

use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Node;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my @tables = qw(ledger_accounts ledger_entries long_running);

sub _new_primary
{
	my ($name, %options) = @_;
	my $node = Headway::Node->new($name, %options);
	$node->init(allows_streaming => 'logical');
	$node->append_conf('postgresql.conf', slurp_file('t/all_features.conf'))
	  unless $options{stock};
	$node->configure(shared_buffers => '2MB', max_wal_size => '32MB', max_logical_replication_workers => 8);
	$node->start;
	$node->create_extension unless $options{stock};
	$node->query('CREATE EXTENSION amcheck; CREATE TABLE long_running (id serial PRIMARY KEY)');
	return $node;
}

# Every feature is on, unless the nodes are to be "stock => 1".
sub new
{
	my ($class, %options) = @_;
	$options{disk} = { power_cuts => 1, sync_ms => 1 };

	my $primary = _new_primary('primary', %options);
	my $ledger = Headway::Ledger->new($primary, accounts => 20_000);
	$primary->query('CREATE PUBLICATION everything FOR TABLE ' . join ', ', @tables);

	my $standby = $primary->new_standby('standby', %options);
	$standby->start;
	$primary->set(synchronous_standby_names => 'standby');

	my $subscriber = _new_primary('subscriber', %options);
	$subscriber->configure('pg_headway.debug_force_apply_pool' => 'on');
	$subscriber->reload;
	$ledger->create_tables($subscriber);
	$subscriber->subscribe($primary, 'everything');

	return bless { nodes => [ $primary, $standby, $subscriber ], ledger => $ledger }, $class;
}

sub nodes
{
	my ($self) = @_;
	return @{ $self->{nodes} };
}

sub ledger
{
	my ($self) = @_;
	return $self->{ledger};
}

# Catalog commits beside an open transaction, and a checkpoint, while the ledger runs.
sub work
{
	my ($self) = @_;
	my ($primary) = $self->nodes;
	my $session = $primary->background_psql('postgres');
	$session->query_safe('BEGIN; INSERT INTO long_running DEFAULT VALUES');
	$primary->query('CREATE TABLE storm (); DROP TABLE storm;' x 3 . 'CHECKPOINT');
	$self->ledger->wait_for_commits(200);
	$session->query_safe('INSERT INTO long_running DEFAULT VALUES; COMMIT');
	$session->quit;
	return;
}

sub every_feature_runs
{
	my ($self, $when) = @_;
	my ($primary, undef, $subscriber) = my @nodes = $self->nodes;
	$_->query('SELECT headway.reset_stats()') for @nodes;
	for my $counter (
		[ $primary, 'wal_senders', 'early_bytes' ],
		[ $primary, 'decoding', 'snapshots_deferred' ],
		[ $primary, 'decoding', 'messages_sent - sends' ],
		[ $subscriber, 'apply', 'parallel_transactions' ],
		map { [ $_, 'double_writes', 'pages_written' ] } @nodes)
	{
		my ($node, @column) = @$counter;
		wait_for("@column on " . $node->name,
			sub { $node->counter(@column) > 0 or $self->work });
	}
	is( $primary->query(
			"SELECT string_agg(feature, ' ' ORDER BY feature) FROM headway.status
			WHERE active AND feature <> 'parallel_apply'"),
		'batch_decoded_output double_writes early_send hold_async_senders lazy_snapshots skip_unpublished_changes',
		"every feature runs $when");
	return;
}

# Two more databases get subscriptions of the same two names.  One name has other bytes in each.
sub subscribe_under_awkward_names
{
	my ($self) = @_;
	my ($primary, undef, $subscriber) = $self->nodes;
	my $connection = $primary->connstr('postgres') =~ s/'/''/gr;
	$primary->query('CREATE PUBLICATION nothing');
	for my $encoding (qw(utf8 latin1))
	{
		$subscriber->query("CREATE DATABASE $encoding ENCODING '$encoding' TEMPLATE template0");
		$subscriber->safe_psql(
			$encoding, qq{
			CREATE SUBSCRIPTION subscriber_twin CONNECTION '$connection' PUBLICATION nothing WITH (slot_name = twin_$encoding);
			CREATE SUBSCRIPTION U&"caf\\00e9 ""\\\\x" CONNECTION '$connection' PUBLICATION nothing WITH (slot_name = cafe_$encoding)});
	}
	$subscriber->wait_until('SELECT count(*) = 5 FROM headway.apply');
	return;
}

# The ledger must be stopped.
sub nodes_are_equal
{
	my ($self, $when) = @_;
	my ($primary, @followers) = $self->nodes;

	# A commit that was in flight may still be waiting for the standby.
	$self->ledger->wait_until_settled($primary);
	$primary->wait_for_catchup($_->name, 'replay', $primary->lsn('flush')) for @followers;
	is($self->ledger->problems($_), '', $_->name . " has every commit $when") for $self->nodes;
	is($_->contents(@tables), $primary->contents(@tables), $_->name . " equals the primary $when")
	  for @followers;
	return;
}

1;
