//! All that walrelay keeps in its data directory, and how it is made durable.
//!
//! [`disk`] is the file system and the versioned state files, [`wal`] the log itself, and
//! [`changelog`] what the decoder has made of it. [`retention`] decides what may be removed, and
//! [`archive`] keeps a copy of it all in an object store.

pub mod archive;
pub mod changelog;
pub mod disk;
pub mod retention;
pub mod settings;
pub mod wal;
