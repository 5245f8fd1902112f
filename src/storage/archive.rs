//! The archive: a copy of the data directory in an object store, for which the disk is a cache.
//!
//! The store holds immutable objects, and one [`Manifest`] that names a state of the directory such
//! as a crash could have left. An [`Archiver`] uploads what a [`Snapshot`] adds, and swaps the next
//! manifest in. A *sealed* file, which is one that no longer changes, may then leave the disk. It
//! is *away* from then on, and the [`Tier`] still lists and opens it, so the log, the change logs
//! and their readers work as if it were there.
//!
//! Each step is durable before the next begins:
//!
//! 1. The objects are in the store.
//! 2. The manifest that names them has replaced the one before, on condition that nobody else has.
//! 3. The data directory has a copy of that manifest's index.
//! 4. Files leave the disk, objects that are no longer named are deleted, and the upstream is
//!    allowed to recycle the WAL.
//!
//! Everything here does blocking I/O and takes the time as an argument, so the tests that run it on
//! a faulty disk can give it a faulty [`Store`] too.

mod archiver;
mod evict;
mod fetch;
mod lease;
mod manifest;
mod open;
mod read;
mod restore;
mod s3;
mod snapshot;
mod store;
mod stored;
mod tier;
mod upload;

pub use archiver::{Archiver, Totals};
pub use evict::Room;
pub use manifest::{Extent, Manifest};
pub use open::open;
pub use read::{Verified, read_wal, verify};
pub use restore::{RESTORING_FILE, restore};
pub use s3::S3;
pub use snapshot::Snapshot;
pub use store::{Condition, Object, Store, StoreError};
pub use stored::parse_any;
pub use tier::Tier;

use super::disk::DiskError;

pub type ArchiveResult<T> = Result<T, ArchiveError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ArchiveError {
    /// It may pass, or be put right while the server runs.
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the archive's object \"{key}\" is missing")]
    Missing { key: String },
    #[error("the archive's object \"{key}\" is damaged: {reason}")]
    Damaged { key: String, reason: String },
    /// The archive is not this directory's to use, so trying again cannot help.
    #[error("{0}")]
    Refused(String),
    /// A fork, or the dropping of a change log, has overtaken a snapshot. The next one will do.
    #[error("\"{0}\" changed while it was being archived")]
    Overtaken(String),
    #[error("the decoder's files cannot be archived now: {0}")]
    Decoder(String),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// Has up to `threads` threads do `work` on the `items`, and stops at the first error.
fn in_parallel<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> ArchiveResult<R> + Sync,
) -> ArchiveResult<Vec<R>> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    let (next, done) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    let take_turns = || {
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(index) else { return };
            let result = work(item).inspect_err(|_| next.store(items.len(), Relaxed));
            done.lock().push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // Without another thread, this one does it all.
            let helper = std::thread::Builder::new().name("archive-copy".to_owned());
            drop(helper.spawn_scoped(scope, take_turns));
        }
        take_turns();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}
