//! The [`Disk`] of a [`Tier`]: the local one, with the files that are away added.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use super::table::parent;
use super::{DIRECTORY, Tier};
use crate::storage::archive::ArchiveResult;
use crate::storage::archive::manifest::Entry;
use crate::storage::disk::{Disk, DiskError, File, Open, Space};
use crate::storage::wal;

/// Where a file is written while it is brought back.
const INCOMING: &str = "incoming";

/// Keeps the kind of a full disk, and gives no failure of the store the kind of a missing file.
fn into_io(error: crate::storage::archive::ArchiveError) -> io::Error {
    use crate::storage::archive::ArchiveError::Disk;
    match &error {
        Disk(disk) if disk.is_full() => io::Error::new(ErrorKind::StorageFull, error),
        _ => io::Error::other(error),
    }
}

impl Tier {
    /// The path as the index has it.
    fn relative<'a>(&self, path: &'a Path) -> &'a str {
        let inside = path.strip_prefix(self.local().path()).ok();
        inside.and_then(Path::to_str).unwrap_or_default()
    }

    /// Runs `change` on the files at `paths`. They are noted before, so that none leaves the disk
    /// meanwhile, and after, so that a snapshot that was taken meanwhile is not trusted.
    fn changing<T>(&self, paths: &[&Path], change: impl FnOnce() -> T) -> T {
        let touch = || {
            let mut table = self.table();
            (paths.iter()).for_each(|path| table.touch(self.relative(path)));
        };
        touch();
        let result = change();
        touch();
        result
    }

    /// Makes sure that the file at `path` is on the disk, and stays there.
    fn bring_back(&self, path: &str) -> io::Result<()> {
        let claim = || {
            let mut table = self.table();
            let entry = table.away(path).cloned();
            if entry.is_none() {
                table.touch(path);
            }
            entry
        };
        if claim().is_none() {
            return Ok(());
        }
        let _bringing = self.0.bringing.lock();
        if let Some(entry) = claim() {
            self.download(path, &entry, &|_| ()).map_err(into_io)?;
            self.table().touch(path);
        }
        Ok(())
    }

    /// Writes an archived file to the disk, durably. `progress` is told the size of each part.
    pub(in crate::storage::archive) fn download(
        &self,
        path: &str,
        entry: &Entry,
        progress: &dyn Fn(u64),
    ) -> ArchiveResult<()> {
        let own = self.local().sub(DIRECTORY);
        let write = || {
            let (file, mut offset) = (own.open(INCOMING, Open::Create)?, 0);
            for part in &entry.parts {
                file.write_all_at(&part.get(self.store(), path)?, offset)?;
                offset += part.len;
                progress(part.len);
            }
            file.sync()?;
            own.rename(INCOMING, self.local(), path)?;
            Ok(self.local().sub(parent(path)).sync()?)
        };
        write().inspect_err(|_| drop(own.remove(INCOMING)))
    }
}

impl Disk for Tier {
    fn open(&self, path: &Path, mode: Open) -> io::Result<Arc<dyn File>> {
        let (disk, relative) = (&self.0.disk, self.relative(path));
        if mode == Open::Write {
            self.bring_back(relative)?;
        }
        if mode != Open::Read {
            return self.changing(&[path], || disk.open(path, mode));
        }
        match disk.open(path, mode) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let entry = self.table().away(relative).cloned();
                match entry {
                    Some(entry) => Ok(self.0.fetcher.open(relative, entry)),
                    // It may have just been brought back.
                    None => disk.open(path, mode),
                }
            }
            opened => opened,
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.bring_back(self.relative(from))?;
        self.changing(&[from, to], || self.0.disk.rename(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let was_archived = self.table().files.contains_key(self.relative(path));
        match self.changing(&[path], || self.0.disk.remove_file(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound && was_archived => Ok(()),
            removed => removed,
        }
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.0.disk.create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.0.disk.remove_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        // Local files count too, so that one which leaves the disk meanwhile is not missed.
        let (directory, mut names) = (self.relative(path), self.0.disk.list(path)?);
        if !directory.is_empty() {
            let (table, prefix) = (self.table(), format!("{directory}/"));
            let sealed =
                (table.after(directory, &prefix)).filter(|(_, known)| known.entry.sealed.is_some());
            names.extend(sealed.map(|(path, _)| path[prefix.len()..].to_owned()));
            drop(table);
            names.sort();
            names.dedup();
        }
        Ok(names)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.0.disk.sync_dir(path)?;
        let directory = self.relative(path);
        // A segment's name says what is in it, and recovery removes again one that a crash has
        // brought back. So the log's syncs need not wait for the record.
        if directory == wal::DIRECTORY || self.table().is_saved(directory) {
            return Ok(());
        }
        self.save()
            .map_err(|error: DiskError| into_io(error.into()))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        self.0.disk.space(path)
    }

    fn away(&self, path: &Path) -> Option<Vec<u64>> {
        let table = self.table();
        Some(
            table
                .away(self.relative(path))?
                .sealed
                .as_ref()?
                .note
                .clone(),
        )
    }

    fn is_kept(&self, path: &Path) -> bool {
        self.table().is_kept(self.relative(path))
    }
}
