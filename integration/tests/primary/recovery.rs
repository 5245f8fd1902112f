//! Crashes, torn tails and damage.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use super::*;

fn overwrite(server: &Walrelay, at: Lsn, bytes: &[u8]) {
    let file = File::options()
        .write(true)
        .open(segment_path(server, at).unwrap());
    file.unwrap().write_all_at(bytes, at.0 % SEGMENT).unwrap();
}

/// The prefixes of the messages that a logical slot has left to deliver, in order.
fn delivered(server: &Endpoint, slot: &RecvLogical) -> Vec<String> {
    let output = slot.until(server.flush_lsn(), &[]);
    let prefix = |line: &str| Some(line.split_once("prefix: ")?.1.split_once(',')?.0.to_owned());
    output.lines().filter_map(prefix).collect()
}

/// Commits pairs of messages until the server dies.
fn commit_until_killed(to: &Endpoint, client: &str, answered: &Mutex<Vec<String>>) {
    let Ok(mut conn) = Conn::open(to, &[]) else {
        return;
    };
    for serial in 0.. {
        let (name, bytes) = (format!("{client}.{serial}"), fastrand::u32(..6000));
        let emit = format!("SELECT pg_logical_emit_message(true, '{name}', repeat('x', {bytes}))");
        for sql in ["BEGIN", &emit, &emit, "COMMIT"] {
            if conn.query(sql).tags.is_empty() {
                return;
            }
        }
        answered.lock().unwrap().push(name);
    }
}

#[test]
fn every_answered_commit_survives_kill_9_under_load() {
    let mut server = primary().start();
    keep_wal(&server);
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    let (to, answered) = (server.clone(), Mutex::new(Vec::new()));
    let start = server.flush_lsn();
    let mut streamed = Vec::new();
    for round in 0..env_or("WALRELAY_KILLS", 4) {
        let target = answered.lock().unwrap().len() + fastrand::usize(50..150);
        let mut stream = to.physical();
        stream.start_stream(&format!(
            "START_REPLICATION {}",
            Lsn(start.0 + streamed.len() as u64)
        ));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                loop {
                    match stream.event() {
                        Event::Data { bytes, .. } => streamed.extend_from_slice(&bytes),
                        Event::Keepalive { .. } => {}
                        _ => return,
                    }
                }
            });
            for client in 0..8 {
                let (to, answered) = (&to, &answered);
                scope
                    .spawn(move || commit_until_killed(to, &format!("{round}.{client}"), answered));
            }
            wait_until("enough commits", || {
                answered.lock().unwrap().len() >= target
            });
            server.kill();
        });
        server.start();
    }

    let mut found = BTreeSet::new();
    for pair in delivered(&server, &slot).chunks(2) {
        assert!(
            pair.len() == 2 && pair[0] == pair[1],
            "a transaction is not whole: {pair:?}"
        );
        assert!(found.insert(pair[0].clone()), "{pair:?} came twice");
    }
    for name in answered.into_inner().unwrap() {
        assert!(
            found.contains(&name),
            "commit {name} was answered and is lost"
        );
    }
    let mut again = to.physical();
    again.start_stream(&format!("START_REPLICATION {start}"));
    let stored = again.read_wal(start, server.flush_lsn());
    assert!(
        stored.starts_with(&streamed),
        "bytes changed after they were sent"
    );
    let commits = dump(Pg::V15, &server)
        .into_iter()
        .filter(|line| line.contains("desc: COMMIT"));
    assert_eq!(commits.count(), found.len() + 1);
}

#[test]
fn a_transaction_that_was_open_at_a_crash_never_commits_and_its_id_is_not_reused() {
    let mut server = primary().start();
    keep_wal(&server);
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    commit(&mut server.connect(), "before", 1);
    let mut open = server.connect();
    open.exec("BEGIN; SELECT pg_logical_emit_message(true, 'crashed', 'x')");
    server.exec("CHECKPOINT");
    server.kill();
    server.start();
    for _ in 0..3 {
        commit(&mut server.connect(), "after", 1);
    }
    assert_eq!(
        delivered(&server, &slot),
        ["before", "after", "after", "after"]
    );
    let dump = dump(Pg::V15, &server);
    let messages = dump.iter().filter(|line| line.contains("desc: MESSAGE"));
    let xids: Vec<u32> = messages
        .map(|line| {
            line.split_once("tx:")
                .unwrap()
                .1
                .split(',')
                .next()
                .unwrap()
                .trim()
                .parse()
                .unwrap()
        })
        .collect();
    assert!(
        xids.len() == 6 && xids.is_sorted_by(|a, b| a < b),
        "{xids:?}"
    );
}

#[test]
fn a_torn_tail_is_dropped_and_wiped() {
    let mut server = primary().start();
    keep_wal(&server);
    let slot = RecvLogical::new(Pg::V18, &server, "s").create("test_decoding");
    let end = commit(&mut server.connect(), "kept", 100);
    server.kill();
    let litter = Lsn(end.0 + 50_000);
    overwrite(&server, end, &[0x55; 300]);
    overwrite(&server, litter, &[0x55; 300]);
    server.start();
    let segment = fs::read(segment_path(&server, end).unwrap()).unwrap();
    assert!(
        segment[(litter.0 % SEGMENT) as usize..]
            .iter()
            .all(|&byte| byte == 0)
    );
    commit(&mut server.connect(), "later", 100);
    assert_eq!(delivered(&server, &slot), ["kept", "later"]);
    assert!(
        dump(Pg::V15, &server)
            .iter()
            .any(|line| line.contains("\"later\""))
    );
}

#[test]
fn damage_in_durable_wal_is_reported_with_its_place_and_nothing_is_deleted() {
    let mut server = primary().start();
    let mut conn = server.connect();
    let damaged = Lsn(commit(&mut conn, "first", 1).0 + 100);
    let end = commit(&mut conn, "second", 500);
    server.stop();
    let path = segment_path(&server, end).unwrap();
    let intact = fs::read(&path).unwrap();
    overwrite(&server, damaged, &[0x55; 1000]);
    let (before, files) = (fs::read(&path).unwrap(), files_under(&server.data_dir()));

    let complaint = server.serve_command().fails();
    assert!(
        complaint.contains(&segment_name(end)) && complaint.contains("0/"),
        "{complaint}"
    );
    assert!(
        fs::read(&path).unwrap() == before,
        "the damaged segment was changed"
    );
    assert_eq!(files_under(&server.data_dir()), files);

    fs::remove_file(&path).unwrap();
    let complaint = server.serve_command().fails();
    assert!(complaint.contains(&segment_name(end)), "{complaint}");

    fs::write(&path, intact).unwrap();
    server.start();
    assert!(server.flush_lsn() >= end);
}

#[test]
fn recovery_does_not_read_the_wal_that_is_only_retained() {
    let mut server = primary().start();
    keep_wal(&server);
    let mut conn = server.connect();
    for _ in 0..24 {
        commit(&mut conn, "old", SEGMENT);
    }
    conn.exec("CHECKPOINT");
    server.kill();
    server.start();
    let counters = fs::read_to_string(format!("/proc/{}/io", server.process().pid())).unwrap();
    let read: u64 = counters.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(read < 8 * SEGMENT, "recovery read {read} bytes");
}
