//! Promotions, standbys as upstreams, chains, and lists of hosts.

use walrelay_integration::*;

use crate::*;

fn relay_of_hosts(hosts: &[&Endpoint]) -> WalrelayBuilder {
    (Walrelay::primary().args(&["--upstream", &conninfo_of(hosts), "--auth", "trust"]))
        .set("wal_retrieve_retry_interval", "200ms")
}

#[test]
fn consumers_of_a_chain_ride_through_a_promotion_in_mid_segment() {
    for pg in Pg::ALL {
        let mut old = primary(cluster(pg).set("wal_keep_size", "1GB"));
        let new = pg.cluster().standby_of(&old);
        let first = following(&new);
        let second = following(&first);
        // A standby's backup starts at the last checkpoint that it has replayed.
        old.exec("CHECKPOINT");
        insert(&old, 1);
        assert_same_data(&new, &old);
        let standby = pg.cluster().standby_of(&second);
        let mut archiver = ReceiveWal::start(pg, &second, "archiver", &[]);
        insert(&old, 500);
        assert_same_data(&standby, &old);
        old.stop();
        new.promote();
        let start = Lsn(new.flush_lsn().0 / SEGMENT * SEGMENT);
        insert(&new, 3000);
        assert_same_wal(&second, &new, start);
        assert_same_data(&standby, &new);

        let segment = new.value(&format!("SELECT pg_walfile_name('{start}'::pg_lsn + 1)"));
        archiver.wait_for_segment(&segment);
        for name in ["00000002.history", &segment] {
            let theirs = std::fs::read(new.data_dir().join("pg_wal").join(name)).unwrap();
            assert!(
                std::fs::read(archiver.dir().join(name)).unwrap() == theirs,
                "{name}"
            );
        }
    }
}

#[test]
fn wal_past_the_fork_is_set_aside() {
    let mut old = primary(cluster(Pg::V18).set("wal_keep_size", "1GB"));
    let lagging = Proxy::to(&old);
    let new = old.pg.cluster().standby_of(&lagging);
    let mut relay = relay_of_hosts(&[&old, &new]).start();
    catch_up(&relay, &old);
    let mut standby = old.pg.cluster().standby_of(&relay);
    standby.stop();
    insert(&old, 100);
    assert_same_data(&new, &old);
    lagging.cut();
    insert(&old, 6000);
    let doomed = catch_up(&relay, &old);
    let last = old.value(&format!("SELECT pg_walfile_name('{doomed}')"));
    old.crash();
    new.promote();
    let start = Lsn(new.flush_lsn().0 / SEGMENT * SEGMENT);
    insert(&new, 100);
    assert_same_wal(&relay, &new, start);
    assert!(relay.flush_lsn() < doomed && relay.log().contains("set aside"));

    relay.kill();
    relay.start();
    standby.start();
    assert_same_data(&standby, &new);
    let mut find = std::process::Command::new("find");
    let kept = find
        .arg(relay.data_dir())
        .args(["-name", &format!("{last}*")])
        .ok();
    assert_eq!(kept.lines().count(), 1, "{kept}");
}

#[test]
fn every_listed_host_keeps_a_slot_and_only_the_newest_primary_is_followed() {
    let old = primary(cluster(Pg::V17));
    let new = old.pg.cluster().standby_of(&old);
    let front = Proxy::to(&old);
    front.cut();
    let mut relay = relay_of_hosts(&[&front, &old, &new]).start();
    catch_up(&relay, &old);
    let downstream = old.pg.cluster().standby_of(&relay);
    front.retarget(&downstream);
    front.restore();
    relay.restart();

    insert(&old, 3000);
    let end = catch_up(&relay, &old);
    let moved = format!("SELECT restart_lsn >= '{end}', xmin FROM pg_replication_slots");
    for host in [&old, &new, &downstream] {
        host.wait_value(&moved, "t|");
    }
    assert!(
        !relay
            .log()
            .contains(&format!("streaming from 127.0.0.1:{}", front.port))
    );

    new.promote();
    insert(&new, 10);
    assert_same_data(&downstream, &new);
    old.wait_value("SELECT count(*) FROM pg_replication_slots", "0");
}

#[test]
fn target_session_attrs_chooses_the_host_that_libpq_chooses() {
    let writable = primary(cluster(Pg::V18));
    let standby = writable.pg.cluster().standby_of(&writable);
    let read_only = cluster(Pg::V18)
        .set("default_transaction_read_only", "on")
        .start();
    let absent = Endpoint::new(free_port());
    let cases: [(&str, [&Endpoint; 2]); 8] = [
        ("any", [&standby, &writable]),
        ("primary", [&standby, &read_only]),
        ("standby", [&read_only, &standby]),
        ("read-write", [&read_only, &writable]),
        ("read-only", [&writable, &read_only]),
        ("read-only", [&writable, &standby]),
        ("prefer-standby", [&writable, &standby]),
        ("prefer-standby", [&absent, &writable]),
    ];
    for (index, (target, hosts)) in cases.into_iter().enumerate() {
        let mut psql = writable.psql(Pg::V18, "SHOW port");
        psql.args(["-d", &conninfo_of(&hosts)]);
        let port = psql.env("PGTARGETSESSIONATTRS", target).ok();
        let mut relay = relay_of_hosts(&hosts)
            .env("PGTARGETSESSIONATTRS", target)
            .set("primary_slot_name", &format!("relay{index}"))
            .start();
        relay.process().wait_for_output("streaming from");
        let followed = relay.value("SELECT sender_port FROM pg_stat_wal_receiver");
        assert_eq!(followed, port.trim(), "{target}");
        let passed_to = relay.value("SELECT inet_server_port()");
        assert_eq!(passed_to, port.trim(), "{target}");
    }

    for (target, host, why) in [
        ("primary", &standby, "the server is a standby"),
        ("standby", &writable, "the server is a primary"),
        ("read-write", &read_only, "the session is read-only"),
        ("read-only", &writable, "the session is not read-only"),
    ] {
        let mut waiting = relay(host).env("PGTARGETSESSIONATTRS", target).create();
        waiting.spawn().wait_for_output(why);
    }
}

