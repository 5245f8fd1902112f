//! All access to the data directory.
//!
//! [`Disk`] and [`File`] are the seam at which a faulty disk can stand in for the real one. The
//! rest of walrelay uses [`Dir`] and [`OpenFile`], whose errors name the path. Every call here
//! can wait on the disk, so async code makes it inside [`crate::blocking::blocking`].
//!
//! Nothing is durable until it is synced: a file's bytes by [`OpenFile::sync`], its name (created,
//! renamed or removed) by [`Dir::sync`].

mod budget;
mod dir;
mod os;
mod reserve;
mod stored;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use budget::{Budget, STATE_FILE_RESERVE};
pub use dir::{Dir, OpenFile};
pub use os::{DirLock, OsDisk};
pub use stored::{Format, from_json, has_state_header, to_json};
use walrelay_wire::{Cause, PgError, SqlState};

pub trait Disk: Send + Sync {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Arc<dyn File>>;
    /// Replaces `to`, if it exists, atomically.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Removes an empty directory.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, in any order.
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    #[track_caller]
    fn sync_dir(&self, path: &Path) -> io::Result<()>;
    fn space(&self, path: &Path) -> io::Result<Space>;
    /// See [`Dir::away`].
    fn away(&self, _path: &Path) -> Option<Vec<u64>> {
        None
    }
    /// See [`Dir::is_kept`].
    fn is_kept(&self, _path: &Path) -> bool {
        false
    }
}

pub trait File: Send + Sync {
    /// Reads some bytes, and none only at the end of the file.
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write_all_at(&self, buf: &[u8], offset: u64) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    /// Extends the file to `len` with zeros, claiming the space now.
    fn allocate(&self, len: u64) -> io::Result<()>;
    #[track_caller]
    fn sync(&self) -> io::Result<()>;
    /// The descriptor, for `sendfile`, if there is one.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    Read,
    /// An existing file, for reading and writing.
    Write,
    /// A new or emptied file, for reading and writing.
    Create,
}

/// A file system's size, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total: u64,
    pub available: u64,
}

pub type DiskResult<T> = Result<T, DiskError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum DiskError {
    #[error("could not {action} \"{}\": {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    #[error("file \"{}\" is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("\"{}\" is missing: {remedy}", path.display())]
    Missing { path: PathBuf, remedy: &'static str },
    #[error(
        "file \"{}\" has format version {found}, but this walrelay reads up to {known}: use a newer walrelay",
        path.display()
    )]
    TooNew {
        path: PathBuf,
        found: u32,
        known: u32,
    },
}

impl DiskError {
    pub fn io(action: &'static str, path: &Path, cause: io::Error) -> DiskError {
        DiskError::Io {
            action,
            path: path.to_owned(),
            cause: Arc::new(cause),
        }
    }

    pub fn damaged(path: &Path, reason: impl ToString) -> DiskError {
        DiskError::Damaged {
            path: path.to_owned(),
            reason: reason.to_string(),
        }
    }

    /// A file or directory that other stored data depends on is gone.
    pub fn missing(path: &Path) -> DiskError {
        DiskError::Missing {
            path: path.to_owned(),
            remedy: "put it back, restore the whole data directory from a backup, or start with a new one",
        }
    }

    fn kind(&self) -> Option<io::ErrorKind> {
        match self {
            DiskError::Io { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.kind() == Some(io::ErrorKind::NotFound)
    }

    pub fn is_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self.kind(), Some(StorageFull | QuotaExceeded))
    }
}

impl From<DiskError> for PgError {
    fn from(error: DiskError) -> PgError {
        let with = |code| PgError::new(code, error.to_string());
        match &error {
            _ if error.is_full() => with(SqlState::DISK_FULL).caused_by(Cause::DiskFull),
            _ if error.is_not_found() => with(SqlState::UNDEFINED_FILE),
            DiskError::Io { .. } => with(SqlState::IO_ERROR).caused_by(Cause::Io),
            DiskError::Damaged { .. } | DiskError::Missing { .. } | DiskError::TooNew { .. } => {
                with(SqlState::DATA_CORRUPTED).caused_by(Cause::Damaged)
            }
        }
    }
}

/// Takes the result of rewriting a state file at start-up, and returns whether that worked. A full
/// disk is no error, because only a running server frees space. The existing copy is safe to use:
/// its bytes were synced before it got its name, and the decoder's start syncs the data directory.
pub fn unless_full(stored: DiskResult<()>) -> DiskResult<bool> {
    match stored {
        Err(error) if error.is_full() => Ok(false),
        stored => stored.map(|()| true),
    }
}
