\set ECHO none
\i pgtap.sql

SELECT plan(5);

SELECT columns_are('headway', 'double_writes',
    ARRAY['pages_written', 'pages_restored', 'pages_bypassed', 'batches', 'log_bytes', 'log_trims',
          'staging_hits', 'staging_waits', 'pages_staged', 'log_bytes_used', 'stats_reset',
          'images_saved', 'wal_bytes_saved', 'records_skipped']);
SELECT results_eq($$SELECT name, boot_val, context FROM pg_settings
                    WHERE name ~ '^pg_headway.(torn|double_write_[bl])' ORDER BY 1$$,
                  $$VALUES ('pg_headway.double_write_buffers', '2048', 'postmaster'),
                           ('pg_headway.double_write_log_size', '0', 'postmaster'),
                           ('pg_headway.torn_page_protection', 'full_pages', 'sighup')$$,
                  'defaults and contexts');
SELECT is((SELECT enumvals FROM pg_settings WHERE name = 'pg_headway.torn_page_protection'),
          ARRAY['full_pages', 'double_writes', 'off'], 'there are three modes');
SELECT throws_ok('SET pg_headway.torn_page_protection = off', '55P02', NULL, 'a session cannot change the mode');
SELECT function_privs_are('headway', 'double_writes_rows', ARRAY[]::text[], 'pg_monitor', ARRAY['EXECUTE']);

SELECT * FROM finish();
