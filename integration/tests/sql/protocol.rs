//! The extended query protocol.

use walrelay_integration::*;

use crate::transcript::*;
use crate::{POSTGRES, PRIMARY, RELAY, new_database};

/// Exchanges in which `from` may follow the select list. It adds no column and keeps every row.
fn exchanges(from: &str) -> Vec<Messages> {
    let series = format!("select g from generate_series(1, $1::int) g, (select count(*) {from}) c");
    let sum = format!("select $1 + 1, $2::text, count(*) < 0 {from}");
    let failing = format!("select 1 / (count(*) * 0 + $1) {from}");
    [
        statements(&sum),
        portals(&series),
        failures(&sum, &failing, &series),
    ]
    .concat()
}

fn statements(sum: &str) -> Vec<Messages> {
    vec![
        vec![parse("sum", sum, &[]), describe("Ssum"), FLUSH, SYNC],
        vec![
            bind("", "sum", &["1", "é"]),
            describe("P"),
            execute("", 0),
            execute("", 0),
            SYNC,
        ],
        vec![
            bind_as("", "sum", &[Some(&[0, 0, 1, 0]), None], [&[1], &[1, 0, 1]]),
            describe("P"),
            execute("", 0),
            SYNC,
        ],
        vec![parse("sum", sum, &[]), bind("", "sum", &["1", "a"]), SYNC],
        vec![bind("", "sum", &["1"]), SYNC],
        vec![bind("", "sum", &["x", "a"]), execute("", 0), SYNC],
        vec![
            bind_as("", "sum", &[Some(&[0; 5]), None], [&[1], &[]]),
            SYNC,
        ],
        vec![
            bind_as("", "sum", &[Some(b"1"), Some(b"\xff")], [&[], &[]]),
            SYNC,
        ],
        vec![bind_as("", "sum", &[None, None], [&[0, 0, 0], &[]]), SYNC],
        vec![bind_as("", "sum", &[None, None], [&[], &[0, 0]]), SYNC],
        vec![
            close("Ssum"),
            close("Ssum"),
            close("Pnope"),
            bind("", "sum", &[]),
            SYNC,
        ],
        vec![
            describe("Snope"),
            SYNC,
            describe("Pnope"),
            SYNC,
            execute("nope", 0),
            SYNC,
        ],
        vec![
            parse("", "", &[]),
            bind("", "", &[]),
            describe("P"),
            execute("", 0),
            SYNC,
        ],
        vec![
            parse("", "select 1; select 2", &[]),
            SYNC,
            bind("", "", &[]),
            SYNC,
        ],
        vec![parse("", "select $2::int", &[]), SYNC],
        vec![
            parse("", "select $1, $2 = 'a'::name, $3", &[20, 1043]),
            describe("S"),
            SYNC,
        ],
        vec![
            parse("", "select 1", &[]),
            SYNC,
            query("select 2"),
            bind("", "", &[]),
            SYNC,
        ],
    ]
}

/// Portals last as long as their transaction.
fn portals(series: &str) -> Vec<Messages> {
    vec![
        vec![
            parse("series", series, &[]),
            bind("p", "series", &["3"]),
            execute("p", 2),
            execute("p", 1),
            execute("p", 1),
            SYNC,
        ],
        vec![execute("p", 1), SYNC],
        vec![
            query("begin"),
            bind("p", "series", &["3"]),
            bind("q", "series", &["2"]),
            execute("p", 1),
            SYNC,
        ],
        vec![
            execute("q", 1),
            query("select 1"),
            execute("p", 0),
            close("Pp"),
            SYNC,
        ],
        vec![bind("q", "series", &["1"]), SYNC],
        vec![
            bind("", "series", &["1"]),
            SYNC,
            parse("", "select 1", &[]),
            SYNC,
            describe("Sseries"),
            SYNC,
        ],
        pipeline(&["rollback"]),
        vec![query("deallocate series"), bind("", "series", &["1"]), SYNC],
    ]
}

