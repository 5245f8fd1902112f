//! A standby behind a relay that keeps copies of the primary's failover slots.

use walrelay_integration::*;

const SYNCED: &str = "SELECT slot_name FROM pg_replication_slots \
                      WHERE synced AND NOT temporary ORDER BY 1";
const SYNC: &str = "SELECT pg_sync_replication_slots()";

fn create_failover_slot(on: &Endpoint, name: &str) {
    on.exec(&format!(
        "SELECT pg_create_logical_replication_slot('{name}', 'test_decoding', failover => true)"
    ));
}

/// Moves the primary's slots on until the standby has lasting copies of exactly `names`, each at
/// a position that was reached after this call.
#[track_caller]
fn await_copies(primary: &Endpoint, standby: &Endpoint, names: &[&str], sync: impl Fn()) {
    primary.exec("SELECT pg_current_xact_id()");
    let start = primary.flush_lsn();
    let behind = format!(
        "SELECT count(*) FROM pg_replication_slots WHERE synced AND confirmed_flush_lsn <= '{start}'"
    );
    wait_until("the slots are synchronized", || {
        sync();
        let done = standby.rows(SYNCED) == names && standby.value(&behind) == "0";
        primary.exec("SELECT pg_log_standby_snapshot()");
        primary.exec(
            "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_flush_lsn()) \
             FROM pg_replication_slots WHERE failover",
        );
        catch_up(standby, primary);
        done
    });
}

fn moved_standby_keeps_its_slots(pg: Pg) {
    let mut primary = pg.start();
    let relay = Walrelay::relay(&primary)
        .set("upstream_wait_timeout", "10min")
        .start();
    for server in [&*primary, &*relay] {
        server.exec("SELECT pg_create_physical_replication_slot('standby', true)");
    }
    create_failover_slot(&primary, "old");
    create_failover_slot(&relay, "on_relay");
    let mut standby = (pg.cluster().set("hot_standby_feedback", "on"))
        .set("primary_slot_name", "standby")
        .set("cluster_name", &"n".repeat(63))
        .standby_of(&primary);
    let endpoint = Endpoint::clone(&standby);
    // It fails while the standby is behind a slot.
    let call = || drop(endpoint.connect().query(SYNC));
    await_copies(&primary, &standby, &["old"], call);

    standby.set("primary_conninfo", &relay.db("walrelay").conninfo());
    relay.wait_value("SELECT state FROM pg_stat_replication", "streaming");
    standby.error(SYNC).is("XX000", "the relay's console");
    assert_eq!(standby.rows(SYNCED), ["old"]);

    standby.stop();
    standby.set("primary_conninfo", &relay.conninfo());
    standby.start();
    await_copies(&primary, &standby, &["old"], call);

    standby.set("sync_replication_slots", "on");
    create_failover_slot(&primary, "new");
    await_copies(&primary, &standby, &["new", "old"], || ());
    assert!(!standby.log().contains("dropped replication slot"));
    primary.exec("SELECT pg_drop_replication_slot('new')");
    await_copies(&primary, &standby, &["old"], || ());

    primary.exec("CREATE TABLE t AS SELECT 7 AS a");
    catch_up(&standby, &primary);
    primary.crash();
    standby.stop();
    standby.start();
    let refusal = "could not pass the statement to the upstream";
    standby.process().wait_for_output(refusal);
    standby.promote();
    let changes = standby.rows("SELECT data FROM pg_logical_slot_get_changes('old', NULL, NULL)");
    assert!(changes.contains(&"table public.t: INSERT: a[integer]:7".into()));
}

#[test]
fn a_standby_of_17_that_moves_to_the_relay_keeps_its_failover_slots() {
    moved_standby_keeps_its_slots(Pg::V17);
}

#[test]
fn a_standby_of_18_that_moves_to_the_relay_keeps_its_failover_slots() {
    moved_standby_keeps_its_slots(Pg::V18);
}

#[test]
fn slots_are_not_synchronized_from_a_relay_that_follows_a_standby() {
    let primary = Pg::V18.start();
    let middle = primary.pg.cluster().standby_of(&primary);
    let relay = Walrelay::relay(&middle).start();
    relay.exec("SELECT pg_create_physical_replication_slot('standby', true)");
    let standby = (primary.pg.cluster().set("hot_standby_feedback", "on"))
        .set("primary_slot_name", "standby")
        .set("primary_conninfo", &relay.conninfo())
        .standby_of(&primary);
    assert!(
        standby
            .error(SYNC)
            .message
            .contains("from a standby server")
    );
}
