//! Directories and open files of a [`Disk`], with errors that name the path.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Disk, DiskError, DiskResult, File, Open, OsDisk, Space};

/// The data directory, or a directory in it.
#[derive(Clone)]
pub struct Dir {
    disk: Arc<dyn Disk>,
    root: Arc<Path>,
    path: Arc<Path>,
}

fn named<T>(action: &'static str, path: &Path, result: io::Result<T>) -> DiskResult<T> {
    result.map_err(|cause| DiskError::io(action, path, cause))
}

/// `None` where the file does not exist.
pub(super) fn if_found<T>(result: DiskResult<T>) -> DiskResult<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}

impl Dir {
    /// The data directory at `path`, which exists.
    pub fn new(disk: Arc<dyn Disk>, path: impl AsRef<Path>) -> Dir {
        let path = Arc::<Path>::from(path.as_ref());
        let root = path.clone();
        Dir { disk, root, path }
    }

    /// [`Dir::new`] on the real disk.
    pub fn os(path: impl AsRef<Path>) -> Dir {
        Dir::new(Arc::new(OsDisk), path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// A directory in this one, which need not exist.
    pub fn sub(&self, name: &str) -> Dir {
        Dir {
            path: self.join(name).into(),
            ..self.clone()
        }
    }

    /// A directory in this one, which exists durably afterwards.
    pub fn ensure_sub(&self, name: &str) -> DiskResult<Dir> {
        let sub = self.sub(name);
        self.borrowing(0, || match self.disk.create_dir(&sub.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => named("create directory", &sub.path, result),
        })?;
        self.sync()?;
        Ok(sub)
    }

    /// Removes a directory of plain files, if it exists.
    pub fn remove_sub(&self, name: &str) -> DiskResult<()> {
        let sub = self.sub(name);
        let Some(files) = if_found(sub.list())? else {
            return Ok(());
        };
        files.iter().try_for_each(|file| sub.remove(file))?;
        named(
            "remove directory",
            &sub.path,
            self.disk.remove_dir(&sub.path),
        )
    }

    pub fn open(&self, name: &str, mode: Open) -> DiskResult<OpenFile> {
        let path = self.join(name);
        let file = named("open file", &path, self.disk.open(&path, mode))?;
        let path = path.into();
        Ok(OpenFile { file, path })
    }

    /// The names in this directory, sorted.
    pub fn list(&self) -> DiskResult<Vec<String>> {
        let mut names = named("list directory", &self.path, self.disk.list(&self.path))?;
        names.sort();
        Ok(names)
    }

    /// Moves a file to `to`, which may be this directory.
    pub fn rename(&self, name: &str, to: &Dir, new_name: &str) -> DiskResult<()> {
        let path = self.join(name);
        named("rename", &path, self.disk.rename(&path, &to.join(new_name)))
    }

    /// Removes a file, if it exists.
    pub fn remove(&self, name: &str) -> DiskResult<()> {
        let path = self.join(name);
        if_found(named("remove file", &path, self.disk.remove_file(&path))).map(drop)
    }

    /// Makes this directory's names durable.
    #[track_caller]
    pub fn sync(&self) -> DiskResult<()> {
        named("sync directory", &self.path, self.disk.sync_dir(&self.path))
    }

    pub fn space(&self) -> DiskResult<Space> {
        named("measure space at", &self.path, self.disk.space(&self.path))
    }

    /// If a file is only in the archive, the note that it was archived with. Such a file is listed
    /// and read like any other, but reading it waits for the store, and can fail for a while.
    pub fn away(&self, name: &str) -> Option<Vec<u64>> {
        self.disk.away(&self.join(name))
    }

    /// Whether the archive wants a file kept although no slot needs it: it has not been archived,
    /// or was less than `archive_keep_time` ago.
    pub fn is_kept(&self, name: &str) -> bool {
        self.disk.is_kept(&self.join(name))
    }

    /// A whole file, or `None` if it does not exist.
    pub fn read(&self, name: &str) -> DiskResult<Option<Vec<u8>>> {
        let Some(file) = if_found(self.open(name, Open::Read))? else {
            return Ok(None);
        };
        let mut bytes = vec![0; file.size()? as usize];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(Some(bytes))
    }

    /// Replaces a whole file atomically and durably. Calls for one name must not overlap.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> DiskResult<()> {
        let temporary = format!("{name}.tmp");
        let attempt = || {
            let file = self.open(&temporary, Open::Create)?;
            file.write_all_at(bytes, 0)?;
            file.sync()?;
            self.rename(&temporary, self, name)?;
            self.sync()
        };
        // Nothing of a failed attempt is trusted: the next starts from an empty file.
        self.borrowing(bytes.len() as u64, attempt)
    }

    pub(super) fn root(&self) -> Dir {
        Dir::new(self.disk.clone(), &self.root)
    }
}

#[derive(Clone)]
pub struct OpenFile {
    file: Arc<dyn File>,
    path: Arc<Path>,
}

impl OpenFile {
    /// The path that the file had when it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fills `buf` as far as the file goes, and returns how far that is.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> DiskResult<usize> {
        let mut done = 0;
        while done < buf.len() {
            match self.file.read_at(&mut buf[done..], offset + done as u64) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => done += named("read file", &self.path, result)?,
            }
        }
        Ok(done)
    }

    /// Fills `buf`. A file that ends sooner is damaged.
    pub fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> DiskResult<()> {
        let read = self.read_at(buf, offset)?;
        if read < buf.len() {
            let reason = format!("it ends early, before byte {}", offset + read as u64);
            return Err(DiskError::damaged(&self.path, reason));
        }
        Ok(())
    }

    pub fn write_all_at(&self, buf: &[u8], offset: u64) -> DiskResult<()> {
        named(
            "write file",
            &self.path,
            self.file.write_all_at(buf, offset),
        )
    }

    pub fn size(&self) -> DiskResult<u64> {
        named("measure file", &self.path, self.file.size())
    }

    pub fn set_len(&self, len: u64) -> DiskResult<()> {
        named("resize file", &self.path, self.file.set_len(len))
    }

    /// Extends the file to `len` with zeros, claiming the space now.
    pub fn allocate(&self, len: u64) -> DiskResult<()> {
        named("allocate space for", &self.path, self.file.allocate(len))
    }

    /// Makes the file's bytes and length durable. Never retry after a failure: the bytes may be
    /// lost although a second call succeeds.
    #[track_caller]
    pub fn sync(&self) -> DiskResult<()> {
        named("sync file", &self.path, self.file.sync())
    }

    /// Advises the kernel that the file will not be read soon. It is free to ignore that.
    pub fn drop_from_cache(&self) {
        if let Some(fd) = self.fd() {
            let _ = rustix::fs::fadvise(fd, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.file.fd()
    }
}
