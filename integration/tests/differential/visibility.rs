//! A new slot and a copy made after it hold every commit between them, also one that is in the WAL
//! and not yet visible.

use super::*;

const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
const CHECKING: &str = "SELECT count(*) FROM pg_stat_activity \
                        WHERE usename = 'relay' AND query ~ 'backend_xid|replay_lsn.. >='";
const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

fn create(name: &str) -> String {
    format!("SELECT pg_create_logical_replication_slot('{name}', 'test_decoding')")
}

/// A rig with the table `t` and a first slot.
fn rig_with(cluster: PostgresBuilder, relay: fn(WalrelayBuilder) -> WalrelayBuilder) -> Rig {
    let rig = Rig::with(cluster, relay);
    rig.upstream
        .exec("CREATE TABLE t (k int); GRANT SELECT ON t TO relay");
    rig.reader("postgres").logical().exec(CREATE_SLOT);
    rig
}

fn set_standby_names(upstream: &mut Postgres, names: &str) {
    upstream.set("synchronous_standby_names", names);
    upstream.wait_value("SHOW synchronous_standby_names", names);
    // Commits wait only once the checkpointer has reloaded too.
    upstream.exec("CHECKPOINT");
}

/// Runs `commit` until it waits for the standby `name`, and the relay has its record.
fn stall(upstream: &mut Postgres, relay: &Endpoint, name: &str, commit: &str) -> Conn {
    set_standby_names(upstream, name);
    let mut committer = upstream.connect();
    committer.send_query(commit);
    upstream.wait_value(WAITING, "1");
    catch_up(relay, upstream);
    committer
}

/// Returns once the relay has polled `server` several times for this creation, which is not over.
#[track_caller]
fn assert_held(creation: &Conn, server: &Endpoint) {
    let polled = CHECKING.replace("count(*)", "max(query_start - backend_start) > '100 ms'");
    wait_until("the relay polled", || {
        assert!(!creation.has_input(), "the slot did not wait");
        server.rows(&polled) == ["t"]
    });
}

#[test]
fn a_later_slot_waits_for_a_commit_that_waits_for_a_standby() {
    for pg in [Pg::V15, Pg::V18] {
        let mut rig = rig_with(pg.cluster(), |relay| relay);
        let reader = rig.reader("postgres");
        let command =
            "CREATE_REPLICATION_SLOT s2 TEMPORARY LOGICAL pgoutput (SNAPSHOT 'nothing', TWO_PHASE)";
        rig.upstream
            .exec("BEGIN; INSERT INTO t VALUES (2); PREPARE TRANSACTION 'p'");
        for (rows, commit, creation) in [
            ("1", "INSERT INTO t VALUES (1)", &*create("s1")),
            ("2", "COMMIT PREPARED 'p'", command),
        ] {
            let mut committer = stall(&mut rig.upstream, &rig.relay, "absent", commit);
            // What the relay knew of the commit is gone, and the other slot is past it.
            reader.exec("SELECT FROM pg_logical_slot_get_changes('first', NULL, NULL)");
            rig.relay.restart();
            let mut consumer = reader.logical();
            consumer.send_query(creation);
            assert_held(&consumer, &rig.upstream);
            set_standby_names(&mut rig.upstream, "");
            assert_eq!(consumer.reply().ok().notices, []);
            assert_eq!(consumer.value("SELECT count(*) FROM t"), rows);
            committer.reply().ok();
        }
    }
}

#[test]
fn a_later_slot_does_not_wait_for_open_transactions_or_other_databases() {
    let mut rig = rig_with(Pg::V17.cluster(), |relay| relay);
    let (upstream, reader) = (&mut rig.upstream, rig.relay.login("relay", None));
    upstream.exec("CREATE DATABASE other");
    upstream.exec("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'p'");
    set_standby_names(upstream, "absent");
    let mut elsewhere = upstream.db("other").connect();
    elsewhere.send_query("CREATE TABLE u ()");
    upstream.wait_value(WAITING, "1");
    // Nothing has flushed this one's records.
    let mut open = upstream.connect();
    open.exec("BEGIN; SAVEPOINT s; INSERT INTO t VALUES (2)");
    let mut idle = upstream.login("relay", None).connect();
    idle.exec("BEGIN; SELECT pg_current_xact_id()");

    reader.exec(&create("later"));
    set_standby_names(upstream, "");
    open.exec("COMMIT");
    upstream.exec("COMMIT PREPARED 'p'");
    let inserts = "SELECT count(*) FROM pg_logical_slot_peek_changes('later', NULL, NULL) \
                   WHERE data LIKE '%INSERT%'";
    assert_eq!(reader.value(inserts), "2");
}

#[test]
fn the_wait_can_be_cancelled_and_needs_no_free_connection() {
    let cluster = Pg::V16.cluster().set("max_connections", "8");
    let mut rig = rig_with(cluster, |relay| relay);
    let insert = "INSERT INTO t VALUES (1)";
    let _committer = stall(&mut rig.upstream, &rig.relay, "absent", insert);
    // Only superusers get the last three.
    let _others = [(); 4].map(|()| rig.upstream.connect());
    let mut consumer = rig.reader("postgres").connect();
    consumer.send_query(&create("cancelled"));
    assert_held(&consumer, &rig.upstream);
    consumer.cancel();
    consumer.reply().error.unwrap().is("57014", "canceling");
    rig.relay.wait_value(SLOTS, "1");
    rig.upstream.wait_value(CHECKING, "0");
}

