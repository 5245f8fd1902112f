//! What a row filter costs the database: on a slot of its own, and behind a relay.

use walrelay_integration::{Usage, catch_up};

use crate::backlog::{delivered_of, mark_end, relay_of, upstream};
use crate::relay::{ORDERS, insert};
use crate::results::Results;
use crate::server::{POSTGRES, WALRELAY};
use crate::{Options, Workload, consumers};

const DATABASE_CPU: &str = "seconds of the database's CPU";

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "local-filter",
        title: "1,000,000 rows through a filter that a relay evaluates",
        run: |options, results| filtered(options, results, "id & 3 = 0 AND lower(note) < '8'"),
    },
    Workload {
        name: "asked-filter",
        title: "1,000,000 rows through a filter that the upstream evaluates",
        // No two rows have the same `id`, so no answer is used twice.
        run: |options, results| {
            filtered(options, results, "note ~ '^[0-7]' AND hashint8(id) % 4 = 0")
        },
    },
];

/// The relay has the WAL before its slot is read, so what the database spends meanwhile is the
/// filter's. Sending the WAL is measured by itself, since any number of slots share it.
fn filtered(options: &Options, results: &mut Results, filter: &str) {
    for _ in 0..options.runs {
        let mut upstream = upstream();
        upstream.exec(&format!(
            "{ORDERS} WITH (autovacuum_enabled = off);
             CREATE PUBLICATION filtered FOR TABLE orders WHERE ({filter})"
        ));
        let mut relay = relay_of(&upstream);
        consumers::create_slots(&relay, 0..1);
        consumers::create_slots(&upstream, 0..1);
        relay.stop();
        insert(&upstream, options.scaled(1000));
        mark_end(&upstream);
        upstream.exec("CHECKPOINT");

        let pid = upstream.pid();
        let cpu = || Usage::fine_cpu_seconds(pid);
        let start = cpu();
        let expected = delivered_of(&upstream, 0, "filtered");
        let decoded = cpu();
        relay.start();
        catch_up(&relay, &upstream);
        let sent = cpu();
        assert_eq!(delivered_of(&relay, 0, "filtered"), expected);
        assert!(expected.0 > 0, "the filter passes no row");
        results.record(POSTGRES, DATABASE_CPU, decoded - start);
        results.record(WALRELAY, DATABASE_CPU, cpu() - sent);
        results.record(WALRELAY, "the same for sending the WAL", sent - decoded);
        let asked = relay.metric("walrelay_upstream_filter_rows_total");
        results.record(
            WALRELAY,
            "answers from the upstream",
            asked.unwrap_or_default(),
        );
    }
}
