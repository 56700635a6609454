-- Tables of every kind that parallel apply tells apart, and a seeded load on them.
CREATE TABLE log (n int);
CREATE TABLE keyed (id int PRIMARY KEY, value int, filler text);
CREATE TABLE uniq (id int PRIMARY KEY, code int UNIQUE);
CREATE TABLE numbers (id numeric PRIMARY KEY, value int);
CREATE TABLE keyless (id int, value int);
ALTER TABLE keyless REPLICA IDENTITY FULL;
CREATE TABLE parted (id int PRIMARY KEY, value int) PARTITION BY HASH (id);
CREATE TABLE parted_0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE parted_1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE gappy (id int PRIMARY KEY, value int);
CREATE TYPE parity AS ENUM ('even', 'odd');
CREATE TYPE label AS (parity parity, number numeric);
CREATE TABLE labelled (id label UNIQUE, value int);
ALTER TABLE labelled REPLICA IDENTITY FULL;
CREATE TABLE audit (state bigint);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TABLE typed (id int PRIMARY KEY, value positive);
CREATE TABLE sited (id int PRIMARY KEY, value int);
CREATE TABLE common AS SELECT generate_series(0, 39) AS id, 0 AS value;
ALTER TABLE common ADD PRIMARY KEY (id);
CREATE TABLE fresh (id int PRIMARY KEY, code text);

CREATE FUNCTION random_change(n int, spread int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    a int := random(1, spread);
    b int := random(1, spread);
BEGIN
    CASE random(1, 23)
    WHEN 1, 2, 3 THEN
        INSERT INTO keyed VALUES (a, n) ON CONFLICT (id) DO UPDATE SET value = keyed.value # n;
    WHEN 4 THEN
        UPDATE keyed SET id = b WHERE id = a AND NOT EXISTS (SELECT FROM keyed WHERE id = b);
    WHEN 5 THEN
        DELETE FROM keyed WHERE id = a;
    WHEN 6 THEN
        UPDATE keyed SET filler = (SELECT string_agg(md5(i || '-' || n), '') FROM generate_series(1, 100) i) WHERE id = a;
    WHEN 7 THEN
        IF n % 4 = 0 THEN
            DELETE FROM uniq WHERE id = a OR code = b;
            INSERT INTO uniq VALUES (a, b);
        END IF;
    WHEN 8 THEN
        DELETE FROM numbers WHERE id = a;
    WHEN 9 THEN
        INSERT INTO numbers VALUES (round(a, n % 3), n) ON CONFLICT (id) DO UPDATE SET value = n;
    WHEN 10 THEN
        INSERT INTO keyless VALUES (a, n);
    WHEN 11 THEN
        DELETE FROM keyless WHERE id % 50 = a % 50 AND n % 5 = 0;
    WHEN 12 THEN
        INSERT INTO parted VALUES (a, n) ON CONFLICT (id) DO UPDATE SET value = n;
    WHEN 13 THEN
        UPDATE parted SET id = b WHERE id = a AND NOT EXISTS (SELECT FROM parted WHERE id = b);
    WHEN 14 THEN
        INSERT INTO labelled VALUES (((enum_range(NULL::parity))[1 + b % 2], round(a, n % 3)), n)
            ON CONFLICT (id) DO UPDATE SET value = n;
    WHEN 15 THEN
        DELETE FROM labelled WHERE (id).number = a;
    WHEN 16 THEN
        INSERT INTO keyed SELECT g, n FROM generate_series(a, a + 4) g ON CONFLICT DO NOTHING;
    WHEN 17 THEN
        INSERT INTO typed VALUES (a, n) ON CONFLICT (id) DO UPDATE SET value = n;
    WHEN 18 THEN
        INSERT INTO sited SELECT g, n FROM generate_series(a, a + 2) g ON CONFLICT (id) DO UPDATE SET value = n;
    WHEN 19 THEN
        UPDATE common SET value = n WHERE id = a % 40;
    WHEN 20 THEN
        UPDATE keyless SET value = value + 1 WHERE id = a AND value % 3 = n % 3;
    WHEN 21 THEN
        INSERT INTO fresh VALUES (a, n) ON CONFLICT (id) DO UPDATE SET code = md5(n::text);
    WHEN 22 THEN
        DELETE FROM sited WHERE id = a;
    ELSE
        UPDATE gappy SET value = n WHERE id = a % 100;
    END CASE;
END $$;

-- Transaction n logs n, so a reader can tell a prefix of the commit order.
-- They come in bursts, so that a fault meets work in progress.
CREATE PROCEDURE random_load(seed int, first int, last int) LANGUAGE plpgsql AS $$
DECLARE
    spread int := (ARRAY[20, 300, 5000])[1 + seed % 3];
BEGIN
    PERFORM setseed(1.0 / (seed * 1000 + first));
    FOR n IN first..last LOOP
        PERFORM set_config('synchronous_commit', CASE WHEN n % 30 = 0 THEN 'on' ELSE 'off' END, true);
        PERFORM pg_sleep(0.01) WHERE n % 30 = 1;
        INSERT INTO log VALUES (n);
        PERFORM random_change(n, spread)
            FROM generate_series(1, CASE WHEN random() < 0.002 THEN 1500 ELSE random(1, 4) END);
        IF random() < 0.002 THEN
            TRUNCATE keyless;
        END IF;
        COMMIT;
    END LOOP;
END $$;
