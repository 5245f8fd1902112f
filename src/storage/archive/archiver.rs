//! The steps of archiving, which one thread takes in turn: claim, archive, expire and evict.

use foldhash::{HashMap, HashSet};
use walrelay_wire::Lsn;

use super::evict::{self, Room};
use super::lease::Lease;
use super::manifest::{Extent, INDEX, Index, Manifest, ObjectId, Page, paginate};
use super::stored::{self, PAGE};
use super::upload::Uploads;
use super::{ArchiveError, ArchiveResult, Snapshot, Tier, in_parallel};
use crate::storage::disk::DiskResult;
use crate::storage::wal::{Holder, Log, Pin};

/// What the archiver has to report.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// The WAL of the last state that is known to be archived.
    pub extent: Option<Extent>,
    /// The size of that state's files.
    pub stored_bytes: u64,
    pub uploaded_bytes: u64,
}

pub struct Archiver {
    tier: Tier,
    log: Log,
    lease: Lease,
    /// `None` until the archive has been claimed.
    uploads: Option<Uploads>,
    /// The pages that this process has swapped in, by their first paths.
    pages: HashMap<String, (Page, Index)>,
    /// Keeps the WAL that is not archived, or has not been for long enough.
    pin: Pin,
    totals: Totals,
}

impl Archiver {
    /// From now on, and until it is dropped, no WAL or change log is removed before it has been
    /// archived. `writer` is a random number.
    pub fn new(tier: &Tier, log: &Log, writer: u64) -> Archiver {
        let mut table = tier.table();
        table.keeps_since = Some(0);
        let stored_bytes = table.files.values().map(|known| known.entry.len()).sum();
        drop(table);
        Archiver {
            tier: tier.clone(),
            log: log.clone(),
            lease: Lease::new(writer),
            uploads: None,
            pages: HashMap::default(),
            pin: log.pin_at_least(Lsn::INVALID, Holder::Archive),
            totals: Totals {
                extent: tier.record().manifest.extent,
                stored_bytes,
                uploaded_bytes: 0,
            },
        }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Takes the archive over for this process, unless it has already. Call it before each
    /// snapshot is taken.
    pub fn claim(&mut self) -> ArchiveResult<()> {
        if self.uploads.is_none() {
            self.lease.claim(&self.tier, self.log.layout().system_id)?;
            self.uploads = Some(Uploads::new(&self.tier, self.lease.epoch));
            self.totals.extent = self.tier.record().manifest.extent;
            self.tier.table().staged.clear();
            self.pages.clear();
        }
        Ok(())
    }

    /// Makes `snapshot` the archive's state. After an error that may have happened or not.
    pub fn archive(&mut self, mut snapshot: Snapshot) -> ArchiveResult<()> {
        let overtaken = || ArchiveError::Overtaken("manifest".to_owned());
        let uploads = self.uploads.take().ok_or_else(overtaken)?;
        let swapped = self.swap(&uploads, &mut snapshot);
        self.totals.uploaded_bytes += uploads.take_bytes();
        drop(snapshot);
        if let Ok(None) = swapped {
            // Either this says who has the archive now, or the next snapshot starts it afresh.
            return self.claim().and(Err(overtaken()));
        }
        let uploads = self.uploads.insert(uploads);
        swapped?.map_or(Ok(()), |named| uploads.delete_others(&named))
    }

    /// Returns the objects that the new manifest names, or `None` if another writer's is there.
    fn swap(
        &mut self,
        uploads: &Uploads,
        snapshot: &mut Snapshot,
    ) -> ArchiveResult<Option<HashSet<ObjectId>>> {
        // The store's manifest must never be two ahead of the durable one.
        self.tier.save()?;
        let (store, time) = (self.tier.store(), snapshot.time);
        let fresh = Vec::from_iter(std::mem::take(&mut snapshot.fresh));
        let upload = |(path, content): &(String, _)| uploads.file(path, content, time);
        let entries = in_parallel(store.concurrency(), &fresh, upload)?;
        let mut index = std::mem::take(&mut snapshot.archived);
        index.extend(fresh.into_iter().map(|(path, _)| path).zip(entries));

        let (mut pages, mut written) = (Vec::new(), Vec::new());
        for files in paginate(&index) {
            let first = files.keys().next().cloned().unwrap_or_default();
            let part = match self.pages.get(&first).filter(|(_, known)| *known == files) {
                Some((page, _)) => page.part,
                None => {
                    let bytes = stored::encode(PAGE, &files)?;
                    let part = uploads.put(INDEX, bytes.clone())?;
                    written.push((part.id.name(INDEX), bytes));
                    part
                }
            };
            pages.push((Page { first, part }, files));
        }
        let before = self.tier.record().manifest;
        let mut manifest = Manifest {
            counter: before.counter + 1,
            system_id: self.log.layout().system_id,
            extent: snapshot.extent,
            control: std::mem::take(&mut snapshot.control),
            pages: pages.iter().map(|(page, _)| page.clone()).collect(),
            ..Manifest::default()
        };
        // After a swap of unknown outcome, the store may have another state than `before`.
        let is_settled = (before.writer, before.attempt) == (self.lease.writer, self.lease.attempt);
        if !is_settled || (&manifest.pages, &manifest.control) != (&before.pages, &before.control) {
            if !self.lease.swap(store, &mut manifest)? {
                return Ok(None);
            }
            // If this fails, the directory may have the pages of either manifest.
            self.pages.clear();
            self.tier.install(&manifest, &index, &written)?;
            self.totals.extent = manifest.extent;
            self.totals.stored_bytes = index.values().map(|entry| entry.len()).sum();
            (manifest.extent.iter()).for_each(|extent| self.pin.has_read(extent.end));
        }
        let by_first = pages.into_iter().map(|page| (page.0.first.clone(), page));
        self.pages = by_first.collect();
        let parts = index.values().flat_map(|entry| &entry.parts);
        let parts = parts.chain(manifest.pages.iter().map(|page| &page.part));
        Ok(Some(parts.map(|part| part.id).collect()))
    }

    /// Stops keeping what was archived before `time`. It goes once no slot needs it.
    pub fn expire(&self, time: u64) {
        self.tier.table().keeps_since = Some(time);
        self.pin.advance(self.log.first_kept(self.pin.lsn()));
    }

    /// Removes archived files from the disk, as far as `room` asks. Returns how many bytes it lacks
    /// afterwards.
    pub fn evict(&self, room: Room) -> DiskResult<u64> {
        evict::evict(&self.tier, &self.log, room)
    }
}

impl Drop for Archiver {
    fn drop(&mut self) {
        self.tier.table().keeps_since = None;
    }
}
