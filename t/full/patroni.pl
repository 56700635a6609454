# Patroni in synchronous mode with every feature on: a switchover, a leader's
# power cut with failover and rewind, and a power cut of the whole cluster.
use strict;
use warnings FATAL => 'all';

use Headway::FailoverTool;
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

sub check_cluster
{
	my ($when) = @_;
	($leader, $successor) = leader_and_successor(2);
	nothing_is_lost($when, $ledger, $leader, @nodes);
	return;
}

start_load($ledger, $leader, @nodes);
my $expected = $successor;
command_ok([ @patronictl, qw(switchover --force --candidate), $successor->name ], 'switchover');
$ledger->stop(errors_ok => 1);
check_cluster('after a switchover');
is($leader->name, $expected->name, 'the candidate leads');

start_load($ledger, $leader, @nodes);
my ($failed, $log_offset) = ($leader, -s $leader->logfile);
cut_behind_standby($failed, $successor);
$ledger->stop;
($leader) = leader_and_successor(1);
isnt($leader->name, $failed->name, 'a standby takes over');
$ledger->start($leader);
$failed->start;
leader_and_successor(2);
$ledger->stop;
check_cluster('after a failover');
like(slurp_file($failed->logfile, $log_offset), qr/running pg_rewind.*user=rewinder.*pg_rewind exit code=0/s,
	'the old leader was rewound by the unprivileged role');
unlike(slurp_file($failed->logfile, $log_offset), qr/basebackup/, 'and not rebuilt');

start_load($ledger, $leader, @nodes);
$_->power_off for @nodes;
$_->power_cut for @nodes;
$ledger->stop;
$_->start for @nodes;
check_cluster('after a power cut of all');

is($_->page_problems(restart => 0), '', $_->name . ' has whole pages')
  for (grep { $_ != $leader } @nodes), $leader;

done_testing();
