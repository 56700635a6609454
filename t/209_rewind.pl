# pg_rewind from a live source whose WAL has no images.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Ledger;
use Headway::Rewind;
use Test::More;

my $old = Headway::DoubleWriter->launch('old', shared_buffers => '1MB', wal_keep_size => '1GB');
my $ledger = Headway::Ledger->new($old, accounts => 20_000);
my @tables = qw(ledger_accounts ledger_entries);
create_rewind_role($old);
my $new = $old->new_standby('new', disk => { power_cuts => 1 });
$new->start;

sub commit_some
{
	my ($node) = @_;
	$ledger->start($node);
	$ledger->wait_for_commits(300);
	$ledger->stop;
	return;
}

commit_some($old);
$old->query('CHECKPOINT');
commit_some($old);
$old->wait_for_catchup($new);

# No restartpoint or checkpoint of the new primary can complete for now.
$new->inject_fault(path => 'pg_serial/*writes.required', on => 'sync', action => 'stall');
$new->query('SELECT pg_promote(false)');
$new->wait_until('SELECT NOT pg_is_in_recovery()');
commit_some($old);
$old->power_cut;

my @users_files = qw(pg_headway.conf pg_logical/pg_headway.notes);
PostgreSQL::Test::Utils::append_to_file($new->data_dir . "/$_", "# a user's file\n") for @users_files;

my ($succeeded, $output) = rewind($old, $new);
ok(-e $old->data_dir . "/$_", "a user's $_ is copied") for @users_files;
like($output, qr/restored [1-9]\d* pages/, "pg_rewind's recovery of the target repairs it");
ok($succeeded, 'a source that has completed no checkpoint since its promotion is accepted');
is_deeply([ glob($old->state_file('*')), glob($old->data_dir . '/pg_serial/*'), glob($old->guard . '*') ], [], "none of pg_headway's files is copied");
$new->clear_faults;

sub rejoins
{
	my ($when, @more_tables) = @_;
	$old->settle_disk;
	is($old->refusal, '', "$when: the rewound server starts") or die 'the server is lost';
	$ledger->wait_until_settled($new);
	$new->wait_for_catchup($old);
	is($old->contents(@tables, @more_tables), $new->contents(@tables, @more_tables), "$when: it has the source's rows");
	return;
}
rejoins('right after a promotion');
is($old->page_problems, '', 'and whole pages');

# Promotes the standby, and stops the primary after it has run the statement alone.
sub fail_over
{
	my ($statement) = @_;
	($old, $new) = ($new, $old);
	$old->wait_for_catchup($new);
	$new->promote;
	$old->query($statement);
	$old->stop;
	return;
}

fail_over('DELETE FROM ledger_entries');
$new->stop;
$new->use_stock(1);
$new->start;
($succeeded, $output) = rewind($old, $new);
ok(!$succeeded, 'a source that could serve a torn page is refused, though it writes images now');
like($output, qr/preload this release of pg_headway on the source/, 'with the cure');
$new->stop;
$new->use_stock(0);

# A read neither waits for a write of its page, nor sees an older version.
{
	# With room for every buffer, the page is written only when it is told to.
	$new->configure(shared_buffers => '32MB', bgwriter_lru_maxpages => 0);
	$new->start;
	$new->query('CREATE TABLE note AS SELECT 1 AS id, text \'first\' AS body; CHECKPOINT');
	my $path = $new->query("SELECT pg_relation_filepath('note')");
	my $page_has = "SET pg_headway.serves_whole_pages = on; SELECT position('TEXT' IN pg_read_binary_file('$path', 0, 8192)) > 0";
	$new->query("UPDATE note SET body = 'second'");
	is($new->query($page_has =~ s/TEXT/second/r), 't', 'a page is served from its buffer');
	is($new->query($page_has =~ s/TEXT/second/r =~ s/= on/= off/r), 'f', 'only to a session that asks');
	$new->inject_fault(path => $path, on => 'write', action => 'stall');
	$new->query("SELECT pg_buffercache_evict_relation('note')");
	$new->wait_for_fault;
	is($new->query($page_has =~ s/TEXT/second/r), 't', 'and from staging while it is being written');
	$new->clear_faults;
	$new->configure(shared_buffers => '1MB', bgwriter_lru_maxpages => 100);
	$new->restart;
}

$ledger->start($new);
$ledger->wait_for_commits(300);
($succeeded) = rewind($old, $new);
$ledger->wait_for_commits(100);
$ledger->stop;
rejoins('from a source under load', 'note');

