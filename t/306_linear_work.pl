# The work of decoding, counted: it grows with the WAL, and not with the number of
# open transactions, of a row's versions or of tables that are gone.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use Headway::Decoding::Client;
use List::Util qw(pairkeys pairvalues sum);
use PostgreSQL::Test::Utils;
use Test::More;

my $node = decoding_node('node');
$node->configure(shared_buffers => '64MB', synchronous_commit => 'off', max_connections => 60, max_prepared_transactions => 300);
$node->configure('pg_headway.lazy_snapshots' => 'on');
$node->start;
$node->query(
	'CREATE EXTENSION pg_headway; CREATE EXTENSION dblink; CREATE ROLE reader;
	CREATE TABLE t (id int); CREATE TABLE probed (value int) WITH (user_catalog_table);
	CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION in_public FOR TABLES IN SCHEMA public;
	CREATE PUBLICATION listed');

my @compared = @plugins;
my $connection = $node->connstr('postgres') =~ s/'/''/gr;
my $peek = "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('pgoutput', NULL, NULL,
	'proto_version', '1', 'publication_names', 'everything')";

# Leaves new slots before the statement, and before $open transactions that write around it.
sub record ($open, $sql)
{
	my @sessions = map { "open$_" } 1 .. $open;
	$node->query(
		join ';',
		'SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots',
		map({ "SELECT pg_create_logical_replication_slot('$_', '$_')" } @compared),
		map({ "SELECT dblink_connect('$_', '$connection'), dblink_exec('$_', 'BEGIN; INSERT INTO t VALUES (1)')" } @sessions),
		$sql, 'DISCARD TEMP',

		# In neither the order in which they began nor its reverse, and with short ones between.
		map({ "SELECT dblink_exec('$_', 'INSERT INTO t VALUES (2); COMMIT'); INSERT INTO t VALUES (3)" } sort @sessions),
		"SELECT pg_logical_emit_message(false, '', '', true)");
	return;
}

sub same_bytes_either_way ($what, %way)
{
	my @digests = decode($node, map { ({ %way, slot => $_, lazy => 'on', digest => 1 }, { %way, slot => $_, lazy => 'off', digest => 1 }) } @compared);
	same_rows([ map { @$_ } pairkeys @digests ], [ map { @$_ } pairvalues @digests ], "$what: the same bytes");
	return;
}

sub invalidations_executed ($slot)
{
	$node->query('SELECT headway.reset_stats()');
	decode($node, { slot => $slot, digest => 1 });
	return $node->counter('decoding', 'invalidations_executed');
}

# Each kind of DDL, on objects that come and go and on those that the open transactions use.
my $every_kind = each_number(
	25,
	'CREATE SCHEMA s%1$s',
	q{CREATE TYPE s%1$s.mood AS ENUM ('ok'); CREATE TYPE s%1$s.pair AS (a int, b s%1$s.mood)},
	'CREATE DOMAIN s%1$s.positive AS int CHECK (VALUE > 0)',
	'CREATE FUNCTION s%1$s.one() RETURNS int RETURN 1',
	'CREATE TABLE s%1$s.parent (id s%1$s.positive PRIMARY KEY, value s%1$s.pair) PARTITION BY LIST (id)',
	'CREATE TABLE s%1$s.child PARTITION OF s%1$s.parent DEFAULT',
	'ALTER PUBLICATION listed ADD TABLE s%1$s.child',
	q{INSERT INTO s%1$s.parent VALUES (1, '(1,ok)')},
	q{ALTER TYPE s%1$s.mood RENAME VALUE 'ok' TO 'fine'; ALTER TYPE s%1$s.pair RENAME ATTRIBUTE a TO c},
	'CREATE INDEX ON s%1$s.parent (value); CREATE VIEW s%1$s.v AS TABLE s%1$s.parent',
	'GRANT SELECT ON t, s%1$s.child TO reader; COMMENT ON TABLE t IS NULL; ANALYZE t',
	'CREATE ROLE r%1$s; DROP ROLE r%1$s',
	'ALTER SCHEMA s%1$s RENAME TO renamed; ALTER PUBLICATION listed RENAME TO other; ALTER PUBLICATION other RENAME TO listed',
	'UPDATE renamed.parent SET id = 2; TRUNCATE renamed.parent; INSERT INTO t VALUES (%1$s)',
	'CREATE TEMP TABLE scratch (id serial, body text) ON COMMIT DROP',
	'DROP SCHEMA renamed CASCADE');

# A plugin that is not known to ignore repeats gets every message for each transaction.
record(20, $every_kind);
my ($all, $needed) = map { invalidations_executed($_) } qw(catalog_probe pgoutput);
cmp_ok($all, '>', 20 * 10_000, 'twenty open transactions live through every kind of DDL');
cmp_ok($needed, '<', 3 * $all / 20, 'and execute less than three would');
same_bytes_either_way("twenty open transactions, publication $_", publications => $_) for qw(everything listed);
same_bytes_either_way('twenty open transactions at 64 kB', memory => '64kB');

# Each of these is all that makes pgoutput describe t again for each open transaction.
for my $change (
	'ANALYZE t',
	'CREATE SCHEMA lone; DROP SCHEMA lone',
	'ALTER PUBLICATION everything SET (publish_via_partition_root = false)',
	'ALTER PUBLICATION everything RENAME TO other; ALTER PUBLICATION other RENAME TO everything',
	'VACUUM FULL pg_namespace')
{
	record(3, 'INSERT INTO t VALUES (0);' . join(";$change;", (storm(5)) x 2));
	same_bytes_either_way("amid a storm, $change");
}

