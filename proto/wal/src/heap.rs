//! Table rows as PostgreSQL stores and logs them: heap records, tuples, varlenas and pages.
//!
//! Everything borrows from the record or page, so reading a row allocates nothing. These formats
//! are the same in versions 15 to 18.

mod align;
mod chunk;
mod packed;
mod page;
mod record;
mod tuple;
mod varlena;

pub use align::Align;
pub use chunk::Chunk;
pub use packed::{Packed, Tuples};
pub use page::Page;
pub use record::{Delete, HeapRecord, Insert, MultiInsert, Place, Truncate, Update};
pub use tuple::{Fields, Tuple};
pub use varlena::{Compressed, Datum, ToastPointer};

use walrelay_wire::{PgError, SqlState};

/// Heap data that does not have the shape its context requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed heap data: {0}")]
pub struct Malformed(&'static str);

impl From<walrelay_wire::Truncated> for Malformed {
    fn from(_: walrelay_wire::Truncated) -> Malformed {
        Malformed("it ends inside a field")
    }
}

impl From<Malformed> for PgError {
    fn from(error: Malformed) -> PgError {
        PgError::new(SqlState::DATA_CORRUPTED, error.to_string())
    }
}
