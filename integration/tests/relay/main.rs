//! A relay between real PostgreSQL servers and their physical consumers.

mod following;
mod free_space;
mod full_disk;
mod live;
mod own_slot;
mod refusals;
mod restore;
mod serving;
mod synchronous;
mod timelines;

use walrelay_integration::*;

const SEGMENT: u64 = 1 << 20;
const INSERT: &str = "INSERT INTO t (v) SELECT repeat(md5(random()::text), 8) FROM generate_series";
const SUMMARY: &str = "SELECT count(*), md5(string_agg(id || v, '' ORDER BY id)) FROM t";

/// Small segments, so that little WAL crosses many of them.
fn cluster(pg: Pg) -> PostgresBuilder {
    pg.cluster().initdb("--wal-segsize=1")
}

/// A running primary with the table `t`.
fn primary(cluster: PostgresBuilder) -> Postgres {
    let server = cluster.start();
    server.exec("CREATE TABLE t (id serial PRIMARY KEY, v text)");
    server
}

/// Writes about 400 bytes of WAL a row.
fn insert(server: &Endpoint, rows: u32) {
    server.exec(&format!("{INSERT}(1, {rows})"));
}

/// Writes until it is dropped.
fn load(server: &Postgres) -> Pgbench {
    let args = ["-c2", "-R100", "-T600"];
    Pgbench::start(server.pg, server, &format!("{INSERT}(1, 50)"), &args)
}

fn relay(upstream: &Endpoint) -> WalrelayBuilder {
    Walrelay::relay(upstream).set("wal_retrieve_retry_interval", "100ms")
}

/// A relay that has caught up.
fn following(upstream: &Endpoint) -> Walrelay {
    let relay = relay(upstream).start();
    catch_up(&relay, upstream);
    relay
}

/// Waits for the relay, and compares the WAL that it serves from `from` on with the upstream's.
#[track_caller]
fn assert_same_wal(relay: &Endpoint, upstream: &Endpoint, from: Lsn) {
    let end = catch_up(relay, upstream);
    assert!(from < end);
    let [ours, theirs] = [relay, upstream].map(|server| {
        let mut conn = server.physical();
        conn.start_stream(&format!("START_REPLICATION PHYSICAL {from}"));
        conn.read_wal(from, end)[..(end.0 - from.0) as usize].to_vec()
    });
    assert!(ours == theirs, "the WAL from {from} to {end} differs");
}

#[track_caller]
fn assert_same_data(standby: &Endpoint, primary: &Endpoint) {
    standby.wait_value(SUMMARY, &primary.rows(SUMMARY)[0]);
}

fn slot_position(server: &Endpoint) -> Lsn {
    server.lsn("SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'walrelay'")
}
