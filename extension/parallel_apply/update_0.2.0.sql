
-- The view keeps its identity, and with it users' own views and grants.
ALTER FUNCTION headway.apply_rows() RENAME TO old_apply_rows;
CREATE FUNCTION headway.apply_rows(
    OUT subid oid, OUT subname name, OUT workers integer,
    OUT parallel_transactions bigint, OUT batches bigint, OUT batches_out_of_order bigint,
    OUT dependency_waits bigint, OUT retries bigint,
    OUT serial_barrier bigint, OUT serial_oversized bigint, OUT serial_streamed bigint,
    OUT serial_schema bigint, OUT serial_no_pool bigint, OUT serial_replayed bigint,
    OUT stats_reset timestamptz, OUT mode text, OUT inline_transactions bigint, OUT merged_transactions bigint,
    OUT fast_changes bigint, OUT batched_inserts bigint, OUT read_ahead_changes bigint,
    OUT mean_busy_workers double precision, OUT serial_table text, OUT serial_reason text,
    OUT sorted_index_entries bigint, OUT hashed_lookups bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_apply' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE OR REPLACE VIEW headway.apply AS SELECT * FROM headway.apply_rows();
DROP FUNCTION headway.old_apply_rows();
REVOKE ALL ON FUNCTION headway.apply_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.apply_rows() TO pg_monitor;
