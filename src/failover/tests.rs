use tempfile::TempDir;
use walrelay_wal::{Batch, Message};
use walrelay_wire::{Oid, Xid};

use super::*;
use crate::slots::tests::{FIRST, create_logical, invalid, open_with_log, write_segments};
use crate::slots::{AcquiredSlot, LogicalSlot};
use crate::storage::wal::{Ingest, Primary};

fn open(dir: &TempDir) -> Gate {
    let (slots, log) = open_with_log(dir);
    Gate::recover(&Dir::os(dir), &log, &slots, &Settings::default()).unwrap()
}

fn switch(gate: &Gate, timeline: TimelineId, fork: Lsn) -> PgResult<()> {
    let switch = Switch {
        timeline,
        fork,
        history: format!("1\t{fork}\tpromoted\n").into(),
    };
    gate.fork(&mut Ingest::new(gate.0.log.clone()), &switch)
}

fn write_record(primary: &Primary, len: usize) -> Lsn {
    let mut batch = Batch::default();
    batch.message(&Message {
        database: Oid(5),
        xid: Xid::INVALID,
        top_xid: None,
        transactional: false,
        prefix: b"p",
        content: &vec![0; len],
    });
    primary.append(&mut batch, true)
}

#[test]
fn a_position_in_a_segments_first_record_counts_as_the_switch_before_it() {
    let dir = TempDir::new().unwrap();
    let (_, log) = open_with_log(&dir);
    let primary = Primary::new(log.clone());
    primary.switch();
    let switched = log.end();
    write_record(&primary, 100_000);
    log.flush_now().unwrap();
    assert_eq!(log.record_end_by(switched + 8192), switched);
}

/// Writes a record that ends at the fork and a long one after it. Returns both ends, and a slot
/// that is being read.
fn two_records(gate: &Gate) -> (Lsn, Lsn, AcquiredSlot) {
    let (primary, slots) = (Primary::new(gate.0.log.clone()), &gate.0.slots);
    let [fork, end] = [10, 100_000].map(|len| write_record(&primary, len));
    write_segments(slots, 1);
    let streaming = LogicalSlot {
        streaming: true,
        ..Default::default()
    };
    drop(create_logical(slots, "finished", streaming.clone()));
    (fork, end, create_logical(slots, "reading", streaming))
}

fn invalid_after_crash(dir: &TempDir, fork: Lsn) -> Vec<String> {
    let gate = open(dir);
    switch(&gate, TimelineId(2), fork).unwrap();
    invalid(&gate.0.slots)
}

#[test]
fn a_crash_counts_every_record_within_the_limit_against_a_slot_that_was_being_read() {
    for (case, expected) in [1, 1, 0, 0, 0].into_iter().enumerate() {
        let dir = TempDir::new().unwrap();
        let gate = open(&dir);
        let (fork, end, _reading) = two_records(&gate);
        let inside = [end.saturating_sub(8), fork + 1];
        let limits = [
            None,
            Some(end),
            Some(inside[0]),
            Some(inside[1]),
            Some(fork),
        ];
        if let Some(limit) = limits[case] {
            gate.store(limit).unwrap();
        }
        let invalid = invalid_after_crash(&dir, fork);
        assert_eq!(invalid, ["reading"][..expected], "{:?}", limits[case]);
    }
}

#[test]
fn no_limit_past_a_fork_is_left_for_the_new_timeline() {
    for is_whole in [false, true] {
        let dir = TempDir::new().unwrap();
        let gate = open(&dir);
        let (fork, end, _reading) = two_records(&gate);
        gate.store(if is_whole { end } else { fork + 100 }).unwrap();
        switch(&gate, TimelineId(2), fork).unwrap();
        let stored = stored_limit(&gate.0.dir).unwrap();
        assert_eq!(stored, (!is_whole).then_some(fork));
    }
}

#[test]
fn what_is_sent_after_a_fork_has_failed_counts_after_a_crash() {
    let dir = TempDir::new().unwrap();
    let gate = open(&dir);
    let (fork, end, reading) = two_records(&gate);
    gate.store(end).unwrap();
    switch(&gate, FIRST, fork).unwrap_err();
    reading.record_sent(FIRST, end).unwrap();
    assert_eq!(invalid_after_crash(&dir, fork), ["reading"]);
}

#[test]
fn what_was_sent_before_a_lower_limit_counts_after_a_crash() {
    let dir = TempDir::new().unwrap();
    let gate = open(&dir);
    let (fork, end, reading) = two_records(&gate);
    reading.record_sent(FIRST, end).unwrap();
    gate.close();
    let history = gate.0.log.history();
    gate.hold_at(&Frontier { history, lsn: fork }).unwrap();
    assert_eq!(stored_limit(&gate.0.dir).unwrap(), Some(fork));
    assert_eq!(invalid_after_crash(&dir, fork), ["reading"]);
}
