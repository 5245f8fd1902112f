//! A relay that learns of a slot late, or is behind its consumer.

use crate::*;

fn twin_ready(relay: &Walrelay, name: &str) -> Option<f64> {
    relay
        .metrics()
        .get("walrelay_slot_twin_ready", &[("slot", name)])
}

#[test]
fn a_relay_that_is_added_later_never_skips_and_becomes_a_full_twin() {
    let db = database(Pg::V18);
    let one = relay_of(&[&db]).start();
    create_slot(&one, "s");
    one.exec("SELECT pg_create_physical_replication_slot('p', true)");
    let oldest = one.lsn(&column("p", "restart_lsn"));
    insert(&db, 1);
    db.exec("SELECT pg_switch_wal()");
    db.exec("CHECKPOINT");
    assert_eq!(twin_ready(&one, "s"), None);

    // The first relay has no --peer, and is not restarted.
    let mut two = relay_of(&[&db]).create();
    name_peer(&mut two, &one);
    two.start();
    await_decoding(&two, "s");
    // What it lacks it still knows after a crash.
    two.kill();
    two.start();
    await_cover(&two, "s");
    wait_eq(Some(0.0), || twin_ready(&one, "s"));
    assert_eq!(
        two.metrics().get("walrelay_slot_ready", &[("slot", "p")]),
        Some(0.0)
    );
    let shown = Walrelay::command()
        .args(["status", "--wide", "--server", &one.conninfo()])
        .ok();
    assert!(shown.contains("lacks the data at its position"), "{shown}");

    let (mut poller, mut copier) = (two.connect(), two.connect());
    let refusals = [
        two.logical().error(&start("s", Lsn(0))),
        two.physical()
            .error(&format!("START_REPLICATION SLOT p PHYSICAL {oldest}")),
        poller.error("SELECT pg_logical_slot_peek_changes('s', NULL, NULL)"),
        copier.error("SELECT pg_copy_logical_replication_slot('s', 'copy')"),
    ];
    for refusal in refusals {
        refusal.is("57P03", "is not ready on this relay");
    }
    await_position(&two, "p", oldest);
    await_position(&one, "p", oldest);

    // A consumer that lists the new relay first is sent on to the old.
    let (both, end) = (
        conninfo_of(&[&two, &one]) + " dbname=postgres",
        insert(&db, 2),
    );
    let output = wait_for("pg_recvlogical to be served", || {
        let mut command = Pg::V18.command("pg_recvlogical");
        command.args([
            "-d",
            &both,
            "-S",
            "s",
            "--start",
            "-n",
            "-f-",
            "-E",
            &end.to_string(),
        ]);
        let output = command.start().wait();
        output.status.success().then_some(output.stdout)
    });
    assert_eq!(Vec::from_iter(ids_in(&output)), [1, 2]);
    one.exec(&format!("SELECT pg_replication_slot_advance('p', '{end}')"));
    for name in ["s", "p"] {
        wait_eq(Some(1.0), || twin_ready(&one, name));
    }
    drop(one);
    assert_eq!(consume(&two, "s", insert(&db, 3)), [3]);
}

#[test]
fn a_relay_that_has_lost_its_disk_drops_nothing_and_serves_a_consumer_that_is_further() {
    let db = database(Pg::V16);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    insert(&db, 1);
    wipe(&mut twins.one);
    await_decoding(&twins.one, "s");

    // This consumer keeps its own position, and has confirmed nothing.
    let reached = insert(&db, 2);
    assert_eq!(inserts(&mut stream(&twins.two, "s"), reached), [1, 2]);
    twins.two.kill();
    let end = insert(&db, 3);
    assert_eq!(
        inserts(&mut stream_from(&twins.one, "s", reached), end),
        [3]
    );
}

#[test]
fn a_twin_that_is_behind_the_consumer_waits_for_the_wal() {
    let db = database(Pg::V17);
    let slow = Proxy::to(&db);
    let mut twins = Twins::start(relay_of(&[&db]), relay_of(&[&slow]));
    create_slot(&twins.one, "s");
    // A reader's first start asks the upstream for its settings.
    drop(stream(&twins.two, "s"));
    slow.freeze();
    let confirmed = insert(&db, 1);
    assert_eq!(consume(&twins.one, "s", confirmed), [1]);
    let reached = insert(&db, 2);
    await_position(&twins.two, "s", confirmed);
    twins.one.kill();

    let mut logical = stream_from(&twins.two, "s", reached);
    let first = logical.event();
    assert!(
        matches!(first, Event::Keepalive { end, .. } if end == confirmed),
        "{first:?}"
    );
    let mut physical = twins.two.physical();
    assert!(physical.flush_lsn() < confirmed);
    physical.send_query(&format!("START_REPLICATION PHYSICAL {reached}"));
    let end = insert(&db, 3);
    slow.restore();
    assert_eq!(inserts(&mut logical, end), [3]);
    assert!(physical.reply().ok().shape.ends_with('W'));
    physical.read_wal(reached, end);
}

#[test]
fn a_new_twin_becomes_ready_although_nothing_is_written() {
    let db = database(Pg::V15);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let _consumer = RecvLogical::new(Pg::V15, &twins.one, "s").start(&["-s1", "-F1"]);
    db.exec("SELECT pg_switch_wal()");
    wipe(&mut twins.two);
    await_cover(&twins.two, "s");
    wait_eq(Value::Null, || {
        slot(&twins.two, "s")["mirrored"]["not_ready"].take()
    });
    await_cover(&twins.one, "s");
}

/// As Debezium does, which creates its slot if it finds none.
#[test]
fn a_consumer_that_makes_its_slot_again_on_a_relay_that_is_cut_off_skips_nothing() {
    let db = database(Pg::V18);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let reached = insert(&db, 1);
    assert_eq!(consume(&twins.one, "s", reached), [1]);
    twins.cut();
    wipe(&mut twins.two);
    insert(&db, 2);
    for name in ["s", "new"] {
        (twins.two).exec(&format!(
            "SELECT pg_create_logical_replication_slot('{name}', 'test_decoding')"
        ));
    }
    twins.two.kill();
    twins.two.start();
    let end = insert(&db, 3);
    let refusal = twins.two.logical().error(&start("s", reached));
    refusal.is("57P03", "is not ready");
    assert!(refusal.detail.contains("older slot"), "{refusal:?}");
    assert_eq!(
        inserts(&mut stream_from(&twins.one, "s", reached), end),
        [2, 3]
    );

    // A consumer that is new is served at once, and from any position once the twin has its slot.
    assert_eq!(inserts(&mut stream(&twins.two, "new"), end), [3]);
    twins.join();
    wait_until("the slot is mirrored", || {
        let why = slot(&twins.two, "new")["mirrored"]["twin_not_ready"].to_string();
        why == "null" || why.contains("lacks the data")
    });
    twins.cut();
    assert_eq!(
        inserts(&mut stream_from(&twins.two, "new", reached), end),
        [3]
    );
}
