//! wal2json's `include-default`: against wal2json itself, and against `pg_get_expr` on each version.

use serde_json::Value;
use walrelay_integration::differential::Rig;
use walrelay_integration::{Endpoint, Pg};

const OBJECTS: &str = r#"
    CREATE SCHEMA other; CREATE SCHEMA "Odd one"; GRANT USAGE ON SCHEMA other, "Odd one" TO PUBLIC;
    CREATE SEQUENCE counter; CREATE SEQUENCE other.counter; CREATE SEQUENCE "Odd one"."it's";
    CREATE TABLE other.shadowed (); CREATE SEQUENCE shadowed;
    CREATE FUNCTION other.now() RETURNS timestamptz RETURN pg_catalog.now();
    CREATE FUNCTION other.twice(a int, "b c" int DEFAULT 1) RETURNS int RETURN 2 * a;
    CREATE FUNCTION other.odd(":a" int, "[b" int, "<>" int) RETURNS int RETURN 1;
    CREATE OPERATOR other.+ (LEFTARG = int, RIGHTARG = int, FUNCTION = other.twice);
    CREATE TYPE other.mood AS ENUM ('ok', 'it''s'); CREATE DOMAIN other.short AS varchar(5);
    CREATE TYPE other.pair AS (a int, gone int, b text); CREATE COLLATION other.bytes FROM "C""#;

