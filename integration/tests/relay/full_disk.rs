//! A server on a file system of its own, which fills up.

use std::fs;
use std::process::Command;
use std::time::Instant;

use walrelay_integration::*;

use crate::*;

const MOUNT: &str =
    r#"mount -t tmpfs -o size=20m none "$0" && head -c 8m /dev/zero > "$0/ballast" && exec "$@""#;

#[test]
fn a_relay_with_a_full_disk_serves_on_and_resumes_when_there_is_room() {
    let mut server = primary(cluster(Pg::V17).set("wal_keep_size", "1GB"));
    let relay = relay(&server).create();
    let serve = relay.serve_command();
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", MOUNT])
        .arg(relay.scratch());
    let mut process = command
        .arg(serve.get_program())
        .args(serve.get_args())
        .start();
    process.wait_for_output("listening on");
    let start = catch_up(&relay, &server);
    let state = |state| {
        relay
            .metrics()
            .get("walrelay_upstream_state", &[("state", state)])
    };
    let disk_full = || relay.metrics().sum("walrelay_disk_full");
    assert_eq!(disk_full(), 0.0);

    server.exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 900000)) FROM generate_series(1, 10)");
    wait_eq(Some(1.0), || state("disk_full"));
    process.wait_for_output("No space left");
    assert_eq!(relay.http("/readyz").0, 503);
    wait_eq(1.0, disk_full);
    assert_eq!(relay.metrics().sum("walrelay_ready"), 0.0);
    let end = relay.flush_lsn();
    assert!(slot_position(&server) <= end && end < server.flush_lsn());
    // The relay has left the upstream, so only asking tells it what piles up there.
    server.exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 900000))");
    let held = (server.flush_lsn().0 - slot_position(&server).0) as f64;
    wait_until("the relay to know what the upstream holds", || {
        relay.metrics().sum("walrelay_upstream_retained_bytes") >= held
    });
    let mut consumer = relay.physical();
    consumer.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
    assert!(consumer.read_wal(start, end).len() as u64 >= end.0 - start.0);
    server.restart();

    let ballast = format!(
        "/proc/{}/root{}/ballast",
        process.pid(),
        relay.scratch().display()
    );
    fs::remove_file(ballast).unwrap();
    assert_same_wal(&relay, &server, start);
    wait_eq(200, || relay.http("/readyz").0);
    wait_eq(0.0, disk_full);
    assert_eq!(state("streaming"), Some(1.0));
}

/// Streams and confirms slot `s` until it has had each of `count` messages, in order.
fn consume(server: &Endpoint, count: u32) {
    let mut stream = server.logical();
    stream.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
    let (mut had, started) = (0, Instant::now());
    while had < count {
        assert!(started.elapsed() < DEADLINE, "stuck after {had} messages");
        match stream.event() {
            Event::Data { start, bytes, .. } if bytes.starts_with(b"COMMIT") => {
                stream.acknowledge(start);
            }
            Event::Data { bytes, .. } if bytes.starts_with(b"message") => {
                had += 1;
                let head = String::from_utf8_lossy(&bytes[..60]);
                assert!(head.contains(&format!("prefix: {had},")), "{had}: {head}");
            }
            Event::Keepalive { end, .. } => stream.acknowledge(end),
            Event::Data { .. } => {}
            other => panic!("after {had} messages: {other:?}"),
        }
    }
}

/// A transaction of 200 kB.
fn message(number: u32) -> String {
    static CONTENT: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| noise(200_000));
    format!(
        "SELECT pg_logical_emit_message(true, '{number}', {})",
        *CONTENT
    )
}

fn write(server: &Endpoint, count: u32) {
    let mut client = server.connect();
    for number in 1..=count {
        client.exec(&message(number));
    }
}

const CREATE: &str = "SELECT pg_create_logical_replication_slot('s', 'test_decoding')";

/// An upstream, and its relay with the logical slot `s`, whose `max_wal_size` is far too large.
fn decoding(megabytes: u32) -> (Postgres, Cramped) {
    let cluster = cluster(Pg::V17).set("wal_level", "logical");
    let server = primary(cluster.set("max_wal_size", "1GB"));
    server.exec("CHECKPOINT");
    let relay = Cramped::start(relay(&server), megabytes);
    relay.exec(CREATE);
    (server, relay)
}

/// The upstream makes no checkpoint, so only the first DDL comes with images of its catalog pages.
#[test]
fn a_backlog_larger_than_the_disk_is_worked_off() {
    let (server, mut relay) = decoding(24);
    let redo = || server.value("SELECT redo_lsn FROM pg_control_checkpoint()");
    let first_redo = redo();
    relay.kill();
    server.exec("ALTER TABLE t RENAME v TO a");
    write(&server, 250);
    relay.start_again();
    consume(&relay, 250);
    assert!(!relay.process.stderr().contains("decoding failed"));

    let read = "SELECT data FROM pg_logical_slot_get_changes('s', NULL, NULL) \
                WHERE data LIKE 'table%'";
    for (id, old, new) in [(1, "a", "b"), (2, "b", "c")] {
        relay.kill();
        relay.start_again();
        server.exec(&format!("ALTER TABLE t RENAME {old} TO {new}"));
        server.exec(&format!("INSERT INTO t VALUES ({id}, 'x')"));
        catch_up(&relay, &server);
        let expected = format!("table public.t: INSERT: id[integer]:{id} {new}[text]:'x'");
        assert_eq!(relay.rows(read).last(), Some(&expected));
    }
    assert_eq!(redo(), first_redo);
    assert!(!relay.process.stderr().contains("reading older WAL"));
}

