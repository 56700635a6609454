# A former primary keeps marks on index entries that its standby never got.  With
# no image to wipe them, replay must not leave a live row under such a mark.
use strict;
use warnings FATAL => 'all';

use Headway::DoubleWriter;
use Headway::Rewind;
use Test::More;

my $primary = Headway::DoubleWriter->launch('first', wal_keep_size => '1GB', autovacuum => 'off');
my $standby = $primary->new_standby('second');
$standby->start;

sub count_by_index
{
	my ($node, $table) = @_;
	return $node->query("SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(note) FROM $table WHERE key = 1");
}

# Leaves a posting list of two dead rows marked on the primary, with a free place between them, and stops that.
sub mark_and_stop
{
	my ($table) = @_;
	$primary->query(
		"CREATE TABLE $table (key int, note text DEFAULT ''); INSERT INTO $table VALUES (1), (2), (1), (3);
		DELETE FROM $table WHERE key = 2; VACUUM $table; CREATE INDEX ON $table (key); DELETE FROM $table WHERE key = 1; CHECKPOINT");
	count_by_index($primary, $table);
	$primary->wait_for_catchup($standby);
	$primary->stop;
	return;
}

# The new primary fills that place.  The old one replays this, and takes over again.
sub switch_back
{
	my ($table) = @_;
	is($standby->query("CHECKPOINT; INSERT INTO $table VALUES (1) RETURNING ctid"), '(0,2)', 'a new row lies within the posting list');
	follow($primary, $standby);
	$primary->start;
	$standby->wait_for_catchup($primary);
	$standby->stop;
	$primary->promote;
	return count_by_index($primary, $table);
}

mark_and_stop('restarted');
$standby->stop;
unlink $standby->data_dir . '/standby.signal' or die $!;
$standby->start;
is(switch_back('restarted'), 1, 'the index finds it after a switchover on one timeline');

follow($standby, $primary);
$standby->start;
mark_and_stop('promoted');
$standby->promote;
$primary->use_stock(1);
is(switch_back('promoted'), 1, 'and after a promotion, though stock binaries have replayed it');

done_testing();
