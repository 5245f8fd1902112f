//! Who may connect, and what they may do.
//!
//! Stored WAL holds every database and its password hashes, so no default lets a client into a
//! relay more easily than into its upstream.

mod access;
pub mod certificate;
mod rights;
pub mod scram;
pub mod users;

pub use access::{Access, Mode};
pub use rights::{Databases, Identity, Rights, ScramKeys};