#[test]
fn a_disk_that_filled_without_the_consumer_empties_when_it_returns() {
    let (server, mut relay) = decoding(24);
    write(&server, 150);
    relay.waits_for("slot", "slot \"s\" holds");
    // A slot that is being created keeps the whole change log, so it must not wait for room.
    let create = "CREATE_REPLICATION_SLOT late LOGICAL test_decoding";
    relay.logical().error(create).is("53100", "waits for room");
    relay.kill();
    relay.fill(0);
    relay.start_again();
    consume(&relay, 150);
    wait_eq(0.0, || relay.metrics().sum("walrelay_disk_wait"));
}

/// A relay that is started with all that `work` writes undecoded, no reserve, and hardly any room.
/// Earlier releases left such directories.
fn wedged(work: impl FnOnce(&Endpoint)) -> (Postgres, Cramped) {
    let (server, mut relay) = decoding(40);
    let hold_back = |old: WalrelayBuilder, slot| old.set("synchronized_standby_slots", slot);
    relay.kill();
    relay.server.reconfigure(|old| hold_back(old, "absent"));
    relay.start_again();
    work(&server);
    catch_up(&relay, &server);
    relay.kill();
    relay.server.reconfigure(|old| hold_back(old, ""));
    fs::remove_file(relay.path("data/reserve")).unwrap();
    relay.fill(800 << 10);
    relay.start_again();
    (server, relay)
}

#[track_caller]
fn get_messages(relay: &Endpoint, count: u32) {
    let read = "SELECT count(*) FROM pg_logical_slot_get_changes('s', NULL, NULL) \
                WHERE data LIKE 'message%'";
    let mut had = 0;
    wait_eq(count, || {
        had += relay.value(read).parse::<u32>().unwrap();
        had
    });
}

#[test]
fn undecoded_wal_that_fills_the_disk_is_read_in_portions_even_by_sql() {
    let (_server, relay) = wedged(|server| write(server, 60));
    get_messages(&relay, 60);
}

#[test]
fn what_precedes_a_record_that_does_not_fit_is_delivered() {
    let (_server, mut relay) = wedged(|server| {
        write(server, 10);
        server.exec("SELECT pg_logical_emit_message(true, 'large', repeat('x', 10000000))");
    });
    get_messages(&relay, 10);
    relay.process.wait_for_output("logical decoding failed");
    get_messages(&relay, 0);
    fs::remove_file(relay.path("ballast")).unwrap();
    get_messages(&relay, 1);
}

#[test]
fn confirmed_changes_in_the_open_segment_are_removed_when_room_is_short() {
    let server = Cramped::start(Walrelay::primary(), 80);
    server.exec(CREATE);
    write(&server, 25);
    get_messages(&server, 25);
    let stored = || server.metrics().sum("walrelay_changelog_retained_bytes");
    assert!(stored() > 5e6);
    server.fill(0);
    wait_eq(0.0, stored);
}

#[test]
fn a_transaction_that_does_not_fit_says_so_and_goes_on_with_more_room() {
    let (server, mut relay) = decoding(64);
    relay.fill(20 << 20);
    let messages: Vec<_> = (1..=80).map(message).collect();
    server.exec(&messages.join(";"));
    relay.waits_for("transaction", "an open transaction does not fit");
    fs::remove_file(relay.path("ballast")).unwrap();
    consume(&relay, 80);
}

#[test]
fn a_slot_can_be_dropped_while_another_program_takes_every_free_byte() {
    let (server, mut relay) = decoding(24);
    write(&server, 150);
    relay.waits_for("slot", "drop the slot");
    for _ in 0..3 {
        relay.fill(0);
        relay.exec("SELECT pg_create_physical_replication_slot('p')");
        relay.fill(0);
        relay.exec("SELECT pg_drop_replication_slot('p')");
    }
    relay.fill(0);
    relay.exec("SELECT pg_drop_replication_slot('s')");
    fs::remove_file(relay.path("ballast")).unwrap();
    // Without slots too, max_wal_size yields to a disk that is smaller.
    catch_up(&relay, &server);
}

#[test]
fn a_primary_starts_without_a_free_byte_and_commits_go_on_as_its_consumer_confirms() {
    let mut server = Cramped::start(Walrelay::primary().set("wal_segment_size", "1MB"), 20);
    server.exec(CREATE);
    let endpoint = Endpoint::clone(&server);
    let writer = std::thread::spawn(move || write(&endpoint, 150));
    server.waits_for("slot", "slot \"s\" holds");
    consume(&server, 150);
    writer.join().unwrap();

    server.kill();
    fs::remove_file(server.path("data/reserve")).unwrap();
    // A start frees the segment that was prepared ahead, which would hide the lack of space.
    let segments = fs::read_dir(server.path("data/wal")).unwrap();
    for path in segments.map(|entry| entry.unwrap().path()) {
        if fs::read(&path).unwrap().iter().all(|&byte| byte == 0) {
            fs::remove_file(path).unwrap();
        }
    }
    server.fill(0);
    server.start_again();
    assert_eq!(
        server.value("SELECT slot_name FROM pg_replication_slots"),
        "s"
    );
    fs::remove_file(server.path("ballast")).unwrap();
    server.exec(&message(151));
}
