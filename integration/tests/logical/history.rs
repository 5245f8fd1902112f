//! Going back: `slots rewind`, `slots create --at`, and what is kept for them.

use walrelay_integration::differential::Rig;
use walrelay_integration::*;

use crate::{column, create, emit, pending, start, status, walrelay};

const PGOUTPUT: &str = "proto_version '3', publication_names 'p', two_phase 'on', messages 'on'";

fn rewind(slot: &str, to: impl std::fmt::Display) -> String {
    format!("SELECT lsn FROM walrelay_rewind_slot('{slot}', '{to}')")
}

fn confirm_all(server: &Endpoint, slot: &str) {
    server.exec(&format!(
        "SELECT pg_replication_slot_advance('{slot}', 'FFFF/0')"
    ));
}

fn now(server: &Endpoint) -> String {
    server.value("SELECT now()")
}

#[test]
fn a_replay_equals_a_native_slot_across_ddl_and_a_crash() {
    // Only this version has wal2json here.
    let cluster = Pg::V15.cluster().set("max_prepared_transactions", "2");
    let mut rig = Rig::with(cluster, |relay| relay);
    rig.upstream.exec(
        "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, m mood);
         CREATE TABLE gone (id int); CREATE TABLE late (id int);
         CREATE PUBLICATION p FOR TABLE t WHERE (id > 0), gone",
    );
    let pairs = [
        ("pgoutput", PGOUTPUT),
        ("test_decoding", ""),
        ("wal2json", ""),
    ]
    .map(|(plugin, options)| (rig.pair_in("postgres", plugin, true), plugin, options));
    let began = now(&rig.upstream);
    for sql in [
        "BEGIN; INSERT INTO t VALUES (7, 'a'); PREPARE TRANSACTION 'g'",
        "INSERT INTO t VALUES (1, 'a'), (-1, 'a'); INSERT INTO gone VALUES (2); INSERT INTO late VALUES (3)",
        "COMMIT PREPARED 'g'",
        "DROP TABLE gone; ALTER TYPE mood RENAME VALUE 'a' TO 'b'; ALTER TABLE t ADD v text DEFAULT 'x'",
        "ALTER PUBLICATION p SET TABLE t, late; INSERT INTO late VALUES (4); UPDATE t SET id = id - 9",
        "ALTER TABLE t RENAME TO u; ALTER TABLE u ALTER id TYPE bigint; DELETE FROM u; TRUNCATE late",
    ] {
        rig.upstream.exec(sql);
    }
    for (index, (pair, plugin, _)) in pairs.iter().enumerate() {
        let slot = &pair.slot;
        let position = rig.relay.lsn(&column("confirmed_flush_lsn", slot));
        confirm_all(&rig.relay, slot);
        match index {
            0 => walrelay(&rig.relay, &["slots", "rewind", slot, "--to", &began]).ok(),
            1 => rig.relay.db("walrelay").value(&rewind(slot, position)),
            _ => {
                walrelay(&rig.relay, &["slots", "drop", slot]).ok();
                walrelay(
                    &rig.relay,
                    &["slots", "create", slot, "-P", plugin, "--at", &began],
                )
                .ok()
            }
        };
    }
    rig.relay.kill();
    rig.relay.start();
    for (pair, _, options) in &pairs {
        pair.compare(options).shows(&["gone", "late"]);
    }
}

#[test]
fn large_transactions_are_sent_again_whole_whether_committed_or_open() {
    let rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    rig.upstream
        .exec("CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t");
    create(&rig.relay, "s", "pgoutput");
    let much = "INSERT INTO t SELECT generate_series(1, 3000)";
    let mut open = rig.upstream.connect();
    open.exec(&format!("BEGIN; {much}"));
    rig.upstream.exec(&format!(
        "BEGIN; {much}; SAVEPOINT s; {much}; ROLLBACK TO s; COMMIT"
    ));
    confirm_all(&rig.relay, "s");
    rig.relay.exec(&rewind("s", "oldest"));
    let options = "(proto_version '2', publication_names 'p', streaming 'on')";
    let mut conn = start(&rig.relay, "s", options);
    let mut messages = conn.read_logical(rig.upstream.flush_lsn());
    open.exec(&format!(
        "{much}; SELECT pg_logical_emit_message(false, '', '', true)"
    ));
    while !messages.iter().any(|message| message[0] == b'S') {
        messages.push(conn.next_data().1);
    }
    open.exec("COMMIT");
    messages.extend(conn.read_logical(rig.upstream.flush_lsn()));
    let count = |kind| messages.iter().filter(|message| message[0] == kind).count();
    assert_eq!([b'I', b'C', b'c'].map(count), [9000, 1, 1]);
}

