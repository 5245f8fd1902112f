//! Twins that archive, and twins that lose a part of their files.

use crate::*;

fn await_archive_state(relay: &Walrelay, state: &str) {
    wait_eq(Some(1.0), || {
        relay
            .metrics()
            .get("walrelay_archive_state", &[("state", state)])
    });
}

#[test]
fn each_twin_has_its_own_prefix_and_a_restored_one_spoils_nothing_after_a_failover() {
    let (bucket, mut old) = (Bucket::start(), database(Pg::V18));
    let new = Pg::V18
        .cluster()
        .set("wal_keep_size", "64MB")
        .standby_of(&old);
    let archive = bucket.archive("one");
    let relay = || {
        archive
            .of(relay_of(&[&old, &new]))
            .set("archive_timeout", "1s")
    };
    let mut one = relay().start();
    one.wait_archived();

    // With the first one's prefix it is a twin all the same, but archives nothing.
    let mut two = relay().args(&["--peer", &one.conninfo()]).start();
    await_archive_state(&two, "refused");
    name_peer(&mut one, &two);
    create_slot(&two, "s");
    two.reconfigure(|options| bucket.archive("two").of(options));
    two.restart();
    two.wait_archived();

    insert(&old, 1);
    catch_up(&one, &old);
    one.wait_archived();
    one.kill();
    fs::remove_dir_all(one.data_dir()).unwrap();
    old.stop();
    new.promote();
    let end = insert(&new, 2);
    assert_eq!(consume(&two, "s", end), [1, 2]);

    archive
        .command("restore")
        .arg("--data-dir")
        .arg(one.data_dir())
        .ok();
    one.start();
    await_position(&one, "s", end);
    await_cover(&two, "s");
    two.kill();
    assert_eq!(consume(&one, "s", insert(&new, 3)), [3]);
}

#[test]
fn a_twin_that_gives_up_its_change_log_invalidates_nothing_and_skips_nothing() {
    let db = database(Pg::V17);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    let end = insert(&db, 1);
    assert_eq!(inserts(&mut stream(&twins.two, "s"), end), [1]);
    twins.two.stop();
    let oid = db.value("SELECT oid FROM pg_database WHERE datname = 'postgres'");
    fs::remove_dir_all(twins.two.data_dir().join("logical").join(oid)).unwrap();
    Walrelay::command()
        .arg("accept-loss")
        .arg(twins.two.data_dir())
        .ok();
    twins.two.start();
    await_cover(&twins.two, "s");
    twins
        .two
        .logical()
        .error(&start("s", Lsn(0)))
        .is("57P03", "is not ready");
    assert!(!twins.two.report().contains("NOT SERVED"));
    twins.cut();
    assert!(twins.two.report().contains("NOT SERVED"));
    twins.join();

    assert_eq!(consume(&twins.one, "s", insert(&db, 2)), [1, 2]);
    await_cover(&twins.one, "s");
    twins.one.kill();
    assert_eq!(consume(&twins.two, "s", insert(&db, 3)), [3]);
}
