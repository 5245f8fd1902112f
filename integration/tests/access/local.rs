//! The Unix socket, and monitoring by a user who has no rights.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;

use walrelay_integration::*;

use crate::pair::system_user;
use crate::tls::serving;
use crate::upstream::relay_of;
use crate::{Users, as_user, refusal, user_command};

#[test]
fn a_unix_socket_serves_sql_and_wal_and_is_cleaned_up() {
    let dir = scratch_dir();
    let group = dir.path().metadata().unwrap().gid().to_string();
    let mut server = serving("modern.crt", "modern.key")
        .set("ssl_required", "on")
        .set("wal_segment_size", "1MB")
        .set("wal_tail_size", "0")
        .set("unix_socket_directories", dir.path().to_str().unwrap())
        .set("unix_socket_permissions", "0770")
        .set("unix_socket_group", &group)
        .start();
    let to = Endpoint::clone(&server);
    let socket = dir.path().join(format!(".s.PGSQL.{}", to.port));
    assert_eq!(
        socket.metadata().unwrap().permissions().mode() & 0o777,
        0o770
    );
    let psql = |sql: &str| to.psql(Pg::V18, sql).env("PGHOST", dir.path()).ok();
    let me = "SELECT client_addr IS NULL, client_port FROM pg_stat_activity";
    assert_eq!(psql(me), "t|-1\n");

    psql("SELECT pg_create_physical_replication_slot('s', true)");
    let end = psql("SELECT pg_logical_emit_message(true, 'p', repeat('x', 1500000))");
    let (wal, name) = (scratch_dir(), "000000010000000000000001");
    let mut receive = to.command(Pg::V18, "pg_receivewal");
    receive.args(["-n", "--slot=s", "--endpos", end.trim(), "-D"]);
    receive.arg(wal.path()).env("PGHOST", dir.path()).ok();
    let mut stored = files_under(&server.data_dir()).into_iter();
    let stored = stored.find(|path| path.ends_with(name)).unwrap();
    assert!(fs::read(wal.path().join(name)).unwrap() == fs::read(stored).unwrap());

    server.kill();
    assert!(socket.exists());
    server.start();
    assert_eq!(psql("SELECT 1"), "1\n");
    server.stop();
    assert!(!socket.exists());

    let other = UnixListener::bind(&socket).unwrap();
    assert!(
        server
            .serve_command()
            .fails()
            .contains("another server is listening")
    );
    drop(other);
    fs::remove_file(&socket).unwrap();
    fs::write(&socket, "mine").unwrap();
    assert!(server.serve_command().fails().contains("not a socket"));
    assert_eq!(fs::read(&socket).unwrap(), b"mine");
}

#[test]
fn a_user_with_no_rights_monitors_and_changes_nothing() {
    let upstream = crate::roles::upstream("all,replication");
    let users = Users::with(&[
        &["watcher", "--monitor"],
        &["ann", "--all-databases", "--physical"],
    ]);
    let me = system_user();
    user_command(&users.path, "", &["add", &me, "--monitor", "--no-password"]).ok();
    let (dir, hba) = (
        users.path.parent().unwrap(),
        users.path.with_file_name("hba"),
    );
    let rules = "local walrelay all peer\nhost all,replication all all scram-sha-256";
    fs::write(&hba, rules).unwrap();
    let relay = (users.guard(relay_of(&as_user(&upstream, "relay").conninfo())))
        .set("hba_file", hba.to_str().unwrap())
        .set("unix_socket_directories", dir.to_str().unwrap())
        .start();
    let mut ann = as_user(&relay, "ann").physical();
    ann.exec("CREATE_REPLICATION_SLOT anns PHYSICAL RESERVE_WAL");

    let watcher = as_user(&relay, "watcher");
    let as_peer = format!("host={} port={} user={me}", dir.display(), relay.port);
    for server in [watcher.conninfo(), as_peer] {
        for command in [&["status"][..], &["slots", "list"]] {
            let shown = Walrelay::command()
                .args(command)
                .args(["--server", &server])
                .ok();
            assert!(shown.contains("anns"), "{shown}");
        }
    }
    let mut console = watcher.db("walrelay").connect();
    assert_eq!(
        console.value("SELECT slot_name FROM pg_replication_slots"),
        "anns"
    );
    assert_eq!(
        console.value("SELECT usename FROM pg_stat_replication"),
        "ann"
    );
    for sql in [
        "SELECT pg_drop_replication_slot('anns')",
        "SELECT pg_create_physical_replication_slot('mine')",
        "SELECT pg_reload_conf()",
        "ALTER SYSTEM SET hba_file = ''",
        &format!("SELECT pg_terminate_backend({})", ann.pid),
    ] {
        console.error(sql).is("42501", "permission denied");
    }
    refusal(&watcher).is("42501", "permission denied for database");
    refusal(&as_user(&relay, &me).db("walrelay")).is("28P01", "password");
}

#[test]
fn a_user_with_no_rights_is_not_shown_the_row_that_stopped_a_slot() {
    let upstream = crate::roles::upstream("all,replication");
    upstream.exec(
        "CREATE TABLE t (month int);
         CREATE PUBLICATION p FOR TABLE t WHERE (make_date(2024, month, 1) IS NOT NULL)
             WITH (publish = 'insert')",
    );
    let users = Users::with(&[&["watcher", "--monitor"], &["ann", "--all-databases"]]);
    let relay = (users.guard(relay_of(&as_user(&upstream, "relay").conninfo()))).start();
    let ann = as_user(&relay, "ann");
    ann.exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    upstream.exec("INSERT INTO t VALUES (987654)");
    let read = "SELECT count(*) FROM pg_logical_slot_get_binary_changes(
                    's', NULL, NULL, 'proto_version', '1', 'publication_names', 'p')";
    ann.error(read).is("22008", "987654");
    for (user, is_told) in [("ann", true), ("watcher", false)] {
        let console = as_user(&relay, user).db("walrelay");
        let status = console.value("SELECT walrelay_status()");
        assert!(status.contains(r#""state":"stopped""#), "{status}");
        assert_eq!(status.contains("2024-987654"), is_told, "{status}");
    }
}
