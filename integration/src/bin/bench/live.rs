//! Consumers that keep up with a running load, on PostgreSQL itself and on a relay of it.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::Options;
use crate::consumers;
use crate::relay::{LONG, Route, SLOTS, checksum, commits_in, insert, upstream};
use crate::results::Results;
use crate::server::{POSTGRES, WALRELAY};

const DELAYED: &str = "walrelay, commit_delay 10ms";

/// Measures some processes' CPU time. Clock ticks would be too coarse for these loads.
struct Meter {
    pids: Vec<u32>,
    before: HashMap<PathBuf, f64>,
}

impl Meter {
    fn start(pids: Vec<u32>) -> Meter {
        let before = Meter::threads(&pids);
        Meter { pids, before }
    }

    /// The seconds that each thread has run.
    fn threads(pids: &[u32]) -> HashMap<PathBuf, f64> {
        let tasks = |pid| fs::read_dir(format!("/proc/{pid}/task")).expect("a running process");
        let read = |task: fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("schedstat")).ok()?;
            let nanoseconds: f64 = stat.split(' ').next()?.parse().ok()?;
            Some((task.path(), nanoseconds / 1e9))
        };
        pids.iter()
            .flat_map(tasks)
            .flatten()
            .filter_map(read)
            .collect()
    }

    fn seconds(&self) -> f64 {
        let threads = Meter::threads(&self.pids).into_iter();
        let since = |(thread, now)| now - self.before.get(&thread).copied().unwrap_or(0.0);
        let seconds = threads.map(since).sum();
        assert!(seconds > 0.0, "the kernel keeps no schedstat");
        seconds
    }
}

/// Starts measuring the route's senders in the database, and its relay if it has one.
fn meters(route: &mut Route, upstream: &Endpoint) -> (Meter, Option<Meter>) {
    let relay = route.between.as_mut().map(|relay| vec![relay.pid()]);
    let kind = if relay.is_some() {
        "physical"
    } else {
        "logical"
    };
    let senders = upstream.rows(&format!(
        "SELECT active_pid FROM pg_replication_slots WHERE slot_type = '{kind}'"
    ));
    let senders = senders.iter().map(|pid| pid.parse().expect("a sender"));
    (Meter::start(senders.collect()), relay.map(Meter::start))
}

/// The seconds of CPU in all, and the database's part of them.
fn read((database, relay): &(Meter, Option<Meter>)) -> (f64, f64) {
    let database = database.seconds();
    (
        database + relay.as_ref().map_or(0.0, Meter::seconds),
        database,
    )
}

/// Native slots and a relay's follow the same load, so their consumers must get the same bytes.
pub fn follow(options: &Options, results: &mut Results, slots: usize) {
    let (upstream, databases) = (upstream(), vec!["postgres".to_owned(); slots]);
    let mut initialize = upstream.command(Pg::V18, "pgbench");
    initialize.args(["-i", "-s2", "-q"]).ok();
    let each = format!("-t{}", 250 * options.seconds);
    let load = || Pgbench::tpc_b(Pg::V18, &upstream, &["-Mprepared", "-c4", "-R1000", &each]);
    for _ in 0..options.runs {
        for (side, delay) in [(WALRELAY, "0"), (DELAYED, "10ms")] {
            let mut routes = [POSTGRES, WALRELAY].map(|side| Route::new(side, &upstream));
            let admin = routes[1].endpoint.db("walrelay");
            admin.exec(&format!("ALTER SYSTEM SET commit_delay = '{delay}'"));
            admin.exec("SELECT pg_reload_conf()");
            let outputs = routes.each_ref().map(|route| {
                let dir = scratch_dir();
                route.create_slots(&upstream, &databases);
                (route.consume(&databases, dir.path(), &[]), dir)
            });
            let files = || {
                outputs
                    .iter()
                    .flat_map(|(all, _)| all)
                    .map(|(_, file)| file)
            };
            let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
            upstream.wait_value(streaming, &(slots + 1).to_string());
            consumers::wait_for_senders(&admin, slots);

            let running = routes.each_mut().map(|route| meters(route, &upstream));
            let (transactions, _) = load().finish();
            for file in files() {
                wait_eq(transactions, || commits_in(file));
            }
            for (side, meters) in [POSTGRES, side].into_iter().zip(&running) {
                let (all, database) = read(meters);
                let each = 1e6 / transactions as f64;
                results.record(side, "µs of server CPU a transaction", all * each);
                results.record(side, "µs of that in the database", database * each);
            }
            let checksums = Vec::from_iter(files().map(|file| checksum(file)));
            let agree = checksums.iter().all(|sum| *sum == checksums[0]);
            assert!(agree, "{side} delivered other data");
            drop(outputs);
            let [_, relayed] = routes;
            relayed.close(&upstream);
        }
    }
}

/// The sides take turns, since PostgreSQL's busy senders would make a relay batch its work.
pub fn other_database(options: &Options, results: &mut Results) {
    let (upstream, databases) = (upstream(), vec!["quiet".to_owned(); SLOTS]);
    for _ in 0..options.runs {
        for side in [POSTGRES, WALRELAY] {
            if !options.runs_side(side) {
                continue;
            }
            upstream.exec("TRUNCATE orders");
            let (mut route, dir) = (Route::new(side, &upstream), scratch_dir());
            route.create_slots(&upstream, &databases);
            let mut outputs = route.consume(&databases, dir.path(), &[]);
            consumers::wait_for_senders(&route.endpoint, SLOTS);
            let mut probe = route.endpoint.connect();

            let (start, meters) = (upstream.flush_lsn(), meters(&mut route, &upstream));
            let (end, loaded) = (insert(&upstream, options.scaled(200)), Instant::now());
            let done =
                format!("SELECT count(*) FROM pg_stat_replication WHERE sent_lsn >= '{end}'");
            while probe.value(&done) != SLOTS.to_string() {
                assert!(loaded.elapsed() < LONG, "{side} does not reach the end");
                // A relay's answers count as its CPU, so it is seldom asked.
                std::thread::sleep(Duration::from_millis(100));
            }
            results.record(side, "seconds of server CPU", read(&meters).0);
            results.same_work(side, "WAL bytes", (end.0 - start.0) as f64);
            for (consumer, file) in &mut outputs {
                assert!(consumer.is_running(), "{}", consumer.stderr());
                let delivered = fs::read(file).unwrap_or_default();
                assert!(delivered.is_empty(), "{side} delivered other data");
            }
            drop(outputs);
            route.close(&upstream);
        }
    }
}
