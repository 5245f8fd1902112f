//! The snapshots that come with new slots, and what their making may cost the upstream.

use walrelay_integration::*;

use crate::{await_only_the_relay, keep_writing};

const BEGIN: &str = "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ";
const UPSTREAM_SLOTS: &str =
    "SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'";

fn create(slot: &str, snapshot: &str) -> String {
    format!("CREATE_REPLICATION_SLOT {slot} LOGICAL test_decoding (SNAPSHOT '{snapshot}')")
}

fn export(connection: &mut Conn, slot: &str) -> String {
    connection
        .value(&create(slot, "export"))
        .split('|')
        .nth(2)
        .unwrap()
        .to_owned()
}

#[test]
fn a_snapshot_and_its_stream_hold_each_row_once() {
    let postgres = Pg::V18.start();
    postgres.exec("CREATE TABLE t (id bigserial)");
    let relay = Walrelay::relay(&postgres).start();
    // Each transaction stays open a while, so that some are always running at the cut.
    let writers = keep_writing(
        &postgres,
        "BEGIN;\nINSERT INTO t DEFAULT VALUES;\n\\sleep 10 ms\nEND;",
    );
    postgres.wait_value("SELECT count(*) > 0 FROM t", "t");
    let mut copies = Vec::new();
    for round in 0..env_or("WALRELAY_SNAPSHOT_ROUNDS", 3) {
        let (mut exporter, mut reader, slot) = (
            relay.logical(),
            relay.connect(),
            format!("exported_{round}"),
        );
        let import = format!(
            "{BEGIN}; SET TRANSACTION SNAPSHOT '{}'",
            export(&mut exporter, &slot)
        );
        assert_eq!(postgres.value(UPSTREAM_SLOTS), "0");
        reader.exec(&import);
        exporter.exec("IDENTIFY_SYSTEM");
        wait_until("the snapshot to end", || {
            postgres.connect().query(&import).error.is_some()
        });
        copies.push((slot, reader.rows("TABLE t")));

        let (mut user, slot) = (relay.logical(), format!("used_{round}"));
        user.exec(BEGIN);
        assert_eq!(user.query(&create(&slot, "use")).ok().status, Some('T'));
        let seen = postgres.value("SELECT max(id) FROM t");
        postgres.wait_value(&format!("SELECT max(id) > {seen} FROM t"), "t");
        copies.push((slot, user.rows("TABLE t")));
    }
    stop_writing(&postgres, writers);
    postgres.exec("INSERT INTO t DEFAULT VALUES");
    catch_up(&relay, &postgres);

    let all = postgres.rows("SELECT id::text FROM t ORDER BY id::text COLLATE \"C\"");
    for (slot, mut rows) in copies {
        rows.extend(relay.rows(&format!(
            "SELECT split_part(data, ':', -1) FROM pg_logical_slot_get_changes('{slot}', NULL, NULL) WHERE data LIKE 'table%'"
        )));
        rows.sort();
        assert_eq!(rows, all, "{slot}");
    }
    await_only_the_relay(&postgres);
}

#[test]
fn snapshots_follow_postgresqls_rules_on_transactions() {
    let postgres = Pg::V18.start();
    let (relay, primary) = (
        Walrelay::relay(&postgres).start(),
        Walrelay::primary().start(),
    );
    for (before, snapshot) in [("", "use"), ("BEGIN", "use"), (BEGIN, "export")] {
        let [expected, on_relay, on_primary] = [&*postgres, &*relay, &*primary].map(|server| {
            let mut connection = server.logical();
            connection.query(before).ok();
            connection.query(&create("s", snapshot))
        });
        assert!(expected.error.is_some());
        assert_eq!((&on_relay, &on_primary), (&expected, &expected));
    }
    let mut late = relay.logical();
    late.exec(&format!("{BEGIN}; SELECT 1"));
    late.error(&create("s", "use"))
        .is("25001", "before any query");
    assert_eq!(late.query("ROLLBACK").ok().status, Some('I'));
    assert_eq!(late.value("SELECT count(*) FROM pg_replication_slots"), "0");
    await_only_the_relay(&postgres);
}

#[test]
fn blocked_creations_take_two_upstream_senders_at_most_and_none_once_abandoned() {
    let postgres = Pg::V15.start();
    let relay = Walrelay::relay(&postgres).start();
    relay.logical().exec(&create("first", "nothing"));
    let mut blocker = postgres.connect();
    blocker.exec("BEGIN; SELECT txid_current()");

    let mut waiting: Vec<_> = (0..6).map(|_| relay.logical()).collect();
    for (index, connection) in waiting.iter_mut().enumerate() {
        connection.send_query(&create(&format!("s{index}"), "export"));
    }
    relay.wait_value(
        "SELECT count(*) FROM pg_replication_slots WHERE active AND confirmed_flush_lsn IS NULL",
        "6",
    );
    postgres.wait_value(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'",
        "2",
    );
    assert_eq!(postgres.value(UPSTREAM_SLOTS), "2");

    waiting[0].cancel();
    waiting[0]
        .reply()
        .error
        .unwrap()
        .is("57014", "due to user request");
    drop(waiting);
    await_only_the_relay(&postgres);
    relay.wait_value("SELECT slot_name FROM pg_replication_slots", "first");

    let mut patient = relay.logical();
    patient.send_query(&create("patient", "export"));
    postgres.wait_value(UPSTREAM_SLOTS, "1");
    blocker.exec("COMMIT");
    assert!(patient.reply().ok().rows[0][2].is_some());
}

#[test]
fn a_missing_quorum_fails_a_creation_at_once() {
    let postgres = Pg::V18.start();
    let relay = Walrelay::relay(&postgres)
        .set("synchronous_standby_names", "absent")
        .start();
    // It stands for a commit that waits for the quorum.
    let mut blocker = postgres.connect();
    blocker.exec("BEGIN; SELECT txid_current()");
    relay
        .logical()
        .error(&create("s", "export"))
        .is("55000", "synchronous standbys are missing");
    assert_eq!(
        relay.value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );
    await_only_the_relay(&postgres);
}

#[test]
fn a_standby_upstream_is_refused_clearly() {
    let postgres = Pg::V18.start();
    let standby = Pg::V18.cluster().standby_of(&postgres);
    let relay = Walrelay::relay(&standby).start();
    let error = relay.logical().error(&create("s", "export"));
    assert_eq!(error.severity, "ERROR");
    assert!(format!("{error:?}").contains("primary"), "{error:?}");
    assert_eq!(
        relay.value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );
}

#[test]
fn a_snapshot_can_be_used_while_the_relay_follows_a_standby() {
    let postgres = Pg::V17.start();
    postgres.exec("CREATE TABLE t AS SELECT 1");
    let standby = postgres.pg.cluster().standby_of(&postgres);
    let conninfo = conninfo_of(&[&postgres, &standby]) + " target_session_attrs=prefer-standby";
    let relay = Walrelay::primary().args(&["--upstream", &conninfo, "--auth", "trust"]);
    let relay = relay.set("wal_retrieve_retry_interval", "200ms").start();
    assert_eq!(relay.value("SELECT pg_is_in_recovery()"), "t");
    let mut user = relay.logical();
    user.exec(BEGIN);
    user.exec(&create("s", "use"));
    postgres.exec("INSERT INTO t VALUES (2)");
    assert_eq!(user.rows("TABLE t"), ["1"]);

    // The primary's slot still moves, although the relay streams from elsewhere.
    let moved = format!(
        "SELECT restart_lsn >= '{}' FROM pg_replication_slots",
        postgres.flush_lsn()
    );
    postgres.wait_value(&moved, "t");
}
