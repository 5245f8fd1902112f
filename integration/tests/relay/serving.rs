//! Standbys and base backups.

use std::path::Path;
use std::process::Command;

use walrelay_integration::*;

use crate::*;

fn basebackup(pg: Pg, from: &Endpoint, to: &Path) -> Command {
    let mut command = pg.server_command("pg_basebackup");
    command.args([
        "-d",
        &from.conninfo(),
        "-w",
        "--checkpoint=fast",
        "--no-sync",
        "-D",
    ]);
    command.arg(to);
    command
}

#[test]
fn a_base_backup_yields_a_standby_that_follows_the_relay() {
    for pg in Pg::ALL {
        let server = primary(cluster(pg));
        let relay = following(&server);
        insert(&server, 1000);
        let mut standby = pg.cluster().create(|data| {
            basebackup(pg, &relay, data)
                .args(["-X", "stream", "-R", "-C", "-S", "one"])
                .ok();
        });
        standby.start();
        insert(&server, 3000);
        assert_same_data(&standby, &server);
        assert_eq!(
            server.rows("SELECT slot_name FROM pg_replication_slots"),
            ["walrelay"]
        );
        relay.wait_value(
            "SELECT slot_name, active FROM pg_replication_slots",
            "one|t",
        );
        server.wait_value(
            "SELECT application_name FROM pg_stat_replication",
            "walrelay",
        );
    }
}

#[test]
fn an_incremental_backup_passes_through() {
    let pg = Pg::V17;
    let server = primary(cluster(pg).set("summarize_wal", "on"));
    let relay = following(&server);
    let mut restored = pg.cluster().create(|data| {
        let (full, changes) = (data.with_file_name("full"), data.with_file_name("changes"));
        basebackup(pg, &relay, &full).ok();
        insert(&server, 1000);
        let manifest = full.join("backup_manifest");
        basebackup(pg, &relay, &changes)
            .arg("--incremental")
            .arg(manifest)
            .ok();
        let mut combine = pg.server_command("pg_combinebackup");
        combine
            .args([&full, &changes])
            .args(["--no-sync", "-o"])
            .arg(data)
            .ok();
    });
    restored.start();
    assert_same_data(&restored, &server);
}

#[test]
fn a_backup_waits_for_the_relay_to_reach_its_start() {
    let server = primary(cluster(Pg::V18));
    let relay = following(&server);
    // Other senders may not have ended yet.
    server.wait_value(
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'walsender'",
        "1",
    );
    let sender = Paused::new(&server, "walsender");
    insert(&server, 6000);
    let mut backup = relay.physical();
    backup.send_query("BASE_BACKUP (CHECKPOINT 'fast')");
    server.wait_value(
        "SELECT phase FROM pg_stat_progress_basebackup",
        "streaming database files",
    );
    let was_early = backup.has_input();
    sender.signal(Signal::CONT);
    assert!(!was_early);
    assert_eq!(backup.read().unwrap().tag, b'T');

    drop(backup);
    server.wait_value("SELECT count(*) FROM pg_stat_progress_basebackup", "0");
    let mut conn = relay.physical();
    conn.error("BASE_BACKUP (NONSENSE)").is("42601", "nonsense");
    conn.exec("IDENTIFY_SYSTEM");
}

#[test]
fn a_backup_that_starts_before_the_relays_oldest_wal_is_refused() {
    let server = primary(cluster(Pg::V16));
    let standby = server.pg.cluster().standby_of(&server);
    let relay = relay(&standby).set("max_wal_size", "2MB").start();
    insert(&server, 20_000);
    catch_up(&relay, &server);
    relay.db("walrelay").exec("CHECKPOINT");
    // A standby's backup starts at the primary's last checkpoint.
    let error = relay.physical().error("BASE_BACKUP (CHECKPOINT 'fast')");
    error.is("55000", "before the relay's oldest WAL");
    server.exec("CHECKPOINT");
    catch_up(&relay, &server);
    standby.wait_value(
        "SELECT pg_last_wal_replay_lsn() = pg_last_wal_receive_lsn()",
        "t",
    );
    server.pg.cluster().standby_of(&relay);
}

#[test]
fn the_oldest_xmin_goes_upstream_and_a_slots_outlasts_its_standby() {
    let server = primary(cluster(Pg::V18));
    let mut relay = following(&server);
    relay
        .physical()
        .exec("CREATE_REPLICATION_SLOT kept PHYSICAL (RESERVE_WAL)");
    let start = |name, value| {
        let feeding_back = server.pg.cluster().set("hot_standby_feedback", "on");
        let builder = feeding_back.set("wal_receiver_status_interval", "1s");
        builder.set(name, value).standby_of(&relay)
    };
    let mut with_slot = start("primary_slot_name", "kept");
    let mut with_temporary = start("wal_receiver_create_temp_slot", "on");
    let mut without = start("primary_slot_name", "");
    let hold = |standby: &Postgres| {
        insert(&server, 1);
        assert_same_data(standby, &server);
        let mut reader = standby.connect();
        reader.exec("BEGIN ISOLATION LEVEL REPEATABLE READ");
        (
            reader.value("SELECT pg_snapshot_xmin(pg_current_snapshot())"),
            reader,
        )
    };
    let xmin = "SELECT xmin FROM pg_replication_slots";
    let held = [hold(&without), hold(&with_temporary), hold(&with_slot)];
    insert(&server, 1);
    server.wait_value(xmin, &held[0].0);
    without.crash();
    server.wait_value(xmin, &held[1].0);
    with_temporary.crash();
    server.wait_value(xmin, &held[2].0);

    with_slot.crash();
    relay.restart();
    insert(&server, 1);
    let end = catch_up(&relay, &server);
    wait_until("the relay reports again", || slot_position(&server) >= end);
    assert_eq!(server.value(xmin), held[2].0);
    relay.physical().exec("DROP_REPLICATION_SLOT kept");
    server.wait_value(xmin, "");
}

#[test]
fn pg_recvlogical_needs_no_connection_to_the_upstream() {
    let mut upstream = Pg::V18.start();
    let relay = Walrelay::relay(&upstream).start();
    relay.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
    upstream.exec("SELECT pg_logical_emit_message(true, 'p', 'stored')");
    upstream.stop();

    let mut command = RecvLogical::new(Pg::V18, &relay, "s").command();
    let mut consumer = command.args(["--start", "--no-loop", "--file=-"]).start();
    consumer.wait_for_output("content:stored");
}
