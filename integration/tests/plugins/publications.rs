//! What publications send, as they stood at each change.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{reading, shape};

#[test]
fn membership_actions_and_columns_follow_each_change() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let mut conn = rig.upstream.connect();
        conn.exec(
            "CREATE SCHEMA s; CREATE TABLE t (id int PRIMARY KEY, a text, b text);
             CREATE TABLE s.u (id int PRIMARY KEY); CREATE MATERIALIZED VIEW s.m AS SELECT 1 AS id;
             CREATE UNIQUE INDEX ON s.m (id); CREATE PUBLICATION p; CREATE PUBLICATION q",
        );
        let pair = rig.pair("pgoutput");
        for step in [
            "ALTER PUBLICATION p ADD TABLE t",
            "ALTER PUBLICATION q ADD TABLES IN SCHEMA s",
            "ALTER PUBLICATION p SET TABLE t (id, b)",
            "ALTER PUBLICATION p SET (publish = 'update, truncate')",
            "ALTER PUBLICATION q SET (publish = 'insert, delete')",
            "ALTER TABLE t RENAME b TO c",
            "ALTER PUBLICATION p SET TABLE t (id, a, c)",
            "ALTER TABLE t SET SCHEMA s",
            "ALTER TABLE s.t SET SCHEMA public",
            "ALTER PUBLICATION p DROP TABLE t",
        ] {
            let table = if step.ends_with("SET SCHEMA s") {
                "s.t"
            } else {
                "t"
            };
            conn.exec(&format!(
                "INSERT INTO s.u VALUES (0); {step}; INSERT INTO {table} VALUES (1, 'a', 'b');
                 UPDATE {table} SET a = 'c'; DELETE FROM {table}; TRUNCATE {table}, s.u"
            ));
        }
        conn.exec("REFRESH MATERIALIZED VIEW CONCURRENTLY s.m");
        assert!(shape(&pair.compare(&reading("p"))).starts_with("BRIUDTCBIUDTCBRIUDTCBUTC"));
        pair.compare(&reading("q"));
        pair.compare(&reading("q, p"));
    }
}

#[test]
fn partitions_are_sent_as_themselves_or_as_their_topmost_published_ancestor() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(
            "CREATE SCHEMA s; CREATE TYPE kind AS ENUM ('k');
             CREATE TABLE root (id int PRIMARY KEY, big text, kind kind) PARTITION BY RANGE (id);
             CREATE TABLE s.middle PARTITION OF root FOR VALUES FROM (0) TO (20) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF s.middle FOR VALUES FROM (0) TO (10);
             CREATE TABLE odd (kind kind, gone int, big text, id int PRIMARY KEY);
             ALTER TABLE odd DROP gone, ALTER big SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
             ALTER TABLE s.middle ATTACH PARTITION odd FOR VALUES FROM (10) TO (20);
             CREATE PUBLICATION leaves FOR TABLE root;
             CREATE PUBLICATION leaf FOR TABLE odd WHERE (id > 11);
             CREATE PUBLICATION top FOR TABLE root WHERE (id <> 2 AND id <> 12) WITH (publish_via_partition_root);
             CREATE PUBLICATION narrow FOR TABLE root (id, big) WITH (publish_via_partition_root, publish = 'insert');
             CREATE PUBLICATION mid FOR TABLES IN SCHEMA s WITH (publish_via_partition_root);
             CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root)",
        );
        let pair = rig.pair("pgoutput");
        for change in [
            "INSERT INTO root SELECT id, repeat('big ', 600), 'k' FROM unnest('{1, 2, 11, 12}'::int[]) id",
            "UPDATE root SET kind = NULL; UPDATE root SET id = id + 2; UPDATE root SET id = 15 WHERE id = 3",
            "DELETE FROM root WHERE id > 13; TRUNCATE low; TRUNCATE s.middle; TRUNCATE root",
            "ALTER TABLE root RENAME big TO large; INSERT INTO root VALUES (1)",
            "ALTER TABLE s.middle DETACH PARTITION odd; INSERT INTO odd (id) VALUES (19)",
        ] {
            rig.upstream.exec(change);
        }
        for names in [
            "leaves",
            "leaf",
            "top",
            "narrow",
            "mid",
            "everything",
            "leaf, mid",
            "mid, top, leaves",
        ] {
            println!("reading {names}");
            assert!(shape(&pair.compare(&reading(names))).contains('I'));
        }
    }
}

