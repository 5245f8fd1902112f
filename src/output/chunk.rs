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
    /// If the reader is inside an entry: how many bytes of its changes are rendered, and the
    /// plugin's state.
    pub within: Option<(u64, Progress)>,
    /// Where the WAL record of the last entry that the reader began starts.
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
    /// How many transactions this chunk starts to stream.
    pub streamed_transactions: u64,
    pub streamed_blocks: u64,
    pub streamed_bytes: u64,
    /// The rows and truncations that were left out because the slot skips their tables.
    pub skipped_changes: u64,
}

/// The output for a stretch of a change log. It can begin and end inside a transaction.
pub struct Chunk {
    pub output: Output,
    pub(super) end: Cursor,
    /// The earliest prepare that it commits.
    pub(super) oldest_prepare: Lsn,
    pub counts: Counts,
    /// How it changes the reader's streamed transactions. A chunk that has updates is not shared.
    pub(super) updates: Vec<Update>,
    /// What stops the reader after this output.
    pub error: Option<PgError>,
    pub(super) lease: Mutex<Weak<Lease>>,
}

impl Chunk {
    /// Charges a large chunk to the memory budget. Readers that hold the same chunk share one
    /// lease.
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
