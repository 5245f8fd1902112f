//! How often a relay that keeps up flushes and acknowledges.

use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::*;

const STATUS_UPDATES: &str = "walrelay_upstream_status_updates_total";
const SYNCS: &str = "walrelay_wal_fsync_seconds_count";
const ROW: &str = "INSERT INTO t (v) VALUES ('v')";

/// Commits 200 transactions, each once the relay has the one before. Returns the relay's status
/// updates for each of them.
fn updates_per_commit(server: &Postgres, relay: &Walrelay) -> f64 {
    let (mut client, mut probe) = (server.connect(), relay.physical());
    let (before, started) = (relay.metrics().sum(STATUS_UPDATES), Instant::now());
    for _ in 0..200 {
        let written = client.lsn("SELECT pg_logical_emit_message(true, 'p', 'm')");
        while probe.flush_lsn() <= written {
            assert!(started.elapsed() < DEADLINE, "the relay does not keep up");
        }
    }
    (relay.metrics().sum(STATUS_UPDATES) - before) / 200.0
}

fn wait_until_lazy(server: &Postgres, relay: &Walrelay) {
    wait_until("acknowledgements are gathered", || {
        updates_per_commit(server, relay) < 0.5
    });
}

fn wait_until_acknowledged(server: &Postgres) {
    let end = server.flush_lsn();
    wait_until("the end is acknowledged", || slot_position(server) >= end);
}

#[test]
fn dense_traffic_is_acknowledged_lazily_and_to_its_end() {
    let builder = cluster(Pg::V15).set("wal_sender_timeout", "0");
    let mut server = primary(builder);
    // Nothing but progress makes this relay report.
    let mut relay = relay(&server)
        .set("wal_receiver_status_interval", "0")
        .set("wal_receiver_timeout", "0")
        .start();
    catch_up(&relay, &server);
    wait_until_lazy(&server, &relay);
    wait_until_acknowledged(&server);
    server.wait_value(
        "SELECT application_name FROM pg_stat_replication",
        "walrelay",
    );
    assert!(!server.log().contains("ERROR"), "{}", server.log());

    wait_until_lazy(&server, &relay);
    let end = relay.flush_lsn();
    relay.stop();
    wait_until("the relay's last word arrives", || {
        slot_position(&server) >= end
    });

    relay.start();
    wait_until_lazy(&server, &relay);
    server.stop();
}

#[test]
fn commits_that_begin_to_wait_for_the_relay_are_acknowledged_at_once() {
    let mut server = primary(cluster(Pg::V18));
    let relay = following(&server);
    wait_until_lazy(&server, &relay);
    server.set("synchronous_standby_names", "walrelay");
    let state = "SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walrelay'";
    server.wait_value(state, "sync");
    server.exec("CHECKPOINT");
    // Lazy acknowledgements would take four seconds.
    wait_until("commits are quick", || {
        let started = Instant::now();
        updates_per_commit(&server, &relay);
        started.elapsed() < Duration::from_secs(2)
    });
}

#[test]
fn an_upstream_that_may_wait_for_the_relay_hears_of_every_flush() {
    for (name, value) in [
        ("synchronous_standby_names", "ANY 1 (other, walrelay)"),
        ("synchronized_standby_slots", "walrelay"),
        // The stream takes the only sender, so the relay cannot ask.
        ("max_wal_senders", "1"),
    ] {
        let builder = cluster(Pg::V18).set("synchronous_commit", "local");
        let server = primary(builder.set("log_connections", "on").set(name, value));
        let relay = relay(&server).start();
        server.wait_value("SELECT state FROM pg_stat_replication", "streaming");
        let logged = server.log().len();
        wait_until("the relay has asked", || {
            updates_per_commit(&server, &relay);
            let log = server.log().split_off(logged);
            log.contains("walrelay settings check") || log.contains("exceeds \"max_wal_senders\"")
        });
        assert!(updates_per_commit(&server, &relay) > 0.9, "{name}");
    }
}

#[test]
fn commit_delay_gathers_flushes_and_loses_nothing() {
    let server = primary(cluster(Pg::V17));
    let relay = relay(&server).set("commit_delay", "50000").start();
    let from = catch_up(&relay, &server);
    assert_eq!(relay.physical().value("SHOW commit_delay"), "50ms");
    let (before, started) = (relay.metrics().sum(SYNCS), Instant::now());
    Pgbench::start(server.pg, &server, ROW, &["-R300", "-t300"]).finish();
    catch_up(&relay, &server);
    let syncs = relay.metrics().sum(SYNCS) - before;
    // A few more are allowed for the first flush and the ends of segments.
    let most = started.elapsed().as_secs_f64() / 0.05 + 4.0;
    assert!((1.0..=most).contains(&syncs), "{syncs} syncs, not {most}");

    insert(&server, 20_000);
    assert_same_wal(&relay, &server, from);
    wait_until_acknowledged(&server);
}

/// How often the relay's decoder thread has gone to sleep.
fn decoder_sleeps(relay: &mut Walrelay) -> f64 {
    let pid = relay.process().pid();
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let mut tasks = tasks.map(Result::unwrap);
    let is_decoder = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "decoder\n")
    };
    let thread = tasks.find(is_decoder).unwrap().file_name();
    let status = format!("task/{}/status", thread.display());
    Usage::field(pid, &status, "voluntary_ctxt_switches:")
}

#[test]
fn dense_traffic_is_decoded_and_sent_without_waking_the_decoder() {
    let server = primary(cluster(Pg::V18));
    let mut relay = following(&server);
    for side in [&*server, &*relay] {
        side.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    }
    let (mut client, mut consumer) = (server.connect(), relay.logical());
    consumer.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
    let (mut ours, mut round) = (Vec::new(), 0);
    let mut commit = |sql: &str| {
        client.exec(sql);
        loop {
            let line = String::from_utf8(consumer.next_data().1.to_vec()).unwrap();
            ours.push(line.clone());
            if line.starts_with("COMMIT") {
                break;
            }
        }
    };
    wait_until("the receiver does the decoder's work", || {
        round += 1;
        let before = decoder_sleeps(&mut relay);
        (0..100).for_each(|_| commit(ROW));
        commit(&format!("ALTER TABLE t ADD c{round} int DEFAULT {round}"));
        (0..100).for_each(|_| commit(ROW));
        decoder_sleeps(&mut relay) - before < 50.0
    });
    commit(&format!("{INSERT}(1, 5000)"));
    commit(ROW);
    let theirs = server.rows("SELECT data FROM pg_logical_slot_get_changes('s', NULL, NULL)");
    assert!(ours == theirs, "the relay delivered other data");
}
