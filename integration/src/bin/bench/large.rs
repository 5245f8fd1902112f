//! What large amounts of rows cost in change log, and in delay at a subscriber.

use std::time::Instant;

use walrelay_integration::*;

use crate::backlog::{backlog, relay_of, upstream};
use crate::relay::{ORDERS, insert, insert_sql};
use crate::results::Results;
use crate::server::{POSTGRES, WALRELAY, cluster};
use crate::{Options, Workload};

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "log-size",
        title: "200,000 five-column rows",
        run: log_size,
    },
    Workload {
        name: "streaming",
        title: "One transaction of 1,000,000 rows, to a subscriber with parallel apply",
        run: streaming,
    },
];

fn log_size(options: &Options, results: &mut Results) {
    let transactions = options.scaled(200);
    let setup = |upstream: &Endpoint| upstream.exec(ORDERS);
    let load = |upstream: &Endpoint| {
        insert(upstream, transactions);
    };
    backlog(options, results, 1000 * transactions, setup, load);
}

/// The time from `COMMIT` until a subscriber shows the rows. The transaction stays open until the
/// subscriber has applied all that it is sent early.
fn streaming(options: &Options, results: &mut Results) {
    const DIGEST: &str = "SELECT count(*), sum(hashtext(orders::text)) FROM orders";
    let statements = options.scaled(1000);
    for side in [POSTGRES, WALRELAY].repeat(options.runs as usize) {
        let upstream = upstream();
        upstream.exec(ORDERS);
        let relay = (side == WALRELAY).then(|| relay_of(&upstream));
        let source = relay.as_ref().unwrap_or(&upstream);
        let mut subscriber = cluster(10).start();
        subscriber.exec(ORDERS);
        subscriber.exec(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION everything \
             WITH (streaming = parallel, copy_data = false)",
            source.conninfo()
        ));

        let mut writer = upstream.connect();
        writer.exec("BEGIN");
        (0..statements).for_each(|_| writer.exec(&insert_sql(1000)));
        upstream.exec("SELECT pg_logical_emit_message(true, 'flush', '')");
        wait_for_rest(subscriber.process().pid());

        let (mut reader, started) = (subscriber.connect(), Instant::now());
        writer.exec("COMMIT");
        let last = format!(
            "SELECT count(*) FROM orders WHERE id = {}",
            statements * 1000
        );
        wait_until("the rows are visible", || reader.value(&last) == "1");
        let seconds = started.elapsed().as_secs_f64();
        results.record(side, "seconds from commit to visible", seconds);
        assert_eq!(subscriber.rows(DIGEST), upstream.rows(DIGEST));
    }
}

/// Waits until a server has used next to no CPU for a second.
fn wait_for_rest(pid: u32) {
    let mut busy = (Instant::now(), Usage::of(pid).cpu_seconds);
    wait_until("the subscriber rests", || {
        let cpu_seconds = Usage::of(pid).cpu_seconds;
        if cpu_seconds > busy.1 + 0.05 {
            busy = (Instant::now(), cpu_seconds);
        }
        busy.0.elapsed().as_secs() >= 1
    });
}
