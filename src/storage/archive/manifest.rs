//! What an archive holds: a manifest, the pages of its index, and the parts of each file.
//!
//! The index is cut into pages at names that are chosen by their hash. So a swap writes only the
//! few pages around the files that have come or gone, however much is archived.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use walrelay_wire::{Lsn, TimelineId};

use super::stored::{self, MANIFEST, PAGE};
use super::{ArchiveError, ArchiveResult, Store, in_parallel};

pub(super) const MANIFEST_KEY: &str = "manifest";
/// Where all other objects are.
pub(super) const DATA: &str = "data";
/// What stands for a file's path in the key of a page.
pub(super) const INDEX: &str = "index";
/// The length of every part of a file but the last. It is part of the format.
pub(super) const PART_BYTES: u64 = 4 << 20;
/// The longest manifest or page that is read.
pub(super) const MAX_INDEX_BYTES: u64 = 64 << 20;
/// WAL shrinks to a fraction at this level already, and the higher ones cost far more CPU.
const COMPRESSION_LEVEL: i32 = 1;
const MEAN_PAGE_ENTRIES: u32 = if cfg!(test) { 4 } else { 512 };

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// Rises with each process that takes the archive over. It is in the key of every object.
    pub epoch: u64,
    /// That process's random identifier.
    pub writer: u64,
    /// How many states have been archived.
    pub counter: u64,
    /// How many swaps the writer has tried, so that no two manifests have the same ETag.
    pub attempt: u64,
    pub system_id: u64,
    /// `None` until the first state has been archived.
    pub extent: Option<Extent>,
    /// The content of that state's control file.
    pub(super) control: String,
    pub(super) pages: Vec<Page>,
}

/// The WAL of an archived state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub timeline: TimelineId,
    pub oldest: Lsn,
    /// The end of the last whole record.
    pub end: Lsn,
    /// When the state was taken, in seconds since 1970.
    pub time: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Page {
    /// The first path that it lists.
    pub first: String,
    pub part: Part,
}

/// One object. The length and the checksum are those of its content, which it may hold compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub id: ObjectId,
    pub len: u64,
    pub crc: u32,
}

/// No identifier is ever given to two objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct ObjectId {
    pub epoch: u64,
    pub number: u64,
}

/// One archived file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub parts: Vec<Part>,
    /// `None` for a file that a start needs on the disk.
    pub sealed: Option<Sealed>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sealed {
    /// When it was archived, in seconds since 1970.
    pub time: u64,
    /// What its owner needs to know of it without fetching it.
    pub note: Vec<u64>,
}

/// Files by their paths in the data directory.
pub(super) type Index = BTreeMap<String, Arc<Entry>>;

impl ObjectId {
    /// The key of this object of the file at `path`.
    pub fn key(self, path: &str) -> String {
        format!("{DATA}/{}", self.name(path))
    }

    pub fn name(self, path: &str) -> String {
        let (ObjectId { epoch, number }, file) = (self, path.replace('/', "-"));
        format!("{epoch:08X}-{number:08X}-{file}")
    }

    /// `None` for an object that no archiver has named.
    pub fn of_key(key: &str) -> Option<ObjectId> {
        let name = key.strip_prefix(DATA)?.strip_prefix('/')?;
        let (epoch, rest) = name.split_once('-').filter(|_| !name.contains('/'))?;
        let parse = |digits: &str| {
            u64::from_str_radix(digits, 16)
                .ok()
                .filter(|_| digits.len() >= 8)
        };
        Some(ObjectId {
            epoch: parse(epoch)?,
            number: parse(rest.split_once('-')?.0)?,
        })
    }
}

impl Part {
    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.len == bytes.len() as u64 && self.crc == crc32c::crc32c(bytes)
    }

    /// The object that holds `content`: a zstd frame if that is shorter, and otherwise the content.
    pub(super) fn pack(content: Bytes) -> Bytes {
        match zstd::bulk::compress(&content, COMPRESSION_LEVEL) {
            Ok(frame) if frame.len() < content.len() => frame.into(),
            _ => content,
        }
    }

    /// The content of `object`, unless that is not this part.
    fn unpack(&self, object: Bytes) -> Option<Bytes> {
        let len = self.len as usize;
        let content = match object.len() < len {
            true => zstd::bulk::decompress(&object, len).ok()?.into(),
            false => object,
        };
        self.holds(&content).then_some(content)
    }

    /// Fetches and checks this part of the file at `path`.
    pub fn get(&self, store: &dyn Store, path: &str) -> ArchiveResult<Bytes> {
        let key = self.id.key(path);
        let Some(object) = store.get(&key, self.len)? else {
            return Err(ArchiveError::Missing { key });
        };
        self.unpack(object.bytes).ok_or_else(|| {
            let reason = "its checksum does not match".to_owned();
            ArchiveError::Damaged { key, reason }
        })
    }
}

