//! Which slot a relay takes upstream.

use std::fs;

use walrelay_integration::*;

use crate::*;

const SLOTS: &str = "SELECT slot_name FROM pg_replication_slots ORDER BY 1";

fn slot_name(relay: &Walrelay) -> String {
    relay.db("walrelay").value("SHOW primary_slot_name")
}

#[test]
fn a_second_relay_leaves_the_first_ones_slot_alone() {
    let server = primary(cluster(Pg::V18));
    let mut first = following(&server);
    let start = first.flush_lsn();
    first.stop();
    server.wait_value("SELECT active FROM pg_replication_slots", "f");
    let held = slot_position(&server);

    let mut second = following(&server);
    let name = slot_name(&second);
    assert!(name.starts_with("walrelay_"), "{name}");
    assert!(second.log().contains("drop that slot"));
    for _ in 0..3 {
        insert(&server, 3000);
        catch_up(&second, &server);
        server.exec("CHECKPOINT");
    }
    assert_eq!(slot_position(&server), held);
    first.start();
    assert_same_wal(&first, &server, start);

    // Each keeps its name, through a reload and after the other's has become free.
    second.db("walrelay").exec("SELECT pg_reload_conf()");
    assert_eq!(slot_name(&second), name);
    first.stop();
    second.kill();
    server.wait_value("SELECT bool_or(active) FROM pg_replication_slots", "f");
    server.exec("SELECT pg_drop_replication_slot('walrelay')");
    second.start();
    insert(&server, 1);
    catch_up(&second, &server);
    assert_eq!(server.rows(SLOTS), [name]);
}

#[test]
fn a_name_that_only_a_standby_has_is_taken() {
    let server = primary(cluster(Pg::V16));
    let standby = cluster(Pg::V16).standby_of(&server);
    standby.exec("SELECT pg_create_physical_replication_slot('walrelay')");
    let hosts = conninfo_of(&[&server, &standby]);
    let relay = Walrelay::primary().args(&["--upstream", &hosts, "--auth", "trust"]);
    let name = slot_name(&relay.start());
    assert_ne!(name, "walrelay");
    assert_eq!(server.rows(SLOTS), [name]);
}

#[test]
fn a_named_slot_is_taken_over_and_remembered() {
    let server = primary(cluster(Pg::V15));
    let mut relay = relay(&server).set("primary_slot_name", "mine").start();
    relay.stop();
    fs::remove_dir_all(relay.data_dir()).unwrap();
    relay.start();
    relay.reconfigure(|options| options.set("primary_slot_name", ""));
    relay.restart();
    insert(&server, 1);
    catch_up(&relay, &server);
    assert_eq!(server.rows(SLOTS), ["mine"]);

    relay.reconfigure(|options| options.set("primary_slot_name", "other"));
    relay.restart();
    (relay.process()).wait_for_output("was \"mine\" and is now \"other\"");
    assert!(!relay.log().contains("Patroni"));
}

#[test]
fn a_relay_that_lost_its_disk_decodes_without_waiting_for_a_checkpoint() {
    let server = primary(
        cluster(Pg::V18)
            .set("checkpoint_timeout", "1h")
            .set("max_wal_size", "1GB"),
    );
    let mut relay = relay(&server).set("primary_slot_name", "mine").start();
    insert(&server, 3000);
    catch_up(&relay, &server);
    relay.stop();
    server.wait_value("SELECT active FROM pg_replication_slots", "f");
    let is_past = "SELECT pg_walfile_name(restart_lsn) > redo_wal_file \
                   FROM pg_replication_slots, pg_control_checkpoint()";
    assert_eq!(server.value(is_past), "t");
    fs::remove_dir_all(relay.data_dir()).unwrap();
    relay.start();
    assert_eq!(server.rows(SLOTS), ["mine"]);
    relay.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    assert!(!relay.log().contains("next checkpoint"));
}

#[test]
fn a_slot_that_vanished_is_made_again_with_a_warning() {
    let server = primary(cluster(Pg::V17));
    let mut relay = following(&server);
    relay.stop();
    assert!(!relay.log().contains("ignore_slots"));
    server.wait_value("SELECT active FROM pg_replication_slots", "f");
    server.exec("SELECT pg_drop_replication_slot('walrelay')");
    relay.start();
    relay.process().wait_for_output("ignore_slots");
    assert_eq!(server.rows(SLOTS), ["walrelay"]);
}
