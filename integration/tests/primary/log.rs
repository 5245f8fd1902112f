//! What is written is PostgreSQL's WAL, and the writer works only when it must.

use super::*;

/// Each record's resource manager and description, for the kinds that a primary writes.
fn records(dump: &[String]) -> Vec<String> {
    let kinds = ["MESSAGE", "COMMIT", "ABORT", "SWITCH", "RESTORE_POINT"];
    let record = |line: &String| {
        let (head, description) = line.split_once("desc: ")?;
        let kind = kinds
            .into_iter()
            .find(|kind| description.starts_with(kind))?;
        let timed = matches!(kind, "COMMIT" | "ABORT");
        let children = description.split_once("subxacts: ").map(|(_, rest)| {
            rest.split(';')
                .next()
                .unwrap_or_default()
                .split(' ')
                .count()
        });
        let rmgr = head.split_whitespace().nth(1)?;
        Some(format!(
            "{rmgr} {:.200} {children:?}",
            if timed { kind } else { description }
        ))
    };
    dump.iter().filter_map(record).collect()
}

#[test]
fn pg_waldump_reads_the_records_that_postgresql_would_write() {
    for pg in Pg::ALL {
        alike(pg, |server| {
            skip_segments(server, 1);
            server.exec("CHECKPOINT");
            keep_wal(server);
            let mut conn = server.connect();
            for sql in [
                "SELECT pg_logical_emit_message(false, 'loose', '\\x00ff'::bytea)",
                "BEGIN",
                EMIT,
                "SAVEPOINT a",
                EMIT,
                "RELEASE a",
                "SAVEPOINT b",
                EMIT,
                "ROLLBACK TO b",
                "COMMIT",
                "BEGIN",
                EMIT,
                "ROLLBACK",
                "SELECT pg_create_restore_point('before the move')",
                "SELECT pg_switch_wal()",
            ] {
                conn.exec(sql);
            }
            for bytes in [0, 200, 300, 8100, 20_000] {
                commit(&mut conn, "sized", bytes);
            }
            let records = records(&dump(pg, server));
            assert!(records.len() > 20, "{records:#?}");
            records
        });
    }
}

#[test]
fn a_record_may_be_larger_than_a_segment_and_than_the_buffers() {
    let mut server = primary().set("wal_buffers", "256kB").start();
    keep_wal(&server);
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    let bytes = 2 * SEGMENT + 12_345;
    let end = commit(&mut server.connect(), "large", bytes);
    server.kill();
    server.start();
    let expected = format!(
        "prefix: large, sz: {bytes} content:{}\n",
        "x".repeat(bytes as usize)
    );
    assert!(slot.until(end, &[]).contains(&expected));
    let described = format!("payload ({bytes} bytes)");
    assert!(
        dump(Pg::V15, &server)
            .iter()
            .any(|line| line.contains(&described))
    );
}

#[test]
fn records_and_switches_may_end_anywhere_near_a_page_or_segment_end() {
    let server = primary().start();
    keep_wal(&server);
    let mut conn = server.connect();
    let mut sent = 0;
    for boundary in [8192, SEGMENT] {
        for gap in (0..=96).step_by(8) {
            conn.exec("SELECT pg_switch_wal()");
            let page_headers = boundary / 8192 * 24 + 16;
            let bytes = boundary - page_headers - gap - 48;
            conn.exec(&format!(
                "SELECT pg_logical_emit_message(false, 'edge', repeat('x', {bytes}))"
            ));
            sent += 1;
        }
    }
    let end = commit(&mut conn, "last", 1);
    let mut receiver = ReceiveWal::start(Pg::V15, &server, "dump", &["-S", "dump", "--no-sync"]);
    conn.exec("SELECT pg_switch_wal()");
    receiver.wait_for_segment(&segment_name(end));
    let mut waldump = Pg::V15.command("pg_waldump");
    waldump
        .arg("-zp")
        .arg(receiver.dir())
        .args([&receiver.files()[0], &segment_name(end)]);
    let statistics = waldump.ok();
    let messages = statistics
        .lines()
        .find(|line| line.starts_with("LogicalMessage"));
    assert_eq!(
        messages.unwrap().split_whitespace().nth(1),
        Some(&*(sent + 1).to_string())
    );
}

