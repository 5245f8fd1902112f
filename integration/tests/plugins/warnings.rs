//! A warning that a plugin gives on PostgreSQL reaches the reader here too, at the same place.

use walrelay_integration::differential::{Pair, Rig};
use walrelay_integration::{Pg, wait_until};

use crate::reading;

/// Compares the warnings of a stream and of an SQL function, and returns the stream's.
#[track_caller]
fn compare(pair: &Pair, options: &str, arguments: &str) -> Vec<String> {
    let (native, relay) = pair.read(options, &[]);
    native.assert_same(&relay);
    assert_eq!(native.warnings, relay.warnings);
    let slot = &pair.slot;
    let peek = format!(
        "SELECT lsn FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, NULL, {arguments})"
    );
    let [theirs, ours] = [&pair.native, &pair.relay].map(|side| side.connect().query(&peek).ok());
    assert_eq!(theirs.notices, ours.notices);
    assert_eq!(ours.notices.len(), relay.warnings.len());
    let (native, relay) = pair.read(options, &[("client_min_messages", "error")]);
    assert!(native.warnings.is_empty() && relay.warnings.is_empty());
    ours.notices
        .into_iter()
        .map(|notice| notice.message)
        .collect()
}

#[test]
fn a_publication_that_did_not_exist_yet_is_reported_once_for_each_change_of_publications() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream
        .exec("CREATE TABLE t (id int); CREATE TABLE u (id int)");
    let pair = rig.pair("pgoutput").with_repeats();
    for statement in [
        "INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)",
        "INSERT INTO t VALUES (2)",
        "CREATE PUBLICATION early FOR TABLE t",
        "INSERT INTO t VALUES (3)",
        "CREATE PUBLICATION late FOR TABLE u",
        "INSERT INTO u VALUES (4)",
    ] {
        rig.upstream.exec(statement);
    }
    let arguments = "'proto_version', '1', 'publication_names', 'early,late'";
    let skipped = |name| format!("skipped loading publication \"{name}\"");
    assert_eq!(
        compare(&pair, &reading("early,late"), arguments),
        ["early", "late", "late"].map(skipped)
    );
}

#[test]
fn wal2json_reports_each_change_that_it_leaves_out() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec("CREATE TABLE keyless (id int)");
    let pair = rig.pair("wal2json");
    rig.upstream.exec(
        "INSERT INTO keyless VALUES (1), (2); UPDATE keyless SET id = 3; DELETE FROM keyless;
         INSERT INTO keyless VALUES (4)",
    );
    for (name, value) in [
        ("format-version", 1),
        ("format-version", 2),
        ("write-in-chunks", 1),
    ] {
        let warnings = compare(
            &pair,
            &format!("\"{name}\" '{value}'"),
            &format!("'{name}', '{value}'"),
        );
        assert_eq!(warnings.len(), 4, "{warnings:?}");
    }
}

#[test]
fn the_hint_of_a_stopped_slot_says_what_each_way_on_loses() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        "CREATE TYPE odd; CREATE FUNCTION odd_in(cstring) RETURNS odd LANGUAGE internal STRICT AS 'int4in';
         CREATE FUNCTION odd_out(odd) RETURNS cstring LANGUAGE internal STRICT AS 'gtsvectorout';
         CREATE TYPE odd (INPUT = odd_in, OUTPUT = odd_out, LIKE = int4);
         CREATE TABLE t (o odd, name text); CREATE PUBLICATION typed FOR TABLE t;
         CREATE PUBLICATION filtered FOR TABLE t (name) WHERE (length(name) > hash_aclitem('relay=r/relay'))",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("INSERT INTO t VALUES ('1', 'a')");
    for publication in ["typed", "filtered"] {
        let hint = pair.read_relay(&reading(publication)).error.unwrap().hint;
        assert!(hint.contains("helps later changes only"), "{hint}");
        assert!(hint.contains("loses that whole transaction"), "{hint}");
    }
}

#[test]
fn ddl_that_would_stop_a_slot_shows_in_the_log_and_a_metric_before_any_row() {
    let mut rig = Rig::start(Pg::V18);
    rig.upstream
        .exec("CREATE TYPE pair AS (a int); CREATE TABLE t (id int, p pair)");
    let _pair = rig.pair("pgoutput");
    let await_count = |rig: &Rig, count: usize| {
        let line = format!("walrelay_schema_obstacles{{database=\"postgres\"}} {count}\n");
        wait_until(&line, || rig.relay.http("/metrics").1.contains(&line));
    };
    await_count(&rig, 0);
    for (ddl, count) in [
        ("ALTER TABLE t ADD COLUMN odd gtsvector", 1),
        ("ALTER TYPE pair ADD ATTRIBUTE b gtsvector", 2),
        (
            "CREATE UNLOGGED TABLE u (v gtsvector); ALTER TABLE t DROP COLUMN odd",
            1,
        ),
        ("ALTER TABLE u SET LOGGED", 2),
        ("DROP TABLE u", 1),
    ] {
        rig.upstream.exec(ddl);
        await_count(&rig, count);
    }
    let log = rig.relay.log();
    for column in ["odd", "p", "v"] {
        assert_eq!(
            log.matches(&format!(r#"column \"{column}\" of table"#))
                .count(),
            1,
            "{log}"
        );
    }
    rig.relay.restart();
    await_count(&rig, 1);
}
