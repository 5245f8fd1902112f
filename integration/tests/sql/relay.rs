//! SQL through a relay.

use std::io::{Read, Write};

use walrelay_integration::*;

use crate::transcript::*;
use crate::{POSTGRES, RELAY, assert_cancellable, await_active, new_database};

const LOCAL: &str = "SELECT count(*) >= 0 FROM pg_replication_slots";
const LOCAL_ERROR: &str = "SELECT pg_drop_replication_slot('nope')";

#[test]
fn slots_and_senders_are_the_relays_and_the_rest_is_the_upstreams() {
    let mut connection = RELAY.connect();
    connection.exec("SELECT pg_create_physical_replication_slot('on_relay', false, true)");
    let slots =
        "SELECT slot_name FROM pg_replication_slots WHERE slot_name IN ('on_relay', 'walrelay')";
    assert_eq!(connection.rows(slots), ["on_relay"]);
    assert_eq!(POSTGRES.rows(slots), ["walrelay"]);
    assert_eq!(
        connection.value("SELECT inet_server_port()"),
        POSTGRES.port.to_string()
    );
    RELAY.wait_value(
        "SELECT status, slot_name, sender_port FROM pg_stat_wal_receiver",
        &format!("streaming|walrelay|{}", POSTGRES.port),
    );

    let mistaken = "SELECT 'é'; SELECT 1 FROM pg_replication_slots, nope";
    let position = |connection: &mut Conn| {
        connection.send_query(mistaken);
        let error = std::iter::from_fn(|| connection.read()).find(|message| message.tag == b'E');
        connection.reply();
        let mut fields = error.as_ref().unwrap().body.split(|&byte| byte == 0);
        fields
            .find(|field| field.starts_with(b"P"))
            .unwrap()
            .to_vec()
    };
    assert_eq!(position(&mut connection), position(&mut POSTGRES.connect()));
    let refused = connection.error("ALTER SYSTEM SET work_mem = '1MB'");
    assert!(
        refused.code == "0A000" && refused.hint.contains("\"walrelay\""),
        "{refused:?}"
    );

    let mut admin = RELAY.db("walrelay").connect();
    admin.exec("ALTER SYSTEM SET wal_keep_size = '32MB'");
    assert_eq!(
        admin.value("SELECT pg_reload_conf(); SHOW wal_keep_size"),
        "32MB"
    );
    assert_eq!(connection.value("SHOW wal_keep_size"), "0");
    admin
        .error("SELECT * FROM pg_class")
        .is("0A000", "pg_class");
    admin
        .error("SELECT pg_logical_emit_message(true, 'a', 'b')")
        .is("0A000", "cannot run on a relay");
}

#[test]
fn an_error_on_either_side_fails_the_whole_transaction() {
    let insert = "INSERT INTO t VALUES (1)";
    let queries = |statements: &[&str]| statements.iter().map(|sql| query(sql)).collect();
    let steps: [Messages; 10] = [
        queries(&["CREATE TEMP TABLE t (a int UNIQUE DEFERRABLE INITIALLY DEFERRED)"]),
        queries(&["BEGIN", insert, LOCAL_ERROR, insert, LOCAL, "COMMIT"]),
        queries(&["BEGIN", "SELECT 1 / 0", LOCAL, "ROLLBACK", LOCAL]),
        pipeline(&[
            insert,
            LOCAL,
            "SET application_name = lost",
            LOCAL_ERROR,
            insert,
        ]),
        pipeline(&[LOCAL, insert, "SELECT 1 / 0", LOCAL]),
        pipeline(&["SET application_name = lost", insert, LOCAL, insert]),
        pipeline(&[
            "BEGIN",
            "SET application_name = lost",
            insert,
            insert,
            "COMMIT",
            LOCAL,
        ]),
        queries(&[
            "BEGIN; SAVEPOINT a",
            insert,
            LOCAL_ERROR,
            "ROLLBACK TO a",
            "COMMIT",
        ]),
        queries(&[
            "BEGIN READ ONLY",
            "SELECT set_config('application_name', 'a' || 'b', false)",
            "ROLLBACK",
        ]),
        queries(&[
            "TABLE t",
            "SELECT current_setting('application_name'), count(*) >= 0 FROM pg_replication_slots",
        ]),
    ];
    assert_alike(&POSTGRES, &RELAY, steps);
}

#[test]
fn a_transaction_that_failed_on_the_relay_alone_stays_failed_upstream() {
    for next in [
        "COMMIT; SHOW application_name",
        "SAVEPOINT b; SELECT 1",
        "ROLLBACK TO a; SELECT 1",
    ] {
        let steps = [
            "BEGIN; SET application_name = lost; SAVEPOINT a",
            LOCAL_ERROR,
            next,
        ];
        assert_alike(&POSTGRES, &RELAY, steps.map(|sql| vec![query(sql)]));
    }
}

