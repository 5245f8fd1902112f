//! Replication slots: what each consumer still needs, and who is using it.
//!
//! A position moves in memory at once and is saved about a second later. Nothing is released for a
//! slot before the move is saved, so a crash can repeat data but never loses any. All slots share
//! one file, so that a thousand consumers' feedback costs one sync.

mod acquired;
pub mod merge;
mod mirror;
mod retention;
mod sent;
mod state;
mod store;
mod stored;
#[cfg(test)]
pub(crate) mod tests;
mod twins;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime};

pub use acquired::AcquiredSlot;
pub use merge::Tombstones;
pub use mirror::{DROPPED_FILE, not_ready, stored_tombstones};
use parking_lot::{Mutex, RwLock};
pub use retention::{Retention, WalStatus};
pub use state::{
    Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, Rewound, SkippedTable, SlotId,
    SlotKind, SlotState, check_name,
};
pub use store::{SLOTS_FILE, ensure_stored, store_slots, stored_slots};
pub use stored::as_version_2;
use tokio::sync::{Notify, watch};
pub use twins::{Link, LinkId, Mirror, PATIENCE, Report, TwinUser, Twins};
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, Timestamp};

use crate::auth::Identity;
use crate::backend::{Backends, Pid};
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::storage::disk::{Dir, DiskResult, unless_full};
use crate::storage::wal::{Log, Pin};

#[derive(Clone)]
pub struct Slots(Arc<Shared>);

/// Where several locks are held, the order is `stored`, `slots`, one slot's, then any other.
struct Shared {
    /// What the file holds, or `None` after a failure to replace it.
    stored: Mutex<Option<Vec<SlotState>>>,
    slots: Mutex<BTreeMap<String, Arc<Mutex<Slot>>>>,
    /// The forks of this run, which output from before them must not pass.
    fences: RwLock<Vec<sent::Fence>>,
    mirroring: Mutex<mirror::Mirroring>,
    twins: Twins,
    dirty: AtomicBool,
    saves: store::Saves,
    /// Wakes those who wait for an active slot, when any slot is released or dropped.
    freed: Notify,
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
    acquired: bool,
    inactive_since: Option<Timestamp>,
    /// When a connection of this relay last let go of it.
    released: Option<Instant>,
    /// The connection that the audit trail last named as its consumer.
    last_consumer: Option<Pid>,
    /// A physical slot's hold on the WAL.
    pin: Option<Pin>,
    /// A logical slot's hold on its change log, as last reported.
    retention: Retention,
    stopped: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Being created or dropped. The slot is removed when its [`AcquiredSlot`] is dropped.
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
    pub twin_user: Option<TwinUser>,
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

fn active(name: &str, pid: Pid) -> PgError {
    let message = format!("replication slot \"{name}\" is active for PID {pid}");
    PgError::new(SqlState::OBJECT_IN_USE, message)
}

impl Slots {
    /// Loads the stored slots, and pins the WAL that they need. Does blocking I/O.
    pub fn open(
        dir: &Dir,
        log: Log,
        settings: SharedSettings,
        stats: Stats,
        backends: Backends,
    ) -> DiskResult<Slots> {
        let stored = stored_slots(dir)?;
        let slots = Slots(Arc::new(Shared {
            // What was just read may not have reached the disk, so it is stored afresh.
            stored: Mutex::new(None),
            slots: Mutex::default(),
            fences: RwLock::default(),
            mirroring: Mutex::new(mirror::Mirroring::load(dir)?),
            twins: Twins::default(),
            dirty: AtomicBool::new(true),
            saves: store::Saves::default(),
            freed: Notify::new(),
            changed: watch::Sender::new(()),
            dir: dir.clone(),
            log,
            settings,
            stats,
            backends,
        }));
        for state in stored {
            let slot = slots.new_slot(state, Stage::Persistent, None);
            let name = slot.lock().state.name.clone();
            slots.0.slots.lock().insert(name, slot);
        }
        unless_full(slots.save_now())?;
        Ok(slots)
    }

