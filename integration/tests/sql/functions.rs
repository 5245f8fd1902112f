//! What functions and views do beyond their own connection.

use walrelay_integration::*;

use crate::transcript::*;
use crate::{PRIMARY, assert_cancellable, await_active, new_database};

#[test]
fn a_series_of_messages_returns_the_position_of_each() {
    let mut connection = new_database(&PRIMARY, "series").connect();
    connection.exec("SELECT pg_create_logical_replication_slot('series', 'test_decoding', true)");
    // The last has an argument that differs by row, which takes the general path.
    for arguments in [
        "true, 'c', repeat('a', 3)",
        "false, 'c', 'a', true",
        "true, 'c', g::text",
    ] {
        let sql = format!(
            "SELECT pg_logical_emit_message({arguments}) FROM generate_series(1, 2000, 2) g"
        );
        let reply = connection.query(&sql).ok();
        assert_eq!(reply.tags, ["SELECT 1000"]);
        let logged = "SELECT lsn FROM pg_logical_slot_get_changes('series', NULL, NULL) WHERE data LIKE 'message%'";
        assert_eq!(connection.rows(logged), reply.lines(), "{arguments}");
    }
    let none = "SELECT pg_logical_emit_message(true, 'c', 'a') FROM generate_series(1, 0)";
    assert_eq!(connection.query(none).ok().tags, ["SELECT 0"]);
}

#[test]
fn long_statements_give_others_a_turn_and_can_be_cancelled() {
    let server = Walrelay::primary().set("worker_threads", "1").start();
    let mut connection = server.connect();
    for sql in [
        "SELECT pg_sleep(1000)",
        "SELECT sum(length(upper(repeat('é', 1000000)))) FROM generate_series(1, 1000000)",
        "SELECT count(*) FROM generate_series(1, 1000000) WHERE repeat('a', 2000) LIKE '%' || repeat('a', 400) || 'b'",
        "SELECT count(*) FROM generate_series(1, 9e18::int8)",
        "SELECT 1 FROM generate_series(1, 100000) a JOIN generate_series(1, 100000) b ON false",
        "SELECT pg_logical_emit_message(true, 'c', 'a') FROM generate_series(1, 9e18::int8)",
    ] {
        assert_cancellable(&mut connection, sql, &server);
        assert_eq!(connection.value("SELECT 1"), "1");
    }
}

#[test]
fn a_terminated_connection_gives_up_its_transaction_and_slots() {
    let database = new_database(&PRIMARY, "terminated");
    let mut victim = database.connect();
    victim.exec("SELECT pg_create_physical_replication_slot('terminated_temp', true, true)");
    victim.exec("BEGIN; SELECT pg_logical_emit_message(true, 'p', 'never')");
    let seen = format!(
        "SELECT state, backend_xid IS NULL FROM pg_stat_activity WHERE pid = {}",
        victim.pid
    );
    assert_eq!(database.value(&seen), "idle in transaction|f");

    let mut creator = database.connect();
    creator.send_query(
        "SELECT slot_name FROM pg_create_logical_replication_slot('terminated', 'test_decoding')",
    );
    assert_eq!(
        database.value(&format!(
            "SELECT pg_terminate_backend({}, 60000)",
            victim.pid
        )),
        "t"
    );
    victim
        .reply()
        .error
        .unwrap()
        .is("57P01", "administrator command");
    assert_eq!(creator.reply().ok().lines(), ["terminated"]);
    assert_eq!(
        database
            .rows("SELECT slot_name FROM pg_replication_slots WHERE slot_name LIKE 'terminated%'"),
        ["terminated"]
    );
    assert_eq!(
        database
            .value("SELECT count(*) FROM pg_logical_slot_get_changes('terminated', NULL, NULL)"),
        "0"
    );
}

#[test]
fn dropping_a_database_takes_its_slots_and_with_force_its_connections() {
    let database = new_database(&PRIMARY, "doomed");
    database.exec("SELECT pg_create_logical_replication_slot('doomed', 'test_decoding')");
    let mut reader = database.logical();
    reader.start_stream("START_REPLICATION SLOT doomed LOGICAL 0/0");
    PRIMARY
        .error("DROP DATABASE doomed (FORCE)")
        .is("55006", "is used by an active logical replication slot");
    reader.end_stream().ok();
    PRIMARY.exec("DROP DATABASE doomed (FORCE)");
    reader
        .reply()
        .error
        .unwrap()
        .is("57P01", "administrator command");
    assert_eq!(
        PRIMARY.value("SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'doomed'"),
        "0"
    );
    Conn::open(&database, &[])
        .err()
        .unwrap()
        .is("3D000", "does not exist");
}

#[test]
fn a_refused_drop_leaves_the_console_its_slots_and_connections() {
    let mut console = PRIMARY.db("walrelay").connect();
    console.exec("SELECT pg_create_logical_replication_slot('console', 'test_decoding')");
    PRIMARY
        .error("DROP DATABASE walrelay (FORCE)")
        .is("42809", "admin console");
    console.exec("SELECT pg_drop_replication_slot('console')");
}