#[test]
fn what_was_set_before_the_first_passed_statement_holds_upstream() {
    let mut connection = RELAY.connect_with(&[("options", "-c work_mem=5MB")]);
    connection.exec("SET TimeZone = 'Asia/Tokyo'; SELECT set_config('search_path', 'a''b', false)");
    connection.exec("BEGIN ISOLATION LEVEL SERIALIZABLE; SET LOCAL DateStyle = German; SAVEPOINT a; SET TimeZone = 'UTC'");
    connection.error(LOCAL_ERROR);
    connection.error("SELECT 1").is("25P02", "aborted");
    connection.exec("ROLLBACK TO a");
    let names = [
        "work_mem",
        "TimeZone",
        "search_path",
        "DateStyle",
        "transaction_isolation",
    ];
    let show = format!(
        "SELECT {}",
        names
            .map(|name| format!("current_setting('{name}')"))
            .join(", ")
    );
    assert_eq!(
        connection.value(&show),
        "5MB|Asia/Tokyo|a'b|German, DMY|serializable"
    );
    connection.exec("COMMIT");
    assert_eq!(
        connection.value(&show),
        "5MB|Asia/Tokyo|a'b|ISO, MDY|read committed"
    );

    connection.exec("SET work_mem = '6MB'; SET TimeZone = 'Asia/Kolkata'; SELECT 1");
    let local = "SELECT timestamptz '2024-01-01 00:00Z', count(*) >= 0 FROM pg_stat_replication";
    assert_eq!(connection.value(local), "2024-01-01 05:30:00+05:30|t");
}

#[test]
fn a_value_that_only_the_upstream_can_refuse_is_named_and_can_be_reset() {
    let mut connection = RELAY.connect();
    connection.exec("SET lc_monetary = 'nowhere'");
    connection.error("SELECT 1").is("22023", "lc_monetary");
    connection.exec("RESET lc_monetary");
    assert_eq!(connection.value("SELECT 1"), "1");
}

#[test]
fn copy_passes_both_ways_in_both_protocols() {
    let mut client = RELAY.client();
    client
        .batch_execute("CREATE TEMP TABLE t (a text)")
        .unwrap();
    let data = format!("{}\n", "x".repeat(999)).repeat(3000);
    let mut writer = client.copy_in("COPY t FROM STDIN").unwrap();
    writer.write_all(data.as_bytes()).unwrap();
    assert_eq!(writer.finish().unwrap(), 3000);
    let mut copied = String::new();
    client
        .copy_out("COPY t TO STDOUT")
        .unwrap()
        .read_to_string(&mut copied)
        .unwrap();
    assert!(copied == data);

    let copy = "COPY t FROM STDIN";
    let (row, done) = (
        |text: &str| (b'd', text.as_bytes().to_vec()),
        (b'c', Vec::new()),
    );
    let steps = [
        vec![
            query("CREATE TEMP TABLE t (a int)"),
            query(copy),
            row("1\n"),
            FLUSH,
            row("2\n"),
            done.clone(),
        ],
        vec![query(copy), row("x\n"), row("3\n"), done.clone()],
        vec![query(copy), row("4\n"), (b'f', b"no more\0".to_vec())],
        [run(copy, &[]), vec![row("5\n"), done.clone(), SYNC]].concat(),
        [run(copy, &[]), vec![row("x\n"), done, SYNC]].concat(),
        vec![query("COPY t TO STDOUT; SELECT 1"), query(LOCAL)],
    ];
    assert_alike(&POSTGRES, &RELAY, steps);
}

#[test]
fn cancels_and_notifications_pass() {
    let mut connection = RELAY.connect();
    let pid = connection.value("SELECT pg_backend_pid()");
    assert_cancellable(&mut connection, "SELECT pg_sleep(1000)", &POSTGRES);

    connection.exec("LISTEN news");
    POSTGRES.exec("NOTIFY news, 'hello'");
    let notification = connection.read().unwrap();
    assert!(notification.tag == b'A' && notification.body.ends_with(b"news\0hello\0"));

    connection.send_query("SELECT pg_sleep(1000)");
    await_active(&POSTGRES, &pid);
    RELAY.exec(&format!("SELECT pg_terminate_backend({})", connection.pid));
    connection
        .reply()
        .error
        .unwrap()
        .is("57P01", "administrator command");
    POSTGRES.wait_value(
        &format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}"),
        "0",
    );
}

#[test]
fn a_long_pipeline_passes_without_deadlock() {
    let mut connection = RELAY.connect();
    let mut socket = connection.socket().try_clone().unwrap();
    let one: Vec<u8> = run("SELECT $1", &[&"x".repeat(4000)])
        .into_iter()
        .flat_map(framed)
        .collect();
    let writer =
        std::thread::spawn(move || socket.write_all(&[one.repeat(3000), framed(SYNC)].concat()));
    assert_eq!(connection.reply().ok().tags.len(), 3000);
    writer.join().unwrap().unwrap();
}

