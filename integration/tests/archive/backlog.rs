//! Data that has left the disk: it is served from the store, and goes when its time is up.

use crate::*;

#[test]
fn a_backlog_of_five_times_the_disk_reaches_both_kinds_of_consumer() {
    const DISK: u32 = 20;
    const MESSAGES: u32 = 660;
    let (archive, server) = (
        BUCKET.archive("backlog"),
        cluster().set("wal_keep_size", "1GB").start(),
    );
    server.exec("CHECKPOINT");
    let builder = archiving(&archive, Walrelay::relay(&server)).set("archive_keep_time", "0");
    let mut relay = Cramped::start(builder.set("max_wal_size", "1GB"), DISK);
    relay.exec(CREATE);
    relay.exec("SELECT pg_create_physical_replication_slot('p', true)");
    let start = relay.lsn("SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'p'");
    write(&server, 1..=MESSAGES / 2);
    catch_up(&relay, &server);
    write(&server, MESSAGES / 2 + 1..=MESSAGES);
    relay.kill();
    relay.start_again();
    let end = catch_up(&relay, &server);
    let five_times = 5.0 * f64::from(DISK) * MB;
    wait_until("the decoder", || {
        relay.metrics().sum("walrelay_changelog_retained_bytes") > five_times
    });
    assert!(relay.metrics().sum("walrelay_wal_retained_bytes") > five_times);

    assert_delivers(&relay, MESSAGES);
    assert!(wal(&relay, start, end) == wal(&server, start, end));
    let metrics = relay.metrics();
    let (fetched, stored) = (
        metrics.sum("walrelay_archive_fetched_bytes_total"),
        metrics.sum("walrelay_archive_stored_bytes"),
    );
    assert!(
        fetched > 0.8 * stored && fetched < 1.2 * stored,
        "{fetched} of {stored}"
    );
    assert!(archive.command("verify").ok().contains("archive      ok"));

    for slot in ["s", "p"] {
        relay.exec(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    }
    relay.kill();
    relay
        .server
        .reconfigure(|old| old.set("max_wal_size", "2MB"));
    relay.start_again();
    wait_until("the objects to go", || BUCKET.keys("backlog").len() < 20);
    archive.command("verify").ok();
}

#[test]
fn what_no_slot_needs_stays_for_archive_keep_time() {
    let archive = BUCKET.archive("kept");
    let mut server = primary(&archive).set("changelog_keep_time", "0").start();
    server.exec(CREATE);
    let start = server.flush_lsn();
    write(&server, 1..=50);
    let end = server.flush_lsn();
    let written = wal(&server, start, end);
    server.exec(&format!("SELECT pg_replication_slot_advance('s', '{end}')"));
    wait_away(&server, 10.0);
    server.stop();
    let on_disk = std::fs::read_dir(server.data_dir().join("wal"))
        .unwrap()
        .count();
    assert!(on_disk <= 5, "{on_disk} segments");
    let mut verify = Walrelay::command();
    let verified = verify
        .envs(archive.variables())
        .arg("verify")
        .arg(server.data_dir())
        .ok();
    assert!(verified.contains("50 entries"), "{verified}");

    server.start();
    assert!(wal(&server, start, end) == written);
    server.exec("ALTER SYSTEM SET archive_keep_time = 0");
    server.exec("SELECT pg_reload_conf()");
    wait_until("the old data to go", || {
        server.exec("CHECKPOINT");
        server.metrics().sum("walrelay_archive_stored_bytes") < 5.0 * MB
    });
    let first_segment = |key: &String| key.ends_with("wal-000000010000000000000001");
    wait_until("its objects to go", || {
        !BUCKET.keys("kept").iter().any(first_segment)
    });
    stream_error(&server, start).is("58P01", "has already been removed");
}

#[test]
fn min_free_space_spares_a_slot_whose_backlog_is_in_the_store() {
    let archive = BUCKET.archive("spared");
    let mut server = Cramped::start(primary(&archive), 32);
    server.exec(CREATE);
    write(&server, 1..=150);
    wait_away(&server, 40.0);
    server.kill();
    let off = |old: WalrelayBuilder| old.set("archive_url", "").set("min_free_space", "1GB");
    server.server.reconfigure(off);
    server.start_again();
    server.process.wait_for_output("no slot holds enough");
    assert_delivers(&server, 150);
}

#[test]
fn without_archive_url_a_relay_reads_what_is_away_and_drops_its_second_slot() {
    let (archive, server) = (BUCKET.archive("off"), cluster().start());
    let mut relay = archiving(&archive, Walrelay::relay(&server)).start();
    relay.exec(CREATE);
    write(&server, 1..=40);
    catch_up(&relay, &server);
    wait_away(&relay, 7.0);
    wait_eq(1, || server.rows(TRAILING).len());
    relay.stop();
    relay.reconfigure(|old| old.set("archive_url", ""));
    relay.start();
    wait_state(&relay, "off");
    assert!(relay.log().contains("archive_url is not set"));
    assert_delivers(&relay, 40);
    wait_eq(0, || server.rows(TRAILING).len());
}
