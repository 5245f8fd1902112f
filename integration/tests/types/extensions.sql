-- Samples of the types of contrib, and of PostGIS and pgvector in the versions that
-- integration/install has them for.

CREATE EXTENSION citext;
CREATE EXTENSION earthdistance CASCADE;
CREATE EXTENSION hstore;
CREATE EXTENSION intarray;
CREATE EXTENSION isn;
CREATE EXTENSION lo;
CREATE EXTENSION ltree;
CREATE EXTENSION seg;

CREATE FUNCTION some_label() RETURNS text RETURN drawn('abc_9', 1 + upto(16));
CREATE FUNCTION some_match() RETURNS text RETURN some_label() || drawn('%@*', upto(2));
CREATE FUNCTION some_count() RETURNS text
    RETURN pick('', '', '{0}', '{3}', '{,}', '{,4}', '{2,}', '{1,1}', '{2,65534}', '{65535}');

CREATE FUNCTION some_condition(operand text, depth int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE upto(CASE depth WHEN 0 THEN 0 ELSE 4 END)
        WHEN 0 THEN several(operand, 1, 1, '')
        WHEN 1 THEN '!' || some_condition(operand, depth - 1)
        ELSE format('(%s %s %s)', some_condition(operand, depth - 1), pick('&', '|'),
                    some_condition(operand, depth - 1))
    END;
END $$;

CREATE FUNCTION some_cube(dimensions int) RETURNS text
    RETURN several(format($$'(' || several('some_float(17, 90)', %s, %1$s, ',') || ')'$$, dimensions), 1, 2, ',');

CREATE FUNCTION some_seg() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    bounds text[] := ARRAY(SELECT t FROM (
        SELECT signed(1) || pick('', '.' || digits(7)) || 'e' || pick((upto(12) - 6)::text, signed(1)) AS t
        FROM generate_series(1, 2)) s ORDER BY t::float4);
    -- Older minor releases misprint an interval with this mark.
    marks text := '<> ' || CASE WHEN '1..~2'::seg::text ~ '~' THEN '~' ELSE '' END;
BEGIN
    RETURN format(pick('%5$s%2$s', '%1$s%2$s .. %3$s%4$s', '%1$s%2$s ..', '.. %3$s%4$s', '%2$s (+-) 0.25'),
                  drawn(marks, 1), bounds[1], drawn(marks, 1), bounds[2], drawn('<>~ ', 1));
END $$;

-- `?` has the check digit computed, and `!` marks the number as corrected.
CREATE FUNCTION some_ean(prefix text) RETURNS text
    RETURN prefix || drawn('0123456789', 12 - length(prefix)) || pick('?', '?', '0!');
CREATE FUNCTION some_book() RETURNS text RETURN some_ean(pick('978', '9789', '97899', '978999', '9791', '97910'));

INSERT INTO samples (type, random, edges) VALUES
('citext', 'words()', DEFAULT),
('lo', 'upto(999999999)', DEFAULT),
('hstore', $$several($x$hstore(words(), pick(words(), NULL))$x$, 0, 5, ',')$$, DEFAULT),
('ltree', $$several('some_label()', 0, 4, '.')$$, DEFAULT),
('lquery',
 $$several($x$pick('*', pick('', '!') || several('some_match()', 1, 3, '|')) || some_count()$x$, 1, 4, '.')$$,
 ARRAY[repeat('l', 255)]),
('ltxtquery', $$some_condition('some_match()', 4)$$,
 ARRAY['!!a', '!(a | b) | c', (SELECT string_agg('w' || n, ' | ') FROM generate_series(1, 200) n)]),
('query_int', $$some_condition('signed(9)', 4)$$, ARRAY['!!1', '-2147483648 & (0 | 2147483647)']),
('cube', 'some_cube(1 + upto(4))', ARRAY['()', '(0),(-0)', '(NaN),(NaN)', '(1,2),(1,2)', '(-Infinity),(Infinity)']),
('earth', 'll_to_earth(upto(90), upto(180))', DEFAULT),
('seg', 'some_seg()',
 '{0, -0, 0.000, 10, 100, 1e4, 1.0e2, 12.5, 12345.6, 99999.95, 0.0001, 0.00001, 1e-45, 3.4e38, ~1, 1 .. 1.00}'),
('ean13', $$pick(some_ean(''), some_book())$$, '{0000000000000, 999999999999?}'),
('isbn13', 'some_book()', DEFAULT),
('isbn', 'some_book()', '{039304002X}'),
('ismn13', $$some_ean('9790')$$, DEFAULT),
('ismn', $$some_ean('9790')$$, DEFAULT),
('issn13', $$some_ean('977')$$, DEFAULT),
('issn', $$some_ean('977')$$, DEFAULT),
('upc', $$some_ean('0')$$, '{000000000000}');

-- Between `low` and `high` points, the last of which is the first again if `closed`.
CREATE FUNCTION some_points(axes text, low int, high int, closed bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE points text := several(
    format($x$several('signed(1) || ''.'' || digits(17)', %s, %1$s, ' ')$x$, 2 + length(axes)), low, high, ',');
BEGIN
    RETURN '(' || points || CASE WHEN closed THEN ',' || split_part(points, ',', 1) ELSE '' END || ')';
END $$;

-- The WKT of a shape. `geography` takes only those that are `simple`.
CREATE FUNCTION some_shape(axes text, simple bool, depth int) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    kind text := (ARRAY['POINT', 'LINESTRING', 'POLYGON', 'MULTIPOINT', 'MULTILINESTRING', 'MULTIPOLYGON',
                        'GEOMETRYCOLLECTION', 'CIRCULARSTRING', 'COMPOUNDCURVE', 'CURVEPOLYGON', 'MULTICURVE',
                        'MULTISURFACE', 'POLYHEDRALSURFACE', 'TRIANGLE', 'TIN'])[1 + upto(14 - 8 * simple::int)];
    point text := format('some_points(%L, 1, 1, false)', axes);
    line text := format('some_points(%L, 2, 5, false)', axes);
    polygon text := format($x$'(' || several(%L, 1, 3, ',') || ')'$x$, format('some_points(%L, 3, 5, true)', axes));
    arc text := format($x$'CIRCULARSTRING %s' || some_points(%1$L, 4, 4, true)$x$, axes);
    triangle text := format($x$'(' || some_points(%L, 3, 3, true) || ')'$x$, axes);
BEGIN
    RETURN kind || ' ' || axes || ' ' || CASE
        WHEN upto(6) = 0 OR depth = 0 THEN 'EMPTY'
        WHEN kind = 'POINT' THEN several(point, 1, 1, '')
        WHEN kind = 'LINESTRING' THEN several(line, 1, 1, '')
        WHEN kind = 'POLYGON' THEN several(polygon, 1, 1, '')
        WHEN kind = 'CIRCULARSTRING' THEN some_points(axes, 3, 3, false)
        WHEN kind = 'TRIANGLE' THEN several(triangle, 1, 1, '')
        WHEN kind = 'COMPOUNDCURVE' THEN '(' || several(pick(line, arc), 1, 1, '') || ')'
        ELSE '(' || several(CASE kind
            WHEN 'MULTIPOINT' THEN point
            WHEN 'MULTILINESTRING' THEN line
            WHEN 'CURVEPOLYGON' THEN arc
            WHEN 'MULTICURVE' THEN pick(line, arc)
            WHEN 'TIN' THEN triangle
            WHEN 'GEOMETRYCOLLECTION' THEN format('some_shape(%L, %L, %s)', axes, simple, depth - 1)
            ELSE polygon
        END, 1, 3, ',') || ')'
    END;
END $$;

CREATE FUNCTION some_corner(axes int) RETURNS text
    RETURN several($$pick(some_float(17, 290), signed(2) || '.' || digits(17))$$, axes, axes, ' ');

DO $do$ BEGIN
    IF current_setting('server_version_num')::int / 10000 IN (15, 18) THEN
        CREATE EXTENSION postgis;
        INSERT INTO samples (type, random, edges) VALUES
        ('geometry', $$pick('', format('SRID=%s;', upto(998999))) || some_shape(pick('', 'Z', 'M', 'ZM'), false, 3)$$,
         ARRAY(SELECT some_shape(axes, false, 3) FROM unnest('{"", Z, M, ZM}'::text[]) axes, generate_series(1, 20))
         || ARRAY['GEOMETRYCOLLECTION(POINT EMPTY, TRIANGLE EMPTY)', 'POINT ZM EMPTY', 'POINT(NaN 1)',
                  repeat('GEOMETRYCOLLECTION(', 100) || 'POINT(1 2)' || repeat(')', 100),
                  -- A polygon with a hole but no outer ring.
                  '0103000000020000000000000001000000000000000000F03F000000000000F03F',
                  'LINESTRING' || some_points('', 2000, 2000, false)]),
        ('geography', $$pick('', 'SRID=4269;') || some_shape(pick('', 'Z', 'M', 'ZM'), true, 3)$$, DEFAULT),
        ('geometry(PointZ, 3857)', $$'POINT Z' || some_points('Z', 1, 1, false)$$, DEFAULT),
        ('geography(LineStringM)', $$'LINESTRING M' || some_points('M', 2, 4, false)$$, DEFAULT),
        ('box2d', $$format('BOX(%s,%s)', some_corner(2), some_corner(2))$$,
         '{"BOX(-0 1e-8,1.0000001e-8 1e15)", "BOX(0.1234567890123445 0.9999999999999999,1e23 999999999999999.9)",
           "BOX(-Infinity 5e-324,Infinity 0.1234567890123455)", "BOX(NaN 0,1.0000000000000015e200 1)"}'),
        ('box3d', $$format('BOX3D(%s,%s)', some_corner(3), some_corner(3))$$, DEFAULT),
        ('spheroid', $$format('SPHEROID["%s",%s,%s]', drawn('abc 84', 1 + upto(15)), some_float(17, 90), digits(3))$$,
         ARRAY['SPHEROID["WGS 84",6378137,298.257223563]']);
    END IF;
    IF current_setting('server_version_num')::int / 10000 = 18 THEN
        CREATE EXTENSION vector;
        INSERT INTO samples (type, random, edges) VALUES
        ('vector(3)', $$'[' || several('some_float(9, 27)', 3, 3, ',') || ']'$$, DEFAULT),
        ('halfvec', $$'[' || several($x$signed(4) || 'e-' || upto(9)$x$, 1, 9, ',') || ']'$$,
         '{"[0,-0,65504,-65504,6e-8,6.1e-5]"}'),
        ('sparsevec',
         $$format(pick('{}/%3$s', '{9:%s,%3$s:%2$s}/1000000000', '{1:%s,2:0}/%3$s'), some_float(9, 27),
                  some_float(9, 27), 10 + upto(999))$$, DEFAULT);
    END IF;
END $do$;
