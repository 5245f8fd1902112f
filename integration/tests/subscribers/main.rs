//! Logical consumers that move to a relay by changing host and port.

mod connector;
mod debezium;
mod drivers;
mod rewinds;
mod snapshots;
mod subscriptions;

use std::process::Command;

use tempfile::TempDir;
use walrelay_integration::*;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/subscribers");

/// Compiles and lints a program beside this file. Returns its directory, and the class path to run it.
fn compile_java(class: &str, libraries: &str) -> (TempDir, String) {
    let classes = scratch_dir();
    Command::new("javac")
        .args(["-J-XX:TieredStopAtLevel=1", "-proc:none", "-Werror"])
        .args(["-Xlint:all,-path,-classfile", "-cp", libraries, "-d"])
        .arg(classes.path())
        .arg(format!("{PROGRAMS}/{class}.java"))
        .ok();
    let path = format!("{libraries}:{}", classes.path().display());
    (classes, path)
}

/// Waits until the upstream has no logical slot, and no WAL sender but the relay's.
fn await_only_the_relay(postgres: &Endpoint) {
    postgres.wait_value("SELECT slot_name FROM pg_replication_slots", "walrelay");
    postgres.wait_value("SELECT count(*) FROM pg_stat_replication", "1");
}

/// Runs `script` at a modest rate until the result is dropped.
fn keep_writing(postgres: &Postgres, script: &str) -> Pgbench {
    Pgbench::start(postgres.pg, postgres, script, &["-c3", "-R150", "-T3600"])
}
