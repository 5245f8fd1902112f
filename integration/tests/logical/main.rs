//! Logical slots and their streams. Table changes are judged by the `differential` tests.

mod history;
mod listing;
mod output;
mod recovery;
mod retention;
mod skipped;
mod slots;
mod streams;
mod two_phase;

use bytes::Bytes;
use walrelay_integration::*;

/// test_decoding's options for output that is the same on every server.
const PLAIN: &str = "(\"include-xids\" '0', \"skip-empty-xacts\" '1')";

#[track_caller]
fn create(server: &Endpoint, slot: &str, plugin: &str) -> Lsn {
    let command = format!("CREATE_REPLICATION_SLOT {slot} LOGICAL {plugin} (SNAPSHOT 'nothing')");
    let reply = server.logical().query(&command).ok();
    Lsn::parse(reply.rows[0][1].as_deref().unwrap())
}

#[track_caller]
fn start(server: &Endpoint, slot: &str, options: &str) -> Conn {
    let mut conn = server.logical();
    conn.start_stream(&format!(
        "START_REPLICATION SLOT {slot} LOGICAL 0/0 {options}"
    ));
    conn
}

fn emit(content: &str) -> String {
    format!("SELECT pg_logical_emit_message(true, 'p', {content})")
}

/// The content of a message that test_decoding printed.
fn content(line: &[u8]) -> Option<String> {
    let line = String::from_utf8_lossy(line);
    Some(line.split_once(" content:")?.1.to_owned())
}

fn contents(lines: &[Bytes]) -> Vec<String> {
    lines.iter().filter_map(|line| content(line)).collect()
}

/// The contents of the messages that a slot has, up to the present. Confirms nothing.
#[track_caller]
fn pending(server: &Endpoint, slot: &str) -> Vec<String> {
    let mut conn = start(server, slot, PLAIN);
    let lines = conn.read_logical(server.flush_lsn());
    conn.end_stream().ok();
    contents(&lines)
}

fn column(name: &str, slot: &str) -> String {
    format!("SELECT {name} FROM pg_replication_slots WHERE slot_name = '{slot}'")
}

fn walrelay(server: &Endpoint, arguments: &[&str]) -> std::process::Command {
    let mut command = Walrelay::command();
    command
        .env("PGPORT", server.port.to_string())
        .env("PGUSER", &server.user);
    command.args(arguments);
    command
}

fn status(server: &Endpoint) -> serde_json::Value {
    serde_json::from_str(&walrelay(server, &["status", "--json"]).ok()).unwrap()
}
