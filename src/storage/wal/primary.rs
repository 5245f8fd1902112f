//! The writing side of a primary's log: new records, and the transactions that they belong to.
//!
//! The buffer always stops at a record's end, so no part of a record is published without the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::sync::Notify;
use walrelay_wal::{Batch, Encoder};
use walrelay_wire::{FullXid, Lsn, TimelineId};

use super::Log;
use super::control::Tip;

#[derive(Clone)]
pub struct Primary(Arc<Shared>);

struct Shared {
    log: Log,
    timeline: TimelineId,
    transactions: Mutex<Transactions>,
    ended: Notify,
}

#[derive(Default)]
struct Transactions {
    running: BTreeSet<FullXid>,
    awaited: bool,
}

/// A transaction that has an identifier. Drop it once its commit or abort has been appended.
pub struct Running {
    primary: Primary,
    xid: FullXid,
}

impl Running {
    pub fn xid(&self) -> FullXid {
        self.xid
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut transactions = self.primary.0.transactions.lock();
        transactions.running.remove(&self.xid);
        if std::mem::take(&mut transactions.awaited) {
            self.primary.0.ended.notify_waiters();
        }
    }
}

impl Primary {
    /// Takes over a recovered log, and logs that the transactions of earlier runs have ended.
    pub fn new(log: Log) -> Primary {
        let primary = Primary(Arc::new(Shared {
            timeline: log.flushed().timeline,
            log,
            transactions: Mutex::default(),
            ended: Notify::new(),
        }));
        let mut batch = Batch::default();
        batch.nothing_running(primary.next_xid().xid());
        primary.append(&mut batch, true);
        primary
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    /// Where the next record will start.
    pub fn insert_lsn(&self) -> Lsn {
        self.log().layout().record_start(self.log().end())
    }

    /// Appends the records together and returns their end. With `flush`, the writer starts on them
    /// at once. This never waits: callers await [`Log::room`] before records that can wait.
    #[inline]
    pub fn append(&self, batch: &mut Batch, flush: bool) -> Lsn {
        let stats = &self.log().0.stats.wal;
        stats.records.add(batch.records() as u64);
        stats.bytes.add(batch.bytes() as u64);
        stats.commits.add(batch.commits() as u64);
        stats.aborts.add(batch.aborts() as u64);
        let end = self.encode(batch.bytes(), flush, |encoder, out| {
            encoder.append(batch, out);
            encoder.end()
        });
        self.log().interest().appended(batch.databases(), end);
        end
    }

    /// Ends the current segment, and returns what `pg_switch_wal` does. A flush of that position
    /// covers the whole segment.
    pub fn switch(&self) -> Lsn {
        self.encode(0, true, Encoder::switch)
    }

    /// `write` appends records of about `len` bytes.
    #[inline]
    fn encode(
        &self,
        len: usize,
        flush: bool,
        write: impl FnOnce(&mut Encoder, &mut BytesMut) -> Lsn,
    ) -> Lsn {
        let layout = self.log().layout();
        self.log().with_buffer(|buffer| {
            let mut encoder = Encoder::new(
                layout,
                self.0.timeline,
                buffer.tip.last_record,
                buffer.tip.end,
            );
            let with_page_headers = len + len / 128 + 64;
            let lsn = write(&mut encoder, buffer.bytes.out(with_page_headers));
            buffer.tip = Tip::at(encoder.last_record(), encoder.end());
            if flush {
                buffer.request();
            }
            lsn
        })
    }

    pub fn next_xid(&self) -> FullXid {
        FullXid(self.log().0.next_xid.load(Ordering::Acquire))
    }

    /// Gives a top-level transaction its identifier.
    pub fn begin(&self) -> Running {
        let mut transactions = self.0.transactions.lock();
        let xid = self.assign_subxid();
        transactions.running.insert(xid);
        Running {
            primary: self.clone(),
            xid,
        }
    }

    /// An identifier for a subtransaction of one that is [`Running`].
    pub fn assign_subxid(&self) -> FullXid {
        let advance = |xid| Some(FullXid(xid).next().0);
        let (Ok(xid) | Err(xid)) =
            self.log()
                .0
                .next_xid
                .fetch_update(Ordering::AcqRel, Ordering::Acquire, advance);
        FullXid(xid)
    }

    /// Waits until every transaction that is running now has logged its end.
    pub async fn running_ended(&self) {
        let limit = self.next_xid();
        loop {
            let ended = self.0.ended.notified();
            {
                let mut transactions = self.0.transactions.lock();
                if transactions
                    .running
                    .first()
                    .is_none_or(|&oldest| oldest >= limit)
                {
                    return;
                }
                transactions.awaited = true;
            }
            ended.await;
        }
    }
}
