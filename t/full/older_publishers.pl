# A subscriber applies from stock publishers of several releases, inline and pooled.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Subscriber;
use PostgreSQL::Test::Utils;
use Test::More;

for my $version (15, 17, 18)
{
	my $prefix = $version == 18 ? $ENV{STOCK_PREFIX} : "$ENV{BUILD_DIR}/postgresql-$version";
	my $publisher = Headway::Node->new("publisher_$version", install_path => $prefix);

	# allows_streaming would name settings that older releases lack.
	$publisher->init;
	$publisher->configure(wal_level => 'logical', max_wal_senders => 10, logical_decoding_work_mem => '64kB');
	$publisher->start;
	like($publisher->query('SHOW server_version'), qr/^$version\./, "the publisher is release $version");
	my $ledger = Headway::Ledger->new($publisher);
	$publisher->query('CREATE TABLE large AS SELECT hashint4(i) AS id FROM generate_series(1, 5000) i; CREATE PUBLICATION everything FOR ALL TABLES');

	my $subscriber = Headway::Subscriber->launch("subscriber_$version", $publisher);
	$ledger->create_tables($subscriber);
	$subscriber->query('CREATE TABLE large (id int); CREATE INDEX ON large (id); CREATE EXTENSION amcheck');
	$subscriber->subscribe($publisher, 'everything', name => 'subscriber');
	cmp_ok($subscriber->applied('sorted_index_entries'), '>=', 5000, 'a first copy fills its index in key order');
	is($subscriber->error_of("SELECT bt_index_check('large_id_idx', true)"), '', 'with every row');

	for my $round ([qw(off on parallel)], [qw(on on parallel)], [qw(on off inline)])
	{
		my ($binary, $forced, $way) = @$round;
		$subscriber->set('pg_headway.debug_force_apply_pool' => $forced);
		$subscriber->query("ALTER SUBSCRIPTION subscriber SET (binary = $binary)");
		$ledger->start($publisher, clients => 8);
		$ledger->wait_for_commits(1000);
		$subscriber->power_cut;
		$subscriber->start;
		$publisher->query('INSERT INTO large SELECT generate_series(1, 5000)');
		$ledger->wait_for_commits(1000);
		$ledger->stop;
		$publisher->wait_for_catchup('subscriber');
		is($ledger->problems($subscriber), '', "$version, binary = $binary: every commit arrives once, across a power cut");
		is($subscriber->contents('large'), $publisher->contents('large'), 'and so does a streamed one');
		cmp_ok($subscriber->applied("${way}_transactions"), '>', 0, "with $way apply");
	}
	like($publisher->query(slurp_file('extension/pg_headway_advise.sql')),
		$version == 18 ? qr/nothing yet\. First install.*The walsenders of subscriber use \d+%/s
		: qr/only for PostgreSQL 18\. First install.*The walsenders of subscriber use \d+%/s,
		'the advice runs there, and says what must be installed');
	$_->stop for $subscriber, $publisher;
}

done_testing();
