# The state that is kept for a table gives stock's rows and stock's errors, whatever changes under it.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, 'pg_headway.debug_force_apply_pool' => 'off');
my $stock = Headway::Subscriber->launch_stock('stock', $publisher);
my @subscribers = ($subscriber, $stock);
$publisher->set(logical_decoding_work_mem => '64MB');

sub locally
{
	my ($sql) = @_;
	$_->query($sql) for @subscribers;
	return;
}

$publisher->query(
	q{CREATE TABLE t (id int PRIMARY KEY, value int, body text); ALTER TABLE t ALTER body SET STORAGE external;
	CREATE TABLE tree (id int PRIMARY KEY, value int, body text); CREATE TABLE node (id int PRIMARY KEY, parent int);
	CREATE TABLE keyless (id numeric, value int, body text); ALTER TABLE keyless REPLICA IDENTITY FULL});
locally(
	q{CREATE DOMAIN amount AS int CHECK (VALUE > -100); CREATE ROLE app;
	CREATE TABLE t (gone int, body text, id int PRIMARY KEY, value amount, own int DEFAULT 7,
		doubled int GENERATED ALWAYS AS (value * 2) STORED, size int GENERATED ALWAYS AS (length(body)) STORED, CHECK (id <> 666));
	ALTER TABLE t DROP gone; CREATE INDEX ON t ((value % 7)) WHERE value > 3; CREATE INDEX ON t USING gin (to_tsvector('simple', left(body, 20)));
	ALTER TABLE t OWNER TO app;

	CREATE TABLE tree (id int NOT NULL, value int, body text) PARTITION BY RANGE (id);
	CREATE TABLE low (body text, value int, id int NOT NULL) PARTITION BY LIST ((id % 2));
	ALTER TABLE tree ATTACH PARTITION low FOR VALUES FROM (0) TO (1000);
	CREATE TABLE low_even PARTITION OF low (PRIMARY KEY (id), CHECK (value <> 666)) FOR VALUES IN (0);
	CREATE TABLE low_odd PARTITION OF low (PRIMARY KEY (id)) DEFAULT;
	CREATE TABLE high PARTITION OF tree (PRIMARY KEY (id)) FOR VALUES FROM (1000) TO (100000) PARTITION BY HASH (id);
	CREATE TABLE high_0 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
	CREATE TABLE high_1 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1);

	CREATE FUNCTION known(wanted int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS
		'BEGIN RETURN wanted IS NULL OR EXISTS (SELECT FROM public.node WHERE id = wanted); END';
	CREATE DOMAIN node_ref AS int CHECK (public.known(VALUE));
	CREATE TABLE node (id int PRIMARY KEY, parent node_ref);
	CREATE TABLE keyless (id numeric, value int, body text); CREATE EXTENSION amcheck});
$_->join_publisher(with => 'disable_on_error') for @subscribers;

my @tables = qw(t node keyless low_even low_odd high_0 high_1);

# Returns how many of the changes did not need core.
sub applies_as_stock
{
	my ($sql, $what) = @_;
	$subscriber->query('SELECT headway.reset_stats()');
	$publisher->query($sql);
	$_->catch_up for @subscribers;
	is($subscriber->contents(@tables), $stock->contents(@tables), $what);
	return $subscriber->applied('fast_changes');
}

# Both must stop with the same error, at the same row.  Then both skip the transaction.
sub fails_as_stock
{
	my ($sql, $pattern, $what) = @_;
	$_->query('ALTER SUBSCRIPTION ' . $_->name . ' DISABLE') for @subscribers;
	$_->wait_until('SELECT pid IS NULL FROM pg_stat_subscription') for @subscribers;
	$publisher->query($sql);
	my ($error, $stocks) = map { $_->next_error } @subscribers;
	like($error, $pattern, $what);
	is($error, $stocks, 'in the words of stock');
	my ($finish) = $error =~ /finished at (\S+)/ or die "no finish LSN in: $error";
	$_->query(sprintf "ALTER SUBSCRIPTION %s SKIP (lsn = '$finish'); ALTER SUBSCRIPTION %1\$s ENABLE", $_->name) for @subscribers;
	$_->catch_up for @subscribers;
	is($subscriber->contents(@tables), $stock->contents(@tables), 'and with its rows');
	return;
}

