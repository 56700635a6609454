# skip_unpublished_changes: what it skips, what it keeps, and what it reads again.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use Headway::Decoding::Client;
use Test::More;

my $setting = 'pg_headway.skip_unpublished_changes';
my $node = decoding_node('primary');
$node->configure(shared_buffers => '64MB', logical_decoding_work_mem => '256kB', client_min_messages => 'error', fsync => 'off');
$node->start;
$node->query('CREATE EXTENSION pg_headway; CREATE EXTENSION dblink');

my $connection = $node->connstr('postgres') =~ s/'/''/gr;
my $rows = 5000;

sub load ($table = 'hidden')
{
	state $loaded = 0;
	$loaded += $rows;
	return "INSERT INTO $table SELECT generate_series($loaded, $loaded + $rows - 1)";
}

# A statement that another session commits.
sub meanwhile ($sql)
{
	return "SELECT dblink_exec('$connection', \$m\$$sql\$m\$)";
}

sub start_afresh (%case)
{
	$node->query(
		"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots;
		DROP PUBLICATION IF EXISTS p, late, unrelated; DROP SCHEMA IF EXISTS open, closed CASCADE; DROP TABLE IF EXISTS shown, hidden, root CASCADE;
		CREATE SCHEMA open; CREATE SCHEMA closed; CREATE TABLE shown (id int PRIMARY KEY, body text STORAGE EXTERNAL);
		CREATE TABLE hidden (LIKE shown INCLUDING ALL); CREATE TABLE root (LIKE shown) PARTITION BY RANGE (id);
		CREATE PUBLICATION p FOR TABLE shown, TABLES IN SCHEMA open; CREATE PUBLICATION unrelated;" . ($case{before} // '') . ";
		SELECT pg_create_logical_replication_slot('pgoutput', 'pgoutput', twophase => " . ($case{two_phase} ? 'true' : 'false') . ')');
	return;
}

# Decodes with the setting off and on, and compares.  Returns the output, and the
# second run's counters.
sub decode_both ($name, %case)
{
	my %way = (slot => 'pgoutput', publications => 'p, late', memory => '256kB', %case);
	my $off = decode($node, { %way, skip => 'off' });
	$node->query('SELECT headway.reset_stats(), pg_stat_reset_replication_slot(NULL)');
	my $on = decode($node, { %way, skip => 'on' });
	same_rows($on, $off, "$name: the same bytes");
	return ($on, split /\|/,
		$node->query('SELECT changes_skipped, changes_reread, spill_bytes FROM headway.decoding JOIN pg_stat_replication_slots USING (slot_name)'));
}

sub play ($name, $sql, %case)
{
	start_afresh(%case);
	$node->query("BEGIN; INSERT INTO shown VALUES (-1); $sql; " . ($case{end} // 'COMMIT'));
	return decode_both($name, %case);
}

sub skips ($name, $sql, %case)
{
	my ($output, $skipped, $reread, $spilled) = play($name, $sql, %case);
	ok($skipped > 100 && $reread == 0 && $spilled == 0, "$name: skips $skipped, reads $reread again, spills $spilled");
	return;
}

sub inserts_in ($output)
{
	return scalar grep { $_->[2] =~ /^I/ } @$output;
}

# At least that many rows are sent, though most of them may have been skipped at first.
sub sends ($name, $sql, %case)
{
	my ($output, $skipped, $reread) = play($name, $sql, %case);
	cmp_ok(inserts_in($output), '>=', $case{inserts} // $rows, "$name: the rows are sent");
	is($reread > 0, !!$case{reread}, "$name: $skipped are skipped, and $reread read again");
	return;
}

my $toasted = "INSERT INTO hidden SELECT -i, repeat('x', 9000) FROM generate_series(1, 200) i";
my $partition = 'ALTER TABLE root ATTACH PARTITION hidden FOR VALUES FROM (-1000) TO (MAXVALUE)';

skips('inserts, updates and deletes', load() . '; UPDATE hidden SET id = -id; DELETE FROM hidden');
skips('TOAST', "$toasted; UPDATE hidden SET body = body || 'y'; DELETE FROM hidden");
skips('speculative inserts', "$toasted ON CONFLICT DO NOTHING; " . load() . ' ON CONFLICT DO NOTHING');
skips('COPY', "COPY hidden (id) FROM PROGRAM 'seq $rows'");
skips('savepoints', "DO \$\$BEGIN FOR i IN 1..20 LOOP BEGIN INSERT INTO hidden SELECT generate_series(i * 500, i * 500 + 499);
	PERFORM 1 / (i % 3); EXCEPTION WHEN division_by_zero THEN END; END LOOP; END\$\$");
skips('a partition', load('root'), before => $partition);
skips('a new table', 'CREATE TABLE closed.new (id int);' . load('closed.new'));
skips('a materialized view', "CREATE MATERIALIZED VIEW open.v AS SELECT generate_series(1, $rows); REFRESH MATERIALIZED VIEW open.v");
skips('a rewrite of a published table', 'ALTER TABLE shown ALTER id TYPE bigint', before => load('shown') . ';' . $toasted =~ s/hidden/shown/r =~ s/-i/-i - 1/r);
skips('an action that is not published', 'UPDATE shown SET id = -id - 10', before => load('shown') . "; ALTER PUBLICATION p SET (publish = 'insert')");
skips('a prepared transaction', load(), two_phase => 1, end => "PREPARE TRANSACTION 'g'; COMMIT PREPARED 'g'");
skips('one that is rolled back', load(), two_phase => 1, memory => '64MB', end => "PREPARE TRANSACTION 'g'; ROLLBACK PREPARED 'g'");
skips("amid others' DDL: $_", join(';', load('root'), meanwhile($_), load('root')), before => "$partition; ALTER PUBLICATION p DROP TABLES IN SCHEMA open")
  for 'GRANT SELECT ON hidden TO PUBLIC', 'ALTER PUBLICATION unrelated ADD TABLE shown',
  'CREATE TABLE closed.leaf (LIKE root); ALTER TABLE root ATTACH PARTITION closed.leaf FOR VALUES FROM (MINVALUE) TO (-1000)';

sends('a published table', load('shown'));
sends('a published schema', 'CREATE TABLE open.new (id int);' . load('open.new'));
sends('a published ancestor', load(), before => "$partition; ALTER PUBLICATION p ADD TABLE root");
sends("own DDL: $_", join ';', load(), $_, load())
  for 'ALTER PUBLICATION p ADD TABLE hidden', 'ALTER TABLE hidden SET SCHEMA open; SET LOCAL search_path = open',
  "$partition; ALTER TABLE root SET SCHEMA open";
sends('own DDL that is rolled back',
	join(';', 'SAVEPOINT s; ALTER TABLE open.t SET SCHEMA closed', load('closed.t'), 'ROLLBACK TO s', load('open.t')),
	before => 'CREATE TABLE open.t (id int)');
sends('a table that moves once a rollback has unlocked it',
	join(';', load('shown'), 'SAVEPOINT s', load(), 'ROLLBACK TO s', meanwhile('ALTER TABLE hidden SET SCHEMA open'), load('open.hidden')),
	inserts => 2 * $rows);

{
	my (undef, $skipped) = play('another access method', 'CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
		CREATE TABLE closed.new (id int) USING other;' . load('closed.new'));
	is($skipped, 0, 'the rows of another access method are kept');
}

# Once pgoutput has cached that a table is published, it also sends the earlier rows.
my $cache_it = meanwhile('INSERT INTO hidden VALUES (0)');
my $publish = meanwhile('ALTER PUBLICATION p ADD TABLE hidden');
sends("published meanwhile: $_", join(';', load(), $toasted, meanwhile($_), $cache_it), reread => 1, before => $partition)
  for 'ALTER PUBLICATION p ADD TABLE hidden', 'ALTER PUBLICATION p ADD TABLE root', 'ALTER PUBLICATION p ADD TABLES IN SCHEMA public',
  'CREATE PUBLICATION late FOR ALL TABLES';
sends('published meanwhile, and not cached', join(';', load(), $publish, load()), reread => 1);
sends('published before a PREPARE', join(';', load(), $publish, $cache_it), reread => 1, two_phase => 1, end => "PREPARE TRANSACTION 'g'; COMMIT PREPARED 'g'");
sends('published after a PREPARE', load(), reread => 1, end => "PREPARE TRANSACTION 'g'; $publish; $cache_it; COMMIT PREPARED 'g'");
sends('published before anything is streamed', join(';', load(), $publish, $cache_it), reread => 1, stream => 1, memory => '64MB');

# For 4,096 relations or more, one message invalidates all, in every database.
sends('published meanwhile, among very many partitions',
	join(';', load(), meanwhile('ALTER PUBLICATION p ADD TABLE many.root'), load()),
	reread => 1, before => q{CREATE SCHEMA many; CREATE TABLE many.root (LIKE shown) PARTITION BY LIST (id);
	ALTER TABLE many.root ATTACH PARTITION hidden DEFAULT;
	DO $$BEGIN FOR i IN 1..64 LOOP FOR j IN 0..63 LOOP
		EXECUTE format('CREATE TABLE many.%I PARTITION OF many.%I FOR VALUES IN (%s) PARTITION BY LIST (id)',
			i || '_' || j, CASE j WHEN 0 THEN 'root' ELSE i || '_0' END, CASE j WHEN 0 THEN -i ELSE j END);
	END LOOP; COMMIT; END LOOP; END$$});

{
	start_afresh();
	$node->query(join ';', 'BEGIN', load(), $publish, "SELECT count(pg_logical_emit_message(false, '', repeat('x', 1e5::int))) FROM generate_series(1, 100)", 'COMMIT');
	my $bytes_read = "SELECT substring(pg_read_file('/proc/self/io') FROM 'rchar: (\\d+)')";
	my ($before, undef, $after) = split /\n/, $node->query("SET $setting = on; $bytes_read;
		SELECT count(*) FROM pg_logical_slot_peek_binary_changes('pgoutput', NULL, NULL, 'proto_version', '1', 'publication_names', 'p'); $bytes_read");
	cmp_ok($node->counter('decoding', 'changes_reread'), '>', 0, 'skipped rows are read again');
	cmp_ok($after - $before, '<', 15e6, 'but not the 10 MB of WAL after the last');
}

# Stock runs short of memory in these, finds them rolled back, and so replays nothing.
# The scan of pg_class marks the rows of a rolled-back CREATE TABLE as dead.
for my $case (
	[ 'its own' => 'SAVEPOINT s; CREATE TABLE closed.new (id int); INSERT INTO closed.new VALUES (1);' . load() ],
	[   "another's" => join ';', load('shown'), meanwhile('CREATE TABLE closed.new (id int)'),
		'SAVEPOINT s; INSERT INTO closed.new VALUES (1)', load()
	])
{
	start_afresh(two_phase => 1);
	$node->query("BEGIN; $case->[1]; PREPARE TRANSACTION 'g'; ROLLBACK PREPARED 'g';
		SELECT FROM pg_class WHERE relname LIKE '%new'; INSERT INTO shown VALUES (-1)");
	my $output = decode($node, { slot => 'pgoutput', publications => 'p', memory => '256kB', two_phase => 1, skip => 'on', lazy => 'on' });
	is(join('', map { substr $_->[2], 0, 1 } @$output), 'bPrBRIC', "a slot gets past a rolled-back PREPARE with rows in $case->[0] new table");
}

# The scan hides the row in pg_inherits, while pg_class still shows a partition.
{
	start_afresh(two_phase => 1, before => 'CREATE PUBLICATION late FOR ALL TABLES WITH (publish_via_partition_root)');
	$node->query("BEGIN; SAVEPOINT s; $partition; INSERT INTO hidden VALUES (1); CREATE MATERIALIZED VIEW closed.v AS SELECT generate_series(1, $rows);
		PREPARE TRANSACTION 'g'; ROLLBACK PREPARED 'g'; SELECT count(*) FROM pg_inherits; INSERT INTO shown VALUES (-1)");
	my $output = decode($node, { slot => 'pgoutput', publications => 'late', memory => '256kB', two_phase => 1, skip => 'on' });
	is(join('', map { substr $_->[2], 0, 1 } @$output), 'bPrBRIC', 'and past one that attached a partition');
}

# A message has the position of the record after it.
my $message = "SELECT pg_logical_emit_message(true, 'tie', '')";
sends('messages between the rows',
	join(';', load(), $message, load(), 'SAVEPOINT s', load(), 'RELEASE s; SAVEPOINT s', $message, 'RELEASE s', load(), $publish, $cache_it),
	reread => 1, inserts => 4 * $rows);

{
	start_afresh();
	$node->query(
		"SELECT pg_replication_origin_create('elsewhere'), pg_replication_origin_session_setup('elsewhere');
		BEGIN; CREATE TABLE closed.wide (" . join(', ', map { "c$_ int" } 1 .. 1500) . ');' . load() . ";COMMIT;
		SELECT pg_replication_origin_session_reset(); INSERT INTO shown VALUES (1)");
	my (undef, $skipped) = decode_both('another origin', origin => 'none', stream => 1, memory => '64kB');
	is($skipped, 0, 'what core filters by its origin is left to core');
}

# Returns how many changes have been skipped once the walsender has decoded all WAL.
sub skipped_so_far ()
{
	my $end = $node->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$node->wait_until("SELECT sent_lsn >= '$end' FROM pg_stat_replication");
	return $node->counter('decoding', 'changes_skipped');
}

# Commits, and returns how many inserts of two columns the client has got.
sub inserts_after_commit ($writer, $client)
{
	$writer->query_safe("INSERT INTO shown VALUES (0, 'done'); COMMIT");
	$writer->quit;
	$client->wait_to_receive(qr/done\nC/);
	return scalar(() = $client->stop =~ /^I....N\0\x02t/msg);
}

subtest 'a reload in the middle of a transaction' => sub {
	start_afresh();
	my $client = Headway::Decoding::Client->new($node, slot => 'pgoutput', publications => 'p');
	my $writer = $node->background_psql('postgres');
	my @skipped;
	$writer->query_safe('BEGIN');
	for my $value (qw(off on off))
	{
		$node->set($setting => $value);
		$writer->query_safe(load() . ';' . load('shown'));
		push @skipped, skipped_so_far();
	}
	ok($skipped[0] == 0 && $skipped[1] > 0.9 * $rows && $skipped[2] == $skipped[1], "it skips only while it is on: @skipped");
	is(inserts_after_commit($writer, $client), 3 * $rows + 1, 'and every published row arrives');
};

subtest 'DDL that is rolled back after it has been decoded' => sub {
	start_afresh(before => 'CREATE TABLE open.t (LIKE shown)');
	$node->set($setting => 'on');
	my $client = Headway::Decoding::Client->new($node, slot => 'pgoutput', publications => 'p');
	my $writer = $node->background_psql('postgres');
	$writer->query_safe('BEGIN; SAVEPOINT s; ALTER TABLE open.t SET SCHEMA closed;' . load('closed.t'));
	cmp_ok(skipped_so_far(), '>', 0, 'lets rows be skipped');
	$writer->query_safe('ROLLBACK TO s;' . load('open.t'));
	is(inserts_after_commit($writer, $client), $rows + 1, 'but none after the rollback');
};

# With a load in the savepoint, a verdict has hashed its command ids before the rollback.
for my $load ('SELECT', load('closed.t'))
{
	start_afresh(before => 'CREATE TABLE open.t (LIKE shown); VACUUM pg_class');
	my $writer = $node->background_psql('postgres');
	my $move = "ALTER TABLE open.t SET SCHEMA closed; SELECT ctid FROM pg_class WHERE oid = 'closed.t'::regclass";
	my $place = $writer->query_safe("BEGIN; SAVEPOINT s; $move");
	$writer->query_safe("$load; ROLLBACK TO s");
	$node->query('VACUUM (INDEX_CLEANUP ON) pg_class');
	is($writer->query_safe(load('open.t') . "; $move; COMMIT"), $place, 'a catalog row takes the place of one that was rolled back');
	$writer->quit;
	my ($output) = decode_both('a reused place');
	is(inserts_in($output), $rows, 'and does not unpublish the rows before it');
}

subtest 'rollbacks in a stream' => sub {
	start_afresh();
	$node->set($setting => 'on');
	$node->query('CREATE DATABASE subscriber');
	$node->safe_psql(
		'subscriber', "CREATE TABLE shown (id int PRIMARY KEY, body text);
		CREATE SUBSCRIPTION s CONNECTION '$connection' PUBLICATION p WITH (create_slot = false, slot_name = pgoutput, copy_data = false)");
	my $writer = $node->background_psql('postgres');
	my $contents = 'SELECT count(*), sum(id) FROM shown';
	my $streamed = "SELECT stream_count FROM pg_stat_replication_slots WHERE slot_name = 'pgoutput'";

	# Each part is decoded before its rollback.  The last savepoint has skipped rows alone.
	for my $end (qw(ROLLBACK COMMIT))
	{
		$writer->query_safe('BEGIN;' . load('shown'));
		for my $tables ([qw(hidden shown hidden)], ['hidden'])
		{
			my $skipped = skipped_so_far();
			$writer->query_safe(join ';', 'SAVEPOINT s', map { load($_) } @$tables);
			cmp_ok(skipped_so_far(), '>', $skipped, "a savepoint that writes @$tables has rows skipped");
			$writer->query_safe('ROLLBACK TO s');
		}
		$writer->query_safe(load() . ';' . load('shown') . ";$end");
	}
	$writer->quit;
	$node->wait_for_catchup('s');
	cmp_ok($node->query($streamed), '>', 10, 'the others are streamed');
	is($node->safe_psql('subscriber', $contents), $node->query($contents), 'and the subscriber keeps only the committed ones');
	$node->safe_psql('subscriber', 'ALTER SUBSCRIPTION s DISABLE');
	$node->wait_until('SELECT count(*) FROM pg_stat_replication', 0);
};

sub is_not_waited_for ($catalog)
{
	start_afresh();
	$node->set($setting => 'on');
	my $client = Headway::Decoding::Client->new($node, slot => 'pgoutput', publications => 'p');
	my ($locker, $writer) = map { $node->background_psql('postgres') } 1 .. 2;
	$client->walsender;
	$writer->query_safe('BEGIN; INSERT INTO shown VALUES (0)');
	$writer->query_safe("SAVEPOINT warm_up;" . $toasted =~ s/200/1/r . '; ROLLBACK TO warm_up');
	$locker->query_safe("BEGIN; LOCK $catalog");
	$writer->query_safe($toasted);
	my $end = $locker->query_safe("SELECT pg_logical_emit_message(false, '', '', true)");
	$locker->query_safe("DO \$\$BEGIN WHILE (SELECT sent_lsn < '$end' FROM pg_stat_replication) LOOP PERFORM pg_sleep(0.01); END LOOP; END\$\$");
	$_->quit for $locker, $writer;
	is($node->counter('decoding', 'changes_skipped'), 0, "a lock on $catalog is not waited for, and the changes are kept");
	$client->stop;
	return;
}
is_not_waited_for($_) for qw(pg_inherits pg_attribute pg_index);

subtest 'a standby' => sub {
	start_afresh();
	my $standby = $node->new_standby('standby');
	$standby->configure(hot_standby_feedback => 'on');
	$standby->start;
	$standby->create_logical_slot_on_standby($node, 'unused', 'postgres');
	$standby->query("SELECT pg_copy_logical_replication_slot('unused', 'pgoutput', false, 'pgoutput')");
	$node->query(join ';', 'BEGIN', load(), $publish, $cache_it, 'COMMIT');
	$node->wait_for_catchup($standby);
	same_rows(decode($standby, map { { slot => 'pgoutput', publications => 'p', skip => $_ } } qw(on off)), 'gives the same bytes');
	cmp_ok($standby->counter('decoding', 'changes_reread'), '>', 0, 'having skipped rows and read them again');
	is( $standby->query("SELECT active, detail FROM headway.status WHERE feature = 'skip_unpublished_changes'"),
		't|These slots do not use pgoutput, and queue all changes: unused.', 'its status names the slot that gains nothing');
};

done_testing();
