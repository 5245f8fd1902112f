//! What cannot be decoded exactly is named, and stops only the slots that would receive it.

use super::*;

/// A base type whose output function the relay does not know.
const OPAQUE: &str = "CREATE TYPE opaque;
    CREATE FUNCTION opaque_in(cstring) RETURNS opaque STRICT LANGUAGE internal AS 'cash_in';
    CREATE FUNCTION opaque_out(opaque) RETURNS cstring STRICT LANGUAGE internal AS 'void_out';
    CREATE TYPE opaque (INPUT = opaque_in, OUTPUT = opaque_out, LIKE = money)";

#[test]
fn an_unknown_type_is_announced_and_stops_the_slot_before_its_transaction() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(OPAQUE);
    rig.upstream
        .exec("CREATE TABLE plain (k int); CREATE TABLE odd (k int, secret opaque)");
    let mut reader = rig.reader("postgres").logical();
    let notices = reader.query(CREATE_SLOT).ok().notices;
    notices[0].is("0A000", "column \"secret\" of table \"public.odd\"");
    reader.exec("DROP_REPLICATION_SLOT first");

    let stopped = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO plain VALUES (1)");
    rig.upstream
        .exec("INSERT INTO plain VALUES (2); INSERT INTO odd VALUES (3, '4')");
    let later = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO plain VALUES (5)");

    let (native, relay) = stopped.read("", &[]);
    assert_eq!(relay.sent, native.sent[..3]);
    let error = relay.error.unwrap();
    ["odd", "secret", "opaque"]
        .iter()
        .for_each(|part| assert!(format!("{error:?}").contains(part), "{error:?}"));
    assert!(!error.hint.is_empty());
    later.compare("").shows(&["k[integer]:5"]);
}

#[test]
fn each_unknown_type_among_many_columns_is_announced_once() {
    let rig = Rig::shared(Pg::V18);
    rig.upstream.exec(OPAQUE);
    let columns = String::from_iter((0..900).map(|column| format!(", c{column} int")));
    for table in 0..8 {
        rig.upstream
            .exec(&format!("CREATE TABLE t{table} (secret opaque{columns})"));
    }
    let mut reader = rig.reader("postgres").logical();
    let notices = reader.query(CREATE_SLOT).ok().notices;
    reader.exec("DROP_REPLICATION_SLOT first");
    assert_eq!(notices.len(), 8);
    for (table, notice) in notices.iter().enumerate() {
        notice.is("0A000", &format!("of table \"public.t{table}\""));
    }
}

/// Returns after a checkpoint that has the setting.
fn set_page_writes(upstream: &mut Postgres, value: &str) {
    upstream.set("full_page_writes", value);
    let is_set = format!("SELECT full_page_writes = '{value}' FROM pg_control_checkpoint()");
    wait_until("a checkpoint had the setting", || {
        upstream.exec("CHECKPOINT");
        upstream.value(&is_set) == "t"
    });
}

#[test]
fn page_writes_turned_off_are_reported_at_once_and_stop_no_slot_without_ddl() {
    const WARNING: &str = "has been turned off on the upstream";
    let warnings_of_a_new_slot = |rig: &Rig| {
        let mut reader = rig.reader("postgres").logical();
        let notices = reader.query(CREATE_SLOT).ok().notices;
        reader.exec("DROP_REPLICATION_SLOT first");
        for notice in &notices {
            notice.is("55000", WARNING);
        }
        notices.len()
    };
    for pg in [Pg::V15, Pg::V18] {
        let mut rig = Rig::start(pg);
        rig.upstream.exec("CREATE TABLE t (k int)");
        let pair = rig.pair("test_decoding");
        assert_eq!(warnings_of_a_new_slot(&rig), 0);

        // No checkpoint follows, so the record of the change has to tell.
        rig.upstream.set("full_page_writes", "off");
        wait_until("the relay's log had the warning", || {
            rig.upstream.exec("INSERT INTO t VALUES (1)");
            rig.relay.log().contains(WARNING)
        });
        assert_eq!(warnings_of_a_new_slot(&rig), 1);
        set_page_writes(&mut rig.upstream, "off");
        pair.compare("").shows(&["k[integer]:1"]);
        rig.relay.restart();
        assert_eq!(warnings_of_a_new_slot(&rig), 1);

        set_page_writes(&mut rig.upstream, "on");
        rig.upstream
            .exec("ALTER TABLE t RENAME k TO n; INSERT INTO t VALUES (2)");
        pair.compare("").shows(&["n[integer]:2"]);
        assert_eq!(warnings_of_a_new_slot(&rig), 0);
    }
}

