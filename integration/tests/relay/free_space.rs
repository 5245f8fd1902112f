//! `min_free_space`, on a file system of its own.

use walrelay_integration::*;

const LOST: &str = "SELECT coalesce(string_agg(slot_name, ',' ORDER BY slot_name), '') \
                    FROM pg_replication_slots WHERE wal_status = 'lost'";
const MB: u64 = 1 << 20;

/// A disk of 48 MB, of which 20 MB are to stay free.
fn start() -> Cramped {
    let builder = Walrelay::primary().set("wal_segment_size", "1MB");
    let server = Cramped::start(builder.set("min_free_space", "20MB"), 48);
    server.exec("SELECT pg_create_logical_replication_slot('busy', 'test_decoding')");
    server
}

/// Writes, while the slot `busy` keeps up.
fn write(server: &Endpoint, megabytes: u64) {
    let (mut client, content) = (server.connect(), noise(MB as usize / 2));
    for _ in 0..2 * megabytes {
        client.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'p', {content})"
        ));
        let read = "SELECT count(*) FROM pg_logical_slot_get_changes('busy', NULL, NULL)";
        assert_eq!(client.value(read), "3");
    }
}

fn has_room(server: &Walrelay) {
    wait_until("20 MB to be free", || {
        server.metrics().sum("walrelay_disk_available_bytes") >= (20 * MB) as f64
    });
}

#[test]
fn abandoned_slots_go_and_the_others_go_on() {
    for (kind, plugin) in [("logical", "'test_decoding'"), ("physical", "true")] {
        let server = start();
        for name in ["left", "right"] {
            server.exec(&format!(
                "SELECT pg_create_{kind}_replication_slot('{name}', {plugin})"
            ));
        }
        // More than the disk holds, so this ends only if the slots go.
        write(&server, 50);
        server.wait_value(LOST, "left,right");
        has_room(&server);
        assert!(server.process.stderr().contains("min_free_space"));
    }
}

#[test]
fn a_stream_without_a_slot_that_stops_reading_is_ended() {
    let server = start();
    let patient = [("replication", "true"), ("wal_sender_timeout", "0")];
    let mut stalled = Conn::open(&server, &patient).unwrap();
    let from = stalled.flush_lsn();
    stalled.start_stream(&format!("START_REPLICATION {from}"));
    // More than the disk and the sockets hold, so this ends only if the stream goes.
    write(&server, 70);
    server.wait_value("SELECT count(*) FROM pg_stat_replication", "0");
    has_room(&server);
    assert_eq!(server.value(LOST), "");
    assert!(server.process.stderr().contains("ending a physical stream"));
}

#[test]
fn history_and_spare_wal_go_before_any_slot() {
    let server = start();
    server.exec("SELECT pg_create_logical_replication_slot('slow', 'test_decoding')");
    write(&server, 4);
    server.exec("SELECT pg_replication_slot_advance('slow', pg_current_wal_lsn())");
    write(&server, 4);
    // The slot holds enough to make up for this, and so does what nobody needs.
    server.fill(17 * MB);
    has_room(&server);
    assert_eq!(server.value(LOST), "");
}

#[test]
fn no_slot_goes_for_another_programs_files() {
    let mut server = start();
    server.exec("SELECT pg_create_physical_replication_slot('slow', true)");
    write(&server, 3);
    server.fill(8 * MB);
    (server.process).wait_for_output("no slot holds enough");
    assert_eq!(server.value(LOST), "");
}

#[test]
fn the_last_slot_stays_if_max_wal_size_would_keep_its_wal() {
    let builder = Walrelay::primary().set("wal_segment_size", "1MB");
    let mut server = Cramped::start(builder.set("min_free_space", "20MB"), 48);
    server.exec("SELECT pg_create_physical_replication_slot('slow', true)");
    let content = noise(MB as usize);
    for _ in 0..10 {
        server.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'p', {content})"
        ));
    }
    server.fill(17 * MB);
    (server.process).wait_for_output("no slot holds enough");
    assert_eq!(server.value(LOST), "");
}

#[test]
fn no_slot_goes_while_a_creation_keeps_the_same_changes() {
    let upstream = Pg::V17.cluster().initdb("--wal-segsize=1").start();
    let builder = Walrelay::relay(&upstream).set("max_wal_size", "2MB");
    let mut server = Cramped::start(builder.set("min_free_space", "20MB"), 64);
    server.exec("SELECT pg_create_logical_replication_slot('left', 'test_decoding')");
    let content = noise(MB as usize);
    for _ in 0..12 {
        upstream.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'p', {content})"
        ));
    }
    catch_up(&server, &upstream);
    wait_until("only the change log to be left", || {
        upstream.exec("CHECKPOINT");
        server.db("walrelay").exec("CHECKPOINT");
        server.metrics().sum("walrelay_wal_retained_bytes") < (4 * MB) as f64
    });
    // Its snapshot makes the creation wait for the open transaction.
    let (mut open, mut creator) = (upstream.connect(), server.logical());
    open.exec("BEGIN; SELECT txid_current()");
    let creation = std::thread::spawn(move || {
        creator.exec("CREATE_REPLICATION_SLOT new LOGICAL test_decoding")
    });
    upstream.wait_value("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    server.fill(10 * MB);
    (server.process).wait_for_output("no slot holds enough");
    assert_eq!(server.value(LOST), "");
    open.exec("COMMIT");
    creation.join().unwrap();
    server.wait_value(LOST, "left");
}
