//! Metrics, the statistics views and the HTTP listener.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use crate::*;

const SENDER_READS: &str = "SELECT sum(reads) > 0 FROM pg_catalog.pg_stat_io WHERE backend_type = 'walsender' AND object = 'wal'";

fn write_megabytes(server: &Endpoint, count: u32) {
    let megabyte = noise(1 << 20);
    server.exec(&format!(
        "SELECT pg_logical_emit_message(true, 'bulk', {megabyte}) FROM generate_series(1, {count})"
    ));
}

#[test]
fn an_idle_senders_io_shows_and_outlives_it() {
    let server = Walrelay::primary().start();
    let receiver = ReceiveWal::start(Pg::V18, &server, "physical", &[]);
    let senders = [
        ("physical", receiver.process),
        ("logical", subscriber(&server, "logical")),
    ];
    write_megabytes(&server, 1);
    for (name, mut process) in senders {
        let (sender, kind) = ([("application_name", name)], [("kind", name)]);
        let megabyte = |bytes| bytes >= 1048576.0;
        let sent = wait_metric(
            &server,
            "walrelay_sender_sent_bytes_total",
            &sender,
            megabyte,
        );
        let read = wait_metric(
            &server,
            "walrelay_sender_read_bytes_total",
            &sender,
            megabyte,
        );
        wait_metric(
            &server,
            "walrelay_sender_sent_messages_total",
            &sender,
            |v| v > 0.0,
        );
        server.wait_value(
            &format!(
                "SELECT sum(io.reads) > 0 FROM pg_stat_replication r, pg_stat_get_backend_io(r.pid) io \
                 WHERE r.application_name = '{name}'"
            ),
            "t",
        );

        process.stop(Signal::INT);
        let label = format!("application_name=\"{name}\"");
        wait_until("its series left", || {
            !server.metrics().text.contains(&label)
        });
        let metrics = server.metrics();
        assert!(metrics.get("walrelay_all_senders_sent_bytes_total", &kind) >= Some(sent));
        assert!(metrics.get("walrelay_all_senders_read_bytes_total", &kind) >= Some(read));
    }
    assert!(server.metrics().sum("walrelay_decoded_wal_bytes_total") >= 1048576.0);

    let total = server.metrics().sum("walrelay_all_senders_reads_total");
    assert_eq!(server.value(SENDER_READS), "t");
    server.exec("SELECT pg_stat_reset_shared('io')");
    assert_eq!(server.value(SENDER_READS), "f");
    assert_eq!(
        server.metrics().sum("walrelay_all_senders_reads_total"),
        total
    );
}

#[test]
fn a_blocked_sender_shows_its_io_and_a_growing_lag() {
    let server = Walrelay::primary().set("wal_tail_size", "1MB").start();
    let start = server.flush_lsn();
    let mut stalled = standby(&server, "stalled");
    stalled.acknowledge(start);
    write_megabytes(&server, 24);
    wait_metric(&server, "walrelay_sender_sent_bytes_total", &[], |v| {
        v > 0.0
    });
    let stage = |stage| [("stage", stage)];
    let behind = (server.flush_lsn().0 - start.0) as f64;
    wait_metric(&server, "walrelay_sender_lag_bytes", &stage("flush"), |v| {
        v == behind
    });
    assert!(
        server
            .metrics()
            .get("walrelay_sender_lag_bytes", &stage("sent"))
            > Some(0.0)
    );
    let lag = wait_metric(
        &server,
        "walrelay_sender_lag_seconds",
        &stage("flush"),
        |v| v > 0.0,
    );
    wait_metric(
        &server,
        "walrelay_sender_lag_seconds",
        &stage("flush"),
        |v| v > lag,
    );

    let end = server.flush_lsn();
    stalled.read_wal(start, end);
    stalled.acknowledge(end);
    wait_metric(&server, "walrelay_sender_lag_bytes", &[], |v| v == 0.0);
    let from_disk = [("source", "disk")];
    wait_metric(
        &server,
        "walrelay_sender_read_bytes_total",
        &from_disk,
        |v| v > 0.0,
    );
}

