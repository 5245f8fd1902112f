//! Pins, with which readers keep WAL from being removed, and the removal of old segments.
//!
//! [`retention::plan`] decides what goes. It is asked under the lock on the pins, so a new pin
//! either counts in the plan or sees that its WAL is gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::Log;
use crate::storage::disk::{Budget, DiskResult};
use crate::storage::retention::{self, Holder, LogPositions};

struct Held {
    holder: Holder,
    lsn: AtomicU64,
    /// The holder has read the WAL before this, and pins it only in case of a crash.
    read: AtomicU64,
}

impl Held {
    fn lsn(&self) -> Lsn {
        Lsn(self.lsn.load(Ordering::Relaxed))
    }
}

pub(super) struct Pins {
    oldest: Lsn,
    held: HashMap<u64, Arc<Held>>,
    next_id: u64,
}

impl Pins {
    pub fn new(oldest: Lsn) -> Pins {
        Pins {
            oldest,
            held: HashMap::new(),
            next_id: 0,
        }
    }

    fn iter(&self) -> impl Iterator<Item = (Holder, Lsn)> {
        self.held.values().map(|held| (held.holder, held.lsn()))
    }

    /// Moves pins back to `end`, after a fork has discarded the WAL past it.
    pub fn rewind(&mut self, end: Lsn) {
        for held in self.held.values() {
            held.lsn.fetch_min(end.0, Ordering::Relaxed);
        }
    }
}

/// Keeps the WAL from a position on, until it is dropped.
pub struct Pin {
    log: Log,
    id: u64,
    held: Arc<Held>,
}

impl Pin {
    pub fn lsn(&self) -> Lsn {
        self.held.lsn()
    }

    /// Lets go of the WAL before `lsn`. A pin never moves back.
    #[inline]
    pub fn advance(&self, lsn: Lsn) {
        self.held.lsn.fetch_max(lsn.0, Ordering::Relaxed);
    }

    /// Says that the WAL before `lsn` need not stay in the page cache for this holder.
    #[inline]
    pub fn has_read(&self, lsn: Lsn) {
        self.held.read.store(lsn.0, Ordering::Relaxed);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.log.0.pins.lock().held.remove(&self.id);
    }
}

impl Log {
    /// The first position that can be read.
    pub fn oldest(&self) -> Lsn {
        self.0.pins.lock().oldest
    }

    /// Fails with 58P01 if `lsn` has been removed.
    pub fn pin(&self, lsn: Lsn, holder: Holder) -> PgResult<Pin> {
        let pin = self.pin_at_least(lsn, holder);
        if pin.lsn() > lsn {
            Err(self.removed(lsn))
        } else {
            Ok(pin)
        }
    }

    /// Pins `lsn`, or the oldest WAL if that has been removed.
    pub fn pin_at_least(&self, lsn: Lsn, holder: Holder) -> Pin {
        let mut pins = self.0.pins.lock();
        let held = Arc::new(Held {
            holder,
            lsn: AtomicU64::new(lsn.max(pins.oldest).0),
            read: AtomicU64::new(0),
        });
        let id = pins.next_id;
        pins.next_id += 1;
        pins.held.insert(id, held.clone());
        Pin {
            log: self.clone(),
            id,
            held,
        }
    }

    /// The oldest position that a kind of holder has pinned.
    pub fn pinned_by(&self, holder: Holder) -> Option<Lsn> {
        let pins = self.0.pins.lock();
        pins.iter()
            .filter(|pin| pin.0 == holder)
            .map(|pin| pin.1)
            .min()
    }

    /// The oldest position that the holder of a pin has yet to read.
    pub(super) fn first_unread(&self) -> Lsn {
        let pins = self.0.pins.lock();
        let unread = |held: &Arc<Held>| held.lsn().max(Lsn(held.read.load(Ordering::Relaxed)));
        pins.held.values().map(unread).min().unwrap_or(Lsn::MAX)
    }

    pub(super) fn removed(&self, lsn: Lsn) -> PgError {
        let name = self.0.segments.name(&self.history(), lsn);
        PgError::new(
            SqlState::UNDEFINED_FILE,
            format!("requested WAL segment {name} has already been removed"),
        )
    }

    /// The log's positions, for asking [`retention::plan`] about slots. It does not wait for the
    /// control file's lock, so it leaves out where recovery starts, and the plan removes no WAL.
    pub fn positions(&self) -> LogPositions<'static> {
        LogPositions {
            segment_size: self.0.segments.size(),
            oldest: Lsn::INVALID,
            recovery_start: Lsn::INVALID,
            flushed: self.flushed().lsn,
            pins: &[],
            slots: &[],
        }
    }

    /// Removes the segments that nobody needs. Does blocking I/O.
    pub fn trim(&self) -> DiskResult<()> {
        self.trim_within(None)
    }

    /// As [`Log::trim`], but removes more if `budget` shows that the disk is short.
    pub(super) fn trim_within(&self, budget: Option<&Budget>) -> DiskResult<()> {
        let (positions, settings) = (self.positions(), self.0.settings.get());
        let (mut before, mut oldest) = (Lsn::INVALID, Lsn::INVALID);
        // The control file goes first, because a crash can undo any of the removals that follow.
        self.update_control(|control| {
            let mut pins = self.0.pins.lock();
            let pinned: Vec<_> = pins.iter().collect();
            let positions = LogPositions {
                oldest: pins.oldest,
                recovery_start: control.scan_start(),
                pins: &pinned,
                ..positions
            };
            pins.oldest = retention::plan(&positions, &settings, budget).wal_from;
            (before, oldest) = (control.oldest, pins.oldest);
            control.oldest = oldest;
        })?;
        if oldest > before {
            let segments = &self.0.segments;
            for (name, _) in segments.list()?.iter().filter(|(_, start)| *start < oldest) {
                segments.dir().remove(name)?;
                self.0.stats.wal.segments_removed.increment();
            }
            tracing::debug!(%oldest, "removed old WAL");
        }
        Ok(())
    }
}
