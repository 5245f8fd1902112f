//! Databases and readers in different encodings.

use walrelay_integration::Pg;
use walrelay_integration::differential::{Pair, Rig};

use crate::{BINARY, TEXT};

/// A pgoutput slot on a database that has `text` in its names and values.
fn database_with(rig: &Rig, encoding: &str, text: &str) -> Pair {
    let database = encoding.to_lowercase();
    rig.upstream.exec(&format!(
        "CREATE DATABASE {database} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"
    ));
    let mut conn = rig
        .upstream
        .db(&database)
        .connect_with(&[("client_encoding", "UTF8")]);
    conn.exec(&format!(
        r#"CREATE TYPE "e{text}" AS ENUM ('{text}');
           CREATE TABLE "t{text}" ("c{text}" text, b "e{text}", c jsonb, d text[]);
           CREATE PUBLICATION everything FOR TABLE "t{text}" WHERE ("c{text}" LIKE '_%')"#
    ));
    let pair = rig.pair_in(&database, "pgoutput", false);
    conn.exec(&format!(
        r#"INSERT INTO "t{text}" VALUES ('{text}', '{text}', '["{text}"]', '{{{text}}}');
           SELECT pg_logical_emit_message(true, '{text}', '{text}')"#
    ));
    pair
}

#[test]
fn text_is_converted_for_the_reader() {
    let rig = Rig::shared(Pg::V16);
    for server in ["UTF8", "LATIN1", "SQL_ASCII"] {
        let pair = database_with(&rig, server, "é");
        for options in [format!("{TEXT}, messages 'on'"), BINARY.into()] {
            assert!(pair.compare(&options).sent.len() >= 5);
            for client in ["UTF8", "LATIN1", "SQL_ASCII"] {
                pair.compare_with(&options, &[("client_encoding", client)]);
            }
        }
    }
}

#[test]
fn another_encoding_is_passed_on_but_never_converted() {
    let rig = Rig::shared(Pg::V17);
    let pair = database_with(&rig, "WIN1251", "ж");
    assert_eq!(pair.compare(TEXT).sent.len(), 5);
    // The reader may not use this schema, so the relay is told its name.
    let upstream = rig.upstream.db("win1251");
    upstream.exec(r#"CREATE SCHEMA U&"\0436""#);
    pair.compare(TEXT);
    let (_, relay) = pair.read(TEXT, &[("client_encoding", "UTF8")]);
    relay.error.expect("a refusal").is("0A000", "WIN1251");
}

#[test]
fn a_schema_whose_name_is_not_utf8_keeps_no_reader_from_starting() {
    let rig = Rig::shared(Pg::V15);
    let pair = database_with(&rig, "SQL_ASCII", "a");
    let upstream = rig.upstream.db("sql_ascii");
    upstream.exec(r"DO $$ BEGIN EXECUTE format('CREATE SCHEMA %I', E'\xe9'); END $$");
    // The stored settings would stand in for a failed query, so a new one has to arrive.
    upstream.exec("ALTER DATABASE sql_ascii SET bytea_output = escape");
    upstream.exec("CREATE TABLE b (v bytea); ALTER PUBLICATION everything ADD TABLE b");
    upstream.exec("INSERT INTO b VALUES ('escaped')");
    pair.compare(TEXT).shows(&["escaped"]);
}

#[test]
fn a_character_that_the_reader_lacks_stops_it() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream
        .exec("CREATE TABLE t (a text); CREATE PUBLICATION everything FOR ALL TABLES");
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("INSERT INTO t VALUES ('é'), ('€')");
    let (native, relay) = pair.read(TEXT, &[("client_encoding", "LATIN1")]);
    native.assert_same(&relay);
    relay
        .error
        .expect("an error")
        .is("22P05", &native.error.expect("an error").message);
}
