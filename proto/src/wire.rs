//! The frontend/backend protocol from the server's side.
//!
//! [`Frame`] cuts a byte stream into messages, [`Startup`] and [`Request`] read what clients send,
//! and the functions in [`reply`] append what a server sends.

mod frame;
pub mod reply;
mod request;
mod startup;

pub use frame::Frame;
pub use request::{Bind, Format, Formats, Parameters, Request, Target};
pub use startup::{ProtocolVersion, Startup};

use crate::{PgError, SqlState};

/// A fault after which the byte stream cannot be trusted, so the connection ends.
fn violation(message: impl Into<String>) -> PgError {
    PgError::fatal(SqlState::PROTOCOL_VIOLATION, message)
}
