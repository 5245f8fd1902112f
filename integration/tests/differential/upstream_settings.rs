//! A database's first slot under settings of the upstream's that are in the relay's way.

use super::*;

/// None of these keeps PostgreSQL from making a slot, or changes what a stored default is.
const AWKWARD: [&str; 17] = [
    "array_nulls = off",
    "bytea_output = escape",
    "client_encoding = LATIN1",
    "DateStyle = 'SQL, DMY'",
    "debug_print_plan = on",
    "default_transaction_deferrable = on",
    "default_transaction_isolation = serializable",
    "default_transaction_read_only = on",
    "exit_on_error = on",
    "extra_float_digits = -15",
    "IntervalStyle = sql_standard",
    "quote_all_identifiers = on",
    "search_path = nowhere",
    "standard_conforming_strings = off",
    "TimeZone = 'Asia/Kolkata'",
    "transform_null_equals = on",
    "xmloption = document",
];

#[test]
fn defaults_from_before_the_first_slot_do_not_depend_on_settings() {
    for (pg, owner) in [(Pg::V15, "DATABASE postgres"), (Pg::V18, "ROLE relay")] {
        let rig = Rig::start(pg);
        let mut admin = rig.upstream.connect();
        admin.exec(
            r"CREATE TABLE t (k int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1);
              ALTER TABLE t ADD a text[] DEFAULT ARRAY['é\', NULL, 'NULL'], ADD b bytea DEFAULT '\x5c00ff',
                ADD c timestamptz DEFAULT '2020-01-02 03:04:05.6Z', ADD d date DEFAULT '0001-02-03 BC',
                ADD e float8 DEFAULT 0.1::float8 + 0.2, ADD f interval DEFAULT '-1 day +2 hours',
                ADD g xml DEFAULT 'not <a/> document', ADD h money DEFAULT -1.5, ADD i regclass DEFAULT 't',
                ADD j varchar DEFAULT '€', ADD l point DEFAULT point(0.1::float8 + 0.2, 1)",
        );
        for setting in AWKWARD {
            admin.exec(&format!("ALTER {owner} SET {setting}"));
        }
        admin.exec("CHECKPOINT");
        let reader = rig.reader("postgres");
        assert_eq!(reader.logical().query(CREATE_SLOT).ok().notices, []);
        admin.exec(&format!("ALTER {owner} RESET ALL"));

        let pair = rig.pair("test_decoding");
        admin.exec("DELETE FROM t");
        let shown = [r#",NULL,"NULL"}"#, "0.30000000000000004", "<a/>", "€"];
        pair.compare("").shows(&shown);
    }
}

#[test]
fn settings_of_the_relays_role_do_not_reach_other_roles() {
    let rig = Rig::with(Pg::V16.cluster().set("timezone", "Asia/Tokyo"), |relay| {
        relay
    });
    rig.upstream.exec(
        "ALTER ROLE relay SET timezone = 'America/Lima'; ALTER ROLE relay SET search_path = '';
         ALTER ROLE relay IN DATABASE postgres SET bytea_output = escape",
    );
    let mut pair = rig.pair("test_decoding");
    rig.upstream.exec(
        "CREATE TYPE mood AS ENUM ('ok');
         CREATE TABLE t AS SELECT 'ok'::mood, timestamptz '2020-01-02 00:00Z', bytea 'A'",
    );
    pair.compare("")
        .shows(&["[public.mood]", "19:00:00-05", "'A'"]);
    pair.native = pair.native.login("postgres", None);
    pair.relay = pair.relay.login("postgres", None);
    pair.compare("").shows(&["[mood]", "09:00:00+09", "x41"]);
}

#[test]
fn time_outs_of_the_relays_role_do_not_end_a_slots_creation() {
    let rig = Rig::start(Pg::V17);
    let mut writer = rig.upstream.connect();
    writer.exec("CREATE TABLE t (k int)");
    for name in [
        "statement",
        "lock",
        "transaction",
        "idle_session",
        "idle_in_transaction_session",
    ] {
        writer.exec(&format!("ALTER ROLE relay SET {name}_timeout = 1"));
    }
    let mut reader = rig.reader("postgres").logical();
    reader.exec(CREATE_SLOT);

    writer.exec("BEGIN; INSERT INTO t VALUES (1)");
    reader.send_query("CREATE_REPLICATION_SLOT second LOGICAL pgoutput (SNAPSHOT 'export')");
    let blocked = "SELECT count(*) FROM pg_stat_activity \
                   WHERE wait_event = 'transactionid' AND now() - query_start > '50 ms'";
    rig.upstream.wait_value(blocked, "1");
    writer.exec("COMMIT");
    let snapshot = reader.reply().ok().rows[0][2].clone().unwrap();
    writer.exec(&format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{snapshot}'"
    ));
    assert_eq!(writer.value("SELECT count(*) FROM t"), "1");
}

#[test]
fn the_first_slot_after_pg_upgrade_is_made_at_once() {
    let mut old = Pg::V17.start();
    old.exec("CREATE TABLE t (k int)");
    old.stop();
    let mut new = Pg::V18.cluster().initdb("--no-data-checksums").start();
    new.stop();
    let work = new.data_dir().parent().unwrap().to_owned();
    let mut upgrade = Pg::V18.server_command("pg_upgrade");
    upgrade.current_dir(&work).args(["-U", "postgres", "-N"]);
    upgrade.arg("-b").arg(Pg::V17.bin()).arg("-s").arg(&work);
    upgrade.arg("-d").arg(old.data_dir());
    upgrade.arg("-D").arg(new.data_dir());
    upgrade.args([format!("-p{}", old.port), format!("-P{}", new.port)]);
    upgrade.ok();
    new.start();
    new.exec("VACUUM ANALYZE");
    let had_images = "SELECT full_page_writes FROM pg_control_checkpoint()";

    let rig = Rig::over(new, |relay| relay);
    let reply = rig.reader("postgres").logical().query(CREATE_SLOT);
    assert_eq!(reply.ok().notices, []);
    let pair = rig.pair("test_decoding");
    rig.upstream
        .exec("ALTER TABLE t RENAME k TO n; INSERT INTO t VALUES (1)");
    pair.compare("").shows(&["n[integer]:1"]);
    assert_eq!(rig.upstream.value(had_images), "f");
}

#[test]
fn a_first_slot_waits_for_a_checkpoint_after_ddl_without_page_images() {
    let mut rig = Rig::with(Pg::V15.cluster().set("full_page_writes", "off"), |relay| {
        relay
    });
    rig.upstream.exec("CREATE DATABASE calm");
    rig.upstream.exec("CHECKPOINT");
    rig.upstream.exec("CREATE TABLE t (k int)");
    rig.upstream.set("full_page_writes", "on");
    rig.upstream.wait_value("SHOW full_page_writes", "on");

    let calm = "SELECT pg_create_logical_replication_slot('calm', 'pgoutput')";
    rig.reader("calm").exec(calm);
    seeding::first_slot_waits_for_a_checkpoint(&mut rig, "while full_page_writes was off");
}
