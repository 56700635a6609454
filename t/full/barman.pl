# Barman backs up a loaded cluster that has every feature on: the primary with
# pg_basebackup, and a standby with that and with rsync.  Each backup is restored
# to the end and to a point in time.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Node;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::Node->new('primary');
$primary->init(allows_streaming => 1);
$primary->append_conf('postgresql.conf', slurp_file('t/all_features.conf'));
$primary->configure(shared_buffers => '1MB');
$primary->start;
$primary->create_extension;
my $ledger = Headway::Ledger->new($primary, accounts => 20_000);
my $standby = $primary->new_standby('standby');
$standby->start;
$primary->set(synchronous_standby_names => 'standby');

# For each of Barman's servers, the node and the method.
my %servers = (
	primary => [ $primary, 'postgres' ],
	standby => [ $standby, 'postgres' ],
	standby_files => [ $standby, 'local-rsync' ]);
my @servers = sort keys %servers;

my ($home, $user) = (PostgreSQL::Test::Utils::tempdir(), scalar getpwuid($<));
append_to_file("$home/barman.conf", <<~"END");
	[barman]
	barman_home = $home
	barman_user = $user
	log_file = $PostgreSQL::Test::Utils::log_path/barman.log
	immediate_checkpoint = true
	backup_options = concurrent_backup
	streaming_archiver = on
	create_slot = auto
	END
for my $server (@servers)
{
	my ($node, $method) = @{ $servers{$server} };
	my $connection = $node->connstr('postgres') . " user=$user";
	append_to_file("$home/barman.conf", <<~"END");
		[$server]
		description = Every feature on
		conninfo = $connection
		streaming_conninfo = $connection
		backup_method = $method
		slot_name = barman_$server
		END
}
my @barman = ('barman', '--config', "$home/barman.conf");

my @receivers = map { IPC::Run::start([ @barman, 'receive-wal', $_ ]) } @servers;
END { local $?; $_->kill_kill for @receivers }
$servers{$_}[0]->wait_until("SELECT active FROM pg_replication_slots WHERE slot_name = 'barman_$_'") for @servers;

sub archive_all
{
	my $segment = $primary->query('SELECT pg_walfile_name(pg_switch_wal() - 1)');
	for my $server (@servers)
	{
		wait_for(
			"Barman to archive $segment of $server",
			sub {
				system_or_bail(@barman, 'archive-wal', $server);
				return grep { -f } glob "$home/$server/wals/*/$segment";
			});
	}
	return;
}

sub restore
{
	my ($server, $name, @options) = @_;
	my $node = Headway::Node->new("${server}_$name");
	command_ok([ @barman, 'restore', @options, $server, 'latest', $node->data_dir ], "$server, $name: restore");
	is_deeply([ glob $node->data_dir . '/pg_{wal,replslot}/pg_headway*' ], [], "with none of pg_headway's files");
	$node->configure(port => $node->port, synchronous_standby_names => '', primary_conninfo => '');
	unlink $node->data_dir . '/standby.signal';
	$node->set_recovery_mode if $server ne 'primary';
	$node->configure(restore_command => 'false') if $server ne 'primary' && !@options;
	$node->start;
	$node->wait_until('SELECT NOT pg_is_in_recovery()');
	return $node;
}

my @tables = qw(ledger_accounts ledger_entries);
$ledger->start($primary, clients => 2);
$ledger->wait_for_commits(500);
archive_all();
command_ok([ @barman, 'backup', $_ ], "$_: a backup under load") for @servers;
$ledger->wait_for_commits(500);
$ledger->stop;
$ledger->wait_until_settled($primary);
my $at_point = $primary->contents(@tables);
$primary->query("SELECT pg_create_restore_point('point')");

$ledger->start($primary);
$ledger->wait_for_commits(500);
$ledger->stop;
archive_all();
command_ok([ @barman, 'verify-backup', $_, 'latest' ], "$_: the backup matches its manifest") for qw(primary standby);
cmp_ok($primary->counter(@$_), '>', 0, "@$_")
  for [qw(double_writes pages_written)], [qw(wal_senders early_bytes)];

for my $server (@servers)
{
	my $latest = restore($server, 'latest');
	is($ledger->problems($latest), '', 'the restored server has every commit');
	is($latest->page_problems(restart => 0), '', 'and whole pages');

	my $earlier = restore($server, 'earlier', qw(--target-name point --target-action promote));
	is($earlier->contents(@tables), $at_point, 'recovery to a point gives the rows of that point');
	is($earlier->page_problems(restart => 0), '', 'and whole pages');
}

$_->signal('INT'), $_->finish for splice @receivers;
done_testing();
