//! Replication slots: what each consumer still needs, and who is using it.
//!
//! A position moves in memory at once and is saved about a second later. Nothing is released for a
//! slot before the move is saved, so a crash can repeat data but never loses any. All slots share
//! one file, so that a thousand consumers' feedback costs one sync.

mod acquired;
mod given;
mod retention;
mod state;
mod store;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

pub use acquired::AcquiredSlot;
pub use given::{RELEASED_FILE, stored_release};
use parking_lot::{Mutex, RwLock};
pub use retention::{Retention, WalStatus};
pub use state::{Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, SlotKind, SlotState};
pub use store::{SLOTS_FILE, ensure_stored, store_slots, stored_slots};
use tokio::sync::{Notify, watch};
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, Timestamp};

use crate::backend::{Backends, Pid};
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::storage::disk::{Dir, DiskResult, unless_full};
use crate::storage::wal::{Log, Pin};

#[derive(Clone)]
pub struct Slots(Arc<Shared>);

/// Where several locks are held, the order is `stored`, `slots`, one slot's, then `fences`.
struct Shared {
    /// What the file holds, or `None` after a failure to replace it.
    stored: Mutex<Option<Vec<SlotState>>>,
    slots: Mutex<BTreeMap<String, Arc<Mutex<Slot>>>>,
    /// The forks of this run, which output from before them must not pass.
    fences: RwLock<Vec<given::Fence>>,
    dirty: AtomicBool,
    saves: store::Saves,
    released: Notify,
    changed: watch::Sender<()>,
    dir: Dir,
    log: Log,
    settings: SharedSettings,
    stats: Stats,
    backends: Backends,
}

struct Slot {
    state: SlotState,
    stage: Stage,
    /// The position as of the last save, or `None` if nothing needs keeping.
    saved: Option<Lsn>,
    /// An idle connection stays the owner of its temporary slots.
    owner: Option<Pid>,
    /// Whether there is an [`AcquiredSlot`] for it. There is never more than one.
    held: bool,
    inactive_since: Option<Timestamp>,
    /// A physical slot's hold on the WAL.
    pin: Option<Pin>,
    /// A logical slot's hold on its change log, as last reported.
    retention: Retention,
    stopped: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Being created or dropped. It goes when its holder lets go.
    Transient,
    Temporary,
    Persistent,
}

