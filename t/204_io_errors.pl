# EIO, a full disk and short writes lose nothing and hang nothing.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Wait;
use PostgreSQL::Test::Utils;
use Test::More;

my $node = Headway::DoubleWriter->launch('node', 'pg_headway.double_write_buffers' => '512kB', bgwriter_lru_maxpages => 0);
my $ledger = Headway::Ledger->new($node, accounts => 10_000);
my $heap = $node->path_of('ledger_accounts');
my $heap_pattern = $heap =~ s{.*/base}{base}r;
my $touch_every_page = 'UPDATE ledger_accounts SET balance = balance WHERE account % 20 = 0';

sub commit_some
{
	$node->query('CHECKPOINT');
	$ledger->start($node);
	$ledger->wait_for_commits(200);
	$ledger->stop;
	$node->query($touch_every_page);
	return;
}

sub nothing_is_lost
{
	my ($what) = @_;
	$node->power_cut;
	$node->start;
	is($ledger->problems($node) . $node->page_problems, '', "$what: nothing is lost");
	return;
}

for my $error (qw(EIO ENOSPC))
{
	commit_some();
	my $expected = $node->contents('ledger_accounts');
	$node->inject_fault(path => $heap_pattern, on => 'write', action => $error);
	like($node->error_of("SELECT pg_buffercache_evict_relation('ledger_accounts')"),
		qr/could not write file.*HINT/s, "$error at home: who needs to write there gets an error");
	like($node->error_of('CHECKPOINT'), qr/checkpoint request failed/, 'the checkpoint fails');
	cmp_ok($node->double_writes('pages_staged'), '>', 0, 'the pages stay staged');
	is($node->contents('ledger_accounts'), $expected, 'and are read from there');
	cmp_ok($node->double_writes('staging_hits'), '>', 0, 'as the counter shows');
	$node->clear_faults;
	is($node->error_of('CHECKPOINT'), '', 'once the disk is well, so is the server');
	nothing_is_lost("$error at home");
}

# Fills staging behind a page of the table "broken", whose file cannot be written.
sub hold_up_staging
{
	$node->query('UPDATE broken SET version = version + 1');
	$node->inject_fault(path => $node->query("SELECT pg_relation_filepath('broken')"), on => 'write', action => 'EIO');
	return $node->error_of("SELECT pg_buffercache_evict_relation('broken'); $touch_every_page; SELECT pg_buffercache_evict_relation('ledger_accounts')");
}

