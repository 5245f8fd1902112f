//! Logical slots on a relay through a failover, and their adoption from the database.

mod adoption;
mod creation;
mod forks;
mod holdback;
mod images;
mod quorum;
mod scenario;
mod streaming;

use walrelay_integration::*;

/// A primary with the table `t`, and a standby whose link can be cut.
struct Pair {
    old: Postgres,
    link: Proxy,
    new: Postgres,
}

impl Pair {
    /// The standby uses the slot `standby`. The role `relay` may replicate and nothing else.
    fn start(pg: Pg) -> Pair {
        let old = pg.cluster().initdb("--wal-segsize=1").start();
        old.exec("CREATE TABLE t (id int PRIMARY KEY); CREATE ROLE relay LOGIN REPLICATION");
        old.exec("SELECT pg_create_physical_replication_slot('standby', true)");
        let link = Proxy::to(&old);
        let new = pg
            .cluster()
            .set("primary_slot_name", "standby")
            .standby_of(&link);
        Pair { old, link, new }
    }

    fn relay(&self, role: &str) -> Walrelay {
        self.relay_through(&self.old, role)
    }

    /// A relay that reaches the old primary at `old`.
    fn relay_through(&self, old: &Endpoint, role: &str) -> Walrelay {
        let conninfo = format!("{} user={role}", conninfo_of(&[old, &self.new]));
        let relay = Walrelay::primary()
            .args(&["--upstream", &conninfo, "--auth", "trust"])
            .set("wal_retrieve_retry_interval", "200ms")
            .start();
        self.new
            .wait_value("SELECT slot_name FROM pg_replication_slots", "walrelay");
        relay
    }

    /// Lets the standby have all so far, and nothing after it.
    fn isolate_standby(&self) {
        let end = self.old.flush_lsn();
        self.new
            .wait_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
        self.link.cut();
    }

    fn fail_over(&mut self, relay: &Endpoint) {
        self.old.crash();
        self.promote(relay);
    }

    /// Leaves the old primary as it is.
    fn promote(&self, relay: &Endpoint) {
        self.new.promote();
        wait_for_switch(relay);
    }
}

fn wait_for_switch(relay: &Endpoint) {
    let mut conn = relay.physical();
    wait_until("the relay is on the new timeline", || {
        conn.position().0 == 2
    });
}

fn create_slot(on: &Endpoint, name: &str) {
    let options = "LOGICAL test_decoding (SNAPSHOT 'nothing')";
    on.logical()
        .exec(&format!("CREATE_REPLICATION_SLOT {name} {options}"));
}

fn stream(from: &Endpoint, slot: &str) -> Conn {
    let state = format!("SELECT active FROM pg_replication_slots WHERE slot_name = '{slot}'");
    from.wait_value(&state, "f");
    let mut conn = from.logical();
    conn.start_stream(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0"));
    conn
}

/// The rows that test_decoding streams as inserted, up to `end`.
#[track_caller]
fn inserts(conn: &mut Conn, end: Lsn) -> Vec<String> {
    let lines = conn.read_logical(end).into_iter();
    let row = |line: bytes::Bytes| {
        Some(
            str::from_utf8(&line)
                .unwrap()
                .split_once("INSERT: ")?
                .1
                .to_owned(),
        )
    };
    lines.filter_map(row).collect()
}

fn set_on_relay(relay: &Endpoint, name: &str, value: &str) {
    let mut console = relay.db("walrelay").connect();
    console.exec(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    console.exec("SELECT pg_reload_conf()");
}

/// Sets `synchronized_standby_slots`, and waits until that is in force.
fn hold_for(relay: &Walrelay, slots: &str) {
    set_on_relay(relay, "synchronized_standby_slots", slots);
    wait_for("the limit on output", || {
        relay.metrics().get("walrelay_output_held_back_bytes", &[])
    });
}

/// Waits until the relay has all of `primary`'s WAL, and holds some of it back.
fn wait_until_held(relay: &Walrelay, primary: &Endpoint) {
    let end = primary.flush_lsn();
    wait_until("output is held back", || {
        relay.flush_lsn() >= end
            && relay.metrics().get("walrelay_output_held_back_bytes", &[]) > Some(0.0)
    });
}

const LOST_SLOTS: &str =
    "SELECT slot_name FROM pg_replication_slots WHERE wal_status = 'lost' ORDER BY 1";
