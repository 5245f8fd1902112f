//! Which WAL is kept: the newest `max_wal_size` and `wal_keep_size`, and all that is pinned.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::Log;
use crate::storage::disk::DiskResult;

/// Who keeps WAL from being removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    Slot,
    /// Gives way to `max_slot_wal_keep_size`, after which its reads fail.
    Sender,
    Backup,
    Decoder,
}

impl Holder {
    pub const ALL: [Holder; 4] = [
        Holder::Slot,
        Holder::Sender,
        Holder::Backup,
        Holder::Decoder,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Holder::Slot => "slot",
            Holder::Sender => "sender",
            Holder::Backup => "backup",
            Holder::Decoder => "decoder",
        }
    }
}

struct Held {
    holder: Holder,
    lsn: AtomicU64,
    /// The holder will read what lies before this only after a crash.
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

    /// Brings pins that a fork left past the end of the log back to it.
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

    /// The oldest position that somebody has yet to read.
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

    /// The start of the segment that is `bytes` behind the flush position.
    fn behind(&self, bytes: u64) -> Lsn {
        self.0
            .segments
            .size()
            .start(self.flushed().lsn.saturating_sub(bytes))
    }

    /// WAL from here on is kept for everyone, unless [`Log::make_room`] has to remove some.
    pub fn always_kept(&self) -> Lsn {
        let settings = self.0.settings.get();
        self.behind(settings.max_wal_size.max(settings.wal_keep_size))
    }

    /// WAL before here is kept for no consumer, if `max_slot_wal_keep_size` is set.
    pub fn slot_horizon(&self) -> Option<Lsn> {
        let cap = self.0.settings.get().max_slot_wal_keep_size?;
        Some(self.behind(cap).min(self.always_kept()))
    }

    /// Removes the segments that nobody needs. Blocks.
    pub fn trim(&self) -> DiskResult<()> {
        self.remove_before(self.always_kept())
    }

    /// Removes the segments before `kept` that nobody has pinned.
    pub(super) fn remove_before(&self, kept: Lsn) -> DiskResult<()> {
        let horizon = self.slot_horizon().unwrap_or_default();
        let (mut before, mut oldest) = (Lsn::INVALID, Lsn::INVALID);
        // The control file goes first, because a crash undoes any of the removals that follow.
        self.update_control(|control| {
            let mut pins = self.0.pins.lock();
            let needed = pins.iter().map(|(holder, lsn)| match holder {
                Holder::Sender => lsn.max(horizon),
                _ => lsn,
            });
            let needed = needed.fold(kept.min(control.scan_start()), Lsn::min);
            pins.oldest = pins.oldest.max(self.0.segments.size().start(needed));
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
