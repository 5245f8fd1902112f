//! The decoder's thread: it steps the [`Engine`], runs commands on it between steps, and tells
//! readers where it is.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use walrelay_wire::{Cause, Lsn, PgError, PgResult};

use super::doze::{DOZE_TIME, Doze};
use super::engine::{Engine, Step, Synced};
use super::shortcut::{SharedEngine, Shortcut};
use super::{Command, OutputLimit, Published, READ_BYTES, View};
use crate::inline::Pollable;
use crate::storage::disk::DiskResult;
use crate::storage::wal::{Flushed, Holder, Log, Mode};

/// A checkpoint bounds what a crash makes the decoder read again, and the WAL that it pins.
const CHECKPOINT_BYTES: u64 = 128 << 20;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The free space is measured after this much WAL, so that small commits do not each pay for it.
const MEASURE_BYTES: u64 = 64 << 10;
/// How often a decoder that has no room looks for some.
const STALL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Worker {
    pub open: Box<dyn Fn() -> PgResult<Engine> + Send>,
    pub log: Log,
    pub published: Arc<Published>,
    pub commands: mpsc::Receiver<Command>,
    pub limit: watch::Receiver<OutputLimit>,
    pub runtime: Handle,
}

/// The thread's state while one engine is open, which lasts until an error, a fork or shutdown.
struct Run<'a> {
    shared: &'a Arc<SharedEngine>,
    engine: MutexGuard<'a, Engine>,
    flushed: watch::Receiver<Flushed>,
    syncing: Option<JoinHandle<DiskResult<Synced>>>,
    /// When the next checkpoint is due, or decoding is tried again after an error.
    timer: std::pin::Pin<Box<Sleep>>,
    paused: bool,
    doze: Doze,
    /// An error has been reported, and the engine has not caught up since.
    recovering: bool,
    /// The disk is known to have room for decoding up to here.
    room_until: Lsn,
    /// There is WAL to decode, and no room for it.
    stalled: bool,
    /// Where the previous engine ran out of disk space. Cleared once this one has passed that
    /// position.
    full_at: Option<Lsn>,
}

enum Event {
    Wal,
    Dozed,
    Timer,
    Synced(DiskResult<Synced>),
    Command(Option<Command>),
}

enum End {
    Forked,
    Stopped,
}

impl Published {
    /// Publishes what the engine has done. The view goes first, so that a reader who sees the new
    /// position also sees any stop marker before it.
    pub(super) fn follow(&self, engine: &mut Engine) {
        if engine.take_changed() {
            self.view
                .send_modify(|view| view.databases = engine.databases());
        }
        self.copy_points(engine);
        let position = engine.position();
        self.position
            .send_if_modified(|known| std::mem::replace(known, position) != position);
    }

    /// Publishes an engine that has just recovered. The position goes first, so that no reader of
    /// the reopened change logs sees the position of the engine before.
    pub(super) fn open(&self, engine: &Engine) {
        self.waits_at.send_replace(None);
        self.copy_points(engine);
        self.position.send_replace(engine.position());
        self.view.send_modify(|view| {
            *view = View {
                epoch: view.epoch + 1,
                timeline: engine.timeline(),
                databases: engine.databases(),
                failure: view.failure.take(),
                unopened: false,
            }
        });
    }

    fn copy_points(&self, engine: &Engine) {
        let mut known = self.points.lock();
        if known.last() != engine.points().last() {
            *known = engine.points().to_vec();
        }
    }

    fn set_stalled(&self, stalled: bool) {
        if self.stalled.borrow().is_some() != stalled {
            (self.stalled).send_replace(stalled.then(std::time::Instant::now));
        }
    }

    fn set_failure(&self, failure: Option<PgError>) {
        self.view.send_if_modified(|view| {
            let changed = view.failure != failure;
            view.failure = failure;
            changed
        });
    }
}

