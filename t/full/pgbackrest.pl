# pgBackRest backs up from a standby of a loaded primary that has every feature
# on, in full and incrementally, and restores to the end and to a point in time.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my $home = PostgreSQL::Test::Utils::tempdir();
chomp(my $program = (run_command([qw(which pgbackrest)]))[0]);
my @pgbackrest = ($program, "--config=$home/pgbackrest.conf", '--stanza=main');

my $primary = Headway::Node->new('primary');
$primary->init(allows_streaming => 1);
$primary->append_conf('postgresql.conf', slurp_file('t/all_features.conf'));
$primary->configure(shared_buffers => '1MB', archive_mode => 'on', archive_command => 'true');
my $standby = Headway::Node->new('standby');

my $user = getpwuid($<);
append_to_file(
	"$home/pgbackrest.conf", join "\n",
	'[global]', "repo1-path=$home/repository", 'repo1-retention-full=9', "lock-path=$home/locks",
	"log-path=$PostgreSQL::Test::Utils::log_path", 'compress-type=lz4', 'start-fast=y', 'backup-standby=y', '[main]',
	map {
		my $node = ($primary, $standby)[ $_ - 1 ];
		("pg$_-path=" . $node->data_dir, "pg$_-socket-path=" . $node->host, "pg$_-port=" . $node->port, "pg$_-user=$user")
	} 1, 2);

$primary->start;
$primary->create_extension;
my $ledger = Headway::Ledger->new($primary, accounts => 20_000);
$primary->backup('standby');
$standby->init_from_backup($primary, 'standby', has_streaming => 1);
$standby->configure('pg_headway.torn_page_protection' => 'full_pages');
$standby->start;
command_ok([ @pgbackrest, 'stanza-create' ], 'a stanza');
$primary->set(archive_command => "@pgbackrest archive-push %p");

my @tables = qw(ledger_accounts ledger_entries);
$ledger->start($primary);
for my $type (qw(full incr))
{
	$ledger->wait_for_commits(500);
	command_like([ @pgbackrest, 'backup', "--type=$type", '--log-level-console=info' ],
		qr/replay on the standby reached/, "a backup of type $type from the standby, under load");
}
$ledger->wait_for_commits(500);
$ledger->stop;
$ledger->wait_until_settled($primary);
my $at_point = $primary->contents(@tables);
$primary->query("SELECT pg_create_restore_point('point')");

$ledger->start($primary);
$ledger->wait_for_commits(500);
$ledger->stop;
my $segment = $primary->query('SELECT pg_walfile_name(pg_switch_wal() - 1)');
$primary->wait_until("SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");
cmp_ok($_->counter('double_writes', 'pages_written'), '>', 0, 'double writes ran on the ' . $_->name) for $primary, $standby;

sub restore
{
	my ($name, $on_stock, @options) = @_;
	my $node = Headway::Node->new($name);
	mkdir $node->data_dir, 0700 or die "could not create a data directory: $!";
	command_ok([ @pgbackrest, 'restore', '--archive-mode=off', '--pg1-path=' . $node->data_dir, @options ], "$name: restore");
	is_deeply([ glob $node->data_dir . '/pg_{wal,replslot}/pg_headway*' ], [], "$name: with none of pg_headway's files");
	$node->configure(port => $node->port);
	$node->use_stock($on_stock);
	$node->start;
	$node->wait_until('SELECT NOT pg_is_in_recovery()');
	return $node;
}

my $latest = restore('latest', 1);
is($ledger->problems($latest), '', 'stock binaries restore every commit');
is($latest->page_problems(restart => 0), '', 'and whole pages');

my $earlier = restore('earlier', 0, qw(--type=name --target=point --target-action=promote));
is($earlier->contents(@tables), $at_point, 'recovery to a point gives the rows of that point');
is($earlier->page_problems(restart => 0), '', 'and whole pages');

done_testing();
