//! The subcommands other than `serve`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::*;

fn walrelay(server: &Endpoint, arguments: &str) -> Command {
    let mut command = Walrelay::command();
    command.env("PGPORT", server.port.to_string());
    command.args(arguments.split(' '));
    command
}

fn status(server: &Endpoint) -> Value {
    serde_json::from_str(&walrelay(server, "status --json").ok()).unwrap()
}

/// The lines of `text`, with one space between their words.
fn squeezed(text: &str) -> String {
    let line = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    text.lines().map(line).collect()
}

#[test]
fn status_shows_senders_and_slots_with_their_lag() {
    let server = Walrelay::primary()
        .set("synchronous_standby_names", "absent")
        .start();
    assert!(
        walrelay(&server, "status")
            .ok()
            .ends_with("\nNo senders.\n\nNo slots.\n")
    );

    let start = server.flush_lsn();
    walrelay(&server, "slots create held").ok();
    let mut slow = standby(&server, "slow");
    slow.acknowledge(start);
    let write = "SELECT pg_logical_emit_message(true, 'p', repeat('x', 10100))";
    server
        .connect_with(&[("synchronous_commit", "local")])
        .exec(write);
    let end = server.flush_lsn();
    slow.read_wal(start, end);
    wait_eq(end.0 - start.0, || {
        status(&server)["senders"][0]["flush"]["lag_bytes"].clone()
    });
    let json = status(&server);
    assert_eq!(json["flushed_lsn"], end.to_string());
    assert_eq!(json["slots"][0]["retained_bytes"], end.0 - start.0);

    let text = squeezed(&walrelay(&server, "status --wide").ok());
    for expected in [
        "primary, PostgreSQL 15".to_owned(),
        "absent: QUORUM MISSING".to_owned(),
        format!(
            "slow {} physical - streaming async {start} 10.0 kB",
            slow.pid
        ),
        format!("held physical - - inactive {start} 10.0 kB 10.0 kB\n"),
    ] {
        assert!(text.contains(&expected), "{expected:?} is not in\n{text}");
    }
}

#[test]
fn status_tells_of_a_failed_reload_until_one_succeeds() {
    let dir = scratch_dir();
    let rules = dir.path().join("hba");
    let write = |method| std::fs::write(&rules, format!("host all all all {method}")).unwrap();
    write("trust");
    let server = (Walrelay::primary().set("hba_file", rules.to_str().unwrap())).start();
    for (method, fails) in [("trusty", true), ("trust", false)] {
        write(method);
        server.exec("SELECT pg_reload_conf()");
        wait_eq(fails, || server.report().contains("NOT RELOADED"));
    }
}

#[test]
fn status_warns_of_a_slot_that_is_near_its_cap() {
    let server = (Walrelay::primary().set("max_slot_changelog_size", "10MB")).start();
    server.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    let write = format!(
        "SELECT pg_logical_emit_message(true, 'p', {})",
        noise(3 << 20)
    );
    server.exec(&write);
    assert!(!server.report().contains("NEAR CAP"));
    server.exec(&write);
    server.exec(&write);
    wait_eq(true, || server.report().starts_with("NEAR CAP     s holds"));
}

#[test]
fn status_fits_80_columns_and_leads_with_what_is_wrong() {
    let server = Walrelay::primary()
        .set("idle_replication_slot_timeout", "1s")
        .start();
    let long = "n".repeat(62);
    for number in 0..7 {
        walrelay(&server, &format!("slots create {long}{number}")).ok();
    }
    let _sender = standby(&server, &long);
    let lost = "SELECT count(*) FROM pg_replication_slots WHERE wal_status = 'lost'";
    server.wait_value(lost, "7");

    let text = walrelay(&server, "status").ok();
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
    let (problems, _) = text.split_once("\n\n").unwrap();
    assert!(problems.starts_with(&format!("SLOT LOST    {long}0")));
    assert!(problems.contains("and 2 more") && problems.contains("To do: walrelay slots drop"));
    let listed = walrelay(&server, "slots list").ok();
    assert!(listed.contains(&format!("{long}6 is invalidated")));
}

#[test]
fn watching_outlasts_a_restart() {
    let mut server = Walrelay::primary().start();
    let mut watch = walrelay(&server, "status --watch")
        .env("WALRELAY_JSON", "1")
        .start();
    watch.wait_for_output("\"slots\":[]");
    server.stop();
    watch.wait_for_output("refused");
    let said = walrelay(&server, "status --watch").fails();
    assert!(said.contains(&server.port.to_string()), "{said}");
    server.start();
    walrelay(&server, "slots create later").ok();
    watch.wait_for_output("\"name\":\"later\"");
}

