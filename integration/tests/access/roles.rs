//! A relay lets in no role and no password that its upstream has stopped taking.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use walrelay_integration::*;

use crate::upstream::{conninfo, relay_of};
use crate::{Users, as_user, user_command};

/// `relay_reaches` is what `pg_hba.conf` admits the relay's role to.
pub fn upstream(relay_reaches: &str) -> Postgres {
    let hba = format!(
        "host all,replication postgres 127.0.0.1/32 trust
         host {relay_reaches} relay 127.0.0.1/32 scram-sha-256
         host all,replication ann,bob 127.0.0.1/32 scram-sha-256"
    );
    let server = Pg::V15.cluster().file("pg_hba.conf", hba).start();
    for role in ["relay", "ann", "bob"] {
        server.exec(&format!(
            "CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'pw-{role}'"
        ));
    }
    server
}

/// `ok` or the SQLSTATE, which must be the same for SQL, the console, and both kinds of
/// replication. A base backup comes over the physical kind.
#[track_caller]
fn entry(to: &Endpoint) -> String {
    let ways = [
        ("postgres", "false"),
        ("walrelay", "false"),
        ("postgres", "database"),
        ("", "true"),
    ];
    let outcomes = ways.map(|(database, replication)| {
        let opened = Conn::open(&to.db(database), &[("replication", replication)]);
        opened.map_or_else(|error| error.code, |_| "ok".into())
    });
    assert!(
        outcomes.iter().all(|one| *one == outcomes[0]),
        "{outcomes:?}"
    );
    outcomes[0].clone()
}

fn store_password(passfile: &Path, password: &str) {
    fs::write(passfile, format!("*:*:*:relay:{password}\n")).unwrap();
    fs::set_permissions(passfile, fs::Permissions::from_mode(0o600)).unwrap();
}

fn relay_with_passfile(server: &Postgres, passfile: &Path) -> WalrelayBuilder {
    store_password(passfile, "pw-relay");
    let conninfo = server.login("relay", None).conninfo();
    relay_of(&format!("{conninfo} passfile={}", passfile.display()))
}

fn stored_roles(relay: &Walrelay) -> String {
    fs::read_to_string(relay.data_dir().join("roles")).unwrap_or_default()
}

#[test]
fn a_rotated_password_replaces_the_old_one() {
    let (server, dir) = (upstream("all,replication"), scratch_dir());
    let passfile = dir.path().join("pgpass");
    let relay = relay_with_passfile(&server, &passfile).start();
    let (old, new) = (as_user(&relay, "relay"), relay.login("relay", Some("new")));
    assert_eq!([entry(&old), entry(&new)], ["ok", "28P01"]);
    server.exec("ALTER ROLE relay PASSWORD 'new'");
    assert_eq!(entry(&old), "28P01");
    store_password(&passfile, "new");
    assert_eq!([entry(&old), entry(&new)], ["28P01", "ok"]);
    assert_eq!(new.value("SELECT count(*) > 0 FROM pg_class"), "t");
    let barred = relay.metrics().sum("walrelay_upstream_barred_logins_total");
    assert_eq!(barred, 4.0);
}

#[test]
fn a_users_file_keeps_no_retired_password_alive() {
    let (server, dir) = (upstream("all,replication"), scratch_dir());
    let (passfile, learn) = (dir.path().join("pgpass"), server.conninfo());
    let users = Users::with(&[
        &["relay", "--all-databases", "--physical"],
        &["ann", "--all-databases", "--physical", "--upstream", &learn],
        // One with a password of its own, and one that is no role upstream.
        &["bob", "--all-databases", "--physical"],
        &["local", "--all-databases", "--physical"],
    ]);
    let mut relay = users.guard(relay_with_passfile(&server, &passfile)).start();
    wait_until(
        "the relay has asked about all, before any has logged in",
        || stored_roles(&relay).matches("\"entry\"").count() == 4,
    );
    for role in ["relay", "ann", "bob"] {
        server.exec(&format!("ALTER ROLE {role} PASSWORD 'new'"));
    }
    store_password(&passfile, "new");
    relay.restart();
    let outcomes = ["relay", "ann", "bob", "local"].map(|role| entry(&as_user(&relay, role)));
    assert_eq!(outcomes, ["28P01", "28P01", "ok", "ok"]);
    assert!(
        !server.log().contains("authentication failed"),
        "{}",
        server.log()
    );

    let rights = ["--all-databases", "--physical", "--upstream", &learn];
    let replace = [&["add", "ann", "--replace"][..], &rights].concat();
    user_command(&users.path, "new", &replace).ok();
    relay.process().signal(Signal::HUP);
    let ann = relay.login("ann", Some("new"));
    wait_until("the new password works", || Conn::open(&ann, &[]).is_ok());
    server.exec("DROP ROLE bob");
    assert_eq!(entry(&as_user(&relay, "bob")), "28P01");
}

