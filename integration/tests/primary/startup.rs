//! Opening a connection, and cancel requests.

use super::*;

#[test]
fn reports_the_parameters_that_postgresql_reports() {
    for pg in [Pg::V15, Pg::V18] {
        alike(pg, |server| {
            let mut conn = server.connect_with(&[
                ("application_name", "probe"),
                ("client_encoding", "UTF8"),
                ("TimeZone", "Europe/Paris"),
                (
                    "options",
                    " -c datestyle=ISO -cintervalstyle=iso_8601 --extra_float_digits=3",
                ),
            ]);
            let version = conn.parameters.remove("server_version").unwrap();
            assert!(version.starts_with(&format!("{}.", pg.major)), "{version}");
            let reported = conn.parameters.clone();
            vec![
                format!("{reported:?}"),
                conn.value("SHOW extra_float_digits"),
            ]
        });
    }
}

#[test]
fn negotiates_and_refuses_as_postgresql_does() {
    let who = [("user", "postgres"), ("database", "postgres")];
    let with = |extra| [&who[..], &[extra]].concat();
    alike(Pg::V18, |server| {
        let attempt = |version: u32, parameters: &[(&str, &str)]| {
            let mut conn = Conn::tcp(server.port).unwrap();
            conn.send_startup(version, parameters);
            let reply = observed(&conn.reply());
            format!(
                "{version:x} {parameters:?} => {reply}, key of {}",
                conn.cancel_key.len()
            )
        };
        vec![
            attempt(0x30000, &who[..1]),
            attempt(0x30002, &who),
            attempt(0x30063, &who),
            attempt(0x40000, &who),
            attempt(0x30000, &with(("_pq_.colour", "red"))),
            attempt(0x30000, &who[1..]),
            attempt(0x30000, &[who[0], ("database", "missing")]),
            attempt(
                0x30000,
                &[who[0], ("database", "replication"), ("replication", "on")],
            ),
            attempt(0x30000, &with(("replication", "sometimes"))),
            attempt(0x30000, &with(("colour", "red"))),
            attempt(0x30000, &with(("options", "-c colour=red"))),
            attempt(0x30000, &with(("synchronous_commit", "sometimes"))),
            attempt(0x30000, &with(("server_version", "1"))),
        ]
    });
}

#[test]
fn declines_encryption_that_is_not_set_up_and_goes_on() {
    let server = primary().start();
    let mut conn = Conn::tcp(server.port).unwrap();
    for request in [80_877_104, 80_877_103] {
        conn.send_untyped(request, b"");
        assert_eq!(conn.read_bytes(1).unwrap(), "N");
    }
    conn.send_startup(3 << 16, &[("user", "postgres")]);
    conn.reply().ok();
}

#[test]
fn libpq_finds_a_read_write_primary_on_the_newest_protocol() {
    let server = primary_as(Pg::V18).start();
    let mut psql = server.psql(Pg::V18, "SELECT 1");
    psql.env("PGTARGETSESSIONATTRS", "read-write")
        .env("PGMINPROTOCOLVERSION", "3.2");
    assert_eq!(psql.env("PGMAXPROTOCOLVERSION", "3.2").ok(), "1\n");
}

#[test]
fn a_cancel_request_needs_the_key_and_touches_only_a_running_command() {
    let server = primary().set("synchronous_standby_names", "absent").start();
    let mut conn = server.connect();
    conn.cancel();
    assert_eq!(conn.value("SELECT 1"), "1");

    let before = server.flush_lsn();
    conn.send_query(EMIT);
    wait_until("the commit waits", || server.flush_lsn() > before);
    let key = conn.cancel_key.clone();
    conn.cancel_key = key.iter().map(|byte| !byte).collect();
    conn.cancel();
    assert_eq!(server.value("SELECT 1"), "1");
    assert!(!conn.has_input());
    conn.cancel_key = key;
    conn.cancel();
    assert_eq!(conn.reply().ok().notices.len(), 1);
}