is( applies_as_stock(
		"INSERT INTO t SELECT i, i, 'a b' FROM generate_series(1, 600) i; UPDATE t SET value = value + 1; DELETE FROM t WHERE id > 500;
		UPDATE t SET id = -id WHERE id > 490",
		'defaults, domains, checks, generated columns and index expressions'),
	1310,
	'need no help from core');
applies_as_stock("UPDATE t SET body = repeat('long ', 2000) WHERE id < 5; UPDATE t SET value = 0 WHERE id < 9; UPDATE t SET body = 'c' WHERE id < 3",
	'a generated column of a TOAST value that is not sent');

is( applies_as_stock(
		"INSERT INTO tree SELECT i, 0, 'a' FROM generate_series(500, 1499) i; UPDATE tree SET value = 1; DELETE FROM tree WHERE id % 5 = 0",
		'partitions at two levels, by range, expression and hash, with columns in another order'),
	2200,
	'need none either');
cmp_ok($subscriber->applied('batched_inserts'), '>', 990, 'and their inserts are written together');
applies_as_stock('UPDATE tree SET id = id + 2001 WHERE id % 7 = 0; UPDATE tree SET id = id - 401 WHERE id < 600', 'rows that move to another partition');

is(applies_as_stock('INSERT INTO node SELECT i, nullif(i - 1, 0) FROM generate_series(1, 50) i', 'a domain that looks at earlier rows'), 0, 'is left to core');

# Each change of the schema meets state that was built just before it.
my $id = 1000;
for my $ddl (
	'ALTER TABLE t ALTER own SET DEFAULT 8',
	'CREATE UNIQUE INDEX CONCURRENTLY extra ON t (id, value)',
	'REINDEX TABLE CONCURRENTLY t',
	'ALTER TABLE t ADD later int DEFAULT 9',
	'ALTER TABLE t ALTER doubled SET EXPRESSION AS (value * 3)',
	'CLUSTER t USING t_pkey',
	'ALTER TABLE high DETACH PARTITION high_1; CREATE TABLE high_new PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1)',
	'DROP TABLE high_new; ALTER TABLE high ATTACH PARTITION high_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1)',
	"CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.value = 42; RETURN NEW; END';
	CREATE TRIGGER mark BEFORE INSERT ON high_0 FOR EACH ROW EXECUTE FUNCTION mark(); ALTER TABLE high_0 ENABLE ALWAYS TRIGGER mark",
	'DROP TRIGGER mark ON high_0')
{
	locally($ddl);
	$id += 100;
	$subscriber->send_together(
		$subscriber->each_of(10, "INSERT INTO t VALUES ($id + i, i); UPDATE t SET value = 5 WHERE id = $id + i; INSERT INTO tree VALUES (5000 + $id + i, 0)"));
	applies_as_stock('SELECT', 'after ' . substr $ddl, 0, 60);
}
is($subscriber->error_of("SELECT bt_index_check(oid, true) FROM pg_class WHERE relname IN ('t_pkey', 'extra', 't_expr_idx', 'high_0_pkey')"),
	'', 'the indexes have every row');

{
	my $inspections = "SELECT idx_scan FROM pg_stat_sys_indexes WHERE indexrelname = 'pg_constraint_contypid_index'";
	my $before = $subscriber->statistics($inspections);
	$subscriber->prime;
	for my $round (1 .. 20)
	{
		$subscriber->query('CREATE TEMP TABLE report (a int)');
		$publisher->query("UPDATE t SET value = $round WHERE id = 20");
		$subscriber->catch_up;
	}
	cmp_ok($subscriber->statistics($inspections) - $before, '<', 10, "others' temporary tables do not have a table inspected again");
}

