//! The same consumers on PostgreSQL itself, on a standby of it, and on a relay of it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use bytes::Buf;
use rustix::process::{Pid, kill_process};
use walrelay_integration::*;

use crate::consumers::{self, Idle};
use crate::machine::{self, DISK};
use crate::results::Results;
use crate::server::{POSTGRES, STANDBY, Server, WALRELAY, cluster};
use crate::{Options, Workload, live};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "one-slot",
        title: "500,000 rows, one slot",
        run: |options, results| backlog(options, results, "postgres", 1, &[POSTGRES, WALRELAY]),
    },
    Workload {
        name: "many-slots",
        title: "500,000 rows, 20 slots",
        run: |options, results| backlog(options, results, "postgres", SLOTS, &ROUTES),
    },
    Workload {
        name: "other-db",
        title: "500,000 rows, 20 slots on another database",
        run: |options, results| backlog(options, results, "quiet", SLOTS, &ROUTES),
    },
    Workload {
        name: "live",
        title: "One slot following pgbench at 1,000 transactions a second",
        run: |options, results| live::follow(options, results, 1),
    },
    Workload {
        name: "live-two",
        title: "Two slots following the same",
        run: |options, results| live::follow(options, results, 2),
    },
    Workload {
        name: "live-other-db",
        title: "200,000 rows taken in live, 20 slots on another database",
        run: live::other_database,
    },
    Workload {
        name: "tenants",
        title: "pgbench on 20 databases, each with a slot",
        run: tenants,
    },
    Workload {
        name: "latency",
        title: "Commit to logical consumer at 1,000 commits a second",
        run: latency,
    },
    Workload {
        name: "polling",
        title: "A client that polls an idle slot ten times a second",
        run: crate::polling::run,
    },
    Workload {
        name: "ingest",
        title: "A relay taking in a backlog",
        run: ingest,
    },
];

const ROUTES: [&str; 3] = [POSTGRES, STANDBY, WALRELAY];
pub const SLOTS: usize = 20;
pub const LONG: Duration = Duration::from_secs(3600);
pub const ORDERS: &str = "CREATE TABLE orders (id bigserial PRIMARY KEY, account int, amount numeric(12, 2), note text, at timestamptz)";
const PUBLISH: &str = "CREATE PUBLICATION everything FOR ALL TABLES";

pub fn upstream() -> Server {
    let server = cluster(SLOTS + 10)
        .set("max_wal_size", "4GB")
        .set("wal_keep_size", "4GB")
        .start();
    server.exec("CREATE DATABASE quiet");
    server.db("quiet").exec(PUBLISH);
    server.exec(PUBLISH);
    server.exec(ORDERS);
    Server::Postgres(server)
}

pub fn insert_sql(rows: u64) -> String {
    format!(
        "INSERT INTO orders (account, amount, note, at) \
         SELECT i, i * 1.07, md5(i::text), clock_timestamp() FROM generate_series(1, {rows}) i"
    )
}

/// Inserts rows, a thousand a transaction, and returns the end of the WAL.
pub fn insert(upstream: &Endpoint, transactions: u64) -> Lsn {
    let mut conn = upstream.connect();
    (0..transactions).for_each(|_| conn.exec(&insert_sql(1000)));
    upstream.flush_lsn()
}

/// Where a side's consumers attach.
pub struct Route {
    side: &'static str,
    pub endpoint: Endpoint,
    /// The standby or relay between them and the upstream.
    pub between: Option<Server>,
}

impl Route {
    pub fn new(side: &'static str, upstream: &Endpoint) -> Route {
        let between = match side {
            STANDBY => Some(Server::Postgres(
                cluster(SLOTS + 10)
                    .set("hot_standby_feedback", "on")
                    .standby_of(upstream),
            )),
            WALRELAY => Some(Server::Walrelay(Walrelay::relay(upstream).start())),
            _ => None,
        };
        let endpoint = between.as_deref().unwrap_or(upstream).clone();
        Route {
            side,
            endpoint,
            between,
        }
    }

