//! Creating, copying, advancing and refusing logical slots.

use walrelay_integration::*;

use crate::{column, create, emit, pending};

#[test]
fn only_a_databases_first_slot_waits_for_running_transactions() {
    let server = Walrelay::primary().start();
    let mut writer = server.connect();
    writer.exec(&format!("BEGIN; {}", emit("'unseen'")));

    let command = "CREATE_REPLICATION_SLOT first LOGICAL test_decoding";
    let waiting = || {
        let mut creator = server.logical();
        creator.send_query(command);
        server.wait_value(
            &column("active AND confirmed_flush_lsn IS NULL", "first"),
            "t",
        );
        creator
    };
    let mut cancelled = waiting();
    cancelled.cancel();
    cancelled.reply().error.unwrap().is("57014", "canceling");
    drop(waiting());
    server.wait_value("SELECT count(*) FROM pg_replication_slots", "0");

    let mut creator = waiting();
    writer.exec(&format!("{}; COMMIT", emit("'half seen'")));
    creator.reply().ok();
    writer.exec(&format!("BEGIN; {}", emit("'begun'")));
    create(&server, "second", "test_decoding");
    writer.exec(&format!("{}; COMMIT", emit("'ended'")));
    for slot in ["first", "second"] {
        assert_eq!(pending(&server, slot), ["begun", "ended"]);
    }
}

#[test]
fn a_slot_sees_its_own_database_only() {
    let server = Walrelay::primary().start();
    server.exec("CREATE DATABASE other");
    let other = server.db("other");
    create(&server, "here", "test_decoding");
    other.exec(&emit("'before its slot'"));
    create(&other, "there", "test_decoding");
    server.exec(&emit("'here'"));
    other.exec(&emit("'there'"));
    assert_eq!(pending(&server, "here"), ["here"]);
    assert_eq!(pending(&other, "there"), ["there"]);
}

#[test]
fn copies_and_advances() {
    let server = Walrelay::primary().start();
    let created = create(&server, "original", "test_decoding");
    server.exec(&emit("'a'"));
    let between = server.flush_lsn();
    server.exec(&emit("'b'"));
    server.exec("SELECT pg_copy_logical_replication_slot('original', 'copy')");
    let advance = |to: &dyn std::fmt::Display| {
        format!("SELECT end_lsn FROM pg_replication_slot_advance('original', '{to}')")
    };
    assert_eq!(server.lsn(&advance(&between)), between);
    assert_eq!(pending(&server, "original"), ["b"]);
    assert_eq!(pending(&server, "copy"), ["a", "b"]);
    server
        .error(&advance(&created))
        .is("55000", "cannot advance replication slot");
    assert_eq!(server.lsn(&advance(&"FFFF/0")), server.flush_lsn());
    assert!(pending(&server, "original").is_empty());
}

#[test]
fn a_copy_on_a_relay_is_what_postgresqls_is() {
    let upstream = Pg::V18.start();
    upstream.exec("CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t");
    let mut relay = Walrelay::relay(&upstream).start();
    for server in [&*relay, &*upstream] {
        server.exec("SELECT pg_create_logical_replication_slot('original', 'test_decoding', false, true, true)");
    }
    upstream.exec("INSERT INTO t VALUES (1)");
    let between = upstream.flush_lsn();
    upstream.exec("INSERT INTO t VALUES (2); ALTER TABLE t RENAME id TO renamed");
    upstream.exec("INSERT INTO t VALUES (3)");
    // The relay goes first, so that slots which it made upstream would be in the way there.
    let [found, expected] = [&*relay, &*upstream].map(|server| {
        let mut conn = server.connect();
        conn.exec(&format!(
            "SELECT pg_replication_slot_advance('original', '{between}')"
        ));
        let copy =
            |arguments| format!("SELECT * FROM pg_copy_logical_replication_slot({arguments})");
        let mut seen = conn.rows(&copy("'original', 'copy'"));
        seen.extend(conn.rows(&copy("'original', 'passing', true, 'pgoutput'")));
        for wrong in ["'original', 'copy'", "'absent', 'other'"] {
            let error = server.error(&copy(wrong));
            seen.extend([error.code, error.message]);
        }
        conn.exec("SELECT pg_drop_replication_slot('original')");
        seen.extend(conn.rows(
            "SELECT slot_name, plugin, temporary, two_phase, failover, confirmed_flush_lsn
             FROM pg_replication_slots WHERE slot_type = 'logical' ORDER BY 1",
        ));
        seen
    });
    assert_eq!(found, expected);

    relay.kill();
    relay.start();
    assert_eq!(
        relay.rows("SELECT slot_name FROM pg_replication_slots"),
        ["copy"]
    );
    let changes = "SELECT * FROM pg_logical_slot_get_changes('copy', NULL, NULL)";
    let expected = upstream.rows(changes);
    assert_eq!(expected.len(), 6);
    assert_eq!(relay.rows(changes), expected);
}

#[test]
fn misuse_gets_postgresqls_errors() {
    let (postgres, walrelay) = (Pg::V15.start(), Walrelay::primary().start());
    let [expected, found] = [&*postgres, &*walrelay].map(|server| {
        server.exec("CREATE DATABASE other");
        create(server, "logical", "pgoutput");
        server.exec("SELECT pg_create_physical_replication_slot('physical', true)");
        let errors = [
            server
                .physical()
                .error("CREATE_REPLICATION_SLOT x LOGICAL pgoutput"),
            server
                .physical()
                .error("START_REPLICATION SLOT logical LOGICAL 0/0"),
            server
                .logical()
                .error("CREATE_REPLICATION_SLOT logical LOGICAL pgoutput"),
            server
                .logical()
                .error("START_REPLICATION SLOT x LOGICAL 0/0"),
            server
                .logical()
                .error("START_REPLICATION SLOT physical LOGICAL 0/0"),
            server
                .db("other")
                .logical()
                .error("START_REPLICATION SLOT logical LOGICAL 0/0"),
            server.error(
                "SELECT * FROM pg_logical_slot_peek_changes('logical', NULL, NULL,
                     'proto_version', '1', 'publication_names', 'p')",
            ),
        ];
        errors.map(|error| (error.code, error.message))
    });
    assert_eq!(found, expected);
    let unknown = walrelay
        .logical()
        .error("CREATE_REPLICATION_SLOT x LOGICAL nothing");
    unknown.is("58P01", "could not access file \"nothing\"");
    assert!(unknown.hint.contains("test_decoding"));
}

#[test]
fn a_relays_slots_are_made_and_first_read_while_its_upstream_is_away() {
    let mut upstream = Pg::V18.start();
    let relay = Walrelay::relay(&upstream).start();
    create(&relay, "before", "test_decoding");
    upstream.exec(&emit("'a'"));
    upstream.stop();
    assert_eq!(pending(&relay, "before"), ["a"]);
    create(&relay, "meanwhile", "test_decoding");
    upstream.start();
    upstream.exec(&emit("'b'"));
    wait_eq(["b"], || pending(&relay, "meanwhile"));
}
