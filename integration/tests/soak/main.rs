//! Consumers that connect, stall, vanish and resume, under a steady load.
//!
//! Each must get everything, in order, while the server's memory, descriptors and metric series
//! level off. `WALRELAY_SOAK_SECONDS` and `WALRELAY_SOAK_CONSUMERS` make it long and wide.

mod consumer;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use consumer::{Consumer, Soak};
use walrelay_integration::*;

/// Resident MiB, descriptors and metric series.
type Footprint = [usize; 3];

struct Watched {
    server: Walrelay,
    pid: u32,
}

impl Watched {
    fn start(mut server: Walrelay) -> Watched {
        server.start();
        let pid = server.process().pid();
        Watched { server, pid }
    }

    fn footprint(&self) -> Footprint {
        let resident = Usage::field(self.pid, "status", "VmRSS:") as usize >> 10;
        [
            resident,
            Usage::of(self.pid).descriptors,
            self.server.metrics().samples.len(),
        ]
    }

    fn check(&self, before: Footprint, thirds: [Footprint; 3], consumers: usize) {
        println!(
            "MiB, descriptors and series: {before:?} before, at most {thirds:?} in each third"
        );
        let [_, middle, last] = thirds;
        assert!(last[0] <= middle[0] * 5 / 4 + 16, "memory keeps growing");
        assert!(
            last[1] <= before[1] + 3 * consumers + 20,
            "descriptors pile up"
        );
        wait_until("descriptors and series are back where they were", || {
            let [_, descriptors, series] = self.footprint();
            descriptors <= before[1] + 10 && series <= before[2] + 10
        });
        println!("afterwards: {:?}", self.footprint());
    }
}

/// Waits out the soak. Returns, for each server, the most of each figure in each third of it.
fn watch(length: Duration, servers: &[Watched]) -> Vec<[Footprint; 3]> {
    let mut all = vec![[[0; 3]; 3]; servers.len()];
    let started = Instant::now();
    for sample in 0..30 {
        thread::sleep((length / 30 * (sample + 1)).saturating_sub(started.elapsed()));
        for (thirds, watched) in all.iter_mut().zip(servers) {
            let third = &mut thirds[sample as usize / 10];
            for (most, now) in third.iter_mut().zip(watched.footprint()) {
                *most = now.max(*most);
            }
        }
    }
    all
}

fn create_consumers(soak: &Soak, count: u64) -> Vec<Consumer<'_>> {
    let mut consumers = Vec::new();
    for first in (0..count).step_by(10) {
        thread::scope(|scope| {
            let new: Vec<_> = (first..count.min(first + 10))
                .map(|index| scope.spawn(move || Consumer::new(soak, index)))
                .collect();
            consumers.extend(new.into_iter().map(|consumer| consumer.join().unwrap()));
        });
    }
    consumers
}

/// Runs `load` until every consumer has all that was committed while `watch` ran. Returns what
/// `watch` did, and the delays of the first consumer, which is prompt.
fn run<T: Send>(
    soak: &Soak,
    mut consumers: Vec<Consumer<'_>>,
    mut load: impl FnMut() + Send,
    watch: impl FnOnce() -> T + Send,
) -> (T, Vec<Duration>) {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                load();
            }
        });
        let prompt = consumers.remove(0);
        let prompt = scope.spawn(|| prompt.be_prompt());
        let start = |(index, consumer)| {
            let behave = match index % 20 {
                0 | 1 => Consumer::be_stuck,
                _ => Consumer::be_fickle,
            };
            scope.spawn(move || behave(consumer))
        };
        let others: Vec<_> = consumers.into_iter().enumerate().map(start).collect();
        // On a thread, so that the others are told to end even if it panics.
        let watched = scope
            .spawn(|| (watch(), soak.servers[0].flush_lsn()))
            .join();
        let commits = soak.sent.lock().unwrap().len() as u64;
        let end = watched.as_ref().map_or(Lsn(0), |(_, end)| *end);
        *soak.goal.lock().unwrap() = Some((commits, end));
        let failed = others
            .into_iter()
            .filter_map(|other| other.join().err())
            .count();
        let delays = prompt.join();
        over.store(true, SeqCst);
        assert_eq!(failed, 0, "consumers failed");
        (watched.unwrap().0, delays.unwrap())
    })
}

fn print_delays(soak: &Soak, mut delays: Vec<Duration>) {
    let sent = soak.sent.lock().unwrap();
    let calm = sent.partition_point(|&at| at - sent[0] < soak.calm());
    let (before, during) = delays.split_at_mut(calm);
    for (beside, delays) in [("prompt", before), ("slow", during)] {
        delays.sort();
        let [median, high] = [50, 99].map(|percent| {
            delays
                .get(delays.len() * percent / 100)
                .copied()
                .unwrap_or_default()
        });
        println!("delay beside {beside} consumers: median {median:?}, 99th percentile {high:?}");
    }
}

