//! Every type's output, under every reader setting, against PostgreSQL's own.

mod borrowed;
mod coverage;
mod encodings;
mod extensions;
mod money;
mod nested;
mod subscription;
mod unsent;
mod unusual;

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, env_or};

const SAMPLING: &str = include_str!("sampling.sql");
const SAMPLES: &str = include_str!("samples.sql");
const TEXT: &str = "proto_version '1', publication_names 'everything'";
const BINARY: &str = "proto_version '1', publication_names 'everything', binary 'true'";

/// Between them, each value of each setting.
const READERS: [[&str; 6]; 8] = [
    [
        "America/New_York",
        "SQL, MDY",
        "sql_standard",
        "0",
        "escape",
        "",
    ],
    [
        "Asia/Kathmandu",
        "SQL, DMY",
        "iso_8601",
        "-3",
        "hex",
        "\"Other\", public",
    ],
    [
        "europe/berlin",
        "German",
        "postgres_verbose",
        "-15",
        "hex",
        "public, pg_catalog",
    ],
    [
        "Australia/Lord_Howe",
        "Postgres, DMY",
        "postgres",
        "3",
        "hex",
        "public, \"Other\"",
    ],
    ["-3.5", "Postgres, MDY", "postgres", "1", "hex", "\"$user\""],
    ["GMT+05:30", "SQL", "postgres", "1", "hex", "public"],
    ["abc-2def", "German", "postgres", "1", "hex", "public"],
    [
        "Africa/Monrovia",
        "ISO, YMD",
        "postgres",
        "1",
        "hex",
        "public",
    ],
];
const SETTINGS: [&str; 6] = [
    "TimeZone",
    "DateStyle",
    "IntervalStyle",
    "extra_float_digits",
    "bytea_output",
    "search_path",
];

/// Stores the samples' edges and random values. `WALRELAY_VALUES` and `WALRELAY_SEED` choose how
/// many of those each type gets, and which. Returns how many.
fn fill(rig: &Rig) -> u64 {
    let seed = env_or("WALRELAY_SEED", rig.upstream.pg.major.into()) as f64 / 1e9;
    let count = env_or("WALRELAY_VALUES", 12);
    rig.upstream
        .exec(&format!("SELECT setseed({seed}); CALL fill({count})"));
    count
}

fn values_print_as_on(pg: Pg) {
    let rig = Rig::shared(pg);
    rig.upstream
        .exec(&[SAMPLING, SAMPLES, "CALL make_tables()"].concat());
    rig.upstream
        .exec("CREATE PUBLICATION everything FOR ALL TABLES");
    let (pgoutput, test_decoding) = (rig.pair("pgoutput"), rig.pair("test_decoding"));
    let count = fill(&rig);

    pgoutput
        .compare(TEXT)
        .shows(&["9.999999999999999e+22", "[-1:0][3:3][1:2]={{{"]);
    let binary = pgoutput.compare(BINARY);
    assert!(binary.sent.len() as u64 > 80 * count);
    pgoutput.compare_with(BINARY, &[("client_encoding", "LATIN1")]);
    // Two versions share the readers between them.
    for reader in READERS.into_iter().skip(pg.major as usize % 2).step_by(2) {
        test_decoding.compare_with("", &Vec::from_iter(SETTINGS.into_iter().zip(reader)));
    }
    if pg == Pg::V15 {
        let wal2json = rig.pair("wal2json");
        // For types in that schema, wal2json itself prints invalid JSON.
        rig.upstream.exec(r#"ALTER SCHEMA "Other" RENAME TO other"#);
        rig.upstream
            .exec("UPDATE samples SET type = replace(type, '\"Other\"', 'other'); CALL fill(2)");
        for options in ["\"format-version\" '1'", "\"format-version\" '2'"] {
            wal2json
                .compare(options)
                .shows(&["numeric(7,-2)", "interval day to second(1)"]);
        }
    }
}

#[test]
fn values_print_as_on_15() {
    values_print_as_on(Pg::V15);
}

#[test]
fn values_print_as_on_16() {
    values_print_as_on(Pg::V16);
}

#[test]
fn values_print_as_on_17() {
    values_print_as_on(Pg::V17);
}

#[test]
fn values_print_as_on_18() {
    values_print_as_on(Pg::V18);
}

#[test]
fn a_reader_that_sets_nothing_gets_its_databases_defaults() {
    let rig = Rig::shared(Pg::V17);
    rig.upstream.exec("CREATE DATABASE tuned");
    let tuned = rig.upstream.db("tuned");
    tuned.exec(
        "ALTER DATABASE tuned SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE tuned SET DateStyle = 'SQL, DMY';
         ALTER DATABASE tuned SET bytea_output = 'escape'; ALTER DATABASE tuned SET search_path = '';
         ALTER ROLE relay IN DATABASE tuned SET IntervalStyle = 'iso_8601';
         CREATE TYPE kind AS ENUM ('k'); CREATE TABLE t (a timestamptz, b bytea, c interval, d kind)",
    );
    let pair = rig.pair_in("tuned", "test_decoding", false);
    tuned.exec("INSERT INTO public.t VALUES ('2020-02-01 00:00+00', 'ab', '1 day', 'k')");
    pair.compare("").shows(&[
        "'01/02/2020 09:00:00 JST'",
        "'ab'",
        "'P1D'",
        "[public.kind]",
    ]);
    pair.compare_with("", &[("DateStyle", "Postgres")])
        .shows(&["Sat Feb 01 09:00:00 2020 JST"]);
    pair.compare_with("", &[("options", "-c timezone=UTC")])
        .shows(&["00:00:00 UTC"]);
    pair.compare_with("", &[("search_path", "public")])
        .shows(&["[kind]"]);
    tuned.exec("REVOKE USAGE ON SCHEMA public FROM PUBLIC");
    let pair = rig.pair_in("tuned", "test_decoding", false);
    tuned.exec("INSERT INTO public.t VALUES ('2020-02-01 00:00+00')");
    pair.compare_with("", &[("search_path", "public")])
        .shows(&["[public.kind]"]);
}

#[test]
fn identifiers_are_quoted_as_each_version_quotes_them() {
    for pg in Pg::ALL {
        let rig = Rig::shared(pg);
        let columns = "SELECT string_agg(quote_ident(word) || ' int', ', ') FROM pg_get_keywords()";
        let columns = rig.upstream.value(columns);
        rig.upstream.exec(&format!(
            r#"CREATE TABLE words ({columns}, "1a" int, "é" int, a$ int)"#
        ));
        let pair = rig.pair("test_decoding");
        rig.upstream.exec("INSERT INTO words DEFAULT VALUES");
        pair.compare("")
            .shows(&[" \"select\"[integer]", " abort[integer]"]);
    }
}