{
	$node->query('CREATE TABLE broken AS SELECT 0 AS version; CREATE TABLE sound AS TABLE broken; CHECKPOINT');
	my $sound = $node->query("SELECT pg_relation_filepath('sound')");
	my $evict = "SELECT pg_buffercache_evict_relation('sound')";
	$node->query("UPDATE sound SET version = 1");
	$node->inject_fault(path => $node->query("SELECT pg_relation_filepath('broken')"), on => 'write', action => 'EIO');
	$node->query("UPDATE broken SET version = 1; SELECT pg_buffercache_evict_relation('broken'); $evict");
	is(hold_up_staging(), '', 'a file that cannot be written does not stop the writes of others');
	is($node->double_writes('pages_staged'), 64, 'though staging is full');
	is($node->query("DO \$\$ BEGIN UPDATE sound SET version = 2; PERFORM pg_buffercache_evict_relation('sound'); END \$\$; TABLE sound"),
		2, 'a page that overtakes staging outdates its staged version');
	like($node->error_of("UPDATE broken SET version = 3; SELECT pg_buffercache_evict_relation('broken')"),
		qr/could not write file/, 'the write of a page of that file fails');

	$node->inject_fault(path => $sound, on => 'write', action => 'short', count => 1);
	$node->inject_fault(path => $sound, on => 'write', action => 'ENOSPC', count => 1);
	my $before = slurp_file($node->data_dir . "/$sound");
	like($node->error_of("UPDATE sound SET version = 3; $evict"), qr/No space left/, 'so does one that gets half way');
	ok(slurp_file($node->data_dir . "/$sound") eq $before, 'and leaves no torn page');

	$node->query('CREATE TABLE alone AS SELECT 0 AS version; UPDATE alone SET version = 1');
	$node->clear_faults;
	$node->query('CHECKPOINT; UPDATE alone SET version = 2');
	is($node->query('TABLE broken UNION TABLE sound'), 3, 'once the disk is well, both have their newest rows');

	my $alone = $node->path_of('alone');
	hold_up_staging();
	$node->inject_fault(path => $alone =~ s{.*/base}{base}r, on => 'sync', action => 'stall');
	my $eviction = $node->in_background("SELECT pg_buffercache_evict_relation('alone')");
	$node->wait_for_event('client backend', 'DataFileSync');
	$node->crash_and_tear($alone);
	$eviction->finish;
	$node->start;
	is($node->query('TABLE alone'), 2, 'a page that is torn while it overtakes staging is repaired');

	$node->query('CHECKPOINT');
	hold_up_staging();
	$node->query('UPDATE sound SET version = 5');
	$node->inject_fault(path => 'pg_serial/*write_log', on => 'write', action => 'ENOSPC', skip => 1);
	is($node->error_of($evict), '', 'a disk that fills before the copy of such a page is erased stops nothing');
	$node->query('UPDATE sound SET version = 6');
	nothing_is_lost('a copy was not erased');
	is($node->query('TABLE sound'), 6, 'and replay brings that copy forward');

	$node->query('CHECKPOINT');
	hold_up_staging();
	$node->query('UPDATE sound SET version = 8');
	$node->inject_fault(path => $sound, on => 'write', action => 'short', count => 1);
	$node->inject_fault(path => $sound, on => 'write', action => 'ENOSPC');
	like($node->error_of($evict), qr/ERROR: +could not write/, 'half a write that cannot be undone stops nothing') or die 'the server is down';
	is($node->error_of("$touch_every_page; SELECT pg_buffercache_evict_relation('ledger_accounts')"), '', 'other pages overtake staging after it');
	$node->crash_and_tear($node->data_dir . "/$sound");
	$node->clear_faults;
	$node->start;
	is($node->query('TABLE sound'), 8, 'and leave it its copy');

	$node->query("SET allow_in_place_tablespaces = on; CREATE TABLESPACE elsewhere LOCATION ''; CHECKPOINT");
	$node->inject_fault(path => $node->query("SELECT pg_relation_filepath('broken')"), on => 'write', action => 'EIO');
	$node->query("UPDATE broken SET version = 4; SELECT pg_buffercache_evict_relation('broken'); UPDATE sound SET version = 4");
	is($node->error_of('ALTER TABLE sound SET TABLESPACE elsewhere; CREATE UNLOGGED TABLE scratch (id serial)'), '',
		'commands that need the files of other tables work meanwhile');
	is($node->query('TABLE sound'), 4, 'and find their staged pages there');
	$node->clear_faults;
	$node->query('ALTER TABLE sound SET TABLESPACE pg_default; DROP TABLESPACE elsewhere');

	$node->configure(wal_level => 'minimal', max_wal_senders => 0, wal_skip_threshold => 0);
	$node->restart;
	my $session = $node->background_psql('postgres');
	my $evict_new = "SELECT pg_buffercache_evict_relation('without_wal')";
	$session->query_safe("BEGIN; CREATE TABLE without_wal (version int); INSERT INTO without_wal VALUES (1); $evict_new");
	hold_up_staging();
	$session->query_safe("UPDATE without_wal SET version = 2; $evict_new");
	$node->clear_faults;
	$session->query_safe('COMMIT');
	$session->quit;
	nothing_is_lost('staging was held up');
	is($node->query('TABLE without_wal'), 2, 'nor is a page that has no WAL taken back to an older copy');

	# Staging stays held up until the crash, so no batch overwrites the lone copy.
	$node->query('CHECKPOINT');
	hold_up_staging();
	$node->query('UPDATE sound SET version = 7');
	$node->inject_fault(path => 'pg_serial/*write_log', on => 'write', action => 'ENOSPC', skip => 1, count => 2);
	is($node->error_of($evict), '', 'at wal_level = minimal too, a copy that cannot be erased stops nothing');
	my $commit_without_wal = 'CREATE TABLE loaded AS SELECT 1 i';
	like($node->error_of($commit_without_wal), qr/No space left/, 'but no commit without WAL may pass it');
	is($node->error_of($commit_without_wal), '', 'until it is erased');
	nothing_is_lost('a commit erased a copy');
}

