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
	CREATE TABLE "Odd's".orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, code uuid UNIQUE DEFAULT gen_random_uuid());
	CREATE TABLE "Odd's".totals (n int); CREATE SEQUENCE "Odd's"."un%used" START 7;
	INSERT INTO "Odd's".orders SELECT FROM generate_series(1, 5000); INSERT INTO "Odd's".totals VALUES (0)});
my $new = Headway::Node->new('new');
$new->init;
$new->start;
$new->create_extension;

# What an old server with pg_headway has in the same place is not copied.
$old->query('CREATE SCHEMA headway');

my $script = PostgreSQL::Test::Utils::tempdir() . '/order.sql';
append_to_file($script, qq{INSERT INTO "Odd's".orders DEFAULT VALUES; UPDATE "Odd's".totals SET n = n + 1;\n\\sleep 2 ms\n});
my $load = IPC::Run::start([ qw(pgbench --no-vacuum --time=600 --username=app --file), $script, $old->connstr('postgres') ], '>&' => \my $report);

local @ENV{qw(OLD NEW)} = map { $_->connstr('postgres') } $old, $new;
my $commands = join '', slurp_file('docs/migration.md') =~ /^```sh\n(.*?)^```/msg;
ok(IPC::Run::run([ qw(bash -e -o pipefail -c), $commands ], '>&' => \my $output, IPC::Run::timeout($PostgreSQL::Test::Utils::timeout_default)),
	'the commands succeed');
note $output;
$load->finish;

like($report, qr/terminating connection due to administrator command/, 'the application ran until the cutover');
like(($old->psql('postgres', 'SELECT', extra_params => ['--username=app']))[2], qr/too many connections/, 'and cannot come back to the old server');
my @tables = (q{"Odd's".orders}, q{"Odd's".totals});
is($new->contents(@tables), $old->contents(@tables), 'the new one has every row');
my $next = q{INSERT INTO "Odd's".orders DEFAULT VALUES RETURNING id, nextval('"Odd''s"."un%used"')};
is($new->query($next), $old->query($next), 'its sequences go on where the old ones do');
cmp_ok($new->query(q{SELECT n FROM "Odd's".totals}), '>', 0, 'and it has the updates of a table without a key');

done_testing();
