//! Barman, which checks its replication slot over an ordinary connection.

use std::fs;
use std::process::Command;

use walrelay_integration::*;

#[test]
fn barman_checks_and_receives_wal_through_a_relay() {
    let postgres = Pg::V15.start();
    let relay = Walrelay::relay(&postgres).start();
    let home = scratch_dir();
    let config = home.path().join("barman.conf");
    let user = Command::new("id").arg("-un").ok();
    let (home_path, conninfo, programs) = (home.path().display(), relay.conninfo(), Pg::V15.bin());
    let settings = format!(
        "[barman]\nbarman_user = {user}\nbarman_home = {home_path}\nlog_file = {home_path}/log\n\
         [main]\ndescription = test\nconninfo = {conninfo}\nstreaming_conninfo = {conninfo}\n\
         backup_method = postgres\nstreaming_archiver = on\nslot_name = barman\npath_prefix = {}\n",
        programs.display()
    );
    fs::write(&config, settings).unwrap();
    let barman = |args: &[&str]| {
        let mut command = Command::new("barman");
        command.arg("--config").arg(&config).args(args).arg("main");
        command
    };

    barman(&["receive-wal", "--create-slot"]).ok();
    let mut receiver = barman(&["receive-wal"]).start();
    relay.wait_value(
        "SELECT active, restart_lsn IS NOT NULL FROM pg_replication_slots",
        "t|t",
    );
    assert_eq!(
        postgres.rows("SELECT slot_name FROM pg_replication_slots"),
        ["walrelay"]
    );
    postgres.exec("CREATE TABLE t ()");
    let segment = postgres.value("SELECT pg_walfile_name(pg_switch_wal())");
    // Barman archives a segment once the next has begun.
    let next = postgres.value("DROP TABLE t; SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    receiver.wait_until("the next segment", |_| {
        home.path()
            .join(format!("main/streaming/{next}.partial"))
            .exists()
    });
    barman(&["archive-wal"]).ok();
    assert!(
        home.path()
            .join("main/wals")
            .join(&segment[..16])
            .join(&segment)
            .exists()
    );

    let report = barman(&["check"]).ok();
    for item in [
        "PostgreSQL",
        "PostgreSQL streaming",
        "wal_level",
        "replication slot",
        "systemid coherence",
        "pg_receivexlog compatible",
        "receive-wal running",
    ] {
        assert!(
            report.contains(&format!("\t{item}: OK")),
            "{item} in {report}"
        );
    }
    let status = barman(&["replication-status"]).ok();
    assert!(
        status.contains("barman_receive_wal") && status.contains("Replication slot: barman"),
        "{status}"
    );
    receiver.stop(Signal::TERM);
}
