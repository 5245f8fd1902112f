//! Connections to PostgreSQL, or to another walrelay, made as libpq makes them.
//!
//! No error or log line from here holds a password, or a piece of text that could be one.

mod client;
mod connect;
mod conninfo;
mod kept;
mod login;
mod passfile;
mod roles;
mod slots;
mod socket;
mod syntax;
mod tls;
mod upstream;
mod wire;

pub use client::{Client, Row, field, parse_error, quote_ident, quote_literal, unexpected};
pub use connect::{ConnectOptions, learn_verifier};
pub use conninfo::{Conninfo, Host, Password, Target};
pub use kept::Kept;
pub use roles::inquire;
pub use slots::{UpstreamSlot, trailing_name};
pub use upstream::{Link, LinkState, Upstream};
