//! Each kind of change, of transaction and of stored value.

use super::*;

#[test]
fn every_replica_identity() {
    let mut script = String::new();
    for (table, definition) in [
        ("keyless", "(k int, v text)"),
        ("keyed", "(k int, v text, PRIMARY KEY (k) INCLUDE (v))"),
        ("deferred", "(k int PRIMARY KEY DEFERRABLE, v text)"),
        (
            "whole",
            "(k int, v text); ALTER TABLE whole REPLICA IDENTITY FULL",
        ),
        (
            "none",
            "(k int PRIMARY KEY, v text); ALTER TABLE \"none\" REPLICA IDENTITY NOTHING",
        ),
        (
            "by_index",
            "(k int PRIMARY KEY, v text NOT NULL UNIQUE); ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_v_key",
        ),
    ] {
        script += &format!(
            "CREATE TABLE \"{table}\" {definition}
             INSERT INTO \"{table}\" VALUES (1, 'a'), (2, 'b')
             UPDATE \"{table}\" SET v = 'c' WHERE k = 1
             UPDATE \"{table}\" SET k = 3 WHERE k = 2
             DELETE FROM \"{table}\"\n"
        );
    }
    compare(
        &script,
        &[
            "old-key: v[text]:'a'",
            "old-key: k[integer]:2 new",
            "(no-tuple-data)",
        ],
    );
}

#[test]
fn copy_upsert_merge_and_truncate() {
    compare(
        "CREATE TABLE t (k int PRIMARY KEY, n serial, v text DEFAULT 'odd')
         COPY t (k) FROM PROGRAM 'seq 1500'
         DELETE FROM t WHERE k % 3 = 0
         VACUUM t
         COPY t (k) FROM PROGRAM 'seq 3 3 900'
         INSERT INTO t (k) VALUES (1), (5000) ON CONFLICT DO NOTHING
         INSERT INTO t (k, v) VALUES (2, ''), (5001, noise(300)) ON CONFLICT (k) DO UPDATE SET v = 'again'
         MERGE INTO t USING (VALUES (4), (5002)) s (k) ON t.k = s.k WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (s.k)
         SELECT FROM t WHERE k < 9 FOR UPDATE
         CREATE TABLE child (k int REFERENCES t); CREATE UNLOGGED TABLE unlogged (k int); CREATE TEMP TABLE temporary (k int)
         INSERT INTO unlogged VALUES (1); INSERT INTO temporary VALUES (1)
         TRUNCATE t RESTART IDENTITY CASCADE
         TRUNCATE unlogged, child, temporary
         TRUNCATE unlogged
         DISCARD TEMP -- or the session's end would commit while the slots are being read
         BEGIN; TRUNCATE child, t; COPY t (k) FROM PROGRAM 'seq 3' (FREEZE); TRUNCATE child, t; COMMIT
         CREATE TABLE lookup (k int PRIMARY KEY) WITH (user_catalog_table); INSERT INTO lookup VALUES (1); DELETE FROM lookup
         CREATE TABLE empty (); INSERT INTO empty DEFAULT VALUES",
        &["k[integer]:1500", "'again'", "TRUNCATE: restart_seqs cascade", "public.empty: INSERT:"],
    );
}

/// The index expression holds the first session between its heap insert and its index insert.
#[test]
fn a_speculative_insert_that_loses_is_not_sent() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(NOISE);
        rig.upstream.exec(
            "CREATE FUNCTION gate(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                IF current_setting('application_name') = 'loser' THEN PERFORM pg_advisory_xact_lock(1); END IF;
                RETURN $1;
             END $$;
             CREATE TABLE t (k int, v text); CREATE INDEX ON t (gate(k)); CREATE UNIQUE INDEX ON t (k)",
        );
        let pair = rig.pair("test_decoding");
        let mut winner = rig.upstream.connect();
        let mut loser = rig.upstream.connect_with(&[("application_name", "loser")]);
        winner.exec("SELECT pg_advisory_lock(1)");
        loser.send_query(
            "INSERT INTO t VALUES (1, noise(300)) ON CONFLICT (k) DO UPDATE SET v = 'second'",
        );
        rig.upstream
            .wait_value("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
        winner.exec("INSERT INTO t VALUES (1, 'first')");
        winner.exec("SELECT pg_advisory_unlock(1)");
        loser.reply().ok();
        let text = pair
            .compare("")
            .shows(&["UPDATE: k[integer]:1 v[text]:'second'"])
            .text();
        assert_eq!(text.matches("INSERT").count(), 1, "{text}");
    }
}

