//! Logical consumers that move to a relay by changing host and port.

mod connector;
mod debezium;
mod drivers;
mod java;
mod moving_back;
mod rewinds;
mod snapshots;
mod subscriptions;

use java::{PROGRAMS, compile_java};
use walrelay_integration::*;

/// Waits until the upstream has no logical slot, and no WAL sender but the relay's.
fn await_only_the_relay(postgres: &Endpoint) {
    postgres.wait_value("SELECT slot_name FROM pg_replication_slots", "walrelay");
    postgres.wait_value("SELECT count(*) FROM pg_stat_replication", "1");
}

/// Runs `script` at a modest rate until the result is dropped.
fn keep_writing(postgres: &Postgres, script: &str) -> Pgbench {
    Pgbench::start(postgres.pg, postgres, script, &["-c3", "-R150", "-T3600"])
}
