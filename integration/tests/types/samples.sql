-- Samples of the built-in types, and of types made of them.

CREATE SCHEMA "Other";
GRANT USAGE ON SCHEMA "Other" TO PUBLIC;
CREATE TYPE mood AS ENUM ('sad', '', 'NULL', 'a "b", é');
ALTER TYPE mood ADD VALUE 'first' BEFORE 'sad';
CREATE DOMAIN "Other".positive AS numeric(10, 2) CHECK (VALUE > 0);
CREATE DOMAIN "Other"."select" AS "Other".positive[];
CREATE DOMAIN public.date AS int;
CREATE DOMAIN "Other".mood AS mood;
CREATE TYPE textrange AS RANGE (subtype = text, collation = "C");
CREATE TYPE int2range AS RANGE (subtype = int2);
CREATE TYPE floatrange AS RANGE (subtype = float8);
CREATE TYPE nested AS (m mood, t text[], r tstzrange, j jsonb, b bool);

CREATE FUNCTION some_point() RETURNS text RETURN format('(%s,%s)', some_float(17, 90), signed(3));
CREATE FUNCTION some_time() RETURNS text
    RETURN format('%s:%s:%s%s', upto(23), upto(59), upto(59), pick('', '.' || digits(6)));
CREATE FUNCTION some_date() RETURNS text
    RETURN format('%s-%s-%s%s', lpad((1 + upto(4000))::text, 4, '0'), 1 + upto(11), 1 + upto(27),
                  pick('', '', ' BC'));
CREATE FUNCTION some_timestamp() RETURNS text
    RETURN format('%s-%s-%s %s',
                  pick((1880 + upto(200))::text, (1000 + upto(290000))::text),
                  1 + upto(11), 1 + upto(27), some_time());
CREATE FUNCTION some_ipv6() RETURNS text
    RETURN several($$pick('0', '0', 'ffff', hex(1 + upto(3)))$$, 8, 8, ':');
CREATE FUNCTION lexeme() RETURNS text
    RETURN '''' || replace(replace('x' || words(), '\', '\\'), '''', '''''') || '''';

