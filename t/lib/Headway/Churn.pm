# A load of DDL, COPY, VACUUM and truncation whose result can be checked.
package Headway::Churn;

use strict;
use warnings FATAL => 'all';

use IPC::Run;
use PostgreSQL::Test::Utils;

# Each script leaves every table with rows 1..n of one generation, or none.
my $fill = "SELECT i, :generation, repeat(md5(i::text), 8) FROM generate_series(1, :rows) i";
my %scripts = (
	refill => "BEGIN; TRUNCATE refilled; INSERT INTO refilled $fill; COMMIT;",
	refill_twice => "BEGIN; TRUNCATE refilled; INSERT INTO refilled $fill;
		SELECT pg_buffercache_evict_relation('refilled'); TRUNCATE refilled;
		\\set rows :rows / 2\n\\set generation :generation + 1
		INSERT INTO refilled $fill; COMMIT;",
	copy => "BEGIN; LOCK shrunk IN EXCLUSIVE MODE; DELETE FROM shrunk;
		COPY shrunk FROM 'COPY_FILE'; COMMIT;",
	shrink => 'BEGIN; LOCK shrunk IN EXCLUSIVE MODE; DELETE FROM shrunk; COMMIT; VACUUM shrunk;',
	recreate => "BEGIN; LOCK recreating; DROP TABLE recreated;
		CREATE TABLE recreated (id, generation, filler) AS $fill;
		CREATE UNIQUE INDEX ON recreated (id); COMMIT;",
	vacuum => 'VACUUM (FREEZE) ledger_accounts;',
	checkpoint => 'CHECKPOINT;');

my @tables = qw(refilled shrunk recreated);

sub new
{
	my ($class, $node) = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();
	append_to_file("$directory/rows", $node->query(
		"COPY (SELECT i, 0, repeat(md5(i::text), 8) FROM generate_series(1, 2000) i) TO STDOUT") . "\n");
	for my $name (keys %scripts)
	{
		append_to_file("$directory/$name",
			"\\set rows random(1, 2000)\n\\set generation random(1, 1000000)\n"
			  . ($scripts{$name} =~ s{COPY_FILE}{$directory/rows}r) . "\n");
	}
	$node->query("CREATE TABLE $_ (id int PRIMARY KEY, generation int, filler text)") for @tables;
	$node->query('CREATE TABLE recreating ()');
	return bless { directory => $directory }, $class;
}

sub start
{
	my ($self, $node, $seed) = @_;
	$self->{clients} = IPC::Run::start(
		[
			qw(pgbench --no-vacuum --client=2 --time=600), "--random-seed=$seed",
			(map { "--file=$self->{directory}/$_" . ($_ eq 'checkpoint' ? '@1' : '@3') } sort keys %scripts),
			$node->connstr('postgres')
		],
		'>&' => \$self->{output});
	return;
}

# Returns the errors that the clients met, other than losing the server.
sub stop
{
	my ($self) = @_;
	my $clients = delete $self->{clients};
	$clients->signal('TERM');
	$clients->finish;
	return join "\n", $self->{output} =~ /^.*ERROR:.*$/mg;
}

sub problems
{
	my ($self, $node) = @_;
	my ($failed, $wrong, $errors) = $node->psql(
		'postgres',
		join ' UNION ALL ',
		map {
			"SELECT '$_ is wrong' FROM $_ HAVING count(*) <> coalesce(max(id), 0)
				OR count(DISTINCT generation) > 1 OR bool_or(filler <> repeat(md5(id::text), 8))"
		} @tables);
	return $failed ? $errors : $wrong;
}

1;
