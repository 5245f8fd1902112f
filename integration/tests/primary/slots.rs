//! How long slots live, and how far feedback moves them.

use super::*;

const LIST: &str = "SELECT slot_name, plugin, database, restart_lsn IS NULL, confirmed_flush_lsn, two_phase \
                    FROM pg_replication_slots ORDER BY 1";

#[test]
fn created_and_dropped_slots_stay_so_after_kill_9_and_temporary_ones_go() {
    let mut server = primary().start();
    let mut conn = server.logical();
    conn.exec("CREATE_REPLICATION_SLOT bare PHYSICAL");
    conn.exec("CREATE_REPLICATION_SLOT reserved PHYSICAL (RESERVE_WAL)");
    conn.exec("CREATE_REPLICATION_SLOT logical LOGICAL pgoutput (TWO_PHASE, SNAPSHOT 'nothing')");
    conn.exec("CREATE_REPLICATION_SLOT dropped PHYSICAL");
    conn.exec("DROP_REPLICATION_SLOT dropped");
    let lasting = server.rows(LIST);
    assert_eq!(lasting.len(), 3);
    conn.exec("CREATE_REPLICATION_SLOT passing TEMPORARY PHYSICAL (RESERVE_WAL)");
    let identity =
        |server: &Endpoint| server.physical().query("IDENTIFY_SYSTEM").rows[0][..2].to_vec();
    let before = identity(&server);
    server.kill();
    server.start();
    assert_eq!(server.rows(LIST), lasting);
    assert_eq!(identity(&server), before);
}

#[test]
fn acknowledged_positions_survive_a_clean_restart() {
    let mut server = primary().start();
    server.exec("SELECT pg_create_physical_replication_slot('p', true)");
    let slot = RecvLogical::new(Pg::V18, &server, "l").create("test_decoding");
    let end = commit(&mut server.connect(), "first", 1);
    assert!(slot.until(end, &[]).contains("first"));
    let mut stream = server.physical();
    stream.start_stream(&format!("START_REPLICATION SLOT p {end}"));
    stream.acknowledge(end);
    stream.end_stream().ok();
    server.wait_value(&slot_column("l", "active"), "f");
    server.restart();
    assert_eq!(server.lsn(&slot_column("p", "restart_lsn")), end);
    let output = slot.until(commit(&mut server.connect(), "second", 1), &[]);
    assert!(
        output.contains("second") && !output.contains("first"),
        "{output}"
    );
}

#[test]
fn a_temporary_slot_is_active_while_idle_and_goes_with_its_connection_or_an_error() {
    let server = primary().start();
    let mut conn = server.logical();
    for kind in ["PHYSICAL", "LOGICAL pgoutput (SNAPSHOT 'nothing')"] {
        conn.exec(&format!("CREATE_REPLICATION_SLOT s TEMPORARY {kind}"));
        let holder = slot_column("s", "temporary, active, active_pid");
        assert_eq!(server.value(&holder), format!("t|t|{}", conn.pid));
        conn.error("SELECT 1 / 0");
        assert!(server.rows(LIST).is_empty());
    }
    conn.exec("CREATE_REPLICATION_SLOT s TEMPORARY PHYSICAL");
    drop(conn);
    server.wait_value(LIST, "");
}

#[test]
fn dropping_with_wait_waits_for_the_holder_and_can_be_cancelled() {
    let server = primary().start();
    let mut holder = server.physical();
    holder.exec("CREATE_REPLICATION_SLOT s PHYSICAL");
    holder.start_stream(&format!("START_REPLICATION SLOT s {}", server.flush_lsn()));
    let mut dropper = server.physical();
    dropper.send_query("DROP_REPLICATION_SLOT s WAIT");
    wait_until("the cancel takes effect", || {
        dropper.cancel();
        dropper.has_input()
    });
    dropper
        .reply()
        .error
        .unwrap()
        .is("57014", "canceling statement due to user request");

    let mut dropper = server.physical();
    dropper.send_query("DROP_REPLICATION_SLOT s WAIT");
    assert_eq!(server.rows(LIST).len(), 1);
    drop(holder);
    assert_eq!(dropper.reply().ok().tags, ["DROP_REPLICATION_SLOT"]);
    assert!(server.rows(LIST).is_empty());
}

