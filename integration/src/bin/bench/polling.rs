//! What the database spends on a client that polls a slot, directly and through a relay.

use std::time::{Duration, Instant};

use walrelay_integration::*;

use crate::Options;
use crate::results::Results;
use crate::server::{POSTGRES, WALRELAY, cluster};

const POLLS_A_SECOND: u32 = 10;
const POLL: &str = "SELECT lsn FROM pg_logical_slot_get_binary_changes('polled', NULL, 1000, \
                    'proto_version', '1', 'publication_names', 'everything')";
const RULES: &str = "host all postgres 127.0.0.1/32 trust\n\
                     host all,replication poller 127.0.0.1/32 scram-sha-256\n";

pub fn run(options: &Options, results: &mut Results) {
    let mut upstream = cluster(10).file("pg_hba.conf", RULES).start();
    upstream.exec("CREATE ROLE poller LOGIN REPLICATION PASSWORD 'secret'");
    upstream.exec("CREATE TABLE t (k int); CREATE PUBLICATION everything FOR ALL TABLES");
    let pid = upstream.process().pid();
    let direct = upstream.login("poller", Some("secret"));
    for _ in 0..options.runs {
        for side in [POSTGRES, WALRELAY] {
            // Each side is charged only for its own slot and connections.
            let relay = Walrelay::primary().args(&["--upstream", &direct.conninfo()]);
            let relay = (side == WALRELAY).then(|| relay.start());
            let server = (relay.as_ref()).map_or(direct.clone(), |relay| {
                relay.login("poller", Some("secret"))
            });
            server.exec("SELECT pg_create_logical_replication_slot('polled', 'pgoutput')");
            let mut connection = server.connect();
            upstream.exec("INSERT INTO t VALUES (1)");
            results.same_work(side, "messages", connection.rows(POLL).len() as f64);

            let kept = cost(options, pid, || connection.exec(POLL));
            results.record(side, "µs of the database's CPU a poll", kept);
            let anew = cost(options, pid, || server.exec(POLL));
            results.record(side, "the same, with a password login for each", anew);

            drop((connection, relay));
            upstream.wait_value(
                "SELECT count(*) FROM pg_replication_slots WHERE active",
                "0",
            );
            upstream.exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        }
    }
}

/// Polls at a steady rate, and returns the microseconds that the server `pid` spent on each poll.
fn cost(options: &Options, pid: u32, mut poll: impl FnMut()) -> f64 {
    (0..3).for_each(|_| poll());
    let polls = options.seconds as u32 * POLLS_A_SECOND;
    let (started, before) = (Instant::now(), Usage::fine_cpu_seconds(pid));
    for count in 1..=polls {
        poll();
        let next = Duration::from_secs(1) * count / POLLS_A_SECOND;
        std::thread::sleep(next.saturating_sub(started.elapsed()));
    }
    (Usage::fine_cpu_seconds(pid) - before) * 1e6 / f64::from(polls)
}
