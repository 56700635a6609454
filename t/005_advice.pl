# Each piece of advice appears for a workload that calls for it, and not
# otherwise: from the script on a stock server, and from headway.advise().
use strict;
use warnings FATAL => 'all';

use Headway::Decoding::Client;
use Headway::Node;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $script = slurp_file('extension/pg_headway_advise.sql');

# The rows about one setting, as a member of pg_monitor gets them.
sub advice
{
	my ($node, $setting) = @_;
	my $query = $node->install_path ? $script : 'SELECT * FROM headway.advise()';
	return join "\n", grep { /^(pg_headway\.)?$setting\|/ } split /\n/,
	  $node->query("SET ROLE pg_monitor; $query");
}

sub no_advice
{
	my ($node, $setting, $when) = @_;
	is(advice($node, $setting), '', "nothing on $setting $when");
	return;
}

# A hooked server also takes the advice, which must then go away.
sub advises
{
	my ($node, $setting, $effect, $evidence) = @_;
	my $row = wait_for("advice on $setting", sub { advice($node, $setting) });
	like($row, qr/^[^|]+\|$effect\|[^|]*$evidence/, "$setting $effect");
	return if $node->install_path;

	command_ok([ qw(psql -X -d), $node->connstr('postgres'), '-c', (split /\|/, $row)[-1] ], 'psql -c runs its statement');
	$node->query('SELECT statement FROM headway.advise() \gexec');
	ok(wait_for('the advice to go', sub { !advice($node, $setting) }),
		'and \gexec settles that');
	$node->query('ALTER SYSTEM RESET ALL');
	$node->set;
	return;
}

sub new_primary
{
	my ($name, %options) = @_;
	my $node = Headway::Node->new($name, %options);
	$node->init(allows_streaming => 'logical');
	$node->configure(autovacuum => 'off', logical_decoding_work_mem => '64kB', max_worker_processes => 6);
	$node->start;
	$node->create_extension unless $options{stock};
	return $node;
}

sub advice_on_standbys
{
	my ($primary, %options) = @_;
	my ($first, $second) =
	  map { $primary->new_standby($primary->name . "_$_", %options) } qw(first second);
	$first->start;
	$primary->wait_for_catchup($first);
	no_advice($primary, $_, 'with an asynchronous standby alone')
	  for qw(early_send hold_async_senders);

	my $archiver = IPC::Run::start(
		[ qw(pg_receivewal --synchronous -d), $primary->connstr . ' application_name=pg_receivewal', '-D', PostgreSQL::Test::Utils::tempdir ]);
	$primary->set(synchronous_standby_names => 'pg_receivewal');
	$primary->query('CREATE TABLE archived ()');
	no_advice($primary, 'early_send', 'for a synchronous pg_receivewal');
	$archiver->kill_kill;

	$primary->set(synchronous_standby_names => $first->name);
	advises($primary, 'early_send', 'helps', $first->name);
	no_advice($primary, 'hold_async_senders', 'with a synchronous standby alone');
	$second->start;
	advises($primary, 'hold_async_senders', 'helps', $second->name);

	if (!$options{stock})
	{
		$primary->set('pg_headway.hold_async_senders' => 'on');
		no_advice($primary, 'hold_async_senders', 'while the quorum is there');
		$first->stop;
		$primary->query('SET synchronous_commit = local; CREATE TABLE withheld ()');
		$primary->wait_for_log(qr/withholding WAL from "hooked_second"/);
		no_advice($primary, 'hold_async_senders', 'while the quorum is down, which is what the hold is for');
		$primary->set('pg_headway.early_send' => 'on');
		like($primary->query("SELECT detail FROM headway.status WHERE feature = '$_'"),
			qr/synchronous standbys? (is|are) connected/, "the status of $_ names the cause")
		  for qw(hold_async_senders early_send);
		$primary->set('pg_headway.early_send' => 'off');
	}
	$primary->set(synchronous_standby_names => '');
	$_->stop for $first, $second;
	return;
}

