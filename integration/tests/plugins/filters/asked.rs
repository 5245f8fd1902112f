//! Filters that the upstream evaluates: what happens around the question.

use walrelay_integration::differential::{Pair, ROLE, Rig};
use walrelay_integration::*;

use super::asked_rows;
use crate::{reading, shape};

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL;
    CREATE PUBLICATION p FOR TABLE t WHERE (v ~ '^a')";

fn changes(function: &str, slot: &str, limit: &str) -> String {
    format!(
        "SELECT lsn, data FROM pg_logical_slot_{function}_binary_changes('{slot}', NULL, {limit},
             'proto_version', '1', 'publication_names', 'p')"
    )
}

fn start(side: &Endpoint, slot: &str, options: &str) -> Conn {
    let mut conn = side.logical();
    conn.start_stream(&format!(
        "START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})"
    ));
    conn
}

/// The first letters of the messages up to one that starts with `last`.
fn read_until(stream: &mut Conn, last: char) -> String {
    let mut letters = String::new();
    while !letters.ends_with(last) {
        letters.push(stream.next_data().1[0].into());
    }
    letters
}

#[test]
fn a_filter_counts_as_it_was_at_the_change() {
    let rig = Rig::shared(Pg::V16);
    rig.upstream.exec(TABLE);
    let pair = rig.pair("pgoutput");
    for step in [
        "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, NULL)",
        "UPDATE t SET v = CASE id WHEN 1 THEN 'b' ELSE 'ab' END",
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME TO u; UPDATE u SET w = w || 'c'",
        "ALTER PUBLICATION p SET TABLE u WHERE (w ~ '^b'); DELETE FROM u",
        "ALTER PUBLICATION p DROP TABLE u; ALTER TABLE u ALTER w TYPE numeric USING 1;
         ALTER PUBLICATION p ADD TABLE u WHERE (w % 2 = 1); INSERT INTO u VALUES (1, 1), (2, 2)",
        "ALTER TABLE u DROP w CASCADE; INSERT INTO u VALUES (3)",
        "DROP TABLE u; DROP PUBLICATION p",
    ] {
        rig.upstream.exec(step);
    }
    let sent = shape(&pair.compare(&reading("p"))).replace('R', "");
    assert_eq!(sent, "BICBDIICBUUCBDCBIC");
}

#[test]
fn an_error_comes_at_its_row_and_only_for_a_row_that_gets_that_far() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE t (n numeric); CREATE PUBLICATION p FOR TABLE t WHERE (6 / n > 1);
         CREATE PUBLICATION zero FOR TABLE t WHERE (n % 7 = 0);
         CREATE PUBLICATION guarded FOR TABLE t WHERE (n <> 0 AND 6 / n > 1)",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("INSERT INTO t VALUES (1), (9)");
    rig.upstream
        .exec("INSERT INTO t VALUES (2), (8), (3), (0), (4)");
    let (native, relay) = pair.read(&reading("p"), &[]);
    native.assert_same(&relay);
    assert_eq!(shape(&relay), "BRICBII");
    relay
        .error
        .expect("it divides by zero")
        .is("22012", "division by zero");
    for publications in ["zero, p", "guarded, zero"] {
        pair.compare(&reading(publications));
    }
    let peek = changes("peek", &pair.slot, "NULL");
    assert_eq!(pair.relay.error(&peek).code, "22012");
    // These calls end before the row.
    for function in ["peek", "get"] {
        let first = changes(function, &pair.slot, "1");
        assert_eq!(pair.relay.rows(&first), pair.native.rows(&first));
    }
}

