//! How a relay logs in upstream, and whom it lets in.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use walrelay_integration::*;

use crate::certificates::{content, path};
use crate::{Users, as_user, refusal, user_command};

const HBA: &str = "
host      all,replication postgres,trusted 127.0.0.1/32 trust
host      all,replication hashed           127.0.0.1/32 md5
host      all,replication plain            127.0.0.1/32 password
hostssl   all,replication certified        127.0.0.1/32 cert
hostssl   all,replication encrypted        127.0.0.1/32 scram-sha-256
hostnossl all,replication unencrypted      127.0.0.1/32 scram-sha-256
host      all,replication relay,ann,weak   127.0.0.1/32 scram-sha-256
local     all,replication all                           scram-sha-256
";

fn upstream() -> Postgres {
    upstream_of(Pg::V15)
}

pub fn upstream_of(pg: Pg) -> Postgres {
    let server = (pg.cluster().initdb("--wal-segsize=1"))
        .file("pg_hba.conf", HBA)
        .file("server.crt", content("modern.crt"))
        .file("server.key", content("modern.key"))
        .file("ca.crt", content("ca.crt"))
        .set("ssl", "on")
        .set("ssl_ca_file", "ca.crt")
        .set("unix_socket_directories", ".")
        .start();
    let mut sql = server.connect();
    for role in "relay ann plain certified encrypted unencrypted trusted unlisted".split(' ') {
        sql.exec(&format!(
            "CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'pw-{role}'"
        ));
    }
    sql.exec("CREATE ROLE weak LOGIN PASSWORD 'pw-weak'; SET password_encryption = md5");
    sql.exec("CREATE ROLE hashed LOGIN REPLICATION PASSWORD 'pw-hashed'");
    server
}

/// Restarts the server with another certificate, and no newer TLS than `version`.
fn present(server: &mut Postgres, name: &str, version: &str) {
    server.write_file("server.crt", content(&format!("{name}.crt")));
    server.write_file("server.key", content(&format!("{name}.key")));
    server.set("ssl_max_protocol_version", version);
    server.restart();
}

pub fn conninfo(server: &Endpoint, role: &str, more: &str) -> String {
    format!("{} {more}", as_user(server, role).conninfo())
}

pub fn relay_of(conninfo: &str) -> WalrelayBuilder {
    Walrelay::primary().args(&["--upstream", conninfo])
}

/// Starts the relay, and returns whether its stream is encrypted.
#[track_caller]
pub fn streams(server: &Postgres, relay: WalrelayBuilder) -> bool {
    let relay = relay.args(&["--auth", "trust"]).start();
    let senders = "FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)";
    server.wait_value(&format!("SELECT state {senders}"), "streaming");
    let encrypted = server.value(&format!("SELECT ssl {senders}")) == "t";
    drop(relay);
    server.wait_value("SELECT count(*) FROM pg_stat_replication", "0");
    encrypted
}

#[track_caller]
pub fn is_refused(conninfo: &str, expected: &str) {
    let said = relay_of(conninfo).create().serve_command().fails();
    assert!(said.contains(expected), "{said}");
    assert!(!said.contains("pw-") && !said.contains("hunter2"), "{said}");
}

#[test]
fn a_relay_logs_in_by_every_method_and_spelling() {
    let server = upstream();
    let port = server.port;
    for role in ["relay", "hashed", "plain"] {
        streams(&server, relay_of(&conninfo(&server, role, "")));
    }
    let client = format!(
        "sslcert={} sslkey={}",
        path("client.crt"),
        path("client.key")
    );
    streams(&server, relay_of(&conninfo(&server, "certified", &client)));
    let absent = free_port();
    let uri = format!("postgresql://relay:pw%2Drelay@127.0.0.1:{absent},127.0.0.1:{port}/");
    streams(&server, relay_of(&uri));
    let socket = format!(
        "host={} port={port} user=relay",
        server.data_dir().display()
    );
    assert!(!streams(
        &server,
        relay_of(&socket).env("PGPASSWORD", "pw-relay")
    ));

    let dir = scratch_dir();
    let passfile = dir.path().join(".pgpass");
    fs::write(
        &passfile,
        format!("*:1:*:*:no\r\n*:{port}:replication:relay:pw-relay\r\n"),
    )
    .unwrap();
    fs::set_permissions(&passfile, fs::Permissions::from_mode(0o600)).unwrap();
    let from_environment = relay_of("host=127.0.0.1")
        .env("PGPORT", &port.to_string())
        .env("PGUSER", "relay")
        .env("HOME", dir.path().to_str().unwrap());
    streams(&server, from_environment);

    is_refused(
        &conninfo(&server, "relay", "password=hunter2"),
        "password authentication failed",
    );
    is_refused(&conninfo(&server, "weak", ""), "ALTER ROLE");
    is_refused(
        &conninfo(&server, "unlisted", ""),
        "Add a line for the database \"replication\"",
    );
    is_refused(
        &conninfo(&server, "hashed", "channel_binding=require"),
        "channel binding",
    );
}