/// Each is a column's type and default.
#[rustfmt::skip]
const DEFAULTS: &[&str] = &[
    "serial", "int", "int GENERATED ALWAYS AS IDENTITY", "int GENERATED ALWAYS AS (1 + 1) STORED",
    "int DEFAULT 42", "int DEFAULT -1", "bigint DEFAULT 0", "bigint DEFAULT 5000000000", "int2 DEFAULT '1'",
    "numeric DEFAULT 1.50", "numeric(5,2) DEFAULT 1", "numeric DEFAULT -1.5", "numeric DEFAULT '7'",
    "numeric DEFAULT 'NaN'", "numeric DEFAULT 1.5::numeric(4,1)", "float8 DEFAULT '0.1'", "real DEFAULT 1e3",
    "bool DEFAULT true", "bool DEFAULT NULL::int::bool", "varchar(9) DEFAULT NULL", "money DEFAULT '1.5'",
    "text DEFAULT 'it''s é'", r#"text DEFAULT 'a"b\c'"#, "varchar(9) DEFAULT 'x'", "char(3) DEFAULT 'x'",
    "text DEFAULT 'x'::varchar(3)", r"bytea DEFAULT '\x01ff'", "bit(2) DEFAULT B'10'", "name DEFAULT 'n'",
    r#"jsonb DEFAULT '{"a": [1]}'"#, "jsonb DEFAULT jsonb_build_object('a', 1, 'b', NULL)",
    "int[] DEFAULT '{}'", "text[] DEFAULT ARRAY[]::varchar[]", "int8[] DEFAULT ARRAY[[1, 2], [3, 4]]",
    "text[] DEFAULT '{a}'::varchar[]::text[]", "int DEFAULT (ARRAY[1, 2])[1]", "int[] DEFAULT (ARRAY[1, 2])[1:2]",
    "date DEFAULT '2020-02-03'", "timestamptz DEFAULT '2020-02-03 04:05Z'", "interval DEFAULT '1 day 2 min'",
    "interval DEFAULT interval '1' day", "timestamp(3) DEFAULT now()", "timestamptz DEFAULT other.now()",
    "timestamptz DEFAULT CURRENT_TIMESTAMP", "timestamp DEFAULT LOCALTIMESTAMP(2)", "date DEFAULT CURRENT_DATE + 1",
    "timetz DEFAULT CURRENT_TIME(0)", "text DEFAULT CURRENT_USER", "text DEFAULT CURRENT_SCHEMA",
    "timestamp DEFAULT (now() AT TIME ZONE 'utc')", "timestamp DEFAULT timezone('utc', now())",
    "bigint DEFAULT extract(epoch FROM now()) * 1000", "timestamptz DEFAULT now() + '1 hour'",
    "uuid DEFAULT gen_random_uuid()", "text DEFAULT gen_random_uuid()::text", "text DEFAULT md5(random()::text)",
    "int DEFAULT nextval('counter')", "int DEFAULT nextval('other.counter')", "int DEFAULT nextval('shadowed')",
    r#"int DEFAULT nextval('"Odd one"."it''s"')"#, "int DEFAULT nextval('counter'::text)",
    "regclass DEFAULT 'other.shadowed'", "regtype DEFAULT 'other.mood'", "tsvector DEFAULT to_tsvector('english', 'a')",
    "other.mood DEFAULT 'it''s'", "other.mood[] DEFAULT '{ok}'", "other.short DEFAULT 'a'", "text DEFAULT 'a'::other.short",
    "other.pair DEFAULT ROW(1, 2, 'b')", "other.pair DEFAULT ROW(1, 2, 'b')::other.pair", "text DEFAULT (ROW(1, 2, 'b')::other.pair).b",
    "int DEFAULT 1 OPERATOR(other.+) 2", "int DEFAULT 1 + 2 * -(3 + 1)", r#"int DEFAULT other.twice("b c" => 1, a => 2)"#,
    "text DEFAULT ('a' COLLATE other.bytes)", "text DEFAULT concat('a', 1)", "text DEFAULT concat(VARIADIC ARRAY['a'])",
    "text DEFAULT coalesce(NULL, nullif('a', 'b'), greatest('c', 'd'), least('e'))",
    "bool DEFAULT (1 IN (1, 2) AND NOT 2 <> ALL ('{1}') OR 1 IS DISTINCT FROM 2.0 OR 'a' IS NULL OR true IS NOT UNKNOWN)",
    "text DEFAULT substring('abc' FROM 1 FOR 2) || substring('abc' FROM 'b') || substring('abc' SIMILAR 'a' ESCAPE '#')",
    "text DEFAULT trim(' a') || trim(LEADING 'x' FROM 'xa') || trim(TRAILING FROM 'a') || position('a' IN 'b')",
    "text DEFAULT overlay('abc' PLACING 'x' FROM 1) || normalize('a', NFKC) || ('a' IS NFD NORMALIZED) || ('a' LIKE 'b')",
    "bool DEFAULT ((now(), now()) OVERLAPS (now(), interval '1 day'))", "text DEFAULT COLLATION FOR ('a'::text)",
    "int DEFAULT 1 + CASE WHEN random() > 0.5 THEN CASE 1 WHEN 2 THEN 3 END ELSE 4.0 END",
    "int[] DEFAULT (ARRAY[[1], [2]])[:1][1:] || (ARRAY[1])[:] || (ARRAY[[1]])[1][:1]", "jsonb DEFAULT ('{}'::jsonb)['a'][0]",
    "bool DEFAULT ((1, 'a') < (2.0, 'b') AND (1, 2) = (1, 2))", "int DEFAULT (ROW(1, 2)).f2",
    "text DEFAULT (NULL::text::other.pair).b", r#"int DEFAULT other.odd(":a" => 1, "[b" => 2, "<>" => 3)"#,
    "xml DEFAULT xmlelement(NAME a)", "xml DEFAULT xmlconcat('<a/>', xmlpi(NAME p), xmlpi(NAME p, 'x'::varchar))",
    r#"xml DEFAULT xmlelement(NAME "A (é", xmlattributes(1 AS ":b", 'x' AS "_x"), 2, xmlforest(3 AS xml, 4 AS "select"))"#,
    "xml DEFAULT xmlconcat(xmlparse(CONTENT 'a'), xmlparse(DOCUMENT '<a/>' PRESERVE WHITESPACE))",
    "xml DEFAULT xmlroot(xmlroot(xmlroot('<a/>', VERSION NO VALUE), VERSION '1.0', STANDALONE YES), VERSION '1.0', STANDALONE NO VALUE)",
    "text DEFAULT xmlserialize(CONTENT 'a' AS varchar(9)) || ('<a/>' IS DOCUMENT) || ('a' IS NOT DOCUMENT)",
];

