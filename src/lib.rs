//! walrelay: PostgreSQL's WAL sender as a service of its own.
//!
//! `docs/architecture.md` explains the tasks, the invariants and which module may import which.
//! These Rust items are internal: the released interface is the command line, the settings, the
//! protocol, SQL, metrics and the stored files.

pub mod audit;
pub mod auth;
pub mod backend;
pub mod blocking;
pub mod capture;
pub mod cli;
pub mod failover;
pub mod inline;
pub mod lexer;
pub mod logical;
pub mod net;
pub mod node;
pub mod output;
pub mod passthrough;
pub mod pgclient;
pub mod sender;
pub mod server;
pub mod settings;
pub mod slots;
pub mod source;
pub mod sql;
pub mod stats;
pub mod storage;
pub mod syncrep;
pub mod twins;