#[test]
fn a_confirmed_position_never_moves_back() {
    let server = primary().start();
    let mut conn = server.logical();
    conn.exec("CREATE_REPLICATION_SLOT s LOGICAL test_decoding (SNAPSHOT 'nothing')");
    let earlier = commit(&mut server.connect(), "test", 1);
    let end = commit(&mut server.connect(), "test", 1);
    conn.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
    conn.read_logical(end);
    // psycopg2 reports a flush position and no write position.
    conn.feedback(Lsn(0), end, Lsn(0), false);
    conn.acknowledge(earlier);
    conn.end_stream().ok();
    assert_eq!(server.lsn(&slot_column("s", "confirmed_flush_lsn")), end);
}

#[test]
fn feedback_beyond_the_end_does_not_move_a_slot_past_it() {
    let server = primary().start();
    let mut conn = server.logical();
    conn.exec("CREATE_REPLICATION_SLOT p PHYSICAL (RESERVE_WAL)");
    conn.exec("CREATE_REPLICATION_SLOT l LOGICAL test_decoding (SNAPSHOT 'nothing')");
    let end = commit(&mut server.connect(), "test", 1);
    for start in ["p PHYSICAL", "l LOGICAL"] {
        let mut conn = server.logical();
        conn.start_stream(&format!("START_REPLICATION SLOT {start} {end}"));
        conn.acknowledge(Lsn(u64::MAX));
        conn.end_stream().ok();
    }
    assert!(server.lsn(&slot_column("p", "restart_lsn")) <= end);
    assert!(server.lsn(&slot_column("l", "confirmed_flush_lsn")) <= end);
    let later = commit(&mut server.connect(), "later", 1);
    assert!(
        RecvLogical::new(Pg::V18, &server, "l")
            .until(later, &[])
            .contains("later")
    );
}

#[test]
fn feedback_beyond_the_end_does_not_release_a_later_commit() {
    let server = primary()
        .set("synchronous_standby_names", "boastful")
        .start();
    let start = server.flush_lsn();
    let mut standby =
        server.connect_with(&[("replication", "true"), ("application_name", "boastful")]);
    standby.start_stream(&format!("START_REPLICATION {start}"));
    let beyond = Lsn(u64::MAX);
    standby.feedback(beyond, beyond, beyond, true);
    assert!(matches!(standby.event(), Event::Keepalive { .. }));

    let mut committer = server.connect();
    committer.send_query(EMIT);
    standby.next_data();
    committer.cancel();
    let reply = committer.reply();
    let warning = reply
        .notices
        .first()
        .expect("the commit was released by feedback from before it");
    assert!(
        warning
            .message
            .contains("canceling wait for synchronous replication")
    );
}

#[test]
fn the_limits_on_slots_senders_and_connections_are_told() {
    let limits = [
        ("max_replication_slots", "1"),
        ("max_wal_senders", "1"),
        ("max_connections", "5"),
    ];
    let server = limits
        .iter()
        .fold(primary(), |server, (name, value)| server.set(name, value))
        .start();
    let mut sender = server.physical();
    sender.exec("CREATE_REPLICATION_SLOT a PHYSICAL");
    sender
        .error("CREATE_REPLICATION_SLOT b PHYSICAL")
        .is("53400", "all replication slots are in use");
    Conn::open(&server, &[("replication", "true")])
        .unwrap_err()
        .is("53300", "max_wal_senders");

    let mut open = Vec::new();
    let refusal = (0..7).find_map(|_| Conn::open(&server, &[]).map(|conn| open.push(conn)).err());
    refusal.expect("a refusal").is("53300", "too many clients");
    assert_eq!(server.db("walrelay").value("SHOW max_connections"), "5");
    open.pop().expect("a connection").exec(EMIT);
    wait_until("there is room again", || Conn::open(&server, &[]).is_ok());
}
