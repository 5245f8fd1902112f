//! One database's catalog history on disk: a base state, and a journal of the steps since.
//!
//! The journal is a series of files, each named after the position of its first step and replaced
//! as a whole. Pruning folds old ones into the base. A list names the journal's files, so that the
//! loss of one is noticed. A file is written before it is listed and removed after it is unlisted,
//! so a crash can leave files that the next load removes, but never a gap.

mod v1;
mod v2;

use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, Xid};

use super::history::{CatalogFile, CatalogState, Step};
use super::rows::{Class, Table};
use crate::storage::disk::{Dir, DiskError, DiskResult, Format, from_json, to_json};

const BASE_FILE: &str = "catalog";
const BASE: Format<Base> = Format {
    kind: "catalog",
    read: &[from_json::<v1::Base, _>, from_json::<v2::Base, _>],
    write: to_json::<v2::Base, _>,
};
const JOURNAL_SUFFIX: &str = ".journal";
const JOURNAL: Format<Journal> = Format {
    kind: "catalog-journal",
    read: &[from_json::<v1::Journal, _>, from_json::<v2::Journal, _>],
    write: to_json::<v2::Journal, _>,
};
const LIST_FILE: &str = "journals";
const LIST: Format<Vec<Lsn>> = Format {
    kind: "catalog-journals",
    read: &[from_json::<v2::List, _>],
    write: to_json::<v2::List, _>,
};

/// A journal file takes more steps until it has this many.
const FILE_STEPS: usize = 1000;
/// The base is rewritten only to be rid of at least this many files, and of one file for each
/// [`FOLD_ROWS`] of its rows. So the rewriting costs no more than in proportion to the DDL.
const FOLD_FILES: usize = 4;
const FOLD_ROWS: usize = 4 * FILE_STEPS;

/// What the bootstrap noted about its reading of the catalogs. It never changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub database: Oid,
    /// The seed's list of catalog files is newer than the WAL before this.
    pub files_from: Lsn,
    /// The seed's rows may be newer than the WAL before this.
    pub exact_from: Lsn,
}

/// The state at some position.
pub struct Base {
    pub facts: Facts,
    /// The position after the last step that `state` includes. Zero for a seed.
    pub until: Lsn,
    pub state: CatalogState,
    /// Whether the list of journal files must exist. Format version 1 had none.
    has_list: bool,
}

impl Base {
    pub fn new(facts: Facts, until: Lsn, state: CatalogState) -> Base {
        Base {
            facts,
            until,
            state,
            has_list: true,
        }
    }
}

type Journal = Vec<(Lsn, Step)>;

pub struct Store {
    dir: Dir,
    /// Where each journal file starts, in order.
    files: Vec<Lsn>,
    /// The steps of the last file while it has room, then those not saved yet.
    tail: Journal,
    saved: usize,
    /// How many rows the base has.
    base_rows: usize,
}

/// Format version 1 did not note the file of the origins' TOAST table. It has its first name for as
/// long as their catalog has. Otherwise the next change of the relation map tells it.
fn track_origin_chunks(state: &mut CatalogState) {
    let first = |table: Table| CatalogFile::of(table, table.oid());
    let chunks = Table::OriginChunk;
    if state.files_of(chunks).next().is_none()
        && state
            .view(Xid::INVALID)
            .get::<Class>(chunks.oid())
            .is_some()
        && state.table_in(first(Table::Origin)).is_some()
    {
        state.apply(Step::Track(first(chunks), chunks));
    }
}

/// The journal files in `dir`, listed or not.
fn present(dir: &Dir) -> DiskResult<Vec<Lsn>> {
    let start = |name: &String| u64::from_str_radix(name.strip_suffix(JOURNAL_SUFFIX)?, 16).ok();
    Ok(dir.list()?.iter().filter_map(start).map(Lsn).collect())
}

fn file_name(start: Lsn) -> String {
    format!("{:016X}{JOURNAL_SUFFIX}", start.0)
}

impl Store {
    fn new(dir: Dir, files: Vec<Lsn>) -> Store {
        Store {
            dir,
            files,
            tail: Vec::new(),
            saved: 0,
            base_rows: 0,
        }
    }

    /// Finds all of the history's files, and changes nothing.
    fn open(dir: Dir) -> DiskResult<Store> {
        let names = match dir.list() {
            Err(error) if error.is_not_found() => Vec::new(),
            names => names?,
        };
        let missing = |name: &str| DiskError::missing(&dir.join(name));
        if !names.iter().any(|name| name == BASE_FILE) {
            return Err(missing(BASE_FILE));
        }
        let present = present(&dir)?;
        let files = match dir.load(LIST_FILE, LIST)? {
            Some(listed) => listed,
            None if dir.require(BASE_FILE, BASE)?.has_list => return Err(missing(LIST_FILE)),
            None => present.clone(),
        };
        match files
            .iter()
            .find(|start| present.binary_search(start).is_err())
        {
            Some(&start) => Err(missing(&file_name(start))),
            None => Ok(Store::new(dir, files)),
        }
    }

