# Patroni in synchronous mode with every feature on: a switchover, a leader's
# power cut with failover and rewind, and a power cut of the whole cluster.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Patroni;
use Headway::Wait;
use JSON::PP;
use PostgreSQL::Test::Utils;
use Test::More;

my ($etcd_address, $peer_address) =
  map { '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port() } 1, 2;
my $etcd = IPC::Run::start(
	[
		'etcd', '--data-dir=' . PostgreSQL::Test::Utils::tempdir() . '/etcd',
		"--listen-client-urls=http://$etcd_address",
		"--advertise-client-urls=http://$etcd_address",
		"--listen-peer-urls=http://$peer_address",
		"--initial-advertise-peer-urls=http://$peer_address",
		"--initial-cluster=default=http://$peer_address"
	],
	'>&' => "$PostgreSQL::Test::Utils::log_path/etcd.log");
END { local $?; $etcd->kill_kill if $etcd }

my %nodes = map { $_ => Headway::Patroni->new($_, $etcd_address) } qw(one two three);
my @nodes = @nodes{qw(one two three)};
my @patronictl = ('patronictl', '--config-file', $nodes[0]->configuration);

# Waits for a writable leader with that many standbys, one of them synchronous.
sub leader_and_successor
{
	my ($standbys) = @_;
	my $pair = wait_for(
		"a leader with $standbys standbys",
		sub {
			my ($list) = run_command([ @patronictl, qw(list --format json) ]);
			my %role = map { $_->{Role} => $nodes{ $_->{Member} } } @{ decode_json($list || '[]') };
			return unless $role{Leader} && $role{'Sync Standby'};
			my (undef, $ready) = $role{Leader}->psql('postgres',
				"SELECT NOT pg_is_in_recovery() AND count(*) = $standbys AND bool_or(sync_state = 'sync')
				FROM pg_stat_replication WHERE state = 'streaming' AND usename = 'replicator'");
			return $ready eq 't' && [ @role{ 'Leader', 'Sync Standby' } ];
		});
	return @$pair;
}

$_->start for @nodes;
my ($leader, $successor) = leader_and_successor(2);
$leader->create_extension;
$leader->query('CREATE EXTENSION amcheck');
my $ledger = Headway::Ledger->new($leader, accounts => 20_000);

sub start_load
{
	$ledger->start($leader);
	$ledger->wait_for_commits(500);
	$leader->wait_until('SELECT sum(early_bytes) > 0 FROM headway.wal_senders');
	$_->wait_until('SELECT pages_written > 0 FROM headway.double_writes') for @nodes;
	return;
}

sub nothing_is_lost
{
	my ($when) = @_;
	($leader, $successor) = leader_and_successor(2);
	my @tables = qw(ledger_accounts ledger_entries);
	my $position = $leader->lsn('flush');
	for my $node (grep { $_ != $leader } @nodes)
	{
		$node->wait_until("SELECT pg_last_wal_replay_lsn() >= '$position'");
		is($node->contents(@tables), $leader->contents(@tables), $node->name . " equals the leader $when");
	}
	is($ledger->problems($leader), '', "the leader has every commit $when");
	return;
}

start_load();
my $expected = $successor;
command_ok([ @patronictl, qw(switchover --force --candidate), $successor->name ], 'switchover');
$ledger->stop(errors_ok => 1);
nothing_is_lost('after a switchover');
is($leader->name, $expected->name, 'the candidate leads');

# The successor gets WAL that the leader never flushes, and so ends ahead of it.
start_load();
my ($failed, $log_offset) = ($leader, -s $leader->logfile);
$failed->inject_fault(path => 'pg_wal/0*', on => 'sync', action => 'stall');
$failed->wait_for_fault;
$successor->wait_until("SELECT pg_last_wal_receive_lsn() > '" . $failed->lsn('flush') . "'");
$failed->power_cut(loss => 100);
$ledger->stop;
($leader) = leader_and_successor(1);
isnt($leader->name, $failed->name, 'a standby takes over');
$ledger->start($leader);
$failed->start;
leader_and_successor(2);
$ledger->stop;
nothing_is_lost('after a failover');
like(slurp_file($failed->logfile, $log_offset), qr/running pg_rewind.*user=rewinder.*pg_rewind exit code=0/s,
	'the old leader was rewound by the unprivileged role');
unlike(slurp_file($failed->logfile, $log_offset), qr/basebackup/, 'and not rebuilt');

start_load();
$_->power_off for @nodes;
$_->power_cut for @nodes;
$ledger->stop;
$_->start for @nodes;
nothing_is_lost('after a power cut of all');

is($_->page_problems(restart => 0), '', $_->name . ' has whole pages')
  for (grep { $_ != $leader } @nodes), $leader;

done_testing();
