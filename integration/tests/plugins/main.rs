//! pgoutput and wal2json against PostgreSQL's own, and `walrelay check`.

mod access_methods;
mod check;
mod defaults;
mod filters;
mod large;
mod limits;
mod pgoutput;
mod publications;
mod relations;
mod skipping;
mod streaming;
mod wal2json;
mod warnings;

use walrelay_integration::differential::{Rig, Transcript};

/// Each replica identity, with TOAST values and a dropped, a generated and a late column.
const TABLES: &str = r#"
    CREATE SCHEMA "a b"; GRANT USAGE ON SCHEMA "a b" TO PUBLIC;
    CREATE TYPE "a b".kind AS ENUM ('x', 'y');
    CREATE DOMAIN amount AS numeric(6, 2); CREATE DOMAIN blob AS bytea;
    CREATE TABLE keyed (id int PRIMARY KEY, gone int, big text, price amount NOT NULL, data blob,
                        twice int GENERATED ALWAYS AS (2 * id) STORED, f float8, b bool);
    ALTER TABLE keyed DROP gone, ALTER big SET STORAGE EXTERNAL;
    CREATE TABLE "a b"."whole, ""row""" (id int, big text, kind "a b".kind, c "char");
    ALTER TABLE "a b"."whole, ""row""" REPLICA IDENTITY FULL, ALTER big SET STORAGE EXTERNAL;
    INSERT INTO "a b"."whole, ""row""" VALUES (0);
    ALTER TABLE "a b"."whole, ""row""" ADD late varchar(9) DEFAULT 'late';
    CREATE TABLE indexed (id int PRIMARY KEY, code text NOT NULL UNIQUE, note text);
    ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_code_key;
    CREATE TABLE keyless (id serial, note text)"#;

const CHANGES: [&str; 8] = [
    "SELECT pg_logical_emit_message(false, 'out', '\\x6100ff'::bytea)",
    r#"INSERT INTO keyed (id, big, price, data, f, b)
       VALUES (1, repeat('big ', 600), 1.5, 'ab', 'NaN', true), (2, E'"\\\n', 2, NULL, -1e-7, false);
       UPDATE keyed SET price = 3; UPDATE keyed SET id = 3 WHERE id = 2; DELETE FROM keyed WHERE id = 1"#,
    r#"INSERT INTO "a b"."whole, ""row""" VALUES (1, repeat('big ', 600), 'x', 'c');
       UPDATE "a b"."whole, ""row""" SET kind = 'y'; DELETE FROM "a b"."whole, ""row""""#,
    "INSERT INTO indexed VALUES (1, 'a'); UPDATE indexed SET note = 'n';
     UPDATE indexed SET code = 'b'; DELETE FROM indexed",
    "INSERT INTO keyless (note) VALUES ('k'); SELECT pg_logical_emit_message(true, 'in', 'a \"b\"')",
    "ALTER TABLE keyless ADD more int; INSERT INTO keyless (more) VALUES (1)",
    "CREATE TABLE only_ddl ()",
    "TRUNCATE keyed; TRUNCATE keyless, indexed RESTART IDENTITY CASCADE",
];

/// Makes [`CHANGES`], and one more as if replayed from another server. Returns that origin's id.
fn make_changes(rig: &Rig) -> String {
    let mut conn = rig.upstream.connect();
    CHANGES.iter().for_each(|change| conn.exec(change));
    let origin = conn.value(
        "SELECT coalesce(pg_replication_origin_oid('far'), pg_replication_origin_create('far'))",
    );
    conn.exec("SELECT pg_replication_origin_session_setup('far')");
    conn.exec(
        "SELECT pg_replication_origin_xact_setup('A/B', '2020-01-01');
         INSERT INTO keyless (note) VALUES ('from afar')",
    );
    conn.exec("SELECT pg_replication_origin_session_reset()");
    origin
}

/// pgoutput's options for these publications.
fn reading(publications: &str) -> String {
    format!("proto_version '1', publication_names '{publications}'")
}

/// The first letter of each of pgoutput's messages.
fn shape(transcript: &Transcript) -> String {
    transcript
        .sent
        .iter()
        .map(|sent| char::from(sent.bytes[0]))
        .collect()
}
