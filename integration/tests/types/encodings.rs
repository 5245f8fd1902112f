//! Databases and readers in different encodings.

use walrelay_integration::differential::{Pair, Rig};
use walrelay_integration::{Endpoint, Pg, catch_up};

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
           CREATE PUBLICATION everything FOR TABLE "t{text}" WHERE ("c{text}" <> '')"#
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
fn names_options_and_messages_are_converted_in_every_plugin() {
    let rig = Rig::start(Pg::V15);
    // In SJIS, the second bytes of these look like a backslash and like a capital letter.
    for (server, text, other) in [("WIN1251", "ж", "KOI8R"), ("EUC_JP", "表ア", "SJIS")] {
        let pgoutput = database_with(&rig, server, text);
        let database = server.to_lowercase();
        let mut conn = (rig.upstream.db(&database)).connect_with(&[("client_encoding", "UTF8")]);
        // This name is short enough only in the database's encoding.
        let long = text.repeat(15 * 2 / text.chars().count());
        conn.exec(&format!(
            r#"CREATE SCHEMA "s{text}"; CREATE PUBLICATION {long}123 FOR ALL TABLES"#
        ));
        let [all, plain, json] = ["pgoutput", "test_decoding", "wal2json"]
            .map(|plugin| rig.pair_in(&database, plugin, false));
        conn.exec(&format!(
            r#"INSERT INTO "t{text}" VALUES ('{text}', '{text}'); 
               SELECT pg_logical_emit_message(true, '{text}', '{text}')"#
        ));
        let utf8 = [("client_encoding", "UTF8")];
        pgoutput.compare_with(TEXT, &utf8).shows(&[text]);
        let named = format!("proto_version '1', messages 'on', publication_names '{long}123'");
        let selected = format!(r#""add-tables" 'public.t{text}', "add-msg-prefixes" '{text}'"#);
        all.compare_with(&named, &utf8).shows(&[text]);
        json.compare_with(&selected, &utf8)
            .shows(&["insert", "message"]);
        let unknown = format!(r#""{text}" '{text}'"#);
        let (native, relay) = plain.read(&unknown, &utf8);
        assert_eq!(relay.error.unwrap().message, native.error.unwrap().message);

        for client in [server, "UTF8", other, "SQL_ASCII"] {
            let reader = [("client_encoding", client)];
            pgoutput.compare_with(&format!("{BINARY}, messages 'on'"), &reader);
            plain.compare_with("", &reader);
            let encode = |sql: String| {
                let to = if client == "SQL_ASCII" {
                    server
                } else {
                    client
                };
                let sql = format!("SELECT convert_to($sql${sql}$sql$, '{to}')");
                let mut upstream = rig.upstream.db(&database).client();
                upstream.query_one(&sql, &[]).unwrap().get::<_, Vec<u8>>(0)
            };
            let peek = |pair: &Pair, options: &str| {
                format!(
                    "pg_logical_slot_peek_changes('{}', NULL, NULL{options})",
                    pair.slot
                )
            };
            let only = format!(", 'add-tables', 'public.t{text}'");
            let queries = [
                format!("SELECT data FROM {}", peek(&plain, "")),
                format!("SELECT data FROM {}", peek(&json, &only)),
                format!("SELECT data::json->'change' FROM {}", peek(&json, "")),
                format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({named})", all.slot),
            ];
            for sql in queries.map(encode) {
                let [native, relay] = [&all.native, &all.relay].map(|side| raw(side, client, &sql));
                assert!(native.iter().any(|row| !row.is_ascii()));
                assert_eq!(native, relay, "{client}: {}", sql.escape_ascii());
            }
            for side in [&all.native, &all.relay] {
                side.wait_value(
                    "SELECT count(*) FROM pg_replication_slots WHERE active AND plugin <> ''",
                    "0",
                );
            }
        }
        for setting in ["server_encoding", "client_encoding"] {
            assert_eq!(
                all.relay.logical().value(&format!("SHOW {setting}")),
                server
            );
        }
    }
}

/// The rows of a query, or the first row change of a stream, in the client's own bytes.
fn raw(side: &Endpoint, client: &str, sql: &[u8]) -> Vec<Vec<u8>> {
    let mut conn = side.connect_with(&[("replication", "database"), ("client_encoding", client)]);
    conn.send(b'Q', &[sql, b"\0"].concat());
    let mut rows = Vec::new();
    loop {
        let message = conn.read().expect("an answer");
        match (message.tag, message.body.get(25..)) {
            (b'E', _) => panic!("{client}: {}", message.body.escape_ascii()),
            (b'D', _) => rows.push(message.body.to_vec()),
            (b'd', Some(change @ [b'I', ..])) => return vec![change.to_vec()],
            (b'Z', _) => return rows,
            _ => {}
        }
    }
}

/// Functions that find an encoding's characters by trial, in a way of their own.
const TRIALS: &str = "
    CREATE FUNCTION converts(bytes bytea, source name, target name) RETURNS bool LANGUAGE plpgsql AS
    $$ BEGIN RETURN convert(bytes, source, target) IS NOT NULL;
       EXCEPTION WHEN untranslatable_character THEN RETURN false;
                 WHEN character_not_in_repertoire THEN RETURN NULL; END $$";

fn encodings(rig: &Rig, last_id: u8) -> Vec<(String, bool)> {
    let rows = rig.upstream.rows(&format!(
        "SELECT pg_encoding_to_char(id), pg_encoding_max_length(id) > 1
         FROM generate_series(1, {last_id}) id WHERE id NOT IN (6, 7)"
    ));
    let split = |row: &String| (row[..row.len() - 2].to_owned(), row.ends_with('t'));
    rows.iter().map(split).collect()
}

/// Both slots must send the same, and fail alike if `fails`.
#[track_caller]
fn read_alike(pair: &Pair, options: &str, client: &str, fails: bool) {
    let (native, relay) = pair.read(options, &[("client_encoding", client)]);
    assert!(native.sent.len() >= 4, "{client}: {:?}", native.error);
    assert_eq!(native.difference(&relay), None, "{client}");
    assert_eq!(
        native.error.is_some(),
        fails,
        "{client}: {:?}",
        native.error
    );
    let [native, relay] = [native, relay].map(|side| side.error.map(|e| (e.code, e.message)));
    assert_eq!(native, relay);
}

#[test]
fn every_character_of_every_server_encoding_reads_as_utf8() {
    let rig = Rig::start(Pg::V18);
    for (server, is_wide) in encodings(&rig, 34) {
        let database = server.to_lowercase();
        rig.upstream.exec(&format!(
            "CREATE DATABASE {database} TEMPLATE template0 ENCODING '{server}' LOCALE 'C' STRATEGY file_copy"
        ));
        let upstream = rig.upstream.db(&database);
        let codes = match &*server {
            _ if !is_wide => "SELECT to_hex(a) FROM generate_series(128, 255) a",
            "EUC_TW" => {
                "SELECT p || two FROM pairs, unnest('{\"\",8ea1,8ea2,8ea3,8ea4,8ea5,8ea6,8ea7}'::text[]) p"
            }
            _ => {
                "SELECT p || two FROM pairs, unnest('{\"\",8f}'::text[]) p UNION ALL SELECT DISTINCT '8e' || left(two, 2) FROM pairs"
            }
        };
        upstream.exec(&format!(
            "{TRIALS}; CREATE TABLE t (v text); CREATE PUBLICATION everything FOR TABLE t;
             CREATE UNLOGGED TABLE codes AS
             WITH pairs AS (SELECT to_hex(a * 256 + b) two FROM generate_series(161, 254) a, generate_series(161, 254) b)
             SELECT decode(code, 'hex') bytes, converts(decode(code, 'hex'), '{server}', 'UTF8') FROM ({codes}) c (code)"
        ));
        let pair = rig.pair_in(&database, "pgoutput", false);
        let insert = "INSERT INTO t SELECT convert_from";
        upstream.exec(&format!(
            "{insert}(string_agg(bytes, ''), '{server}') FROM codes WHERE converts"
        ));
        let lacking = upstream.rows(&format!(
            "{insert}(bytes, '{server}') FROM codes WHERE NOT converts LIMIT 1 RETURNING 1"
        ));
        read_alike(&pair, TEXT, "UTF8", !lacking.is_empty());
        drop(pair);
        rig.upstream
            .exec(&format!("DROP DATABASE {database} WITH (FORCE)"));
    }
}

#[test]
fn every_character_of_utf8_reads_as_every_client_encoding() {
    let rig = Rig::start(Pg::V17);
    let clients = encodings(&rig, 41);
    assert_eq!(clients.len(), 39);
    rig.upstream.exec(TRIALS);
    for (client, _) in &clients {
        rig.upstream.exec(&format!(
            "CREATE TABLE {client} (v text); CREATE PUBLICATION {client} FOR TABLE {client}"
        ));
    }
    let pair = rig.pair("pgoutput");
    for (client, is_wide) in &clients {
        // The second plane has rare Chinese characters, and nothing else past U+FFFF is in a table.
        let ranges = match &**client {
            _ if !is_wide => "(0x80, 0x0EFF), (0x1E00, 0x26FF)",
            "GB18030" => "(0x80, 0xD7FF), (0xE000, 0x11000), (0x10F000, 0x10FFFF)",
            "EUC_TW" | "EUC_JIS_2004" | "SHIFT_JIS_2004" => {
                "(0x80, 0xD7FF), (0xE000, 0xFFFF), (0x20000, 0x2FA1F)"
            }
            _ => "(0x80, 0xD7FF), (0xE000, 0xFFFF)",
        };
        let accented = if client.ends_with("2004") {
            "か\u{309A}かæ\u{300}˥˩˥"
        } else {
            ""
        };
        rig.upstream.exec(&format!(
            "INSERT INTO {client} SELECT string_agg(chr(c), '') || '{accented}'
             FROM (VALUES {ranges}) r (low, high), generate_series(low, high) c
             WHERE converts(convert_to(chr(c), 'UTF8'), 'UTF8', '{client}')"
        ));
        rig.upstream
            .exec(&format!("INSERT INTO {client} VALUES ('a😀')"));
        let options = format!("proto_version '1', publication_names '{client}'");
        read_alike(&pair, &options, client, client != "GB18030");
    }
}

#[test]
fn bytes_of_no_encoding_are_checked_for_the_reader() {
    let rig = Rig::start(Pg::V18);
    let mut pair = database_with(&rig, "SQL_ASCII", "a");
    for bytes in [
        "a4a2", "8e", "8fa1a1", "815c", "8d20", "81308130", "8ea8a1a1", "9ca1a1", "ff41",
    ] {
        pair.consume(TEXT);
        rig.upstream.db("sql_ascii").exec(&format!(
            r"INSERT INTO ta VALUES (convert_from('\x{bytes}', 'SQL_ASCII'))"
        ));
        for (client, _) in encodings(&rig, 41).iter().filter(|(_, is_wide)| *is_wide) {
            let (native, relay) = pair.read(TEXT, &[("client_encoding", client)]);
            let [native, relay] = [native, relay].map(|side| side.error.map(|e| e.message));
            assert_eq!(native, relay, "{bytes} as {client}");
        }
    }
}

#[test]
fn a_conversion_outlasts_a_restart_without_the_upstream() {
    let mut rig = Rig::start(Pg::V16);
    let pair = database_with(&rig, "WIN1252", "€");
    catch_up(&rig.relay, &rig.upstream);
    rig.upstream.stop();
    rig.relay.restart();
    let start = format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({TEXT})", pair.slot);
    let row = raw(&pair.relay, "UTF8", start.as_bytes()).concat();
    assert!(String::from_utf8_lossy(&row).contains("{€}"));
    let mut reader =
        (pair.relay).connect_with(&[("replication", "database"), ("client_encoding", "SJIS")]);
    rig.upstream.start();
    reader.error(&start).is(
        "0A000",
        "conversion between SJIS and WIN1252 is not supported",
    );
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
