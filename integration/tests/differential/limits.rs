//! What cannot be decoded exactly is named, and stops only the slots that would receive it.

use super::*;

const CREATE_SLOT: &str =
    "CREATE_REPLICATION_SLOT tried LOGICAL test_decoding (SNAPSHOT 'nothing')";

/// A base type whose output function the relay does not know.
const OPAQUE: &str = "CREATE TYPE opaque;
    CREATE FUNCTION opaque_in(cstring) RETURNS opaque STRICT LANGUAGE internal AS 'cash_in';
    CREATE FUNCTION opaque_out(opaque) RETURNS cstring STRICT LANGUAGE internal AS 'cash_out';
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
    reader.exec("DROP_REPLICATION_SLOT tried");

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

    let set_page_writes = |upstream: &mut Postgres, value| {
        upstream.set("full_page_writes", value);
        wait_until("a checkpoint had the setting", || {
            upstream.exec("CHECKPOINT");
            upstream.value("SELECT full_page_writes FROM pg_control_checkpoint()")
                == if value == "on" { "t" } else { "f" }
        });
    };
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
    rig.upstream
        .exec("ALTER TABLE t RENAME k TO n; INSERT INTO t VALUES (2)");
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