for my $fault (
	[ 'pg_serial/*write_log', 'sync', 'EIO' ],
	[ 'pg_serial/*write_log', 'close', 'EIO' ],
	[ $heap_pattern, 'sync', 'EIO' ],
	[ $heap_pattern, 'close', 'ENOSPC' ])
{
	my ($path, $on, $action) = @$fault;
	commit_some();
	$node->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	my $before = slurp_file($heap);
	my $log = $node->log_of(
		sub {
			$node->inject_fault(path => $path, on => $on, action => $action);
			$node->error_of('CHECKPOINT');
			wait_for('the server to stop', sub { !-e $node->data_dir . '/postmaster.pid' });
		});
	like($log, qr/PANIC: +could not (write|fsync|close) file/, "$action on a $on of $path is a PANIC");
	ok(slurp_file($heap) eq $before, 'no page went home ahead of its copy') if $path =~ /log/;
	nothing_is_lost("$action on a $on of $path");
}

for my $error (qw(EIO ENOSPC))
{
	commit_some();
	my $before = slurp_file($heap);
	$node->inject_fault(path => 'pg_serial/*write_log', on => 'write', action => $error);
	like($node->error_of('CHECKPOINT'), qr/checkpoint request failed/, "$error on a write of the log fails the checkpoint, as one of a table would");
	ok(slurp_file($heap) eq $before, 'no page went home ahead of its copy');
	$node->clear_faults;
	is($node->error_of('CHECKPOINT'), '', 'and the server goes on');
	nothing_is_lost("$error on a write of the log");
}

for my $on (qw(sync close))
{
	commit_some();
	$node->inject_fault(path => 'pg_serial/*writes.required', on => $on, action => 'EIO');
	like($node->error_of('CHECKPOINT'), qr/checkpoint request failed/, "EIO on a $on of the marker fails the checkpoint");
	nothing_is_lost("EIO on a $on of the marker");
}

