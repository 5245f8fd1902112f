//! What the server counts, and the registry of senders.
//!
//! Owners bump the counters here directly; nothing takes a lock but a sender's flush. Readers
//! (`/metrics` and the SQL views) only load. Prometheus sees totals since start, and SQL sees
//! them since the last `pg_stat_reset_*`.

mod archive;
mod instruments;
mod lag;
mod senders;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

pub use archive::{ArchiveProgress, ArchiveState};
pub use instruments::{Counter, Gauge, Histogram};
use parking_lot::Mutex;
pub use senders::{
    FLUSH_INTERVAL, Positions, ReadSource, Reads, SenderIo, SenderKind, SenderSnapshot,
    SenderState, SenderStats,
};
use walrelay_wire::Timestamp;

#[derive(Clone, Default)]
pub struct Stats(Arc<Counts>);

impl Deref for Stats {
    type Target = Counts;

    #[inline]
    fn deref(&self) -> &Counts {
        &self.0
    }
}

#[derive(Default)]
pub struct Counts {
    pub wal: WalStats,
    pub decoder: DecoderStats,
    pub upstream: UpstreamStats,
    pub syncrep: SyncRepStats,
    pub connections: ConnectionStats,
    /// 1 if the last reload left the old settings in force.
    pub reload_failed: Gauge,
    /// Why `synchronized_standby_slots` lets no more output pass, if it has stalled.
    pub holdback_error: Mutex<Option<String>>,
    /// `None` without an archive.
    pub archive: Mutex<Option<ArchiveProgress>>,
    /// When `pg_stat_wal` and `pg_stat_io` began counting.
    pub wal_reset: Since,
    pub io_reset: Since,
    slots: Mutex<BTreeMap<String, Arc<SlotStats>>>,
    senders: Mutex<senders::Registry>,
}

/// The log's writing side, in a primary and in a relay.
#[derive(Default)]
pub struct WalStats {
    pub records: Counter,
    pub bytes: Counter,
    pub commits: Counter,
    pub aborts: Counter,
    pub writer_wakeups: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    pub syncs: Counter,
    /// How often an append had to wait for room in the WAL buffer.
    pub buffers_full: Counter,
    pub segments_created: Counter,
    pub segments_removed: Counter,
    pub checkpoints: Counter,
    /// 1 while the log cannot grow for lack of space.
    pub disk_full: Gauge,
    pub write_time: Histogram,
    pub fsync_time: Histogram,
    /// Bytes made durable by one flush.
    pub batch_bytes: Histogram,
}

#[derive(Default)]
pub struct DecoderStats {
    pub decoded_wal_bytes: Counter,
    pub transactions: Counter,
    pub spilled_transactions: Counter,
    pub spilled_bytes: Counter,
    pub changelog_written_bytes: Counter,
    /// Plugin output that was rendered, and that was taken from another reader's rendering.
    pub rendered_bytes: Counter,
    pub shared_bytes: Counter,
    /// What readers were sent before the end of its transaction.
    pub streamed_transactions: Counter,
    pub streamed_bytes: Counter,
    /// What open transactions take in memory.
    pub memory_bytes: Gauge,
    /// Large plugin output that readers hold, and the readers that wait to render more.
    pub large_output_bytes: Gauge,
    pub large_output_waiting: Gauge,
}

/// A relay's link.
#[derive(Default)]
pub struct UpstreamStats {
    pub received_bytes: Counter,
    pub status_updates: Counter,
    /// Streams that started, and attempts or streams that failed.
    pub connects: Counter,
    pub failures: Counter,
    pub timeline_switches: Counter,
    /// Clients whose command waits for the upstream to return, and waits that ran out of time.
    pub waiting_clients: Gauge,
    pub wait_timeouts: Counter,
    /// Statements that ran upstream with the relay's rows, and the size of those rows.
    pub rewritten_statements: Counter,
    pub substituted_bytes: Counter,
    /// Queries that evaluated a row filter, and the rows that they answered for.
    pub filter_queries: Counter,
    pub filter_rows: Counter,
    /// Logins that were refused for the role's state upstream, that were judged without the
    /// upstream's answer, and that `upstream_required_for_login` refused.
    pub barred_logins: Counter,
    pub unchecked_logins: Counter,
    pub deferred_logins: Counter,
}

#[derive(Default)]
pub struct SyncRepStats {
    pub waker_wakeups: Counter,
    pub wait_time: Histogram,
}

#[derive(Default)]
pub struct ConnectionStats {
    pub accepted: Counter,
    /// Those that ended before they were logged in, with an error.
    pub refused: Counter,
}

/// A row of `pg_stat_replication_slots`.
#[derive(Default)]
pub struct SlotStats {
    pub spill_txns: Counter,
    pub spill_count: Counter,
    pub spill_bytes: Counter,
    pub stream_txns: Counter,
    pub stream_count: Counter,
    pub stream_bytes: Counter,
    pub total_txns: Counter,
    pub total_bytes: Counter,
    /// Not in the view, and never reset.
    pub skipped_changes: Counter,
    pub reset: Mutex<Option<Timestamp>>,
    /// Why its reader is waiting for the upstream. The view does not show this.
    pub waiting: Mutex<Option<String>>,
}

impl SlotStats {
    pub fn reset(&self) {
        let spills = [&self.spill_txns, &self.spill_count, &self.spill_bytes];
        let totals = [&self.total_txns, &self.total_bytes];
        let streams = [&self.stream_txns, &self.stream_count, &self.stream_bytes];
        (spills.into_iter().chain(streams).chain(totals)).for_each(Counter::reset);
        *self.reset.lock() = Some(SystemTime::now().into());
    }
}

/// The time of the last reset of some statistics.
pub struct Since(Mutex<Timestamp>);

impl Default for Since {
    fn default() -> Since {
        Since(Mutex::new(SystemTime::now().into()))
    }
}

impl Since {
    pub fn get(&self) -> Timestamp {
        *self.0.lock()
    }

    fn restart(&self) {
        *self.0.lock() = SystemTime::now().into();
    }
}

impl Stats {
    /// A logical slot's counts, which start at zero.
    pub fn slot(&self, name: &str) -> Arc<SlotStats> {
        self.slots.lock().entry(name.into()).or_default().clone()
    }

    /// A slot's [`SlotStats::waiting`].
    pub fn slot_waiting(&self, name: &str) -> Option<String> {
        self.slots.lock().get(name)?.waiting.lock().clone()
    }

    /// Called when a slot is dropped.
    pub fn forget_slot(&self, name: &str) {
        self.slots.lock().remove(name);
    }

    /// `pg_stat_reset_shared('wal')`.
    pub fn reset_wal(&self) {
        let wal = &self.wal;
        for counter in [&wal.records, &wal.bytes, &wal.buffers_full] {
            counter.reset();
        }
        self.wal_reset.restart();
    }

    /// `pg_stat_reset_shared('io')`.
    pub fn reset_io(&self) {
        let wal = &self.wal;
        for counter in [&wal.writes, &wal.written_bytes, &wal.syncs] {
            counter.reset();
        }
        wal.write_time.sum().reset();
        wal.fsync_time.sum().reset();
        self.senders.lock().reset();
        self.io_reset.restart();
    }
}