impl Worker {
    pub fn run(mut self, mut engine: Engine) {
        let runtime = self.runtime.clone();
        let _context = runtime.enter();
        let (mut paused, mut full_at) = (false, None);
        loop {
            let delay = if paused {
                RETRY_INTERVAL
            } else {
                CHECKPOINT_INTERVAL
            };
            let shared = Arc::new(SharedEngine {
                engine: Mutex::new(engine),
                failure: Mutex::default(),
            });
            let mut run = Run {
                shared: &shared,
                engine: shared.engine.lock(),
                flushed: self.log.subscribe(),
                syncing: None,
                timer: Box::pin(sleep_until(Instant::now() + delay)),
                paused,
                doze: Doze::default(),
                recovering: true,
                room_until: Lsn::INVALID,
                stalled: false,
                full_at: full_at.take(),
            };
            let ended = self.serve(&mut run);
            if let Some(syncing) = &mut run.syncing {
                // Recovery does not depend on its result, only on its being over.
                drop(runtime.block_on(crate::blocking::joined(syncing)));
            }
            paused = match ended {
                Ok(End::Stopped) => return,
                Ok(End::Forked) => false,
                Err(error) => {
                    if error.is(Cause::DiskFull) {
                        full_at = Some(run.engine.position());
                        self.published.set_stalled(true);
                    }
                    self.fail(error);
                    true
                }
            };
            let _pin = self.log.pin_at_least(Lsn::INVALID, Holder::Decoder);
            let frontier = run.engine.frontier();
            drop(run);
            drop(shared);
            engine = loop {
                match (self.open)() {
                    Ok(engine) => break engine.after(&frontier),
                    Err(error) => self.fail(error),
                }
                paused = true;
                self.published.view.send_modify(|view| view.unopened = true);
                if !self.refuse_commands() {
                    return;
                }
            };
            self.published.open(&engine);
        }
    }

    fn fail(&self, error: PgError) {
        tracing::error!(
            "logical decoding failed, and will start again from its checkpoint: {error}"
        );
        self.published.set_failure(Some(error));
    }

    /// After a failed recovery, answers commands with the error until it is time to try again.
    /// Returns false at shutdown.
    fn refuse_commands(&mut self) -> bool {
        let refuse = async { while let Some(Command::Run(_)) = self.commands.recv().await {} };
        self.runtime
            .block_on(tokio::time::timeout(RETRY_INTERVAL, refuse))
            .is_err()
    }

    fn serve(&mut self, run: &mut Run) -> PgResult<End> {
        loop {
            run.flushed.mark_unchanged();
            let limit = *self.limit.borrow_and_update();
            run.stalled = !run.paused && !run.has_room(limit.end())?;
            let waits = run.paused || run.stalled;
            let step = if waits {
                Step::Idle
            } else {
                run.engine.step(limit)?
            };
            let caught_up = step == Step::Idle && !waits;
            run.approach_failure(caught_up)?;
            self.log.note_decoded(run.engine.read_upto());
            if caught_up && std::mem::take(&mut run.recovering) {
                self.published.set_failure(None);
            }
            self.published.follow(&mut run.engine);
            (self.published).set_stalled(run.stalled || run.full_at.is_some());
            let is_held = caught_up && limit.end() < run.flushed.borrow().record_end;
            let waits_at = is_held.then_some(limit);
            if *self.published.waits_at.borrow() != waits_at {
                self.published.waits_at.send_replace(waits_at);
            }
            if step == Step::Forked {
                return Ok(End::Forked);
            }
            if run.syncing.is_none() && run.engine.unsaved_bytes() >= CHECKPOINT_BYTES {
                run.checkpoint()?;
            }
            let event = self.wait(run, step);
            if let Some(error) = run.shared.failure.lock().take() {
                // A command that came at the same time is dropped, unless it is the one to stop.
                return match event {
                    Event::Command(None | Some(Command::Stop(_))) => Ok(End::Stopped),
                    _ => Err(error),
                };
            }
            match event {
                Event::Wal => {}
                Event::Dozed => run.doze.woke(self.log.flushed().record_end),
                Event::Timer if run.paused => run.paused = false,
                Event::Timer => run.checkpoint()?,
                Event::Synced(synced) => {
                    run.syncing = None;
                    run.engine.finish_checkpoint(synced?)?;
                }
                Event::Command(Some(Command::Run(command))) => {
                    command(&mut run.engine, &self.published)?
                }
                Event::Command(Some(Command::Stop(_done))) => {
                    if let Err(error) = run.engine.checkpoint() {
                        tracing::error!("the decoder's last checkpoint failed: {error}");
                    }
                    return Ok(End::Stopped);
                }
                Event::Command(None) => return Ok(End::Stopped),
            }
        }
    }

