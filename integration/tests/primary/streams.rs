//! Streaming: its messages, keepalives, time-outs and every way in which it ends.

use super::*;

fn logical_stream(server: &Endpoint, slot: &str, parameters: &[(&str, &str)]) -> Conn {
    let mut conn = server.connect_with(&[&[("replication", "database")], parameters].concat());
    conn.exec(&format!(
        "CREATE_REPLICATION_SLOT {slot} LOGICAL test_decoding (SNAPSHOT 'nothing')"
    ));
    conn.start_stream(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0"));
    conn
}

fn physical_stream(server: &Endpoint, parameters: &[(&str, &str)]) -> Conn {
    let mut conn = server.connect_with(&[&[("replication", "true")], parameters].concat());
    conn.start_stream(&format!(
        "START_REPLICATION {} TIMELINE 1",
        server.flush_lsn()
    ));
    conn
}

/// Runs `trouble`, and checks that streams which began before it still deliver a commit.
pub fn assert_others_go_on(server: &Endpoint, trouble: impl FnOnce()) {
    let [mut physical, mut logical] = both_kinds(server, "bystander", &[]);
    let mut writer = server.connect();
    trouble();
    let end = commit(&mut writer, "afterwards", 1);
    physical.next_data();
    assert_eq!(logical.read_logical(end).len(), 3);
}

/// A physical and a logical stream, at the end of the log.
pub fn both_kinds(server: &Endpoint, slot: &str, parameters: &[(&str, &str)]) -> [Conn; 2] {
    let logical = logical_stream(server, slot, parameters);
    [physical_stream(server, parameters), logical]
}

#[test]
fn streams_end_as_postgresqls_do() {
    alike(Pg::V18, |server| {
        let mut seen = Vec::new();
        for mut conn in both_kinds(server, "done", &[]) {
            seen.push(observed(&conn.end_stream()));
            seen.push(observed(&conn.query("IDENTIFY_SYSTEM")));
        }
        for mut conn in both_kinds(server, "terminate", &[]) {
            conn.send(b'X', b"");
            seen.push(observed(&conn.reply()));
        }
        for mut conn in both_kinds(server, "unknown", &[]) {
            conn.send(b'd', b"?");
            seen.push(observed(&conn.reply()));
        }
        for mut conn in both_kinds(server, "query", &[]) {
            conn.send_query("IDENTIFY_SYSTEM");
            seen.push(observed(&conn.reply()));
        }
        for mut conn in both_kinds(server, "terminated", &[]) {
            server.exec(&format!("SELECT pg_terminate_backend({})", conn.pid));
            seen.push(observed(&conn.reply()));
        }
        for mut conn in both_kinds(server, "cancelled", &[]) {
            conn.cancel();
            seen.push(observed(&conn.reply()));
        }
        let mut ahead = server.physical();
        ahead.start_stream("START_REPLICATION FF/0");
        seen.push(observed(&ahead.reply()));
        seen
    });
}

#[test]
fn a_physical_stream_can_follow_another_on_one_connection() {
    let server = primary().start();
    let start = server.flush_lsn();
    let end = commit(&mut server.connect(), "test", 300_000);
    let mut conn = server.physical();
    let mut fetch = |command: String| {
        conn.start_stream(&command);
        let wal = conn.read_wal(start, end);
        conn.end_stream().ok();
        wal
    };
    let padded = format!("{:X}/{:08X}", start.0 >> 32, start.0 as u32);
    let wal = fetch(format!("START_REPLICATION PHYSICAL {padded}"));
    assert!(wal == fetch(format!("START_REPLICATION {start} TIMELINE 1;")));
    let stored = std::fs::read(segment_path(&server, start).unwrap()).unwrap();
    assert!(stored[(start.0 % SEGMENT) as usize..].starts_with(&wal));
}

#[test]
fn physical_data_names_the_end_of_the_log() {
    let server = primary().start();
    let start = server.flush_lsn();
    let flushed = commit(&mut server.connect(), "test", 3 * SEGMENT);
    let mut conn = server.physical();
    conn.start_stream(&format!("START_REPLICATION {start}"));
    let Event::Data {
        start: from, end, ..
    } = conn.event()
    else {
        panic!("a stream that is behind opens with data");
    };
    assert_eq!((from, end), (start, flushed));
}

#[test]
fn a_request_for_a_reply_is_answered_at_once() {
    let server = primary().set("wal_sender_timeout", "0").start();
    let [mut physical, mut logical] = both_kinds(&server, "s", &[]);
    let confirmed = server.lsn(&slot_column("s", "confirmed_flush_lsn"));
    let opening = Event::Keepalive {
        end: confirmed,
        reply_requested: false,
    };
    assert_eq!(logical.event(), opening);
    for conn in [&mut physical, &mut logical] {
        conn.feedback(confirmed, confirmed, confirmed, true);
        assert!(matches!(
            conn.event(),
            Event::Keepalive {
                reply_requested: false,
                ..
            }
        ));
    }
}

#[test]
fn a_silent_client_is_asked_to_reply_and_then_dropped() {
    let server = primary().start();
    for mut conn in both_kinds(&server, "s", &[("options", "-c wal_sender_timeout=600ms")]) {
        let events =
            std::iter::from_fn(|| Some(conn.event()).filter(|event| *event != Event::Closed));
        let asked = events.filter(|event| match event {
            Event::Keepalive {
                reply_requested, ..
            } => *reply_requested,
            other => panic!("a time-out has no message: {other:?}"),
        });
        assert_eq!(asked.count(), 1);
    }
    server.wait_value(&slot_column("s", "active"), "f");
}

#[test]
fn a_client_that_replies_outlives_the_time_out() {
    let server = primary().set("wal_sender_timeout", "5s").start();
    let mut conn = physical_stream(&server, &[]);
    for _ in 0..3 {
        assert!(matches!(
            conn.event(),
            Event::Keepalive {
                reply_requested: true,
                ..
            }
        ));
        conn.acknowledge(Lsn(0));
    }
}

#[test]
fn a_client_that_stops_reading_is_dropped_and_one_that_reports_meanwhile_is_heard() {
    let server = primary().start();
    server.exec("SELECT pg_create_physical_replication_slot('s', true)");
    let start = server.flush_lsn();
    skip_segments(&server, 24);
    let command = format!("START_REPLICATION SLOT s {start}");

    let mut deaf = server.connect_with(&[("replication", "true"), ("wal_sender_timeout", "300ms")]);
    deaf.start_stream(&command);
    server.wait_value(&slot_column("s", "active"), "f");

    let mut blocked = server.physical();
    blocked.start_stream(&command);
    let (_, first) = blocked.next_data();
    let reported = Lsn(start.0 + first.len() as u64);
    blocked.acknowledge(reported);
    server.wait_value(&slot_column("s", "restart_lsn"), &reported.to_string());
}

#[test]
fn logical_data_carries_postgresqls_positions() {
    alike(Pg::V18, |server| {
        let mut conn = logical_stream(server, "s", &[]);
        let message = server.lsn(EMIT);
        let mut position = || loop {
            if let Event::Data { start, end, .. } = conn.event() {
                assert_eq!(start, end);
                return start.cmp(&message);
            }
        };
        vec![position(), position(), position()]
    });
}

#[test]
fn a_logical_start_ahead_skips_what_commits_before_it() {
    let server = primary().start();
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    let mut conn = server.connect();
    let skipped = commit(&mut conn, "skipped", 1);
    let end = commit(&mut conn, "wanted", 1);
    let output = slot.until(end, &["-I", &skipped.to_string()]);
    assert!(
        output.contains("wanted") && !output.contains("skipped"),
        "{output}"
    );
}

#[test]
fn hot_standby_feedback_is_accepted() {
    let server = primary().start();
    let mut conn = physical_stream(&server, &[]);
    conn.send(b'd', &[&b"h"[..], &[0; 24]].concat());
    assert_eq!(
        conn.end_stream().ok().tags,
        ["START_STREAMING", "START_REPLICATION"]
    );
}

#[test]
fn pg_receivewal_resumes_after_its_own_files_and_stops_at_endpos() {
    let server = primary().start();
    for pg in Pg::ALL {
        let (dir, slot) = (scratch_dir(), format!("s{}", pg.major));
        let receivewal = |args: &[&str]| {
            let mut command = server.command(pg, "pg_receivewal");
            command.args(["-S", &slot, "--no-loop"]).args(args).ok()
        };
        receivewal(&["--create-slot"]);
        receivewal(&["--create-slot", "--if-not-exists"]);
        let now = server.flush_lsn();
        let mut reserving = server.physical();
        reserving.start_stream(&format!("START_REPLICATION SLOT {slot} {now}"));
        reserving.acknowledge(now);
        reserving.end_stream().ok();
        for _ in 0..2 {
            skip_segments(&server, 1);
            let end = commit(&mut server.connect(), "test", 1);
            receivewal(&[
                "-D",
                dir.path().to_str().unwrap(),
                "-E",
                &Lsn(end.0 - 1).to_string(),
            ]);
            server.wait_value(&slot_column(&slot, "active"), "f");
        }
        let fetched = files_under(dir.path());
        assert_eq!(fetched.len(), 3, "{fetched:?}");
        for (index, path) in (0..2).zip(fetched) {
            let stored = segment_path(&server, Lsn(now.0 + index * SEGMENT)).unwrap();
            assert!(std::fs::read(path).unwrap() == std::fs::read(stored).unwrap());
        }
        receivewal(&["--drop-slot"]);
    }
}
