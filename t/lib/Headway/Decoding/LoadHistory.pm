# A seeded history of large transactions, on tables that come into and go out of
# publications meanwhile.  The tables in @steady_tables are always published.
package Headway::Decoding::LoadHistory;

use v5.36;
use warnings FATAL => 'all';

use parent 'Headway::Decoding::History';

our @steady_tables = qw(steady1 steady2);
our $publications = 'steady, listed, in_schema, late';

my @partitions = qw(leaf1 leaf2);
my @ancestors = qw(middle root);
my @changing = (qw(plain1 plain2 plain3), @partitions);
my @tables = (@changing, @steady_tables);

# The rows of these have TOAST chunks unless they say otherwise.
my %is_wide = map { $_ => 1 } qw(plain3 leaf2 steady2);

sub _pick (@choices)
{
	return $choices[ rand @choices ];
}

sub set_up ($self)
{
	my $columns = 'id int PRIMARY KEY, body text STORAGE EXTERNAL';
	return join ";\n", 'CREATE SCHEMA shown; CREATE SCHEMA hidden; SET search_path = hidden',
	  (map { "CREATE TABLE $_ ($columns DEFAULT repeat('d', " . ($is_wide{$_} ? 2500 : 10) . '))' } @tables),
	  (map { "CREATE TABLE $_ ($columns) PARTITION BY RANGE (id)" } @ancestors),
	  'ALTER TABLE root ATTACH PARTITION middle DEFAULT',
	  (map { _attach($_) } @partitions),
	  "CREATE MATERIALIZED VIEW summary AS SELECT i, repeat('m', 100) FROM generate_series(1, 500) i",
	  'CREATE PUBLICATION steady FOR TABLE ' . join(', ', @steady_tables),
	  'CREATE PUBLICATION listed FOR TABLE plain1; CREATE PUBLICATION in_schema FOR TABLES IN SCHEMA shown',
	  'CREATE PUBLICATION unrelated';
}

sub tear_down ($self)
{
	return 'DROP PUBLICATION IF EXISTS steady, listed, in_schema, late, unrelated; DROP SCHEMA shown, hidden CASCADE';
}

# The two partitions take the positive and the negative numbers.
sub _attach ($leaf)
{
	return "ALTER TABLE middle ATTACH PARTITION $leaf FOR VALUES FROM " . ($leaf eq 'leaf1' ? '(0) TO (MAXVALUE)' : '(MINVALUE) TO (0)');
}

sub _either ($condition, $if, $else)
{
	return "DO \$\$BEGIN IF EXISTS (SELECT FROM $condition) THEN $if; ELSE $else; END IF; END\$\$";
}

sub session_options ($self)
{
	return '-c search_path=shown,hidden';
}

sub _lock_table ($self, $txn, $mode, $table)
{
	return $self->_lock($txn, $mode, $table, $table =~ /^leaf|^middle|^root/ ? 'tree' : ());
}