#[test]
fn subtransactions_and_messages() {
    compare(
        "CREATE TABLE t (k int)
         BEGIN; SAVEPOINT a; SAVEPOINT b; INSERT INTO t VALUES (1); RELEASE b
         2: BEGIN; INSERT INTO t VALUES (2); SELECT pg_logical_emit_message(false, 'now', 'ahead')
         SAVEPOINT c; INSERT INTO t VALUES (-1); SELECT pg_logical_emit_message(true, 'p', 'lost'); ROLLBACK TO c
         INSERT INTO t VALUES (3); SELECT pg_logical_emit_message(true, 'p', 'kept'); COMMIT
         2: COMMIT
         BEGIN; INSERT INTO t VALUES (-2); SELECT pg_logical_emit_message(false, 'now', 'survives'); ROLLBACK
         BEGIN; SAVEPOINT a; INSERT INTO t VALUES (-3); ROLLBACK TO a; COMMIT
         DO $$ BEGIN FOR k IN 10..200 LOOP BEGIN INSERT INTO t VALUES (k); PERFORM 1 / (k % 4); EXCEPTION WHEN OTHERS THEN END; END LOOP; END $$
         CREATE TABLE hollow (k int)
         VACUUM hollow
         BEGIN; INSERT INTO hollow VALUES (1); ROLLBACK
         VACUUM hollow
         SELECT pg_current_xact_id()",
        &["content:ahead", "content:kept", "content:survives", "k[integer]:199"],
    );
}

#[test]
fn replication_origins() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let pair = rig.pair("test_decoding");
        play(
            &rig.upstream,
            "CREATE TABLE t (k int); SELECT pg_replication_origin_create('far')
             SELECT pg_replication_origin_session_setup('far')
             BEGIN; SELECT pg_replication_origin_xact_setup('0/ABCDEF', '2013-01-01'); INSERT INTO t VALUES (1); COMMIT
             SELECT pg_logical_emit_message(false, 'p', 'foreign')
             SELECT pg_replication_origin_session_reset()
             INSERT INTO t VALUES (2); SELECT pg_replication_origin_drop('far')",
        );
        pair.compare("\"include-timestamp\" '1'")
            .shows(&["2013-01-01", "foreign"]);
        let local = pair
            .compare("\"only-local\" '1'")
            .shows(&["k[integer]:2"])
            .text();
        assert!(!local.contains("k[integer]:1"), "{local}");
    }
}

#[test]
fn long_names_of_origins() {
    // Compressed in its row, in the TOAST table, and compressed there.
    let names = [
        "repeat('ab', 3000)",
        "noise(70)",
        "noise(66) || repeat('ab', 3000)",
    ];
    for pg in [Pg::V15, Pg::V17] {
        let mut rig = Rig::start(pg);
        rig.upstream.exec(NOISE);
        rig.upstream
            .exec("CREATE TABLE t (k int); CREATE PUBLICATION p FOR TABLE t");
        let for_each = |upstream: &Endpoint, batch: &str, sql: &str| {
            for name in names {
                play(
                    upstream,
                    &sql.replace("NAME", &format!("'{batch}' || {name}")),
                );
            }
        };
        let create = "SELECT pg_replication_origin_create(NAME)";
        for_each(&rig.upstream, "seeded", create);
        rig.upstream.exec("CHECKPOINT");
        for_each(&rig.upstream, "replayed", create);
        let pair = rig.pair("pgoutput");
        for_each(&rig.upstream, "followed", create);
        rig.upstream.exec("VACUUM FULL pg_replication_origin");
        for_each(&rig.upstream, "moved", create);
        catch_up(&rig.relay, &rig.upstream);
        rig.relay.restart();
        for batch in ["seeded", "replayed", "followed", "moved"] {
            let write = "SELECT pg_replication_origin_session_setup(NAME)
                INSERT INTO t VALUES (1)
                SELECT pg_replication_origin_session_reset(), pg_replication_origin_drop(NAME)";
            for_each(&rig.upstream, batch, write);
        }
        pair.compare("proto_version '1', publication_names 'p'")
            .shows(&[
                "seededc4ca",
                "replayedc4ca",
                "followedabab",
                "followedc4ca",
                "movedc4ca",
            ]);
    }
}