#[test]
fn wrong_settings_are_refused_at_creation_and_stop_slots_later() {
    let mut rig = Rig::with(Pg::V15.cluster().set("wal_level", "replica"), |relay| relay);
    let reader = rig.reader("postgres");
    reader.logical().error(CREATE_SLOT).is("55000", "wal_level");
    rig.upstream.set("wal_level", "logical");
    rig.upstream.set("full_page_writes", "off");
    rig.upstream.restart();
    reader
        .logical()
        .error(CREATE_SLOT)
        .is("55000", "full_page_writes");

    set_page_writes(&mut rig.upstream, "on");
    rig.upstream.exec("CREATE TABLE t (k int)");
    rig.upstream.exec("CREATE DATABASE calm");
    let (pair, calm) = (
        rig.pair("test_decoding"),
        rig.pair_in("calm", "test_decoding", false),
    );
    rig.upstream.db("calm").exec("CREATE TABLE t (k int)");
    set_page_writes(&mut rig.upstream, "off");
    rig.upstream.exec("INSERT INTO t VALUES (1)");
    // No WAL has an image of the page that lists the dictionaries.
    rig.upstream.exec(
        "ALTER TABLE t RENAME k TO n; ALTER TEXT SEARCH DICTIONARY simple RENAME TO plain;
         INSERT INTO t VALUES (2)",
    );
    rig.upstream.db("calm").exec("INSERT INTO t VALUES (3)");
    let (native, relay) = pair.read("", &[]);
    assert_eq!(relay.sent, native.sent[..3]);
    relay.error.unwrap().is("55000", "full_page_writes");
    calm.compare("").shows(&["k[integer]:3"]);

    set_page_writes(&mut rig.upstream, "on");
    let anew = rig.pair("test_decoding");
    rig.upstream.exec("INSERT INTO t VALUES (4)");
    anew.compare("").shows(&["n[integer]:4"]);
    pair.read_relay("")
        .error
        .unwrap()
        .is("55000", "full_page_writes");

    rig.upstream.exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_type = 'logical'");
    rig.upstream.set("wal_level", "replica");
    rig.upstream.restart();
    let stopped = anew.read_relay("");
    stopped
        .shows(&["n[integer]:4"])
        .error
        .as_ref()
        .unwrap()
        .is("55000", "wal_level");
}