#[test]
fn a_new_publication_reads_old_changes() {
    // Before version 18, a publication that did not exist at a change is an error.
    let rig = Rig::start(Pg::V15);
    let tables =
        "CREATE TABLE t (id int PRIMARY KEY, shown text, hidden text); CREATE TABLE other (v text);
         CREATE TABLE root (id int, v text) PARTITION BY LIST (id);
         CREATE TABLE leaf PARTITION OF root DEFAULT;
         CREATE SCHEMA s; CREATE TABLE s.dropped (v text)";
    let terms = "FOR TABLE t (id, shown) WHERE (id > 1), root WITH (publish_via_partition_root)";
    rig.upstream.exec(tables);
    rig.upstream.exec(&format!(
        "CREATE PUBLICATION old {terms}; CREATE PUBLICATION old_s FOR TABLES IN SCHEMA s"
    ));
    let pair = rig.pair("pgoutput");
    rig.upstream.exec(
        "INSERT INTO t VALUES (1, 'filtered', 'h'), (2, 'passes', 'secret'); INSERT INTO other VALUES ('o');
         INSERT INTO root VALUES (1, 'in leaf'); INSERT INTO s.dropped VALUES ('in schema')",
    );
    rig.upstream.exec(&format!(
        "DROP TABLE s.dropped; CREATE PUBLICATION new {terms}; CREATE PUBLICATION new_s FOR TABLES IN SCHEMA s;
         ALTER TABLE t RENAME TO renamed"
    ));
    rig.upstream
        .exec("INSERT INTO renamed VALUES (3, 'later', 'h')");
    let reading = |name: &str| format!("proto_version '1', publication_names '{name}, {name}_s'");
    let expected = pair.compare(&reading("old"));
    expected.shows(&["passes", "in leaf", "in schema", "later"]);
    let error = pair.read_relay(&reading("new")).error.unwrap();
    error.is("42704", "publication \"new\" does not exist");

    rig.relay.exec(&rewind(&pair.slot, "now"));
    let copy = format!(
        "SELECT pg_copy_logical_replication_slot('{}', 'copy')",
        pair.slot
    );
    rig.relay.exec(&copy);
    expected.assert_same(&pair.read_relay(&reading("new")));
    expected.assert_same(&pair.read_relay(&reading("old")));
    let count = "SELECT count(*) > 9 FROM pg_logical_slot_peek_binary_changes('copy', NULL, NULL,
                 'proto_version', '1', 'publication_names', 'new')";
    assert_eq!(rig.relay.value(count), "t");

    // A reader that has come back to the present goes on with the publications as they change.
    let mut conn = start(&rig.relay, &pair.slot, &format!("({})", reading("new")));
    conn.read_logical(catch_up(&rig.relay, &rig.upstream));
    rig.upstream
        .exec("ALTER PUBLICATION new ADD TABLE other; INSERT INTO other VALUES ('now')");
    let messages = conn.read_logical(rig.upstream.flush_lsn());
    let shape: Vec<_> = messages.iter().map(|message| message[0]).collect();
    assert_eq!(shape, b"BRIC");
}

/// The kinds of the messages that a slot has through a publication, or its error.
fn peek(rig: &Rig, slot: &str, publication: &str) -> Result<String, ServerError> {
    let reply = rig.reader("postgres").connect().query(&format!(
        "SELECT string_agg(chr(get_byte(data, 0)), '') FROM pg_logical_slot_peek_binary_changes(
         '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', '{publication}')"
    ));
    match reply.error {
        Some(error) => Err(error),
        None => Ok(reply.rows[0][0].clone().unwrap_or_default()),
    }
}

