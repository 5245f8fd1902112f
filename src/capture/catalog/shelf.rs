//! The shelf: catalog pages that have not changed since the latest redo pointer, compressed.
//!
//! The server that logged a checkpoint will log such a page's image with its next change. A
//! promoted standby may not, because it goes by its own last restartpoint, which can be several
//! checkpoints older. The shelf is part of the history, so it lasts through a restart. When it is
//! full, the pages that have lain there longest make room.

use std::collections::BTreeMap;

use foldhash::HashMap;
use walrelay_wal::heap::{Packed, Tuples};

use super::history::CatalogFile;

/// Room for some thousands of pages.
const SHELF_BYTES: usize = 8 << 20;
/// What a page takes in the two maps, roughly.
const ENTRY_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageId {
    pub file: CatalogFile,
    pub block: u32,
}

fn cost(tuples: &Packed) -> usize {
    tuples.0.len() + ENTRY_BYTES
}

#[derive(Default)]
pub struct Shelf {
    /// In the order in which they came.
    pages: BTreeMap<u64, (PageId, Packed)>,
    turns: HashMap<PageId, u64>,
    bytes: usize,
}

impl Shelf {
    pub fn put(&mut self, page: PageId, tuples: Packed) {
        self.remove(page);
        let turn = self.pages.last_key_value().map_or(0, |(last, _)| last + 1);
        self.bytes += cost(&tuples);
        self.turns.insert(page, turn);
        self.pages.insert(turn, (page, tuples));
        while self.bytes > SHELF_BYTES
            && let Some(&(oldest, _)) = self.pages.values().next()
        {
            self.remove(oldest);
        }
    }

    pub fn remove(&mut self, page: PageId) {
        let turn = self.turns.remove(&page);
        if let Some((_, tuples)) = turn.and_then(|turn| self.pages.remove(&turn)) {
            self.bytes -= cost(&tuples);
        }
    }

    pub fn remove_file(&mut self, file: CatalogFile) {
        let pages = self.turns.keys().copied().filter(|page| page.file == file);
        for page in Vec::from_iter(pages) {
            self.remove(page);
        }
    }

    pub fn has(&self, page: PageId) -> bool {
        self.turns.contains_key(&page)
    }

    pub fn get(&self, page: PageId) -> Option<Tuples> {
        self.pages.get(self.turns.get(&page)?)?.1.unpack()
    }

    /// Oldest first.
    pub fn into_pages(self) -> impl Iterator<Item = (PageId, Packed)> {
        self.pages.into_values()
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wire::Oid;

    use super::*;

    #[test]
    fn a_full_shelf_drops_the_pages_that_came_first() {
        let (shared, number) = (false, Oid(1259));
        let file = CatalogFile { shared, number };
        let page = |block| PageId { file, block };
        let mut random = fastrand::Rng::with_seed(1);
        let tuple = (0..8000).map(|_| random.u8(..)).collect();
        let tuples = Tuples::from([(1, [].into()), (7, tuple)]);
        let (mut shelf, packed) = (Shelf::default(), Packed::new(&tuples));
        for block in 1..2000 {
            shelf.put(page(block), packed.clone());
            shelf.put(page(0), packed.clone());
            assert!(shelf.bytes <= SHELF_BYTES);
        }
        assert_eq!(shelf.get(page(1)), None);
        assert_eq!(shelf.get(page(0)).unwrap(), tuples);
        assert_eq!(shelf.get(page(1100)).unwrap(), tuples);
        shelf.remove_file(file);
        assert_eq!((shelf.bytes, shelf.pages.len()), (0, 0));
    }
}
