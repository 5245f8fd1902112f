//! What an operator relies on: synchronous replication, statistics, metrics, settings, the
//! command line, the dashboard and the manual.

mod commands;
mod dashboard;
mod manual;
mod settings;
mod statistics;
mod synchronous;

use std::path::{Path, PathBuf};

use walrelay_integration::*;

const COMMIT: &str = "SELECT pg_logical_emit_message(true, 'test', 'hello')";

/// A file of the repository.
fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(project(path)).expect(path)
}

/// Changes a setting, and waits until it is in force.
fn alter(server: &Endpoint, name: &str, value: &str) {
    server.exec(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    server.exec("SELECT pg_reload_conf()");
    server.wait_value(&format!("SHOW {name}"), value);
}

/// A physical stream from the end of the log, which says nothing until the test does.
fn standby(server: &Endpoint, name: &str) -> Conn {
    let mut conn = server.connect_with(&[("replication", "true"), ("application_name", name)]);
    conn.start_stream(&format!("START_REPLICATION {}", server.flush_lsn()));
    conn
}

/// Waits until the sum of a metric's series with these labels passes `check`.
#[track_caller]
fn wait_metric(
    server: &Walrelay,
    name: &str,
    labels: &[(&str, &str)],
    check: impl Fn(f64) -> bool,
) -> f64 {
    wait_for(&format!("{name} {labels:?}"), || {
        server.metrics().get(name, labels).filter(|v| check(*v))
    })
}

/// A running pg_recvlogical on a new slot, both called `name`.
fn subscriber(server: &Endpoint, name: &str) -> Process {
    let slot = RecvLogical::new(Pg::V18, server, name).create("test_decoding");
    let mut command = slot.command();
    command.env("PGAPPNAME", name);
    command
        .args(["--start", "--no-loop", "-s1", "-F1", "-f-"])
        .start()
}

/// The rows of a page's tables that have `columns` cells and start with code, without backticks.
fn table_rows(page: &str, columns: usize) -> Vec<Vec<String>> {
    let cells = |line: &str| -> Vec<String> {
        let cells = line.trim_matches('|').split('|');
        cells.map(plain_text).collect()
    };
    let text = read(page);
    let rows = text.lines().filter(|line| line.starts_with("| `"));
    rows.map(cells).filter(|row| row.len() == columns).collect()
}

/// Markdown without its code marks and the targets of its links.
fn plain_text(markdown: &str) -> String {
    let mut text = markdown.trim().replace('`', "");
    while let Some((before, rest)) = text.split_once("](") {
        let (start, label) = before.rsplit_once('[').expect("the start of a link");
        let (_, after) = rest.split_once(')').expect("the end of a link");
        text = [start, label, after].concat();
    }
    text
}

#[track_caller]
fn assert_same<T: PartialEq + std::fmt::Debug>(page: &str, actual: &[T], listed: &[T]) {
    let missing: Vec<_> = actual.iter().filter(|x| !listed.contains(x)).collect();
    let stale: Vec<_> = listed.iter().filter(|x| !actual.contains(x)).collect();
    assert!(!actual.is_empty());
    let agree = missing.is_empty() && stale.is_empty();
    assert!(
        agree,
        "{page} lacks {missing:#?} and should not have {stale:#?}"
    );
}
