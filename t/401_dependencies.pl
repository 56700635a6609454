# Which transactions may overtake an older one that has not been applied yet.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Headway::Wait;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, 'pg_headway.apply_batch_size' => 1);

my $toasted = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 70) i)";
$subscriber->both(
	q{CREATE TABLE keyed (id int PRIMARY KEY, value int);
	CREATE TABLE uniq (id int PRIMARY KEY, code int UNIQUE);
	CREATE TABLE expression (id int PRIMARY KEY, code text);
	CREATE UNIQUE INDEX ON expression (lower(code));
	CREATE TABLE numbers (id numeric PRIMARY KEY, value int);
	CREATE TABLE keyless (id int, value int);
	ALTER TABLE keyless REPLICA IDENTITY FULL;
	CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES keyed);
	CREATE TABLE toast (id text COLLATE "POSIX" PRIMARY KEY, value int);
	ALTER TABLE toast ALTER id SET STORAGE EXTERNAL;
	CREATE TABLE opaque (id bit(1) PRIMARY KEY, value int);
	CREATE TYPE colour AS ENUM ('red', 'green');
	CREATE TYPE pair AS (a numeric, b colour);
	CREATE TABLE enums (id colour PRIMARY KEY, value int);
	CREATE TABLE pairs (id pair PRIMARY KEY, value int);
	CREATE TABLE whole (id int UNIQUE, value int);
	ALTER TABLE whole REPLICA IDENTITY FULL;
	CREATE TABLE triggered (id int PRIMARY KEY)});
$publisher->query(
	q{CREATE TABLE words (id text PRIMARY KEY);
	CREATE TABLE narrower (id int, part int, value int, PRIMARY KEY (id, part));
	CREATE TABLE stamped (id int PRIMARY KEY);
	CREATE TABLE tree (id text PRIMARY KEY);
	CREATE TABLE leaf (id bigint PRIMARY KEY)});
$subscriber->query(
	q{CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
	CREATE TABLE words (id text COLLATE caseless PRIMARY KEY);
	CREATE DOMAIN checked AS int CHECK (VALUE > -1);
	CREATE TABLE narrower (id checked PRIMARY KEY, part int, value int);
	CREATE TABLE stamped (id int PRIMARY KEY, at timestamptz DEFAULT now());
	CREATE TABLE tree (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE leaf PARTITION OF tree DEFAULT;
	CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
	CREATE TRIGGER pass BEFORE INSERT ON triggered FOR EACH ROW EXECUTE FUNCTION pass();
	ALTER TABLE triggered ENABLE REPLICA TRIGGER pass});
$subscriber->join_publisher;

my $fill = qq{
	INSERT INTO keyed VALUES (1, 0), (2, 0), (3, 0); INSERT INTO child VALUES (1, 2);
	INSERT INTO uniq VALUES (1, 1); INSERT INTO expression VALUES (1, 'a');
	INSERT INTO numbers VALUES (1.0, 0); INSERT INTO keyless VALUES (1, 0);
	INSERT INTO toast VALUES ($toasted, 0), ('short', 0); INSERT INTO opaque VALUES ('0', 0), ('1', 0);
	INSERT INTO enums VALUES ('red', 0), ('green', 0); INSERT INTO pairs VALUES ('(1.0,red)', 0), ('(1,green)', 0);
	INSERT INTO whole VALUES (1, 0), (2, 0);
	INSERT INTO words VALUES ('word'); INSERT INTO narrower VALUES (1, 1, 0);
	INSERT INTO tree VALUES ('01'); INSERT INTO leaf VALUES (2);
	INSERT INTO stamped VALUES (1); INSERT INTO triggered VALUES (1)};
my @tables = qw(keyed child uniq expression numbers keyless toast opaque enums pairs whole words narrower triggered);

# The state that the second transaction reaches while the first is at the gate.
my $observation = q{
	SELECT CASE
		WHEN dependency_waits > 0 THEN 'waits'
		WHEN retries > 0 THEN 'is retried'
		WHEN EXISTS (SELECT FROM headway.apply_workers WHERE state = 'waiting to commit') THEN 'runs'
		WHEN EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'HeadwayApplyPool') THEN 'is a barrier'
	END FROM headway.apply};

