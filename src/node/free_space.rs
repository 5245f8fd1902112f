//! Keeps `min_free_space` by invalidating slots and ending streams, once nothing else can be given
//! up.

use walrelay_wire::Lsn;

use super::Node;
use crate::slots::{Invalidation, InvalidationReason};
use crate::stats::{SenderKind, SenderSnapshot, SenderState};
use crate::storage::retention::free_space::{self, Holding};
use crate::storage::wal::Holder;

impl Node {
    /// By how much the disk is below `min_free_space`. Does blocking I/O.
    pub fn free_space_deficit(&self) -> u64 {
        let settings = self.settings.get();
        (self.log.budget()).map_or(0, |budget| free_space::deficit(&budget, &settings))
    }

    /// Whether the server archives, or is trying to.
    pub fn is_archiving(&self) -> bool {
        (self.archive_status()).is_some_and(|archive| archive.state.is_active())
    }

    /// Gives up the slots and streams that hold most, if that helps, and says whether it did. Does
    /// blocking I/O.
    pub fn enforce_min_free_space(&self) -> bool {
        // What a slot holds then goes to the archive, and what is not there yet must stay anyway.
        if self.is_archiving() {
            return false;
        }
        let (Ok(budget), settings) = (self.log.budget(), self.settings.get()) else {
            return false;
        };
        let kept_anyway = [Holder::Decoder, Holder::Backup]
            .into_iter()
            .filter_map(|holder| self.log.pinned_by(holder))
            .fold(
                (self.log.flushed().lsn).saturating_sub(settings.wal_keep_size),
                Lsn::min,
            );
        let wal_from = |lsn: Lsn| kept_anyway.since(lsn.max(self.log.oldest()));
        let slots = self.slots.list();
        let of_slots = slots.iter().map(|slot| {
            let database = slot.state.logical().map(|slot| slot.database);
            let bytes = match (slot.state.position(), database) {
                (None, _) => 0,
                (Some(_), Some(_)) => slot.retention.bytes,
                (Some(restart), None) => wal_from(restart),
            };
            Holding { database, bytes }
        });
        let mut senders = self.stats.senders();
        senders.retain(pins_wal);
        let of_senders = senders.iter().map(|sender| Holding {
            database: None,
            bytes: wal_from(sender.sent),
        });
        let holdings: Vec<_> = of_slots.chain(of_senders).collect();
        let victims = free_space::victims(&holdings, &budget, &settings);
        for &at in &victims {
            let detail = format!(
                "It held {} bytes when the disk was {} bytes below \"min_free_space\".",
                holdings[at].bytes,
                free_space::deficit(&budget, &settings)
            );
            if let Some(slot) = slots.get(at) {
                let reason = InvalidationReason::WalRemoved;
                (self.slots).invalidate_at(&slot.state, Invalidation { reason, detail });
            } else {
                let backend = &senders[at - slots.len()].backend;
                tracing::warn!(
                    pid = backend.pid.0,
                    application_name = *backend.application_name.lock(),
                    "ending a physical stream. {detail}"
                );
                backend.terminate();
            }
        }
        !victims.is_empty()
    }
}

/// A physical stream keeps the WAL that it has yet to send, with or without a slot.
fn pins_wal(sender: &SenderSnapshot) -> bool {
    sender.kind == SenderKind::Physical
        && matches!(sender.state, SenderState::Catchup | SenderState::Streaming)
        && sender.sent.valid().is_some()
}
