# A column list changes while a transaction waits in the file of savepoints.  Unlike later
# releases, 17.2 does not describe the table once more after that transaction.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Node->new('publisher', install_path => "$ENV{BUILD_DIR}/postgresql-17.2");
$publisher->init;
$publisher->configure(wal_level => 'logical', max_wal_senders => 10, logical_decoding_work_mem => '64kB');
$publisher->start;
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher, max_locks_per_transaction => 10);
$_->query('CREATE TABLE listed (id int, added text); CREATE TABLE unseen (id int); CREATE TABLE filler (id int)') for $publisher, $subscriber;
$publisher->query('CREATE PUBLICATION chosen FOR TABLE listed (id), unseen, filler');
$subscriber->subscribe($publisher, 'chosen', name => 'subscriber', with => 'copy_data = false');

my $large = $publisher->background_psql('postgres');
$large->query_safe(
	q{BEGIN; DO $$ BEGIN FOR i IN 1..2500 LOOP BEGIN INSERT INTO filler VALUES (i); EXCEPTION WHEN raise_exception THEN END; END LOOP; END $$;
	INSERT INTO listed VALUES (1); INSERT INTO unseen VALUES (1); INSERT INTO filler SELECT generate_series(1, 3000)});
$publisher->query('ALTER PUBLICATION chosen SET TABLE listed (id, added), unseen, filler');
$publisher->query("INSERT INTO listed VALUES (2, 'before the commit')");
$large->query_safe('COMMIT');
$large->quit;
$publisher->query("INSERT INTO listed VALUES (3, 'after it'); INSERT INTO unseen VALUES (2)");
$publisher->wait_for_catchup('subscriber');

ok($subscriber->log_contains(qr/will write the rest of remote transaction/), 'the transaction has waited in a file');
is($subscriber->contents('listed'), $publisher->contents('listed'), 'the description in the file does not replace a later one');
is($subscriber->contents('unseen'), $publisher->contents('unseen'), 'and a table that was first described there gets its rows');

done_testing();
