//! Row filters.

mod asked;
mod random;

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, env_or};

use crate::{reading, shape};

/// Types that can be compared, each with values in ascending order.
const ORDERED: [(&str, [&str; 3]); 16] = [
    ("interval", ["-1 mon 30 days -1 us", "1 mon", "720:00:01"]),
    ("int2", ["-7", "0", "3"]),
    ("int4", ["-7", "0", "3"]),
    ("int8", ["-7", "0", "3"]),
    ("float4", ["-0.1", "3", "NaN"]),
    ("float8", ["-0.1", "3", "NaN"]),
    ("numeric", ["-10000.5", "0.0001", "NaN"]),
    ("bool", ["f", "f", "t"]),
    ("date", ["-infinity", "2000-01-02", "300000-01-01"]),
    ("time", ["00:00", "12:00", "24:00"]),
    ("timestamp", ["1999-12-31", "2000-01-02", "infinity"]),
    ("timestamptz", ["1999-12-31", "2000-01-02", "infinity"]),
    (
        "uuid",
        [
            "0fffffffffffffffffffffffffffffff",
            "10000000000000000000000000000000",
            "f0000000000000000000000000000000",
        ],
    ),
    ("bytea", ["", "a", "é"]),
    ("text COLLATE \"C\"", ["B", "a", "a "]),
    ("bpchar COLLATE \"C\"", ["a", "a  ", "a\t"]),
];

const EXPRESSIONS: &[&str] = &[
    "i > 1 AND (t = 'ab' OR NOT b)",
    "b IS TRUE OR i IS NULL",
    "b IS NOT FALSE AND j IS NOT NULL",
    "b IS UNKNOWN OR (i < 0) IS NOT TRUE AND (i = 0) IS FALSE",
    "i IS DISTINCT FROM s AND t IS NOT DISTINCT FROM v",
    "i IN (1, 2, s) OR l NOT IN (0, 3, 5000000000)",
    "(i NOT IN (1, NULL)) IS NULL",
    "t = ANY ('{ab, é, NULL}') OR 'x' = ANY (tags) AND i <> ALL ('{}')",
    "i BETWEEN -1 AND 2 AND n NOT BETWEEN 0 AND 1.5",
    "i % 2 = 0 AND mod(l, 3) <> 1 OR s % 2::int2 = -1",
    "-i = abs(s) OR -s = abs(l) OR -l > abs(i)",
    "-f < abs(r) AND -r <> abs(f) OR -n = abs(n)",
    "n + i > 1.25 AND n - 0.0001 < s OR n * n * l >= 2.25",
    "n * 99999999.9999 + 10000 - n < -0.5 * n",
    "f > 0.5 AND r < 2 OR f = i OR r = n OR f < l + s",
    "i::int2 = l::int2 OR s::int8 = l::int4 OR b::int = i",
    "i::float4 = r OR s::float4 = l::float4 OR s::float8 = r::float8",
    "coalesce(i, s, 7) > 1 OR nullif(t, 'ab') IS NULL",
    "CASE WHEN b THEN i WHEN t = 'ab' THEN 5 END > 1",
    "CASE i WHEN 1 THEN true WHEN s THEN CASE t WHEN 'é' THEN true END ELSE b END",
    "t LIKE 'a%' AND v NOT LIKE '_' OR c LIKE '_b _'",
    "t LIKE '%\\%' OR t LIKE '%b%b_' OR starts_with(v, 'é')",
    "length(t) = 1 OR char_length(t || v) = 4 OR c = t OR c = 'ab'",
    "t > 'a' COLLATE \"POSIX\" AND v <> 'é' OR k >= 'b'",
];

