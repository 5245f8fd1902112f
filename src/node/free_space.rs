//! Keeps `min_free_space` by invalidating slots and ending streams, once nothing else can be given
//! up.

use walrelay_wire::Lsn;

use super::Node;
use crate::slots::{Invalidation, InvalidationReason, SlotInfo};
use crate::stats::{SenderKind, SenderSnapshot, SenderState};
use crate::storage::retention;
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
        let (slots, mut senders) = (self.slots.list(), self.stats.senders());
        senders.retain(pins_wal);
        let choose = |slot_pins: bool| {
            let newest = retention::kept_on_full_disk(&settings, &budget, slot_pins);
            let holdings = self.holdings(&slots, &senders, newest);
            (free_space::victims(&holdings, &budget, &settings), holdings)
        };
        let (mut victims, mut holdings) = choose(true);
        // Once the last physical slot has gone, more WAL is kept for consumers without one.
        let pins = |slot: &SlotInfo| slot.state.physical().and(slot.state.position()).is_some();
        if !(slots.iter().enumerate()).any(|(at, slot)| pins(slot) && !victims.contains(&at)) {
            (victims, holdings) = choose(false);
        }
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

    /// The room that losing each slot, and then each stream, could free while the `newest` bytes of
    /// WAL are kept. In doubt it is understated, which spares a slot.
    fn holdings(
        &self,
        slots: &[SlotInfo],
        senders: &[SenderSnapshot],
        newest: u64,
    ) -> Vec<Holding> {
        let kept_anyway = [Holder::Decoder, Holder::Backup]
            .into_iter()
            .filter_map(|holder| self.log.pinned_by(holder))
            .fold(self.log.flushed().lsn.saturating_sub(newest), Lsn::min);
        let wal_from = |lsn: Lsn| (None, kept_anyway.since(lsn.max(self.log.oldest())));
        let needed = self.slots.changes_needed();
        let of_slots = slots.iter().map(|slot| {
            let database = slot.state.logical().map(|slot| slot.database);
            match (slot.state.position(), database) {
                (None, _) => (database, 0),
                (Some(restart), None) => wal_from(restart),
                // A slot that is being created keeps its database's whole change log.
                (_, Some(oid)) if needed.get(&oid) == Some(&Lsn::INVALID) => (database, 0),
                _ => (database, slot.retention.bytes),
            }
        });
        // An archive that is no longer written still has the files that left the disk.
        let away = (self.archive_status()).map_or(0, |archive| archive.away_bytes);
        (of_slots.chain(senders.iter().map(|sender| wal_from(sender.sent))))
            .map(|(database, bytes)| Holding {
                database,
                bytes: bytes.saturating_sub(away),
            })
            .collect()
    }
}

/// A physical stream keeps the WAL that it has yet to send, with or without a slot.
fn pins_wal(sender: &SenderSnapshot) -> bool {
    sender.kind == SenderKind::Physical
        && matches!(sender.state, SenderState::Catchup | SenderState::Streaming)
        && sender.sent.valid().is_some()
}
