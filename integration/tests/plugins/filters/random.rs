//! Many kinds of filter on random rows, with a check of which ones cost the upstream anything.

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, env_or};

use super::asked_rows;
use crate::reading;

/// Each column's name and type, and the values that it takes besides null, separated by `|`.
const COLUMNS: &[(&str, &str, &str)] = &[
    ("s", "int2", "-32768|-3|0|1|2|7"),
    ("i", "int4", "-3|0|1|2|5|12"),
    ("l", "int8", "-9223372036854775807|-1|0|3|5000000000"),
    ("f", "float8", "-1.5|0|0.1|2|NaN"),
    ("n", "numeric", "-1.5|0|0.10|2|12345.678|NaN"),
    ("b", "bool", "t|f"),
    ("t", "text", r"|a|A|ab|aB|k|é|É|it's|a\b"),
    ("v", "varchar(9)", "a|AB|b|k|0|-1"),
    ("c", "char(3)", "a|Ab|b"),
    ("u", "text COLLATE \"C\"", "a|B|é"),
    ("nm", "name", "a|ab|B"),
    ("dom", "information_schema.cardinal_number", "0|1|2"),
    (
        "d",
        "date",
        "0002-03-01|1999-12-31|2024-01-01|2024-01-31|2024-02-29",
    ),
    (
        "ts",
        "timestamp",
        "1969-07-20 20:17:40.5|2024-01-01|2024-01-31 23:59:59|2024-03-31 12:00",
    ),
    (
        "tz",
        "timestamptz",
        "1999-12-31 23:00Z|2024-01-01 00:30+02|2024-06-01 12:00Z",
    ),
    (
        "far",
        "timestamp",
        "-infinity|0044-03-15 BC|2024-01-01|12345-01-01|infinity",
    ),
    (
        "iv",
        "interval",
        "1 mon|-1 day +2 hours|30 days|1 year -1 mon 00:00:00.5",
    ),
    ("bits", "bit(3)", "000|101|110"),
    ("vb", "varbit", "|1|101|101010101"),
    (
        "tags",
        "text[]",
        r#"{}|{a}|{a,k}|{k,NULL}|{"b c",a,a}|[0:1]={a,k}|{{a},{k}}"#,
    ),
    ("ints", "int[]", "{}|{1}|{1,2}|{2,NULL}|{{1,2},{3,4}}"),
    ("nums", "numeric[]", "{0.1}|{2.00,NaN}"),
    ("j", "jsonb", JSON),
    ("j2", "jsonb", JSON),
    (
        "js",
        "json",
        r#"{"k": "v"}|{"k":1,"k" : "a\"\n"}| {"a": {"k": [1, "},"]}, "k": null}|["k"]|"k"|{}"#,
    ),
    (
        "flag",
        "jsonb",
        r#"{"on": true, "n": 1.50}|{"on": false, "n": -2}|{}"#,
    ),
    ("r", "int4range", "empty|[1,3)|(,2)|[5,)"),
    ("mr", "tsmultirange", "{}|{[2020-01-01,2024-01-15)}"),
    ("ip", "inet", "10.0.0.1|10.1.0.0/16|::1"),
    (
        "id",
        "uuid",
        "00000000000000000000000000000001|f0000000000000000000000000000000",
    ),
    ("by", "bytea", r"|\x00ff|ab"),
    ("m", "money", "-1.5|0|1000"),
    ("p", "point", "(0,0)|(0.1,3)"),
    ("doc", "tsvector", "a:1 b:2|cat:1"),
    (
        "q",
        "tsquery",
        "|a & b & c|a & (b & c)|!!a:*B <2> (b <-> c)",
    ),
    ("rel", "regclass", "pg_class|pg_type"),
    ("rels", "regclass[]", "{pg_class}|{}"),
    ("vec", "int2vector", "|1 2"),
    ("acl", "aclitem", "relay=r/relay|=w/relay"),
];

const JSON: &str = r#"{"k": "v"}|{"k": "v", "a": [1, {"k": 2.0}, [3]]}|{"a": [{"k": 2}]}|{"k": null, "ab": {"k": "v"}}|{}|[]|["k", 1, null]|[["k"]]|"k"|1.0|null"#;