#[test]
fn the_views_follow_a_sender() {
    let server = Walrelay::primary().start();
    server.exec("SELECT pg_create_physical_replication_slot('reserve', true)");
    server.exec("ALTER SYSTEM SET synchronous_standby_names = 'b', 'c'");
    server.exec("SELECT pg_reload_conf()");
    assert_eq!(
        server.value("SELECT setting FROM pg_settings WHERE name = 'synchronous_standby_names'"),
        "b, c"
    );
    let _receiver = ReceiveWal::start(Pg::V18, &server, "b", &["--synchronous", "--slot=reserve"]);
    server.exec("SELECT pg_logical_emit_message(true, 'test', repeat('0', 1));");

    let lag = "SELECT application_name, pg_size_pretty(sent_lsn - write_lsn) FROM pg_stat_replication ORDER BY 1;";
    server.wait_value(lag, "b|0 bytes");
    server.wait_value(
        "SELECT slot_name, state, sync_state, sync_priority, client_addr, flush_lsn = restart_lsn, replay_lsn, reply_time > backend_start \
         FROM pg_stat_replication r JOIN pg_replication_slots ON pid = active_pid",
        "reserve|streaming|sync|1|127.0.0.1|t||t",
    );
    let read = "SELECT sum(reads) > 0 FROM pg_catalog.pg_stat_io WHERE backend_type = 'walsender' AND object = 'wal';";
    server.wait_value(read, "t");
    server.wait_value(
        "SELECT read_bytes > 0 FROM pg_stat_replication, pg_stat_get_backend_io(pid)",
        "t",
    );
    assert_eq!(
        server.value("SELECT wal_records > 1 AND wal_sync > 0 FROM pg_stat_wal"),
        "t"
    );
    server.exec("SELECT pg_stat_reset_shared('wal')");
    assert_eq!(
        server.value("SELECT wal_records, wal_bytes FROM pg_stat_wal"),
        "0|0"
    );
    assert_eq!(server.value(read), "t");
}

#[test]
fn changes_are_consumed_only_by_a_statement_that_succeeds() {
    let mut connection = new_database(&PRIMARY, "consumed").connect();
    connection.exec("SELECT pg_create_logical_replication_slot('consumed', 'test_decoding')");
    connection.exec("SELECT pg_logical_emit_message(true, 'p', 'a')");
    let get = "SELECT data FROM pg_logical_slot_get_changes('consumed', NULL, NULL)";
    let left = "SELECT count(*) FROM pg_logical_slot_peek_changes('consumed', NULL, NULL)";
    connection
        .error(&format!("SELECT data::int FROM ({get} ORDER BY lsn) x"))
        .is("22P02", "invalid input");
    assert_eq!(connection.value(left), "3");

    let fetch = |counts: &[u32]| {
        let fetches = counts.iter().map(|&count| execute("", count));
        [parse("", get, &[]), bind("", "", &[])]
            .into_iter()
            .chain(fetches)
            .chain([SYNC])
            .collect()
    };
    exchange(&mut connection, &fetch(&[1]));
    assert_eq!(connection.value(left), "3");
    exchange(&mut connection, &fetch(&[2, 2]));
    assert_eq!(connection.value(left), "0");
}

#[test]
fn a_slot_is_not_created_in_a_transaction_that_it_would_wait_for() {
    let mut connection = new_database(&PRIMARY, "writing").logical();
    connection.exec("BEGIN; SELECT pg_logical_emit_message(true, 'p', 'a')");
    let create = "CREATE_REPLICATION_SLOT writing LOGICAL test_decoding (SNAPSHOT 'nothing')";
    connection.error(create).is("25001", "has performed writes");
}

#[test]
fn a_commit_stops_waiting_for_standbys_when_its_client_leaves() {
    let server = Walrelay::primary()
        .set("synchronous_standby_names", "absent")
        .start();
    let emit = "SELECT pg_logical_emit_message(true, 'p', 'a')";
    for messages in [
        vec![query(emit)],
        vec![query(&format!("BEGIN; {emit}; COMMIT"))],
        pipeline(&[emit]),
    ] {
        let mut connection = server.connect();
        messages
            .iter()
            .for_each(|(tag, body)| connection.send(*tag, body));
        await_active(&server, &connection.pid.to_string());
        drop(connection);
        server.wait_value("SELECT count(*) FROM pg_stat_activity", "1");
    }
}

#[test]
fn an_answer_does_not_wait_for_the_next_statement_of_a_pipeline() {
    let mut connection = PRIMARY.connect();
    connection.send_bytes(
        &[query("SELECT 1"), query("SELECT pg_sleep(1000)")]
            .map(framed)
            .concat(),
    );
    assert_eq!(connection.reply().ok().lines(), ["1"]);
}
