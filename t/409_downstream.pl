# Whoever may decode the subscriber's WAL sees the publisher's transactions one by one.
use strict;
use warnings FATAL => 'all';

use Headway::Subscriber;
use Test::More;

my $publisher = Headway::Subscriber->new_publisher('publisher', stock => 1);
my $subscriber = Headway::Subscriber->launch('subscriber', $publisher);
$subscriber->both('CREATE TABLE t (id int PRIMARY KEY)');
$subscriber->join_publisher;

# Returns whether the leader merges a backlog, and whether the pool does.
sub merges
{
	my @answers;
	for my $forced (qw(off on))
	{
		$subscriber->set('pg_headway.debug_force_apply_pool' => $forced);
		$subscriber->backlog('DELETE FROM t;' . $subscriber->each_of(100, 'INSERT INTO t VALUES (i)'));
		$subscriber->catch_up;
		push @answers, $subscriber->query('SELECT count(DISTINCT xmin::text) < 100 FROM t');
	}
	return "@answers";
}

$subscriber->query('CREATE DATABASE other');
$subscriber->safe_psql('other', "SELECT pg_create_logical_replication_slot('elsewhere', 'pgoutput')");
is(merges(), 't t', 'a slot in another database leaves merging on');

$subscriber->query("SELECT pg_create_logical_replication_slot('here', 'test_decoding')");
is(merges(), 'f f', 'one in this database ends it, although nobody reads it yet');
like($subscriber->status_detail, qr/^t\|Subscription "subscriber": It merges no transactions, because a logical slot may/, 'and the status says so');
$subscriber->query("SELECT pg_drop_replication_slot('here')");
is(merges(), 't t', 'until it is dropped');

$subscriber->query("SELECT pg_create_physical_replication_slot('absent')");
is(merges(), 'f f', 'the slot of a standby ends it');
$subscriber->query("SELECT pg_drop_replication_slot('absent')");

my $standby = $subscriber->new_standby('standby');
is(merges(), 't t', 'a base backup that is over does not');
$standby->start;
$subscriber->wait_for_catchup($standby);
is(merges(), 'f f', 'a standby without a slot does');
like($subscriber->status_detail, qr/logical slot on a standby may decode/, 'as the status says');
$standby->stop;
is(merges(), 'f f', 'also while it is away');

$subscriber->configure(archive_mode => 'on', archive_command => 'true');
$subscriber->restart;
is(merges(), 'f f', 'and so does an archive');
like($subscriber->status_detail, qr/standby that reads the archive may decode/, 'as the status says');

$subscriber->safe_psql('other', "SELECT pg_drop_replication_slot('elsewhere')");
$subscriber->configure(wal_level => 'replica');
$subscriber->restart;
is(merges(), 't t', 'but not if its WAL cannot be decoded');

done_testing();
