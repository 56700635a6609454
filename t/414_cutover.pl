# The commands of docs/migration.md move a database that is in use, and lose nothing.
use strict;
use warnings FATAL => 'all';

use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my $old = Headway::Node->new('old', stock => 1);
$old->init(allows_streaming => 'logical');
$old->start;
$old->query(
	q{CREATE ROLE app LOGIN; CREATE SCHEMA "Odd's" AUTHORIZATION app; SET ROLE app;
	CREATE TABLE "Odd's".orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, code uuid UNIQUE DEFAULT gen_random_uuid(),
		twice bigint GENERATED ALWAYS AS (2 * id) STORED);
	CREATE TABLE "Odd's".totals (n int); CREATE SEQUENCE "Odd's"."un%used" START 7;
	INSERT INTO "Odd's".orders SELECT FROM generate_series(1, 5000); INSERT INTO "Odd's".totals VALUES (0)});
my $new = Headway::Node->new('new');
$new->init;
$new->start;

# What an old server with pg_headway has in the same place is not copied, but a user's view of it is.
$old->query("CREATE SCHEMA headway; CREATE VIEW headway.status AS SELECT '' AS feature; CREATE VIEW watch AS SELECT feature FROM headway.status");

my $script = PostgreSQL::Test::Utils::tempdir() . '/order.sql';
append_to_file($script, qq{INSERT INTO "Odd's".orders DEFAULT VALUES; UPDATE "Odd's".totals SET n = n + 1;\n\\sleep 2 ms\n});
my $load = IPC::Run::start([ qw(pgbench --no-vacuum --time=600 --username=app --file), $script, $old->connstr('postgres') ], '>&' => \my $report);

local @ENV{qw(OLD NEW)} = map { $_->connstr('postgres') } $old, $new;
my @blocks = slurp_file('docs/migration.md') =~ /^```sh\n(.*?)^```/msg;
my $output;

sub run_blocks
{
	my @commands = @_;
	my $succeeded = IPC::Run::run([ qw(bash -e -o pipefail -c), join '', @commands ], '>&' => \$output, IPC::Run::timeout($PostgreSQL::Test::Utils::timeout_default));
	note $output;
	return $succeeded;
}

for my $kind ('STORED)', 'VIRTUAL)', 'STORED PRIMARY KEY)', 'STORED); CREATE RULE keep AS ON DELETE TO derived DO INSTEAD NOTHING')
{
	$old->query("CREATE TABLE derived (a int, b int GENERATED ALWAYS AS (a) $kind");
	run_blocks(grep { /CREATE PUBLICATION/ } @blocks);
	like($output, qr/cannot (?:delete from|update) table "derived"/, "a table is named that ends in $kind");
	is($old->error_of('UPDATE derived SET a = 1; DROP TABLE derived'), '', 'and still takes updates');
}

ok(run_blocks(@blocks), 'the commands succeed');
$load->finish;

like($report, qr/terminating connection due to administrator command/, 'the application ran until the cutover');
like(($old->psql('postgres', 'SELECT', extra_params => ['--username=app']))[2], qr/too many connections/, 'and cannot come back to the old server');
my @tables = (q{"Odd's".orders}, q{"Odd's".totals});
is($new->contents(@tables), $old->contents(@tables), 'the new one has every row');
my $next = q{INSERT INTO "Odd's".orders DEFAULT VALUES RETURNING id, nextval('"Odd''s"."un%used"')};
is($new->query($next), $old->query($next), 'its sequences go on where the old ones do');
cmp_ok($new->query(q{SELECT n FROM "Odd's".totals}), '>', 0, 'and it has the updates of a table without a key');

done_testing();
