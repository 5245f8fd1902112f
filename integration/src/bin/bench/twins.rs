//! What it costs a relay to mirror its slots to a twin.

use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::results::Results;
use crate::server::cluster;
use crate::{Options, Workload, consumers};

const ALONE: &str = "walrelay alone";
const TWINNED: &str = "walrelay with a twin";
const SECOND: Duration = Duration::from_secs(1);
const SENT: &str = "walrelay_twins_sent_bytes_total";

pub const WORKLOADS: &[Workload] = &[Workload {
    name: "mirroring",
    title: "1,000 logical slots, standing still and each moving once a second",
    run,
}];

fn run(options: &Options, results: &mut Results) {
    let slots = options.scaled(1000) as usize;
    for _ in 0..options.runs {
        for side in [ALONE, TWINNED] {
            let db = cluster(10).start();
            db.exec("CREATE TABLE t (k int)");
            let mut relay = Walrelay::relay(&db).start();
            let twin = Walrelay::relay(&db).args(&["--peer", &relay.conninfo()]);
            let mut twin = (side == TWINNED).then(|| twin.start());
            let began = Instant::now();
            consumers::create_slots(&relay, 0..slots);
            results.record(
                side,
                "ms to create a slot",
                began.elapsed().as_secs_f64() * 1e3 / slots as f64,
            );

            let mut conn = relay.connect();
            let mut move_all = || {
                db.exec("INSERT INTO t VALUES (1)");
                let end = db.flush_lsn();
                for slot in (0..slots).map(consumers::slot) {
                    conn.exec(&format!(
                        "SELECT pg_replication_slot_advance('{slot}', '{end}')"
                    ));
                }
                end
            };
            let mut end = move_all();
            if twin.is_some() {
                wait_eq(slots as f64, || {
                    relay.metrics().sum("walrelay_slot_twin_ready")
                });
            }
            for (load, moves) in [("still", false), ("moving", true)] {
                let sent = twin.is_some().then(|| relay.metrics().sum(SENT));
                let pids = [
                    Some(relay.process().pid()),
                    twin.as_mut().map(|twin| twin.process().pid()),
                ];
                let cpu = || pids.map(|pid| pid.map(|pid| Usage::of(pid).cpu_seconds));
                let (began, before) = (Instant::now(), cpu());
                for round in 1..=options.seconds as u32 {
                    if moves {
                        end = move_all();
                    }
                    std::thread::sleep((SECOND * round).saturating_sub(began.elapsed()));
                }
                let (seconds, after) = (began.elapsed().as_secs_f64(), cpu());
                for (index, whose) in ["the relay", "its twin"].into_iter().enumerate() {
                    if let Some((before, after)) = before[index].zip(after[index]) {
                        let figure = format!("% of a core for {whose}, {load}");
                        results.record(side, &figure, (after - before) * 100.0 / seconds);
                    }
                }
                if let Some(sent) = sent {
                    let rate = (relay.metrics().sum(SENT) - sent) / 1e3 / seconds;
                    results.record(side, &format!("kB a second to the twin, {load}"), rate);
                }
            }
            let arrived = format!(
                "SELECT count(*) FROM pg_replication_slots WHERE confirmed_flush_lsn = '{end}'"
            );
            (twin.as_ref().unwrap_or(&relay).db("walrelay"))
                .wait_value(&arrived, &slots.to_string());
        }
    }
}