my @cases = (
	[ 'another row', 'runs', 'UPDATE keyed SET value = 1 WHERE id = 1', 'UPDATE keyed SET value = 2 WHERE id = 2' ],
	[ 'the same row', 'waits', 'UPDATE keyed SET value = 3 WHERE id = 1', 'UPDATE keyed SET value = 4 WHERE id = 1' ],
	[ 'a new key', 'waits', 'UPDATE keyed SET id = 4 WHERE id = 3', 'UPDATE keyed SET id = 5 WHERE id = 4' ],
	[ 'an old key', 'waits', 'UPDATE keyed SET id = 6 WHERE id = 5', 'INSERT INTO keyed VALUES (5, 0)' ],
	[ 'a child of the same parent', 'runs', 'INSERT INTO child VALUES (2, 2)', 'INSERT INTO child VALUES (3, 2)' ],
	[ 'a freed unique value', 'is retried', 'DELETE FROM uniq', 'INSERT INTO uniq VALUES (2, 1)' ],
	[ 'a freed value of an expression', 'is retried', 'DELETE FROM expression', "INSERT INTO expression VALUES (2, 'A')" ],
	[ '1.00 after 1.0', 'waits', 'DELETE FROM numbers', 'INSERT INTO numbers VALUES (1.00, 1)' ],
	[ 'a key that the collation makes equal', 'waits', 'DELETE FROM words', "INSERT INTO words VALUES ('WORD')" ],
	[ "the subscriber's narrower key", 'waits', 'DELETE FROM narrower', 'INSERT INTO narrower VALUES (1, 2, 0)' ],
	[ 'another value of a domain', 'runs', 'INSERT INTO narrower VALUES (2, 1, 0)', 'INSERT INTO narrower VALUES (3, 1, 0)' ],
	[ 'one row from two source tables', 'waits', 'DELETE FROM tree', 'INSERT INTO leaf VALUES (1)' ],
	[ 'two rows from two source tables', 'runs', "INSERT INTO tree VALUES ('7')", 'INSERT INTO leaf VALUES (8)' ],
	[ 'a keyless insert', 'runs', 'INSERT INTO keyless VALUES (2, 0)', 'INSERT INTO keyless VALUES (3, 0)' ],
	[ 'a keyless delete', 'waits', 'INSERT INTO keyless VALUES (4, 0)', 'DELETE FROM keyless WHERE id = 4' ],
	[ 'an insert after a keyless update', 'waits', 'UPDATE keyless SET value = 1', 'INSERT INTO keyless VALUES (1, 0)' ],
	[ 'the same toasted key', 'waits', "UPDATE toast SET value = 1 WHERE id > '' AND length(id) > 9", 'DELETE FROM toast WHERE length(id) > 9' ],
	[ 'beside a toasted key', 'runs', "INSERT INTO toast VALUES ($toasted, 0); UPDATE toast SET value = 2 WHERE length(id) > 9", "DELETE FROM toast WHERE id = 'short'" ],
	[ 'a key of a type that is not hashed', 'waits', "DELETE FROM opaque WHERE id = '0'", "DELETE FROM opaque WHERE id = '1'" ],
	[ 'another label of an enum', 'runs', "DELETE FROM enums WHERE id = 'red'", "DELETE FROM enums WHERE id = 'green'" ],
	[ 'another composite', 'runs', "UPDATE pairs SET value = 1 WHERE (id).b = 'red'", "DELETE FROM pairs WHERE (id).b = 'green'" ],
	[ 'an equal composite', 'waits', 'DELETE FROM pairs', "INSERT INTO pairs VALUES ('(1.00,red)', 0)" ],
	[ 'another row with a full identity', 'runs', 'UPDATE whole SET value = 1 WHERE id = 1', 'DELETE FROM whole WHERE id = 2' ],
	[ 'the same row with a full identity', 'waits', 'UPDATE whole SET id = 3', 'DELETE FROM whole' ],
	[ 'an update beside a default of now()', 'runs', 'SELECT', 'UPDATE stamped SET id = id' ],
	[ 'a replica trigger', 'is a barrier', 'SELECT', 'INSERT INTO triggered VALUES (2)' ],
	[ 'a default of now()', 'is a barrier', 'SELECT', 'INSERT INTO stamped VALUES (2)' ],
	[ 'TRUNCATE', 'is a barrier', 'INSERT INTO keyless VALUES (5, 0)', 'TRUNCATE keyless' ]);