/// Each with the first version that has its syntax.
#[rustfmt::skip]
const NEWER_DEFAULTS: &[(u32, &str)] = &[
    (16, "jsonb DEFAULT json_object()"), (16, "json DEFAULT json_array()"), (16, "jsonb DEFAULT json_array(RETURNING jsonb)"),
    (16, "text DEFAULT json_object('a': 1, 'b': '{}' FORMAT JSON ABSENT ON NULL WITH UNIQUE KEYS RETURNING varchar(99))"),
    (16, "bytea DEFAULT json_array(1, '{}'::jsonb, '1'::bytea FORMAT JSON ENCODING UTF8 NULL ON NULL RETURNING bytea FORMAT JSON)"),
    (16, "bool DEFAULT ('1' IS JSON AND '1'::varchar IS NOT JSON ARRAY OR '1'::bytea IS JSON OBJECT WITH UNIQUE OR '1'::jsonb IS JSON SCALAR)"),
    (16, "text DEFAULT xmlserialize(DOCUMENT '<a/>' AS text INDENT)"),
    (17, "text DEFAULT (now() AT LOCAL) || SYSTEM_USER"),
    (17, "text DEFAULT json('{}')::text || json('{}' WITH UNIQUE KEYS) || json_scalar(1) || json_serialize('1' RETURNING varchar)"),
    (17, r#"bool DEFAULT (json_exists('{}', '$.a') OR json_exists('{}', '$x' PASSING 1 AS x, 'b' AS "Y z" TRUE ON ERROR))"#),
    (17, "int DEFAULT json_value('1'::text, '$'::text RETURNING int DEFAULT 2 ON EMPTY ERROR ON ERROR) + length(json_value('1', '$'))"),
    (17, "jsonb DEFAULT json_query('1', '$') || json_query('1' FORMAT JSON, '$' WITH CONDITIONAL WRAPPER EMPTY OBJECT ON ERROR)"),
    (17, "text DEFAULT json_query('1', '$' RETURNING text OMIT QUOTES EMPTY ARRAY ON EMPTY) || json_query('1', '$' WITH WRAPPER)"),
    (17, "text DEFAULT (json_query('{}', '$' RETURNING other.pair)).b"),
];

const READERS: [&[(&str, &str)]; 3] = [
    &[],
    &[
        ("search_path", "other, pg_catalog, public"),
        ("DateStyle", "German"),
        ("TimeZone", "Asia/Tokyo"),
    ],
    &[
        ("search_path", ""),
        ("IntervalStyle", "iso_8601"),
        ("bytea_output", "escape"),
    ],
];

/// The defaults in the last row that the relay's slot sends.
fn sent(relay: &Endpoint, reader: &[(&str, &str)]) -> Vec<Option<String>> {
    let row = relay.connect_with(reader).value(
        "SELECT data FROM pg_logical_slot_peek_changes('s', NULL, NULL, 'include-default', 'on',
             'format-version', '2', 'include-transaction', 'off') ORDER BY lsn DESC LIMIT 1",
    );
    let row: Value = serde_json::from_str(&row).expect("JSON");
    let columns = row["columns"].as_array().expect("columns").iter();
    columns
        .map(|column| column["default"].as_str().map(Into::into))
        .collect()
}

