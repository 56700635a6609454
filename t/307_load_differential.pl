# Seeded histories of large transactions and changing publications give a stock
# build's bytes with every setting on.  Streams also add up to what the tables hold.
use v5.36;
use warnings FATAL => 'all';

use Digest::MD5 qw(md5_hex);
use Headway::Decoding;
use Headway::Decoding::Client;
use Headway::Decoding::Committed;
use Headway::Decoding::LoadHistory;
use Headway::Seeds;
use Test::More;

my $histories_between_restarts = 4;
my @steady = @Headway::Decoding::LoadHistory::steady_tables;

my $node = decoding_node('primary');
$node->configure(shared_buffers => '64MB', max_wal_size => '256MB', client_min_messages => 'error', log_min_messages => 'error', fsync => 'off');
$node->configure("pg_headway.$_" => 'on') for qw(lazy_snapshots batch_decoded_output skip_unpublished_changes);
$node->start;
$node->query('CREATE EXTENSION pg_headway; CREATE EXTENSION dblink');

# Plays a history after two new slots.  Returns what is needed to judge its decoding.
sub record ($seed)
{
	my $history = Headway::Decoding::LoadHistory->new(seed => $seed, unlocked => $seed % 4);
	$node->query(
		$history->set_up . ";SELECT pg_create_logical_replication_slot('plain_$seed', 'pgoutput'),
			pg_create_logical_replication_slot('two_phase_$seed', 'pgoutput', twophase => true)");
	$node->query($history->script($node, 120, 1));

	my %way = (plugin => 'pgoutput', publications => $Headway::Decoding::LoadHistory::publications, upto => $node->lsn('flush'));
	my %tables = map { $_ => { split /[|\n]/, $node->query("SET search_path = shown, hidden; TABLE $_") } } @steady;
	$node->query($history->tear_down);
	return {
		seed => $seed,
		history => $history,
		tables => \%tables,
		plain => { %way, slot => "plain_$seed" },
		two_phase => { %way, slot => "two_phase_$seed", two_phase => 1 }
	};
}

sub restart_as ($stock)
{
	$node->stop;
	$node->use_stock($stock);
	$node->start;
	return;
}

sub rows ($way, %more)
{
	return scalar decode($node, { %$way, %more });
}

# Changes the filter's setting again and again while the walsender is at work, if asked to.
sub through_walsender ($way, $toggle = 0)
{
	my $client = Headway::Decoding::Client->new($node, %$way, copy => 1, $toggle ? (connect => "options='-c logical_decoding_work_mem=64kB'") : ());
	while ($toggle && $client->is_running)
	{
		$node->set('pg_headway.skip_unpublished_changes' => $_) for qw(off on);
	}
	return md5_hex($client->finish);
}

# Compares digests, and the rows behind them only if those differ.
sub same_as_stock ($case, $slot, $name, %way)
{
	my $stock = $case->{stock};
	same_rows(rows($case->{$slot}, %way, digest => 1), $stock->{digests}{$slot}, "seed $case->{seed}: $name")
	  or same_rows(rows($case->{$slot}, %way), rows($case->{$slot}, skip => 'off', lazy => 'off'), 'and as with the settings off');
	return;
}

# A prepared transaction that was rolled back is sent until its replay reads a catalog,
# which stock does sooner.
sub compare_two_phase ($case)
{
	return same_as_stock($case, 'two_phase', 'two-phase') unless $case->{history}->rolls_back_prepared;

	my $off = rows($case->{two_phase}, digest => 1, skip => 'off', lazy => 'off');
	same_rows(rows($case->{two_phase}, digest => 1), $off, "seed $case->{seed}: two-phase, as with the settings off");
	return;
}

sub compare_bytes ($case)
{
	same_as_stock($case, 'plain', 'SQL');
	same_as_stock($case, 'plain', 'SQL at 64 kB', memory => '64kB');
	same_as_stock($case, 'plain', 'without lazy snapshots', memory => '64kB', lazy => 'off');
	compare_two_phase($case);
	is(through_walsender($case->{plain}, $case->{seed} % 2), $case->{stock}{walsender}, "seed $case->{seed}: a walsender");
	return;
}

sub compare_streams ($case)
{
	my $name = "seed $case->{seed}";
	my $buffered = committed_changes('pgoutput', $case->{stock}{plain}, \my %surviving);
	my $committed = sub (%way) { committed_changes('pgoutput', rows($case->{plain}, %way), \%surviving) };

	# After a publication has changed under it, a transaction's rows depend on when they are streamed.
	my $streamed = $committed->(stream => 1, memory => '64kB');
	if ($case->{history}{unlocked})
	{
		same_rows((map { $committed->(stream => 'immediate', skip => $_) } qw(on off)), "$name: streamed row by row");
	}
	else
	{
		same_rows($streamed, $buffered, "$name: streamed at 64 kB");
	}
	is_deeply(replayed_tables($streamed, @steady), $case->{tables}, "$name: the stream adds up to the tables");
	return;
}

my %total;
my @seeds = seeds(8, 1000);
while (my @group = splice @seeds, 0, $histories_between_restarts)
{
	my @cases = map { record($_) } @group;
	restart_as('stock');
	$_->{stock} = {
		plain => rows($_->{plain}),
		digests => { plain => rows($_->{plain}, digest => 1), $_->{history}->rolls_back_prepared ? () : (two_phase => rows($_->{two_phase}, digest => 1)) },
		walsender => through_walsender($_->{plain})
	  }
	  for @cases;
	restart_as(undef);

	compare_bytes($_) for @cases;
	compare_streams($_) for @cases;
	$total{$_} += $node->counter('decoding_totals', $_) for qw(changes_skipped changes_reread snapshots_deferred);
	$total{$_} += $node->query("SELECT sum($_) FROM pg_stat_replication_slots") for qw(spill_bytes stream_bytes);
	$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; VACUUM');
}

cmp_ok($total{$_}, '>', 0, "$_: $total{$_}") for sort keys %total;

done_testing();
