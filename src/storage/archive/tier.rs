//! The data directory as its disk and its archive make it up together.
//!
//! A [`Tier`] is a [`Disk`] on which a sealed file exists whether it is local or away. It notices
//! every change to an archived file, and from then on no longer takes the archived copy for that
//! file. `archive/` in the data directory has the index as of the last swap, and what is gone from
//! it since, so a server starts without the store.

mod disk;
mod table;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

pub(super) use self::table::{Known, Place, Table};
use super::Store;
use super::fetch::Fetcher;
use super::manifest::{INDEX, Index, Manifest};
use super::stored::{PAGE, RECORD};
use crate::storage::disk::{Dir, Disk, DiskResult};

pub const DIRECTORY: &str = "archive";
const RECORD_FILE: &str = "state";

/// What a data directory knows of its archive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Record {
    pub url: String,
    /// The last manifest that is known to have been swapped in.
    pub manifest: Manifest,
    /// This directory's processes that may have written the store's manifest.
    pub writers: Vec<u64>,
    /// The sealed files of the index that have been changed or removed since.
    pub gone: BTreeSet<String>,
    /// Whether the upstream may have a slot that trails for this directory.
    pub trails: bool,
}

#[derive(Clone)]
pub struct Tier(Arc<Shared>);

struct Shared {
    disk: Arc<dyn Disk>,
    /// The data directory without the files that are away.
    local: Dir,
    fetcher: Arc<Fetcher>,
    /// Held while a file is brought back to the disk.
    bringing: Mutex<()>,
    /// The record, and the one that is known to be durable. It is locked before `table`.
    record: Mutex<(Record, Option<Record>)>,
    table: Arc<Mutex<Table>>,
}

/// Where the directory has been archived to, if it ever has.
pub fn last_url(dir: &Dir) -> DiskResult<Option<String>> {
    let record = dir.sub(DIRECTORY).load(RECORD_FILE, RECORD)?;
    Ok(record.map(|record| record.url))
}

impl Tier {
    /// Opens the data directory at `path`. It changes nothing, and makes no request of the store.
    pub fn open(disk: Arc<dyn Disk>, path: &Path, store: Arc<dyn Store>) -> DiskResult<Tier> {
        let local = Dir::new(disk.clone(), path);
        let own = local.sub(DIRECTORY);
        let record = own.load(RECORD_FILE, RECORD)?.unwrap_or_default();
        let mut index = Index::new();
        for page in &record.manifest.pages {
            index.extend(own.require(&page.part.id.name(INDEX), PAGE)?);
        }
        let table = Arc::new(Mutex::new(Table::load(&local, index, &record.gone)?));
        Ok(Tier(Arc::new(Shared {
            fetcher: Arc::new(Fetcher::new(store, table.clone())),
            bringing: Mutex::default(),
            record: Mutex::new((record, None)),
            disk,
            local,
            table,
        })))
    }

    /// The data directory, with the files that are away.
    pub fn dir(&self) -> Dir {
        Dir::new(Arc::new(self.clone()), self.0.local.path())
    }

    pub(super) fn local(&self) -> &Dir {
        &self.0.local
    }

    pub fn store(&self) -> &dyn Store {
        self.0.fetcher.store()
    }

    pub(super) fn table(&self) -> parking_lot::MutexGuard<'_, Table> {
        self.0.table.lock()
    }

    pub(super) fn record(&self) -> Record {
        self.0.record.lock().0.clone()
    }

    /// The bytes that have been fetched for readers, and the fetches that have failed.
    pub fn fetches(&self) -> (u64, u64) {
        self.0.fetcher.counts()
    }

    /// Frees what has been fetched, unless it was used since the last call.
    pub fn expire_fetched(&self) {
        self.0.fetcher.expire();
    }

    /// The size of the files that only the archive has.
    pub fn away_bytes(&self) -> u64 {
        self.table().away_bytes()
    }

    /// Whether the upstream may have a slot that trails for this directory.
    pub fn trails(&self) -> bool {
        self.0.record.lock().0.trails
    }

    /// Stores that it has none.
    pub fn stop_trailing(&self) -> DiskResult<()> {
        match self.trails() {
            true => self.update(|record| record.trails = false),
            false => Ok(()),
        }
    }

    /// Changes the record, and makes it durable with all that is gone.
    pub(super) fn update(&self, change: impl FnOnce(&mut Record)) -> DiskResult<()> {
        let (record, durable) = &mut *self.0.record.lock();
        change(record);
        let changes;
        (record.gone, changes) = self.table().gone();
        if durable.as_ref() != Some(record) {
            // A store that fails may have replaced the file all the same.
            let own = match durable.take() {
                Some(_) => self.0.local.sub(DIRECTORY),
                None => self.0.local.ensure_sub(DIRECTORY)?,
            };
            own.store(RECORD_FILE, RECORD, record)?;
            *durable = Some(record.clone());
        }
        self.table().note_saved(changes);
        Ok(())
    }

    pub(super) fn save(&self) -> DiskResult<()> {
        self.update(|_| ())
    }

    /// Makes `manifest`, which has been swapped in, the one that this directory goes by. `pages`
    /// are those of its pages that the one before did not have.
    pub(super) fn install(
        &self,
        manifest: &Manifest,
        index: &Index,
        pages: &[(String, Bytes)],
    ) -> DiskResult<()> {
        let own = self.0.local.sub(DIRECTORY);
        (pages.iter()).try_for_each(|(name, bytes)| own.replace(name, bytes))?;
        self.update(|record| {
            (record.manifest, record.writers) = (manifest.clone(), vec![manifest.writer]);
            self.table().install(index);
        })?;
        let _bringing = self.0.bringing.lock();
        let _record = self.0.record.lock();
        let pages = manifest.pages.iter().map(|page| page.part.id.name(INDEX));
        let needed: BTreeSet<_> = pages.chain([RECORD_FILE.to_owned()]).collect();
        let mut stale = own
            .list()?
            .into_iter()
            .filter(|name| !needed.contains(name));
        stale.try_for_each(|name| own.remove(&name))
    }
}
