# A delivered snapshot must be replayed before the change that needed it, also
# when that change is a subtransaction's.  Between equal LSNs the merge of a
# transaction's queues prefers the queue that it read last.

setup
{
	CREATE TABLE filler (id int);
	CREATE TABLE probed (value int) WITH (user_catalog_table);
	CREATE EXTENSION pg_headway;
	CREATE FUNCTION decoded(setting text) RETURNS SETOF text LANGUAGE sql AS $$
		SELECT set_config('pg_headway.lazy_snapshots', setting, false);
		SELECT data FROM pg_logical_slot_peek_changes('ties', NULL, NULL) $$;
}
setup
{
	SELECT FROM pg_create_logical_replication_slot('ties', 'catalog_probe');
}

teardown
{
	DROP TABLE IF EXISTS filler, probed, born_later;
	DROP FUNCTION decoded;
	DROP EXTENSION pg_headway;
	SELECT FROM pg_drop_replication_slot('ties');
}

session long
step begin			{ BEGIN; INSERT INTO filler VALUES (1); }
step in_subxact		{ SAVEPOINT s; INSERT INTO filler VALUES (2); }
step write			{ INSERT INTO filler VALUES (3); }
step write_new		{ INSERT INTO born_later VALUES (1); }
step write_catalog	{ INSERT INTO probed VALUES (100); }
step message		{ SELECT FROM pg_logical_emit_message(true, 'note', ''); }
step commit			{ COMMIT; }
step prepare		{ PREPARE TRANSACTION 'long'; }
step finish			{ COMMIT PREPARED 'long'; }

session other
step create			{ CREATE TABLE born_later (id int); }
step add_1			{ INSERT INTO probed VALUES (1); }
step add_10			{ INSERT INTO probed VALUES (10); }
step start_add_1	{ BEGIN; INSERT INTO probed VALUES (1); }
step end_add_1		{ COMMIT; }

session reader
step decode
{
	SELECT regexp_replace(lazy, ' \d+ (.*) after.*', ' \1') AS lazy, lazy = stock AS as_stock
	FROM ROWS FROM (decoded('on'), decoded('off')) AS way (lazy, stock);
}
step deferred		{ SELECT snapshots_deferred, snapshots_delivered FROM headway.decoding; }

# The commit has no invalidations, so the subtransaction's queue was read last.
permutation begin in_subxact add_1 write commit decode deferred

# The subtransaction's NEW_CID record comes just before its change.
permutation begin in_subxact create add_1 write_catalog write_new commit decode deferred

# With an older snapshot this change's table would not even exist.
permutation begin in_subxact create write_new commit decode deferred

# A message is queued at the LSN of the commit that follows it.
permutation begin in_subxact start_add_1 message end_add_1 add_10 write commit decode deferred
permutation begin start_add_1 in_subxact add_10 message end_add_1 write commit decode deferred

# No change needs a snapshot here, but the commit callback does.
permutation begin add_1 add_10 commit decode deferred
permutation begin add_1 prepare add_10 finish decode deferred

# Nothing is queued after a base snapshot that is new enough.
permutation add_1 begin write commit decode deferred
