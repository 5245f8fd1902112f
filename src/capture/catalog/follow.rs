//! Follows one database's catalogs through the WAL, and says what a change belongs to.

mod changes;
mod reread;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_values::relation::Relation;
use walrelay_values::{Encoding, Name};
use walrelay_wal::body::{
    Checkpoint, ParameterChange, RunningXacts, XactKind, XactRecord, standby, xlog,
};
use walrelay_wal::heap::{HeapRecord, Packed};
use walrelay_wal::{Contents, Record, RelFile, Rmgr};
use walrelay_wire::{
    Lsn, Oid, PgError, PgResult, PgVersion, Reader, SqlState, TimelineId, Truncated, Xid,
};

use super::define::{self, Definitions, Target};
use super::history::{CatalogFile, History, Step};
use super::pages::{MAIN_FORK, Pages};
use super::rows::{Class, Database, Origin, Table, TupleLayout};
use super::store::{Facts, Restored, Store};
use super::{Seed, checks};
use crate::pgclient::Upstream;
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::Log;

/// One database's catalogs, as of the last record observed.
pub struct Catalog {
    log: Log,
    /// The log's timeline when this was made. A fork needs a new load.
    timeline: TimelineId,
    upstream: Option<Upstream>,
    version: PgVersion,
    facts: Facts,
    layouts: Vec<TupleLayout>,
    history: History,
    store: Store,
    pages: Pages,
    /// The history already includes the records before this. They only fill `pages`.
    applied_until: Lsn,
    observed: Lsn,
    /// Where each checkpoint was logged, and its redo pointer.
    checkpoints: Vec<(Lsn, Lsn)>,
    /// Where `full_page_writes` was last seen off, until a checkpoint has begun with it on.
    images_off_at: Option<Lsn>,
    /// The parents of subtransactions that announced a change to a catalog.
    parents: HashMap<Xid, Xid>,
    /// Shared files whose rows changed while they were not known to be a tracked catalog.
    unfollowed: HashSet<CatalogFile>,
    database: Database,
    renamed: bool,
    committed: Definitions,
    /// The definitions of transactions that have changed the catalogs themselves.
    own: HashMap<Xid, Definitions>,
    /// The last definition of each table, so that an unchanged one keeps its `Arc`.
    latest: HashMap<Oid, Arc<Relation>>,
}

impl Catalog {
    /// Starts a history in `dir`, replacing any that is there.
    pub fn create(dir: Dir, log: &Log, seed: &Seed) -> PgResult<Catalog> {
        let store = Store::create(dir, &seed.base)?;
        let mut catalog = Catalog::new(log, store, seed.base.clone().into())?;
        catalog.set_upstream(seed.upstream.clone());
        Ok(catalog)
    }

    /// The catalogs as of `at`, after a restart or a fork. Later history is discarded.
    pub fn load(dir: Dir, log: &Log, at: Lsn) -> PgResult<Catalog> {
        let (store, restored) = Store::load(dir, at)?;
        Catalog::new(log, store, restored)
    }

    /// Fails if a file of a stored history is missing. It changes nothing.
    pub fn check_files(dir: Dir) -> DiskResult<()> {
        Store::check_files(dir)
    }

    /// Checks a stored history that is not in use.
    pub fn verify(dir: Dir) -> PgResult<()> {
        Store::verify(dir)
    }

    fn new(log: &Log, store: Store, restored: Restored) -> PgResult<Catalog> {
        let view = restored.history.view(Xid::INVALID);
        let layout = |&table: &Table| TupleLayout::new(table, view.under(table.oid()));
        let mut catalog = Catalog {
            log: log.clone(),
            timeline: log.history().timeline(),
            upstream: None,
            version: log.layout().version,
            layouts: Table::ALL.iter().map(layout).collect(),
            applied_until: restored.until.max(restored.history.redo()),
            facts: restored.facts,
            history: restored.history,
            checkpoints: restored.checkpoints,
            store,
            pages: Pages::default(),
            observed: Lsn::INVALID,
            images_off_at: None,
            parents: HashMap::default(),
            unfollowed: HashSet::default(),
            database: Database::default(),
            renamed: false,
            committed: Definitions::default(),
            own: HashMap::default(),
            latest: HashMap::default(),
        };
        catalog.refresh()?;
        Ok(catalog)
    }

    /// Where a new or loaded catalog must start observing.
    pub fn restart_lsn(&self) -> Lsn {
        self.history.redo()
    }

    /// The WAL that loading at `lsn` will need.
    pub fn redo_for(&self, lsn: Lsn) -> Lsn {
        self.checkpoints[self.checkpoint_before(lsn)].1
    }

