//! Measures free space for a [`Budget`], and frees or withholds room when the disk runs short.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tokio::sync::Notify;
use walrelay_wire::Lsn;

use super::{Holder, Log};
use crate::storage::disk::{Budget, DiskError, DiskResult, STATE_FILE_RESERVE};
use crate::storage::retention;

#[derive(Default)]
pub(super) struct Pressure {
    /// How far the decoder has read, or zero while it decodes no database.
    decoded: AtomicU64,
    /// The WAL that the writer has stored of a batch that it has yet to publish.
    unpublished: AtomicU64,
    /// Whether another segment did not fit at the last [`Log::make_room`].
    short: AtomicBool,
    refused: Notify,
}

impl Log {
    /// Tells the log how far the decoder has read, so that it leaves room for decoding the rest.
    #[inline]
    pub fn note_decoded(&self, lsn: Option<Lsn>) {
        (self.0.pressure.decoded).store(lsn.unwrap_or(Lsn::INVALID).0, Ordering::Relaxed);
    }

    pub(super) fn note_unpublished(&self, bytes: u64) {
        self.0.pressure.unpublished.store(bytes, Ordering::Relaxed);
    }

    /// Measures the disk. Does blocking I/O.
    pub fn budget(&self) -> DiskResult<Budget> {
        let unpublished = self.0.pressure.unpublished.load(Ordering::Relaxed);
        let stored = self.flushed().record_end + unpublished;
        Ok(Budget {
            space: self.0.dir.space()?,
            segment: self.0.segments.size().bytes(),
            reserve: self.0.dir.reserve_bytes()?,
            undecoded: (self.decoded()).map(|lsn| stored.since(lsn)),
        })
    }

    fn decoded(&self) -> Option<Lsn> {
        Lsn(self.0.pressure.decoded.load(Ordering::Relaxed)).valid()
    }

    /// Fails as a full disk would, if another segment would take the decoder's room. A disk that
    /// cannot be measured is left to refuse by itself.
    pub(super) fn leave_room_for_decoder(&self) -> DiskResult<()> {
        if self.decoded().is_none() || !self.budget().is_ok_and(|budget| budget.shortfall() > 0) {
            return Ok(());
        }
        let reason = "No space left on device, beyond what logical decoding needs";
        let cause = io::Error::new(io::ErrorKind::StorageFull, reason);
        let path = self.0.segments.dir().path();
        Err(DiskError::io("add a segment to", path, cause))
    }

    pub(super) fn note_segment_refused(&self) {
        self.0.pressure.refused.notify_one();
    }

    /// Waits until a segment could not be prepared for lack of space. Only one task may wait.
    pub async fn segment_refused(&self) {
        self.0.pressure.refused.notified().await;
    }

    /// Whether there was no room for another segment when [`Log::make_room`] last looked.
    pub fn is_short_of_space(&self) -> bool {
        self.0.pressure.short.load(Ordering::Relaxed)
    }

    /// How much of the newest WAL the settings keep even on a full disk.
    pub fn firmly_kept(&self, budget: &Budget) -> u64 {
        let slot_pins = self.pinned_by(Holder::Slot).is_some();
        retention::kept_on_full_disk(&self.0.settings.get(), budget, slot_pins)
    }

    /// If another segment does not fit, or less than `min_free_space` is free, removes WAL that
    /// only `max_wal_size` keeps. Does blocking I/O.
    pub fn make_room(&self) -> DiskResult<()> {
        let budget = self.budget()?;
        let short = budget.shortfall() > 0;
        self.0.pressure.short.store(short, Ordering::Relaxed);
        if retention::free_space::lacking(&budget, &self.0.settings.get()) == 0 {
            return Ok(());
        }
        // Recovery reads from the durable mark on, so that WAL stays until the mark has moved.
        self.record_mark()?;
        let oldest = self.oldest();
        self.trim_within(Some(&budget))?;
        if self.oldest() > oldest {
            self.0.chores.segment_is_needed();
        }
        Ok(())
    }

    /// Whether the decoder, which has `buffered` bytes in memory, has room for a step. If need be
    /// it is given the segment that was prepared ahead, and then most of the reserve. Does blocking
    /// I/O.
    pub fn find_room_for_decoder(&self, buffered: u64) -> DiskResult<bool> {
        let dir = &self.0.dir;
        let fits = || !(dir.space()).is_ok_and(|space| !space.admits_decoding(buffered));
        if fits() {
            return Ok(true);
        }
        self.0.prepared.lock().discard()?;
        if !fits() {
            dir.shrink_reserve(STATE_FILE_RESERVE)?;
        }
        Ok(fits())
    }
}