#[test]
fn every_sslmode_checks_what_it_promises() {
    let mut server = upstream();
    for (role, options, encrypted) in [
        ("relay", "sslmode=disable", false),
        ("relay", "sslmode=allow", false),
        ("encrypted", "sslmode=allow", true),
        ("relay", "sslmode=prefer", true),
        ("unencrypted", "sslmode=prefer", false),
        ("relay", "sslmode=require channel_binding=require", true),
    ] {
        let relay = relay_of(&conninfo(&server, role, options));
        assert_eq!(streams(&server, relay), encrypted, "{role} {options}");
    }
    is_refused(
        &conninfo(&server, "unencrypted", "sslmode=require"),
        "pg_hba.conf",
    );
    is_refused(
        &conninfo(&server, "relay", "sslmode=verify-ca"),
        "sslrootcert",
    );

    for name in ["modern", "old", "ca", "expired"] {
        let newest = if name == "old" { "TLSv1.2" } else { "TLSv1.3" };
        present(&mut server, name, newest);
        let with = |mode: &str, root: &str, host: &str| {
            let (root, address) = (path(root), "hostaddr=127.0.0.1 channel_binding=require");
            let options = format!("sslmode={mode} sslrootcert={root} host={host} {address}");
            conninfo(&server, "relay", &options)
        };
        if name == "expired" {
            is_refused(&with("verify-ca", "ca.crt", "localhost"), "Expired");
            continue;
        }
        assert!(streams(
            &server,
            relay_of(&with("verify-full", "ca.crt", "localhost"))
        ));
        assert!(streams(
            &server,
            relay_of(&with("verify-ca", "ca.crt", "other"))
        ));
        is_refused(
            &with("verify-full", "ca.crt", "other"),
            "SSL handshake failed",
        );
        is_refused(
            &with("require", "stranger.crt", "localhost"),
            "SSL handshake failed",
        );
    }

    server.set("ssl", "off");
    server.restart();
    let mut waiting = relay_of(&conninfo(&server, "relay", "sslmode=require")).create();
    waiting.spawn().wait_for_output("does not support SSL");
}

#[test]
fn an_upstream_may_have_an_rsa_or_ed25519_key() {
    let mut server = upstream();
    for (name, binding) in [("rsa", "require"), ("ed25519", "prefer")] {
        let root = path(&format!("{name}.crt"));
        let options = format!(
            "sslmode=verify-full sslrootcert={root} host=localhost hostaddr=127.0.0.1 \
             channel_binding={binding}"
        );
        for version in ["TLSv1.2", "TLSv1.3"] {
            present(&mut server, name, version);
            assert!(streams(
                &server,
                relay_of(&conninfo(&server, "relay", &options))
            ));
        }
    }
}

