# The rig's control: the disk model must hurt an unprotected server, spare a
# protected one, and the ledger must notice.
use strict;
use warnings FATAL => 'all';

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
	for my $seed (seeds(3, 50))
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
