
CREATE FUNCTION headway.early_send_rows(
    OUT commits bigint, OUT standby_wait_ms float8, OUT wait_saved_ms float8, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_early_send' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.early_send AS SELECT * FROM headway.early_send_rows();
COMMENT ON VIEW headway.early_send IS 'how long commits waited for standbys, and how much longer they would have';

REVOKE ALL ON FUNCTION headway.early_send_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.early_send_rows() TO pg_monitor;
GRANT SELECT ON headway.early_send TO pg_monitor;
