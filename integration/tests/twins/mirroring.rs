//! What twins tell each other of a slot's life.

use crate::*;

const NAMES: &str = "SELECT slot_name FROM pg_replication_slots ORDER BY 1";

#[test]
fn a_slot_is_the_same_on_both_from_its_creation_to_its_drop() {
    let db = database(Pg::V18);
    let Twins {
        one,
        two,
        links: _links,
    } = &Twins::of(&db);
    let mut owner = one.connect();
    owner.exec("SELECT pg_create_physical_replication_slot('temporary', true, true)");
    owner.exec("SELECT pg_create_physical_replication_slot('archive', true)");
    create_with(one, "s", "'test_decoding', false, true, true");
    let all =
        "SELECT slot_name, plugin, database, coalesce(confirmed_flush_lsn, restart_lsn), two_phase,
               two_phase_at, failover
               FROM pg_replication_slots WHERE NOT temporary ORDER BY 1";
    two.wait_value(all, &one.rows(all).join("\n"));
    assert_eq!(two.rows(NAMES), ["archive", "s"]);

    // In use on one is in use on both.
    let (end, mut reader) = (insert(&db, 1), stream(one, "s"));
    assert_eq!(inserts(&mut reader, end), [1]);
    two.wait_value(&column("s", "active"), "t");
    assert!(slot(two, "s")["mirrored"]["active_on"].is_string());
    let busy = two.logical().error(&start("s", Lsn(0)));
    busy.is("55006", "replication slot \"s\" is active for PID");
    assert!(busy.detail.contains("twin"), "{busy:?}");
    two.error("SELECT pg_drop_replication_slot('s')")
        .is("55006", "is active");
    two.error("SELECT pg_logical_slot_get_changes('s', NULL, NULL)")
        .is("55006", "is active");
    reader.acknowledge(end);
    await_position(two, "s", end);
    drop(reader);

    // A transaction that one has sent as prepared, the other commits.
    db.exec("BEGIN; INSERT INTO t VALUES (2); PREPARE TRANSACTION 'x'");
    let prepared = db.flush_lsn();
    assert_eq!(consume(two, "s", prepared), [2]);
    await_position(one, "s", prepared);
    db.exec("COMMIT PREPARED 'x'");
    let rest = stream(one, "s").read_logical(db.flush_lsn());
    assert!(
        rest.len() == 1 && rest[0].starts_with(b"COMMIT PREPARED 'x'"),
        "{rest:?}"
    );

    await_idle(two, "s");
    two.logical()
        .exec("ALTER_REPLICATION_SLOT s (TWO_PHASE false, FAILOVER false)");
    one.wait_value(&column("s", "two_phase OR failover"), "f");

    // A drop waits for a consumer on the twin.
    let (reader, mut dropper) = (stream(one, "s"), two.logical());
    two.wait_value(&column("s", "active"), "t");
    dropper.send_query("DROP_REPLICATION_SLOT s WAIT");
    drop(reader);
    dropper.reply().ok();
    one.wait_value(NAMES, "archive\ntemporary");
}

#[test]
fn a_standby_that_goes_back_or_ends_its_feedback_does_so_on_both() {
    let db = database(Pg::V16);
    let twins = Twins::of(&db);
    twins
        .one
        .exec("SELECT pg_create_physical_replication_slot('p', true)");
    let first = twins.one.lsn(&column("p", "restart_lsn"));
    insert(&db, 1);
    let (end, mut standby) = (catch_up(&twins.one, &db), twins.one.physical());
    standby.start_stream(&format!("START_REPLICATION SLOT p PHYSICAL {first}"));
    let xid: u32 = db.value("SELECT txid_current()").parse().unwrap();
    for (position, xmin) in [(end, xid), (first, 0)] {
        standby.acknowledge(position);
        standby.send(
            b'd',
            &[&b"h"[..], &[0; 8], &xmin.to_be_bytes(), &[0; 12]].concat(),
        );
        let state = format!("restart_lsn = '{position}' AND coalesce(xmin::text, '0') = '{xmin}'");
        for relay in [&twins.two, &twins.one] {
            relay.wait_value(&column("p", &state), "t");
        }
    }
}

#[test]
fn twins_that_are_cut_apart_only_repeat_and_agree_when_they_meet() {
    let db = database(Pg::V15);
    let twins = Twins::of(&db);
    let (one, two) = (&twins.one, &twins.two);
    for name in ["moving", "dropped"] {
        create_slot(one, name);
    }
    twins.cut();
    assert_eq!(slot(one, "moving")["mirrored"]["twin_ready"], false);
    assert_eq!(consume(one, "moving", insert(&db, 1)), [1]);
    let end = insert(&db, 2);
    assert_eq!(consume(two, "moving", end), [1, 2]);
    let mut doomed = stream(two, "dropped");
    one.exec("SELECT pg_drop_replication_slot('dropped')");
    for relay in [one, two] {
        relay.exec("SELECT pg_create_physical_replication_slot('namesake')");
    }

    twins.join();
    await_position(one, "moving", end);
    two.wait_value(NAMES, "moving\nnamesake");
    wait_until("the dropped slot's stream ends", || {
        matches!(doomed.event(), Event::Error(_))
    });

    // Neither of two slots with one name replaces the other, until one is dropped.
    let why = slot(one, "namesake")["mirrored"]["twin_not_ready"].to_string();
    assert!(why.contains("another slot of this name"), "{why}");
    one.exec("SELECT pg_drop_replication_slot('namesake')");
    await_cover(two, "namesake");
}

#[test]
fn a_slot_that_was_made_again_meanwhile_does_not_get_the_old_position() {
    let db = database(Pg::V17);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "early");
    create_slot(&twins.one, "s");
    let early = twins.one.lsn(&column("early", "confirmed_flush_lsn"));
    let end = insert(&db, 1);
    assert_eq!(consume(&twins.one, "s", end), [1]);
    await_position(&twins.two, "s", end);
    twins.two.stop();

    twins.one.exec("SELECT pg_drop_replication_slot('s')");
    twins
        .one
        .exec("SELECT pg_copy_logical_replication_slot('early', 's')");
    // The tombstone outlasts a crash.
    twins.one.kill();
    twins.one.start();
    twins.two.start();
    await_position(&twins.two, "s", early);
    await_cover(&twins.one, "s");
    assert_eq!(consume(&twins.two, "s", end), [1]);
}

#[test]
fn a_cap_invalidates_both_unless_the_consumer_has_gone_on_elsewhere() {
    let db = database(Pg::V18);
    let capped = relay_of(&[&db]).set("max_slot_changelog_size", "1MB");
    let twins = Twins::start(relay_of(&[&db]), capped);
    let (one, two) = (&twins.one, &twins.two);
    for name in ["left", "read"] {
        create_slot(one, name);
    }
    twins.cut();
    for _ in 0..4 {
        db.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'p', {})",
            noise(600_000)
        ));
    }
    let lost = "SELECT slot_name FROM pg_replication_slots WHERE wal_status = 'lost' ORDER BY 1";
    two.wait_value(lost, "left\nread");
    assert_eq!(consume(one, "read", insert(&db, 1)), [1]);

    twins.join();
    for relay in [one, two] {
        relay.wait_value(lost, "left");
    }
    let mut id = 1;
    wait_until("the twin can serve the slot again", || {
        id += 1;
        assert_eq!(consume(one, "read", insert(&db, id)), [id]);
        slot(one, "read")["mirrored"]["twin_ready"] == true
    });
    assert_eq!(consume(two, "read", insert(&db, 0)).last(), Some(&0));
}
