//! What logical slots cost in disk and memory.

use std::fs;
use std::path::Path;

use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::{PLAIN, column, create, emit, pending, start};

const MIB: u64 = 1 << 20;

/// Files can go while they are counted.
fn size(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.len()),
    }
}

fn write_mib(server: &Endpoint, mib: u64) {
    let mut conn = server.connect();
    (0..mib).for_each(|_| conn.exec(&emit(&noise(MIB as usize))));
}

fn wait_for_size(server: &Walrelay, dir: &str, most: u64) {
    wait_until(&format!("{dir} has shrunk"), || {
        server.exec("CHECKPOINT");
        size(&server.data_dir().join(dir)) <= most
    });
}

#[test]
fn a_stalled_slot_keeps_its_own_changes_and_no_wal() {
    let small = Walrelay::primary()
        .set("wal_segment_size", "1MB")
        .set("max_wal_size", "2MB")
        .set("changelog_keep_size", "0");
    let mut server = small.start();
    server.exec("CREATE DATABASE quiet");
    let quiet = server.db("quiet");
    create(&quiet, "stalled", "test_decoding");
    create(&server, "busy", "test_decoding");
    quiet.exec(&emit("'kept'"));
    write_mib(&server, 28);
    wait_for_size(&server, "wal", 8 * MIB);
    wait_until("all of it is in the change log", || {
        size(&server.data_dir().join("logical")) > 28 * MIB
    });
    server.wait_value(&column("wal_status", "busy"), "extended");
    assert_eq!(server.value(&column("wal_status", "stalled")), "reserved");

    server.exec("SELECT pg_replication_slot_advance('busy', pg_current_wal_lsn())");
    wait_for_size(&server, "logical", 8 * MIB);
    server.exec("SELECT pg_drop_replication_slot('busy')");
    wait_for_size(&server, "logical", 4096);
    server.kill();
    server.start();
    assert_eq!(pending(&server.db("quiet"), "stalled"), ["kept"]);
}

#[test]
fn the_cap_invalidates_only_a_slot_that_passes_it() {
    let server = Walrelay::primary()
        .set("max_slot_changelog_size", "4MB")
        .start();
    create(&server, "behind", "test_decoding");
    assert_eq!(
        wait_for("a safe size", || server
            .rows(&column("safe_wal_size", "behind"))
            .pop()
            .filter(|size| !size.is_empty())),
        (4 * MIB).to_string()
    );
    write_mib(&server, 3);
    let about_one = format!("safe_wal_size BETWEEN {} AND {MIB}", MIB - 4096);
    server.wait_value(&column(&about_one, "behind"), "t");
    create(&server, "ahead", "test_decoding");
    write_mib(&server, 2);
    server.wait_value(&column("wal_status", "behind"), "lost");
    let error = server
        .logical()
        .error("START_REPLICATION SLOT behind LOGICAL 0/0");
    error.is("55000", "replication slot \"behind\"");
    assert!(
        error.detail.contains("max_slot_changelog_size"),
        "{error:?}"
    );
    assert_eq!(pending(&server, "ahead").len(), 2);
}

