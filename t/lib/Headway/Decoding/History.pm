# A seeded history of interleaved transactions, as one SQL script.
#
# The sessions are dblink connections, and the generator tracks their locks, so
# that no statement waits or fails.
package Headway::Decoding::History;

use v5.36;
use warnings FATAL => 'all';

use List::Util qw(pairs sum);

my @sessions = qw(s1 s2 s3 s4);
my @tables = qw(t1 t2 t3 t4 t5 t6 t7 t8);

# With "unlocked", names and publications also change under open transactions
# that have used them.  With "wide", some commits have many invalidations.
sub new ($class, %options)
{
	my $self = bless {
		%options,
		counter => 0,
		schema => 'space',
		type => 'mood',
		open => {},
		prepared => [],
		locks => {},
		statements => []
	}, $class;
	return $self;
}

sub _pick (@choices)
{
	return $choices[ rand @choices ];
}

sub _table_definition ($self, $table)
{
	return "CREATE TABLE $self->{schema}.$table (id int PRIMARY KEY, body text, mood $self->{type} DEFAULT 'ok');
		ALTER TABLE $self->{schema}.$table ALTER body SET STORAGE EXTERNAL";
}

sub set_up ($self)
{
	return join ";\n",
	  "CREATE SCHEMA space; CREATE TYPE mood AS ENUM ('ok')",
	  'CREATE TABLE IF NOT EXISTS probed (value int) WITH (user_catalog_table)',
	  (map { $self->_table_definition($_) } @tables),
	  'CREATE PUBLICATION by_schema FOR TABLES IN SCHEMA space WITH (publish = insert)',
	  'CREATE PUBLICATION by_table FOR TABLE space.t1, space.t2, space.t3';
}

# A user catalog table stays: once it is dropped, its changes cannot be decoded.
sub tear_down ($self)
{
	return "DROP PUBLICATION by_schema, by_table; DROP SCHEMA $self->{schema} CASCADE;
		DROP TYPE $self->{type}; DELETE FROM probed";
}

sub rolls_back_prepared ($self)
{
	return $self->{rolls_back_prepared};
}

# For want of memory, stock may then drop what the transaction knows of DDL, keep
# the rows of its subtransactions, and fail on them at PREPARE.
sub rolls_back_prepared_savepoints ($self)
{
	return $self->{rolls_back_prepared_savepoints};
}

sub _run ($self, $session, $sql)
{
	push $self->{statements}->@*, "SELECT dblink_exec('$session', \$q\$$sql\$q\$)";
	return;
}

