//! Consumers miss nothing across `kill -9`, and damage is named.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::{PLAIN, column, content, create, emit, pending, start};

/// What a consumer has of transactions that each hold their number `PARTS` times.
#[derive(Default)]
struct Received {
    order: Vec<u64>,
    seen: BTreeSet<u64>,
}

const PARTS: usize = 3;

impl Received {
    /// Reads and acknowledges until `enough` says so, given how many transactions came and the
    /// last keepalive's position.
    fn consume(
        &mut self,
        conn: &mut Conn,
        number: fn(&[u8]) -> u64,
        enough: impl Fn(usize, Lsn) -> bool,
    ) {
        let (mut parts, mut count, mut reached, mut resumed) = (Vec::new(), 0, Lsn(0), None);
        while !enough(count, reached) {
            match conn.event() {
                Event::Data { bytes, .. } if bytes == "BEGIN" => assert!(parts.is_empty()),
                Event::Data { bytes, start, .. } if bytes == "COMMIT" => {
                    assert_eq!(parts, [parts[0]; PARTS], "a transaction is not whole");
                    // What is sent again comes in the order that it had.
                    let known = || self.order.iter().position(|&known| known == parts[0]);
                    let index = resumed.or_else(known).unwrap_or(self.order.len());
                    if self.seen.insert(parts[0]) {
                        self.order.push(parts[0]);
                        count += 1;
                    }
                    assert_eq!(self.order[index], parts[0]);
                    resumed = Some(index + 1);
                    parts.clear();
                    conn.acknowledge(start);
                }
                Event::Data { bytes, .. } => parts.push(number(&bytes)),
                Event::Keepalive { end, .. } => {
                    reached = end;
                    conn.acknowledge(end);
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

/// A checkpoint syncs a file for each transaction that spilled. On a slow disk, writers without a
/// bound would add more during one checkpoint than it had to sync.
const MAX_WRITES: usize = 2000;

/// Commits numbered transactions until `done` or an error, and returns those that were answered.
/// `part` makes a statement from a number and a size. Zero is the number of what is rolled back.
fn write(
    to: &Endpoint,
    numbers: &AtomicU64,
    done: &AtomicBool,
    part: fn(u64, u64) -> String,
) -> Vec<u64> {
    let mut answered = Vec::new();
    let Ok(mut conn) = Conn::open(to, &[]) else {
        return answered;
    };
    while !done.load(Ordering::Relaxed) && answered.len() < MAX_WRITES {
        let number = numbers.fetch_add(1, Ordering::Relaxed);
        let (kept, undone) = (
            part(number, if number.is_multiple_of(9) { 40_000 } else { 10 }),
            part(0, 10),
        );
        let steps = [
            format!("BEGIN; {kept}"),
            format!("SAVEPOINT s; {undone}; ROLLBACK TO s; {kept}"),
            format!("{kept}; COMMIT"),
        ];
        let failed = |reply: Reply| reply.error.is_some() || !reply.shape.ends_with('Z');
        if steps.iter().any(|sql| failed(conn.query(sql))) {
            break;
        }
        answered.push(number);
    }
    answered
}

fn rounds() -> u64 {
    env_or("WALRELAY_TEST_KILLS", 4)
}

fn verify(server: &mut Walrelay) {
    server.stop();
    Walrelay::command()
        .arg("verify")
        .arg(server.data_dir())
        .ok();
}

#[test]
fn a_primary_is_killed_under_load() {
    let mut server = Walrelay::primary()
        .set("logical_decoding_work_mem", "64kB")
        .start();
    create(&server, "s", "test_decoding");
    let part = |number, size| emit(&format!("'{number} ' || repeat('x', {size})"));
    let number = |line: &[u8]| {
        content(line)
            .unwrap()
            .split_once(' ')
            .unwrap()
            .0
            .parse()
            .unwrap()
    };
    let (numbers, never) = (AtomicU64::new(1), AtomicBool::new(false));
    let (mut received, mut answered) = (Received::default(), Vec::new());
    for round in 0..rounds() {
        let endpoint = server.clone();
        thread::scope(|scope| {
            let writers =
                [(); 3].map(|()| scope.spawn(|| write(&endpoint, &numbers, &never, part)));
            let mut conn = start(&endpoint, "s", PLAIN);
            received.consume(&mut conn, number, |count, _| {
                count >= 20 + fastrand::usize(..40)
            });
            if round % 2 == 1 {
                endpoint.exec("CHECKPOINT");
            }
            server.kill();
            answered.extend(
                writers
                    .into_iter()
                    .flat_map(|writer| writer.join().unwrap()),
            );
        });
        server.start();
    }
    let end = server.flush_lsn();
    received.consume(&mut start(&server, "s", PLAIN), number, |_, reached| {
        reached >= end
    });
    assert!(answered.iter().all(|number| received.seen.contains(number)));
    verify(&mut server);
}

#[test]
fn a_relay_is_killed_under_load() {
    let Rig {
        mut relay,
        upstream,
    } = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    upstream.exec("CREATE TABLE t (n bigint, v text STORAGE EXTERNAL)");
    create(&relay, "s", "test_decoding");
    let part =
        |number, size| format!("INSERT INTO t (n, v) VALUES ({number}, repeat('x', {size}))");
    let number = |line: &[u8]| {
        let line = String::from_utf8_lossy(line);
        assert!(line.contains("xxxxxxxxxx'"), "{line}");
        line.split([':', ' ']).nth(6).unwrap().parse().unwrap()
    };
    let (numbers, mut received) = (AtomicU64::new(1), Received::default());
    for round in 0..rounds() {
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| write(&upstream, &numbers, &done, part));
            }
            let _stop = Stop(&done);
            upstream.exec(&format!(
                "ALTER TABLE t ADD c{round} int DEFAULT {round}; CHECKPOINT"
            ));
            let mut conn = start(&relay, "s", PLAIN);
            received.consume(&mut conn, number, |count, _| {
                count >= 20 + fastrand::usize(..40)
            });
            if round % 2 == 1 {
                relay.db("walrelay").exec("CHECKPOINT");
            }
            relay.kill();
        });
        relay.start();
    }
    let end = upstream.flush_lsn();
    received.consume(&mut start(&relay, "s", PLAIN), number, |_, reached| {
        reached >= end
    });
    let committed = upstream.rows("SELECT DISTINCT n FROM t ORDER BY n");
    assert_eq!(
        received.seen.iter().map(u64::to_string).collect::<Vec<_>>(),
        committed
    );
    verify(&mut relay);
}

/// Ends the writers, also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_damaged_change_log_stops_only_the_slots_that_need_it() {
    let mut server = Walrelay::primary().start();
    create(&server, "behind", "test_decoding");
    server.exec(&emit("'intact'"));
    // Damage takes a whole block, and a checkpoint ends one.
    assert_eq!(pending(&server, "behind"), ["intact"]);
    server.exec("CHECKPOINT");
    server.exec(&emit("'to be damaged'"));
    create(&server, "ahead", "test_decoding");
    server.stop();
    let logs = fs::read_dir(server.data_dir().join("logical"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut files = logs.filter_map(|dir| fs::read_dir(dir).ok()).flatten();
    let file = files.next().unwrap().unwrap();
    let mut bytes = fs::read(file.path()).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file.path(), bytes).unwrap();
    let name = file.file_name().into_string().unwrap();
    let verified = Walrelay::command()
        .arg("verify")
        .arg(server.data_dir())
        .start()
        .wait();
    assert!(
        !verified.status.success() && verified.stdout.contains(&name),
        "{verified:?}"
    );

    server.start();
    server.exec(&emit("'later'"));
    assert_eq!(pending(&server, "ahead"), ["later"]);
    let (mut conn, mut contents) = (start(&server, "behind", PLAIN), Vec::new());
    loop {
        match conn.event() {
            Event::Data { bytes, .. } => contents.extend(content(&bytes)),
            Event::Error(error) => break error.is("XX001", &name),
            event => assert!(matches!(event, Event::Keepalive { .. }), "{event:?}"),
        }
    }
    assert_eq!(contents, ["intact"]);
    server.wait_value(&column("active", "behind"), "f");
    let stopped = [("slot", "behind")];
    assert_eq!(
        server.metrics().get("walrelay_slot_stopped", &stopped),
        Some(1.0)
    );
}

#[test]
fn a_stream_goes_on_after_the_decoder_has_met_a_disk_error() {
    let server = Walrelay::primary()
        .set("logical_decoding_work_mem", "64kB")
        .start();
    create(&server, "s", "test_decoding");
    let mut conn = start(&server, "s", PLAIN);
    let mut exchange = |content: &str| {
        server.exec(&emit(content));
        conn.read_logical(server.flush_lsn()).len()
    };
    assert_eq!(exchange("'before'"), 3);
    fs::remove_dir(server.data_dir().join("logical/spill")).unwrap();
    assert_eq!(exchange("repeat('x', 100000)"), 3);
    assert!(server.log().contains("logical decoding failed"));
    assert_eq!(exchange("'after'"), 3);
}
