//! The one decoder: it reads the WAL once, for all databases, into their change logs.
//!
//! Only databases that have a logical slot are decoded, and while none has, the WAL is not read
//! at all. Entries are published as soon as they are decoded. Checkpoints make them durable later,
//! and until then the WAL that they came from is pinned, so that a crash only repeats work.
//!
//! [`Engine`] holds the logic, a thread steps it, and [`Decoder`] is the handle of that thread.

mod database;
mod definitions;
mod doze;
mod engine;
mod history;
mod inventory;
mod limit;
mod reassembly;
mod requests;
mod rewind;
mod seeded;
mod shortcut;
mod speculative;
mod state;
mod stored;
mod tables;
#[cfg(test)]
mod tests;
mod toast;
mod transactions;
mod worker;

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use tokio::sync::{mpsc, oneshot, watch};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, TimelineId};

pub use database::Captured;
pub use engine::{Engine, Present, Step};
pub use history::Reach;
pub use inventory::{
    add_to, decoded, ensure_log_directory, ensure_stored, give_up_catalog, has_change_logs, holes,
    lost_catalog_files, verify,
};
pub use limit::{Frontier, OutputLimit};
pub use seeded::Seeded;
pub use state::{Coverage, DIRECTORY, STATE_FILE};

use crate::pgclient::Upstream;
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::storage::disk::Dir;
use crate::storage::wal::{Hurry, Log};

const MAX_QUEUED_COMMANDS: usize = 16;
/// The most WAL that one step reads.
const READ_BYTES: usize = 256 << 10;

/// The databases that are decoded.
#[derive(Default)]
pub struct View {
    /// Rises whenever the decoder recovers, which closes every change log and opens it anew.
    pub epoch: u64,
    pub timeline: TimelineId,
    pub databases: HashMap<Oid, Captured>,
    /// Why the decoder last failed, until it has caught up since.
    pub failure: Option<PgError>,
    /// Set if recovery from that failure failed as well. Readers cannot open the change logs until
    /// it works.
    pub unopened: bool,
}

#[derive(Default)]
struct Published {
    view: watch::Sender<View>,
    position: watch::Sender<Lsn>,
    /// The limit that keeps the decoder from reading flushed WAL, once it has read all before it.
    waits_at: watch::Sender<Option<OutputLimit>>,
    /// Since when the decoder has had no room to go on, if it has none.
    stalled: watch::Sender<Option<Instant>>,
    /// [`Engine::oldest_open`], as of the last [`Decoder::make_room`].
    oldest_open: parking_lot::Mutex<Option<Lsn>>,
    /// The stored checkpoints, oldest first.
    points: parking_lot::Mutex<Vec<state::Point>>,
}

type Work = Box<dyn FnOnce(&mut Engine, &Published) -> PgResult<()> + Send>;

enum Command {
    /// Work to do between two steps. If it fails, the decoder recovers from its checkpoint.
    Run(Work),
    /// Ends the thread. It drops the sender once its last checkpoint is stored.
    Stop(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Decoder {
    log: Log,
    published: Arc<Published>,
    commands: mpsc::Sender<Command>,
    limit: watch::Receiver<OutputLimit>,
}

/// The error for a request that was abandoned because the decoder went back to its checkpoint.
pub fn interrupted() -> PgError {
    let message = "logical decoding had to start over, after an error or a change of timeline";
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).with_hint("Try again.")
}

impl Decoder {
    /// Recovers, pins the WAL that is needed, and starts the thread, which obeys `limit`. Does
    /// blocking I/O.
    pub fn start(
        dir: &Dir,
        log: Log,
        settings: SharedSettings,
        stats: Stats,
        limit: watch::Receiver<OutputLimit>,
        upstream: Option<Upstream>,
    ) -> PgResult<Decoder> {
        let open = {
            let (dir, log) = (dir.clone(), log.clone());
            move || {
                Engine::open(&dir, log.clone(), settings.clone(), stats.clone())
                    .map(|engine| engine.with_upstream(upstream.as_ref()))
            }
        };
        let engine = open()?;
        let published = Arc::<Published>::default();
        published.open(&engine);
        log.note_decoded(engine.read_upto());
        let (commands, received) = mpsc::channel(MAX_QUEUED_COMMANDS);
        let worker = worker::Worker {
            open: Box::new(open),
            log: log.clone(),
            published: published.clone(),
            commands: received,
            limit: limit.clone(),
            runtime: tokio::runtime::Handle::current(),
        };
        let thread = std::thread::Builder::new().name("decoder".to_owned());
        thread.spawn(move || worker.run(engine)).map_err(|error| {
            PgError::new(
                SqlState::INTERNAL_ERROR,
                format!("could not start the decoder: {error}"),
            )
        })?;
        Ok(Decoder {
            log,
            published,
            commands,
            limit,
        })
    }

