//! A lost disk, and two servers on one prefix.

use std::collections::BTreeMap;

use crate::*;

const INSERT: &str = "INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 2000) i";

#[test]
fn a_lagging_slot_misses_no_row_when_the_disk_is_lost_and_the_upstream_recycles_wal() {
    let ((archive, network), server) = (behind_proxy("lost"), cluster().start());
    server.exec("CREATE TABLE t (id serial PRIMARY KEY, v text)");
    let mut relay = archiving(&archive, Walrelay::relay(&server)).start();
    relay.exec(CREATE);
    // A slot on the upstream itself would keep its WAL, so the judge is a relay without an archive.
    let judge = Walrelay::relay(&server)
        .set("primary_slot_name", "judge")
        .start();
    judge.exec(CREATE);
    relay
        .db("walrelay")
        .exec("ALTER SYSTEM SET wal_sender_timeout = '77s'");
    let mut open = server.connect();
    for round in 0..10 {
        server.exec(INSERT);
        server.exec(&format!(
            "ALTER TABLE t ADD COLUMN c{round} int DEFAULT {round}"
        ));
        write(&server, 1..=5);
    }
    open.exec("BEGIN; CREATE TABLE u AS SELECT 1 AS before");
    write(&server, 1..=10);
    catch_up(&relay, &server);
    wait_away(&relay, 12.0);
    relay.wait_archived();

    // The relay acknowledges WAL that the archive will never have.
    network.cut();
    let archived = relay.flush_lsn();
    open.exec("INSERT INTO u VALUES (2); COMMIT");
    server.exec("ALTER TABLE t DROP COLUMN c3");
    server.exec(INSERT);
    write(&server, 1..=30);
    let end = catch_up(&relay, &server);
    let acknowledged = format!(
        "SELECT restart_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = 'walrelay'"
    );
    server.wait_value(&acknowledged, "t");
    lose_disk(&mut relay);
    for _ in 0..3 {
        server.exec(INSERT);
        server.exec("SELECT pg_switch_wal()");
        catch_up(&judge, &server);
        server.exec("CHECKPOINT");
    }
    assert!(server.lsn(TRAILING) <= archived);
    let first = "SELECT min(name) FROM pg_ls_waldir()";
    assert!(
        server.value(first).as_str() > "000000010000000000000010",
        "nothing was recycled"
    );

    network.restore();
    let said = restore(&archive, &relay).ok();
    assert!(
        said.contains("restored a relay with 1 slot") && said.contains("fetched "),
        "{said}"
    );
    let files = files_under(&relay.data_dir());
    let restored: u64 = files
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    assert!((restored as f64) < 5.0 * MB, "{restored} bytes: {files:?}");
    relay.start();
    assert_eq!(relay.db("walrelay").value("SHOW wal_sender_timeout"), "77s");
    server.exec(INSERT);
    let end = catch_up(&relay, &server);
    catch_up(&judge, &server);
    let (found, expected) = (relay.rows(PEEK), judge.rows(PEEK));
    let rows = found
        .iter()
        .filter(|row| row.contains("table public.t: INSERT"))
        .count();
    assert_eq!(rows.to_string(), server.value("SELECT count(*) FROM t"));
    assert!(found == expected);
    wait_until("the second slot to follow", || server.lsn(TRAILING) >= end);
    assert!(!relay.data_dir().join("restored").exists());
}

