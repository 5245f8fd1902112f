//! The thread that archives: it decides when, and reports how that goes.
//!
//! It shares no lock with the log's writer or a sender while it waits for the store, so a store that
//! is slow or away only keeps files on the disk.

mod due;
mod restore;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use walrelay_wire::Lsn;

use self::due::Backlog;
pub use self::restore::{Restored, restore};
use crate::capture::decode;
use crate::node::Node;
use crate::slots::SlotId;
use crate::stats::{ArchiveProgress, ArchiveState};
use crate::storage::archive::{ArchiveError, ArchiveResult, Archiver, Room, Snapshot, Tier};
use crate::storage::disk::DiskError;
use crate::storage::wal::{self, Log};

const TICK: Duration = Duration::from_millis(250);
/// The pauses after failures double from [`TICK`] up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How often what has been fetched is freed, if nobody has used it meanwhile.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

/// Takes the state to archive. None of the decoder's files may change meanwhile. `time` is in
/// seconds since 1970. Does blocking I/O.
pub fn snapshot(tier: &Tier, log: &Log, time: u64) -> ArchiveResult<Snapshot> {
    let mut snapshot = Snapshot::new(tier, time);
    log.add_to(&mut snapshot, |snapshot| {
        decode::add_to(snapshot, &tier.dir())?;
        snapshot.add_state_files(&[wal::CONTROL_FILE, wal::ABANDONED])
    })?;
    Ok(snapshot)
}

fn now() -> u64 {
    (SystemTime::now().duration_since(SystemTime::UNIX_EPOCH)).map_or(0, |time| time.as_secs())
}

/// The archive's thread.
pub struct Archiving {
    finish: mpsc::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Archiving {
    /// Without an `archiver` it only reports on the files that an earlier archive still has.
    pub fn start(
        node: Arc<Node>,
        tier: Tier,
        archiver: Option<Archiver>,
    ) -> anyhow::Result<Archiving> {
        let (url, away_bytes) = (tier.store().url(), tier.away_bytes());
        if archiver.is_none() && away_bytes > 0 {
            tracing::warn!(
                "archive_url is not set, so nothing is archived, but {away_bytes} bytes of this \
                 directory are only at {url}, and are read from there"
            );
        }
        let extent = archiver
            .as_ref()
            .and_then(|archiver| archiver.totals().extent);
        let age = Duration::from_secs(extent.map_or(0, |extent| now().saturating_sub(extent.time)));
        let mut worker = Worker {
            progress: ArchiveProgress {
                url,
                state: archiver
                    .as_ref()
                    .map_or(ArchiveState::Off, |_| ArchiveState::Starting),
                error: None,
                archived: None,
                as_of: Instant::now().checked_sub(age).unwrap_or_else(Instant::now),
                stored_bytes: 0,
                away_bytes,
                uploaded_bytes: 0,
                fetched_bytes: 0,
                failures: 0,
                fetch_failures: 0,
            },
            runtime: Handle::current(),
            pause: TICK,
            not_before: Instant::now(),
            last_look: (Instant::now(), node.log.flushed().record_end),
            slots: Vec::new(),
            node,
            tier,
            archiver,
        };
        worker.publish();
        let ((finish, told), (end, ended)) = (mpsc::channel(), oneshot::channel());
        let thread = std::thread::Builder::new().name("archive".to_owned());
        let spawned = thread.spawn(move || {
            worker.run(&told);
            let _ = end.send(());
        });
        spawned.context("could not start the archive's thread")?;
        Ok(Archiving { finish, ended })
    }

    /// Archives what a server that has closed leaves, unless that takes longer than `limit`.
    pub async fn finish(self, limit: Duration) {
        let _ = self.finish.send(());
        if tokio::time::timeout(limit, self.ended).await.is_err() {
            tracing::warn!("shutdown_timeout passed before everything had been archived");
        }
    }
}

struct Worker {
    node: Arc<Node>,
    tier: Tier,
    archiver: Option<Archiver>,
    progress: ArchiveProgress,
    runtime: Handle,
    /// The pause after the next failure, and the end of the present one.
    pause: Duration,
    not_before: Instant,
    /// Where the log ended at the last tick.
    last_look: (Instant, Lsn),
    /// The slots of the archived state.
    slots: Vec<(SlotId, u64)>,
}

impl Worker {
    fn run(&mut self, finish: &mpsc::Receiver<()>) {
        let (mut expired, mut wait) = (Instant::now(), Duration::ZERO);
        loop {
            match finish.recv_timeout(wait) {
                Ok(()) => return self.archive(false),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => wait = TICK,
            }
            let is_cramped = self.make_room();
            if self.is_due(is_cramped) {
                self.archive(true);
                self.make_room();
            }
            if expired.elapsed() >= EXPIRY_INTERVAL {
                expired = Instant::now();
                self.tier.expire_fetched();
            }
            self.publish();
        }
    }

