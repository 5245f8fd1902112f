//! A store that is away or hangs.

use crate::*;

#[test]
fn streaming_goes_on_without_the_store_and_the_upstream_keeps_a_bounded_amount() {
    let ((archive, network), server) = (behind_proxy("away"), cluster().start());
    let builder = archiving(&archive, Walrelay::relay(&server)).set("shutdown_timeout", "1s");
    let mut relay = builder.set("archive_upstream_keep_size", "4MB").start();
    relay.exec(CREATE);
    let start = relay.flush_lsn();
    write(&server, 1..=40);
    let archived = catch_up(&relay, &server);
    wait_away(&relay, 7.0);
    wait_until("the second slot", || {
        !server.rows(TRAILING).is_empty() && server.lsn(TRAILING) >= archived
    });
    relay.exec("SELECT pg_create_logical_replication_slot('live', 'test_decoding')");
    let live = "SELECT count(*) FROM pg_logical_slot_get_changes('live', NULL, NULL) WHERE data LIKE 'message%'";

    network.freeze();
    write(&server, 41..=45);
    catch_up(&relay, &server);
    wait_until("a request to hang", || network.is_holding());
    assert_eq!(relay.value(live), "5");
    wait_eq(true, || relay.report().contains("ARCHIVE LATE"));
    relay.stop();
    assert!(relay.log().contains("before everything had been archived"));

    network.cut();
    relay.start();
    write(&server, 46..=90);
    let end = catch_up(&relay, &server);
    assert_eq!(relay.value(live), "45");
    wait_state(&relay, "failing");
    assert_eq!(relay.http("/readyz").0, 200);
    assert!(relay.metrics().sum("walrelay_archive_lag_bytes") > 9.0 * MB);
    assert!(
        relay
            .report()
            .contains("could not read s3://bucket/away/manifest")
    );
    wait_until("the second slot to give way", || {
        server.lsn(TRAILING).0 >= end.0 - (4 << 20)
    });
    relay
        .process()
        .wait_for_output("more than archive_upstream_keep_size behind");
    relay
        .error(PEEK)
        .is("58030", "could not read s3://bucket/away/data/");
    stream_error(&relay, start).is("58030", "could not read s3://bucket/away/data/");

    network.restore();
    relay.wait_archived();
    assert_delivers(&relay, 90);
    archive.command("verify").ok();
}

#[test]
fn consumers_that_wait_for_the_store_hold_up_none_that_reads_the_disk() {
    const LAGGING: usize = 40;
    let (archive, network) = behind_proxy("crowd");
    let mut server = primary(&archive).set("shutdown_timeout", "1s").start();
    let create = |name: &str| CREATE.replace("'s'", &format!("'{name}'"));
    (0..LAGGING).for_each(|n| server.exec(&create(&format!("s{n}"))));
    write(&server, 1..=30);
    wait_away(&server, 6.0);
    server.exec(&create("near"));
    write(&server, 1..=2);
    // Nothing is then in memory.
    server.restart();
    server.wait_archived();

    network.freeze();
    let start = |n| {
        let mut stream = server.logical();
        stream.start_stream(&format!("START_REPLICATION SLOT s{n} LOGICAL 0/0"));
        stream
    };
    let _waiting = Vec::from_iter((0..LAGGING).map(start));
    wait_until("a request to hang", || network.is_holding());
    assert_eq!(server.rows(&PEEK.replace("'s'", "'near'")).len(), 2 * 3);
    let senders = server.value("SELECT count(*) FROM pg_replication_slots WHERE active");
    assert_eq!(senders, LAGGING.to_string(), "it waited until they failed");
}

#[test]
fn a_full_disk_waits_for_the_store_and_says_so() {
    let (archive, network) = behind_proxy("full");
    let server = cluster().start();
    server.exec("CHECKPOINT");
    let mut relay = Cramped::start(archiving(&archive, Walrelay::relay(&server)), 20);
    relay.exec(CREATE);
    network.cut();
    write(&server, 1..=100);
    relay.waits_for("archive", "until they have been archived");
    network.restore();
    assert_delivers(&relay, 100);
}
