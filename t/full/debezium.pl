# Debezium's embedded engine gets the same events from a server with every feature on
# as from stock, and misses none when that server loses power.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Node;
use Headway::Wait;
use JSON::PP;
use PostgreSQL::Test::Utils;
use Test::More;

my $json = JSON::PP->new->canonical;
my %engines;
END { local $? = $?; $_->kill_kill for values %engines }

sub events_file
{
	my ($node) = @_;
	return $node->basedir . '/events';
}

sub start_engine
{
	my ($node) = @_;
	my $home = "$ENV{BUILD_DIR}/debezium";
	$engines{ $node->name } = IPC::Run::start(
		[ qw(java -XX:TieredStopAtLevel=1 -cp), "$home:$home/*", 'PrintChanges', $node->basedir . '/engine.properties' ],
		'>>' => events_file($node), '2>>' => $node->logfile . '.debezium');
	$node->wait_until("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
	return;
}

sub stop_engine
{
	my ($node) = @_;
	delete($engines{ $node->name })->kill_kill;
	return;
}

# All events up to a new marker, without their times and positions.
sub events_until
{
	my ($node, $marker) = @_;
	$node->query("INSERT INTO markers VALUES ('$marker')");
	my $lines = wait_for("the marker $marker", sub { (slurp_file(events_file($node)) =~ /\A(.*"$marker".*?\n)/s)[0] });
	return map { +{ table => $_->{source}{table}, %$_{qw(op before after message)} } }
	  map { $json->decode($_) } grep { /^\{.*\}$/ } split /\n/, $lines;
}

sub new_server
{
	my ($name, %options) = @_;
	my $node = Headway::Node->new($name, %options);
	$node->init(allows_streaming => 'logical');
	$node->append_conf('postgresql.conf', slurp_file('t/all_features.conf')) unless $options{stock};
	$node->configure(listen_addresses => '127.0.0.1', logical_decoding_work_mem => '64kB');
	$node->start;
	$node->create_extension unless $options{stock};
	$node->query(
		"CREATE TABLE items (id int PRIMARY KEY, body text); ALTER TABLE items REPLICA IDENTITY FULL;
		CREATE TABLE markers (name text PRIMARY KEY); CREATE TABLE unpublished (id int);
		CREATE PUBLICATION dbz_publication FOR TABLE items, markers;
		INSERT INTO items SELECT i, 'copied' FROM generate_series(1, 10) i");

	my ($port, $directory, $user) = ($node->port, $node->basedir, scalar getpwuid $<);
	append_to_file("$directory/engine.properties", <<"END");
name=test
topic.prefix=test
connector.class=io.debezium.connector.postgresql.PostgresConnector
plugin.name=pgoutput
database.hostname=127.0.0.1
database.port=$port
database.user=$user
database.dbname=postgres
publication.autocreate.mode=disabled
skipped.operations=none
tombstones.on.delete=false
converter.schemas.enable=false
offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore
offset.storage.file.filename=$directory/offsets
offset.flush.interval.ms=0
END
	start_engine($node);
	return $node;
}

sub history_of
{
	my ($node) = @_;
	my $session = $node->background_psql('postgres');
	$session->query_safe("BEGIN; INSERT INTO items VALUES (11, 'before DDL')");
	$node->query('CREATE TABLE storm (); DROP TABLE storm;' x 20);
	$session->query_safe(
		"INSERT INTO unpublished SELECT generate_series(1, 5000);
		SAVEPOINT undone; INSERT INTO items SELECT i, 'undone' FROM generate_series(100, 1100) i; ROLLBACK TO undone;
		INSERT INTO items SELECT i, 'spilled' FROM generate_series(100, 1100) i;
		INSERT INTO items SELECT 12, string_agg(md5(i::text), '') FROM generate_series(1, 1000) i;
		SELECT pg_logical_emit_message(true, 'note', 'within'); COMMIT");
	$session->quit;
	$node->query(
		"ALTER TABLE items ADD price numeric(6, 2); UPDATE items SET price = id WHERE id <= 12;
		DELETE FROM items WHERE id > 1000; TRUNCATE items");
	return [ events_until($node, 'end of the history') ];
}

my $stock = new_server('stock', stock => 1);
my $expected = history_of($stock);
stop_engine($stock);
$stock->stop;
my %count;
$count{ $_->{op} }++ for @$expected;
is_deeply(\%count, { r => 10, c => 1004, m => 1, u => 12, d => 100, t => 1 }, 'stock gives events of every kind');

my $hooked = new_server('hooked', disk => { power_cuts => 1 });
is_deeply(history_of($hooked), $expected, 'the hooked server gives the same');
cmp_ok($hooked->counter('decoding', $_), '>', 0, "with $_") for 'snapshots_deferred', 'changes_skipped', 'messages_sent - sends';

my $ledger = Headway::Ledger->new($hooked);
$hooked->query('ALTER PUBLICATION dbz_publication ADD TABLE ledger_entries');
$ledger->start($hooked);
$ledger->wait_for_commits(1000);
$hooked->power_cut;
$ledger->stop;
stop_engine($hooked);
$hooked->start;
append_to_file(events_file($hooked), "\n");
start_engine($hooked);

# Debezium may repeat events after a restart.
my %entries = map { join('|', @{ $_->{after} }{qw(run client entry)}) => 1 }
  grep { $_->{table} eq 'ledger_entries' } events_until($hooked, 'end of the ledger');
is($ledger->problems($hooked), '', 'the server has every commit after a power cut');
is_deeply([ sort keys %entries ], [ sort split /\n/, $hooked->query('SELECT run, client, entry FROM ledger_entries') ],
	'and Debezium has just those');
stop_engine($hooked);

done_testing();