sub run_cases
{
	my ($format, @chosen) = @_;
	for my $case (@chosen)
	{
		my ($what, $expected, $first, $second) = @$case;
		$subscriber->hold_at_gate($first);
		$publisher->query($second);
		is(wait_for('an outcome', sub { $subscriber->query($observation) }), $expected, "$format: $what $expected");
		$subscriber->open_gate;
		$subscriber->catch_up;
	}
	is($subscriber->contents(@tables), $publisher->contents(@tables), "$format: the tables are equal");
	is($subscriber->conflicts, '0|0|0|0', "$format: no conflict was counted");
	return;
}

sub publish_fill
{
	$publisher->query($fill);
	$subscriber->catch_up;
	return;
}

publish_fill();
run_cases('text', @cases);
is($subscriber->query("SELECT string_agg(id::text, ' ' ORDER BY id) FROM tree"), '1 2 7 8', 'the partition tree is right');

# Types must match in binary.
$publisher->query('DELETE FROM tree; DELETE FROM leaf; DELETE FROM stamped; DELETE FROM child;' . join '', map { "DELETE FROM $_;" } @tables);
$subscriber->catch_up;
$subscriber->query('ALTER SUBSCRIPTION subscriber SET (binary)');
$subscriber->backlog('SELECT');
$subscriber->prime;
$fill =~ s/INSERT INTO (tree|leaf) [^;]*;//g;
publish_fill();
run_cases('binary', grep { $_->[0] !~ /source tables/ } @cases);

# Three failures within a short time make the table one key.
for my $id (3 .. 6)
{
	$subscriber->hold_at_gate('DELETE FROM uniq');
	$publisher->query("INSERT INTO uniq VALUES ($id, 1)");
	my $outcome = wait_for('an outcome', sub { $subscriber->query($observation) });
	is($outcome, 'waits', 'a unique value that is often reused stops being retried') if $id == 6;
	$subscriber->open_gate;
	$subscriber->catch_up;
}

# Neither an extension's key type nor a sibling partition's trigger makes a transaction wait.
{
	$subscriber->both('CREATE EXTENSION citext; CREATE TABLE names (id citext PRIMARY KEY)');
	$publisher->query('CREATE TABLE split (id int PRIMARY KEY)');
	$subscriber->query(
		'CREATE TABLE split (id int PRIMARY KEY) PARTITION BY LIST (id);
		CREATE TABLE split_plain PARTITION OF split DEFAULT; CREATE TABLE split_triggered PARTITION OF split FOR VALUES IN (0);
		CREATE TRIGGER pass BEFORE INSERT ON split_triggered FOR EACH ROW EXECUTE FUNCTION pass();
		ALTER TABLE split_triggered ENABLE REPLICA TRIGGER pass');
	$subscriber->query('ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION WITH (copy_data = off)');
	$subscriber->backlog("INSERT INTO names VALUES ('a'); INSERT INTO split VALUES (1)");
	$subscriber->catch_up;
	push @tables, qw(names split);
	run_cases(
		'added tables',
		[ 'another citext key', 'runs', "INSERT INTO names VALUES ('b')", "INSERT INTO names VALUES ('c')" ],
		[ 'an equal citext key', 'waits', "DELETE FROM names WHERE id = 'a'", "INSERT INTO names VALUES ('A')" ],
		[ 'a partition beside one with a trigger', 'runs', 'INSERT INTO split VALUES (2)', 'INSERT INTO split VALUES (3)' ]);
}

{
	my $user = $subscriber->background_psql('postgres');
	$subscriber->both('CREATE TABLE late (id int)');
	$user->query_safe('BEGIN; LOCK late IN SHARE MODE');
	$subscriber->query('SELECT headway.reset_stats(); ALTER SUBSCRIPTION subscriber REFRESH PUBLICATION');
	$subscriber->wait_until("SELECT count(*) FROM pg_locks WHERE relation = 'late'::regclass AND NOT granted", 1);
	$publisher->query($subscriber->each_of(50, 'INSERT INTO split VALUES (-i)'));
	$subscriber->catch_up;
	is($subscriber->applied('parallel_transactions'), 50, "the pool goes on during another table's first copy");
	$user->quit;
}

done_testing();