#[test]
fn prepared_transactions_with_and_without_two_phase() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let [plain, mut two_phase] =
            [false, true].map(|on| rig.pair_in("postgres", "test_decoding", on));
        play(
            &rig.upstream,
            "CREATE TABLE t (k int); CREATE TABLE u (k int)
             BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; ALTER TABLE t ADD v text; INSERT INTO t VALUES (2, 'b'); PREPARE TRANSACTION 'it''s'
             INSERT INTO u VALUES (3)
             COMMIT PREPARED 'it''s'
             BEGIN; INSERT INTO u VALUES (-1); PREPARE TRANSACTION 'undone'",
        );
        // PostgreSQL may cut a prepared transaction short if it has been rolled back by now.
        two_phase
            .compare("")
            .shows(&["PREPARE TRANSACTION 'undone'"]);
        play(
            &rig.upstream,
            "BEGIN; PREPARE TRANSACTION 'empty'
             COMMIT PREPARED 'empty'
             BEGIN; PREPARE TRANSACTION 'void'
             ROLLBACK PREPARED 'void'
             BEGIN; ALTER TABLE t DROP v; PREPARE TRANSACTION 'ddl'
             COMMIT PREPARED 'ddl'
             INSERT INTO t VALUES (4)",
        );
        let (native, relay) = two_phase.consume("");
        native.assert_same(&relay);
        rig.upstream.exec("ROLLBACK PREPARED 'undone'");
        two_phase.compare("").shows(&["ROLLBACK PREPARED 'undone'"]);
        plain.compare("").shows(&["v[text]:'b'"]);
    }
}

#[test]
fn partitions_and_inheritance() {
    compare(
        "CREATE TABLE p (k int PRIMARY KEY, v text) PARTITION BY RANGE (k)
         CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)
         CREATE TABLE high (gone int, v text, k int PRIMARY KEY); ALTER TABLE high DROP gone
         ALTER TABLE p ATTACH PARTITION high FOR VALUES FROM (10) TO (99)
         INSERT INTO p VALUES (1, 'a'), (11, 'b')
         COPY p (k) FROM PROGRAM 'seq 8 10'
         UPDATE p SET k = 20 WHERE k = 1
         TRUNCATE p
         ALTER TABLE p DETACH PARTITION high CONCURRENTLY
         CREATE TABLE heir (extra int) INHERITS (high); INSERT INTO heir VALUES ('c', 15, 6); UPDATE high SET v = 'd'",
        &["public.low: DELETE", "public.high: INSERT: v[text]:'a'", "public.p, public.low", "heir: UPDATE"],
    );
}