/// In a database whose collation is C.
const LOCAL: &[&str] = &[
    "lower(t) = 'ab' OR upper(v) = t OR lower(u) = 'é' AND upper(t) = 'É'",
    "t ILIKE 'A%' AND v NOT ILIKE '_b' OR c ILIKE 'aB_' OR c NOT ILIKE 'a%' AND t ILIKE 'é'",
    "t < 'ab' AND v >= 'a' OR c > 'a' AND u <= t",
    "j ->> 'k' = 'v' OR j ->> 0 = t OR j ->> 'a' LIKE '%2.0%' OR j ->> -2 = '1'",
    "j -> 'k' IS NULL AND j -> i IS NULL",
    "j -> 'a' -> 1 = '{\"k\": 2}' OR j -> 'k' <> '\"v\"' OR j -> 0 -> 0 = '\"k\"'",
    "j #>> '{a,1,k}' = '2.0' OR j #> ARRAY['ab', 'k'] = '\"v\"' OR j #>> ARRAY[v::text] IS NOT NULL",
    "j #>> '{}' IN ('k', '1.0', '[]') OR j #> '{a,NULL}' IS NOT NULL OR j #> '{0,0}' = '\"k\"'",
    "j @> j2",
    "j <@ j2 AND j <> j2 OR j @> '\"k\"' OR j @> '{\"a\": [[]]}' OR j @> '[1]'",
    "j = j2 OR j IS NOT DISTINCT FROM '1'",
    "j ? 'k'",
    "j ?| tags AND NOT j ?& tags OR j ?& ARRAY['k', 'a'] OR j ? t",
    "(flag -> 'on')::bool OR (flag -> 'n')::numeric < n",
    "js ->> 'k' IN ('v', E'a\"\\n') OR js -> 'a' ->> 'k' = '[1, \"},\"]'",
    "js ->> 'k' IS NULL AND js -> 'k' IS NULL",
    "tags @> '{a}' AND NOT tags <@ ARRAY['a', t] OR tags @> ARRAY[NULL::text]",
    "tags && ARRAY['k', NULL] OR ints && ARRAY[i] OR nums @> ARRAY[n]",
    "tags = '{a,k}' OR tags = ARRAY['k', NULL] OR ints = ARRAY[]::int[] OR NOT ints <> '{{1,2},{3,4}}'",
    "cardinality(ints) = 2 OR array_length(tags, 1) IS NULL AND b OR array_length(ints, i) = 2",
    "i < ALL (ints) OR t = ANY (tags)",
    "ts::date >= '2024-01-01' AND ts::time < '13:00' OR d::timestamp = ts OR ts::date = '1969-07-20'",
    "ts >= date '2024-01-02' AND d < ts OR far::date > d AND far > d",
    "extract(year FROM ts) = 2024 AND extract(month FROM d) = i OR extract(hour FROM ts) = 20",
    "extract(dow FROM d) = 4 OR extract(isodow FROM ts) = 7 AND extract(doy FROM d) > 31",
    "date_part('Quarter', ts) = 3 OR date_part('day', d) = 31 AND date_part('minute', ts) = 59",
    "date_trunc('month', ts) = d OR date_trunc('hour', ts) = '1969-07-20 20:00' OR date_trunc('year', ts) > d AND b",
    "d + i > '2024-02-01' OR d - i = '1999-12-30' OR d - ts::date = 0",
    "ts + iv > '2024-02-29 23:59:58' AND ts - iv <> '2024-02-29 12:00' OR d + iv = '2024-02-29'",
    "ts - '2024-01-01' > iv OR tz - '2024-01-01Z' BETWEEN '-2 hours' AND '0' OR d - iv = '2023-12-01'",
    "tz AT TIME ZONE 'UTC' < ts AND ts AT TIME ZONE 'utc' > tz",
    "i & 1 = 1 AND s | 2::int2 > 2 OR l # 3 = 0 OR ~i = s AND ~s < ~l",
    "i # 2 = 0 OR i | 4 = 5 OR s & 6::int2 = 6 OR s # 1::int2 = 0 AND l & 2 = 2 AND l | 1 = 3",
    "s << 14 < 0 AND i << 30 > 0 OR l << 62 < 0 AND l >> 1 = 1 OR s >> 1 = -2 OR i >> 2 = 3",
    "bits & B'100' = B'100' AND ~bits <> B'001' OR bits # B'101' | B'010' = B'111' AND vb = bits",
    "dom > 1",
    "i / (i - i) = 1 AND false OR 1 / (i - i) + NULL > 0 OR b",
];

