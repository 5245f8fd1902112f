//! A promoted standby logs a page's image only if the page is older than its last restartpoint.
//! With its checkpointer stopped it makes none, so it changes catalog pages without their images.

use super::*;

const REREAD: &str = "reading older WAL";

/// Changes pages of a database's catalogs and of a shared one, and leaves them checkpoints behind.
fn change_catalogs(old: &Endpoint) {
    old.exec("ALTER TABLE t ADD a text; CREATE ROLE a; CREATE SCHEMA a");
    for _ in 0..3 {
        old.exec("CHECKPOINT");
    }
}

fn change_them_again(new: &Endpoint) {
    new.exec("ALTER TABLE t RENAME a TO b; ALTER ROLE a RENAME TO b; DROP SCHEMA a");
    new.exec("TRUNCATE t; INSERT INTO t VALUES (1, 'x')");
}

fn rows(relay: &Walrelay, upstream: &Endpoint) -> Vec<String> {
    let end = catch_up(relay, upstream);
    inserts(&mut stream(relay, "s"), end)
}

#[test]
fn pages_outlast_their_wal_and_restarts_of_the_relay() {
    for pg in [Pg::V15, Pg::V18] {
        let mut pair = Pair::start(pg);
        let checkpointer = Paused::new(&pair.new, "checkpointer");
        let mut relay = pair.relay("relay");
        set_on_relay(&relay, "max_wal_size", "2MB");
        create_slot(&relay, "s");
        change_catalogs(&pair.old);
        let segment = pair
            .old
            .value("SELECT pg_walfile_name(pg_current_wal_lsn())");
        wait_until("the relay had removed the WAL with the images", || {
            pair.old.exec("SELECT pg_switch_wal()");
            pair.old.exec("CHECKPOINT");
            catch_up(&relay, &pair.old);
            relay.db("walrelay").exec("CHECKPOINT");
            !relay.data_dir().join("wal").join(&segment).exists()
        });
        pair.isolate_standby();
        relay.restart();
        pair.fail_over(&relay);

        change_them_again(&pair.new);
        assert_eq!(rows(&relay, &pair.new), ["id[integer]:1 b[text]:'x'"]);
        relay.restart();
        pair.new
            .exec("ALTER TABLE t RENAME b TO c; INSERT INTO t VALUES (2, 'y')");
        checkpointer.signal(Signal::CONT);
        pair.new.crash();
        pair.new.start();
        pair.new
            .exec("ALTER TABLE t DROP c; INSERT INTO t VALUES (3)");
        let expected = [
            "id[integer]:1 b[text]:'x'",
            "id[integer]:2 c[text]:'y'",
            "id[integer]:3",
        ];
        assert_eq!(rows(&relay, &pair.new), expected);
        assert!(!relay.log().contains(REREAD));
    }
}

#[test]
fn a_page_from_before_the_first_slot_is_found_in_the_relays_wal_or_the_upstreams() {
    for (pg, relay_has_it) in [(Pg::V16, true), (Pg::V15, false), (Pg::V18, false)] {
        let mut pair = Pair::start(pg);
        let checkpointer = Paused::new(&pair.new, "checkpointer");
        let early = relay_has_it.then(|| pair.relay("relay"));
        change_catalogs(&pair.old);
        // With checksums, a read that sets hint bits logs the page's image. The slot's creation
        // reads the catalogs, and must not hand the relay the images that it is to search for.
        pair.old.exec("VACUUM");
        let segment = pair
            .old
            .value("SELECT pg_walfile_name(pg_current_wal_lsn())");
        for _ in 0..5 {
            pair.old.exec("SELECT pg_switch_wal()");
            pair.old.exec("CHECKPOINT");
        }
        let mut relay = early.unwrap_or_else(|| pair.relay("relay"));
        create_slot(&relay, "s");
        assert_eq!(
            relay.data_dir().join("wal").join(segment).exists(),
            relay_has_it
        );
        pair.isolate_standby();
        pair.fail_over(&relay);

        change_them_again(&pair.new);
        assert_eq!(rows(&relay, &pair.new), ["id[integer]:1 b[text]:'x'"]);
        assert!(relay.log().contains(REREAD));
        relay.restart();
        pair.new
            .exec("ALTER TABLE t RENAME b TO c; INSERT INTO t VALUES (2, 'y')");
        assert_eq!(rows(&relay, &pair.new)[1], "id[integer]:2 c[text]:'y'");
        checkpointer.signal(Signal::CONT);
    }
}
