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
    hand_over(postgres, relay, &postgres.value(&statement(1, "")), stop);
}

/// Steps 2 to 4.
fn hand_over(postgres: &Endpoint, relay: &Endpoint, start: &str, stop: impl FnOnce()) {
    relay.wait_value(&statement(2, start), "t");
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
        .set("max_prepared_transactions", "2")
}

/// Returns once more has been written.
fn write_on(postgres: &Endpoint) {
    let last = postgres.value("SELECT count(*) FROM orders");
    postgres.wait_value(&format!("SELECT count(*) > {last} + 20 FROM orders"), "t");
}

/// A database, its subscriber, and the relay between them.
fn subscribe(two_phase: bool) -> (Postgres, Postgres, Walrelay) {
    let (postgres, subscriber) = (cluster().start(), cluster().start());
    postgres.exec(&format!(
        "{TABLE}; CREATE PUBLICATION orders FOR TABLE orders"
    ));
    subscriber.exec(TABLE);
    let relay = Walrelay::relay(&postgres).start();
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION orders CONNECTION '{}' PUBLICATION orders \
         WITH (copy_data = off, two_phase = {two_phase})",
        relay.conninfo()
    ));
    (postgres, subscriber, relay)
}

#[test]
fn a_subscription_misses_and_repeats_nothing() {
    let (postgres, subscriber, relay) = subscribe(false);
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
fn a_prepared_transaction_is_not_sent_twice() {
    let (postgres, subscriber, relay) = subscribe(true);
    let prepare = |gid: &str| {
        postgres.exec(&format!("BEGIN; {WRITE}; PREPARE TRANSACTION '{gid}'"));
        subscriber.wait_value("SELECT count(*) FROM pg_prepared_xacts", "1");
    };
    let begin = || {
        let mut conn = postgres.connect();
        conn.exec("BEGIN");
        let xid = conn.value("SELECT txid_current()");
        (conn, xid)
    };
    let finish = |(mut conn, xid): (Conn, String), before: &dyn Fn()| {
        let waits =
            format!("SELECT count(*) FROM pg_locks WHERE transactionid = '{xid}' AND NOT granted");
        postgres.wait_value(&waits, "1");
        before();
        conn.exec("COMMIT");
    };
    // A creation waits for two rounds of transactions, but not for one that begins in the second.
    let (first, second) = (begin(), std::cell::Cell::new(None));
    let mut creator = postgres.connect();
    std::thread::scope(|scope| {
        scope.spawn(|| creator.exec(&statement(1, "").replace("false", "true")));
        finish(first, &|| second.set(Some(begin())));
        finish(second.take().unwrap(), &|| prepare("before the start"));
    });
    postgres.exec("COMMIT PREPARED 'before the start'");
    let start = postgres.value("SELECT pg_current_wal_flush_lsn()");
    subscriber.wait_value("SELECT count(*) FROM orders", "1");
    prepare("across the move");

    let alter = |how: &str| subscriber.exec(&format!("ALTER SUBSCRIPTION orders {how}"));
    hand_over(&postgres, &relay, &start, || alter("DISABLE"));
    postgres.exec("COMMIT PREPARED 'across the move'");
    alter(&format!("CONNECTION '{}'", postgres.conninfo()));
    alter("ENABLE");
    wait_eq(postgres.rows(IDS), || subscriber.rows(IDS));
    let errors = "SELECT apply_error_count FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.value(errors), "0");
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
