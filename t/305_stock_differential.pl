# Seeded histories give the bytes that a stock build gives, through SQL and
# through walsenders, whatever the settings are and whenever they change.
use v5.36;
use warnings FATAL => 'all';

use Digest::MD5 qw(md5_hex);
use Headway::Decoding;
use Headway::Decoding::Client;
use Headway::Decoding::History;
use Headway::Seeds;
use Test::More;

my $histories_between_restarts = 4;
my @all_plugins = (@plugins, 'wal2json');
my @settings = map { "pg_headway.$_" } qw(lazy_snapshots batch_decoded_output skip_unpublished_changes);

my $node = decoding_node('primary');
$node->configure(shared_buffers => '64MB', max_wal_size => '256MB', client_min_messages => 'error');
$node->start;
$node->query('CREATE EXTENSION pg_headway; CREATE EXTENSION dblink; CREATE TABLE probed (value int) WITH (user_catalog_table)');

# Leaves a slot for each plugin before those histories, and returns where they end.
sub record (@seeds)
{
	$node->query(join ';', map { "SELECT pg_create_logical_replication_slot('$_', '$_')" } @all_plugins);
	for my $seed (@seeds)
	{
		my $history = Headway::Decoding::History->new(seed => $seed, unlocked => $seed % 2, wide => $seed % 5 == 0);
		$node->query($_) for $history->set_up, $history->script($node, 240, 1), $history->tear_down;
	}
	return $node->query("SELECT pg_logical_emit_message(false, 'last', '', true)");
}

sub restart_as ($stock)
{
	$node->stop;
	$node->use_stock($stock);
	$node->start;
	return;
}

sub through_sql ($way, %more)
{
	return md5_hex(map { "@$_\n" } decode($node, { %$way, %more })->@*);
}

# Runs $meanwhile again and again while the walsender is at work.
sub through_walsender ($way, $meanwhile = undef)
{
	my $client = Headway::Decoding::Client->new($node, %$way, copy => 1);
	$meanwhile->() while $meanwhile && $client->is_running;
	return md5_hex($client->finish);
}

sub toggle_a_setting ()
{
	$node->set($settings[ rand @settings ] => rand() < 0.5 ? 'on' : 'off');
	return;
}

my @seeds = seeds(4, 200);
while (my @group = splice @seeds, 0, $histories_between_restarts)
{
	my $end = record(@group);
	my @ways = map { { slot => $_, publications => 'by_schema, by_table', upto => $end } } @all_plugins;

	restart_as('stock');
	my @expected = map { [ through_sql($_), through_walsender($_) ] } @ways;
	restart_as(undef);

	for my $way (@ways)
	{
		my ($from_sql, $from_walsender) = (shift @expected)->@*;
		my $name = "seeds @group, $way->{slot}";
		$node->set(map { $_ => 'on' } @settings);
		is(through_sql($way), $from_sql, "$name: SQL");
		is(through_sql($way, memory => '64kB'), $from_sql, "$name: SQL at 64 kB");
		is(through_walsender($way), $from_walsender, "$name: a walsender");
		is(through_walsender($way, \&toggle_a_setting), $from_walsender, "$name: a walsender, with the settings toggled");
	}

	$node->set(map { $_ => 'on' } @settings);
	Headway::Decoding::Client->new($node, %$_)->finish for @ways;
	is( $node->query('SELECT count(*) FROM headway.decoding WHERE snapshots_deferred > 0 AND sends < messages_sent'),
		scalar @ways, "seeds @group: each plugin had lazy snapshots and batches");
	$node->query('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; VACUUM');
}

done_testing();
