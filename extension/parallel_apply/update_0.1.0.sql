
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
    OUT mean_busy_workers double precision, OUT serial_table text, OUT serial_reason text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_apply' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE OR REPLACE VIEW headway.apply AS SELECT * FROM headway.apply_rows();
DROP FUNCTION headway.old_apply_rows();
REVOKE ALL ON FUNCTION headway.apply_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.apply_rows() TO pg_monitor;

-- A materialized view cannot gain columns.  The old one's rows may still be needed after a crash.
ALTER MATERIALIZED VIEW headway.applied_ahead RENAME TO old_applied_ahead;
CREATE MATERIALIZED VIEW headway.applied_ahead USING heap AS
    SELECT 0::oid AS subid, '0/0'::pg_lsn AS first_commit_lsn, '0/0'::pg_lsn AS end_lsn,
           NULL::timestamptz AS commit_time, 0::bigint AS publisher WHERE false;
COMMENT ON MATERIALIZED VIEW headway.applied_ahead IS 'transactions that committed out of order';

GRANT SELECT ON headway.applied_ahead TO pg_monitor;
CREATE FUNCTION headway.carry_over(regclass) RETURNS void
AS 'MODULE_PATHNAME', 'headway_carry_over_applied_ahead' LANGUAGE C STRICT;
SELECT headway.carry_over('headway.old_applied_ahead');
DROP FUNCTION headway.carry_over(regclass);
DROP MATERIALIZED VIEW headway.old_applied_ahead;
