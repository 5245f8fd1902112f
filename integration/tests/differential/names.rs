//! Values that name catalog objects print exactly, without a copy of the catalogs for each.

use super::*;

#[test]
fn ddl_between_rows_with_a_regclass_takes_little_change_log() {
    let rig = Rig::start(Pg::V18);
    rig.upstream
        .exec("CREATE TABLE audit (t regclass, ts regclass[])");
    let pair = rig.pair("test_decoding");
    rig.upstream.exec(
        "DO $$ BEGIN FOR n IN 1..300 LOOP
             EXECUTE format('CREATE TABLE p%s (i int)', n);
             INSERT INTO audit VALUES ('p' || n, ARRAY['audit', 'p' || n]::regclass[]);
         END LOOP; END $$",
    );
    pair.compare("")
        .shows(&["'p300' ts[regclass[]]:'{audit,p300}'"]);
    // One list of every relation takes over 20 kB, and there would be 300.
    let written = rig
        .relay
        .metrics()
        .sum("walrelay_changelog_written_bytes_total");
    assert!((1.0..1e6).contains(&written), "{written}");
}

#[test]
fn names_are_found_wherever_a_row_holds_them() {
    compare(
        "CREATE SCHEMA s; CREATE TABLE s.pg_class (); CREATE TABLE pg_type (); CREATE TYPE s.mood AS ENUM ()
         CREATE FUNCTION s.f(s.mood[]) RETURNS int LANGUAGE sql AS 'SELECT 1'
         CREATE DOMAIN rel AS regclass; CREATE TYPE both_of AS (r rel, t regtype[])
         CREATE TABLE t (k int, b both_of, p regprocedure, f regproc, a aclitem, many regclass[])
         ALTER TABLE t REPLICA IDENTITY FULL, ALTER many SET STORAGE EXTERNAL
         INSERT INTO t VALUES (1, ('public.pg_type', '{s.mood[],int4}'), 's.f(s.mood[])', 'abs(int)'::regprocedure, 'pg_monitor=r/pg_signal_backend')
         ALTER TABLE t ADD late regclass DEFAULT 's.pg_class'
         UPDATE t SET many = array_fill('pg_proc'::regclass, '{3000}'), late = 'pg_am'
         UPDATE t SET k = 2
         INSERT INTO t (late) SELECT oid FROM pg_class
         TRUNCATE t",
        &["public.pg_type", "s.f(s.mood[])", "pg_catalog.abs", "s.pg_class", "{pg_proc,"],
    );
}