my $rows = sub { my ($from, $to) = @_; "SELECT i, 1 FROM generate_series($from, $to) i" };
locally('INSERT INTO t (id) VALUES (3005), (15000); INSERT INTO tree VALUES (20005), (4), (5)');
fails_as_stock('INSERT INTO t ' . $rows->(660, 670), qr/violates check constraint/, 'a check fails within a run of inserts');
fails_as_stock('INSERT INTO t ' . $rows->(3000, 3009) . ' UNION ALL VALUES (3010, -200)', qr/insert_exists/, 'a duplicate comes before a bad value');
fails_as_stock('INSERT INTO tree ' . $rows->(20000, 20009), qr/"public.high_\d": conflict=insert_exists/, 'a duplicate in a partition');
fails_as_stock('INSERT INTO tree VALUES (7), (2), (3), (4), (5)', qr/Key \(id\)=\(4\)/, 'the first of two, in different partitions');
fails_as_stock('UPDATE tree SET value = 666 WHERE id = 604', qr/"low_even" violates check/, 'a check of a partition with columns in another order');
fails_as_stock('INSERT INTO tree VALUES (30000), (30001), (-1)', qr/no partition of relation/, 'a row without a partition');
fails_as_stock('UPDATE t SET id = 15000 WHERE id = 30', qr/update_exists/, 'an update to a key that is taken');

