//! The answers that the rendering of one chunk has, and those that it finds it lacks.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_values::filter::{Answer, Answers, Arguments, Key, Question};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

use super::{Asker, Learned};

/// Rendering ends early once it has this much to ask.
const MAX_LACKING_BYTES: usize = 4 << 20;
/// About what a row in a batch takes besides its values.
const ROW_BYTES: usize = 128;
/// The most errors that a reader keeps from one chunk to the next.
const MAX_ERRORS: usize = 64;
/// How often a trial may have the upstream asked. Each time it reads its whole transaction again.
const MAX_TRIAL_ROUNDS: usize = 3;

/// A question, and the rows to ask it for, in the order of the change log.
pub struct Batch {
    pub(super) question: Arc<Question>,
    pub(super) rows: Vec<(Key, Vec<u8>)>,
}

/// What a reader has learned for its next chunk. The shared memory can forget an answer at any
/// time, so without this a reader might ask for ever.
#[derive(Clone, Default)]
pub struct Known {
    answers: Option<Arc<HashMap<Key, PgResult<Answer>>>>,
    /// How often it has asked for this chunk.
    rounds: usize,
}

impl Known {
    pub fn learn(&mut self, learned: Learned) {
        Arc::make_mut(self.answers.get_or_insert_default()).extend(learned);
        self.rounds += 1;
    }

    /// Keeps only errors, which a row of an open transaction meets again at the commit.
    #[inline]
    pub fn pass_chunk(&mut self) {
        self.rounds = 0;
        if let Some(all) = self.answers.take() {
            let errors = all.iter().filter(|(_, answer)| answer.is_err());
            let errors = errors.map(|(key, error)| (*key, error.clone()));
            let errors = HashMap::from_iter(errors.take(MAX_ERRORS));
            self.answers = (!errors.is_empty()).then(|| errors.into());
        }
    }
}

pub struct Inquiry<'a> {
    /// A primary has none, and no tables either.
    asker: Option<&'a Asker>,
    database: Oid,
    known: &'a Known,
    lacking: RefCell<Lacking>,
    lacking_bytes: Cell<usize>,
    is_trial: Cell<bool>,
}

#[derive(Default)]
struct Lacking {
    batches: Vec<Batch>,
    /// The index of each question's batch.
    places: HashMap<Key, usize>,
    rows: HashSet<Key>,
}

impl<'a> Inquiry<'a> {
    #[inline]
    pub fn new(asker: Option<&'a Asker>, database: Oid, known: &'a Known) -> Inquiry<'a> {
        Inquiry {
            asker,
            database,
            known,
            lacking: RefCell::default(),
            lacking_bytes: Cell::new(0),
            is_trial: Cell::new(false),
        }
    }

    /// Whether the rendering will have to be done again, so that its output does not matter.
    #[inline]
    pub fn is_lacking(&self) -> bool {
        self.lacking_bytes.get() > 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.lacking_bytes.get() >= MAX_LACKING_BYTES
    }

    /// Runs `trial`, whose output is not kept. It can cover a transaction of any size, so past a bound
    /// nothing more is asked for it, and a row without an answer counts as left out.
    pub fn on_trial<T>(&self, trial: impl FnOnce() -> T) -> T {
        self.is_trial.set(true);
        let outcome = trial();
        self.is_trial.set(false);
        outcome
    }

    pub fn into_batches(self) -> Vec<Batch> {
        self.lacking.into_inner().batches
    }
}

impl Answers for Inquiry<'_> {
    fn get(&self, question: &Arc<Question>, arguments: &Arguments<'_>) -> PgResult<Option<Answer>> {
        let asker = self.asker.ok_or_else(|| {
            PgError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "this row filter needs an upstream",
            )
        })?;
        let key = question.key_with(arguments);
        if let Some(answer) = self
            .known
            .answers
            .as_ref()
            .and_then(|known| known.get(&key))
        {
            return answer.clone().map(Some);
        }
        if let Some(answer) = asker.0.memory.get(self.database, &key) {
            return Ok(Some(answer));
        }
        if self.is_trial.get() && (self.is_full() || self.known.rounds >= MAX_TRIAL_ROUNDS) {
            return Ok(None);
        }
        let Lacking {
            batches,
            places,
            rows,
        } = &mut *self.lacking.borrow_mut();
        if !rows.contains(&key) {
            let row = question.encode(arguments)?;
            rows.insert(key);
            self.lacking_bytes
                .update(|bytes| bytes + ROW_BYTES + row.len());
            let place = *places.entry(question.key()).or_insert_with(|| {
                let (question, rows) = (question.clone(), Vec::new());
                batches.push(Batch { question, rows });
                batches.len() - 1
            });
            batches[place].rows.push((key, row));
        }
        Ok(None)
    }
}