/// These cost a question for each constant, and none for rows.
const FOLDED: &[&str] = &[
    "d > make_date(2024, 1, 15) AND ts < make_timestamp(2024, 2, 1, 0, 0, 0)",
    "t = substr('xab', 2) OR t = chr(233) OR i = length(md5('x')) / 16",
    "n > round(1 / 3.0, 2) AND f < sqrt(2.0::float8) OR n = -sqrt(2.25) OR n = power('NaN'::numeric, 2)",
    "iv >= justify_days('30 days') AND tz > to_timestamp(1e9)",
    "t = ANY (string_to_array('a,k,', ',', '')) OR ints <@ array_remove('{1}', 1)",
    "b AND 'a' ~ 'a' OR nullif(md5('x'), md5('x')) = t OR by = decode('00ff', 'hex')",
];

const ASKED: &[&str] = &[
    "t ~ '^a' OR v ~* 'B$' AND t SIMILAR TO '(é|k)%'",
    "hashtext(t) % 2 <> 0",
    "b AND md5(t) > '5' AND i > 0 OR NOT (s < 0 OR t !~ 'k')",
    r"replace(t, '''', '\') = 'it\s' OR strpos(t, '\') = 2 OR t = reverse('é')",
    "greatest(i, s, 1) = 2 OR least(t, v) = 'a'",
    "(i, t) < (2, 'b') AND (s, u) >= (0, 'a')",
    "ROW(i, t) IS NOT NULL AND ROW(i, t)::record <> ROW(1, 'a'::text)::record",
    "ROW(b, b) IS NULL OR ROW(i) IS DISTINCT FROM NULL AND (i, b) IS NOT DISTINCT FROM (1, true)",
    "n / 3 > 0.03 AND n::numeric(9, 1) <> n OR n % 2 = 0",
    "v::varchar(1) = 'A' OR c::char(1) = 'b' OR i::bit(3) = bits OR vb << 1 = '010'",
    "nm = t OR nm < u OR t::name > 'k' OR i::oid = 12",
    "CASE substr(t, 1, 1) WHEN 'a' THEN true WHEN v THEN CASE sign(f) WHEN 1 THEN true END ELSE b END",
    "nullif(initcap(t), 'Ab') IS NULL OR coalesce(ascii(t), i) IS DISTINCT FROM 97 AND (sign(n) = 0) IS NOT FALSE",
    "left(t, 1) IN ('a', v) AND ascii(v) <> ALL ('{97,48}') OR right(t, 1) = ANY (tags)",
    "num_nulls(i, t, 'x', NULL) = 1 AND num_nonnulls(VARIADIC ints) = 2",
    "jsonb_extract_path_text(j, 'ab', 'k') || btrim(t) > 'v' OR jsonb_path_exists(j, '$.a[*].k ? (@ > 1)')",
    "jsonb_typeof(j) = 'array' OR json_typeof(js) = 'string'",
    "array_lower(tags, 1) = 0 OR array_position(ARRAY[1] || i, 2) = 2 OR ARRAY[[i], [2]] = '{{1},{2}}'",
    "r @> i OR r && '[5,6)' AND mr @> ts AND r <@ '{[0,)}'::int4multirange",
    "ip << '10.0.0.0/8' OR uuid_hash(id) > 0 AND get_byte(sha256(by), 0) > 99",
    "m > '-1' AND m < '1,000' OR p <-> '(0,0)' > 1",
    "doc @@ 'a <-> b'::tsquery OR to_tsvector('english', t) @@ to_tsquery('simple', 'ab')",
    "q = 'a & (b & c)' OR numnode(q) = 0 AND b",
    "ARRAY[q] <@ '{\"a & (b & c)\", \"!!a:*B <2> (b <-> c)\"}'",
    "rel = 'pg_class'::regclass AND array_ndims(rels) = 1 OR array_dims(vec) = '[0:1]' AND aclitemeq(acl, acl)",
    "make_interval(i) > iv OR tz AT TIME ZONE 'Asia/Tokyo' > '2024-01-01 07:00' AND extract(epoch FROM iv) > 0",
    "far + iv > d AND extract(year FROM far) > 0",
    "s << 17 = 0 AND i > 0",
    "dom + hashint4(i) > 0 AND t IS NFC NORMALIZED AND int4in(int4out(i)) = i",
    "xmlserialize(CONTENT xmlelement(NAME \"a (é\", xmlattributes(i AS \"x_x{\"), t, xmlforest(v, s AS y)) AS varchar(200)) \
     LIKE '<a\\_x0020\\_\\_x0028\\_é x\\_x005F\\_x\\_x007B\\_=\"_\">a%<y>%'",
    "xmlconcat(xmlpi(NAME p, t), xmlparse(CONTENT CASE WHEN b THEN '<a/>' ELSE 'a' END)) IS DOCUMENT",
    "xmlroot(xmlforest(i), VERSION '1.0', STANDALONE YES)::text LIKE '%standalone=\"yes\"?><i>_</i>'",
];

