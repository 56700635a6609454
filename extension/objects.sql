CREATE FUNCTION headway.status_rows(
    OUT feature text, OUT setting text, OUT active boolean, OUT detail text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'headway_status' LANGUAGE C STRICT VOLATILE PARALLEL RESTRICTED;

CREATE VIEW headway.status AS SELECT * FROM headway.status_rows();
COMMENT ON VIEW headway.status IS 'each feature''s setting, whether it is active, and why not';

CREATE FUNCTION headway.reset_stats() RETURNS void
AS 'MODULE_PATHNAME', 'headway_reset_stats' LANGUAGE C STRICT VOLATILE;
COMMENT ON FUNCTION headway.reset_stats() IS 'zeroes the counters of all views';

CREATE FUNCTION headway.advise(
    OUT setting text, OUT effect text, OUT evidence text, OUT statement text)
RETURNS SETOF record LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp
AS $advise$
-- Fails with a hint unless the module is preloaded.
SELECT FROM headway.status_rows();
-- The advice goes here
$advise$;
COMMENT ON FUNCTION headway.advise() IS 'which setting would help this workload or hurts it';

REVOKE ALL ON FUNCTION headway.status_rows(), headway.advise(), headway.reset_stats() FROM PUBLIC;
GRANT USAGE ON SCHEMA headway TO pg_monitor;
GRANT EXECUTE ON FUNCTION headway.status_rows(), headway.advise() TO pg_monitor;
GRANT SELECT ON headway.status TO pg_monitor;
