//! Commands that need the upstream while it is away.

use walrelay_integration::*;

use crate::transcript::*;

const WAITING: &str = "walrelay_upstream_waiting_clients";
const TIMEOUTS: &str = "walrelay_upstream_wait_timeouts_total";

fn patient(relay: WalrelayBuilder) -> Walrelay {
    relay
        .set("upstream_wait_timeout", "10min")
        .set("wal_retrieve_retry_interval", "100ms")
        .start()
}

#[track_caller]
fn expect_notice(connection: &mut Conn, cause: &str) {
    let mut messages = std::iter::from_fn(|| connection.read());
    let after_description = messages.find(|message| message.tag != b'T');
    let notice = ServerError::parse(after_description.unwrap().body);
    notice.is("00000", "the upstream is away");
    assert!(notice.detail.contains(cause), "{notice:?}");
}

/// Sends `sql`, and returns once it waits.
#[track_caller]
fn waiting(mut connection: Conn, sql: &str) -> Conn {
    connection.send_query(sql);
    expect_notice(&mut connection, "");
    connection
}

#[test]
fn all_that_needs_the_upstream_waits_for_it_and_then_runs_once() {
    let mut postgres = Pg::V18.start();
    postgres.exec("CREATE TABLE t (a text)");
    postgres.exec("CREATE DATABASE other");
    let mut relay = patient(Walrelay::relay(&postgres));
    for slot in ["streamed", "polled"] {
        relay.exec(&format!(
            "SELECT pg_create_logical_replication_slot('{slot}', 'test_decoding')"
        ));
    }
    postgres.stop();
    // Without the stored settings, a reader has to ask the upstream for them.
    relay.stop();
    std::fs::remove_dir_all(relay.data_dir().join("defaults")).unwrap();
    relay.start();

    let insert = "INSERT INTO t VALUES (current_setting('application_name'))";
    let mut simple = relay.connect();
    simple.exec("SET application_name = simple; BEGIN");
    let mut simple = waiting(simple, insert);
    let mut extended = relay.connect_with(&[("application_name", "extended")]);
    for message in pipeline(&[insert]) {
        extended.send_bytes(&framed(message));
    }
    expect_notice(&mut extended, "refused");
    let create = |name, snapshot| {
        format!("CREATE_REPLICATION_SLOT {name} LOGICAL pgoutput (SNAPSHOT '{snapshot}')")
    };
    let mut copier = relay.logical();
    copier.exec("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
    let mut others = [
        (relay.logical(), &*create("exported", "export")),
        (copier, &create("used", "use")),
        (relay.db("other").logical(), &create("first", "nothing")),
        (
            relay.db("other").connect(),
            "SELECT pg_create_logical_replication_slot('called', 'pgoutput')",
        ),
        (
            relay.logical(),
            "START_REPLICATION SLOT streamed LOGICAL 0/0",
        ),
        (
            relay.connect(),
            "SELECT * FROM pg_logical_slot_peek_changes('polled', NULL, NULL)",
        ),
        (relay.physical(), "BASE_BACKUP (CHECKPOINT 'fast')"),
    ]
    .map(|(connection, sql)| waiting(connection, sql));
    assert_eq!(relay.metrics().sum(WAITING), 9.0);
    relay.exec("SELECT * FROM pg_replication_slots");

    postgres.start();
    assert_eq!(simple.reply().ok().status, Some('T'));
    simple.exec("COMMIT");
    assert_eq!(extended.reply().ok().tags, ["INSERT 0 1"]);
    for connection in &mut others {
        connection.reply().ok();
    }
    assert_eq!(postgres.rows("TABLE t ORDER BY a"), ["extended", "simple"]);
    assert_eq!(
        relay.rows("SELECT slot_name FROM pg_replication_slots ORDER BY 1"),
        ["called", "exported", "first", "polled", "streamed", "used"]
    );
    let metrics = relay.metrics();
    assert_eq!((metrics.sum(WAITING), metrics.sum(TIMEOUTS)), (0.0, 0.0));
}

#[test]
fn a_wait_ends_at_a_cancel_a_timeout_a_disconnect_or_a_shutdown() {
    let mut postgres = Pg::V15.start();
    let mut relay = patient(Walrelay::relay(&postgres));
    postgres.stop();
    let commands = [
        ("false", "SELECT 1"),
        (
            "false",
            "SELECT pg_create_logical_replication_slot('s', 'pgoutput')",
        ),
        ("database", "CREATE_REPLICATION_SLOT s LOGICAL pgoutput"),
        ("true", "BASE_BACKUP"),
    ];
    let mut at_shutdown = Vec::new();
    for (kind, sql) in commands {
        let connect = |options| relay.connect_with(&[("replication", kind), ("options", options)]);
        let mut connection = waiting(connect(""), sql);
        connection.cancel();
        let reply = connection.reply();
        assert_eq!(reply.status, Some('I'));
        reply.error.unwrap().is("57014", "user request");

        let reply = connect("-c statement_timeout=200 -c client_min_messages=warning").query(sql);
        assert_eq!(reply.shape.trim_start_matches('T'), "EZ");
        reply.error.unwrap().is("57014", "statement timeout");

        drop(waiting(connection, sql));
        let expected = at_shutdown.len() as f64;
        wait_eq(expected, || relay.metrics().sum(WAITING));
        at_shutdown.push(waiting(connect(""), sql));
    }
    relay.stop();
    for mut connection in at_shutdown {
        let error = connection.reply().error.unwrap();
        error.is("57P01", "administrator command");
    }

    relay.reconfigure(|relay| relay.set("upstream_wait_timeout", "200ms"));
    relay.start();
    for (kind, sql) in commands {
        let reply = relay.connect_with(&[("replication", kind)]).query(sql);
        assert_eq!((reply.notices.len(), reply.status), (1, Some('I')));
        assert!(reply.error.unwrap().hint.contains("upstream_wait_timeout"));
    }
    assert_eq!(relay.metrics().sum(TIMEOUTS), 4.0);
    assert!(relay.rows("SELECT * FROM pg_replication_slots").is_empty());
}

#[test]
fn a_statement_waits_through_a_shutdown_a_recovery_and_a_promotion() {
    let mut old = Pg::V17.start();
    let mut new = old.pg.cluster().standby_of(&old);
    let address = Proxy::to(&old);
    let conninfo = address.conninfo() + " target_session_attrs=primary";
    let relay = patient(Walrelay::primary().args(&["--upstream", &conninfo, "--auth", "trust"]));
    let mut clients = Vec::new();
    let mut start_waiting = |cause| {
        let mut connection = relay.connect();
        connection.send_query("SELECT inet_server_port()");
        expect_notice(&mut connection, cause);
        clients.push(connection);
    };

    // A smart shutdown lasts for as long as this connection does.
    let holder = old.connect();
    old.process().signal(Signal::TERM);
    old.process().wait_for_output("smart shutdown request");
    start_waiting("shutting down");
    drop(holder);
    old.process().wait();

    new.stop();
    new.set("hot_standby", "off");
    let mut recovering = new.pg.server_command("postgres");
    recovering.arg("-D").arg(new.data_dir());
    let mut recovering = recovering.args(["-p", &new.port.to_string()]).start();
    recovering.wait_for_output("entering standby mode");
    address.retarget(&new);
    start_waiting("the database system is");
    recovering.stop(Signal::INT);

    new.set("hot_standby", "on");
    new.start();
    start_waiting("the server is a standby");
    new.promote();
    for mut client in clients {
        assert_eq!(client.reply().ok().lines(), [new.port.to_string()]);
    }
}

#[test]
fn a_creation_that_a_restart_breaks_starts_over_but_a_statement_does_not() {
    let mut postgres = Pg::V16.start();
    postgres.exec("CREATE SEQUENCE runs");
    let relay = patient(Walrelay::relay(&postgres));
    let mut writer = relay.connect();
    writer.send_query("SELECT nextval('runs'), pg_current_xact_id(), pg_sleep(1000)");
    let sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    postgres.wait_value(sleeping, "1");
    let mut consumer = relay.logical();
    consumer.send_query("CREATE_REPLICATION_SLOT s LOGICAL pgoutput");
    relay.wait_value("SELECT slot_name FROM pg_replication_slots", "s");
    postgres.stop();
    expect_notice(&mut consumer, "");
    postgres.start();
    assert_eq!(writer.reply().error.unwrap().severity, "FATAL");
    consumer.reply().ok();
    assert_eq!(postgres.value("SELECT nextval('runs')"), "2");
}

#[test]
fn a_refusal_that_time_does_not_cure_comes_at_once() {
    let rules = "host all postgres 127.0.0.1/32 trust\n\
                 host replication relay 127.0.0.1/32 trust\n\
                 host postgres relay 127.0.0.1/32 scram-sha-256\n\
                 host missing relay 127.0.0.1/32 trust\n";
    let postgres = Pg::V15.cluster().file("pg_hba.conf", rules).start();
    postgres.exec("CREATE ROLE relay LOGIN REPLICATION PASSWORD 'right'");
    let relay = patient(Walrelay::relay(&postgres.login("relay", Some("wrong"))));
    for (database, code) in [("postgres", "28P01"), ("missing", "3D000")] {
        for sql in ["SELECT 1", "CREATE_REPLICATION_SLOT s LOGICAL pgoutput"] {
            let client = relay.login("relay", None).db(database);
            let reply = client.logical().query(sql);
            assert_eq!(reply.notices, []);
            assert_eq!(reply.error.unwrap().code, code);
        }
    }
}

#[test]
fn a_required_upstream_keeps_clients_out_from_the_start_of_its_shutdown() {
    let mut postgres = Pg::V15.start();
    let relay = patient(Walrelay::relay(&postgres).set("upstream_required_for_login", "on"));
    let console = relay.db("walrelay");
    let state = "SELECT status FROM pg_stat_wal_receiver";
    console.wait_value(state, "streaming");
    // A smart shutdown lasts for as long as this connection does.
    let mut holder = relay.connect();
    holder.exec("SELECT 1");
    postgres.process().signal(Signal::TERM);
    postgres.process().wait_for_output("smart shutdown request");
    let refusal = Conn::open(&relay, &[]).unwrap_err();
    refusal.is("57P03", "not accepting connections");
    assert_eq!(console.value(state), "streaming");
}

#[test]
fn a_monitor_keeps_its_statements_and_its_transaction_when_the_upstream_dies_or_freezes() {
    const QUERY: &str = "SELECT slot_name FROM pg_replication_slots WHERE NOT pg_is_in_recovery()";
    let postgres = Pg::V15.start();
    let address = Proxy::to(&postgres);
    let relay = patient(Walrelay::relay(&address));
    relay.exec("SELECT pg_create_physical_replication_slot('s')");
    let poll = |connection: &mut Conn| {
        for message in [bind("", "poll", &[]), execute("", 0), (b'S', Vec::new())] {
            connection.send_bytes(&framed(message));
        }
        connection.reply().ok()
    };
    for fault in [Proxy::cut, Proxy::freeze] {
        address.restore();
        postgres.exec("SELECT pg_logical_emit_message(true, 'p', 'the relay is back')");
        catch_up(&relay, &postgres);
        let (mut prepared, mut in_block) = (relay.connect(), relay.connect());
        prepared.send_bytes(&framed(parse("poll", QUERY, &[])));
        assert_eq!(poll(&mut prepared).lines(), ["s"]);
        in_block.exec("BEGIN");
        assert_eq!(in_block.rows(QUERY), ["s"]);
        let mut writer = relay.connect();
        writer.exec("BEGIN");
        writer.exec(
            "SELECT pg_logical_emit_message(true, 'p', slot_name::text) FROM pg_replication_slots",
        );

        fault(&address);
        let mut late = relay.connect();
        for reply in [
            poll(&mut prepared),
            in_block.query(QUERY),
            late.query(QUERY),
        ] {
            assert!(
                reply.notices[0]
                    .message
                    .contains("answers this statement alone")
            );
            assert_eq!(reply.ok().lines(), ["s"]);
        }
        in_block.exec("COMMIT");
        address.cut();
        assert_eq!(writer.query("COMMIT").error.unwrap().severity, "FATAL");
        address.restore();
        assert_eq!(in_block.value("SELECT 1"), "1");
    }
}
