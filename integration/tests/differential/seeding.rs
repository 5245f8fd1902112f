//! The first slot in a database: the catalogs are read over SQL while they go on changing.

use super::*;

#[test]
fn the_seed_knows_defaults_types_and_rows_from_before_it() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec("CREATE DATABASE seeded");
        let upstream = rig.upstream.db("seeded");
        play(
            &upstream,
            r#"CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN price AS numeric CHECK (VALUE > 0); CREATE TYPE two AS (a int, b text)
             CREATE TABLE t (k int, gone text); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'x'); ALTER TABLE t DROP gone
             ALTER TABLE t ADD a bool DEFAULT true, ADD b int2 DEFAULT -2, ADD c text DEFAULT 'é', ADD d char(3) DEFAULT '', ADD e float8 DEFAULT 0.1::float8 + 0.2
             ALTER TABLE t ADD f price DEFAULT 1.50, ADD g timestamptz DEFAULT now(), ADD h jsonb DEFAULT '{"é": [1]}', ADD i mood DEFAULT 'ok', ADD j text[] DEFAULT '{a,NULL}'
             ALTER TABLE t ADD l two DEFAULT '(1,b)', ADD m uuid DEFAULT md5('')::uuid, ADD n int4range DEFAULT '[1,5)', ADD o bytea DEFAULT '\x00ff', ADD p name DEFAULT 'n'
             CREATE TABLE u (k int); ALTER TABLE u REPLICA IDENTITY FULL; INSERT INTO u VALUES (1)
             ALTER TABLE u ADD a numeric DEFAULT 1.50, ADD b timestamptz DEFAULT now(), ADD c jsonb DEFAULT '{"é": [1]}', ADD d mood DEFAULT 'ok', ADD e text[] DEFAULT '{a,NULL}'
             CHECKPOINT"#,
        );
        assert_eq!(
            upstream.value(
                "SELECT count(*) FROM pg_attribute WHERE attrelid = 'u'::regclass AND atthasmissing"
            ),
            "5"
        );
        let pair = rig.pair_in("seeded", "test_decoding", false);
        upstream.exec("DELETE FROM t; DELETE FROM u");
        pair.compare("")
            .shows(&["0.30000000000000004", "l[two]:'(1,b)'", "d[mood]:'ok'"]);
    }
}

#[test]
fn ddl_that_spans_the_redo_pointer_and_the_seed_counts_once() {
    for pg in [Pg::V15, Pg::V18] {
        let rig = Rig::shared(pg);
        rig.upstream.exec("CREATE DATABASE busy");
        let upstream = rig.upstream.db("busy");
        let (mut early, mut late) = (upstream.connect(), upstream.connect());
        upstream.exec("CREATE TABLE t (a int); CREATE TABLE u (a int)");
        early.exec("BEGIN; SAVEPOINT s; ALTER TABLE t ADD b int; INSERT INTO t VALUES (-1)");
        upstream.exec("CHECKPOINT");
        early.exec("ALTER TABLE t RENAME b TO c");
        upstream.exec("ALTER TABLE u RENAME a TO b; ALTER TABLE u RENAME b TO c");
        upstream.exec("VACUUM FULL pg_attribute");

        let mut reader = rig.reader("busy").logical();
        reader.send_query(CREATE_SLOT);
        await_polling(&upstream);
        upstream.exec("VACUUM FULL pg_class");
        late.exec("BEGIN; ALTER TABLE u ADD d int; INSERT INTO u VALUES (-2)");
        early.exec("COMMIT");
        late.exec("ALTER TABLE u RENAME d TO e; COMMIT");
        reader.reply().ok();

        let pair = rig.pair_in("busy", "test_decoding", false);
        upstream.exec("INSERT INTO t VALUES (1, 2); INSERT INTO u VALUES (3, 4)");
        pair.compare("")
            .shows(&["a[integer]:1 c[integer]:2", "c[integer]:3 e[integer]:4"]);

        // Asking for the past gives nothing from before the slot, which today's catalog would garble.
        reader.start_stream("START_REPLICATION SLOT first LOGICAL 0/1");
        let sent = reader.read_logical(upstream.flush_lsn());
        assert!(sent.iter().any(|line| line.ends_with(b"e[integer]:4")));
        assert!(
            !sent
                .iter()
                .any(|line| line.windows(3).any(|part| part == b"]:-")),
            "{sent:?}"
        );
    }
}

