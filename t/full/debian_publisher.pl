# A pool applies from Debian's own PostgreSQL package, whatever its version.
use strict;
use warnings FATAL => 'all';

use Headway::Ledger;
use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Node->new('publisher', install_path => "$ENV{BUILD_DIR}/outside/postgresql");

# allows_streaming would name settings that older versions lack.
$publisher->init;
$publisher->configure(wal_level => 'logical', max_wal_senders => 10);
$publisher->start;
note $publisher->query('SELECT version()');
like($publisher->query('SELECT version()'), qr/Debian \d/, "the publisher is Debian's build");
my $ledger = Headway::Ledger->new($publisher);
$publisher->query('CREATE PUBLICATION everything FOR ALL TABLES');

my $subscriber = Headway::Subscriber->launch('subscriber', $publisher);
$ledger->create_tables($subscriber);
$subscriber->subscribe($publisher, 'everything');

for my $binary (qw(off on))
{
	$subscriber->query("ALTER SUBSCRIPTION subscriber SET (binary = $binary)");
	$ledger->start($publisher, clients => 8);
	$ledger->wait_for_commits(2000);
	$subscriber->power_cut;
	$subscriber->start;
	$ledger->wait_for_commits(2000);
	$ledger->stop;
	$publisher->wait_for_catchup('subscriber');
	is($ledger->problems($subscriber), '', "binary = $binary: every commit arrives once, across a power cut");
	cmp_ok($subscriber->applied('parallel_transactions'), '>', 0, 'through the pool');
}

done_testing();
