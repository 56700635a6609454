# The packages of "make deb" replace Debian's under a cluster that is in use, and
# give way to them again.  The steps are the manual's own.
#
# This changes the whole system, so tools/debian/root.sh runs it in a throwaway one.
use strict;
use warnings FATAL => 'all';

use Test::More;
use Time::HiRes qw(sleep);

BAIL_OUT('run this through "tools/test.sh debian"') unless $ENV{THROWAWAY_ROOT};

sub slurp
{
	my ($path) = @_;
	open my $file, '<', $path or die "could not read $path: $!";
	local $/ = undef;
	my $text = <$file>;
	close $file;
	return $text;
}

# Returns the output of a script, and leaves its status in $?.
sub try_shell
{
	my ($script, @arguments) = @_;
	open my $pipe, '-|', 'bash', '-ec', "exec 2>&1; $script", '-', @arguments or die "could not run bash: $!";
	my $output = join '', <$pipe>;
	close $pipe;
	chomp $output;
	return $output;
}

sub shell
{
	my @command = @_;
	my $output = try_shell(@command);
	die "failed: @command\n$output\n" if $?;
	return $output;
}

# Runs the first block of commands under that heading of the manual.
sub follow_manual
{
	my ($heading) = @_;
	my ($script) = slurp('docs/install.md') =~ /^#+ \Q$heading\E\n.*?^```sh\n(.*?)^```/ms
	  or die "the manual has no commands under \"$heading\"";
	return shell($script);
}

sub query
{
	my ($cluster, @statements) = @_;
	return shell('runuser -u postgres -- psql --cluster "$@" -qAtX -v ON_ERROR_STOP=1',
		"18/$cluster", map { ('-c', $_) } @statements);
}

sub comes_true
{
	my ($cluster, $condition, $name, $work) = @_;
	my $tries = 600;
	while (query($cluster, "SELECT $condition") ne 't' && --$tries)
	{
		$work->() if $work;
		sleep 0.2;
	}
	return ok($tries, $name);
}

sub installed_version
{
	my ($package) = @_;
	return shell('dpkg-query -W -f \'${Version}\' "$1"', $package);
}

# A system without an init starts no cluster after an upgrade.
sub start_main
{
	return shell('pg_ctlcluster 18 main status || pg_ctlcluster 18 main start');
}

sub debians_features_work
{
	my ($when) = @_;
	is(query('main', q{SELECT id FROM items ORDER BY embedding <-> '[41.9,0]' LIMIT 1}), 42, "pgvector works $when");
	is(query('main', 'SELECT twice(21)'), 42, "PL/Python works $when");
	is(query('main', q{SELECT (xpath('/a/text()', '<a>42</a>'))[1]}), 42, "XML works $when");
	like(query('main', 'SET jit_above_cost = 0', 'SET jit_inline_above_cost = 0', 'EXPLAIN ANALYZE SELECT sum(id) FROM items'),
		qr/JIT:.*Inlining true/s, "JIT works $when");
	return;
}

# Makes /tmp/NAME.deb from a directory that a script fills, or changes.
sub make_package
{
	my ($name, $script) = @_;
	shell("mkdir -p /tmp/$name/DEBIAN; cd /tmp/$name; $script; dpkg-deb -Znone --build . /tmp/$name.deb");
	return "/tmp/$name.deb";
}

shell(
	q{echo 'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/50unattended
	mkdir -p /etc/postgresql-common/createcluster.d
	echo "listen_addresses = ''" >/etc/postgresql-common/createcluster.d/sockets_only.conf
	apt-get update
	apt-get install sudo postgresql-18 postgresql-18-jit postgresql-plpython3-18 postgresql-18-pgvector
	pg_conftool 18 main set shared_preload_libraries pg_stat_statements
	pg_conftool 18 main set wal_level logical
	pg_ctlcluster 18 main restart});
my $stock_version = installed_version('postgresql-18');
query(
	'main',
	'CREATE EXTENSION vector; CREATE EXTENSION plpython3u',
	'CREATE TABLE items (id int PRIMARY KEY, embedding vector(2))',
	'INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 1000) i',
	'CREATE INDEX ON items USING hnsw (embedding vector_l2_ops)',
	q{CREATE FUNCTION twice(i int) RETURNS int LANGUAGE plpython3u AS 'return 2 * i'});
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

subtest 'every feature' => sub {
	my $main = 'host=/var/run/postgresql user=postgres port=' . query('main', 'SHOW port');
	shell(
		q{for cluster in standby subscriber; do pg_createcluster 18 $cluster; done
		for cluster in main standby subscriber; do
			{ cat t/all_features.conf; echo 'pg_headway.debug_force_apply_pool = on'; } >/etc/postgresql/18/$cluster/conf.d/features.conf
		done
		pg_ctlcluster 18 main restart
		rm -r /var/lib/postgresql/18/standby
		runuser -u postgres -- pg_basebackup -d "$1" -R -c fast -D /var/lib/postgresql/18/standby
		pg_ctlcluster 18 standby start
		pg_ctlcluster 18 subscriber start}, $main);
	query('main', q{ALTER SYSTEM SET synchronous_standby_names = '"18/standby"'},
		'SELECT pg_reload_conf()', 'CREATE PUBLICATION items FOR TABLE items');
	query(
		'subscriber',
		'CREATE EXTENSION vector; CREATE EXTENSION pg_headway',
		'CREATE TABLE items (id int PRIMARY KEY, embedding vector(2))',
		"CREATE SUBSCRIPTION items CONNECTION '$main dbname=postgres' PUBLICATION items");

	# The second session commits DDL beside an open transaction.
	my $work = sub {
		query(
			'main',
			'BEGIN; UPDATE items SET embedding = embedding WHERE id > 900',
			q{\! psql -qX --cluster 18/main -c 'CREATE TABLE storm ()' -c 'DROP TABLE storm'},
			'COMMIT',
			'INSERT INTO items SELECT max(id) + 1, ARRAY[-1, -1] FROM items');
		query($_, 'CHECKPOINT') for qw(main subscriber);
	};
	for (
		[qw(main wal_senders early_bytes)], [qw(main decoding snapshots_deferred)],
		[qw(main decoding messages_sent-sends)], [qw(subscriber apply parallel_transactions)],
		map { [ $_, qw(double_writes pages_written) ] } qw(main subscriber))
	{
		my ($cluster, $view, $counter) = @$_;
		comes_true($cluster, "sum($counter) > 0 FROM headway.$view", "$counter counts on $cluster", $work);
	}
	comes_true('main', q{active FROM headway.status WHERE feature = 'hold_async_senders'}, 'the hold is active');

	shell('pg_ctlcluster 18 main stop -m immediate; pg_ctlcluster 18 main start');
	my $digest = q{md5(string_agg(items::text, '' ORDER BY id))};
	my $expected = query('main', "SELECT $digest FROM items");
	comes_true($_, "$digest = '$expected' FROM items", "the $_ has the same rows after a crash") for qw(standby subscriber);
};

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

done_testing();