# For the second row, stock finds in its cache that t is published by now.
record(
	1,
	"ANALYZE t; SELECT dblink_exec('open1', 'INSERT INTO t VALUES (4)');
	ALTER PUBLICATION listed ADD TABLE t; INSERT INTO t VALUES (5);" . storm(80));
same_bytes_either_way('a table published under an open transaction', publications => 'listed');

# Returns how many catalog buffers a decoding reads.
sub catalog_buffers ($lazy)
{
	my ($hits) = $node->query("SET pg_headway.lazy_snapshots = $lazy; EXPLAIN (ANALYZE, BUFFERS) $peek") =~ /Buffers: shared hit=(\d+)/;
	return $hits;
}

# $history is a function of a count, and changes the table "often" so many times.
sub reads_linearly ($what, $history)
{
	my %buffers;
	for my $count (60, 600)
	{
		$node->query(
			'DROP TABLE IF EXISTS often, root; CREATE TABLE often (id int PRIMARY KEY);
			CREATE TABLE root (id int) PARTITION BY LIST (id)');
		record(1, $history->($count));
		$buffers{$count} = catalog_buffers('on');
	}
	cmp_ok($buffers{600}, '<', 12 * $buffers{60}, "$what: ten times as many read ten times the buffers");
	cmp_ok($buffers{600}, '<', catalog_buffers('off'), 'which is fewer than with the setting off');
	same_bytes_either_way($what);
	return;
}

# Such a history passes all versions of some catalog rows, as on stock.
sub reads_no_more ($what, $history)
{
	$node->query('DROP TABLE often; CREATE TABLE often (id int PRIMARY KEY)');
	record(1, $history->(400));
	cmp_ok(catalog_buffers('on'), '<', 1.1 * catalog_buffers('off'), "$what: as many buffers are read as with the setting off");
	same_bytes_either_way($what);
	return;
}

my $write = 'INSERT INTO often VALUES (%s)';
for my $change (
	'TRUNCATE often',
	'GRANT SELECT ON often TO reader',
	'ALTER PUBLICATION listed ADD TABLE often; ALTER PUBLICATION listed DROP TABLE often',
	'DROP PUBLICATION everything; CREATE PUBLICATION everything FOR ALL TABLES')
{
	reads_linearly($change, sub ($count) { each_number($count, $change, $write) });
}

for my $change ('ALTER TABLE often ALTER id SET DEFAULT %s', 'DROP INDEX IF EXISTS often_id_idx; CREATE INDEX ON often (id)')
{
	reads_no_more($change, sub ($count) { each_number($count, $change, $write) });
}

$node->query('ALTER PUBLICATION everything SET (publish_via_partition_root)');
reads_linearly(
	'a partition that comes and goes',
	sub ($count) { each_number($count, 'ALTER TABLE root ATTACH PARTITION often DEFAULT', $write, 'ALTER TABLE root DETACH PARTITION often') });

# Decoding goes back in time for each transaction that began before the one that it decoded last.
my $grant = 'GRANT SELECT, UPDATE (id) ON often TO reader';
reads_linearly(
	'GRANTs under overlapping writers',
	sub ($count) {
		"SELECT dblink_connect('overlapping', '$connection');"
		  . each_number($count, q{SELECT dblink_exec('overlapping', 'BEGIN; INSERT INTO often VALUES (-%s)')},
			$grant, $write, q{SELECT dblink_exec('overlapping', 'COMMIT')});
	});
reads_no_more(
	'GRANTs under as many open transactions',
	sub ($count) {
		join ';', map({ "BEGIN; INSERT INTO often VALUES ($_); PREPARE TRANSACTION '$_'; $grant; $grant" } 1 .. $count / 2),
		  map { "COMMIT PREPARED '$_'" } sort 1 .. $count / 2;
	});

# The place where a row was last found is gone, or holds another row.
record(0, join ';VACUUM FULL pg_class;', (each_number(30, 'TRUNCATE often', 'INSERT INTO often VALUES (%s)')) x 2);
is($node->query("$peek; VACUUM FULL pg_class; $peek") =~ s/^(\d+)\n\1$/same/r, 'same', 'a rewrite of pg_class between two decodings');
same_bytes_either_way('rewrites of pg_class');

# Returns the bytes that a walsender has in use after so many tables have come and gone.
sub memory_after ($client, $tables)
{
	state $round = 0;
	$round++;
	$node->query(
		each_number(
			$tables,
			'CREATE TABLE gone (id int); CREATE SCHEMA passing; CREATE TABLE passing.gone (id int)',
			'INSERT INTO gone VALUES (1); INSERT INTO passing.gone VALUES (1)',
			'DROP TABLE gone; DROP SCHEMA passing CASCADE')
		  . ";SET synchronous_commit = on; INSERT INTO t VALUES (-$round); CHECKPOINT");
	$client->wait_to_receive(qr/-$round\n/);

	my $offset = -s $node->logfile;
	$node->query('SELECT pg_log_backend_memory_contexts(' . $client->walsender . ')');
	$node->wait_for_log(qr/Grand total/, $offset);
	my $log = slurp_file($node->logfile, $offset);
	return sum($log =~ /(?:CacheMemoryContext|Relfilenumber|RelidMap|logical replication).*; (\d+) used/g);
}

record(0, 'SELECT');
my $client = Headway::Decoding::Client->new($node, slot => 'pgoutput', publications => 'in_public');
my ($before, $after) = map { memory_after($client, $_) } 128, 1024;
cmp_ok($after - $before, '<', 32 * 1024, 'the caches forget 2,048 dropped tables and 1,024 schemas');
$client->stop;

done_testing();
