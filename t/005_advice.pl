# Each piece of advice appears, with an estimate, for a workload that calls for it.
# Otherwise the advice says why not, and it has no statement that weakens a
# guarantee.  That holds for the script on a stock server, and for headway.advise().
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
	my ($node, $setting, $query) = @_;
	$query //= $node->install_path ? $script : 'SELECT * FROM headway.advise()';
	return join "\n", grep { /^(pg_headway\.)?$setting\|/ } split /\n/,
	  $node->query("SET ROLE pg_monitor; $query");
}

# Waits for a verdict, which has a statement only if the setting helps or hurts.
sub says
{
	my ($node, $setting, $effect, $evidence) = @_;
	my $statement = $effect =~ /helps|hurts/ ? 'ALTER SYSTEM .*' : '';
	my $expected = qr/\A[^|]+\|$effect\|[^|]*$evidence[^|]*\|$statement\z/;
	my $row;
	eval { wait_for('the verdict', sub { ($row = advice($node, $setting)) =~ $expected }) } or diag $@;
	like($row, $expected, "$setting: $effect, $evidence");
	return $row;
}

# A hooked server also takes the advice, which must then go away.
sub advises
{
	my ($node, $setting, @verdict) = @_;
	my $row = says($node, $setting, @verdict);
	return if $node->install_path;

	command_ok([ qw(psql -X -d), $node->connstr('postgres'), '-c', (split /\|/, $row)[-1] ], 'psql -c runs its statement');
	$node->set;
	is(advice($node, $setting), '', 'which settles that');
	forget_advice($node);
	return;
}

sub take_all_advice
{
	my ($node) = @_;
	$node->query('SELECT statement FROM headway.advise() \gexec');
	$node->set;
	return;
}