fn server(options: WalrelayBuilder) -> Walrelay {
    options
        .set("max_wal_senders", "10000")
        .set("wal_sender_timeout", "0")
        .set("wal_tail_size", "2MB")
        .set("max_wal_size", "32MB")
        .create()
}

/// `commit` is given the text to commit, and how far the soak has come, from 0 to 1.
fn soak(servers: Vec<Watched>, mut commit: impl FnMut(&str, f64) + Send) {
    let count = env_or("WALRELAY_SOAK_CONSUMERS", 40);
    raise_file_limit();
    let soak = &Soak {
        servers: servers.iter().map(|each| each.server.clone()).collect(),
        length: Duration::from_secs(env_or("WALRELAY_SOAK_SECONDS", 6)),
        sent: Mutex::default(),
        goal: Mutex::default(),
        sessions: AtomicU64::new(0),
    };
    let consumers = create_consumers(soak, count);
    let before: Vec<_> = servers.iter().map(Watched::footprint).collect();
    let started = Instant::now();
    let load = || {
        let number = soak.sent.lock().unwrap().len();
        soak.sent.lock().unwrap().push(Instant::now());
        let text = format!("#{number}#{}", "x".repeat(fastrand::usize(..3000)));
        commit(&text, started.elapsed().div_duration_f64(soak.length));
        thread::sleep(Duration::from_micros((100 * count).max(20_000)));
    };
    let (thirds, delays) = run(soak, consumers, load, || watch(soak.length, &servers));

    let sessions = soak.sessions.load(SeqCst);
    println!("{} commits, {sessions} connections", delays.len());
    print_delays(soak, delays);
    for ((watched, before), thirds) in servers.iter().zip(before).zip(thirds) {
        watched.check(before, thirds, count as usize);
    }
    servers.into_iter().for_each(|mut each| each.server.stop());
}

#[test]
fn on_a_primary() {
    let watched = Watched::start(server(Walrelay::primary()));
    let primary = watched.server.clone();
    soak(vec![watched], |text, _| {
        primary.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'soak', '{text}')"
        ));
    });
}

fn relay(upstream: &Endpoint) -> Walrelay {
    server(Walrelay::relay(upstream).set("wal_retrieve_retry_interval", "100ms"))
}

/// Commits rows between DDL statements, and restarts or crashes the upstream four times.
fn upheaval(mut upstream: Postgres) -> impl FnMut(&str, f64) + Send {
    upstream.exec("CREATE TABLE events (body text)");
    let (mut conn, mut commits, mut restarts) = (upstream.connect(), 0, 0);
    move |text, progress| {
        commits += 1;
        match commits % 60 {
            10 => conn.exec("ALTER TABLE events ADD COLUMN extra int DEFAULT 7"),
            25 => conn
                .exec("CREATE TABLE passing (id int PRIMARY KEY); INSERT INTO passing VALUES (1)"),
            40 => conn.exec("ALTER TABLE events DROP COLUMN extra"),
            55 => conn.exec("DROP TABLE passing; TRUNCATE events"),
            _ => {}
        }
        conn.exec(&format!("INSERT INTO events (body) VALUES ('{text}')"));
        if restarts < 4 && progress * 5.0 > f64::from(restarts + 1) {
            restarts += 1;
            if restarts % 2 == 0 {
                upstream.stop()
            } else {
                upstream.crash()
            }
            upstream.start();
            conn = upstream.connect();
        }
    }
}

#[test]
fn through_a_relay_with_ddl_and_an_upstream_that_restarts() {
    let upstream = Pg::V18.start();
    soak(vec![Watched::start(relay(&upstream))], upheaval(upstream));
}

#[test]
fn through_twins_with_ddl_and_an_upstream_that_restarts() {
    let upstream = Pg::V18.start();
    let mut twins = [relay(&upstream), relay(&upstream)];
    // A relay ignores its own address.
    let [one, two] = twins.each_ref().map(|twin| twin.conninfo());
    for twin in &mut twins {
        twin.reconfigure(|options| options.args(&["--peer", &one, "--peer", &two]));
    }
    let twins = twins.map(Watched::start);
    for Watched { server, .. } in &twins {
        wait_until("the twins are in touch", || {
            server.metrics().sum("walrelay_twin_reachable") > 0.0
        });
    }
    soak(twins.into(), upheaval(upstream));
}
