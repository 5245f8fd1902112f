//! Asks the upstream what row filters cannot compute here.
//!
//! Rendering never waits. It notes the answers that it lacks in an [`Inquiry`], and its output is
//! thrown away. A task then gets them in batches, trying for as long as the upstream is away, and the
//! reader renders again. Only that reader waits, and those that have the same question.

mod inquiry;
mod memory;
mod session;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use walrelay_values::filter::{Answer, Key};
use walrelay_wire::{Cause, Oid, PgError, PgResult, SqlState};

pub(super) use inquiry::{Batch, Inquiry, Known};
pub use session::Session;

use crate::capture::decode::Decoder;
use crate::pgclient::{Kept, Upstream};
use crate::stats::Stats;
use memory::Memory;

/// How many questions are asked at once, since each takes one of the upstream's connections.
const MAX_SESSIONS: usize = 8;
/// The pause between attempts doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// After this long without an answer or a failure, a reader reports that it waits.
const PATIENCE: Duration = Duration::from_secs(5);

/// The database that a reader's questions are about.
#[derive(Clone, Debug)]
pub struct Database {
    pub oid: Oid,
    /// Used until the decoder knows a later name.
    pub name: Arc<str>,
}

/// Why a reader's questions are not being answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delay {
    pub since: Instant,
    /// Whether an attempt has failed. If not, the upstream may only be busy.
    pub has_failed: bool,
    cause: PgError,
}

impl Delay {
    pub fn error(&self) -> PgError {
        let message = format!("a row filter needs the upstream: {}", self.cause.message);
        PgError::new(self.cause.code, message)
    }
}

type Learned = Vec<(Key, PgResult<Answer>)>;

/// What all readers share: the way to the upstream, and its past answers.
#[derive(Clone)]
pub struct Asker(Arc<Shared>);

struct Shared {
    upstream: Upstream,
    decoder: Decoder,
    stats: Stats,
    /// A sender can be polled on the receiver's thread, where this work does not belong.
    runtime: Handle,
    memory: Memory,
    sessions: Semaphore,
    idle: Kept<Session>,
    turns: Mutex<HashMap<(Oid, Key), Weak<Turn>>>,
}

/// Readers ask one question in turn, so that the upstream answers once for all of them.
#[derive(Default)]
struct Turn {
    lock: tokio::sync::Mutex<()>,
    /// Why the last attempt failed, until one succeeds.
    failure: watch::Sender<Option<PgError>>,
}

/// One reader's questions on their way. Dropping it gives them up.
pub(super) struct Asking {
    task: AbortOnDropHandle<Learned>,
    delay: watch::Receiver<Option<Delay>>,
    learned: Option<Learned>,
}

impl Asking {
    /// Waits for the answers, or for a change of [`Asking::delay`]. Cancel-safe.
    pub async fn changed(&mut self) {
        if self.learned.is_none() {
            tokio::select! {
                biased;
                learned = crate::blocking::joined(&mut self.task) => self.learned = Some(learned),
                Ok(()) = self.delay.changed() => {}
            }
        }
    }

    /// The answers, if they have come.
    pub fn take(&mut self) -> Option<Learned> {
        self.changed().now_or_never();
        self.learned.take()
    }

    pub fn delay(&self) -> Option<Delay> {
        self.delay.borrow().clone()
    }
}

impl Asker {
    pub fn new(upstream: Upstream, decoder: Decoder, stats: Stats) -> Asker {
        Asker(Arc::new(Shared {
            upstream,
            decoder,
            stats,
            runtime: Handle::current(),
            memory: Memory::default(),
            sessions: Semaphore::new(MAX_SESSIONS),
            idle: Kept::default(),
            turns: Mutex::default(),
        }))
    }

    pub(super) fn ask(&self, database: Database, batches: Vec<Batch>) -> Asking {
        let (shared, (report, delay)) = (self.0.clone(), watch::channel(None));
        let task = self.0.runtime.spawn(async move {
            let mut learned = Learned::new();
            for batch in batches {
                learned.extend(shared.ask_in_turn(&database, batch, &report).await);
            }
            learned
        });
        Asking {
            task: AbortOnDropHandle::new(task),
            delay,
            learned: None,
        }
    }
}

