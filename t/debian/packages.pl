# The packages of "make deb" replace Debian's under a cluster that is in use, and
# give way to them again.  The steps are the manual's own.
#
# This changes the whole system, so tools/debian/root.sh runs it in a throwaway one.
use strict;
use warnings FATAL => 'all';

use Headway::Debian;
use Headway::Manual;
use Test::More;

# Runs the first block of commands under that heading of the manual.
sub follow_manual
{
	my ($heading) = @_;
	my ($script) = commands_under('docs/install.md', $heading);
	return shell($script);
}

# Makes /tmp/NAME.deb from a directory that a script fills, or changes.
sub make_package
{
	my ($name, $script) = @_;
	shell("mkdir -p /tmp/$name/DEBIAN; cd /tmp/$name; $script; dpkg-deb -Znone --build . /tmp/$name.deb");
	return "/tmp/$name.deb";
}

set_up_stock();
my $stock_version = installed_version('postgresql-18');
debians_features_work('on stock');

subtest 'installing' => sub {
	# A stand-in for the package of 0.1.0, whose server is running.
	my $old_server = '/usr/lib/pg_headway/18/bin/postgres';
	shell(
		'dpkg -i "$1"',
		make_package(
			'old', qq{install -D /usr/bin/perl .$old_server
			printf '%s\\n' 'Package: postgresql-18-headway' 'Version: 0.1.0+pg18.6' 'Architecture: all' >DEBIAN/control}));
	my $pid = shell(qq{$old_server -e sleep >/dev/null 2>&1 & echo \$!});
	like(eval { follow_manual('Installing the packages') } // $@, qr/is running, and this package would remove it/,
		'the upgrade from 0.1.0 is refused while its server runs');
	ok(-x $old_server, 'which is still there');
	kill 'TERM', $pid;

	follow_manual('Installing the packages');
	ok(!-e $old_server, 'the upgrade removes it once it has stopped');
	like(installed_version($_), qr/\+build\.headway/, "$_ is ours")
	  for qw(postgresql-18 postgresql-client-18 postgresql-18-jit postgresql-plpython3-18);
	start_main();
	follow_manual('Loading it in a Debian cluster');
	is(query('main', 'SHOW shared_preload_libraries'), 'pg_stat_statements,pg_headway', 'the other library stays loaded');
	debians_features_work('on ours');

	shell('apt-get install postgresql-plperl-18');
	is(query('main', 'CREATE EXTENSION plperl', q{DO LANGUAGE plperl 'elog(NOTICE, 6 * 7)'}, 'DROP EXTENSION plperl'),
		'NOTICE:  42', 'a language can be added later');

	shell(
		q{install -d -o postgres /srv/old
		runuser -u postgres -- /usr/lib/postgresql/18/bin/initdb -D /srv/old -c listen_addresses=});
	follow_manual('From the package of 0.1.0');
	is(query('old', 'SHOW data_directory'), '/srv/old', 'a data directory of its own becomes a cluster');
	shell('pg_dropcluster --stop 18 old');
};

subtest 'every feature' => \&every_feature_works;

subtest 'apt keeps stock out' => sub {
	my $ours = installed_version('postgresql-18');
	like(try_shell('apt-get install --allow-downgrades postgresql-18="$1"', $stock_version),
		qr/postgresql-18-headway/, "asking for Debian's server is refused");
	isnt($?, 0, 'with an error');

	# Debian's next update, which also moves the packages that must match the server.
	for my $package (qw(postgresql-18 postgresql-client-18 postgresql-18-jit postgresql-plpython3-18 postgresql-plperl-18))
	{
		make_package(
			"next-$package", qq{apt-get download $package=$stock_version
			dpkg-deb --control *.deb DEBIAN; rm *.deb; find DEBIAN -type f ! -name control -delete
			sed -i 's/$stock_version/18.99-1/g' DEBIAN/control});
	}
	my @update = map { "--with-source=$_" } glob '/tmp/next-*.deb';
	like(shell('apt-cache "$@" policy postgresql-18', @update), qr/Candidate: 18\.99-1/, 'a newer stock server is on offer');
	shell('apt-get "$@" full-upgrade', @update);
	is(installed_version('postgresql-18'), $ours, 'a full upgrade leaves ours in place');
	ok(-e '/usr/lib/postgresql/18/lib/pg_headway.so', 'and the extension');
};

subtest 'going back' => sub {
	start_main();
	query('subscriber', 'DROP SUBSCRIPTION items');
	query('main', 'ALTER SYSTEM RESET synchronous_standby_names', 'SELECT pg_reload_conf()');
	shell(
		q{pg_dropcluster --stop 18 standby; pg_dropcluster --stop 18 subscriber
		rm /etc/postgresql/18/main/conf.d/features.conf
		pg_ctlcluster 18 main reload});
	query('main', 'CHECKPOINT', 'DROP EXTENSION pg_headway');
	like(shell('pg_ctlcluster 18 main stop; runuser -u postgres -- pg_headway_check /var/lib/postgresql/18/main'),
		qr/is safe for stock/, 'pg_headway_check agrees');
	shell('pg_conftool 18 main set shared_preload_libraries pg_stat_statements');

	follow_manual("Back to Debian's packages");
	unlike(shell('dpkg-query -W'), qr/headway/, 'no package of ours is left');
	start_main();
	like(query('main', 'SELECT version()'), qr/\(Debian \Q$stock_version\E\)/, 'the cluster runs on stock');
	debians_features_work('on stock again');
	shell('pg_ctlcluster 18 main stop');
};

subtest 'a security release' => sub {
	follow_manual('Installing the packages');
	shell(q{for package in /tmp/next-*.deb; do echo "APT::Sources::With:: \"$package\";"; done >/etc/apt/apt.conf.d/60next});
	shell((commands_under('docs/operations.md', 'To stock'))[-1]);
	is(installed_version($_), '18.99-1', "$_ is the fixed stock package") for qw(postgresql-18 postgresql-client-18 postgresql-18-jit);
	unlike(shell('dpkg-query -W'), qr/headway/, 'no package of ours is left');
};

done_testing();
