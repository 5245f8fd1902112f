//! `walrelay wal-fetch` as the `restore_command` of a real standby.

use std::os::unix::fs::PermissionsExt;

use crate::*;

#[test]
fn a_standby_replays_from_the_archive_alone_across_a_timeline_switch() {
    let (archive, mut first) = (BUCKET.archive("standby"), cluster().start());
    first.exec("CREATE TABLE t (v int)");
    let second = cluster().standby_of(&first);
    let upstream = conninfo_of(&[&first, &second]);
    let builder = Walrelay::primary().args(&["--upstream", &upstream, "--auth", "trust"]);
    let relay = archiving(&archive, builder).start();

    // The standby's user may not be able to reach the build directory.
    let (tools, built) = (disk_dir(), Walrelay::command().get_program().to_owned());
    std::fs::set_permissions(&tools, std::fs::Permissions::from_mode(0o755)).unwrap();
    let binary = tools.path().join("walrelay");
    (std::fs::hard_link(&built, &binary).or_else(|_| std::fs::copy(&built, &binary).map(drop)))
        .unwrap();
    let variables = archive
        .variables()
        .map(|(name, value)| format!("{name}={value}"));
    let (variables, url) = (variables.join(" "), &archive.url);
    let fetch = format!(
        "env -i {variables} {} wal-fetch --archive-url {url}",
        binary.display()
    );
    let standby = cluster().set("primary_conninfo", "");
    let mut standby =
        (standby.set("restore_command", &format!("{fetch} %f %p"))).standby_of(&first);

    first.exec("INSERT INTO t SELECT generate_series(1, 50000)");
    first.exec("SELECT pg_switch_wal()");
    standby.wait_value("SELECT count(*) FROM t", "50000");
    let end = catch_up(&relay, &first);
    second.wait_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    first.stop();
    second.promote();
    second.exec("INSERT INTO t SELECT generate_series(1, 50000)");
    second.exec("SELECT pg_switch_wal()");
    standby.wait_value("SELECT count(*) FROM t", "100000");

    // The segment that still grows is given out only on request.
    second.exec("INSERT INTO t VALUES (0)");
    catch_up(&relay, &second);
    relay.wait_archived();
    let name = second.value("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let absent = archive
        .command("wal-fetch")
        .arg(&name)
        .arg(tools.path().join("x"))
        .run();
    assert_eq!(absent.status.code(), Some(1));
    assert!(
        absent.stderr.contains("is not in the archive"),
        "{absent:?}"
    );
    standby.set("restore_command", &format!("{fetch} --partial %f %p"));
    standby.wait_value("SELECT count(*) FROM t", "100001");
}
