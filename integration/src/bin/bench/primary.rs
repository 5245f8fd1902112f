//! A primary beside PostgreSQL, both logging messages.

use std::process::Command;
use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::consumers::{self, Idle};
use crate::machine::{self, DISK};
use crate::results::Results;
use crate::server::{POSTGRES, Server, WALRELAY};
use crate::{Options, Workload};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "sync",
        title: "Synchronous commit: 64 clients, two pg_receivewal",
        run: synchronous,
    },
    Workload {
        name: "durable",
        title: "Durable commit: one client",
        run: durable,
    },
    Workload {
        name: "async",
        title: "Asynchronous commit: 16 clients",
        run: asynchronous,
    },
    Workload {
        name: "bulk",
        title: "1,000 messages a statement: 16 clients",
        run: bulk,
    },
    Workload {
        name: "quiet",
        title: "8 committers beside logical senders on a quiet database",
        run: quiet,
    },
    Workload {
        name: "catch-up",
        title: "8 pg_receivewal catching up on 280 MB",
        run: catch_up,
    },
    Workload {
        name: "memory",
        title: "Idle senders",
        run: memory,
    },
    Workload {
        name: "statistics",
        title: "Busy senders, by profile",
        run: statistics,
    },
];

const SIDES: [&str; 2] = [POSTGRES, WALRELAY];
const COMMIT: &str = "SELECT pg_logical_emit_message(true, 'test', repeat('0', 1));";
const BULK: &str = "SELECT pg_logical_emit_message(false, 'c', 'a') FROM generate_series(1, 1000);";
const WAKEUPS: &str = "walrelay_wal_writer_wakeups_total";

/// What one timed pgbench run did.
struct Load {
    per_second: f64,
    cpu_micros_each: f64,
    wal_bytes_each: f64,
}

fn load(server: &mut Server, script: &str, clients: u32, seconds: u64) -> Load {
    let (mut conn, pid) = (server.connect(), server.pid());
    let mut sample = || {
        let cpu = Usage::of(pid).cpu_seconds;
        (cpu, conn.lsn("SELECT pg_current_wal_insert_lsn()").0 as f64)
    };
    let (_, start) = sample();
    let args = [
        "-Mprepared",
        &format!("-c{clients}"),
        &format!("-j{}", clients.min(2)),
        &format!("-T{seconds}"),
    ];
    let pgbench = Pgbench::start(Pg::V18, server, script, &args);
    // CPU is taken while the load runs, since connecting and leaving cost PostgreSQL much of it.
    let (first_cpu, first_position) = wait_for("the load", || {
        Some(sample()).filter(|(_, at)| *at > start + 8192.0)
    });
    std::thread::sleep(Duration::from_secs(seconds).mul_f64(0.8));
    let (last_cpu, last_position) = sample();
    let (done, per_second) = pgbench.finish();
    let wal_bytes_each = (sample().1 - start) / done as f64;
    let sampled = (last_position - first_position) / wal_bytes_each;
    let load = Load {
        per_second,
        cpu_micros_each: (last_cpu - first_cpu) * 1e6 / sampled,
        wal_bytes_each,
    };
    // Leaves nothing to write during the other side's turn, and lets segments be recycled.
    server.exec("CHECKPOINT");
    load
}

fn record_commits(results: &mut Results, side: &'static str, load: &Load) {
    results.record(side, "commits a second", load.per_second);
    results.record(side, "µs of server CPU a commit", load.cpu_micros_each);
    results.same_work(side, "WAL bytes a commit", load.wal_bytes_each);
}