#[test]
fn pgbench_commits_in_all_three_modes() {
    let server = primary().start();
    keep_wal(&server);
    let script = "\\set size random(1, 300)\nBEGIN;\n\
                  SELECT pg_logical_emit_message(true, 'bench', repeat('x', :size));\nEND;";
    for pg in [Pg::V15, Pg::V18] {
        for mode in ["-Msimple", "-Mextended", "-Mprepared"] {
            assert_eq!(
                Pgbench::start(pg, &server, script, &[mode, "-c8", "-t25"])
                    .finish()
                    .0,
                200
            );
        }
    }
    assert_eq!(server.metrics().sum("walrelay_commits_total"), 1200.0);
    let dump = dump(Pg::V15, &server);
    let count = |text| dump.iter().filter(|line| line.contains(text)).count();
    assert_eq!(
        (count("prefix \"bench\""), count("desc: COMMIT")),
        (1200, 1201)
    );
}

#[test]
fn a_durable_commit_is_flushed_when_it_is_answered() {
    let server = primary().set("wal_writer_delay", "10s").start();
    let mut conn = server.connect();
    for level in ["local", "remote_write", "on", "remote_apply"] {
        conn.exec(&format!("SET synchronous_commit = {level}"));
        let message = conn.lsn(EMIT);
        assert!(server.flush_lsn() > message, "{level}");
    }
}

#[test]
fn asynchronous_work_is_flushed_after_the_delay_without_anyone_asking() {
    let server = primary().set("wal_writer_delay", "20ms").start();
    let mut conn = server.connect();
    conn.exec("SET synchronous_commit = off");
    for sql in [EMIT, "SELECT pg_logical_emit_message(false, 'loose', 'x')"] {
        let message = conn.lsn(sql);
        wait_until("the flush", || server.flush_lsn() >= message);
    }
}

#[test]
fn asynchronous_commits_wake_the_writer_by_volume_and_not_one_by_one() {
    let server = primary()
        .set("wal_writer_delay", "10s")
        .set("wal_writer_flush_after", "256kB")
        .start();
    let wakeups = || server.metrics().sum("walrelay_wal_writer_wakeups_total");
    let (before, start) = (wakeups(), server.flush_lsn());
    let mut conn = server.connect();
    conn.exec("SET synchronous_commit = off");
    for _ in 0..1000 {
        conn.exec("SELECT pg_logical_emit_message(true, 'test', repeat('x', 500))");
    }
    wait_until("a flush by volume", || {
        server.flush_lsn().0 >= start.0 + (256 << 10)
    });
    let woken = wakeups() - before;
    assert!(
        (1.0..20.0).contains(&woken),
        "{woken} wake-ups for 1,000 commits"
    );
}

#[test]
fn an_idle_writer_does_not_wake() {
    let server = primary().set("wal_writer_delay", "1ms").start();
    let end = commit(&mut server.connect(), "last", 1);
    let wakeups = || server.metrics().sum("walrelay_wal_writer_wakeups_total");
    let before = wakeups();
    // A sender's time-out measures out 300 delays.
    let mut idle = server.connect_with(&[("replication", "true"), ("wal_sender_timeout", "300ms")]);
    idle.start_stream(&format!("START_REPLICATION {end}"));
    while idle.event() != Event::Closed {}
    assert!(wakeups() - before <= 1.0);
}

#[test]
fn a_sender_gets_nothing_before_it_is_flushed() {
    let server = primary().set("wal_writer_delay", "10s").start();
    let start = commit(&mut server.connect(), "first", 1);
    let mut stream = server.physical();
    stream.start_stream(&format!("START_REPLICATION {start}"));
    let loose = server.lsn("SELECT pg_logical_emit_message(false, 'loose', 'x')");
    stream.feedback(start, start, start, true);
    let (Event::Keepalive { end, .. } | Event::Data { end, .. }) = stream.event() else {
        panic!("the stream ended");
    };
    assert!(
        end <= server.flush_lsn(),
        "{end} was announced; the message ends at {loose}"
    );
}
