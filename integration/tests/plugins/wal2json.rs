//! wal2json, against the build for PostgreSQL 15.

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, Walrelay, env_or};

use crate::{TABLES, make_changes};

/// With these schemas visible, no type's name starts with a quoted one.
const READER: [(&str, &str); 2] = [
    ("search_path", "public, \"a b\""),
    ("TimeZone", "Asia/Tokyo"),
];

const FLAGS: [&str; 15] = [
    "include-transaction",
    "include-xids",
    "include-timestamp",
    "include-origin",
    "include-lsn",
    "include-schemas",
    "include-pk",
    "include-types",
    "include-type-oids",
    "include-typmod",
    "include-domain-data-type",
    "include-column-positions",
    "include-not-null",
    "pretty-print",
    "write-in-chunks",
];

#[test]
fn both_formats_match_under_their_options() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec(TABLES);
    let pair = rig.pair("wal2json");
    let origin = make_changes(&rig);
    rig.upstream.exec(
        "UPDATE keyless SET note = 'lost'; DELETE FROM keyless;
             ALTER TABLE indexed REPLICA IDENTITY FULL; INSERT INTO indexed VALUES (2, 'full');
             UPDATE indexed SET note = 'n'; DELETE FROM indexed",
    );
    pair.compare_with("", &READER)
        .shows(&[r#"{"change":[{"kind":"insert","schema":"public""#]);

    let mut random = fastrand::Rng::with_seed(1);
    let mut sets = vec![u16::MAX, 0];
    sets.extend((0..12 * env_or("WALRELAY_SEEDS", 1)).map(|_| random.u16(..)));
    let flags = |set: u16| {
        let each = FLAGS.iter().enumerate();
        Vec::from_iter(each.map(|(bit, flag)| format!("\"{flag}\" '{}'", set >> bit & 1)))
            .join(", ")
    };
    let selections = [
        r#""include-xids", "include-default" 'off'"#.into(),
        r#"actions 'delete, truncate'"#.into(),
        r#""add-tables" '*.keyed , a\ b.*'"#.into(),
        r#""add-tables" 'a\ b.whole\,\ "row", public.\*', "write-in-chunks""#.into(),
        r#""filter-tables" 'public.keyed,*.indexed', "add-msg-prefixes" 'in'"#.into(),
        r#""filter-msg-prefixes" 'in,other'"#.into(),
        format!("\"filter-origins\" '{origin},999'"),
    ];
    for options in sets.into_iter().map(flags).chain(selections) {
        for format in [1, 2] {
            println!("{format}: {options}");
            pair.compare_with(
                &format!("\"format-version\" '{format}', {options}"),
                &READER,
            );
        }
    }
}

#[test]
fn bad_options_are_refused_by_name() {
    let rig = Rig::shared(Pg::V15);
    let pair = rig.pair("wal2json");
    for options in [
        "nonsense '1'",
        "\"include-xids\" 'perhaps'",
        "\"format-version\" '3'",
        "\"format-version\" '0'",
        "\"format-version\" 'x'",
        "\"add-tables\" 'unqualified'",
        "\"filter-tables\" 'a.b,'",
        "actions 'insert,merge'",
        "\"include-unchanged-toast\" '1'",
    ] {
        let (native, relay) = pair.read(options, &[]);
        let expected = native.error.expect(options);
        relay
            .error
            .expect(options)
            .is(&expected.code, &expected.message);
    }
}

/// The upstream needs no wal2json, and the output is valid JSON even where the extension's is not.
#[test]
fn it_works_without_the_extension() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        r#"CREATE SCHEMA "S"; CREATE TYPE "S".kind AS ENUM ('k');
           CREATE TABLE t (a "S".kind, b bytea, c numeric)"#,
    );
    let mut reader = rig.reader("postgres").logical();
    reader.exec("CREATE_REPLICATION_SLOT json TEMPORARY LOGICAL wal2json (SNAPSHOT 'nothing')");
    rig.upstream.exec("INSERT INTO t VALUES ('k', 'ab', 'NaN')");
    reader.exec("SET bytea_output = 'escape'");
    reader
        .start_stream("START_REPLICATION SLOT json LOGICAL 0/0 (\"numeric-data-types-as-string\")");
    let document: serde_json::Value = serde_json::from_slice(&reader.next_data().1).unwrap();
    assert_eq!(document["change"][0]["columntypes"][0], "\"S\".kind");
    assert_eq!(
        document["change"][0]["columnvalues"],
        serde_json::json!(["k", "6162", "NaN"])
    );
}

#[test]
fn a_primarys_messages_can_be_read_as_json() {
    let primary = Walrelay::primary().start();
    primary.exec("SELECT pg_create_logical_replication_slot('json', 'wal2json')");
    primary.exec("SELECT pg_logical_emit_message(true, 'orders', 'one')");
    let changes = "SELECT data FROM pg_logical_slot_get_changes('json', NULL, NULL,
                   'format-version', '2', 'include-transaction', 'false')";
    let expected = r#"{"action":"M","transactional":true,"prefix":"orders","content":"one"}"#;
    assert_eq!(primary.rows(changes), [expected]);
}
