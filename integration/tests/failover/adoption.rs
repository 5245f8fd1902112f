//! `walrelay slots adopt`.

use std::process::Command;

use walrelay_integration::*;

use crate::*;

const SLOTS: &str = "SELECT slot_name FROM pg_replication_slots \
                     WHERE slot_type = 'logical' AND NOT temporary";
const CONSUME_ALL: &str = "SELECT pg_replication_slot_advance('cdc', pg_current_wal_lsn())";

fn adopt(relay: &Endpoint, upstream: &Endpoint, name: &str) -> Command {
    let mut command = Walrelay::command();
    command.args(["slots", "adopt", name, "--server", &relay.conninfo()]);
    command.args(["--upstream", &upstream.conninfo()]);
    command
}

#[test]
fn a_subscription_moves_to_the_relay_under_load_and_misses_nothing() {
    let (publisher, subscriber) = (Pg::V18.start(), Pg::V18.start());
    for server in [&publisher, &subscriber] {
        server.exec("CREATE TABLE t (id serial PRIMARY KEY)");
    }
    publisher.exec("CREATE PUBLICATION p FOR TABLE t");
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH (two_phase, failover)",
        publisher.conninfo()
    ));
    subscriber.wait_value("SELECT subtwophasestate FROM pg_subscription", "e");
    publisher.wait_value("SELECT two_phase FROM pg_replication_slots", "t");
    let relay = Walrelay::relay(&publisher).start();
    let writer = Pgbench::start(
        Pg::V18,
        &publisher,
        "INSERT INTO t DEFAULT VALUES",
        &["-R200", "-T600"],
    );

    let mut adoption = adopt(&relay, &publisher, "s")
        .arg("--drop-original")
        .start();
    adoption.wait_for_output("Point its consumer there now");
    let successor = "SELECT plugin, two_phase, failover FROM pg_replication_slots";
    assert_eq!(relay.rows(successor), ["pgoutput|t|t"]);
    publisher.exec("BEGIN; INSERT INTO t DEFAULT VALUES; PREPARE TRANSACTION 'across'");
    subscriber.wait_value("SELECT count(*) FROM pg_prepared_xacts", "1");
    assert_eq!(publisher.rows(SLOTS), ["s"]);
    subscriber.exec(&format!(
        "ALTER SUBSCRIPTION s CONNECTION '{}'",
        relay.conninfo()
    ));
    assert!(adoption.wait().ok().contains("is dropped"));
    assert!(publisher.rows(SLOTS).is_empty());

    publisher.exec("COMMIT PREPARED 'across'");
    stop_writing(&publisher, writer);
    let summary = "SELECT count(*), sum(id) FROM t";
    subscriber.wait_value(summary, &publisher.rows(summary)[0]);
}

#[test]
fn the_successor_appears_only_once_the_consumer_has_confirmed_its_start() {
    let server = Pg::V15.start();
    server.exec("CREATE TABLE t (id int PRIMARY KEY)");
    create_slot(&server, "cdc");
    server.exec("INSERT INTO t VALUES (1)");
    server.exec("ALTER TABLE t RENAME id TO renamed");
    let relay = Walrelay::relay(&server).start();
    let consume = |from: &Endpoint| {
        from.rows("SELECT data FROM pg_logical_slot_get_changes('cdc', NULL, NULL) WHERE data LIKE 'table%'")
    };
    let position =
        |on: &Endpoint| on.lsn("SELECT max(confirmed_flush_lsn) FROM pg_replication_slots");

    let mut adoption = adopt(&relay, &server, "cdc").start();
    adoption.wait_for_output("Waiting for the consumer to confirm");
    relay
        .logical()
        .error("START_REPLICATION SLOT cdc LOGICAL 0/0")
        .is("42704", "does not exist");
    server.exec("INSERT INTO t VALUES (2)");
    assert_eq!(consume(&server).len(), 2);
    adoption.wait_for_output("is ready");

    adoption.stop(Signal::TERM);
    server.exec("INSERT INTO t VALUES (3)");
    assert_eq!(consume(&server).len(), 1);
    let mut adoption = adopt(&relay, &server, "cdc").start();
    adoption.wait_for_output("is ready");
    wait_eq(position(&server), || position(&relay));

    server.exec("INSERT INTO t VALUES (4)");
    catch_up(&relay, &server);
    assert_eq!(
        consume(&relay),
        ["table public.t: INSERT: renamed[integer]:4"]
    );
    assert!(
        adoption
            .wait()
            .ok()
            .contains("pg_drop_replication_slot('cdc')")
    );
    assert_eq!(
        (server.rows(SLOTS), relay.rows(SLOTS)),
        (vec!["cdc".to_owned()], vec!["cdc".to_owned()])
    );
}

#[test]
fn a_successor_that_cannot_keep_up_is_reported() {
    let server = Pg::V18.start();
    let relay = Walrelay::relay(&server).start();
    create_slot(&relay, "cdc");
    create_slot(&server, "cdc");
    hold_for(&relay, "absent");
    server.exec("CREATE TABLE t ()");
    server.exec(CONSUME_ALL);
    let mut adoption = adopt(&relay, &server, "cdc").start();
    adoption.wait_for_output("is ready");
    adoption.wait_for_output("may get those changes again");
}

