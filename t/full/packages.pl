# Each way to get pg_headway ends in a working CREATE EXTENSION: the PGXN zip,
# built on its own or through pgxn, and a clone.
use strict;
use warnings FATAL => 'all';

use Cwd;
use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

# Not tmpfs, which may not allow programs.
my $work = "$ENV{REAL_DISK_DIR}/packages";
mkdir $work;
local $ENV{PG_TARBALL} = $ENV{PG_TARBALL} // "$ENV{BUILD_DIR}/downloads/postgresql-18.tar";
local $ENV{BUILD_DIR} = "$work/build";

sub extension_works
{
	my ($name) = @_;
	my $node = Headway::Node->new($name, install_path => "$work/server", preload => 1);
	$node->init;
	$node->configure('pg_headway.torn_page_protection' => 'double_writes');
	$node->start;
	$node->create_extension;
	$node->query('CHECKPOINT');
	cmp_ok($node->counter('double_writes', 'pages_written'), '>', 0, "$name: a feature runs");
	$node->stop;
	return;
}

my $pg_config = "$work/server/bin/pg_config";

sub uninstall
{
	command_ok([ qw(make -s uninstall), "PG_CONFIG=$pg_config" ], 'make uninstall');
	is((run_command([ 'find', "$work/server", '-name', 'pg_headway*' ]))[0], '', 'leaves nothing');
	return;
}

command_ok([qw(make dist)], 'make dist');
my ($zip) = glob getcwd() . '/pg_headway-*.zip';
system_or_bail(qw(unzip -q), $zip, '-d', "$work/it's unpacked");
my $unpacked = "$work/it's unpacked/" . ($zip =~ s{.*/|\.zip$}{}gr);
command_ok([ 'make', '-C', $unpacked, 'server', "PREFIX=$work/server" ], 'the zip builds a server');
command_ok([ 'make', '-C', $unpacked, 'install', "PG_CONFIG=$pg_config" ], 'and installs with PGXS');
extension_works('zip');
uninstall();

command_ok([ qw(pgxn install --testing --pg_config), $pg_config, $zip ], 'pgxn install');
extension_works('pgxn');
uninstall();

my @git = ('git', '-C', $unpacked, qw(-c user.name=test -c user.email=));
system_or_bail(@git, @$_) for [qw(init -q)], [qw(add .)], [qw(commit -q -m test)];
system_or_bail(qw(git clone -q), "file://$unpacked", "$work/clone");
command_ok([ 'make', '-C', "$work/clone", 'install', "PG_CONFIG=$pg_config" ], 'a clone installs');
extension_works('clone');

done_testing();
