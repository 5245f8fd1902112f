//! The types of contrib, PostGIS and pgvector, against the extensions themselves.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{BINARY, SAMPLING, TEXT, fill};

pub const SAMPLES: &str = include_str!("extensions.sql");

/// Adds a domain over each sample's type, and a range and a multirange if it has an order.
const WRAP: &str = r#"DO $$ DECLARE sample samples; BEGIN
    FOR sample IN SELECT * FROM samples WHERE type !~ '\(|^earth' OR type ~ '^vector' LOOP
        EXECUTE format('CREATE DOMAIN domain_%s AS %s', sample.id, sample.type);
        INSERT INTO samples (type, random) VALUES ('domain_' || sample.id, sample.random);
        CONTINUE WHEN NOT EXISTS (SELECT FROM pg_opclass JOIN pg_am m ON m.oid = opcmethod
            WHERE amname = 'btree' AND opcdefault AND opcintype = to_regtype(sample.type));
        EXECUTE format('CREATE TYPE range_%s AS RANGE (subtype = %s)', sample.id, sample.type);
        sample.random := format('some_range(%L, %L)', sample.random, sample.type);
        INSERT INTO samples (type, random) VALUES ('range_' || sample.id, sample.random),
            ('multirange_' || sample.id, format($x$'{' || several(%L, 0, 2, ',') || '}'$x$, sample.random));
    END LOOP;
END $$;"#;

/// Publishes as `sendable` what PostgreSQL can send to a reader of binary. A type without a send
/// function is an error inside another.
const PUBLISH: &str = "CALL make_tables();
    CREATE PUBLICATION everything FOR ALL TABLES; CREATE PUBLICATION sendable;
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT 'sample_' || id || CASE WHEN t.typsend = 0 THEN '(bare)' ELSE '' END
            FROM samples JOIN pg_type t ON t.oid = to_regtype(type)
            WHERE NOT EXISTS (SELECT FROM pg_range JOIN pg_type s ON s.oid = rngsubtype
                              WHERE t.oid IN (rngtypid, rngmultitypid) AND s.typsend = 0)
        LOOP EXECUTE 'ALTER PUBLICATION sendable ADD TABLE ' || name; END LOOP;
    END $$";
const SENDABLE: &str = "proto_version '1', publication_names 'sendable', binary 'true'";

fn extensions_print_as_on(pg: Pg) {
    let rig = Rig::start(pg);
    rig.upstream
        .exec(&[SAMPLING, "SELECT setseed(0);", SAMPLES, WRAP, PUBLISH].concat());
    let (pgoutput, test_decoding) = (rig.pair("pgoutput"), rig.pair("test_decoding"));
    let wal2json = (pg == Pg::V15).then(|| rig.pair("wal2json"));
    let count = fill(&rig);

    let text = pgoutput.compare(TEXT);
    text.shows(&["0-393-04002-X", "!( a | b ) | c", "1.0e2"]);
    assert!(pgoutput.compare(SENDABLE).sent.len() as u64 > 40 * count);
    pgoutput.compare_with(SENDABLE, &[("client_encoding", "LATIN1")]);
    test_decoding.compare_with("", &[("extra_float_digits", "-3")]);
    if let Some(wal2json) = wal2json {
        wal2json
            .compare("\"format-version\" '2'")
            .shows(&["geometry(PointZ,3857)", "geography(LineStringM,4326)"]);
    }
}

#[test]
fn extensions_print_as_on_15() {
    extensions_print_as_on(Pg::V15);
}

#[test]
fn extensions_print_as_on_16() {
    extensions_print_as_on(Pg::V16);
}

#[test]
fn extensions_print_as_on_17() {
    extensions_print_as_on(Pg::V17);
}

#[test]
fn extensions_print_as_on_18() {
    extensions_print_as_on(Pg::V18);
}

