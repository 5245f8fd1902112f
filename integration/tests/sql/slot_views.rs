//! What a relay shows of its own logical slots, and of the upstream's.

use walrelay_integration::*;

const CREATE: &str = "SELECT pg_create_logical_replication_slot('s', 'test_decoding')";

#[test]
fn a_dropped_databases_slot_is_lost_and_gives_up_its_name() {
    let postgres = Pg::V18.start();
    let mut relay = Walrelay::relay(&postgres).start();
    let reset = || {
        postgres.exec("DROP DATABASE IF EXISTS app (FORCE)");
        postgres.exec("CREATE DATABASE app");
    };
    let listed = "SELECT string_agg(wal_status, ',') FROM pg_replication_slots";
    reset();
    relay.db("app").exec(CREATE);
    reset();
    relay.db("walrelay").wait_value(listed, "lost");
    relay.restart();
    relay.db("walrelay").wait_value(listed, "lost");
    assert!(relay.rows("SELECT 1 FROM pg_replication_slots").is_empty());
    assert!(
        relay
            .report()
            .contains("s is stopped: its database was dropped")
    );

    let app = relay.db("app");
    let mistyped = "SELECT pg_create_logical_replication_slot('s', 'test_decodin')";
    assert!(app.error(mistyped).message.contains("test_decodin"));
    assert_eq!(relay.db("walrelay").value(listed), "lost");
    app.exec(CREATE);
    // This time the slot is created before the relay has seen the drop.
    reset();
    app.exec(CREATE);
    app.exec("CREATE TABLE t AS SELECT 1 AS k");
    let changes = app.rows("SELECT data FROM pg_logical_slot_get_changes('s', NULL, NULL)");
    assert_eq!(changes[1], "table public.t: INSERT: k[integer]:1");
    assert_eq!(relay.value(listed), "reserved");
    relay.error(CREATE).is("42710", "already exists");
}

#[test]
fn catalog_xmin_follows_the_upstream_and_outlasts_a_restart() {
    let postgres = Pg::V15.start();
    let mut relay = Walrelay::relay(&postgres).start();
    relay.exec(CREATE);
    let xmin = "SELECT catalog_xmin FROM pg_replication_slots";
    let next = || postgres.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    assert_eq!(relay.value(xmin), next());
    postgres.exec("CREATE TABLE t ()");
    catch_up(&relay, &postgres);
    assert_eq!(relay.value(xmin), next());
    relay.kill();
    relay.start();
    assert_eq!(relay.value(xmin), next());
}

#[test]
fn the_upstreams_own_logical_slots_get_a_warning() {
    let postgres = Pg::V16.start();
    postgres.exec(CREATE);
    let mut holder = postgres.connect();
    holder.exec("SELECT pg_create_logical_replication_slot('brief', 'pgoutput', true)");
    let relay = Walrelay::relay(&postgres).start();
    let count = || relay.metrics().get("walrelay_upstream_logical_slots", &[]);
    wait_eq(Some(1.0), count);
    let warning = "the upstream has its own logical slot s (inactive, database postgres)";
    assert!(relay.report().contains(warning));
    // A relay's slots cost no WAL, so a relay that follows it does not warn of them.
    relay.exec(CREATE);
    let chained = Walrelay::relay(&relay).start();
    wait_eq(Some(0.0), || {
        (chained.metrics()).get("walrelay_upstream_logical_slots", &[])
    });
    postgres.exec("SELECT pg_drop_replication_slot('s')");
    wait_eq(Some(0.0), count);
    assert!(!relay.report().contains("WARNING"));
}