    /// Replaces any history in `dir`.
    pub fn create(dir: Dir, base: &Base) -> PgResult<Store> {
        let mut store = Store::new(dir, Vec::new());
        store.cut(Lsn::INVALID)?;
        store.store_base(base)?;
        Ok(store)
    }

    /// Restores the state as of `at`, and discards the steps from there on.
    pub fn load(dir: Dir, at: Lsn) -> PgResult<(Store, Base)> {
        let mut store = Store::open(dir)?;
        let base = store.base()?;
        store.base_rows = base.state.committed_rows();
        store.files.retain(|start| *start >= base.until);
        let restored = store.replay(base, at)?;
        store.cut(at)?;
        Ok((store, restored))
    }

    /// Fails if a file is missing. Damage is left for [`Store::load`] to find.
    pub fn check_files(dir: Dir) -> DiskResult<()> {
        match Store::open(dir) {
            Ok(_) | Err(DiskError::Damaged { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Reads the whole history in `dir`, and changes nothing.
    pub fn verify(dir: Dir) -> PgResult<()> {
        let store = Store::open(dir)?;
        store.replay(store.base()?, Lsn::MAX).map(drop)
    }

    fn base(&self) -> PgResult<Base> {
        Ok(self.dir.require(BASE_FILE, BASE)?)
    }

    fn store_base(&mut self, base: &Base) -> DiskResult<()> {
        self.base_rows = base.state.committed_rows();
        self.dir.store(BASE_FILE, BASE, base)
    }

    fn read(&self, start: Lsn) -> PgResult<Journal> {
        Ok(self.dir.require(&file_name(start), JOURNAL)?)
    }

    fn replay(&self, mut restored: Base, at: Lsn) -> PgResult<Base> {
        let wanted = restored.until..at;
        if at < restored.until {
            let message = format!("the catalog history no longer reaches back to {at}");
            return Err(PgError::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        for &start in self.files.iter().take_while(|start| **start < at) {
            for (lsn, step) in self.read(start)? {
                if wanted.contains(&lsn) {
                    restored.state.apply(step);
                    restored.until = lsn + 1;
                }
            }
        }
        Ok(restored)
    }

    /// Removes the steps from `at` on, durably: they may be of a lost timeline.
    fn cut(&mut self, at: Lsn) -> PgResult<()> {
        self.files.retain(|start| *start < at);
        if !matches!(self.dir.load(LIST_FILE, LIST), Ok(Some(listed)) if listed == self.files) {
            self.store_list()?;
        }
        // Beside a base of version 1 the list is optional, so unlisted files must not come back.
        if self.remove_unlisted()? {
            self.dir.sync()?;
        }
        if let Some(&start) = self.files.last() {
            self.tail = self.read(start)?;
            self.saved = self.tail.len();
            self.tail.retain(|(lsn, _)| *lsn < at);
        }
        self.save()
    }

    pub fn push(&mut self, lsn: Lsn, step: Step) {
        self.tail.push((lsn, step));
    }

    /// [`Store::save`] if many steps wait in memory.
    pub fn save_if_due(&mut self) -> PgResult<()> {
        if self.tail.len() < 8 * FILE_STEPS {
            return Ok(());
        }
        self.save()
    }

    /// Makes all steps durable. Those of one record must have been pushed together.
    pub fn save(&mut self) -> PgResult<()> {
        if let Some(&(start, _)) = self.tail.first().filter(|_| self.saved != self.tail.len()) {
            self.dir.store(&file_name(start), JOURNAL, &self.tail)?;
            if self.files.last() != Some(&start) {
                self.files.push(start);
                self.store_list()?;
            }
        }
        if self.tail.len() >= FILE_STEPS {
            self.tail = Vec::new();
        }
        self.saved = self.tail.len();
        Ok(())
    }

    /// Folds the journal files before `horizon` into the base, once there are enough of them. No
    /// earlier state can be restored afterwards.
    pub fn prune(&mut self, horizon: Lsn) -> PgResult<()> {
        let old = self
            .files
            .partition_point(|start| *start <= horizon)
            .saturating_sub(1);
        if old < FOLD_FILES.max(self.base_rows / FOLD_ROWS) {
            return Ok(());
        }
        self.store_base(&self.replay(self.base()?, self.files[old])?)?;
        self.files.drain(..old);
        self.store_list()?;
        self.remove_unlisted().map(drop)
    }

    fn store_list(&self) -> DiskResult<()> {
        self.dir.store(LIST_FILE, LIST, &self.files)
    }

    /// Returns whether there were any such files.
    fn remove_unlisted(&self) -> PgResult<bool> {
        let mut unlisted = present(&self.dir)?;
        unlisted.retain(|start| self.files.binary_search(start).is_err());
        for &start in &unlisted {
            self.dir.remove(&file_name(start))?;
        }
        Ok(!unlisted.is_empty())
    }
}

#[cfg(test)]
mod tests;