#[test]
fn a_new_relay_serves_the_histories_of_earlier_timelines() {
    let mut server = primary(cluster(Pg::V15));
    for _ in 0..2 {
        server.stop();
        server.write_file("standby.signal", "");
        server.start();
        server.promote();
    }
    server.exec("CHECKPOINT");
    let relay = following(&server);
    for timeline in [2, 3] {
        let command = format!("TIMELINE_HISTORY {timeline}");
        assert_eq!(
            relay.physical().rows(&command),
            server.physical().rows(&command)
        );
    }
    let standby = server.pg.cluster().standby_of(&relay);
    insert(&server, 10);
    assert_same_data(&standby, &server);
}

const SLOT_COUNT: &str = "SELECT count(*) FROM pg_replication_slots";

/// Two standbys that have all the WAL of a primary that is gone.
fn orphans() -> [Postgres; 2] {
    let mut old = primary(cluster(Pg::V17).set("wal_keep_size", "1GB"));
    let standbys = [(); 2].map(|()| old.pg.cluster().standby_of(&old));
    insert(&old, 1);
    for standby in &standbys {
        assert_same_data(standby, &old);
    }
    old.stop();
    standbys
}

#[test]
fn a_rival_primary_with_the_same_history_is_acknowledged_nothing() {
    let [followed, mut rival] = orphans();
    for server in [&followed, &rival] {
        server.promote();
        server.exec("CHECKPOINT");
    }
    insert(&rival, 3000);
    rival.exec("SELECT pg_create_physical_replication_slot('walrelay', true)");
    rival.set("synchronous_standby_names", "walrelay");
    rival.restart();
    let mut waiting = rival.connect();
    waiting.send_query("INSERT INTO t (v) VALUES ('only here')");
    let waiters = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    rival.wait_value(waiters, "1");

    let front = Proxy::to(&rival);
    front.cut();
    let relay = relay_of_hosts(&[&followed, &front]).start();
    // First the bytes differ, and then the rival is behind the relay as well.
    for rows in [10, 6000] {
        insert(&followed, rows);
        catch_up(&relay, &followed);
        front.restore();
        rival.wait_value(SLOT_COUNT, "0");
        front.cut();
        assert_eq!(rival.value(waiters), "1");
        rival.exec("SELECT pg_create_physical_replication_slot('walrelay', true)");
    }
}

#[test]
fn a_newer_timeline_that_cannot_be_followed_is_reported_and_keeps_no_slot() {
    let [followed, mut stray] = orphans();
    followed.promote();
    followed.exec("CHECKPOINT");
    // With this file in its way, the promotion takes timeline 3.
    stray.stop();
    stray.set("recovery_target_timeline", "current");
    stray.write_file("pg_wal/00000002.history", "1\t0/1\tnone\n");
    stray.start();
    stray.promote();
    stray.exec("SELECT pg_create_physical_replication_slot('walrelay', true)");
    let front = Proxy::to(&stray);
    front.cut();
    let relay = relay_of_hosts(&[&followed, &front]).start();
    insert(&followed, 10);
    catch_up(&relay, &followed);
    front.restore();
    stray.wait_value(SLOT_COUNT, "0");
    wait_until("the refusal is logged", || {
        relay.log().contains("does not descend")
    });
}

#[test]
fn statements_never_pass_through_to_a_deposed_primary() {
    let old = primary(cluster(Pg::V17));
    let mut new = old.pg.cluster().standby_of(&old);
    let relay = relay_of_hosts(&[&old, &new]).set("upstream_wait_timeout", "1s");
    let mut relay = relay.start();
    insert(&relay, 1);
    assert_same_data(&new, &old);
    new.wait_value(SLOT_COUNT, "1");
    new.promote();
    catch_up(&relay, &new);
    new.stop();
    let write = "INSERT INTO t (v) VALUES ('lost')";
    wait_until("the old primary is refused", || {
        relay.log().contains("cannot follow")
    });
    relay.error(write).is("08001", &new.port.to_string());
    relay.restart();
    relay.error(write).is("08001", "follows none of its hosts");
    assert_eq!(old.value("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_session_does_not_wait_for_a_silent_primary_that_the_relay_has_left() {
    let old = primary(cluster(Pg::V16));
    let new = old.pg.cluster().standby_of(&old);
    let link = Proxy::to(&old);
    let relay = relay_of_hosts(&[&link, &new]).start();
    let mut session = relay.connect();
    session.exec("INSERT INTO t (v) VALUES ('kept')");
    assert_same_data(&new, &old);
    new.wait_value(SLOT_COUNT, "1");
    link.freeze();
    session.send_query("SELECT count(*) FROM t");
    wait_until("the statement is under way", || link.is_holding());
    new.promote();
    let error = session.reply().error.unwrap();
    error.is("08006", "newer timeline");
    assert_eq!(relay.value("SELECT count(*) FROM t"), "1");
}
