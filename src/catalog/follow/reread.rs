//! Looks in older WAL for a catalog tuple that is neither cached nor on the shelf.
//!
//! That is needed when a promoted standby changes a page without logging its image, and the page's
//! last image is older than the database's first slot or has left the shelf.

use walrelay_proto::heap::{HeapRecord, Place};
use walrelay_proto::wal::{Parser, Record, Rmgr};
use walrelay_proto::{Lsn, PgError, PgResult, SqlState};

use super::Catalog;
use crate::catalog::history::CatalogFile;
use crate::catalog::pages::{MAIN_FORK, Pages};
use crate::catalog::shelf::PageId;
use crate::wal::Holder;

const READ_BYTES: usize = 1 << 20;

impl Catalog {
    /// Reads ever more of the WAL before the present record, until that shows the tuple or there
    /// is no more. The other pages that turn up are cached too, so that one search serves them all.
    #[cold]
    pub(super) fn reread(&mut self, file: CatalogFile, place: Place) -> PgResult<()> {
        let pin = self.log.pin_at_least(Lsn::INVALID, Holder::Decoder);
        let segment = self.log.layout().segment_size.bytes();
        let (mut from, mut span) = (self.history.redo(), segment);
        while self.pages.get(file, place).is_none() {
            from = from.saturating_sub(span).align_down(segment).max(pin.lsn());
            span *= 2;
            let database = &self.database.datname;
            tracing::info!(%database, %from, "reading older WAL for the image of a catalog page");
            let pages = self.pages_since(from);
            if self.log.history().timeline() != self.timeline {
                let message = "the timeline changed while older WAL was read";
                return Err(PgError::new(SqlState::IO_ERROR, message));
            }
            self.pages.add(pages?);
            if from == pin.lsn() {
                break;
            }
        }
        Ok(())
    }

    /// What the records from `from` up to the present one tell of the catalogs' pages.
    fn pages_since(&self, from: Lsn) -> PgResult<Pages> {
        let (mut parser, mut reader) = (Parser::new(self.log.layout(), from), self.log.reader());
        let mut pages = Pages::default();
        while parser.position() < self.observed {
            let chunk = reader.read_blocking(parser.position(), self.observed, READ_BYTES)?;
            let mut input = &chunk.bytes[..];
            while let Some(record) = parser.next(&mut input)? {
                self.redo(&mut pages, &record)?;
            }
        }
        Ok(pages)
    }

    fn redo(&self, pages: &mut Pages, record: &Record<'_>) -> PgResult<()> {
        let (contents, mut changed) = (record.contents()?, false);
        for block in contents.blocks() {
            let file = CatalogFile::from(block.file);
            if block.fork != MAIN_FORK || self.history.table_in(file).is_none() {
                continue;
            }
            if file.shared || self.is_beside_catalogs(block.file) {
                pages.load(&block, record.start)?;
                changed = true;
            } else if block.file.database == self.facts.database {
                // The database may have been in that tablespace then, and the page has changed.
                let block = block.number;
                pages.forget(PageId { file, block });
            }
        }
        if changed
            && matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2)
            && let Some(heap) = HeapRecord::parse(record, &contents)?
        {
            pages.apply(&heap, &contents, record.start)?;
        }
        Ok(())
    }
}
