\set ECHO none
\i pgtap.sql

SELECT plan(20);

SELECT columns_are('headway', 'decoding',
    ARRAY['slot_name', 'snapshots_deferred', 'snapshots_delivered', 'bytes_avoided', 'eager_bytes', 'stats_reset',
          'invalidations_executed', 'messages_sent', 'sends', 'messages_per_send', 'changes_skipped', 'changes_reread', 'naps']);
SELECT table_privs_are('headway', 'decoding_totals', 'pg_monitor', ARRAY['SELECT']);
SELECT table_privs_are('headway', 'decoding', 'pg_monitor', ARRAY['SELECT']);
SELECT function_privs_are('headway', 'decoding_rows', ARRAY[]::text[], 'pg_monitor', ARRAY['EXECUTE']);
SELECT results_eq($$SELECT boot_val, context, vartype FROM pg_settings WHERE name = 'pg_headway.lazy_snapshots'$$,
                  $$VALUES ('off', 'superuser', 'bool')$$,
                  'the setting is a superuser''s switch, and off by default');

CREATE TEMP VIEW own_status AS SELECT setting, active, detail FROM headway.status WHERE feature = 'lazy_snapshots';

SET pg_headway.lazy_snapshots = off;
SELECT results_eq('TABLE own_status', $$VALUES ('off', false, NULL::text)$$, 'off needs no explanation');

SET pg_headway.lazy_snapshots = on;
SELECT is(active, current_setting('wal_level') = 'logical', 'on is active where there is decoding') FROM own_status;
SELECT ok(active OR detail LIKE '%Set "wal_level" to "logical"%', 'and elsewhere names the cure') FROM own_status;

SELECT throws_ok('SET pg_headway.lazy_snapshots = sometimes', '22023',
                 'parameter "pg_headway.lazy_snapshots" requires a Boolean value');
SELECT is(current_setting('pg_headway.lazy_snapshots'), 'on', 'a refused value changes nothing');

SELECT results_eq($$SELECT boot_val, context, vartype FROM pg_settings WHERE name = 'pg_headway.batch_decoded_output'$$,
                  $$VALUES ('off', 'superuser', 'bool')$$,
                  'so is the one for batched output');
CREATE TEMP VIEW batch_status AS SELECT setting, active, detail FROM headway.status WHERE feature = 'batch_decoded_output';
SET pg_headway.batch_decoded_output = 'False';
SELECT results_eq('TABLE batch_status', $$VALUES ('off', false, NULL::text)$$, 'which has its own row');
SET pg_headway.batch_decoded_output = yes;
SELECT is(active, current_setting('wal_level') = 'logical', 'that is active where there is decoding') FROM batch_status;
SELECT ok(active OR detail LIKE '%Set "wal_level" to "logical"%', 'and elsewhere names the cure too') FROM batch_status;

SELECT results_eq($$SELECT boot_val, context, vartype FROM pg_settings WHERE name = 'pg_headway.skip_unpublished_changes'$$,
                  $$VALUES ('off', 'superuser', 'bool')$$,
                  'and the one for unpublished changes');
SET pg_headway.skip_unpublished_changes = on;
SELECT is(active, current_setting('wal_level') = 'logical', 'which is active where there is decoding')
FROM headway.status WHERE feature = 'skip_unpublished_changes';

CREATE ROLE regress_lazy_user;
SET ROLE regress_lazy_user;
SELECT throws_ok('SET pg_headway.lazy_snapshots = off', '42501', NULL, 'others may not set it');
SELECT throws_ok('TABLE headway.decoding', '42501', NULL, 'or read the view');
RESET ROLE;

GRANT pg_monitor TO regress_lazy_user;
SET ROLE regress_lazy_user;
SELECT lives_ok('TABLE headway.decoding', 'a monitor may read it');
RESET ROLE;
DROP ROLE regress_lazy_user;

SELECT FROM pg_create_physical_replication_slot('regress_physical', temporary => true);
SELECT is_empty($$SELECT FROM headway.decoding WHERE slot_name = 'regress_physical'$$, 'a physical slot has no row');

SELECT * FROM finish();
