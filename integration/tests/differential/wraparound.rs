//! The upstream's 32-bit transaction identifiers wrap around, and its epoch moves on.

use super::*;

const EPOCH: u64 = 6;
/// The first full identifier of the next epoch.
const WRAP: u64 = (EPOCH + 1) << 32;
/// How many identifiers are left at the start.
const LEFT: u32 = 200;

/// An upstream with [`LEFT`] identifiers to go, and its relay.
fn near_the_wrap(pg: Pg) -> Rig {
    let next = (u32::MAX - LEFT).to_string();
    let mut upstream = pg.cluster().set("wal_writer_delay", "5ms").start();
    // Rows that are not frozen would lie in the future after the jump.
    upstream.exec("VACUUM FREEZE");
    upstream.stop();
    pg.server_command("pg_resetwal")
        .args(["-e", &EPOCH.to_string(), "-x", &next, "-u", &next])
        .arg(upstream.data_dir())
        .ok();
    upstream.write_file("pg_xact/0FFF", vec![0; 256 << 10]);
    upstream.start();
    upstream.exec(&format!(
        "UPDATE pg_class SET relfrozenxid = '{next}' WHERE relfrozenxid <> '0';
         UPDATE pg_database SET datfrozenxid = '{next}'"
    ));
    upstream.exec("CHECKPOINT");
    Rig::over(upstream, |relay| relay)
}

fn take_xid(conn: &mut Conn) -> u64 {
    conn.value("SELECT pg_current_xact_id()").parse().unwrap()
}

/// Uses up the epoch's identifiers.
fn wrap(upstream: &Endpoint) {
    let mut conn = upstream.connect();
    assert!(take_xid(&mut conn) < WRAP, "the wrap came too early");
    while take_xid(&mut conn) < WRAP {}
}

/// Each `CHECKPOINT` logs the oldest running transaction, which ends all older ones in the relay.
#[test]
fn transactions_with_ddl_and_savepoints_span_the_wrap() {
    for pg in Pg::ALL {
        let mut rig = near_the_wrap(pg);
        rig.upstream.exec(
            "CREATE TABLE spans (k int); CREATE TABLE prepared (k int); CREATE TABLE young (k int);
             CREATE PUBLICATION everything FOR ALL TABLES",
        );
        let text = rig.pair("test_decoding");
        let binary = rig.pair_in("postgres", "pgoutput", true);
        let (mut old, mut young) = (rig.upstream.connect(), rig.upstream.connect());
        old.exec(
            "BEGIN; ALTER TABLE spans ADD top int; INSERT INTO spans VALUES (1, 1);
             SAVEPOINT early; ALTER TABLE spans ADD early int; INSERT INTO spans VALUES (2, 2, 2)",
        );
        rig.upstream.exec(
            "BEGIN; ALTER TABLE prepared ADD v int; INSERT INTO prepared VALUES (3, 3);
             PREPARE TRANSACTION 'before'",
        );

        wrap(&rig.upstream);
        young.exec("BEGIN; ALTER TABLE young ADD v int; INSERT INTO young VALUES (4, 4)");
        old.exec(
            "SAVEPOINT undone; ALTER TABLE spans RENAME top TO wrong; INSERT INTO spans VALUES (-1);
             CHECKPOINT; ROLLBACK TO undone;
             SAVEPOINT late; INSERT INTO spans VALUES (5, 5, 5); ALTER TABLE spans ADD late int",
        );
        text.compare("");
        rig.relay.db("walrelay").exec("CHECKPOINT");
        rig.relay.kill();
        old.exec("CHECKPOINT; INSERT INTO spans VALUES (6, 6, 6, 6); COMMIT");
        rig.relay.start();
        play(
            &rig.upstream,
            "COMMIT PREPARED 'before'
             CHECKPOINT
             INSERT INTO spans VALUES (7, 7, 7, 7); INSERT INTO prepared VALUES (8, 8)",
        );
        young.exec("INSERT INTO young VALUES (9, 9); COMMIT");

        text.compare("").shows(&[
            "BEGIN 42949671",
            "k[integer]:2 top[integer]:2 early[integer]:2",
            "k[integer]:3 v[integer]:3",
            "k[integer]:4 v[integer]:4",
            "late[integer]:6",
            "late[integer]:7",
        ]);
        binary
            .compare("proto_version '3', publication_names 'everything'")
            .shows(&["before", "late"]);
    }
}

/// A crash logs no abort, so only the comparison of identifiers lets go of the transaction.
#[test]
fn a_transaction_from_before_the_wrap_that_a_crash_cuts_short_expires() {
    let mut rig = near_the_wrap(Pg::V17);
    rig.upstream.exec("CREATE TABLE t (k int)");
    let pair = rig.pair("test_decoding");
    let mut doomed = rig.upstream.connect();
    doomed.exec("BEGIN; ALTER TABLE t RENAME k TO wrong; INSERT INTO t VALUES (-1)");
    wrap(&rig.upstream);
    let buffered = || rig.relay.metrics().sum("walrelay_decoder_memory_bytes");
    wait_until("the relay held the row", || buffered() > 0.0);
    rig.upstream.crash();
    rig.upstream.start();
    play(
        &rig.upstream,
        "CHECKPOINT
         ALTER TABLE t ADD v int; INSERT INTO t VALUES (1, 1)",
    );
    pair.compare("").shows(&["k[integer]:1 v[integer]:1"]);
    wait_eq(0.0, buffered);
}

#[test]
fn a_first_slot_waits_for_a_transaction_from_before_the_wrap() {
    let rig = near_the_wrap(Pg::V15);
    rig.upstream.exec("CREATE TABLE t (k int)");
    let mut old = rig.upstream.connect();
    old.exec("BEGIN; SAVEPOINT s; ALTER TABLE t ADD early int; CHECKPOINT");
    wrap(&rig.upstream);
    let mut creator = rig.reader("postgres").logical();
    creator.send_query(CREATE_SLOT);
    await_polling(&rig.upstream);
    old.exec("SAVEPOINT r; ALTER TABLE t ADD late int; COMMIT");
    creator.reply().ok();

    let pair = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO t VALUES (1, 2, 3)");
    pair.compare("")
        .shows(&["early[integer]:2 late[integer]:3"]);
}
