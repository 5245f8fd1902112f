//! What slots hold back, and the limits that take it from them.

use std::time::Duration;

use super::{Invalidation, InvalidationReason, Slot, Slots, now};
use crate::storage::wal::Holder;

/// The `wal_status` of `pg_replication_slots`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalStatus {
    /// What the slot needs would be kept without it.
    Reserved,
    Extended,
    /// Past its cap, and about to be invalidated.
    Unreserved,
    Lost,
}

impl WalStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            WalStatus::Reserved => "reserved",
            WalStatus::Extended => "extended",
            WalStatus::Unreserved => "unreserved",
            WalStatus::Lost => "lost",
        }
    }
}

/// In bytes of WAL for a physical slot, and of its database's change log for a logical one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub bytes: u64,
    /// `None` for a slot that has no position yet.
    pub status: Option<WalStatus>,
    /// How much more may be written before the slot is lost, if there is a cap.
    pub safe_bytes: Option<i64>,
}

impl Slots {
    /// Reports what a logical slot holds, which only its change log knows.
    pub fn set_retention(&self, name: &str, retention: Retention) {
        if let Some(slot) = self.find(name) {
            slot.lock().retention = retention;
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
        let (log, settings) = (&self.0.log, self.0.settings.get());
        let flushed = log.flushed().lsn;
        let status = match log.slot_horizon() {
            Some(horizon) if position < horizon => WalStatus::Unreserved,
            _ if position < log.always_kept() => WalStatus::Extended,
            _ => WalStatus::Reserved,
        };
        let safe_bytes = settings.max_slot_wal_keep_size.map(|cap| {
            let kept = cap.max(settings.max_wal_size).max(settings.wal_keep_size);
            (log.layout().segment_size.end(position) + kept)
                .0
                .wrapping_sub(flushed.0) as i64
        });
        Retention {
            bytes: flushed.since(position),
            status: Some(status),
            safe_bytes,
        }
    }

    /// Pins a physical slot's WAL when it gets a position or moves back. Only a save moves the pin
    /// forward.
    pub(super) fn hold_wal(&self, slot: &mut Slot) {
        let valid = slot.state.invalidated.is_none();
        let Some(restart) = slot
            .state
            .physical_mut()
            .and_then(|slot| slot.restart.as_mut())
        else {
            return;
        };
        if valid && slot.pin.as_ref().is_none_or(|pin| *restart < pin.lsn()) {
            let pin = self.0.log.pin_at_least(*restart, Holder::Slot);
            *restart = pin.lsn();
            slot.pin = Some(pin);
        }
    }

    /// Invalidates the slots that have passed `max_slot_wal_keep_size` or
    /// `idle_replication_slot_timeout`.
    pub fn enforce_limits(&self) {
        let (horizon, timeout) = (
            self.0.log.slot_horizon(),
            self.0.settings.get().idle_replication_slot_timeout,
        );
        if horizon.is_none() && timeout.is_none() {
            return;
        }
        for slot in self.all() {
            let mut slot = slot.lock();
            let Some(position) = slot.state.position() else {
                continue;
            };
            let idle = slot
                .inactive_since
                .map(|since| Duration::from_micros((now().0 - since.0).max(0) as u64));
            let (reason, detail) = match (horizon, timeout.zip(idle)) {
                (Some(horizon), _) if position < horizon && slot.state.physical().is_some() => (
                    InvalidationReason::WalRemoved,
                    format!(
                        "Its restart_lsn {position} exceeded \"max_slot_wal_keep_size\" by {} bytes.",
                        horizon.since(position)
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
