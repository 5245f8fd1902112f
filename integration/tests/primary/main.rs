//! A primary's log and protocol, judged by PostgreSQL's clients and compared with its server.

mod bad_input;
mod commands;
mod log;
mod recovery;
mod retention;
mod shutdown;
mod slots;
mod startup;
mod streams;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use walrelay_integration::*;

const SEGMENT: u64 = 1 << 20;
const EMIT: &str = "SELECT pg_logical_emit_message(true, 'test', 'hello')";

/// A primary with small segments, so that little data crosses many.
fn primary() -> WalrelayBuilder {
    Walrelay::primary().set("wal_segment_size", "1MB")
}

fn primary_as(pg: Pg) -> WalrelayBuilder {
    primary().args(&["--pg-version", &pg.major.to_string()])
}

fn reference(pg: Pg) -> PostgresBuilder {
    pg.cluster().initdb("--wal-segsize=1")
}

/// Plays a scene against PostgreSQL and against walrelay, which must give the same observations.
#[track_caller]
fn alike<T: PartialEq + Debug>(pg: Pg, scene: impl Fn(&Endpoint) -> Vec<T>) {
    let expected = scene(&reference(pg).start());
    let server = primary_as(pg).start();
    assert_same(pg, &expected, &scene(&server));
}

#[track_caller]
fn assert_same<T: PartialEq + Debug>(pg: Pg, expected: &[T], found: &[T]) {
    let differences: String = (expected.iter().zip(found))
        .filter(|(expected, found)| expected != found)
        .map(|(expected, found)| format!("PostgreSQL: {expected:?}\n  walrelay: {found:?}\n\n"))
        .collect();
    assert!(
        differences.is_empty(),
        "version {}:\n{differences}",
        pg.major
    );
    assert!(!expected.is_empty());
    assert_eq!(expected.len(), found.len());
}

/// A reply in one line, without the positions and process IDs that differ between servers.
fn observed(reply: &Reply) -> String {
    let problem = |problem: &ServerError| {
        format!("{} {} {}", problem.severity, problem.code, problem.message)
    };
    let problems: Vec<_> = reply
        .notices
        .iter()
        .chain(&reply.error)
        .map(problem)
        .collect();
    let Reply {
        shape,
        columns,
        rows,
        tags,
        status,
        ..
    } = reply;
    let text = format!("{shape} {columns:?} {rows:?} {tags:?} {problems:?} {status:?}");
    let mut after_pid = false;
    let words = text.split(|c: char| c.is_whitespace() || c == '"' || c == '\\');
    let words = words.filter(|word| !word.is_empty()).map(|word| {
        let hex = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_hexdigit());
        let position = word != "0/0" && word.split_once('/').is_some_and(|(a, b)| hex(a) && hex(b));
        let varies = position || after_pid || (word.len() > 16 && word.split('-').all(hex));
        after_pid = word == "PID";
        if varies { "*" } else { word }
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Commits one message, and returns the end of the log.
fn commit(conn: &mut Conn, prefix: &str, bytes: u64) -> Lsn {
    conn.exec(&format!(
        "SELECT pg_logical_emit_message(true, '{prefix}', repeat('x', {bytes}))"
    ));
    conn.lsn("SELECT pg_current_wal_flush_lsn()")
}

/// Moves the log on by whole segments.
fn skip_segments(server: &Endpoint, count: u64) {
    let mut conn = server.connect();
    for _ in 0..count {
        conn.exec(EMIT);
        conn.exec("SELECT pg_switch_wal()");
    }
}

/// Keeps all WAL from here on for [`dump`].
fn keep_wal(server: &Endpoint) {
    server.exec("SELECT pg_create_physical_replication_slot('dump', true)");
}

/// pg_waldump's lines for what pg_receivewal fetches of the WAL since [`keep_wal`].
fn dump(pg: Pg, server: &Endpoint) -> Vec<String> {
    let mut receiver = ReceiveWal::start(pg, server, "dump", &["-S", "dump", "--no-sync"]);
    server.exec(EMIT);
    let last = segment_name(Lsn(server.lsn("SELECT pg_switch_wal()").0 - 1));
    receiver.wait_for_segment(&last);
    receiver.stop().ok();
    let mut waldump = pg.command("pg_waldump");
    let output = waldump
        .arg("-p")
        .arg(receiver.dir())
        .args([&receiver.files()[0], &last])
        .run();
    assert!(!output.stderr.contains("error"), "{}", output.stderr);
    output.ok().lines().map(String::from).collect()
}

fn segment_name(lsn: Lsn) -> String {
    format!(
        "00000001{:08X}{:08X}",
        lsn.0 >> 32,
        lsn.0 as u32 as u64 / SEGMENT
    )
}

fn segment_path(server: &Walrelay, lsn: Lsn) -> Option<PathBuf> {
    let name = segment_name(lsn);
    files_under(&server.data_dir())
        .into_iter()
        .find(|path| path.ends_with(&name))
}

/// One column of a slot's row in pg_replication_slots, as a query.
fn slot_column(slot: &str, column: &str) -> String {
    format!("SELECT {column} FROM pg_replication_slots WHERE slot_name = '{slot}'")
}

#[test]
fn the_quick_start_works_with_every_versions_clients() {
    let server = Walrelay::primary().start();
    for pg in Pg::ALL {
        let slot = format!("demo{}", pg.major);
        let mut logical = RecvLogical::new(pg, &server, &slot).start(&["--create-slot"]);
        server.wait_value(
            &slot_column(&slot, "active AND confirmed_flush_lsn IS NOT NULL"),
            "t",
        );
        let mut physical = ReceiveWal::start(pg, &server, "archive", &[]);
        server
            .psql(
                pg,
                "SELECT pg_logical_emit_message(true, 'orders', 'hello')",
            )
            .ok();
        logical.wait_for_output("COMMIT");
        let message = "message: transactional: 1 prefix: orders, sz: 5 content:hello";
        assert_eq!(logical.stdout().lines().nth(1), Some(message));
        let written = "SELECT sent_lsn = pg_current_wal_flush_lsn() FROM pg_stat_replication \
                       WHERE application_name = 'archive'";
        server.wait_value(written, "t");
        wait_until("the message is archived", || {
            let files = files_under(physical.dir())
                .into_iter()
                .flat_map(std::fs::read);
            files
                .into_iter()
                .any(|wal| wal.windows(12).any(|bytes| bytes == b"orders\0hello"))
        });
        physical.stop().ok();
    }
    assert_eq!(server.metrics().sum("walrelay_commits_total"), 4.0);
}
