
-- The view is replaced in place, to keep its privileges and the views that users built on it.
-- That also rids it of another role's division, which it may have found in the schema.
ALTER FUNCTION headway.decoding_rows() RENAME TO old_decoding_rows;

CREATE FUNCTION headway.decoding_rows(
    OUT slot_name name, OUT snapshots_deferred bigint, OUT snapshots_delivered bigint,
    OUT bytes_avoided bigint, OUT eager_bytes bigint, OUT stats_reset timestamptz,
    OUT invalidations_executed bigint, OUT messages_sent bigint, OUT sends bigint,
    OUT changes_skipped bigint, OUT changes_reread bigint, OUT naps bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_decoding' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE OR REPLACE VIEW headway.decoding AS
    SELECT slot_name, snapshots_deferred, snapshots_delivered, bytes_avoided, eager_bytes, stats_reset,
           invalidations_executed, messages_sent, sends,
           round(messages_sent::numeric / nullif(sends, 0), 1) AS messages_per_send,
           changes_skipped, changes_reread, naps
    FROM headway.decoding_rows();
COMMENT ON VIEW headway.decoding IS 'what the settings of decoding save each logical slot';

CREATE FUNCTION headway.decoding_totals_row(
    OUT snapshots_deferred bigint, OUT snapshots_delivered bigint,
    OUT bytes_avoided bigint, OUT eager_bytes bigint, OUT stats_reset timestamptz,
    OUT invalidations_executed bigint, OUT messages_sent bigint, OUT sends bigint,
    OUT changes_skipped bigint, OUT changes_reread bigint, OUT naps bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_decoding_totals' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.decoding_totals AS SELECT * FROM headway.decoding_totals_row();
COMMENT ON VIEW headway.decoding_totals IS 'the sums of headway.decoding, with those of dropped and temporary slots';

REVOKE ALL ON FUNCTION headway.decoding_rows(), headway.decoding_totals_row() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.decoding_rows(), headway.decoding_totals_row() TO pg_monitor;
GRANT SELECT ON headway.decoding_totals TO pg_monitor;
DROP FUNCTION headway.old_decoding_rows();