    /// A slot for each entry of `databases`.
    pub fn create_slots(&self, upstream: &Endpoint, databases: &[String]) {
        std::thread::scope(|scope| {
            let creating = scope.spawn(|| {
                for (index, database) in databases.iter().enumerate() {
                    consumers::create_slots(&self.endpoint.db(database), index..index + 1);
                }
            });
            // A standby cannot finish creating a slot until its primary logs a snapshot.
            while self.side == STANDBY && !creating.is_finished() {
                upstream.exec("SELECT pg_log_standby_snapshot()");
            }
        });
    }

    /// Starts each slot's consumer, writing to a file in `dir`.
    pub fn consume(
        &self,
        databases: &[String],
        dir: &Path,
        args: &[&str],
    ) -> Vec<(Process, PathBuf)> {
        let start = |(index, database): (usize, &String)| {
            let file = dir.join(consumers::slot(index));
            let mut command = consumers::command(&self.endpoint.db(database), index);
            (command.arg("-f").arg(&file).args(args).start(), file)
        };
        databases.iter().enumerate().map(start).collect()
    }

    /// Leaves the upstream with no slots and no senders.
    pub fn close(self, upstream: &Endpoint) {
        drop(self);
        upstream.wait_value(
            "SELECT count(*) FROM pg_replication_slots WHERE active",
            "0",
        );
        upstream.exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        upstream.exec("CHECKPOINT");
    }
}

/// The Commit messages in pg_recvlogical's output, where a newline follows each message.
pub fn commits_in(file: &Path) -> u64 {
    let output = std::fs::read(file).expect("read a consumer's output");
    let is_commit = |bytes: &&[u8]| {
        bytes.starts_with(b"\nC\0") && bytes[27] == b'\n' && bytes[3..6] == bytes[11..14]
    };
    output.windows(28).filter(is_commit).count() as u64
}

pub fn checksum(file: &Path) -> String {
    let line = Command::new("cksum").arg(file).ok();
    line.replace(&*file.to_string_lossy(), "")
}