    fn new_slot(&self, mut state: SlotState, stage: Stage, owner: Option<Pid>) -> Arc<Mutex<Slot>> {
        if !state.id.is_set() {
            state.id = SlotId::random();
        }
        let mut slot = Slot {
            saved: state.position(),
            state,
            stage,
            owner,
            acquired: owner.is_some(),
            inactive_since: owner.is_none().then(now),
            released: None,
            last_consumer: None,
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
        let duplicate = || {
            let message = format!("replication slot \"{name}\" already exists");
            PgError::new(SqlState::DUPLICATE_OBJECT, message)
        };
        if slots.contains_key(&name) {
            return Err(duplicate());
        }
        if let Some(twin) = self.0.twins.holder_of(&name, &self.tombstones()) {
            let detail = format!("The twin at {twin} has it, and this relay has no mirror yet.");
            return Err(duplicate().with_detail(detail));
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
        self.0.twins.nudge();
        Ok(AcquiredSlot::new(self.clone(), slot.clone(), &slot.lock()))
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
        let acquired = self.create(SlotState::new(name, temporary, kind), owner)?;
        acquired.persist().await?;
        Ok(acquired.state())
    }

    /// Finds a slot, and checks the client's right to it.
    pub async fn usable_by(&self, name: &str, identity: &Identity) -> PgResult<SlotState> {
        self.consult(name).await;
        let state = self.get(name).ok_or_else(|| missing(name))?.state;
        state.authorize(identity).map(|()| state)
    }

    /// Acquires a slot for a connection. One that is active or invalidated is refused.
    pub fn acquire(&self, name: &str, owner: Pid) -> PgResult<AcquiredSlot> {
        let acquired = self.try_acquire(name, None, owner)??;
        acquired.check_valid().map(|()| acquired)
    }

    /// Acquires the slot that was `seen`, and never one that has taken its name since. The caller's
    /// right to the first says nothing about the second.
    pub fn acquire_seen(&self, seen: &SlotState, owner: Pid) -> PgResult<AcquiredSlot> {
        let acquired = self.try_acquire(&seen.name, Some(seen.id), owner)??;
        acquired.check_valid().map(|()| acquired)
    }

    /// Acquires a slot, valid or not. The inner error says that it is active, here or on a twin.
    fn try_acquire(
        &self,
        name: &str,
        id: Option<SlotId>,
        owner: Pid,
    ) -> PgResult<PgResult<AcquiredSlot>> {
        let slots = self.0.slots.lock();
        let shared = slots.get(name).ok_or_else(|| missing(name))?;
        let mut slot = shared.lock();
        if id.is_some_and(|id| id != slot.state.id) {
            return Err(missing(name));
        }
        if let Some(pid) = slot.owner.filter(|&pid| pid != owner || slot.acquired) {
            return Ok(Err(active(name, pid)));
        }
        if let Some(TwinUser { twin, pid }) = self.0.twins.user_of(&slot.state) {
            let detail = format!("That is a connection of the relay's twin at {twin}.");
            return Ok(Err(active(name, pid).with_detail(detail)));
        }
        self.0.twins.nudge();
        (slot.owner, slot.acquired, slot.inactive_since) = (Some(owner), true, None);
        Ok(Ok(AcquiredSlot::new(self.clone(), shared.clone(), &slot)))
    }

    /// Drops the slot that was `seen` durably, and never one that has taken its name since. With
    /// `wait` it waits for an active one, and may be cancelled meanwhile.
    pub async fn drop_slot(&self, seen: &SlotState, owner: Pid, wait: bool) -> PgResult<()> {
        loop {
            self.consult(&seen.name).await;
            let freed = self.0.freed.notified();
            match self.try_acquire(&seen.name, Some(seen.id), owner)? {
                Ok(acquired) => return Ok(acquired.remove().await?),
                // Nothing wakes this for a slot that is active on a twin.
                Err(_) if wait => drop(tokio::time::timeout(PATIENCE / 4, freed).await),
                Err(active) => return Err(active),
            }
        }
    }

    /// Drops a connection's temporary slots, as its end or any error on it does.
    pub fn drop_temporary(&self, owner: Pid) {
        let mut slots = self.0.slots.lock();
        let owned = |slot: &Slot| slot.stage == Stage::Temporary && slot.owner == Some(owner);
        for (name, slot) in slots.extract_if(.., |_, slot| owned(&slot.lock())) {
            acquired::note_drop(self.0.backends.get(owner).as_deref(), &slot.lock().state);
            self.forget(&name);
        }
    }

    fn forget(&self, name: &str) {
        self.0.stats.forget_slot(name);
        self.0.twins.nudge();
        self.0.changed.send_replace(());
        self.0.freed.notify_waiters();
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
            twin_user: self.0.twins.user_of(&slot.state),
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

    /// Forgets [`SlotInfo::stopped`], once an operator has dealt with its cause.
    pub fn clear_stop(&self, name: &str) {
        self.find(name).inspect(|slot| slot.lock().stopped = None);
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
        self.0.twins.nudge();
        if let Some(backend) = slot.owner.and_then(|pid| self.0.backends.get(pid)) {
            backend.terminate();
        }
    }
}