/// Warms each server up, then has them take turns at `trial`.
fn alternate(
    options: &Options,
    servers: &mut [(&'static str, Server)],
    (script, clients): (&str, u32),
    mut trial: impl FnMut(&'static str, &mut Server, &dyn Fn(&mut Server) -> Load),
) {
    for (_, server) in servers.iter_mut() {
        load(server, script, clients, options.seconds.div_ceil(2));
    }
    for _ in 0..options.runs {
        for (side, server) in servers.iter_mut() {
            trial(side, server, &|server| {
                load(server, script, clients, options.seconds)
            });
        }
    }
}

fn primaries(settings: &[(&str, &str)]) -> [(&'static str, Server); 2] {
    SIDES.map(|side| (side, Server::primary(side, 10, settings)))
}

fn synchronous(options: &Options, results: &mut Results) {
    let mut servers = primaries(&[("synchronous_standby_names", "1 (b, c)")]);
    let mut standbys = Vec::new();
    for (_, server) in &servers {
        for name in ["b", "c"] {
            standbys.push(ReceiveWal::start_in(
                disk_dir(),
                Pg::V18,
                server,
                name,
                &["--synchronous"],
            ));
        }
    }
    alternate(options, &mut servers, (COMMIT, 64), |side, server, load| {
        record_commits(results, side, &load(server));
        let end = server.flush_lsn();
        let caught_up = format!(
            "SELECT sync_state FROM pg_stat_replication WHERE flush_lsn >= '{end}' ORDER BY 1"
        );
        server.wait_value(&caught_up, "potential\nsync");
    });
}

fn durable(options: &Options, results: &mut Results) {
    alternate(
        options,
        &mut primaries(&[]),
        (COMMIT, 1),
        |side, server, load| {
            record_commits(results, side, &load(server));
        },
    );
}

fn wakeups_per_second(server: &mut Server, during: impl FnOnce(&mut Server)) -> Option<f64> {
    let (before, started) = (server.metric(WAKEUPS), Instant::now());
    during(server);
    Some((server.metric(WAKEUPS)? - before?) / started.elapsed().as_secs_f64())
}

fn asynchronous(options: &Options, results: &mut Results) {
    let mut servers = primaries(&[("synchronous_commit", "off")]);
    alternate(options, &mut servers, (COMMIT, 16), |side, server, load| {
        let busy = wakeups_per_second(server, |server| {
            record_commits(results, side, &load(server))
        });
        let rest = |_: &mut Server| std::thread::sleep(Duration::from_secs(1));
        if let Some(busy) = busy {
            // The last commits have set a timer.
            rest(server);
            let idle = wakeups_per_second(server, rest).expect("a count of wake-ups");
            results.record(side, "writer wake-ups a second", busy);
            results.record(side, "writer wake-ups a second when idle", idle);
        }
    });
}

fn bulk(options: &Options, results: &mut Results) {
    let sides = [
        (POSTGRES, "10"),
        ("walrelay, max_wal_senders 10", "10"),
        ("walrelay, max_wal_senders 10,000", "10000"),
    ];
    let mut servers = sides.map(|(side, senders)| {
        (
            side,
            Server::primary(side, 10, &[("max_wal_senders", senders)]),
        )
    });
    alternate(options, &mut servers, (BULK, 16), |side, server, load| {
        let load = load(server);
        results.record(side, "messages a second", load.per_second * 1000.0);
        results.record(
            side,
            "MB written a second",
            load.per_second * load.wal_bytes_each / 1e6,
        );
        results.same_work(side, "WAL bytes a statement", load.wal_bytes_each);
    });
    for _ in 0..options.runs {
        results.record(
            DISK,
            "MB written a second",
            machine::disk_megabytes_per_second(),
        );
    }
}

fn with_quiet_database(side: &str, senders: usize) -> Server {
    let server = Server::primary(side, senders, &[]);
    server.exec("CREATE DATABASE quiet");
    server
}

fn quiet(options: &Options, results: &mut Results) {
    for _ in 0..options.runs {
        for (side, counts) in [(POSTGRES, &[20, 100][..]), (WALRELAY, &[20, 100, 1000])] {
            let mut server = with_quiet_database(side, 100);
            load(&mut server, COMMIT, 8, 1);
            let alone = load(&mut server, COMMIT, 8, options.seconds);
            results.record(side, "commits a second with no senders", alone.per_second);
            let mut idle = Idle::default();
            for &count in counts {
                idle.grow_to(&server, count);
                let beside = load(&mut server, COMMIT, 8, options.seconds);
                idle.assert_connected();
                let kept = 100.0 * beside.per_second / alone.per_second;
                results.record(side, &format!("% kept with {count} senders"), kept);
                results.same_work(side, "WAL bytes a commit", beside.wal_bytes_each);
            }
        }
    }
    results.feature("% kept with 100 senders");
}

/// Whole segments of 1 kB messages that a server keeps.
struct Stored {
    first: String,
    last: String,
    /// A position in the segment after the last.
    beyond: Lsn,
    messages: u64,
}

impl Stored {
    fn write(server: &Endpoint, messages: u64) -> Stored {
        let mut conn = server.connect();
        conn.exec("SELECT pg_create_physical_replication_slot('keep', true)");
        let mut emit = |count: u64| {
            conn.exec("SELECT pg_switch_wal()");
            let sql = format!(
                "SELECT pg_logical_emit_message(true, 'p', repeat('x', 940)) FROM generate_series(1, {count})"
            );
            let positions = conn.rows(&sql);
            (
                positions[0].clone(),
                conn.lsn("SELECT pg_current_wal_flush_lsn()"),
            )
        };
        let ((start, end), (_, beyond)) = (emit(messages), emit(1));
        conn.exec("CHECKPOINT");
        let mut segment = |lsn: String| conn.value(&format!("SELECT pg_walfile_name('{lsn}')"));
        Stored {
            first: segment(start),
            last: segment(end.to_string()),
            beyond,
            messages,
        }
    }

    /// Has eight pg_receivewal fetch it at once, and returns the first one's directory.
    fn fetch(&self, server: &Endpoint) -> tempfile::TempDir {
        let end = Lsn(self.beyond.0 - 1).to_string();
        let mut receivers = [(); 8].map(|()| {
            let dir = scratch_dir();
            // pg_receivewal starts where its own files end.
            std::fs::write(dir.path().join(format!("{}.partial", self.first)), "")
                .expect("create a file");
            let mut command = server.command(Pg::V18, "pg_receivewal");
            (
                command
                    .args(["--no-loop", "--no-sync", "-E", &end, "-D"])
                    .arg(dir.path())
                    .start(),
                dir,
            )
        });
        for (process, dir) in &mut receivers {
            process.wait().ok();
            assert!(
                dir.path().join(&self.last).exists(),
                "a receiver stopped early"
            );
        }
        let [(_, first), ..] = receivers;
        first
    }

    fn assert_all_in(&self, dir: &std::path::Path) {
        let statistics = Pg::V18
            .command("pg_waldump")
            .arg("-zp")
            .arg(dir)
            .args([&self.first, &self.last])
            .ok();
        let found = statistics.lines().find_map(|line| {
            line.strip_prefix("LogicalMessage")?
                .split_whitespace()
                .next()
        });
        assert_eq!(found, Some(&*self.messages.to_string()), "messages fetched");
    }
}

fn catch_up(options: &Options, results: &mut Results) {
    let mut servers = primaries(&[]).map(|(side, server)| {
        let stored = Stored::write(&server, options.scaled(280_000));
        (side, server, stored)
    });
    for _ in 0..options.runs {
        for (side, server, stored) in &mut servers {
            let cpu = server.usage().cpu_seconds;
            let fetched = stored.fetch(server);
            results.record(
                side,
                "seconds of server CPU",
                server.usage().cpu_seconds - cpu,
            );
            stored.assert_all_in(fetched.path());
        }
    }
}

fn memory(options: &Options, results: &mut Results) {
    const SENDERS: usize = 200;
    for _ in 0..options.runs {
        for side in SIDES {
            let mut server = with_quiet_database(side, 2 * SENDERS + 2);
            let mut idle = Idle::default();
            // The first sender pays for what all share.
            idle.grow_to(&server, 1);
            let pid = server.pid();
            let mut before = Usage::memory_bytes(pid);
            let mut record = |figure| {
                let now = Usage::memory_bytes(pid);
                results.record(
                    side,
                    figure,
                    (now - std::mem::replace(&mut before, now)) / 1024.0 / SENDERS as f64,
                );
            };
            idle.grow_to(&server, 1 + SENDERS);
            record("KiB a logical sender");
            let start = format!("START_REPLICATION {}", server.flush_lsn());
            let _physical = [(); SENDERS].map(|()| {
                let mut conn = server.physical();
                conn.start_stream(&start);
                conn
            });
            consumers::wait_for_senders(&server, 1 + 2 * SENDERS);
            record("KiB a physical sender");
        }
    }
}

/// The share of a process's samples that fall in statistics code or in reading the clock.
fn profile(pid: u32, during: impl FnOnce()) -> f64 {
    let dir = scratch_dir();
    let data = dir.path().join("perf.data");
    let mut record = Command::new("perf");
    let mut perf = record
        .args([
            "record",
            "-e",
            "cpu-clock",
            "-F",
            "9999",
            "-p",
            &pid.to_string(),
            "-o",
        ])
        .arg(&data)
        .args(["--", "sh", "-c", "echo recording; exec sleep 3600"])
        .start();
    perf.wait_for_output("recording");
    during();
    perf.stop(Signal::INT);
    let samples = Command::new("perf")
        .args(["script", "-F", "ip,sym,dso", "-i"])
        .arg(&data)
        .ok();
    let counted = [
        "walrelay::stats",
        "walrelay..stats",
        "clock_gettime",
        "Timespec",
        "[vdso]",
    ];
    let in_statistics = samples
        .lines()
        .filter(|sample| counted.iter().any(|name| sample.contains(name)));
    assert!(samples.contains("walrelay::"), "the profile has no symbols");
    100.0 * in_statistics.count() as f64 / samples.lines().count() as f64
}

fn statistics(options: &Options, results: &mut Results) {
    assert!(
        Command::new("perf").arg("version").output().is_ok(),
        "this workload needs perf: run integration/install perf"
    );
    let mut server = Server::primary(WALRELAY, 0, &[]);
    let (runs, pid) = (options.runs as usize, server.pid());
    consumers::create_slots(&server, 0..8 * runs);
    let stored = Stored::write(&server, options.scaled(140_000));
    let args = [
        "-o",
        "messages=true",
        "--file=/dev/null",
        "-E",
        &stored.beyond.to_string(),
    ];
    for run in 0..runs {
        let physical = profile(pid, || drop(stored.fetch(&server)));
        results.record(
            WALRELAY,
            "% of physical senders' CPU in statistics",
            physical,
        );
        let logical = profile(pid, || {
            let start = |index| {
                consumers::command(&server, 8 * run + index)
                    .args(args)
                    .start()
            };
            for mut consumer in std::array::from_fn::<_, 8, _>(start) {
                consumer.wait().ok();
            }
        });
        results.record(WALRELAY, "% of logical senders' CPU in statistics", logical);
    }
}
