//! The SQL that concerns walrelay itself, over the simple and the extended protocol.
//!
//! The [`parser`] and the [`binder`] turn text into a [`statement`], once, and [`eval`] runs its
//! [`plan`]. A query can name only [`functions`] and [`views`]. [`session`] speaks the protocol, and
//! on a relay hands all other statements to [`crate::passthrough`].

mod aggregate;
mod ast;
mod binder;
mod context;
mod decimal;
mod eval;
mod functions;
mod input;
mod operators;
mod parser;
mod plan;
mod printer;
mod psql;
mod session;
mod shared;
mod statement;
mod time;
mod transaction;
mod types;
mod utility;
mod value;
mod views;
mod when;

pub use session::Session;
use walrelay_wire::{Cause, PgError, SqlState};

/// The error for SQL that PostgreSQL has and walrelay has not.
fn unsupported(what: &str) -> PgError {
    PgError::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        format!("{what} is not supported by walrelay"),
    )
    .caused_by(Cause::UnsupportedSql)
}
