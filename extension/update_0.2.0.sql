CREATE OR REPLACE FUNCTION headway.advise(
    OUT setting text, OUT effect text, OUT evidence text, OUT statement text)
RETURNS SETOF record LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp
AS $advise$
-- Fails with a hint unless the module is preloaded.
SELECT FROM headway.status_rows();
-- The advice goes here
$advise$;
