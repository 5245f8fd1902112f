//! Values whose stored form depends on where they came from.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{BINARY, TEXT};

#[test]
fn compressed_and_short_values_inside_others_are_unpacked() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        // Only Debian's build has lz4.
        let method = if pg == Pg::V15 { "lz4" } else { "pglz" };
        rig.upstream.exec(&format!(
            "CREATE TABLE source (flag bool, short text, pglz text, lz4 text COMPRESSION {method}, n numeric);
             INSERT INTO source VALUES (true, 'ab', repeat('pglz ', 900), repeat('lz4 ', 900), 1.5);
             CREATE TYPE span AS RANGE (subtype = text, collation = \"C\");
             CREATE TABLE t (whole source, wholes source[], list text[], span span, spans span_multirange);
             CREATE PUBLICATION everything FOR ALL TABLES",
        ));
        let pair = rig.pair("pgoutput");
        rig.upstream.exec(
            "INSERT INTO t SELECT s, ARRAY[s, s], ARRAY[short, pglz], span(short, lz4),
                span_multirange(span('a', short), span(lz4, pglz)) FROM source s",
        );
        pair.compare(TEXT)
            .shows(&["(t,ab,\"pglz pglz", "\",\"lz4 lz4"]);
        pair.compare(BINARY);
    }
}

#[test]
fn a_composite_outlives_changes_to_its_type() {
    for pg in [Pg::V15, Pg::V18] {
        let rig = Rig::shared(pg);
        rig.upstream.exec(
            "CREATE TYPE part AS (a text, b int8, c int2); CREATE TYPE nothing AS ();
             CREATE TABLE t (id int, part part, nothing nothing); ALTER TABLE t REPLICA IDENTITY FULL;
             INSERT INTO t VALUES (1, ('x', 2, 3), '()'); CREATE PUBLICATION everything FOR ALL TABLES",
        );
        let pair = rig.pair("pgoutput");
        rig.upstream
            .exec("ALTER TYPE part DROP ATTRIBUTE b, ADD ATTRIBUTE d date");
        rig.upstream
            .exec("UPDATE t SET id = 2; INSERT INTO t VALUES (3, ('y', 4, '2000-01-01'))");
        pair.compare(TEXT).shows(&["(x,3,)", "(y,4,2000-01-01)"]);
        pair.compare(BINARY);
    }
}