    /// Every entry of a record before this is in its change log. It stands still while no
    /// database is decoded.
    #[inline]
    pub fn position(&self) -> Lsn {
        *self.published.position.borrow()
    }

    /// While the guard lives, the decoder reads each flush at once, even WAL that no slot wants.
    pub fn hurry(&self) -> Hurry<'_> {
        self.log.interest().hurry()
    }

    /// The decoder's position. It can change at every flush, so waiting on it costs a wake-up for
    /// each.
    pub fn subscribe_position(&self) -> watch::Receiver<Lsn> {
        self.published.position.subscribe()
    }

    pub fn view(&self) -> watch::Receiver<View> {
        self.published.view.subscribe()
    }

    pub fn database(&self, database: Oid) -> Option<Captured> {
        self.published
            .view
            .borrow()
            .databases
            .get(&database)
            .cloned()
    }

    /// Why the decoder last failed. `None` once it has caught up again.
    pub fn failure(&self) -> Option<PgError> {
        self.published.view.borrow().failure.clone()
    }

    /// When the decoder began to wait for room on the disk, if it is waiting.
    pub fn stalled_since(&self) -> Option<Instant> {
        *self.published.stalled.borrow()
    }

    /// Where the oldest open transaction began, as of the last [`Decoder::make_room`].
    pub fn oldest_open(&self) -> Option<Lsn> {
        *self.published.oldest_open.lock()
    }

    /// A position before which no transaction of `database` began that commits after `confirmed`.
    pub fn restart_point(&self, database: Oid, confirmed: Lsn) -> Lsn {
        let points = self.published.points.lock();
        let passed = points.iter().rfind(|point| point.decoded <= confirmed);
        let restart = passed.map(|point| point.restart);
        drop(points);
        let first = || Some(self.database(database)?.coverage.from.min(confirmed));
        restart.or_else(first).unwrap_or(confirmed)
    }

    /// Waits until `lsn`, which is not past the last flushed record, is decoded.
    pub async fn reach(&self, lsn: Lsn) -> PgResult<()> {
        let (mut position, mut view) = (self.subscribe_position(), self.view());
        let _hurry = self.hurry();
        loop {
            if *position.borrow_and_update() >= lsn {
                return Ok(());
            }
            // A fork can take the last database away, and the position then stands still.
            if view.borrow().databases.is_empty() {
                return Err(interrupted());
            }
            tokio::select! {
                _ = position.changed() => {}
                _ = view.changed() => self.failure().map_or(Ok(()), Err)?,
            }
        }
    }

    /// Like [`Decoder::reach`], but it also returns at the output limit, at the end of a log that a
    /// fork has cut short, and when the decoder waits for room on the disk: the caller may be the
    /// consumer whose progress would free some.
    pub async fn catch_up(&self, mut lsn: Lsn) -> PgResult<()> {
        let (mut flushed, mut stalled) = (self.log.subscribe(), self.published.stalled.subscribe());
        loop {
            lsn = lsn.min(flushed.borrow_and_update().record_end);
            tokio::select! {
                biased;
                () = async { drop(stalled.wait_for(Option::is_some).await) } => return Ok(()),
                reached = self.reach(lsn) => return reached,
                () = self.reach_limit() => return Ok(()),
                () = async { drop(flushed.wait_for(|now| now.record_end < lsn).await) } => {}
            }
        }
    }

    /// Waits until the decoder stands at the present limit. Standing at an earlier one is not enough.
    async fn reach_limit(&self) {
        let (mut waits_at, mut limit) = (self.published.waits_at.subscribe(), self.limit.clone());
        loop {
            let reached = waits_at.borrow_and_update().map(OutputLimit::end);
            if reached >= Some(limit.borrow_and_update().end()) {
                return;
            }
            // `self` holds the sending side of `waits_at`, so that wait cannot fail.
            tokio::select! {
                _ = waits_at.changed() => {}
                Ok(()) = limit.changed() => {}
            }
        }
    }
}
