# Debian's packages and clusters, for the tests in t/debian.  All of this changes the
# whole system, so it runs only in a throwaway one.
package Headway::Debian;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Test::More;
use Time::HiRes qw(sleep);

our @EXPORT = qw(try_shell shell query installed_version start_main set_up_stock debians_features_work every_feature_works);

BAIL_OUT('run this through "tools/test.sh debian"') unless $ENV{THROWAWAY_ROOT};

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

# Installs stock PostgreSQL, and gives cluster "main" the data for debians_features_work().
sub set_up_stock
{
	shell(
		q{echo 'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/50unattended
		mkdir -p /etc/postgresql-common/createcluster.d
		echo "listen_addresses = ''" >/etc/postgresql-common/createcluster.d/sockets_only.conf
		apt-get update
		apt-get install sudo postgresql-18 postgresql-18-jit postgresql-plpython3-18 postgresql-18-pgvector
		pg_conftool 18 main set shared_preload_libraries pg_stat_statements
		pg_conftool 18 main set wal_level logical
		pg_ctlcluster 18 main restart});
	query(
		'main',
		'CREATE EXTENSION vector; CREATE EXTENSION plpython3u',
		'CREATE TABLE items (id int PRIMARY KEY, embedding vector(2))',
		'INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 1000) i',
		'CREATE INDEX ON items USING hnsw (embedding vector_l2_ops)',
		q{CREATE FUNCTION twice(i int) RETURNS int LANGUAGE plpython3u AS 'return 2 * i'});
	return;
}

# Adds a standby and a subscriber to cluster "main", which must have the extension.
sub every_feature_works
{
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
		'SELECT pg_reload_conf()', 'CREATE TABLE unpublished (id int); CREATE PUBLICATION items FOR TABLE items');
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
			'INSERT INTO unpublished SELECT generate_series(1, 5000); COMMIT',
			'INSERT INTO items SELECT max(id) + 1, ARRAY[-1, -1] FROM items');
		query($_, 'CHECKPOINT') for qw(main subscriber);
	};
	for (
		[qw(main wal_senders early_bytes)], [qw(main decoding snapshots_deferred)],
		[qw(main decoding messages_sent-sends)], [qw(main decoding changes_skipped)],
		[qw(subscriber apply parallel_transactions)],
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
	return;
}

1;
