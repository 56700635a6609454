# The SQL objects of 0.1.0 work with this library, and ALTER EXTENSION UPDATE
# makes them the same as a fresh install's.
use strict;
use warnings FATAL => 'all';

use File::Copy;
use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my $released = PostgreSQL::Test::Utils::tempdir;
mkdir "$released/extension";
copy($_, "$released/extension") or die "$_: $!"
  for 'extension/pg_headway.control', 't/released/pg_headway--0.1.0.sql';

my $node = Headway::Node->new('node');
$node->init;
$node->start;
$node->create_extension;
$node->query('CREATE DATABASE updated');
$node->safe_psql('updated',
	"SET extension_control_path = '$released'; CREATE EXTENSION pg_headway VERSION '0.1.0'");

my @views = split /\n/,
  $node->safe_psql('updated', "SELECT viewname FROM pg_views WHERE schemaname = 'headway'");
is(scalar @views, 7, 'the views of 0.1.0 are there');
is($node->psql('updated', "TABLE headway.$_"), 0, "$_ works before the update") for @views;
is($node->psql('updated', 'SELECT headway.advise()'), 0, 'and so does the advice');

$node->safe_psql('updated', 'CREATE VIEW own AS TABLE headway.status');
$node->safe_psql('updated', 'ALTER EXTENSION pg_headway UPDATE');

my $members = <<'END';
SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::text),
       pg_get_functiondef(p.oid), p.proacl, c.relkind, pg_get_viewdef(c.oid), c.relacl,
       (SELECT array_agg((attname, atttypid::regtype) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0)
FROM pg_depend
  LEFT JOIN pg_proc p ON (classid, objid) = (p.tableoid, p.oid)
  LEFT JOIN pg_class c ON (classid, objid) = (c.tableoid, c.oid)
WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_headway')
ORDER BY 1;
SELECT extversion FROM pg_extension WHERE extname = 'pg_headway';
END
my $fresh = $node->query($members);
like($fresh, qr/^view headway\.status\|/m, 'the members are listed');
is_deeply(
	[ split /\n/, $node->safe_psql('updated', $members) ],
	[ split /\n/, $fresh ],
	'the update gives what a fresh install does');

done_testing();
