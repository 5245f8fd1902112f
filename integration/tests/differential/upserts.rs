//! `INSERT ... ON CONFLICT` with other records between a row's insert and its confirmation.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{NOISE, compare};

/// An index whose expression runs `body` for each row. It does so between those two records.
fn table_with(body: &str) -> String {
    format!(
        "CREATE TABLE t (id int PRIMARY KEY, a text); CREATE TABLE side (id int PRIMARY KEY, a text)
         CREATE FUNCTION act(n int) RETURNS void LANGUAGE plpgsql AS $$BEGIN {body} END$$
         CREATE FUNCTION keyed(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM act($1); RETURN $1; END'
         CREATE INDEX ON t (keyed(id))"
    )
}

const UPSERT: &str = "INSERT INTO t VALUES (1, noise(300)), (2, 'b') ON CONFLICT DO NOTHING";

#[test]
fn the_row_outlasts_whatever_comes_before_its_confirmation() {
    for body in [
        "INSERT INTO side VALUES (n, noise(300)); RAISE 'undo'; EXCEPTION WHEN others THEN NULL;",
        "INSERT INTO side VALUES (n) ON CONFLICT DO NOTHING; RAISE 'undo'; EXCEPTION WHEN others THEN NULL;",
        "PERFORM pg_logical_emit_message(true, 'between', n::text);",
        "PERFORM pg_logical_emit_message(false, 'between', n::text);",
        "CREATE TEMPORARY TABLE IF NOT EXISTS scratch (id int); INSERT INTO scratch VALUES (n);",
    ] {
        let script = format!("{}\n{UPSERT}", table_with(body));
        compare(
            &script,
            &["t: INSERT: id[integer]:1", "t: INSERT: id[integer]:2"],
        );
    }
}

#[test]
fn a_row_whose_upsert_failed_is_not_sent() {
    let script = format!(
        "{}
         BEGIN
         SAVEPOINT s
         !{UPSERT}
         ROLLBACK TO s
         INSERT INTO t VALUES (3, 'c') ON CONFLICT DO NOTHING
         COMMIT",
        table_with("IF n = 2 THEN RAISE 'no'; END IF;")
    );
    compare(&script, &["t: INSERT: id[integer]:3"]);
}

/// PostgreSQL itself fails on this, with "invalid ordering of speculative insertion changes".
#[test]
fn rows_that_are_written_in_between_are_sent_too() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(NOISE);
    let body = "INSERT INTO side VALUES (n, noise(300)) ON CONFLICT DO NOTHING; UPDATE side SET a = 'u' WHERE id = n;";
    crate::play(&rig.upstream, &table_with(body));
    let pair = rig.pair("test_decoding");
    rig.upstream.exec(UPSERT);
    let text = pair.read_relay("").text();
    let changes: Vec<_> = (text
        .lines()
        .filter_map(|line| line.strip_prefix("table public.")))
    .map(|line| {
        line.split(" a[")
            .next()
            .unwrap()
            .replace(" id[integer]:", " ")
    })
    .collect();
    let each =
        |n| ["side: INSERT:", "side: UPDATE:", "t: INSERT:"].map(|change| format!("{change} {n}"));
    assert_eq!(changes, [each(1), each(2)].concat());
    assert!(!text.contains("unchanged-toast"), "{text:.1000}");
}

#[test]
fn a_message_alone_is_an_empty_transaction_before_17() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec("CREATE TABLE t (id int)");
        let pair = rig.pair("test_decoding");
        let message = "SELECT pg_logical_emit_message(true, 'p', 'm')";
        rig.upstream.exec(message);
        rig.upstream
            .exec(&format!("{message}; INSERT INTO t VALUES (1); {message}"));
        let sent = pair.compare("\"skip-empty-xacts\" '1'").sent;
        assert_eq!(sent.len(), if pg >= Pg::V17 { 8 } else { 6 });
    }
}
