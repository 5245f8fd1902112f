//! Slots whose creation a failover overtakes.

use walrelay_integration::*;

use crate::*;

const NAMES: &str = "SELECT slot_name FROM pg_replication_slots";
const LOGICAL_SLOTS: &str = "SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'";

/// Sends the command, on a connection that is fit for this kind of snapshot.
fn begin_creation(relay: &Endpoint, name: &str, snapshot: &str) -> Conn {
    let mut conn = relay.logical();
    if snapshot == "use" {
        conn.exec("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
    }
    conn.send_query(&format!(
        "CREATE_REPLICATION_SLOT {name} LOGICAL test_decoding (SNAPSHOT '{snapshot}')"
    ));
    conn
}

/// Cuts the standby off, and begins the slots `to_use` and `to_export`. They wait for the open
/// transaction that is returned first.
fn begin_blocked_creations(pair: &Pair, relay: &Walrelay) -> (Conn, [Conn; 2]) {
    create_slot(relay, "first");
    pair.isolate_standby();
    let mut blocker = pair.old.connect();
    blocker.exec("BEGIN; INSERT INTO t VALUES (-1)");
    let creations = ["use", "export"]
        .map(|snapshot| begin_creation(relay, &format!("to_{snapshot}"), snapshot));
    let blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'";
    pair.old.wait_value(blocked, "2");
    (blocker, creations)
}

#[test]
fn a_snapshot_starts_over_when_the_relay_leaves_the_host() {
    let pair = Pair::start(Pg::V17);
    let relay = pair.relay("postgres");
    let (_blocker, [mut used, mut exported]) = begin_blocked_creations(&pair, &relay);

    pair.promote(&relay);
    used.reply().error.unwrap().is("08006", "newer timeline");
    exported.reply().ok();
    pair.new.exec("INSERT INTO t VALUES (1)");
    let rows = inserts(&mut stream(&relay, "to_export"), pair.new.flush_lsn());
    assert_eq!(rows, ["id[integer]:1"]);
}

/// With one address that moves, the relay cannot tell which of its connections lead to the old host.
#[test]
fn a_snapshot_that_a_deposed_primary_finishes_is_refused() {
    let pair = Pair::start(Pg::V18);
    let address = Proxy::to(&pair.old);
    let relay = Walrelay::relay(&address).start();
    let (mut blocker, [mut used, mut exported]) = begin_blocked_creations(&pair, &relay);

    pair.new.promote();
    address.retarget(&pair.new);
    pair.old.exec(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots \
         WHERE slot_name = 'walrelay'",
    );
    wait_for_switch(&relay);
    // The snapshots' positions exist on the new timeline too.
    pair.new
        .exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 100000))");
    blocker.exec("COMMIT");
    let error = used.reply().error.unwrap();
    error.is("55000", "changed its timeline");
    let error = exported.reply().error.unwrap();
    assert!(error.message.contains("snapshot upstream"), "{error:?}");
    relay.wait_value(NAMES, "first");
    pair.old.wait_value(LOGICAL_SLOTS, "0");

    begin_creation(&relay, "again", "export").reply().ok();
    pair.new.exec("INSERT INTO t VALUES (1)");
    let rows = inserts(&mut stream(&relay, "again"), pair.new.flush_lsn());
    assert_eq!(rows, ["id[integer]:1"]);
}

#[test]
fn a_creation_that_is_held_back_past_the_fork_fails_at_the_failover() {
    let mut pair = Pair::start(Pg::V17);
    let relay = pair.relay("postgres");
    create_slot(&relay, "first");
    set_on_relay(&relay, "synchronized_standby_slots", "standby");
    pair.isolate_standby();
    // More than the new primary will write, so that waiting for the position would never end.
    pair.old
        .exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 3000000))");
    wait_until_held(&relay, &pair.old);
    let mut plain = begin_creation(&relay, "plain", "nothing");
    relay.wait_value(LOGICAL_SLOTS, "2");
    let mut exported = begin_creation(&relay, "exported", "export");
    let holders =
        "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT%export_snapshot()'";
    pair.old.wait_value(holders, "1");
    let senders = "SELECT count(*) FROM pg_stat_activity \
                   WHERE backend_type = 'walsender' AND query LIKE '%walrelay_snapshot%'";
    pair.old.wait_value(senders, "0");

    pair.fail_over(&relay);
    for creation in [&mut plain, &mut exported] {
        let error = creation.reply().error.unwrap();
        error.is("55000", "changed its timeline");
    }
    relay.wait_value(NAMES, "first");
    assert!(relay.rows(LOST_SLOTS).is_empty());
}
