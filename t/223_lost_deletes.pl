# A scan marks an index entry as dead as soon as an asynchronous commit has deleted
# its row.  If a crash takes that commit back, the mark must go too.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Wait;
use Test::More;

my $node = Headway::DoubleWriter->launch('node', autovacuum => 'off', shared_buffers => '32MB');
my $by_index = 'SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(n) FROM t WHERE key = 1';

for my $log (qw(kept emptied))
{
	$node->query('DROP TABLE IF EXISTS t; CREATE TABLE t (key int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0); CHECKPOINT');
	my $session = $node->background_psql('postgres');
	$session->query_safe("$by_index; INSERT INTO t VALUES (3, 0)");
	kill 'STOP', $node->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");

	# A later change of the table's page lets the scan hint the commit there, and then mark the entry.
	$session->query_safe('SET synchronous_commit = off; DELETE FROM t WHERE key = 1');
	$session->query_safe("BEGIN; UPDATE t SET n = 1 WHERE key = 2; $by_index; $by_index; SELECT pg_buffercache_evict_relation('t_pkey')");
	$node->wait_until('SELECT pages_staged = 0 FROM headway.double_writes');
	if ($log eq 'emptied')
	{
		$node->set('pg_headway.torn_page_protection' => 'off');
		wait_for('the end of the log', sub { !-e $node->marker });
	}
	$node->power_cut(loss => 0);
	$session->{run}->kill_kill;
	$node->start;
	is($node->query($by_index), $node->query('SELECT count(*) FROM t WHERE key + 0 = 1'), "the index agrees with the table, if the log was $log");
}

done_testing();
