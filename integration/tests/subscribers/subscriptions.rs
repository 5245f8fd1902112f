//! `CREATE SUBSCRIPTION` on real servers.

use walrelay_integration::*;

use crate::{await_only_the_relay, keep_writing, stop_writing};

const TABLES: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance numeric, note text);
    CREATE TABLE history (id bigserial PRIMARY KEY, account int, at timestamptz);
    CREATE TABLE late (id bigserial PRIMARY KEY, tags text[]);
    CREATE TABLE narrow (id bigserial PRIMARY KEY, shown float8, hidden text)";

/// A change that is applied twice stops the subscription, and one that is lost shows in the end.
const WRITES: &str = "
\\set id random(1, 500)
BEGIN;
UPDATE accounts SET balance = balance + 0.25 WHERE id = :id;
INSERT INTO history (account, at) VALUES (:id, now());
INSERT INTO late (tags) VALUES (ARRAY['a', :id::text]);
INSERT INTO narrow (shown, hidden) VALUES (random(), 'secret');
END;";

fn await_copies(subscriber: &Endpoint, tables: usize) {
    let ready = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate = 'r'";
    subscriber.wait_value(ready, &tables.to_string());
}

fn subscribe(pg: Pg) {
    let cluster = || {
        pg.cluster()
            .set("max_prepared_transactions", "4")
            .set("wal_retrieve_retry_interval", "100ms")
    };
    let (postgres, subscriber) = (cluster().start(), cluster().start());
    postgres.exec(TABLES);
    subscriber.exec(TABLES);
    postgres.exec(
        "INSERT INTO accounts SELECT g, 0, repeat(md5(g::text), g % 200) FROM generate_series(1, 500) g;
         CREATE PUBLICATION whole FOR TABLE accounts, history;
         CREATE PUBLICATION part FOR TABLE narrow (id, shown) WHERE (id % 2 = 0)",
    );
    let relay = Walrelay::relay(&postgres).start();
    let writers = keep_writing(&postgres, WRITES);
    postgres.wait_value("SELECT count(*) > 20 FROM history", "t");

    let create = |name: &str, options: &str| {
        subscriber.exec(&format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{}' PUBLICATION {name} {options}",
            relay.conninfo()
        ));
    };
    create("whole", "");
    create("part", "WITH (binary, two_phase)");
    await_copies(&subscriber, 3);

    postgres.exec("ALTER PUBLICATION whole ADD TABLE late");
    subscriber.exec("ALTER SUBSCRIPTION whole REFRESH PUBLICATION");
    await_copies(&subscriber, 4);

    let active = "SELECT active FROM pg_replication_slots WHERE slot_name = 'whole'";
    subscriber.exec("ALTER SUBSCRIPTION whole DISABLE");
    relay.wait_value(active, "f");
    postgres.exec("DELETE FROM history WHERE id % 3 = 0");
    subscriber.exec("ALTER SUBSCRIPTION whole ENABLE");
    relay.wait_value(active, "t");

    relay.wait_value(
        "SELECT two_phase AND active FROM pg_replication_slots WHERE slot_name = 'part'",
        "t",
    );
    for (id, outcome) in [(-2, "COMMIT"), (-4, "ROLLBACK")] {
        postgres.exec(&format!(
            "BEGIN; INSERT INTO narrow VALUES ({id}, 1); PREPARE TRANSACTION 'p'"
        ));
        subscriber.wait_value("SELECT count(*) FROM pg_prepared_xacts", "1");
        postgres.exec(&format!("{outcome} PREPARED 'p'"));
        subscriber.wait_value("SELECT count(*) FROM pg_prepared_xacts", "0");
    }

    stop_writing(&postgres, writers);
    let digest = |rows: &str| {
        format!("SELECT count(*), md5(string_agg(t::text, '' ORDER BY id)) FROM {rows} t")
    };
    for table in ["accounts", "history", "late"] {
        subscriber.wait_value(&digest(table), &postgres.value(&digest(table)));
    }
    let published = digest("(SELECT id, shown, NULL FROM narrow WHERE id % 2 = 0)");
    subscriber.wait_value(&digest("narrow"), &postgres.value(&published));
    await_only_the_relay(&postgres);
    let errors = "SELECT sum(apply_error_count + sync_error_count) FROM pg_stat_subscription_stats";
    assert_eq!(subscriber.value(errors), "0");

    subscriber.exec("DROP SUBSCRIPTION whole");
    subscriber.exec("DROP SUBSCRIPTION part");
    relay.wait_value("SELECT count(*) FROM pg_replication_slots", "0");
}

#[test]
fn postgresql_15_subscribes() {
    subscribe(Pg::V15);
}

#[test]
fn postgresql_18_subscribes() {
    subscribe(Pg::V18);
}
