-- The tables and functions of Headway::Churn.  A table always holds the rows
-- 1..n of one generation, so that any mixture of old and new pages shows.
CREATE EXTENSION bloom;
CREATE EXTENSION pageinspect;
CREATE EXTENSION pg_prewarm;
CREATE EXTENSION pg_visibility;
CREATE TABLESPACE elsewhere LOCATION '';

CREATE TYPE churned AS (id int, generation int, place int, tags int[], spot point, filler text);

CREATE FUNCTION rows_of(generation int, count int) RETURNS SETOF churned LANGUAGE sql AS $$
	SELECT i, generation, i, ARRAY[i % 3, i + 10], point(i, i % 7), repeat(md5(i::text), 8)
	FROM generate_series(1, count) i
$$;

-- Makes a table with an index of every kind, and then fills it.
CREATE PROCEDURE build(name text, generation int, count int) LANGUAGE plpgsql AS $$
BEGIN
	EXECUTE format('CREATE TABLE %1$I (LIKE churned, PRIMARY KEY (id));
		CREATE INDEX %1$s_brin ON %1$I USING brin (place) WITH (pages_per_range = 1);
		CREATE INDEX ON %1$I USING hash (filler);
		CREATE INDEX ON %1$I USING gin (tags) WITH (gin_pending_list_limit = 64);
		CREATE INDEX ON %1$I USING bloom ((id * 0));
		CREATE INDEX ON %1$I USING gist (spot);
		CREATE INDEX %1$s_spgist ON %1$I USING spgist (left(filler, 32));
		INSERT INTO %1$I SELECT * FROM rows_of(%2$s, %3$s)', name, generation, count);
END $$;

-- Says what is wrong with a table that build() made, or with one of its indexes.
CREATE FUNCTION problems_of(name text) RETURNS SETOF text LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
	expected bigint;
	found bigint;
	is_whole boolean;
	condition text;
BEGIN
	EXECUTE format('SELECT count(*), count(*) = coalesce(max(id), 0) AND count(DISTINCT generation) <= 1
		AND bool_and(filler = repeat(md5(id::text), 8)) IS NOT FALSE FROM %I', name) INTO expected, is_whole;
	IF NOT is_whole THEN
		RETURN NEXT name || ' has wrong rows';
	END IF;
	FOREACH condition IN ARRAY ARRAY['id > 0', 'place > 0', 'id * 0 = 0', $q$tags && '{0,1,2}'$q$, $q$spot <@ box '(0,0),(9999,9)'$q$,
		$q$left(filler, 32) ~>=~ '0'$q$,
		'filler = ANY (ARRAY(SELECT repeat(md5(i::text), 8) FROM generate_series(1, 1000) i))']
	LOOP
		EXECUTE format('SELECT count(*) FROM %I WHERE %s', name, condition) INTO found;
		IF found <> expected THEN
			RETURN NEXT format('%s has %s rows, but %s where %s', name, expected, found, condition);
		END IF;
	END LOOP;
END $$;

-- Reads every page that a relation uses.  A hash index grows by writing its new
-- last page before the WAL for it is flushed, so a cut can leave that page torn,
-- on stock too.  The metapage does not count it then, and it is never read.
CREATE FUNCTION read_pages(relation pg_class) RETURNS bigint LANGUAGE sql AS $$
	SELECT pg_prewarm(relation.oid, last_block => CASE
		WHEN relation.relam = (SELECT oid FROM pg_am WHERE amname = 'hash')
		-- Up to 512 buckets, each step of growth doubles them.
		THEN (SELECT (1 << ovflpoint::int) + spares[ovflpoint + 1]
			FROM hash_metapage_info(get_raw_page(relation.relname, 0)))
		END)
$$;

CALL build('churned_0', 0, 100);
CALL build('churned_1', 0, 100);
CREATE UNLOGGED TABLE unlogged_0 (LIKE churned, PRIMARY KEY (id));
CREATE UNLOGGED TABLE unlogged_1 (LIKE churned, PRIMARY KEY (id));

-- Wide keys fill many index pages, which VACUUM then deletes for the next rows to reuse.
CREATE TABLE reused (client int, key text STORAGE PLAIN);
CREATE INDEX reused_btree ON reused (client, key);
CREATE INDEX ON reused USING gin ((ARRAY[key])) WITH (gin_pending_list_limit = 64);
CREATE INDEX ON reused USING spgist (key);

CREATE FUNCTION problems_of_reused() RETURNS SETOF text LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = on AS $$
	SELECT 'reused has ' || total || ' rows, and its indexes ' || found::text
	FROM (SELECT count(*) AS total, array_agg(key) AS keys FROM reused) whole, bt_index_check('reused_btree', true),
		LATERAL (SELECT ARRAY[(SELECT count(*) FROM reused WHERE ARRAY[key] && keys), (SELECT count(*) FROM reused WHERE key ~>=~ '0')] AS found) f
	WHERE total <> ANY (found)
$$;

-- An extension adds pages to these by generic WAL, and notes each in generic_pages.
CREATE TABLE generic_0 ();
CREATE TABLE generic_1 ();
CREATE TABLE generic_pages (relation regclass, block int, value int);

CREATE DATABASE origin;
\connect origin
CREATE TABLE notes (note text);
CREATE TABLE far_notes (note text) TABLESPACE elsewhere;
