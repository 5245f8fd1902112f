//! Consumers miss nothing when the relay or its upstream stops, crashes or fails over.

use super::*;

#[test]
fn a_relay_that_was_off_catches_up_through_all_kinds_of_ddl() {
    for pg in Pg::ALL {
        let mut rig = Rig::shared(pg);
        rig.upstream.exec(NOISE);
        rig.upstream
            .exec("CREATE TABLE t (k int); CREATE TABLE u (k int)");
        let pair = rig.pair("test_decoding");
        let mut open = rig.upstream.connect();
        open.exec("BEGIN; INSERT INTO u VALUES (1); SAVEPOINT s; ALTER TABLE u ADD v text");
        play(
            &rig.upstream,
            "CHECKPOINT\nINSERT INTO t VALUES (1)\nCHECKPOINT",
        );
        pair.compare("");
        rig.relay.stop();
        open.exec("ALTER TABLE u RENAME v TO w; INSERT INTO u VALUES (2, noise(200)); COMMIT");
        play(
            &rig.upstream,
            "ALTER TABLE t ADD v text; INSERT INTO t VALUES (2, 'before')
             VACUUM FULL pg_class, pg_attribute
             CREATE DATABASE brief
             DROP DATABASE brief
             ALTER TABLE t ALTER k TYPE int8; INSERT INTO t VALUES (3); DROP TABLE t, u
             VACUUM pg_class, pg_attribute, pg_type",
        );
        rig.relay.start();
        pair.compare("")
            .shows(&["w[text]:'c4ca", "'before'", "k[bigint]:3"]);
        rig.relay.kill();
        rig.relay.start();
        pair.compare("").shows(&["k[bigint]:3"]);
    }
}

#[test]
fn ddl_that_an_upstream_crash_cuts_short_never_applies() {
    let mut rig = Rig::start(Pg::V16);
    rig.upstream
        .exec("CREATE TABLE t (k int); CREATE TABLE u (k int)");
    let pair = rig.pair("test_decoding");
    let mut doomed = rig.upstream.connect();
    doomed.exec("BEGIN; ALTER TABLE t RENAME k TO wrong; INSERT INTO t VALUES (-1)");
    rig.upstream.exec(
        "BEGIN; ALTER TABLE u ADD v int; INSERT INTO u VALUES (1, 1); PREPARE TRANSACTION 'spared'",
    );
    rig.upstream.crash();
    rig.upstream.start();
    play(
        &rig.upstream,
        "INSERT INTO t VALUES (2)
         CHECKPOINT
         COMMIT PREPARED 'spared'
         ALTER TABLE t ADD v int; INSERT INTO t VALUES (3, 3); INSERT INTO u VALUES (4, 4)",
    );
    pair.compare("").shows(&[
        "k[integer]:1 v[integer]:1",
        "k[integer]:3 v",
        "k[integer]:4 v",
    ]);
}

/// The relay has applied DDL that the promoted standby never got.
#[test]
fn a_fork_takes_back_catalog_changes_and_voids_a_later_seed() {
    let mut old = Pg::V18.start();
    old.exec("CREATE TABLE t (k int)");
    old.exec("CREATE DATABASE late");
    let feed = Proxy::to(&old);
    let new = Pg::V18
        .cluster()
        .set("wal_keep_size", "1GB")
        .standby_of(&feed);
    let address = Proxy::to(&old);
    let relay = Walrelay::relay(&address)
        .set("wal_retrieve_retry_interval", "50ms")
        .start();
    let create =
        |slot| format!("CREATE_REPLICATION_SLOT {slot} LOGICAL test_decoding (SNAPSHOT 'nothing')");
    relay.logical().exec(&create("early"));
    old.exec("ALTER TABLE t ADD kept int");
    new.wait_value(
        "SELECT count(*) FROM pg_attribute WHERE attname = 'kept'",
        "1",
    );

    feed.cut();
    old.exec("ALTER TABLE t RENAME kept TO lost; INSERT INTO t VALUES (-1, -1)");
    old.exec("CHECKPOINT");
    relay.db("late").logical().exec(&create("late"));
    relay.db("walrelay").exec("CHECKPOINT");
    old.crash();
    new.promote();
    new.exec("INSERT INTO t VALUES (1, 1)");
    address.retarget(&new);
    relay.wait_value(
        "SELECT wal_status FROM pg_replication_slots WHERE slot_name = 'late'",
        "lost",
    );

    let mut reader = relay.logical();
    reader.start_stream("START_REPLICATION SLOT early LOGICAL 0/0 (\"skip-empty-xacts\" '1')");
    assert_eq!(
        reader.read_logical(new.flush_lsn())[1],
        "table public.t: INSERT: k[integer]:1 kept[integer]:1"
    );
}

#[test]
fn a_lost_file_of_the_catalog_history_is_named_and_the_remedies_work() {
    let mut rig = Rig::start(Pg::V18);
    let pair = rig.pair("test_decoding");
    rig.upstream
        .exec("CREATE TABLE t (k int); INSERT INTO t VALUES (1)");
    pair.compare("");
    rig.relay.stop();
    let history = rig.relay.data_dir().join("logical/5.catalog");
    let files = std::fs::read_dir(&history).unwrap();
    let files = Vec::from_iter(files.map(|entry| entry.unwrap().path()));
    assert_eq!(files.len(), 3, "{files:?}");
    let aside = rig.relay.scratch().join("aside");
    for lost in files.iter().chain([&history]) {
        std::fs::rename(lost, &aside).unwrap();
        let mut verify = Walrelay::command();
        verify.arg("verify").arg(rig.relay.data_dir());
        for mut command in [rig.relay.serve_command(), verify] {
            let output = command.run();
            let said = output.stdout + &output.stderr;
            assert!(!output.status.success(), "{said}");
            assert!(said.contains(lost.to_str().unwrap()), "{said}");
            assert!(said.contains("accept-loss"), "{said}");
        }
        std::fs::rename(&aside, lost).unwrap();
    }
    rig.relay.start();
    rig.upstream.exec("INSERT INTO t VALUES (2)");
    pair.compare("").shows(&["k[integer]:1", "k[integer]:2"]);

    rig.relay.stop();
    std::fs::remove_file(history.join("journals")).unwrap();
    let mut accept = Walrelay::command();
    accept.arg("accept-loss").arg(rig.relay.data_dir()).ok();
    rig.relay.start();
    let anew = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO t VALUES (3)");
    anew.compare("").shows(&["k[integer]:3"]);
    let error = pair.read_relay("").error.unwrap();
    assert!(format!("{error:?}").contains("is damaged"), "{error:?}");
}
