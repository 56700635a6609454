# Stock peers see the stock protocol, and bad messages replay nothing.
use strict;
use warnings FATAL => 'all';

use Headway::EarlySender;
use Headway::Relay;
use PostgreSQL::Test::Utils;
use Test::More;

my $primary = Headway::EarlySender->launch('primary');
$primary->query("SELECT pg_create_logical_replication_slot('logical', 'test_decoding')");
my $hooked = $primary->add_standby('hooked');
my $stock = $primary->new_standby('stock', stock => 1);
$stock->start;
my $async = $primary->add_standby('async');

delete local $ENV{PGAPPNAME};
my $directory = PostgreSQL::Test::Utils::tempdir();
my $receivewal = IPC::Run::start([ qw(pg_receivewal --no-loop --synchronous -D), $directory, '-d', $primary->connstr ]);
my $recvlogical = IPC::Run::start([ qw(pg_recvlogical --no-loop --start --slot=logical -f), "$directory/decoded", '-d', $primary->connstr('postgres') ]);
$primary->wait_until("SELECT count(*) = 5 FROM pg_stat_replication WHERE state = 'streaming'");
$primary->set(synchronous_standby_names => 'FIRST 3 (hooked, stock, pg_receivewal)');
$primary->wait_until_early($hooked);
$primary->set_disk(power_cuts => 1, sync_ms => 5);
$primary->query("INSERT INTO t VALUES ('seen');" x 20);
$primary->wait_for_catchup($stock);
Headway::Wait::wait_for('pg_recvlogical', sub { (() = slurp_file("$directory/decoded") =~ /seen/g) == 20 });
is($stock->contents('t'), $primary->contents('t'), 'a stock standby and pg_receivewal serve as synchronous standbys');
is( $primary->query(
		"SELECT string_agg(application_name || ' ' || (early_bytes > 0) || ' ' || (buffer_read_bytes > 0), ', ' ORDER BY application_name)
		FROM headway.wal_senders JOIN pg_stat_replication USING (pid)"),
	'async false true, hooked true true, pg_receivewal false true, pg_recvlogical false true, stock false true',
	'only the hooked candidate is sent early WAL, and all are served from wal_buffers');
$_->kill_kill for $receivewal, $recvlogical;
$primary->set(synchronous_standby_names => 'hooked', synchronous_commit => 'local');

$primary->wait_for_catchup($hooked);
is($hooked->query('SELECT latest_end_lsn >= pg_last_wal_replay_lsn() FROM pg_stat_wal_receiver'),
	't', 'pg_stat_wal_receiver shows no negative lag');
is($hooked->query('SELECT conninfo FROM pg_stat_wal_receiver') =~ s/hooked/stock/r,
	$stock->query('SELECT conninfo FROM pg_stat_wal_receiver'), 'and the connection string that stock shows');

# The walreceiver reads the WAL and the end of the connection in one go.
$_->signal_receiver('STOP') for $hooked, $async;
my @receivers = map { $_->query('SELECT pid FROM pg_stat_wal_receiver') } $hooked, $async;
$primary->query("INSERT INTO t VALUES ('last');" x 10);
my $end = $primary->lsn('flush');
$primary->wait_until("SELECT bool_and(sent_lsn >= '$end') FROM pg_stat_replication");
$primary->stop('immediate');
kill 'CONT', @receivers;
$_->wait_until("SELECT pg_last_wal_receive_lsn() >= '$end'") for $hooked, $async;
pass('WAL that arrives with the end of the connection is kept');

for my $node ($async, $stock)
{
	$node->configure(primary_conninfo => '');
	$node->restart;
	is($node->query('SELECT pg_last_wal_receive_lsn()'), '', 'after a restart the ' . $node->name . ' standby shows no position');
	$node->stop;
}
is_deeply([ glob $async->state_file('*') ], [], 'a standby that is no candidate has none of the files');
$primary->start;

my $client = $primary->background_psql('postgres', replication => 'database', on_error_stop => 0);
$client->query_until(qr/sent/, "START_REPLICATION 0/0;\n\\echo sent\n");
ok($primary->wait_for_log(qr/segment \d{8}0{16} has already been removed/), "a request for position 0 gets stock's error");
$client->quit;

my @alterations = (
	[ 'a truncated message', qr/is truncated/, sub { substr $_[0], 0, 10 } ],
	[ 'a message out of order', qr/does not continue/, sub { pack('aQ>', 'e', 8 + unpack 'xQ>', $_[0]) . substr $_[0], 9 } ],
	[ 'an oversized message', qr/too far beyond/, sub { $_[0] . 'x' x 2**20 } ],
	[ 'a confirmation of nothing', qr/confirmed that was not sent/, sub { pack 'aQ>', 'C', 2**60 } ],
	[ 'a confirmation of the wrong length', qr/wrong length/, sub { 'C' . 'x' x 9 } ],
	[ 'a message of an unknown type', qr/invalid replication message type/, sub { '?' . substr $_[0], 1 } ]);
for my $case (@alterations)
{
	my ($what, $complaint, $alter) = @$case;
	my $relay = Headway::Relay->new($primary, alter => sub { $_[0] =~ /^e/ ? $alter->($_[0]) : $_[0] });
	$hooked->stop;
	$hooked->configure(primary_conninfo => $relay->connstr . ' application_name=hooked');
	$hooked->start;
	$primary->query('TRUNCATE t');
	$primary->start_segment($hooked);

	my $offset = -s $hooked->logfile;
	$primary->commit_unflushed('unconfirmed');
	$hooked->wait_for_log($complaint, $offset);
	is($hooked->rows, '', "$what ends the connection, with nothing replayed");
	$primary->finish_commits;
	$hooked->wait_until('TABLE t', 'unconfirmed');
}

{
	my $relay = Headway::Relay->new($primary, alter => sub { $_[0] =~ /^H/ ? pack('aN', 'H', 99) . 'future' : $_[0] });
	$hooked->set(primary_conninfo => $relay->connstr . ' application_name=hooked');
	$hooked->wait_for_log(qr/not using early send: the primary speaks version 99/);
	$primary->query("TRUNCATE t; INSERT INTO t VALUES ('stock protocol')");
	$hooked->wait_until('TABLE t', 'stock protocol');
	is($primary->counter('wal_senders', 'early_bytes'), 0, 'another version falls back to the stock protocol');
}

$primary->stop;
$primary->use_stock(1);
$primary->start;
my $services = PostgreSQL::Test::Utils::tempdir() . '/services';
append_to_file($services, "[primary]\noptions=-c log_replication_commands=off\n" . $primary->connstr =~ tr/ /\n/r . "\n");
$hooked->stop;
$hooked->configure(primary_conninfo => 'service=primary application_name=hooked');
my $offset = -s $primary->logfile;
{
	local $ENV{PGSERVICEFILE} = $services;
	$hooked->start;
}
$primary->query("TRUNCATE t; INSERT INTO t VALUES ('stock primary')");
$hooked->wait_until('TABLE t', 'stock primary');
like($hooked->query("SELECT active, detail FROM headway.status WHERE feature = 'early_send'"),
	qr/^f\|.*does not offer early send/, 'a hooked standby follows a stock primary, and says what is missing');
unlike(slurp_file($primary->logfile, $offset), qr/received replication command/, "it passes on its service's options");

done_testing();