#[test]
fn the_relays_own_sql_works_while_the_upstream_is_down() {
    let mut postgres = Pg::V15.start();
    let relay = Walrelay::relay(&postgres)
        .set("upstream_wait_timeout", "0")
        .start();
    let (mut local, mut pinned) = (relay.connect(), relay.connect());
    pinned.exec("SELECT 1");
    postgres.stop();
    pinned
        .reply()
        .error
        .unwrap()
        .is("57P01", "administrator command");

    let mut later = relay.connect();
    for connection in [&mut local, &mut later] {
        connection.exec("SET application_name = monitor");
        for _ in 0..3 {
            assert!(
                exchange(connection, &pipeline(&["BEGIN", LOCAL, "COMMIT", ";"]))
                    .iter()
                    .all(|line| !line.starts_with('E'))
            );
        }
        let error = connection.error("SELECT 1");
        assert!(
            error.severity == "ERROR" && error.code.starts_with("08"),
            "{error:?}"
        );
    }
    local.exec("SELECT pg_create_physical_replication_slot('meanwhile', true)");
    relay.wait_value("SELECT status FROM pg_stat_wal_receiver", "connecting");
    postgres.start();
    assert_eq!(local.value("SHOW application_name"), "monitor");
}

/// Ends the upstream connection of a `consumer` called `name`, and waits until the relay has seen it.
fn end_upstream_connection(consumer: &mut Conn, name: &str) {
    let terminate = format!(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = '{name}'"
    );
    assert_eq!(POSTGRES.value(&terminate), "t");
    // The relay looks at the upstream's socket before the client's, so this comes second.
    assert_eq!(consumer.value(LOCAL), "t");
}

#[test]
fn a_consumer_is_told_when_what_it_set_upstream_is_lost() {
    let mut consumer = RELAY.logical();
    consumer.exec("SET application_name = bereft");
    consumer.exec("SET ROLE pg_monitor; SET work_mem = '7MB'");
    end_upstream_connection(&mut consumer, "bereft");

    consumer.exec(
        "CREATE_REPLICATION_SLOT bereft TEMPORARY LOGICAL test_decoding (SNAPSHOT 'nothing')",
    );
    consumer.start_stream("START_REPLICATION SLOT bereft LOGICAL 0/0");
    consumer.end_stream().ok();
    let error = consumer.error("SHOW work_mem");
    error.is("08006", "this session's state there");
    assert!(
        error.severity == "FATAL" && error.detail.contains("administrator command"),
        "{error:?}"
    );
}

#[test]
fn a_consumer_gets_a_new_upstream_connection_if_the_relay_knows_all_that_it_set() {
    let mut consumer = RELAY.logical();
    consumer.exec("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
    consumer
        .exec("CREATE_REPLICATION_SLOT restored TEMPORARY LOGICAL test_decoding (SNAPSHOT 'use')");
    consumer.exec("COMMIT; SET application_name = restored; SET search_path = mine");
    end_upstream_connection(&mut consumer, "restored");
    assert_eq!(consumer.value("SHOW search_path"), "mine");
}

/// Returns once the upstream has ended a new session that ran `sql` and then idled.
fn outlast_idle_session(sql: &str) {
    let mut witness = POSTGRES.connect();
    witness.exec(sql);
    assert_eq!(witness.reply().error.unwrap().severity, "FATAL");
}

/// Debezium asks for its publication before it creates its slot, and again after its initial copy.
#[test]
fn a_consumer_that_holds_a_snapshot_or_streams_is_not_an_idle_session() {
    const PUBLICATIONS: &str = "SELECT count(*) FROM pg_publication";
    const TIMEOUT: &str = "SET idle_session_timeout = '500ms'";
    new_database(&POSTGRES, "watched");
    POSTGRES.exec(&format!("ALTER DATABASE watched {TIMEOUT}"));
    let mut consumer = RELAY.db("watched").logical();
    consumer.exec(PUBLICATIONS);
    POSTGRES.exec("ALTER DATABASE watched RESET ALL");

    consumer.exec("CREATE_REPLICATION_SLOT watched TEMPORARY LOGICAL test_decoding");
    outlast_idle_session(TIMEOUT);
    assert_eq!(consumer.value(PUBLICATIONS), "0");
    consumer.start_stream("START_REPLICATION SLOT watched LOGICAL 0/0");
    outlast_idle_session(TIMEOUT);
    consumer.end_stream().ok();
    assert_eq!(consumer.value(PUBLICATIONS), "0");
}

/// As a subscription's table copy does.
#[test]
fn a_consumer_that_waits_for_its_snapshot_is_not_idle_in_its_transaction() {
    const TIMEOUT: &str = "SET idle_in_transaction_session_timeout = '2s'";
    let mut writer = POSTGRES.connect();
    writer.exec("BEGIN; SELECT pg_current_xact_id()");
    let mut consumer = RELAY.logical();
    consumer.exec(&format!("SET application_name = patient; {TIMEOUT}"));
    consumer.exec("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
    consumer
        .send_query("CREATE_REPLICATION_SLOT patient TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')");
    POSTGRES.wait_value(
        "SELECT count(xact_start) FROM pg_stat_activity WHERE application_name = 'patient'",
        "1",
    );
    outlast_idle_session(&format!("{TIMEOUT}; BEGIN"));
    writer.exec("COMMIT");
    consumer.reply().ok();
    let restored = consumer.value("SHOW idle_in_transaction_session_timeout");
    assert_eq!(restored, "2s");
}