/// Every side's slots exist before one load, so all consumers must get the very same bytes. A
/// standby or relay is down during the load, so that taking in the WAL counts against it.
fn backlog(
    options: &Options,
    results: &mut Results,
    database: &str,
    slots: usize,
    sides: &[&'static str],
) {
    let (databases, transactions) = (vec![database.to_owned(); slots], options.scaled(500));
    for _ in 0..options.runs {
        let mut upstream = upstream();
        let mut routes: Vec<_> = sides
            .iter()
            .filter(|side| options.runs_side(side))
            .map(|side| Route::new(side, &upstream))
            .collect();
        for route in &mut routes {
            route.create_slots(&upstream, &databases);
            route.between.iter_mut().for_each(Server::stop);
        }
        let end = insert(&upstream, transactions).to_string();
        let mut first_checksum = None;
        for mut route in routes {
            let dir = if options.scale > 1.0 {
                disk_dir()
            } else {
                scratch_dir()
            };
            let (started, before) = (Instant::now(), upstream.usage().cpu_seconds);
            route.between.iter_mut().for_each(Server::start);
            let mut outputs = route.consume(&databases, dir.path(), &["-E", &end]);
            for (consumer, _) in &mut outputs {
                consumer.wait_within(LONG).ok();
            }
            let between = route
                .between
                .as_mut()
                .map(Server::usage)
                .unwrap_or_default();
            let cpu = upstream.usage().cpu_seconds - before + between.cpu_seconds;
            results.record(route.side, "seconds of server CPU", cpu);
            results.record(
                route.side,
                "seconds until delivered",
                started.elapsed().as_secs_f64(),
            );
            if route.side == WALRELAY {
                results.record(
                    WALRELAY,
                    "MiB of memory at most",
                    between.peak_bytes / (1 << 20) as f64,
                );
            }
            let commits = if database == "quiet" { 0 } else { transactions };
            assert_eq!(commits_in(&outputs[0].1), commits);
            for (_, file) in &outputs {
                let checksum = checksum(file);
                let expected = first_checksum.get_or_insert_with(|| checksum.clone());
                assert_eq!(checksum, *expected, "{} delivered other data", route.side);
            }
        }
    }
}

fn tenants(options: &Options, results: &mut Results) {
    const NO_SLOTS: &str = "PostgreSQL 18 without slots";
    let upstream = upstream();
    let databases: Vec<_> = (0..SLOTS).map(|index| format!("tenant_{index}")).collect();
    upstream
        .db("quiet")
        .command(Pg::V18, "pgbench")
        .args(["-i", "-q"])
        .ok();
    for database in &databases {
        upstream.exec(&format!(
            "CREATE DATABASE {database} TEMPLATE quiet STRATEGY file_copy"
        ));
    }
    for _ in 0..options.runs {
        let sides = [POSTGRES, STANDBY, WALRELAY, NO_SLOTS].into_iter();
        for side in sides.filter(|side| options.runs_side(side)) {
            let (route, dir) = (Route::new(side, &upstream), scratch_dir());
            let consumed = if side == NO_SLOTS {
                &[]
            } else {
                &databases[..]
            };
            route.create_slots(&upstream, consumed);
            let outputs = route.consume(consumed, dir.path(), &[]);
            consumers::wait_for_senders(&route.endpoint, consumed.len());
            // Each side begins just after a checkpoint, and so logs as many full pages.
            upstream.exec("CHECKPOINT");
            let args = ["-Mprepared", &format!("-T{}", options.seconds)];
            let loads: Vec<_> = databases
                .iter()
                .map(|name| Pgbench::tpc_b(Pg::V18, &upstream.db(name), &args))
                .collect();
            let done: Vec<_> = loads.into_iter().map(Pgbench::finish).collect();
            let finished = Instant::now();
            results.record(
                side,
                "transactions a second",
                done.iter().map(|(_, rate)| rate).sum(),
            );
            for ((_, file), (transactions, _)) in outputs.iter().zip(done) {
                wait_eq(transactions, || commits_in(file));
            }
            if side != NO_SLOTS {
                results.record(
                    side,
                    "seconds more until delivered",
                    finished.elapsed().as_secs_f64(),
                );
            }
            drop(outputs);
            route.close(&upstream);
        }
    }
}

fn record_percentiles(results: &mut Results, side: &'static str, mut seconds: Vec<f64>) {
    seconds.sort_by(f64::total_cmp);
    for (figure, percent) in [("ms, 99th percentile", 99), ("ms, median", 50)] {
        results.record(side, figure, seconds[seconds.len() * percent / 100] * 1e3);
    }
}

/// How long ago a pgoutput Commit message says its transaction committed.
fn age(mut message: &[u8]) -> Option<f64> {
    const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);
    message = message.strip_prefix(b"C")?.get(17..)?;
    let committed =
        SystemTime::UNIX_EPOCH + POSTGRES_EPOCH + Duration::from_micros(message.get_u64());
    Some(committed.elapsed().unwrap_or_default().as_secs_f64())
}

fn latency(options: &Options, results: &mut Results) {
    let upstream = upstream();
    let each = 250 * options.seconds;
    for _ in 0..options.runs {
        for side in [POSTGRES, WALRELAY] {
            let route = Route::new(side, &upstream);
            consumers::create_slots(&route.endpoint, 0..1);
            let mut consumer = route.endpoint.logical();
            let slot = consumers::slot(0);
            consumer.start_stream(&format!(
                "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names 'everything')"
            ));
            consumers::wait_for_senders(&route.endpoint, 1);
            let args = ["-Mprepared", "-c4", "-R1000", &format!("-t{each}")];
            let load = Pgbench::start(Pg::V18, &upstream, &insert_sql(1), &args);
            let ages = std::iter::repeat_with(|| age(&consumer.next_data().1)).flatten();
            record_percentiles(results, side, ages.take(4 * each as usize).collect());
            assert_eq!(load.finish().0, 4 * each);
            drop(consumer);
            route.close(&upstream);
        }
        record_percentiles(results, DISK, machine::fdatasync_seconds());
    }
}

