
CREATE FUNCTION headway.decoding_rows(
    OUT slot_name name, OUT snapshots_deferred bigint, OUT snapshots_delivered bigint,
    OUT bytes_avoided bigint, OUT eager_bytes bigint, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_decoding' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.decoding AS SELECT * FROM headway.decoding_rows();
COMMENT ON VIEW headway.decoding IS 'what catalog changes cost each logical slot, and what lazy snapshots saved';

REVOKE ALL ON FUNCTION headway.decoding_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.decoding_rows() TO pg_monitor;
GRANT SELECT ON headway.decoding TO pg_monitor;
