//! Where Relation messages are repeated. Debezium reads a table's catalog rows only when one comes.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{reading, shape};

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('sad');
    CREATE TABLE t (id int NOT NULL, a text, m mood); CREATE TABLE bystander (id int);
    CREATE TABLE root (id int NOT NULL, a text) PARTITION BY LIST (id);
    CREATE TABLE one PARTITION OF root FOR VALUES IN (1);
    CREATE TABLE two PARTITION OF root FOR VALUES IN (2);
    CREATE PUBLICATION p FOR TABLE t, bystander, root WITH (publish_via_partition_root)";

const ROWS: &str = "INSERT INTO t VALUES (nextval('n'), 'a'); INSERT INTO bystander VALUES (1);
                    INSERT INTO root VALUES (1, 'a'), (2, 'a')";

/// Most of these leave the bytes of every Relation message as they were.
const DDL: &[&str] = &[
    "ALTER TABLE t ALTER a SET NOT NULL",
    "ALTER TABLE t ALTER a DROP NOT NULL",
    "ALTER TABLE t ALTER a SET DEFAULT 'x'",
    "ALTER TABLE t ALTER a DROP DEFAULT",
    "ALTER TABLE t REPLICA IDENTITY FULL",
    "ALTER TABLE t ADD PRIMARY KEY (id)",
    "ALTER TABLE t DROP CONSTRAINT t_pkey",
    "ALTER TABLE t ADD CHECK (id > 0)",
    "CREATE INDEX i ON t (a)",
    "REINDEX TABLE t",
    "DROP INDEX i",
    "CREATE UNIQUE INDEX CONCURRENTLY i ON t (id)",
    "DROP INDEX CONCURRENTLY i",
    "COMMENT ON TABLE t IS 'none'",
    "GRANT SELECT ON t TO PUBLIC",
    "ANALYZE t",
    "VACUUM bystander",
    "VACUUM FULL t",
    "TRUNCATE t",
    "TRUNCATE root",
    "ALTER TYPE mood ADD VALUE 'glad'",
    "ALTER TABLE root ALTER a SET NOT NULL",
    "ALTER TABLE ONLY root ALTER a SET DEFAULT 'x'",
    "ALTER TABLE one ALTER a SET DEFAULT 'y'",
    "CREATE TABLE three PARTITION OF root FOR VALUES IN (3)",
    "ALTER PUBLICATION p DROP TABLE t; ALTER PUBLICATION p ADD TABLE t",
    "ALTER PUBLICATION p SET (publish = 'insert, truncate')",
    "CREATE PUBLICATION q FOR TABLE bystander",
    "ALTER PUBLICATION q RENAME TO r",
    "CREATE PUBLICATION s FOR TABLES IN SCHEMA public",
    "CREATE PUBLICATION u FOR ALL TABLES",
    "CREATE SCHEMA other",
    "CREATE TEMPORARY TABLE scratch (id int PRIMARY KEY)",
    "BEGIN; ALTER TABLE t ALTER a SET NOT NULL; ROLLBACK",
];

#[test]
fn a_table_is_described_again_after_whatever_postgresql_describes_it_after() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let mut conn = rig.upstream.connect();
        conn.exec(&format!("{SCHEMA}; CREATE SEQUENCE n"));
        let pair = rig.pair("pgoutput").with_repeats();
        for ddl in DDL {
            conn.exec(ROWS);
            conn.exec(ddl);
        }
        conn.exec(ROWS);
        let sent = shape(&pair.compare(&reading("p")));
        assert!(sent.starts_with("BYRIRIRRIRRICBYRIIIICBYRIIIIC"), "{sent}");
    }
}

#[test]
fn ddl_counts_at_its_place_in_a_transaction_and_again_at_the_end() {
    const ROW: &str = "INSERT INTO bystander VALUES (1)";
    const ALTER: &str = "ALTER TABLE bystander ALTER id SET DEFAULT 1";
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let (mut conn, mut other) = (rig.upstream.connect(), rig.upstream.connect());
        conn.exec(SCHEMA);
        let pair = rig.pair_in("postgres", "pgoutput", true).with_repeats();
        for script in [
            format!("{ROW}; {ALTER}; {ROW}; {ROW}"),
            format!("BEGIN; {ROW}; SAVEPOINT s; {ALTER}; ROLLBACK TO s; {ROW}; COMMIT"),
            format!("BEGIN; {ROW}; {ALTER}; SAVEPOINT s; {ROW}; ROLLBACK TO s; {ROW}; COMMIT"),
            format!("BEGIN; {ROW}; {ALTER}; {ROW}; PREPARE TRANSACTION 'kept'"),
            "COMMIT PREPARED 'kept'".to_owned(),
            ROW.to_owned(),
            format!("BEGIN; {ROW}; SAVEPOINT s; {ROW}"),
        ] {
            conn.exec(&script);
        }
        other.exec("ANALYZE bystander; ALTER TABLE bystander ALTER id SET STATISTICS 5");
        conn.exec(&format!("{ROW}; ROLLBACK TO s; {ROW}; COMMIT"));
        conn.exec(ROW);
        // A reader that leaves a transaction out must still hear of its DDL.
        let origin = format!("relations_{}", pair.slot);
        conn.exec(&format!("SELECT pg_replication_origin_create('{origin}')"));
        other.exec(&format!(
            "SELECT pg_replication_origin_session_setup('{origin}')"
        ));
        other.exec(ALTER);
        conn.exec(ROW);
        let local = if pg >= Pg::V16 { ", origin 'none'" } else { "" };
        let options = format!("proto_version '3', publication_names 'p', two_phase 'on'{local}");
        let sent = shape(&pair.compare(&options));
        assert_eq!(
            sent,
            "BRIRIIC BRIIC BRIRIC bRIRIP K BRIC BRIRIC BRIC BRIC".replace(' ', "")
        );
    }
}

#[test]
fn ddl_that_was_decoded_before_a_restart_still_counts() {
    let mut rig = Rig::start(Pg::V18);
    rig.upstream.exec(SCHEMA);
    let pair = rig.pair("pgoutput").with_repeats();
    rig.upstream.exec("INSERT INTO bystander VALUES (1)");
    rig.upstream
        .exec("ALTER TABLE bystander ALTER id SET NOT NULL");
    pair.compare(&reading("p"));
    rig.relay.restart();
    rig.upstream.exec("INSERT INTO bystander VALUES (2)");
    assert_eq!(shape(&pair.compare(&reading("p"))), "BRICBRIC");
}

#[test]
fn a_partitioned_tables_key_counts_before_it_is_valid_only_from_18() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        rig.upstream.exec(SCHEMA);
        rig.upstream.exec(
            "ALTER TABLE one ADD PRIMARY KEY (id); ALTER TABLE ONLY root ADD PRIMARY KEY (id)",
        );
        let pair = rig.pair("pgoutput");
        rig.upstream.exec("INSERT INTO root VALUES (1, 'a')");
        let flag = if pg >= Pg::V18 { '\x01' } else { '\0' };
        (pair.compare(&reading("p"))).shows(&[&format!("root\0d\0\x02{flag}id")]);
    }
}
