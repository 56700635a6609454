# The rig's control: the disk model must hurt an unprotected server, spare a
# protected one, and the ledger must notice.
use strict;
use warnings FATAL => 'all';
use feature 'state';

use File::Find;
use Headway::Ledger;
use Headway::Node;
use Headway::Seeds;
use Test::More;

sub stock_node
{
	my ($name, %settings) = @_;
	my $node =
	  Headway::Node->new($name, stock => 1, disk => { power_cuts => 1 });
	$node->init;
	$node->configure(shared_buffers => '1MB', %settings);
	$node->start;
	my $ledger = Headway::Ledger->new($node, accounts => 20_000);
	$node->query('CHECKPOINT');
	return ($node, $ledger);
}

sub cut_under_load
{
	my ($node, $ledger, %cut) = @_;
	$ledger->start($node);
	$ledger->wait_for_commits(1000);
	my $undone = $node->power_cut(%cut);
	$ledger->stop;
	return $undone;
}

subtest 'full-page writes survive power cuts' => sub {
	my ($node, $ledger) = stock_node('protected');
	for my $seed (seeds(3, 20))
	{
		cmp_ok(cut_under_load($node, $ledger, seed => $seed),
			'>', 0, "cut $seed takes sectors back");
		$node->start;
		is($ledger->problems($node), '', "cut $seed loses no commit");
	}
	is($node->page_problems(restart => 0), '', 'every page is whole');
};

subtest 'without them, a power cut corrupts pages' => sub {
	my ($node, $ledger) = stock_node('unprotected', full_page_writes => 'off');
	cut_under_load($node, $ledger, seed => 1);
	ok(!$node->start(fail_ok => 1), 'recovery fails');
	ok($node->log_contains('page verification failed'), 'on a torn page');
};

subtest 'kill -9 alone does not' => sub {
	my ($node, $ledger) = stock_node('killed', full_page_writes => 'off');
	is(cut_under_load($node, $ledger, loss => 0), 0, 'nothing is taken back');
	$node->start;
	is($ledger->problems($node), '', 'no commit is lost');
	$node->stop;
};

subtest 'the ledger notices lost commits' => sub {
	my ($node, $ledger) = stock_node('unsynced');
	$node->set(fsync => 'off');
	cut_under_load($node, $ledger, loss => 100);
	$node->start;
	like($ledger->problems($node), qr/lost \d+ acknowledged/, 'it names them');
	$node->stop;
};

subtest 'an unsynced truncation is undone whole' => sub {
	my ($node) = stock_node('truncated');
	my $path = $node->query("SELECT pg_relation_filepath('ledger_accounts')");
	$node->stop;
	my $file = $node->data_dir . "/$path";
	my $before = PostgreSQL::Test::Utils::slurp_file($file);

	$node->on_disk(sub { system('bash', '-c', ': >"$1"', '-', $file) });
	is(-s $file, 0, 'the file is empty');
	$node->power_cut(loss => 100);
	ok(PostgreSQL::Test::Utils::slurp_file($file) eq $before, 'it is back');
};

