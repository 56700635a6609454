
CREATE FUNCTION headway.wal_senders_rows(
    OUT pid integer, OUT early_bytes bigint, OUT buffer_read_bytes bigint, OUT file_read_bytes bigint,
    OUT sends_early boolean, OUT held boolean, OUT waiting_for_quorum boolean,
    OUT standby_protects_pages boolean, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_wal_senders' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.wal_senders AS SELECT * FROM headway.wal_senders_rows();
COMMENT ON VIEW headway.wal_senders IS 'what each walsender sent early, where it read, and whether it is held';

CREATE FUNCTION headway.wal_receiver_rows(
    OUT synced_lsn pg_lsn, OUT confirmed_lsn pg_lsn, OUT published_lsn pg_lsn, OUT replay_limit pg_lsn,
    OUT early_bytes bigint, OUT bytes_discarded bigint, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_wal_receiver' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.wal_receiver AS SELECT * FROM headway.wal_receiver_rows();
COMMENT ON VIEW headway.wal_receiver IS 'how far this standby''s WAL is synced, confirmed and open to replay';

REVOKE ALL ON FUNCTION headway.wal_senders_rows(), headway.wal_receiver_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.wal_senders_rows(), headway.wal_receiver_rows() TO pg_monitor;
GRANT SELECT ON headway.wal_senders, headway.wal_receiver TO pg_monitor;

CREATE FUNCTION headway.early_send_rows(
    OUT commits bigint, OUT standby_wait_ms float8, OUT wait_saved_ms float8, OUT stats_reset timestamptz)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_early_send' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.early_send AS SELECT * FROM headway.early_send_rows();
COMMENT ON VIEW headway.early_send IS 'how long commits waited for standbys, and how much longer they would have';

REVOKE ALL ON FUNCTION headway.early_send_rows() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION headway.early_send_rows() TO pg_monitor;
GRANT SELECT ON headway.early_send TO pg_monitor;
