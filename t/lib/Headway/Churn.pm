# A load of every kind of DDL on every kind of index, whose result can be checked.
# The node needs allow_in_place_tablespaces and max_prepared_transactions.
package Headway::Churn;

use strict;
use warnings FATAL => 'all';

use File::Basename;
use IPC::Run;
use PostgreSQL::Test::Utils;

my $schema = slurp_file(dirname(__FILE__) . '/churn.sql');

# Each of the two clients has a table T of its own; churn.sql says what holds for it.
my $fill = 'INSERT INTO T SELECT * FROM rows_of(:generation, :rows);';
my $change = "UPDATE T SET generation = :generation; SELECT brin_summarize_new_values('T_brin');";
my $rebuild = "DROP TABLE T; CALL build('T', :generation, :rows); $change";
my $scratch = "CALL build('T_scratch', 0, :rows); SELECT pg_buffercache_evict_relation('T_scratch'); DELETE FROM T_scratch;";
my %scripts = (
	update => [ 6, $change ],
	vacuum => [ 3, 'VACUUM (FREEZE) T;' ],
	refill => [ 2, "BEGIN; TRUNCATE T; $fill COMMIT;" ],

	# The second TRUNCATE cuts the files in place, after which stock's SP-GiST remembers lost pages.
	refill_twice => [
		2, "BEGIN; TRUNCATE T; $fill SELECT pg_buffercache_evict_relation('T'); TRUNCATE T; REINDEX INDEX T_spgist;
		\\set rows :rows / 2\n\\set generation :generation + 1\n$fill COMMIT;"
	],
	copy => [ 2, "BEGIN; DELETE FROM T; COPY T FROM 'COPY_FILE'; COMMIT;" ],
	shrink => [ 4, "$change DELETE FROM T WHERE id > :rows / 4; VACUUM T;" ],
	recreate => [ 2, "$change BEGIN; $rebuild COMMIT;" ],
	reindex => [ 1, "$change REINDEX TABLE T;" ],
	cluster => [ 1, "$change CLUSTER T USING T_pkey;" ],
	reindex_concurrently => [ 1, "$change REINDEX INDEX CONCURRENTLY T_pkey;" ],
	rewrite => [ 1, "$change VACUUM FULL T;" ],
	forget_visibility => [ 1, "VACUUM T; SELECT pg_truncate_visibility_map('T');" ],
	unlog_and_log => [ 1, "BEGIN; ALTER TABLE T SET UNLOGGED; $change ALTER TABLE T SET LOGGED; COMMIT;" ],

	# Each has a new name: the orphans that a cut leaves keep a tablespace from being dropped, on stock too.
	new_tablespace => [
		1, "SELECT 'space_' || pg_current_xact_id() AS space \\gset
		SET client_min_messages = error; DROP TABLE IF EXISTS T_visitor; CREATE TABLESPACE :space LOCATION '';
		CREATE TABLE T_visitor TABLESPACE :space AS TABLE T; SELECT pg_buffercache_evict_relation('T_visitor'); DELETE FROM T_visitor;
		DROP TABLE T_visitor; DROP TABLESPACE :space;"
	],
	move => [ 1, 'ALTER TABLE T SET TABLESPACE elsewhere; ' . $change . ' ALTER TABLE T SET TABLESPACE pg_default;' ],
	roll_back => [ 2, "BEGIN; $scratch ROLLBACK;" ],
	savepoint => [ 1, "BEGIN; SAVEPOINT s; $scratch ROLLBACK TO s; $change COMMIT;" ],
	commit_prepared => [ 1, "BEGIN; $rebuild PREPARE TRANSACTION 'T'; COMMIT PREPARED 'T';" ],
	roll_back_prepared => [ 1, "BEGIN; $scratch PREPARE TRANSACTION 'T'; ROLLBACK PREPARED 'T';" ],
	unlogged => [ 1, 'TRUNCATE unlogged_:client_id; INSERT INTO unlogged_:client_id SELECT * FROM rows_of(0, :rows);' ],
	evict_often => [ 3, ("$change SELECT pg_buffercache_evict_relation('T'), pg_buffercache_evict_relation('T_pkey'); " x 3) . 'SELECT;' ],
	reuse => [
		2, "DELETE FROM reused WHERE client = :client_id; VACUUM reused; SELECT pg_current_xact_id(); VACUUM reused;
		INSERT INTO reused SELECT :client_id, (SELECT string_agg(md5(i || ' ' || j || :generation::text), '') FROM generate_series(1, 20) j)
			FROM generate_series(1, :rows / 3) i;"
	],
	generic => [
		1, "SELECT 'generic_' || :client_id AS relation, pg_relation_size('generic_' || :client_id) / 8192 AS block \\gset
		BEGIN; SELECT put_page(':relation', :block, :generation); INSERT INTO generic_pages VALUES (':relation', :block, :generation); COMMIT;"
	],
	checkpoint => [ 1, 'CHECKPOINT;' ]);

