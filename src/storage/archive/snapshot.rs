//! A state of the data directory to archive: which files it has, and where to get their bytes.
//!
//! The owners of the files add them, in an order that makes the whole a state that a crash could
//! have left. A file that is rewritten in place is read at once. One that only grows, or is sealed,
//! is read when it is uploaded, and the [`Tier`] tells if it has been changed by then.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::manifest::{Entry, Extent, Index};
use super::stored::is_plain_path;
use super::tier::{DIRECTORY, Place};
use super::{RESTORING_FILE, Tier};
use crate::storage::disk::{Dir, DiskError, DiskResult, Open, OpenFile, has_state_header};

/// Reads the note of a sealed file. See [`Dir::away`].
pub type Describe = fn(&OpenFile) -> DiskResult<Vec<u64>>;

pub(super) enum Content {
    Read(Bytes),
    /// The first bytes of a file that grows.
    Prefix(u64),
    Sealed(Describe),
}

pub struct Snapshot {
    tier: Tier,
    /// The files that are in the archive as they are.
    pub(super) archived: Index,
    pub(super) fresh: BTreeMap<String, Content>,
    pub(super) control: String,
    pub(super) extent: Option<Extent>,
    pub(super) time: u64,
}

impl Snapshot {
    /// `time` is in seconds since 1970. Only one snapshot may exist at a time.
    pub fn new(tier: &Tier, time: u64) -> Snapshot {
        tier.table().touched = Some(Default::default());
        Snapshot {
            tier: tier.clone(),
            archived: Index::new(),
            fresh: BTreeMap::new(),
            control: String::new(),
            extent: None,
            time,
        }
    }

    pub fn has(&self, path: &str) -> bool {
        self.archived.contains_key(path) || self.fresh.contains_key(path)
    }

    /// Uses the archived copy of the file at `path`, if it is unchanged and `suits`.
    fn reuse(&mut self, path: &str, suits: impl Fn(&Entry) -> bool) -> bool {
        let table = self.tier.table();
        let known = table
            .files
            .get(path)
            .filter(|known| known.place != Place::Unchecked);
        let copies = known
            .map(|known| &known.entry)
            .into_iter()
            .chain(table.staged.get(path));
        let entry: Option<Arc<Entry>> = copies.into_iter().find(|entry| suits(entry)).cloned();
        (entry.map(|entry| self.archived.insert(path.to_owned(), entry))).is_some()
    }

    /// Adds a file that will not change. It may leave the disk once it has been archived.
    pub fn add_sealed(&mut self, path: &str, describe: Describe) {
        if !self.reuse(path, |entry| entry.sealed.is_some()) {
            self.fresh
                .insert(path.to_owned(), Content::Sealed(describe));
        }
    }

    /// Adds the first `len` bytes of a file that is only appended to.
    pub fn add_prefix(&mut self, path: &str, len: u64) {
        if !self.reuse(path, |entry| entry.sealed.is_none() && entry.len() == len) {
            self.fresh.insert(path.to_owned(), Content::Prefix(len));
        }
    }

    /// Adds a file as it is now, unless it does not exist. It counts as changed whenever it has
    /// been opened for writing or replaced.
    pub fn add_file(&mut self, path: &str) -> DiskResult<()> {
        // A fork can make a segment the last again, and leave a file of it in the archive.
        let is_away = self.tier.table().away(path).is_some();
        if !self.reuse(path, |entry| entry.sealed.is_none() || is_away)
            && let Some(bytes) = self.tier.local().read(path)?
        {
            self.fresh
                .insert(path.to_owned(), Content::Read(bytes.into()));
        }
        Ok(())
    }

    /// Adds every state file in the data directory and its subdirectories, but for `others`, which
    /// their owners add. A state file is known by its header, so a new kind needs no mention here,
    /// and a users file or a private key that lies among them stays out.
    pub fn add_state_files(&mut self, others: &[&str]) -> DiskResult<()> {
        let local = self.tier.local().clone();
        let is_left =
            |name: &str| others.contains(&name) || [DIRECTORY, RESTORING_FILE].contains(&name);
        for name in local
            .list()?
            .iter()
            .filter(|name| !is_left(name) && is_plain_path(name))
        {
            let inside = unless_foreign(local.sub(name).list())?.unwrap_or_default();
            let paths = inside.iter().map(|file| format!("{name}/{file}"));
            for path in paths.chain([name.clone()]) {
                if !path.ends_with(".tmp") && is_plain_path(&path) && is_state_file(&local, &path)?
                {
                    self.add_state_file(&path)?;
                }
            }
        }
        Ok(())
    }

    /// The content is compared too, since the settings are written without the [`Tier`].
    fn add_state_file(&mut self, path: &str) -> DiskResult<()> {
        if let Some(bytes) = self.tier.local().read(path)? {
            let is_same = |entry: &Entry| matches!(entry.parts[..], [part] if part.holds(&bytes));
            if !self.reuse(path, is_same) {
                self.fresh
                    .insert(path.to_owned(), Content::Read(bytes.into()));
            }
        }
        Ok(())
    }

    /// Sets the content of the control file, and which WAL that names.
    pub fn set_log(&mut self, control: String, extent: Extent) {
        (self.control, self.extent) = (control, Some(extent));
    }

    pub fn time(&self) -> u64 {
        self.time
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.tier.table().touched = None;
    }
}

/// `None` for what is of the other kind, file or directory, has just gone, or is another user's.
fn unless_foreign<T>(result: DiskResult<T>) -> DiskResult<Option<T>> {
    use std::io::ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
    match result {
        Err(DiskError::Io { cause, .. })
            if matches!(
                cause.kind(),
                IsADirectory | NotADirectory | NotFound | PermissionDenied
            ) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn is_state_file(dir: &Dir, path: &str) -> DiskResult<bool> {
    let mut start = [0; 128];
    let read = dir
        .open(path, Open::Read)
        .and_then(|file| file.read_at(&mut start, 0));
    Ok(unless_foreign(read)?.is_some_and(|len| has_state_header(&start[..len])))
}
