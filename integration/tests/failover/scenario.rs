//! Everything at once: the relay is killed, then the database is restarted, then failed over.

use std::collections::BTreeSet;

use walrelay_integration::*;

use crate::*;

const TABLES: &str = "CREATE TABLE events (id bigserial PRIMARY KEY, account int);
                      CREATE TABLE accounts (id int PRIMARY KEY, balance bigint)";
const WORK: &str = "\\set account random(1, 50)
    BEGIN;
    INSERT INTO events (account) VALUES (:account);
    UPDATE accounts SET balance = balance + 1 WHERE id = :account;
    COMMIT;";
const SUMMARY: &str = "SELECT (SELECT md5(string_agg(e::text, '' ORDER BY id)) FROM events e),
                              (SELECT md5(string_agg(a::text, '' ORDER BY id)) FROM accounts a)";

/// pg_recvlogical that is started again whenever it ends, with all that it has printed.
struct Reader {
    slot: RecvLogical,
    process: Process,
    earlier: String,
}

impl Reader {
    fn start(pg: Pg, relay: &Endpoint, name: &str) -> Reader {
        let slot = RecvLogical::new(pg, relay, name).create("test_decoding");
        Reader {
            process: slot.start(&["-s1", "-F1"]),
            slot,
            earlier: String::new(),
        }
    }

    fn events(&mut self) -> BTreeSet<u64> {
        if !self.process.is_running() {
            self.earlier += &self.process.stdout();
            self.process = self.slot.start(&["-s1", "-F1"]);
        }
        let output = format!("{}{}", self.earlier, self.process.stdout());
        let id = |line: &str| {
            let rest = line.strip_prefix("table public.events: INSERT: id[bigint]:")?;
            rest.split_once(' ')?.0.parse().ok()
        };
        output.lines().filter_map(id).collect()
    }
}

#[test]
fn all_copies_are_equal_after_a_kill_a_restart_and_a_failover() {
    let pg = Pg::V18;
    let (mut pair, subscriber) = (Pair::start(pg), pg.start());
    subscriber.exec(TABLES);
    pair.old.exec(TABLES);
    pair.old
        .exec("INSERT INTO accounts SELECT generate_series(1, 50), 0");
    pair.old
        .exec("CREATE PUBLICATION p FOR TABLE events, accounts");
    let mut relay = pair.relay("postgres");
    set_on_relay(&relay, "synchronized_standby_slots", "standby");
    let mut readers = [(Pg::V15, "one"), (Pg::V18, "two"), (Pg::V18, "three")]
        .map(|(pg, name)| Reader::start(pg, &relay, name));
    let write = |to: &Endpoint| Pgbench::start(pg, to, WORK, &["-c2", "-R300", "-T600"]);
    let mut writer = write(&pair.old);
    let mut standby = pg.cluster().standby_of(&relay);
    let conninfo = relay.conninfo();
    subscriber.exec(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION p"
    ));
    subscriber.wait_value(
        "SELECT string_agg(srsubstate, '') FROM pg_subscription_rel",
        "rr",
    );

    let last = "SELECT coalesce(max(id), 0) FROM events";
    let mut all_get_on = |primary: &Endpoint, standby: &Endpoint| {
        let goal = primary.value(last).parse::<u64>().unwrap() + 50;
        for copy in [&subscriber, standby] {
            copy.wait_value(&format!("SELECT ({last}) > {goal}"), "t");
        }
        for reader in &mut readers {
            wait_until("pg_recvlogical gets on", || {
                reader.events().last() > Some(&goal)
            });
        }
    };
    all_get_on(&pair.old, &standby);

    relay.kill();
    relay.start();
    all_get_on(&pair.old, &standby);

    pair.old.restart();
    drop(std::mem::replace(&mut writer, write(&pair.old)));
    all_get_on(&pair.old, &standby);

    // Physical consumers are not held back, so this one must not be there for the lost commits.
    standby.stop();
    let sent = pair.old.flush_lsn();
    pair.new.wait_value(
        &format!("SELECT pg_last_wal_receive_lsn() >= '{sent}'"),
        "t",
    );
    pair.link.cut();
    let fork = pair.old.flush_lsn();
    wait_until("the relay runs ahead", || {
        relay.flush_lsn().0 > fork.0 + 20_000
    });
    pair.fail_over(&relay);
    relay.process().wait_for_output("set aside");
    set_on_relay(&relay, "synchronized_standby_slots", "");
    standby.start();
    drop(std::mem::replace(&mut writer, write(&pair.new)));
    all_get_on(&pair.new, &standby);

    let primary = &pair.new;
    stop_writing(primary, writer);
    for copy in [&subscriber, &standby] {
        copy.wait_value(SUMMARY, &primary.rows(SUMMARY)[0]);
    }
    let ids = primary.rows("SELECT id FROM events").into_iter();
    let ids: BTreeSet<u64> = ids.map(|id| id.parse().unwrap()).collect();
    for reader in &mut readers {
        wait_until("pg_recvlogical has every row", || {
            reader.events().is_superset(&ids)
        });
        assert_eq!(reader.events(), ids);
    }
    assert!(relay.rows(LOST_SLOTS).is_empty());
    assert_eq!(
        primary.rows("SELECT slot_name FROM pg_replication_slots"),
        ["walrelay"]
    );
}