/// An error undoes and skips all up to Sync.
fn failures(sum: &str, failing: &str, series: &str) -> Vec<Messages> {
    let and_sync = |messages: Messages| [messages, vec![SYNC]].concat();
    vec![
        and_sync(
            [
                run("set application_name = lost", &[]),
                run(sum, &["1", "a"]),
                run(failing, &["0"]),
                run("select 3", &[]),
            ]
            .concat(),
        ),
        pipeline(&["set application_name = kept", "show application_name"]),
        pipeline(&[
            "begin",
            "savepoint a",
            "set local application_name = brief",
            "commit",
            "commit",
        ]),
        and_sync(
            [
                run("begin", &[]),
                run("savepoint a", &[]),
                run(failing, &["0"]),
            ]
            .concat(),
        ),
        pipeline(&["select 1"]),
        pipeline(&["rollback to a", "select 1", "commit"]),
        vec![
            parse("kept", series, &[]),
            SYNC,
            query("discard all"),
            bind("", "kept", &["1"]),
            SYNC,
        ],
        vec![
            (b'E', b"\0\0\0".to_vec()),
            SYNC,
            (b'd', b"stray".to_vec()),
            (b'c', Vec::new()),
            query("select 1"),
        ],
    ]
}

#[test]
fn a_primary_answers_as_postgresql_does() {
    assert_alike(&POSTGRES, &PRIMARY, exchanges(""));
}

#[test]
fn a_relay_answers_as_postgresql_does_whichever_side_runs_the_query() {
    assert_alike(&POSTGRES, &RELAY, exchanges(""));
    assert_alike(&POSTGRES, &RELAY, exchanges("from pg_replication_slots"));
}

#[test]
fn a_replication_connection_refuses_the_extended_protocol_once_until_sync() {
    let answers = |mut connection: Conn| {
        [
            pipeline(&["select 1", "select 2"]),
            vec![query("SHOW block_size")],
        ]
        .map(|messages| exchange(&mut connection, &messages))
    };
    for connect in [Endpoint::physical, Endpoint::logical] {
        let expected = answers(connect(&POSTGRES));
        assert_eq!(answers(connect(&PRIMARY)), expected);
        assert_eq!(answers(connect(&RELAY)), expected);
    }
}

#[test]
fn binary_values_equal_postgresql_both_ways() {
    let values = "true -2::int2 -3 4::int8 -12345.6789 0.0001 100000000::numeric 0.00 1.5::float4 -0.1::float8 'é'::text \
                  'a'::name 'a'::varchar '\\x00ff'::bytea 4000000000::oid '7'::xid '1/2'::pg_lsn '2024-01-01'::timestamptz \
                  '2day'::interval+'3s' '10.0.0.1'::inet '::1'::inet array['a',null] '{}'::int8[]";
    let mut postgres = POSTGRES.connect();
    let mut exchanges = Vec::new();
    for value in values.split_whitespace() {
        let select = |value| parse("", &format!("select {value}"), &[]);
        let in_binary = vec![
            select(value),
            bind_as("", "", &[], [&[], &[1]]),
            describe("P"),
            execute("", 0),
            SYNC,
        ];
        in_binary
            .iter()
            .for_each(|(tag, body)| postgres.send(*tag, body));
        let answers: Vec<_> =
            std::iter::from_fn(|| postgres.read().filter(|message| message.tag != b'Z')).collect();
        let bytes = &answers
            .iter()
            .find(|message| message.tag == b'D')
            .unwrap()
            .body[6..];
        let oid = postgres.query(&format!("select {value}")).columns[0].1;
        exchanges.push(in_binary);
        exchanges.push(vec![
            parse("", "select $1", &[oid]),
            bind_as("", "", &[Some(bytes)], [&[1], &[]]),
            execute("", 0),
            SYNC,
        ]);
    }
    let record = parse("", "select pg_walfile_name_offset('0/1000028')", &[]);
    exchanges.push(vec![
        record,
        bind_as("", "", &[], [&[], &[1]]),
        execute("", 0),
        SYNC,
    ]);
    assert_alike(&POSTGRES, &PRIMARY, exchanges);
}

#[test]
fn pgbench_commits_in_every_mode() {
    let database = new_database(&PRIMARY, "pgbench");
    database.exec("SELECT pg_create_logical_replication_slot('pgbench', 'test_decoding')");
    let script = "\\set n 40 + 2\nSELECT pg_logical_emit_message(true, 'bench', :n::text);";
    for mode in ["-Msimple", "-Mextended", "-Mprepared"] {
        assert_eq!(
            Pgbench::start(Pg::V18, &database, script, &[mode, "-c4", "-t10"])
                .finish()
                .0,
            40
        );
        let sql = "SELECT count(*) FROM pg_logical_slot_get_changes('pgbench', NULL, NULL) WHERE data LIKE '%content:42'";
        assert_eq!(database.value(sql), "40", "{mode}");
    }
}
