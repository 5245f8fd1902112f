//! The registry of senders, and what each has read and sent.
//!
//! Positions are visible at once. IO is counted in plain fields that the sender owns, and becomes
//! visible when it flushes: every [`FLUSH_INTERVAL`] while dirty, and when it leaves.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use walrelay_wire::replication::StatusUpdate;
use walrelay_wire::{FullXid, Lsn, Timestamp};

use super::Stats;
use super::lag::LagTracker;
use crate::backend::{Backend, Pid};

/// How long a sender's counts may stay unpublished.
pub const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderKind {
    Physical,
    Logical,
}

impl SenderKind {
    pub const ALL: [SenderKind; 2] = [SenderKind::Physical, SenderKind::Logical];

    pub fn as_str(self) -> &'static str {
        ["physical", "logical"][self as usize]
    }
}

/// Where a sender's bytes came from, whether WAL or change log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadSource {
    Memory,
    Disk,
}

impl ReadSource {
    pub const ALL: [ReadSource; 2] = [ReadSource::Memory, ReadSource::Disk];

    pub fn as_str(self) -> &'static str {
        ["memory", "disk"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SenderState {
    #[default]
    Startup,
    Catchup,
    Streaming,
    Backup,
    Stopping,
}

impl SenderState {
    pub fn as_str(self) -> &'static str {
        ["startup", "catchup", "streaming", "backup", "stopping"][self as usize]
    }
}

/// How far a consumer has written, flushed and applied. `0/0` where it has not said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Positions {
    pub write: Lsn,
    pub flush: Lsn,
    pub apply: Lsn,
}

impl Positions {
    pub fn to_array(self) -> [Lsn; 3] {
        [self.write, self.flush, self.apply]
    }
}