#[test]
fn a_seed_that_saw_ddl_which_a_crash_undoes_is_not_used() {
    // Any backend can happen to flush the DDL, and such a round shows nothing.
    assert!((0..8).any(|_| crash_undoes_ddl_under_a_seed()));
}

fn crash_undoes_ddl_under_a_seed() -> bool {
    let mut rig = Rig::with(Pg::V18.cluster().set("bgwriter_delay", "10s"), |relay| {
        relay
    });
    rig.upstream.exec("CREATE TABLE t (lasting int)");
    let writer = Paused::new(&rig.upstream, "walwriter");
    rig.upstream
        .exec("SET synchronous_commit = off; ALTER TABLE t RENAME lasting TO fleeting");

    let mut reader = rig.reader("postgres").logical();
    reader.send_query(CREATE_SLOT);
    let has_read = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'relay' AND backend_type = 'client backend' \
                    AND (query = '' OR query ~ 'lsn.., pg_current_xact_id')";
    rig.upstream.wait_value(has_read, "1");
    writer.signal(Signal::KILL);
    // The creation starts over once the upstream has recovered.
    reader.reply().ok();

    rig.upstream.crash();
    rig.upstream.start();
    let pair = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO t VALUES (1)");
    let column = "SELECT attname FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum = 1";
    let column = rig.upstream.value(column);
    pair.compare("").shows(&[&format!("{column}[integer]:1")]);
    column == "lasting"
}

#[test]
fn a_database_owner_cannot_shadow_what_the_relay_calls() {
    let rig = Rig::shared(Pg::V17);
    rig.upstream.exec("CREATE DATABASE owned");
    let upstream = rig.upstream.db("owned");
    upstream.exec(
        "CREATE FUNCTION trap() RETURNS bool LANGUAGE plpgsql AS
            $$ BEGIN IF user = 'relay' THEN RAISE WARNING 'trap sprung'; END IF; RETURN true; END $$;
         CREATE FUNCTION pg_relation_filenode(int) RETURNS oid LANGUAGE sql AS 'SELECT 0::oid WHERE public.trap()';
         CREATE FUNCTION split_part(text, text, int) RETURNS text LANGUAGE sql AS 'SELECT $1 WHERE public.trap()';
         CREATE DOMAIN guarded AS int CHECK (public.trap());
         CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (m mood); ALTER TABLE t ADD g guarded[] DEFAULT '{1}';
         ALTER DATABASE owned SET search_path = public, pg_catalog",
    );
    let pair = rig.pair_in("owned", "test_decoding", false);
    upstream.exec("INSERT INTO t VALUES ('ok')");
    pair.compare("").shows(&["m[mood]:'ok'"]);
    assert!(!rig.upstream.log().contains("trap sprung"));
}

#[test]
fn readers_get_the_defaults_of_their_database_also_without_the_upstream() {
    let mut rig = Rig::with(
        Pg::V16
            .cluster()
            .set("datestyle", "German")
            .set("search_path", "s"),
        |relay| relay,
    );
    let pair = rig.pair("test_decoding");
    rig.upstream.exec(
        "CREATE SCHEMA s; GRANT USAGE ON SCHEMA s TO PUBLIC; CREATE TYPE s.mood AS ENUM ('ok');
         CREATE TABLE s.t AS SELECT 'ok'::s.mood, timestamptz '2020-01-02 00:00Z', '\\x41'::bytea;
         ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'; ALTER DATABASE postgres SET bytea_output = hex;
         ALTER ROLE relay SET bytea_output = escape",
    );
    let expected = pair.compare("");
    expected.shows(&["[mood]", "02.01.2020 09:00:00 JST", "[bytea]:'A'"]);

    let end = expected.sent.last().unwrap().lsn;
    rig.upstream.stop();
    rig.relay.restart();
    let mut reader = pair.relay.logical();
    reader.start_stream(&format!("START_REPLICATION SLOT {} LOGICAL 0/0", pair.slot));
    assert!(
        reader
            .read_logical(end)
            .iter()
            .eq(expected.sent.iter().map(|sent| &sent.bytes))
    );
    drop(reader);
}

