-- One query a line. Each must give what PostgreSQL gives: columns, rows, tags and errors.

-- Constants and names
select 1, -2147483648, 2147483648, 9223372036854775808, 1.50, .5, 1e3, 1.5e-3, 'a', null, true
select 'it''s', E'a\tb\\\x41\101\u00e9\ud83d\ude00\'', $$a'b$$, $x$ $$ $x$, 'é'
select 1 as "A b", 2 Two, 3 as from, 4::int8, length('a')::text, case when true then 1 end, (select 1 as x)
select /* a /* b */ */ 1 -- c
select
;
select 1; ; select 2
select E'\xff'
select 'a
select "a
select 1 /* a
select ""
select 1a
selec 1
select 1 +
select (1
select 1 2
select 1 < 2 < 3
select $1
select nope
select t.a
select *

-- Arithmetic
select 1 + 2 * 3, (1 + 2) * 3, 7 / 2, -7 / 2, -7 % 3, - (1 + 1), + 4, 2 - -1, 1::int2 + 1::int2, 1 + 1::int8
select 2147483647 + 1
select 9223372036854775807 * 2
select 32767::int2 + 1::int2
select -2147483648 / -1
select 1 / 0
select 1.0 / 0
select 1::float8 / 0
select 1 % 0
select 1.5 + 1, 1.50 * 2.0, 1 / 3.0, 10 / 4.0, 100000 / 3.0, 0.001 / 7, 12345678901234567890 / 7.0, 5.5 % 2, 0 / 3.0, -1 / 3.0
select 1.5::float8 * 2, 1 / 3::float8
select 0.1::float4, 0.1::float4 + 0.2::float4, '1e100'::float8, 'nan'::float8, '-inf'::float8
select '1e308'::float8 * 10
select abs(-1), abs(-1.5), abs(-2::int8), round(2.5), round(-2.5), round(2.5::float8), round(1234.567, 2), round(1234.567, -2), round(1, 2), round(7)
select floor(-1.5), ceil(-1.5), ceil(1.2), floor(1.5::float8), greatest(1, null, 3), least(2, null, 1.5)
select 1 + 'a'
select 1 + '2', '3' * 2.0
select 1 + true
select 'a'::text - 1

-- Casts
select '12'::int, ' 12 '::int8, 1.5::int, 2.5::int, 2.5::float8::int, true::int, 2::bool, 12::text, true::text, 'on'::bool, 'F'::boolean
select cast(1 as double precision), 0.1::float8::numeric, 100::float8::numeric, 1::oid, '5'::xid, '127.0.0.1'::inet, '::1'::inet::text
select repeat('é', 40)::name, 'a'::varchar, '\x41ff'::bytea, 'a\\\001'::bytea, 'ab'::text::bytea, '\x41'::bytea::text
select 'x'::int
select '99999999999'::int
select 99999999999::int
select 'o'::bool
select '\x4'::bytea
select '\xzz'::bytea
select 'a\b'::bytea
select true::float8
select '1e999'::float8

-- Logic
select true and null, false and null, true or null, false or null, not null::bool, not true, true and true and false
select 1 = 1, 1 <> 1, 1 != 2, 1 < 1.5, 'a' >= 'b', null = 1, 1 = 1::int8, 'a'::name = 'a'::text, not 1 = 2
select null is null, 1 is not null, 1 isnull, null::bool is true, null::bool is not false, 1 is distinct from null, null is not distinct from null
select 1 in (1, 2), 3 in (1, null), 3 not in (1, 2), 'a' in ('a'), 2 between 1 and 3, 2 not between 3 and null, 1 in (1.0)
select 1 = any(array[1, 2]), 1 <> all('{2,3}'), 'a' = any('{b,null}'), 1 < all('{}'::int[]), 1 = any(null)
select case 2 when 1 then 'a' when 2 then 'b' else 'c' end, case 3 when 1 then 1 end, case when false then 1 when null then 2 else 2.5 end
select case when g > 0 then 1 / g else 0 end, g <> 0 and 1 / g = 1, coalesce(g, 1 / g) from generate_series(0, 1) g
select coalesce(null, null, 3), coalesce(null, 'a'), nullif(1, 1), nullif(1, 2), nullif(null, 1)
select 1 and true
select case when 1 then 2 end
select coalesce(1, true)
select 1 = 'a'::text
select 1 where 2

-- Strings and arrays
select 'a' || 'b', 'a' || 1, 1.5 || 'a', 'a' || null, '\x01'::bytea || '\x02', concat('a', null, 1, true)
select 'a' like 'a\', 'éa' like '_a', 'é' like '__'
select 'ab' like 'a\'
select 'abc' like 'a%', 'abc' like '_b', 'abc' like '%b%c', 'a%' like 'a\%', 'ABC' ilike 'a_c', '' like '%', 'abc' not like '%', 'aab' like '%ab', 'ab' like 'a'
select repeat('ab', 2), repeat('a', -1), repeat('a', 1), length('éa'), octet_length('éa'), length('\x00'::bytea), upper('a'), lower('A')
select left('hello', 2), left('hello', -2), right('hello', 2), right('hello', -2), right('a', 5), substr('hello', 2), substr('hello', 0, 3), substring('hello', 2, 2)
select split_part('a,b', ',', 2), split_part('a,b', ',', -2), split_part('a', ',', 3), strpos('éab', 'b'), replace('aba', 'a', 'xx'), lpad('7', 3, '0'), lpad('abc', 2), starts_with('ab', 'a')
select encode('a\000\\\377', 'hex'), encode('a\000\\\377', 'escape'), encode(repeat('a', 60)::bytea, 'base64'), decode('YQ==', 'base64'), decode('61', 'hex')
select convert_to('é', 'UTF8'), convert_from('\xc3a9', 'utf8'), quote_ident('select'), quote_ident('a')
select convert_from('\xff', 'UTF8')
select repeat(1, 2)
select substr('a', 1, -1)
select array[1, null], array['a b', '', 'null', 'q"\'], '{ a , "b,c",NULL, d\,e }'::text[], '{1,2}'::int[]::text[], array[1, 2.5]
select '{a'::text[]
select '{a,}'::text[]

-- Positions and sizes
select '16/b374d848'::pg_lsn, '1/0'::pg_lsn - '0/1'::pg_lsn, '0/1'::pg_lsn - '1/0', '0/10'::pg_lsn + 16, '0/10'::pg_lsn - 1, 1 + '0/1'::pg_lsn, pg_wal_lsn_diff('0/2', '0/1'), '0/1'::pg_lsn < '0/2'
select '0/1'::pg_lsn - 2
select 'x'::pg_lsn
select pg_walfile_name('1/2000000'), pg_walfile_name_offset('0/1000028'), (pg_walfile_name_offset('0/1000028')).*, (pg_walfile_name_offset('0/5')).file_offset
select * from pg_walfile_name_offset('0/1000028')
select pg_size_pretty(g::numeric * 10239), pg_size_pretty(-g::int8 * 10485247), pg_size_pretty(g * 1234567890123456789.0) from generate_series(0, 3) g
select pg_size_pretty(10485248::int8), pg_size_pretty(10240::int8), pg_size_pretty(1.5), pg_size_bytes('1.5 GB'), pg_size_bytes('10')
select pg_size_bytes('a')

-- Times
select timestamptz '2024-02-29 12:00:00.5+02', '2024-01-01'::timestamptz, '2024-03-01T00:00Z'::timestamptz - '2024-02-27 22:30'
select interval '1 day 2 hours', '90 min'::interval, '1.5 days'::interval, '-01:02:03'::interval, '500ms'::interval * 3, interval '1h' - interval '2h', interval '25h' > '1 day'
select '2024-01-01'::timestamptz + interval '36h', extract(epoch from interval '1 day 1.5s'), extract(epoch from timestamptz '2024-01-01'), date_part('epoch', interval '2m')
select now() = current_timestamp, clock_timestamp() >= now(), random() < 1, pg_sleep(0), current_user, current_database(), pg_is_in_recovery()
select 'x'::interval
select 'x'::timestamptz
set timezone = 'Asia/Kolkata'; set datestyle = 'German'; set intervalstyle = iso_8601; set bytea_output = escape; select '2024-01-01 10:00'::timestamptz, interval '61m', '\x41ff'::bytea; reset all

-- Queries
select * from generate_series(5, 1, -2)
select g, x.g from generate_series(1, 2) x(g) where g > 1
select generate_series(1, 2), 'a'
select g, generate_series(1, g) * 2 from generate_series(1, 3) g where g <> 2
select * from generate_series(1, null)
select * from generate_series(1, 2, 0)
select * from generate_series(9223372036854775806, 9223372036854775807)
select g from generate_series(1, 10) g order by g % 3 desc, 1 limit 4 offset 1
select nullif(g, 2) n from generate_series(1, 3) g order by n desc
select nullif(g, 2) from generate_series(1, 3) g order by 1 nulls first
select nullif(g, 2) from generate_series(1, 3) g order by 1 desc nulls last
select distinct g % 2 from generate_series(1, 5) g order by g % 2
select distinct g % 2 from generate_series(1, 5) g order by g
select 1 order by 2
select 1 limit 0
select 1 limit null offset 0
select 1 limit -1
select 1 offset -1
select count(*), count(nullif(g, 1)), sum(g), sum(g::int8), avg(g), min(g), max(g::text), bool_and(g > 1), bool_or(g > 1), avg(g::float8) from generate_series(1, 10) g
select count(*), sum(g), max(g), string_agg('a', ',') from generate_series(1, 0) g
select count(distinct g % 3), count(*) filter (where g > 2), string_agg(g::text, ',' order by g desc), array_agg(nullif(g, 2) order by g) from generate_series(1, 4) g
select g % 2 as odd, sum(g) + 1 from generate_series(1, 5) g group by odd having count(*) > 0 order by sum(g)
select g % 2 + 1, count(*) from generate_series(1, 5) g group by g % 2 order by 1
select g.g, count(*) from generate_series(1, 2) g group by 1 order by g
select count(*) from generate_series(1, 0) g group by g
select count(*)
select g, count(*) from generate_series(1, 2) g
select 1 from generate_series(1, 2) g group by g % 2 order by g
select 1 where count(*) > 0
select sum(count(*))
select sum('a'::text)
select * from generate_series(1, 3) a join generate_series(2, 4) b on a = b order by 1
select * from generate_series(1, 3) a left join generate_series(2, 4) b on a = b and b < 3 order by 1
select * from generate_series(1, 2) a, generate_series(1, a) b cross join generate_series(1, 2) c order by 1, 2, 3
select * from (select 1 a, 2 k) x join (select 2 k, 3 b) y using (k)
select k, y.k, y.* from (select 1 k) x left join (select 2 k) y using (k)
select * from generate_series(1, 2) a left join lateral (select a * 2 d where a > 1) s on true order by a
select k from (select 1 k) x, (select 2 k) y
select x.nope from (select 1 k) x
select * from (select 1) x(a, b)
select (select max(h) + g from generate_series(1, g) h), exists (select where g = 2), g in (select generate_series(2, 5)) from generate_series(1, 3) g
select (select 1 where false), not exists (select 1), 1 not in (select null::int)
select (select generate_series(1, 2))
select (select 1, 2)
select g, (select count(*) from generate_series(1, g)), count(*) from generate_series(1, 2) g group by g order by 1
select count(*), sum(n) from (select g n from generate_series(1, 3000) g limit 2000) s
(select 1)
select array_length(array['a', null], 1), array_length(array['a'], 2), array_length('{}'::text[], 1)
select array_to_string(array['a', null, '', 'b'], ', '), array_to_string('{}'::text[], ','), array_to_string(array['a'], null)
select pg_encoding_to_char(6), pg_encoding_to_char(8), pg_encoding_to_char(-1), pg_get_userbyid(1)
