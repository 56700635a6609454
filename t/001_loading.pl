# The way in: each wrong way to load the module names its cure, and stock and
# hooked servers can take each other's place.
use strict;
use warnings FATAL => 'all';

use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my ($libraries) = run_command([qw(pg_config --pkglibdir)]);
my ($programs) = run_command([qw(pg_config --bindir)]);

sub start_fails_like
{
	my ($node, $pattern, $name) = @_;
	my $offset = -s $node->logfile // 0;
	ok(!$node->start(fail_ok => 1), "$name: no start");
	like(slurp_file($node->logfile, $offset), $pattern, "$name: the message");
	return;
}

my $node = Headway::Node->new('node', preload => 0);
$node->init;

subtest 'without preloading' => sub {
	$node->start;
	$node->create_extension;
	my @views = split /\n/, $node->query(
		"SELECT 'TABLE headway.' || viewname FROM pg_views WHERE schemaname = 'headway'");
	cmp_ok(@views, '>=', 7, 'the views are there');
	for my $statement (@views, 'SELECT headway.reset_stats()')
	{
		like(
			($node->psql('postgres', $statement))[2],
			qr/pg_headway is not preloaded\nHINT:.*shared_preload_libraries/,
			"$statement says how to preload");
	}
	$node->stop;
};

subtest 'a file that needs the module' => sub {
	my $file = $node->data_dir . '/pg_wal/pg_headway.test.required';
	append_to_file($file, '');
	start_fails_like(
		$node,
		qr/only pg_headway can recover.*test\.required.*\n.*HINT:.*shared_preload_libraries/,
		'hooked server');
	unlink $file;
};

subtest 'loading alone changes nothing' => sub {
	$node->use_stock(0);
	$node->start;
	$node->query('CREATE TABLE kept AS SELECT generate_series(1, 1000); CHECKPOINT');
	is( $node->query('SELECT feature, setting, active FROM headway.status ORDER BY 1'),
		join("\n",
			qw(batch_decoded_output|off|f double_writes|full_pages|f early_send|off|f hold_async_senders|off|f
			  lazy_snapshots|off|f parallel_apply|0|f skip_unpublished_changes|off|f)),
		'every feature is off');
	is(join(' ', glob $node->data_dir . '/pg_wal/pg_headway*'), '', 'no file is made');
	like(
		($node->psql('postgres', 'SET pg_headway.lazy_snapshot = on'))[2],
		qr/invalid configuration parameter name/,
		'a misspelt setting is refused');
};

subtest 'a module built against stock' => sub {
	is($node->psql('postgres', "LOAD '$ENV{STOCK_PREFIX}/lib/auto_explain'"), 0, 'loads');
	my ($stock, $hooked) = map {
		+{  map { (split)[-1] => 1 } split /\n/,
			(run_command([ qw(nm -D --defined-only), "$_/postgres" ]))[0] }
	} "$ENV{STOCK_PREFIX}/bin", $programs;
	ok($stock->{XLogFlush}, "stock's symbols are listed");

	# Those with an @ are the C library's.
	is_deeply([ grep { !/@/ && !$hooked->{$_} } sort keys %$stock ],
		[], 'and finds every symbol that stock exports');
	$node->stop;
};

subtest 'a stock server' => sub {
	$node->use_stock(1);
	$node->start;
	is($node->query('SELECT count(*) FROM kept'), 1000, 'takes the data directory');
	$node->stop;

  SKIP:
	{
		skip 'a sanitized module loads only into a sanitized server', 4
		  if $ENV{SERVER_FLAVOUR} eq 'sanitize';

		$node->configure(shared_preload_libraries => "$libraries/pg_headway");
		start_fails_like($node,
			qr/FATAL:  pg_headway needs a server built with core_hooks\.patch.*make server/,
			'no hooks');

		my $other_version = "$ENV{REAL_DISK_DIR}/other_version.so";
		IPC::Run::run([ qw(cc -shared -fPIC -x c - -o), $other_version ],
			\'const int headway_hook_api_version = 9999;')
		  or die 'could not compile';
		local $ENV{LD_PRELOAD} = $other_version;
		start_fails_like($node,
			qr/FATAL:  pg_headway needs version \d+ of core_hooks\.patch, and this server has version 9999/,
			'other hooks');
	}
};

done_testing();
