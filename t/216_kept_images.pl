# Only listed changes lose their images.  Other code leans on them for more than torn pages.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Test::More;

my $primary = Headway::DoubleWriter->launch('primary', init => { has_archiving => 1 }, wal_keep_size => '1GB');
$primary->query(
	"CREATE EXTENSION pg_walinspect; CREATE EXTENSION bloom;
	CREATE FUNCTION put_page(regclass, int, int) RETURNS void LANGUAGE c AS '$ENV{RIG_DIR}/page_probe';
	CREATE FUNCTION get_page(regclass, int) RETURNS int LANGUAGE c AS '$ENV{RIG_DIR}/page_probe'");
my $standby = $primary->new_standby('standby');
$standby->start;

# The relations and forks that have an image in the WAL of the statements.
sub imaged_by
{
	my ($statements) = @_;
	$primary->query('CHECKPOINT');
	my $start = $primary->lsn('insert');
	$primary->query("$statements; SELECT pg_logical_emit_message(true, '', '')");
	return $primary->query(
		"SELECT string_agg(DISTINCT pg_filenode_relation(0, relfilenode) || ':' || relforknumber, ' ')
		FROM pg_get_wal_block_info('$start', 'FFFFFFFF/FFFFFFFF', false)
		WHERE block_fpi_info IS NOT NULL AND relfilenode >= 16384");
}

{
	my %indexes = (
		bloom => 'i', brin => 'i', btree => 'i', gin => '(ARRAY[i])', gist => 'point(i, i)', hash => 'i', spgist => 'point(i, i)');
	$primary->query('CREATE TABLE t AS SELECT generate_series(1, 10) i;'
		  . join('', map { "CREATE INDEX by_$_ ON t USING $_ ($indexes{$_});" } sort keys %indexes)
		  . 'INSERT INTO t VALUES (0); VACUUM t');
	is(imaged_by('INSERT INTO t VALUES (11)'),
		'by_bloom:0 by_brin:0 by_gin:1 by_gist:0 by_hash:0 by_spgist:0 t:2',
		'tables, B-trees and GIN lose their images; other indexes and the maps keep them');

	$primary->query('DROP INDEX by_brin, by_bloom, by_spgist; DELETE FROM t WHERE i = 5');
	my $scan = 'SET enable_seqscan = off; SET enable_bitmapscan = off;';
	is(imaged_by("$scan SELECT FROM t WHERE i > 0; DROP INDEX by_btree; SELECT FROM t WHERE i = 5"),
		'by_hash:0', 'the same goes for hint bits');
}

for my $mode (qw(off double_writes))
{
	$primary->protect_by($mode);
	$primary->query("CREATE TABLE in_$mode (); CHECKPOINT; BEGIN; SELECT put_page('in_$mode', 0, 42), pg_current_xact_id(); COMMIT");
	$primary->query('INSERT INTO t VALUES (12)');
	$primary->stop('immediate');
	$primary->start;
	$primary->wait_for_catchup($standby);
	is($_->query("SELECT get_page('in_$mode', 0)"), 42, "in mode $mode, the " . $_->name . ' replays a page that generic WAL added')
	  for $primary, $standby;
}

# Long keys move each chain away, and VACUUM offers the emptied pages again.  SP-GiST
# wipes such a page without WAL, and leaves it so if its number does not suit.
{
	my $key = 'chr(33 + g % 90)';
	my $count = "SET enable_seqscan = off; SELECT count(*) FROM keys WHERE k > ''";
	$primary->query(
		"CREATE TABLE keys (k text STORAGE EXTERNAL); CREATE INDEX ON keys USING spgist (k);
		INSERT INTO keys SELECT $key || g FROM generate_series(1, 4500) g; DELETE FROM keys; VACUUM keys; CHECKPOINT");
	$primary->query($_)
	  for "INSERT INTO keys SELECT $key || repeat(md5(g::text), 230) FROM generate_series(1, 90) g",
	  'SELECT pg_current_xact_id(); VACUUM keys; VACUUM keys',
	  "INSERT INTO keys SELECT '~' || repeat(md5(g::text), 500) FROM generate_series(1, 2) g";
	$primary->write_out;
	$primary->stop('immediate');
	$primary->start;
	is($primary->query($count), 92, 'a crash after SP-GiST has wiped pages is recovered');
}

{
	$primary->query(
		'CREATE TABLE queue AS SELECT generate_series(1, 1000) job; CREATE TABLE kept (i int); VACUUM queue;
		CREATE INDEX dropped ON t USING brin (i) WITH (pages_per_range = 1)');
	$primary->backup('base');
	$primary->query(
		"CHECKPOINT; DELETE FROM queue; VACUUM queue; INSERT INTO t SELECT generate_series(1, 500);
		SELECT brin_summarize_new_values('dropped'); DROP INDEX dropped");
	$primary->query("INSERT INTO kept VALUES ($_); SELECT pg_create_restore_point('$_')") for 1, 2;
	my $segment = $primary->query('SELECT pg_walfile_name(pg_switch_wal())');
	$primary->wait_until("SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");

	my $stock = Headway::Node->new('stock', stock => 1);
	$stock->init_from_backup($primary, 'base', has_restoring => 1, standby => 0);
	for my $target (1, 2)
	{
		$stock->configure(archive_mode => 'off', recovery_target_name => $target);
		$stock->start;
		$stock->wait_until("SELECT pg_get_wal_replay_pause_state() = 'paused'");
		is($stock->query('SELECT count(*) FROM kept'), $target, "stock restores to target $target, with a clean stop between");
		$stock->stop;
	}
}

done_testing();
