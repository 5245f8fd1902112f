//! One database's catalog history on disk: a base state, and a journal of the steps since.
//!
//! The journal is a series of files, each named after the position of its first step and replaced
//! as a whole. Pruning folds old ones into the base. A crash can leave files that the base already
//! includes, which are skipped, but never a gap.

use serde::{Deserialize, Serialize};
use walrelay_proto::{Lsn, Oid, PgError, PgResult, SqlState};

use super::history::{History, Step};
use super::rows::TupleLayout;
use crate::disk::{Dir, DiskError, Format};

const BASE_FILE: &str = "catalog";
const BASE: Format = Format {
    kind: "catalog",
    version: 1,
};
const JOURNAL_SUFFIX: &str = ".journal";
const JOURNAL: Format = Format {
    kind: "catalog-journal",
    version: 1,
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
    fn from(
        Base {
            facts,
            until,
            steps,
        }: Base,
    ) -> Restored {
        let mut history = History::default();
        steps.into_iter().for_each(|step| history.apply(step));
        let checkpoints = vec![(Lsn::INVALID, history.redo())];
        Restored {
            facts,
            history,
            until,
            checkpoints,
        }
    }
}

fn file_name(start: Lsn) -> String {
    format!("{:016X}{JOURNAL_SUFFIX}", start.0)
}

fn missing(dir: &Dir, name: &str) -> DiskError {
    DiskError::damaged(&dir.join(name), "it is missing")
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
        let restored = store.replay(at)?;
        store.cut(at)?;
        Ok((store, restored))
    }

    /// Reads the whole history in `dir`, and changes nothing.
    pub fn verify(dir: Dir) -> PgResult<()> {
        Store::open(dir)?.replay(Lsn::MAX).map(drop)
    }

    fn read(&self, start: Lsn) -> PgResult<Journal> {
        let name = file_name(start);
        Ok(self
            .dir
            .load(&name, JOURNAL)?
            .ok_or_else(|| missing(&self.dir, &name))?)
    }

    fn replay(&self, at: Lsn) -> PgResult<Restored> {
        let base: Option<Base> = self.dir.load(BASE_FILE, BASE)?;
        let mut state = Restored::from(base.ok_or_else(|| missing(&self.dir, BASE_FILE))?);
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

    /// Removes the steps from `at` on, newest first.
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

    /// Whether enough has been pushed to fill a file.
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
        let Restored {
            facts,
            history,
            until,
            ..
        } = self.replay(self.files[old])?;
        let steps = history.into_steps();
        self.dir.store(
            BASE_FILE,
            BASE,
            &Base {
                facts,
                until,
                steps,
            },
        )?;
        for start in self.files.drain(..old) {
            self.dir.remove(&file_name(start))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use walrelay_proto::Xid;

    use super::*;
    use crate::catalog::history::tests::{name, rename};

    /// A history in which transaction `n` writes the name `n` at `10n` and commits at `10n + 5`.
    fn filled(dir: &Dir, transactions: u32) -> Store {
        let base = Base {
            facts: Facts::default(),
            until: Lsn::INVALID,
            steps: Vec::new(),
        };
        let mut store = Store::create(dir.clone(), &base).unwrap();
        for n in 1..=transactions {
            let lsn = u64::from(n) * 10;
            store.push(Lsn(lsn), rename(lsn, n, n, Some(&n.to_string())));
            if n % 300 == 0 {
                store.save().unwrap();
            }
            store.push(Lsn(lsn + 5), Step::Commit(vec![Xid(n)]));
        }
        store.save().unwrap();
        store
    }

    fn name_at(dir: &Dir, at: u64, top: u32) -> String {
        let (_, restored) = Store::load(dir.clone(), Lsn(at)).unwrap();
        name(&restored.history, top).unwrap()
    }

    #[test]
    fn loading_at_a_position_forgets_what_came_later() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::os(temporary.path());
        filled(&dir, 1500);
        assert_eq!(name_at(&dir, u64::MAX, 0), "1500");
        assert_eq!(name_at(&dir, 7005, 0), "699");
        assert_eq!(name_at(&dir, 7005, 700), "700");
        assert_eq!(name_at(&dir, u64::MAX, 0), "699");
    }

    #[test]
    fn pruning_frees_files_and_refuses_earlier_positions() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::os(temporary.path());
        filled(&dir, 3500).prune(Lsn(30_005)).unwrap();
        assert_eq!(dir.list().unwrap().len(), 2);
        assert_eq!(name_at(&dir, 30_005, 3000), "3000");
        assert_eq!(name_at(&dir, 30_005, 0), "2999");
        let error = Store::load(dir, Lsn(20_000)).err().unwrap();
        assert!(error.message.contains("no longer reaches back"), "{error}");
    }
}