#[test]
fn an_unknown_default_stops_the_slots_that_need_it_before_the_transaction() {
    let rig = Rig::shared(Pg::V15);
    rig.upstream.exec("CREATE DATABASE defaulted");
    let upstream = rig.upstream.db("defaulted");
    upstream.exec(
        "CREATE DOMAIN d AS int; CREATE TABLE o (i int); CREATE TABLE m (i int);
         ALTER TABLE m REPLICA IDENTITY FULL; INSERT INTO m VALUES (1), (2);
         ALTER TABLE m ADD a d[] DEFAULT '{1}';
         CREATE PUBLICATION whole FOR TABLE o, m; CREATE PUBLICATION other FOR TABLE o;
         CREATE PUBLICATION inserts FOR TABLE o, m WITH (publish = 'insert')",
    );
    // DDL since the last checkpoint would be replayed, and give the default away.
    upstream.exec("CHECKPOINT");
    let [text, json, binary] = ["test_decoding", "wal2json", "pgoutput"]
        .map(|plugin| rig.pair_in("defaulted", plugin, false));
    let publication = |name| format!("proto_version '1', publication_names '{name}'");
    upstream.exec("INSERT INTO m VALUES (3)");
    let readers = [
        (&text, String::new()),
        (&json, "\"format-version\" '2'".to_owned()),
        (&binary, publication("whole")),
    ];
    let before = readers
        .each_ref()
        .map(|(pair, options)| pair.compare(options));
    upstream.exec("INSERT INTO o VALUES (1); DELETE FROM m WHERE i = 1");
    let past = upstream.flush_lsn();
    upstream.exec("VACUUM FULL m");
    for ((pair, options), before) in readers.iter().zip(before) {
        let stopped = pair.read_relay(options);
        assert_eq!(stopped.sent, before.sent);
        let error = stopped.error.unwrap();
        error.is("0A000", "column \"a\" in older rows");
        assert!(error.hint.contains("pg_replication_slot_advance"));
    }
    binary.compare(&publication("other"));
    binary.compare(&publication("inserts"));

    upstream.exec("DELETE FROM m WHERE i = 2");
    let advance = format!(
        "SELECT pg_replication_slot_advance('{}', '{past}')",
        text.slot
    );
    text.relay.logical().exec(&advance);
    let resumed = text.read_relay("");
    resumed.shows(&["DELETE: i[integer]:2 a[d[]]:'{1}'"]);
    assert_eq!(resumed.error, None);
}

#[test]
fn an_undecodable_prepare_stops_only_the_slots_that_would_be_sent_it() {
    let rig = Rig::start(Pg::V18);
    let [plain, two_phase] = [false, true].map(|on| rig.pair_in("postgres", "test_decoding", on));
    // PostgreSQL reads only the first `relnatts` columns, where the relay finds one missing.
    play(
        &rig.upstream,
        "CREATE TABLE t (k int); CREATE TABLE gap (k int, x int, y int)
         UPDATE pg_class SET relnatts = 1 WHERE relname = 'gap'
         DELETE FROM pg_attribute WHERE attrelid = 'gap'::regclass AND attname = 'x'
         BEGIN; INSERT INTO gap VALUES (1); PREPARE TRANSACTION 'undone'
         ROLLBACK PREPARED 'undone'
         INSERT INTO t VALUES (2)",
    );
    let before = plain.compare("");
    before.shows(&["k[integer]:2"]);
    let error = two_phase.read_relay("").error.unwrap();
    error.is("55000", "lacks column 2");

    play(
        &rig.upstream,
        "BEGIN; INSERT INTO gap VALUES (3); PREPARE TRANSACTION 'done'
         COMMIT PREPARED 'done'",
    );
    let stopped = plain.read_relay("");
    assert_eq!(stopped.sent, before.sent);
    stopped.error.unwrap().is("55000", "lacks column 2");
}

#[test]
fn a_table_with_too_many_large_types_stops_only_its_own_readers() {
    let rig = Rig::shared(Pg::V18);
    let list = |count: usize, ty: &str| {
        let fields: Vec<_> = (1..=count).map(|n| format!("c{n} {ty}")).collect();
        fields.join(", ")
    };
    rig.upstream.exec(&format!(
        "CREATE TYPE line300 AS ({}); CREATE TYPE square AS ({}); CREATE TABLE vast ({})",
        list(300, "int"),
        list(300, "line300"),
        list(8, "square")
    ));
    rig.upstream
        .exec("CREATE TABLE plain (k int); CREATE PUBLICATION plain FOR TABLE plain");
    let mut reader = rig.reader("postgres").logical();
    let notices = reader.query(CREATE_SLOT).ok().notices;
    reader.exec("DROP_REPLICATION_SLOT first");
    assert_eq!(notices.len(), 6);
    notices[0].is("0A000", "column \"c3\" of table \"public.vast\"");

    let (stopped, other) = (rig.pair("test_decoding"), rig.pair("pgoutput"));
    rig.upstream.exec("INSERT INTO vast (c3.c1.c1) VALUES (1)");
    rig.upstream.exec("INSERT INTO plain VALUES (1)");
    other.compare("proto_version '1', publication_names 'plain'");
    stopped.read_relay("").error.unwrap().is("0A000", "c3");
}
