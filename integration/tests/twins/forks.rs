//! A failover of the database while the twins know different things.

use crate::*;

/// The first relay runs ahead of the standby. The second can be kept at the standby's position.
struct Scene {
    old: Postgres,
    new: Postgres,
    to_standby: Proxy,
    to_second: Proxy,
    twins: Twins,
}

impl Scene {
    fn start(slots: &[&str]) -> Scene {
        let old = database(Pg::V18);
        let (to_standby, to_second) = (Proxy::to(&old), Proxy::to(&old));
        let new = Pg::V18
            .cluster()
            .set("wal_keep_size", "64MB")
            .standby_of(&to_standby);
        let twins = Twins::start(relay_of(&[&old, &new]), relay_of(&[&to_second, &new]));
        slots.iter().for_each(|name| create_slot(&twins.one, name));
        insert(&old, 1);
        catch_up(&twins.two, &old);
        Scene {
            old,
            new,
            to_standby,
            to_second,
            twins,
        }
    }

    /// From here on, only the first relay gets the old primary's WAL.
    fn isolate(&self) {
        self.to_second.cut();
        let end = self.old.flush_lsn();
        (self.new).wait_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
        self.to_standby.cut();
    }

    /// Returns the end of WAL that is longer than what was lost.
    fn promote(&self) -> Lsn {
        self.new.promote();
        insert(&self.new, 2);
        self.new
            .exec("CREATE TABLE other AS SELECT generate_series(1, 1000)");
        catch_up(&self.twins.two, &self.new)
    }
}

const LOST: &str = "SELECT slot_name FROM pg_replication_slots
                    WHERE invalidation_reason = 'timeline_forked' ORDER BY 1";

#[test]
fn a_consumer_that_read_past_the_fork_on_one_twin_is_refused_by_the_other() {
    let mut scene = Scene::start(&["told", "untold", "unread"]);
    scene.isolate();
    let lost = insert(&scene.old, -1);
    let Twins { one, two, .. } = &scene.twins;
    let mut told = stream(one, "told");
    assert_eq!(inserts(&mut told, lost), [1, -1]);
    // The twin hears how far a slot was sent with the news that it is idle.
    two.wait_value(&column("told", "active"), "t");
    drop(told);
    await_idle(two, "told");
    scene.twins.cut();
    assert_eq!(inserts(&mut stream(one, "untold"), lost), [1, -1]);
    scene.twins.one.stop();
    scene.old.crash();
    let end = scene.promote();

    let two = &scene.twins.two;
    assert_eq!(two.rows(LOST), ["told"]);
    two.logical()
        .error(&start("untold", lost))
        .is("55000", "abandoned timeline");
    assert_eq!(consume(two, "unread", end), [1, 2]);

    // The first comes back on the old timeline, with positions that now stand for other WAL.
    scene.twins.one.start();
    scene.twins.join();
    for relay in [&scene.twins.one, &scene.twins.two] {
        relay.wait_value(LOST, "told\nuntold");
        await_position(relay, "unread", end);
    }
    assert_eq!(
        consume(&scene.twins.one, "unread", insert(&scene.new, 3)),
        [3]
    );
}

#[test]
fn a_twin_that_has_not_seen_the_failover_neither_gives_nor_takes_a_wrong_position() {
    let old = database(Pg::V17);
    let to_standby = Proxy::to(&old);
    let new = Pg::V17
        .cluster()
        .set("wal_keep_size", "64MB")
        .standby_of(&to_standby);
    let (to_old, to_new) = (Proxy::to(&old), Proxy::to(&new));
    let twins = Twins::start(relay_of(&[&old, &to_new]), relay_of(&[&to_old, &new]));
    let scene = Scene {
        old,
        new,
        to_standby,
        to_second: to_old,
        twins,
    };
    let Twins { one, two, .. } = &scene.twins;
    for name in ["stale", "fresh", "unconfirmed"] {
        create_slot(one, name);
    }
    one.exec("SELECT pg_create_physical_replication_slot('p', true)");
    let before = one.lsn(&column("fresh", "confirmed_flush_lsn"));
    to_new.cut();
    scene.isolate();
    let end = scene.promote();

    // The first relay still follows the old primary.
    assert_eq!(consume(two, "fresh", end), [2]);
    assert_eq!(inserts(&mut stream(two, "unconfirmed"), end), [2]);
    let lost = insert(&scene.old, -1);
    catch_up(one, &scene.old);
    one.exec(&format!(
        "SELECT pg_replication_slot_advance('p', '{lost}')"
    ));
    one.exec(&format!(
        "SELECT pg_replication_slot_advance('stale', '{lost}')"
    ));
    two.wait_value(LOST, "stale");
    assert!(two.lsn(&column("p", "restart_lsn")) < lost);
    assert_eq!(one.lsn(&column("fresh", "confirmed_flush_lsn")), before);

    // A consumer that comes from the new timeline would get the old one's changes.
    let refusal = one.logical().error(&start("fresh", end));
    refusal.is("57P03", "is not ready");
    assert!(refusal.detail.contains("timeline 2"), "{refusal:?}");

    // What it has heard, it applies once it has followed, although its twin has gone by then.
    await_idle(one, "unconfirmed");
    scene.twins.cut();
    to_new.restore();
    await_position(one, "fresh", end);
    assert_eq!(one.rows(LOST), ["stale"]);
    let last = insert(&scene.new, 3);
    assert_eq!(
        inserts(&mut stream_from(one, "unconfirmed", end), last),
        [3]
    );
}

#[test]
fn a_twin_that_began_to_decode_after_the_fork_does_not_invalidate_the_slot() {
    let mut scene = Scene::start(&["s"]);
    scene.to_second.restore();
    scene.isolate();
    scene.to_second.restore();
    insert(&scene.old, -1);
    wipe(&mut scene.twins.two);
    await_decoding(&scene.twins.two, "s");
    scene.old.crash();
    let end = scene.promote();

    let (one, mut id) = (&scene.twins.one, 2);
    catch_up(one, &scene.new);
    assert_eq!(consume(one, "s", end), [1, 2]);
    wait_until("the twin can serve the slot", || {
        id += 1;
        assert_eq!(consume(one, "s", insert(&scene.new, id)), [id]);
        slot(one, "s")["mirrored"]["twin_ready"] == true
    });
}
