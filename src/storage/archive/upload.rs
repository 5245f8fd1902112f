//! Puts a snapshot's new files in the store, and deletes the objects that nothing names any more.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::Mutex;

use super::manifest::{DATA, Entry, ObjectId, PART_BYTES, Part, Sealed};
use super::snapshot::Content;
use super::tier::{Known, Place};
use super::{ArchiveError, ArchiveResult, Condition, Tier};
use crate::storage::disk::{DiskError, Open};

/// The uploads of one epoch.
pub(super) struct Uploads {
    tier: Tier,
    epoch: u64,
    next: AtomicU64,
    /// The key of every object that may exist, and is this process's to delete.
    objects: Mutex<BTreeMap<ObjectId, String>>,
    is_listed: bool,
    bytes: AtomicU64,
}

impl Uploads {
    pub fn new(tier: &Tier, epoch: u64) -> Uploads {
        Uploads {
            tier: tier.clone(),
            epoch,
            next: AtomicU64::new(0),
            objects: Mutex::default(),
            is_listed: false,
            bytes: AtomicU64::new(0),
        }
    }

    /// How much has been uploaded since the last call.
    pub fn take_bytes(&self) -> u64 {
        self.bytes.swap(0, Relaxed)
    }

    /// Stores `bytes` as a new object of the file at `path`.
    pub fn put(&self, path: &str, bytes: Bytes) -> ArchiveResult<Part> {
        let (epoch, number) = (self.epoch, self.next.fetch_add(1, Relaxed));
        let part = Part {
            id: ObjectId { epoch, number },
            len: bytes.len() as u64,
            crc: crc32c::crc32c(&bytes),
        };
        let key = part.id.key(path);
        self.objects.lock().insert(part.id, key.clone());
        let object = Part::pack(bytes);
        let len = object.len() as u64;
        self.tier.store().put(&key, object, Condition::Always)?;
        self.bytes.fetch_add(len, Relaxed);
        Ok(part)
    }

    /// Uploads what the archive lacks of one file of the snapshot that was taken at `time`.
    pub fn file(&self, path: &str, content: &Content, time: u64) -> ArchiveResult<Arc<Entry>> {
        let (len, describe) = match content {
            Content::Prefix(len) => (Some(*len), None),
            Content::Sealed(describe) => (None, Some(describe)),
            Content::Read(bytes) => {
                let chunks = bytes.chunks(PART_BYTES as usize);
                let parts = chunks.map(|chunk| self.put(path, bytes.slice_ref(chunk)));
                let (parts, sealed) = (parts.collect::<Result<_, _>>()?, None);
                return Ok(Arc::new(Entry { parts, sealed }));
            }
        };
        let known = self.tier.table().files.get(path).cloned();
        let read = || {
            let file = self.tier.local().open(path, Open::Read)?;
            let (len, mut parts) = (len.map_or_else(|| file.size(), Ok)?, Vec::new());
            for (index, offset) in (0..len).step_by(PART_BYTES as usize).enumerate() {
                let size = PART_BYTES.min(len - offset);
                let old = known.as_ref().and_then(|Known { entry, place }| {
                    Some((*entry.parts.get(index)?, *place)).filter(|(part, _)| part.len == size)
                });
                if let Some((part, Place::Local)) = old.filter(|_| size == PART_BYTES) {
                    parts.push(part);
                    continue;
                }
                let mut bytes = vec![0; size as usize];
                file.read_exact_at(&mut bytes, offset)?;
                parts.push(match old {
                    Some((part, _)) if part.holds(&bytes) => part,
                    _ => self.put(path, bytes.into())?,
                });
            }
            // A file that was only checked again keeps its age.
            let same = known.as_ref().filter(|known| known.entry.parts == parts);
            let time = same
                .and_then(|same| Some(same.entry.sealed.as_ref()?.time))
                .unwrap_or(time);
            let note = describe.map(|describe| match describe(&file) {
                // The archive takes a damaged file as it is, so that it goes on with the others.
                Err(DiskError::Damaged { .. }) => Ok(Vec::new()),
                note => note,
            });
            let sealed = note.transpose()?.map(|note| Sealed { time, note });
            ArchiveResult::Ok(Arc::new(Entry { parts, sealed }))
        };
        let (entry, mut table) = (read(), self.tier.table());
        if table.is_touched(path) {
            return Err(ArchiveError::Overtaken(path.to_owned()));
        }
        let entry = entry?;
        if entry.sealed.is_some() {
            table.staged.insert(path.to_owned(), entry.clone());
        }
        Ok(entry)
    }

    /// Deletes all objects but the `named` ones. The manifest that names them must have been
    /// swapped in, and be durable in the data directory.
    ///
    /// That is safe even if another server has taken over since: it builds on that manifest, and
    /// its own objects have a later epoch.
    pub fn delete_others(&mut self, named: &HashSet<ObjectId>) -> ArchiveResult<()> {
        let (store, objects) = (self.tier.store(), self.objects.get_mut());
        if !self.is_listed {
            let keys = store.list(DATA)?.into_iter();
            let found = keys.filter_map(|key| Some((ObjectId::of_key(&key)?, key)));
            objects.extend(found.filter(|(id, _)| id.epoch <= self.epoch));
            self.is_listed = true;
        }
        let others = objects.iter().filter(|(id, _)| !named.contains(id));
        store.delete(&Vec::from_iter(others.map(|(_, key)| key.clone())))?;
        objects.retain(|id, _| named.contains(id));
        Ok(())
    }
}
