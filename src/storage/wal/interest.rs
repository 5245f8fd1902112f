//! Tells a primary's decoder when it must follow each flush.
//!
//! Waking the decoder at every flush takes about a tenth of a commit's CPU. So while only databases
//! without slots are written to, it reads the WAL at intervals. A record for a watched database, or
//! a caller that waits for the decoder, ends that. Databases can share a bit, which only costs
//! wake-ups.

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

/// Makes the decoder follow each flush, for as long as this guard lives.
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

    /// How far the decoder should read at once: to the last record of a watched database, or
    /// without limit while a [`Hurry`] exists.
    pub fn until(&self) -> Lsn {
        match self.hurries.load(Ordering::Acquire) {
            0 => Lsn(self.until.load(Ordering::Acquire)),
            _ => Lsn::MAX,
        }
    }

    /// Waits until [`Interest::until`] may have risen since the last call.
    pub async fn raised(&self) {
        self.raised.notified().await;
    }
}
