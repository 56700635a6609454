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
local $ENV{PG_TARBALL} = (run_command([qw(tools/fetch.sh postgresql)]))[0];
local $ENV{BUILD_DIR} = "$work/build";

sub extension_works
{
	my ($name) = @_;
	my $node = Headway::Node->new($name, install_path => "$work/server", preload => 1);
	$node->init;
	$node->configure('pg_headway.torn_page_protection' => 'double_writes');
	$node->start;
	$node->create_extension;
	is($node->query(q{SELECT xpath('/a/text()', '<a>b</a>')}), '{b}', "$name: XML works");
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

# The server to replace has XML, another port, and add-ons of its own.
my $other = "$work/it's another";
mkdir $_ for $other, "$other/extension";
append_to_file("$other/$_", '') for qw(extension/hstore.control extension/vector.control wal2json.so);
append_to_file("$other/pg_config", <<"END");
#!/bin/sh
case \$1 in
--version) echo 'PostgreSQL 18.4 (Packager 18.4-1)' ;;
--configure) echo " '--prefix=/usr' '--libdir=\\\${prefix}/lib64' '--disable-rpath' '--with-libxml' '--with-pgport=6543'" \\
	"'--with-extra-version= (Packager 18.4-1)' 'CFLAGS=-O0 -pipe'" ;;
*) echo "$other" ;;
esac
END
chmod 0755, "$other/pg_config";

my ($missing, $report) = run_command([ qw(make -s -C), $unpacked, 'server', "PREFIX=$work/server", "LIKE=$other/pg_config" ]);
is($missing, "vector.control\nwal2json.so", 'the zip builds a server like another, and lists what that one has more') or diag $report;
like((run_command([ $pg_config, '--configure' ]))[0], qr/'--with-libxml' '--with-pgport=6543' 'CFLAGS=-O0 -pipe'/, 'with its options');
unlike((run_command([$pg_config]))[0], qr/Packager|lib64/, 'but not its paths or its name');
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
