# Servers that crashed on an earlier release start on this one with nothing lost, and
# the two releases replicate with each other.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Link;
use Headway::Node;
use Headway::Releases;
use Headway::Rewind;
use Headway::Wait;
use Test::More;

my @tables = qw(ledger_accounts ledger_entries);
my ($release, $primary, $standby, $link, $ledger);

sub upgrade
{
	my @nodes = @_;
	$_->{_install_path} = undef for @nodes;
	return;
}

# Starts a primary and its synchronous standby on the release, with early send at work.
sub start_old_pair
{
	my ($name) = @_;
	my %old_release = (install_path => release_prefix($release), preload => 1, disk => { power_cuts => 1 });
	$name .= '_' . $release =~ tr/.//dr;
	$_->kill_all for grep { defined } $primary, $standby;
	$primary = Headway::Node->new("${name}_primary", %old_release);
	$primary->init(allows_streaming => 1, extra => ['--wal-segsize=1']);
	$primary->configure(
		'pg_headway.early_send' => 'on',
		wal_log_hints => 'on',
		wal_buffers => '2MB',
		wal_keep_size => '64MB',
		autovacuum => 'off');
	$primary->start;
	$primary->create_extension;
	is($primary->query("SELECT extversion FROM pg_extension WHERE extname = 'pg_headway'"), $release, "the pair runs $release");
	create_rewind_role($primary);
	$ledger = Headway::Ledger->new($primary, accounts => 200);

	$standby = $primary->new_standby("${name}_standby", %old_release);
	$link = Headway::Link->new($primary);
	$standby->configure(primary_conninfo => $link->connstr($primary));
	$standby->start;
	$primary->set(synchronous_standby_names => $standby->name);
	$primary->query($_) for 'SELECT pg_switch_wal()', 'CHECKPOINT';
	$primary->wait_until('SELECT sends_early FROM headway.wal_senders');
	return;
}

sub stall_primary
{
	$primary->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
	return;
}

# The standby gets much of the release's lead that the primary never flushes, with a
# commit at its end.  Both lose power.  Returns the end of the standby's WAL.
sub crash_with_lost_wal
{
	$ledger->start($primary);
	$ledger->wait_for_commits(100);
	$ledger->stop;
	$ledger->wait_until_settled($primary);
	my $start = $primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	my $bytes = $release eq '0.1.0' ? 500_000 : 30_000;
	stall_primary();
	my $client = $primary->in_background(
		"SELECT pg_logical_emit_message(true, '', repeat('x', $bytes)); INSERT INTO ledger_entries VALUES (0, 0, 1, NULL)");
	$standby->wait_until("SELECT pg_last_wal_receive_lsn() - '$start' > $bytes");
	my $end = $standby->query('SELECT pg_last_wal_receive_lsn()');
	$_->power_cut(loss => 100) for $primary, $standby;
	$client->finish;
	return $end;
}

# The standby acknowledges a commit, and never hears that the primary flushed it.
# The primary loses power.
sub crash_with_unconfirmed_commit
{
	my $start = $primary->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$primary->wait_for_catchup($standby, 'replay', $start);
	stall_primary();
	$ledger->start($primary, clients => 1);
	$primary->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE query LIKE 'WITH credit%' AND wait_event IN ('WalSync', 'WALWrite')");
	$standby->wait_until("SELECT pg_last_wal_receive_lsn() > '$start'");
	$link->cut;
	$primary->clear_faults;
	wait_for('the commit', sub { $ledger->acknowledged });
	$primary->power_cut(loss => 100);
	$ledger->stop;
	return;
}

# More commits reach the follower, which then equals its upstream.
sub check_follows
{
	my ($follower, $upstream, $name) = @_;
	$ledger->start($upstream);
	$ledger->wait_for_commits(100);
	$ledger->stop;
	$ledger->wait_until_settled($upstream);
	my $end = $upstream->query("SELECT pg_logical_emit_message(false, '', '', true)");
	$follower->wait_until("SELECT pg_last_wal_replay_lsn() >= '$end'");
	is($ledger->problems($upstream) . $follower->contents(@tables), $upstream->contents(@tables), $name);
	return;
}

sub count_lost_commit
{
	my ($node) = @_;
	return $node->query('SELECT count(*) FROM ledger_entries WHERE run = 0');
}

