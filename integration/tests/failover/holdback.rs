//! `synchronized_standby_slots`.

use std::fs;

use walrelay_integration::*;

use crate::*;

const SETTING: &str = "synchronized_standby_slots";

/// The position of the next keepalive that is asked for, before which no data may come.
#[track_caller]
fn keepalive(conn: &mut Conn) -> Lsn {
    conn.feedback(Lsn(0), Lsn(0), Lsn(0), true);
    match conn.event() {
        Event::Keepalive { end, .. } => end,
        other => panic!("held output was sent: {other:?}"),
    }
}

#[test]
fn held_output_keeps_a_slot_valid_through_a_crash_and_a_failover() {
    let mut pair = Pair::start(Pg::V18);
    let mut relay = pair.relay("postgres");
    set_on_relay(&relay, SETTING, "standby");
    create_slot(&relay, "safe");
    let mut safe = stream(&relay, "safe");
    pair.old.exec("INSERT INTO t VALUES (1)");
    assert_eq!(inserts(&mut safe, pair.old.flush_lsn()), ["id[integer]:1"]);

    pair.isolate_standby();
    let fork = pair.new.lsn("SELECT pg_last_wal_receive_lsn()");
    pair.old.exec("INSERT INTO t VALUES (-1)");
    wait_until_held(&relay, &pair.old);
    assert!(keepalive(&mut safe) <= fork && keepalive(&mut safe) <= fork);
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('safe', NULL, NULL) WHERE data LIKE '%INSERT%'";
    for _ in 0..3 {
        relay.kill();
        relay.start();
        assert_eq!(relay.value(peek), "1");
    }

    pair.fail_over(&relay);
    pair.new.exec("INSERT INTO t VALUES (2)");
    wait_until_held(&relay, &pair.new);
    relay
        .process()
        .wait_for_output("has a physical slot \"standby\"");
    assert_eq!(relay.value(peek), "1");
    wait_until("status names the cause", || {
        let is_cause = |line: &str| line.starts_with("HELD BACK") && line.contains("\"standby\"");
        relay.report().lines().any(is_cause)
    });
    set_on_relay(&relay, SETTING, "");
    let rows = inserts(&mut stream(&relay, "safe"), pair.new.flush_lsn());
    assert_eq!(rows, ["id[integer]:1", "id[integer]:2"]);
    wait_eq(false, || relay.report().contains("HELD BACK"));
}

#[test]
fn output_waits_for_every_named_slot_here_and_upstream() {
    let pair = Pair::start(Pg::V15);
    let relay = pair.relay("postgres");
    create_slot(&relay, "patient");
    let mut patient = stream(&relay, "patient");
    let start = pair.old.flush_lsn();
    patient.read_logical(start);
    relay
        .physical()
        .exec("CREATE_REPLICATION_SLOT local PHYSICAL");
    hold_for(&relay, "standby, local");

    pair.old.exec("INSERT INTO t VALUES (1)");
    let first = pair.old.flush_lsn();
    pair.old.exec("INSERT INTO t VALUES (2)");
    let second = pair.old.flush_lsn();
    wait_until_held(&relay, &pair.old);
    assert!(keepalive(&mut patient) < first);
    let mut local = relay.physical();
    local.start_stream(&format!("START_REPLICATION SLOT local PHYSICAL {start}"));
    local.read_wal(start, second);
    local.acknowledge(first);
    assert_eq!(inserts(&mut patient, first), ["id[integer]:1"]);
    local.acknowledge(second);
    assert_eq!(inserts(&mut patient, second), ["id[integer]:2"]);
}

#[test]
fn a_plain_replication_role_can_see_how_far_the_standby_is() {
    let pair = Pair::start(Pg::V16);
    let relay = pair.relay("relay");
    pair.isolate_standby();
    set_on_relay(&relay, SETTING, "standby");
    pair.old.exec("INSERT INTO t VALUES (1)");
    wait_until_held(&relay, &pair.old);
    pair.link.restore();
    wait_eq(Some(0.0), || {
        relay.metrics().get("walrelay_output_held_back_bytes", &[])
    });
}

/// A relay with the slot `unread`, whose output is held past what the standby has: the row 1.
fn held_past_the_standby() -> (Pair, Walrelay) {
    let pair = Pair::start(Pg::V17);
    let relay = pair.relay("postgres");
    create_slot(&relay, "unread");
    pair.old.exec("INSERT INTO t VALUES (1)");
    pair.isolate_standby();
    pair.old
        .exec("INSERT INTO t SELECT -g FROM generate_series(1, 1000) g");
    catch_up(&relay, &pair.old);
    // Creating a slot waits until the decoder has passed all that.
    create_slot(&relay, "late");
    hold_for(&relay, "absent");
    (pair, relay)
}

#[test]
fn a_limit_past_the_fork_does_not_hold_for_the_new_timeline() {
    let (mut pair, mut relay) = held_past_the_standby();
    pair.fail_over(&relay);
    pair.new.exec("INSERT INTO t VALUES (2)");
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('unread', NULL, NULL) WHERE data LIKE '%INSERT%'";
    assert_eq!(relay.value(peek), "1");
    wait_until_held(&relay, &pair.new);
    assert!(relay.data_dir().join("released").exists());
    relay.kill();
    relay.start();
    assert_eq!(relay.value(peek), "1");
}

#[test]
fn output_stays_held_through_a_switch_that_fails_at_first() {
    let (mut pair, mut relay) = held_past_the_standby();
    // The slots cannot be saved while a directory has the name of their next file.
    let obstacle = relay.data_dir().join("slots.tmp");
    wait_until("no save is under way", || fs::create_dir(&obstacle).is_ok());
    pair.old.crash();
    pair.new.promote();
    pair.new.exec("INSERT INTO t VALUES (2)");
    relay.process().wait_until("holding starts over", |relay| {
        let is_holding = |line: &str| line.contains(SETTING) && line.contains("slots.tmp");
        relay.stderr().lines().any(is_holding)
    });
    fs::remove_dir(obstacle).unwrap();

    wait_for_switch(&relay);
    wait_until_held(&relay, &pair.new);
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('unread', NULL, NULL) WHERE data LIKE '%:2'";
    assert_eq!(relay.value(peek), "0");
    wait_until("a limit is stored", || {
        relay.data_dir().join("released").exists()
    });
    set_on_relay(&relay, SETTING, "");
    let rows = inserts(&mut stream(&relay, "unread"), pair.new.flush_lsn());
    assert_eq!(rows, ["id[integer]:1", "id[integer]:2"]);
}