#[test]
fn filters_pass_the_rows_that_postgresql_passes() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let mut conn = rig.upstream.connect();
        conn.exec(
            r#"CREATE TABLE t (gone int, s int2, i int4, l int8, r float4, f float8, n numeric, b bool,
                               t text, v varchar(9), c char(4), k "char", tags text[], j jsonb);
               ALTER TABLE t DROP gone, REPLICA IDENTITY FULL;
               CREATE FUNCTION pick(text[]) RETURNS text RETURN $1[floor(random() * (cardinality($1) + 1))];
               CREATE VIEW random_row AS SELECT pick(i)::int2 s, pick(i)::int4 i, pick(i)::int8 l,
                   pick(f)::float4 r, pick(f)::float8 f, pick(f)::numeric n, pick('{t,f}')::bool b,
                   pick(t) t, pick(t) v, pick(t) c, pick('{a,b}')::"char" k,
                   string_to_array(pick('{x,"y,x","y,"}'), ',', '') tags, pick('{1}')::jsonb j
               FROM (VALUES ('{-3,-1,0,1,2,3}'::text[], '{-Infinity,-1.5,0,0.5,1,1.5,3,NaN}'::text[],
                             '{"",ab,é,a%,abba,b}'::text[])) AS choices (i, f, t)"#,
        );
        for (n, expression) in EXPRESSIONS.iter().enumerate() {
            conn.exec(&format!(
                "CREATE PUBLICATION p{n} FOR TABLE t WHERE ({expression})"
            ));
        }
        let pair = rig.pair("pgoutput");
        let rows = env_or("WALRELAY_VALUES", 60);
        conn.exec(&format!(
            "SELECT setseed(0.{});
             DO $$ BEGIN FOR n IN 1..{rows} LOOP INSERT INTO t TABLE random_row; END LOOP; END $$;
             UPDATE t SET i = s, s = i, t = v, b = NOT b, n = -n; DELETE FROM t",
            env_or("WALRELAY_SEED", pg.major.into())
        ));
        for (n, expression) in EXPRESSIONS.iter().enumerate() {
            println!("{expression}");
            let sent = pair.compare(&reading(&format!("p{n}"))).sent.len() as u64;
            assert!((4..3 * rows).contains(&sent), "it decides nothing");
        }
        pair.compare(&reading("p0, p1, p2"));
    }
}

/// Each operator gets a table, in which it meets each pair of values.
#[test]
fn every_operator_is_the_one_that_its_oid_names() {
    let rig = Rig::shared(Pg::V18);
    let family = |ty| match ty {
        "int2" | "int4" | "int8" => "int",
        "float4" | "float8" => "float",
        "timestamp" => "date",
        _ => ty,
    };
    let (mut tables, mut terms, mut inserts) = (String::new(), Vec::new(), String::new());
    for (left, lefts) in ORDERED {
        for (right, rights) in ORDERED
            .iter()
            .filter(|(right, _)| family(right) == family(left))
        {
            let mut tests =
                Vec::from(["=", "<>", "<", "<=", ">", ">="].map(|op| format!("a {op} b")));
            if ["int", "float"].contains(&family(left)) {
                // The next to last holds a zero.
                let divisor = if family(left) == "int" {
                    "nullif(b, 0::int2)"
                } else {
                    "b"
                };
                let results = ["a + b", "a - b", "a * b", &format!("a / {divisor}")];
                tests.extend(results.map(|result| format!("{result} BETWEEN -2 AND 3")));
            }
            let rows = lefts
                .map(|a| rights.map(|b| format!("('{a}', '{b}')")).join(","))
                .join(",");
            for test in tests {
                let table = format!("t{}", terms.len());
                tables += &format!("CREATE TABLE {table} (a {left}, b {right});");
                inserts += &format!("INSERT INTO {table} VALUES {rows};");
                terms.push(format!("{table} WHERE ({test})"));
            }
        }
    }
    rig.upstream.exec(&format!(
        "{tables} CREATE PUBLICATION p FOR TABLE {}",
        terms.join(", ")
    ));
    let pair = rig.pair("pgoutput");
    rig.upstream.exec(&inserts);
    let before = asked_rows(&rig);
    assert_eq!(
        shape(&pair.compare(&reading("p"))).matches('R').count(),
        terms.len()
    );
    assert_eq!(asked_rows(&rig), before);
}

