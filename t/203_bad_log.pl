# A log or marker that is damaged, foreign, stale or newer changes no page.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Files;
use PostgreSQL::Test::RecursiveCopy;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch('node');
$node->query(join('', map { "CREATE TABLE $_ AS SELECT 0 AS version;" } 't', map { "fresh_$_" } 1 .. 12) . 'CHECKPOINT');
my $heap = $node->path_of('t');

my $tables = 0;

# Each makes a batch, since it also changes a page for the first time.
sub write_versions
{
	my ($count) = @_;
	for (1 .. $count)
	{
		$node->query('UPDATE t SET version = version + 1; INSERT INTO fresh_' . ++$tables . ' VALUES (0)');
		$node->write_out;
	}
	return;
}

sub save_state
{
	return { map { $_ => slurp_file($_) } $node->marker, $node->log_file };
}

sub put_back
{
	my ($state) = @_;
	replace_file($_, $state->{$_}) for keys %$state;
	return;
}

sub is_refused
{
	my ($what, $complaint) = @_;
	my $page = slurp_file($heap);
	like($node->refusal, qr/cannot repair torn pages: .*$complaint.*HINT: .*restore a backup/s, "$what is refused");
	ok(slurp_file($heap) eq $page, 'and no page has changed');
	return;
}

write_versions(3);
$node->power_cut(loss => 0);
my $good = save_state();

my @damage = (
	[ 'a damaged marker', 'is damaged', sub { overwrite($node->marker, 30, 'x') } ],
	[ 'an empty marker', 'is damaged', sub { replace_file($node->marker, '') } ],
	[ 'a foreign marker', 'another cluster', sub { restamp_state_file($node->marker, 'cluster') } ],
	[ 'a newer marker', 'format', sub { restamp_state_file($node->marker, 'version') } ],
	[ 'a missing log', 'is missing', sub { unlink $node->log_file } ],
	[ 'a short log', 'is shorter than it was', sub { truncate $node->log_file, 2_000_000 } ],
	[ 'a foreign log', 'another cluster', sub { restamp_state_file($node->log_file, 'cluster') } ],
	[ 'a newer log', 'format', sub { restamp_state_file($node->log_file, 'version') } ],
	[
		'a damaged batch before a whole one',
		'is damaged at position',
		sub {
			my $tail = unpack 'x64 Q', $good->{ $node->marker };
			overwrite($node->log_file, 4096 + $tail + 100, 'rot');
		}
	]);
for my $case (@damage)
{
	my ($what, $complaint, $inflict) = @$case;
	$inflict->();
	is_refused($what, $complaint);
	put_back($good);
}

$node->configure(shared_preload_libraries => '');
like($node->refusal, qr/only pg_headway can recover.*shared_preload_libraries/s,
	'after a crash, a start without the library is refused');
$node->configure(shared_preload_libraries => 'pg_headway', 'pg_headway.double_write_log_size' => '4MB');
$node->start;
cmp_ok($node->double_writes('pages_restored'), '>', 0, 'the right files are used, whatever the size is now');
is(-s $node->log_file, 2**22 + 4096, 'and the log is cut to that');
is($node->query('TABLE t'), 3, 'nothing is lost');

# Crash, take the way out to run on stock binaries, come back.
write_versions(1);
$node->power_cut(loss => 0);
rmdir $node->guard or die "could not remove the guard: $!";
$node->use_stock(1);
$node->start;
$node->query('UPDATE t SET version = 100; CHECKPOINT');
$node->stop('immediate');
$node->use_stock(0);
like($node->log_of(sub { $node->start }), qr/discarding the double-write log.*older than the last checkpoint/s,
	'a stale log is recognised');
is($node->query('TABLE t'), 100, 'and does no harm');

# The data directory goes back in time, and the log does not.
for my $checkpoint (0, 1)
{
	$node->power_cut(loss => 0);
	my $earlier = $node->backup_dir . "/earlier_$checkpoint";
	$node->start;
	write_versions(1);
	$node->power_cut(loss => 0);
	PostgreSQL::Test::RecursiveCopy::copypath($node->data_dir, $earlier);
	my $version = 101 + $checkpoint;

	$node->start;
	$node->query('CHECKPOINT') if $checkpoint;
	write_versions(1);
	$node->power_cut(loss => 0);
	my $later = save_state();

	File::Path::rmtree($node->data_dir);
	rename $earlier, $node->data_dir or die "could not move the copy: $!";
	chmod 0700, $node->data_dir;
	my $own = save_state();
	put_back($later);
	is_refused('a log from a later time', 'later time');
	put_back($own);
	$node->start;
	is($node->query('TABLE t'), $version, 'its own log still serves');
}

# The same, within one checkpoint: only the WAL can tell.
write_versions(1);
my $wal = $node->data_dir . '/pg_wal/' . $node->query('SELECT pg_walfile_name(pg_current_wal_lsn())');
my %earlier = map { $_ => slurp_file($_) } $wal, $heap;
$node->query("SELECT pg_logical_emit_message(true, '', repeat('x', 50000))");
write_versions(1);
$node->power_cut(loss => 0);
my %later = map { $_ => slurp_file($_) } $wal, $heap;
put_back(\%earlier);
is_refused('a log ahead of the WAL', 'later time than the WAL');
put_back(\%later);

$node->start;
$node->stop;
ok(!-e $node->marker, 'a clean stop leaves no marker');
put_back($good);
restamp_state_file($node->marker, 'cluster');
like($node->log_of(sub { $node->start }), qr/discarding the double-write log.*shut down cleanly/s,
	'a marker copied into a cleanly stopped directory is discarded');
is($node->page_problems, '', 'every page is whole');

done_testing();