    /// Waits for the next event. The engine is unlocked meanwhile.
    fn wait(&mut self, run: &mut Run, step: Step) -> Event {
        // Whatever stores the state waits for a checkpoint that is doing so.
        let free = run.syncing.is_none();
        let timed = run.paused || (free && run.engine.unsaved_bytes() > 0);
        // With nothing to decode there is still a relay's timeline to follow.
        let awake = !run.paused && (!run.engine.is_idle() || self.log.mode() == Mode::Relay);
        // What a relay's WAL is for shows only when it is decoded.
        if self.log.mode() == Mode::Primary {
            run.doze
                .observe(run.engine.position(), self.log.interest().until());
        }
        let dozes = awake && run.doze.dozes();
        let stalled = run.stalled;
        // Steps that the receiver takes cannot start the checkpoint's timer.
        let is_routine = step == Step::Idle && free && (timed || run.engine.is_idle());
        let shortcut = is_routine.then(|| self.shortcut(run)).flatten();
        let Run {
            engine,
            syncing,
            flushed,
            timer,
            ..
        } = run;
        let synced = async {
            match syncing {
                Some(syncing) => crate::blocking::joined(syncing).await,
                None => pending().await,
            }
        };
        let new_wal = async {
            match shortcut {
                Some(shortcut) => Pollable::new(shortcut.flush_needs_thread()).await,
                None => drop(flushed.changed().await),
            }
        };
        let next = async {
            tokio::select! {
                biased;
                synced = synced => Event::Synced(synced),
                command = self.commands.recv(), if free => Event::Command(command),
                () = timer, if timed => Event::Timer,
                () = async {}, if step == Step::Decoded => Event::Wal,
                () = new_wal, if awake && !dozes => Event::Wal,
                () = self.log.interest().raised(), if dozes => Event::Wal,
                () = async { sleep(DOZE_TIME).await }, if dozes => Event::Dozed,
                () = async { sleep(STALL_INTERVAL).await }, if stalled => Event::Wal,
                Ok(()) = self.limit.changed() => Event::Wal,
            }
        };
        MutexGuard::unlocked(engine, || self.runtime.block_on(next))
    }

    /// What lets a relay's receiver take the next steps, unless the run has some trouble.
    fn shortcut(&self, run: &Run) -> Option<Shortcut> {
        let is_offered = self.log.mode() == Mode::Relay
            && !(run.paused || run.stalled || run.recovering || run.full_at.is_some())
            && !run.engine.may_wait_for_upstream();
        is_offered.then(|| Shortcut {
            shared: run.shared.clone(),
            log: self.log.clone(),
            published: self.published.clone(),
            flushed: run.flushed.clone(),
            limit: self.limit.clone(),
            room_until: run.room_until,
        })
    }
}

impl Run<'_> {
    /// Whether the disk has room for the next step. The decoder waits when it has not, because a
    /// failed write would close the change logs to the consumers that can free space.
    fn has_room(&mut self, limit: Lsn) -> PgResult<bool> {
        let position = self.engine.position();
        if position < self.room_until || !self.engine.has_new_wal(limit) {
            return Ok(true);
        }
        let found = self.engine.find_room()?;
        if found {
            self.room_until = position + MEASURE_BYTES;
        }
        Ok(found)
    }

    /// A large record or a quota can fail a write that seemed to have room. This makes a checkpoint
    /// just before the place of the last such failure, so that consumers can confirm what precedes
    /// it and free its space.
    fn approach_failure(&mut self, caught_up: bool) -> PgResult<()> {
        let position = self.engine.position();
        self.full_at = self.full_at.filter(|&at| position <= at && !caught_up);
        let is_near = (self.full_at).is_some_and(|at| at.since(position) <= READ_BYTES as u64);
        if is_near && self.syncing.is_none() && self.engine.unsaved_bytes() > 0 {
            self.engine.make_room()?;
        }
        Ok(())
    }

    /// Starts a checkpoint. Another thread syncs its files while decoding goes on, so commits do
    /// not wait for that.
    fn checkpoint(&mut self) -> PgResult<()> {
        self.timer
            .as_mut()
            .reset(Instant::now() + CHECKPOINT_INTERVAL);
        if let Some(checkpoint) = self.engine.begin_checkpoint()? {
            self.syncing = Some(tokio::task::spawn_blocking(|| checkpoint.sync()));
        }
        Ok(())
    }
}
