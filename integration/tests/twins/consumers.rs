//! PostgreSQL's own consumers, with both relays as their hosts.

use std::collections::BTreeSet;

use crate::*;

const LAST: &str = "SELECT coalesce(max(id), 0) FROM t";
const SUMMARY: &str = "SELECT count(*), sum(id) FROM t";

#[test]
fn consumers_outlast_an_upgrade_a_lost_disk_and_a_lost_relay() {
    let pg = Pg::V18;
    let db = database(pg);
    db.exec("CREATE PUBLICATION p FOR TABLE t; CREATE SEQUENCE ids");
    let mut twins = Twins::of(&db);
    let both = twins.conninfo();

    let quick = || pg.cluster().set("wal_retrieve_retry_interval", "200ms");
    let subscriber = quick().start();
    subscriber.exec("CREATE TABLE t (id int PRIMARY KEY)");
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION sub CONNECTION '{both}' PUBLICATION p"
    ));
    twins
        .one
        .exec("SELECT pg_create_physical_replication_slot('standby', true)");
    let mut standby = quick()
        .set("wal_receiver_status_interval", "1s")
        .standby_of(&twins.one);
    standby.exec(&format!("ALTER SYSTEM SET primary_conninfo = '{both}'"));
    standby.exec("ALTER SYSTEM SET primary_slot_name = 'standby'");
    standby.reload();
    create_slot(&twins.one, "printer");
    let mut printer = pg.command("pg_recvlogical");
    let printer = printer
        .args(["-d", &both, "-S", "printer", "--start", "-s1", "-F1", "-f-"])
        .start();

    let work = "INSERT INTO t VALUES (nextval('ids'))";
    let writer = Pgbench::start(pg, &db, work, &["-R50", "-T600"]);
    let all_get_on = || {
        let goal = db.value(LAST).parse::<i32>().unwrap() + 10;
        for copy in [&subscriber, &standby] {
            copy.wait_value(&format!("SELECT ({LAST}) > {goal}"), "t");
        }
        wait_until("pg_recvlogical gets on", || {
            ids_in(&printer.stdout()).last() > Some(goal)
        });
    };
    let await_all = |relay: &Walrelay| {
        for name in ["sub", "standby", "printer"] {
            await_cover(relay, name);
        }
    };
    all_get_on();

    // One after the other, as for an upgrade. A relay that stops hands its last positions over.
    await_all(&twins.one);
    twins.one.stop();
    all_get_on();
    twins.one.start();
    await_all(&twins.two);
    twins.two.restart();
    all_get_on();

    // The consumers find the first host again, and it has nothing.
    await_all(&twins.one);
    wipe(&mut twins.one);
    all_get_on();
    await_all(&twins.two);
    await_all(&twins.one);
    twins.two.kill();
    all_get_on();

    stop_writing(&db, writer);
    for copy in [&subscriber, &standby] {
        copy.wait_value(SUMMARY, &db.rows(SUMMARY)[0]);
    }
    let ids = db.rows("SELECT id FROM t").into_iter();
    let ids: BTreeSet<i32> = ids.map(|id| id.parse().unwrap()).collect();
    wait_until("pg_recvlogical has every row", || {
        BTreeSet::from_iter(ids_in(&printer.stdout())) == ids
    });
}

#[test]
fn a_relay_that_stops_hands_its_last_positions_over() {
    let db = database(Pg::V16);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let mut reader = stream(&twins.one, "s");
    assert_eq!(inserts(&mut reader, insert(&db, 1)), [1]);
    twins.one.process().signal(Signal::TERM);
    // It confirms only when the shutdown asks for that.
    while let Event::Keepalive {
        end,
        reply_requested,
    } = reader.event()
    {
        if reply_requested {
            reader.acknowledge(end);
        }
    }
    twins.one.wait().ok();
    assert_eq!(consume(&twins.two, "s", insert(&db, 2)), [2]);
}

#[test]
fn a_slot_is_adopted_from_a_relay_that_is_no_twin() {
    let db = database(Pg::V17);
    let (old, twins) = (relay_of(&[&db]).start(), Twins::of(&db));
    create_slot(&old, "s");
    db.exec(r#"CREATE TABLE "Odd one" (id int)"#);
    old.exec(r#"SELECT walrelay_skip_table('s', '"Odd one"')"#);
    let mut adopt = Walrelay::command();
    adopt.args([
        "slots",
        "adopt",
        "s",
        "--drop-original",
        "--upstream",
        &old.conninfo(),
    ]);
    let mut adopt = adopt.args(["--server", &twins.one.conninfo()]).start();
    let mut id = 0;
    adopt.wait_until("the slot is ready on both", |adopt| {
        id += 1;
        assert_eq!(consume(&old, "s", insert(&db, id)), [id]);
        adopt.stdout().contains("is ready")
            && slot(&twins.one, "s")["mirrored"]["twin_ready"] == true
    });

    // The consumer can move to either twin.
    let mut reader = wait_for("the slot to be free", || {
        let mut conn = twins.two.logical();
        conn.query(&start("s", Lsn(0)))
            .error
            .is_none()
            .then_some(conn)
    });
    db.exec(r#"INSERT INTO "Odd one" VALUES (-1)"#);
    let end = insert(&db, 0);
    let rows = inserts(&mut reader, end);
    assert!(rows.ends_with(&[0]) && !rows.contains(&-1), "{rows:?}");
    reader.acknowledge(end);
    adopt.wait().ok();
    assert!(old.rows("SELECT * FROM pg_replication_slots").is_empty());

    let mut again = Walrelay::command();
    again.args([
        "slots",
        "adopt",
        "s",
        "--drop-original",
        "--upstream",
        &twins.two.conninfo(),
    ]);
    assert!(
        again
            .args(["--server", &twins.one.conninfo()])
            .fails()
            .contains("nothing to adopt")
    );
}
