//! A type that walrelay cannot print stops a slot only at a value that would be sent.

use walrelay_integration::differential::Rig;
use walrelay_integration::{OPAQUE_TYPE, Pg, noise};

use crate::{BINARY, TEXT};

#[test]
fn values_that_need_no_printer_pass_and_the_first_other_stops_before_its_transaction() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec(OPAQUE_TYPE);
    rig.upstream.exec(&format!(
        "CREATE TYPE holder AS (n int, o opaque); CREATE DOMAIN wrapped AS opaque[]; CREATE TABLE other (s text);
         CREATE TYPE span AS RANGE (SUBTYPE = holder);
         CREATE TABLE t (id int PRIMARY KEY, one opaque, many opaque[], held holder, wrapped wrapped, span span);
         INSERT INTO t VALUES (0, {}); CREATE PUBLICATION everything FOR ALL TABLES",
        noise(9000)
    ));
    let pairs = ["pgoutput", "test_decoding", "wal2json"].map(|plugin| rig.pair(plugin));
    let readers = [
        (&pairs[0], TEXT),
        (&pairs[0], BINARY),
        (&pairs[1], ""),
        (&pairs[2], "\"format-version\" '1'"),
        (&pairs[2], "\"format-version\" '2'"),
    ];
    // Enough for the transaction to be kept in a file, and sent in several chunks.
    let bulk = "INSERT INTO other SELECT repeat(md5(n::text), 30) FROM generate_series(1, 600) n";
    rig.upstream.exec(&format!(
        "BEGIN; {bulk}; INSERT INTO t VALUES (1, NULL, '{{}}', '(1,)', '{{NULL,NULL}}', 'empty');
         INSERT INTO t VALUES (2);
         UPDATE t SET id = id + 10; DELETE FROM t;
         SAVEPOINT s; INSERT INTO t VALUES (3, 'undone'); ROLLBACK TO s; COMMIT"
    ));
    let before = readers.map(|(pair, options)| pair.compare(options));
    before[2].shows(&["one[opaque]:unchanged-toast-datum", "'{NULL,NULL}'"]);

    rig.upstream.exec(&format!(
        "{bulk}; INSERT INTO t VALUES (4, NULL, '{{NULL,a}}')"
    ));
    for ((pair, options), before) in readers.into_iter().zip(before) {
        let stopped = pair.read_relay(options);
        assert_eq!(stopped.sent.len(), before.sent.len());
        let error = stopped.error.expect("a stop");
        error.is("0A000", "column \"many\" of table \"public.t\"");
        assert!(error.detail.contains("stored format is not known"));
    }
}

#[test]
fn a_row_that_is_filtered_out_passes_and_an_old_row_counts() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(OPAQUE_TYPE);
    rig.upstream.exec(
        "CREATE TABLE t (id int, o opaque) PARTITION BY LIST (id);
         CREATE TABLE leaf (o opaque, id int); ALTER TABLE t ATTACH PARTITION leaf DEFAULT;
         ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE leaf REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'old');
         CREATE PUBLICATION everything FOR TABLE t WHERE (id > 0) WITH (publish_via_partition_root)",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream
        .exec("INSERT INTO t VALUES (0, 'a'), (2, NULL)");
    let before = pair.compare(TEXT).sent.len();
    assert!(before > 0);
    rig.upstream.exec("UPDATE t SET o = NULL");
    let stopped = pair.read_relay(TEXT);
    assert_eq!(stopped.sent.len(), before);
    (stopped.error.expect("a stop")).is("0A000", "column \"o\" of table \"public.t\"");
}
