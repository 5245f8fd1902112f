//! The tuples of the catalog pages that were changed in the current WAL segment.
//!
//! WAL says little about a change to a catalog: a delete names a place, and an update may leave
//! out what it shares with the old tuple. But the first change to a page after a redo pointer
//! logs the page's image, so a reader that started at one has seen the old tuple. The pages of
//! earlier segments are on the [`Shelf`]. A page that is here has all that its shelved copy has.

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

    /// Copies from the shelf the pages that a record changes without an image.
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

    /// Adds the tuples that only `other` knows. It has seen the WAL up to the same record, but may
    /// have started after a page's image and so know less of that page than the shelf.
    pub fn add(&mut self, other: Pages, shelf: &Shelf) {
        for (id, mut found) in other.pages {
            let page = self.pages.entry(id).or_insert_with(|| CachedPage {
                touched: shelf.changed(id).unwrap_or_default(),
                tuples: shelf.get(id).unwrap_or_default(),
            });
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

    /// Takes out all pages, each with the position of its last change, in that order.
    pub fn drain(&mut self) -> Vec<(PageId, Lsn, Tuples)> {
        let pages = std::mem::take(&mut self.pages).into_iter();
        let mut pages = Vec::from_iter(pages.map(|(id, page)| (id, page.touched, page.tuples)));
        pages.sort_by_key(|(_, changed, _)| *changed);
        pages
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wal::heap::Packed;
    use walrelay_wire::Oid;

    use super::*;

    #[test]
    fn a_reread_that_saw_part_of_a_page_keeps_the_shelved_rest() {
        let (shared, number, block) = (false, Oid(1259), 3);
        let file = CatalogFile { shared, number };
        let page = PageId { file, block };
        let whole = Tuples::from([(1, [1].into()), (2, [2].into())]);
        let (mut shelf, mut pages, mut reread) = <(Shelf, Pages, Pages)>::default();
        shelf.put(page, Lsn(200), Packed::new(&whole));
        reread.put(file, Place { block, offset: 2 }, Some(vec![2]), Lsn(100));
        pages.add(reread, &shelf);
        assert_eq!(pages.drain(), [(page, Lsn(200), whole)]);
    }
}
