//! Slot functions and streams on a relay obey the state of the client's session upstream.

use walrelay_integration::*;

use crate::*;

fn create(name: &str) -> String {
    format!("SELECT slot_name FROM pg_create_logical_replication_slot('{name}', 'test_decoding')")
}

#[test]
fn a_role_without_replication_is_refused_as_on_postgresql() {
    for pg in [Pg::V15, Pg::V18] {
        let postgres = pg.start();
        postgres.exec("CREATE ROLE plain; CREATE ROLE reader REPLICATION");
        postgres.exec(
            "CREATE FUNCTION demote() RETURNS text RETURN set_config('role', 'plain', false)",
        );
        let relay = Walrelay::relay(&postgres).start();
        let peek =
            "SELECT count(*), current_user FROM pg_logical_slot_peek_changes('s', NULL, NULL)";
        let script = [
            &create("s"),
            "SET ROLE plain",
            peek,
            &create("other"),
            "SELECT pg_create_physical_replication_slot('other')",
            "SELECT pg_copy_logical_replication_slot('s', 'other')",
            "SELECT pg_replication_slot_advance('s', '1/0')",
            "SELECT pg_stat_reset_replication_slot('s')",
            "SELECT pg_drop_replication_slot('s')",
            "SELECT slot_name FROM pg_replication_slots WHERE plugin IS NOT NULL",
            "SET ROLE reader",
            peek,
            "RESET ROLE",
            "BEGIN",
            "SET LOCAL ROLE plain",
            peek,
            "ROLLBACK",
            peek,
            "SELECT demote()",
            peek,
            "DISCARD ALL",
            peek,
            "SET SESSION AUTHORIZATION plain",
            peek,
        ];
        let [expected, got] = [&*postgres, &*relay].map(|server| {
            let mut connection = server.connect();
            let mut replies = Vec::from(script.map(|sql| connection.query(sql)));
            replies.push((server.connect_with(&[("options", "-c role=plain")])).query(peek));
            let outcome = |reply: Reply| (reply.lines(), reply.error.map(|e| (e.code, e.message)));
            replies.into_iter().map(outcome).collect::<Vec<_>>()
        });
        assert_eq!(got, expected);
        assert_eq!(got.iter().filter(|reply| reply.1.is_some()).count(), 11);
    }
}

#[test]
fn the_current_position_covers_the_clients_own_commit() {
    let mut connection = new_database(&RELAY, "own_commit").connect();
    connection.exec("CREATE TABLE t (k int)");
    connection.exec(&create("own_commit"));
    let inserts = |upto| {
        format!(
            "SELECT count(*) FROM pg_logical_slot_get_changes('own_commit', {upto}, NULL) \
             WHERE data LIKE 'table%'"
        )
    };
    for _ in 0..30 {
        connection.exec("INSERT INTO t VALUES (1)");
        assert_eq!(connection.value(&inserts("pg_current_wal_lsn()")), "1");
        connection.exec("INSERT INTO t VALUES (2)");
        connection.exec("SELECT pg_replication_slot_advance('own_commit', pg_current_wal_lsn())");
        assert_eq!(connection.value(&inserts("NULL")), "0");
    }
    connection.exec("SELECT pg_drop_replication_slot('own_commit')");
}

#[test]
fn a_transaction_that_has_written_cannot_create_a_slot() {
    let postgres = Pg::V17.start();
    postgres.exec("CREATE TABLE t (k int)");
    let relay = Walrelay::relay(&postgres).start();
    let command =
        |snapshot| format!("CREATE_REPLICATION_SLOT s LOGICAL pgoutput (SNAPSHOT '{snapshot}')");
    for (mut connection, sql, cause) in [
        (relay.connect(), create("s"), "performed writes"),
        (relay.logical(), create("s"), "performed writes"),
        (relay.logical(), command("nothing"), "performed writes"),
        (relay.logical(), command("use"), "before any query"),
    ] {
        connection.exec("BEGIN ISOLATION LEVEL REPEATABLE READ");
        connection.exec("INSERT INTO t VALUES (1)");
        connection.error(&sql).is("25001", cause);
        assert_eq!(connection.query("COMMIT").ok().tags, ["ROLLBACK"]);
    }
    let mut connection = relay.connect();
    connection.exec("INSERT INTO t VALUES (2)");
    connection.exec("BEGIN; TABLE t");
    connection.exec(&create("s"));
    assert_eq!(postgres.rows("TABLE t"), ["2"]);
}

#[test]
fn a_stream_ends_with_its_advisory_lock_and_others_go_on() {
    let mut postgres = Pg::V16.start();
    let relay = Walrelay::relay(&postgres).start();
    let stream = |slot: &str, before: &str| {
        relay.exec(&create(slot));
        let mut connection = relay.logical();
        connection.exec(before);
        connection.start_stream(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0"));
        connection
    };
    let mut free = stream("free", "SELECT pg_advisory_lock(1), pg_advisory_unlock(1)");
    let locked = [
        stream("locked", "SELECT pg_advisory_lock(2)"),
        stream("in_block", "BEGIN; SELECT pg_advisory_xact_lock(3)"),
    ];
    let mut idle = relay.logical();
    idle.exec("SELECT pg_advisory_lock(4)");
    postgres.restart();

    for mut connection in locked {
        let mut events = std::iter::repeat_with(|| connection.event());
        match events.find(|event| !matches!(event, Event::Keepalive { .. })) {
            Some(Event::Error(error)) => error.is("08006", "advisory locks"),
            other => panic!("a stream without its lock gave {other:?}"),
        }
    }
    assert_eq!(idle.reply().error.unwrap().severity, "FATAL");
    relay.wait_value(
        "SELECT slot_name FROM pg_replication_slots WHERE active",
        "free",
    );
    postgres.exec("CREATE TABLE t AS SELECT 1");
    assert!(free.next_data().1.starts_with(b"BEGIN"));
}
