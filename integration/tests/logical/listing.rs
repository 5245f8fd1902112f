//! `walrelay changes`.

use serde_json::{Value, json};
use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::{create, emit, walrelay};

fn changes(server: &Endpoint, arguments: &[&str]) -> std::process::Command {
    walrelay(server, &[&["changes"], arguments].concat())
}

/// Each line without its time, position and transaction.
fn tails(text: &str) -> Vec<&str> {
    let is_action = |word: &&str| word.starts_with(char::is_alphabetic);
    let tail = |line: &'_ str| {
        line.find(line.split("  ").find(is_action).unwrap())
            .unwrap()
    };
    text.lines().map(|line| &line[tail(line)..]).collect()
}

#[test]
fn it_says_what_happened_to_a_table_and_when() {
    let rig = Rig::with(
        Pg::V18.cluster().set("track_commit_timestamp", "on"),
        |relay| relay,
    );
    let (relay, upstream) = (&rig.relay, &rig.upstream);
    upstream.exec(
        r#"CREATE TABLE t (id int PRIMARY KEY, "a b" text, big text, virt int GENERATED ALWAYS AS (id)); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
           CREATE TABLE root (v text) PARTITION BY LIST (v); CREATE TABLE leaf PARTITION OF root DEFAULT"#,
    );
    let refused = changes(relay, &[]).start().wait();
    assert!(
        refused.stderr.contains("has no history"),
        "{}",
        refused.stderr
    );
    create(relay, "keeper", "pgoutput");
    upstream.exec(
        "INSERT INTO t VALUES (1, E'it''s é\\n', repeat('x', 3000)); INSERT INTO root VALUES ('a')",
    );
    let from = upstream.value("SELECT now()");
    upstream.exec("UPDATE t SET id = 2");
    let stamp = upstream.value("SELECT xmin, pg_xact_commit_timestamp(xmin) FROM t");
    let (xid, to) = stamp.split_once('|').unwrap();
    upstream.exec("ALTER TABLE t RENAME TO u; DELETE FROM u; DELETE FROM root; TRUNCATE u");
    upstream.exec("SELECT pg_logical_emit_message(true, 'p', '\\xff'::bytea)");
    relay.exec("SELECT pg_replication_slot_advance('keeper', 'FFFF/0')");

    assert_eq!(
        tails(&changes(relay, &["--from", &from]).ok()),
        [
            r#"UPDATE public.t id=2 "a b"='it''s é\n' big=(unchanged)  was id=1"#,
            "DELETE public.u id=2",
            "DELETE public.leaf",
            "TRUNCATE public.u",
            r"MESSAGE prefix='p' content='\xff'",
        ]
    );
    let count = |table| changes(relay, &["--table", table]).ok().lines().count();
    assert_eq!([count("public.u"), count("t"), count("root")], [4, 2, 2]);
    let typo = changes(relay, &["--table", "typo"]).start().wait();
    assert!(
        typo.stderr.contains("no table has the name typo"),
        "{}",
        typo.stderr
    );

    let line = changes(relay, &["--json", "--from", &from, "--to", to]).ok();
    let mut object: Value = serde_json::from_str(&line).unwrap();
    let lsn = object["lsn"].take();
    let expected = json!({
        "time": to, "lsn": null, "xid": xid.parse::<u32>().unwrap(), "action": "update",
        "schema": "public", "table": "t", "old": {"id": "1"},
        "new": {"id": "2", "a b": "it's é\n", "big": {"unchanged": true}},
    });
    assert_eq!(object, expected);
    let again = changes(relay, &["--json", "--from", lsn.as_str().unwrap()]).ok();
    assert!(again.starts_with(&line));
    let refused = changes(relay, &["--from", "1h"]).start().wait();
    assert!(
        refused.stderr.contains("are possible"),
        "{}",
        refused.stderr
    );
    assert_eq!(
        relay.rows("SELECT slot_name FROM pg_replication_slots"),
        ["keeper"]
    );
    // The upstream runs this statement, with the relay's rows.
    let mixed = "SELECT string_agg(data::json->>'action', ' ') FROM walrelay_read_history(NULL, NULL, 'json', 'on', 'table', 'root')";
    assert_eq!(rig.reader("postgres").value(mixed), "insert delete");
}

#[test]
fn a_dropped_database_is_listed_up_to_its_end() {
    let rig = Rig::start(Pg::V18);
    rig.upstream.exec("CREATE DATABASE shop");
    create(&rig.relay.db("shop"), "keeper", "pgoutput");
    (rig.upstream.db("shop")).exec("CREATE TABLE t (id int); INSERT INTO t VALUES (1)");
    rig.upstream.exec("DROP DATABASE shop WITH (FORCE)");
    let end = rig.upstream.flush_lsn();
    wait_until("the relay has the drop", || rig.relay.flush_lsn() >= end);
    let output = changes(&rig.relay, &["--database", "shop"]).start().wait();
    assert_eq!(tails(&output.stdout), ["INSERT public.t id=1"]);
    assert_eq!(output.stderr, "walrelay: database \"shop\" was dropped\n");
}

#[test]
fn it_follows_and_ends_quietly_in_a_pipe() {
    let server = Walrelay::primary().start();
    create(&server, "keeper", "pgoutput");
    server.exec(&emit("'first'"));
    let mut follower = changes(&server, &["--follow", "--from", "oldest"]).start();
    follower.wait_for_output("first");
    for content in ["second", "third"] {
        server.exec(&emit(&format!("'{content}'")));
        follower.wait_for_output(content);
    }
    assert_eq!(follower.stdout().lines().count(), 3);
    drop(follower);

    // The end is a time of day that has yet to come.
    let (from, end) = (
        server.value("SELECT now()"),
        server.value("SELECT now() + '2s'"),
    );
    let clock = &end[11..19];
    server.exec(&emit("'fourth'"));
    let printed = changes(&server, &["--follow", "--from", &from, "--to", clock]).ok();
    assert_eq!(tails(&printed), ["MESSAGE prefix='p' content='fourth'"]);
    assert_eq!(
        server.value(&format!("SELECT now() > '{}'", &end[..19])),
        "t"
    );
    let backwards = format!("SELECT walrelay_read_history('{end}', '{from}')");
    server
        .error(&backwards)
        .is("22023", "lies before the start");

    let mut conn = server.connect();
    (0..30).for_each(|_| conn.exec(&emit("repeat('x', 100000)")));
    let mut piped =
        Walrelay::shell("($0 changes --follow --from oldest; echo status $? >&2) | head -n 1");
    let output = piped.env("PGPORT", server.port.to_string()).start().wait();
    assert_eq!(
        (output.stdout.lines().count(), &*output.stderr),
        (1, "status 0\n")
    );
}
