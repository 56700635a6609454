\set ECHO none
\i pgtap.sql

SELECT plan(8);

SELECT has_schema('headway');
SELECT columns_are('headway', 'status', ARRAY['feature', 'setting', 'active', 'detail']);
SELECT col_type_is('headway', 'status', 'active', 'boolean', 'status.active is a boolean');
SELECT is((SELECT version FROM pg_get_loaded_modules() WHERE module_name = 'pg_headway'),
          (SELECT extversion FROM pg_extension WHERE extname = 'pg_headway'),
          'the module and the extension have one version');

CREATE TEMP VIEW views AS
    SELECT oid, relname FROM pg_class WHERE relnamespace = 'headway'::regnamespace AND relkind = 'v';
SELECT is_empty($$SELECT relname FROM views WHERE NOT has_table_privilege('pg_monitor', oid, 'SELECT')$$,
                'pg_monitor may read every view');
SELECT is_empty($$SELECT relname FROM pg_class
                  WHERE relnamespace = 'headway'::regnamespace
                    AND relkind IN ('r', 'v') AND has_table_privilege('public', oid, 'SELECT')$$,
                'PUBLIC may read nothing');
SELECT is_empty($$SELECT proname FROM pg_proc
                  WHERE pronamespace = 'headway'::regnamespace
                    AND has_function_privilege('public', oid, 'EXECUTE')$$,
                'PUBLIC may call nothing');
SELECT ok(NOT has_function_privilege('pg_monitor', 'headway.reset_stats()', 'EXECUTE'),
          'pg_monitor may not reset the counters');

SELECT * FROM finish();
