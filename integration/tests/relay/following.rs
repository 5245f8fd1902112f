//! The link: the same bytes at the same positions, whatever happens to either side.

use std::fs;

use walrelay_integration::*;

use crate::*;

#[test]
fn every_version_is_stored_byte_for_byte() {
    for pg in Pg::ALL {
        let segment_size = if pg == Pg::V16 { 2 } else { 1 };
        let cluster = pg
            .cluster()
            .initdb(&format!("--wal-segsize={segment_size}"));
        let server = primary(cluster.set("wal_keep_size", "1GB"));
        let relay = following(&server);
        let start = server.flush_lsn();
        insert(&server, 6000);
        server.exec("SELECT pg_switch_wal()");
        server.exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 2500000))");
        assert_same_wal(&relay, &server, start);

        let (mut ours, mut theirs) = (relay.physical(), server.physical());
        assert_eq!(
            ours.parameters["server_version"],
            theirs.parameters["server_version"]
        );
        assert_eq!(
            ours.rows("SHOW wal_segment_size"),
            theirs.rows("SHOW wal_segment_size")
        );
        let [ours, theirs] = [ours, theirs].map(|mut conn| conn.query("IDENTIFY_SYSTEM").ok());
        assert_eq!(
            (ours.columns, &ours.rows[0][0]),
            (theirs.columns, &theirs.rows[0][0])
        );
        let slots = "SELECT slot_name, slot_type, restart_lsn = pg_current_wal_flush_lsn() \
                     FROM pg_replication_slots";
        server.wait_value(slots, "walrelay|physical|t");
    }
}

#[test]
fn cuts_and_kills_under_load_lose_nothing() {
    let mut server = primary(cluster(Pg::V17).set("wal_keep_size", "1GB"));
    let link = Proxy::to(&server);
    let mut relay = following(&link);
    let standby = server.pg.cluster().standby_of(&relay);
    let start = server.flush_lsn();
    let mut writer = load(&server);
    for round in 0..env_or("WALRELAY_LINK_FAULTS", 9) {
        let before = relay.flush_lsn();
        wait_until("WAL arrives", || {
            relay.flush_lsn().0 > before.0 + SEGMENT / 5
        });
        match round % 9 {
            2 | 7 => {
                let acknowledged = slot_position(&server);
                relay.kill();
                link.cut();
                relay.start();
                assert!(relay.flush_lsn() >= acknowledged);
            }
            4 => {
                server.crash();
                server.start();
                writer = load(&server);
            }
            _ => link.cut(),
        }
        link.restore();
    }
    stop_writing(&server, writer);
    insert(&server, 1);
    assert_same_wal(&relay, &server, start);
    assert_same_data(&standby, &server);
}

#[test]
fn a_record_that_a_crash_cut_short_is_overwritten_in_the_stream() {
    for pg in [Pg::V15, Pg::V18] {
        let server = primary(cluster(pg).set("wal_keep_size", "1GB"));
        let mut relay = following(&server);
        let standby = pg.cluster().standby_of(&relay);
        let start = catch_up(&relay, &server);

        // Only whole segments of this record are flushed while the WAL writer stands still.
        let writer = Paused::new(&server, "walwriter");
        let end = server.lsn("SELECT pg_logical_emit_message(false, 'p', repeat('x', 2500000))");
        let cut = catch_up(&relay, &server);
        writer.signal(Signal::KILL);
        assert!(
            start < cut && cut < end && cut.0.is_multiple_of(SEGMENT),
            "{start} {cut} {end}"
        );
        if pg == Pg::V18 {
            relay.kill();
            relay.start();
        }
        wait_until("the server has recovered", || {
            server.log().matches("ready to accept").count() == 2
        });

        insert(&server, 10);
        assert_same_wal(&relay, &server, start);
        assert_same_data(&standby, &server);
        assert!(
            standby.log().contains("skipped missing contrecord"),
            "{}",
            standby.log()
        );
    }
}

#[test]
fn a_silent_upstream_is_left_and_stored_wal_is_served_without_it() {
    let server = primary(cluster(Pg::V16).set("wal_keep_size", "1GB"));
    let link = Proxy::to(&server);
    let mut relay = relay(&link).set("wal_receiver_timeout", "2s").start();
    let start = catch_up(&relay, &server);
    insert(&server, 100);
    let end = catch_up(&relay, &server);
    link.freeze();
    relay
        .process()
        .wait_for_output("silent for wal_receiver_timeout");
    link.cut();

    relay.restart();
    let mut conn = relay.physical();
    assert_eq!(
        conn.parameters["server_version"],
        server.physical().parameters["server_version"]
    );
    conn.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
    assert!(conn.read_wal(start, end).len() as u64 >= end.0 - start.0);
    insert(&server, 100);
    link.restore();
    assert_same_wal(&relay, &server, start);
}

#[test]
fn a_new_relay_waits_for_its_upstream_and_can_be_stopped_meanwhile() {
    let mut server = primary(cluster(Pg::V15));
    server.stop();
    let mut relay = relay(&server).create();
    relay.spawn().wait_for_output("could not connect");
    relay.stop();
    relay.spawn().wait_for_output("could not connect");
    server.start();
    relay.process().wait_for_output("listening on");
    catch_up(&relay, &server);
}

#[test]
fn a_stalled_consumer_holds_wal_on_the_relay_only() {
    let server = primary(cluster(Pg::V18));
    let relay = relay(&server).set("max_wal_size", "2MB").start();
    let start = catch_up(&relay, &server);
    let mut stalled = relay.physical();
    stalled.exec("CREATE_REPLICATION_SLOT stalled PHYSICAL (RESERVE_WAL)");
    stalled.start_stream(&format!("START_REPLICATION SLOT stalled PHYSICAL {start}"));
    insert(&server, 30_000);
    let end = catch_up(&relay, &server);
    wait_until("the upstream may let go", || slot_position(&server) >= end);
    server.exec("CHECKPOINT");
    let first = server.value(&format!("SELECT pg_walfile_name('{start}')"));
    assert!(!fs::exists(server.data_dir().join("pg_wal").join(first)).unwrap());
    relay.db("walrelay").exec("CHECKPOINT");
    assert!(stalled.read_wal(start, end).len() as u64 >= end.0 - start.0);
}
