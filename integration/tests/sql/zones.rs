//! Time zones mean what they do in PostgreSQL, and reading one's file holds up nobody else.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use walrelay_integration::*;

use crate::transcript::{assert_alike, query};

#[test]
fn times_are_read_and_printed_in_any_zone_as_by_postgresql() {
    let postgres = Pg::V18.cluster().set("timezone", "UTC").start();
    let server = Walrelay::primary().start();
    let read = |times: &[&str]| {
        let casts = times.iter().map(|time| format!("'{time}'::timestamptz"));
        query(&format!("SELECT {}", Vec::from_iter(casts).join(", ")))
    };
    // The second is skipped in New York, and the third comes twice.
    let times = [
        "2025-01-15 10:00",
        "2025-03-09 02:30",
        "2025-11-02 01:30",
        "2025-11-02 02:30",
        "2025-07-01",
        "2025-07-01 10:00 +03",
        "2025-07-01 10:00 Asia/Tokyo",
        "2025-07-01 10:00 UTC+3",
    ];
    let zones = [
        "'+3'",
        "+3",
        "-7",
        "'5.75'",
        "0",
        "'+03:00'",
        "'UTC+3'",
        "'abc-2:30'",
        "'<+03>-03'",
        "'utc'",
        "'etc/utc'",
        "'america/new_york'",
        "'AAA5BBB'",
        "'Etc/GMT+3'",
        "INTERVAL '+05:30' HOUR TO MINUTE",
        "INTERVAL '-8' HOUR",
        "INTERVAL '2 hours 30 min'",
        "INTERVAL '3'",
        "'interval ''-1:15'''",
    ];
    let in_zones = zones.map(|zone| vec![query(&format!("SET TIME ZONE {zone}")), read(&times)]);
    let abbreviations = "HST AKST PST AKDT MST PDT CST MDT EST CDT AST EDT ADT Z UTC GMT WET CET MET BST \
        WAT EET CEST MEST SAST EEST EAT HKT AWST JST KST ACST AEST ACDT AEDT NZST NZDT";
    let abbreviated =
        (abbreviations.split(' ')).map(|word| vec![read(&[&format!("2025-07-01 10:00 {word}")])]);
    let own = vec![
        query("SET TimeZone = 'Asia/Kolkata'"),
        read(&["2025-07-01 10:00 IST"]),
    ];
    assert_alike(&postgres, &server, abbreviated.chain(in_zones).chain([own]));
}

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
