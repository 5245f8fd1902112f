//! The frontend/backend protocol from the server's side, with the errors and identifiers that it
//! carries. It does no I/O and reads no clock.
//!
//! [`Frame`] cuts a byte stream into messages, [`Startup`] and [`Request`] read what clients send,
//! and the functions in [`reply`] append what a server sends.
//!
//! Every parser here takes bytes from a peer: it returns an error on bad input, never panics, and
//! never allocates on the word of a length field.

mod error;
mod frame;
mod ids;
mod lsn;
mod reader;
pub mod replication;
pub mod reply;
mod request;
mod startup;
mod timestamp;
mod version;

pub use error::{Cause, PgError, PgResult, Severity, SqlState};
pub use frame::Frame;
pub use ids::{FullXid, MAX_NAME_BYTES, Oid, TimelineId, Xid};
pub use lsn::Lsn;
pub use reader::{Reader, Truncated};
pub use request::{Bind, Format, Formats, Parameters, Request, Target};
pub use startup::{ProtocolVersion, Startup};
pub use timestamp::Timestamp;
pub use version::PgVersion;

/// A fault after which the byte stream cannot be trusted, so the connection ends.
fn violation(message: impl Into<String>) -> PgError {
    PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
}