# Both crashed, and the primary lost WAL that the standby has.
sub lost_wal
{
	start_old_pair('lost');
	my $dead_end = crash_with_lost_wal();
	upgrade($primary, $standby);
	$standby->start;
	$standby->wait_until("SELECT pg_last_wal_receive_lsn() >= '$dead_end'");
	$link->cut;
	$primary->start;
	is($primary->query("SELECT pg_current_wal_insert_lsn() >= '$dead_end'"), 't', 'new commits lie beyond all that was sent');
	$link->mend;
	check_follows($standby, $primary, 'the standby follows, and nothing is lost');
	is(count_lost_commit($standby), 0, 'it never replayed the lost commit');

	$primary->query('ALTER EXTENSION pg_headway UPDATE');
	$primary->wait_until('SELECT sends_early FROM headway.wal_senders');
	check_follows($standby, $primary, 'and goes on with early send');
	return;
}

# A standby crashed with an acknowledged, unconfirmed commit.
sub unconfirmed_commit
{
	start_old_pair('unconfirmed');
	crash_with_unconfirmed_commit();
	$standby->power_cut(loss => 100);
	upgrade($primary, $standby);
	$standby->start;
	$standby->wait_until('SELECT pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()');
	like($ledger->problems($standby), qr/lost 1 acknowledged/, 'as a standby it does not replay the commit');
	$standby->promote;
	is($ledger->problems($standby), '', 'promoted, it has it');

	ok((rewind($primary, $standby))[0], 'the crashed primary is rewound');
	$primary->start;
	$standby->set(synchronous_standby_names => $primary->name);
	check_follows($primary, $standby, 'and follows');
	return;
}

# A standby crashed in mid-promotion.
sub crash_in_promotion
{
	start_old_pair('promoting');
	crash_with_unconfirmed_commit();

	# By the time that it copies the last segment for the new timeline, it has replayed all.
	$standby->inject_fault(path => 'pg_wal/xlogtemp*', on => 'write', action => 'cut');
	IPC::Run::run([ qw(pg_ctl promote -W -D), $standby->data_dir ]) or die 'pg_ctl failed';
	$standby->wait_for_fault;
	$standby->power_cut(loss => 100);
	upgrade($standby);
	$standby->start;
	$standby->promote;
	is($ledger->problems($standby), '', 'promoted again, it has every commit');
	return;
}

# A failover on the release, and the rewind after the upgrade.
sub rewind_after_upgrade
{
	start_old_pair('rewound');
	crash_with_lost_wal();
	$standby->start;
	$standby->promote;
	is(count_lost_commit($standby), 1, 'the new primary has a commit that the old one lost');
	$standby->query('SET synchronous_commit = local; DELETE FROM ledger_entries WHERE run = 0; CHECKPOINT');
	$standby->stop;
	upgrade($primary, $standby);
	$standby->start;

	# 0.1.0 did not record where the histories part, so pg_rewind may refuse.
	my ($rewound, $output) = rewind($primary, $standby);
	note $output;
	$primary->configure(synchronous_standby_names => '');
	$primary->start;
	$rewound || $release ne '0.1.0'
	  ? check_follows($primary, $standby, 'pg_rewind works')
	  : is($ledger->problems($primary) . count_lost_commit($primary), 0, 'pg_rewind refuses, and its target is whole');
	return;
}

# Only the primary or only the standby is upgraded.
sub mixed_pair
{
	my ($upgraded) = @_;
	start_old_pair("new_$upgraded");
	crash_with_lost_wal();
	upgrade($upgraded eq 'primary' ? $primary : $standby);
	$_->start for $standby, $primary;
	check_follows($standby, $primary, 'the standby follows');
	is(count_lost_commit($standby), 0, 'without the commit that the primary lost');
	is($primary->counter('wal_senders', 'early_bytes'), 0, "by stock's protocol");

	$ledger->start($primary);
	$ledger->wait_for_commits(100);
	$_->power_cut for $primary, $standby;
	$ledger->stop;
	$standby->start;
	$standby->promote;
	is($ledger->problems($standby), '', 'and has every commit at a failover');
	return;
}

for my $version (releases())
{
	$release = $version;
	subtest "$release: WAL that the primary lost" => \&lost_wal;
	subtest "$release: an unconfirmed commit" => \&unconfirmed_commit;
	subtest "$release: a crash in a promotion" => \&crash_in_promotion;
	subtest "$release: a rewind after the upgrade" => \&rewind_after_upgrade;
	subtest "$release: only the $_ is upgraded" => \&mixed_pair, $_ for qw(standby primary);
}

done_testing();
