//! For the same SQL a primary sends what PostgreSQL sends, apart from positions, xids and times.

use std::sync::LazyLock;

use walrelay_integration::*;

use crate::{create, start};

static SERVERS: LazyLock<(Postgres, Walrelay)> = LazyLock::new(|| {
    let postgres = Pg::V18.start();
    postgres.exec("CREATE PUBLICATION anything");
    (postgres, Walrelay::primary().start())
});

/// Two sessions' statements, in the order in which they run.
const SCRIPT: &[(usize, &str)] = &[
    (0, "SELECT pg_logical_emit_message(true, 'plain', 'one')"),
    (
        0,
        "BEGIN; SELECT pg_logical_emit_message(true, 'first begun', 'a')",
    ),
    (
        1,
        "BEGIN; SELECT pg_logical_emit_message(true, 'first committed', 'b')",
    ),
    (
        0,
        "SELECT pg_logical_emit_message(false, 'alone', 'inside a transaction')",
    ),
    (
        0,
        "SAVEPOINT s; SELECT pg_logical_emit_message(true, 'undone', 'c')",
    ),
    (
        0,
        "SAVEPOINT t; SELECT pg_logical_emit_message(true, 'undone', 'd'); RELEASE t",
    ),
    (
        1,
        "SELECT pg_logical_emit_message(true, '', '\\x00ff27'::bytea); COMMIT",
    ),
    (
        0,
        "ROLLBACK TO s; SELECT pg_logical_emit_message(true, 'kept', 'é''')",
    ),
    (
        0,
        "SAVEPOINT u; SAVEPOINT v; SELECT pg_logical_emit_message(true, 'nested', ''); COMMIT",
    ),
    (
        1,
        "BEGIN; SELECT pg_logical_emit_message(true, 'aborted', 'e'); ROLLBACK",
    ),
    (
        1,
        "BEGIN; SAVEPOINT s; SELECT pg_logical_emit_message(true, 'emptied', 'f'); ROLLBACK TO s; COMMIT",
    ),
    (
        1,
        "SELECT pg_logical_emit_message(false, 'alone', repeat('x', 20000))",
    ),
    (
        1,
        "SELECT pg_logical_emit_message(true, 'many', 'g') FROM generate_series(1, 3)",
    ),
];

/// Makes the slot, and runs the script. Each test has a database of its own.
fn play(server: &Endpoint, name: &str, plugin: &str) -> Endpoint {
    server.exec(&format!("CREATE DATABASE {name}"));
    let server = server.db(name);
    create(&server, name, plugin);
    let mut sessions = [server.connect(), server.connect()];
    for (session, sql) in SCRIPT {
        sessions[*session].exec(sql);
    }
    server
}

