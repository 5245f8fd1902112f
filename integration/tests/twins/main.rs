//! Two relays that mirror each other's slots, and consumers that list both.

mod alterations;
mod archives;
mod consumers;
mod forks;
mod links;
mod mirroring;
mod readiness;
mod wandering;

use std::fs;

use serde_json::Value;
use walrelay_integration::*;

/// Two relays, and the proxies through which each calls the other.
struct Twins {
    one: Walrelay,
    two: Walrelay,
    links: [Proxy; 2],
}

fn database(pg: Pg) -> Postgres {
    let cluster = pg.cluster().initdb("--wal-segsize=1");
    let db = cluster.set("max_prepared_transactions", "4").start();
    db.exec("CREATE TABLE t (id int PRIMARY KEY)");
    db
}

fn relay_of(hosts: &[&Endpoint]) -> WalrelayBuilder {
    Walrelay::primary()
        .args(&["--upstream", &conninfo_of(hosts), "--auth", "trust"])
        .set("wal_retrieve_retry_interval", "200ms")
}

fn name_peer(relay: &mut Walrelay, peer: &Endpoint) {
    relay.reconfigure(|options| options.args(&["--peer", &peer.conninfo()]));
}

impl Twins {
    fn of(db: &Endpoint) -> Twins {
        Twins::start(relay_of(&[db]), relay_of(&[db]))
    }

    fn start(one: WalrelayBuilder, two: WalrelayBuilder) -> Twins {
        let (mut one, mut two) = (one.create(), two.create());
        let links = [Proxy::to(&two), Proxy::to(&one)];
        name_peer(&mut one, &links[0]);
        name_peer(&mut two, &links[1]);
        one.start();
        two.start();
        let twins = Twins { one, two, links };
        twins.await_links(true);
        twins
    }

    fn await_links(&self, reachable: bool) {
        for relay in [&self.one, &self.two] {
            wait_eq(reachable, || has_twin(relay));
        }
    }

    fn cut(&self) {
        self.links.iter().for_each(Proxy::cut);
        self.await_links(false);
    }

    fn join(&self) {
        self.links.iter().for_each(Proxy::restore);
        self.await_links(true);
    }

    /// What a consumer is given: both relays, as hosts of one connection string.
    fn conninfo(&self) -> String {
        conninfo_of(&[&self.one, &self.two]) + " dbname=postgres"
    }
}

fn status(relay: &Endpoint) -> Value {
    serde_json::from_str(&relay.db("walrelay").value("SELECT walrelay_status()")).unwrap()
}

fn has_twin(relay: &Endpoint) -> bool {
    let twins = status(relay)["twins"].take();
    (twins.as_array().unwrap().iter()).any(|twin| twin["reachable"] == true)
}

/// Null if there is no such slot.
fn slot(relay: &Endpoint, name: &str) -> Value {
    let slots = status(relay)["slots"].take();
    let found = slots
        .as_array()
        .unwrap()
        .iter()
        .find(|slot| slot["name"] == name);
    found.cloned().unwrap_or_default()
}

/// Waits until `relay` says that a twin could take the slot over.
#[track_caller]
fn await_cover(relay: &Endpoint, name: &str) {
    wait_eq(Some(true), || {
        slot(relay, name)["mirrored"]["twin_ready"].as_bool()
    });
}

#[track_caller]
fn await_position(relay: &Endpoint, name: &str, position: Lsn) {
    wait_eq(position.to_string(), || slot(relay, name)["lsn"].take());
}

/// Waits until a relay that lacks the slot's data has begun to decode its database.
#[track_caller]
fn await_decoding(relay: &Endpoint, name: &str) {
    wait_until("the new relay decodes", || {
        let why = slot(relay, name)["mirrored"]["not_ready"].to_string();
        why.contains("has its changes from")
    });
}

fn column(name: &str, column: &str) -> String {
    format!("SELECT {column} FROM pg_replication_slots WHERE slot_name = '{name}'")
}

#[track_caller]
fn await_idle(relay: &Endpoint, name: &str) {
    relay
        .db("walrelay")
        .wait_value(&column(name, "active"), "f");
}

/// Creates a slot that the twin can serve. On a loaded machine the twin can miss its head start, and
/// is then ready once the slot has moved.
fn create_slot(on: &Endpoint, name: &str) {
    create_with(on, name, "'test_decoding'");
}

fn create_with(on: &Endpoint, name: &str, arguments: &str) {
    on.exec(&format!(
        "SELECT pg_create_logical_replication_slot('{name}', {arguments})"
    ));
    wait_until("the twin can serve the new slot", || {
        let why = slot(on, name)["mirrored"]["twin_not_ready"].take();
        if why
            .as_str()
            .is_some_and(|why| why.contains("lacks the data"))
        {
            on.exec("SELECT pg_logical_emit_message(false, 'p', ''), txid_current()");
            on.exec(&format!(
                "SELECT pg_replication_slot_advance('{name}', 'FF/0')"
            ));
        }
        why.is_null()
    });
}

fn start(name: &str, from: Lsn) -> String {
    format!("START_REPLICATION SLOT {name} LOGICAL {from}")
}

#[track_caller]
fn stream_from(relay: &Endpoint, name: &str, from: Lsn) -> Conn {
    await_idle(relay, name);
    // A relay that has refused this client can refuse its next login too.
    let mut conn = wait_for("a login", || {
        Conn::open(relay, &[("replication", "database")]).ok()
    });
    conn.start_stream(&start(name, from));
    conn
}

#[track_caller]
fn stream(relay: &Endpoint, name: &str) -> Conn {
    stream_from(relay, name, Lsn(0))
}

fn ids_in(text: &str) -> impl Iterator<Item = i32> {
    (text.lines()).filter_map(|line| line.split_once("INSERT: id[integer]:")?.1.parse().ok())
}

/// The rows that test_decoding streams as inserted, up to `end`.
#[track_caller]
fn inserts(conn: &mut Conn, end: Lsn) -> Vec<i32> {
    let lines = conn.read_logical(end).join(&b'\n');
    ids_in(str::from_utf8(&lines).unwrap()).collect()
}

/// Returns the end of the WAL after it.
fn insert(db: &Endpoint, id: i32) -> Lsn {
    db.exec(&format!("INSERT INTO t VALUES ({id})"));
    db.flush_lsn()
}

/// Streams up to `end` and confirms that.
#[track_caller]
fn consume(relay: &Endpoint, name: &str, end: Lsn) -> Vec<i32> {
    let mut conn = stream(relay, name);
    let rows = inserts(&mut conn, end);
    conn.acknowledge(end);
    conn.end_stream().ok();
    rows
}

/// Loses a relay's disk, and starts it again.
fn wipe(relay: &mut Walrelay) {
    relay.kill();
    fs::remove_dir_all(relay.data_dir()).unwrap();
    relay.start();
}