impl From<[Lsn; 3]> for Positions {
    fn from([write, flush, apply]: [Lsn; 3]) -> Positions {
        Positions {
            write,
            flush,
            apply,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reads {
    pub count: u64,
    pub bytes: u64,
    pub time: Duration,
}

impl AddAssign for Reads {
    #[inline]
    fn add_assign(&mut self, more: Reads) {
        self.count += more.count;
        self.bytes += more.bytes;
        self.time += more.time;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SenderIo {
    reads: [Reads; 2],
    pub sent_bytes: u64,
    pub sent_messages: u64,
    pub wakeups: u64,
}

impl SenderIo {
    pub fn reads_from(&self, source: ReadSource) -> Reads {
        self.reads[source as usize]
    }

    /// Reads from memory and disk together.
    pub fn reads(&self) -> Reads {
        let [mut memory, disk] = self.reads;
        memory += disk;
        memory
    }
}

impl AddAssign for SenderIo {
    fn add_assign(&mut self, more: SenderIo) {
        self.reads[0] += more.reads[0];
        self.reads[1] += more.reads[1];
        self.sent_bytes += more.sent_bytes;
        self.sent_messages += more.sent_messages;
        self.wakeups += more.wakeups;
    }
}

#[derive(Clone)]
pub struct SenderSnapshot {
    pub backend: Arc<Backend>,
    pub kind: SenderKind,
    pub slot: Option<String>,
    pub state: SenderState,
    pub sent: Lsn,
    pub acknowledged: Positions,
    /// Of write, flush and apply.
    pub lag: [Option<Duration>; 3],
    /// By the consumer's clock.
    pub reply_time: Option<Timestamp>,
    pub xmin: Option<FullXid>,
    pub io: SenderIo,
}

struct Entry {
    /// Complete but for the lags, which depend on when they are read.
    status: SenderSnapshot,
    trackers: [LagTracker; 3],
}

#[derive(Default)]
pub(super) struct Registry {
    live: BTreeMap<Pid, Arc<Mutex<Entry>>>,
    totals: [SenderIo; 2],
    since_reset: SenderIo,
}

impl Registry {
    pub(super) fn reset(&mut self) {
        self.since_reset = SenderIo::default();
    }
}

impl Stats {
    /// Lists a sender until the result is dropped. A connection has one at a time.
    pub fn register_sender(
        &self,
        backend: Arc<Backend>,
        kind: SenderKind,
        slot: Option<String>,
    ) -> SenderStats {
        let pid = backend.pid;
        let status = SenderSnapshot {
            backend,
            kind,
            slot,
            state: SenderState::Startup,
            sent: Lsn::INVALID,
            acknowledged: Positions::default(),
            lag: [None; 3],
            reply_time: None,
            xmin: None,
            io: SenderIo::default(),
        };
        let trackers = Default::default();
        let entry = Arc::new(Mutex::new(Entry { status, trackers }));
        self.senders.lock().live.insert(pid, entry.clone());
        SenderStats {
            stats: self.clone(),
            entry,
            unflushed: SenderIo::default(),
            dirty: false,
        }
    }

    /// The live senders, by pid.
    pub fn senders(&self) -> Vec<SenderSnapshot> {
        let entries: Vec<_> = self.senders.lock().live.values().cloned().collect();
        entries.iter().map(|e| e.lock().snapshot()).collect()
    }

    pub fn sender(&self, pid: Pid) -> Option<SenderSnapshot> {
        let entry = self.senders.lock().live.get(&pid).cloned()?;
        Some(entry.lock().snapshot())
    }

    /// The IO of all senders of a kind since the server started, departed ones included.
    pub fn sender_totals(&self, kind: SenderKind) -> SenderIo {
        self.senders.lock().totals[kind as usize]
    }

    /// The IO of all senders since `pg_stat_io` was reset.
    pub fn sender_io_since_reset(&self) -> SenderIo {
        self.senders.lock().since_reset
    }
}

impl Entry {
    fn snapshot(&self) -> SenderSnapshot {
        let now = Instant::now();
        SenderSnapshot {
            lag: self.trackers.each_ref().map(|tracker| tracker.lag(now)),
            ..self.status.clone()
        }
    }
}

/// A sender's own handle on its statistics.
pub struct SenderStats {
    stats: Stats,
    entry: Arc<Mutex<Entry>>,
    unflushed: SenderIo,
    dirty: bool,
}

impl SenderStats {
    #[inline]
    pub fn read(&mut self, source: ReadSource, bytes: u64, time: Duration) {
        self.unflushed.reads[source as usize] += Reads {
            count: 1,
            bytes,
            time,
        };
        self.dirty = true;
    }

    #[inline]
    pub fn sent(&mut self, bytes: u64, messages: u64) {
        self.unflushed.sent_bytes += bytes;
        self.unflushed.sent_messages += messages;
        self.dirty = true;
    }

    /// Counts a wake-up for new data.
    #[inline]
    pub fn woke(&mut self) {
        self.unflushed.wakeups += 1;
        self.dirty = true;
    }

    #[inline]
    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    pub fn flush(&mut self) {
        if !std::mem::take(&mut self.dirty) {
            return;
        }
        let io = std::mem::take(&mut self.unflushed);
        let kind = {
            let status = &mut self.entry.lock().status;
            status.io += io;
            status.kind
        };
        let mut registry = self.stats.senders.lock();
        registry.totals[kind as usize] += io;
        registry.since_reset += io;
    }

    /// Begins another stream on the same connection: positions start afresh and IO carries on.
    pub fn begin_stream(&mut self, kind: SenderKind, slot: Option<String>) {
        self.flush();
        let Entry { status, trackers } = &mut *self.entry.lock();
        (status.kind, status.slot) = (kind, slot);
        (status.sent, status.acknowledged) = Default::default();
        *trackers = Default::default();
    }

    pub fn set_state(&self, state: SenderState) {
        self.entry.lock().status.state = state;
    }

    pub fn set_xmin(&self, xmin: Option<FullXid>) {
        self.entry.lock().status.xmin = xmin;
    }

    /// Records, once per batch, that all up to `lsn` is sent. Lag is measured from `now`.
    pub fn set_sent(&self, lsn: Lsn, now: Instant) {
        let Entry { status, trackers } = &mut *self.entry.lock();
        status.sent = lsn;
        trackers.iter_mut().for_each(|t| t.sample(lsn, now));
    }

    pub fn feedback(&self, update: &StatusUpdate, now: Instant) {
        let Entry { status, trackers } = &mut *self.entry.lock();
        let positions = [update.write, update.flush, update.apply];
        let idle = status.acknowledged.to_array() == positions;
        for (tracker, lsn) in trackers.iter_mut().zip(positions) {
            tracker.acknowledge(lsn, now);
            if idle {
                tracker.settle();
            }
        }
        status.acknowledged = positions.into();
        status.reply_time = Some(update.sent);
    }
}

impl Drop for SenderStats {
    fn drop(&mut self) {
        self.flush();
        let pid = self.entry.lock().status.backend.pid;
        self.stats.senders.lock().live.remove(&pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Backends, ClientInfo, ConnectionKind, Limits};

    #[test]
    fn io_shows_after_a_flush_and_totals_outlive_the_sender() {
        let client = ClientInfo {
            kind: ConnectionKind::Physical,
            user: "ann".into(),
            database: None,
            database_oid: None,
            address: crate::backend::Address::Local,
        };
        let limits = Limits {
            max_connections: 1,
            max_wal_senders: 1,
        };
        let backend = Backends::default().register(client, 4, limits).unwrap();
        let stats = Stats::default();
        let mut sender = stats.register_sender(backend.clone(), SenderKind::Physical, None);
        sender.read(ReadSource::Disk, 100, Duration::ZERO);
        assert_eq!(stats.senders()[0].io.reads().bytes, 0);
        sender.flush();
        assert!(!sender.is_dirty());
        assert_eq!(stats.senders()[0].io.reads().bytes, 100);

        stats.reset_io();
        sender.read(ReadSource::Memory, 5, Duration::ZERO);
        drop(sender);
        assert!(stats.senders().is_empty());
        assert_eq!(stats.sender_totals(SenderKind::Physical).reads().bytes, 105);
        assert_eq!(stats.sender_io_since_reset().reads().bytes, 5);
    }
}
