//! `slots alter --skip-table`: a slot leaves one table out, and delivers the rest.

use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::{PLAIN, create, start, status, walrelay};

fn alter(rig: &Rig, slot: &str, flag: &str, table: &str) -> String {
    walrelay(&rig.relay, &["slots", "alter", slot, flag, table]).ok()
}

fn lines(conn: &mut Conn, rig: &Rig) -> Vec<String> {
    let lines = conn.read_logical(rig.upstream.flush_lsn());
    let lines = lines
        .iter()
        .map(|line| String::from_utf8_lossy(line).into_owned());
    lines.filter(|line| line.starts_with("table")).collect()
}

#[test]
fn the_rest_is_what_postgresql_sends_without_the_table() {
    // Only this version has wal2json here.
    let cluster = Pg::V15.cluster().set("max_prepared_transactions", "2");
    let mut rig = Rig::with(cluster, |relay| relay);
    rig.upstream.exec(
        r#"CREATE TABLE kept (id int PRIMARY KEY); CREATE SCHEMA "a b"; CREATE TABLE "a b"."O'dd" (id int);
           CREATE TABLE root (id int) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
           CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root);
           CREATE PUBLICATION rest FOR TABLE kept"#,
    );
    let [binary, json, text] = ["pgoutput", "wal2json", "test_decoding"]
        .map(|plugin| rig.pair_in("postgres", plugin, true));
    for pair in [&binary, &json, &text] {
        alter(&rig, &pair.slot, "--skip-table", r#""a b"."O'dd""#);
        alter(&rig, &pair.slot, "--skip-table", "Public.ROOT");
    }
    for sql in [
        r#"INSERT INTO root VALUES (1); INSERT INTO kept VALUES (1); INSERT INTO "a b"."O'dd" VALUES (1)"#,
        r#"ALTER TABLE "a b"."O'dd" RENAME TO even; INSERT INTO "a b".even VALUES (2)"#,
        "BEGIN; INSERT INTO leaf VALUES (3); INSERT INTO kept VALUES (3); PREPARE TRANSACTION 'g'",
        "COMMIT PREPARED 'g'",
        "TRUNCATE root",
        r#"TRUNCATE "a b".even, kept"#,
    ] {
        rig.upstream.exec(sql);
    }
    rig.relay.kill();
    rig.relay.start();

    let reading = |name| format!("proto_version '3', two_phase 'on', publication_names '{name}'");
    let expected = binary.read(&reading("rest"), &[]).0;
    expected
        .shows(&["kept"])
        .assert_same(&binary.read_relay(&reading("everything")));
    let version = r#""format-version" '2'"#;
    let expected = json
        .read(&format!(r#"{version}, "add-tables" 'public.kept'"#), &[])
        .0;
    expected
        .shows(&["kept"])
        .assert_same(&json.read_relay(version));
    let sent = text
        .read_relay(r#""include-xids" '0', "skip-empty-xacts" '1'"#)
        .text();
    let expected = "BEGIN\ntable public.kept: INSERT: id[integer]:1\nCOMMIT\n\
        BEGIN\ntable public.kept: INSERT: id[integer]:3\nPREPARE TRANSACTION 'g'\nCOMMIT PREPARED 'g'\n\
        BEGIN\ntable public.kept: TRUNCATE: (no-flags)\nCOMMIT\n";
    assert_eq!(sent, expected);
    // Four rows, and three tables that were truncated.
    let metrics = rig.relay.metrics();
    let count = metrics.get(
        "walrelay_slot_skipped_changes_total",
        &[("slot", &text.slot)],
    );
    assert_eq!(count, Some(7.0));

    let listed = walrelay(&rig.relay, &["slots", "list"]).ok();
    let note = format!(r#"{} skips "a b"."O'dd", public.root"#, text.slot);
    assert!(listed.contains(&note), "{listed}");
    alter(&rig, &text.slot, "--no-skip-table", r#""a b".even"#);
    alter(&rig, &text.slot, "--no-skip-table", "root");
    text.compare("").shows(&["O'dd", "leaf"]);
    assert!(rig.relay.log().contains("no longer skips"));

    rig.relay
        .exec("SELECT pg_create_physical_replication_slot('p')");
    for (call, slot, table, code) in [
        ("skip", &*text.slot, "typo", "42P01"),
        ("skip", &*text.slot, "a.b.c", "42602"),
        ("skip", "p", "kept", "55000"),
        ("skip", "absent", "kept", "42704"),
        ("unskip", &*text.slot, "kept", "42704"),
    ] {
        let sql = format!("SELECT walrelay_{call}_table('{slot}', '{table}')");
        assert_eq!(rig.relay.error(&sql).code, code, "{sql}");
    }
}

#[test]
fn a_stop_names_its_remedy_which_loses_only_that_table() {
    let rig = Rig::start(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE good (id int); CREATE TABLE \"Bad\" (id int, v pg_ndistinct);
         CREATE TABLE source AS SELECT g AS a, g AS b FROM generate_series(1, 9) g;
         CREATE STATISTICS st (ndistinct) ON a, b FROM source; ANALYZE source",
    );
    create(&rig.relay, "s", "test_decoding");
    rig.upstream.exec(
        "INSERT INTO good VALUES (1); INSERT INTO \"Bad\" SELECT 1, stxdndistinct FROM pg_statistic_ext_data",
    );
    // The name in the error is that of a table which has since been replaced.
    rig.upstream
        .exec("DROP TABLE \"Bad\"; CREATE TABLE \"Bad\" (id int); INSERT INTO \"Bad\" VALUES (2)");
    let mut conn = start(&rig.relay, "s", PLAIN);
    let error = std::iter::repeat_with(|| conn.event()).find_map(|event| match event {
        Event::Error(error) => Some(error),
        Event::Keepalive { .. } => None,
        other => panic!("{other:?}"),
    });
    let error = error.unwrap();
    error.is("0A000", "column \"v\" of table \"public.Bad\"");
    let reason = status(&rig.relay)["slots"][0]["reason"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        reason.contains(&error.message) && reason.contains(&error.hint),
        "{reason}"
    );
    assert!(
        error
            .hint
            .contains("before the transaction that ends at 0/"),
        "{error:?}"
    );

    let command = error.hint.split_once("run: walrelay").unwrap().1;
    Walrelay::shell(&format!("$0{command}"))
        .env("PGPORT", rig.relay.port.to_string())
        .ok();
    assert_ne!(status(&rig.relay)["slots"][0]["state"], "stopped");
    rig.relay.wait_value(&crate::column("active", "s"), "f");
    assert_eq!(
        lines(&mut start(&rig.relay, "s", PLAIN), &rig),
        [
            "table public.good: INSERT: id[integer]:1",
            "table public.\"Bad\": INSERT: id[integer]:2"
        ]
    );
}

#[test]
fn a_slot_that_waits_for_the_upstream_goes_on_without_the_table() {
    let mut rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("wal_sender_timeout", "4s")
    });
    rig.upstream.exec(
        "CREATE TABLE asks (v text); CREATE TABLE plain (v text);
         CREATE PUBLICATION p FOR TABLE asks WHERE (v ~ 'a'), plain",
    );
    create(&rig.relay, "s", "pgoutput");
    rig.upstream
        .exec("INSERT INTO asks VALUES ('a'); INSERT INTO plain VALUES ('b')");
    let end = catch_up(&rig.relay, &rig.upstream);
    rig.upstream.stop();
    let mut conn = start(
        &rig.relay,
        "s",
        "(proto_version '1', publication_names 'p')",
    );
    wait_eq(1.0, || {
        conn.acknowledge(Lsn(0));
        rig.relay.metrics().sum("walrelay_slot_waiting")
    });
    alter(&rig, "s", "--skip-table", "asks");
    let shape = Vec::from_iter(conn.read_logical(end).iter().map(|message| message[0]));
    assert_eq!(shape, b"BRIC");
}

#[test]
fn a_live_reader_follows_and_its_neighbour_loses_nothing() {
    let rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    rig.upstream
        .exec("CREATE TABLE a (id int); CREATE TABLE b (id int)");
    let [mut altered, mut neighbour] = ["altered", "neighbour"].map(|slot| {
        create(&rig.relay, slot, "test_decoding");
        start(&rig.relay, slot, PLAIN)
    });
    let mut counts = || {
        rig.upstream
            .exec("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)");
        [&mut altered, &mut neighbour].map(|conn| lines(conn, &rig).len())
    };
    assert_eq!(counts(), [2, 2]);
    alter(&rig, "altered", "--skip-table", "b");
    assert_eq!([counts(), counts()], [[1, 2]; 2]);
    alter(&rig, "altered", "--no-skip-table", "b");
    assert_eq!(counts(), [2, 2]);

    create(&rig.relay, "streamed", "test_decoding");
    alter(&rig, "streamed", "--skip-table", "b");
    let options = r#"("stream-changes" '1', "include-xids" '0')"#;
    let mut streamed = start(&rig.relay, "streamed", options);
    let mut writer = rig.upstream.connect();
    let mut write_much = |begin: &str| {
        writer.exec(&format!(
            "{begin} INSERT INTO b SELECT generate_series(1, 5000); INSERT INTO a SELECT generate_series(1, 5000);
             SELECT pg_logical_emit_message(false, '', '', true)"
        ))
    };
    write_much("BEGIN;");
    while streamed.next_data().1 != "streaming change for transaction" {}
    // Half a transaction cannot be sent on other terms, so the consumer has to start it again.
    alter(&rig, "streamed", "--skip-table", "a");
    alter(&rig, "streamed", "--no-skip-table", "a");
    write_much("");
    let error = std::iter::repeat_with(|| streamed.event()).find_map(|event| match event {
        Event::Error(error) => Some(error),
        Event::Closed => panic!("the stream ended without an error"),
        _ => None,
    });
    error.unwrap().is("40001", "was altered");
    rig.relay
        .wait_value(&crate::column("active", "streamed"), "f");
    let mut streamed = start(&rig.relay, "streamed", options);
    let mut next = || streamed.next_data().1;
    while next() != "streaming change for transaction" {}
    writer.exec("COMMIT");
    let rest = std::iter::repeat_with(next).take_while(|line| !line.starts_with(b"committing"));
    assert_eq!(
        1 + rest
            .filter(|line| line.starts_with(b"streaming change"))
            .count(),
        10_000
    );
}
