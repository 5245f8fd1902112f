//! A relay as its upstream's synchronous standby.

use std::time::Duration;

use walrelay_integration::*;

use crate::*;

const POSITIONS: &str = "SELECT write_lsn, flush_lsn, replay_lsn FROM pg_stat_replication \
                         WHERE application_name = 'walrelay'";

fn wait_for_the_relay_in_commits(server: &mut Postgres) {
    server.set("synchronous_standby_names", "walrelay");
    server.wait_value("SELECT sync_state FROM pg_stat_replication", "sync");
    // Commits wait only once the checkpointer has reloaded too.
    server.exec("CHECKPOINT");
}

#[test]
fn a_commit_that_waited_for_the_relay_survives_its_kill() {
    let mut server = primary(cluster(Pg::V16));
    let mut relay = following(&server);
    wait_for_the_relay_in_commits(&mut server);
    let mut client = server.connect();
    for level in ["remote_write", "on", "remote_apply"] {
        client.exec(&format!("SET synchronous_commit = {level}"));
        let written = client.lsn("SELECT pg_logical_emit_message(true, 'p', 'm')");
        assert!(relay.flush_lsn() > written);
    }
    let written = client.lsn("SELECT pg_logical_emit_message(true, 'p', 'm')");
    relay.kill();
    server.crash();
    relay.start();
    assert!(relay.flush_lsn() > written);
}

#[test]
fn the_upstream_hears_only_what_the_relays_quorum_has() {
    let mut server = primary(cluster(Pg::V18));
    let relay = relay(&server)
        .set("synchronous_standby_names", "far")
        .start();
    let start = catch_up(&relay, &server);
    assert_eq!(server.rows(POSITIONS), ["||"]);

    let mut far = relay.connect_with(&[("replication", "true"), ("application_name", "far")]);
    far.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
    far.acknowledge(start);
    wait_for_the_relay_in_commits(&mut server);
    let mut committers = ["remote_write", "on", "remote_apply"].map(|level| {
        let mut client = server.connect();
        client.exec(&format!("SET synchronous_commit = {level}"));
        client.send_query("SELECT pg_logical_emit_message(true, 'p', 'm')");
        client
    });
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    server.wait_value(waiting, "3");
    let end = catch_up(&relay, &server);
    far.read_wal(start, end);
    let steps = [[end, start, start], [end, end, start], [end, end, end]];
    for (done, [write, flush, apply]) in steps.into_iter().enumerate() {
        far.feedback(write, flush, apply, false);
        committers[done].reply().ok();
        assert_eq!(server.rows(POSITIONS), [format!("{write}|{flush}|{apply}")]);
        assert_eq!(server.value(waiting), (2 - done).to_string());
    }
}

#[test]
fn a_missing_quorum_does_not_hold_up_the_upstreams_shutdown() {
    let mut server = primary(cluster(Pg::V15));
    let mut standby = server.pg.cluster().standby_of(&server);
    let relays = [&server, &standby].map(|upstream| {
        let relay = relay(upstream)
            .set("synchronous_standby_names", "absent")
            .start();
        catch_up(&relay, upstream);
        relay
    });
    let before = slot_position(&server);
    insert(&server, 100);
    std::thread::scope(|scope| {
        scope.spawn(|| standby.stop());
        server.stop();
    });
    for mut relay in relays {
        relay.process().wait_for_output("which is shutting down");
    }
    server.start();
    assert_eq!(slot_position(&server), before);
}

#[test]
fn a_shutdown_is_recognised_over_a_slow_link() {
    let mut server = primary(cluster(Pg::V17));
    let link = Proxy::to(&server);
    let builder = relay(&link).set("synchronous_standby_names", "absent");
    let mut relay = builder.start();
    catch_up(&relay, &server);
    link.delay(Duration::from_millis(400));
    server.stop();
    relay.process().wait_for_output("which is shutting down");
}

#[test]
fn wal_past_a_fork_does_not_count_for_the_new_timeline() {
    let mut old = primary(cluster(Pg::V17));
    let lagging = Proxy::to(&old);
    let new = old
        .pg
        .cluster()
        .set("wal_keep_size", "1GB")
        .standby_of(&lagging);
    let address = Proxy::to(&old);
    let relay = relay(&address)
        .set("synchronous_standby_names", "far")
        .start();
    let start = catch_up(&relay, &old);
    let mut far = relay.connect_with(&[("replication", "true"), ("application_name", "far")]);
    far.start_stream(&format!("START_REPLICATION PHYSICAL {start} TIMELINE 1"));
    insert(&old, 1);
    assert_same_data(&new, &old);
    lagging.cut();
    insert(&old, 1000);
    let lost = catch_up(&relay, &old);
    far.read_wal(start, lost);
    far.acknowledge(start);

    old.crash();
    new.promote();
    let fork = new.lsn("SELECT pg_last_wal_replay_lsn()");
    address.retarget(&new);
    insert(&new, 2000);
    assert!(catch_up(&relay, &new) > lost);
    far.acknowledge(lost);
    let reported = "SELECT flush_lsn FROM pg_stat_replication";
    relay.wait_value(reported, &fork.to_string());
    assert!(new.lsn(reported) <= fork);
}