# The bounds of a default partition shrink, which its own partitions do not hear of.
$publisher->query('CREATE TABLE rest (kind int, id int)');
locally(
	'CREATE TABLE top (kind int, id int) PARTITION BY LIST (kind); CREATE TABLE top_1 PARTITION OF top FOR VALUES IN (1);
	CREATE TABLE rest PARTITION OF top DEFAULT PARTITION BY RANGE (id); CREATE TABLE rest_all PARTITION OF rest DEFAULT');
$_->query('ALTER SUBSCRIPTION ' . $_->name . ' REFRESH PUBLICATION WITH (copy_data = off)') for @subscribers;
$_->backlog('SELECT') for @subscribers;
is(applies_as_stock('INSERT INTO rest VALUES (3, 0)', 'a table that is a default partition'), 1, 'needs no help from core');
locally('CREATE TABLE top_2 PARTITION OF top FOR VALUES IN (2)');
$publisher->query('INSERT INTO rest VALUES (2, 0)');
$_->wait_until('SELECT NOT subenabled OR (SELECT count(*) = 2 FROM rest) FROM pg_subscription') for @subscribers;
is($subscriber->contents('rest'), $stock->contents('rest'), 'and refuses a row of its new sibling');
locally('DROP TABLE top_2');
$_->query('ALTER SUBSCRIPTION ' . $_->name . ' ENABLE') for @subscribers;
$_->catch_up for @subscribers;

# These change the catalog while the leader has the table's state, and so must not restart it.
for my $case (
	[ 'ALTER DOMAIN amount ADD CONSTRAINT small CHECK (VALUE < 5000)', qr/violates check constraint "small"/, 'ALTER DOMAIN amount DROP CONSTRAINT small' ],
	[ 'REVOKE UPDATE ON t FROM app', qr/permission denied/, 'GRANT UPDATE ON t TO app' ],
	[ 'ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', qr/row-level security/, 'ALTER TABLE t DISABLE ROW LEVEL SECURITY' ])
{
	my ($change, $error, $undo) = @$case;
	$publisher->query('UPDATE t SET value = 1 WHERE id = 40');
	$subscriber->catch_up;
	$subscriber->query($change);
	my $log = $subscriber->log_of(
		sub {
			$publisher->query('UPDATE t SET value = 6000 WHERE id = 40');
			$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
		});
	like($log, $error, "apply stops after $change");
	$subscriber->query("$undo; ALTER SUBSCRIPTION subscriber ENABLE");
}

# The leader stops within a transaction, at a row that a user has locked.
{
	$subscriber->catch_up;
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 50 FOR KEY SHARE');
	$publisher->query('BEGIN; INSERT INTO t VALUES (7001); UPDATE t SET value = 0 WHERE id = 50; INSERT INTO t VALUES (7002); COMMIT');
	$subscriber->wait_until('SELECT count(*) = 1 FROM pg_locks WHERE NOT granted');
	$subscriber->query('REVOKE INSERT ON t FROM app');
	$user->quit;
	$subscriber->wait_until('SELECT NOT subenabled FROM pg_subscription');
	is($subscriber->query('SELECT count(*) FROM t WHERE id IN (7001, 7002)'), 0, 'a REVOKE within a transaction stops it at the next row');
	$subscriber->query('GRANT INSERT ON t TO app; ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->catch_up;
}

# The same, while the role that applies the rows changes.
{
	$subscriber->query('CREATE ROLE bare LOGIN SUPERUSER NOINHERIT IN ROLE app; ALTER SUBSCRIPTION subscriber SET (password_required = off);
		ALTER SUBSCRIPTION subscriber OWNER TO bare; ALTER ROLE bare NOSUPERUSER');
	$subscriber->backlog('SELECT');
	my $user = $subscriber->background_psql('postgres');
	$user->query_safe('BEGIN; SELECT FROM t WHERE id = 50 FOR KEY SHARE');
	$publisher->query('BEGIN; UPDATE t SET value = 1 WHERE id = 50; UPDATE t SET value = 1 WHERE id = 51; COMMIT');
	$subscriber->wait_until('SELECT count(*) = 1 FROM pg_locks WHERE NOT granted');
	$subscriber->query('ALTER SUBSCRIPTION subscriber SET (run_as_owner)');
	$user->quit;
	$subscriber->catch_up;
	$publisher->query('UPDATE t SET value = 2 WHERE id = 51');
	$subscriber->wait_until('SELECT NOT subenabled OR value = 2 FROM pg_subscription, t WHERE id = 51');
	is($subscriber->query('SELECT value FROM t WHERE id = 51'), 1, "with run_as_owner, the table owner's privileges no longer count");
	$subscriber->query('ALTER ROLE bare SUPERUSER; ALTER SUBSCRIPTION subscriber ENABLE');
	$subscriber->catch_up;
}

{
	my $row_locks = "SELECT coalesce(sum(count), 0) FROM pg_get_wal_stats('%s', pg_current_wal_flush_lsn(), true) WHERE \"resource_manager/record_type\" = 'Heap/LOCK'";
	my $start = $subscriber->query('CREATE EXTENSION pg_walinspect; VACUUM FULL tree; SELECT pg_current_wal_flush_lsn()');
	applies_as_stock('DELETE FROM tree WHERE id BETWEEN 600 AND 1400', 'a large delete');
	$subscriber->query('CHECKPOINT');
	is($subscriber->query(sprintf $row_locks, $start), 0, 'locks no row beforehand');
}

# Equal rows that differ, such as 1.0 and 1.00, show which of them was changed.
applies_as_stock("INSERT INTO keyless SELECT round(i / 2, i % 2), 0, nullif(i / 2 % 3, 0) FROM generate_series(1, 6000) i", 'a table without an index');
applies_as_stock(
	'BEGIN; UPDATE keyless SET value = 1 WHERE id % 10 = 0 AND scale(id) = 1; UPDATE keyless SET value = value + 1 WHERE id % 20 = 0;
	DELETE FROM keyless WHERE id % 30 = 0; COMMIT',
	'duplicates, and changes that build on one another');
applies_as_stock(
	'BEGIN; INSERT INTO keyless SELECT 5000 + i / 2, 0 FROM generate_series(1, 300) i; UPDATE keyless SET value = 1 WHERE id >= 5000;
	UPDATE keyless SET value = 2 WHERE id >= 5000; DELETE FROM keyless WHERE id >= 5000; COMMIT',
	'identical rows');
cmp_ok($subscriber->applied('hashed_lookups'), '>=', 860, 'are found with no scan for each');
locally("INSERT INTO keyless VALUES (-1, 0, 'local'); DELETE FROM keyless WHERE id = 7");
$publisher->query("SET session_replication_role = replica; INSERT INTO keyless VALUES (-1, 0, 'local')");
applies_as_stock('UPDATE keyless SET value = 9 WHERE id IN (-1, 7, 8)', 'a row that another process wrote, and one that it deleted');
$_->wait_until('SELECT confl_update_missing FROM pg_stat_subscription_stats', 2) for @subscribers;
$publisher->query("SET session_replication_role = replica; INSERT INTO keyless VALUES (-2.0, 0, 'twin')");
locally("INSERT INTO keyless VALUES (-2.0, 0, 'twin')");
applies_as_stock(
	"INSERT INTO keyless SELECT i, 0 FROM generate_series(4001, 4500) i; INSERT INTO keyless VALUES (-2.00, 0, 'twin'); DELETE FROM keyless WHERE id::text = '-2.0'",
	'a row that another process wrote, before an equal one');

locally('CREATE INDEX ON keyless (body)');
applies_as_stock('UPDATE keyless SET value = 10 WHERE id % 9 = 1 AND id > 1500', 'a table whose only index is poor');
cmp_ok($subscriber->applied('hashed_lookups'), '>=', 300, 'does without it');
$subscriber->error_of('CREATE UNIQUE INDEX CONCURRENTLY invalid ON keyless (id)');
locally('CREATE INDEX selective ON keyless (id); ANALYZE keyless');
applies_as_stock('UPDATE keyless SET value = 11 WHERE id BETWEEN 101 AND 110', 'one with an invalid index and a selective one');
is($subscriber->statistics("SELECT pg_stat_get_numscans('selective'::regclass)"), 20, 'uses the selective one');

# In each table the newer index has more keys, and would lead to other rows than the older one, or to none.
{
	my %indexes = (
		hashed => [ '(flag)', 'USING hash (id)' ],
		generated => [ '(flag)', '(id, abs(flag), doubled)' ],
		exact_later => [ '(flag)', '(id, word text_pattern_ops)' ],
		exact_first => [ '(word text_pattern_ops)', '(id)' ]);
	my $columns = 'flag int, id int, word citext, value int';
	my @names = sort keys %indexes;
	$_->query('CREATE EXTENSION citext') for $publisher, @subscribers;
	for my $name (@names)
	{
		locally("CREATE TABLE $name ($columns, doubled int GENERATED ALWAYS AS (id * 2) STORED);" . join '', map { "CREATE INDEX ON $name $_;" } @{ $indexes{$name} });
		$publisher->query(
			"CREATE TABLE $name ($columns); ALTER TABLE $name REPLICA IDENTITY FULL;
			INSERT INTO $name SELECT i % 3, nullif(i, 400), word, 0 FROM generate_series(1, 400) i, unnest('{a,A}'::text[]) word");
	}
	$_->query('ALTER SUBSCRIPTION ' . $_->name . ' REFRESH PUBLICATION') for @subscribers;
	$_->wait_until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel") for @subscribers;
	locally('UPDATE exact_later SET word = lower(word); ANALYZE ' . join ', ', @names);
	for my $name (@names)
	{
		@tables = ($name);
		applies_as_stock("UPDATE $name SET value = 1 WHERE word::text = 'A' AND coalesce(id, 400) > 300", "the indexes of table $name lead to the rows of stock");
	}
}

# With no statistics, nothing speaks for a newer index with more columns, or for a unique one that may be full of NULLs.
$publisher->query('CREATE TABLE fresh (id int, kind int, state int, token int); ALTER TABLE fresh REPLICA IDENTITY FULL');
locally(
	'CREATE TABLE fresh (id int, kind int, state int, token int) WITH (autovacuum_enabled = off);
	CREATE INDEX oldest ON fresh (id); CREATE INDEX ON fresh (kind, state); CREATE UNIQUE INDEX ON fresh (token)');
$_->query('ALTER SUBSCRIPTION ' . $_->name . ' REFRESH PUBLICATION WITH (copy_data = off)') for @subscribers;
@tables = ('fresh');
$_->backlog('SELECT') for @subscribers;
applies_as_stock('INSERT INTO fresh SELECT i, 0, 0 FROM generate_series(1, 20) i; DELETE FROM fresh WHERE id > 10', 'a table that has not been analyzed');
is($subscriber->statistics("SELECT pg_stat_get_numscans('oldest'::regclass)"), 10, 'keeps its oldest index');

# A scan finds the oldest rows at once.  A pass over the rest might outlast a timeout, at every try.
locally('CREATE TABLE journal (id int); INSERT INTO journal SELECT generate_series(1, 100000)');
$publisher->query('CREATE TABLE journal (id int); ALTER TABLE journal REPLICA IDENTITY FULL; INSERT INTO journal SELECT generate_series(1, 40)');
$_->catch_up for @subscribers;
$_->query('ALTER SUBSCRIPTION ' . $_->name . ' REFRESH PUBLICATION WITH (copy_data = off)') for @subscribers;
$_->backlog('SELECT') for @subscribers;
$publisher->query('DELETE FROM journal');
$subscriber->catch_up;
cmp_ok($subscriber->statistics("SELECT pg_stat_get_tuples_returned('journal'::regclass)"), '<', 1000, 'short scans lead to no pass over a large table');
is($subscriber->query('SELECT min(id) FROM journal'), 41, 'and find their rows');

done_testing();