#[test]
fn a_younger_publication_stops_at_changes_that_it_would_get_wrong() {
    let rig = Rig::start(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE retyped (v timestamp); CREATE TABLE grown (id int); CREATE TABLE keyless (id int);
         CREATE TABLE keyed (id int PRIMARY KEY, v int NOT NULL UNIQUE)",
    );
    create(&rig.relay, "s", "pgoutput");
    rig.upstream.exec(
        "INSERT INTO retyped VALUES ('2020-01-01'); INSERT INTO grown VALUES (1);
         INSERT INTO keyless VALUES (1); DELETE FROM keyless; INSERT INTO keyed VALUES (1, 1); DELETE FROM keyed",
    );
    rig.upstream.exec(
        "ALTER TABLE retyped ALTER v TYPE bigint USING 1; ALTER TABLE grown ADD v int DEFAULT 1;
         ALTER TABLE keyless ADD PRIMARY KEY (id); ALTER TABLE keyed REPLICA IDENTITY USING INDEX keyed_v_key",
    );
    let cases = [
        ("retyped WHERE (v = 1)", Err("another type")),
        ("grown WHERE (v = 1)", Err("lacked")),
        ("keyless", Err("no replica identity")),
        ("keyed WHERE (v = 1)", Err("row filter")),
        ("keyed (v)", Err("column list")),
        ("keyed", Ok("BRIDC")),
        (
            "keyed (v) WHERE (v = 1) WITH (publish = 'insert')",
            Ok("BRIC"),
        ),
    ];
    for (n, (terms, _)) in cases.iter().enumerate() {
        (rig.upstream).exec(&format!("CREATE PUBLICATION p{n} FOR TABLE {terms}"));
    }
    rig.relay.exec(&rewind("s", "now"));
    for (n, (terms, expected)) in cases.into_iter().enumerate() {
        match (peek(&rig, "s", &format!("p{n}")), expected) {
            (Ok(shape), Ok(expected)) => assert_eq!(shape, expected, "{terms}"),
            (Err(error), Err(fault)) => {
                error.is("55000", "does not fit an older change");
                assert!(
                    error.detail.contains(fault) && error.hint.contains("--skip-table"),
                    "{error:?}"
                );
            }
            (other, _) => panic!("{terms}: {other:?}"),
        }
    }
    // The remedy that the error names.
    rig.upstream.exec("ALTER PUBLICATION p3 SET TABLE keyed");
    rig.relay.exec(&rewind("s", "now"));
    assert_eq!(peek(&rig, "s", "p3").unwrap(), "BRIDC");
}

#[test]
fn going_back_waits_for_a_transaction_that_is_older_than_a_publication() {
    let rig = Rig::start(Pg::V18);
    rig.upstream.exec("CREATE TABLE t (id int)");
    create(&rig.relay, "s", "pgoutput");
    let mut open = rig.upstream.connect();
    open.exec("BEGIN; INSERT INTO t VALUES (1)");
    rig.upstream.exec("CREATE PUBLICATION p FOR TABLE t");
    let output = walrelay(&rig.relay, &["slots", "rewind", "s", "--to", "now"])
        .start()
        .wait();
    assert!(
        output.stderr.contains("older than publication \"p\""),
        "{}",
        output.stderr
    );

    let mut creator = rig.relay.connect();
    creator.send_query("SELECT walrelay_create_slot_at('new', 'pgoutput', 'oldest')");
    rig.relay.wait_value(&column("active", "new"), "t");
    open.exec("COMMIT");
    creator.reply().ok();
    assert_eq!(peek(&rig, "new", "p").unwrap(), "BRIC");
}

