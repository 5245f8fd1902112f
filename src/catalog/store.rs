//! One database's catalog history on disk: a base state, and a journal of the steps since.
//!
//! The journal is a series of files, each named after the position of its first step and replaced
//! as a whole. Pruning folds old ones into the base. A crash can leave files that the base already
//! includes, which the next load removes, but never a gap.

use serde::{Deserialize, Serialize};
use walrelay_proto::{Lsn, Oid, PgError, PgResult, SqlState};

use super::history::{History, Step};
use super::rows::TupleLayout;
use crate::disk::{Dir, Format, from_json};

const BASE_FILE: &str = "catalog";
const BASE: Format<Base> = Format {
    kind: "catalog",
    read: &[from_json::<Base, _>],
    write: serde_json::to_vec,
};
const JOURNAL_SUFFIX: &str = ".journal";
const JOURNAL: Format<Journal> = Format {
    kind: "catalog-journal",
    read: &[from_json::<Journal, _>],
    write: serde_json::to_vec,
};

/// A journal file takes more steps until it has this many.
const FILE_STEPS: usize = 1000;
/// The base is rewritten only to be rid of at least this many files.
const FOLD_FILES: usize = 4;

/// What the bootstrap found out, and never changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub database: Oid,
    /// The seed's list of catalog files is newer than the WAL before this.
    pub files_from: Lsn,
    /// The seed's rows may be newer than the WAL before this.
    pub exact_from: Lsn,
    pub layouts: Vec<TupleLayout>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Base {
    pub facts: Facts,
    /// The steps include all that came before this position. Zero for a seed.
    pub until: Lsn,
    pub steps: Vec<Step>,
}

type Journal = Vec<(Lsn, Step)>;

pub struct Store {
    dir: Dir,
    /// Where each journal file starts, in order.
    files: Vec<Lsn>,
    /// The steps of the last file while it has room, then those not saved yet.
    tail: Journal,
    saved: usize,
}

/// The state at some position.
pub struct Restored {
    pub facts: Facts,
    pub history: History,
    /// The position after the last step.
    pub until: Lsn,
    /// Where each checkpoint was logged, and its redo pointer. The first is the base's.
    pub checkpoints: Vec<(Lsn, Lsn)>,
}

impl From<Base> for Restored {
    fn from(base: Base) -> Restored {
        let mut history = History::default();
        base.steps.into_iter().for_each(|step| history.apply(step));
        Restored {
            facts: base.facts,
            until: base.until,
            checkpoints: vec![(Lsn::INVALID, history.redo())],
            history,
        }
    }
}

fn file_name(start: Lsn) -> String {
    format!("{:016X}{JOURNAL_SUFFIX}", start.0)
}

impl Store {
    fn open(dir: Dir) -> PgResult<Store> {
        let start =
            |name: &String| u64::from_str_radix(name.strip_suffix(JOURNAL_SUFFIX)?, 16).ok();
        let files = dir.list()?.iter().filter_map(start).map(Lsn).collect();
        Ok(Store {
            dir,
            files,
            tail: Vec::new(),
            saved: 0,
        })
    }

    /// Replaces any history in `dir`.
    pub fn create(dir: Dir, base: &Base) -> PgResult<Store> {
        let mut store = Store::open(dir)?;
        store.cut(Lsn::INVALID)?;
        store.dir.store(BASE_FILE, BASE, base)?;
        Ok(store)
    }

    /// Restores the state as of `at`, and discards the steps from there on.
    pub fn load(dir: Dir, at: Lsn) -> PgResult<(Store, Restored)> {
        let mut store = Store::open(dir)?;
        let base = store.base()?;
        let folded = store.files.partition_point(|start| *start < base.until);
        let restored = store.replay(base, at)?;
        store.remove_oldest(folded)?;
        store.cut(at)?;
        Ok((store, restored))
    }

    /// Reads the whole history in `dir`, and changes nothing.
    pub fn verify(dir: Dir) -> PgResult<()> {
        let store = Store::open(dir)?;
        store.replay(store.base()?, Lsn::MAX).map(drop)
    }

    fn base(&self) -> PgResult<Base> {
        Ok(self.dir.require(BASE_FILE, BASE)?)
    }

    fn read(&self, start: Lsn) -> PgResult<Journal> {
        Ok(self.dir.require(&file_name(start), JOURNAL)?)
    }

    fn replay(&self, base: Base, at: Lsn) -> PgResult<Restored> {
        let mut state = Restored::from(base);
        let wanted = state.until..at;
        if at < state.until {
            let message = format!("the catalog history no longer reaches back to {at}");
            return Err(PgError::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        for &start in self.files.iter().take_while(|start| **start < at) {
            for (lsn, step) in self.read(start)? {
                if wanted.contains(&lsn) {
                    if let Step::Redo(redo) = step {
                        state.checkpoints.push((lsn, redo));
                    }
                    state.history.apply(step);
                    state.until = lsn + 1;
                }
            }
        }
        Ok(state)
    }

    /// Removes the steps from `at` on, newest first and durably: they may be of a lost timeline.
    fn cut(&mut self, at: Lsn) -> PgResult<()> {
        while let Some(start) = self.files.pop_if(|start| *start >= at) {
            self.dir.remove(&file_name(start))?;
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

    /// Whether so many steps wait in memory that they should be saved now.
    pub fn is_due(&self) -> bool {
        self.tail.len() >= 8 * FILE_STEPS
    }

    /// Makes all steps durable. Those of one record must have been pushed together.
    pub fn save(&mut self) -> PgResult<()> {
        if let Some(&(start, _)) = self.tail.first().filter(|_| self.saved != self.tail.len()) {
            self.dir.store(&file_name(start), JOURNAL, &self.tail)?;
            if self.files.last() != Some(&start) {
                self.files.push(start);
            }
        }
        if self.tail.len() >= FILE_STEPS {
            self.tail = Vec::new();
        }
        self.saved = self.tail.len();
        Ok(())
    }

    /// Gives up the means to restore a state before `horizon`, once that frees enough.
    pub fn prune(&mut self, horizon: Lsn) -> PgResult<()> {
        let old = self
            .files
            .partition_point(|start| *start <= horizon)
            .saturating_sub(1);
        if old < FOLD_FILES {
            return Ok(());
        }
        let restored = self.replay(self.base()?, self.files[old])?;
        let base = Base {
            facts: restored.facts,
            until: restored.until,
            steps: restored.history.into_steps(),
        };
        self.dir.store(BASE_FILE, BASE, &base)?;
        self.remove_oldest(old)
    }

    /// Removes files that the base includes, which needs no sync.
    fn remove_oldest(&mut self, count: usize) -> PgResult<()> {
        for start in self.files.drain(..count) {
            self.dir.remove(&file_name(start))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
