//! Applies WAL records to a [`Catalog`]: page images, checkpoints, the ends of transactions and
//! moves of the catalogs' files. Heap records on catalog pages go on to [`super::changes`].

use walrelay_wal::body::{
    Checkpoint, ParameterChange, RunningXacts, XactKind, XactRecord, standby, xlog,
};
use walrelay_wal::heap::HeapRecord;
use walrelay_wal::{Contents, Record, RelFile, Rmgr};
use walrelay_wire::{Oid, PgResult, Reader, Truncated, Xid};

use super::Catalog;
use crate::capture::catalog::checks;
use crate::capture::catalog::history::{CatalogFile, Step};
use crate::capture::catalog::pages::MAIN_FORK;
use crate::capture::catalog::rows::Table;

impl Catalog {
    /// Applies the next record that concerns this database or all. After an error the catalog is of
    /// no further use.
    #[inline]
    pub fn observe(&mut self, record: &Record<'_>, contents: &Contents<'_>) -> PgResult<()> {
        self.reach(record.start)?;
        self.observed = record.start;
        let mut changed = None;
        for block in contents.blocks() {
            let file = CatalogFile::from(block.file);
            if block.fork != MAIN_FORK || !(file.shared || self.is_beside_catalogs(block.file)) {
                continue;
            }
            let table = self.state.table_in(file);
            // A shared catalog that is rewritten from another database is recognised only after
            // its pages have been logged.
            if table.is_some() || (file.shared && record.rmgr == Rmgr::XLOG) {
                self.pages.load(&block, record.start)?;
            } else if file.shared
                && matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2)
                && !self.is_replaying()
                && !self.state.is_unfollowed(file)
            {
                self.step(Step::Unfollowed(file));
            }
            changed = changed.or(table.map(|table| (file, table)));
        }
        match (record.rmgr, changed) {
            (Rmgr::HEAP | Rmgr::HEAP2, Some((file, table))) => {
                self.change(record, contents, file, table)
            }
            (Rmgr::HEAP, None) => Ok(()),
            _ => self.control(record, contents),
        }
    }

    /// Whether the file is in the directory that holds this database's own catalogs.
    #[inline]
    pub(super) fn is_beside_catalogs(&self, file: RelFile) -> bool {
        file.database == self.facts.database && file.tablespace == self.database.dattablespace
    }

    /// Whether the journal already has the steps of the last record.
    pub(super) fn is_replaying(&self) -> bool {
        self.observed < self.applied_until
    }

    /// Applies a record that changes no catalog row.
    fn control(&mut self, record: &Record<'_>, contents: &Contents<'_>) -> PgResult<()> {
        let malformed = |_: Truncated| record.malformed();
        let main = contents.main;
        match (record.rmgr, record.info & 0xF0) {
            (Rmgr::HEAP2, _) => {
                if let Some(HeapRecord::NewCid { top_xid, .. }) =
                    HeapRecord::parse(record, contents)?
                    && top_xid != record.xid
                {
                    self.parents.insert(record.xid, top_xid);
                }
            }
            _ if self.is_replaying() => {}
            (Rmgr::XLOG, xlog::CHECKPOINT_ONLINE | xlog::CHECKPOINT_SHUTDOWN) => {
                self.checkpoint(Checkpoint::read(main).map_err(malformed)?);
            }
            (Rmgr::XLOG, xlog::FPW_CHANGE) if main == [0] => self.note_images_off(),
            (Rmgr::STANDBY, standby::RUNNING_XACTS) => {
                self.expire(RunningXacts::read(main).map_err(malformed)?.oldest_running);
            }
            (Rmgr::XACT, _) => {
                if let Some(end) =
                    XactRecord::read(self.version, record.info, main).map_err(malformed)?
                {
                    self.end_transaction(record.xid, &end)?;
                }
            }
            // The bootstrap saw the present files and settings, which are newer than these records.
            _ if self.observed < self.facts.files_from => {}
            (Rmgr::XLOG, xlog::PARAMETER_CHANGE)
                if !ParameterChange::read(main).map_err(malformed)?.logical =>
            {
                return Err(checks::wal_level());
            }
            (Rmgr::RELMAP, _) => {
                for (table, file) in shared_mappings(main).map_err(malformed)? {
                    self.remap(table, file)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Rows still decode exactly, so no slot stops until a catalog change lacks its image.
    fn note_images_off(&mut self) {
        self.step(Step::ImagesOff(Some(self.observed)));
        let database = &self.database.datname;
        tracing::warn!(%database, lsn = %self.observed, "{}", checks::images_at_risk());
    }

    fn checkpoint(&mut self, checkpoint: Checkpoint) {
        let redo = checkpoint.redo;
        if checkpoint.full_page_writes {
            if self.state.images_off_at().is_some_and(|off| off < redo) {
                self.step(Step::ImagesOff(None));
            }
        } else if self.observed >= self.facts.files_from {
            // The bootstrap has dealt with an earlier one, such as the one that pg_upgrade leaves.
            self.note_images_off();
        }
        self.resolver.sweep(&self.state);
        if redo > self.state.redo() {
            self.step(Step::Redo(redo));
        }
    }

    /// Aborts the transactions that an upstream's crash cut short, since those log no abort.
    fn expire(&mut self, oldest_running: Xid) {
        self.parents.retain(|_, top| !top.precedes(oldest_running));
        let abandoned = self.state.abandoned(oldest_running);
        if !abandoned.is_empty() {
            self.step(Step::Abort(abandoned));
        }
    }

    fn end_transaction(&mut self, xid: Xid, end: &XactRecord<'_>) -> PgResult<()> {
        if end.kind == XactKind::Prepare {
            return Ok(());
        }
        for file in end.dropped_files() {
            if self.is_beside_catalogs(file) && self.state.table_in(file.into()).is_some() {
                self.step(Step::Untrack(file.into()));
            }
        }
        if !self.state.has_open_writes() {
            return Ok(());
        }
        let xids = end.subxacts().chain([end.prepared_xid.unwrap_or(xid)]);
        let writers: Vec<_> = xids
            .filter(|xid| self.state.top_of(*xid).is_some())
            .collect();
        if writers.is_empty() {
            return Ok(());
        }
        if matches!(end.kind, XactKind::Abort | XactKind::AbortPrepared) {
            self.step(Step::Abort(writers));
            return Ok(());
        }
        let changed = Vec::from_iter(self.state.changed_by(&writers));
        // What is dropped shows only before the commit, and what is created only after it.
        self.redefined |= checks::depend_on(self.state.view(Xid::INVALID), &changed);
        self.step(Step::Commit(writers));
        self.redefined |= checks::depend_on(self.state.view(Xid::INVALID), &changed);
        let tablespace = self.database.dattablespace;
        self.refresh_database()?;
        if self.database.dattablespace != tablespace {
            // A later load would not recognise the records of the old tablespace, so it must not
            // need them. Their pages are shelved right after this record.
            self.shelve_at = self.observed + 2;
        }
        Ok(())
    }

    /// Follows a shared catalog into the file that the relation map now names.
    fn remap(&mut self, table: Table, file: CatalogFile) -> PgResult<()> {
        if self.state.table_in(file).is_some() {
            return Ok(());
        }
        // A rewrite fills the new TOAST table with ordinary inserts, which nothing here needs.
        if self.state.is_unfollowed(file) && !table.is_toast() {
            let name = table.name();
            let message =
                format!("catalog \"{name}\" was rewritten and changed in one transaction");
            return Err(checks::needs_new_slots(message));
        }
        for old in self.state.files_of(table).collect::<Vec<_>>() {
            self.step(Step::Untrack(old));
        }
        self.step(Step::Track(file, table));
        Ok(())
    }
}

/// The tracked catalogs that an update of the shared relation map lists.
fn shared_mappings(main: &[u8]) -> Result<Vec<(Table, CatalogFile)>, Truncated> {
    let mut fields = Reader::new(main);
    let (database, _tablespace_size_and_magic) = (fields.u32()?, fields.take(12)?);
    let mut mappings = Vec::new();
    for _ in 0..fields.u32()? {
        let (oid, number) = (Oid(fields.u32()?), Oid(fields.u32()?));
        let table = Table::from_oid(oid).filter(|_| database == 0);
        mappings.extend(table.map(|table| (table, CatalogFile::of(table, number))));
    }
    Ok(mappings)
}