/// A relay whose sender on the upstream can be paused, so that a backlog builds up.
pub struct Ingester {
    pub side: &'static str,
    pub relay: Walrelay,
    sender: Pid,
    idle: Idle,
}

impl Ingester {
    fn new(side: &'static str, upstream: &Endpoint, slots: usize, senders: usize) -> Ingester {
        let name = format!("relay_{slots}_{senders}");
        let mut ingester = Ingester::of(side, upstream, &name, Walrelay::relay(upstream));
        ingester.idle.grow_to(&ingester.relay, senders);
        consumers::create_slots(&ingester.relay.db("quiet"), senders..slots);
        ingester
    }

    /// `name` is that of its slot upstream.
    pub fn of(
        side: &'static str,
        upstream: &Endpoint,
        name: &str,
        relay: WalrelayBuilder,
    ) -> Ingester {
        let relay = relay.set("primary_slot_name", name);
        let (relay, idle) = (
            relay.set("wal_receiver_timeout", "0").start(),
            Idle::default(),
        );
        let sender = wait_for("the relay streams", || {
            let holder =
                format!("SELECT active_pid FROM pg_replication_slots WHERE slot_name = '{name}'");
            Pid::from_raw(upstream.value(&holder).parse().ok()?)
        });
        Ingester {
            side,
            relay,
            sender,
            idle,
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.sender, signal).expect("signal the sender");
    }

    fn reach(&self, end: Lsn) {
        let (mut probe, started) = (self.relay.physical(), Instant::now());
        while probe.flush_lsn() < end {
            assert!(started.elapsed() < LONG, "the relay does not catch up");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn ingest(options: &Options, results: &mut Results) {
    let upstream = upstream();
    let relays = [
        Ingester::new("walrelay, no slots", &upstream, 0, 0),
        Ingester::new("walrelay, a slot and no senders", &upstream, 1, 0),
        Ingester::new("walrelay, 1,000 idle senders", &upstream, 1000, 1000),
    ];
    take_turns(options, results, &upstream, relays, |_, _, _| ());
}

/// The relays take in the same WAL in turn, and the first turn goes round. `finish` ends each turn,
/// and is told when that began.
pub fn take_turns(
    options: &Options,
    results: &mut Results,
    upstream: &Endpoint,
    mut relays: [Ingester; 3],
    mut finish: impl FnMut(&mut Results, &mut Ingester, Instant),
) {
    upstream.exec("ALTER SYSTEM SET wal_sender_timeout = 0");
    upstream.exec("SELECT pg_reload_conf()");
    for _ in 0..options.runs {
        upstream.exec("TRUNCATE orders");
        let start = upstream.flush_lsn();
        for ingester in &relays {
            ingester.reach(start);
            ingester.signal(Signal::STOP);
        }
        let end = insert(upstream, options.scaled(2500));
        upstream.exec("CHECKPOINT");
        for ingester in &mut relays {
            // What others have left to write, such as a store that does not sync, is not its cost.
            rustix::fs::sync();
            let (from, started) = (ingester.relay.flush_lsn(), Instant::now());
            ingester.signal(Signal::CONT);
            ingester.reach(end);
            let (bytes, seconds) = ((end.0 - from.0) as f64, started.elapsed().as_secs_f64());
            results.record(ingester.side, "MB a second", bytes / 1e6 / seconds);
            results.same_work(ingester.side, "WAL bytes", bytes);
            ingester.idle.assert_connected();
            // It leaves nothing to do in the next one's turn.
            ingester.relay.exec("CHECKPOINT");
            finish(results, ingester, started);
        }
        relays.rotate_left(1);
    }
}
