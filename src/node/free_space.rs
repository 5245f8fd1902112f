//! Keeps `min_free_space` by invalidating slots, once nothing else can be given up.

use walrelay_wire::Lsn;

use super::Node;
use crate::slots::{Invalidation, InvalidationReason, SlotInfo};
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

    /// Invalidates the slots that hold most, if that helps, and says whether it did. Does blocking
    /// I/O.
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
        let holding = |slot: &SlotInfo| {
            let database = slot.state.logical().map(|slot| slot.database);
            let bytes = match (slot.state.position(), database) {
                (None, _) => 0,
                (Some(_), Some(_)) => slot.retention.bytes,
                (Some(restart), None) => kept_anyway.since(restart.max(self.log.oldest())),
            };
            Holding { database, bytes }
        };
        let slots = self.slots.list();
        let holdings: Vec<_> = slots.iter().map(holding).collect();
        let victims = free_space::victims(&holdings, &budget, &settings);
        for &at in &victims {
            let detail = format!(
                "It held {} bytes when the disk was {} bytes below \"min_free_space\".",
                holdings[at].bytes,
                free_space::deficit(&budget, &settings)
            );
            let reason = InvalidationReason::WalRemoved;
            (self.slots).invalidate_at(&slots[at].state, Invalidation { reason, detail });
        }
        !victims.is_empty()
    }
}
