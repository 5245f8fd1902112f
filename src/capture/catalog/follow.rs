//! [`Catalog`]: one database's catalogs as of the last WAL record that it was shown.
//!
//! This file creates, loads and saves it. [`records`] and [`changes`] apply WAL to it, [`reread`]
//! finds pages in older WAL, and [`lookup`] answers the decoder's questions.

mod changes;
mod lookup;
mod present;
mod records;
mod reread;

use foldhash::HashMap;
use walrelay_wal::heap::Packed;
use walrelay_wire::{Lsn, PgError, PgResult, PgVersion, SqlState, TimelineId, Xid};

use super::history::{CatalogState, Step};
use super::pages::Pages;
use super::resolver::Resolver;
use super::rows::{Database, Table, TupleLayout};
use super::store::{Base, Facts, Store};
use crate::pgclient::Upstream;
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::Log;

pub struct Catalog {
    log: Log,
    /// The log's timeline when this was created or loaded. After a fork it must be loaded again.
    timeline: TimelineId,
    upstream: Option<Upstream>,
    version: PgVersion,
    facts: Facts,
    layouts: Vec<TupleLayout>,
    state: CatalogState,
    store: Store,
    pages: Pages,
    /// The changed pages go to the shelf before the first record from here on is applied.
    shelve_at: Lsn,
    /// [`CatalogState::shelved_from`] as the journal on disk has it.
    saved_shelved_from: Option<Lsn>,
    /// The redo pointer that a load needs while `saved_shelved_from` is `None`.
    loaded_redo: Lsn,
    /// `state` already includes the records before this, so they only refill `pages`.
    applied_until: Lsn,
    /// The start of the last record shown.
    observed: Lsn,
    /// The top-level transactions of the subtransactions that have changed a catalog.
    parents: HashMap<Xid, Xid>,
    /// This database's committed row of `pg_database`.
    database: Database,
    renamed: bool,
    redefined: bool,
    resolver: Resolver,
}

impl Catalog {
    /// Starts a history in `dir` from a bootstrap's rows, replacing any that is there.
    pub fn create(dir: Dir, log: &Log, base: Base, upstream: Upstream) -> PgResult<Catalog> {
        let (store, redo) = (Store::create(dir, &base)?, base.state.redo());
        let mut catalog = Catalog::new(log, store, base, redo)?;
        catalog.set_upstream(upstream);
        Ok(catalog)
    }

    /// Restores the catalogs as of `at`, after a restart or a fork, and discards later history.
    pub fn load(dir: Dir, log: &Log, at: Lsn) -> PgResult<Catalog> {
        let (store, restored) = Store::load(dir, at)?;
        Catalog::new(log, store, restored, at)
    }

    /// Fails if a file of a stored history is missing. It changes nothing.
    pub fn check_files(dir: Dir) -> DiskResult<()> {
        Store::check_files(dir)
    }

    /// Reads all of a stored history that is not in use, and fails if it is damaged.
    pub fn verify(dir: Dir) -> PgResult<()> {
        Store::verify(dir)
    }

    fn new(log: &Log, store: Store, restored: Base, at: Lsn) -> PgResult<Catalog> {
        let (state, version) = (restored.state, log.layout().version);
        let view = state.view(Xid::INVALID);
        let layout = |&table: &Table| TupleLayout::new(table, view.under(table.oid()));
        let mut catalog = Catalog {
            log: log.clone(),
            timeline: log.history().timeline(),
            upstream: None,
            version,
            facts: restored.facts,
            layouts: Table::ALL.iter().map(layout).collect(),
            store,
            pages: Pages::default(),
            shelve_at: at,
            saved_shelved_from: state.shelved_from(),
            loaded_redo: state.redo(),
            applied_until: restored.until.max(state.redo()),
            observed: Lsn::INVALID,
            parents: HashMap::default(),
            database: Database::default(),
            renamed: false,
            redefined: true,
            resolver: Resolver::new(version),
            state,
        };
        if catalog.saved_shelved_from.is_some() {
            catalog.shelve_at = catalog.next_segment(at);
        }
        catalog.refresh_database()?;
        Ok(catalog)
    }

    /// The position from which a catalog that is loaded at `at` must be shown the WAL: the start of
    /// that segment, or a redo pointer if the history has format version 1 and so no pages.
    pub fn replay_from(&self, at: Lsn) -> Lsn {
        let segment = self.log.layout().segment_size.bytes();
        match self.saved_shelved_from {
            Some(from) if from <= at => from.max(at.align_down(segment)),
            Some(_) => at.align_down(segment),
            None => self.loaded_redo,
        }
    }

    fn next_segment(&self, lsn: Lsn) -> Lsn {
        (lsn + 1).align_up(self.log.layout().segment_size.bytes())
    }

    /// Takes note that all records before `lsn` have been shown.
    #[inline]
    fn reach(&mut self, lsn: Lsn) -> PgResult<()> {
        if lsn < self.shelve_at {
            return Ok(());
        }
        self.shelve();
        self.shelve_at = self.next_segment(lsn);
        self.store.save_if_due()
    }

    /// Moves the changed pages to the shelf, so that a load from `shelve_at` on needs no older WAL.
    #[cold]
    fn shelve(&mut self) {
        // No record starts here, and a load at `shelve_at` includes it.
        let lsn = self.shelve_at.saturating_sub(1);
        for (page, changed, tuples) in self.pages.drain() {
            // A shared file can still turn out to be the new copy of a catalog.
            if page.file.shared || self.state.table_in(page.file).is_some() {
                self.step_at(lsn, Step::Shelve(page, changed, Packed::new(&tuples)));
            }
        }
        if self.state.shelved_from().is_none() || self.next_segment(lsn) != self.shelve_at {
            self.step_at(lsn, Step::ShelvedFrom(self.shelve_at));
        }
    }

    /// Applies and journals a step that the last record caused.
    fn step(&mut self, step: Step) {
        self.step_at(self.observed, step);
    }

    fn step_at(&mut self, lsn: Lsn, step: Step) {
        self.store.push(lsn, step.clone());
        self.resolver.apply(&mut self.state, step);
    }

    /// Makes the history durable. The catalog has been shown all its records before `position`.
    pub fn save(&mut self, position: Lsn) -> PgResult<()> {
        self.reach(position)?;
        self.store.save()?;
        self.saved_shelved_from = self.state.shelved_from();
        Ok(())
    }

    /// Frees history that only a load before `lsn` would need.
    pub fn prune(&mut self, lsn: Lsn) -> PgResult<()> {
        self.store.prune(lsn)
    }

    /// Reads the database's committed row again. Fails if the database has been dropped.
    fn refresh_database(&mut self) -> PgResult<()> {
        let view = self.state.view(Xid::INVALID);
        let Some(database) = view.get::<Database>(self.facts.database) else {
            let message = format!("database \"{}\" was dropped", self.database.datname);
            return Err(PgError::new(SqlState::INVALID_CATALOG_NAME, message));
        };
        self.renamed |= self.database.datname != database.datname;
        self.database = database.clone();
        Ok(())
    }
}
