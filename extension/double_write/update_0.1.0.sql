
-- The view keeps its identity, so that grants on it and views over it stay.
ALTER FUNCTION headway.double_writes_rows() RENAME TO double_writes_rows_0_1_0;

CREATE FUNCTION headway.double_writes_rows(
    OUT pages_written bigint, OUT pages_restored bigint, OUT pages_bypassed bigint,
    OUT batches bigint, OUT log_bytes bigint, OUT log_trims bigint,
    OUT staging_hits bigint, OUT staging_waits bigint,
    OUT pages_staged bigint, OUT log_bytes_used bigint, OUT stats_reset timestamptz,
    OUT images_saved bigint, OUT wal_bytes_saved bigint, OUT records_skipped bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_double_writes' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE OR REPLACE VIEW headway.double_writes AS SELECT * FROM headway.double_writes_rows();
DROP FUNCTION headway.double_writes_rows_0_1_0();

REVOKE ALL ON FUNCTION headway.double_writes_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.double_writes_rows() TO pg_monitor;
