//! The steps of a workload in which one slot catches up, on PostgreSQL itself and on a relay of it.

use std::hash::{DefaultHasher, Hasher};

use walrelay_integration::*;

use crate::results::Results;
use crate::server::{POSTGRES, Server, WALRELAY, cluster};
use crate::{Options, consumers};

const CPU: &str = "seconds of server CPU";
pub const MEMORY: &str = "MiB of memory at most";

/// Runs `body` for each `i` from 1 to `count`, and commits after every `batch` of them.
pub fn repeat(upstream: &Endpoint, count: u64, batch: u64, body: &str) {
    let mut conn = upstream.connect();
    conn.exec("SET synchronous_commit = off");
    // Statements stay short, since the connection gives up on one that takes very long.
    for first in (1..=count).step_by(200) {
        let last = count.min(first + 199);
        conn.exec(&format!(
            "DO $$ BEGIN FOR i IN {first}..{last} LOOP {body};
             IF i % {batch} = 0 THEN COMMIT; END IF; END LOOP; END $$"
        ));
    }
}

pub fn upstream() -> Server {
    let cluster = cluster(20)
        .set("max_wal_size", "4GB")
        .set("wal_keep_size", "4GB")
        .set("max_locks_per_transaction", "1024");
    let server = cluster.start();
    server.exec("CREATE PUBLICATION everything FOR ALL TABLES");
    Server::Postgres(server)
}

/// A relay that has no older WAL than the upstream's last checkpoint to read.
pub fn relay_of(upstream: &Endpoint) -> Server {
    upstream.exec("CHECKPOINT");
    let relay = Walrelay::relay(upstream).start();
    catch_up(&relay, upstream);
    Server::Walrelay(relay)
}

pub fn mark_end(upstream: &Endpoint) {
    upstream.exec("SELECT pg_logical_emit_message(true, 'end', '')");
}

/// Reads slot `index` up to the end mark. Returns its number of inserts, and a hash of all but the
/// Relation and Type messages, which PostgreSQL repeats as its caches dictate.
pub fn delivered(from: &Endpoint, index: usize) -> (u64, u64) {
    delivered_of(from, index, "everything")
}

/// Like [`delivered`], with a choice of publications.
pub fn delivered_of(from: &Endpoint, index: usize, publications: &str) -> (u64, u64) {
    let mut stream = from.logical();
    stream.start_stream(&format!(
        "START_REPLICATION SLOT {} LOGICAL 0/0 \
         (proto_version '1', publication_names '{publications}', messages 'on')",
        consumers::slot(index)
    ));
    let (mut inserts, mut hasher) = (0, DefaultHasher::new());
    loop {
        let message = stream.next_data().1;
        match message[0] {
            b'M' => return (inserts, hasher.finish()),
            b'R' | b'Y' => {}
            kind => {
                inserts += u64::from(kind == b'I');
                hasher.write(&message);
            }
        }
    }
}

/// Both slots exist before `load`, and the relay is down during it, so that taking in the WAL counts
/// against the relay.
pub fn backlog(
    options: &Options,
    results: &mut Results,
    inserts: u64,
    setup: impl Fn(&Endpoint),
    load: impl Fn(&Endpoint),
) {
    for _ in 0..options.runs {
        let mut upstream = upstream();
        setup(&upstream);
        let mut relay = relay_of(&upstream);
        consumers::create_slots(&relay, 0..1);
        consumers::create_slots(&upstream, 0..1);
        relay.stop();
        let start = upstream.flush_lsn();
        load(&upstream);
        mark_end(&upstream);
        let wal_bytes = upstream.flush_lsn().0 - start.0;

        let before = upstream.usage().cpu_seconds;
        let expected = delivered(&upstream, 0);
        let between = upstream.usage().cpu_seconds;
        results.record(POSTGRES, CPU, between - before);
        relay.start();
        assert_eq!((delivered(&relay, 0), expected.0), (expected, inserts));
        let (own, sender) = (relay.usage(), upstream.usage().cpu_seconds - between);
        results.record(WALRELAY, CPU, own.cpu_seconds + sender);
        results.record(WALRELAY, MEMORY, own.peak_bytes / f64::from(1 << 20));
        let logged = relay.metric("walrelay_changelog_written_bytes_total");
        let share = logged.unwrap_or_default() / wal_bytes as f64;
        results.record(WALRELAY, "change log to WAL", share);
    }
}
