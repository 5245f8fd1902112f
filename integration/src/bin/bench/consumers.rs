//! Logical consumers: pg_recvlogical reading pgoutput.

use std::ops::Range;
use std::process::Command;

use walrelay_integration::{Endpoint, Pg, Process, RecvLogical, Run};

/// The slot of consumer `index`.
pub fn slot(index: usize) -> String {
    format!("consumer_{index}")
}

pub fn create_slots(on: &Endpoint, indexes: Range<usize>) {
    let mut conn = on.connect();
    for slot in indexes.map(slot) {
        conn.exec(&format!(
            "SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"
        ));
    }
}

/// Reads the publication `everything`, and still needs to be told where to write.
pub fn command(from: &Endpoint, index: usize) -> Command {
    let mut command = RecvLogical::new(Pg::V18, from, &slot(index)).command();
    command.args(["--start", "--no-loop", "--fsync-interval=0"]);
    command.args([
        "-o",
        "proto_version=1",
        "-o",
        "publication_names=everything",
    ]);
    command
}

pub fn wait_for_senders(on: &Endpoint, count: usize) {
    let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    on.wait_value(streaming, &count.to_string());
}

/// Consumers with slots of their own on the database `quiet`, in which nothing happens.
#[derive(Default)]
pub struct Idle(Vec<Process>);

impl Idle {
    pub fn grow_to(&mut self, on: &Endpoint, count: usize) {
        let (quiet, new) = (on.db("quiet"), self.0.len()..count);
        // Creations that overlap share their syncs.
        std::thread::scope(|scope| {
            for first in new.clone().step_by(100) {
                let quiet = &quiet;
                scope.spawn(move || create_slots(quiet, first..count.min(first + 100)));
            }
        });
        self.0
            .extend(new.map(|index| command(&quiet, index).arg("--file=-").start()));
        wait_for_senders(on, count);
    }

    pub fn assert_connected(&mut self) {
        for consumer in &mut self.0 {
            assert!(
                consumer.is_running(),
                "a consumer ended: {}",
                consumer.stderr()
            );
        }
    }
}
