-- `samples` has a row for each type under test: its edge values, and an expression for the text of a
-- random one. `fill` stores them bare, in arrays and in composites.

CREATE TABLE samples (id serial PRIMARY KEY, type text, random text, edges text[] DEFAULT '{}');

CREATE FUNCTION upto(n int) RETURNS int RETURN floor(random() * (n + 1.0))::int;
CREATE FUNCTION pick(VARIADIC choices text[]) RETURNS text
    RETURN choices[1 + upto(cardinality(choices) - 1)];

-- Between `low` and `high` values of an expression, joined.
CREATE FUNCTION several(expression text, low int, high int, separator text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE joined text;
BEGIN
    EXECUTE format('SELECT string_agg((%s)::text, $1) FROM generate_series(1, $2)', expression)
        INTO joined USING separator, low + upto(high - low);
    RETURN coalesce(joined, '');
END $$;

CREATE FUNCTION drawn(alphabet text, n int) RETURNS text
    RETURN (SELECT coalesce(string_agg(substr(alphabet, 1 + upto(length(alphabet) - 1), 1), ''), '')
            FROM generate_series(1, n));
CREATE FUNCTION digits(n int) RETURNS text RETURN drawn('00123456789', 1 + upto(n - 1));
CREATE FUNCTION hex(n int) RETURNS text RETURN drawn('0123456789abcdef', n);
CREATE FUNCTION words() RETURNS text RETURN drawn(E'abcXé ,;"''\\(){}[]\t\n\x0b\x01', upto(9));
CREATE FUNCTION signed(n int) RETURNS text RETURN pick('', '-') || digits(n);
CREATE FUNCTION some_numeric() RETURNS text RETURN signed(20) || pick('', '.' || digits(20));
CREATE FUNCTION some_float(places int, exponent int) RETURNS text
    RETURN signed(1) || '.' || digits(places) || 'e'
        || pick((upto(2 * exponent) - exponent)::text, (upto(32) - 8)::text);

-- A range's text, from two random bounds.
CREATE FUNCTION some_range(bound text, subtype text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE bounds text[];
BEGIN
    EXECUTE format($x$SELECT array_agg(regexp_replace(t, '(["\\])', '\\\1', 'g') ORDER BY t::%2$s)
                      FROM (SELECT (%1$s)::text AS t FROM generate_series(1, 2)) s$x$, bound, subtype)
        INTO bounds;
    RETURN format('%s%s,%s%s', pick('[', '('), pick('', '"' || bounds[1] || '"', '"' || bounds[1] || '"'),
                  pick('', '"' || bounds[2] || '"', '"' || bounds[2] || '"'), pick(']', ')'));
END $$;

CREATE PROCEDURE make_tables() LANGUAGE plpgsql AS $$
DECLARE sample samples;
BEGIN
    FOR sample IN SELECT * FROM samples LOOP
        EXECUTE format('CREATE TYPE pair_%s AS (a bool, b %2$s, c int2, d %2$s)', sample.id, sample.type);
        EXECUTE format('CREATE TABLE sample_%s (bare %2$s, list %2$s[], pair pair_%1$s)',
                       sample.id, sample.type);
    END LOOP;
END $$;

-- Gives each type's table its edge values and `count` random ones. With its two predecessors, each
-- also goes into an array of one of several shapes.
CREATE PROCEDURE fill(count int) LANGUAGE plpgsql AS $$
DECLARE sample samples;
BEGIN
    FOR sample IN SELECT * FROM samples ORDER BY id LOOP
        EXECUTE format($x$
            WITH texts AS MATERIALIZED (
                SELECT unnest($1) AS t UNION ALL SELECT (%3$s)::text FROM generate_series(1, $2)
            ), items AS (
                SELECT t::%2$s AS v, '"' || regexp_replace(t, '(["\\])', '\\\1', 'g') || '"' AS item
                FROM texts
            )
            INSERT INTO sample_%1$s
            SELECT v, format(
                replace(pick('{}', '{%%s,%%s,%%s}', '{%%s,NULL,%%s}', '{{%%s},{%%s}}',
                             '[-1:0][3:3][1:2]={{{%%s,NULL}},{{%%s,%%s}}}'), ',', $3),
                item, lag(item, 1, item) OVER (), lag(item, 2, item) OVER ()
            )::%2$s[], ROW(true, v, 7, lag(v) OVER ())::pair_%1$s
            FROM items
        $x$, sample.id, sample.type, sample.random)
        USING sample.edges, count,
            (SELECT typdelim::text FROM pg_type WHERE oid = to_regtype(sample.type));
    END LOOP;
END $$;
