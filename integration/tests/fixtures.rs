//! Data directories of earlier versions open whole.
//!
//! An archive in `integration/fixtures/` holds a directory as `kill -9` left it, and all that its
//! server answered just before. The tests that make new ones check them in the same way.

use std::fs;
use std::path::Path;
use std::process::Command;

use walrelay_integration::*;

/// All that a client can learn of what is stored, with the WAL up to `end`.
fn contents(server: &Endpoint, end: Lsn) -> String {
    let (mut admin, mut physical) = (server.db("walrelay").connect(), server.physical());
    let identity = physical.query("IDENTIFY_SYSTEM").ok().rows.remove(0);
    let mut lines = vec![end.to_string(), format!("{:?}", &identity[..2])];
    lines.extend(physical.query("TIMELINE_HISTORY 2").lines());
    lines.extend(admin.rows("SHOW wal_keep_size"));
    lines.extend(admin.rows(
        "SELECT slot_name, plugin, database, confirmed_flush_lsn, two_phase FROM pg_replication_slots ORDER BY 1",
    ));
    let start =
        admin.lsn("SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'archive'");
    physical.start_stream(&format!("START_REPLICATION {start}"));
    let wal = physical.read_wal(start, end);
    let bytes = wal[..(end.0 - start.0) as usize].iter();
    let checksum = bytes.fold(0u64, |sum, &byte| {
        sum.wrapping_mul(1_000_003).wrapping_add(byte.into())
    });
    lines.push(format!("WAL from {start}: {checksum:x}"));
    let changes = "SELECT lsn, xid, data FROM pg_logical_slot_peek_changes('events', NULL, NULL)";
    lines.extend(server.db("shop").rows(changes));
    lines.join("\n")
}

fn assert_opens_whole(archive: &Path) {
    // Nothing listens where a relay looks for its upstream.
    let is_relay = archive.to_string_lossy().ends_with("-relay.tar.gz");
    let options = if is_relay {
        Walrelay::relay(&Endpoint::new(free_port()))
    } else {
        Walrelay::primary()
    };
    let mut server = options.create();
    Command::new("tar")
        .args(["--no-same-owner", "-xzf"])
        .arg(archive)
        .arg("-C")
        .arg(server.scratch())
        .ok();
    let expected = fs::read_to_string(server.scratch().join("contents")).unwrap();
    let end = Lsn::parse(expected.lines().next().unwrap());
    for _ in 0..2 {
        Walrelay::command()
            .arg("verify")
            .arg(server.data_dir())
            .ok();
        server.start();
        let found = contents(&server, end);
        assert!(
            found == expected,
            "{} gives\n{found:.2000}\ninstead of\n{expected:.2000}",
            archive.display()
        );
        server.stop();
    }
}

fn create_slots(server: &Endpoint) {
    server
        .db("walrelay")
        .exec("ALTER SYSTEM SET wal_keep_size = '3MB'");
    server.db("walrelay").exec("SELECT pg_reload_conf()");
    let mut conn = server.db("shop").logical();
    conn.exec("CREATE_REPLICATION_SLOT archive PHYSICAL (RESERVE_WAL)");
    conn.exec("CREATE_REPLICATION_SLOT events LOGICAL test_decoding (SNAPSHOT 'nothing')");
    conn.exec("CREATE_REPLICATION_SLOT prepared LOGICAL pgoutput (TWO_PHASE, SNAPSHOT 'nothing')");
}

fn archive(mut server: Walrelay, mode: &str, must_hold: &[&str]) {
    server
        .db("walrelay")
        .wait_value("SHOW wal_keep_size", "3MB");
    let contents = contents(&server, server.flush_lsn());
    assert!(
        must_hold.iter().all(|text| contents.contains(text)),
        "{contents:.2000}"
    );
    server.kill();
    fs::write(server.scratch().join("contents"), contents).unwrap();
    let place =
        std::env::var_os("WALRELAY_SAVE_FIXTURES").map_or(server.scratch().to_owned(), Into::into);
    let archive = place.join(format!("{}-{mode}.tar.gz", env!("CARGO_PKG_VERSION")));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"])
        .arg(&archive)
        .arg("-C")
        .arg(server.scratch());
    tar.args(["data", "contents"]).ok();
    assert_opens_whole(&archive);
}

#[test]
fn new_primary() {
    let server = Walrelay::primary()
        .set("wal_segment_size", "1MB")
        .set("logical_decoding_work_mem", "64kB")
        .start();
    server.exec("CREATE DATABASE shop");
    create_slots(&server);
    let emit = |prefix: &str, bytes: u32| {
        format!("SELECT pg_logical_emit_message(true, '{prefix}', repeat('x', {bytes}))")
    };
    let (mut conn, mut long) = (server.db("shop").connect(), server.db("shop").connect());
    conn.exec(&emit("spilled", 600_000));
    conn.exec("SELECT pg_logical_emit_message(false, 'loose', 'x'), pg_switch_wal()");
    long.exec(&format!("BEGIN; {}", emit("across the checkpoint", 1)));
    conn.exec("CHECKPOINT");
    long.exec("COMMIT");
    archive(
        server,
        "primary",
        &["prefix: spilled", "prefix: loose", "prefix: across"],
    );
}

#[test]
fn new_relay() {
    let cluster = Pg::V18
        .cluster()
        .initdb("--wal-segsize=1")
        .set("wal_keep_size", "64MB");
    let mut primary = cluster.clone().start();
    primary.exec("CREATE DATABASE shop STRATEGY file_copy");
    let standby = cluster.standby_of(&primary);
    let address = Proxy::to(&primary);
    let server = Walrelay::relay(&address)
        .set("wal_retrieve_retry_interval", "100ms")
        .start();
    create_slots(&server);
    let mut conn = primary.db("shop").connect();
    conn.exec("CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE orders (id int PRIMARY KEY, mood mood, note text)");
    conn.exec("CREATE PUBLICATION some_orders FOR TABLE orders WHERE (id > 1)");
    conn.exec("INSERT INTO orders SELECT 1, 'calm', string_agg(md5(i::text), '') FROM generate_series(1, 200) i");
    conn.exec(
        "BEGIN; INSERT INTO orders VALUES (2, 'calm', 'prepared'); PREPARE TRANSACTION 'two'",
    );
    primary.stop();

    standby.promote();
    address.retarget(&standby);
    let mut conn = standby.db("shop").connect();
    conn.exec("COMMIT PREPARED 'two'");
    conn.exec("ALTER TABLE orders ADD COLUMN added int DEFAULT 7");
    catch_up(&server, &standby);
    server.db("walrelay").exec("CHECKPOINT");
    conn.exec("UPDATE orders SET note = 'after the checkpoint' WHERE id = 2");
    catch_up(&server, &standby);

    archive(
        server,
        "relay",
        &[
            "00000002.history",
            "note[text]:'prepared'",
            "'after the checkpoint' added[integer]:7",
        ],
    );
}

#[test]
fn every_archived_directory_opens_whole() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let files = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let archives: Vec<_> = files
        .filter(|path| path.extension().is_some_and(|end| end == "gz"))
        .collect();
    assert!(archives.len() >= 2);
    archives
        .iter()
        .for_each(|archive| assert_opens_whole(archive));
}
