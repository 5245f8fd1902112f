//! A relay that had run ahead of the promoted standby.

use walrelay_integration::*;

use crate::*;

#[test]
fn exactly_the_slots_that_were_taken_past_the_fork_are_invalidated() {
    for (pg, crashes) in [(Pg::V15, true), (Pg::V18, false)] {
        let mut pair = Pair::start(pg);
        pair.old.exec("CREATE DATABASE quiet");
        let mut relay = pair.relay("postgres");
        let quiet = relay.db("quiet");
        for name in ["unread", "stopped_short", "got_data", "peeked", "advanced"] {
            create_slot(&relay, name);
        }
        create_slot(&quiet, "got_keepalive");

        let mut unfinished = pair.old.connect();
        unfinished.exec("BEGIN; INSERT INTO t VALUES (-1)");
        pair.old.exec("INSERT INTO t VALUES (1)");
        let early = inserts(&mut stream(&relay, "stopped_short"), pair.old.flush_lsn());
        assert_eq!(early, ["id[integer]:1"]);
        relay.wait_value(
            "SELECT count(*) FROM pg_replication_slots WHERE active",
            "0",
        );
        pair.isolate_standby();

        unfinished.exec("COMMIT");
        pair.old
            .exec("ALTER TABLE t ADD lost text; INSERT INTO t VALUES (-2, repeat('x', 9))");
        pair.old
            .exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 2000000))");
        let end = pair.old.flush_lsn();
        let (mut got_data, mut got_keepalive) =
            (stream(&relay, "got_data"), stream(&quiet, "got_keepalive"));
        assert_eq!(inserts(&mut got_data, end).len(), 3);
        assert!(got_keepalive.read_logical(end).is_empty());
        relay.exec("SELECT count(*) FROM pg_logical_slot_peek_changes('peeked', NULL, NULL)");
        relay.exec(&format!(
            "SELECT pg_replication_slot_advance('advanced', '{end}')"
        ));
        create_slot(&relay, "created_late");
        relay.db("walrelay").exec("CHECKPOINT");
        if crashes {
            relay.kill();
            relay.start();
        }

        pair.fail_over(&relay);
        let lost = [
            "advanced",
            "created_late",
            "got_data",
            "got_keepalive",
            "peeked",
        ];
        assert_eq!(relay.rows(LOST_SLOTS), lost);
        relay.wait_value(
            "SELECT count(*) FROM pg_replication_slots WHERE active",
            "0",
        );
        let error = quiet
            .logical()
            .error("START_REPLICATION SLOT got_keepalive LOGICAL 0/0");
        assert!(
            error.code == "55000" && error.detail.contains("left timeline 1 at"),
            "{error:?}"
        );

        // This reuses the lost transactions' identifiers, and the lost column's number.
        pair.new
            .exec("ALTER TABLE t ADD kept int; INSERT INTO t VALUES (2, 7)");
        let expected = ["id[integer]:1", "id[integer]:2 kept[integer]:7"];
        assert_eq!(
            inserts(&mut stream(&relay, "unread"), pair.new.flush_lsn()),
            expected
        );
        relay.kill();
        relay.start();
        assert_eq!(
            inserts(&mut stream(&relay, "stopped_short"), pair.new.flush_lsn()),
            expected
        );
        assert_eq!(relay.rows(LOST_SLOTS), lost);
    }
}

#[test]
fn a_fork_before_the_catalogs_were_read_leaves_new_slots_a_fresh_start() {
    let mut pair = Pair::start(Pg::V16);
    let relay = pair.relay("postgres");
    pair.isolate_standby();
    pair.old.exec("ALTER TABLE t RENAME id TO lost");
    create_slot(&relay, "early");
    pair.fail_over(&relay);
    assert_eq!(relay.rows(LOST_SLOTS), ["early"]);
    create_slot(&relay, "fresh");
    pair.new.exec("INSERT INTO t VALUES (1)");
    assert_eq!(
        inserts(&mut stream(&relay, "fresh"), pair.new.flush_lsn()),
        ["id[integer]:1"]
    );
}

#[test]
fn a_stream_runs_on_through_a_switchover() {
    let mut pair = Pair::start(Pg::V17);
    let relay = pair.relay("postgres");
    create_slot(&relay, "live");
    let mut live = stream(&relay, "live");
    pair.old.exec("INSERT INTO t VALUES (1)");
    pair.old.stop();
    pair.new.promote();
    pair.new.exec("INSERT INTO t VALUES (2)");
    assert_eq!(
        inserts(&mut live, pair.new.flush_lsn()),
        ["id[integer]:1", "id[integer]:2"]
    );
}