#[test]
fn dropped_generated_and_fast_default_columns() {
    compare(
        "CREATE TABLE t (a int2, b text, c int8, d bool); ALTER TABLE t REPLICA IDENTITY FULL
         INSERT INTO t VALUES (1, noise(200), 3, true), (2, 'short', NULL, false)
         ALTER TABLE t DROP b, DROP c
         ALTER TABLE t ADD e int DEFAULT 5, ADD f text DEFAULT repeat('f', 5000), ADD g numeric DEFAULT 1.50, ADD h int[] DEFAULT '{1,NULL}', ADD i date, ADD j interval DEFAULT '1 day'
         ALTER TABLE t ALTER e SET DEFAULT 6
         UPDATE t SET d = NULL WHERE a = 1
         DELETE FROM t WHERE a = 2
         ALTER TABLE t ADD twice int GENERATED ALWAYS AS (a * 2) STORED
         UPDATE t SET a = 21",
        &["e[integer]:5", "g[numeric]:1.50", "twice[integer]:42"],
    );
    let script = "CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a + 1) VIRTUAL, c int); INSERT INTO t (a, c) VALUES (1, 3)";
    compare_on(Pg::V18, script).shows(&["c[integer]:3"]);
}

/// The tuple has a null there. The stored filter has the column's expression in its place.
#[test]
fn a_row_filter_on_a_virtual_column() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE t (k int, twice int GENERATED ALWAYS AS (k * 2) VIRTUAL);
         CREATE PUBLICATION computed FOR TABLE t WHERE (twice > 2000)",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("INSERT INTO t VALUES (1), (7777)");
    let sent = pair.compare("proto_version '1', publication_names 'computed'");
    assert_eq!(sent.shows(&["7777"]).sent.len(), 4);
}

#[test]
fn toasted_values() {
    for pg in Pg::ALL {
        // This build of 16 has no lz4.
        let other = if pg == Pg::V16 { "pglz" } else { "lz4" };
        let script = format!(
            "CREATE TABLE t (k text PRIMARY KEY, n int, a text, b text COMPRESSION {other}, c text); ALTER TABLE t ALTER c SET STORAGE EXTERNAL
             INSERT INTO t VALUES ('inline', 1, repeat('a', 9000), repeat('b', 9000), 'c')
             INSERT INTO t VALUES ('external', 2, repeat(noise(20), 900), repeat(noise(200), 50), repeat('c', 9000))
             INSERT INTO t VALUES (noise(70), 3, noise(300), noise(300))
             UPDATE t SET n = n + 10
             UPDATE t SET a = noise(400) WHERE n > 11
             INSERT INTO t SELECT k || '2', n, a, b, c FROM t
             UPDATE t SET k = 'shorter' || n WHERE length(k) = 2240
             ALTER TABLE t REPLICA IDENTITY FULL
             UPDATE t SET n = 0
             DELETE FROM t
             ALTER TABLE t ALTER a SET DEFAULT noise(100), ALTER c SET DEFAULT repeat('d', 3000)
             COPY t (k) FROM PROGRAM 'seq 300'
             BEGIN; SAVEPOINT s; INSERT INTO t VALUES ('undone'); ROLLBACK TO s
             SAVEPOINT u
             !INSERT INTO t VALUES ('1')
             ROLLBACK TO u; INSERT INTO t VALUES ('last'); COMMIT"
        );
        compare_on(pg, &script).shows(&["unchanged-toast-datum", "k[text]:'300'", "'last'"]);
    }
}

#[test]
fn page_images_in_every_compression() {
    for pg in Pg::ALL {
        let methods: &[_] = if pg == Pg::V16 {
            &["off", "pglz"]
        } else {
            &["off", "pglz", "lz4", "zstd"]
        };
        let mut script = "CREATE TABLE t (k int)\n".to_owned();
        for method in methods {
            script += &format!(
                "SET wal_compression = {method}
                 CHECKPOINT
                 ALTER TABLE t ADD c text DEFAULT '{method}'; ALTER TABLE t RENAME c TO \"{method}\"; INSERT INTO t VALUES (1)\n"
            );
        }
        compare_on(pg, &script).shows(&["pglz[text]:'pglz'"]);
    }
}