#[test]
fn rows_are_asked_for_in_batches_and_once() {
    let rig = Rig::shared(Pg::V17);
    rig.upstream.exec(TABLE);
    let pairs: [Pair; 3] = std::array::from_fn(|_| rig.pair("pgoutput"));
    let queries = || {
        rig.relay
            .metrics()
            .sum("walrelay_upstream_filter_queries_total")
    };
    let before = (asked_rows(&rig), queries());
    // Values that compress well make more to ask than one batch holds.
    rig.upstream.exec(
        "INSERT INTO t SELECT i, md5((i % 3000)::text) FROM generate_series(1, 6000) i;
         INSERT INTO t SELECT -i, repeat(md5(i::text), 10000) FROM generate_series(1, 30) i",
    );
    std::thread::scope(|scope| {
        for pair in &pairs {
            scope.spawn(|| pair.compare(&reading("p")));
        }
    });
    let get = changes("get", &pairs[0].slot, "NULL");
    assert!(pairs[0].relay.rows(&get) == pairs[0].native.rows(&get));
    assert_eq!(asked_rows(&rig) - before.0, 3030);
    assert!(queries() - before.1 <= 30.0);
}

#[test]
fn streamed_and_prepared_transactions_are_filtered() {
    let cluster = Pg::V18.cluster().set("max_prepared_transactions", "2");
    let rig = Rig::with(cluster, |relay| {
        relay.set("logical_decoding_work_mem", "64kB")
    });
    rig.upstream
        .exec("CREATE TABLE t (n numeric); CREATE PUBLICATION p FOR TABLE t WHERE (1000 % n = 0)");
    let pair = rig.pair_in("postgres", "pgoutput", true);
    let options = "proto_version '3', publication_names 'p'";
    let mut stream = start(
        &pair.relay,
        &pair.slot,
        &format!("{options}, streaming 'on'"),
    );
    let mut writer = rig.upstream.connect();
    writer.exec("BEGIN; INSERT INTO t SELECT generate_series(1, 5000)");
    rig.upstream
        .exec("SELECT pg_logical_emit_message(true, 'flush', '')");
    let mut letters = read_until(&mut stream, 'E');
    // A row that fails the filter with an error does no harm if it is rolled back.
    writer.exec("SAVEPOINT s; INSERT INTO t SELECT generate_series(0, -5000, -1)");
    rig.upstream
        .exec("SELECT pg_logical_emit_message(true, 'flush', '')");
    writer.exec("ROLLBACK TO s; INSERT INTO t VALUES (0.5), (0.3); PREPARE TRANSACTION 'x'");
    writer.exec("COMMIT PREPARED 'x'");
    letters += &read_until(&mut stream, 'K');
    assert!(
        letters.starts_with("SRI") && letters.ends_with("pK"),
        "{letters}"
    );
    assert_eq!(letters.matches('I').count(), 17);
    stream.end_stream().ok();
    assert_eq!(
        shape(&pair.compare(options)),
        format!("bR{}PK", "I".repeat(17))
    );
}

#[test]
fn the_databases_encoding_and_collation_count() {
    let rig = Rig::start(Pg::V18);
    for (name, kind) in [
        ("latin", "ENCODING LATIN1"),
        ("ascii", "ENCODING SQL_ASCII"),
        ("japanese", "ENCODING EUC_JP"),
        ("libc", "LOCALE 'C.utf8'"),
        ("icu", "LOCALE_PROVIDER icu ICU_LOCALE 'tr'"),
        (
            "builtin",
            "LOCALE_PROVIDER builtin BUILTIN_LOCALE 'C.UTF-8'",
        ),
    ] {
        rig.upstream
            .exec(&format!("CREATE DATABASE {name} TEMPLATE template0 {kind}"));
        let mut conn = rig
            .upstream
            .db(name)
            .connect_with(&[("client_encoding", "UTF8")]);
        conn.exec("CREATE TABLE t (v text, c text COLLATE \"C\", xmlé int)");
        let mut filters = vec![
            "lower(v) IN ('é', 'i')",
            "v < 'a' OR v ILIKE 'é'",
            "v ~ '^é$' OR length(v) = 2",
            "lower(c) = lower(v) AND md5(v) > ''",
            "upper(v COLLATE pg_c_utf8) <> upper(c)",
            "xmlforest(xmlé, v AS é)::text LIKE '<\\_x0078\\_mlé>1%<é>é%'",
        ];
        // That collation is for UTF8, and XML names need a conversion to it.
        filters.truncate(if kind.starts_with("ENCODING") { 4 } else { 6 });
        for (n, filter) in filters.iter().enumerate() {
            conn.exec(&format!(
                "CREATE PUBLICATION p{n} FOR TABLE t WHERE ({filter})"
            ));
        }
        conn.exec(
            "CREATE PUBLICATION failing FOR TABLE t WHERE (v <> 'é' OR int4in(textout(v)) > 0)",
        );
        let pair = rig.pair_in(name, "pgoutput", false);
        conn.exec("INSERT INTO t SELECT v, v, 1 FROM unnest('{a,B,I,é,É,ab}'::text[]) v");
        for (n, filter) in filters.iter().enumerate() {
            println!("{name}: {filter}");
            assert!(!pair.compare(&reading(&format!("p{n}"))).sent.is_empty());
        }
        if name == "latin" {
            let (_, relay) = pair.read(&reading("failing"), &[("client_encoding", "UTF8")]);
            relay.error.expect("it is no number").is("22P02", "\"é\"");
        }
    }
}

