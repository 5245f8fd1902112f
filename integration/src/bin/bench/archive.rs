//! What an archive costs a relay's ingest, and how fast consumers read from it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::relay::{Ingester, LONG, checksum, commits_in, insert, take_turns, upstream};
use crate::results::Results;
use crate::{Options, Workload, consumers};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "archive-ingest",
        title: "A relay taking in a backlog, with and without an archive",
        run: ingest,
    },
    Workload {
        name: "archive-read",
        title: "Consumers catching up on 2,500,000 rows",
        run: read,
    },
];

const FROM_DISK: &str = "walrelay, from the disk";
const FROM_STORE: &str = "walrelay, from the store";
/// Less WAL than this waits for `archive_timeout`.
const BATCH_BYTES: f64 = (64 << 20) as f64;

/// Waits until each of the relay's metrics, if it has it, is at most its limit.
fn settle(relay: &Walrelay, limits: &[(&str, f64)]) {
    let started = Instant::now();
    let is_settled =
        |all: Metrics| (limits.iter()).all(|(name, most)| all.get(name, &[]) <= Some(*most));
    while !is_settled(relay.metrics()) {
        assert!(started.elapsed() < LONG, "{limits:?} are not reached");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn ingest(options: &Options, results: &mut Results) {
    let (upstream, bucket) = (upstream(), Bucket::start());
    let relay = || Walrelay::relay(&upstream);
    let archived = |prefix| bucket.archive(prefix).of(relay());
    let prompt = archived("prompt").set("archive_timeout", "1s");
    let relays = [
        ("walrelay, no archive", "plain", relay()),
        ("walrelay, an archive", "usual", archived("usual")),
        ("walrelay, archive_timeout 1s", "prompt", prompt),
    ];
    let relays = relays.map(|(side, name, relay)| Ingester::of(side, &upstream, name, relay));
    (relays.iter()).for_each(|ingester| consumers::create_slots(&ingester.relay, 0..1));
    let mut used = HashMap::new();
    let finish = |results: &mut Results, ingester: &mut Ingester, started: Instant| {
        let Ingester { side, relay, .. } = ingester;
        let limits = [
            ("walrelay_decoder_lag_bytes", 0.0),
            ("walrelay_archive_lag_bytes", BATCH_BYTES),
        ];
        settle(relay, &limits);
        let seconds = started.elapsed().as_secs_f64();
        results.record(side, "seconds until decoded and archived", seconds);
        let cpu = Usage::of(relay.process().pid()).cpu_seconds;
        let before = used.insert(*side, cpu).unwrap_or_default();
        results.record(side, "seconds of the relay's CPU", cpu - before);
    };
    take_turns(options, results, &upstream, relays, finish);
}

/// Has pg_receivewal store the segments from `start` to `end`, and returns its MB a second.
fn receive_wal(relay: &Endpoint, upstream: &Endpoint, start: Lsn, end: Lsn) -> f64 {
    let segment = |lsn| upstream.value(&format!("SELECT pg_walfile_name('{lsn}')"));
    let (dir, last) = (disk_dir(), format!("{}.partial", segment(end)));
    // pg_receivewal starts where its own files end.
    std::fs::write(dir.path().join(segment(start) + ".partial"), "").expect("create a file");
    let (mut command, started) = (relay.command(Pg::V18, "pg_receivewal"), Instant::now());
    command.args(["--no-loop", "-E", &end.to_string(), "-D"]);
    command.arg(dir.path()).start().wait_within(LONG).ok();
    let seconds = started.elapsed().as_secs_f64();
    assert!(
        dir.path().join(last).exists(),
        "pg_receivewal stopped early"
    );
    (end.0 - start.0) as f64 / 1e6 / seconds
}

fn read(options: &Options, results: &mut Results) {
    let transactions = options.scaled(2500);
    for _ in 0..options.runs {
        let (upstream, bucket) = (upstream(), Bucket::start());
        let archive = bucket.archive("read");
        let archived = (archive.of(Walrelay::relay(&upstream)))
            .set("max_wal_size", "2MB")
            .set("archive_timeout", "1s");
        let mut relays = [
            (FROM_DISK, Walrelay::relay(&upstream).start()),
            (FROM_STORE, archived.start()),
        ];
        for (_, relay) in &relays {
            consumers::create_slots(relay, 0..1);
            relay.exec("SELECT pg_create_physical_replication_slot('physical', true)");
        }
        let start = upstream.flush_lsn();
        let end = insert(&upstream, transactions);
        upstream.exec("CHECKPOINT");
        for (side, relay) in &mut relays {
            catch_up(relay, &upstream);
            settle(relay, &[("walrelay_decoder_lag_bytes", 0.0)]);
            // Nothing is then in its memory.
            relay.restart();
            if *side == FROM_STORE {
                relay.wait_archived();
            }
        }
        let mut expected = None;
        for (side, relay) in &relays {
            let metric = |name| relay.metrics().get(name, &[]).unwrap_or_default();
            let fetched = || {
                // The count is published after each attempt to archive.
                if *side == FROM_STORE {
                    relay.wait_archived();
                }
                metric("walrelay_archive_fetched_bytes_total")
            };
            let (dir, changes) = (disk_dir(), metric("walrelay_changelog_retained_bytes"));
            let (file, started) = (dir.path().join("output"), Instant::now());
            let mut consumer = consumers::command(relay, 0);
            consumer.args(["-E", &end.to_string(), "-f"]).arg(&file);
            consumer.start().wait_within(LONG).ok();
            let rows = 1000.0 * transactions as f64 / started.elapsed().as_secs_f64();
            results.record(side, "rows a second to a logical slot", rows);
            assert_eq!(commits_in(&file), transactions);

            let (mut stream, for_rows, started) = (relay.physical(), fetched(), Instant::now());
            stream.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
            let mut wal = stream.read_wal(start, end);
            let (seconds, bytes) = (started.elapsed().as_secs_f64(), end.0 - start.0);
            results.record(side, "MB of WAL a second", bytes as f64 / 1e6 / seconds);
            let (for_wal, is_local) = (fetched() - for_rows, *side == FROM_DISK);
            assert!(
                is_local || (for_rows > changes / 2.0 && for_wal > bytes as f64 / 2.0),
                "most of the backlog was still on the disk: raise --scale"
            );
            wal.truncate(bytes as usize);
            let output = (checksum(&file), wal);
            assert!(expected.take().is_none_or(|first| first == output));
            expected = Some(output);

            let (fetched_before, rate) = (fetched(), receive_wal(relay, &upstream, start, end));
            results.record(side, "MB a second to pg_receivewal", rate);
            assert!(is_local || fetched() - fetched_before > bytes as f64 / 2.0);
        }
        relays[1].1.kill();
        let (dir, started) = (disk_dir(), Instant::now());
        let mut restore = archive.command("restore");
        restore.arg("--data-dir").arg(dir.path()).ok();
        let seconds = started.elapsed().as_secs_f64();
        results.record(FROM_STORE, "seconds to restore", seconds);
    }
}
