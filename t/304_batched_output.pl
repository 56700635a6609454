# Batched output: the same messages in fewer sends, and none waits for a batch to fill.
use v5.36;
use warnings FATAL => 'all';

use Headway::Decoding;
use Headway::Decoding::Client;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $setting = 'pg_headway.batch_decoded_output';
my $node = decoding_node('primary');
my $key = $node->data_dir . '/server.key';
system_or_bail(qw(openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout), $key, '-out', $key =~ s/key$/crt/r);
chmod 0600, $key or die "could not chmod $key: $!";
$node->configure(ssl => 'on', listen_addresses => '127.0.0.1', synchronous_commit => 'local', $setting => 'on');
$node->start;
$node->query(
	"CREATE EXTENSION pg_headway; CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE moods (value mood);
	CREATE TABLE t (value text STORAGE EXTERNAL); CREATE TABLE unpublished (id int); CREATE PUBLICATION p FOR TABLE t");

# Starts the slots and the counters afresh.
sub new_slots ()
{
	$node->query(
		"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots;
		SELECT pg_create_logical_replication_slot(name, name) FROM unnest('{test_decoding, pgoutput}'::name[]) name");
	return;
}

sub client (%way)
{
	return Headway::Decoding::Client->new($way{from} // $node, slot => 'test_decoding', publications => 'p', %way);
}

# Commits that many rows one by one, then a row that says "done".
sub small_transactions ($count)
{
	$node->query('SET synchronous_commit = off;' . each_number($count, 'INSERT INTO t VALUES (%s)'));
	$node->query("INSERT INTO t VALUES ('done')");
	return $node->lsn('flush');
}

# What a client of the slot must get: what SQL decodes from a copy, made now.
sub expectation ($slot = 'test_decoding', $from = $node)
{
	$from->query("SELECT pg_copy_logical_replication_slot('$slot', 'expected_$slot')");
	return sub {
		join '', map { "$_->[2]\n" } decode($from, { slot => "expected_$slot", plugin => $slot, publications => 'p' })->@*;
	};
}

# Returns the messages and the sends so far.
sub counts ($from = $node)
{
	return map { $from->counter('decoding', $_) } qw(messages_sent sends);
}

sub batches_were_sent ($from = $node)
{
	my ($messages, $sends) = counts($from);
	return ok($sends > 0 && 2 * $sends < $messages, "$messages messages took $sends sends");
}

sub wait_for_event ($client, $event)
{
	$node->wait_until("SELECT wait_event ~ '$event' FROM pg_stat_activity WHERE pid = " . $client->walsender);
	return;
}

# Runs the code while the client's walsender stands still, which leaves it a
# backlog.  It is stopped while idle, so that it holds no lock.
sub behind_its_back ($client, $code)
{
	wait_for_event($client, 'WalSenderWaitForWal');
	kill 'STOP', $client->walsender;
	$code->();
	kill 'CONT', $client->walsender;
	return;
}

my $done = qr/'done'\nCOMMIT \d+\n/;
my $tls = 'host=127.0.0.1 sslmode=require';

for my $slot (qw(test_decoding pgoutput))
{
	subtest "a backlog, through $slot" => sub {
		new_slots();
		my $expected = expectation($slot);
		$node->query("INSERT INTO t VALUES (repeat('larger than a batch', 10000))");
		my $end = small_transactions(2000);

		ok(client(slot => $slot, upto => $end, copy => 1, connect => "options='-c $setting=off'")->finish eq $expected->(),
			'a connection may turn it off');
		ok(client(slot => $slot, upto => $end, copy => 1, connect => $tls)->finish eq $expected->(), 'TLS carries the same');
		ok(client(slot => $slot, upto => $end)->finish eq $expected->(), 'and so does a plain socket');
		batches_were_sent();
	};
}

subtest 'a reload in mid-stream' => sub {
	new_slots();
	my $expected = expectation();
	my $client = client();
	my $writer = $node->in_background(each_number(5000, 'INSERT INTO t VALUES (%s)'));
	$node->set($setting => $_) for qw(off on) x 4;
	$writer->finish;
	small_transactions(0);
	$client->wait_to_receive($done);

	$node->set($setting => 'off');
	$node->query('SELECT headway.reset_stats()');
	behind_its_back($client, sub { small_transactions(100) });
	$client->wait_to_receive(qr/(?:$done.*){2}/s);
	is(join(' ', counts()), '303 303', 'off is a send for each message');

	$node->set($setting => 'on');
	$node->query('SELECT headway.reset_stats()');
	behind_its_back($client, sub { small_transactions(500) });
	$client->wait_to_receive(qr/(?:$done.*){3}/s);
	batches_were_sent();
	ok($client->stop eq $expected->(), 'no message is lost, repeated or reordered');
};

subtest 'commits between long stretches that are not published' => sub {
	new_slots();
	$node->query(each_number(5, 'INSERT INTO t VALUES (%s)', 'INSERT INTO unpublished SELECT generate_series(1, 20000)'));
	client(slot => 'pgoutput', upto => small_transactions(0))->finish;
	cmp_ok((counts())[1], '>=', 6, 'each has a send of its own');
};

subtest 'a commit before a lock wait' => sub {
	new_slots();
	my $client = client();
	my $locker = $node->background_psql('postgres');
	small_transactions(1);
	$client->wait_to_receive($done);
	behind_its_back(
		$client,
		sub {
			$node->query("INSERT INTO t VALUES ('before'); INSERT INTO moods VALUES ('calm')");
			$locker->query_safe('BEGIN; LOCK pg_enum');
		});
	wait_for_event($client, 'relation');
	ok($client->wait_to_receive(qr/'before'\nCOMMIT \d+\nBEGIN \d+\n\z/), 'is sent while the walsender waits');
	$locker->quit;
	ok($client->wait_to_receive(qr/'calm'\nCOMMIT/), 'and the rest follows');
	$client->stop;
};

my $large_rows = each_number(400, "INSERT INTO t VALUES (repeat('x', 1500)), (repeat('y', 50000))");
for my $connect ('', $tls)
{
	subtest "a client that stops reading $connect" => sub {
		new_slots();
		my $expected = expectation();
		my $client = client(connect => $connect);
		$client->walsender;
		$client->signal('STOP');
		$node->query($large_rows);
		wait_for_event($client, 'WalSenderWriteData|WalSenderMain');
		cmp_ok((counts())[0], '<', 800, 'holds the walsender back, short of 1,600 messages');
		$client->signal('CONT');
		small_transactions(0);
		$client->wait_to_receive($done);
		ok($client->stop eq $expected->(), 'and gets everything later');
	};
}

for my $case ([ 'nothing', 'SELECT' ], [ 'part of a batch', 'INSERT INTO t VALUES (1)' ], [ 'a full socket', $large_rows ])
{
	new_slots();
	my $client = client();
	$client->walsender;
	$client->signal('STOP');
	$node->query($case->[1]);
	my $log = $node->log_of(
		sub {
			$node->set(wal_sender_timeout => '200ms');
			$node->wait_until('SELECT count(*) FROM pg_stat_replication', 0);
		});
	like($log, qr/due to replication timeout/, "a silent client times out with $case->[0] unread");
	$client->stop;
	$node->set(wal_sender_timeout => '60s');
}

subtest 'a walsender that is terminated' => sub {
	new_slots();
	my $client = client();
	my $walsender = $client->walsender;
	$client->signal('STOP');
	$node->query($large_rows);
	wait_for_event($client, 'WalSenderWriteData|WalSenderMain');
	is($node->query("SELECT pg_terminate_backend($walsender, 60000)"), 't', 'ends though its socket is full');
	$client->signal('KILL');
	$client->finish(stopped => 1);
};

subtest 'a client that vanishes' => sub {
	new_slots();
	my $client = client();
	behind_its_back($client, sub { small_transactions(500); $client->signal('KILL') });
	$client->finish(stopped => 1);
	like(client(upto => $node->lsn('flush'))->finish, qr/'1'.*'500'.*$done/s, 'leaves its messages to the next');
};

subtest 'a shutdown with a backlog' => sub {
	new_slots();
	my $expected = expectation();
	my $client = client();
	behind_its_back(
		$client,
		sub {
			small_transactions(2000);
			system_or_bail(qw(pg_ctl stop -m fast -W -D), $node->data_dir);
		});
	wait_for('the shutdown', sub { !-e $node->data_dir . '/postmaster.pid' });
	$node->_update_pid(0);
	my $received = $client->finish(stopped => 1);
	$node->start;
	ok($received eq $expected->(), 'sends all of it first');
};

subtest 'a synchronous subscriber' => sub {
	new_slots();
	my $subscriber = decoding_node('subscriber');
	$subscriber->start;
	$subscriber->query('CREATE TABLE t (value text)');
	$node->query('TRUNCATE t');
	$subscriber->subscribe($node, 'p');
	$node->set(synchronous_standby_names => 'subscriber');
	$node->wait_until('SELECT sync_state FROM pg_stat_replication', 'sync');

	$node->query('SET synchronous_commit = remote_apply;'
		  . each_number(20, 'INSERT INTO t SELECT generate_series(1, 20)', 'INSERT INTO unpublished VALUES (1)'));
	is($subscriber->query('SELECT count(*) FROM t'), 400, 'has each commit that has returned');
	batches_were_sent();

	# The subscriber stops at a message in the middle of a batch.
	my $locker = $subscriber->background_psql('postgres');
	$locker->query_safe('BEGIN; LOCK t');
	my $written = $node->query('INSERT INTO t VALUES (1) RETURNING now()');
	$subscriber->wait_until('SELECT count(*) > 0 FROM pg_locks WHERE NOT granted');
	is($subscriber->query("SELECT last_msg_send_time BETWEEN '$written' AND now() FROM pg_stat_subscription"), 't', 'and knows when a message was sent');
	$locker->quit;
	$node->set(synchronous_standby_names => '');
	$subscriber->query('DROP SUBSCRIPTION subscriber');
	$subscriber->stop;
};

my $standby = $node->new_standby('standby');
$standby->configure(hot_standby_feedback => 'on', ssl => 'off');
$standby->start;

subtest 'decoding on a standby' => sub {
	$standby->create_logical_slot_on_standby($node, 'test_decoding', 'postgres');
	my $expected = expectation('test_decoding', $standby);
	my $end = small_transactions(1000);
	$node->wait_for_catchup($standby);
	ok(client(from => $standby, upto => $end)->finish eq $expected->(), 'sends the same');
	batches_were_sent($standby);
};

subtest 'the hold' => sub {
	new_slots();
	$node->set(synchronous_standby_names => 'standby', 'pg_headway.hold_async_senders' => 'on');
	my $client = client();
	behind_its_back(
		$client,
		sub {
			$node->wait_for_catchup($standby, 'flush', small_transactions(10));
			$standby->stop;
			$node->query("INSERT INTO t VALUES ('held')");
		});
	ok($client->wait_to_receive($done), 'lets out what the standby has');
	wait_for_event($client, '.');
	unlike($client->received, qr/held/, 'and nothing else');
	$standby->start;
	ok($client->wait_to_receive(qr/'held'\nCOMMIT/), 'until the standby is back');
	$client->stop;
};

done_testing();
