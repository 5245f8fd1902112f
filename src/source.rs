//! Where the log's WAL comes from.

pub mod receiver;