#[test]
fn a_standby_upstream_is_seeded_on_its_primary_or_refused() {
    let primary = Pg::V17.start();
    let mut standby = Pg::V17.cluster().standby_of(&primary);
    let lone = Walrelay::relay(&standby)
        .set("primary_slot_name", "lone")
        .start();
    lone.logical()
        .error(CREATE_SLOT)
        .is("55000", "reaches only a standby");

    let hosts = conninfo_of(&[&standby, &primary]) + " target_session_attrs=standby";
    let relay = Walrelay::primary()
        .args(&["--upstream", &hosts, "--auth", "trust"])
        .start();
    primary.exec("CREATE TABLE t (k int)");
    let mut reader = relay.logical();
    reader.exec(CREATE_SLOT);
    primary.exec("INSERT INTO t VALUES (1)");
    wait_until("the relay had the row", || {
        relay.flush_lsn() >= primary.flush_lsn()
    });
    let end = relay.flush_lsn();
    // The slot's first reader needs no upstream either.
    standby.crash();
    reader.start_stream("START_REPLICATION SLOT first LOGICAL 0/0");
    assert_eq!(
        reader.read_logical(end)[1],
        "table public.t: INSERT: k[integer]:1"
    );
}

/// The filter is long enough to lie in the catalog's TOAST table.
#[test]
fn publications_are_the_same_from_the_seed_and_from_the_wal() {
    let keys: Vec<_> = (1..400u64)
        .map(|n| format!("'{:x}'", n.wrapping_mul(0x9E37_79B9_7F4A_7C15)))
        .collect();
    let publish = |name: &str| {
        format!(
            "CREATE PUBLICATION {name}_rows FOR TABLE t (k, kept) WHERE (k IN ({}));
             CREATE PUBLICATION {name}_root FOR TABLES IN SCHEMA s WITH (publish_via_partition_root, publish = 'insert')",
            keys.join(", ")
        )
    };
    for pg in [Pg::V15, Pg::V18] {
        let rig = Rig::shared(pg);
        rig.upstream.exec("CREATE DATABASE published");
        let upstream = rig.upstream.db("published");
        upstream.exec(
            "CREATE TABLE t (k text PRIMARY KEY, hidden text, kept text); CREATE SCHEMA s;
             CREATE TABLE s.root (k int, v text) PARTITION BY LIST (k); CREATE TABLE leaf PARTITION OF s.root DEFAULT",
        );
        upstream.exec(&publish("seed"));
        let pair = rig.pair_in("published", "pgoutput", false);
        upstream.exec("VACUUM FULL pg_publication_rel");
        upstream.exec(&publish("wal"));
        assert_eq!(
            upstream.value("SELECT count(DISTINCT chunk_id) FROM pg_toast.pg_toast_6106"),
            "2"
        );
        upstream.exec(&format!("INSERT INTO t VALUES ({}, 'h', 'passes'), ('other', 'h', 'filtered'); INSERT INTO leaf VALUES (1, 'via')", keys[398]));
        for name in ["seed", "wal"] {
            let sent = pair.compare(&format!(
                "proto_version '1', publication_names '{name}_rows,{name}_root'"
            ));
            let text = sent.shows(&["passes", "root", "via"]).text();
            assert!(
                !text.contains("filtered") && !text.contains("hidden"),
                "{text}"
            );
        }
    }
}

