-- Which of pg_headway's settings would help this server, by how much, and why
-- the others would not.
--
-- Run it on stock PostgreSQL 14 or later, as a member of pg_monitor, during a
-- typical stretch of work:  psql -qx -f pg_headway_advise.sql
-- The rows are in the order in which to act.  Only a change that weakens no
-- guarantee has a statement.  The query reads statistics, and watches
-- replication for a quarter of a second.  headway.advise() is built from it.

-- No other role's function or operator may stand in for one of PostgreSQL's.
SET search_path = pg_catalog, pg_temp;

WITH ours AS (
    -- Unlike current_setting(), this leaves out what no loaded module has defined.
    SELECT substr(name, length('pg_headway.') + 1) AS name, setting FROM pg_settings WHERE name LIKE 'pg\_headway.%'
), server AS (
    SELECT EXISTS (SELECT FROM ours) AS loaded,
           pg_has_role('pg_read_all_stats', 'USAGE') AS sees_statistics,
           coalesce((SELECT setting FROM ours WHERE name = 'torn_page_protection'), 'full_pages') AS protection,
           coalesce((SELECT setting::int FROM ours WHERE name = 'apply_workers'), 0) AS apply_workers,
           current_setting('synchronous_commit') NOT IN ('off', 'local') AS commits_wait,
           current_setting('archive_mode') <> 'off' AS archives,
           EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
               OR EXISTS (SELECT FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid
                          WHERE slot_name IS NULL AND replay_lsn IS NOT NULL) AS has_standbys
), samples AS MATERIALIZED (
    -- Functions in a select list run anew for each row.  These two only share their rows.
    SELECT (process).pid, (process).backend_type, (process).wait_event_type, lower((process).wait_event) AS wait_event,
           (sender).pid AS sender_pid, (sender).write_lag, (sender).flush_lag, (sender).replay_lag
    FROM (SELECT pg_stat_get_activity(NULL) AS process, pg_stat_get_wal_senders() AS sender
          FROM (SELECT pg_sleep(0.005) FROM generate_series(1, 50)) AS ticks) AS seen
    WHERE EXISTS (SELECT FROM pg_stat_replication) OR EXISTS (SELECT FROM pg_stat_subscription WHERE pid IS NOT NULL)
), senders AS (
    -- pg_receivewal replays nothing, and takes no early WAL.
    SELECT pid, quote_ident(application_name) AS name, sync_state, replay_lsn IS NOT NULL AS replays,
           coalesce(slot_type = 'logical', false) AS logical
    FROM pg_stat_replication LEFT JOIN pg_replication_slots ON active_pid = pid
    WHERE state IN ('catchup', 'streaming') AND NOT pg_is_in_recovery()
), synchronous_standbys AS (
    SELECT pid, name FROM senders WHERE NOT logical AND replays AND sync_state IN ('sync', 'quorum')
), standby_times AS (
    -- While a standby is flushing, its flush_lag shows only the time so far.  So take a high sample.
    SELECT 1000 * percentile_disc(0.9) WITHIN GROUP (ORDER BY extract(epoch FROM flush_lag - write_lag)) AS their_flush_ms,
           1000 * percentile_disc(0.9) WITHIN GROUP (ORDER BY extract(epoch FROM
               CASE current_setting('synchronous_commit') WHEN 'remote_write' THEN write_lag
                    WHEN 'remote_apply' THEN replay_lag ELSE flush_lag END)) AS reply_ms
    FROM samples
    WHERE sender_pid IN (SELECT pid FROM synchronous_standbys)
), commit_times AS (
    -- Few servers time their flushes.  Where sessions are seen committing, their waits for the flush and
    -- for the reply give the ratio of the two.  Otherwise the standbys' disks stand in for this one's.
    SELECT reply_ms, flush_ms, least(reply_ms, flush_ms) AS saved_ms, flush_ms / nullif(flush_ms + reply_ms, 0) AS flush_share,
           CASE WHEN flushing + awaiting < 20 THEN ' Few commits were seen, so the standbys'' flush stands in for this one''s.' END AS caveat
    FROM standby_times,
         (SELECT count(*) FILTER (WHERE wait_event IN ('walsync', 'walwrite')) AS flushing,
                 count(*) FILTER (WHERE wait_event = 'syncrep') AS awaiting
          FROM samples WHERE backend_type = 'client backend') AS sessions,
         greatest(0, CASE WHEN flushing + awaiting >= 20 THEN reply_ms * flushing / greatest(awaiting, 1)
                          ELSE their_flush_ms END) AS flush_ms
), images AS (
    -- The statistics count images, not their bytes.  Holes and compression shrink an image, so
    -- leave the other records about 80 bytes each.  Compression is taken to leave a third of an image.
    SELECT wal_fpi, wal_bytes, share,
           CASE WHEN current_setting('wal_compression') = 'off' THEN share / (3 - 2 * share) ELSE share END AS share_if_compressed,
           share * wal_bytes / greatest(extract(epoch FROM now() - stats_reset), 1) AS bytes_a_second,
           format('%s full-page images make up about %s%% of %s of WAL.',
                  wal_fpi, round(100 * share), pg_size_pretty(wal_bytes)) AS finding
    FROM pg_stat_wal,
         greatest(0, least(wal_fpi * current_setting('block_size')::numeric, wal_bytes - wal_records * 80)
                     / greatest(wal_bytes, 1)) AS share
), slots AS (
    SELECT slot_name, plugin, active_pid, database = current_database() AS here,
           spill_bytes + stream_bytes AS evicted, total_txns, total_bytes
    FROM pg_stat_replication_slots JOIN pg_replication_slots USING (slot_name)
), catalog AS (
    SELECT sum(CASE WHEN relid = 'pg_class'::regclass THEN n_tup_ins + n_tup_upd + n_tup_del ELSE 0 END
               + analyze_count + autoanalyze_count) AS changes
    FROM pg_stat_all_tables
), snapshots AS (
    -- Beside one open transaction, n catalog commits queue 2 * n * n bytes of snapshots.  Beside
    -- many they queue more, which shows where a slot has evicted more than rows can explain.
    SELECT count(*) AS slots, coalesce(sum(evicted), 0) AS evicted,
           coalesce(sum(least(evicted, greatest(2 * changes * changes, evicted - 3 * wal_bytes)))
                    FILTER (WHERE changes >= 1000), 0) AS avoidable
    FROM slots, catalog, images
    WHERE here
), writes AS (
    -- A publication may list a partition under the name of an ancestor.
    SELECT coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del) FILTER (WHERE published IS NULL)
                    / nullif(sum(n_tup_ins + n_tup_upd + n_tup_del), 0), 0) AS unpublished
    FROM pg_stat_user_tables JOIN pg_class ON oid = relid AND relpersistence = 'p'
    LEFT JOIN (SELECT DISTINCT coalesce(tree.relid, listed.oid) AS published
               FROM pg_publication_tables JOIN pg_namespace ON nspname = schemaname
               JOIN pg_class listed ON relname = tablename AND relnamespace = pg_namespace.oid
               LEFT JOIN pg_partition_tree(listed.oid) tree ON true) AS tables ON published = relid
), logical_senders AS (
    -- The gains are those of the project's benchmarks.
    SELECT slot_name, total_txns, working, blocked,
           CASE WHEN total_bytes > 100000 * total_txns THEN 1.5 WHEN client_port = -1 THEN 1.8 ELSE 4 END AS gain
    FROM slots JOIN pg_stat_replication ON pid = active_pid,
         LATERAL (SELECT avg((wait_event IS NULL)::int) AS working,
                         avg((wait_event IS NOT DISTINCT FROM 'walsenderwritedata')::int) AS blocked
                  FROM samples WHERE samples.pid = active_pid) AS shares
), apply_samples AS (
    -- A subscriber cannot see the end of its publisher's WAL.  But a worker that hardly
    -- ever waits for input has a backlog.  Only a connected leader has received something.
    SELECT subid,
           CASE WHEN wait_event IS NULL THEN 'computing'
                WHEN wait_event IN ('walsync', 'walwrite', 'syncrep') THEN 'flushing'
                WHEN wait_event_type IN ('Activity', 'Client') OR wait_event LIKE 'libpq%' THEN 'idle'
                WHEN wait_event_type = 'Lock' OR wait_event LIKE 'logical%' THEN 'blocked'
                ELSE 'waiting' END AS doing
    FROM pg_stat_subscription JOIN samples USING (pid)
    WHERE relid IS NULL AND received_lsn IS NOT NULL
), appliers AS (
    -- Merging saves a quarter of the computing, one flush serves many commits, and four workers overlap other waits.
    SELECT oid, format('Subscription %I in database %I', subname, (SELECT datname FROM pg_database WHERE oid = subdbid)) AS name,
           EXISTS (SELECT FROM pg_db_role_setting, unnest(setconfig) AS choice
                   WHERE setdatabase IN (0, subdbid) AND setrole IN (0, subowner)
                     AND choice LIKE 'pg\_headway.apply\_workers=%') AS has_own_setting,
           EXISTS (SELECT FROM pg_stat_subscription WHERE subid = oid AND relid IS NOT NULL) AS is_copying,
           shares.*
    FROM pg_subscription,
         LATERAL (SELECT avg((doing = 'idle')::int) AS idle, avg((doing = 'blocked')::int) AS blocked,
                         avg((doing = 'computing')::int) AS computing, avg((doing = 'flushing')::int) AS flushing,
                         1 / avg(CASE WHEN doing = 'computing' AND NOT current_setting('track_commit_timestamp')::boolean THEN 0.75
                                      WHEN doing = 'flushing' THEN 0.02 WHEN doing = 'waiting' THEN 0.25 ELSE 1 END) AS gain
                  FROM apply_samples WHERE subid = oid) AS shares
    WHERE subenabled
), verdicts (setting, subject, rank, applies, effect, evidence, better_value) AS (
    -- Of a setting's verdicts on one subject, the first that applies is given.
    SELECT 'early_send', 0::oid, verdict.*
    FROM server, commit_times,
         (SELECT string_agg(name, ', ' ORDER BY name) AS names FROM synchronous_standbys) AS standbys,
         format('A commit waits about %s ms for this server''s flush, and then %s ms for %s.%s',
                round(flush_ms, 2), round(reply_ms, 2), names, caveat) AS finding,
         LATERAL (VALUES
             (1, names IS NULL, 'no gain', 'No synchronous standby is connected.', NULL),
             (2, NOT commits_wait, 'no gain', 'With this synchronous_commit, commits wait for no standby.', NULL),
             (3, NOT current_setting('fsync')::boolean, 'no gain', 'With fsync off, there is no flush to overlap.', NULL),
             (4, reply_ms IS NULL, 'unknown', 'There has been no recent commit to time. Ask again under load.', NULL),
             (5, flush_share NOT BETWEEN 0.1 AND 0.9, 'no gain',
              format('A commit spends %s%% of its wait on this server''s flush, and the rest on %s.%s '
                     'Early send would save only the smaller part.', round(100 * flush_share), names, caveat), NULL),
             (6, saved_ms < 0.2, 'no gain', finding || ' Early send would save only the shorter of the two.', NULL),
             (7, true, 'helps',
              finding || format(' Early send would save up to %s ms, or %s%% of that. Set it there too.',
                                round(saved_ms, 2), round(100 * least(flush_share, 1 - flush_share))), 'on')) AS verdict
  UNION ALL
    SELECT 'hold_async_senders', 0, verdict.*
    FROM server,
         (SELECT string_agg(name, ', ' ORDER BY name) FILTER (WHERE sync_state = 'async' AND name <> 'pg_basebackup') AS names,
                 count(*) FILTER (WHERE NOT logical AND sync_state IN ('sync', 'quorum')) AS synchronous
          FROM senders) AS clients,
         LATERAL (VALUES
             (1, names IS NULL OR synchronous = 0, 'no gain', 'No asynchronous client streams beside a synchronous standby.', NULL),
             (2, NOT commits_wait, 'conditional',
              format('The hold would keep %s from getting ahead of the synchronous standbys. But with this synchronous_commit, '
                     'commits go on while those are down, and would then reach no other server.', names), NULL),
             (3, true, 'helps',
              format('%s can get WAL that the synchronous standbys lack, and so be ahead after a failover. '
                     'The hold gains safety, not speed: held clients wait while the quorum is down.', names), 'on')) AS verdict
  UNION ALL
    SELECT 'torn_page_protection', 0, verdict.*
    FROM server, images,
         format('%s Double writes would leave about %s%% of the WAL, where wal_compression leaves %s%%.', finding,
                greatest(round(100 * (1 - share)), 1), round(100 * (1 - share) / nullif(1 - share_if_compressed, 0))) AS estimate,
         LATERAL (VALUES
             (1, protection = 'off' OR NOT (current_setting('full_page_writes')::boolean OR pg_is_in_recovery()), 'hurts',
              'Nothing mends a page that a power cut tears, unless the storage writes whole pages or none.', 'double_writes'),
             (2, pg_is_in_recovery(), 'no gain', 'A standby writes no WAL of its own. Ask on the primary.', NULL),
             (3, wal_fpi < 1000 OR share < 0.5, 'no gain', finding || ' That is too little to save.', NULL),
             (4, bytes_a_second < 10000, 'no gain', finding || ' At under 10 kB a second, they cost next to nothing.', NULL),
             (5, share_if_compressed < 0.5, 'no gain', finding || ' wal_compression would save most of that.', NULL),
             (6, archives, 'conditional',
              estimate || ' But a stock server that replays the archive would not be protected from torn pages. '
              || CASE WHEN current_setting('data_checksums')::boolean THEN 'Give each one pg_headway, and then set double_writes.'
                      ELSE 'Without data checksums, images therefore stay on while archive_mode is.' END, NULL),
             (7, EXISTS (SELECT FROM ours WHERE name IN ('allow_unprotected_standbys', 'unprotected_clients') AND setting NOT IN ('off', '')),
              'conditional',
              estimate || ' But a standby that allow_unprotected_standbys or unprotected_clients covers would not be protected '
              'from torn pages. Give each one pg_headway, and then set double_writes.', NULL),
             (8, true, 'helps',
              estimate || CASE WHEN has_standbys THEN ' Images stay on until each standby has pg_headway.' ELSE '' END,
              'double_writes')) AS verdict
    WHERE protection <> 'double_writes'
  UNION ALL
    SELECT 'lazy_snapshots', 0, verdict.*
    FROM snapshots, catalog,
         format('Decoding has spilled or streamed %s beside %s changes to this database''s catalog.',
                pg_size_pretty(evicted), changes) AS finding,
         LATERAL (VALUES
             (1, slots = 0, 'no gain', 'This database has no logical slot.', NULL),
             (2, avoidable < pg_size_bytes('16MB') OR avoidable < evicted / 5, 'no gain',
              finding || ' Little of that can be snapshots.', NULL),
             (3, true, 'helps', finding || format(' Lazy snapshots would avoid up to %s of it.', pg_size_pretty(avoidable)), 'on')) AS verdict
  UNION ALL
    SELECT 'skip_unpublished_changes', 0, verdict.*
    FROM writes,
         (SELECT string_agg(slot_name, ', ' ORDER BY slot_name) AS names, sum(evicted) AS evicted
          FROM slots WHERE here AND plugin = 'pgoutput') AS publishing,
         format('Decoding for %s has spilled or streamed %s, and %s%% of this database''s changes are to tables in no publication.',
                names, pg_size_pretty(evicted), round(100 * unpublished)) AS finding,
         LATERAL (VALUES
             (1, names IS NULL, 'no gain', 'This database has no slot of pgoutput.', NULL),
             (2, evicted < pg_size_bytes('16MB') OR unpublished <= 0.2, 'no gain', finding || ' That leaves little to skip.', NULL),
             (3, true, 'helps',
              finding || format(' Skipping them would avoid about %s.', pg_size_pretty(round(evicted * unpublished))), 'on')) AS verdict
  UNION ALL
    SELECT 'batch_decoded_output', 0, verdict.*
    FROM (SELECT string_agg(slot_name, ', ' ORDER BY slot_name) AS names, sum(total_txns) AS transactions,
                 sum(working) AS working, max(blocked) AS blocked, sum(working * gain) / nullif(sum(working), 0) AS gain
          FROM logical_senders) AS sending,
         format('The walsenders of %s use %s%% of a CPU, and have decoded %s transactions.',
                names, round(100 * working), transactions) AS finding,
         LATERAL (VALUES
             (1, names IS NULL, 'no gain', 'No logical walsender is running.', NULL),
             (2, working >= 0.25 AND transactions >= 10000, 'helps',
              finding || format(' Sending many messages at once would make them up to %s times as fast.', round(gain, 1)), 'on'),
             (3, blocked >= 0.5, 'no gain', finding || ' They wait for a client, which is the limit.', NULL),
             (4, true, 'no gain', finding || ' They have too few messages to gather.', NULL)) AS verdict
  UNION ALL
    SELECT 'apply_workers', 0, verdict.*
    FROM (VALUES
             (1, pg_is_in_recovery(), 'no gain', 'A standby runs no subscription. Ask on the primary.', NULL),
             (2, NOT EXISTS (SELECT FROM appliers), 'no gain', 'No subscription is enabled.', NULL)) AS verdict
  UNION ALL
    SELECT 'apply_workers', oid, verdict.*
    FROM appliers,
         format('%s has a backlog: its apply worker computes %s%% of the time, flushes %s%%, and waits for reads or the like %s%%.',
                name, round(100 * computing), round(100 * flushing), round(100 * (1 - idle - blocked - computing - flushing))) AS finding,
         LATERAL (VALUES
             (1, has_own_setting, 'no gain', name || ' has its own setting, by ALTER ROLE or ALTER DATABASE.', NULL),
             (2, idle IS NULL, 'unknown', name || ' has no apply worker that is connected. The server log says why.', NULL),
             (3, is_copying, 'helps',
              name || ' is copying tables. Later copies would be up to 3 times as fast, where large indexes have random keys.', '4'),
             (4, idle > 0.1, 'no gain',
              format('%s waits for input %s%% of the time. If it lags, the publisher or the network is the limit.',
                     name, round(100 * idle)), NULL),
             (5, blocked >= 0.5, 'no gain', name || ' waits for a lock or for another process, and so would more workers.', NULL),
             (6, gain < 1.1, 'unknown',
              finding || ' track_commit_timestamp prevents merging, so only large or costly transactions would gain.', NULL),
             (7, true, 'helps', finding || format(' It would be roughly %s times as fast.', round(gain, 1)), '4')) AS verdict
    WHERE NOT pg_is_in_recovery()
), advice AS (
    SELECT DISTINCT ON (setting, subject) setting, effect, evidence, better_value
    FROM verdicts
    WHERE applies AND setting NOT IN (SELECT name FROM ours WHERE name <> 'torn_page_protection' AND setting NOT IN ('off', '0'))
    ORDER BY setting, subject, rank
), advised AS (
    SELECT coalesce(array_agg(setting), '{}') AS advised FROM advice WHERE better_value IS NOT NULL
), worker_slots AS (
    -- Double writes have two helpers.  A subscription has its apply worker and a pool.  The
    -- launcher takes one slot, and a pool leaves those that table copies and queries need.
    SELECT 1 + 2 * (protection = 'double_writes' OR 'torn_page_protection' = ANY (advised))::int
           + (SELECT count(*) FROM appliers) * (1 + CASE WHEN 'apply_workers' = ANY (advised) THEN 4 ELSE apply_workers END)
           + greatest(current_setting('max_sync_workers_per_subscription')::int,
                      current_setting('max_parallel_workers_per_gather')::int) AS needed
    FROM server, advised
    WHERE advised && '{torn_page_protection,apply_workers}'
), changes (setting, effect, evidence, better_value) AS (
    SELECT 'pg_headway.' || setting, effect, evidence, better_value FROM advice
  UNION ALL
    SELECT name, 'helps',
           finding || format(' Compressing them would leave about %s%% of the WAL.', round(100 * (1 - share * 2 / 3))),
           CASE WHEN 'lz4' = ANY (enumvals) THEN 'lz4' ELSE 'on' END
    FROM server, images, advised, pg_settings
    WHERE name = 'wal_compression' AND setting = 'off' AND protection = 'full_pages' AND 'torn_page_protection' <> ALL (advised)
      AND wal_fpi >= 1000 AND share >= 0.5 AND bytes_a_second >= 10000
  UNION ALL
    -- A standby stops replaying when its primary starts with more worker slots than it has.
    SELECT 'max_worker_processes', CASE WHEN has_standbys OR archives THEN 'conditional' ELSE 'helps' END,
           format('This advice needs %s worker slots, and the setting takes a restart.', needed)
           || CASE WHEN has_standbys OR archives THEN ' Raise it on each standby first, or that stops replaying.' ELSE '' END,
           CASE WHEN NOT (has_standbys OR archives) THEN needed::text END
    FROM server, worker_slots
    WHERE needed > current_setting('max_worker_processes')::int
)
SELECT setting, effect, evidence, statement
FROM server, LATERAL (
    SELECT 0, 'role', 'needed', 'This role cannot see the statistics of other processes. Ask as a member of pg_monitor.', NULL
    WHERE NOT sees_statistics
  UNION ALL
    SELECT 1, 'shared_preload_libraries', 'needed',
           concat('This server has not loaded pg_headway, so its settings would do nothing yet. ',
                  CASE WHEN current_setting('server_version_num')::int / 10000 <> 18 THEN 'It exists only for PostgreSQL 18. ' END,
                  CASE WHEN NOT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_headway')
                       THEN 'First install it, with a server built with its core_hooks.patch: see its docs/install.md. ' END,
                  'Add pg_headway to shared_preload_libraries, and restart.'), NULL
    WHERE NOT loaded
  UNION ALL
    SELECT CASE WHEN effect IN ('no gain', 'unknown') THEN 2 ELSE 3 END, setting, effect, evidence,
           CASE WHEN better_value IS NOT NULL THEN format('ALTER SYSTEM SET %s = %L;', setting, better_value) END
    FROM changes
  UNION ALL
    SELECT 4, 'reload', 'helps', 'The statements above take effect with a reload.', 'SELECT pg_reload_conf();'
    WHERE EXISTS (SELECT FROM changes WHERE better_value IS NOT NULL)
) AS steps (step, setting, effect, evidence, statement)
WHERE sees_statistics OR step = 0
ORDER BY step, setting, effect, evidence;
