//! Debezium itself: one connector on a slot of PostgreSQL's and one on a relay's must emit the same
//! events, through all that a deployment meets. Nothing ever restarts or reconfigures them.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;
use walrelay_integration::*;

use crate::connector::{Change, Connector, Debezium};

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, n int NOT NULL);
    INSERT INTO accounts SELECT generate_series(1, 50), 0;
    CREATE TABLE ledger (id serial PRIMARY KEY, n int NOT NULL, note text, amount numeric(9, 2),
                         at timestamptz DEFAULT now(), tags text[], doc jsonb);
    CREATE TABLE altered (id int PRIMARY KEY, n int NOT NULL, note text NOT NULL);
    ALTER TABLE altered REPLICA IDENTITY FULL;
    CREATE TABLE marks (id int PRIMARY KEY);
    CREATE TABLE beats (id text PRIMARY KEY, n int);
    INSERT INTO beats VALUES ('native', 0), ('relayed', 0);
    CREATE TABLE signals (id text PRIMARY KEY, type text NOT NULL, data text);
    SELECT pg_create_physical_replication_slot('standby', true)";

/// Leaves the accounts above 20 alone, so that only a snapshot can bring those.
const WRITES: &str = "\\set id random(1, 20)
    BEGIN;
    UPDATE accounts SET n = n + 1 WHERE id = :id;
    INSERT INTO ledger (n, note, amount, tags, doc)
        VALUES (:id, md5(random()::text), random() * 100, '{a,NULL}', jsonb_build_array(:id));
    COMMIT;";

fn write_to(primary: &Postgres) -> Pgbench {
    Pgbench::start(primary.pg, primary, WRITES, &["-c2", "-R10", "-T3600"])
}

struct Both {
    connectors: [Connector; 2],
    marks: u32,
}

impl Both {
    /// Waits until both have all that has committed so far. Returns where each one's events then end.
    #[track_caller]
    fn catch_up(&mut self, primary: &Endpoint) -> [usize; 2] {
        self.marks += 1;
        let id = self.marks;
        primary.exec(&format!("INSERT INTO marks VALUES ({id})"));
        let is_mark = |change: &Change| change.table == "marks" && change.after()["id"] == id;
        let [native, relayed] = &mut self.connectors;
        [
            native.wait_for("the mark", 0, is_mark) + 1,
            relayed.wait_for("the mark", 0, is_mark) + 1,
        ]
    }

    /// Like [`Both::catch_up`], once a few more of the writer's transactions have committed.
    #[track_caller]
    fn follow_writes(&mut self, primary: &Endpoint) -> [usize; 2] {
        let rows = primary.value("SELECT count(*) FROM ledger");
        primary.wait_value(&format!("SELECT count(*) > {rows} + 5 FROM ledger"), "t");
        self.catch_up(primary)
    }

    /// Compares what was streamed between two marks. Snapshots and heartbeats have their own checks,
    /// since each connector chooses their moments.
    #[track_caller]
    fn assert_equal(&self, from: [usize; 2], to: [usize; 2]) {
        let [native, relayed] = [0, 1].map(|index| {
            let mut seen = HashSet::new();
            let changes = self.connectors[index].changes[..to[index]].iter();
            let streamed = changes.enumerate().filter(|(at, change)| {
                let payload = &change.value["payload"];
                ["c", "u", "d"].contains(&change.operation())
                    && seen.insert(payload.to_string())
                    && *at >= from[index]
            });
            streamed.map(|(_, change)| change).collect::<Vec<_>>()
        });
        for (native, relayed) in native.iter().zip(&relayed) {
            assert!(
                native == relayed,
                "PostgreSQL gave\n{} {}\nand the relay\n{} {}",
                native.key,
                native.value,
                relayed.key,
                relayed.value
            );
        }
        assert_eq!(native.len(), relayed.len());
    }
}

/// The rows `id|n` that a consumer of `changes` ends up with.
fn replay(changes: &[Change], table: &str) -> Vec<String> {
    let own = changes.iter().filter(|change| change.table == table);
    let rows: BTreeMap<_, _> = own
        .map(|change| (change.after()["id"].as_i64().unwrap(), &change.after()["n"]))
        .collect();
    rows.iter().map(|(id, n)| format!("{id}|{n}")).collect()
}

fn stored(primary: &Endpoint, table: &str) -> Vec<String> {
    primary.rows(&format!("SELECT id, n FROM {table} ORDER BY id"))
}

/// Each row comes once, in the snapshot or in the stream.
fn initial_snapshot(both: &mut Both, primary: &Postgres, writer: Pgbench) -> [usize; 2] {
    for connector in &mut both.connectors {
        connector.wait_for("the snapshot", 0, |change| change.operation() == "r");
        connector.wait_for("the stream", 0, |change| change.operation() == "c");
    }
    both.follow_writes(primary);
    stop_writing(primary, writer);
    let end = both.catch_up(primary);
    let ledger = stored(primary, "ledger");
    for Connector { name, changes, .. } in &both.connectors {
        let count = changes.iter().filter(|c| c.table == "ledger").count();
        assert_eq!(count, ledger.len(), "{name}");
        assert_eq!(replay(changes, "ledger"), ledger, "{name}");
        assert_eq!(replay(changes, "accounts"), stored(primary, "accounts"));
    }
    end
}

