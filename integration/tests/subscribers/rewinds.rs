//! The manual's steps for consumers that remember their own position, after a rewind.

use walrelay_integration::*;

use crate::connector::{Change, Debezium};

const IDLE: &str = "SELECT active FROM pg_replication_slots WHERE slot_name = 'orders'";

fn rewind(relay: &Endpoint, to: &str) -> String {
    relay.wait_value(IDLE, "f");
    relay.value(&format!(
        "SELECT lsn FROM walrelay_rewind_slot('orders', '{to}')"
    ))
}

fn await_confirmed(relay: &Endpoint, lsn: Lsn) {
    relay.wait_value(
        &format!("SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots"),
        "t",
    );
}

#[test]
fn a_subscription_applies_again_what_it_has_lost() {
    let cluster = || {
        Pg::V18
            .cluster()
            .set("wal_retrieve_retry_interval", "100ms")
    };
    let (postgres, subscriber) = (cluster().start(), cluster().start());
    let table = "CREATE TABLE orders (id int PRIMARY KEY)";
    postgres.exec(&format!(
        "{table}; CREATE PUBLICATION orders FOR TABLE orders"
    ));
    subscriber.exec(table);
    let relay = Walrelay::relay(&postgres).start();
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION orders CONNECTION '{}' PUBLICATION orders WITH (copy_data = off)",
        relay.conninfo()
    ));
    postgres.exec("INSERT INTO orders VALUES (1)");
    let time = postgres.value("SELECT now()");
    postgres.exec("INSERT INTO orders VALUES (2), (3)");
    await_confirmed(&relay, postgres.flush_lsn());
    assert_eq!(
        subscriber.rows("DELETE FROM orders WHERE id > 1 RETURNING id"),
        ["2", "3"]
    );

    subscriber.exec("ALTER SUBSCRIPTION orders DISABLE");
    subscriber.wait_value("SELECT count(pid) FROM pg_stat_subscription", "0");
    let lsn = rewind(&relay, &time);
    let advance = format!(
        "SELECT pg_replication_origin_advance('pg_' || oid, '{lsn}') FROM pg_subscription WHERE subname = 'orders'"
    );
    // The worker lets go of its origin a moment after it leaves the view.
    wait_until("the origin has moved", || {
        subscriber.connect().query(&advance).error.is_none()
    });
    subscriber.exec("ALTER SUBSCRIPTION orders ENABLE");
    postgres.exec("INSERT INTO orders VALUES (4)");
    subscriber.wait_value("SELECT array_agg(id ORDER BY id) FROM orders", "{1,2,3,4}");
}

#[test]
fn debezium_emits_again_from_the_slot_once_its_offsets_are_gone() {
    let debezium = Debezium::compile();
    let postgres = Pg::V18.start();
    postgres.exec(
        "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (0);
         CREATE TABLE beats (id text PRIMARY KEY, n int); INSERT INTO beats VALUES ('orders', 0);
         CREATE TABLE signals (id text PRIMARY KEY, type text NOT NULL, data text)",
    );
    let relay = Walrelay::relay(&postgres).start();
    let order =
        |id: i32| move |change: &Change| change.table == "orders" && change.after()["id"] == id;
    let mut connector = debezium.start("orders", &relay);
    connector.wait_for("the snapshot", 0, order(0));
    postgres.exec("INSERT INTO orders VALUES (1)");
    let time = postgres.value("SELECT now()");
    postgres.exec("INSERT INTO orders VALUES (2)");
    postgres.exec("INSERT INTO orders VALUES (3)");
    await_confirmed(&relay, postgres.flush_lsn());
    drop(connector);

    rewind(&relay, &time);
    postgres.exec("INSERT INTO orders VALUES (4)");
    // Each connector has a file of offsets of its own.
    let mut connector = debezium.start_with("orders", &relay, &["snapshot.mode=no_data"]);
    postgres.exec("INSERT INTO orders VALUES (5)");
    connector.wait_for("a change", 0, |change| !change.operation().is_empty());
    postgres.exec("INSERT INTO orders VALUES (6)");
    connector.wait_for("the last order", 0, order(6));
    let orders = connector
        .changes
        .iter()
        .filter(|change| change.table == "orders");
    let orders: Vec<_> = orders
        .map(|change| format!("{}{}", change.operation(), change.after()["id"]))
        .collect();
    assert_eq!(orders, ["c2", "c3", "c4", "c5", "c6"]);
}