#[test]
fn a_restore_fences_the_old_server_and_a_primary_goes_on_with_a_new_timeline() {
    // Segments of the usual size are archived in several parts.
    let (archive, network) = behind_proxy("fenced");
    let old = primary(&archive).set("wal_segment_size", "16MB").start();
    old.exec(CREATE);
    old.exec("CREATE DATABASE shop");
    let start = old.flush_lsn();
    write(&old, 1..=30);
    old.wait_archived();
    write(&old, 31..=110);
    old.wait_archived();
    network.cut();
    let archived = old.flush_lsn();
    write(&old, 111..=112);

    let direct = BUCKET.archive("fenced");
    let mut new = primary(&direct).create();
    let said = restore(&direct, &new).ok();
    assert!(
        said.contains(&format!(
            "committed after {archived} was not archived, and is lost"
        )),
        "{said}"
    );
    assert!(restore(&direct, &new).fails().contains("is not empty"));
    new.start();
    assert_eq!(new.physical().position().0, 2);
    assert!(wal(&new, start, archived) == wal(&old, start, archived));
    let lost = format!("START_REPLICATION SLOT s LOGICAL {}", old.flush_lsn());
    write(&new.db("shop"), 1..=3);
    write(&new, 111..=115);
    new.logical().error(&lost).is("55000", "abandoned timeline");

    network.restore();
    wait_state(&old, "refused");
    assert!(
        old.report()
            .contains("has been taken over by another server")
    );
    assert_delivers(&old, 112);
    new.stop();
    direct.command("verify").ok();
    std::fs::remove_dir_all(new.data_dir()).unwrap();
    restore(&direct, &new).ok();
    new.start();
    assert_delivers(&new, 115);
}

#[test]
fn a_failover_spares_a_restored_slot_only_if_its_consumer_cannot_have_been_past_it() {
    let (archive, mut first) = (BUCKET.archive("failover"), cluster().start());
    let mut second = cluster().standby_of(&first);
    let third = cluster().standby_of(&second);
    let upstream = conninfo_of(&[&first, &second, &third]);
    let builder = Walrelay::primary().args(&["--upstream", &upstream, "--auth", "trust"]);
    let mut relay = archiving(&archive, builder).start();
    relay.exec(CREATE);
    write(&first, 1..=20);
    let fail_over = |relay: &Walrelay, old: &mut Postgres, new: &Postgres| {
        catch_up(relay, old);
        let end = old.flush_lsn();
        new.wait_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
        wait_eq(1, || new.rows(TRAILING).len());
        old.stop();
        new.promote();
    };

    // Restored while the upstream is still on its timeline, the slot is as any other.
    catch_up(&relay, &first);
    relay.wait_archived();
    lose_disk(&mut relay);
    restore(&archive, &relay).ok();
    relay.start();
    wait_until("the slot to be bounded", || {
        !relay.data_dir().join("restored").exists()
    });
    fail_over(&relay, &mut first, &second);
    write(&second, 21..=40);
    catch_up(&relay, &second);
    wait_away(&relay, 5.0);
    assert_delivers(&relay, 40);
    relay.wait_archived();
    assert!(archive.command("verify").ok().contains("on timeline 2"));

    // The relay is lost together with the primary, so nothing shows how far it had sent.
    let end = catch_up(&relay, &second);
    third.wait_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    lose_disk(&mut relay);
    second.stop();
    third.promote();
    restore(&archive, &relay).ok();
    relay.start();
    relay.wait_value(
        "SELECT invalidation_reason FROM pg_replication_slots",
        "timeline_forked",
    );
    assert!(relay.report().contains("restored from an archive"));
}

