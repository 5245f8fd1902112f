//! Definitions take effect at the right position, however the catalogs are changed or moved.

use super::*;

#[test]
fn ddl_mixed_with_dml_or_rolled_back() {
    compare(
        "VACUUM pg_class, pg_attribute
         BEGIN; CREATE TABLE t (a int); INSERT INTO t VALUES (1)
         ALTER TABLE t ADD b text; INSERT INTO t VALUES (2, 'two')
         SAVEPOINT s; ALTER TABLE t RENAME b TO wrong; INSERT INTO t VALUES (-1, ''); ROLLBACK TO s
         INSERT INTO t VALUES (3, 'three')
         SAVEPOINT r; ALTER TABLE t RENAME TO u; RELEASE r; INSERT INTO u VALUES (4); COMMIT
         BEGIN; ALTER TABLE u DROP b; INSERT INTO u VALUES (-2); ROLLBACK
         INSERT INTO u VALUES (5, 'five')
         CREATE SCHEMA \"Else where\"; ALTER TABLE u SET SCHEMA \"Else where\"; INSERT INTO \"Else where\".u VALUES (6)
         ALTER SCHEMA \"Else where\" RENAME TO s; INSERT INTO s.u VALUES (7)
         BEGIN; INSERT INTO s.u VALUES (8); DROP TABLE s.u; CREATE TABLE s.u (z bool); INSERT INTO s.u VALUES (true); COMMIT
         CREATE TABLE copied AS SELECT 9 AS nine
         CREATE MATERIALIZED VIEW m AS SELECT * FROM copied; CREATE UNIQUE INDEX ON m (nine)
         UPDATE copied SET nine = 10; REFRESH MATERIALIZED VIEW CONCURRENTLY m
         REFRESH MATERIALIZED VIEW m",
        &["a[integer]:3 b[text]:'three'", "\"Else where\".u: INSERT", "s.u: INSERT: z[boolean]", "public.m: INSERT"],
    );
}

#[test]
fn an_open_transaction_sees_only_committed_definitions() {
    compare(
        "CREATE TYPE mood AS ENUM ('old'); CREATE TABLE t (m mood); CREATE TABLE u (a int)
         BEGIN; INSERT INTO t VALUES ('old')
         2: BEGIN; ALTER TABLE u ADD b int DEFAULT 2; ALTER TYPE mood ADD VALUE 'new'; ALTER TYPE mood RENAME VALUE 'old' TO 'aged'
         INSERT INTO t VALUES ('old')
         2: COMMIT
         INSERT INTO u VALUES (1); COMMIT
         INSERT INTO t VALUES ('new'), ('aged')
         ALTER TYPE mood RENAME TO feeling; INSERT INTO t VALUES ('new')",
        &["m[mood]:'old'", "b[integer]:2", "'aged'", "m[feeling]"],
    );
}

#[test]
fn table_rewrites_and_tablespaces() {
    for pg in Pg::ALL {
        ensure_tablespace(&Rig::shared(pg).upstream);
    }
    compare(
        "CREATE TABLE t (k int PRIMARY KEY, v text) TABLESPACE other; INSERT INTO t VALUES (1, noise(200))
         BEGIN; INSERT INTO t VALUES (2); ALTER TABLE t ALTER k TYPE int8; INSERT INTO t VALUES (3, noise(300)); COMMIT
         VACUUM FULL t
         UPDATE t SET k = k + 10
         CLUSTER t USING t_pkey; INSERT INTO t VALUES (4, noise(250))
         ALTER TABLE t SET TABLESPACE pg_default; INSERT INTO t VALUES (5)
         BEGIN; ALTER TABLE t ADD r float8 DEFAULT random(); ROLLBACK
         ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (-1)
         ALTER TABLE t SET LOGGED; INSERT INTO t VALUES (6, noise(200))
         REINDEX TABLE CONCURRENTLY t
         DELETE FROM t",
        &["k[bigint]:3", "k[bigint]:5", "DELETE: k[bigint]:6"],
    );
}

#[test]
fn catalog_rewrites() {
    let mut script = "CREATE TYPE mood AS ENUM ('m'); CREATE TABLE t (m mood)\n".to_owned();
    for catalog in [
        "pg_class",
        "pg_attribute",
        "pg_type",
        "pg_enum",
        "pg_namespace",
        "pg_index",
    ] {
        script += &format!(
            "VACUUM FULL {catalog}
             ALTER TYPE mood ADD VALUE '{catalog}'; ALTER TABLE t ADD {catalog} int; CREATE SCHEMA after_{catalog}
             CREATE TABLE after_{catalog}.t AS SELECT '{catalog}'::mood; INSERT INTO t VALUES ('m')\n"
        );
    }
    script += "BEGIN; CLUSTER pg_class USING pg_class_oid_index; ALTER TABLE t RENAME TO wrong; ROLLBACK
        BEGIN; ALTER TABLE t RENAME TO u; CLUSTER pg_class USING pg_class_oid_index; ALTER TABLE u RENAME TO v; INSERT INTO v VALUES ('m'); COMMIT
        BEGIN; ALTER TABLE v RENAME m TO spanning
        2: VACUUM FULL pg_attribute
        INSERT INTO v VALUES ('m'); COMMIT
        INSERT INTO v VALUES ('pg_enum')";
    compare(
        &script,
        &[
            "after_pg_index.t: INSERT: mood[mood]:'pg_index'",
            "public.v: INSERT: spanning[mood]:'pg_enum'",
        ],
    );
}

#[test]
fn databases_are_created_moved_renamed_and_dropped() {
    for (pg, strategy) in [(Pg::V15, "file_copy"), (Pg::V18, "wal_log")] {
        let rig = Rig::shared(pg);
        ensure_tablespace(&rig.upstream);
        let bystander = rig.pair("test_decoding");
        rig.upstream
            .exec(&format!("CREATE DATABASE first STRATEGY {strategy}"));
        let mut pair = rig.pair_in("first", "test_decoding", false);
        rig.upstream
            .db("first")
            .exec("CREATE TABLE t (k int); INSERT INTO t VALUES (1)");
        // PostgreSQL cannot decode changes from before the move once it has happened.
        let (native, relay) = pair.consume("");
        native.shows(&["k[integer]:1"]).assert_same(&relay);
        play(
            &rig.upstream,
            "VACUUM FULL pg_database
             ALTER DATABASE first SET TABLESPACE other
             ALTER DATABASE first RENAME TO second
             CREATE TABLE t (here text); INSERT INTO t VALUES ('home')",
        );
        rig.upstream
            .db("second")
            .exec("ALTER TABLE t ADD v int; INSERT INTO t VALUES (2, 2)");
        let listed = format!(
            "SELECT database FROM pg_replication_slots WHERE slot_name = '{}'",
            pair.slot
        );
        rig.reader("postgres").wait_value(&listed, "second");
        (pair.native, pair.relay) = (pair.native.db("second"), pair.relay.db("second"));
        pair.compare("").shows(&["v[integer]:2"]);

        rig.upstream.exec("DROP DATABASE second");
        let mut reader = pair.relay.logical();
        reader.start_stream(&format!("START_REPLICATION SLOT {} LOGICAL 0/0", pair.slot));
        let mut events = std::iter::repeat_with(|| reader.event())
            .filter(|event| !matches!(event, Event::Keepalive { .. }));
        match events.find(|event| !matches!(event, Event::Data { .. })) {
            Some(Event::Error(error)) => error.is("55000", "database \"second\" was dropped"),
            other => panic!("the slot of a dropped database gave {other:?}"),
        }
        drop(reader);
        bystander.compare("").shows(&["'home'"]);
    }
}
