# Batched output: draining a backlog, and the latency of a stream that is caught up.
use v5.36;
use warnings FATAL => 'all';

use Digest::MD5 qw(md5_hex);
use Headway::Bench;
use Headway::Decoding;
use Headway::Decoding::Client;
use PostgreSQL::Test::Utils ();

my $table = 'CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text STORAGE PLAIN)';

sub start_publisher ($run)
{
	my $node = $run->{publisher} = $run->node('publisher');
	$node->init(allows_streaming => 'logical');
	$node->configure(autovacuum => 'off', shared_buffers => '128MB', max_wal_size => '4GB', listen_addresses => '127.0.0.1');
	$node->start;
	$node->query("CREATE EXTENSION pg_headway; $table; CREATE PUBLICATION everything FOR TABLE t");
	return $node;
}

# Every variant restarts the publisher, as the one with the stock build has to.
sub restart_publisher ($run, $variant)
{
	my $node = $run->{publisher};
	$node->stop;
	$node->use_stock($variant eq 'stock');
	$node->configure('pg_headway.batch_decoded_output' => $variant eq 'on' ? 'on' : 'off');
	$node->start;
	return $node;
}

# Proves by the counters which variant ran.
sub messages_a_send ($run, $variant)
{
	return if $variant eq 'stock';
	my ($messages, $sends) = map { $run->{publisher}->counter('decoding', $_) } qw(messages_sent sends);
	expect_equal('batches were sent', $messages > $sends, $variant eq 'on');
	return ('messages a send' => $messages / $sends);
}

sub drain_slot ($run, $variant, %load)
{
	my $node = restart_publisher($run, $variant);
	$node->query("SELECT pg_copy_logical_replication_slot('start', 'drained')");
	my $client;
	my $result = $run->timed(
		$load{transactions},
		sub {
			$client = Headway::Decoding::Client->new(
				$node,
				slot => 'drained',
				plugin => $load{plugin},
				upto => $run->{end},
				connect => $load{unix_socket} ? '' : 'host=127.0.0.1');
			$client->wait_for_exit;
		});
	push $run->{digests}->@*, md5_hex($client->finish);
	my %batches = messages_a_send($run, $variant);
	$node->query("SELECT pg_drop_replication_slot('drained')");
	return { %$result, %batches };
}

sub drain_workload ($name, $title, $target, %load)
{
	return workload(
		name => $name,
		title => "draining to pg_recvlogical: $title",
		disk => {},
		demo => $load{demo},
		metrics => [ 'TPS', 'messages a send' ],
		variants => [qw(stock off on)],
		targets => [ { variant => 'on', over => 'stock', at_least => $target } ],
		setup => sub ($run) {
			my $node = start_publisher($run);
			$node->query("SELECT pg_create_logical_replication_slot('start', '$load{plugin}'); SET synchronous_commit = off;"
				  . each_number($load{transactions}, "INSERT INTO t (body) SELECT repeat('x', $load{bytes}) FROM generate_series(1, $load{rows})"));
			$run->{end} = $node->query("SELECT pg_logical_emit_message(false, 'end', '', true)");
		},
		measure => sub ($run, $variant) { drain_slot($run, $variant, %load) },
		check => sub ($run) { expect_equal('the decoded output', $_, $run->{digests}[0]) for $run->{digests}->@* });
}

drain_workload('small', 'two-row transactions, pgoutput', 3, plugin => 'pgoutput', transactions => 80_000, rows => 2, bytes => 20, demo => 1);
drain_workload('socket', 'the same on a Unix socket', 1, plugin => 'pgoutput', transactions => 80_000, rows => 2, bytes => 20, unix_socket => 1);
drain_workload('text', 'two-row transactions, test_decoding', 1, plugin => 'test_decoding', transactions => 80_000, rows => 2, bytes => 20);
drain_workload('wide', 'transactions of 100 rows of 4 kB, pgoutput', 1, plugin => 'pgoutput', transactions => 400, rows => 100, bytes => 4000);

for my $clients (1, 8)
{
	workload(
		name => "latency_$clients",
		title => 'commits that wait for a subscriber to receive them, ' . ($clients == 1 ? '1 client' : "$clients clients"),
		disk => {},
		metrics => [ 'TPS', 'median ms', 'p99 ms', 'messages a send' ],
		variants => [qw(stock on)],
		targets => [ map { { variant => 'on', over => 'stock', metric => $_, at_most => 1 } } 'median ms', 'p99 ms' ],
		setup => sub ($run) {
			my ($publisher, $subscriber) = (start_publisher($run), $run->{subscriber} = $run->node('subscriber'));
			$subscriber->init;
			$subscriber->start;
			$subscriber->query($table);
			$subscriber->subscribe($publisher, 'everything');
			$publisher->configure(synchronous_standby_names => 'subscriber', synchronous_commit => 'remote_write');
			$run->{script} = PostgreSQL::Test::Utils::tempdir() . '/insert.sql';
			PostgreSQL::Test::Utils::append_to_file($run->{script}, "INSERT INTO t (body) VALUES ('x');");
		},
		measure => sub ($run, $variant) {
			my $node = restart_publisher($run, $variant);
			$node->wait_until('SELECT sync_state, state FROM pg_stat_replication', 'sync|streaming');
			my $result = pgbench($node, qw(--no-vacuum --protocol=prepared --log), "--file=$run->{script}", "--client=$clients", '--time=' . $run->seconds);
			return { %$result, messages_a_send($run, $variant) };
		},
		check => sub ($run) {
			$run->{publisher}->wait_for_catchup('subscriber');
			expect_equal('the subscriber', map { $run->{$_}->contents('t') } qw(subscriber publisher));
		});
}

1;