#[test]
fn slots_are_created_listed_and_dropped() {
    let server = Walrelay::primary().start();
    server.exec("CREATE DATABASE shop");
    let run = |arguments| walrelay(&server, arguments);
    assert!(
        run("slots create standby")
            .env("WALRELAY_TWO_PHASE", "off")
            .ok()
            .starts_with("Created physical slot standby at 0/")
    );
    run("slots create events --plugin pgoutput").ok();
    run("slots create orders -P test_decoding --two-phase")
        .env("PGDATABASE", "shop")
        .ok();
    let sql = "SELECT slot_name, plugin, database, two_phase FROM pg_replication_slots ORDER BY 1";
    let expected = [
        "events|pgoutput|postgres|f",
        "orders|test_decoding|shop|t",
        "standby|||f",
    ];
    assert_eq!(server.rows(sql), expected);
    assert!(
        squeezed(&run("slots list").ok()).contains("orders logical shop test_decoding inactive 0/")
    );

    let _busy = subscriber(&server, "busy");
    server.wait_value(
        "SELECT active FROM pg_replication_slots WHERE slot_name = 'busy'",
        "t",
    );
    for (arguments, expected) in [
        ("slots create standby", "already exists"),
        ("slots create x');--", "contains invalid character"),
        (
            "slots create x -P test_decoding -d nowhere",
            "\"nowhere\" does not exist",
        ),
        ("slots drop busy", "is active for PID"),
        ("slots drop ordres", "Did you mean \"orders\"?"),
    ] {
        let said = run(arguments).fails();
        assert!(said.contains(expected), "{arguments}: {said}");
    }
    assert_eq!(run("slots drop orders").ok(), "Dropped slot orders.\n");
    let mut elsewhere = walrelay(&Endpoint::new(free_port()), "slots list --json --server");
    let listed: Vec<Value> = serde_json::from_str(&elsewhere.arg(server.conninfo()).ok()).unwrap();
    assert_eq!(
        listed.iter().map(|slot| &slot["name"]).collect::<Vec<_>>(),
        ["busy", "events", "standby"]
    );
}

#[test]
fn an_invalidated_slot_says_why() {
    let server = Walrelay::primary()
        .set("idle_replication_slot_timeout", "1s")
        .start();
    walrelay(&server, "slots create forgotten").ok();
    wait_metric(&server, "walrelay_slot_invalidated", &[], |v| v == 1.0);
    let text = walrelay(&server, "slots list").ok();
    assert!(
        text.contains("forgotten is invalidated: ")
            && text.contains("idle_replication_slot_timeout"),
        "{text}"
    );
}

#[test]
fn a_stopped_slot_says_why_until_it_is_advanced() {
    let postgres = Pg::V18.start();
    // A type whose output function the relay does not know.
    postgres.exec(
        "CREATE TYPE opaque;
         CREATE FUNCTION opaque_in(cstring) RETURNS opaque STRICT LANGUAGE internal AS 'cash_in';
         CREATE FUNCTION opaque_out(opaque) RETURNS cstring STRICT LANGUAGE internal AS 'void_out';
         CREATE TYPE opaque (INPUT = opaque_in, OUTPUT = opaque_out, LIKE = money);
         CREATE TABLE odd (secret opaque)",
    );
    let relay = Walrelay::relay(&postgres).start();
    let mut changes = subscriber(&relay, "changes");
    wait_metric(&relay, "walrelay_slot_active", &[], |v| v == 1.0);
    assert_eq!(relay.metrics().sum("walrelay_slot_stopped"), 0.0);

    postgres.exec("INSERT INTO odd VALUES ('4')");
    assert!(changes.wait().stderr.contains("opaque"));
    wait_metric(&relay, "walrelay_slot_stopped", &[], |v| v == 1.0);
    let stopped = relay
        .metrics()
        .get("walrelay_slots", &[("state", "stopped")]);
    assert_eq!(stopped, Some(1.0));
    let text = walrelay(&relay, "slots list").ok();
    assert!(
        text.contains("changes is stopped: ") && text.contains("secret"),
        "{text}"
    );

    wait_metric(&relay, "walrelay_slot_active", &[], |v| v == 0.0);
    let end = relay.flush_lsn();
    relay.exec(&format!(
        "SELECT pg_replication_slot_advance('changes', '{end}')"
    ));
    wait_metric(&relay, "walrelay_slot_stopped", &[], |v| v == 0.0);
}

#[test]
fn a_failing_decoder_says_why_until_it_has_caught_up() {
    let server = Walrelay::primary()
        .set("logical_decoding_work_mem", "64kB")
        .start();
    let mut changes = subscriber(&server, "changes");
    server.exec(COMMIT);
    changes.wait_for_output("hello");
    assert_eq!(server.metrics().sum("walrelay_decoder_failing"), 0.0);

    let spill = server.data_dir().join("logical/spill");
    fs::remove_dir(&spill).unwrap();
    fs::write(&spill, "in the way").unwrap();
    server.exec("SELECT pg_logical_emit_message(true, 'large', repeat('x', 100000))");
    wait_metric(&server, "walrelay_decoder_failing", &[], |v| v == 1.0);
    let text = walrelay(&server, "status --wide").ok();
    assert!(
        text.starts_with("NOT DECODING") && text.contains("logical/spill"),
        "{text}"
    );

    assert!(changes.wait().stderr.contains("logical/spill"));
    wait_metric(&server, "walrelay_slot_active", &[], |v| v == 0.0);

    fs::remove_file(&spill).unwrap();
    wait_metric(&server, "walrelay_decoder_failing", &[], |v| v == 0.0);
    let kept = server.rows("SELECT data FROM pg_logical_slot_peek_changes('changes', NULL, NULL)");
    assert!(kept.concat().contains("prefix: large"));
}