# The source runs each statement after pg_rewind has listed its files, and before it reads the table.
for my $statement ('VACUUM queue', 'TRUNCATE queue', 'DROP TABLE queue; CREATE TABLE queue ()')
{
	$new->query(
		"DROP TABLE IF EXISTS queue; CREATE TABLE queue AS SELECT generate_series(1, 500) AS job;
		CREATE INDEX ON queue USING brin (job) WITH (pages_per_range = 1); CHECKPOINT");
	fail_over('INSERT INTO queue VALUES (-1), (-2)');
	$new->query(
		"SELECT pg_switch_wal(); INSERT INTO queue SELECT generate_series(501, 1000);
		SELECT brin_summarize_new_values('queue_job_idx'); CHECKPOINT");

	$new->query('DELETE FROM queue') if $statement =~ /VACUUM/;

	# pg_rewind copies whole files first, and the source waits for it to take them.
	$old->settle_disk;
	$old->inject_fault(path => '*', on => 'write', action => 'stall');
	my $rewind = $old->on_disk(
		sub {
			IPC::Run::start(
				[ qw(pg_rewind --no-sync --target-pgdata), $old->data_dir, '--source-server' => $new->connstr('postgres') ]);
		});
	$old->wait_for_fault;
	$new->query($statement);
	$old->clear_faults;
	ok($rewind->finish, "$statement: pg_rewind succeeds");
	$old->configure(port => $old->port);
	follow($old, $new);
	rejoins($statement, 'queue');
}

{
	$new->query('CREATE TABLE hinted AS SELECT generate_series(1, 10) i');
	$new->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	my $checkpoint = $new->in_background('CHECKPOINT');
	$new->wait_for_fault;
	my $session = $new->background_psql('postgres');
	$session->query_safe('BEGIN; DELETE FROM hinted');
	$new->clear_faults;
	$checkpoint->finish;
	($old, $new) = ($new, $old);
	$old->wait_for_catchup($new);
	$new->promote;

	# The reader sets hint bits, for which there is no WAL.
	$session->query_safe('COMMIT; SELECT count(*) FROM hinted');
	$session->quit;
	$old->stop;
	rewind($old, $new);
	rejoins('after a change during the common checkpoint', 'hinted');
}

# Returns a restartpoint of the standby that writes no more pages until its faults are cleared.
sub hold_restartpoint
{
	$new->query('CHECKPOINT');
	$new->wait_for_catchup($old);
	$old->inject_fault(path => 'pg_logical/replorigin*', on => 'write', action => 'stall');
	my $restartpoint = $old->in_background('CHECKPOINT');
	$old->wait_for_fault;
	return $restartpoint;
}

sub is_hinted
{
	my ($node, $table) = @_;
	return $node->query("SELECT t_infomask & 256 FROM heap_page_items(get_raw_page('$table', 0))");
}

# A standby is promoted for a trial, and hints pages that last changed before the common checkpoint.
$new->query('CREATE EXTENSION pageinspect');
for my $buffers (qw(dirty evicted crashed))
{
	$old->configure(shared_buffers => '32MB', bgwriter_lru_maxpages => 0);
	$old->restart;
	my $restartpoint = hold_restartpoint();

	$new->query("CREATE TABLE $buffers (i int)");
	my $session = $new->background_psql('postgres');
	$session->query_safe("BEGIN; INSERT INTO $buffers VALUES (1)");
	$new->query('CHECKPOINT; INSERT INTO hinted VALUES (0)');
	$new->wait_for_catchup($old);
	$old->promote;
	my $evict = "SELECT pg_buffercache_evict_relation('$buffers')";
	$old->query($evict) if $buffers eq 'evicted';
	$old->query("TABLE $buffers");
	if ($buffers eq 'crashed')
	{
		$old->query($evict);
		$old->stop('immediate');
	}
	$old->clear_faults;
	$restartpoint->finish;
	$old->stop unless $buffers eq 'crashed';

	$session->query_safe('COMMIT');
	$session->quit;
	rewind($old, $new);
	rejoins("after a trial promotion ($buffers)", $buffers);
}

# COPY adds many pages at a time, and leaves those that it does not need zero, with no WAL.
{
	my $load = sub { "COPY regrown (id) FROM PROGRAM 'seq $_[0]';" };
	$new->query("CREATE TABLE regrown (id int PRIMARY KEY, pad char(100) DEFAULT ''); INSERT INTO regrown VALUES (0);"
		  . $load->(12_000)
		  . 'DELETE FROM regrown WHERE id > 0; VACUUM (TRUNCATE false) regrown; CHECKPOINT');
	fail_over('VACUUM regrown;' . $load->(4500));
	$new->query($load->(12_000));
	rewind($old, $new);
	rejoins('after the target has truncated a table and grown it again', 'regrown');
}

# A standby reads the ends of transactions that the promoted one never gets, in pages from before the common checkpoint.
{
	$_->configure(max_prepared_transactions => 1) for $old, $new;
	$old->configure(shared_buffers => '32MB', bgwriter_lru_maxpages => 0);
	$_->restart for $old, $new;
	my $behind = $new->new_standby('behind');
	$behind->start;
	my @lost = qw(lost lost_long_ago prepared);
	$new->query("CREATE TABLE $_ (i int)") for @lost;
	my $restartpoint = hold_restartpoint();

	my $session = $new->background_psql('postgres');
	$session->query_safe('BEGIN; INSERT INTO lost VALUES (1); INSERT INTO lost_long_ago VALUES (1)');
	$new->query("BEGIN; INSERT INTO prepared VALUES (1); PREPARE TRANSACTION 'p'");
	$new->query('CHECKPOINT; INSERT INTO hinted VALUES (0)');
	$new->wait_for_catchup($behind);
	$behind->stop;
	$session->query_safe("COMMIT; INSERT INTO hinted VALUES (0)");
	$session->query_safe("ROLLBACK PREPARED 'p'");
	$session->quit;

	# The commit log keeps one position for 32 transactions.
	$new->query('SELECT pg_current_xact_id();' x 32);
	$new->query('CHECKPOINT; CREATE TABLE ordinary AS SELECT 1; INSERT INTO hinted VALUES (0)');
	$new->query('CHECKPOINT; INSERT INTO hinted VALUES (0)');
	$new->wait_for_catchup($old);

	# The eviction takes minRecoveryPoint past the commits, which allows their hints.
	$old->query("SELECT pg_buffercache_evict_relation('hinted'); TABLE lost; TABLE prepared; TABLE ordinary");
	ok(is_hinted($old, 'ordinary'), 'a standby hints a commit that no checkpoint parts from its page');
	$new->query('CHECKPOINT; INSERT INTO hinted VALUES (0);' x 20);
	$new->wait_for_catchup($old);
	$old->query('TABLE lost_long_ago');

	# Once the page is clean the hint stays in memory.
	$old->clear_faults;
	$restartpoint->finish;
	$old->query('CHECKPOINT; TABLE lost');
	ok(is_hinted($old, 'lost'), 'and any commit on a page that has been written');
	my $read = "SELECT md5(pg_read_binary_file(pg_relation_filepath('lost'), 0, 8192))";
	is($old->query("SET pg_headway.serves_whole_pages = on; $read"), $old->query($read), 'but does not serve that hint to pg_rewind');

	$old->stop;
	$new->stop('immediate');
	$new = $behind;
	$new->start;
	$new->promote;
	$new->query("COMMIT PREPARED 'p'; CHECKPOINT");
	rewind($old, $new);
	rejoins('after it was ahead of the promoted standby');
	is($old->contents($_), $new->contents($_), "also in $_") for @lost;
}

# pg_rewind learns from a checkpoint's record whether the WAL since its redo pointer has images.
{
	$new->protect_by('full_pages');
	$new->configure(shared_buffers => '32MB', checkpoint_timeout => '1h');
	$new->restart;
	$new->query('CREATE TABLE spread AS SELECT generate_series(1, 10000)');
	my $before = $new->query('SELECT redo_lsn FROM pg_control_checkpoint()');
	my $backup = $new->in_background("SELECT pg_backup_start('spread')");
	$new->wait_until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'CheckpointWriteDelay'");
	$new->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_backup_start%'");
	$backup->finish;
	$new->set('pg_headway.allow_unprotected_standbys' => 'on');
	$new->protect_by('double_writes');
	$new->set(checkpoint_completion_target => 0);
	$new->wait_until("SELECT redo_lsn > '$before' FROM pg_control_checkpoint()");
	is($new->query('SELECT full_page_writes FROM pg_control_checkpoint()'), 'f', 'a checkpoint during which images stop says so');
}

done_testing();
