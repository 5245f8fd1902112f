//! All that walrelay keeps in its data directory, and how it is made durable.
//!
//! [`disk`] is the file system and the versioned state files, [`wal`] the log itself, and
//! [`changelog`] what the decoder has made of it.

pub mod changelog;
pub mod disk;
pub mod settings;
pub mod wal;