    fn checkpoint_before(&self, lsn: Lsn) -> usize {
        self.checkpoints
            .partition_point(|(at, _)| *at < lsn)
            .saturating_sub(1)
    }

    /// Changes before this cannot be resolved, and a fork before it voids the history.
    pub fn exact_from(&self) -> Lsn {
        self.facts.exact_from
    }

    /// Whether the end of a transaction in another database can matter.
    pub fn has_open_changes(&self) -> bool {
        self.history.has_open_writes()
    }

    /// Makes the history durable as far as it has been observed.
    pub fn save(&mut self) -> PgResult<()> {
        self.store.save()
    }

    /// Allows history to go that only loading before `lsn` would need.
    pub fn prune(&mut self, lsn: Lsn) -> PgResult<()> {
        self.checkpoints.drain(..self.checkpoint_before(lsn));
        self.store.prune(lsn)
    }

    pub fn database_name(&self) -> &Name {
        &self.database.datname
    }

    /// Whether [`Catalog::database_name`] has changed since the last call.
    #[inline]
    pub fn take_renamed(&mut self) -> bool {
        std::mem::take(&mut self.renamed)
    }

    pub fn encoding(&self) -> PgResult<Encoding> {
        Encoding::from_id(self.database.encoding)
    }

    pub fn origin_name(&self, origin: u16) -> Option<Name> {
        let view = self.history.view(Xid::INVALID);
        view.get::<Origin>(Oid(origin.into()))?.roname.clone()
    }

    /// What would stop a slot from here on: `full_page_writes`, and each column or row filter that
    /// could not be decoded if its table changed now.
    pub fn warnings(&self) -> Vec<PgError> {
        let view = self.history.view(Xid::INVALID);
        let columns = checks::undecodable_columns(view, self.version, self.encoding());
        let images = self.images_off_at.map(|_| checks::images_at_risk());
        images.into_iter().chain(columns).collect()
    }

    /// What the file is to transaction `top`, at the record last observed.
    #[inline]
    pub fn resolve(&mut self, file: RelFile, top: Xid) -> PgResult<&Target> {
        self.check_exact()?;
        let definitions = match self.history.has_own_view(top) {
            false => &mut self.committed,
            true => self.own.entry(top).or_default(),
        };
        let view = || self.history.view(top);
        definitions.by_file(
            view,
            file,
            self.database.dattablespace,
            self.version,
            &mut self.latest,
        )
    }

    /// [`Catalog::resolve`] for a record that names a relation by its OID.
    pub fn resolve_oid(&mut self, oid: Oid, top: Xid) -> PgResult<Target> {
        self.check_exact()?;
        Definitions::default().by_oid(self.history.view(top), oid, self.version, &mut self.latest)
    }

    /// Whether a publication can carry this relation's changes, as transaction `top` sees it.
    pub fn is_publishable(&self, oid: Oid, top: Xid) -> bool {
        let class = self.history.view(top).get(oid);
        class.is_some_and(define::is_publishable)
    }

    /// The tables that have an extension's access method, as transaction `top` sees them.
    pub fn tables_outside_heap(&self, top: Xid) -> Vec<Oid> {
        let classes = self.history.view(top).all::<Class>();
        let outside = classes.filter(|class| define::is_outside_heap(class));
        outside.map(|class| class.oid).collect()
    }