#[test]
fn every_kind_of_filter_passes_the_rows_that_postgresql_passes() {
    let rows = env_or("WALRELAY_VALUES", 80);
    let deep = format!("i{} > 1002", " + 1".repeat(1000));
    let asked = [ASKED, &[&deep]].concat();
    // The most answers that each may take. One is for the database's collation.
    let lists = [(LOCAL, 0..=1), (FOLDED, 1..=5), (&asked, 1..=3 * rows)];
    let filters = lists
        .iter()
        .flat_map(|(list, cost)| list.iter().map(move |each| (each, cost)));
    let mut faults = Vec::new();
    for pg in Pg::ALL {
        let rig = Rig::start(pg);
        let mut conn = rig.upstream.connect();
        let list = |item: &dyn Fn(&str, &str, &str) -> String| {
            Vec::from_iter(
                COLUMNS
                    .iter()
                    .map(|(name, ty, values)| item(name, ty, values)),
            )
            .join(", ")
        };
        conn.exec(&format!(
            "CREATE TABLE t (gone int, {}); ALTER TABLE t DROP gone, REPLICA IDENTITY FULL;
             CREATE FUNCTION pick(text[]) RETURNS text RETURN $1[floor(random() * (cardinality($1) + 1))];
             ALTER ROLE relay SET IntervalStyle = sql_standard; ALTER ROLE relay SET array_nulls = off",
            list(&|name, ty, _| format!("{name} {ty}"))
        ));
        for (n, (filter, _)) in filters.clone().enumerate() {
            conn.exec(&format!("CREATE PUBLICATION p{n} FOR TABLE t (i, s) WHERE ({filter}) WITH (publish = 'insert')"));
        }
        let pair = rig.pair("pgoutput");
        conn.exec(&format!(
            "SELECT setseed(0.{}); INSERT INTO t SELECT {} FROM generate_series(1, {rows})",
            env_or("WALRELAY_SEED", pg.major.into()),
            list(&|_, ty, values| format!("pick(string_to_array($${values}$$ || '', '|'))::{ty}"))
        ));
        let mut before = 0;
        for (n, (filter, cost)) in filters.clone().enumerate() {
            let (native, relay) = pair.read(&reading(&format!("p{n}")), &[]);
            let (after, passed) = (asked_rows(&rig), native.sent.len().saturating_sub(3) as u64);
            let asked = after - std::mem::replace(&mut before, after);
            let fault = match native.difference(&relay) {
                Some(difference) => difference,
                None if native.error.is_some() => format!("{:?}", native.error),
                None if passed == 0 || passed == rows => format!("it passes {passed} rows"),
                None if !cost.contains(&asked) => format!("it took {asked} answers"),
                None => continue,
            };
            faults.push(format!("{}: {filter:.200}\n  {fault:.600}", pg.major));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