    /// Lets old files go, and returns whether the disk needs more room than that has made.
    fn make_room(&self) -> bool {
        let (Some(archiver), settings) = (&self.archiver, self.node.settings.get()) else {
            return false;
        };
        archiver.expire(now().saturating_sub(settings.archive_keep_time.as_secs()) + 1);
        let room = self
            .node
            .log
            .budget()
            .map(|budget| Room::of(&budget, &settings));
        let lacking = room.and_then(|room| archiver.evict(room));
        let report =
            |error: &DiskError| tracing::debug!("could not remove archived files: {error}");
        lacking.inspect_err(report).is_ok_and(|lacking| lacking > 0)
    }

    fn is_due(&mut self, is_cramped: bool) -> bool {
        let (log, settings) = (&self.node.log, self.node.settings.get());
        let (now, end) = (Instant::now(), log.flushed().record_end);
        let (then, end_then) = std::mem::replace(&mut self.last_look, (now, end));
        let backlog = Backlog {
            age: now - self.progress.as_of,
            bytes: end.since(self.node.archived_lsn().unwrap_or_default()),
            segment: log.layout().segment_size.bytes(),
            bytes_a_second: end.since(end_then) as f64 / (now - then).as_secs_f64(),
            slots_changed: self.node.slots.stored_generations() != self.slots,
            is_cramped,
        };
        let is_wanted = self.progress.state != ArchiveState::Archiving
            || backlog.is_due(&settings)
            || log.is_short_of_space();
        is_wanted && now >= self.not_before
    }

    fn archive(&mut self, decoder_runs: bool) {
        let Some(archiver) = &mut self.archiver else {
            return;
        };
        let (began, before) = (Instant::now(), self.progress.state);
        let (tier, log) = (self.tier.clone(), self.node.log.clone());
        let slots = self.node.slots.stored_generations();
        let take = move || snapshot(&tier, &log, now());
        let result = archiver.claim().and_then(|()| {
            let taken = match decoder_runs {
                true => self
                    .runtime
                    .block_on(self.node.logical.decoder().at_rest(take)),
                false => Ok(take()),
            };
            archiver.archive(taken.map_err(|error| ArchiveError::Decoder(error.to_string()))??)
        });
        let (url, error) = (
            &self.progress.url,
            result.as_ref().err().map(ToString::to_string),
        );
        let state = match result {
            Ok(()) => {
                if before != ArchiveState::Archiving {
                    tracing::info!("archiving to {url}");
                }
                (self.progress.as_of, self.pause, self.slots) = (began, TICK, slots);
                ArchiveState::Archiving
            }
            Err(error @ ArchiveError::Overtaken(_)) => return tracing::debug!("{error}"),
            Err(ArchiveError::Refused(why)) => {
                tracing::error!("this server stops archiving: {why}");
                self.archiver = None;
                ArchiveState::Refused
            }
            Err(why) => {
                // Errors name their object, so they differ from one attempt to the next.
                if before != ArchiveState::Failing || self.progress.failures.is_multiple_of(30) {
                    tracing::warn!("could not archive, and will try again: {why}");
                }
                self.not_before = Instant::now() + self.pause;
                self.pause = LONGEST_PAUSE.min(self.pause * 2);
                ArchiveState::Failing
            }
        };
        self.progress.failures += u64::from(error.is_some());
        (self.progress.state, self.progress.error) = (state, error);
    }

    fn publish(&mut self) {
        let progress = &mut self.progress;
        if let Some(totals) = self.archiver.as_ref().map(Archiver::totals) {
            progress.archived = totals.extent.map(|extent| (extent.timeline, extent.end));
            (progress.stored_bytes, progress.uploaded_bytes) =
                (totals.stored_bytes, totals.uploaded_bytes);
        }
        progress.away_bytes = self.tier.away_bytes();
        (progress.fetched_bytes, progress.fetch_failures) = self.tier.fetches();
        let is_over = progress.state == ArchiveState::Off && progress.away_bytes == 0;
        *self.node.stats.archive.lock() = (!is_over).then(|| progress.clone());
    }
}
