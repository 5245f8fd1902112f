//! A transaction that stays open in a database without slots keeps no WAL.

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, catch_up, wait_until};

#[test]
fn whatever_it_has_logged() {
    let cluster = Pg::V18.cluster().initdb("--wal-segsize=1");
    let rig = Rig::with(cluster, |relay| {
        relay
            .set("max_wal_size", "2MB")
            .set("checkpoint_timeout", "1s")
    });
    rig.upstream.exec("CREATE DATABASE other");
    let other = rig.upstream.db("other");
    other.exec(
        "CREATE TABLE t (id int); CREATE TABLE locked (); CREATE TABLE shared AS SELECT 1 AS id",
    );
    other.exec("CREATE ROLE app");
    let pair = rig.pair("test_decoding");
    let _open = [
        // An ordinary owner is noted in a shared catalog.
        "SET ROLE app; CREATE TEMPORARY TABLE mine (id int)",
        "LOCK locked",
        "CREATE TABLE made (id int PRIMARY KEY)",
        "SAVEPOINT s; INSERT INTO t VALUES (1)",
        "SAVEPOINT s; SELECT pg_logical_emit_message(true, 'p', 'm')",
        "SELECT FROM shared FOR SHARE",
        // The second sharer logs a multixact, whose record names no database.
        "SELECT FROM shared FOR SHARE",
    ]
    .map(|statement| {
        let mut conn = other.connect();
        conn.exec(&format!("BEGIN; {statement}"));
        conn
    });
    for _ in 0..12 {
        other.exec("INSERT INTO t VALUES (2); SELECT pg_switch_wal()");
    }
    wait_until("the WAL is removed", || {
        rig.upstream.exec("CHECKPOINT");
        catch_up(&rig.relay, &rig.upstream);
        rig.relay.metrics().sum("walrelay_wal_retained_bytes") < f64::from(6 << 20)
    });
    rig.upstream.exec("CREATE TABLE here AS SELECT 1 AS id");
    pair.compare("").shows(&["here: INSERT"]);
}

#[test]
fn its_lock_in_a_standby_snapshot_is_not_taken_for_the_callers() {
    let rig = Rig::start(Pg::V18);
    rig.upstream.exec("CREATE DATABASE other");
    rig.upstream.exec("CREATE TABLE t (id int)");
    let pair = rig.pair("test_decoding");
    let (mut here, mut there) = (rig.upstream.connect(), rig.upstream.db("other").connect());
    there.exec("CREATE TABLE locked ()");
    there.exec("BEGIN; LOCK locked");
    here.exec("CREATE TEMPORARY TABLE scratch (id int)");
    here.exec(
        "BEGIN; SAVEPOINT s; INSERT INTO scratch VALUES (1); SELECT pg_log_standby_snapshot();
         INSERT INTO t VALUES (42); COMMIT",
    );
    rig.upstream.exec("CREATE DATABASE third");
    pair.compare("").shows(&["id[integer]:42"]);
}
