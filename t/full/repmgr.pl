# repmgr with every feature on: twice the primary loses power, repmgrd promotes a
# standby and makes the other follow, and the old primary rejoins by a rewind.
use strict;
use warnings FATAL => 'all';

use Headway::FailoverTool;
use Headway::Ledger;
use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my @nodes = map { Headway::Node->new($_, disk => { power_cuts => 1, sync_ms => 1 }) } qw(one two three);
my %daemons;

END
{
	local $?;
	$_->kill_kill(grace => 1) for values %daemons;
	$_->kill_all for grep { -d $_->data_dir } @nodes;
}

sub configuration
{
	my ($node) = @_;
	return $node->basedir . '/repmgr.conf';
}

sub conninfo
{
	my ($node) = @_;
	return $node->connstr . ' dbname=postgres user=' . getpwuid $<;
}

# Runs repmgr for a node, on its disk.  Returns what it said.
sub repmgr
{
	my ($node, @arguments) = @_;
	delete local $ENV{PGAPPNAME};
	my $output;
	$node->on_disk(sub { IPC::Run::run([ 'repmgr', '-f' => configuration($node), @arguments ], '>&' => \$output) })
	  or die "repmgr @arguments failed: $output";
	print $output;
	return $output;
}

sub start_daemon
{
	my ($node) = @_;

	# repmgrd gives up if the node has yet to replay the change of its own record.
	$node->wait_until("SELECT (type = 'standby') = pg_is_in_recovery() FROM repmgr.nodes WHERE node_name = '" . $node->name . "'");
	$daemons{ $node->name } = IPC::Run::start([ qw(repmgrd --daemonize=false --no-pid-file -f), configuration($node) ],
		'>>' => $node->logfile . '.repmgrd', '2>&1');
	$node->wait_until('SELECT repmgr.repmgrd_is_running()');
	return;
}

for my $id (1 .. @nodes)
{
	my $node = $nodes[ $id - 1 ];
	my $command = 'repmgr -f ' . configuration($node);
	my %settings = (
		node_id => $id,
		node_name => $node->name,
		conninfo => conninfo($node),
		data_directory => $node->data_dir,
		failover => 'automatic',
		promote_command => "$command standby promote",
		follow_command => "$command standby follow --upstream-node-id=%n",
		pg_ctl_options => '-l ' . $node->logfile . ' -o -p' . $node->port,
		pg_basebackup_options => '--checkpoint=fast',
		monitor_interval_secs => 1,
		reconnect_attempts => 2,
		reconnect_interval => 1,
		promote_check_interval => 1);
	append_to_file(configuration($node), join '', map { "$_ = '$settings{$_}'\n" } sort keys %settings);
}

my $primary = $nodes[0];
$primary->init(allows_streaming => 1);
$primary->configure(
	all_features(),
	shared_preload_libraries => 'pg_headway, repmgr',
	wal_log_hints => 'on',
	wal_keep_size => '256MB');
$primary->start;
$primary->query('CREATE EXTENSION pg_headway; CREATE EXTENSION amcheck');
my $ledger = Headway::Ledger->new($primary, accounts => 20_000);
repmgr($primary, qw(primary register));
$primary->set(synchronous_standby_names => 'ANY 1 (one, two, three)');

for my $standby (@nodes[ 1, 2 ])
{
	mkdir $standby->data_dir, 0700;
	repmgr($standby, qw(standby clone --force -d), conninfo($primary));
	$standby->configure(port => $standby->port);
	$standby->start;
	repmgr($standby, qw(standby register));
}
start_daemon($_) for @nodes;

for my $when ('after a failover', 'after a second failover')
{
	my $failed = $primary = wait_for_primary(2, @nodes);
	start_load($ledger, $primary, @nodes);
	(delete $daemons{ $failed->name })->kill_kill(grace => 1);
	cut_behind_standby($failed, (grep { $_ != $failed } @nodes)[0]);
	$ledger->stop;

	$primary = wait_for_primary(1, @nodes);
	$ledger->start($primary);
	$ledger->wait_for_commits(100);

	# repmgr records a promotion up to a second later, and a rejoin goes by its records.
	$primary->wait_until("SELECT node_name FROM repmgr.nodes WHERE type = 'primary' AND active", $primary->name);

	like(repmgr($failed, qw(node rejoin --force-rewind --verbose --config-files=postgresql.conf -d), conninfo($primary)),
		qr/executing pg_rewind.*NODE REJOIN successful/s, 'the old primary is rewound, and rejoins');
	start_daemon($failed);
	$ledger->stop;
	nothing_is_lost($when, $ledger, wait_for_primary(2, @nodes), @nodes);
}

$_->kill_kill(grace => 1) for delete @daemons{ keys %daemons };
for my $node ((grep { $_ != $primary } @nodes), $primary)
{
	# repmgr has started some of them.
	$node->_update_pid(1);
	is($node->page_problems(restart => 0), '', $node->name . ' has whole pages');
}

done_testing();
