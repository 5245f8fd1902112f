//! A relay on a file system of its own, which fills up.

use std::fs;
use std::process::Command;

use walrelay_integration::*;

use crate::*;

const MOUNT: &str =
    r#"mount -t tmpfs -o size=20m none "$0" && head -c 8m /dev/zero > "$0/ballast" && exec "$@""#;

#[test]
fn a_relay_with_a_full_disk_serves_on_and_resumes_when_there_is_room() {
    let mut server = primary(cluster(Pg::V17).set("wal_keep_size", "1GB"));
    let relay = relay(&server).create();
    let serve = relay.serve_command();
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", MOUNT])
        .arg(relay.scratch());
    let mut process = command
        .arg(serve.get_program())
        .args(serve.get_args())
        .start();
    process.wait_for_output("listening on");
    let start = catch_up(&relay, &server);
    let state = |state| {
        relay
            .metrics()
            .get("walrelay_upstream_state", &[("state", state)])
    };
    let disk_full = || relay.metrics().sum("walrelay_disk_full");
    assert_eq!(disk_full(), 0.0);

    server.exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 900000)) FROM generate_series(1, 10)");
    wait_eq(Some(1.0), || state("disk_full"));
    process.wait_for_output("No space left");
    assert_eq!(relay.http("/readyz").0, 503);
    wait_eq(1.0, disk_full);
    assert_eq!(relay.metrics().sum("walrelay_ready"), 0.0);
    let end = relay.flush_lsn();
    assert!(slot_position(&server) <= end && end < server.flush_lsn());
    let mut consumer = relay.physical();
    consumer.start_stream(&format!("START_REPLICATION PHYSICAL {start}"));
    assert!(consumer.read_wal(start, end).len() as u64 >= end.0 - start.0);
    server.restart();

    let ballast = format!(
        "/proc/{}/root{}/ballast",
        process.pid(),
        relay.scratch().display()
    );
    fs::remove_file(ballast).unwrap();
    assert_same_wal(&relay, &server, start);
    wait_eq(200, || relay.http("/readyz").0);
    wait_eq(0.0, disk_full);
    assert_eq!(state("streaming"), Some(1.0));
}
