\set ECHO none
\i pgtap.sql

SELECT plan(9);

SELECT columns_are('headway', 'apply',
    ARRAY['subid', 'subname', 'workers', 'parallel_transactions', 'batches', 'batches_out_of_order',
          'dependency_waits', 'retries', 'serial_barrier', 'serial_oversized', 'serial_streamed',
          'serial_schema', 'serial_no_pool', 'serial_replayed', 'stats_reset', 'mode',
          'inline_transactions', 'merged_transactions', 'fast_changes', 'batched_inserts',
          'read_ahead_changes', 'mean_busy_workers', 'serial_table', 'serial_reason',
          'sorted_index_entries', 'hashed_lookups']);
SELECT columns_are('headway', 'apply_workers',
    ARRAY['subid', 'subname', 'pid', 'state', 'waits_for_pid', 'transactions', 'remote_lsn']);
SELECT results_eq($$SELECT name, boot_val, context FROM pg_settings
                    WHERE name ~ '^pg_headway.(apply|preserve)' ORDER BY 1$$,
                  $$VALUES ('pg_headway.apply_batch_size', '64', 'superuser'),
                           ('pg_headway.apply_buffer_size', '16384', 'superuser'),
                           ('pg_headway.apply_workers', '0', 'superuser'),
                           ('pg_headway.preserve_commit_order', 'on', 'superuser')$$,
                  'defaults and contexts');

SET pg_headway.apply_workers = 2;
SELECT throws_like('SET pg_headway.apply_workers = -1', '%outside the valid range%(0 .. 64)', 'a refusal names the range');
SELECT throws_ok('SET pg_headway.apply_batch_size = 0', '22023', NULL, 'a batch holds at least one transaction');
SELECT is(current_setting('pg_headway.apply_workers'), '2', 'a refused value changes nothing');
SELECT ok(active OR detail IS NOT NULL, 'set but not active is explained') FROM headway.status WHERE feature = 'parallel_apply';

SELECT throws_ok('DELETE FROM headway.applied_ahead', '42809', NULL, 'not even a superuser can delete the record of gaps');
SELECT ok(NOT pg_relation_is_publishable('headway.applied_ahead'), 'and no publication takes it in');

SELECT * FROM finish();
