-- Which of pg_headway's settings would help this server, or hurts it.
--
-- Run it on stock PostgreSQL 14 or later, as a member of pg_monitor, after a
-- typical stretch of work:  psql -qx -f pg_headway_advise.sql
-- Each row has one statement, and they are in the order in which to run them.
-- It only reads statistics, and watches each apply worker for a fifth of a second.
-- headway.advise() is built from this query.

-- No other role's function or operator may stand in for one of PostgreSQL's.
SET search_path = pg_catalog, pg_temp;

WITH settings AS (
    SELECT coalesce(current_setting('pg_headway.early_send', true), 'off') <> 'off' AS early_send,
           coalesce(current_setting('pg_headway.hold_async_senders', true), 'off') <> 'off' AS hold,
           coalesce(current_setting('pg_headway.torn_page_protection', true), 'full_pages') AS protection,
           coalesce(current_setting('pg_headway.lazy_snapshots', true), 'off') <> 'off' AS lazy_snapshots,
           coalesce(current_setting('pg_headway.batch_decoded_output', true), 'off') <> 'off' AS batches,
           coalesce(current_setting('pg_headway.skip_unpublished_changes', true), 'off') <> 'off' AS skips,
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
), writes AS (
    -- A publication may list a partition under the name of an ancestor.
    SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) AS total,
           sum(n_tup_ins + n_tup_upd + n_tup_del) FILTER (WHERE published IS NULL) AS unpublished
    FROM pg_stat_user_tables JOIN pg_class ON oid = relid AND relpersistence = 'p'
    LEFT JOIN (SELECT DISTINCT coalesce(tree.relid, listed.oid) AS published
               FROM pg_publication_tables JOIN pg_namespace ON nspname = schemaname
               JOIN pg_class listed ON relname = tablename AND relnamespace = pg_namespace.oid
               LEFT JOIN pg_partition_tree(listed.oid) tree ON true) AS tables ON published = relid
), appliers AS MATERIALIZED (
    -- A subscriber cannot see the end of its publisher's WAL.  But a worker that
    -- hardly ever waits for input is what limits the stream.
    -- Both calls name the sample, so that they run anew for each.
    SELECT subname,
           (SELECT count(*) FROM generate_series(1, 20) sample
            WHERE (SELECT wait_event IS DISTINCT FROM 'LogicalApplyMain'
                   FROM pg_sleep(0.01 + 0 * sample), pg_stat_get_activity(worker.pid + 0 * sample))) AS busy
    FROM settings, pg_stat_subscription worker
    WHERE apply_workers = 0 AND relid IS NULL AND pid IS NOT NULL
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
    SELECT 'skip_unpublished_changes', 'helps',
           format('Decoding for %s has spilled or streamed %s, and %s%% of this database''s changes are to tables in no publication.',
                  string_agg(slot_name, ', ' ORDER BY slot_name), pg_size_pretty(sum(spill_bytes + stream_bytes)), round(100 * unpublished / total)),
           'on'
    FROM settings, writes, pg_stat_replication_slots JOIN pg_replication_slots USING (slot_name)
    WHERE NOT skips AND plugin = 'pgoutput' AND database = current_database() AND unpublished > total / 5
    GROUP BY unpublished, total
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
           format('Subscription %I has a backlog: its apply worker was busy in %s of 20 samples.', subname, busy),
           '4'
    FROM appliers
    WHERE busy >= 18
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
