# Barman backs up a loaded server that has every feature on, restores it whole,
# and restores it to a point in time.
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

my $home = PostgreSQL::Test::Utils::tempdir();
my ($user, $connection) = (scalar getpwuid($<), $primary->connstr('postgres'));
append_to_file("$home/barman.conf", <<~"END");
	[barman]
	barman_home = $home
	barman_user = $user
	log_file = $PostgreSQL::Test::Utils::log_path/barman.log
	[primary]
	description = Every feature on
	conninfo = $connection user=$user
	streaming_conninfo = $connection user=$user
	backup_method = postgres
	immediate_checkpoint = true
	streaming_archiver = on
	slot_name = barman
	create_slot = auto
	END
my @barman = ('barman', '--config', "$home/barman.conf");

my $receiver = IPC::Run::start([ @barman, 'receive-wal', 'primary' ]);
END { local $?; $receiver->kill_kill if $receiver }
$primary->wait_until(
	"SELECT state = 'streaming' FROM pg_stat_replication WHERE application_name = 'barman_receive_wal'");

sub archive_all
{
	my $segment = $primary->query('SELECT pg_walfile_name(pg_switch_wal() - 1)');
	wait_for(
		"Barman to archive $segment",
		sub {
			system_or_bail(@barman, 'archive-wal', 'primary');
			return grep { -f } glob "$home/primary/wals/*/$segment";
		});
	return;
}

sub restore
{
	my ($name, @options) = @_;
	my $node = Headway::Node->new($name);
	command_ok([ @barman, 'restore', @options, 'primary', 'latest', $node->data_dir ], "$name: restore");
	$node->configure(port => $node->port, synchronous_standby_names => '');
	$node->start;
	$node->wait_until('SELECT NOT pg_is_in_recovery()');
	return $node;
}

my @tables = qw(ledger_accounts ledger_entries);
$ledger->start($primary);
$ledger->wait_for_commits(500);
archive_all();
command_ok([ @barman, 'backup', 'primary' ], 'a backup under load');
$ledger->wait_for_commits(500);
$ledger->stop;
$ledger->wait_until_settled($primary);
my $at_point = $primary->contents(@tables);
$primary->query("SELECT pg_create_restore_point('point')");

$ledger->start($primary);
$ledger->wait_for_commits(500);
$ledger->stop;
archive_all();
command_ok([ @barman, 'verify-backup', 'primary', 'latest' ], 'the backup matches its manifest');
cmp_ok($primary->counter(@$_), '>', 0, "@$_")
  for [qw(double_writes pages_written)], [qw(wal_senders early_bytes)];

my $latest = restore('latest');
is($ledger->problems($latest), '', 'the restored server has every commit');
is($latest->page_problems(restart => 0), '', 'and whole pages');

my $earlier = restore('earlier', qw(--target-name point --target-action promote));
is($earlier->contents(@tables), $at_point, 'recovery to a point gives the rows of that point');
is($earlier->page_problems(restart => 0), '', 'and whole pages');

$receiver->signal('INT');
$receiver->finish;
done_testing();