impl Entry {
    pub fn len(&self) -> u64 {
        self.parts.iter().map(|part| part.len).sum()
    }
}

impl Page {
    /// Its content, and the files that this lists.
    pub fn get(&self, store: &dyn Store) -> ArchiveResult<(Bytes, Index)> {
        let bytes = self.part.get(store, INDEX)?;
        let files = stored::decode(PAGE, &self.part.id.key(INDEX), &bytes)?;
        Ok((bytes, files))
    }
}

impl Manifest {
    /// The store's manifest and its version, if there is one.
    pub fn get(store: &dyn Store) -> ArchiveResult<Option<(Manifest, String)>> {
        let Some(object) = store.get(MANIFEST_KEY, MAX_INDEX_BYTES)? else {
            return Ok(None);
        };
        let manifest = stored::decode(MANIFEST, MANIFEST_KEY, &object.bytes)?;
        Ok(Some((manifest, object.version)))
    }

    /// As [`Manifest::get`], for those who need an archived state.
    pub(super) fn require(store: &dyn Store) -> ArchiveResult<(Manifest, Extent, String)> {
        let url = store.url();
        let Some((manifest, version)) = Manifest::get(store)? else {
            let message = format!("there is no archive at {url}: it has no manifest");
            return Err(ArchiveError::Refused(message));
        };
        let empty = || ArchiveError::Refused(format!("nothing has been archived at {url} yet"));
        let extent = manifest.extent.ok_or_else(empty)?;
        Ok((manifest, extent, version))
    }

    pub(super) fn get_pages(&self, store: &dyn Store) -> ArchiveResult<Vec<(Bytes, Index)>> {
        in_parallel(4 * store.concurrency() - 3, &self.pages, |page| {
            page.get(store)
        })
    }

    /// The page that lists `path`, if any does.
    pub(super) fn page_of(&self, path: &str) -> Option<&Page> {
        let after = self.pages.partition_point(|page| *page.first <= *path);
        self.pages[..after].last()
    }
}

/// Cuts an index into pages, none of which is empty.
pub(super) fn paginate(index: &Index) -> Vec<Index> {
    let mut pages = Vec::<Index>::new();
    for (path, entry) in index {
        let starts_page = crc32c::crc32c(path.as_bytes()).is_multiple_of(MEAN_PAGE_ENTRIES);
        let has_room = |page: &&mut Index| page.len() < 8 * MEAN_PAGE_ENTRIES as usize;
        match pages.last_mut().filter(has_room).filter(|_| !starts_page) {
            Some(page) => drop(page.insert(path.clone(), entry.clone())),
            None => pages.push([(path.clone(), entry.clone())].into()),
        }
    }
    pages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_come_and_go_change_only_the_pages_at_the_ends() {
        let (parts, sealed) = (Vec::new(), None);
        let entry = Arc::new(Entry { parts, sealed });
        let index = |numbers: std::ops::Range<u32>| -> Index {
            (numbers.map(|n| (format!("wal/{n:024X}"), entry.clone()))).collect()
        };
        let (before, after) = (paginate(&index(0..1000)), paginate(&index(7..1001)));
        assert_eq!(
            Index::from_iter(after.iter().flatten().map(|(p, e)| (p.clone(), e.clone()))),
            index(7..1001)
        );
        let new = after.iter().filter(|page| !before.contains(page));
        assert!(before.len() > 100 && new.count() <= 2);
    }

    #[test]
    fn an_object_is_compressed_if_that_helps_and_no_damage_to_it_passes() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise = Vec::from_iter((0..300).map(|_| random.u8(..)));
        for (content, shrinks) in [(noise.repeat(9), true), (noise, false), (vec![], false)] {
            let (len, crc) = (content.len() as u64, crc32c::crc32c(&content));
            let (epoch, number, content) = (1, 1, Bytes::from(content));
            let id = ObjectId { epoch, number };
            let (part, object) = (Part { id, len, crc }, Part::pack(content.clone()));
            assert_eq!(object != content, shrinks);
            assert_eq!(part.unpack(object.clone()).as_ref(), Some(&content));
            for at in 0..object.len() {
                assert_eq!(part.unpack(object.slice(..at)), None);
                let mut damaged = object.to_vec();
                damaged[at] ^= 0x10;
                // A frame's header has bits that mean nothing.
                let found = part.unpack(damaged.into());
                assert!(found.is_none_or(|found| shrinks && found == content));
            }
        }
    }

    #[test]
    fn only_an_archivers_keys_have_an_identifier() {
        let (epoch, number) = (3, 1 << 40);
        let id = ObjectId { epoch, number };
        assert_eq!(ObjectId::of_key(&id.key("logical/5/A.log")), Some(id));
        for key in [
            "manifest",
            "data/2024-01-report",
            "data/00000001-00000001-a/manifest",
        ] {
            assert_eq!(ObjectId::of_key(key), None, "{key}");
        }
    }
}