/// A row of `pg_replication_slots`.
#[derive(Clone, Debug)]
pub struct SlotInfo {
    pub state: SlotState,
    /// The slot may come back from a crash at this position, so data from here on must be kept.
    pub saved: Option<Lsn>,
    pub owner: Option<Pid>,
    pub inactive_since: Option<Timestamp>,
    pub retention: Retention,
    /// Why a logical slot's last reader could not go on, if its changes were the cause.
    pub stopped: Option<String>,
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// The error for a slot, or a server, that is in no state to do what was asked.
pub fn refusal(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

/// The error for a name that no slot has.
pub fn missing(name: &str) -> PgError {
    PgError::new(
        SqlState::UNDEFINED_OBJECT,
        format!("replication slot \"{name}\" does not exist"),
    )
}

impl Slots {
    pub fn dir(&self) -> &Dir {
        &self.0.dir
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    pub fn settings(&self) -> &SharedSettings {
        &self.0.settings
    }

    pub fn stats(&self) -> &Stats {
        &self.0.stats
    }

    /// Loads the stored slots, and pins the WAL that they need. Blocks.
    pub fn open(
        dir: &Dir,
        log: Log,
        settings: SharedSettings,
        stats: Stats,
        backends: Backends,
    ) -> DiskResult<Slots> {
        let mut stored = stored_slots(dir)?;
        let slots = Slots(Arc::new(Shared {
            // What was just read may not have reached the disk, so it is stored afresh.
            stored: Mutex::new(None),
            slots: Mutex::default(),
            fences: RwLock::default(),
            dirty: AtomicBool::new(true),
            saves: store::Saves::default(),
            released: Notify::new(),
            changed: watch::Sender::new(()),
            dir: dir.clone(),
            log,
            settings,
            stats,
            backends,
        }));
        slots.recover_given(&mut stored)?;
        for state in stored {
            let slot = slots.new_slot(state, Stage::Persistent, None);
            let name = slot.lock().state.name.clone();
            slots.0.slots.lock().insert(name, slot);
        }
        unless_full(slots.save_now())?;
        if slots.0.settings.get().synchronized_standby_slots.is_empty() {
            slots.set_released(None)?;
        }
        Ok(slots)
    }

    fn new_slot(&self, state: SlotState, stage: Stage, owner: Option<Pid>) -> Arc<Mutex<Slot>> {
        let mut slot = Slot {
            saved: state.position(),
            state,
            stage,
            owner,
            held: owner.is_some(),
            inactive_since: owner.is_none().then(now),
            pin: None,
            retention: Retention::default(),
            stopped: None,
        };
        self.hold_wal(&mut slot);
        Arc::new(Mutex::new(slot))
    }

    /// Lists a new slot as active. It lasts only if [`AcquiredSlot::persist`] is called.
    pub fn create(&self, state: SlotState, owner: Pid) -> PgResult<AcquiredSlot> {
        state::check_name(&state.name)?;
        let mut slots = self.0.slots.lock();
        let name = state.name.clone();
        if slots.contains_key(&name) {
            let message = format!("replication slot \"{name}\" already exists");
            return Err(PgError::new(SqlState::DUPLICATE_OBJECT, message));
        }
        if slots.len() >= self.0.settings.get().max_replication_slots {
            return Err(PgError::new(
                SqlState::CONFIGURATION_LIMIT_EXCEEDED,
                "all replication slots are in use",
            )
            .with_hint("Free one or increase \"max_replication_slots\"."));
        }
        let slot = self.new_slot(state, Stage::Transient, Some(owner));
        slots.insert(name, slot.clone());
        self.0.changed.send_replace(());
        Ok(AcquiredSlot::new(self.clone(), slot))
    }

    /// Creates a physical slot, which with `reserve` holds the WAL from now on.
    pub async fn create_physical(
        &self,
        name: &str,
        reserve: bool,
        temporary: bool,
        owner: Pid,
    ) -> PgResult<SlotState> {
        let restart = reserve.then(|| self.0.log.flushed().record_end);
        let kind = SlotKind::Physical(PhysicalSlot {
            restart,
            ..PhysicalSlot::default()
        });
        let held = self.create(SlotState::new(name, temporary, kind), owner)?;
        held.persist().await?;
        Ok(held.state())
    }

    /// Takes a slot for use. One that is active or invalidated is refused.
    pub fn acquire(&self, name: &str, owner: Pid) -> PgResult<AcquiredSlot> {
        let held = self.acquire_any(name, owner)?;
        held.check_valid()?;
        Ok(held)
    }

    fn acquire_any(&self, name: &str, owner: Pid) -> PgResult<AcquiredSlot> {
        let slots = self.0.slots.lock();
        let shared = slots.get(name).ok_or_else(|| missing(name))?;
        let mut slot = shared.lock();
        if let Some(pid) = slot.owner.filter(|&pid| pid != owner || slot.held) {
            let message = format!("replication slot \"{name}\" is active for PID {pid}");
            return Err(PgError::new(SqlState::OBJECT_IN_USE, message));
        }
        (slot.owner, slot.held, slot.inactive_since) = (Some(owner), true, None);
        Ok(AcquiredSlot::new(self.clone(), shared.clone()))
    }

    /// Drops a slot durably. With `wait` it waits for an active one, and may be cancelled meanwhile.
    pub async fn drop_slot(&self, name: &str, owner: Pid, wait: bool) -> PgResult<()> {
        loop {
            let released = self.0.released.notified();
            match self.acquire_any(name, owner) {
                Err(error) if wait && error.code == SqlState::OBJECT_IN_USE => released.await,
                held => return Ok(held?.remove().await?),
            }
        }
    }

    /// Drops a connection's temporary slots, as its end or any error on it does.
    pub fn drop_temporary(&self, owner: Pid) {
        let mut slots = self.0.slots.lock();
        let owned = |slot: &Slot| slot.stage == Stage::Temporary && slot.owner == Some(owner);
        for (name, _) in slots.extract_if(.., |_, slot| owned(&slot.lock())) {
            self.forget(&name);
        }
    }

    fn forget(&self, name: &str) {
        self.0.stats.forget_slot(name);
        self.0.changed.send_replace(());
        self.0.released.notify_waiters();
    }

    fn all(&self) -> Vec<Arc<Mutex<Slot>>> {
        self.0.slots.lock().values().cloned().collect()
    }

    fn find(&self, name: &str) -> Option<Arc<Mutex<Slot>>> {
        self.0.slots.lock().get(name).cloned()
    }

    /// All slots, by name.
    pub fn list(&self) -> Vec<SlotInfo> {
        self.all()
            .iter()
            .map(|slot| self.describe(&slot.lock()))
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<SlotInfo> {
        Some(self.describe(&self.find(name)?.lock()))
    }

    fn describe(&self, slot: &Slot) -> SlotInfo {
        SlotInfo {
            state: slot.state.clone(),
            saved: slot.saved,
            owner: slot.owner,
            inactive_since: slot.inactive_since,
            retention: self.retention(slot),
            stopped: slot.stopped.clone(),
        }
    }

    /// Ticks when a slot is created or dropped, and after each save.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.changed.subscribe()
    }

    /// Changes a slot in memory, whoever holds it. `None` if there is no such slot.
    pub fn update<T>(&self, name: &str, change: impl FnOnce(&mut SlotState) -> T) -> Option<T> {
        Some(self.change(&mut self.find(name)?.lock(), change))
    }

    fn change<T>(&self, slot: &mut Slot, change: impl FnOnce(&mut SlotState) -> T) -> T {
        let result = change(&mut slot.state);
        self.hold_wal(slot);
        self.0.dirty.store(true, Ordering::Release);
        result
    }

    /// Invalidates a slot unless it has moved, or been replaced, since it was `seen`.
    pub fn invalidate_at(&self, seen: &SlotState, invalidation: Invalidation) {
        if let Some(slot) = self.find(&seen.name) {
            let mut slot = slot.lock();
            if slot.state.position() == seen.position() {
                self.invalidate_slot(&mut slot, invalidation);
            }
        }
    }

    /// Takes a slot out of use for good, and ends the connection that holds it. What it kept is
    /// released by the next save.
    fn invalidate_slot(&self, slot: &mut Slot, invalidation: Invalidation) {
        if slot.state.invalidated.is_some() {
            return;
        }
        let reason = invalidation.reason.as_str();
        tracing::warn!(
            slot = slot.state.name,
            reason,
            "invalidating replication slot: {}",
            invalidation.detail
        );
        self.change(slot, |state| state.invalidated = Some(invalidation));
        if let Some(backend) = slot.owner.and_then(|pid| self.0.backends.get(pid)) {
            backend.terminate();
        }
    }
}
