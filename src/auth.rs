//! Who may connect, and what they may do.
//!
//! Stored WAL holds every database and its password hashes, so no default lets a client into a
//! relay more easily than into its upstream.

mod access;
mod accounts;
pub mod certificate;
pub mod chain;
pub mod hba;
pub mod private_key;
pub mod provider;
mod rights;
mod rules;
pub mod scram;
pub mod signature;
pub mod standing;
pub mod tls;
pub mod users;

pub use access::{Access, Account, Mode};
pub use rights::{Databases, Identity, Rights, ScramKeys};
pub use rules::Admission;

/// What an Authentication message asks for.
pub mod request {
    pub const OK: u32 = 0;
    pub const CLEARTEXT: u32 = 3;
    pub const MD5: u32 = 5;
    pub const SASL: u32 = 10;
    pub const SASL_CONTINUE: u32 = 11;
    pub const SASL_FINAL: u32 = 12;
}