sub _call ($self, $session, $call)
{
	return $self->_run($session, "DO 'BEGIN PERFORM " . ($call =~ s/'/''/gr) . "; END'");
}

# Takes the locks for that transaction, or for one statement, if all are free.
sub _lock ($self, $txn, $mode, @objects)
{
	my $me = $txn ? $txn->{name} : '';
	for my $holders (map { $self->{locks}{$_} // {} } @objects)
	{
		return 0
		  if grep { $_ ne $me && ($mode eq 'exclusive' || $holders->{$_} eq 'exclusive') }
		  keys %$holders;
	}
	for my $object ($txn ? @objects : ())
	{
		$self->{locks}{$object}{$me} = $mode
		  unless ($self->{locks}{$object}{$me} // '') eq 'exclusive';
	}
	return 1;
}

sub _unlock ($self, $txn)
{
	delete $_->{ $txn->{name} } for values $self->{locks}->%*;
	return;
}

sub _write ($self, $session, $txn)
{
	my $table = _pick(@tables[ 0 .. rand @tables ]);
	$self->_lock($txn, 'shared', $table) or return;
	my $name = "$self->{schema}.$table";
	my $first = $self->{counter} + 1;
	my $rows = rand() < 0.08 ? 100 + int rand 250 : 1;
	$self->{counter} += $rows;

	my $body = rand() < 0.1 && $rows == 1 ? "repeat('x', 5000)" : "'row'";
	$self->_run($session,
		"INSERT INTO $name (id, body) SELECT i, $body FROM generate_series($first, $self->{counter}) i"
		  . _pick('', '', ' ON CONFLICT DO NOTHING'));
	$self->_run($session,
		_pick("UPDATE $name SET body = 'new'", "DELETE FROM $name") . " WHERE id = $first")
	  if rand() < 0.3;
	return;
}

sub _alter ($self, $session, $txn)
{
	my $table = _pick(@tables);
	$self->_lock($txn, 'exclusive', $table) or return;
	my $name = "$self->{schema}.$table";
	my $column = 'extra' . int rand 3;
	return $self->_run(
		$session,
		_pick(
			"ALTER TABLE $name ADD IF NOT EXISTS $column int DEFAULT $self->{counter}",
			"ALTER TABLE $name DROP IF EXISTS $column",
			"ALTER TABLE $name ALTER body TYPE text USING left(body, 3000)",
			"ALTER TABLE $name REPLICA IDENTITY " . _pick('FULL', 'DEFAULT'),
			"TRUNCATE $name",
			"ANALYZE $name"));
}

sub _recreate ($self, $session, $txn)
{
	my $table = _pick(@tables);
	$self->_lock($txn, 'exclusive', $table, 'publication') or return;
	return $self->_run($session,
		"DROP TABLE $self->{schema}.$table; " . $self->_table_definition($table));
}

sub _create_and_drop ($self, $session, $txn)
{
	my $name = 'scratch' . ++$self->{counter};
	my $columns = join ', ', map { "c$_ int" } 1 .. ($self->{wide} ? 250 : 1);

	# A transaction that used a temporary table cannot be prepared.
	my $kind = $txn ? '' : _pick('', 'TEMP');
	$self->_run($session, "CREATE $kind TABLE $name ($columns)");
	$self->_run($session, "INSERT INTO $name VALUES (1)") if rand() < 0.3;
	return $self->_run($session, "DROP TABLE $name");
}

sub _write_user_catalog ($self, $session, $txn)
{
	my $value = ++$self->{counter};
	$self->_run($session, "INSERT INTO probed VALUES ($value)");
	return $self->_run(
		$session,
		_pick('UPDATE probed SET value = -value', 'DELETE FROM probed')
		  . ' WHERE value = '
		  . ($self->_lock($txn, 'exclusive', 'old rows') && !$txn
			? '(SELECT min(value) FROM probed)'
			: $value)) if rand() < 0.4;
	return;
}

sub _message ($self, $session, $txn)
{
	my $transactional = _pick('true', 'true', 'false');
	return $self->_call($session,
		"pg_logical_emit_message($transactional, 'm" . ++$self->{counter} . "', 'text')");
}

# What these alter, stock may show an older change as it is now, or as it was.
sub _change_unlocked ($self, $session, $txn)
{
	my @written = grep { !$self->_lock(undef, 'exclusive', $_) } @tables;
	my $kind = _pick(qw(schema type option table table));
	my $table = _pick(@tables);
	my $name = "$self->{schema}.$table";
	return
	  if !$self->{unlocked} && grep { $kind ne 'table' || $_ eq $table } @written;

	if ($kind eq 'schema' || $kind eq 'type')
	{
		my $old = $self->{$kind};
		$self->{$kind} = $kind . ++$self->{counter};
		return $self->_run($session, "ALTER $kind $old RENAME TO $self->{$kind}");
	}

	$self->_lock(undef, 'exclusive', 'publication') or return;
	return $self->_run($session,
		"ALTER PUBLICATION by_table SET (publish = '" . _pick('insert, update, delete, truncate', 'update') . "')")
	  if $kind eq 'option';

	$self->_lock(undef, 'shared', $table) or return;
	return $self->_run(
		$session, "DO \$\$BEGIN
		IF EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = '$name'::regclass)
		THEN ALTER PUBLICATION by_table DROP TABLE $name;
		ELSE ALTER PUBLICATION by_table ADD TABLE $name;
		END IF; END\$\$");
}

sub _elsewhere ($self, $session, $txn)
{
	return $self->_run(
		'elsewhere',
		_pick(
			'CREATE TABLE scratch (); DROP TABLE scratch',
			'ALTER ROLE CURRENT_USER CONNECTION LIMIT -1'));
}

# Lets the builder purge and serialize, and the slots restart from here.
sub _log_running ($self, $session, $txn)
{
	return $self->_call($session, 'pg_log_standby_snapshot()');
}

sub _savepoint ($self, $session, $txn)
{
	$txn->{has_savepoints} = 1;
	return $self->_run($session, 'SAVEPOINT p' . ++$txn->{depth})
	  if !$txn->{depth} || rand() < 0.5;
	my $level = 1 + int rand $txn->{depth};
	$txn->{depth} = $level - 1;
	return $self->_run($session, _pick('', "ROLLBACK TO p$level; ") . "RELEASE p$level");
}

sub _end ($self, $session, $txn)
{
	my $how = _pick(qw(COMMIT COMMIT COMMIT COMMIT ROLLBACK PREPARE PREPARE));
	delete $self->{open}{$session};
	if ($how eq 'PREPARE' && $self->{prepared}->@* < 5)
	{
		push $self->{prepared}->@*, $txn;
		return $self->_run($session, "PREPARE TRANSACTION '$txn->{name}'");
	}
	$self->_unlock($txn);
	return $self->_run($session, $how eq 'ROLLBACK' ? $how : 'COMMIT');
}

sub _finish_prepared ($self, $session, $unused)
{
	my $txn = shift $self->{prepared}->@* or return;
	my $how = _pick(qw(COMMIT COMMIT COMMIT ROLLBACK));
	$self->{rolls_back_prepared} ||= $how eq 'ROLLBACK';
	$self->{rolls_back_prepared_savepoints} ||= $how eq 'ROLLBACK' && $txn->{has_savepoints};
	$self->_unlock($txn);
	return $self->_run($session, "$how PREPARED '$txn->{name}'");
}

# The methods that make a step, within that transaction or alone, and their weights.
sub actions ($self, $txn)
{
	return $txn
	  ? (_write => 40, _savepoint => 22, _alter => 4, _recreate => 1, _create_and_drop => 2, _write_user_catalog => 8, _message => 10, _end => 9)
	  : (
		_write => 15, _alter => 25, _recreate => 3, _create_and_drop => 10, _write_user_catalog => 12, _message => 4,
		_change_unlocked => 15, _elsewhere => 4, _log_running => 8, _finish_prepared => 6);
}

sub session_options ($self)
{
	return '';
}

sub _act ($self, $session, $txn)
{
	my @actions = pairs $self->actions($txn);
	my $point = rand sum map { $_->value } @actions;
	shift @actions while ($point -= $actions[0]->value) >= 0;
	return $self->can($actions[0]->key)->($self, $session, $txn);
}

sub _step ($self)
{
	return $self->_act('alone', undef) if rand() < 0.4;

	my $session = _pick(@sessions[ 0 .. rand @sessions ]);
	unless ($self->{open}{$session})
	{
		$self->{open}{$session} = { name => 'txn' . ++$self->{counter}, depth => 0 };
		$self->_run($session, 'BEGIN');
	}
	return $self->_act($session, $self->{open}{$session});
}

# The script, which ends with no transaction open.  It prints a WAL position
# after each of $parts parts but the last.
sub script ($self, $node, $steps, $parts)
{
	srand $self->{seed};
	my $options = $self->session_options;
	my @script = map {
		my $connection = $node->connstr($_ eq 'elsewhere' ? 'template1' : 'postgres');
		"SELECT dblink_connect('$_', \$q\$$connection options='-c lock_timeout=60s -c client_min_messages=error $options'\$q\$)"
	} @sessions, 'alone', 'elsewhere';

	for my $part (1 .. $parts)
	{
		$self->_step for 1 .. $steps / $parts;
		push $self->{statements}->@*, 'SELECT pg_current_wal_insert_lsn()' if $part < $parts;
	}
	$self->_end($_, $self->{open}{$_}) for sort keys $self->{open}->%*;
	$self->_finish_prepared('alone', undef) while $self->{prepared}->@*;

	# Otherwise the session drops its temporary schema while we decode.
	$self->_run('alone', 'DISCARD TEMP');
	$self->_call('alone', "pg_logical_emit_message(true, 'end', '', true)");
	return join ";\n", @script, $self->{statements}->@*;
}

1;
