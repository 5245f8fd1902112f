//! `restore_command`: gaps that are filled from an archive.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use walrelay_integration::*;

use crate::*;

/// A directory that the servers' user may write to.
fn shared_dir() -> TempDir {
    let dir = scratch_dir();
    fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    dir
}

/// Archives with `command`, and keeps next to nothing for a slot.
fn archiving(pg: Pg, command: &str) -> PostgresBuilder {
    let cluster = cluster(pg).set("max_slot_wal_keep_size", "1MB");
    (cluster.set("archive_mode", "on")).set("archive_command", command)
}

fn copy_to(archive: &Path) -> String {
    format!("cp %p {}/%f", archive.display())
}

fn copy_from(archive: &Path) -> String {
    format!("cp {}/%f %p", archive.display())
}

/// Writes some segments, and has the server archive and remove them.
fn move_on(server: &Endpoint) {
    insert(server, 9000);
    let last = server.value("SELECT pg_walfile_name(pg_switch_wal())");
    let archived = format!("SELECT last_archived_wal >= '{last}' FROM pg_stat_archiver");
    server.wait_value(&archived, "t");
    server.exec("CHECKPOINT");
}

fn create_slot(relay: &Endpoint) {
    relay.exec("SELECT pg_create_logical_replication_slot('s', 'test_decoding')");
}

/// Waits until the relay streams, and checks that the slot has each row of `t` once.
#[track_caller]
fn assert_slot_has_all(relay: &Walrelay, server: &Endpoint) {
    insert(server, 1);
    catch_up(relay, server);
    wait_eq(200, || relay.http("/readyz").0);
    let inserts = "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL) \
                   WHERE data LIKE '%INSERT%'";
    relay.wait_value(inserts, &server.value("SELECT count(*) FROM t"));
    assert!(relay.log().contains("from the archive"));
    assert!(!relay.data_dir().join("fetching").exists());
}

/// A stopped relay with the slot `s`, and an upstream that has removed what it needs next.
fn with_gap(pg: Pg, archive_command: &str) -> (Postgres, Walrelay, Lsn) {
    let server = primary(archiving(pg, archive_command));
    let mut relay = following(&server);
    create_slot(&relay);
    insert(&server, 10);
    let end = catch_up(&relay, &server);
    relay.stop();
    move_on(&server);
    (server, relay, end)
}

fn segment(archive: &Path, lsn: Lsn) -> PathBuf {
    archive.join(format!("0000000100000000{:08X}", lsn.0 / SEGMENT))
}

#[test]
fn a_gap_fails_readiness_until_a_reload_brings_a_restore_command() {
    let archive = shared_dir();
    let (server, mut relay, _) = with_gap(Pg::V18, &copy_to(archive.path()));
    let config = relay.scratch().join("walrelay.toml");
    fs::write(&config, "").unwrap();
    relay.reconfigure(|options| options.args(&["--config", config.to_str().unwrap()]));
    relay.start();
    relay.process().wait_for_output("there is a gap in the WAL");
    let failures = || relay.metrics().sum("walrelay_upstream_failures_total");
    let before = failures();
    wait_until("it has tried again", || {
        let (status, why) = relay.http("/readyz");
        assert_eq!((status, &*why), (503, "there is a gap in the WAL\n"));
        failures() > before + 3.0
    });
    assert_eq!(relay.http("/healthz").0, 200);

    let command = copy_from(archive.path());
    let mut console = relay.db("walrelay").connect();
    let refused = console.error(&format!("ALTER SYSTEM SET restore_command = '{command}'"));
    refused.is("55P02", "cannot be changed");
    fs::write(&config, format!("restore_command = '{command}'")).unwrap();
    console.exec("SELECT pg_reload_conf()");
    assert_slot_has_all(&relay, &server);
}