# Runs Perl in an empty data directory on the model, and cuts the power.  Returns
# each file that is left with its content, in which a letter stands for a sector.
sub left_after_cut
{
	my ($code, %cut) = @_;
	state $node = Headway::Node->new('files', disk => { power_cuts => 1 });
	my $root = $node->data_dir;
	File::Path::rmtree($root);
	File::Path::mkpath([ "$root/base", "$root/wal" ]);
	PostgreSQL::Test::Utils::append_to_file("$root/wal/old", 'o' x 1024);
	my $helpers = q{
		use Fcntl; use IO::Handle; use autodie qw(:io);
		sub put { sysopen my $f, $_[0], O_WRONLY | O_CREAT | ($_[3] // 0); sysseek $f, 512 * $_[1], 0; syswrite $f, $_[2] x 512 }
		sub sync { sysopen my $f, $_[0], O_RDONLY; $f->sync or die }};
	$node->on_disk(sub { PostgreSQL::Test::Utils::system_or_bail($^X, '-e', "$helpers chdir shift; $code", $root) });
	$node->power_cut(loss => 100, %cut);

	my @files;
	find(sub { push @files, "$File::Find::name=" . PostgreSQL::Test::Utils::slurp_file($_) =~ s/(.)\1{511}/$1/gr if -f }, $root);
	return join ' ', sort map { s{^\Q$root\E/}{}r } @files;
}

subtest 'a change to a directory is durable once the directory is synced' => sub {
	my $new = q{put 'wal/new', 0, 'n'; sync 'wal/new';};
	for (
		[ 'a creation', $new, 'wal/new=n wal/old=oo' ],
		[ 'a rename', q{rename 'wal/old', 'wal/new';}, 'wal/new=oo' ],
		[ 'a rename over a file', "$new rename 'wal/new', 'wal/old';", 'wal/old=n' ],
		[ 'a removal', q{unlink 'wal/old';}, '' ],
		[ 'a new directory', q{mkdir 'wal/d'; put 'wal/d/f', 0, 'f'; sync 'wal/d/f'; sync 'wal/d';}, 'wal/d/f=f wal/old=oo' ])
	{
		my ($change, $code, $changed) = @$_;
		is(left_after_cut("$code sync '.'"), 'wal/old=oo', "$change is lost without");
		is(left_after_cut("$code sync 'wal'"), $changed, "$change is kept with it");
	}
	is(left_after_cut(q{put 'wal/old', 0, 'x'; unlink 'wal/old'}), 'wal/old=oo', 'a file comes back without its unsynced writes');
	is(left_after_cut(q{put "base/$_", 0, 'r' for 1, 2; sync 'base/1'}),
		'base/1=r wal/old=oo', "a relation's own sync keeps it");

	is(left_after_cut(q{put 'wal/old', 0, 'x'; put 'base/1', 0, 'r'; system qw(sync --file-system base) and die}),
		'base/1=r wal/old=xo', 'syncfs keeps everything');

	my %outcomes = map { left_after_cut("$new rename 'wal/new', 'wal/old'", loss => 50, seed => $_) => 1 } 1 .. 16;
	is_deeply([ sort keys %outcomes ], [ 'wal/new=n wal/old=oo', 'wal/old=n', 'wal/old=oo' ], 'a rename is kept or lost whole');
};

subtest 'O_DSYNC covers only its own writes' => sub {
	is(left_after_cut(q{put 'wal/old', 0, 'x'; put 'wal/old', 1, 's', O_SYNC}), 'wal/old=os', 'not an earlier one elsewhere');
	is(left_after_cut(q{put 'wal/old', 0, 'x'; put 'wal/old', 0, 's', O_SYNC; put 'wal/old', 0, 'y'}),
		'wal/old=so', 'a sector goes back to it, and no further');
	is(left_after_cut(q{put 'wal/old', 0, 'x'; put 'wal/old', 2, 's', O_SYNC}), 'wal/old=oos', 'the size that it needs is kept');
};

subtest 'stock keeps its files through power cuts' => sub {
	my ($node, $ledger) = stock_node('ddl', wal_sync_method => 'open_datasync', allow_in_place_tablespaces => 'on');
	$node->query("CREATE TABLESPACE elsewhere LOCATION ''");
	for my $seed (seeds(2, 10))
	{
		$node->query(
			"DROP DATABASE IF EXISTS copy; CREATE DATABASE copy;
			DROP TABLE IF EXISTS early, empty, late;
			CREATE TABLE early TABLESPACE elsewhere AS SELECT generate_series(1, 1000); CREATE TABLE empty ();
			CHECKPOINT;
			CREATE TABLE late AS TABLE early; VACUUM FULL early");
		cut_under_load($node, $ledger, seed => $seed, loss => $seed % 2 ? 100 : 50);
		$node->start;
		is( $ledger->problems($node)
			  . $node->query('SELECT count(*) FROM early NATURAL JOIN late WHERE NOT EXISTS (TABLE empty)')
			  . $node->safe_psql('copy', "SELECT ' in ' || current_database()"),
			'1000 in copy', "cut $seed loses no table, database or commit");
	}
	$node->stop;
};

subtest 'faults reach the server' => sub {
	my ($node, $ledger) = stock_node('faulty');
	my $path = $node->query("SELECT pg_relation_filepath('ledger_accounts')");
	my %messages = (
		EIO => qr{Input/output error},
		ENOSPC => qr/No space left on device/);
	my $touch = 'UPDATE ledger_accounts SET balance = 0 WHERE account = 1';
	for my $action (sort keys %messages)
	{
		my $offset = -s $node->logfile;
		$node->inject_fault(path => $path, on => 'write', action => $action);
		isnt($node->psql('postgres', "$touch; CHECKPOINT"),
			0, "$action fails the checkpoint");
		ok($node->log_contains($messages{$action}, $offset), 'and is named');
		$node->clear_faults;
	}

	$node->inject_fault(path => "$path*", on => 'write', action => 'full');
	is($node->error_of("$touch; CHECKPOINT"), '', 'a full disk takes overwrites');
	like($node->error_of('INSERT INTO ledger_accounts SELECT generate_series(-9999, -1)'), $messages{ENOSPC}, 'and no more');
	$node->clear_faults;
	$node->query('VACUUM ledger_accounts');

	$node->inject_fault(
		path => $path,
		on => 'write',
		action => 'short',
		count => 1);
	$node->query("$touch; CHECKPOINT");
	is($node->faults_fired, 1, 'a short write is completed');
	$node->clear_faults;

	$node->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	$ledger->start($node, clients => 1);
	$node->wait_for_fault;
	is($ledger->acknowledged, 0, 'a stalled sync holds commits back');
	$node->clear_faults;
	$ledger->wait_for_commits(10);

	$node->inject_fault(path => 'pg_wal/0*', on => 'write', action => 'cut');
	$node->wait_for_fault;
	cmp_ok($node->power_cut(loss => 100), '>', 0, 'a cut at a write loses it');
	$ledger->stop;
	$node->start;
	is($ledger->problems($node), '', 'and no acknowledged commit');
	is($node->page_problems(restart => 0), '', 'every page is whole');
};

done_testing();
