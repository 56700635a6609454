# The work of a large transaction, counted: system calls, files, memory and instructions.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = decoding_node('node', disk => {});
$node->configure(fsync => 'off', max_locks_per_transaction => 256, 'pg_headway.lazy_snapshots' => 'on');
$node->start;
$node->query(
	'CREATE EXTENSION dblink; CREATE TABLE t (id int, body text STORAGE PLAIN); CREATE TABLE documents (id int, body text STORAGE EXTERNAL);
	ALTER TABLE documents REPLICA IDENTITY FULL; CREATE PUBLICATION everything FOR ALL TABLES');

# Returns a query that decodes what the statement writes, and counts the messages.
sub record ($slot, $sql, $streaming = 'off')
{
	$node->query("CHECKPOINT; SELECT pg_create_logical_replication_slot('$slot', 'pgoutput'); $sql");
	my $end = $node->query("SELECT pg_logical_emit_message(false, '', '', true)");
	return "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('$slot', '$end', NULL, "
	  . "'proto_version', '4', 'streaming', '$streaming', 'publication_names', 'everything')";
}

# How much that figure of a process grows while it decodes with 1 MB.
sub growth ($file, $figure, $query)
{
	my $read = "SELECT substring(pg_read_file('/proc/self/$file') FROM '$figure:\\s*(\\d+)')";
	my ($before, undef, $after) = split /\n/, $node->query("SET logical_decoding_work_mem = '1MB'; $read; $query; $read");
	return $after - $before;
}

sub for_each_row ($count, $statement)
{
	return "DO \$\$BEGIN FOR i IN 1..$count LOOP BEGIN $statement; EXCEPTION WHEN division_by_zero THEN END; END LOOP; END\$\$";
}

my $plain = record('plain', 'INSERT INTO t SELECT generate_series(1, 50000)');
cmp_ok(growth('io', 'syscw', $plain), '<', 1000, '50,000 rows are spilled in blocks');
cmp_ok(growth('io', 'syscr', $plain), '<', 2000, 'and read back in blocks');

$node->inject_fault(path => 'pg_replslot/*/xid*', on => 'write', action => 'ENOSPC', skip => 3);
like($node->error_of("SET logical_decoding_work_mem = '1MB';" . $plain =~ s/peek/get/r),
	qr/could not write to data file for XID \d+: No space left on device/, 'a full disk is an error');
$node->clear_faults;
is($node->query($plain), 50_003, 'and the slot has lost nothing');

my $savepoints = record('savepoints', for_each_row(20_000, 'INSERT INTO t VALUES (i)'));
cmp_ok(growth('io', 'syscw', $savepoints), '<', 1000, 'so are 20,000 savepoints spilled');

# The rest counts memory and instructions.  ASan holds on to freed memory, and Valgrind cannot run it.
if ($ENV{SERVER_FLAVOUR} eq 'sanitize')
{
	done_testing();
	exit;
}

# Each level of savepoints writes before and after the next.
$node->query(
	q{CREATE FUNCTION nest(depth int) RETURNS void LANGUAGE plpgsql AS $$BEGIN
		INSERT INTO t SELECT depth, repeat('x', 7000) FROM generate_series(1, 8);
		IF depth > 0 THEN PERFORM nest(depth - 1); END IF;
		INSERT INTO t SELECT depth, repeat('y', 7000) FROM generate_series(1, 8);
	EXCEPTION WHEN division_by_zero THEN END$$;
	INSERT INTO documents SELECT i, repeat('x', 64000) FROM generate_series(1, 600) i});
for my $case (
	[ nested => 'SELECT nest(300)' ],
	[ old_rows => 'UPDATE documents SET id = -id' ],
	[ toast => "INSERT INTO documents SELECT i, repeat('x', 64000) FROM generate_series(1, 600) i" ])
{
	cmp_ok(growth('status', 'VmHWM', record(@$case)), '<', 20_000, "$case->[0]: over 30 MB take less than 20 MB of memory");
}
$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');

# Each load is a function of its size.  All but the last are streamed row by row.
my $connection = $node->connstr('postgres') =~ s/'/''/gr;
my @loads = (
	[ savepoints => 1000, sub ($size) { for_each_row($size, 'INSERT INTO t VALUES (i)') } ],
	[   migration => 40,
		sub ($size) {
			for_each_row($size, "EXECUTE format('CREATE TABLE m${size}_%s (id int PRIMARY KEY); INSERT INTO m${size}_%1\$s VALUES (1)', i); PERFORM 1 / (i % 2)");
		}
	],
	[   schemas => 1000,
		sub ($size) {
			"SELECT dblink_connect('$connection'), dblink_exec('BEGIN');"
			  . each_number($size, "SELECT dblink_exec('INSERT INTO t VALUES (1)')", "CREATE SCHEMA s${size}_%s")
			  . ";SELECT dblink_exec('COMMIT')";
		}
	]);

my %queries;
for my $load (@loads)
{
	my ($name, $size, $sql) = @$load;
	my $streams = $name ne 'schemas';
	$queries{$name} = [
		map { ($streams ? 'SET debug_logical_replication_streaming = immediate;' : '') . record("${name}_$_", $sql->($_), $streams ? 'on' : 'off') } $size,
		4 * $size
	];
}
$node->stop;

# Of a server in single-user mode that runs the statement.
sub instructions ($sql)
{
	my $counts = $node->basedir . '/instructions';
	local %ENV = $node->_get_env;
	IPC::Run::run(
		[
			qw(valgrind -q --tool=cachegrind --cache-sim=no), "--cachegrind-out-file=$counts",
			$node->installed_command('postgres'), qw(--single -D), $node->data_dir, 'postgres'
		],
		'<' => \"$sql\n",
		'>&' => \my $output);
	$output =~ /count = "[1-9]/ or die "nothing was counted: $output";
	return (slurp_file($counts) =~ /^summary: (\d+)/m)[0];
}

my $idle = instructions('SELECT count(*)');
for my $name (map { $_->[0] } @loads)
{
	my ($small, $large) = map { instructions($_) - $idle } $queries{$name}->@*;
	cmp_ok($large / $small, '<', 4.6, sprintf '%s: 4 times as many take %.1f times the instructions', $name, $large / $small);
}

done_testing();
