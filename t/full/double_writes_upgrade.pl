# What each earlier release left in a crash is repaired from: its log and marker on
# a primary and a standby, and the note that a standby of 0.1.0 made of a file copy.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Releases;
use PostgreSQL::Test::Utils;
use Test::More;

for my $release (releases())
{
	my %build = (install_path => release_prefix($release), preload => 1, disk => { power_cuts => 1 });
	my $suffix = $release =~ tr/.//dr;
	my $primary = Headway::DoubleWriter->new("primary_$suffix", %build);
	$primary->init(allows_streaming => 1);
	$primary->configure(
		'pg_headway.torn_page_protection' => 'double_writes',
		'pg_headway.double_write_log_size' => '8MB',
		allow_in_place_tablespaces => 'on',
		wal_keep_size => '1GB');
	$primary->start;
	$primary->query(
		"CREATE EXTENSION pg_headway; CREATE EXTENSION pg_buffercache; CREATE TABLESPACE far LOCATION '';
		CREATE TABLE t AS SELECT generate_series(1, 1000) AS i; CREATE INDEX dropped ON t USING brin (i) WITH (pages_per_range = 1);
		CREATE DATABASE origin");
	$primary->safe_psql('origin', 'CREATE TABLE notes TABLESPACE far AS SELECT 1 AS note');
	my $standby = $primary->new_standby("standby_$suffix", %build);
	$standby->start;

	$primary->query('CREATE DATABASE copy TEMPLATE origin STRATEGY file_copy');
	$primary->safe_psql('copy', 'INSERT INTO notes VALUES (100)');
	$primary->safe_psql('origin', 'INSERT INTO notes VALUES (2)');
	$primary->query("UPDATE t SET i = -i; SELECT brin_summarize_new_values('dropped'); DROP INDEX dropped");
	$primary->wait_for_catchup($standby);
	my $expected = $primary->contents('t');
	my $heap = $primary->query("SELECT pg_relation_filepath('t')");
	$_->write_out for $primary, $standby;
	$_->crash_and_tear($_->data_dir . "/$heap") for $standby, $primary;
	ok(-e $standby->state_file('database_copied'), 'the standby has a note of the copy') if $release eq '0.1.0';

	for my $node ($primary, $standby)
	{
		$node->use_stock(0);
		rmdir $node->guard;
		command_checks_all([ 'pg_headway_check', $node->data_dir ], 1, [qr{NOT safe.*pg_wal/pg_headway}s], [], 'pg_headway_check knows the old place');
		$node->start;
		is_deeply([ glob $node->state_file('double_write*') ], [], 'the old log is gone');
		ok(-e $node->marker && -d $node->guard, 'and a new one is in use');
		cmp_ok($node->double_writes('pages_restored'), '>', 0, 'the ' . $node->name . ' restores pages');
		$primary->wait_for_catchup($standby) if $node == $standby;
		is($node->contents('t'), $expected, 'and has the rows');
		is($node->safe_psql('copy', 'SELECT array(TABLE notes)'), '{1,100}', 'also those of the copied database');
	}
}

# The last checkpoint still has images, so only the old log shows that later WAL lacks them.
{
	my $node = Headway::DoubleWriter->new('no_room', install_path => release_prefix('0.2.0'), preload => 1, disk => { power_cuts => 1 });
	$node->init(allows_streaming => 1);
	$node->configure('pg_headway.double_write_log_size' => '8MB');
	$node->start;
	$node->set('pg_headway.torn_page_protection' => 'double_writes');
	$node->wait_for_log('double writes have started');
	$node->query('CREATE TABLE t AS SELECT generate_series(1, 1000) AS i');
	$node->crash_and_tear;
	$node->use_stock(0);
	$node->inject_fault(path => 'pg_serial/*write_log.tmp', on => 'write', action => 'ENOSPC');
	for my $try (qw(first second))
	{
		my $offset = -s $node->logfile;
		$node->start_in_background->finish;
		$node->wait_for_log(qr/Replay waits for them|ready to accept/, $offset);
		ok(!$node->log_contains('ready to accept', $offset), "the $try start without room for the new log waits");
		system_or_bail(qw(pg_ctl stop -m immediate -D), $node->data_dir);
	}
	$node->clear_faults;
	$node->start;
	is($node->query('SELECT count(*) FROM t'), 1000, 'with room, it has the rows');
	is_deeply([ glob $node->state_file('double_write*') ], [], 'and nothing of the old log');
}

done_testing();
