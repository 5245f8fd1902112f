//! Positions, keepalives and sharing among running streams.

use std::thread;

use walrelay_integration::*;

use crate::{PLAIN, column, content, contents, create, emit, pending, start};

#[test]
fn a_stream_starts_at_the_later_of_its_slot_and_its_request() {
    let server = Walrelay::primary().start();
    let created = create(&server, "s", "test_decoding");
    let ends = ["'a'", "'b'"].map(|content| {
        server.exec(&emit(content));
        server.flush_lsn()
    });
    let from = |lsn: Lsn| {
        let mut conn = server.logical();
        conn.start_stream(&format!("START_REPLICATION SLOT s LOGICAL {lsn}"));
        let Event::Keepalive { end, .. } = conn.event() else {
            panic!("a stream opens with a keepalive");
        };
        (conn, end)
    };
    let (mut conn, opening) = from(ends[0]);
    assert_eq!(opening, created);
    assert_eq!(contents(&conn.read_logical(ends[1])), ["b"]);
    conn.acknowledge(ends[0]);
    conn.acknowledge(created);
    conn.end_stream().ok();
    assert_eq!(pending(&server, "s"), ["b"]);

    let (mut conn, _) = from(Lsn(ends[1].0 + 1000));
    server.exec(&emit("'skipped'"));
    server.exec(&format!(
        "BEGIN; {}; {}; COMMIT",
        emit("'whole'"),
        emit("repeat('x', 1000)")
    ));
    assert_eq!(contents(&conn.read_logical(server.flush_lsn()))[0], "whole");
    conn.acknowledge(Lsn(u64::MAX));
    conn.end_stream().ok();
    assert_eq!(
        server.lsn(&column("confirmed_flush_lsn", "s")),
        server.flush_lsn()
    );
}

#[test]
fn a_quiet_slot_advances_without_waking_for_each_commit() {
    let server = Walrelay::primary().start();
    server.exec("CREATE DATABASE quiet");
    create(&server.db("quiet"), "s", "test_decoding");
    let mut conn = start(&server.db("quiet"), "s", "");
    let began = std::time::Instant::now();
    let mut writer = server.connect();
    (0..300).for_each(|_| writer.exec(&emit("'elsewhere'")));
    let (end, mut keepalives) = (server.flush_lsn(), 0);
    loop {
        match conn.event() {
            Event::Keepalive { end: reached, .. } if reached >= end => break,
            Event::Keepalive { .. } => keepalives += 1,
            other => panic!("{other:?}"),
        }
    }
    assert!(
        keepalives <= began.elapsed().as_secs() + 3,
        "{keepalives} keepalives"
    );

    writer.exec(&emit("'elsewhere'"));
    let end = server.flush_lsn();
    conn.feedback(Lsn(0), Lsn(0), Lsn(0), true);
    assert!(conn.read_logical(end).is_empty());

    // A sender publishes its last counts when it leaves.
    drop(conn);
    server.wait_value("SELECT count(*) FROM pg_stat_replication", "0");
    let woken = server.metrics().sum("walrelay_all_senders_wakeups_total");
    let ticks = began.elapsed().as_secs_f64();
    assert!(woken <= ticks + 10.0, "{woken} wake-ups for 301 commits");
}

#[test]
fn a_logical_consumer_can_be_a_synchronous_standby_of_any_database() {
    let server = Walrelay::primary()
        .set("synchronous_standby_names", "reader")
        .start();
    server.exec("CREATE DATABASE quiet");
    let quiet = server.db("quiet");
    create(&quiet, "s", "test_decoding");
    let mut conn =
        quiet.connect_with(&[("replication", "database"), ("application_name", "reader")]);
    conn.start_stream("START_REPLICATION SLOT s LOGICAL 0/0");
    for (database, expected) in [(&*server, 0), (&quiet, 3)] {
        let (before, mut writer) = (server.flush_lsn(), database.connect());
        writer.send_query(&emit("'x'"));
        wait_until("the commit is flushed", || server.flush_lsn() > before);
        assert_eq!(conn.read_logical(server.flush_lsn()).len(), expected);
        assert!(!writer.has_input());
        conn.acknowledge(server.flush_lsn());
        writer.reply().ok();
    }
}

#[test]
fn readers_share_their_output_and_a_stalled_one_holds_nobody_up() {
    let server = Walrelay::primary()
        .set("logical_decoding_work_mem", "64kB")
        .start();
    let mut writer = server.connect();
    let mut expected = Vec::new();
    let mut write = |rounds: std::ops::Range<usize>, expected: &mut Vec<String>| {
        for round in rounds {
            // Every tenth transaction spills, and takes several chunks.
            let count = if round % 10 == 0 { 2000 } else { 20 };
            let text = format!("{round:0>500}");
            writer.exec(&format!(
                "{} FROM generate_series(1, {count})",
                emit(&format!("'{text}'"))
            ));
            expected.extend(vec![text; count]);
        }
    };
    let mut readers = Vec::new();
    for (index, options) in [PLAIN, PLAIN, PLAIN, "", PLAIN].into_iter().enumerate() {
        let slot = format!("s{index}");
        create(&server, &slot, "test_decoding");
        readers.push((start(&server, &slot, options), expected.len()));
        write(index * 3..index * 3 + 3, &mut expected);
    }
    write(15..120, &mut expected);
    let end = server.flush_lsn();
    let check = |(mut conn, from): (Conn, usize)| {
        assert!(
            contents(&conn.read_logical(end)) == expected[from..],
            "from {from}"
        );
    };
    let stalled = readers.remove(1);
    thread::scope(|scope| {
        readers
            .into_iter()
            .for_each(|reader| _ = scope.spawn(|| check(reader)))
    });
    check(stalled);

    let metrics = server.metrics();
    let [rendered, shared] = ["rendered", "shared"]
        .map(|how| metrics.sum(&format!("walrelay_output_{how}_bytes_total")));
    assert!(shared > rendered, "{shared} shared, {rendered} rendered");
    let counts =
        "SELECT total_txns, spill_txns FROM pg_stat_replication_slots WHERE slot_name = 's0'";
    assert_eq!(server.rows(counts), ["120|12"]);
}

#[test]
fn shutdown_delivers_what_remains() {
    let mut server = Walrelay::primary()
        .set("wal_writer_delay", "10s")
        .set("shutdown_timeout", "80s")
        .start();
    create(&server, "s", "test_decoding");
    let mut conn = start(&server, "s", PLAIN);
    server.exec(&format!("SET synchronous_commit = off; {}", emit("'last'")));
    server.process().signal(Signal::TERM);
    let mut received = Vec::new();
    loop {
        match conn.event() {
            Event::Data { bytes, .. } => received.extend(content(&bytes)),
            Event::Keepalive { end, .. } => conn.acknowledge(end),
            Event::Other(Message { tag: b'C', .. }) => break,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(received, ["last"]);
    server.wait().ok();
    server.start();
    assert!(pending(&server, "s").is_empty());
}