    #[inline]
    fn check_exact(&self) -> PgResult<()> {
        if self.observed >= self.facts.exact_from.max(self.applied_until) {
            return Ok(());
        }
        let message = format!(
            "the change at {} is older than the catalog history",
            self.observed
        );
        Err(PgError::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            message,
        ))
    }

    /// Takes the next record. After an error the database cannot be decoded any further.
    #[inline]
    pub fn observe(&mut self, record: &Record<'_>, contents: &Contents<'_>) -> PgResult<()> {
        self.observed = record.start;
        let mut changed = None;
        for block in contents.blocks() {
            let file = CatalogFile::from(block.file);
            if block.fork != MAIN_FORK || !(file.shared || self.is_beside_catalogs(block.file)) {
                continue;
            }
            let table = self.history.table_in(file);
            // A shared catalog that is rewritten from another database is recognised only after
            // its pages have been logged.
            if table.is_some() || (file.shared && record.rmgr == Rmgr::XLOG) {
                self.pages.load(&block, record.start)?;
            } else if file.shared && matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2) {
                self.unfollowed.insert(file);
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

    #[inline]
    fn is_beside_catalogs(&self, file: RelFile) -> bool {
        file.database == self.facts.database && file.tablespace == self.database.dattablespace
    }

    fn is_replaying(&self) -> bool {
        self.observed < self.applied_until
    }

    fn step(&mut self, step: Step) {
        self.store.push(self.observed, step.clone());
        self.history.apply(step);
    }

    /// Takes a record that changes no catalog page.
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
            (Rmgr::XLOG, xlog::CHECKPOINT_ONLINE | xlog::CHECKPOINT_SHUTDOWN) => {
                self.checkpoint(Checkpoint::read(main).map_err(malformed)?);
            }
            (Rmgr::XLOG, xlog::FPW_CHANGE) if main == [0] => self.note_images_off(),
            (Rmgr::STANDBY, standby::RUNNING_XACTS) => {
                self.expire(RunningXacts::read(main).map_err(malformed)?.oldest_running);
            }
            _ if self.is_replaying() => {}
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
        self.images_off_at = Some(self.observed);
        if !self.is_replaying() {
            let database = &self.database.datname;
            tracing::warn!(%database, lsn = %self.observed, "{}", checks::images_at_risk());
        }
    }

    fn checkpoint(&mut self, checkpoint: Checkpoint) {
        let redo = checkpoint.redo;
        if checkpoint.full_page_writes {
            self.images_off_at.take_if(|off| *off < redo);
        } else if self.observed >= self.facts.files_from {
            // The bootstrap has dealt with an earlier one, such as the one that pg_upgrade leaves.
            self.note_images_off();
        }
        let view = self.history.view(Xid::INVALID);
        self.latest
            .retain(|oid, _| view.get::<Class>(*oid).is_some());
        if !self.is_replaying() && redo > self.history.redo() {
            self.checkpoints.push((self.observed, redo));
            self.step(Step::Redo(redo));
            self.shelve(redo);
        }
    }

    /// Leaves on the shelf only pages as they were at `redo`, where a load starts to observe.
    fn shelve(&mut self, redo: Lsn) {
        let unchanged = self.pages.evict(redo);
        let shelf = self.history.shelf();
        for page in Vec::from_iter(self.pages.ids().filter(|page| shelf.has(*page))) {
            self.step(Step::Unshelve(page));
        }
        for (page, tuples) in unchanged {
            if self.history.table_in(page.file).is_some() {
                self.step(Step::Shelve(page, Packed::new(&tuples)));
            }
        }
    }

    /// Ends the transactions that a crash cut short, which log no abort.
    fn expire(&mut self, oldest_running: Xid) {
        self.parents.retain(|_, top| !top.precedes(oldest_running));
        let abandoned = self.history.abandoned(oldest_running);
        if !self.is_replaying() && !abandoned.is_empty() {
            self.own.clear();
            self.step(Step::Abort(abandoned));
        }
    }

    fn end_transaction(&mut self, xid: Xid, end: &XactRecord<'_>) -> PgResult<()> {
        if end.kind == XactKind::Prepare {
            return Ok(());
        }
        for file in end.dropped_files() {
            if self.is_beside_catalogs(file) && self.history.table_in(file.into()).is_some() {
                self.step(Step::Untrack(file.into()));
            }
        }
        if !self.history.has_open_writes() {
            return Ok(());
        }
        let xids = end.subxacts().chain([end.prepared_xid.unwrap_or(xid)]);
        let writers: Vec<_> = xids
            .filter(|xid| self.history.top_of(*xid).is_some())
            .collect();
        if writers.is_empty() {
            return Ok(());
        }
        self.own.clear();
        if matches!(end.kind, XactKind::Abort | XactKind::AbortPrepared) {
            self.step(Step::Abort(writers));
            return Ok(());
        }
        self.step(Step::Commit(writers));
        self.refresh()
    }

    /// Drops what was derived from the committed rows.
    fn refresh(&mut self) -> PgResult<()> {
        self.committed = Definitions::default();
        let view = self.history.view(Xid::INVALID);
        let Some(database) = view.get::<Database>(self.facts.database) else {
            let message = format!("database \"{}\" was dropped", self.database.datname);
            return Err(PgError::new(SqlState::INVALID_CATALOG_NAME, message));
        };
        self.renamed |= self.database.datname != database.datname;
        self.database = database.clone();
        Ok(())
    }

    /// Follows a shared catalog into the file that the relation map now names.
    fn remap(&mut self, table: Table, file: CatalogFile) -> PgResult<()> {
        if self.history.table_in(file).is_some() {
            return Ok(());
        }
        // A rewrite fills the new TOAST table with ordinary inserts, which nothing here needs.
        if self.unfollowed.contains(&file) && !table.is_toast() {
            let name = table.name();
            let message =
                format!("catalog \"{name}\" was rewritten and changed in one transaction");
            return Err(checks::needs_new_slots(message));
        }
        for old in self.history.files_of(table).collect::<Vec<_>>() {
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