/// None of this changes the Relation message, and Debezium reads the catalogs only when one comes.
fn schema_changes(both: &mut Both, primary: &Endpoint) {
    let mut alter_and_insert = |change: &str, row: &str| {
        primary.exec(&format!("ALTER TABLE altered {change}"));
        primary.exec(&format!("INSERT INTO altered VALUES ({row})"));
        // Debezium reads the catalogs as they are then, so the next change has to wait.
        both.catch_up(primary);
        let mut changes = both.connectors[1].changes.iter();
        changes.rfind(|c| c.table == "altered").unwrap().clone()
    };
    alter_and_insert("ALTER n SET NOT NULL", "1, 1, 'a'");
    let nullable = alter_and_insert("ALTER note DROP NOT NULL", "2, 2, NULL");
    assert_eq!(*nullable.after(), json!({"id": 2, "n": 2, "note": null}));
    let defaulted = alter_and_insert("ALTER n SET DEFAULT 7", "3, DEFAULT, 'c'");
    let column = &defaulted.value["schema"]["fields"][1]["fields"][1];
    assert_eq!(column["default"], 7, "{column}");
    let key = "DROP CONSTRAINT altered_pkey, ADD PRIMARY KEY (id, n)";
    let rekeyed = alter_and_insert(key, "3, 8, 'd'");
    assert_eq!(rekeyed.key["payload"], json!({"id": 3, "n": 8}));
    primary.exec("DELETE FROM altered WHERE id = 3");
}

/// What comes after the signal is enough to rebuild the table.
fn incremental_snapshot(both: &mut Both, primary: &Postgres) {
    let writer = write_to(primary);
    let from = both.follow_writes(primary);
    let request = json!({"type": "incremental", "data-collections": ["public.accounts"]});
    primary.exec(&format!(
        "INSERT INTO signals VALUES ('again', 'execute-snapshot', '{request}')"
    ));
    for (connector, from) in both.connectors.iter_mut().zip(from) {
        connector.wait_for("the last chunk", from, |change| {
            change.table == "accounts" && change.after()["id"] == 50
        });
    }
    stop_writing(primary, writer);
    both.catch_up(primary);
    for (connector, from) in both.connectors.iter().zip(from) {
        let rebuilt = replay(&connector.changes[from..], "accounts");
        assert_eq!(rebuilt, stored(primary, "accounts"), "{}", connector.name);
    }
}

/// With no other writes, heartbeats alone move the slots on.
fn heartbeats(both: &mut Both, primary: &Endpoint, relay: &Endpoint) {
    let from = both.catch_up(primary);
    let end = primary.flush_lsn();
    for ((connector, from), server) in both.connectors.iter_mut().zip(from).zip([primary, relay]) {
        let name = connector.name;
        connector.wait_for("a heartbeat", from, |change| change.table == "shop");
        connector.wait_for("its own write", from, |change| change.after()["id"] == name);
        let moved = format!(
            "SELECT confirmed_flush_lsn > '{end}' FROM pg_replication_slots WHERE slot_name = '{name}'"
        );
        server.wait_value(&moved, "t");
    }
}

fn await_waiting_client(relay: &Walrelay) {
    wait_until("Debezium waits for the upstream", || {
        relay.metrics().sum("walrelay_upstream_waiting_clients") > 0.0
    });
}

fn hold_output_for(relay: &Endpoint, slots: &str) {
    let mut console = relay.db("walrelay").connect();
    console.exec(&format!(
        "ALTER SYSTEM SET synchronized_standby_slots = '{slots}'"
    ));
    console.exec("SELECT pg_reload_conf()");
}

/// PostgreSQL's own slot outlives a failover only as a copy on the standby.
fn copy_native_slot(primary: &Endpoint, standby: &mut Postgres) {
    standby.set("sync_replication_slots", "on");
    let copied = "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary";
    wait_until("the standby has a copy of the slot", || {
        // The copy lasts once the slot has passed such a record.
        primary.exec("SELECT pg_log_standby_snapshot()");
        standby.value(copied) == "1"
    });
}

#[test]
fn debezium_emits_the_same_events_from_a_relay_as_from_postgresql() {
    let debezium = Debezium::compile();
    let mut old = Pg::V18.start();
    old.exec(SCHEMA);
    let mut new = (old.pg.cluster().set("hot_standby_feedback", "on"))
        .set("primary_slot_name", "standby")
        .standby_of(&old);
    let hosts = conninfo_of(&[&old, &new]);
    let mut relay = Walrelay::primary()
        .args(&["--upstream", &hosts, "--auth", "trust"])
        .set("wal_retrieve_retry_interval", "200ms")
        .start();
    // Neither connector may get what the standby lacks.
    old.set("synchronized_standby_slots", "standby");
    hold_output_for(&relay, "standby");
    let address = Proxy::to(&old);

    let writer = write_to(&old);
    let connectors = [
        debezium.start("native", &address),
        debezium.start("relayed", &relay),
    ];
    let mut both = Both {
        connectors,
        marks: 0,
    };
    let start = initial_snapshot(&mut both, &old, writer);
    schema_changes(&mut both, &old);
    incremental_snapshot(&mut both, &old);
    heartbeats(&mut both, &old, &relay);

    let writer = write_to(&old);
    both.follow_writes(&old);
    relay.kill();
    both.connectors[1].wait_for_log("refused");
    relay.start();
    both.follow_writes(&old);

    old.stop();
    drop(writer);
    await_waiting_client(&relay);
    old.start();
    let writer = write_to(&old);
    both.follow_writes(&old);

    copy_native_slot(&old, &mut new);
    old.crash();
    drop(writer);
    await_waiting_client(&relay);
    // These three steps are a cluster manager's.
    new.promote();
    address.retarget(&new);
    hold_output_for(&relay, "");
    let writer = write_to(&new);
    both.follow_writes(&new);
    stop_writing(&new, writer);

    let end = both.catch_up(&new);
    both.assert_equal(start, end);
    for Connector { name, changes, .. } in &both.connectors {
        for table in ["accounts", "ledger"] {
            assert_eq!(replay(changes, table), stored(&new, table), "{name}");
        }
    }
}