#[test]
fn a_restore_brings_back_every_state_file() {
    let (archive, server) = (BUCKET.archive("files"), cluster().start());
    server.exec("CREATE DATABASE greek ENCODING 'WIN1253' LOCALE 'C' TEMPLATE template0");
    let mut relay = archiving(&archive, Walrelay::relay(&server)).start();
    relay.db("greek").exec(CREATE);
    server.db("greek").exec("CREATE TABLE t AS SELECT 1 AS v");
    let expected = relay.db("greek").rows(PEEK);
    relay.stop();
    let state_files = |relay: &Walrelay| {
        let read = |path: std::path::PathBuf| {
            let name = path.strip_prefix(relay.data_dir()).unwrap();
            (name.display().to_string(), std::fs::read(&path).unwrap())
        };
        let mut files = BTreeMap::from_iter(files_under(&relay.data_dir()).into_iter().map(read));
        files
            .retain(|name, bytes| bytes.starts_with(b"walrelay ") && !name.starts_with("archive/"));
        // A restore changes these.
        for name in ["control", "slots", "restored"] {
            files.remove(name);
        }
        files
    };
    let before = state_files(&relay);
    for kind in ["roles", "settings", "upstream", "learned/", "defaults/"] {
        assert!(before.keys().any(|name| name.starts_with(kind)), "{kind}");
    }
    std::fs::remove_dir_all(relay.data_dir()).unwrap();
    restore(&archive, &relay).ok();
    assert_eq!(state_files(&relay), before);
    let mut verify = Walrelay::command();
    (verify
        .envs(archive.variables())
        .arg("verify")
        .arg(relay.data_dir()))
    .ok();
    relay.start();
    assert_eq!(relay.db("greek").rows(PEEK), expected);
}

#[test]
fn a_new_slot_is_archived_without_waiting_for_archive_timeout() {
    let archive = BUCKET.archive("prompt");
    let mut server = primary(&archive).set("archive_timeout", "1h").start();
    wait_state(&server, "archiving");
    let before = BUCKET.get("prompt/manifest");
    server.exec(CREATE);
    wait_until("the slot", || BUCKET.get("prompt/manifest") != before);
    lose_disk(&mut server);
    assert!(restore(&archive, &server).ok().contains("with 1 slot"));
}

#[test]
fn a_restore_that_is_never_started_cannot_fill_the_upstreams_disk() {
    let (archive, server) = (BUCKET.archive("unused"), cluster().start());
    let builder = archiving(&archive, Walrelay::relay(&server));
    let relay = builder.set("archive_upstream_keep_size", "4MB").start();
    wait_eq(1, || server.rows(TRAILING).len());
    relay.wait_archived();
    restore(&archive, &primary(&archive).create()).ok();
    write(&server, 1..=40);
    let end = catch_up(&relay, &server);
    wait_state(&relay, "refused");
    wait_until("the second slot to give way", || {
        server.lsn(TRAILING).0 >= end.0 - (4 << 20)
    });
    assert!(server.lsn(TRAILING) < end);
}

#[test]
fn a_restore_that_cannot_read_the_index_leaves_the_archive_to_its_server() {
    let archive = BUCKET.archive("unread");
    let mut server = primary(&archive).start();
    server.wait_archived();
    server.stop();
    let manifest = BUCKET.get("unread/manifest");
    let keys = BUCKET.keys("unread");
    let pages = keys.iter().filter(|key| key.ends_with("-index"));
    pages.for_each(|page| BUCKET.put(page, b"damaged"));
    let said = restore(&archive, &primary(&archive).create()).fails();
    assert!(said.contains("-index\" is damaged"), "{said}");
    assert_eq!(BUCKET.get("unread/manifest"), manifest);
    server.start();
    server.wait_archived();
    archive.command("verify").ok();
}

#[test]
fn the_store_gets_wal_compressed_and_no_users_file() {
    let mut server = primary(&BUCKET.archive("packed")).start();
    let users = "walrelay SCRAM-SHA-256$4096:c2FsdA==$a2V5:a2V5 admin\n";
    std::fs::write(server.data_dir().join("users"), users).unwrap();
    server.exec("SELECT pg_logical_emit_message(true, 'p', repeat('wal', 1000000))");
    server.wait_archived();
    server.stop();
    let keys = BUCKET.keys("packed");
    assert!(!keys.iter().any(|key| key.ends_with("users")), "{keys:?}");
    let segments = keys.iter().filter(|key| key.contains("-wal-"));
    let sizes = Vec::from_iter(segments.map(|key| BUCKET.get(key).len()));
    assert!(
        sizes.len() >= 3 && sizes.iter().sum::<usize>() < 100_000,
        "{sizes:?}"
    );
}