#[test]
fn version_18_publishes_stored_generated_columns_on_request() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(
        "CREATE TABLE t (id int PRIMARY KEY, kept text GENERATED ALWAYS AS (id || 'kept') STORED,
                         computed int GENERATED ALWAYS AS (-id) VIRTUAL);
         CREATE PUBLICATION plain FOR TABLE t; CREATE PUBLICATION listed FOR TABLE t (id, kept);
         CREATE PUBLICATION stored FOR TABLE t WITH (publish_generated_columns = stored);
         CREATE PUBLICATION filtered FOR TABLE t WHERE (computed = -1) WITH (publish = 'insert')",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream
        .exec("INSERT INTO t VALUES (1); UPDATE t SET id = 2");
    assert!(!pair.compare(&reading("plain")).text().contains("kept"));
    assert_eq!(shape(&pair.compare(&reading("filtered"))), "BRIC");
    for names in ["listed", "stored", "listed, stored"] {
        pair.compare(&reading(names)).shows(&["2kept"]);
    }
    let (native, relay) = pair.read(&reading("plain, stored"), &[]);
    native.assert_same(&relay);
    relay
        .error
        .expect("a conflict")
        .is("0A000", "in different publications");
}

#[test]
fn faults_in_publications_are_postgresqls() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(
            "CREATE TABLE t (a int, b int);
             CREATE PUBLICATION one FOR TABLE t (a); CREATE PUBLICATION two FOR TABLE t (b)",
        );
        let pair = rig.pair("pgoutput");
        rig.upstream.exec("INSERT INTO t VALUES (1, 2)");
        rig.upstream
            .exec("CREATE PUBLICATION late FOR TABLE t; INSERT INTO t VALUES (3, 4)");
        for names in ["one, two", "late"] {
            let (native, relay) = pair.read(&reading(names), &[]);
            native.assert_same(&relay);
            match native.error {
                Some(error) => relay
                    .error
                    .expect("an error")
                    .is(&error.code, &error.message),
                None => assert_eq!((pg, shape(&relay)), (Pg::V18, "BRIC".into())),
            }
        }
    }
}

#[test]
fn what_is_not_published_never_stops_a_slot() {
    let rig = Rig::shared(Pg::V16);
    rig.upstream.exec(walrelay_integration::OPAQUE_TYPE);
    rig.upstream.exec(
        "CREATE TABLE shapes (shape opaque);
         CREATE TABLE t (id int PRIMARY KEY, shape opaque); INSERT INTO t VALUES (0, '(0)');
         CREATE PUBLICATION ids FOR TABLE t (id); CREATE PUBLICATION whole FOR TABLE t;
         CREATE PUBLICATION removals FOR TABLE t, shapes WITH (publish = 'delete, truncate')",
    );
    let pair = rig.pair("pgoutput");
    rig.upstream.exec("DELETE FROM t");
    rig.upstream.exec(
        "INSERT INTO shapes VALUES ('(1)'); INSERT INTO t VALUES (1, '(1)'); TRUNCATE shapes",
    );
    assert_eq!(shape(&pair.compare(&reading("ids"))), "BRDCBIC");
    assert_eq!(shape(&pair.compare(&reading("removals"))), "BYRDCBYRTC");
    let stopped = pair.read_relay(&reading("whole"));
    assert_eq!(shape(&stopped), "BYRDC");
    stopped
        .error
        .expect("an error")
        .is("0A000", "column \"shape\" of table \"public.t\"");
}
