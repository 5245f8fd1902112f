//! The tuple cache: the tuples of every catalog page that was changed since a redo pointer.
//!
//! WAL says little about a change to a catalog: a delete names a place, and an update may leave
//! out what it shares with the old tuple. But the first change to a page after a redo pointer
//! logs the page's image. So a reader that starts at one has always seen the old tuple.

use foldhash::HashMap;
use walrelay_proto::heap::{HeapRecord, Page, Place, Tuple};
use walrelay_proto::wal::{Block, Contents};
use walrelay_proto::{Lsn, PgResult};

use super::history::CatalogFile;

#[derive(Default)]
struct CachedPage {
    touched: Lsn,
    tuples: HashMap<u16, Box<[u8]>>,
}

#[derive(Default)]
pub struct Pages {
    pages: HashMap<(CatalogFile, u32), CachedPage>,
}

impl Pages {
    fn touch(&mut self, file: CatalogFile, block: u32, lsn: Lsn) -> &mut HashMap<u16, Box<[u8]>> {
        let page = self.pages.entry((file, block)).or_default();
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
        let page = self.pages.get(&(file, place.block))?;
        Tuple::parse(page.tuples.get(&place.offset)?).ok()
    }

    /// Forgets the pages whose next change will bring an image.
    pub fn evict(&mut self, redo: Lsn) {
        self.pages.retain(|_, page| page.touched >= redo);
    }
}
