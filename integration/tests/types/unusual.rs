//! Values and types that no ordinary `CREATE TABLE` and `INSERT` make.

use walrelay_integration::Pg;
use walrelay_integration::differential::{Pair, Rig};

const TEXT: &str = "proto_version '1', publication_names 'p'";
const BINARY: &str = "proto_version '1', publication_names 'p', binary 'true'";

fn pair(rig: &Rig) -> Pair {
    rig.upstream.exec("CREATE PUBLICATION p FOR ALL TABLES");
    rig.pair("pgoutput")
}

/// A base type that is stored and printed as text.
fn text_type(name: &str, send: Option<&str>) -> String {
    let function = |role, arguments, result, symbol| {
        format!(
            "CREATE FUNCTION {name}_{role}({arguments}) RETURNS {result} LANGUAGE internal IMMUTABLE STRICT AS '{symbol}';"
        )
    };
    format!(
        "CREATE TYPE {name}; {} {} {} CREATE TYPE {name} (INPUT = {name}_in, OUTPUT = {name}_out, {} LIKE = text);",
        function("in", "cstring", name, "textin"),
        function("out", name, "cstring", "textout"),
        send.map_or(String::new(), |symbol| function(
            "send", name, "bytea", symbol
        )),
        send.map_or(String::new(), |_| format!("SEND = {name}_send,")),
    )
}

#[test]
fn a_row_value_that_is_older_than_a_column_has_that_columns_default() {
    const WIDEN: &str = "ALTER TABLE account ADD tier int DEFAULT 7, ADD gone int DEFAULT 1,
        ADD note text DEFAULT 'a b', ADD since date DEFAULT '2020-02-03', ADD nothing int;
        ALTER TABLE account DROP gone";
    for (pg, before_the_first_slot) in [(Pg::V15, true), (Pg::V18, false)] {
        let rig = Rig::start(pg);
        rig.upstream
            .exec("CREATE TABLE account (id int); INSERT INTO account VALUES (1)");
        let widen = || rig.upstream.exec(WIDEN);
        before_the_first_slot.then(widen);
        let (pair, plain) = (pair(&rig), rig.pair("test_decoding"));
        (!before_the_first_slot).then(widen);
        // A trigger's OLD is the row as it is stored.
        rig.upstream.exec(
            "CREATE TYPE holder AS (a account); CREATE DOMAIN checked AS account;
             CREATE TABLE audit (one account, many account[], held holder, checked checked);
             CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN INSERT INTO audit VALUES (old, ARRAY[old], ROW(old), old); RETURN NULL; END';
             CREATE TRIGGER keep AFTER DELETE ON account FOR EACH ROW EXECUTE FUNCTION keep();
             ALTER TABLE account REPLICA IDENTITY FULL; DELETE FROM account",
        );
        pair.compare(TEXT).shows(&["(1,7,\"a b\",2020-02-03,)"]);
        pair.compare(BINARY).shows(&["a b"]);
        assert_eq!(plain.compare("").text().matches("2020-02-03").count(), 5);
    }
}

#[test]
fn text_ends_at_a_zero_byte() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        "CREATE EXTENSION hstore; CREATE TYPE wrapped AS (s text); CREATE TYPE span AS RANGE (SUBTYPE = text);
         CREATE DOMAIN raw AS bytea; CREATE TABLE bytes (b bytea); INSERT INTO bytes VALUES ('\\x6162006364');
         CREATE CAST (bytea AS text) WITHOUT FUNCTION; CREATE CAST (bytea AS xml) WITHOUT FUNCTION;
         CREATE TABLE source AS SELECT b::text AS s, b::xml AS x FROM bytes;
         DROP CAST (bytea AS text); DROP CAST (bytea AS xml)",
    );
    let (pair, plain) = (pair(&rig), rig.pair("test_decoding"));
    rig.upstream.exec(
        "CREATE TABLE t AS SELECT s, s::varchar AS v, s::bpchar AS c, x, ARRAY[s, s] AS a, ROW(s)::wrapped AS w,
            span(s, 'z') AS r, to_jsonb(s) AS j, jsonb_build_object(s, s) AS o, hstore(s, s) AS h,
            ARRAY[hstore('k', s)] AS hs, array_to_tsvector(ARRAY[s]) AS ts FROM source",
    );
    pair.compare(TEXT).shows(&["{ab,ab}"]);
    pair.compare(BINARY).shows(&["ab\0cd"]);
    plain.compare("").shows(&["s[text]:'ab' "]);
}

#[test]
fn a_type_without_a_send_function_is_text_alone_and_an_error_inside_another() {
    for pg in [Pg::V15, Pg::V18] {
        let rig = Rig::shared(pg);
        rig.upstream
            .exec(&(text_type("label", None) + &text_type("sent", Some("textsend"))));
        rig.upstream.exec(
            "CREATE DOMAIN named AS label; CREATE TYPE holder AS (l label);
             CREATE TABLE t (l label, n named, s sent, many label[], held holder, acl aclitem[])",
        );
        let pair = pair(&rig);
        rig.upstream
            .exec("INSERT INTO t VALUES ('one', 'two', 'three', NULL, ROW(NULL))");
        pair.compare(BINARY)
            .shows(&["t\0\0\0\x03onet\0\0\0\x03twob\0\0\0\x05three"]);
        for (column, value) in [("many", "'{}'"), ("held", "'(a)'"), ("acl", "'{}'")] {
            let pair = rig.pair("pgoutput");
            rig.upstream
                .exec(&format!("INSERT INTO t ({column}) VALUES ({value})"));
            let (native, relay) = pair.read(BINARY, &[]);
            let expected = native.error.expect(column);
            assert_eq!(expected.code, "42883");
            let error = relay.error.expect(column);
            assert_eq!(
                (error.code, error.message),
                (expected.code, expected.message)
            );
        }
        rig.upstream.exec(
            "CREATE FUNCTION label_send(label) RETURNS bytea LANGUAGE internal IMMUTABLE STRICT AS 'textsend';
             ALTER TYPE label SET (SEND = label_send)",
        );
        let pair = rig.pair("pgoutput");
        rig.upstream
            .exec("INSERT INTO t VALUES ('one', 'two', 'three', '{a}', '(b)')");
        pair.compare(BINARY)
            .shows(&["b\0\0\0\x03oneb\0\0\0\x03two"]);
    }
}

#[test]
fn a_send_function_that_is_not_known_stops_only_readers_of_binary() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        &(text_type("label", None)
            + "CREATE FUNCTION shout(label) RETURNS bytea IMMUTABLE RETURN 'ONE'::bytea;
             ALTER TYPE label SET (SEND = shout); CREATE TABLE t (l label, many label[])"),
    );
    let pair = pair(&rig);
    rig.upstream.exec("INSERT INTO t VALUES (NULL, '{}')");
    let before = pair.compare(BINARY).sent.len();
    rig.upstream.exec("INSERT INTO t VALUES ('one')");
    pair.compare(TEXT).shows(&["one"]);
    let stopped = pair.read_relay(BINARY);
    assert_eq!(stopped.sent.len(), before);
    assert!(
        stopped
            .error
            .unwrap()
            .detail
            .contains("send function is not known")
    );
}