#[test]
fn a_relay_shows_its_link_and_a_database_is_left_alone() {
    let postgres = Pg::V18.start();
    let proxy = Proxy::to(&postgres);
    let relay = Walrelay::relay(&proxy).start();
    let state = |state| [("state", state)];
    wait_metric(
        &relay,
        "walrelay_upstream_state",
        &state("streaming"),
        |v| v == 1.0,
    );
    postgres.exec(COMMIT);
    wait_metric(&relay, "walrelay_upstream_received_bytes_total", &[], |v| {
        v > 0.0
    });
    wait_metric(&relay, "walrelay_upstream_unacknowledged_bytes", &[], |v| {
        v == 0.0
    });
    let expected = format!(
        "Upstream streaming, 127.0.0.1:{}, slot walrelay",
        proxy.port
    );
    let text = squeezed(&walrelay(&relay, "status").ok());
    assert!(text.starts_with("Nothing is wrong.\n"), "{text}");
    assert!(text.contains(&expected) && text.contains("B of WAL for this relay"));

    proxy.cut();
    wait_metric(
        &relay,
        "walrelay_upstream_state",
        &state("streaming"),
        |v| v == 0.0,
    );
    wait_until("it said why", || {
        status(&relay)["upstream"]["error"].is_string()
    });
    assert!(walrelay(&relay, "status").ok().starts_with("NO UPSTREAM"));
    assert_eq!(relay.http("/readyz").0, 200);

    let said = walrelay(&postgres, "slots drop walrelay")
        .env("PGUSER", "postgres")
        .fails();
    assert!(said.contains("is not walrelay"), "{said}");
    assert_eq!(
        postgres.value("SELECT slot_name FROM pg_replication_slots"),
        "walrelay"
    );
}

fn verify(dir: &Path) -> Output {
    Walrelay::command().arg("verify").arg(dir).run()
}

/// Gives a server a change log, stops it, then damages each file in turn and counts them.
fn damage_each_file(mut server: Walrelay, source: &Endpoint) -> usize {
    let mut changes = subscriber(&server, "changes");
    source.exec("SELECT pg_logical_emit_message(true, 'p', repeat('x', 1000))");
    changes.wait_for_output("COMMIT");
    changes.stop(Signal::KILL);
    let dir = server.data_dir();
    assert!(verify(&dir).stderr.contains("is in use"));
    server.stop();

    let contents = || {
        files_under(&dir)
            .into_iter()
            .map(|path| (fs::read(&path).unwrap(), path))
    };
    let before: Vec<_> = contents().collect();
    verify(&dir).ok();
    let mut damaged = 0;
    for (good, path) in &before {
        // The reserve and segments that are prepared hold only zeros.
        let Some(last) = good.iter().rposition(|byte| *byte != 0) else {
            continue;
        };
        let mut bad = good.clone();
        bad[last * 3 / 4] ^= 1;
        fs::write(path, bad).unwrap();
        let output = verify(&dir);
        let named = output
            .stdout
            .contains(path.file_name().unwrap().to_str().unwrap());
        assert!(
            named && output.status.code() == Some(1),
            "{path:?}: {output:#?}"
        );
        fs::write(path, good).unwrap();
        damaged += 1;
    }
    assert!(contents().eq(before));
    damaged
}

#[test]
fn verify_names_any_damaged_file_of_a_primary_and_changes_nothing() {
    let server = Walrelay::primary().set("wal_segment_size", "1MB").start();
    server.exec("CREATE DATABASE shop");
    alter(&server, "wal_keep_size", "1GB");
    let said = verify(server.scratch()).stderr;
    assert!(said.contains("not a walrelay data directory"), "{said}");
    let source = Endpoint::clone(&server);
    assert!(damage_each_file(server, &source) >= 7);
}

#[test]
fn verify_names_any_damaged_file_of_a_relay() {
    let postgres = Pg::V18.cluster().initdb("--wal-segsize=1").start();
    postgres.exec("SELECT pg_switch_wal(); CHECKPOINT");
    assert!(damage_each_file(Walrelay::relay(&postgres).start(), &postgres) >= 7);
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(walrelay sta) COMP_CWORD=1; _walrelay walrelay sta walrelay; echo "${COMPREPLY[@]}"
        COMP_WORDS=(walrelay serve --up) COMP_CWORD=2; _walrelay walrelay --up serve; echo "${COMPREPLY[@]}""#;
    assert_eq!(Walrelay::shell(script).ok(), "status\n--upstream\n");
}