#[test]
fn a_role_is_refused_whenever_the_upstream_refuses_it() {
    // A relay that only replicates cannot read pg_roles.
    for relay_reaches in ["all,replication", "replication"] {
        let server = upstream(relay_reaches);
        let learn = server.conninfo();
        let users = Users::with(&[&["ann", "--all-databases", "--physical", "--upstream", &learn]]);
        for role in ["ann", "relay"] {
            let relay = relay_of(&conninfo(&server, "relay", "")).set("primary_slot_name", role);
            let relay = match role {
                "ann" => users.guard(relay).start(),
                _ => relay.start(),
            };
            for (change, expected) in [
                ("ALTER ROLE ? LOGIN", "ok"),
                ("ALTER ROLE ? NOLOGIN", "28000"),
                ("ALTER ROLE ? LOGIN VALID UNTIL 'infinity'", "ok"),
                ("ALTER ROLE ? VALID UNTIL '-infinity'", "28P01"),
                ("ALTER ROLE ? VALID UNTIL '2999-01-01'", "ok"),
                ("DROP ROLE ?", "28P01"),
            ] {
                server.exec(&change.replace('?', role));
                let native = Conn::open(&as_user(&server, role), &[("replication", "true")]);
                assert_eq!(native.map_or_else(|e| e.code, |_| "ok".into()), expected);
                let context = format!("{change} for {role}, with {relay_reaches}");
                assert_eq!(entry(&as_user(&relay, role)), expected, "{context}");
            }
        }
    }
}

#[test]
fn what_the_upstream_said_last_holds_through_an_outage_and_a_restart() {
    let mut server = upstream("all,replication");
    let users = Users::with(&[
        &["relay", "--all-databases", "--physical"],
        &["ann", "--all-databases", "--physical"],
    ]);
    let mut relay = (users.guard(relay_of(&conninfo(&server, "relay", "")))).start();
    let (own, ann) = (as_user(&relay, "relay"), as_user(&relay, "ann"));
    server.exec("ALTER ROLE ann NOLOGIN");
    assert_eq!(entry(&ann), "28000");
    server.stop();
    relay.kill();
    relay.start();
    assert_eq!([entry(&own), entry(&ann)], ["ok", "28000"]);
    assert_eq!(own.value("SELECT count(*) FROM pg_replication_slots"), "0");
    let unchecked = relay
        .metrics()
        .sum("walrelay_upstream_unchecked_logins_total");
    assert_eq!(unchecked, 9.0);

    // No client tries this bar before the outage. The relay meets it when it reconnects.
    server.start();
    server.wait_value("SELECT state FROM pg_stat_replication", "streaming");
    server.exec("ALTER ROLE ann LOGIN");
    assert_eq!(entry(&ann), "ok");
    server.exec("ALTER ROLE relay NOLOGIN");
    server.exec("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    wait_until("the bar is stored", || {
        stored_roles(&relay).contains("nologin")
    });
    server.stop();
    assert_eq!([entry(&own), entry(&ann)], ["28000", "ok"]);
}

#[test]
fn a_silent_upstream_only_delays_a_login() {
    let server = upstream("all,replication");
    let network = Proxy::to(&server);
    let relay = relay_of(&conninfo(&network, "relay", "connect_timeout=0")).start();
    network.freeze();
    let slots = "SELECT count(*) FROM pg_replication_slots";
    assert_eq!(as_user(&relay, "relay").value(slots), "0");
}

#[test]
fn logins_to_databases_can_be_refused_while_the_upstream_is_away() {
    let mut server = Pg::V15.start();
    let relay = Walrelay::relay(&server).start();
    let console = relay.db("walrelay");
    let state = "SELECT status FROM pg_stat_wal_receiver";
    server.stop();
    console.wait_value(state, "connecting");
    let mut earlier = relay.connect();
    console.exec("ALTER SYSTEM SET upstream_required_for_login = on");
    console.exec("SELECT pg_reload_conf()");
    wait_eq("on", || console.value("SHOW upstream_required_for_login"));

    for replication in ["false", "database"] {
        let refusal = Conn::open(&relay, &[("replication", replication)]).unwrap_err();
        refusal.is("57P03", "not accepting connections");
    }
    assert_eq!(earlier.value(state), "connecting");
    relay.flush_lsn();
    let deferred = relay
        .metrics()
        .sum("walrelay_upstream_deferred_logins_total");
    assert_eq!(deferred, 2.0);

    server.start();
    console.wait_value(state, "streaming");
    assert_eq!(relay.value("SELECT count(*) > 0 FROM pg_class"), "t");
}

#[test]
fn a_login_that_meets_a_shutdown_is_told_so() {
    let upstream = Pg::V15.start();
    for builder in [Walrelay::primary(), Walrelay::relay(&upstream)] {
        let mut server = builder.set("shutdown_timeout", "80s").start();
        let mut early = Conn::tcp(server.port).unwrap();
        // It never acknowledges, and so holds the shutdown up.
        let mut stream = server.physical();
        let from = stream.flush_lsn();
        stream.send_query(&format!("START_REPLICATION {from}"));
        assert_eq!(stream.read().unwrap().tag, b'W');
        let mut idle = server.connect();
        server.process().signal(Signal::TERM);
        idle.reply().error.unwrap().is("57P01", "terminating");

        assert_eq!(entry(&server), "57P03");
        early.send_startup(3 << 16, &[("user", "postgres")]);
        (early.reply().error.unwrap()).is("57P03", "the database system is shutting down");
        let _silent = Conn::tcp(server.port).unwrap();
        drop(stream);
        server.wait().ok();
        assert!(!server.log().contains("shutdown_timeout passed"));
    }
}