#[test]
fn a_relay_that_commits_wait_for_does_not_wait_for_itself() {
    let mut rig = rig_with(Pg::V18.cluster(), |relay| relay);
    let reader = rig.reader("postgres");
    set_standby_names(&mut rig.upstream, "walrelay");
    let args = ["-c2", "-R200", "-T600"];
    let load = Pgbench::start(Pg::V18, &rig.upstream, "INSERT INTO t VALUES (0)", &args);
    rig.upstream.wait_value("SELECT count(*) > 0 FROM t", "t");
    (0..3).for_each(|n| reader.exec(&create(&format!("busy_{n}"))));
    stop_writing(&rig.upstream, load);

    // The relay now waits for a consumer that has no slot yet.
    rig.relay
        .reconfigure(|relay| relay.set("synchronous_standby_names", "consumer"));
    rig.relay.restart();
    reader.exec(&create("while_nothing_waits"));
    let insert = "INSERT INTO t VALUES (1)";
    let _committer = stall(&mut rig.upstream, &rig.relay, "walrelay", insert);
    let error = reader.error(&create("consumer"));
    error.is("55000", "synchronous standbys are missing");
}

#[test]
fn a_first_slot_waits_for_ddl_that_waits_for_a_standby() {
    let mut rig = Rig::start(Pg::V18);
    rig.upstream.exec("CREATE TABLE t (k int)");
    let ddl = "ALTER TABLE t RENAME k TO n; INSERT INTO t VALUES (1)";
    let _committer = stall(&mut rig.upstream, &rig.relay, "absent", ddl);
    // Replaying from the redo pointer cannot make up for a reading that misses the commit.
    rig.upstream.exec("CHECKPOINT");
    let mut reader = rig.reader("postgres").logical();
    reader.send_query(CREATE_SLOT);
    await_polling(&rig.upstream);
    set_standby_names(&mut rig.upstream, "");
    reader.reply().ok();
    let pair = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO t VALUES (2)");
    pair.compare("").shows(&["n[integer]:2"]);
}

#[test]
fn behind_a_standby_a_slot_waits_for_its_replay_and_for_its_primary() {
    let mut primary = Pg::V17.start();
    primary.exec("CREATE TABLE t (k int); CREATE ROLE relay LOGIN REPLICATION");
    let standby = Pg::V17.cluster().standby_of(&primary);
    let hosts = conninfo_of(&[&standby, &primary]) + " user=relay target_session_attrs=standby";
    let relay = Walrelay::primary()
        .args(&["--upstream", &hosts, "--auth", "trust"])
        .start();
    let mut consumer = relay.connect();
    consumer.exec(&create("first"));

    standby.exec("SELECT pg_wal_replay_pause()");
    standby.wait_value("SELECT pg_get_wal_replay_pause_state()", "paused");
    let _committer = stall(&mut primary, &relay, "absent", "INSERT INTO t VALUES (1)");
    consumer.send_query(&create("later"));
    assert_held(&consumer, &standby);
    standby.exec("SELECT pg_wal_replay_resume()");
    assert_held(&consumer, &primary);
    set_standby_names(&mut primary, "");
    consumer.reply().ok();
    for server in [&primary, &standby] {
        assert_eq!(server.value("SELECT count(*) FROM t"), "1");
    }
}

#[test]
fn a_wait_that_a_restart_interrupts_starts_over() {
    let mut rig = rig_with(Pg::V18.cluster(), |relay| relay);
    let insert = "INSERT INTO t VALUES (1)";
    let _committer = stall(&mut rig.upstream, &rig.relay, "absent", insert);
    let mut consumer = rig.reader("postgres").connect();
    consumer.send_query(&create("later"));
    assert_held(&consumer, &rig.upstream);
    rig.upstream.crash();
    rig.upstream.start();
    consumer.reply().ok();
    assert_eq!(consumer.value("SELECT count(*) FROM t"), "1");
}

#[test]
fn during_an_outage_a_slot_is_made_with_a_warning() {
    let mut rig = rig_with(Pg::V18.cluster(), |relay| relay);
    let reader = rig.reader("postgres");
    rig.upstream.stop();
    let notices = reader.connect().query(&create("later")).ok().notices;
    assert_eq!(notices.len(), 1);
    notices[0].is("55000", "could not check that the commits");
    let mut command = Walrelay::command();
    command.args(["slots", "--server", &reader.conninfo()]);
    let output = command.args(["create", "by_cli", "-P", "pgoutput"]).run();
    assert!(output.stderr.contains("warning: could not check"));
    output.ok();
    rig.upstream.start();
    rig.upstream.exec("INSERT INTO t VALUES (1)");
    let changes = "SELECT count(*) FROM pg_logical_slot_peek_changes('later', NULL, NULL)";
    reader.wait_value(changes, "3");
}
