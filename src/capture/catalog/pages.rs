//! The tuple cache: the tuples of every catalog page that was changed since a redo pointer.
//!
//! WAL says little about a change to a catalog: a delete names a place, and an update may leave
//! out what it shares with the old tuple. But the first change to a page after a redo pointer
//! logs the page's image. So a reader that starts at one has seen the old tuple, unless a
//! failover came between. For that case older pages wait on the [`Shelf`].

use foldhash::HashMap;
use walrelay_wal::heap::{HeapRecord, Page, Place, Tuple, Tuples};
use walrelay_wal::{Block, Contents};
use walrelay_wire::{Lsn, PgResult};

use super::history::CatalogFile;
use super::shelf::{PageId, Shelf};

pub const MAIN_FORK: u8 = 0;

#[derive(Default)]
struct CachedPage {
    touched: Lsn,
    tuples: Tuples,
}

#[derive(Default)]
pub struct Pages {
    pages: HashMap<PageId, CachedPage>,
}

impl Pages {
    fn touch(&mut self, file: CatalogFile, block: u32, lsn: Lsn) -> &mut Tuples {
        let page = self.pages.entry(PageId { file, block }).or_default();
        page.touched = lsn;
        &mut page.tuples
    }

    /// Takes a block's image, which shows the page after its record, or its initialisation.
    pub fn load(&mut self, block: &Block<'_>, lsn: Lsn) -> PgResult<()> {
        let page = block.image.as_ref().map(Page::restore).transpose()?;
        if page.is_none() && !block.will_init {
            return Ok(());
        }
        let tuples = self.touch(block.file.into(), block.number, lsn);
        tuples.clear();
        for item in page
            .iter()
            .filter(|page| page.is_heap())
            .flat_map(Page::tuples)
        {
            let (offset, tuple) = item?;
            tuples.insert(offset, tuple.bytes().into());
        }
        Ok(())
    }

    /// Takes from the shelf the pages that a record changes without an image.
    pub fn revive(
        &mut self,
        record: &HeapRecord<'_>,
        contents: &Contents<'_>,
        shelf: &Shelf,
        lsn: Lsn,
    ) {
        use HeapRecord::{Delete, InPlace, Insert, MultiInsert, Update};
        if !matches!(
            record,
            Insert(_) | MultiInsert(_) | Update(_) | Delete(_) | InPlace { .. }
        ) {
            return;
        }
        for block in contents.blocks().filter(|block| block.fork == MAIN_FORK) {
            let (file, block) = (block.file.into(), block.number);
            let page = PageId { file, block };
            if !self.pages.contains_key(&page)
                && let Some(tuples) = shelf.get(page)
            {
                *self.touch(file, block, lsn) = tuples;
            }
        }
    }

    /// Adds the tuples that only `other` knows. It has seen the WAL up to the same record.
    pub fn add(&mut self, other: Pages) {
        for (id, mut found) in other.pages {
            let page = self.pages.entry(id).or_default();
            found.tuples.append(&mut page.tuples);
            page.tuples = found.tuples;
            page.touched = page.touched.max(found.touched);
        }
    }

    pub fn forget(&mut self, page: PageId) {
        self.pages.remove(&page);
    }

    /// Redoes a record whose blocks have been loaded. Pruning needs no redo: offsets stay put,
    /// and one that is used again is overwritten.
    pub fn apply(
        &mut self,
        record: &HeapRecord<'_>,
        contents: &Contents<'_>,
        lsn: Lsn,
    ) -> PgResult<()> {
        let Some(block) = contents.block(0).filter(|block| block.image.is_none()) else {
            return Ok(());
        };
        let file = block.file.into();
        match record {
            HeapRecord::Insert(insert) => {
                self.put(
                    file,
                    insert.place,
                    Some(insert.tuple()?.bytes().into()),
                    lsn,
                );
            }
            HeapRecord::MultiInsert(insert) => {
                for (place, tuple) in insert.places().zip(insert.tuples()) {
                    self.put(file, place, Some(tuple?.bytes().into()), lsn);
                }
            }
            HeapRecord::Update(update) => {
                let new = self.get(file, update.from).map(|old| update.rebuild(old));
                self.put(file, update.to, new.transpose()?, lsn);
            }
            HeapRecord::InPlace { place, data, .. } => {
                let new = self
                    .get(file, *place)
                    .map(|old| [old.head(), data].concat());
                self.put(file, *place, new, lsn);
            }
            _ => {}
        }
        Ok(())
    }

    /// Stores a tuple, or forgets what was there if the new one is unknown.
    fn put(&mut self, file: CatalogFile, place: Place, tuple: Option<Vec<u8>>, lsn: Lsn) {
        let tuples = self.touch(file, place.block, lsn);
        match tuple {
            Some(tuple) => tuples.insert(place.offset, tuple.into()),
            None => tuples.remove(&place.offset),
        };
    }

    pub fn get(&self, file: CatalogFile, place: Place) -> Option<Tuple<'_>> {
        let block = place.block;
        let page = self.pages.get(&PageId { file, block })?;
        Tuple::parse(page.tuples.get(&place.offset)?).ok()
    }

    pub fn ids(&self) -> impl Iterator<Item = PageId> {
        self.pages.keys().copied()
    }

    /// Takes out the pages that have not changed since `redo`, in the order of their last changes.
    pub fn evict(&mut self, redo: Lsn) -> Vec<(PageId, Tuples)> {
        let mut old = Vec::from_iter(self.pages.extract_if(|_, page| page.touched < redo));
        old.sort_by_key(|(_, page)| page.touched);
        old.into_iter()
            .map(|(id, page)| (id, page.tuples))
            .collect()
    }
}
