//! One running walrelay: the handles that connections share, and the steps that involve several.

mod free_space;
pub mod outage;
mod status;

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use walrelay_wire::{Lsn, PgError, PgResult, Timestamp};

pub use self::status::{
    ArchiveStatus, DiskWait, Mirrored, Position, SenderStatus, SlotCondition, SlotStatus, Status,
    TwinStatus, UpstreamStatus,
};
use crate::auth::Access;
use crate::backend::{Backend, Backends};
use crate::blocking::blocking;
use crate::failover::Gate;
use crate::logical::Logical;
pub use crate::logical::WalSource;
use crate::pgclient::Upstream;
use crate::settings::{SharedSettings, SynchronousCommit};
use crate::slots::Slots;
use crate::stats::Stats;
use crate::storage::disk::Dir;
use crate::storage::wal::{Log, Primary};
use crate::syncrep::SyncRep;

/// How many [`Node::snapshot_turns`] there are.
pub const CONCURRENT_SNAPSHOTS: usize = 2;

pub struct Node {
    pub dir: Dir,
    pub settings: SharedSettings,
    pub stats: Stats,
    pub backends: Backends,
    pub access: Access,
    pub log: Log,
    pub source: WalSource,
    pub slots: Slots,
    pub gate: Gate,
    pub logical: Logical,
    pub syncrep: SyncRep,
    pub phase: watch::Sender<Phase>,
    pub started: Timestamp,
    /// Bounds the snapshots that a relay waits for at once, since each takes a WAL sender upstream.
    pub snapshot_turns: Arc<Semaphore>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// Connections are refused, and those that do not stream are ended.
    Closing,
    /// The log has its last byte. Senders deliver what remains, and end.
    Draining,
}

impl Node {
    pub fn primary(&self) -> Option<&Primary> {
        match &self.source {
            WalSource::Primary { primary, .. } => Some(primary),
            WalSource::Relay(_) => None,
        }
    }

    pub fn upstream(&self) -> Option<&Upstream> {
        match &self.source {
            WalSource::Primary { .. } => None,
            WalSource::Relay(upstream) => Some(upstream),
        }
    }

    /// Waits until shutdown has come as far as `phase`.
    pub async fn reached(&self, phase: Phase) {
        // The sender is `self`'s, so the wait cannot fail.
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    /// Waits until a commit that ends at `lsn` may be answered. Unless `level` is off, it was
    /// appended with a request to flush.
    ///
    /// An interrupt ends only the wait for standbys, and is returned. The commit stands.
    #[inline]
    pub async fn await_commit(
        &self,
        lsn: Lsn,
        level: SynchronousCommit,
        backend: &Backend,
    ) -> Option<PgError> {
        let mut interrupted = None;
        if level > SynchronousCommit::Local && self.syncrep.is_required() {
            // Standbys get only what is durable here, so this one wait nearly always does for both.
            tokio::select! {
                biased;
                () = self.syncrep.wait(lsn, level) => {}
                interrupt = backend.interrupted() => interrupted = Some(interrupt),
            }
        }
        if level != SynchronousCommit::Off {
            self.log.wait_flushed(lsn).await;
        }
        interrupted
    }

    /// Applies the limits on slots, saves them, and removes the WAL that nobody needs.
    pub async fn tidy(&self) -> PgResult<()> {
        let (slots, log) = (self.slots.clone(), self.log.clone());
        let tidied = blocking(move || {
            slots.enforce_limits();
            // A full disk can fail the first, and only the second makes room.
            slots.save_now().and(log.trim())
        });
        Ok(tidied.await?)
    }

    /// `CHECKPOINT`.
    pub async fn checkpoint(&self) -> PgResult<()> {
        self.log.flush(self.log.end()).await;
        self.save_state().await
    }

    /// Makes all state durable, which lets go of as much WAL as possible. It waits for no flush, so
    /// it also ends on a full disk.
    pub async fn save_state(&self) -> PgResult<()> {
        let log = self.log.clone();
        blocking(move || log.record_mark()).await?;
        self.logical.decoder().checkpoint().await?;
        self.stats.wal.checkpoints.increment();
        self.tidy().await
    }

    /// Reads the settings and the files that they name again. A fault is logged.
    pub async fn reload(&self) {
        let access = self.access.clone();
        let reloaded = blocking(move || access.reload()).await;
        self.stats.reload_failed.set(reloaded.is_err().into());
        match reloaded {
            Ok(()) => tracing::info!("reloaded the settings"),
            Err(error) => tracing::error!("could not reload, so the old values stay: {error}"),
        }
    }
}