#[test]
fn the_systems_roots_are_checked_with_the_host_name() {
    let server = upstream();
    let relay = |host: &str, roots: &str| {
        let options = format!("sslrootcert=system host={host} hostaddr=127.0.0.1");
        relay_of(&conninfo(&server, "relay", &options))
            .env("SSL_CERT_FILE", &path(roots))
            .env("SSL_CERT_DIR", "")
    };
    assert!(streams(&server, relay("localhost", "ca.crt")));
    for (host, roots, expected) in [
        ("other", "ca.crt", "not valid for name"),
        ("localhost", "stranger.crt", "UnknownIssuer"),
        ("localhost", "absent.crt", "absent.crt"),
    ] {
        let said = relay(host, roots).create().serve_command().fails();
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn without_a_users_file_a_relay_admits_only_its_own_account() {
    let server = upstream();
    is_refused(&server.conninfo(), "--auth trust");
    let relay = relay_of(&conninfo(&server, "relay", "")).start();
    assert_eq!(
        as_user(&relay, "relay").value("SELECT session_user"),
        "relay"
    );
    for (role, password) in [
        ("relay", "wrong"),
        ("ann", "pw-ann"),
        ("postgres", "pw-relay"),
    ] {
        refusal(&relay.login(role, Some(password))).is("28P01", role);
    }
    let receiver = as_user(&relay, "relay").rows("SELECT * FROM pg_stat_wal_receiver");
    let shown = format!("{receiver:?} {} {}", relay.log(), relay.http("/metrics").1);
    assert!(
        receiver.len() == 1 && !shown.contains("pw-relay"),
        "{shown}"
    );
}

#[test]
fn sql_runs_upstream_as_the_clients_own_role_or_not_at_all() {
    let server = upstream();
    let learn = server.login("unused", None).conninfo();
    let users = Users::with(&[
        &["ann", "--all-databases", "--upstream", &learn],
        &[
            "weak",
            "--all-databases",
            "--physical",
            "--upstream",
            &learn,
        ],
        &["encrypted", "--all-databases"],
        &["trusted", "--all-databases"],
        &["plain", "--all-databases"],
    ]);
    for (role, expected) in [
        ("ann", "password authentication failed"),
        ("trusted", "SCRAM"),
    ] {
        let args = ["add", role, "--replace", "--admin", "--upstream", &learn];
        assert!(
            user_command(&users.path, "wrong", &args)
                .fails()
                .contains(expected)
        );
    }
    let mut relay = users
        .guard(relay_of(&conninfo(&server, "relay", "")))
        .start();
    let whoami = "SELECT usename FROM pg_user WHERE usename = session_user";
    assert_eq!(as_user(&relay, "ann").value(whoami), "ann");
    let other_salt = as_user(&relay, "encrypted").error(whoami);
    assert!(other_salt.hint.contains("--upstream"), "{other_salt:?}");
    for role in ["trusted", "plain"] {
        as_user(&relay, role).error(whoami).is("28000", "SCRAM");
    }
    server.wait_value("SELECT state FROM pg_stat_replication", "streaming");
    let backup = as_user(&relay, "weak").physical().error("BASE_BACKUP");
    backup.is("42501", "walsender");

    relay.stop();
    relay.reconfigure(|relay| relay.set("users_file", "").args(&["--auth", "trust"]));
    relay.start();
    assert_eq!(relay.login("relay", None).value(whoami), "relay");
    relay.error(whoami).is("28000", "gave no password");
}

#[test]
fn the_consoles_name_gives_no_right_to_decode() {
    let server = Pg::V15.start();
    server.exec("CREATE DATABASE walrelay");
    let users = Users::with(&[
        &["nobody", "--database", "postgres"],
        &["owner", "--database", "walrelay"],
    ]);
    let relay = users.guard(relay_of(&server.conninfo())).start();
    let session = |name| as_user(&relay, name).db("walrelay").logical();
    let create =
        |slot| format!("CREATE_REPLICATION_SLOT {slot} LOGICAL test_decoding (SNAPSHOT 'nothing')");
    session("owner").exec(&create("theirs"));
    for command in [&create("mine"), "START_REPLICATION SLOT theirs LOGICAL 0/0"] {
        session("nobody")
            .error(command)
            .is("42501", "permission denied for database");
    }
}

#[test]
fn a_statement_that_passes_through_shows_only_its_first_keyword() {
    let server = Pg::V15.start();
    let relay = Walrelay::relay(&server).start();
    let mut session = relay.connect();
    session.exec("/* hunter2 */ ALTER ROLE postgres PASSWORD 'hunter2'");
    let shown = "SELECT query FROM pg_stat_activity WHERE datname = 'postgres'";
    assert_eq!(relay.db("walrelay").rows(shown), ["ALTER"]);
}
