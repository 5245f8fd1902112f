//! PostgreSQL's write-ahead log: segments, pages, records and timeline histories.
//!
//! [`Parser`] turns raw WAL into checked [`Record`]s, and [`Encoder`] lays a [`Batch`] of new
//! records out as raw WAL. [`body`] reads the payloads that concern no table, and [`heap`] the rest.
//!
//! Nothing here does I/O or reads a clock. Bad input is an error, never a panic.

mod batch;
pub mod body;
pub mod compression;
mod encoder;
pub mod heap;
mod history;
mod invalidation;
mod layout;
mod page;
mod parser;
mod record;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Message, Outcome, database_bit};
pub use encoder::Encoder;
pub use history::{Fork, History};
pub use invalidation::{Invalidations, Stale};
pub use layout::{Layout, PAGE_SIZE, SegmentSize};
pub use parser::Parser;
pub use record::{Block, Contents, Image, ImageCompression, Record, RelFile, Rmgr};

use walrelay_wire::{Cause, Lsn, PgError, SqlState};

/// An upper bound on the records that PostgreSQL writes.
pub const MAX_RECORD_BYTES: usize = 1 << 30;

/// Input that is not valid WAL for its position.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid WAL at {at}: {reason}")]
pub struct WalError {
    pub at: Lsn,
    pub reason: String,
}

impl WalError {
    #[cold]
    pub fn new(at: Lsn, reason: impl ToString) -> WalError {
        let reason = reason.to_string();
        WalError { at, reason }
    }
}

impl From<WalError> for PgError {
    fn from(error: WalError) -> PgError {
        PgError::new(SqlState::DATA_CORRUPTED, error.to_string()).caused_by(Cause::Damaged)
    }
}
