//! The SQL that concerns walrelay itself, over the simple and the extended protocol.
//!
//! Text becomes a [`statement`] by way of [`lexer`], [`parser`] and [`binder`], once, and [`eval`]
//! runs its [`plan`]. [`functions`] and [`views`] are all that a query can name. [`session`] speaks
//! the protocol, and in a relay passes on what [`route`] finds to be the upstream's.

mod aggregate;
mod ast;
mod binder;
mod context;
mod eval;
mod functions;
mod input;
mod lexer;
mod numeric;
mod operators;
mod output;
mod parser;
mod plan;
mod route;
mod session;
mod statement;
mod time;
mod transaction;
mod types;
mod utility;
mod value;
mod views;

pub use session::Session;
use walrelay_wire::{PgError, SqlState};

/// The error for SQL that PostgreSQL has and walrelay has not.
fn unsupported(what: &str) -> PgError {
    PgError::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        format!("{what} is not supported by walrelay"),
    )
}
