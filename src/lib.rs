//! walrelay: PostgreSQL's WAL sender as a service of its own.
//!
//! `docs/architecture.md` explains the tasks, the invariants and which module may import which.
//! These Rust items are internal: the released interface is the command line, the settings, the
//! protocol, SQL, metrics and the stored files.

pub mod auth;
pub mod backend;
pub mod catalog;
pub mod changelog;
pub mod cli;
pub mod decode;
pub mod disk;
pub mod net;
pub mod node;
pub mod output;
pub mod pgclient;
pub mod receiver;
pub mod sender;
pub mod server;
pub mod settings;
pub mod slots;
pub mod sql;
pub mod stats;
pub mod syncrep;
pub mod wal;
