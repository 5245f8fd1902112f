//! Large schemas and frequent DDL, on PostgreSQL itself and on a relay of it.

use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use walrelay_integration::*;

use crate::consumers;
use crate::results::Results;
use crate::server::{POSTGRES, Server, WALRELAY, cluster};
use crate::{Options, Workload};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "temporary",
        title: "2,000 transactions, each with a temporary table",
        run: temporary_tables,
    },
    Workload {
        name: "partitions",
        title: "100,000 rows in 2,000 partitions",
        run: partitions,
    },
    Workload {
        name: "later-slot",
        title: "A later slot, with 1,200 tables and publications",
        run: later_slot,
    },
    Workload {
        name: "first-slot",
        title: "A first slot, with 10,000 tables of 10 columns",
        run: first_slot,
    },
];

const PUBLISH: &str = "CREATE PUBLICATION everything FOR ALL TABLES";
const CPU: &str = "seconds of server CPU";
const MEMORY: &str = "MiB of memory at most";

/// Runs `body` for each `i` from 1 to `count`, and commits after every `batch` of them.
fn repeat(upstream: &Endpoint, count: u64, batch: u64, body: &str) {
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

fn upstream() -> Server {
    let cluster = cluster(20)
        .set("max_wal_size", "4GB")
        .set("wal_keep_size", "4GB")
        .set("max_locks_per_transaction", "1024");
    let server = cluster.start();
    server.exec(PUBLISH);
    Server::Postgres(server)
}

/// A relay that has no older WAL than the upstream's last checkpoint to read.
fn relay_of(upstream: &Endpoint) -> Server {
    upstream.exec("CHECKPOINT");
    let relay = Walrelay::relay(upstream).start();
    catch_up(&relay, upstream);
    Server::Walrelay(relay)
}

fn mark_end(upstream: &Endpoint) {
    upstream.exec("SELECT pg_logical_emit_message(true, 'end', '')");
}

/// Reads slot `index` up to the end mark. Returns its number of inserts, and a hash of all but the
/// Relation and Type messages, which PostgreSQL repeats as its caches dictate.
fn delivered(from: &Endpoint, index: usize) -> (u64, u64) {
    let mut stream = from.logical();
    stream.start_stream(&format!(
        "START_REPLICATION SLOT {} LOGICAL 0/0 \
         (proto_version '1', publication_names 'everything', messages 'on')",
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

/// Stops the benchmark unless slot `index` delivers the same row on both sides.
fn assert_same_row(upstream: &Endpoint, relay: &Endpoint, index: usize) {
    upstream.exec("INSERT INTO t1 VALUES (1)");
    mark_end(upstream);
    let expected = delivered(upstream, index);
    assert_eq!((delivered(relay, index), expected.0), (expected, 1));
}

/// Both slots exist before `load`, and the relay is down during it, so that taking in the WAL counts
/// against the relay.
fn backlog(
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
        load(&upstream);
        mark_end(&upstream);

        let before = upstream.usage().cpu_seconds;
        let expected = delivered(&upstream, 0);
        let between = upstream.usage().cpu_seconds;
        results.record(POSTGRES, CPU, between - before);
        relay.start();
        assert_eq!((delivered(&relay, 0), expected.0), (expected, inserts));
        let (own, sender) = (relay.usage(), upstream.usage().cpu_seconds - between);
        results.record(WALRELAY, CPU, own.cpu_seconds + sender);
        results.record(WALRELAY, MEMORY, own.peak_bytes / f64::from(1 << 20));
    }
}

fn temporary_tables(options: &Options, results: &mut Results) {
    let transactions = options.scaled(2000);
    let setup = |upstream: &Endpoint| {
        repeat(
            upstream,
            20,
            100,
            "EXECUTE format('CREATE TABLE t%s (id int)', i)",
        );
        let publish = "EXECUTE format('CREATE PUBLICATION p%s FOR TABLE t1 WHERE (id = %s)', i, i)";
        repeat(upstream, 500, 100, publish);
    };
    let inserts =
        String::from_iter((1..=20).map(|table| format!("; INSERT INTO t{table} VALUES (i)")));
    let body = format!("CREATE TEMPORARY TABLE x (a int) ON COMMIT DROP{inserts}");
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &body);
    backlog(options, results, 20 * transactions, setup, load);
}

fn partitions(options: &Options, results: &mut Results) {
    let (partitions, transactions) = (options.scaled(2000), options.scaled(1000));
    let setup = |upstream: &Endpoint| {
        upstream.exec("CREATE TABLE parent (id int, part int, note text) PARTITION BY LIST (part)");
        let create =
            "EXECUTE format('CREATE TABLE t%s PARTITION OF parent FOR VALUES IN (%s)', i, i)";
        repeat(upstream, partitions, 100, create);
    };
    let body = format!(
        "INSERT INTO parent SELECT n, 1 + n::int8 * 7919 % {partitions}, md5(n::text) \
         FROM generate_series(100 * i, 100 * i + 99) n"
    );
    let load = |upstream: &Endpoint| repeat(upstream, transactions, 1, &body);
    backlog(options, results, 100 * transactions, setup, load);
}

fn later_slot(options: &Options, results: &mut Results) {
    const SLOTS: usize = 10;
    let create =
        "EXECUTE format('CREATE TABLE t%s (id int); CREATE PUBLICATION p%1$s FOR TABLE t%1$s', i)";
    for _ in 0..options.runs {
        let mut upstream = upstream();
        repeat(&upstream, options.scaled(1200), 100, create);
        let mut relay = relay_of(&upstream);
        consumers::create_slots(&relay, 0..1);
        for (side, server) in [(POSTGRES, &mut upstream), (WALRELAY, &mut relay)] {
            let (started, before) = (Instant::now(), server.usage().cpu_seconds);
            consumers::create_slots(server, 1..1 + SLOTS);
            let seconds = started.elapsed().as_secs_f64();
            let cpu = server.usage().cpu_seconds - before;
            results.record(side, "seconds a slot", seconds / SLOTS as f64);
            results.record(side, "seconds of its own CPU a slot", cpu / SLOTS as f64);
        }
        assert_same_row(&upstream, &relay, SLOTS);
    }
}

fn first_slot(options: &Options, results: &mut Results) {
    let upstream = upstream();
    let columns = String::from_iter((2..=10).map(|column| format!(", c{column} int")));
    let create = format!("EXECUTE format('CREATE TABLE t%s (id int{columns})', i)");
    repeat(&upstream, options.scaled(10_000), 200, &create);
    for index in 0..options.runs as usize {
        let mut relay = relay_of(&upstream);
        let started = Instant::now();
        consumers::create_slots(&relay, index..index + 1);
        let (seconds, usage) = (started.elapsed().as_secs_f64(), relay.usage());
        results.record(WALRELAY, MEMORY, usage.peak_bytes / f64::from(1 << 20));
        results.record(WALRELAY, "seconds of its own CPU", usage.cpu_seconds);
        results.record(WALRELAY, "seconds", seconds);
        consumers::create_slots(&upstream, index..index + 1);
        assert_same_row(&upstream, &relay, index);
        drop(relay);
        let relays = "FROM pg_replication_slots WHERE slot_type = 'physical'";
        upstream.wait_value(&format!("SELECT count(*) {relays} AND active"), "0");
        upstream.exec(&format!(
            "SELECT pg_drop_replication_slot(slot_name) {relays}"
        ));
    }
}