{
	my $each_table = q{DO $$ BEGIN FOR i IN 1..100 LOOP EXECUTE format('STATEMENT', i); END LOOP; END $$;};
	$node->configure(wal_skip_threshold => '2MB');
	$node->reload;
	$node->query(($each_table =~ s/STATEMENT/CREATE TABLE many_%s AS SELECT gen_random_uuid() a FROM generate_series(1, 900)/r) . 'CHECKPOINT');
	$node->configure('pg_headway.double_write_log_size' => '1MB');
	$node->restart;
	$node->inject_fault(path => $node->query("SELECT pg_relation_filepath('many_1')"), on => 'sync', action => 'EIO');
	my $offset = -s $node->logfile;
	$node->error_of((($each_table =~ s/STATEMENT/UPDATE many_%s SET a = gen_random_uuid()/r) . 'SELECT FROM pg_buffercache_evict_all();') x 2);
	ok($node->wait_for_log(qr/PANIC: +could not fsync file "base/, $offset), 'a trim of many files hears of the failure of one');
	$node->configure('pg_headway.double_write_log_size' => 0);
	nothing_is_lost('EIO in a trim');
}

for my $path ('pg_serial/*write_log', $heap_pattern)
{
	commit_some();
	$node->inject_fault(path => $path, on => 'write', action => 'short', count => 5);
	$node->write_out;
	cmp_ok($node->faults_fired, '>', 0, "writes to $path were short");
	nothing_is_lost("short writes to $path");
}

# Gives the page of "halved" its copy, and has its next write fail half way.
sub write_half
{
	my ($writer) = @_;
	my $path = $node->query("SELECT pg_relation_filepath('halved')");
	my $insert = sub {
		$node->query('INSERT INTO halved VALUES (1)');
		$node->wait_for_catchup($writer) if $writer != $node;
	};
	$insert->();
	$writer->write_out;
	$insert->();
	$writer->inject_fault(path => $path, on => 'write', action => $_, count => 1) for qw(short ENOSPC);
	like($writer->error_of("SELECT pg_buffercache_evict_relation('halved')"), qr/No space left/, 'a write past the log fails half way');
	return;
}

{
	my $fill_log = "UPDATE filler SET a = gen_random_uuid(); SELECT pg_buffercache_evict_relation('filler')";
	$node->configure('pg_headway.double_write_log_size' => '1MB', wal_level => 'replica', max_wal_senders => 4, shared_buffers => '32MB');
	$node->restart;
	$node->query('CREATE TABLE halved AS SELECT 1 i; CREATE TABLE filler AS SELECT gen_random_uuid() a FROM generate_series(1, 80000); CHECKPOINT');
	write_half($node);
	is($node->error_of($fill_log), '', 'other tables are written, though that fills the log');
	nothing_is_lost('a page was half written');
	is($node->query('SELECT sum(i) FROM halved'), 3, 'and that page has its rows');

	write_half($node);
	is($node->error_of("$fill_log; CHECKPOINT"), '', 'a checkpoint completes with the log full');
	my $trims = $node->double_writes('log_trims');
	$node->query($fill_log);
	cmp_ok($node->double_writes('log_trims'), '>', $trims, 'and trims resume');
	nothing_is_lost('a checkpoint followed a half-written page');

	$node->configure('pg_headway.double_write_log_size' => 0);
	$node->restart;
	my $standby = $node->new_standby('standby', disk => { power_cuts => 1 });
	$standby->start;
	$standby->restartpoint_after($node);
	write_half($standby);
	$standby->restart;
	is($standby->query('SELECT sum(i) FROM halved'), 7, 'a standby that stops with such a page repairs it');

	$node->query('CREATE TABLE stuck AS SELECT 1 i');
	$standby->restartpoint_after($node);
	$node->query('INSERT INTO stuck VALUES (2)');
	$node->wait_for_catchup($standby);
	$standby->write_out;
	$standby->crash_and_tear($standby->path_of('stuck'));
	$standby->inject_fault(path => $node->query("SELECT pg_relation_filepath('stuck')"), on => 'write', action => 'ENOSPC');
	like($standby->log_of(sub { $standby->start }), qr/WARNING: +could not repair file/, 'a standby starts though it cannot repair a page');
	$standby->power_cut;
	is($standby->refusal, '', 'and again after a power cut, when only the old log has that page') or die 'the standby is lost';
	$node->query("INSERT INTO stuck VALUES (4); $fill_log");
	$node->wait_for_catchup($standby);
	is($standby->query('SELECT sum(i) FROM stuck'), 7, 'and has that page in memory');
	$standby->restart;
	is($standby->query('SELECT sum(i) FROM stuck'), 7, 'also after another start');
	$standby->power_cut;
	$standby->clear_faults;
	$standby->start;
	$node->wait_for_catchup($standby);
	is($standby->query('SELECT sum(i) FROM stuck'), 7, 'the log has kept its copy');

	$node->query('INSERT INTO stuck VALUES (8)');
	$node->wait_for_catchup($standby);
	$standby->write_out;
	$standby->crash_and_tear($standby->path_of('stuck'));
	$standby->inject_fault(path => $node->query("SELECT pg_relation_filepath('stuck')"), on => 'write', action => 'ENOSPC');
	$standby->start;
	$standby->clear_faults;
	$standby->restartpoint_after($node);
	is($standby->double_writes('log_bytes_used'), 0, 'once the file is well, a restartpoint frees the log');
	$standby->power_cut;
	$standby->start;
	is($standby->query('SELECT sum(i) FROM stuck'), 15, 'and the page is whole');

	# Each start keeps a lone copy that was not erased, until the room for those is gone.
	$standby->configure('pg_headway.double_write_log_size' => '1MB', 'pg_headway.double_write_buffers' => '256kB',
		'pg_headway.double_write_compression' => 'off');
	$standby->restart;
	$standby->restartpoint_after($node);
	$node->query('INSERT INTO stuck VALUES (16)');
	$node->wait_for_catchup($standby);
	$standby->write_out;
	my $error = '';
	for my $round (0 .. 80)
	{
		$standby->stop('immediate', fail_ok => 1);
		$standby->clear_faults;
		$standby->inject_fault(path => $node->query("SELECT pg_relation_filepath('stuck')"), on => 'write', action => 'ENOSPC');
		$standby->start;
		$node->query('DELETE FROM filler WHERE random() < 0.01');
		$node->wait_for_catchup($standby);

		# A copy takes one write, or two where it crosses a chunk.
		$standby->inject_fault(path => 'pg_serial/*write_log', on => 'write', action => 'EIO', skip => 1 + $round % 2) if $round > 0;
		$error = $standby->error_of("SELECT pg_buffercache_evict_relation('filler')");
		last if $round > 0 && $error !~ m{Input/output error};
	}
	like($error, qr/double-write log is full/, 'a lone copy never overwrites the tail of the log');
	$standby->stop('immediate', fail_ok => 1);
	$standby->clear_faults;
	$standby->configure('pg_headway.double_write_log_size' => 0);
	$standby->start;
	is($standby->query('SELECT sum(i) FROM stuck'), 31, 'which still repairs the page');

	# An eviction before redo would keep core from ever raising minRecoveryPoint in that process.
	$standby->restartpoint_after($node);
	$node->query('DELETE FROM filler WHERE random() < 0.05');
	$node->wait_for_catchup($standby);
	$standby->write_out;
	$standby->stop('immediate');
	$standby->configure(shared_buffers => '1MB');
	$standby->inject_fault(path => $node->query("SELECT pg_relation_filepath('filler')"), on => 'write', action => 'ENOSPC', count => 129);
	my $refusal = $standby->refusal;
	like($refusal, qr/FATAL: +could not repair file/, 'a start stops if more pages cannot be written than it has buffers');
	$standby->clear_faults;
	$standby->start if $refusal ne '';
	$node->query('DROP TABLE stuck');
	my $dropped = $node->lsn('flush');
	$node->query('DROP TABLE halved');
	$node->wait_for_catchup($standby);
	my ($bound) = (run_command([ 'pg_controldata', $standby->data_dir ]))[0] =~ /Minimum recovery ending location: +(\S+)/;
	is($node->query("SELECT '$bound'::pg_lsn >= '$dropped'"), 't', 'replay raises minRecoveryPoint at a drop');
	$standby->stop;
}

# The copy for a hint is dated by WAL that a crash can lose, so it may outlast later changes of its page.
{
	my $crashed = Headway::DoubleWriter->launch('crashed', wal_log_hints => 'on', wal_writer_delay => '10s', wal_buffers => '1MB',
		shared_buffers => '32MB', bgwriter_lru_maxpages => 0, autovacuum => 'off');
	$crashed->query('CREATE TABLE hinted AS SELECT 1 i; CHECKPOINT');
	my $path = $crashed->query("SELECT pg_relation_filepath('hinted')");
	my $session = $crashed->background_psql('postgres');
	$session->query_safe("BEGIN; TABLE hinted; SELECT pg_logical_emit_message(false, '', '', true); "
		  . "SELECT pg_logical_emit_message(false, '', repeat('x', 200000)); SELECT pg_buffercache_evict_relation('hinted')");
	$crashed->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	$crashed->stop('immediate');
	$session->quit;

	$crashed->set_standby_mode;
	$crashed->inject_fault(path => $path, on => 'write', action => 'ENOSPC');
	$crashed->start;
	my $offset = -s $crashed->logfile;
	$crashed->promote;
	$crashed->wait_for_log(qr/ERROR: +could not write/, $offset);
	$crashed->query('INSERT INTO hinted VALUES (2)');
	$crashed->clear_faults;
	$crashed->inject_fault(path => 'global/pg_control', on => 'sync', action => 'stall');
	my $checkpoint = $crashed->in_background('CHECKPOINT');
	$crashed->wait_for_event('checkpointer', 'ControlFileSyncUpdate');
	$crashed->stop('immediate');
	$checkpoint->finish;
	$crashed->clear_faults;
	$crashed->start;
	is($crashed->query('SELECT sum(i) FROM hinted'), 3, 'no copy from before a resumed log takes its page back past a checkpoint');
	$crashed->stop;
}

$node->protect_by('full_pages');
$node->query('CHECKPOINT');
$node->inject_fault(path => 'pg_serial/*write_log.tmp', on => 'write', action => 'ENOSPC');
my $offset = -s $node->logfile;
$node->set('pg_headway.torn_page_protection' => 'double_writes');
$node->wait_for_log(qr/double writes could not start/, $offset);
is($node->query('SHOW full_page_writes'), 'on', 'with no room for the log, images stay on');
like($node->query("SELECT active, detail FROM headway.status WHERE feature = 'double_writes'"),
	qr/^f\|.*could not be set up/, 'and the status says so');
$node->clear_faults;
$node->inject_fault(path => 'pg_serial/*write_log.tmp', on => 'write', action => 'stall');
$node->reload;
$node->wait_for_fault;
like($node->query("SELECT active, detail FROM headway.status WHERE feature = 'double_writes'"),
	qr/^f\|.*as soon as their log has been made/, 'but reports no failure while the log is being made');
$node->clear_faults;
$node->protect_by('double_writes');
commit_some();
nothing_is_lost('a later start of the log');

done_testing();
