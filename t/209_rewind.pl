# pg_rewind from a live source whose WAL has no images.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Rewind;
use Test::More;

my $old = Headway::DoubleWriter->launch('old', shared_buffers => '1MB', wal_keep_size => '1GB');
my $ledger = Headway::Ledger->new($old, accounts => 20_000);
my @tables = qw(ledger_accounts ledger_entries);
create_rewind_role($old);
my $new = $old->new_standby('new', disk => { power_cuts => 1 });
$new->start;

sub commit_some
{
	my ($node) = @_;
	$ledger->start($node);
	$ledger->wait_for_commits(300);
	$ledger->stop;
	return;
}

commit_some($old);
$old->query('CHECKPOINT');
commit_some($old);
$old->wait_for_catchup($new);

# No restartpoint or checkpoint of the new primary can complete for now.
$new->inject_fault(path => 'pg_wal/*writes.required', on => 'sync', action => 'stall');
$new->query('SELECT pg_promote(false)');
$new->wait_until('SELECT NOT pg_is_in_recovery()');
commit_some($old);
$old->power_cut;

my ($succeeded, $output) = rewind($old, $new);
like($output, qr/restored [1-9]\d* pages/, "pg_rewind's recovery of the target repairs it");
ok(!$succeeded, 'a source whose files are older than the common checkpoint is refused');
like($output, qr/run CHECKPOINT there/, 'with the cure');
$new->clear_faults;
$new->query('CHECKPOINT');

$new->stop;
$new->use_stock(1);
$new->start;
($succeeded, $output) = rewind($old, $new);
ok(!$succeeded, 'so is a source that could serve a torn page, though it writes images now');
like($output, qr/preload pg_headway on the source/, 'with the cure');
$new->stop;
$new->use_stock(0);
$new->start;

# A home write that is under way keeps readers of the file waiting.
{
	my $path = $new->query("SELECT pg_relation_filepath('ledger_accounts')");
	$new->query('CHECKPOINT; UPDATE ledger_accounts SET balance = balance WHERE account = 1');
	$new->inject_fault(path => $path, on => 'write', action => 'stall');
	$new->query("SELECT pg_buffercache_evict_relation('ledger_accounts')");
	$new->wait_for_fault;
	my $reader = $new->in_background("SELECT length(pg_read_binary_file('$path', 0, 8192, true))");
	$new->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'HeadwayWholePageRead' AND query LIKE 'SELECT length%'");
	$new->clear_faults;
	ok($reader->finish, 'a read waits for a write in progress');
}

$ledger->start($new);
$ledger->wait_for_commits(300);
($succeeded, $output) = rewind($old, $new);
ok($succeeded, 'a double-writing source under load is accepted');
$ledger->wait_for_commits(300);
$ledger->stop;
is_deeply([ glob $old->state_file('*') ], [], "none of pg_headway's files is copied");

$old->start;
$ledger->wait_until_settled($new);
$new->wait_for_catchup($old);
is($old->contents(@tables), $new->contents(@tables), 'the old primary rejoins');
is($old->page_problems, '', 'with whole pages');

done_testing();
