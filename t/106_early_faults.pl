# Seeded power cuts, dropped connections, failovers and rewinds on three nodes.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Ledger;
use Headway::Rewind;
use Headway::Seeds;
use List::Util qw(shuffle);
use Test::More;

my @tables = qw(ledger_accounts ledger_entries);
my ($primary, @standbys, $ledger);
my ($early_bytes, $bytes_discarded, $failovers) = (0, 0, 0);

sub new_cluster
{
	my ($seed) = @_;
	$_->stop, $_->clean_node for grep { defined } @standbys, $primary;
	$primary = Headway::EarlySender->launch("a$seed", wal_log_hints => 'on');
	$ledger = Headway::Ledger->new($primary);
	$primary->set(synchronous_standby_names => "ANY 1 (a$seed, b$seed, c$seed)");
	@standbys = map { $primary->add_standby("$_$seed") } qw(b c);
	return;
}

# Slow syncs on the primary leave long tails on the standbys.
sub load_until_cut
{
	my ($seed, @victims) = @_;
	$primary->set_disk(power_cuts => 1, sync_ms => 1 + rand 10);
	$_->set_disk(power_cuts => 1, sync_ms => rand 3) for @standbys;
	$primary->wait_until_early(@standbys);
	$ledger->start($primary, clients => 8);
	$ledger->wait_for_commits(10 + int rand 300);
	if (rand() < 0.5)
	{
		$primary->query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication WHERE application_name = '" . $standbys[ rand 2 ]->name . "'");
		$ledger->wait_for_commits(1 + int rand 100);
	}
	$early_bytes += $primary->counter('wal_senders', 'early_bytes');
	$victims[0]->inject_fault(path => 'pg_wal/*', on => rand() < 0.5 ? 'sync' : 'write', action => 'cut');
	$victims[0]->wait_for_fault;
	$_->power_cut(seed => $seed, loss => 50 + 50 * int rand 2) for @victims;
	$_->set_disk(power_cuts => 1) for $primary, @standbys;
	return;
}

sub fail_over
{
	my ($winner, $loser) = sort { $b->received <=> $a->received } @standbys;
	my $old = $primary;
	$winner->promote;
	follow($loser, $winner);
	$loser->reload;
	$winner->query('CHECKPOINT');
	my ($succeeded, $output) = rewind($old, $winner);
	die "pg_rewind failed: $output" unless $succeeded;
	$old->start;
	($primary, @standbys) = ($winner, $loser, $old);
	$failovers++;
	return;
}

sub restart_primary
{
	my $as_standby = rand() < 0.4;
	if ($as_standby)
	{
		$primary->configure(primary_conninfo => '');
		$primary->set_standby_mode;
	}
	$primary->start;
	$primary->promote if $as_standby;
	return;
}

my $age = 0;
for my $seed (seeds(10, 500))
{
	new_cluster($seed) if $age++ % 25 == 0;
	srand $seed;
	my @victims = shuffle grep { rand() < ($_ == $primary ? 0.85 : 0.4) } $primary, @standbys;
	@victims = ($primary) unless @victims;
	my $primary_is_down = grep { $_ == $primary } @victims;

	load_until_cut($seed, @victims);
	$_->start_and_settle for grep { $_ != $primary } @victims;
	$ledger->stop;
	rand() < 0.5 ? fail_over() : restart_primary() if $primary_is_down;

	$ledger->wait_until_settled($primary);
	$primary->query("INSERT INTO t VALUES ('round $seed')");
	$primary->wait_for_catchup($_, 'replay', $primary->lsn('flush')) for @standbys;
	$bytes_discarded += $_->counter('wal_receiver', 'bytes_discarded') for @standbys;
	my $expected = $primary->contents(@tables);
	is($ledger->problems($primary) . join('', map { $_->name . ' differs' } grep { $_->contents(@tables) ne $expected } @standbys),
		'', "round $seed: nothing is lost, and all nodes are equal")
	  or die "stopping at the first loss";
}

cmp_ok($early_bytes, '>', 0, 'WAL was sent early');
note "$failovers failovers; standbys reported $bytes_discarded discarded bytes";

done_testing();
