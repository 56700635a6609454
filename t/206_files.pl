# Commands that handle relation files directly, under every way of doing I/O.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use PostgreSQL::Test::Utils;
use Test::More;

# With no helpers, pages stay staged until something has to drain them.
my $node = Headway::DoubleWriter->launch(
	'node',
	max_worker_processes => 0,
	allow_in_place_tablespaces => 'on',
	wal_keep_size => '1GB');
$node->query("CREATE EXTENSION pg_prewarm; CREATE TABLESPACE elsewhere LOCATION ''");
my $standby = $node->new_standby('standby', disk => { power_cuts => 1 });
$standby->start;

my $fill = 'CREATE TABLE t AS SELECT i AS id, 0 AS version FROM generate_series(1, 20000) i';
my $stage = 'UPDATE t SET version = version + 1; SELECT FROM pg_buffercache_evict_all()';

sub stage_in
{
	my ($database) = @_;
	$node->safe_psql($database, $stage);
	$node->wait_for_catchup($standby);
	$standby->query('SELECT FROM pg_buffercache_evict_all()');
	cmp_ok($_->double_writes('pages_staged'), '>', 0, 'pages are staged on the ' . $_->name) for $node, $standby;
	return;
}

sub holds_version
{
	my ($what, $database, $version) = @_;
	for my $when ('', ', and after a cut')
	{
		if ($when)
		{
			$_->power_cut for $node, $standby;
			$_->start for $node, $standby;
		}
		$node->wait_for_catchup($standby);
		is( $_->safe_psql($database, 'SELECT count(*), min(version), max(version) FROM t'),
			"20000|$version|$version",
			"$what on the " . $_->name . $when) for $node, $standby;
	}
	return;
}

$node->query($fill);
stage_in('postgres');
is($node->query("SELECT pg_prewarm('t', 'read') = pg_prewarm('t', 'buffer')"), 't', 'pg_prewarm reads every block');
holds_version('pg_prewarm', 'postgres', 1);

stage_in('postgres');
$node->query('ALTER TABLE t SET TABLESPACE elsewhere');
holds_version('ALTER TABLE SET TABLESPACE', 'postgres', 2);

$node->query('CREATE DATABASE original');
$node->safe_psql('original', "CREATE EXTENSION pg_buffercache; $fill");
my $version = 0;
for my $strategy (qw(wal_log file_copy))
{
	stage_in('original');
	$node->query("CREATE DATABASE $strategy TEMPLATE original STRATEGY $strategy");
	holds_version("CREATE DATABASE by $strategy", $strategy, ++$version);
}

for my $tablespace (qw(elsewhere pg_default))
{
	stage_in('original');

	# The commit flushes the drop of the old files, which ends the standby's sessions there.
	$node->query("ALTER DATABASE original SET TABLESPACE $tablespace; SELECT pg_logical_emit_message(true, '', '')");
	holds_version("ALTER DATABASE SET TABLESPACE $tablespace", 'original', ++$version);
}

stage_in('original');
my $oid = $node->query("SELECT oid FROM pg_database WHERE datname = 'original'");
$node->query("DROP DATABASE original; CREATE DATABASE original TEMPLATE wal_log OID $oid");
holds_version('a database dropped, and its OID used again', 'original', 1);

$node->query('CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY); INSERT INTO unlogged VALUES (1)');
stage_in('postgres');
holds_version('beside an unlogged table', 'postgres', 3);
is($node->query('INSERT INTO unlogged VALUES (1); SELECT count(*) FROM unlogged'), 1, 'which the crash has emptied');
is($_->page_problems, '', 'every page is whole on the ' . $_->name) for $standby, $node;
$standby->stop;

my %offered = map { $_ => 1 } split /\n/,
  $node->query("SELECT unnest(enumvals) FROM pg_settings WHERE name = 'io_method'");
for my $settings ((map { { io_method => $_ } } sort keys %offered), { io_method => 'worker', debug_io_direct => 'data' })
{
	my $what = join ' ', %$settings{ sort keys %$settings };
	$node->stop;
	$node->configure(%$settings);
	my $refusal = $node->refusal;
	if ($refusal =~ /could not setup io_uring|could not open file.*Invalid argument/)
	{
		note "this machine cannot run with $what";
		$node->configure(io_method => 'worker', debug_io_direct => '');
		$node->start;
		next;
	}

	# Every other page, so that combined reads meet staged blocks.
	$node->query('VACUUM FULL t; VACUUM t; CHECKPOINT; DELETE FROM t WHERE (ctid::text::point)[0]::int % 2 = 0 AND id % 100 = 0');
	my $expected = $node->contents('t');
	$node->query('SELECT FROM pg_buffercache_evict_all()');
	is($node->contents('t'), $expected, "with $what, reads see staged pages");
	cmp_ok($node->double_writes('staging_hits'), '>', 0, 'as the counter shows');
	is($node->page_problems, '', 'and they reach their files whole');
	$node->query('INSERT INTO t SELECT generate_series(1, 20000), 0');
}

done_testing();
