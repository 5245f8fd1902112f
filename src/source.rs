//! The tasks that bring WAL into the log: a relay's receiver, and the slot that trails it.
//!
//! A primary needs no task, since each SQL connection appends through `storage::wal::Primary`.

pub mod receiver;
pub mod trailing;