sub new
{
	my ($class, $node) = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();
	$node->query(
		"CREATE FUNCTION put_page(regclass, int, int) RETURNS void LANGUAGE c AS '$ENV{RIG_DIR}/page_probe';
		CREATE FUNCTION get_page(regclass, int) RETURNS int LANGUAGE c AS '$ENV{RIG_DIR}/page_probe'; $schema");
	append_to_file("$directory/rows", $node->query('COPY (SELECT * FROM rows_of(0, 300)) TO STDOUT') . "\n");
	for my $name (keys %scripts)
	{
		my $script = $scripts{$name}[1] =~ s{COPY_FILE}{$directory/rows}r;
		$script =~ s/\bT(_brin|_spgist|_pkey|_scratch|_visitor|)\b/:table$1/g;
		my $names = join ', ', map { "'churned_' || :client_id || '$_' AS \"table$_\"" } '', qw(_brin _spgist _pkey _scratch _visitor);
		append_to_file("$directory/$name",
			"\\set rows random(1, 300)\n\\set generation random(1, 1000000)\nSELECT $names \\gset\n" . ($script =~ s/; /;\n/gr) . "\n");
	}
	return bless { directory => $directory }, $class;
}

# Copies a database, changes both, moves the copy and perhaps drops it.
sub _database_script
{
	my ($seed) = @_;
	my $note = sub { "\\connect $_[0]\nINSERT INTO notes VALUES ('$_[0] $seed'); INSERT INTO far_notes VALUES ('$_[0] $seed');\n" };
	my $copy = "copy_$seed";
	return
		"CREATE DATABASE $copy TEMPLATE origin STRATEGY " . (rand() < 0.7 ? 'file_copy' : 'wal_log') . ";\n"
	  . $note->($copy)
	  . $note->('origin')
	  . (rand() < 0.4 ? "\\connect $copy\nALTER TABLE far_notes SET TABLESPACE pg_default;\n\\connect postgres\nALTER DATABASE $copy SET TABLESPACE elsewhere;\n" : '')
	  . $note->($copy)
	  . (rand() < 0.5 ? "\\connect postgres\nDROP DATABASE $copy;\n" : '');
}

# With "databases", a third client works on whole databases.
sub start
{
	my ($self, $node, $seed, %options) = @_;
	my @files = map { "--file=$self->{directory}/$_\@$scripts{$_}[0]" } sort keys %scripts;
	$self->{output} = $self->{database_output} = '';
	$self->{clients} = IPC::Run::start(
		[ qw(pgbench --no-vacuum --client=2 --time=600), "--random-seed=$seed", @files, $node->connstr('postgres') ],
		'>&' => \$self->{output});
	return unless $options{databases};

	my $script = "$self->{directory}/databases_$seed";
	append_to_file($script, _database_script($seed));
	$self->{database_client} = IPC::Run::start(
		[ qw(psql -Xq -v ON_ERROR_STOP=1 -f), $script, $node->connstr('postgres') ],
		'>&' => \$self->{database_output});
	return;
}

# Returns when the work on databases is done, or has lost its server.
sub finish_databases
{
	my ($self) = @_;
	my $client = delete $self->{database_client};
	$client->finish if $client;
	return;
}

# Returns the errors that the clients met, other than losing the server.
sub stop
{
	my ($self) = @_;
	my $clients = delete $self->{clients};
	$clients->signal('TERM');
	$clients->finish;
	$self->finish_databases;
	return join "\n", "$self->{output}$self->{database_output}" =~ /^.*ERROR:.*$/mg;
}

# On a primary, ends what the clients left half done.
sub settle
{
	my ($self, $node) = @_;
	$node->query(
		q{SELECT FROM pg_stat_activity, pg_terminate_backend(pid, 180000) WHERE application_name = 'pgbench';
		SELECT format('ROLLBACK PREPARED %L', gid) FROM pg_prepared_xacts \gexec
		SELECT format('DROP INDEX %s', indexrelid::regclass) FROM pg_index WHERE NOT indisvalid \gexec
		SELECT format('DROP DATABASE %I', datname) FROM pg_database WHERE datconnlimit = -2 \gexec});
	return;
}

sub drop_copies
{
	my ($self, $node) = @_;
	$node->query(q{SELECT format('DROP DATABASE %I', datname) FROM pg_database WHERE datname LIKE 'copy%' \gexec});
	return;
}

# Checks every table and index, and reads every page of them and of the catalogs that they change.
sub problems
{
	my ($self, $node) = @_;
	my ($failed, $wrong, $errors) = $node->psql(
		'postgres', q{
		SELECT problems_of('churned_0') UNION ALL SELECT problems_of('churned_1') UNION ALL SELECT problems_of_reused();
		SELECT * FROM generic_pages WHERE get_page(relation, block) <> value;
		SELECT WHERE 0 > (SELECT sum(read_pages(pg_class)) FROM pg_class WHERE relname ~ '^(churned_|ledger_)');
		SELECT WHERE 0 > (SELECT count(bt_index_check(indexrelid, true)) FROM pg_index
			WHERE indisprimary AND indrelid::regclass::text ~ '^(churned_|ledger_acc|pg_class$|pg_index$)');
		SELECT t_ctid FROM pg_class, pg_check_visible(oid) WHERE relname IN ('churned_0', 'churned_1') AND NOT pg_is_in_recovery();
		SELECT msg FROM pg_class, verify_heapam(oid) WHERE relname IN ('churned_0', 'churned_1', 'pg_class');});
	return $failed ? $errors : $wrong;
}

# All that the load has stored, to compare between nodes.
sub contents
{
	my ($self, $node) = @_;
	my @databases = split /\n/, $node->query("SELECT datname FROM pg_database WHERE datname ~ '^(origin|copy)' ORDER BY 1");
	return $node->contents(qw(churned_0 churned_1 reused ledger_accounts)) . "\n"
	  . $node->query(join '', map { "\\connect $_\nSELECT '$_', array(TABLE notes ORDER BY 1), array(TABLE far_notes ORDER BY 1);\n" } @databases);
}

1;