#[test]
fn a_bad_archive_is_named_and_nothing_of_it_is_stored() {
    let archive = shared_dir();
    let (server, mut relay, end) = with_gap(Pg::V16, &copy_to(archive.path()));
    let [first, second] = [end, Lsn(end.0 + SEGMENT)].map(|at| segment(archive.path(), at));
    let good = [&first, &second].map(|path| fs::read(path).unwrap());
    let put = |path: &Path, bytes: &[u8]| {
        fs::write(path.with_extension("new"), bytes).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    let flipped = |bytes: &[u8], at: usize| {
        let mut bytes = bytes.to_vec();
        bytes[at] ^= 1;
        bytes
    };
    fs::remove_file(&first).unwrap();
    relay.reconfigure(|options| options.set("restore_command", &copy_from(archive.path())));
    relay.start();
    relay.process().wait_for_output("No such file or directory");
    put(&first, &good[0][..1000]);
    relay.process().wait_for_output("it has 1000 bytes");
    // The system identifier.
    put(&first, &flipped(&good[0], 24));
    relay.process().wait_for_output("is not the relay's");
    put(&second, &good[0]);
    put(&first, &good[0]);
    let name = second.file_name().unwrap().display();
    let complaint = format!("{name} from restore_command cannot be used");
    relay.process().wait_for_output(&complaint);
    // In the record that runs on into the next segment, or at the least in the last before it.
    put(&second, &flipped(&good[1], SEGMENT as usize - 9));
    relay.process().wait_for_output("checksum");
    assert_eq!(relay.http("/readyz").0, 503);

    put(&second, &good[1]);
    assert_slot_has_all(&relay, &server);
    let stored = segment(&relay.data_dir().join("wal"), Lsn(end.0 + SEGMENT));
    assert!(fs::read(stored).unwrap() == good[1]);
}

#[test]
fn the_upstream_finishes_the_record_in_which_the_archive_ends() {
    let archive = shared_dir();
    let (server, mut relay, _) = with_gap(Pg::V17, &copy_to(archive.path()));
    let mut conn = server.connect();
    // One record over several segments, of which the server then keeps only the last.
    let emit = "SELECT pg_logical_emit_message(true, 'long', repeat('x', 3000000))";
    let end = conn.lsn(emit);
    let last = segment(archive.path(), Lsn(end.0 - SEGMENT));
    let name = last.file_name().unwrap().display();
    let archived = format!("SELECT last_archived_wal >= '{name}' FROM pg_stat_archiver");
    server.wait_value(&archived, "t");
    conn.exec("CHECKPOINT");
    let kept = format!("SELECT count(*) FROM pg_ls_waldir() WHERE name = '{name}'");
    assert_eq!(conn.value(&kept), "0");
    relay.reconfigure(|options| options.set("restore_command", &copy_from(archive.path())));
    relay.start();
    assert_slot_has_all(&relay, &server);
}

#[test]
fn a_command_that_hangs_is_ended_with_its_children() {
    let archive = shared_dir();
    let (_server, mut relay, _) = with_gap(Pg::V15, &copy_to(archive.path()));
    let pids = archive.path().join("pids");
    let command = format!("sleep 80 & echo $! >>{}; wait", pids.display());
    relay.reconfigure(|options| {
        (options.set("restore_command", &command)).set("wal_receiver_timeout", "2s")
    });
    relay.start();
    let complaint = "it did not end within wal_receiver_timeout";
    relay.process().wait_for_output(complaint);
    let started = || fs::read_to_string(&pids).unwrap();
    wait_until("it runs again", || started().lines().count() > 1);
    relay.stop();
    let began = std::time::Instant::now();
    for pid in started().lines() {
        let stat = || fs::read_to_string(format!("/proc/{pid}/stat"));
        wait_until("it has ended", || !stat().is_ok_and(|s| s.contains(") S")));
    }
    assert!(began.elapsed().as_secs() < 40, "they ended by themselves");
}

#[test]
fn a_gap_across_two_promotions_is_filled() {
    let archive = shared_dir();
    let mut server = primary(archiving(Pg::V17, &copy_to(archive.path())));
    let address = Proxy::to(&server);
    let mut relay = following(&address);
    create_slot(&relay);
    relay.stop();
    for _ in 0..2 {
        move_on(&server);
        let next = cluster(Pg::V17).standby_of(&server);
        // Leaves the fork in the middle of a segment that the old primary never archives.
        insert(&server, 100);
        assert_same_data(&next, &server);
        server.crash();
        next.promote();
        server = next;
    }
    move_on(&server);
    fs::remove_file(server.data_dir().join("pg_wal/00000002.history")).unwrap();
    address.retarget(&server);
    relay.reconfigure(|options| options.set("restore_command", &copy_from(archive.path())));
    relay.start();
    assert_slot_has_all(&relay, &server);
    assert_eq!(relay.physical().position().0, 3);
}

#[test]
fn a_gap_is_filled_from_pgbackrest() {
    let home = shared_dir();
    let (config, dir) = (home.path().join("conf"), home.path().display());
    let tool = format!("pgbackrest --config={} --stanza=main", config.display());
    let server = primary(archiving(Pg::V15, &format!("{tool} archive-push %p")));
    let settings = format!(
        "[global]\nrepo1-path={dir}/repo\nlock-path={dir}/lock\nlog-level-file=off\n\
         [main]\npg1-path={}\npg1-port={}\npg1-user=postgres\n",
        server.data_dir().display(),
        server.port
    );
    fs::write(&config, settings).unwrap();
    let mut create = server.pg.server_command("/bin/sh");
    (create.env("PGHOST", "127.0.0.1").arg("-c"))
        .arg(format!("{tool} stanza-create"))
        .ok();
    let mut relay = following(&server);
    create_slot(&relay);
    relay.stop();
    move_on(&server);

    // pgBackRest tells which cluster is meant by a control file. Any copy of it will do.
    let stand_in = home.path().join("cluster/global");
    fs::create_dir_all(&stand_in).unwrap();
    let control = server.data_dir().join("global/pg_control");
    fs::copy(control, stand_in.join("pg_control")).unwrap();
    let command = format!("{tool} --pg1-path={dir}/cluster archive-get %f \"$PWD/%p\"");
    relay.reconfigure(|options| options.set("restore_command", &command));
    relay.start();
    assert_slot_has_all(&relay, &server);
}

#[test]
fn a_gap_is_filled_from_barman() {
    let home = shared_dir();
    let (config, dir) = (home.path().join("conf"), home.path().display());
    let incoming = shared_dir();
    let (server, mut relay, _) = with_gap(Pg::V15, &copy_to(incoming.path()));
    let user = Command::new("id").arg("-un").ok();
    let settings = format!(
        "[barman]\nbarman_user = {user}\nbarman_home = {dir}\nlog_file = {dir}/log\n\
         [main]\ndescription = test\nconninfo = {0}\nstreaming_conninfo = {0}\n\
         backup_method = postgres\narchiver = on\ncompression = gzip\n\
         incoming_wals_directory = {1}\n",
        server.conninfo(),
        incoming.path().display()
    );
    fs::write(&config, settings).unwrap();
    let tool = format!("barman --config {}", config.display());
    let archive = format!("{tool} archive-wal main");
    Command::new("sh").args(["-c", &archive]).ok();
    let command = format!("{tool} get-wal main %f >%p");
    relay.reconfigure(|options| options.set("restore_command", &command));
    relay.start();
    assert_slot_has_all(&relay, &server);
}
