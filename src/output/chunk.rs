//! The unit in which a change log is rendered and shared. It never changes once it is made.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use walrelay_wire::{Lsn, PgError};

use super::budget::{Budget, LARGE_BYTES, Lease};
use super::following::Update;
use super::out::Output;
use super::plugin::Progress;
use crate::storage::changelog::Place;

/// How far a reader has come.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub place: Place,
    /// How many bytes of the next entry's changes are done, if it has been begun.
    pub within: Option<(u64, Progress)>,
    /// Where the record of the last entry that was come to starts.
    pub reached: Lsn,
    /// Where the record of the last entry that was finished ends.
    pub finished: Lsn,
}

/// The transactions that end in a chunk, for `pg_stat_replication_slots`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub transactions: u64,
    pub bytes: u64,
    pub spilled_transactions: u64,
    pub spilled_bytes: u64,
    /// Those that it begins to stream, and its blocks of them.
    pub streamed_transactions: u64,
    pub streamed_blocks: u64,
    pub streamed_bytes: u64,
}

/// The output for a stretch of a change log. It can begin and end inside a transaction.
pub struct Chunk {
    pub output: Output,
    pub(super) end: Cursor,
    /// The earliest prepare that it commits.
    pub(super) oldest_prepare: Lsn,
    pub counts: Counts,
    /// What it does about streamed transactions. A chunk that has any is one reader's alone.
    pub(super) updates: Vec<Update>,
    /// What stops the reader after this output.
    pub error: Option<PgError>,
    pub(super) lease: Mutex<Weak<Lease>>,
}

impl Chunk {
    /// If it is large, its share of the budget. Readers that hold it together have one between them.
    pub(super) fn lease(&self, budget: &Budget) -> Option<Arc<Lease>> {
        (self.output.len() > 2 * LARGE_BYTES).then(|| {
            let mut shared = self.lease.lock();
            shared.upgrade().unwrap_or_else(|| {
                let Output {
                    framing, weight, ..
                } = self.output;
                let lease = Arc::new(budget.lease(framing, weight as u64));
                *shared = Arc::downgrade(&lease);
                lease
            })
        })
    }
}