#[test]
fn a_replayed_transaction_counts_from_when_it_committed_here() {
    let mut rig = Rig::start(Pg::V18);
    rig.upstream
        .exec("CREATE TABLE t (id int); SELECT pg_replication_origin_create('far')");
    let pair = rig.pair("test_decoding");
    let mut replayer = rig.upstream.connect();
    replayer.exec("SELECT pg_replication_origin_session_setup('far')");
    let began = now(&rig.upstream);
    // The first has no time of its own.
    replayer.exec("INSERT INTO t VALUES (1)");
    replayer.exec(
        "SELECT pg_replication_origin_xact_setup('0/1', '2020-01-01'); INSERT INTO t VALUES (2)",
    );
    confirm_all(&rig.relay, &pair.slot);
    rig.relay.db("walrelay").exec("CHECKPOINT");
    rig.relay.kill();
    rig.relay.start();

    rig.relay
        .error(&rewind(&pair.slot, "2021-01-01"))
        .is("22023", "out of reach");
    rig.relay.exec(&rewind(&pair.slot, &began));
    pair.compare(r#""include-timestamp" '1'"#)
        .shows(&[":1", ":2", "2020-01-01"]);
    let count = format!(
        "SELECT count(*) FROM walrelay_read_history('{began}', NULL, 'json', 'on')
         WHERE (data::json->>'time')::timestamptz BETWEEN '{began}' AND now()"
    );
    assert_eq!(rig.reader("postgres").value(&count), "2");
}

#[test]
fn a_rewind_that_races_with_trimming_is_whole_or_refused() {
    let small = Walrelay::primary().set("wal_segment_size", "1MB");
    let server = small.set("changelog_keep_size", "1MB").start();
    create(&server, "s", "test_decoding");
    let content = noise(200_000);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut conn = server.connect();
            for n in 0..40 {
                conn.exec(&format!(
                    "SELECT pg_logical_emit_message(true, '{n}', {content})"
                ));
                conn.exec("CHECKPOINT");
            }
        });
        let mut conn = server.connect();
        let mut oldest = None;
        while !writer.is_finished() || oldest <= Some(0) {
            confirm_all(&server, "s");
            if let Some(error) = conn.query(&rewind("s", "oldest")).error {
                error.is("22023", "out of reach");
                continue;
            }
            conn.exec("CHECKPOINT");
            let lines =
                server.rows("SELECT data FROM pg_logical_slot_peek_changes('s', NULL, NULL)");
            let number = |line: &String| {
                line.split_once("prefix: ")?
                    .1
                    .split_once(',')?
                    .0
                    .parse()
                    .ok()
            };
            let numbers: Vec<u32> = lines.iter().filter_map(number).collect();
            assert!(
                numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]),
                "{numbers:?}"
            );
            oldest = numbers.first().copied();
            if writer.is_finished() {
                confirm_all(&server, "s");
                wait_until("the oldest changes have gone", || {
                    conn.exec("CHECKPOINT");
                    server.metrics().sum("walrelay_history_bytes") < 2e6
                });
            }
        }
    });
}

#[test]
fn history_yields_to_a_short_disk_and_a_rewound_slot_does_not() {
    let small = Walrelay::primary().set("wal_segment_size", "1MB");
    let server = Cramped::start(small.set("max_wal_size", "2MB"), 40);
    let first = create(&server, "s", "test_decoding");
    let times: Vec<_> = (0..8)
        .map(|_| (now(&server), server.exec(&emit(&noise(800_000)))).0)
        .collect();
    confirm_all(&server, "s");
    server.exec(&rewind("s", &times[6]));
    server.exec("CHECKPOINT");
    assert_eq!(
        status(&server)["changelogs"][0]["history_lsn"],
        first.to_string()
    );
    server.fill(0);
    wait_until("the oldest history has gone", || {
        status(&server)["changelogs"][0]["history_lsn"] != first.to_string()
    });
    server
        .error(&rewind("s", first))
        .is("22023", "out of reach");
    assert_eq!(pending(&server, "s").len(), 2);
    server.exec(&emit("'room'"));
}

#[test]
fn a_rewind_into_a_prepared_transaction_sends_its_commit_once() {
    let rig = Rig::with(
        Pg::V18.cluster().set("max_prepared_transactions", "2"),
        |relay| relay,
    );
    rig.upstream
        .exec("CREATE TABLE t (id int); CREATE PUBLICATION p FOR TABLE t");
    let began = create(&rig.relay, "s", "pgoutput");
    rig.upstream
        .exec("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'g'");
    let between = rig.upstream.flush_lsn();
    rig.upstream.exec("COMMIT PREPARED 'g'");
    confirm_all(&rig.relay, "s");
    let shape = |slot| {
        let mut conn = start(&rig.relay, slot, &format!("({PGOUTPUT})"));
        let messages = conn.read_logical(rig.upstream.flush_lsn());
        conn.end_stream().ok();
        String::from_iter(messages.iter().map(|message| char::from(message[0])))
    };
    // This turns two-phase decoding on, at a later position than the slot goes back to.
    assert_eq!(shape("s"), "");
    rig.relay.exec(&rewind("s", began));
    assert_eq!(shape("s"), "bRIPK");
    confirm_all(&rig.relay, "s");
    rig.relay.exec(&rewind("s", between));
    assert_eq!(shape("s"), "K");
    rig.relay.exec(&format!(
        "SELECT walrelay_create_slot_at('new', 'pgoutput', '{between}', false, true)"
    ));
    assert_eq!(shape("new"), "bRIPK");
}