sub _load ($self, $session, $txn)
{
	my $table = $txn && $txn->{table} && rand() < 0.6 ? $txn->{table} : _pick(@tables);
	$self->_lock_table($txn, 'shared', $table) or return;
	$txn->{table} = $table if $txn;

	my $count = 1 + int rand(rand() < ($txn ? 0.3 : 0.8) ? 2 : $is_wide{$table} ? 60 : 900);
	my ($low, $high) = ($self->{counter} + 1, $self->{counter} += $count);
	($low, $high) = (-$high, -$low) if $table eq 'leaf2';
	my $insert = "INSERT INTO $table (id) SELECT generate_series($low, $high)";
	my $own = "WHERE id BETWEEN $low AND $high";

	$self->_run(
		$session,
		_pick(
			$insert, $insert, "$insert ON CONFLICT DO NOTHING", "COPY $table (id) FROM PROGRAM 'seq -- $low $high'",
			"DO \$\$BEGIN $insert UNION ALL SELECT $low; EXCEPTION WHEN unique_violation THEN END\$\$",
			"DO \$\$BEGIN FOR i IN $low..$high LOOP BEGIN INSERT INTO $table (id) VALUES (i); PERFORM 1 / (i % 7);
				EXCEPTION WHEN division_by_zero THEN END; END LOOP; END\$\$"));
	$self->_run($session, _pick("UPDATE $table SET body = body || 'u' $own", "UPDATE $table SET id = id $own", "DELETE FROM $table $own AND id % 3 <> 0"))
	  if rand() < 0.4;
	return;
}

sub _alter ($self, $session, $txn)
{
	my $table = $txn && $txn->{table} && rand() < 0.6 ? $txn->{table} : _pick(@tables);
	$self->_lock_table($txn, 'exclusive', $table) or return;
	my $is_leaf = $table =~ /^leaf/;
	return $self->_run(
		$session,
		_pick(
			"TRUNCATE $table",
			"ALTER TABLE $table SET SCHEMA " . _pick(qw(shown hidden)),
			"ALTER TABLE $table REPLICA IDENTITY " . _pick(qw(FULL DEFAULT)),
			$is_leaf
			? _either("pg_inherits WHERE inhrelid = '$table'::regclass", "ALTER TABLE middle DETACH PARTITION $table", _attach($table))
			: "ALTER TABLE $table ALTER body TYPE text USING body || '', ALTER body SET STORAGE EXTERNAL",
			"CLUSTER $table USING ${table}_pkey"));
}

sub _refresh ($self, $session, $txn)
{
	$self->_lock($txn, 'exclusive', 'summary') or return;
	return $self->_run($session, 'REFRESH MATERIALIZED VIEW summary');
}

sub _load_new_table ($self, $session, $txn)
{
	my $name = _pick(qw(shown hidden)) . '.new' . ++$self->{counter};
	return $self->_run($session, "CREATE TABLE $name AS SELECT generate_series(1, 800) AS id");
}

sub _list_table ($self, $txn, $table)
{
	my $publication = _pick(qw(listed listed listed unrelated));
	$self->_lock_table($txn, 'shared', $table) or return;
	return _either(
		"pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = '$table'::regclass AND pubname = '$publication'",
		map { "ALTER PUBLICATION $publication $_ TABLE $table" } qw(DROP ADD));
}

# Unless the history is "unlocked", this waits until no other transaction has written.
sub _change_publication ($self, $session, $txn)
{
	return if !$self->{unlocked} && ($self->_others_are_open($txn) || !$self->_lock($txn, 'exclusive', @tables));
	$self->_lock($txn, 'exclusive', 'publication') or return;
	my @written = grep { $_ && !/^steady/ } map { $self->{open}{$_}{table} } sort keys $self->{open}->%*;
	my $schema = _pick(qw(shown shown hidden));

	my $sql = _pick(
		(sub { $self->_list_table($txn, _pick(@written, @written, @changing, @ancestors)) }) x 5,
		sub { "ALTER PUBLICATION listed SET (publish = '" . _pick('insert, update, delete', 'insert', 'update', 'delete') . "')" },
		sub { 'ALTER PUBLICATION listed SET (publish_via_partition_root = ' . _pick(qw(on off)) . ')' },
		sub { _either("pg_publication_namespace WHERE pnnspid = '$schema'::regnamespace", map { "ALTER PUBLICATION in_schema $_ TABLES IN SCHEMA $schema" } qw(DROP ADD)) },
		sub { _either("pg_publication WHERE pubname = 'late'", 'DROP PUBLICATION late', 'CREATE PUBLICATION late FOR ALL TABLES WITH (publish = insert)') },

		# Whether a partition's writer has locked its ancestors depends on its session's caches.
		sub {
			my $ancestor = _pick(@ancestors);
			$txn ? () : "DO \$\$BEGIN LOCK ONLY $ancestor NOWAIT; ALTER TABLE $ancestor SET SCHEMA $schema; EXCEPTION WHEN lock_not_available THEN END\$\$";
		})->();
	return $sql ? $self->_run($session, $sql) : ();
}

sub _others_are_open ($self, $txn)
{
	return scalar grep { $_ != ($txn // 0) } values $self->{open}->%*, $self->{prepared}->@*;
}

sub actions ($self, $txn)
{
	return $txn
	  ? (_load => 45, _savepoint => 18, _alter => 6, _refresh => 1, _load_new_table => 2, _change_publication => 2, _message => 10, _end => 12)
	  : (_load => 45, _alter => 12, _change_publication => 25, _create_and_drop => 4, _message => 2, _log_running => 5, _finish_prepared => 10);
}

1;
