//! The manual's steps for moving consumers from a relay back to the database, under writes.

use walrelay_integration::*;

use crate::connector::{Change, Debezium};
use crate::keep_writing;

const PAGE: &str = include_str!("../../../docs/moving-back.md");
const TABLE: &str = "CREATE TABLE orders (id bigserial PRIMARY KEY)";
const WRITE: &str = "INSERT INTO orders DEFAULT VALUES";
const IDS: &str = "SELECT id FROM orders ORDER BY id";

/// The page's statement with this number, for the position `lsn`.
fn statement(number: usize, lsn: &str) -> String {
    let block = PAGE.split("```sql").nth(number).unwrap();
    block.split("```").next().unwrap().replace("0/1A2B3C8", lsn)
}

/// Steps 1 to 4, with `stop` for step 3.
fn prepare(postgres: &Endpoint, relay: &Endpoint, stop: impl FnOnce()) {
    let start = postgres.value(&statement(1, ""));
    relay.wait_value(&statement(2, &start), "t");
    stop();
    wait_until("the slot is idle", || {
        !relay.rows(&statement(3, "")).is_empty()
    });
    postgres.exec(&statement(4, &relay.value(&statement(3, ""))));
}

fn cluster() -> PostgresBuilder {
    (Pg::V18.cluster())
        .set("wal_retrieve_retry_interval", "100ms")
        .set("wal_receiver_status_interval", "1s")
}

/// Returns once more has been written.
fn write_on(postgres: &Endpoint) {
    let last = postgres.value("SELECT count(*) FROM orders");
    postgres.wait_value(&format!("SELECT count(*) > {last} + 20 FROM orders"), "t");
}

#[test]
fn a_subscription_misses_and_repeats_nothing() {
    let (postgres, subscriber) = (cluster().start(), cluster().start());
    postgres.exec(&format!(
        "{TABLE}; CREATE PUBLICATION orders FOR TABLE orders"
    ));
    subscriber.exec(TABLE);
    let relay = Walrelay::relay(&postgres).start();
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION orders CONNECTION '{}' PUBLICATION orders WITH (copy_data = off)",
        relay.conninfo()
    ));
    let writers = keep_writing(&postgres, WRITE);
    write_on(&postgres);

    let alter = |how: &str| subscriber.exec(&format!("ALTER SUBSCRIPTION orders {how}"));
    prepare(&postgres, &relay, || alter("DISABLE"));
    write_on(&postgres);
    alter(&format!("CONNECTION '{}'", postgres.conninfo()));
    alter("ENABLE");
    relay.exec(&statement(5, ""));
    stop_writing(&postgres, writers);
    wait_eq(postgres.rows(IDS), || subscriber.rows(IDS));
}

#[test]
fn debezium_goes_on_from_its_offsets() {
    let (debezium, postgres, dir) = (Debezium::compile(), cluster().start(), scratch_dir());
    postgres.exec(&format!(
        "{TABLE}; {WRITE};
         CREATE TABLE beats (id text PRIMARY KEY, n int); INSERT INTO beats VALUES ('orders', 0);
         CREATE TABLE signals (id text PRIMARY KEY, type text NOT NULL, data text)"
    ));
    let relay = Walrelay::relay(&postgres).start();
    let offsets = dir.path().join("offsets");
    let offsets = format!("offset.storage.file.filename={}", offsets.display());
    let order = |id: String| move |change: &Change| id_of(change).as_ref() == Some(&id);
    let insert = || postgres.value(&format!("{WRITE} RETURNING id"));
    let mut connector = debezium.start_with("orders", &relay, &[&offsets]);
    connector.wait_for("the snapshot", 0, order("1".into()));
    let writers = keep_writing(&postgres, WRITE);

    let mut changes = Vec::new();
    prepare(&postgres, &relay, || {
        connector.wait_for("a later change", 0, order(insert()));
        changes = connector.kill();
    });
    write_on(&postgres);
    let mut connector = debezium.start_with("orders", &postgres, &[&offsets]);
    stop_writing(&postgres, writers);
    connector.wait_for("the last order", 0, order(insert()));
    let copied = |change: &Change| change.operation() == "r";
    assert!(!connector.changes.iter().any(copied), "a second snapshot");

    let emitted = changes.iter().chain(&connector.changes).filter_map(id_of);
    let mut missing = postgres.rows(IDS);
    emitted.for_each(|id| missing.retain(|row| *row != id));
    assert!(missing.is_empty(), "{missing:?}");
}

fn id_of(change: &Change) -> Option<String> {
    (change.table == "orders").then(|| change.after()["id"].to_string())
}

#[test]
fn a_standby_follows_the_database_once_the_relay_is_gone() {
    let postgres = cluster().start();
    postgres.exec(TABLE);
    let mut relay = Walrelay::relay(&postgres).start();
    relay.exec(&statement(6, ""));
    let standby = cluster().set("primary_slot_name", "standby");
    let standby = standby.standby_of(&relay);
    let writers = keep_writing(&postgres, WRITE);

    let start = postgres.value(&statement(6, ""));
    relay.wait_value(&statement(7, &start), "t");
    relay.stop();
    postgres.exec("SELECT pg_drop_replication_slot('walrelay')");
    // Without the new slot, this would remove WAL that the standby lacks.
    for _ in 0..2 {
        write_on(&postgres);
        postgres.exec("SELECT pg_switch_wal(); CHECKPOINT");
    }
    let conninfo = postgres.conninfo();
    standby.exec(&format!("ALTER SYSTEM SET primary_conninfo = '{conninfo}'"));
    standby.exec("SELECT pg_reload_conf()");
    stop_writing(&postgres, writers);
    wait_eq(postgres.rows(IDS), || standby.rows(IDS));
}
