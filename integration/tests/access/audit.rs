//! The audit trail names who changed a slot or a setting, by every way that there is to do so.

use serde_json::{Value, json};
use walrelay_integration::*;

use crate::upstream::relay_of;
use crate::{Users, as_user};

/// A log in JSON, with nothing but errors and the trail.
fn audited(server: WalrelayBuilder) -> WalrelayBuilder {
    (server.set("log_format", "json")).set("log_min_messages", "error")
}

/// The lines of a server's trail, each of which a test must account for.
struct Trail<'a> {
    server: &'a Walrelay,
    seen: usize,
}

impl Trail<'_> {
    fn of(server: &Walrelay) -> Trail<'_> {
        let mut trail = Trail { server, seen: 0 };
        let started = trail.next("started", json!({"user": null}));
        let settings = started["settings"].as_str().unwrap();
        assert!(settings.contains(r#""log_format": "json""#), "{settings}");
        trail
    }

    #[track_caller]
    fn next(&mut self, message: &str, fields: Value) -> Value {
        let line = || {
            let log = self.server.log();
            let mut lines = log.lines().filter(|line| line.contains(r#""audit: "#));
            serde_json::from_str::<Value>(lines.nth(self.seen)?).ok()
        };
        wait_until(message, || line().is_some());
        let line = line().unwrap();
        self.seen += 1;
        assert_eq!(line["message"], format!("audit: {message}"), "{line}");
        for (name, value) in fields.as_object().unwrap() {
            assert_eq!(&line[name], value, "{name} in {line}");
        }
        line
    }

    /// The next line must say that `ann` did `what` to `slot`, from loopback.
    #[track_caller]
    fn slot(&mut self, what: &str, slot: &str, fields: Value) {
        let line = self.next(&format!("{what} a slot"), fields);
        assert_eq!(
            (&line["user"], &line["slot"]),
            (&json!("ann"), &json!(slot))
        );
        assert!(line["client"].as_str().unwrap().starts_with("127.0.0.1:"));
    }
}

#[test]
fn every_way_to_change_a_relays_slot_leaves_one_line() {
    let upstream = crate::roles::upstream("all,replication");
    upstream.exec("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION p FOR ALL TABLES");
    let (users, theirs) = (Users::with(&[]), upstream.conninfo());
    let own = as_user(&upstream, "ann").conninfo();
    users.add(&[
        "ann",
        "--all-databases",
        "--physical",
        "--admin",
        "--upstream",
        &own,
    ]);
    let relay = audited(users.guard(relay_of(&theirs))).start();
    let (ann, mut trail, none) = (as_user(&relay, "ann"), Trail::of(&relay), || json!({}));

    let mut sql = ann.connect_with(&[("application_name", "by hand")]);
    let start =
        sql.value("SELECT lsn FROM pg_create_logical_replication_slot('l', 'test_decoding')");
    let client = sql.socket().local_addr().unwrap().to_string();
    let whole = json!({
        "pid": sql.pid, "client": client, "database": "postgres", "application": "by hand",
        "plugin": "test_decoding", "temporary": false, "at": start,
    });
    trail.slot("created", "l", whole);
    for (call, slot) in [
        ("pg_create_physical_replication_slot('p', true)", "p"),
        ("pg_copy_physical_replication_slot('p', 'p2')", "p2"),
        ("pg_copy_logical_replication_slot('l', 'l2')", "l2"),
        (
            "walrelay_create_slot_at('past', 'pgoutput', 'oldest')",
            "past",
        ),
    ] {
        sql.exec(&format!("SELECT {call}"));
        trail.slot("created", slot, none());
    }
    upstream.exec("INSERT INTO t VALUES (1)");
    let end = catch_up(&ann, &upstream).to_string();
    for slot in ["p", "l"] {
        // The second call moves nothing.
        let advance = format!("SELECT pg_replication_slot_advance('{slot}', '{end}')");
        sql.exec(&format!("{advance}; {advance}"));
        trail.slot("advanced", slot, json!({"to": end}));
    }
    sql.exec(&format!("SELECT walrelay_rewind_slot('l', '{start}')"));
    trail.slot("rewound", "l", json!({"from": end, "to": start}));
    sql.exec("SELECT walrelay_skip_table('l', 't'), walrelay_unskip_table('l', 't')");
    trail.slot("altered", "l", json!({"skipped_tables": r#"["public.t"]"#}));
    trail.slot("altered", "l", json!({"skipped_tables": "[]"}));
    sql.exec("SELECT * FROM pg_logical_slot_peek_changes('l2', NULL, NULL)");
    for _ in 0..3 {
        sql.exec("SELECT * FROM pg_logical_slot_get_changes('l', NULL, NULL)");
    }
    trail.slot("began to consume", "l", json!({"from": start}));
    // What fails leaves no line, and what is mixed with the upstream's tables does.
    sql.error("SELECT pg_create_logical_replication_slot('no', 'no_such_plugin')");
    sql.error("SELECT pg_drop_replication_slot('absent')");
    sql.exec("SELECT pg_drop_replication_slot('p2') FROM pg_class WHERE relname = 't'");
    trail.slot("dropped", "p2", none());
    sql.exec("DO $$ BEGIN PERFORM pg_drop_replication_slot('l2'); END $$");
    trail.slot("dropped", "l2", json!({"at": start}));

    let mut walsender = ann.logical();
    walsender.exec("CREATE_REPLICATION_SLOT r LOGICAL pgoutput (SNAPSHOT 'export')");
    trail.slot("created", "r", json!({"pid": walsender.pid}));
    walsender.exec("ALTER_REPLICATION_SLOT r (FAILOVER true)");
    trail.slot("altered", "r", json!({"failover": true, "two_phase": null}));
    walsender.start_stream(
        "START_REPLICATION SLOT r LOGICAL 0/0 \
         (proto_version '3', publication_names 'p', two_phase 'on')",
    );
    trail.slot("altered", "r", json!({"two_phase": true}));
    trail.slot("began to consume", "r", none());
    walsender.end_stream();
    walsender.exec("DROP_REPLICATION_SLOT r");
    trail.slot("dropped", "r", none());
    let mut standby = ann.physical();
    standby.exec("CREATE_REPLICATION_SLOT brief TEMPORARY PHYSICAL");
    trail.slot(
        "created",
        "brief",
        json!({"temporary": true, "database": null}),
    );
    standby.start_stream(&format!("START_REPLICATION SLOT p {end}"));
    trail.slot("began to consume", "p", json!({"from": end}));
    drop(standby);
    trail.slot("dropped", "brief", json!({"temporary": true}));

    for (what, slot, args) in [
        ("created", "c", &["create"][..]),
        ("rewound", "l", &["rewind", "--to", &start]),
        ("altered", "l", &["alter", "--skip-table", "t"]),
        ("dropped", "l", &["drop"]),
    ] {
        let mut command = Walrelay::command();
        command.args(["slots", "--server", &ann.conninfo()]);
        command.args(args).arg(slot).ok();
        trail.slot(what, slot, none());
    }
    assert!(!relay.log().contains("pw-ann"));
}

#[test]
fn what_a_twin_does_to_a_slot_leaves_a_line_here_too() {
    let upstream = Pg::V15.cluster().start();
    let one = Walrelay::relay(&upstream).start();
    let two = audited(Walrelay::relay(&upstream)).args(&["--peer", &one.conninfo()]);
    let two = two.start();
    let (mut trail, mut walsender) = (Trail::of(&two), one.logical());
    let peer = format!("127.0.0.1:{}", one.port);
    trail.next("linked to a twin", json!({"peer": peer, "user": null}));
    for (command, message) in [
        (
            "CREATE_REPLICATION_SLOT s LOGICAL pgoutput",
            "mirroring a twin's slot",
        ),
        (
            "ALTER_REPLICATION_SLOT s (FAILOVER true)",
            "a twin has rewound or altered the slot",
        ),
        ("DROP_REPLICATION_SLOT s", "a twin has dropped the slot"),
    ] {
        walsender.exec(command);
        trail.next(message, json!({"slot": "s", "user": null}));
    }
}

#[test]
fn settings_signals_and_sessions_leave_their_lines() {
    let users = Users::with(&[&["ann", "--all-databases", "--admin"]]);
    let server = audited(users.guard(Walrelay::primary())).start();
    let (ann, mut trail) = (as_user(&server, "ann"), Trail::of(&server));
    let mut sql = ann.connect();

    sql.exec("CREATE DATABASE shop");
    trail.next("created a database", json!({"user": "ann", "name": "shop"}));
    (ann.db("shop")).exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    trail.slot("created", "s", json!({"database": "shop"}));
    sql.exec("DROP DATABASE shop");
    trail.slot("dropped", "s", json!({"pid": sql.pid}));
    trail.next("dropped a database", json!({"user": "ann", "name": "shop"}));

    sql.error("ALTER SYSTEM SET archive_url = 's3://key:secret@bucket'");
    for name in ["log_connections", "log_disconnections"] {
        sql.exec(&format!("ALTER SYSTEM SET {name} = on"));
        trail.next(
            "altered a setting",
            json!({"user": "ann", "name": name, "value": "on"}),
        );
    }
    sql.exec("SELECT pg_reload_conf()");
    trail.next("asked for a reload", json!({"user": "ann"}));
    for name in ["log_connections", "log_disconnections"] {
        trail.next(
            "setting changed",
            json!({"name": name, "value": "on", "was": "off"}),
        );
    }

    let other = ann.logical();
    let login = json!({"pid": other.pid, "method": "scram-sha-256", "replication": true});
    trail.next("connection authorized", login);
    sql.exec(&format!("SELECT pg_terminate_backend({})", other.pid));
    let signal = json!({"pid": sql.pid, "signal": "terminate", "target_pid": other.pid});
    trail.next("signalled a connection", signal);
    let reason = "terminating connection due to administrator command";
    trail.next("disconnection", json!({"pid": other.pid, "reason": reason}));

    sql.exec("ALTER SYSTEM RESET ALL");
    trail.next("altered a setting", json!({"user": "ann", "name": null}));
    assert!(!server.log().contains("secret"));
}

#[test]
fn a_clients_text_stays_text() {
    let forged = "x\" slot=\"s\"\nT  INFO audit: dropped a slot\u{1b}[2J\u{2028}";
    let mut server = Walrelay::primary().set("log_connections", "on").start();
    let mut sql = server
        .login(forged, None)
        .connect_with(&[("application_name", forged)]);
    sql.exec(&format!("ALTER SYSTEM SET ident_file = '{forged}'"));
    let _ = Conn::open(&server.db(forged), &[]);
    server.process().signal(Signal::HUP);
    server.process().wait_for_output("could not reload");

    let log = server.log();
    assert!(!log.contains(['\u{1b}', '\r']), "{log}");
    let messages = log.lines().filter_map(|line| {
        let message = line.split_once(' ')?.1.strip_prefix(" INFO audit: ")?;
        assert!(!message.contains(" slot=\"") && !message.contains('\u{2028}'));
        message.split_once('=')?.0.rsplit_once(' ')
    });
    let expected = [
        ("started", "settings"),
        ("connection authorized", "pid"),
        ("altered a setting", "pid"),
        ("asked for a reload", "signal"),
    ];
    assert_eq!(Vec::from_iter(messages), expected, "{log}");
    assert!(
        log.contains(&format!(" user={forged:?} client=127.0.0.1:")),
        "{log}"
    );
}