#[test]
fn what_is_out_of_reach_is_refused_with_the_range() {
    let server = Walrelay::primary().start();
    let at =
        |when: &str| format!("SELECT walrelay_create_slot_at('past', 'test_decoding', '{when}')");
    server.error(&at("1h")).is("55000", "has no history");
    let first = create(&server, "s", "test_decoding");
    let early = now(&server);
    server.exec("SELECT pg_logical_emit_message(false, 'p', 'alone')");
    server.exec(&emit("'one'"));
    let between = now(&server);
    server.exec(&emit("'two'"));
    // The slot is behind that time already.
    assert_eq!(server.lsn(&rewind("s", &between)), first);
    confirm_all(&server, "s");
    let end = server.lsn(&column("confirmed_flush_lsn", "s"));

    for when in [&*Lsn(first.0 - 1).to_string(), "F/0", "1h", "2999-01-01"] {
        for sql in [rewind("s", when), at(when)] {
            let error = server.error(&sql);
            error.is("22023", "out of reach");
            assert_eq!(error.hint.contains("in the future"), when == "2999-01-01");
            assert!(
                error.detail.contains(&format!("from {first} to {end}")),
                "{error:?}"
            );
        }
    }
    server
        .error(&rewind("s", "15"))
        .is("22007", "not a position");
    server
        .error(&rewind("absent", "now"))
        .is("42704", "does not exist");
    server.exec("SELECT pg_create_physical_replication_slot('p', true)");
    server.error(&rewind("p", "now")).is("55000", "physical");
    let mut reader = start(&server, "s", "");
    server
        .error(&rewind("s", "oldest"))
        .is("55006", "is active");
    reader.end_stream().ok();
    assert_eq!(
        server.rows("SELECT slot_name FROM pg_replication_slots"),
        ["p", "s"]
    );
    assert_eq!(pending(&server, "s"), [""; 0]);

    server.exec(&rewind("s", &between));
    assert_eq!(pending(&server, "s"), ["two"]);
    server.exec(&rewind("s", &early));
    assert_eq!(pending(&server, "s"), ["alone", "one", "two"]);
    assert_eq!(
        status(&server)["changelogs"][0]["history_lsn"],
        first.to_string()
    );
    let text = walrelay(&server, &["status", "--wide"]).ok();
    assert!(
        text.contains(&format!("postgres from {first} (20")),
        "{text}"
    );
    let position = server.metrics().sum("walrelay_history_position_bytes");
    assert_eq!(position, first.0 as f64);

    let dropped = walrelay(&server, &["slots", "drop", "s"])
        .start()
        .wait()
        .stderr;
    assert!(dropped.contains("history"), "{dropped}");
    wait_until("the history goes with the last slot", || {
        server.error(&at("F/0")).message.contains("has no history")
    });
}

#[test]
fn history_is_kept_within_its_size_and_its_time() {
    let small = Walrelay::primary().set("wal_segment_size", "1MB");
    let mut server = small.set("changelog_keep_size", "3MB").start();
    let first = create(&server, "s", "test_decoding");
    let times: Vec<_> = (0..8)
        .map(|_| (now(&server), server.exec(&emit(&noise(800_000)))).0)
        .collect();
    confirm_all(&server, "s");
    let kept = |server: &Walrelay| {
        server.exec("CHECKPOINT");
        server.metrics().sum("walrelay_history_bytes") as u64 / 800_000
    };
    wait_eq(3, || kept(&server));
    server.kill();
    server.start();
    server
        .error(&rewind("s", first))
        .is("22023", "out of reach");
    server
        .error(&rewind("s", &times[4]))
        .is("22023", "out of reach");

    let set = |name: &str, value: &str| {
        server.exec(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        server.exec("SELECT pg_reload_conf()");
        server.wait_value(&format!("SHOW {name}"), value);
    };
    set("max_slot_changelog_size", "1MB");
    server
        .error(&rewind("s", "oldest"))
        .is("53400", "max_slot_changelog_size");
    set("max_slot_changelog_size", "-1");
    // Nothing committed between the last segment that went and this time.
    server.exec(&rewind("s", &times[5]));
    set("changelog_keep_time", "1s");
    wait_eq(0, || kept(&server));
    assert_eq!(pending(&server, "s").len(), 3);
    confirm_all(&server, "s");
    wait_until("the expired history is removed", || {
        kept(&server) == 0 && server.metrics().sum("walrelay_changelog_retained_bytes") < 1e5
    });
}
