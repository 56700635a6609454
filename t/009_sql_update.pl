# The SQL objects of each release work with this library, and ALTER EXTENSION
# UPDATE makes them the same as a fresh install's.  No script picks up a function
# or operator of the role that owns the database.
use strict;
use warnings FATAL => 'all';

use Headway::Node;
use Headway::Releases;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::Node->new('node');
$node->init;
$node->start;
$node->create_extension;
$node->query('CREATE ROLE owner');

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

# For each of PostgreSQL's operators on numbers, and each function that the scripts
# call on them, the owner supplies the mixes of types that PostgreSQL lacks.
my $traps = <<'END';
SET ROLE owner;
CREATE SCHEMA headway;
DO $$
DECLARE
	numbers regtype[] := '{int, bigint, numeric, float8}';
	schema text; a regtype; b regtype; name text; result regtype;
BEGIN
	FOREACH schema IN ARRAY '{headway, public}'::text[] LOOP
	FOREACH a IN ARRAY numbers LOOP
	FOREACH b IN ARRAY numbers LOOP
		FOR name, result IN VALUES ('calculate', 'numeric'::regtype), ('round', 'numeric'), ('compare', 'boolean') LOOP
			EXECUTE format('CREATE FUNCTION %I.%I(%s, %s) RETURNS %s IMMUTABLE LANGUAGE plpgsql AS %L',
				schema, name, a, b, result, 'BEGIN RAISE ''trapped''; END');
		END LOOP;
		FOREACH name IN ARRAY '{+, -, *, /, =, <>, <, >, <=, >=}'::text[] LOOP
			EXECUTE format('CREATE OPERATOR %I.%s (leftarg = %s, rightarg = %s, function = %1$I.%5$s)',
				schema, name, a, b, CASE WHEN name ~ '[<=>]' THEN 'compare' ELSE 'calculate' END);
		END LOOP;
	END LOOP;
	END LOOP;
	END LOOP;
END $$;
RESET ROLE;
END

sub trapped_database
{
	my ($name) = @_;
	$node->query(qq{CREATE DATABASE "$name" OWNER owner});
	$node->safe_psql($name, $traps);
	return $name;
}

# How many of the owner's functions and operators the extension's views use.
sub traps_in_use
{
	my ($database) = @_;
	return $node->safe_psql($database,
		"SELECT count(*) FROM pg_depend JOIN pg_shdepend owned ON (owned.classid, owned.objid) = (pg_depend.refclassid, pg_depend.refobjid)
		WHERE pg_depend.classid = 'pg_rewrite'::regclass AND owned.refobjid = 'owner'::regrole::oid
		  AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())");
}

sub is_like_fresh
{
	my ($database, $name) = @_;
	is_deeply([ split /\n/, $node->safe_psql($database, $members) ], [ split /\n/, $fresh ], "$name gives the objects of a fresh install");
	is(traps_in_use($database), 0, "which use nothing of the database's owner");
	like(($node->psql($database, 'SET ROLE owner; ALTER SCHEMA headway RENAME TO swapped'))[2],
		qr/must be owner of schema/, 'who cannot swap the schema');
	is($node->psql($database, 'SELECT headway.advise()'), 0, 'the advice runs');
	return;
}

my $database = trapped_database('created');
is($node->safe_psql($database, 'BEGIN; CREATE EXTENSION pg_headway; SHOW search_path; COMMIT'),
	'"$user", public', "the script leaves the session's search_path alone");
is_like_fresh($database, 'CREATE EXTENSION in a schema that was made beforehand');
is($node->psql($database, slurp_file('extension/pg_headway_advise.sql')), 0, 'and so does its script for stock servers');
is($node->psql($database, $_), 0, 'a query of the monitoring runs')
  for map { slurp_file($_) =~ /^ *query: (SELECT .*)/mg } glob 'monitoring/*.yml';

for my $version (releases())
{
	$database = trapped_database($version);
	$node->safe_psql($database, install_release_sql($version));
	is(traps_in_use($database), 1, "a view of $version uses the owner's division") if $version eq '0.2.0';

	my @views = split /\n/, $node->safe_psql($database, "SELECT viewname FROM pg_views WHERE schemaname = 'headway'");
	cmp_ok(scalar @views, '>=', 7, "the views of $version are there");
	is($node->psql($database, "TABLE headway.$_"), 0, "$_ works before the update") for @views;
	is($node->psql($database, 'SELECT headway.advise()'), 0, 'and so does the advice');

	$node->safe_psql($database, 'CREATE VIEW own AS TABLE headway.status; ALTER EXTENSION pg_headway UPDATE');
	is_like_fresh($database, "the update from $version");
}

done_testing();
