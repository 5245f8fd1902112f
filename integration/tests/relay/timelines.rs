//! Promotions, standbys as upstreams, chains, and lists of hosts.

use walrelay_integration::*;

use crate::*;

fn relay_of_hosts(hosts: &[&Endpoint]) -> WalrelayBuilder {
    let ports: Vec<String> = hosts.iter().map(|host| host.port.to_string()).collect();
    let names = vec!["127.0.0.1"; hosts.len()].join(",");
    let conninfo = format!("host={names} port={} user=postgres", ports.join(","));
    (Walrelay::primary().args(&["--upstream", &conninfo, "--auth", "trust"]))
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