#[test]
fn a_transaction_that_was_prepared_before_the_successor_is_not_sent_twice() {
    let server = Pg::V17.start();
    server.exec("CREATE TABLE t (id int PRIMARY KEY)");
    server.exec("SELECT pg_create_logical_replication_slot('cdc', 'test_decoding', false, true)");
    let relay = Walrelay::relay(&server).start();
    // A database's first slot would itself wait for prepared transactions.
    create_slot(&relay, "first");
    let prepare = |id: u32| {
        server.exec(&format!(
            "BEGIN; INSERT INTO t VALUES ({id}); PREPARE TRANSACTION 'g{id}'"
        ));
    };
    let consume = |from: &Endpoint| {
        from.rows(
            "SELECT data FROM pg_logical_slot_get_changes('cdc', NULL, NULL,
                 'include-xids', '0', 'skip-empty-xacts', '1')",
        )
    };
    prepare(1);

    let mut adoption = adopt(&relay, &server, "cdc").start();
    adoption.wait_for_output("prepared upstream to end");
    prepare(2);
    assert_eq!(consume(&server).len(), 6);
    assert_eq!(relay.rows(SLOTS), ["first"]);
    server.exec("COMMIT PREPARED 'g1'");
    adoption.wait_for_output("Waiting for the consumer to confirm");
    assert_eq!(relay.rows(SLOTS), ["first"]);
    assert_eq!(consume(&server), ["COMMIT PREPARED 'g1'"]);
    adoption.wait_for_output("is ready");

    server.exec("COMMIT PREPARED 'g2'");
    catch_up(&relay, &server);
    assert_eq!(consume(&relay), ["COMMIT PREPARED 'g2'"]);
    adoption.wait().ok();
}

fn adopt_until_ready(relay: &Endpoint, upstream: &Endpoint) -> Process {
    let mut adoption = adopt(relay, upstream, "cdc").start();
    adoption.wait_for_output("Waiting for the consumer to confirm");
    upstream.exec(CONSUME_ALL);
    adoption.wait_for_output("is ready");
    adoption
}

/// Promotes the standby, which writes the row 1, while the consumer reads on from the old primary.
fn depose(pair: &Pair, relay: &Endpoint) {
    pair.isolate_standby();
    pair.promote(relay);
    pair.new.exec("INSERT INTO t VALUES (1)");
    pair.old
        .exec("INSERT INTO t SELECT -g FROM generate_series(1, 1000) g");
    pair.old.exec(CONSUME_ALL);
}

#[test]
fn the_successor_does_not_follow_a_slot_on_a_deposed_primary() {
    let pair = Pair::start(Pg::V16);
    create_slot(&pair.old, "cdc");
    let relay = pair.relay("postgres");
    let mut adoption = adopt_until_ready(&relay, &pair.old);

    depose(&pair, &relay);
    let refusal = "on timeline 1 and the relay on timeline 2";
    let ended = adoption.wait();
    assert!(ended.stderr.contains(refusal), "{ended:?}");
    assert!(adopt(&relay, &pair.old, "cdc").fails().contains(refusal));
    let rows = inserts(&mut stream(&relay, "cdc"), pair.new.flush_lsn());
    assert_eq!(rows, ["id[integer]:1"]);
}

#[test]
fn a_failover_during_a_move_of_the_successor_is_reported() {
    let pair = Pair::start(Pg::V17);
    create_slot(&pair.old, "cdc");
    let (relay, link) = (pair.relay("postgres"), Proxy::to(&pair.old));
    let mut adoption = adopt_until_ready(&relay, &link);

    // The command is caught between its look at the relay and its look at the original.
    link.freeze();
    wait_until("it asks the upstream", || link.is_holding());
    depose(&pair, &relay);
    catch_up(&relay, &pair.new);
    link.restore();
    let said = adoption.wait().stderr;
    let rows = inserts(&mut stream(&relay, "cdc"), pair.new.flush_lsn());
    // The freeze can also have caught an answer, and then the next turn refuses before it moves.
    let expected = match rows.is_empty() {
        true => "the slot may have passed changes",
        false => "on timeline 1 and the relay on timeline 2",
    };
    assert!(said.contains(expected), "{said}");
}

#[test]
fn what_cannot_be_adopted_safely_is_refused() {
    let (server, stranger) = (Pg::V16.start(), Pg::V17.start());
    let relay = Walrelay::relay(&server).start();
    create_slot(&server, "behind");
    server.exec("CREATE TABLE t ()");
    create_slot(&relay, "behind");
    for (upstream, name, expected) in [
        (&server, "absent", "has no replication slot"),
        (&server, "walrelay", "is physical"),
        (&server, "behind", "would miss the changes"),
        (&stranger, "behind", "not the cluster"),
    ] {
        let said = adopt(&relay, upstream, name).arg("--drop-original").fails();
        assert!(said.contains(expected), "{said}");
    }
    assert_eq!(server.rows(SLOTS), ["behind"]);
}
