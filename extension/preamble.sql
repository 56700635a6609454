\echo Use "CREATE EXTENSION pg_headway" or "ALTER EXTENSION pg_headway UPDATE" to load this file. \quit

-- Any role may have made the schema beforehand.  None of its functions and
-- operators may be picked below, and it must not be able to swap the schema for
-- one with views of its own.
SET LOCAL search_path = pg_catalog, pg_temp;
ALTER SCHEMA headway OWNER TO CURRENT_USER;

