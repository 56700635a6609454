# The Debian package keeps clear of stock PostgreSQL's files, has the options
# of Debian's builds, and takes over a data directory that stock made.
use strict;
use warnings FATAL => 'all';

use Headway::Node;
use PostgreSQL::Test::Utils;
use Test::More;

my ($package) = sort { -M $a <=> -M $b } glob '*.deb';
my $root = "$ENV{REAL_DISK_DIR}/debian";
my $prefix = "$root/usr/lib/pg_headway/18";
system_or_bail('dpkg-deb', '--extract', $package, $root);

my @files = split /\n/, (run_command([ 'find', $root, qw(-type f -printf %P\n) ]))[0];
is_deeply([ grep { !m{^usr/(lib/pg_headway|share/doc/postgresql-18-headway)/} } @files ],
	[], 'its files are in directories of its own');
like((run_command([ 'dpkg-deb', '--field', $package, 'Depends' ]))[0],
	qr/libssl.*libsystemd/, 'it depends on the libraries that it links');
my ($options) = run_command([ "$prefix/bin/pg_config", '--configure' ]);
like($options, qr/'--with-$_'/, "built with $_")
  for qw(ssl=openssl gssapi ldap pam icu libxml systemd lz4 zstd);

my $stock = Headway::Node->new('stock', stock => 1);
$stock->init;
$stock->start;
$stock->query('CREATE TABLE kept AS SELECT generate_series(1, 1000) id');
$stock->stop;

my $node = Headway::Node->new('packaged', install_path => $prefix);
rename $stock->data_dir, $node->data_dir or die "could not move the data directory: $!";
$node->append_conf('postgresql.conf', slurp_file('t/all_features.conf'));
$node->configure(port => $node->port);
$node->start;
$node->create_extension;
$node->query('UPDATE kept SET id = -id; CHECKPOINT');
is($node->query('SELECT sum(id) FROM kept'), -500500, "it runs on stock's data directory");
cmp_ok($node->counter('double_writes', 'pages_written'), '>', 0, 'with a feature');
is($node->psql('postgres', "LOAD '$ENV{STOCK_PREFIX}/lib/auto_explain'"), 0,
	'a module built against stock loads');
$node->stop;

done_testing();
