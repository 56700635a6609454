\set ECHO none
\i pgtap.sql

SELECT plan(8);

SELECT columns_are('headway', 'wal_senders',
    ARRAY['pid', 'early_bytes', 'buffer_read_bytes', 'file_read_bytes', 'sends_early', 'held',
          'waiting_for_quorum', 'standby_protects_pages', 'stats_reset']);
SELECT columns_are('headway', 'wal_receiver',
    ARRAY['synced_lsn', 'confirmed_lsn', 'published_lsn', 'replay_limit', 'early_bytes', 'bytes_discarded', 'stats_reset']);
SELECT columns_are('headway', 'early_send', ARRAY['commits', 'standby_wait_ms', 'wait_saved_ms', 'stats_reset']);
SELECT results_eq($$SELECT name, boot_val, context FROM pg_settings
                    WHERE name IN ('pg_headway.early_send', 'pg_headway.hold_async_senders') ORDER BY 1$$,
                  $$VALUES ('pg_headway.early_send', 'off', 'sighup'), ('pg_headway.hold_async_senders', 'off', 'sighup')$$,
                  'both settings are off by default, and change by reload');
SELECT is((SELECT count(*) FROM headway.status WHERE feature IN ('early_send', 'hold_async_senders')),
          2::bigint, 'each has a status row');
SELECT throws_ok('SET pg_headway.early_send = on', '55P02', NULL, 'a session cannot change it');

CREATE ROLE regress_early_user;
SET ROLE regress_early_user;
SELECT throws_ok('TABLE headway.wal_senders', '42501', NULL, 'others may not read the views');
RESET ROLE;
GRANT pg_monitor TO regress_early_user;
SET ROLE regress_early_user;
SELECT lives_ok('SELECT FROM headway.wal_senders, headway.wal_receiver, headway.early_send', 'a monitor may');
RESET ROLE;
DROP ROLE regress_early_user;

SELECT * FROM finish();
