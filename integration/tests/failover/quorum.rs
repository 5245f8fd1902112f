//! `synchronized_standby_slots = 'ANY n (...)'`, and holding physical consumers back.

use walrelay_integration::*;

use crate::*;

fn peek(relay: &Endpoint) -> String {
    relay.value(
        "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL) \
         WHERE data LIKE '%INSERT%'",
    )
}

/// Waits until the slot `s` has this many rows.
#[track_caller]
fn wait_for_rows(relay: &Endpoint, rows: &str) {
    wait_eq(rows, || peek(relay));
}

#[test]
fn one_value_holds_before_and_after_a_promotion() {
    let mut pair = Pair::start(Pg::V17);
    let reserve = |on: &Endpoint, slot: &str| {
        on.exec(&format!(
            "SELECT pg_create_physical_replication_slot('{slot}', true)"
        ));
    };
    reserve(&pair.old, "third");
    let link = Proxy::to(&pair.old);
    let third = Pg::V17.cluster().set("primary_slot_name", "third");
    let third = third.standby_of(&link);
    let relay = pair.relay("postgres");
    create_slot(&relay, "s");
    hold_for(&relay, "ANY 1 (first, standby, third)");

    // Either standby is enough, and one is needed.
    pair.isolate_standby();
    pair.old.exec("INSERT INTO t VALUES (1)");
    wait_for_rows(&relay, "1");
    link.cut();
    pair.link.restore();
    pair.old.exec("INSERT INTO t VALUES (2)");
    wait_for_rows(&relay, "2");
    pair.isolate_standby();
    pair.old.exec("INSERT INTO t VALUES (-1)");
    wait_until_held(&relay, &pair.old);
    assert_eq!(peek(&relay), "2");

    // A cluster manager may keep the primary's own slot up to date. It shows no second copy.
    pair.fail_over(&relay);
    reserve(&pair.new, "standby");
    pair.new.exec("INSERT INTO t VALUES (3)");
    pair.new
        .exec("SELECT pg_replication_slot_advance('standby', pg_current_wal_flush_lsn())");
    wait_until_held(&relay, &pair.new);
    assert_eq!(peek(&relay), "2");

    reserve(&pair.new, "third");
    link.retarget(&pair.new);
    link.restore();
    wait_for_rows(&relay, "3");
    third.wait_value("SELECT count(*) FROM t", "3");
    assert!(relay.rows(LOST_SLOTS).is_empty());

    // Two of the three are needed, and with the primary's left out of two, one.
    hold_for(&relay, "ANY 2 (first, standby, third)");
    relay.db("walrelay").wait_value(
        "SHOW synchronized_standby_slots",
        "ANY 2 (first, standby, third)",
    );
    pair.new.exec("INSERT INTO t VALUES (4)");
    wait_until_held(&relay, &pair.new);
    assert_eq!(peek(&relay), "3");
    hold_for(&relay, "ANY 2 (standby, third)");
    wait_for_rows(&relay, "4");
}

#[test]
fn a_standby_that_is_held_back_follows_a_failover_that_lost_wal() {
    let mut pair = Pair::start(Pg::V16);
    let relay = pair.relay("postgres");
    set_on_relay(&relay, "hold_back_physical_consumers", "on");
    hold_for(&relay, "ANY 1 (standby)");
    let follower = Pg::V16.cluster().standby_of(&relay);
    pair.old.exec("INSERT INTO t VALUES (1)");
    follower.wait_value("SELECT id FROM t", "1");

    pair.isolate_standby();
    pair.old
        .exec("INSERT INTO t SELECT -g FROM generate_series(1, 1000) g");
    wait_until_held(&relay, &pair.old);
    pair.fail_over(&relay);
    pair.new.exec("INSERT INTO t VALUES (2)");
    follower.wait_value("SELECT id FROM t ORDER BY 1", "1\n2");
}

#[test]
fn a_named_slot_on_the_relay_is_not_held_back_by_itself() {
    let server = Pg::V15.start();
    let relay = Walrelay::relay(&server).start();
    let start = catch_up(&relay, &server);
    (relay.physical()).exec("CREATE_REPLICATION_SLOT named PHYSICAL");
    set_on_relay(&relay, "hold_back_physical_consumers", "on");
    hold_for(&relay, "named");
    let [mut named, mut other] = ["SLOT named", ""].map(|slot| {
        let mut conn = relay.physical();
        conn.start_stream(&format!("START_REPLICATION {slot} PHYSICAL {start}"));
        conn
    });
    server.exec("CREATE TABLE t ()");
    let end = server.flush_lsn();
    named.read_wal(start, end);
    let sent = format!("SELECT count(*) FROM pg_stat_replication WHERE sent_lsn >= '{end}'");
    relay.wait_value(&sent, "1");
    named.acknowledge(end);
    other.read_wal(start, end);
}
