//! Which WAL is kept, and what a client is told when it is gone.

use super::*;

fn frugal() -> WalrelayBuilder {
    primary().set("max_wal_size", "2MB")
}

/// Writes on, and gives the server its chance to remove old WAL.
fn move_on(server: &Walrelay, segments: u64) {
    skip_segments(server, segments);
    server.exec("CHECKPOINT");
}

fn is_kept(server: &Walrelay, lsn: Lsn) -> bool {
    segment_path(server, lsn).is_some()
}

fn wait_until_removed(server: &Walrelay, lsn: Lsn) {
    wait_until("old WAL is removed", || {
        server.exec("CHECKPOINT");
        !is_kept(server, lsn)
    });
}

#[test]
fn wal_beyond_max_wal_size_goes_without_a_manual_checkpoint() {
    let server = frugal().start();
    let old = commit(&mut server.connect(), "old", 1);
    skip_segments(&server, 8);
    wait_until("old WAL is removed", || !is_kept(&server, old));
    assert!(is_kept(&server, Lsn(server.flush_lsn().0 - 2 * SEGMENT)));

    let mut stream = server.physical();
    stream.start_stream(&format!("START_REPLICATION {old}"));
    let reply = stream.reply();
    assert_eq!(reply.shape, "EZ");
    let message = format!(
        "requested WAL segment {} has already been removed",
        segment_name(old)
    );
    reply.error.unwrap().is("58P01", &message);
}

#[test]
fn wal_keep_size_keeps_more() {
    let server = frugal().set("wal_keep_size", "8MB").start();
    let old = commit(&mut server.connect(), "old", 1);
    move_on(&server, 6);
    assert!(is_kept(&server, old));
    move_on(&server, 6);
    wait_until_removed(&server, old);
}

#[test]
fn a_physical_slot_keeps_wal_across_restarts_until_it_moves() {
    let mut server = frugal().start();
    server.exec("SELECT pg_create_physical_replication_slot('unreserved')");
    server.exec("SELECT pg_create_physical_replication_slot('s', true)");
    let old = commit(&mut server.connect(), "old", 1);
    move_on(&server, 6);
    server.kill();
    server.start();
    move_on(&server, 1);
    assert_eq!(server.value(&slot_column("s", "wal_status")), "extended");

    let (mut stream, end) = (server.physical(), server.flush_lsn());
    stream.start_stream(&format!("START_REPLICATION SLOT s {old}"));
    stream.read_wal(old, end);
    stream.acknowledge(end);
    wait_until_removed(&server, old);
}

#[test]
fn a_dropped_slot_frees_its_wal() {
    let server = frugal().start();
    keep_wal(&server);
    let old = commit(&mut server.connect(), "old", 1);
    move_on(&server, 6);
    assert!(is_kept(&server, old));
    server.physical().exec("DROP_REPLICATION_SLOT dump");
    wait_until_removed(&server, old);
}

#[test]
fn a_stalled_sender_keeps_its_wal_and_delays_nobody() {
    let server = (frugal().set("wal_tail_size", "1MB"))
        .set("wal_sender_timeout", "0")
        .start();
    let start = commit(&mut server.connect(), "old", 1);
    let mut stalled = server.physical();
    stalled.start_stream(&format!("START_REPLICATION {start}"));
    stalled.read_wal(start, commit(&mut server.connect(), "old", 1));
    let from = server.flush_lsn();
    let mut other = server.physical();
    other.start_stream(&format!("START_REPLICATION {from}"));
    move_on(&server, 24);
    let end = server.flush_lsn();
    other.read_wal(from, end);
    server.exec("CHECKPOINT");
    // The socket's buffers took some WAL, and the rest is well beyond max_wal_size.
    let stuck_at = server.lsn(&format!(
        "SELECT sent_lsn FROM pg_stat_replication WHERE pid = {}",
        stalled.pid
    ));
    assert!(stuck_at.0 + 4 * SEGMENT < end.0, "{stuck_at} of {end}");
    assert!(is_kept(&server, stuck_at));
    stalled.read_wal(from, end);
    wait_until_removed(&server, stuck_at);
}

#[test]
fn a_lagging_logical_slot_keeps_its_changes_and_no_wal() {
    let mut server = frugal().start();
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    let old = commit(&mut server.connect(), "old", 1);
    move_on(&server, 6);
    wait_until_removed(&server, old);
    server.kill();
    server.start();
    let output = slot.until(server.flush_lsn(), &[]);
    assert!(output.contains("prefix: old"));
    assert_eq!(output.matches("COMMIT").count(), 7);
}

#[test]
fn max_slot_wal_keep_size_invalidates_a_slot_openly_and_for_good() {
    let mut server = frugal()
        .args(&["--pg-version", "18"])
        .set("max_slot_wal_keep_size", "4MB")
        .start();
    server.exec("SELECT pg_create_physical_replication_slot('s', true)");
    let old = commit(&mut server.connect(), "old", 1);
    move_on(&server, 2);
    assert_ne!(server.value(&slot_column("s", "wal_status")), "lost");
    move_on(&server, 8);
    wait_until_removed(&server, old);
    server.kill();
    server.start();
    assert_eq!(
        server.value(&slot_column("s", "wal_status, invalidation_reason")),
        "lost|wal_removed"
    );
    let error = server
        .physical()
        .error(&format!("START_REPLICATION SLOT s {}", server.flush_lsn()));
    error.is("55000", "can no longer access replication slot \"s\"");
    server.physical().exec("DROP_REPLICATION_SLOT s");
}

#[test]
fn max_slot_wal_keep_size_also_ends_a_stalled_sender_on_the_slot() {
    let server = (frugal().set("max_slot_wal_keep_size", "4MB"))
        .set("wal_sender_timeout", "0")
        .start();
    server.exec("SELECT pg_create_physical_replication_slot('s', true)");
    let old = commit(&mut server.connect(), "old", 1);
    let mut stalled = server.physical();
    stalled.start_stream(&format!("START_REPLICATION SLOT s {old}"));
    move_on(&server, 24);
    wait_until_removed(&server, old);
    server.wait_value(&slot_column("s", "active, wal_status"), "f|lost");
}
