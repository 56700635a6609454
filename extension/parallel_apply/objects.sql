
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
