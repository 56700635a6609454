
-- The view is replaced in place, to keep its privileges and the views that users built on it.
ALTER FUNCTION headway.decoding_rows() RENAME TO old_decoding_rows;

CREATE FUNCTION headway.decoding_rows(
    OUT slot_name name, OUT snapshots_deferred bigint, OUT snapshots_delivered bigint,
    OUT bytes_avoided bigint, OUT eager_bytes bigint, OUT stats_reset timestamptz,
    OUT invalidations_executed bigint, OUT messages_sent bigint, OUT sends bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_decoding' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE OR REPLACE VIEW headway.decoding AS
    SELECT *, round(messages_sent::numeric / nullif(sends, 0), 1) AS messages_per_send FROM headway.decoding_rows();
COMMENT ON VIEW headway.decoding IS 'what lazy snapshots and batched output save each logical slot';

REVOKE ALL ON FUNCTION headway.decoding_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.decoding_rows() TO pg_monitor;
DROP FUNCTION headway.old_decoding_rows();