sub advice_on_images
{
	my ($node) = @_;
	my $setting = 'torn_page_protection';
	$node->query(
		"SELECT pg_stat_reset_shared('wal');
		CREATE TABLE wide AS SELECT i, repeat('x', 1500) FROM generate_series(1, 7500) i;
		CHECKPOINT; SELECT pg_stat_force_next_flush()");
	no_advice($node, $setting, 'for appends');
	$node->query('CHECKPOINT; DELETE FROM wide WHERE i % 5 = 0; CHECKPOINT; DELETE FROM wide WHERE i % 5 = 1');
	advises($node, 'wal_compression', 'helps', 'too little for double writes');
	no_advice($node, $setting, 'where compression would do');
	$node->query("SELECT pg_stat_reset_shared('wal'); CHECKPOINT; DELETE FROM wide");
	advises($node, $setting, 'helps', '\d+ full-page images');
	return if $node->install_path;

	$node->set("pg_headway.$setting" => 'off');
	advises($node, $setting, 'hurts', 'power cut');
	return;
}

sub advice_on_decoding
{
	my ($node) = @_;
	my $decode = "SELECT count(*) FROM pg_logical_slot_get_changes('slot', NULL, NULL)";
	$node->query(
		"SELECT pg_create_logical_replication_slot('slot', 'test_decoding');
		INSERT INTO wide SELECT i, repeat('x', 1500) FROM generate_series(1, 12000) i; $decode");
	$node->wait_until('SELECT spill_bytes > 16 * 2^20 FROM pg_stat_replication_slots');
	no_advice($node, 'lazy_snapshots', 'when a large transaction spills');

	$node->query("SELECT pg_stat_reset_replication_slot('slot')");
	my $session = $node->background_psql('postgres');
	$session->query_safe('BEGIN; INSERT INTO wide VALUES (0)');
	$node->query('CREATE TABLE storm (); DROP TABLE storm;' x 1600);
	$session->query_safe('COMMIT');
	$session->quit;
	no_advice($node, 'lazy_snapshots', 'for DDL that was not decoded');
	$node->query($decode);
	advises($node, 'lazy_snapshots', 'helps', 'spilled');

	my $client = Headway::Decoding::Client->new($node, slot => 'slot', plugin => 'test_decoding');
	$client->walsender;
	no_advice($node, 'batch_decoded_output', 'for a walsender with little to send');
	$node->query('SET synchronous_commit = off;
		DO $$BEGIN FOR i IN 1..10000 LOOP INSERT INTO wide VALUES (i); COMMIT; END LOOP; END$$');
	advises($node, 'batch_decoded_output', 'helps', 'walsenders of slot');
	$client->stop;
	no_advice($node, 'batch_decoded_output', 'without a walsender');

	no_advice($node, 'skip_unpublished_changes', 'for another plugin');
	$node->query(
		"CREATE PUBLICATION listed FOR TABLE wide; SELECT pg_create_logical_replication_slot('listed', 'pgoutput');
		INSERT INTO wide SELECT i, repeat('x', 1500) FROM generate_series(1, 12000) i;
		SELECT count(*) FROM pg_logical_slot_get_binary_changes('listed', NULL, NULL, 'proto_version', '1', 'publication_names', 'listed')");
	no_advice($node, 'skip_unpublished_changes', 'when all is published');
	$node->query('DROP PUBLICATION listed');
	advises($node, 'skip_unpublished_changes', 'helps', 'Decoding for listed .* 100%');
	$node->query("SELECT pg_drop_replication_slot('listed')");
	return;
}

sub advice_on_apply
{
	my ($publisher, %options) = @_;
	my $subscriber = new_primary($publisher->name . '_subscriber', %options);
	$_->query('CREATE TABLE busy (id int)') for $publisher, $subscriber;
	$publisher->query('CREATE PUBLICATION two FOR TABLE busy');
	$subscriber->subscribe($publisher, 'two', name => 'two');
	$subscriber->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'LogicalApplyMain'");
	no_advice($subscriber, 'apply_workers', 'for a subscriber that keeps up');

	my $lock = $subscriber->background_psql('postgres');
	$lock->query_safe('BEGIN; LOCK busy');
	$publisher->query('INSERT INTO busy VALUES (1)');
	like(wait_for('advice on slots', sub { advice($subscriber, 'max_worker_processes') }),
		qr/needs 8 worker slots.*max_worker_processes = '8'/, 'the slots that the advice needs are counted');
	advises($subscriber, 'apply_workers', 'helps', 'Subscription two');
	$lock->quit;
	$subscriber->stop;
	return;
}

for my $kind (qw(stock hooked))
{
	my %options = (stock => $kind eq 'stock');
	my $primary = new_primary($kind, %options);
	subtest "$kind: standbys" => \&advice_on_standbys, $primary, %options;
	subtest "$kind: images" => \&advice_on_images, $primary;
	subtest "$kind: decoding" => \&advice_on_decoding, $primary;
	subtest "$kind: apply" => \&advice_on_apply, $primary, %options;
	$primary->stop;
}

done_testing();
