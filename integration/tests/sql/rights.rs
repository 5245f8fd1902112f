//! Each function takes its right, and a relay adds none upstream.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use walrelay_integration::*;

/// Its password is its name.
fn add_user(file: &Path, name: &str, options: &[&str]) {
    let mut command = Walrelay::command();
    command
        .args(["user", "add", name, "--users-file"])
        .arg(file)
        .args(options);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    writeln!(child.stdin.take().unwrap(), "{name}").unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn statements_take_their_rights() {
    let dir = scratch_dir();
    let file = dir.path().join("users");
    add_user(
        &file,
        "boss",
        &["--all-databases", "--write", "--physical", "--admin"],
    );
    add_user(&file, "reader", &["--database", "postgres"]);
    let server = Walrelay::primary()
        .set("users_file", file.to_str().unwrap())
        .start();
    let [boss, reader] = ["boss", "reader"].map(|name| server.login(name, Some(name)));
    let mut other = boss.connect();
    other.exec("CREATE DATABASE other");
    other.exec("SELECT pg_create_physical_replication_slot('wal', true)");
    boss.db("other")
        .exec("SELECT pg_create_logical_replication_slot('secret', 'test_decoding')");

    let mut connection = reader.connect();
    for sql in [
        "SELECT pg_logical_emit_message(true, 'a', 'b')",
        "SELECT pg_logical_emit_message(false, 'a', 'b') FROM generate_series(1, 2)",
        "SELECT pg_switch_wal()",
        "SELECT pg_create_restore_point('a')",
        "SELECT txid_current()",
        "SELECT pg_create_physical_replication_slot('a')",
        "SELECT pg_copy_physical_replication_slot('wal', 'a')",
        "SELECT pg_drop_replication_slot('wal')",
        "SELECT pg_drop_replication_slot('secret')",
        "SELECT pg_replication_slot_advance('secret', 'F/0')",
        "SELECT pg_copy_logical_replication_slot('secret', 'a')",
        "SELECT pg_reload_conf()",
        "SELECT pg_stat_reset_shared('io')",
        "SELECT pg_stat_reset_replication_slot(NULL)",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'boss'",
        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE usename = 'boss'",
        "ALTER SYSTEM RESET ALL",
        "CHECKPOINT",
        "CREATE DATABASE a",
        "DROP DATABASE other",
    ] {
        connection.error(sql).is("42501", "permission denied");
    }
    connection
        .error("SELECT pg_logical_slot_peek_changes('secret', NULL, NULL)")
        .is("55000", "was not created in this database");
    let create = "SELECT pg_create_logical_replication_slot('mine', 'test_decoding')";
    reader
        .db("walrelay")
        .error(create)
        .is("42501", "permission denied");
    connection.exec(create);
    connection.exec("SELECT pg_drop_replication_slot('mine')");
    let query = format!(
        "SELECT query FROM pg_stat_activity WHERE pid = {}",
        other.pid
    );
    assert_eq!(connection.value(&query), "<insufficient privilege>");
}

#[test]
fn passed_statements_run_as_the_clients_own_role() {
    let hba =
        "host all app 127.0.0.1/32 scram-sha-256\nhost all,replication all 127.0.0.1/32 trust\n";
    let postgres = Pg::V18.cluster().file("pg_hba.conf", hba).start();
    postgres.exec("CREATE ROLE app LOGIN PASSWORD 'app'; CREATE ROLE guest LOGIN; CREATE TABLE secret (a int)");
    let dir = scratch_dir();
    let file = dir.path().join("users");
    add_user(
        &file,
        "app",
        &["--all-databases", "--upstream", &postgres.conninfo()],
    );
    add_user(&file, "guest", &["--all-databases"]);
    let relay = Walrelay::relay(&postgres)
        .set("users_file", file.to_str().unwrap())
        .start();

    let mut app = relay.login("app", Some("app")).connect();
    assert_eq!(app.value("SELECT session_user, current_user"), "app|app");
    app.error("TABLE secret").is("42501", "permission denied");
    app.error("SET ROLE postgres")
        .is("42501", "permission denied");
    app.exec("RESET ROLE; RESET SESSION AUTHORIZATION");
    assert_eq!(app.value("SELECT current_user"), "app");

    // The upstream would trust the relay's address with any name, which proves nothing of the client.
    let mut guest = relay.login("guest", Some("guest")).connect();
    guest
        .error("SELECT 1")
        .is("28000", "could not pass the statement to the upstream");
    assert_eq!(
        guest.value("SELECT status IS NULL, conninfo FROM pg_stat_wal_receiver"),
        "f|"
    );
}
