//! Users' base types that borrow the functions of built-in ones.

use walrelay_integration::Pg;
use walrelay_integration::differential::Rig;

use crate::{BINARY, SAMPLES, SAMPLING, TEXT, fill};

/// `borrow` makes a type of internal functions, given as options of `CREATE TYPE`.
const BORROW: &str = "
    CREATE PROCEDURE borrow(name text, model regtype, functions jsonb) LANGUAGE plpgsql AS $$
    DECLARE role text; symbol text; options text := '';
    BEGIN
        EXECUTE format('CREATE TYPE %s', name);
        FOR role, symbol IN SELECT * FROM jsonb_each_text(jsonb_strip_nulls(functions)) LOOP
            EXECUTE format('CREATE FUNCTION %s_%s%s LANGUAGE internal IMMUTABLE STRICT AS %L', name, role,
                format(CASE role
                    WHEN 'input' THEN '(cstring, oid, int) RETURNS %s'
                    WHEN 'output' THEN '(%s) RETURNS cstring'
                    WHEN 'send' THEN '(%s) RETURNS bytea'
                    WHEN 'typmod_in' THEN '(cstring[]) RETURNS int'
                    ELSE '(int) RETURNS cstring'
                END, name), symbol);
            options := options || format('%s = %s_%1$s, ', role, name);
        END LOOP;
        EXECUTE format('CREATE TYPE %s (%s LIKE = %s)', name, options, model);
    END $$;";

/// Replaces the samples with a copy of each built-in base type, and of its modifier if it has one.
const COPY_SAMPLES: &str = r"
    CREATE FUNCTION symbol(regproc) RETURNS text RETURN (SELECT prosrc FROM pg_proc WHERE oid = $1);
    DELETE FROM samples WHERE (SELECT typtype FROM pg_type WHERE oid = to_regtype(type)) <> 'b'
        OR type ~ '^interval ';
    DO $$ DECLARE t record; BEGIN
        FOR t IN SELECT * FROM samples JOIN pg_type ON oid = to_regtype(type) LOOP
            CALL borrow('copy_' || t.id, t.oid, jsonb_build_object(
                'input', symbol(t.typinput), 'output', symbol(t.typoutput), 'send', symbol(t.typsend),
                'typmod_in', symbol(t.typmodin), 'typmod_out', symbol(t.typmodout)));
        END LOOP;
    END $$;
    UPDATE samples SET type = 'copy_' || id || coalesce(substring(type FROM '\(.*\)'), '');
    CALL make_tables(); CREATE PUBLICATION everything FOR ALL TABLES";

#[test]
fn a_copy_of_each_builtin_type_prints_alike() {
    for pg in [Pg::V15, Pg::V18] {
        let rig = Rig::shared(pg);
        rig.upstream
            .exec(&[SAMPLING, SAMPLES, BORROW, COPY_SAMPLES].concat());
        let (pgoutput, test_decoding) = (rig.pair("pgoutput"), rig.pair("test_decoding"));
        let wal2json = (pg == Pg::V15).then(|| rig.pair("wal2json"));
        let count = fill(&rig);
        pgoutput.compare(TEXT).shows(&["-$0.05", "pg_class"]);
        assert!(pgoutput.compare(BINARY).sent.len() as u64 > 60 * count);
        test_decoding.compare("");
        if let Some(wal2json) = wal2json {
            (wal2json.compare("")).shows(&["(7,-2)", "(3) with time zone", "(12)"]);
        }
    }
}

#[test]
fn each_function_is_borrowed_on_its_own() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec(BORROW);
    rig.upstream.exec(
        r#"CALL borrow('mixed', 'interval', '{"input": "interval_in", "output": "uuid_out", "send": "point_send"}');
           CALL borrow('timed', 'text', '{"input": "textin", "output": "textout", "typmod_in": "bittypmodin"}');
           CALL borrow('odd', 'text',
               '{"input": "textin", "output": "textout", "typmod_in": "bittypmodin", "typmod_out": "date_out"}');
           CALL borrow('wide', 'int8', '{"input": "int4in", "output": "int4out"}');
           CREATE TABLE t (m mixed, ms mixed[], s timed(5), o odd); CREATE PUBLICATION everything FOR ALL TABLES"#,
    );
    let (pgoutput, wal2json) = (rig.pair("pgoutput"), rig.pair("wal2json"));
    rig.upstream
        .exec("INSERT INTO t VALUES ('255 days', '{1 month}', 'a', 'b')");
    pgoutput.compare(TEXT).shows(&["-ff00-"]);
    pgoutput.compare(BINARY).shows(&["\0\0\0\x01\0\0\0\0"]);
    wal2json.compare("").shows(&["timed(5)"]);

    rig.upstream
        .exec("CREATE TABLE named AS SELECT NULL::odd(3)");
    let error = wal2json.read_relay("").error.expect("a stop");
    assert!(error.detail.contains("modifier of type public.odd"));
    wal2json.compare("\"include-types\" 'off'");

    rig.upstream
        .exec("CREATE TABLE misread AS SELECT '1'::wide");
    let error = pgoutput.read_relay(TEXT).error.expect("a stop");
    error.is("0A000", "column \"wide\" of table \"public.misread\"");
}