#[test]
fn commits_flushes_and_slots_are_counted() {
    let server = Walrelay::primary()
        .set("max_slot_wal_keep_size", "1GB")
        .start();
    server.exec("SELECT pg_create_physical_replication_slot('wal', true)");
    server.exec("SELECT pg_create_logical_replication_slot('changes', 'test_decoding')");
    let before = server.metrics();
    let mut conn = server.connect();
    (0..10).for_each(|_| conn.exec(COMMIT));
    let after = server.metrics();
    let gain = |name| after.sum(name) - before.sum(name);
    assert_eq!(gain("walrelay_commits_total"), 10.0);
    assert_eq!(gain("walrelay_wal_records_total"), 20.0);
    assert_eq!(
        gain("walrelay_wal_batch_bytes_sum"),
        gain("walrelay_wal_flushed_position_bytes")
    );
    assert!(gain("walrelay_wal_fsync_seconds_count") >= 10.0);

    write_megabytes(&server, 2);
    for slot in ["wal", "changes"] {
        for name in ["walrelay_slot_retained_bytes", "walrelay_slot_lag_bytes"] {
            wait_metric(&server, name, &[("slot", slot)], |v| v >= 2097152.0);
        }
    }
    assert!(server.metrics().sum("walrelay_slot_safe_bytes") > 1e9);
    server.exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    assert!(!server.metrics().text.contains("slot=\""));
}

#[test]
fn a_hostile_name_stays_text() {
    let server = Walrelay::primary().start();
    let name = r#"a\"} 1 \\n x{y="'; --\"#;
    let _twins = [standby(&server, name), standby(&server, name)];
    let _lines = standby(&server, "two\nlines");
    for shown in [name, r"two\x0alines"] {
        let label = [("application_name", shown)];
        wait_metric(&server, "walrelay_sender_sent_bytes_total", &label, |_| {
            true
        });
    }
    let listed = server.rows("SELECT application_name FROM pg_stat_replication ORDER BY pid");
    assert_eq!(listed[..2], [name, name]);

    let metrics = server.metrics();
    let series: BTreeSet<_> = metrics
        .samples
        .iter()
        .map(|s| (&s.name, &s.labels))
        .collect();
    assert_eq!(series.len(), metrics.samples.len(), "a series is repeated");
    let page = server.scratch().join("metrics");
    std::fs::write(&page, &metrics.text).unwrap();
    let lint = r#"promtool check metrics <"$0""#;
    std::process::Command::new("sh")
        .args(["-c", lint])
        .arg(page)
        .ok();
}

#[test]
fn http_answers_probes_and_survives_nonsense() {
    let server = Walrelay::primary().start();
    let connect = || std::net::TcpStream::connect(("127.0.0.1", server.metrics_port)).unwrap();
    let _silent = connect();
    for (request, status) in [
        ("POST /metrics HTTP/1.1\r\n\r\n", " 405 "),
        ("\0\0\0\x08\r\n", " 400 "),
    ] {
        let (mut socket, mut answer) = (connect(), String::new());
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.contains(status), "{answer}");
    }
    assert_eq!(server.http("/healthz"), (200, "ok\n".into()));
    assert_eq!(server.http("/readyz?verbose"), (200, "ready\n".into()));
    assert_eq!(server.http("/nothing").0, 404);
}

#[test]
fn the_metrics_page_lists_every_metric() {
    let text = Walrelay::primary().start().metrics().text;
    let described = |line: &str| {
        let (name, help) = line.strip_prefix("# HELP ")?.split_once(' ')?;
        Some((name.to_owned(), help.to_owned()))
    };
    let served: Vec<_> = text.lines().filter_map(described).collect();
    let rows = table_rows("docs/metrics.md", 3);
    let listed: Vec<_> = rows
        .iter()
        .map(|row| (row[0].clone(), row[2].clone()))
        .collect();
    assert_same("docs/metrics.md", &served, &listed);
}

#[test]
fn an_idle_sender_takes_little_memory() {
    const SENDERS: usize = 200;
    let mut server = Walrelay::primary().start();
    let pid = server.process().pid();
    let command = format!("START_REPLICATION {}", server.flush_lsn());
    let stream = |_| {
        let mut conn = server.physical();
        conn.start_stream(&command);
        conn
    };
    // The first ones also pay for what all senders share.
    let _first = Vec::from_iter((0..20).map(stream));
    let before = Usage::field(pid, "status", "RssAnon:");
    let _more = Vec::from_iter((0..SENDERS).map(stream));
    let kilobytes = (Usage::field(pid, "status", "RssAnon:") - before) / SENDERS as f64;
    assert!(kilobytes < 50.0, "{kilobytes} kB for each sender");
}
