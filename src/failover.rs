//! Failover safety: the limit on logical output, and the order of the steps at a fork.
//!
//! It guarantees two things, whenever the process crashes:
//!
//! 1. A logical slot that is valid after a fork was sent nothing past that fork.
//! 2. While the limit is `UpTo(lsn)`, a fork at or after `lsn` invalidates only the slots that had
//!    been sent more before the limit was set.
//!
//! How far a slot was sent is exact in memory, but is not saved before each send. What is saved
//! first is that the slot is streaming. After a crash such a slot counts as sent all that it could
//! have been: up to the stored limit, or the whole log if none is stored. So the [`Gate`] stores a
//! limit before the decoder may use it, and never stores one that a sender could still pass.
//!
//! Everything here does blocking I/O and uses no task or clock. The receiver's tasks call it, and
//! so do the tests that run it on a faulty disk.

mod fork;
mod restored;
mod stored;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::sync::watch;
use walrelay_wire::{Lsn, PgResult, TimelineId};

pub use self::fork::Switch;
pub use self::restored::note_restored;
pub use self::stored::{LIMIT_FILE, stored_limit};
pub use crate::capture::decode::OutputLimit;
use crate::capture::decode::{self, Frontier};
use crate::settings::Settings;
use crate::slots::Slots;
use crate::storage::disk::{Dir, DiskResult, unless_full};
use crate::storage::wal::{Log, Mode};

/// The only writer of the [`OutputLimit`], in memory and on disk.
#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    dir: Dir,
    log: Log,
    slots: Slots,
    limit: watch::Sender<OutputLimit>,
    /// Held through each change of the limit, and through a whole fork.
    changing: Mutex<()>,
    is_restored: AtomicBool,
}

impl Gate {
    /// Accounts for what slots may have been sent before a crash, and takes over the stored limit.
    /// It must run before any slot is read.
    pub fn recover(dir: &Dir, log: &Log, slots: &Slots, settings: &Settings) -> DiskResult<Gate> {
        let stored = stored_limit(dir)?;
        // A standby's position can lie inside a record, and its timeline would fork before that
        // record. No part of such a record was sent.
        slots.end_interrupted_streams(|| log.record_end_by(stored.unwrap_or(Lsn::MAX)));
        unless_full(slots.save_now())?;
        let is_held = !settings.synchronized_standby_slots.is_empty();
        let limit = match stored.and_then(Lsn::valid) {
            _ if !is_held || log.mode() == Mode::Primary => OutputLimit::Open,
            Some(lsn) => OutputLimit::UpTo(lsn),
            None => OutputLimit::Closed,
        };
        let gate = Gate(Arc::new(Shared {
            dir: dir.clone(),
            log: log.clone(),
            slots: slots.clone(),
            limit: watch::Sender::new(limit),
            changing: Mutex::default(),
            is_restored: restored::has_restored(dir)?.into(),
        }));
        if !is_held {
            gate.remove_stored()?;
        }
        Ok(gate)
    }

    /// The present limit. It never blocks.
    pub fn limit(&self) -> OutputLimit {
        *self.0.limit.borrow()
    }

    /// For the decoder, which obeys the limit. It never blocks.
    pub fn subscribe(&self) -> watch::Receiver<OutputLimit> {
        self.0.limit.subscribe()
    }

    /// Lets all output through.
    pub fn open(&self) -> PgResult<()> {
        let _changing = self.0.changing.lock();
        self.0.log.check_not_failed()?;
        self.remove_stored()?;
        self.publish(OutputLimit::Open);
        Ok(())
    }

    /// The first step in holding output back: stops the decoder wherever it is. The caller then
    /// asks the decoder how far it has been, and passes that to [`Gate::hold_at`].
    pub fn close(&self) {
        let _changing = self.0.changing.lock();
        if self.limit() == OutputLimit::Open {
            self.publish(OutputLimit::Closed);
        }
    }

    /// Gives a closed gate its first limit, which covers all that senders may already hold. The
    /// decoder must have reported `frontier` after the gate closed.
    pub fn hold_at(&self, frontier: &Frontier) -> PgResult<()> {
        let _changing = self.0.changing.lock();
        if self.limit() != OutputLimit::Closed {
            return Ok(());
        }
        // After a fork, the same position stands for WAL that no standby is known to have.
        if frontier.history.timeline() != self.0.log.flushed().timeline {
            return Err(decode::interrupted());
        }
        // A slot can have been sent more in an earlier run, which the new limit does not cover.
        self.0.slots.save_sent_upto()?;
        self.set(frontier.lsn)
    }

    /// Raises the limit to `lsn`, which every named standby had while the log was on `timeline`.
    /// It does nothing if the log has left that timeline since, or if the gate is open or closed.
    pub fn raise(&self, timeline: TimelineId, lsn: Lsn) -> PgResult<()> {
        let _changing = self.0.changing.lock();
        let is_higher = matches!(self.limit(), OutputLimit::UpTo(limit) if limit < lsn);
        if is_higher && timeline == self.0.log.flushed().timeline {
            self.set(lsn)?;
        }
        Ok(())
    }

    /// Stores a limit, and only then lets the decoder use it.
    fn set(&self, lsn: Lsn) -> PgResult<()> {
        // A log that failed in a fork may be found on the new timeline at the next start, and a
        // position on the old one would then let the wrong WAL through.
        self.0.log.check_not_failed()?;
        self.store(lsn)?;
        self.publish(OutputLimit::UpTo(lsn));
        Ok(())
    }

    fn publish(&self, limit: OutputLimit) {
        (self.0.limit).send_if_modified(|known| std::mem::replace(known, limit) != limit);
    }
}