#[test]
fn a_start_from_the_old_primary_past_the_fork_is_refused() {
    let mut pair = Pair::start(Pg::V17);
    let mut relay = pair.relay("postgres");
    create_slot(&relay, "adopted");
    create_slot(&relay, "own");
    relay.exec("SELECT pg_create_logical_replication_slot('plain', 'pgoutput')");
    pair.isolate_standby();
    pair.old.exec("INSERT INTO t VALUES (-1)");
    let elsewhere = pair.old.flush_lsn();
    pair.fail_over(&relay);
    pair.new.exec("INSERT INTO t VALUES (1)");
    let start = |slot: &str, at: Lsn| format!("START_REPLICATION SLOT {slot} LOGICAL {at}");
    let error = relay.logical().error(&start("adopted", elsewhere));
    error.is("55000", "abandoned timeline");
    let two_phase = "(proto_version '3', publication_names 'p', two_phase 'on')";
    relay
        .logical()
        .error(&format!("{} {two_phase}", start("plain", elsewhere)))
        .is("55000", "abandoned timeline");
    let turned_on = "SELECT count(*) FROM pg_replication_slots WHERE two_phase";
    assert_eq!(relay.value(turned_on), "0");

    // What the relay itself gave out stays good, also if it was never confirmed.
    let (mut own, reached) = (stream(&relay, "own"), pair.new.flush_lsn());
    assert_eq!(inserts(&mut own, reached), ["id[integer]:1"]);
    relay.kill();
    relay.start();
    pair.new.exec("INSERT INTO t VALUES (2)");
    let mut resumed = relay.logical();
    resumed.start_stream(&start("own", reached));
    assert_eq!(
        inserts(&mut resumed, pair.new.flush_lsn()),
        ["id[integer]:2"]
    );
}

#[test]
fn an_advance_that_waits_through_a_fork_passes_nothing_of_the_new_primary() {
    let pair = Pair::start(Pg::V18);
    let link = Proxy::to(&pair.old);
    let relay = pair.relay_through(&link, "postgres");
    create_slot(&relay, "moved");
    link.freeze();
    pair.isolate_standby();
    pair.old
        .exec("INSERT INTO t SELECT -g FROM generate_series(1, 1000) g");
    let (mut mover, lost) = (relay.connect(), pair.old.flush_lsn());
    mover.send_query(&format!(
        "SELECT pg_replication_slot_advance('moved', '{lost}')"
    ));
    wait_until("the advance has begun", || {
        mover.has_input() || relay.value("SELECT active FROM pg_replication_slots") == "t"
    });

    pair.new.promote();
    pair.new.exec("INSERT INTO t VALUES (1)");
    // It fails if the fork comes before it gives up on the old primary, and falls short otherwise.
    if let Some(error) = mover.reply().error {
        error.is("40001", "timeline switch");
    }
    wait_for_switch(&relay);
    assert_eq!(
        inserts(&mut stream(&relay, "moved"), pair.new.flush_lsn()),
        ["id[integer]:1"]
    );
}

#[test]
fn a_fork_amid_the_records_of_a_database_without_slots_loses_nothing() {
    let mut pair = Pair::start(Pg::V17);
    pair.old.exec("CREATE DATABASE other");
    let fill = "INSERT INTO t SELECT generate_series(1, 20000)";
    pair.old.db("other").exec("CREATE TABLE t (id int)");
    let relay = pair.relay("postgres");
    create_slot(&relay, "unread");
    let mut other = pair.old.db("other").connect();
    other.exec(&format!("BEGIN; {fill}"));
    pair.old.exec("INSERT INTO t VALUES (1)");
    pair.isolate_standby();
    other.exec(&format!("{fill}; COMMIT"));
    catch_up(&relay, &pair.old);
    // Creating a slot waits until the decoder has passed all that.
    create_slot(&relay, "late");

    pair.fail_over(&relay);
    assert_eq!(relay.rows(LOST_SLOTS), ["late"]);
    pair.new.db("other").exec(fill);
    pair.new.exec("INSERT INTO t VALUES (2)");
    create_slot(&relay.db("other"), "fresh");
    pair.new.db("other").exec("INSERT INTO t VALUES (3)");
    let end = pair.new.flush_lsn();
    assert_eq!(
        inserts(&mut stream(&relay, "unread"), end),
        ["id[integer]:1", "id[integer]:2"]
    );
    assert_eq!(
        inserts(&mut stream(&relay.db("other"), "fresh"), end),
        ["id[integer]:3"]
    );
}

#[test]
fn history_is_that_of_the_timeline_that_survives() {
    let mut pair = Pair::start(Pg::V18);
    let relay = pair.relay("postgres");
    for name in ["keeper", "saw_too_much"] {
        create_slot(&relay, name);
    }
    pair.old.exec("INSERT INTO t VALUES (1)");
    pair.isolate_standby();
    let between = pair.old.value("SELECT now()");
    pair.old.exec("INSERT INTO t VALUES (-1)");
    relay.exec("SELECT count(*) FROM pg_logical_slot_get_changes('saw_too_much', NULL, NULL)");
    relay.exec("SELECT walrelay_rewind_slot('saw_too_much', 'oldest')");
    relay.exec("SELECT walrelay_create_slot_at('saw_nothing', 'test_decoding', 'oldest')");
    let arguments = [
        "changes",
        "--follow",
        "--from",
        "oldest",
        "--server",
        &relay.conninfo(),
    ];
    let mut follower = Walrelay::command().args(arguments).start();
    follower.wait_for_output("id=-1");

    pair.fail_over(&relay);
    assert_eq!(relay.rows(LOST_SLOTS), ["saw_too_much"]);
    let stderr = follower.wait().stderr;
    assert!(stderr.contains("a failover has undone"), "{stderr}");
    pair.new.exec("INSERT INTO t VALUES (2)");
    let read = |slot| inserts(&mut stream(&relay, slot), pair.new.flush_lsn());
    assert_eq!(read("saw_nothing"), ["id[integer]:1", "id[integer]:2"]);
    relay.exec("SELECT pg_replication_slot_advance('keeper', 'FFFF/0')");
    relay.exec(&format!(
        "SELECT walrelay_rewind_slot('keeper', '{between}')"
    ));
    assert_eq!(read("keeper"), ["id[integer]:2"]);
}