#[test]
fn a_standby_answers() {
    let mut rig = Rig::start(Pg::V15);
    rig.upstream.exec(TABLE);
    let reader = rig.reader("postgres");
    reader.exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    rig.upstream
        .exec("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'ab')");
    catch_up(&reader, &rig.upstream);
    rig.upstream.write_file("standby.signal", "");
    rig.upstream.restart();
    assert_eq!(rig.upstream.value("SELECT pg_is_in_recovery()"), "t");
    assert_eq!(
        read_until(&mut start(&reader, "s", &reading("p")), 'C'),
        "BRIIC"
    );
    assert_eq!(asked_rows(&rig), 3);
}

#[test]
fn a_slot_waits_for_the_upstream_and_says_why() {
    let mut rig = Rig::with(Pg::V18.cluster(), |relay| {
        (relay.set("upstream_wait_timeout", "200ms")).set("wal_sender_timeout", "4s")
    });
    rig.upstream.exec(&format!(
        "{TABLE}; CREATE PUBLICATION local FOR TABLE t WHERE (id > 1)"
    ));
    let reader = rig.reader("postgres");
    reader.exec("SELECT pg_create_logical_replication_slot(s, 'pgoutput') FROM unnest('{asks,polls,other}'::text[]) s");
    rig.upstream.exec("INSERT INTO t VALUES (1, 'a'), (2, 'b')");
    let end = catch_up(&reader, &rig.upstream);
    rig.upstream.stop();

    let mut stream = start(&reader, "asks", &reading("p"));
    let waiting = |relay: &Walrelay| {
        relay
            .metrics()
            .get("walrelay_slot_waiting", &[("slot", "asks")])
    };
    // The relay asks for replies, and its position stays before the transaction.
    wait_until("the slot waits", || match stream.event() {
        Event::Keepalive {
            end: position,
            reply_requested,
        } => {
            assert!(position < end);
            stream.acknowledge(Lsn(0));
            reply_requested && waiting(&rig.relay) == Some(1.0)
        }
        other => panic!("{other:?}"),
    });
    let reason = "a row filter needs the upstream: ";
    let mut status = Walrelay::command();
    status
        .args(["status", "--wide"])
        .env("PGPORT", reader.port.to_string());
    let status = status.env("PGUSER", ROLE).ok();
    assert!(
        status.contains(&format!("asks is waiting: {reason}")),
        "{status}"
    );
    assert!(rig.relay.log().contains(reason));
    stream.acknowledge(Lsn(0));
    assert_eq!(
        read_until(&mut start(&reader, "other", &reading("local")), 'C'),
        "BRIC"
    );
    stream.acknowledge(Lsn(0));
    let error = reader.error(&changes("get", "polls", "NULL"));
    assert!(error.message.starts_with(reason), "{error:?}");

    std::thread::scope(|scope| {
        scope.spawn(|| rig.upstream.start());
        assert_eq!(read_until(&mut stream, 'C'), "BRIC");
    });
    assert_eq!(waiting(&rig.relay), Some(0.0));
    assert_eq!(reader.rows(&changes("get", "polls", "NULL")).len(), 4);
}
