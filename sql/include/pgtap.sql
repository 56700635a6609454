-- Becomes pgtap.sql, which a pgTAP suite reads after "\set ECHO none".
\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS pg_headway;
SELECT to_regnamespace('pgtap') IS NULL AS pgtap_is_missing \gset
\if :pgtap_is_missing
CREATE SCHEMA pgtap;
GRANT USAGE ON SCHEMA pgtap TO PUBLIC;
SET search_path = pgtap;
-- pgTAP goes here
\endif
SET search_path = public, pgtap;
RESET client_min_messages;