CREATE FUNCTION some_json(depth int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    child text := format('some_json(%s)', depth - 1);
    most int := CASE depth WHEN 1 THEN pick('3', '3', '40')::int ELSE 3 END;
BEGIN
    RETURN CASE upto(CASE depth WHEN 0 THEN 2 ELSE 6 END)
        WHEN 0 THEN pick('null', 'true', 'false')
        WHEN 1 THEN some_numeric()::numeric::text
        WHEN 2 THEN to_json(words())::text
        WHEN 3 THEN '[' || several(child, 0, most, ',') || ']'
        ELSE '{' || several($x$to_json(words()) || ':' || $x$ || child, 0, most, ',') || '}'
    END;
END $$;

CREATE FUNCTION some_query(depth int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE upto(CASE depth WHEN 0 THEN 0 ELSE 4 END)
        WHEN 0 THEN lexeme() || pick('', '', ':*', ':AD', ':B*C')
        WHEN 1 THEN '!' || some_query(depth - 1)
        ELSE format('(%s %s %s)', some_query(depth - 1), pick('&', '|', '<->', '<3>'),
                    some_query(depth - 1))
    END;
END $$;

-- A jsonpath's value or, if `test`, its predicate.
CREATE FUNCTION some_path(depth int, test bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE n int := depth - 1;
BEGIN
    IF test THEN
        RETURN CASE upto(CASE WHEN depth > 0 THEN 6 ELSE 2 END)
            WHEN 0 THEN format('(%s) %s (%s)', some_path(n, false),
                               pick('==', '!=', '<', '<=', '>', '>='), some_path(n, false))
            WHEN 1 THEN format('(%s) %s', some_path(n, false),
                               pick('starts with "a"', 'like_regex "^a"', 'like_regex "b" flag "qsim"'))
            WHEN 2 THEN format('exists (%s)', some_path(n, false))
            WHEN 3 THEN format(pick('!(%s)', '(%s) is unknown'), some_path(n, true))
            ELSE format('(%s) %s (%s)', some_path(n, true), pick('&&', '||'), some_path(n, true))
        END;
    END IF;
    RETURN CASE upto(CASE WHEN depth > 0 THEN 6 ELSE 0 END)
        WHEN 0 THEN pick('$', '$', '$x', 'null', 'true', '1.50', to_json(words())::text)
        WHEN 1 THEN format('(%s) %s (%s)', some_path(n, false), pick('+', '-', '*', '/', '%'),
                           some_path(n, false))
        WHEN 2 THEN format('%s(%s)', pick('+', '-'), some_path(n, false))
        WHEN 3 THEN format('(%s) ? (%s)', some_path(n, false), some_path(n, true))
        WHEN 4 THEN format('(%s)[1 to last, %s]', some_path(n, upto(5) = 0), some_path(n, false))
        ELSE format('(%s)%s', some_path(n, upto(5) = 0), pick(
            '.a', '.*', '[*]', '.**', '.**{2}', '.**{1 to last}', '.**{last}', '.type()', '.size()',
            '.abs()', '.floor()', '.ceiling()', '.double()', '.keyvalue()', '.datetime()',
            '.datetime("HH24")'))
    END;
END $$;

INSERT INTO samples (type, random, edges) VALUES
('bool', $$pick('t', 'f')$$, DEFAULT),
('int2', 'signed(4)', '{-32768, 32767}'),
('int4', 'signed(9)', '{-2147483648, 2147483647}'),
('int8', 'signed(18)', '{-9223372036854775808, 9223372036854775807}'),
('oid', 'upto(999999999)', '{4294967295}'),
('xid', 'upto(999999999)', '{4294967295}'),
('cid', 'upto(999999999)', '{4294967295}'),
('xid8', 'upto(999999999)', '{18446744073709551615}'),
('tid', $$format('(%s,%s)', upto(999999999), upto(65535))$$, '{"(4294967295,65535)"}'),
('pg_lsn', $$hex(1 + upto(7)) || '/' || hex(1 + upto(7))$$, '{0/0, FFFFFFFF/FFFFFFFF}'),
('float4', 'some_float(9, 27)',
 '{NaN, Infinity, -Infinity, 0, -0, 1e-45, 3.4028235e38, 1e6, 999999, 1e5, 1e-4, 1e-5, 16777216,
   33554448, 134217728, 5.3687091e8, 9e9, 1.5e10, 0.001}'),
('float8', 'some_float(17, 290)',
 '{NaN, Infinity, -Infinity, 0, -0, 5e-324, 1.7976931348623157e308, 1e15, 999999999999999, 1e14,
   1e-4, 1e-5, 1e23, 9007199254740992, 18014398509481992, 2.2250738585072014e-308, 0.5, 2.5}'),
('numeric', $$some_numeric() || pick('', 'e' || signed(2))$$,
 '{NaN, Infinity, -Infinity, 0, 0.000, -0.00001, 10000, 1e300, -1e-300, 1e2000, 1e-2000}'),
('numeric(7, -2)', 'signed(8)', DEFAULT),
('money', $$signed(15) || '.' || digits(2)$$, '{0, -0.05, -92233720368547758.08, 92233720368547758.07}'),
('text', 'words()', ARRAY['', 'NULL', 'nUll', repeat('é', 200), repeat('long ', 3000)]),
('varchar(12)', 'words()', DEFAULT),
('char(12)', 'words()', DEFAULT),
('bpchar', 'words()', DEFAULT),
('name', 'words()', ARRAY[repeat('n', 63)]),
('refcursor', 'words()', DEFAULT),
('"char"', $$drawn('a\" ''', 1)$$, ARRAY['', '\200', '\377']),
('bytea', $$'\x' || hex(2 * upto(12))$$, ARRAY['\x005c7f80ff']),
('uuid', 'hex(32)', DEFAULT),
('bit(9)', $$drawn('01', 9)$$, DEFAULT),
('varbit', $$drawn('01', upto(40))$$, DEFAULT),
('date', 'some_date()',
 '{infinity, -infinity, 4714-11-24 BC, 5874897-12-31, 0001-01-01, 0001-12-31 BC, 2000-02-29, 1900-03-01}'),
('time', 'some_time()', '{00:00, 24:00, 23:59:59.999999}'),
('time(2)', 'some_time()', DEFAULT),
('timetz', $$some_time() || pick('+', '-') || upto(15) || pick('', ':30', ':00:07')$$, '{24:00-15:59:59}'),
('timestamp', 'some_timestamp()',
 '{infinity, -infinity, 4714-11-24 00:00 BC, 294276-12-31 23:59:59.999999, 1999-12-31 23:59:59.5}'),
('timestamptz', $$pick(some_timestamp(), some_date() || ' ' || some_time())$$,
 '{infinity, -infinity, 4714-11-25 00:00+00 BC, 294276-12-31 23:59:59+00, 0001-01-01 00:00+00,
   2024-03-10 06:59:59.999999+00, 2024-03-10 07:00+00, 2024-11-03 05:59:59+00, 2024-11-03 06:00+00,
   1883-11-18 16:59:59.5+00, 1969-12-31 23:59:59.5+00, 9999-12-31 23:00+00, 10000-07-01 00:00+00}'),
('timestamp(3) with time zone', 'some_timestamp()', DEFAULT),
('interval',
 $$format('%s mons %s days %s seconds', pick('0', signed(1), signed(8)), pick('0', signed(1), signed(8)),
          pick('0', signed(1), signed(2) || '.' || digits(6), signed(11)))$$,
 '{0, 1 year, -1 sec, 1 min, -0.5 sec, -2147483648 mons -2147483648 days, 2562047788 hours}'),
('interval day to second(1)', $$signed(6) || '.25 seconds'$$, DEFAULT),
('interval year', $$signed(3) || ' years'$$, DEFAULT),
('json', 'some_json(1)', '{" [1,  2] "}'),
('jsonb', 'some_json(3)',
 ARRAY['{}', '[]', '1e40', '"\u001f\u007f\b\f/"', repeat('[', 2000) || repeat(']', 2000)]),
('jsonpath', $$pick('', 'strict ') || some_path(3, upto(2) = 0)$$, ARRAY['$ ? (@.a[*] > 1).b']),
('xml', $$'<a>' || drawn('abé ', upto(5)) || '</a>'$$,
 ARRAY['', 'text', E'\n<a/>', E'<?xml version="1.0"?>\n<a/>', '<?xml-stylesheet href="a"?><a/>',
       '<?xml version = ''1.1'' encoding="UTF-8" ?><a/>', E'<?xml version="1.0" standalone="yes"?>\n<a/>']),
('inet', $$pick(several('upto(255)', 4, 4, '.'), some_ipv6()) || pick('', '/' || upto(32))$$,
 '{::, ::1, ::2, 1::, ::1.2.3.4, ::ffff:1.2.3.4, ::0.1.0.0, 1:0:0:2:0:0:3:4, 1:0:2:3:4:5:6:7, ::/0}'),
('cidr', $$network((some_ipv6() || '/' || upto(128))::inet)$$, '{0.0.0.0/0, 10.1.0.0/16, 1.2.3.4/32}'),
('macaddr', 'hex(12)', DEFAULT),
('macaddr8', 'hex(16)', DEFAULT),
('point', 'some_point()', '{"(NaN,-Infinity)"}'),
('lseg', $$several('some_point()', 2, 2, ',')$$, DEFAULT),
('box', $$several('some_point()', 2, 2, ',')$$, DEFAULT),
('path', $$format(pick('[%s]', '(%s)'), several('some_point()', 1, 4, ','))$$, DEFAULT),
('polygon', $$'(' || several('some_point()', 1, 4, ',') || ')'$$, DEFAULT),
('line', $$format('{1,%s,%s}', some_float(17, 90), signed(3))$$, DEFAULT),
('circle', $$format('<%s,%s>', some_point(), digits(3))$$, DEFAULT),
('int2vector', $$several('signed(4)', 0, 4, ' ')$$, DEFAULT),
('oidvector', $$several('upto(99999)', 0, 4, ' ')$$, DEFAULT),
('pg_snapshot', $$format('%s:900:%s', 1 + upto(9), pick('', '20', '20,30,40'))$$, DEFAULT),
('txid_snapshot', $$format('%s:99999999999:%s', 1 + upto(9), pick('', '20,99999999998'))$$, DEFAULT),
('tsvector', $$several($x$lexeme() || pick('', ':1', ':2A,7B,9C,16383')$x$, 0, 5, ' ')$$, DEFAULT),
('tsquery', 'some_query(4)', ARRAY['', (SELECT string_agg('w' || n, '|') FROM generate_series(1, 200) n)]),
('int4range', $$some_range('signed(9)', 'int4')$$, '{empty}'),
('int8range', $$some_range('signed(18)', 'int8')$$, '{empty}'),
('int2range', $$some_range('signed(4)', 'int2')$$, DEFAULT),
('numrange', $$some_range('some_numeric()', 'numeric')$$, ARRAY['[1,' || repeat('1234', 90) || ']']),
('daterange', $$some_range('some_date()', 'date')$$, '{"[-infinity,infinity]"}'),
('tsrange', $$some_range('some_timestamp()', 'timestamp')$$, DEFAULT),
('tstzrange', $$some_range('some_timestamp()', 'timestamptz')$$, DEFAULT),
('floatrange', $$some_range('some_float(17, 90)', 'float8')$$, DEFAULT),
('textrange', $$some_range($x$drawn('ab ,()[]', upto(4))$x$, 'text COLLATE "C"')$$,
 ARRAY['["""","\\"]', '[ab,' || repeat('z', 300) || ')']),
('regclass', $$pick('samples', 'pg_class')$$, DEFAULT),
('regtype', $$pick('int', 'mood[]', 'public.date', 'bit')$$, '{0, 999999}'),
('regproc', $$pick('upto', 'now')$$, '{0}'),
('regprocedure', $$pick('drawn(text, int)', 'abs(int8)')$$, DEFAULT),
('regoper', $$'||/'$$, '{0}'),
('regoperator', $$pick('+(int, int)', '-(NONE, int2)')$$, DEFAULT),
('regconfig', $$'english'$$, DEFAULT),
('regdictionary', $$'simple'$$, DEFAULT),
('regcollation', $$'"C"'$$, DEFAULT),
('regnamespace', $$pick('public', 'pg_catalog')$$, DEFAULT),
('regrole', $$'postgres'$$, DEFAULT),
('mood', $$pick('sad', '', 'NULL', 'a "b", é', 'first')$$, DEFAULT),
('"Other".mood', $$'sad'$$, DEFAULT),
('"Other".positive', '1 + upto(999)', DEFAULT),
('"Other"."select"', $$'{' || several('1 + upto(9)', 0, 3, ',') || '}'$$, DEFAULT),
('public.date', 'signed(3)', DEFAULT),
('nested',
 $$ROW('a "b", é', ARRAY[words(), NULL], some_range('some_timestamp()', 'timestamptz'), some_json(1),
       pick('t', NULL))::nested$$, ARRAY['(,,,,)']);

INSERT INTO samples (type, random, edges)
SELECT rngmultitypid::regtype, format($$'{' || several(%L, 0, 3, ',') || '}'$$, random),
       CASE WHEN rngsubtype::regtype::text ~ 'int|num' THEN
           ARRAY[(SELECT format('{%s}', string_agg(format('[%s,%s)', 3 * n, 3 * n + 1), ','))
                  FROM generate_series(1, 9) n)] END
FROM samples JOIN pg_range ON rngtypid = to_regtype(type);

DO $$ BEGIN
    IF current_setting('server_version_num')::int >= 170000 THEN
        UPDATE samples SET edges = edges || '{infinity, -infinity}' WHERE type = 'interval';
        UPDATE samples SET edges = edges || ARRAY[
            '$.bigint().boolean().date().integer().number().string().decimal().decimal(4).decimal(4,-2)',
            '$.time().time(1).time_tz(2).timestamp(3).timestamp_tz()'] WHERE type = 'jsonpath';
    END IF;
END $$;
