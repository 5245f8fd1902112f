//! A slot in use by one connection.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use walrelay_wire::{Lsn, PgResult, PgVersion};

use super::{Slot, SlotState, Slots, Stage, now, refusal};
use crate::audit::audit;
use crate::backend::Backend;
use crate::blocking::blocking;
use crate::storage::disk::DiskResult;

/// A slot that a connection has acquired. It is active until this is dropped.
pub struct AcquiredSlot {
    pub(super) slots: Slots,
    pub(super) slot: Arc<Mutex<Slot>>,
    /// The slot's when it was acquired.
    generation: u64,
    /// Who answers for its changes in the audit trail.
    holder: Option<Arc<Backend>>,
}

impl AcquiredSlot {
    /// `locked` is what `slot` holds.
    pub(super) fn new(slots: Slots, slot: Arc<Mutex<Slot>>, locked: &Slot) -> AcquiredSlot {
        AcquiredSlot {
            generation: locked.state.generation,
            holder: locked.owner.and_then(|pid| slots.0.backends.get(pid)),
            slots,
            slot,
        }
    }

    /// The connection that has acquired it, unless the server itself has.
    pub fn holder(&self) -> Option<&Backend> {
        self.holder.as_deref()
    }

    /// Tells the audit trail whose acknowledgements move the slot from now on. A connection that
    /// polls is named once, and not at each call.
    pub fn note_consumer(&self) {
        let mut locked = self.slot.lock();
        let owner = locked.owner;
        if std::mem::replace(&mut locked.last_consumer, owner) != owner {
            let (slot, from) = (locked.state.name.clone(), locked.state.position());
            drop(locked);
            audit!(
                self.holder(),
                "began to consume a slot",
                slot,
                from = from.map(display)
            );
        }
    }

    /// Tells the audit trail that the holder has moved the slot, unless it stayed where it was.
    pub fn note_move(&self, from: Lsn, to: Lsn) {
        let slot = self.slot.lock().state.name.clone();
        match to.cmp(&from) {
            Ordering::Greater => audit!(self.holder(), "advanced a slot", slot, %from, %to),
            Ordering::Less => audit!(self.holder(), "rewound a slot", slot, %from, %to),
            Ordering::Equal => {}
        }
    }

    pub fn state(&self) -> SlotState {
        self.slot.lock().state.clone()
    }

    /// It rises when the slot is altered, which can happen while it is acquired.
    pub fn generation(&self) -> u64 {
        self.slot.lock().state.generation
    }

    /// Changes the slot in memory. It is saved within about a second.
    pub fn update<T>(&self, change: impl FnOnce(&mut SlotState) -> T) -> T {
        (self.slots).change(&mut self.slot.lock(), |state| state.follow_consumer(change))
    }

    /// Makes the changes so far durable: a rewind or an alteration on the prompt twins too.
    pub async fn save(&self) -> DiskResult<()> {
        self.slots.save().await?;
        if self.slot.lock().state.generation != self.generation {
            self.slots.twins().exchange().await;
        }
        Ok(())
    }

    /// Finishes a creation, durably unless the slot is temporary.
    pub async fn persist(&self) -> DiskResult<()> {
        let (slots, slot) = (self.slots.clone(), self.slot.clone());
        let holder = self.holder.clone();
        blocking(move || persist(&slots, &slot, holder.as_deref())).await?;
        if !self.slot.lock().state.temporary {
            self.slots.twins().exchange().await;
        }
        Ok(())
    }

    /// [`AcquiredSlot::persist`] on the caller's thread. Does blocking I/O.
    pub fn persist_now(&self) -> DiskResult<()> {
        persist(&self.slots, &self.slot, self.holder())
    }

    pub async fn remove(self) -> DiskResult<()> {
        let (slots, temporary) = (self.slots.clone(), self.slot.lock().state.temporary);
        blocking(move || self.remove_now()).await?;
        if !temporary {
            slots.twins().exchange().await;
        }
        Ok(())
    }

    /// Drops the slot. What it retains is kept until the file no longer lists it. Does blocking I/O.
    pub fn remove_now(self) -> DiskResult<()> {
        restage(&self.slots, &self.slot, Stage::Transient)?;
        let state = self.state();
        note_drop(self.holder(), &state);
        if !state.temporary {
            self.slots.bury(state.id);
        }
        Ok(())
    }

