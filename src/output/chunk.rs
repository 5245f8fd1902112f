//! The unit in which a change log is rendered and shared. It never changes once it is made.

use walrelay_proto::{Lsn, PgError};

use super::out::Output;
use super::plugin::Progress;
use crate::changelog::Place;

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
}

/// The output for a stretch of a change log. It can begin and end inside a transaction.
pub struct Chunk {
    pub output: Output,
    pub(super) end: Cursor,
    /// The earliest prepare that it commits.
    pub(super) oldest_prepare: Lsn,
    pub counts: Counts,
    /// What stops the reader after this output.
    pub error: Option<PgError>,
}