/// A slot's messages after `blank`, each with whether it came with a position.
fn stream(
    server: &Endpoint,
    slot: &str,
    options: &str,
    blank: fn(&mut Vec<u8>),
) -> Vec<(bool, String)> {
    let (end, mut conn) = (server.flush_lsn(), start(server, slot, options));
    let mut messages = Vec::new();
    loop {
        match conn.event() {
            Event::Data { start, end, bytes } => {
                assert_eq!(start, end);
                let mut bytes = bytes.to_vec();
                blank(&mut bytes);
                messages.push((start != Lsn(0), bytes.escape_ascii().to_string()));
            }
            Event::Keepalive { end: reached, .. } if reached >= end => break,
            Event::Keepalive { .. } => {}
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(conn.end_stream().ok().tags, ["COPY 0", "START_REPLICATION"]);
    messages
}

/// Drops the digits of BEGIN and COMMIT lines.
fn blank_text(line: &mut Vec<u8>) {
    if !line.starts_with(b"message") {
        line.retain(|byte| !byte.is_ascii_digit());
    }
}

/// Zeroes the positions, times and xids of pgoutput's messages.
fn blank_binary(message: &mut Vec<u8>) {
    match message[0] {
        b'B' => message[1..].fill(0),
        b'C' => message[2..].fill(0),
        _ => drop(message.splice(2..10, [0; 8])),
    }
}

fn compare(name: &str, plugin: &str, blank: fn(&mut Vec<u8>), cases: &[(&str, usize)]) {
    let (postgres, walrelay) = &*SERVERS;
    let (postgres, walrelay) = (play(postgres, name, plugin), play(walrelay, name, plugin));
    for (options, count) in cases {
        let expected = stream(&postgres, name, options, blank);
        assert_eq!(
            stream(&walrelay, name, options, blank),
            expected,
            "{options}"
        );
        assert_eq!(expected.len(), *count, "{options}");
    }
}

#[test]
fn test_decoding_with_its_options() {
    let cases = [
        ("", 21),
        (
            "(\"include-xids\" 'no', \"only-local\", \"force-binary\" '1')",
            21,
        ),
        (
            "(\"skip-empty-xacts\", \"stream-changes\" 'on', \"include-rewrites\" 'f')",
            19,
        ),
        ("(\"include-timestamp\" 'on')", 21),
    ];
    compare("text", "test_decoding", blank_text, &cases);
}

#[test]
fn pgoutput_in_every_protocol_version() {
    let cases = [
        ("(proto_version '1', publication_names 'anything')", 0),
        (
            "(proto_version '1', publication_names 'anything', messages)",
            19,
        ),
        (
            "(proto_version '2', publication_names '\"A b\", c', messages 'on', streaming 'on')",
            19,
        ),
        (
            "(proto_version '3', publication_names 'x', messages 'true', two_phase, binary)",
            19,
        ),
        (
            "(proto_version '4', publication_names 'x', messages, streaming 'parallel', origin 'none')",
            19,
        ),
    ];
    compare("protocol", "pgoutput", blank_binary, &cases);
}

#[test]
fn bad_options_get_postgresqls_errors() {
    let (postgres, walrelay) = &*SERVERS;
    let pgoutput = [
        "",
        "(proto_version '1')",
        "(proto_version '0', publication_names 'p')",
        "(proto_version '5', publication_names 'p')",
        "(proto_version 'x', publication_names 'p')",
        "(proto_version '99999999999', publication_names 'p')",
        "(proto_version '1', proto_version '1')",
        "(proto_version '1', publication_names '\"')",
        "(proto_version '1', publication_names 'p', streaming 'on')",
        "(proto_version '3', publication_names 'p', streaming 'parallel')",
        "(proto_version '4', publication_names 'p', streaming 'maybe')",
        "(proto_version '2', publication_names 'p', two_phase 'on')",
        "(proto_version '1', publication_names 'p', binary 'yes')",
        "(proto_version '1', publication_names 'p', origin 'mars')",
        "(proto_version '1', publication_names 'p', colour 'red')",
    ];
    let text = ["(colour 'red')", "(colour)", "(\"include-xids\" 'maybe')"];
    for (plugin, cases) in [("pgoutput", &pgoutput[..]), ("test_decoding", &text[..])] {
        let sides = [&**postgres, &**walrelay];
        sides
            .iter()
            .for_each(|side| _ = create(side, plugin, plugin));
        for options in cases {
            let command = format!("START_REPLICATION SLOT {plugin} LOGICAL 0/0 {options}");
            let [expected, found] = sides.map(|side| side.logical().error(&command));
            assert_eq!(
                (found.code, found.message),
                (expected.code, expected.message),
                "{options}"
            );
        }
    }
}

#[test]
fn the_sql_functions_return_and_consume_what_postgresqls_do() {
    let (postgres, walrelay) = &*SERVERS;
    let [expected, found] = [&**postgres, &**walrelay].map(|side| {
        let mut conn = play(side, "functions", "test_decoding").connect();
        let mut call = |verb: &str, limits: &str| {
            let function = format!("pg_logical_slot_{verb}_binary_changes");
            let from = format!("{function}('functions', {limits}, 'include-xids', '0')");
            let rows = conn
                .query(&format!("SELECT lsn, data FROM {from}"))
                .ok()
                .rows;
            let lsns = rows
                .iter()
                .map(|row| Lsn::parse(row[0].as_deref().unwrap()));
            (
                lsns.collect::<Vec<_>>(),
                rows.iter().map(|row| row[1].clone()).collect::<Vec<_>>(),
            )
        };
        let (lsns, all) = call("peek", "NULL, NULL");
        let third_commit = format!("'{}', NULL", lsns[7]);
        let parts = [
            "NULL, 1",
            "NULL, 1",
            &third_commit,
            "NULL, NULL",
            "NULL, NULL",
        ];
        let parts = parts.map(|limits| call("get", limits).1);
        assert_eq!(parts.concat(), all);
        parts
    });
    assert_eq!(found, expected);
}

#[test]
fn pg_recvlogical_of_every_version_streams_and_resumes() {
    let server = Walrelay::primary().start();
    for pg in Pg::ALL {
        let client =
            RecvLogical::new(pg, &server, &format!("v{}", pg.major)).create("test_decoding");
        for word in ["before", "after"] {
            server.exec(&crate::emit(&format!("'{word}'")));
            let line = format!(
                "message: transactional: 1 prefix: p, sz: {} content:{word}",
                word.len()
            );
            let printed = client.until(server.flush_lsn(), &["-o", "include-xids=0"]);
            assert_eq!(printed, format!("BEGIN\n{line}\nCOMMIT\n"));
        }
    }
}