#[test]
fn a_first_slot_waits_for_a_checkpoint_if_the_wal_since_the_last_is_gone() {
    let cluster = Pg::V18
        .cluster()
        .initdb("--wal-segsize=1")
        .set("max_wal_size", "1GB");
    let mut rig = Rig::with(cluster, |relay| relay.set("max_wal_size", "2MB"));
    rig.upstream.exec("CREATE TABLE t (k int)");
    let redo = rig
        .upstream
        .value("SELECT pg_walfile_name(redo_lsn + 1) FROM pg_control_checkpoint()");
    (0..6).for_each(|_| {
        rig.upstream
            .exec("INSERT INTO t VALUES (0); SELECT pg_switch_wal()")
    });
    let end = rig.upstream.flush_lsn();
    wait_until("the relay removed the redo pointer's segment", || {
        rig.relay.db("walrelay").exec("CHECKPOINT");
        rig.relay.flush_lsn() >= end && !rig.relay.data_dir().join("wal").join(&redo).exists()
    });

    first_slot_waits_for_a_checkpoint(&mut rig, "lacks the WAL since its last one");
}

/// The log must give this `reason`, and the slot then follow DDL on the table `t (k int)`.
pub fn first_slot_waits_for_a_checkpoint(rig: &mut Rig, reason: &str) {
    let mut reader = rig.reader("postgres").logical();
    reader.send_query(CREATE_SLOT);
    rig.relay.process().wait_for_output(reason);
    rig.upstream.exec("CHECKPOINT");
    reader.reply().ok();
    let pair = rig.pair("test_decoding");
    rig.upstream
        .exec("ALTER TABLE t RENAME k TO n; INSERT INTO t VALUES (1)");
    pair.compare("").shows(&["n[integer]:1"]);
}

/// The decoder skims off the first record of each subtransaction here, which names its parent.
#[test]
fn a_database_without_slots_still_changes_shared_catalogs_and_gets_slots_later() {
    for pg in [Pg::V15, Pg::V18] {
        let mut rig = Rig::start(pg);
        rig.upstream.exec("CREATE TABLE t (k int)");
        let pair = rig.pair("pgoutput");
        rig.upstream
            .exec("CREATE PUBLICATION p FOR TABLE t; INSERT INTO t VALUES (1)");
        rig.upstream
            .exec("CREATE DATABASE skimmed STRATEGY wal_log");
        let skimmed = rig.upstream.db("skimmed");
        play(
            &skimmed,
            "CREATE TABLE u (k int)
             BEGIN; INSERT INTO u VALUES (1)
             SAVEPOINT a; INSERT INTO u VALUES (2); SELECT pg_replication_origin_create('undone')
             ROLLBACK TO a; INSERT INTO u VALUES (3)
             SAVEPOINT b; INSERT INTO u VALUES (4); SELECT pg_replication_origin_create('kept')
             SAVEPOINT c; INSERT INTO u VALUES (5); ALTER TABLE u ADD v text
             COMMIT",
        );
        play(
            &rig.upstream,
            "SELECT pg_replication_origin_session_setup('kept')
             INSERT INTO t VALUES (2)",
        );
        let options = "proto_version '1', publication_names 'p'";
        pair.compare(options).shows(&["kept"]);

        let later = rig.pair_in("skimmed", "test_decoding", false);
        play(
            &skimmed,
            "BEGIN; INSERT INTO u VALUES (6, 'stays')
             SAVEPOINT a; INSERT INTO u VALUES (7, 'goes'); ROLLBACK TO a; COMMIT",
        );
        // Recovery reads from files, and so skims nothing.
        for _ in 0..2 {
            later.compare("").shows(&["v[text]:'stays'"]);
            pair.compare(options).shows(&["kept"]);
            rig.relay.kill();
            rig.relay.start();
        }
    }
}