#[test]
fn a_stalled_slot_on_a_relay_costs_the_upstream_nothing_and_is_lost_at_the_cap() {
    let cluster = Pg::V18.cluster().initdb("--wal-segsize=1");
    let Rig {
        mut relay,
        upstream,
    } = Rig::with(cluster, |relay| {
        relay
            .set("max_slot_changelog_size", "6MB")
            .set("changelog_keep_time", "0")
            .set("max_wal_size", "2MB")
    });
    upstream.exec("CREATE TABLE t (v text STORAGE PLAIN)");
    let created = create(&relay, "stalled", "test_decoding");
    let write_4_mib = || {
        let rows: Vec<_> = (0..1050).map(|_| format!("({})", noise(4000))).collect();
        upstream.exec(&format!("INSERT INTO t VALUES {}", rows.join(",")));
        let passed = format!("restart_lsn >= '{}'", upstream.flush_lsn());
        upstream.wait_value(&column(&passed, "walrelay"), "t");
    };
    let mut stalled = start(&relay, "stalled", PLAIN);
    write_4_mib();
    relay.wait_value(&column("wal_status", "stalled"), "extended");
    assert_eq!(
        relay.lsn(&column("confirmed_flush_lsn", "stalled")),
        created
    );
    let held_upstream = "SELECT slot_name, xmin, catalog_xmin FROM pg_replication_slots";
    assert_eq!(upstream.rows(held_upstream), ["walrelay||"]);

    create(&relay, "later", "test_decoding");
    write_4_mib();
    let verdict = column("wal_status, invalidation_reason, active", "stalled");
    relay.wait_value(&verdict, "lost|wal_removed|f");
    while stalled.event() != Event::Closed {}
    wait_until("the lost slot's changes are removed", || {
        relay.db("walrelay").exec("CHECKPOINT");
        size(&relay.data_dir().join("logical")) < 6 * MIB
    });

    relay.kill();
    relay.start();
    let error = (relay.logical()).error("START_REPLICATION SLOT stalled LOGICAL 0/0");
    error.is("55000", "replication slot \"stalled\"");
    assert!(
        error.detail.contains("max_slot_changelog_size"),
        "{error:?}"
    );
    let lines = start(&relay, "later", PLAIN).read_logical(upstream.flush_lsn());
    assert_eq!(lines.len(), 1050 + 2);
}

#[test]
fn a_large_transaction_passes_in_bounded_memory_with_keepalives() {
    let mib = env_or("WALRELAY_TEST_TRANSACTION_MIB", 96);
    let cluster = Pg::V18.cluster().on_disk().set("max_wal_size", "64MB");
    let Rig {
        mut relay,
        upstream,
    } = Rig::with(cluster, |relay| {
        relay.set("wal_tail_size", "4MB").set("wal_buffers", "4MB")
    });
    upstream.exec("CREATE TABLE t (v text STORAGE PLAIN)");
    create(&relay, "s", "test_decoding");
    let pid = relay.process().pid();
    let peak = || Usage::field(pid, "status", "VmHWM:") as u64 * 1024;
    let (before, mut conn) = (peak(), start(&relay, "s", PLAIN));

    let mut writer = upstream.connect();
    writer.exec("BEGIN");
    for _ in 0..mib / 32 {
        writer.exec("INSERT INTO t SELECT repeat('x', 8000) FROM generate_series(1, 4200)");
        let flushed = upstream.lsn("SELECT pg_logical_emit_message(false, '', '', true)");
        assert_eq!(
            conn.read_logical(flushed).len(),
            1,
            "only the message comes before the commit"
        );
        conn.acknowledge(flushed);
    }
    writer.exec("COMMIT");
    let lines = std::iter::repeat_with(|| conn.next_data().1).take_while(|line| line != "COMMIT");
    assert_eq!(
        lines.filter(|line| line.len() > 8000).count() as u64,
        mib / 32 * 4200
    );
    let grown = peak() - before;
    assert!(
        grown < 48 * MIB,
        "memory grew by {grown} bytes, to {}",
        peak()
    );
}

/// Debezium gives up if `restart_lsn` is past the last change that it got.
#[test]
fn restart_lsn_stays_before_every_change_that_is_still_to_come() {
    let upstream = Pg::V17.start();
    let mut relay = Walrelay::relay(&upstream).start();
    upstream.exec("CREATE TABLE t (id int)");
    create(&relay, "s", "test_decoding");
    let pass_a_commit = |relay: &Walrelay| {
        upstream.exec("INSERT INTO t VALUES (0)");
        let end = upstream.flush_lsn();
        wait_until("the slot has passed it", || {
            relay.exec(&format!("SELECT pg_replication_slot_advance('s', '{end}')"));
            relay.lsn(&column("confirmed_flush_lsn", "s")) >= end
        });
    };
    let mut open = upstream.connect();
    open.exec("BEGIN; INSERT INTO t VALUES (1)");
    let changed = open.lsn("SELECT pg_current_wal_insert_lsn()");
    for _ in 0..2 {
        pass_a_commit(&relay);
        assert!(relay.lsn(&column("restart_lsn", "s")) < changed);
        relay.restart();
    }
    open.exec("COMMIT");
    pass_a_commit(&relay);
    relay.restart();
    pass_a_commit(&relay);
    assert!(relay.lsn(&column("restart_lsn", "s")) > changed);
}
