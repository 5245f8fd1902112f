//! Tells a primary's decoder whether anyone is waiting for it.
//!
//! Waking it at every flush takes about a tenth of a commit's CPU. While all that is written is for
//! databases without slots, it reads the WAL at intervals instead, and this is how it learns that
//! such a stretch has ended. Databases can share a bit, which only costs wake-ups.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use tokio::sync::Notify;
use walrelay_wal::database_bit;
use walrelay_wire::{Lsn, Oid};

#[derive(Default)]
pub struct Interest {
    databases: AtomicU64,
    until: AtomicU64,
    hurries: AtomicUsize,
    raised: Notify,
}

/// Has the decoder follow each flush, until it is dropped.
pub struct Hurry<'a>(&'a Interest);

impl Drop for Hurry<'_> {
    fn drop(&mut self) {
        self.0.hurries.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Interest {
    pub fn watch(&self, databases: impl Iterator<Item = Oid>) {
        let bits = databases.fold(0, |bits, database| bits | database_bit(database));
        self.databases.store(bits, Ordering::Release);
    }

    /// Notes records that end at `end`, for the databases with these bits.
    #[inline]
    pub(super) fn appended(&self, databases: u64, end: Lsn) {
        if self.databases.load(Ordering::Acquire) & databases != 0 {
            self.until.fetch_max(end.0, Ordering::AcqRel);
            self.raised.notify_one();
        }
    }

    pub fn hurry(&self) -> Hurry<'_> {
        self.hurries.fetch_add(1, Ordering::AcqRel);
        self.raised.notify_one();
        Hurry(self)
    }

    /// The end of the last record for a watched database, or the highest LSN during a hurry.
    pub fn until(&self) -> Lsn {
        match self.hurries.load(Ordering::Acquire) {
            0 => Lsn(self.until.load(Ordering::Acquire)),
            _ => Lsn::MAX,
        }
    }

    /// Ends once [`Interest::until`] may have risen since the last such wait ended.
    pub async fn raised(&self) {
        self.raised.notified().await;
    }
}