#[test]
fn an_update_can_enter_or_leave_a_filter() {
    let filters = ["big LIKE 'big%'", "big ~ '^big'"];
    for (pg, filter) in Pg::ALL
        .into_iter()
        .flat_map(|pg| filters.map(|filter| (pg, filter)))
    {
        let rig = Rig::shared(pg);
        rig.upstream.exec(&format!(
            "CREATE TABLE t (id int, big text, note text, PRIMARY KEY (id, big));
             ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
             CREATE PUBLICATION p FOR TABLE t WHERE (id > 1 AND {filter});
             CREATE PUBLICATION deletes FOR TABLE t WITH (publish = 'delete')",
        ));
        let pair = rig.pair("pgoutput");
        rig.upstream.exec(
            "INSERT INTO t VALUES (0, repeat('big ', 600)); UPDATE t SET id = 1; UPDATE t SET id = 2;
             UPDATE t SET note = 'n'; UPDATE t SET id = 3; UPDATE t SET id = 0; DELETE FROM t",
        );
        assert_eq!(shape(&pair.compare(&reading("p"))), "BRIUUDC");
        assert_eq!(shape(&pair.compare(&reading("p, deletes"))), "BRIUUDDC");
    }
}

#[test]
fn a_filter_fails_where_postgresqls_does() {
    let rig = Rig::shared(Pg::V17);
    let faulty = [
        "1 / (i - 1) > 0",
        "i + 2147483647 > 0",
        "(i * 40000)::int2 > 0",
        "f * f > 0",
        "1 / f / f > 0",
        "t LIKE 'a\\'",
        "i = 1 OR 1 / 0 = 1",
        "i = 1 OR ln(0.0) = 1",
        "ln(i - 1) > 0",
        "t ~ '('",
        "('{\"ab\": \"x\"}'::jsonb -> t)::numeric > 0",
        "extract(hour FROM date '2020-01-01' + i) = 0",
        "B'1' & i::bit(2) = B'1'",
        "date '2020-01-01' + i * 2147483647 > '2020-01-01'",
    ];
    rig.upstream
        .exec("CREATE TABLE t (i int, f float8, t text)");
    for (n, filter) in faulty.iter().enumerate() {
        rig.upstream.exec(&format!(
            "CREATE PUBLICATION p{n} FOR TABLE t WHERE ({filter})"
        ));
    }
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("INSERT INTO t VALUES (1, 1e200, 'ab')");
    for (n, filter) in faulty.iter().enumerate() {
        let (native, relay) = pair.read(&reading(&format!("p{n}")), &[]);
        let expected = native.error.expect(filter);
        relay
            .error
            .expect(filter)
            .is(&expected.code, &expected.message);
    }
}

#[test]
fn an_unsupported_filter_is_named_and_stops_only_the_changes_it_decides() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec(
        "CREATE TABLE t (t text PRIMARY KEY); INSERT INTO t VALUES ('a');
         CREATE PUBLICATION whole FOR TABLE t;
         CREATE PUBLICATION p FOR TABLE t WHERE (length(t) > hash_aclitem('relay=r/relay'))",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("TRUNCATE t");
    rig.upstream.exec("INSERT INTO t VALUES ('a')");
    let stopped = pair.read_relay(&reading("p"));
    assert_eq!(shape(&stopped), "BRTC");
    let expected =
        "publication \"p\" on table \"public.t\" cannot be evaluated: a constant of type aclitem";
    stopped.error.expect("it stops").is("0A000", expected);
    assert_eq!(shape(&pair.compare(&reading("p, whole"))), "BRTCBIC");
}

/// How many rows the upstream has evaluated a filter for. A constant counts as one.
fn asked_rows(rig: &Rig) -> u64 {
    rig.relay
        .metrics()
        .sum("walrelay_upstream_filter_rows_total") as u64
}
