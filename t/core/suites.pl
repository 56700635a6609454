# PostgreSQL's own SQL suites with every feature on, against a primary that has
# a synchronous standby and too few buffers.
use strict;
use warnings FATAL => 'all';

use Headway::Counters;
use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my $source = $ENV{PATCHED_TREE};
my $isolation_regress =
  $ENV{PG_REGRESS} =~ s{regress/pg_regress$}{isolation/pg_isolation_regress}r;

my $primary = Headway::Node->new('primary');
$primary->init(allows_streaming => 'logical');
$primary->append_conf('postgresql.conf', slurp_file($_))
  for 't/all_features.conf', "$source/contrib/test_decoding/logical.conf";
$primary->configure(
	max_prepared_transactions => 10,
	max_connections => 100,
	max_standby_streaming_delay => 0);
$primary->start;
$primary->create_extension;

my $standby = $primary->new_standby('standby');
$standby->start;
$primary->set(synchronous_standby_names => 'standby');
$primary->wait_until_active($_) for qw(early_send double_writes);

# The tests that a contrib module's makefile lists under that variable.
sub listed_tests
{
	my ($directory, $variable) = @_;
	my $makefile = slurp_file("$source/$directory/Makefile") =~ s/\\\n/ /gr;
	my ($names) = $makefile =~ /^$variable = (.*)/m
	  or die "$directory lists no $variable";
	return split ' ', $names;
}

# The suite passes, and the features that it names have run in it.
sub suite_passes
{
	my ($driver, $directory, $features, @arguments) = @_;
	$primary->query('SELECT headway.reset_stats()');
	my $name = "$directory/" . ($driver =~ s{.*/}{}r);
	my $output = "$PostgreSQL::Test::Utils::log_path/" . ($name =~ tr{/}{_}r);
	mkdir $output;
	my ($report) = run_command(
		[
			$driver, '--bindir=',
			'--host=' . $primary->host, '--port=' . $primary->port,
			"--dlpath=$ENV{SERVER_OBJECTS}/src/test/regress",
			"--inputdir=$source/$directory", "--outputdir=$output",
			@arguments
		]);
	like($report, qr/^# All [1-9]\d* tests passed/m, $name)
	  or diag(substr(slurp_file("$output/regression.diffs"), 0, 5000));

	# A short suite may have written no page yet.
	$primary->query('CHECKPOINT');
	my $ran = $primary->query(Headway::Counters::features_query());
	like($ran, qr/^$_$/m, "$_ ran in $name") for @$features;
	return;
}

my @writing = qw(early_send double_writes);
suite_passes($ENV{PG_REGRESS}, 'contrib/test_decoding', \@writing,
	listed_tests('contrib/test_decoding', 'REGRESS'));

# Only here does DDL commit beside open transactions that are decoded.
suite_passes($isolation_regress, 'contrib/test_decoding', [ @writing, 'lazy_snapshots' ],
	listed_tests('contrib/test_decoding', 'ISOLATION'));
suite_passes($isolation_regress, 'contrib/pg_logicalinspect', \@writing,
	listed_tests('contrib/pg_logicalinspect', 'ISOLATION'));
suite_passes($ENV{PG_REGRESS}, 'src/test/regress', \@writing,
	"--schedule=$source/src/test/regress/parallel_schedule");
suite_passes($isolation_regress, 'src/test/isolation', \@writing,
	"--schedule=$source/src/test/isolation/isolation_schedule");

cmp_ok($standby->counter('double_writes', 'pages_written'), '>', 0, 'the standby wrote pages twice too');

# WAL runs ahead of a sequence's last value.
$primary->safe_psql('regression', 'SELECT setval(seqrelid, nextval(seqrelid)) FROM pg_sequence');
$primary->wait_for_catchup($standby);
my @dumps = map {
	(   run_command(
			[
				qw(pg_dump --no-unlogged-table-data --no-statistics --restrict-key=same),
				$_->connstr('regression')
			]))[0]
} $primary, $standby;
like($dumps[0], qr/^COPY public\.tenk1 /m, 'the dump has the data');
is_deeply([ split /\n/, $dumps[1] ], [ split /\n/, $dumps[0] ], 'the standby equals the primary');

done_testing();
