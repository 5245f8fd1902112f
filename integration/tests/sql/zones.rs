//! Reading a time zone's file holds up only the connection that needs it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use walrelay_integration::*;

#[test]
fn a_slow_time_zone_file_does_not_block_a_worker() {
    // Each zone's file is a pipe, so a read of it lasts until this test closes the other end.
    let cases = [
        ("Set", "UTC", "SET TimeZone = 'Set'"),
        ("Print", "Print", "SELECT now()"),
        ("Parse", "Parse", "SELECT '2024-01-01 10:00'::timestamptz"),
    ];
    let zones = scratch_dir();
    for (zone, ..) in cases {
        mkfifoat(CWD, zones.path().join(zone), Mode::RUSR | Mode::WUSR).unwrap();
    }
    let server = Walrelay::primary()
        .set("worker_threads", "1")
        .env("TZDIR", zones.path().to_str().unwrap())
        .start();
    for (zone, at_login, sql) in cases {
        let mut connection = server.connect_with(&[("TimeZone", at_login)]);
        connection.send_query(sql);
        let mut options = File::options();
        options.write(true);
        options.custom_flags(OFlags::NONBLOCK.bits() as i32);
        let pipe = wait_for("the server to open the zone's file", || {
            options.open(zones.path().join(zone)).ok()
        });
        assert_eq!(server.value("SELECT 1"), "1");
        drop(pipe);
        assert!(connection.reply().error.is_some(), "{zone} is empty");
    }
}