#[test]
fn defaults_print_as_pg_get_expr_prints_them() {
    for pg in Pg::ALL {
        let mut rig = Rig::start(pg);
        // So long that it is stored in the catalog's TOAST table.
        let long = rig
            .upstream
            .value("SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n");
        let mut defaults = Vec::from_iter(DEFAULTS.iter().map(|&default| default.to_owned()));
        defaults.push(format!("text DEFAULT '{long}'"));
        let (open, close) = ("CASE WHEN true THEN ".repeat(52), " END".repeat(52));
        defaults.push(format!("int DEFAULT {open}1{close}"));
        let newer = NEWER_DEFAULTS.iter();
        let newer = newer.filter(|(since, _)| *since <= pg.major);
        defaults.extend(newer.map(|&(_, default)| default.to_owned()));
        let columns = defaults
            .iter()
            .enumerate()
            .map(|(n, default)| format!("c{n} {default}"));
        let columns = Vec::from_iter(columns).join(", ");
        // One table is read over SQL, and the other from the WAL.
        rig.upstream
            .exec(&format!("{OBJECTS}; CREATE TABLE before ({columns})"));
        let slot = "CREATE_REPLICATION_SLOT s LOGICAL wal2json (SNAPSHOT 'nothing')";
        rig.reader("postgres").logical().exec(slot);
        rig.upstream.exec("VACUUM FULL pg_attrdef");
        rig.upstream.exec(&format!(
            "CREATE TABLE after ({columns}); ALTER TYPE other.pair DROP ATTRIBUTE gone"
        ));
        rig.relay.restart();
        for table in ["before", "after"] {
            rig.upstream
                .exec(&format!("INSERT INTO {table} DEFAULT VALUES"));
            for reader in READERS {
                let relay = rig.reader("postgres");
                let expected = rig.upstream.connect_with(reader).query(&format!(
                    "SELECT pg_get_expr(adbin, adrelid) FROM pg_attribute
                     LEFT JOIN pg_attrdef ON (adrelid, adnum, '') = (attrelid, attnum, attgenerated)
                     WHERE attrelid = 'public.{table}'::regclass AND attnum > 0 ORDER BY attnum"
                ));
                let (expected, got) = (expected.ok().rows.concat(), sent(&relay, reader));
                assert_eq!(got.len(), defaults.len());
                let wrong = Vec::from_iter(
                    got.iter()
                        .zip(&expected)
                        .filter(|(got, expected)| got != expected),
                );
                assert!(wrong.is_empty(), "{}, {reader:?}: {wrong:#?}", pg.major);
            }
        }
    }
}

#[test]
fn each_row_has_the_defaults_of_its_time() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream
        .exec("CREATE TABLE t (id serial PRIMARY KEY, v int DEFAULT 42, w text)");
    let pair = rig.pair("wal2json");
    for ddl in [
        "SELECT",
        "ALTER TABLE t ALTER v SET DEFAULT 1 + 1, ALTER w SET DEFAULT 'x'",
        "ALTER SEQUENCE t_id_seq RENAME TO renamed",
        "SAVEPOINT s; ALTER TABLE t ALTER v DROP DEFAULT; ROLLBACK TO s",
        "ALTER TABLE t ALTER v TYPE numeric, ADD z date DEFAULT now()",
        "ALTER TABLE t ALTER w DROP DEFAULT, DROP v",
        "UPDATE t SET id = -id; DELETE FROM t",
    ] {
        let insert = "INSERT INTO t DEFAULT VALUES";
        rig.upstream
            .exec(&format!("BEGIN; {insert}; {ddl}; {insert}; COMMIT"));
    }
    let wanted = r#""include-default" '1', "include-not-null" '1', "include-column-positions" '1'"#;
    for layout in [
        r#""pretty-print" '1'"#,
        r#""include-types" '0'"#,
        r#""format-version" '2'"#,
    ] {
        pair.compare(&format!("{wanted}, {layout}"))
            .shows(&["(1 + 1)", "'renamed'::regclass"]);
    }

    rig.upstream.exec(
        "CREATE TABLE x (v int8 DEFAULT (pg_stat_file('f')).size); INSERT INTO x VALUES (NULL)",
    );
    pair.compare("");
    let error = pair.read_relay(wanted).error.expect("a stop");
    assert!(
        format!("{error:?}").contains("the default of column"),
        "{error:?}"
    );
}