#[test]
fn everyday_types() {
    compare(
        r#"CREATE TYPE mood AS ENUM ('sad', 'it''s ok')
         CREATE TABLE numbers (a int2, b int4, c int8, d float4, e float8, f numeric, g numeric(6, 2), h bool)
         INSERT INTO numbers VALUES (-32768, 2147483647, -9223372036854775808, 1e-7, 1e23, 1e-30, 12.5, true), (0, 0, 0, 'NaN', '-Infinity', 'Infinity', 'NaN', false)
         CREATE TABLE words (a text, b varchar(5), c char(4), d name, e "char", f bytea, g uuid, h json, i jsonb, "Odd ""name" mood)
         INSERT INTO words VALUES (E'it''s \\ é\n', '', 'x', 'n', 'c', '\x00ff', md5('')::uuid, '{"a":  1}', '{"b": [1.0, null], "a": "\u00e9"}', 'it''s ok')
         CREATE TABLE times (a date, b time, c timetz, d timestamp, e timestamptz, f interval)
         INSERT INTO times VALUES ('0044-03-15 BC', '24:00', '01:02:03.5+05:30', 'infinity', '2024-02-29 12:00:00.000001+02', '-1 year 2 days 03:00')
         CREATE TABLE lists (a int[], b text[], c mood[], d timestamptz[])
         INSERT INTO lists VALUES ('[0:1][1:1]={{1},{NULL}}', '{"", "a b", "NULL", "\""}', '{sad}', '{}')"#,
        &[
            "e[double precision]:9.999999999999999e+22",
            "[mood]:'it''s ok'",
            "0044-03-15 BC",
            "[0:1]",
        ],
    );
}

#[test]
fn types_that_name_objects() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let pair = rig.pair("test_decoding");
        play(
            &rig.upstream,
            r#"CREATE SCHEMA "S s"; GRANT USAGE ON SCHEMA "S s" TO PUBLIC; CREATE ROLE "odd ""role"; CREATE TABLE "S s".t (); CREATE TYPE "S s".int4 AS ENUM ()
             CREATE FUNCTION "S s".now() RETURNS int RETURN 1; CREATE FUNCTION f(int, "S s".int4[]) RETURNS int RETURN 1
             CREATE OPERATOR "S s".|/ (RIGHTARG = int, FUNCTION = int4abs); CREATE COLLATION "S s"."C" FROM "C"
             CREATE TEXT SEARCH CONFIGURATION "S s".english (COPY = english); CREATE TEXT SEARCH DICTIONARY "S s".d (TEMPLATE = simple)
             CREATE TABLE t (a regclass[], b regtype[], c regproc[], d regprocedure[], e regoper[], f regoperator[], g regconfig[], h regdictionary[], i regcollation[], j regnamespace[], k regrole[], l aclitem[])
             CREATE FUNCTION some_of(catalog text, step int) RETURNS oid[] LANGUAGE plpgsql AS $$ DECLARE found oid[]; BEGIN EXECUTE format('SELECT array_agg(oid) FROM %s WHERE oid > 16383 OR oid::int %% %s = 0', catalog, step) INTO found; RETURN found || '{0,9999999}'; END $$
             INSERT INTO t SELECT some_of('pg_class', 9), some_of('pg_type', 1), p, p, o, o, some_of('pg_ts_config', 5), some_of('pg_ts_dict', 5), some_of('pg_collation', 50), some_of('pg_namespace', 1), some_of('pg_roles', 1), ARRAY['=r*w/postgres', '"odd ""role"=UCTcs*A/relay']::aclitem[] || acldefault('r', 10) FROM some_of('pg_proc', 70) p, some_of('pg_operator', 12) o
             ALTER TABLE "S s".t RENAME TO u; ALTER ROLE "odd ""role" RENAME TO renamed
             INSERT INTO t (a, k) VALUES ('{"\"S s\".u"}', '{renamed}')"#,
        );
        pair.compare("")
            .shows(&["f(integer,", "r*w/postgres", "{renamed}"]);
        pair.compare_with("", &[("search_path", "\"S s\", pg_catalog")])
            .shows(&["public.f(integer,int4[])"]);
        rig.upstream.exec("DROP ROLE renamed");
    }
}
