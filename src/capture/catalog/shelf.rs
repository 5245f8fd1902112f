//! The shelf: catalog pages as they were at the start of the current WAL segment, compressed.
//!
//! It is part of the history, so a restart needs no WAL from before that segment. A page that has
//! changed since the latest redo pointer always stays, because its next change comes without an
//! image. An older one stays while there is room, because a promoted standby may log no image for
//! it either: it goes by its own last restartpoint, which can be several checkpoints older.

use std::collections::BTreeMap;

use foldhash::HashMap;
use walrelay_wal::heap::{Packed, Tuples};
use walrelay_wire::Lsn;

use super::history::CatalogFile;

/// Room for some thousands of pages.
const SHELF_BYTES: usize = 8 << 20;
/// What a page takes in the two maps, roughly.
const ENTRY_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId {
    pub file: CatalogFile,
    pub block: u32,
}

fn cost(tuples: &Packed) -> usize {
    tuples.0.len() + ENTRY_BYTES
}

#[derive(Default)]
pub struct Shelf {
    /// By the position of their last change.
    pages: BTreeMap<(Lsn, PageId), Packed>,
    changed: HashMap<PageId, Lsn>,
    bytes: usize,
}

impl Shelf {
    pub fn put(&mut self, page: PageId, changed: Lsn, tuples: Packed) {
        self.remove(page);
        self.bytes += cost(&tuples);
        self.changed.insert(page, changed);
        self.pages.insert((changed, page), tuples);
    }

    /// Drops the oldest pages that have not changed since `redo`, until the rest fit.
    pub fn trim(&mut self, redo: Lsn) {
        while self.bytes > SHELF_BYTES
            && let Some(&(changed, oldest)) = self.pages.keys().next()
            && changed < redo
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, page: PageId) {
        let changed = self.changed.remove(&page);
        if let Some(tuples) = changed.and_then(|changed| self.pages.remove(&(changed, page))) {
            self.bytes -= cost(&tuples);
        }
    }

    pub fn remove_file(&mut self, file: CatalogFile) {
        let pages = self
            .changed
            .keys()
            .copied()
            .filter(|page| page.file == file);
        for page in Vec::from_iter(pages) {
            self.remove(page);
        }
    }

    /// The position of the page's last change.
    pub fn changed(&self, page: PageId) -> Option<Lsn> {
        self.changed.get(&page).copied()
    }

    pub fn get(&self, page: PageId) -> Option<Tuples> {
        self.pages.get(&(self.changed(page)?, page))?.unpack()
    }

    pub fn pages(&self) -> impl Iterator<Item = (PageId, Lsn, &Packed)> {
        let pages = self.pages.iter();
        pages.map(|(&(changed, page), tuples)| (page, changed, tuples))
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wire::Oid;

    use super::*;

    #[test]
    fn a_full_shelf_drops_the_oldest_pages_but_none_that_changed_since_the_redo_pointer() {
        let (shared, number) = (false, Oid(1259));
        let file = CatalogFile { shared, number };
        let page = |block| PageId { file, block };
        let mut random = fastrand::Rng::with_seed(1);
        let tuple = (0..8000).map(|_| random.u8(..)).collect();
        let tuples = Tuples::from([(1, [].into()), (7, tuple)]);
        let (mut shelf, packed) = (Shelf::default(), Packed::new(&tuples));
        for block in 1..2000 {
            shelf.put(page(block), Lsn(block.into()), packed.clone());
            shelf.put(page(0), Lsn(block.into()), packed.clone());
        }
        shelf.trim(Lsn(2));
        assert_eq!(shelf.get(page(1)), None);
        assert_eq!(shelf.get(page(2)).unwrap(), tuples);
        shelf.trim(Lsn(2000));
        assert!(shelf.bytes <= SHELF_BYTES);
        assert_eq!(shelf.get(page(0)).unwrap(), tuples);
        assert_eq!(shelf.get(page(1100)).unwrap(), tuples);
        shelf.remove_file(file);
        assert_eq!((shelf.bytes, shelf.pages.len()), (0, 0));
    }
}
