//! A consumer that names no position and picks a relay at random, through seeded faults.

use crate::*;

/// The rows that `relay` sends up to `end`, which are then confirmed. `None` if it is not ready.
fn try_consume(relay: &Endpoint, end: Lsn) -> Option<Vec<i32>> {
    await_idle(relay, "s");
    let mut conn = Conn::open(relay, &[("replication", "database")]).ok()?;
    if let Some(error) = conn.query(&start("s", Lsn(0))).error {
        assert!(["57P03", "55006"].contains(&&*error.code), "{error:?}");
        return None;
    }
    let rows = inserts(&mut conn, end);
    conn.acknowledge(end);
    conn.end_stream().ok();
    Some(rows)
}

fn wander(seed: u64) {
    let random = &mut fastrand::Rng::with_seed(seed);
    let db = database(Pg::V18);
    let mut twins = Twins::of(&db);
    create_slot(&twins.one, "s");
    // `ends[n]` lies after row n. The consumer is owed every row from `owed` on.
    let (mut ends, mut owed, mut is_cut) = (vec![insert(&db, 0)], 0, false);
    let read = |relay: &Endpoint, ends: &mut Vec<Lsn>, owed: &mut i32| {
        let last = ends.len() as i32;
        ends.push(insert(&db, last));
        let rows = try_consume(relay, ends[last as usize])?;
        let expected = Vec::from_iter(rows[0].min(*owed)..=last);
        assert_eq!(rows, expected, "seed {seed}");
        *owed = last + 1;
        Some(())
    };
    for _ in 0..40 {
        let relay = if random.bool() {
            &mut twins.one
        } else {
            &mut twins.two
        };
        match random.u8(..10) {
            0 => {
                is_cut = !is_cut;
                if is_cut { twins.cut() } else { twins.join() }
            }
            1 => {
                relay.kill();
                relay.start();
            }
            2 if slot(relay, "s")["mirrored"]["twin_ready"] == true => {
                wipe(relay);
                wait_until("the slot is back", || !slot(relay, "s").is_null());
            }
            3 => {
                let row = random.usize(..ends.len());
                let rewind = format!("SELECT walrelay_rewind_slot('s', '{}')", ends[row]);
                // It can be out of reach. With a warning, the twin need not have it.
                let reply = relay.db("walrelay").connect().query(&rewind);
                if reply.error.is_none() && reply.notices.is_empty() {
                    owed = owed.min(row as i32 + 1);
                }
            }
            _ => _ = read(relay, &mut ends, &mut owed),
        }
        twins.await_links(!is_cut);
    }
    twins.join();
    wait_until("both serve the slot", || {
        let served = [&twins.one, &twins.two].map(|relay| read(relay, &mut ends, &mut owed));
        served.iter().all(Option::is_some)
    });
}

#[test]
fn a_wandering_consumer_misses_nothing_through_kills_wipes_cuts_and_rewinds() {
    (0..env_or("WALRELAY_SEEDS", 1)).for_each(wander);
}
