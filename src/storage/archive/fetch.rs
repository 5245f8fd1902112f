//! Reads files that are away: a part at a time, into memory, and ahead of the reader.
//!
//! Nothing is written to the disk, so a consumer catches up however full that is. Readers at the
//! same place share each fetch.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::manifest::{Entry, ObjectId, PART_BYTES, Part};
use super::tier::{Place, Table};
use super::{ArchiveError, ArchiveResult, Store};
use crate::storage::disk::File;

const CACHE_BYTES: u64 = 128 << 20;
const CACHE_PARTS: usize = 512;
/// How far ahead of each reader parts are fetched.
const AHEAD_BYTES: u64 = 24 << 20;
const AHEAD_PARTS: usize = 16;

/// A part that has been fetched, or is being fetched by the thread that initialises it.
type Fetch = Arc<OnceLock<ArchiveResult<Bytes>>>;

struct Cached {
    part: Part,
    fetch: Fetch,
    is_used: bool,
}

pub(super) struct Fetcher {
    store: Arc<dyn Store>,
    table: Arc<Mutex<Table>>,
    /// The most recently used is last.
    cache: Mutex<VecDeque<Cached>>,
    /// How many threads read ahead.
    ahead: AtomicUsize,
    /// Why the store failed the last fetch, if it did.
    failure: Mutex<Option<ArchiveError>>,
    is_probing: AtomicBool,
    bytes: AtomicU64,
    failures: AtomicU64,
}

impl Fetcher {
    pub fn new(store: Arc<dyn Store>, table: Arc<Mutex<Table>>) -> Fetcher {
        Fetcher {
            store,
            table,
            cache: Mutex::default(),
            ahead: AtomicUsize::new(0),
            failure: Mutex::default(),
            is_probing: AtomicBool::new(false),
            bytes: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        }
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub fn counts(&self) -> (u64, u64) {
        (self.bytes.load(Relaxed), self.failures.load(Relaxed))
    }

    pub fn expire(&self) {
        (self.cache.lock()).retain_mut(|cached| std::mem::take(&mut cached.is_used));
    }

    pub fn open(self: &Arc<Self>, path: &str, entry: Arc<Entry>) -> Arc<dyn File> {
        Arc::new(AwayFile {
            fetcher: self.clone(),
            path: path.to_owned(),
            entry,
            current: Mutex::default(),
        })
    }

    fn is_cached(&self, id: ObjectId) -> bool {
        self.cache.lock().iter().any(|cached| cached.part.id == id)
    }

    /// The cache's place for `part`.
    fn reserve(&self, part: Part) -> Fetch {
        let mut cache = self.cache.lock();
        let found = cache.iter().position(|cached| cached.part == part);
        let fetch =
            (found.and_then(|at| cache.remove(at))).map_or_else(Fetch::default, |c| c.fetch);
        cache.push_back(Cached {
            part,
            fetch: fetch.clone(),
            is_used: true,
        });
        let mut bytes: u64 = cache.iter().map(|cached| cached.part.len).sum();
        while bytes > CACHE_BYTES || cache.len() > CACHE_PARTS {
            bytes -= cache.pop_front().map_or(0, |cached| cached.part.len);
        }
        fetch
    }

    fn complete(&self, fetch: &Fetch, path: &str, part: Part) -> ArchiveResult<Bytes> {
        let result = fetch.get_or_init(|| self.ask_store(path, part)).clone();
        if result.is_err() {
            (self.cache.lock()).retain(|cached| !Arc::ptr_eq(&cached.fetch, fetch));
        }
        result
    }

    /// While the store fails, only one thread at a time waits for it. The others fail at once, since
    /// readers of local files need the same threads.
    fn ask_store(&self, path: &str, part: Part) -> ArchiveResult<Bytes> {
        let failure = self.failure.lock().clone();
        let is_probe = failure.is_some();
        if let Some(failure) = failure.filter(|_| self.is_probing.swap(true, Relaxed)) {
            return Err(failure);
        }
        let result = part.get(self.store(), path);
        let error = result.as_ref().err();
        *self.failure.lock() = error
            .filter(|e| matches!(e, ArchiveError::Store(_)))
            .cloned();
        if is_probe {
            self.is_probing.store(false, Relaxed);
        }
        match error {
            None => self.bytes.fetch_add(part.len, Relaxed),
            Some(_) => self.failures.fetch_add(1, Relaxed),
        };
        result
    }

    /// Starts to fetch what follows part `index` of a file: its rest, then the next files that are
    /// away, since a directory's files are read in the order of their names.
    fn read_ahead(self: &Arc<Self>, path: &str, entry: &Entry, index: usize) {
        let most = 2 * (self.store.concurrency() - 1);
        if self.failure.lock().is_some() {
            return;
        }
        let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
        let (table, mut bytes) = (self.table.lock(), 0);
        let files = table.after(directory, path).take(4 * AHEAD_PARTS);
        let later = (files.filter(|(_, known)| known.place == Place::Away))
            .flat_map(|(path, known)| known.entry.parts.iter().map(move |part| (&**path, part)));
        let own = entry.parts[index + 1..].iter().map(|part| (path, part));
        let near = own.chain(later).take(AHEAD_PARTS).take_while(|(_, part)| {
            bytes += part.len;
            bytes <= AHEAD_BYTES
        });
        let near: Vec<_> = near.map(|(path, part)| (path.to_owned(), *part)).collect();
        drop(table);
        for (path, part) in near
            .into_iter()
            .filter(|(_, part)| !self.is_cached(part.id))
        {
            let raise = |count| (count < most).then_some(count + 1);
            if self.ahead.fetch_update(Relaxed, Relaxed, raise).is_err() {
                return;
            }
            let (fetcher, fetch) = (self.clone(), self.reserve(part));
            let thread = std::thread::Builder::new().name("archive-fetch".to_owned());
            let spawned = thread.spawn(move || {
                // The reader that comes to a part which failed tries again, and reports it.
                drop(fetcher.complete(&fetch, &path, part));
                fetcher.ahead.fetch_sub(1, Relaxed);
            });
            if spawned.is_err() {
                self.ahead.fetch_sub(1, Relaxed);
            }
        }
    }
}

struct AwayFile {
    fetcher: Arc<Fetcher>,
    path: String,
    entry: Arc<Entry>,
    /// The part that was read last. Holding it keeps many readers from driving one another's parts
    /// out of the cache.
    current: Mutex<Option<(usize, Bytes)>>,
}

impl AwayFile {
    fn part(&self, index: usize) -> ArchiveResult<Bytes> {
        let mut current = self.current.lock();
        if let Some((_, bytes)) = current.as_ref().filter(|(at, _)| *at == index) {
            return Ok(bytes.clone());
        }
        let (fetcher, part) = (&self.fetcher, self.entry.parts[index]);
        let fetch = fetcher.reserve(part);
        fetcher.read_ahead(&self.path, &self.entry, index);
        let bytes = fetcher.complete(&fetch, &self.path, part)?;
        Ok(current.insert((index, bytes)).1.clone())
    }
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl File for AwayFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        let (index, skip) = ((offset / PART_BYTES) as usize, offset % PART_BYTES);
        if self
            .entry
            .parts
            .get(index)
            .is_none_or(|part| skip >= part.len)
        {
            return Ok(0);
        }
        let bytes = self.part(index).map_err(io::Error::other)?;
        io::Read::read(&mut &bytes[skip as usize..], buf)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.entry.len())
    }

    fn write_all_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        read_only()
    }

    fn set_len(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }
}