impl Shared {
    fn turn(&self, question: (Oid, Key)) -> Arc<Turn> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&question).and_then(Weak::upgrade);
        let turn = turn.unwrap_or_default();
        turns.insert(question, Arc::downgrade(&turn));
        turn
    }

    /// Meanwhile keeps `report` up to date, also while the turn is another reader's.
    async fn ask_in_turn(
        &self,
        database: &Database,
        batch: Batch,
        report: &watch::Sender<Option<Delay>>,
    ) -> Learned {
        let turn = self.turn((database.oid, batch.question.key()));
        let explain = async {
            let (mut failure, mut first) = (turn.failure.subscribe(), None);
            let failed = failure.wait_for(Option::is_some);
            drop(tokio::time::timeout(PATIENCE, failed).await);
            loop {
                let cause = failure.borrow_and_update().clone();
                let has_failed = cause.is_some();
                let cause = cause.unwrap_or_else(|| away("it is slow to answer"));
                let since = *first.get_or_insert_with(Instant::now);
                report.send_replace(Some(Delay {
                    since,
                    has_failed,
                    cause,
                }));
                // `turn` holds the sender, so the wait cannot fail.
                drop(failure.changed().await);
            }
        };
        tokio::select! {
            biased;
            learned = self.persist(database, batch, &turn) => {
                report.send_if_modified(|delay| delay.take().is_some());
                learned
            }
            never = explain => never,
        }
    }

    /// Answers at least the batch's first row.
    async fn persist(&self, database: &Database, mut batch: Batch, turn: &Turn) -> Learned {
        let _turn = turn.lock.lock().await;
        let mut learned = Learned::new();
        batch.rows.retain(|(key, _)| {
            let answer = self.memory.get(database.oid, key);
            answer
                .map(|answer| learned.push((*key, Ok(answer))))
                .is_none()
        });
        let mut pause = FIRST_PAUSE;
        while !batch.rows.is_empty() {
            // A host that has vanished may never answer, but the receiver notices that it is gone.
            let mut link = self.upstream.states();
            let outcome = tokio::select! {
                outcome = self.attempt(database, &batch) => outcome,
                _ = link.changed() => Err(away("the relay's link to it has changed")),
            };
            match outcome {
                Ok(answers) => {
                    let keys = batch.rows.drain(..).map(|(key, _)| key);
                    let fresh = Vec::from_iter(keys.zip(answers));
                    self.memory.remember(database.oid, &fresh);
                    learned.extend(fresh);
                }
                Err(failure) => {
                    turn.failure.send_replace(Some(failure));
                    sleep(pause).await;
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
        turn.failure
            .send_if_modified(|failure| failure.take().is_some());
        learned
    }

    async fn attempt(&self, database: &Database, batch: &Batch) -> PgResult<Vec<PgResult<Answer>>> {
        let _permit = self.sessions.acquire().await;
        let (stream, label) = (self.upstream.link().streams, database.oid.to_string());
        let mut answered = None;
        // The upstream may have closed a kept session. That is no sign that it is away.
        if let Some(mut session) = self.idle.take(&label, stream) {
            answered = session.ask(batch).await.ok().map(|all| (session, all));
        }
        let (session, answers) = match answered {
            Some(answered) => answered,
            None => {
                let renamed = self.decoder.database(database.oid).and_then(|now| now.name);
                let name = renamed.as_deref().unwrap_or(&database.name);
                let mut session = Session::open(&self.upstream, name, database.oid).await?;
                let answers = session.ask(batch).await?;
                (session, answers)
            }
        };
        if !session.is_worn() {
            self.idle.keep(session, &label, stream);
        }
        self.stats.upstream.filter_queries.increment();
        self.stats.upstream.filter_rows.add(answers.len() as u64);
        Ok(answers)
    }
}

fn away(reason: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONNECTION_FAILURE, reason).caused_by(Cause::Unreachable)
}
