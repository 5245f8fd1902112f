//! The archive, in a real object store.

mod backlog;
mod errors;
mod history;
mod outages;
mod restore;
mod standby;

use std::sync::LazyLock;

use walrelay_integration::*;

const MB: f64 = (1 << 20) as f64;
const CREATE: &str = "SELECT pg_create_logical_replication_slot('s', 'test_decoding')";
const PEEK: &str =
    "SELECT lsn, data FROM pg_logical_slot_peek_changes('s', NULL, NULL, 'skip-empty-xacts', 'on')";
const TRAILING: &str =
    "SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'walrelay_archive'";

/// One store for all tests, each of which has a prefix of its own.
static BUCKET: LazyLock<Bucket> = LazyLock::new(Bucket::start);

/// The archive at `prefix`, behind a network that can fail.
fn behind_proxy(prefix: &str) -> (Archive, Proxy) {
    let proxy = Proxy::to(&Endpoint::new(BUCKET.port));
    let (url, port) = (BUCKET.archive(prefix).url, proxy.port);
    (Archive { url, port }, proxy)
}

/// Small segments that are recycled soon.
fn cluster() -> PostgresBuilder {
    let cluster = Pg::V17.cluster().initdb("--wal-segsize=1");
    cluster
        .set("min_wal_size", "2MB")
        .set("max_wal_size", "1GB")
}

/// A server that archives promptly, and keeps little on its disk.
fn archiving(archive: &Archive, server: WalrelayBuilder) -> WalrelayBuilder {
    let server = archive.of(server).set("archive_timeout", "1s");
    (server.set("max_wal_size", "2MB")).set("wal_retrieve_retry_interval", "100ms")
}

fn primary(archive: &Archive) -> WalrelayBuilder {
    archiving(archive, Walrelay::primary()).set("wal_segment_size", "1MB")
}

/// Commits a message of 200 kB for each of `numbers`.
fn write(server: &Endpoint, numbers: std::ops::RangeInclusive<u32>) {
    let (mut client, content) = (server.connect(), noise(200_000));
    for number in numbers {
        client.exec(&format!(
            "SELECT pg_logical_emit_message(true, '{number}', {content})"
        ));
    }
}

/// Streams slot `s`, which must give the messages from 1 to `count` in order. It confirms nothing.
#[track_caller]
fn assert_delivers(server: &Endpoint, count: u32) {
    let mut stream = server.logical();
    stream.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
    for number in 1..=count {
        let data = std::iter::repeat_with(|| stream.next_data().1)
            .find(|data| data.starts_with(b"message"));
        let head = String::from_utf8_lossy(&data.unwrap()[..60]).into_owned();
        assert!(
            head.contains(&format!("prefix: {number},")),
            "{number}: {head}"
        );
    }
    drop(stream);
    server.wait_value(
        "SELECT active FROM pg_replication_slots WHERE slot_name = 's'",
        "f",
    );
}

fn wal(server: &Endpoint, from: Lsn, end: Lsn) -> Vec<u8> {
    let mut conn = server.physical();
    conn.start_stream(&format!("START_REPLICATION PHYSICAL {from}"));
    conn.read_wal(from, end)[..(end.0 - from.0) as usize].to_vec()
}

/// The error that a physical stream from `start` must begin with.
#[track_caller]
fn stream_error(server: &Endpoint, start: Lsn) -> ServerError {
    let mut stream = server.physical();
    stream.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
    loop {
        match stream.event() {
            Event::Keepalive { .. } => {}
            Event::Error(error) => return *error,
            other => panic!("{:.200}", format!("{other:?}")),
        }
    }
}

#[track_caller]
fn wait_state(server: &Walrelay, state: &str) {
    wait_eq(Some(1.0), || {
        server
            .metrics()
            .get("walrelay_archive_state", &[("state", state)])
    });
}

/// Waits until at least so many megabytes have left the disk.
#[track_caller]
fn wait_away(server: &Walrelay, megabytes: f64) {
    server.exec("CHECKPOINT");
    wait_until("files to leave the disk", || {
        server.metrics().sum("walrelay_archive_away_bytes") >= megabytes * MB
    });
}

fn restore(archive: &Archive, server: &Walrelay) -> std::process::Command {
    let mut command = archive.command("restore");
    command.arg("--data-dir").arg(server.data_dir());
    command
}

fn lose_disk(server: &mut Walrelay) {
    server.kill();
    std::fs::remove_dir_all(server.data_dir()).unwrap();
}