#[test]
fn hyphens_fall_alike_at_each_prefix_and_on_both_sides_of_each_range() {
    const RANGES: &str = include_str!("../../../proto/values/src/extensions/isn_ranges.txt");
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec("CREATE EXTENSION isn");
    let pair = rig.pair("test_decoding");
    rig.upstream.exec(&format!(
        r"CREATE TABLE t AS
          WITH ranges AS (
              SELECT replace(split_part(line, ' ', 1), '-', '') AS start, regexp_matches(line, ' (\d+)-(\d+)', 'g') AS ends
              FROM string_to_table('{RANGES}', E'\n') line
          ), numbers(n) AS (
              SELECT rpad(start || ends[1], 12, '0')::int8 - step FROM ranges, generate_series(0, 1) step
              UNION SELECT rpad(start || ends[2], 12, '9')::int8 + step FROM ranges, generate_series(0, 1) step
              UNION SELECT generate_series(0, 999999999999, 1000000000)
              UNION SELECT generate_series(978000000000, 979999999999, 1000000)
          )
          SELECT array_agg((lpad(n::text, 12, '0') || '?')::ean13) FROM numbers"
    ));
    pair.compare("")
        .shows(&["978-99967-899-9-", "979-10-976000-0-"]);
}

#[test]
fn every_half_precision_float_prints_alike() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec("CREATE EXTENSION vector");
    let pair = rig.pair("test_decoding");
    rig.upstream.exec(
        "CREATE TABLE t AS
         SELECT array_agg((fraction + 1024 * least(power, 1)) * 2::float8 ^ (greatest(power, 1) - 25))::halfvec
         FROM generate_series(0, 30) power, generate_series(0, 1023) fraction GROUP BY power",
    );
    pair.compare("").shows(&["[0,5.9604645e-08,", ",65504]"]);
}

/// Neither older releases' format nor the further flags can be entered as text, so a cast forges
/// them.
#[test]
fn geometries_print_alike_however_they_came_to_be_stored() {
    const POINT: &str = "0100000001000000000000000000f03f0000000000000040";
    const BOX: &str = "0000803f0000803f0000004000000040";
    let rig = Rig::start(Pg::V15);
    rig.upstream.exec(
        "CREATE EXTENSION postgis; CREATE TYPE raw;
         CREATE FUNCTION raw_in(cstring) RETURNS raw LANGUAGE internal STRICT AS 'byteain';
         CREATE FUNCTION raw_out(raw) RETURNS cstring LANGUAGE internal STRICT AS 'byteaout';
         CREATE TYPE raw (INPUT = raw_in, OUTPUT = raw_out, LIKE = geometry);
         CREATE CAST (raw AS geometry) WITHOUT FUNCTION;
         CREATE TABLE t (g geometry); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (NULL);
         ALTER TABLE t ADD late geography DEFAULT 'LINESTRING(1 2,3 4)', ADD bounds box2d DEFAULT 'BOX(1 2,3 4)';
         CREATE PUBLICATION everything FOR ALL TABLES",
    );
    let (pair, wal2json) = (rig.pair("pgoutput"), rig.pair("wal2json"));
    rig.upstream.exec(&format!(
        r"DELETE FROM t;
          INSERT INTO t SELECT ('\x0010e6' || header || '{POINT}')::raw::geometry
          FROM unnest('{{00, 14{BOX}, 500100000000000000, 540100000000000000{BOX}}}'::text[]) header;
          INSERT INTO t VALUES (postgis_addbbox('POINT(1 2)')), (postgis_dropbbox('LINESTRING(1 2,3 4,5 6)'));
          DO $$ BEGIN EXECUTE format('CREATE TABLE kinds (%s)', (
              SELECT string_agg(format('c%s %s', n, format_type('geometry'::regtype, n + n % 3 * 256)), ',')
              FROM generate_series(0, 63) n)); END $$;
          INSERT INTO kinds DEFAULT VALUES"
    ));
    let text = pair.compare(TEXT).text();
    assert_eq!(text.matches("0101000020E6100000000000").count(), 4);
    pair.compare(BINARY);
    wal2json.compare("").shows(&["geometry(TinZM)"]);
}
