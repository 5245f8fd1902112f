//! Applies [`retention::plan`] to the slots: reports what each retains, and invalidates those that
//! have passed a cap or been idle for too long.

use std::time::Duration;

use foldhash::HashMap;
use walrelay_wire::{Lsn, Oid};

use super::{Invalidation, InvalidationReason, Slot, SlotState, Slots, now};
use crate::storage::retention::{self, Holder, LogPositions, Plan, SlotPosition};
pub use crate::storage::retention::{Retention, WalStatus};

/// `None` for a physical slot. `bytes` is the size of the change log after the slot's position.
fn logical_position(state: &SlotState, saved: Option<Lsn>, bytes: u64) -> Option<SlotPosition> {
    state.logical().map(|slot| SlotPosition::Logical {
        database: slot.database,
        confirmed: slot.confirmed,
        saved,
        invalidated: state.invalidated.is_some(),
        bytes,
    })
}

impl Slots {
    fn plan(&self, slots: &[SlotPosition]) -> Plan {
        let positions = LogPositions {
            slots,
            ..self.0.log.positions()
        };
        retention::plan(&positions, &self.0.settings.get(), None)
    }

    /// For each database that needs a change log, the position from which it must be kept.
    pub fn changes_needed(&self) -> HashMap<Oid, Lsn> {
        // A twin's new slot is listed here before it ceases to be wanted, so this comes first.
        let wanted = self.0.twins.wanted();
        let positions = self.all().into_iter().filter_map(|slot| {
            let slot = slot.lock();
            logical_position(&slot.state, slot.saved, slot.retention.bytes)
        });
        let mut needed = self.plan(&positions.collect::<Vec<_>>()).changes_from;
        needed.extend(
            wanted
                .into_iter()
                .map(|(database, _)| (database, Lsn::INVALID)),
        );
        needed
    }

    /// Records that a logical slot, as it was `seen`, retains `bytes` of change log. Invalidates it
    /// if that is more than `max_slot_changelog_size`.
    pub fn enforce_changelog_limit(&self, seen: &SlotState, bytes: u64) {
        let (Some(slot), Some(at)) = (self.find(&seen.name), logical_position(seen, None, bytes))
        else {
            return;
        };
        let retention = self.plan(&[at]).slots[0];
        slot.lock().retention = retention;
        if let (Some(excess), Some(position)) = (retention.excess, seen.position()) {
            let reason = InvalidationReason::WalRemoved;
            let detail = format!(
                "The changes after its position {position} exceeded \"max_slot_changelog_size\" by {excess} bytes."
            );
            self.invalidate_at(seen, Invalidation { reason, detail });
        }
    }

    pub(super) fn retention(&self, slot: &Slot) -> Retention {
        let only = |status| Retention {
            status,
            ..Retention::default()
        };
        let Some(position) = slot.state.position() else {
            return only(slot.state.invalidated.as_ref().map(|_| WalStatus::Lost));
        };
        if slot.state.logical().is_some() {
            let status = slot.retention.status.or(Some(WalStatus::Reserved));
            return Retention {
                status,
                ..slot.retention
            };
        }
        self.plan(&[SlotPosition::Physical { restart: position }])
            .slots[0]
    }

    /// Pins a physical slot's WAL when it gets a position or moves back. Only a save moves the pin
    /// forward. A mirror keeps a position whose WAL is not here, since its twin may have that.
    pub(super) fn hold_wal(&self, slot: &mut Slot) {
        let (valid, lacks_data) = (slot.state.invalidated.is_none(), slot.state.lacks_data);
        let Some(restart) = slot
            .state
            .physical_mut()
            .and_then(|slot| slot.restart.as_mut())
        else {
            return;
        };
        if valid && slot.pin.as_ref().is_none_or(|pin| *restart < pin.lsn()) {
            let pin = self.0.log.pin_at_least(*restart, Holder::Slot);
            if !lacks_data {
                *restart = pin.lsn();
            }
            slot.pin = Some(pin);
        }
        slot.state.lacks_data =
            lacks_data && slot.pin.as_ref().is_none_or(|pin| *restart < pin.lsn());
    }

    /// Invalidates the slots that have passed `max_slot_wal_keep_size` or
    /// `idle_replication_slot_timeout`.
    pub fn enforce_limits(&self) {
        let settings = self.0.settings.get();
        let timeout = settings.idle_replication_slot_timeout;
        if settings.max_slot_wal_keep_size.is_none() && timeout.is_none() {
            return;
        }
        for slot in self.all() {
            let mut slot = slot.lock();
            let Some(position) = slot.state.position() else {
                continue;
            };
            if slot.owner.is_none() && self.0.twins.user_of(&slot.state).is_some() {
                slot.inactive_since = Some(now());
            }
            let idle = slot
                .inactive_since
                .map(|since| Duration::from_micros((now().0 - since.0).max(0) as u64));
            let (reason, detail) = match (self.retention(&slot).excess, timeout.zip(idle)) {
                (Some(excess), _) if slot.state.physical().is_some() => (
                    InvalidationReason::WalRemoved,
                    format!(
                        "Its restart_lsn {position} exceeded \"max_slot_wal_keep_size\" by {excess} bytes."
                    ),
                ),
                (_, Some((timeout, idle))) if idle >= timeout => (
                    InvalidationReason::IdleTimeout,
                    format!(
                        "It was idle for {}s, longer than \"idle_replication_slot_timeout\".",
                        idle.as_secs()
                    ),
                ),
                _ => continue,
            };
            self.invalidate_slot(&mut slot, Invalidation { reason, detail });
        }
    }
}