sub forget_advice
{
	my ($node) = @_;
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

sub advice_on_installing
{
	my ($node, %options) = @_;
	like($node->query("CREATE ROLE stranger; SET ROLE stranger; $script"),
		qr/\Arole\|needed\|.*member of pg_monitor\.\|\z/, 'a role that sees no statistics is told only that');
	is(advice($node, 'reload'), '', 'an idle server has nothing to reload');
	return is(advice($node, 'shared_preload_libraries'), '', 'and nothing to install') unless $options{stock};

	like($node->query($script), qr/\Ashared_preload_libraries\|needed\|.*First install it.*core_hooks\.patch/, 'installing comes first');
	$node->set('pg_headway.early_send' => 'on', 'pg_headway.apply_workers' => 'junk');
	says($node, 'early_send', 'no gain', 'No synchronous standby');

	my $unloaded = Headway::Node->new('unloaded', preload => 0);
	$unloaded->init;
	$unloaded->start;
	like(advice($unloaded, 'shared_preload_libraries', $script), qr/nothing yet\. Add pg_headway/, 'a hooked server only needs to load it');
	$unloaded->stop;
	return;
}

sub advice_on_early_send
{
	my ($primary, $standby) = @_;
	$primary->query('CREATE TABLE commits ()');
	my $commits = $primary->in_background('DO $$BEGIN LOOP INSERT INTO commits DEFAULT VALUES; COMMIT; END LOOP; END$$');
	says($primary, 'early_send', 'no gain', 'would save only the');
	$standby->set_disk(sync_ms => 10);
	says($primary, 'early_send', 'no gain', 'spends \d% of its wait');
	$primary->set_disk(sync_ms => 10);
	advises($primary, 'early_send', 'helps', $standby->name . '\. .* save up to (9|1\d)\.\d+ ms, or (4\d|50)%');
	$primary->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'DO %'");
	$commits->finish;

	# Between commits, only the standby's times can be seen.
	like(wait_for('advice', sub { $primary->query('INSERT INTO commits DEFAULT VALUES'); advice($primary, 'early_send') =~ /\|helps\|(.*)/ && $1 }),
		qr/stands in for this one's\. Early send would save up to/, 'a server with few commits gets the advice too');
	$_->set_disk for $primary, $standby;
	return;
}

sub advice_on_standbys
{
	my ($primary, %options) = @_;
	my ($first, $second) =
	  map { $primary->new_standby($primary->name . "_$_", %options) } qw(first second);
	$first->start;
	$primary->wait_for_catchup($first);
	says($primary, $_, 'no gain', 'synchronous standby') for qw(early_send hold_async_senders);
	says($first, $_, 'no gain', 'Ask on the primary') for qw(torn_page_protection apply_workers);

	my $archiver = IPC::Run::start(
		[ qw(pg_receivewal --synchronous -d), $primary->connstr . ' application_name=pg_receivewal', '-D', PostgreSQL::Test::Utils::tempdir ]);
	$primary->set(synchronous_standby_names => 'pg_receivewal');
	$primary->query('CREATE TABLE archived ()');
	says($primary, 'early_send', 'no gain', 'No synchronous standby');
	$archiver->kill_kill;

	$primary->set(synchronous_standby_names => $first->name);
	advice_on_early_send($primary, $first);
	says($primary, 'hold_async_senders', 'no gain', 'No asynchronous client');
	$second->start;
	advises($primary, 'hold_async_senders', 'helps', $second->name);
	$primary->set(synchronous_commit => 'local');
	says($primary, 'hold_async_senders', 'conditional', 'would then reach no other server');
	says($primary, 'early_send', 'no gain', 'wait for no standby');
	$primary->set(synchronous_commit => 'on');

	if (!$options{stock})
	{
		$primary->set('pg_headway.hold_async_senders' => 'on');
		$first->stop;
		$primary->query('SET synchronous_commit = local; CREATE TABLE withheld ()');
		$primary->wait_for_log(qr/withholding WAL from "hooked_second"/);
		take_all_advice($primary);
		is($primary->query('SHOW pg_headway.hold_async_senders'), 'on', 'all of the advice leaves the hold on while the quorum is down');
		forget_advice($primary);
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
	my ($node, %options) = @_;
	my $setting = 'torn_page_protection';
	$node->query(
		"SELECT pg_stat_reset_shared('wal');
		CREATE TABLE wide AS SELECT i, repeat('x', 1500) FROM generate_series(1, 7500) i;
		CHECKPOINT; SELECT pg_stat_force_next_flush()");
	says($node, $setting, 'no gain', 'too little to save');
	$node->query('CHECKPOINT; DELETE FROM wide WHERE i % 5 = 0; CHECKPOINT; DELETE FROM wide WHERE i % 5 = 1');
	advises($node, 'wal_compression', 'helps', 'would leave about [45]\d% of the WAL');
	says($node, $setting, 'no gain', 'wal_compression would save most');
	$node->query("SELECT pg_stat_reset_shared('wal'); CHECKPOINT; DELETE FROM wide");
	advises($node, $setting, 'helps', '\d+ full-page images .* would leave about \d% of the WAL');
	like(advice($node, $setting, $script =~ s/now\(\)/now() + interval '1 day'/r),
		qr/\|no gain\|.*next to nothing/, 'the same images in a whole day are not worth it');

	$node->set(full_page_writes => 'off');
	says($node, $setting, 'hurts', 'power cut');
	$node->set(full_page_writes => 'on');
	if (!$options{stock})
	{
		$node->set("pg_headway.$setting" => 'off');
		advises($node, $setting, 'hurts', 'power cut');
		$node->set("pg_headway.$setting" => 'full_pages', 'pg_headway.allow_unprotected_standbys' => 'on');
		says($node, $setting, 'conditional', 'allow_unprotected_standbys');
		$node->set('pg_headway.allow_unprotected_standbys' => 'off');
	}

	$node->configure(archive_mode => 'on', archive_command => 'true');
	$node->restart;
	says($node, $setting, 'conditional', 'replays the archive would not be protected');
	says($node, 'wal_compression', 'helps', 'Compressing');
	return;
}

sub advice_on_batches
{
	my ($node) = @_;
	my $setting = 'batch_decoded_output';
	says($node, $setting, 'no gain', 'No logical walsender');
	my $client = Headway::Decoding::Client->new($node, slot => 'slot', plugin => 'test_decoding');
	$client->walsender;
	says($node, $setting, 'no gain', 'too few messages');

	$node->query("SELECT pg_create_logical_replication_slot('backlog', 'test_decoding')");
	$client->signal('STOP');
	$node->query('SET synchronous_commit = off;
		DO $$BEGIN FOR i IN 1..50000 LOOP INSERT INTO wide VALUES (i); COMMIT; END LOOP; END$$');
	says($node, $setting, 'no gain', 'wait for a client');
	$client->signal('CONT');
	$client->wait_to_receive(qr/:50000 /);

	# Each attempt decodes the backlog anew.
	my $row = wait_for(
		'a busy walsender',
		sub {
			my $reader = Headway::Decoding::Client->new($node, slot => 'backlog', plugin => 'test_decoding', copy => 1);
			my $verdict;
			wait_for('its verdict',
				sub { ($verdict = advice($node, $setting)) =~ /\|helps\|/ || $reader->received =~ /:50000 / });
			$reader->stop;
			return $verdict =~ /\|helps\|/ && $verdict;
		});
	like($row, qr/walsenders of backlog_copy, slot .* up to 1\.8 times as fast\.\|ALTER SYSTEM SET pg_headway\.$setting = 'on'/, "$setting helps");
	$client->stop;
	$node->query("SELECT pg_drop_replication_slot('backlog')");
	return;
}

sub advice_on_decoding
{
	my ($node) = @_;
	my $decode = "SELECT count(*) FROM pg_logical_slot_get_changes('slot', NULL, NULL)";
	says($node, 'lazy_snapshots', 'no gain', 'no logical slot');
	$node->query(
		"SELECT pg_create_logical_replication_slot('slot', 'test_decoding');
		INSERT INTO wide SELECT i, repeat('x', 1500) FROM generate_series(1, 12000) i; $decode");
	says($node, 'lazy_snapshots', 'no gain', 'streamed (1[7-9]|2\d) MB .* Little of that');

	$node->query("SELECT pg_stat_reset_replication_slot('slot')");
	my $session = $node->background_psql('postgres');
	$session->query_safe('BEGIN; INSERT INTO wide VALUES (0)');
	$node->query('SET synchronous_commit = off;' . 'CREATE TABLE storm (); DROP TABLE storm;' x 1600);
	$session->query_safe('COMMIT');
	$session->quit;
	says($node, 'lazy_snapshots', 'no gain', 'streamed 0 bytes');
	$node->query($decode);
	advises($node, 'lazy_snapshots', 'helps', 'avoid up to \d\d MB');

	advice_on_batches($node);

	my $setting = 'skip_unpublished_changes';
	says($node, $setting, 'no gain', 'no slot of pgoutput');
	$node->query(
		"CREATE PUBLICATION listed FOR ALL TABLES; SELECT pg_create_logical_replication_slot('listed', 'pgoutput');
		INSERT INTO wide SELECT i, repeat('x', 1500) FROM generate_series(1, 12000) i;
		SELECT count(*) FROM pg_logical_slot_get_binary_changes('listed', NULL, NULL, 'proto_version', '1', 'publication_names', 'listed')");
	says($node, $setting, 'no gain', '\d\d MB, and 0% .* little to skip');
	$node->query('DROP PUBLICATION listed');
	advises($node, $setting, 'helps', 'Decoding for listed .* 100% .* avoid about \d\d MB');
	$node->query("SELECT pg_drop_replication_slot('listed')");
	return;
}

sub advice_on_apply
{
	my ($publisher, %options) = @_;
	my $setting = 'apply_workers';
	my $subscriber = new_primary($publisher->name . '_subscriber', %options);
	says($subscriber, $setting, 'no gain', 'No subscription');
	$_->query('CREATE TABLE busy (id int)') for $publisher, $subscriber;
	$publisher->query('CREATE PUBLICATION two FOR TABLE busy');
	$subscriber->subscribe($publisher, 'two', name => 'two', with => 'synchronous_commit = local, streaming = parallel');

	# A streamed transaction leaves a parallel apply worker behind, with nothing to do.
	$publisher->query('INSERT INTO busy SELECT generate_series(1, 5000)');
	$subscriber->wait_until('SELECT count(*) = 5000 FROM busy');
	says($subscriber, $setting, 'no gain', 'two in database postgres waits for input 100%');

	my $lock = $subscriber->background_psql('postgres');
	$_->query('CREATE TABLE copied (id int)') for $publisher, $subscriber;
	$publisher->query('ALTER PUBLICATION two ADD TABLE copied');
	$lock->query_safe('BEGIN; LOCK copied IN SHARE MODE');
	$subscriber->query('ALTER SUBSCRIPTION two REFRESH PUBLICATION');
	says($subscriber, $setting, 'helps', 'is copying tables');
	$lock->query_safe('COMMIT');
	$subscriber->wait_for_subscription_sync;

	$lock->query_safe('BEGIN; LOCK busy');
	$publisher->query('SET synchronous_commit = off;
		DO $$BEGIN FOR i IN 1..20000 LOOP INSERT INTO busy VALUES (i); COMMIT; END LOOP; END$$');
	says($subscriber, $setting, 'no gain', 'waits for a lock');
	$subscriber->set_disk(sync_ms => 20);
	$lock->quit;
	says($subscriber, $setting, 'helps', 'backlog: .* flushes (9\d|100)%.* roughly \d\d\.\d times');
	says($subscriber, 'max_worker_processes', 'helps', 'needs 8 worker slots');
	$subscriber->query("SELECT pg_create_physical_replication_slot('standby')");
	says($subscriber, 'max_worker_processes', 'conditional', 'on each standby first');

	# This backlog is one of computing: each row takes some milliseconds.
	$subscriber->set_disk(sync_ms => 1);
	$subscriber->query(
		"ALTER SUBSCRIPTION two SET (synchronous_commit = off);
		ALTER TABLE busy ADD CHECK (md5(repeat('x', 3000000 + id)) <> '') NOT VALID");
	says($subscriber, $setting, 'helps', 'backlog: .* computes (9\d|100)%.* roughly 1\.\d times');
	$subscriber->configure(track_commit_timestamp => 'on');
	$subscriber->restart;
	says($subscriber, $setting, 'unknown', 'track_commit_timestamp');

	$subscriber->query("ALTER SUBSCRIPTION two CONNECTION '" . $publisher->connstr . " dbname=absent'");
	says($subscriber, $setting, 'unknown', 'no apply worker that is connected');
	$subscriber->query('ALTER DATABASE postgres SET pg_headway.apply_workers = 0');
	says($subscriber, $setting, 'no gain', 'its own setting');
	$subscriber->stop;
	return;
}

for my $kind (qw(stock hooked))
{
	my %options = (stock => $kind eq 'stock', disk => {});
	my $primary = new_primary($kind, %options);
	subtest "$kind: installing" => \&advice_on_installing, $primary, %options;
	subtest "$kind: standbys" => \&advice_on_standbys, $primary, %options;
	subtest "$kind: images" => \&advice_on_images, $primary, %options;
	subtest "$kind: decoding" => \&advice_on_decoding, $primary;
	subtest "$kind: apply" => \&advice_on_apply, $primary, %options;
	$primary->stop;
}

done_testing();
