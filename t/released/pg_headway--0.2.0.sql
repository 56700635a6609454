\echo Use "CREATE EXTENSION pg_headway" to load this file. \quit

CREATE FUNCTION headway.status_rows(
    OUT feature text, OUT setting text, OUT active boolean, OUT detail text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_status' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.status AS SELECT * FROM headway.status_rows();
COMMENT ON VIEW headway.status IS 'each feature''s setting, whether it is active, and why not';

CREATE FUNCTION headway.reset_stats() RETURNS void
AS 'MODULE_PATHNAME', 'headway_reset_stats' LANGUAGE C STRICT VOLATILE;
COMMENT ON FUNCTION headway.reset_stats() IS 'zeroes the counters of all views';

CREATE FUNCTION headway.advise(
    OUT setting text, OUT effect text, OUT evidence text, OUT statement text)
RETURNS SETOF record LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp
AS $advise$
-- Fails with a hint unless the module is preloaded.
SELECT FROM headway.status_rows();
-- Which of pg_headway's settings would help this server, or hurts it.
--
-- Run it on stock PostgreSQL 14 or later, as a member of pg_monitor, after a
-- typical stretch of work:  psql -x -f pg_headway_advise.sql
-- Each row has one statement, and they are in the order in which to run them.
-- It only reads statistics.  headway.advise() is built from this query.

WITH settings AS (
    SELECT coalesce(current_setting('pg_headway.early_send', true), 'off') <> 'off' AS early_send,
           coalesce(current_setting('pg_headway.hold_async_senders', true), 'off') <> 'off' AS hold,
           coalesce(current_setting('pg_headway.torn_page_protection', true), 'full_pages') AS protection,
           coalesce(current_setting('pg_headway.lazy_snapshots', true), 'off') <> 'off' AS lazy_snapshots,
           coalesce(current_setting('pg_headway.batch_decoded_output', true), 'off') <> 'off' AS batches,
           coalesce(current_setting('pg_headway.apply_workers', true), '0')::int AS apply_workers
), senders AS (
    -- pg_receivewal replays nothing, and takes no early WAL.
    SELECT application_name, sync_state, replay_lsn IS NOT NULL AS replays,
           coalesce(slot_type = 'logical', false) AS logical
    FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid
    WHERE state IN ('catchup', 'streaming') AND NOT pg_is_in_recovery()
), wal AS (
    -- The statistics count images, not their bytes.  Holes and compression
    -- shrink an image, so leave the other records about 80 bytes each.
    SELECT wal_fpi, wal_bytes,
           least(wal_fpi * current_setting('block_size')::numeric, wal_bytes - wal_records * 80) AS image_bytes
    FROM pg_stat_wal
), images AS (
    -- Compression is taken to leave a third of an image.
    SELECT wal_fpi, wal_bytes, image_bytes / wal_bytes AS share,
           CASE WHEN current_setting('wal_compression') = 'off' THEN image_bytes / (3 * wal_bytes - 2 * image_bytes)
                ELSE image_bytes / wal_bytes END AS share_if_compressed
    FROM settings, wal
    WHERE protection = 'full_pages' AND current_setting('full_page_writes')::boolean
      AND wal_fpi >= 1000 AND wal_fpi >= wal_bytes / 50000 AND image_bytes >= wal_bytes / 2
), catalog AS (
    SELECT sum(CASE WHEN relid = 'pg_class'::regclass THEN n_tup_ins + n_tup_upd + n_tup_del ELSE 0 END
               + analyze_count + autoanalyze_count) AS changes
    FROM pg_stat_all_tables
), advice (setting, effect, evidence, better_value) AS (
    SELECT 'early_send', 'helps',
           format('Commits wait for this server''s flush, and then for that of %s. Set it there too.',
                  string_agg(quote_ident(application_name), ', ' ORDER BY application_name)),
           'on'
    FROM settings, senders
    WHERE NOT early_send AND NOT logical AND replays AND sync_state IN ('sync', 'quorum')
      AND current_setting('fsync')::boolean AND current_setting('synchronous_commit') NOT IN ('off', 'local')
    HAVING count(*) > 0
  UNION ALL
    SELECT 'hold_async_senders', 'helps',
           format('%s can get WAL that the synchronous standbys lack, and so be ahead after a failover.',
                  string_agg(quote_ident(application_name), ', ' ORDER BY application_name)),
           'on'
    FROM settings, senders
    WHERE NOT hold AND sync_state = 'async'
      AND EXISTS (SELECT FROM senders WHERE NOT logical AND sync_state IN ('sync', 'quorum'))
    HAVING count(*) > 0
  UNION ALL
    SELECT 'hold_async_senders', 'hurts',
           format('No synchronous standby is connected, so %s can get no new WAL.',
                  string_agg(quote_ident(application_name), ', ' ORDER BY application_name)),
           'off'
    FROM settings, senders
    WHERE hold AND sync_state = 'async' AND current_setting('synchronous_standby_names') <> ''
      AND NOT EXISTS (SELECT FROM senders WHERE sync_state IN ('sync', 'quorum'))
    HAVING count(*) > 0
  UNION ALL
    SELECT 'torn_page_protection', 'helps',
           format('%s full-page images make up about %s%% of %s of WAL. With wal_compression on, that is about %s%%.',
                  wal_fpi, round(100 * share), pg_size_pretty(wal_bytes), round(100 * share_if_compressed)),
           'double_writes'
    FROM images
    WHERE share_if_compressed >= 0.5
  UNION ALL
    SELECT 'torn_page_protection', 'hurts',
           'Nothing mends a page that a power cut tears, unless the storage writes whole pages or none.',
           'double_writes'
    FROM settings
    WHERE protection = 'off'
  UNION ALL
    SELECT 'lazy_snapshots', 'helps',
           format('Decoding has spilled or streamed %s beside %s changes to this database''s catalog.',
                  pg_size_pretty(sum(spill_bytes + stream_bytes)), changes),
           'on'
    FROM settings, catalog, pg_stat_replication_slots JOIN pg_replication_slots USING (slot_name)
    WHERE NOT lazy_snapshots AND database = current_database() AND changes >= 1000
    GROUP BY changes
    HAVING sum(spill_bytes + stream_bytes) >= pg_size_bytes('16MB')
  UNION ALL
    SELECT 'batch_decoded_output', 'helps',
           format('The walsenders of %s send each message on its own, and have decoded %s transactions.',
                  string_agg(slot_name, ', ' ORDER BY slot_name), sum(total_txns)),
           'on'
    FROM settings, pg_stat_replication_slots JOIN pg_replication_slots USING (slot_name)
    WHERE NOT batches AND total_txns >= 10000 AND active_pid IN (SELECT pid FROM pg_stat_replication)
    HAVING count(*) > 0
  UNION ALL
    SELECT 'apply_workers', 'helps',
           format('Subscription %I reads changes %s after they were sent, if the two clocks agree.',
                  subname, last_msg_receipt_time - last_msg_send_time),
           '4'
    FROM settings, pg_stat_subscription
    WHERE apply_workers = 0 AND relid IS NULL AND last_msg_receipt_time - last_msg_send_time >= '1 s'
), worker_slots AS (
    -- Double writes have two helpers.  A subscription has its apply worker and a pool.  The
    -- launcher takes one slot, and a pool leaves those that table copies and queries need.
    SELECT 1 + 2 * (protection = 'double_writes' OR 'torn_page_protection' = ANY (advised))::int
           + (SELECT count(*) FROM pg_subscription WHERE subenabled)
             * (1 + CASE WHEN 'apply_workers' = ANY (advised) THEN 4 ELSE apply_workers END)
           + greatest(current_setting('max_sync_workers_per_subscription')::int,
                      current_setting('max_parallel_workers_per_gather')::int) AS needed
    FROM settings, (SELECT array_agg(setting) AS advised FROM advice) AS names
    WHERE advised && '{torn_page_protection,apply_workers}'
), changes (setting, effect, evidence, better_value) AS (
    SELECT 'pg_headway.' || setting, effect, evidence, better_value FROM advice
  UNION ALL
    SELECT 'wal_compression', 'helps',
           format('%s full-page images make up about %s%% of %s of WAL. Compressed, that would be about %s%%, too little for double writes.',
                  wal_fpi, round(100 * share), pg_size_pretty(wal_bytes), round(100 * share_if_compressed)),
           CASE WHEN 'lz4' = ANY (enumvals) THEN 'lz4' ELSE 'pglz' END
    FROM images, pg_settings
    WHERE name = 'wal_compression' AND share_if_compressed < 0.5
  UNION ALL
    SELECT 'max_worker_processes', 'helps',
           format('This advice needs %s worker slots. The setting takes a restart; raise it on the standbys first.', needed),
           needed::text
    FROM worker_slots
    WHERE needed > current_setting('max_worker_processes')::int
)
SELECT setting, effect, evidence, statement
FROM (
    SELECT 1, setting, effect, evidence, format('ALTER SYSTEM SET %s = %L;', setting, better_value) FROM changes
  UNION ALL
    SELECT 2, 'reload', 'helps', 'The statements above take effect with a reload.', 'SELECT pg_reload_conf();'
    WHERE EXISTS (SELECT FROM changes)
) AS steps (step, setting, effect, evidence, statement)
ORDER BY step, setting, effect, evidence;
$advise$;
COMMENT ON FUNCTION headway.advise() IS 'which setting would help this workload or hurts it';

REVOKE ALL ON FUNCTION headway.status_rows(), headway.advise(), headway.reset_stats() FROM PUBLIC;
GRANT USAGE ON SCHEMA headway TO pg_monitor;
GRANT EXECUTE ON FUNCTION headway.status_rows(), headway.advise() TO pg_monitor;
GRANT SELECT ON headway.status TO pg_monitor;

CREATE FUNCTION headway.double_writes_rows(
    OUT pages_written bigint, OUT pages_restored bigint, OUT pages_bypassed bigint,
    OUT batches bigint, OUT log_bytes bigint, OUT log_trims bigint,
    OUT staging_hits bigint, OUT staging_waits bigint,
    OUT pages_staged bigint, OUT log_bytes_used bigint, OUT stats_reset timestamptz,
    OUT images_saved bigint, OUT wal_bytes_saved bigint, OUT records_skipped bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_double_writes' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.double_writes AS SELECT * FROM headway.double_writes_rows();
COMMENT ON VIEW headway.double_writes IS 'the work of the double-write log';

REVOKE ALL ON FUNCTION headway.double_writes_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.double_writes_rows() TO pg_monitor;
GRANT SELECT ON headway.double_writes TO pg_monitor;

CREATE FUNCTION headway.wal_senders_rows(
    OUT pid integer, OUT early_bytes bigint, OUT buffer_read_bytes bigint, OUT file_read_bytes bigint,
    OUT sends_early boolean, OUT held boolean, OUT waiting_for_quorum boolean,
    OUT standby_protects_pages boolean, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_wal_senders' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.wal_senders AS SELECT * FROM headway.wal_senders_rows();
COMMENT ON VIEW headway.wal_senders IS 'what each walsender sent early, where it read, and whether it is held';

CREATE FUNCTION headway.wal_receiver_rows(
    OUT synced_lsn pg_lsn, OUT confirmed_lsn pg_lsn, OUT published_lsn pg_lsn, OUT replay_limit pg_lsn,
    OUT early_bytes bigint, OUT bytes_discarded bigint, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_wal_receiver' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.wal_receiver AS SELECT * FROM headway.wal_receiver_rows();
COMMENT ON VIEW headway.wal_receiver IS 'how far this standby''s WAL is synced, confirmed and open to replay';

REVOKE ALL ON FUNCTION headway.wal_senders_rows(), headway.wal_receiver_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.wal_senders_rows(), headway.wal_receiver_rows() TO pg_monitor;
GRANT SELECT ON headway.wal_senders, headway.wal_receiver TO pg_monitor;

CREATE FUNCTION headway.early_send_rows(
    OUT commits bigint, OUT standby_wait_ms float8, OUT wait_saved_ms float8, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_early_send' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.early_send AS SELECT * FROM headway.early_send_rows();
COMMENT ON VIEW headway.early_send IS 'how long commits waited for standbys, and how much longer they would have';

REVOKE ALL ON FUNCTION headway.early_send_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.early_send_rows() TO pg_monitor;
GRANT SELECT ON headway.early_send TO pg_monitor;

CREATE FUNCTION headway.decoding_rows(
    OUT slot_name name, OUT snapshots_deferred bigint, OUT snapshots_delivered bigint,
    OUT bytes_avoided bigint, OUT eager_bytes bigint, OUT stats_reset timestamptz,
    OUT invalidations_executed bigint, OUT messages_sent bigint, OUT sends bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_decoding' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.decoding AS
    SELECT *, round(messages_sent::numeric / nullif(sends, 0), 1) AS messages_per_send FROM headway.decoding_rows();
COMMENT ON VIEW headway.decoding IS 'what lazy snapshots and batched output save each logical slot';

REVOKE ALL ON FUNCTION headway.decoding_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.decoding_rows() TO pg_monitor;
GRANT SELECT ON headway.decoding TO pg_monitor;

CREATE FUNCTION headway.apply_rows(
    OUT subid oid, OUT subname name, OUT workers integer,
    OUT parallel_transactions bigint, OUT batches bigint, OUT batches_out_of_order bigint,
    OUT dependency_waits bigint, OUT retries bigint,
    OUT serial_barrier bigint, OUT serial_oversized bigint, OUT serial_streamed bigint,
    OUT serial_schema bigint, OUT serial_no_pool bigint, OUT serial_replayed bigint,
    OUT stats_reset timestamptz, OUT mode text, OUT inline_transactions bigint, OUT merged_transactions bigint,
    OUT fast_changes bigint, OUT batched_inserts bigint, OUT read_ahead_changes bigint,
    OUT mean_busy_workers double precision, OUT serial_table text, OUT serial_reason text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_apply' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.apply AS SELECT * FROM headway.apply_rows();
COMMENT ON VIEW headway.apply IS 'how each subscription''s transactions were applied';

CREATE FUNCTION headway.apply_workers_rows(
    OUT subid oid, OUT subname name, OUT pid integer, OUT state text, OUT waits_for_pid integer,
    OUT transactions integer, OUT remote_lsn pg_lsn)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_apply_workers' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.apply_workers AS SELECT * FROM headway.apply_workers_rows();
COMMENT ON VIEW headway.apply_workers IS 'what each pool worker is doing';

-- Not a table: publications FOR ALL TABLES must not take it in, and SQL must not change it.
CREATE MATERIALIZED VIEW headway.applied_ahead USING heap AS
    SELECT 0::oid AS subid, '0/0'::pg_lsn AS first_commit_lsn, '0/0'::pg_lsn AS end_lsn,
           NULL::timestamptz AS commit_time, 0::bigint AS publisher WHERE false;
COMMENT ON MATERIALIZED VIEW headway.applied_ahead IS 'transactions that committed out of order';

REVOKE ALL ON FUNCTION headway.apply_rows(), headway.apply_workers_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.apply_rows(), headway.apply_workers_rows() TO pg_monitor;
GRANT SELECT ON headway.apply, headway.apply_workers, headway.applied_ahead TO pg_monitor;
