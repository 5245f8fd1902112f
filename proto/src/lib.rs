//! PostgreSQL's formats, with no I/O and no clock.
//!
//! Every parser here takes bytes from a peer or a disk: it returns an error on bad input, never
//! panics, and never allocates on the word of a length field.

pub mod compression;
mod error;
pub mod filter;
pub mod heap;
mod ids;
mod lsn;
mod reader;
pub mod relation;
pub mod replication;
mod timestamp;
pub mod values;
mod version;
pub mod wal;
pub mod wire;

pub use error::{PgError, PgResult, Severity, SqlState};
pub use ids::{FullXid, MAX_NAME_BYTES, Oid, TimelineId, Xid};
pub use lsn::Lsn;
pub use reader::{Reader, Truncated};
pub use timestamp::Timestamp;
pub use version::PgVersion;
