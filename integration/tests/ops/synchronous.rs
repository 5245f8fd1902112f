//! Commits that wait for a primary's consumers.

use crate::*;

const STATES: &str =
    "SELECT application_name, sync_priority, sync_state FROM pg_stat_replication ORDER BY 1";

fn primary(names: &str) -> Walrelay {
    let server = Walrelay::primary().start();
    alter(&server, "synchronous_standby_names", names);
    server
}

fn wait_for_waiters(server: &Walrelay, count: u32) {
    let name = "walrelay_sync_waiting_commits";
    wait_metric(server, name, &[], |waiting| waiting == f64::from(count));
}

/// Sends a commit, and returns once it is durable and `waiters` commits wait for standbys.
fn blocked_commit(server: &Walrelay, level: &str, waiters: u32) -> Conn {
    let mut conn = server.connect_with(&[("synchronous_commit", level)]);
    conn.send_query(COMMIT);
    wait_for_waiters(server, waiters);
    // A commit starts to wait before its own flush, which this waits for.
    server.exec("CHECKPOINT");
    conn
}

/// Reports positions, and returns once the server has taken them.
fn report(standby: &mut Conn, [write, flush, apply]: [Lsn; 3]) {
    standby.feedback(write, flush, apply, true);
    while !matches!(standby.event(), Event::Keepalive { .. }) {}
}

/// Reads all that is durable, and returns its end.
fn catch_up(server: &Walrelay, standby: &mut Conn) -> Lsn {
    let end = server.flush_lsn();
    loop {
        let (start, bytes) = standby.next_data();
        if start.0 + bytes.len() as u64 >= end.0 {
            return end;
        }
    }
}

#[test]
fn pg_receivewal_takes_over_by_priority() {
    let server = primary("1 (b, c)");
    let start = |name| ReceiveWal::start(Pg::V15, &server, name, &["--synchronous"]);
    let mut first = blocked_commit(&server, "on", 1);
    let (mut b, _c, _d) = (start("B"), start("c"), start("d"));
    first.reply().ok();
    server.wait_value(STATES, "B|1|sync\nc|2|potential\nd|0|async");

    let (done, _) = Pgbench::start(Pg::V18, &server, COMMIT, &["-c8", "-t25"]).finish();
    assert_eq!(done, 200);
    let flushed = "SELECT flush_lsn FROM pg_stat_replication WHERE application_name = 'B'";
    assert_eq!(server.lsn(flushed), server.flush_lsn());

    b.process.signal(Signal::STOP);
    let mut stuck = blocked_commit(&server, "on", 1);
    b.process.signal(Signal::KILL);
    stuck.reply().ok();
    server.wait_value(STATES, "c|2|sync\nd|0|async");
    assert!(server.metrics().sum("walrelay_sync_wait_seconds_count") >= 202.0);
}

#[test]
fn a_quorum_can_mix_physical_and_logical_standbys() {
    let server = primary("ANY 2 (\"wal-1\", changes, absent)");
    let _wal = ReceiveWal::start(Pg::V18, &server, "wal-1", &["--synchronous"]);
    let mut first = blocked_commit(&server, "on", 1);
    assert_eq!(server.metrics().sum("walrelay_sync_quorum_missing"), 1.0);
    let mut changes = subscriber(&server, "changes");
    first.reply().ok();
    server.wait_value(STATES, "changes|1|quorum\nwal-1|1|quorum");
    server.exec("SELECT pg_logical_emit_message(true, 'test', 'seen')");
    assert!(changes.stdout().contains("content:seen"));
    assert_eq!(server.metrics().sum("walrelay_sync_quorum_missing"), 0.0);
    changes.stop(Signal::INT);
    wait_metric(&server, "walrelay_sync_quorum_missing", &[], |v| v == 1.0);
}

#[test]
fn each_level_waits_for_its_own_acknowledgement() {
    let server = primary("*");
    let start = server.flush_lsn();
    let mut standby = standby(&server, "any");
    for level in ["off", "local"] {
        server
            .connect_with(&[("synchronous_commit", level)])
            .exec(COMMIT);
    }
    let levels = [("remote_write", 1), ("on", 2), ("remote_apply", 3)];
    let commits = levels.map(|(level, waiters)| blocked_commit(&server, level, waiters));
    let end = catch_up(&server, &mut standby);
    let mut positions = [start; 3];
    for (level, mut commit) in commits.into_iter().enumerate() {
        assert!(!commit.has_input());
        positions[level] = end;
        report(&mut standby, positions);
        commit.reply().ok();
        wait_for_waiters(&server, 2 - level as u32);
    }
}

#[test]
fn feedback_beyond_the_log_releases_no_later_commit() {
    let server = primary("liar");
    let mut liar = standby(&server, "liar");
    report(&mut liar, [Lsn(u64::MAX / 2); 3]);
    let mut commit = blocked_commit(&server, "on", 1);
    let end = catch_up(&server, &mut liar);
    assert!(!commit.has_input());
    liar.acknowledge(end);
    commit.reply().ok();
}

#[test]
fn a_reload_releases_waiters() {
    let server = primary("absent");
    let _present = ReceiveWal::start(Pg::V18, &server, "present", &["--synchronous"]);
    for names in ["present", ""] {
        alter(&server, "synchronous_standby_names", "absent");
        let mut commit = blocked_commit(&server, "on", 1);
        alter(&server, "synchronous_standby_names", names);
        assert_eq!(commit.reply().ok().notices, []);
    }
}

#[test]
fn an_interrupted_wait_warns_as_postgresql_does() {
    let server = primary("absent");
    let postgres = Pg::V18
        .cluster()
        .set("synchronous_standby_names", "absent")
        .start();
    let on_postgres = || {
        let mut conn = postgres.connect();
        conn.send_query(COMMIT);
        let waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        postgres.wait_value(waiting, &conn.pid.to_string());
        conn
    };
    let interrupts: [fn(&Endpoint, &Conn); 2] = [
        |_, conn| conn.cancel(),
        |server, conn| server.exec(&format!("SELECT pg_terminate_backend({})", conn.pid)),
    ];
    for interrupt in interrupts {
        let (mut ours, mut theirs) = (blocked_commit(&server, "on", 1), on_postgres());
        interrupt(&server, &ours);
        interrupt(&postgres, &theirs);
        let (ours, theirs) = (ours.reply(), theirs.reply());
        assert_eq!(theirs.notices.len(), 1);
        assert_eq!(ours.notices, theirs.notices);
        assert_eq!((ours.tags, ours.status), (theirs.tags, theirs.status));
        wait_for_waiters(&server, 0);
    }

    let (mut ours, mut theirs) = (server.connect(), postgres.connect());
    for names in [
        "a",
        "a-b",
        "\"a-b\", *",
        "2 (a",
        "ANY (a)",
        "any 1(a,2)",
        "FIRST 0 (a)",
        "1 a",
        "a,,b",
        "\"a",
        "first",
        "1 (a) b",
        "é$",
        "$a",
        "7",
    ] {
        let sql = format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'");
        let code = |conn: &mut Conn| conn.query(&sql).error.map(|error| error.code);
        assert_eq!(code(&mut ours), code(&mut theirs), "{names}");
    }
}

#[test]
fn shutdown_never_answers_a_commit_that_no_standby_has() {
    let mut server = primary("absent");
    let mut commit = blocked_commit(&server, "on", 1);
    server.stop();
    let reply = commit.reply();
    assert_eq!((reply.tags.len(), reply.status), (0, None));
    reply.notices[0].is("57P01", "canceling the wait for synchronous replication");
}