    /// Fails if the slot has been invalidated.
    pub fn check_valid(&self) -> PgResult<()> {
        let state = &self.slot.lock().state;
        let Some(invalidation) = &state.invalidated else {
            return Ok(());
        };
        let action = match self.slots.0.log.layout().version {
            version if version >= PgVersion::V18 || state.physical().is_some() => {
                "can no longer access"
            }
            PgVersion::V15 => "cannot read from logical",
            _ => "can no longer get changes from",
        };
        let message = format!("{action} replication slot \"{}\"", state.name);
        Err(refusal(message)
            .with_detail(&invalidation.detail)
            .with_hint("Drop the slot, and start its consumer afresh."))
    }

    /// Sets or clears [`SlotInfo::stopped`](super::SlotInfo::stopped).
    pub fn set_stopped(&self, reason: Option<String>) {
        self.slot.lock().stopped = reason;
    }

    /// `pg_replication_slot_advance` for a physical slot: returns where it now is.
    pub fn advance_physical(&self, target: Lsn) -> PgResult<Lsn> {
        let target = target.min(self.slots.0.log.flushed().lsn);
        let from = self.update(|state| {
            let name = state.name.clone();
            match state.physical_mut().and_then(|slot| slot.restart.as_mut()) {
                None => Err(
                    refusal(format!("replication slot \"{name}\" cannot be advanced")).with_detail(
                        "This slot has never previously reserved WAL, or it has been invalidated.",
                    ),
                ),
                Some(restart) if target < *restart => Err(refusal(format!(
                    "cannot advance replication slot to {target}, minimum is {restart}"
                ))),
                Some(restart) => Ok(std::mem::replace(restart, target)),
            }
        })?;
        self.note_move(from, target);
        Ok(target)
    }
}

fn persist(slots: &Slots, slot: &Arc<Mutex<Slot>>, holder: Option<&Backend>) -> DiskResult<()> {
    let state = slot.lock().state.clone();
    let stage = match state.temporary {
        true => Stage::Temporary,
        false => Stage::Persistent,
    };
    restage(slots, slot, stage)?;
    // A cancellation can have removed it just before.
    if (slots.find(&state.name)).is_some_and(|listed| Arc::ptr_eq(&listed, slot)) {
        audit!(
            holder,
            "created a slot",
            slot = state.name,
            temporary = state.temporary,
            plugin = state.logical().map(|slot| slot.plugin.as_str()),
            at = state.position().map(display)
        );
    }
    Ok(())
}

pub(super) fn note_drop(by: Option<&Backend>, state: &SlotState) {
    let (slot, temporary) = (&state.name, state.temporary);
    audit!(
        by,
        "dropped a slot",
        slot,
        temporary,
        at = state.position().map(display)
    );
}

/// Moves a slot to `stage`, and back if that cannot be saved.
fn restage(slots: &Slots, slot: &Mutex<Slot>, stage: Stage) -> DiskResult<()> {
    let set = |stage| {
        let mut slot = slot.lock();
        let before = std::mem::replace(&mut slot.stage, stage);
        slot.saved = slot.saved.or(slot.state.position());
        slots.change(&mut slot, |_| before)
    };
    let before = set(stage);
    if before != Stage::Persistent && stage != Stage::Persistent {
        return Ok(());
    }
    slots.save_now().inspect_err(|_| _ = set(before))
}

impl Drop for AcquiredSlot {
    fn drop(&mut self) {
        let mut all = self.slots.0.slots.lock();
        let mut slot = self.slot.lock();
        (slot.acquired, slot.inactive_since) = (false, Some(now()));
        if slot
            .state
            .logical()
            .is_some_and(|logical| logical.streaming)
        {
            (self.slots).change(&mut slot, |state| {
                state.logical_mut().map(|l| l.streaming = false)
            });
        }
        // An error drops a temporary slot even while it is acquired, and frees its name for another.
        let listed = all
            .get(&slot.state.name)
            .is_some_and(|listed| Arc::ptr_eq(listed, &self.slot));
        match slot.stage {
            Stage::Transient if listed => {
                all.remove(&slot.state.name);
                self.slots.forget(&slot.state.name);
            }
            Stage::Transient | Stage::Temporary => {}
            Stage::Persistent => {
                (slot.owner, slot.released) = (None, Some(Instant::now()));
                self.slots.twins().nudge();
                self.slots.0.freed.notify_waiters();
            }
        }
    }
}
