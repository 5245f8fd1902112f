//! What polling a relay's slot costs the upstream, and what the savings must not hide.

use std::time::Duration;

use walrelay_integration::*;

const POLL: &str =
    "SELECT data FROM pg_logical_slot_get_changes('s', NULL, NULL) WHERE data LIKE 'table%'";
const KEPT: &str = "FROM pg_stat_activity WHERE usename = 'poller' AND datname = 'app'";

/// A database `app` with a table `t`, and a relay with the slot `s` whose clients give a password.
fn start() -> (Postgres, Walrelay, Endpoint) {
    let rules = "host all postgres 127.0.0.1/32 trust\n\
                 host all,replication poller 127.0.0.1/32 scram-sha-256\n";
    let cluster = Pg::V15.cluster().set("log_connections", "on");
    let postgres = cluster.file("pg_hba.conf", rules).start();
    postgres.exec("CREATE ROLE poller LOGIN REPLICATION PASSWORD 'secret'");
    postgres.exec("CREATE DATABASE app");
    postgres.db("app").exec("CREATE TABLE t (b bytea)");
    let upstream = postgres.login("poller", Some("secret")).conninfo();
    let relay = Walrelay::primary().args(&["--upstream", &upstream]).start();
    let poller = relay.login("poller", Some("secret")).db("app");
    poller.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    (postgres, relay, poller)
}

#[test]
fn polls_share_a_connection_upstream_and_see_every_commit() {
    let (postgres, _relay, poller) = start();
    let logins = || {
        postgres
            .log()
            .matches("authorized: user=poller database=app")
            .count()
    };
    let (mut connection, mut writer) = (poller.connect(), postgres.db("app").connect());
    let before = logins();
    for round in 0..40 {
        writer.exec("INSERT INTO t VALUES ('a')");
        assert_eq!(connection.rows(POLL).len(), 1);
        if round % 2 == 1 {
            connection = poller.connect();
        }
    }
    let logins = logins() - before;
    assert!((1..10).contains(&logins), "{logins} logins");

    postgres.exec(&format!("SELECT pg_terminate_backend(pid, 10000) {KEPT}"));
    writer.exec("INSERT INTO t VALUES ('a')");
    assert_eq!(connection.rows(POLL).len(), 1);
    postgres.wait_value(&format!("SELECT count(*) {KEPT}"), "0");
}

#[test]
fn a_new_login_amid_polls_gets_new_settings_and_refusals() {
    let (mut postgres, _relay, poller) = start();
    let app = postgres.db("app");
    let value = || {
        app.exec("INSERT INTO t VALUES ('a')");
        poller
            .value(POLL)
            .replace("table public.t: INSERT: b[bytea]:", "")
    };
    assert_eq!([value(), value()], ["'\\x61'"; 2]);
    postgres.exec("ALTER ROLE poller SET bytea_output = escape");
    assert_eq!(value(), "'a'");
    postgres.exec("ALTER ROLE poller RESET ALL");
    assert_eq!(value(), "'\\x61'");
    postgres.set("bytea_output", "escape");
    postgres.reload();
    assert_eq!(value(), "'a'");
    postgres.exec("ALTER ROLE poller NOLOGIN");
    assert_eq!(Conn::open(&poller, &[]).unwrap_err().code, "28000");
}

#[test]
fn the_first_poll_after_a_start_sees_what_changed_meanwhile() {
    let postgres = Pg::V15.start();
    postgres.exec("CREATE TABLE t (b bytea)");
    let proxy = Proxy::to(&postgres);
    let mut relay = Walrelay::relay(&proxy).start();
    relay.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    assert!(relay.connect().rows(POLL).is_empty());

    relay.stop();
    postgres.exec("ALTER DATABASE postgres SET bytea_output = escape; INSERT INTO t VALUES ('a')");
    // So that the client is there before the link is.
    proxy.delay(Duration::from_millis(10));
    relay.start();
    assert_eq!(relay.value(POLL), "table public.t: INSERT: b[bytea]:'a'");

    // An upstream that never answers does not keep the client out.
    relay.stop();
    proxy.freeze();
    relay.start();
    assert!(relay.connect().rows(POLL).is_empty());
    let failures = relay.metrics().sum("walrelay_upstream_failures_total");
    assert_eq!(failures, 0.0, "the login waited out the attempt");
}
