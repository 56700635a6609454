# A crash can leave two servers with different marks on a page, though their WAL is
# the same.  With no image to even that out, replay must still give the right rows.
use strict;
use warnings FATAL => 'all';

use File::Copy;
use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

subtest 'a backup has a dead mark that repair has wiped' => sub {
	my $primary = Headway::DoubleWriter->launch('primary', wal_keep_size => '1GB');
	my $by_index = 'SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(note) FROM t WHERE key = 1';

	# A posting list of two dead rows, with two free places between them.
	$primary->query(
		"CREATE TABLE t (key int, note text DEFAULT ''); INSERT INTO t VALUES (1), (2), (2), (1), (3);
		DELETE FROM t WHERE key = 2; VACUUM t; CREATE INDEX ON t (key); DELETE FROM t WHERE key = 1; $by_index");
	$primary->backup('backup');
	$primary->query('CHECKPOINT; INSERT INTO t VALUES (4)');
	$primary->write_out;
	$primary->power_cut(loss => 0);
	$primary->start;
	$primary->restart;
	is($primary->query('INSERT INTO t VALUES (1) RETURNING ctid'), '(0,3)', 'a new row lies within the posting list');
	$primary->stop;

	my $restored = Headway::Node->new('restored', stock => 1);
	$restored->init_from_backup($primary, 'backup');
	$restored->use_stock(1);
	copy($_, $restored->data_dir . '/pg_wal') or die $! for grep { -f } glob $primary->data_dir . '/pg_wal/0*';
	$restored->start;
	is($restored->query($by_index), 1, 'the index finds it after stock binaries have restored the backup');
	$restored->stop;
};

subtest 'a page is all-visible by a record that was lost' => sub {
	my $first = Headway::DoubleWriter->launch(
		'first',
		init => { no_data_checksums => 1 },
		wal_log_hints => 'off',
		wal_keep_size => '1GB',
		shared_buffers => '32MB');
	my $second = $first->new_standby('second');
	$second->start;
	my @tables = qw(deleted updated inserted copied);

	$first->query("CREATE TABLE $_ AS SELECT 1 AS n; SELECT * FROM $_") for @tables;
	$first->query('CHECKPOINT');
	kill 'STOP', $first->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
	$first->query(
		"VACUUM $_; SELECT pg_buffercache_evict(bufferid) FROM pg_buffercache
		WHERE relfilenode = pg_relation_filenode('$_') AND relforknumber = 0") for @tables;
	$first->power_cut(loss => 0);
	$first->start;
	$first->wait_for_catchup($second);
	$first->stop;

	$second->promote;
	$second->query(
		"CHECKPOINT; DELETE FROM deleted; UPDATE updated SET n = 2;
		BEGIN; INSERT INTO inserted VALUES (2); COPY copied FROM STDIN;\n2\n\\.\nROLLBACK");
	follow($first, $second);
	$first->start;
	$second->wait_for_catchup($first);
	$second->stop;
	$first->promote;
	is($first->query('SELECT * FROM deleted'), '', 'after a switchover and back, a deleted row is gone');
	is($first->query('SELECT * FROM updated'), 2, 'an updated row is there once');
	is($first->query("SELECT * FROM $_"), 1, "a row that was $_ and rolled back is gone") for qw(inserted copied);
};

my $run = 0;
for my $case (
	[ 'an all-visible flag in a copy', 'COMMIT', 0 ],
	[ 'an all-visible flag after a copy that is then trimmed', 'COMMIT', 1 ],
	[ 'a hint that a prepared transaction was rolled back', 'ROLLBACK', 0 ])
{
	my ($mark, $end, $trimmed) = @$case;
	my $commits = $end eq 'COMMIT';

	$run++;
	subtest "a standby writes $mark" => sub {
		my $primary = Headway::DoubleWriter->launch(
			"marker_$run",
			init => { no_data_checksums => 1 },
			wal_log_hints => 'off',
			max_prepared_transactions => 1,
			bgwriter_lru_maxpages => 0,
			shared_buffers => '32MB',
			'pg_headway.double_write_log_size' => '1MB',
			'pg_headway.double_write_compression' => 'off');
		$primary->query(
			'CREATE TABLE t AS SELECT 1 AS n; VACUUM t;
			CREATE TABLE filler WITH (fillfactor = 90) AS SELECT generate_series(1, 50000) AS n');
		my $standby = $primary->new_standby("stopped_$run");
		$standby->start;
		$primary->wait_until('SHOW full_page_writes', 'off');
		$standby->restartpoint_after($primary);

		my $write_out = sub {
			$primary->wait_for_catchup($standby);
			$standby->query(
				"SELECT pg_buffercache_evict(bufferid) FROM pg_buffercache
				WHERE relfilenode = pg_relation_filenode('$_[0]') AND relforknumber = 0");
			$standby->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
		};

		# Writing the comment's page takes minRecoveryPoint past every change to a row.
		$primary->query(
			"DELETE FROM filler WHERE n % 100 = 0; BEGIN; INSERT INTO t VALUES (2); PREPARE TRANSACTION 'open';
			COMMENT ON TABLE t IS 'changed'");
		$write_out->($_) for 'pg_description', $trimmed ? 't' : ();
		$primary->query("SELECT pg_create_restore_point('open'); $end PREPARED 'open'");
		$primary->query('VACUUM t; SELECT pg_switch_wal()') if $commits;
		$primary->wait_for_catchup($standby);
		$standby->query('SELECT * FROM t');
		$write_out->('t');
		if ($trimmed)
		{
			my $trims = $standby->double_writes('log_trims');
			$write_out->('filler');
			$standby->wait_until("SELECT log_trims > $trims FROM headway.double_writes");
		}
		$standby->stop('immediate');

		$standby->configure(recovery_target_name => 'open', recovery_target_action => 'promote');
		like($standby->refusal, qr/stop point is before consistent/, 'it cannot be opened at a time when the transaction was open');
		$standby->configure(recovery_target_name => '');
		$standby->start;
		$primary->wait_for_catchup($standby);
		is($standby->query('SELECT count(*) FROM t'), $commits ? 2 : 1, 'it goes on without that target');
		$_->stop for $standby, $primary;
	};
}

subtest 'a standby writes a hint that a promotion ended a transaction' => sub {
	my $primary = Headway::DoubleWriter->launch(
		'deposed',
		init => { no_data_checksums => 1 },
		wal_log_hints => 'off',
		bgwriter_lru_maxpages => 0,
		shared_buffers => '32MB');
	$primary->query('CREATE TABLE t AS SELECT 1 AS n');
	my $heir = $primary->new_standby('heir');
	$heir->start;
	my $standby = $heir->new_standby('follower');
	$standby->start;
	$primary->wait_until('SHOW full_page_writes', 'off');

	my $session = $primary->background_psql('postgres');
	$session->query_safe('CHECKPOINT; BEGIN; INSERT INTO t VALUES (2)');
	$primary->query('CREATE TABLE before_promotion ()');
	$standby->wait_until("SELECT to_regclass('before_promotion') IS NOT NULL");
	$standby->query("SELECT pg_buffercache_evict(bufferid) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('pg_class')");
	$heir->promote;
	$session->query_safe('COMMIT');
	$session->quit;
	$heir->query('CHECKPOINT');
	$heir->wait_for_catchup($standby);
	$standby->query('SELECT * FROM t');
	$standby->query("SELECT pg_buffercache_evict(bufferid) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('t')");
	$standby->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	$standby->stop('immediate');

	$standby->configure(recovery_target_timeline => 1, primary_conninfo => '');
	like($standby->refusal, qr/does not contain minimum recovery point/, 'it cannot go back to the timeline on which that commits');
	$_->stop for $heir, $primary;
};

done_testing();
