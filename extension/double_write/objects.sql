
CREATE FUNCTION headway.double_writes_rows(
    OUT pages_written bigint, OUT pages_restored bigint, OUT pages_bypassed bigint,
    OUT batches bigint, OUT log_bytes bigint, OUT log_trims bigint,
    OUT staging_hits bigint, OUT staging_waits bigint,
    OUT pages_staged bigint, OUT log_bytes_used bigint, OUT stats_reset timestamptz,
    OUT images_saved bigint, OUT wal_bytes_saved bigint, OUT records_skipped bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_double_writes' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.double_writes AS SELECT * FROM headway.double_writes_rows();
COMMENT ON VIEW headway.double_writes IS 'the work of the double-write log';

REVOKE ALL ON FUNCTION headway.double_writes_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.double_writes_rows() TO pg_monitor;
GRANT SELECT ON headway.double_writes TO pg_monitor;
