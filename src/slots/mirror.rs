//! Applies what twins say of their slots to this relay's, by the rules of [`merge`].
//!
//! A mirror is an ordinary slot, except that it may [lack data](SlotState::lacks_data). A state that
//! cannot be applied yet is kept and tried again, also after its twin has gone.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use walrelay_wal::History;
use walrelay_wire::{PgError, Severity, SqlState, TimelineId, Timestamp};

use super::merge::{self, Standing, Step, Tombstones};
use super::stored::DROPPED;
use super::{AcquiredSlot, InvalidationReason, Slot, SlotId, SlotState, Slots, Stage, Twins, now};
use crate::audit::audit;
use crate::backend::Pid;
use crate::blocking::blocking;
use crate::storage::disk::{Dir, DiskResult};

/// Holds the tombstones. It exists once the relay has had a twin.
pub const DROPPED_FILE: &str = "dropped";
/// More than a twin can have slots.
const MAX_POSTPONED: usize = 1 << 18;
/// The owner of a slot while a twin's drop of it is saved.
const NOBODY: Pid = Pid(0);

#[derive(Default)]
pub(super) struct Mirroring {
    /// `None` in a relay that has never had a twin.
    dropped: Option<Arc<Tombstones>>,
    is_unsaved: bool,
    /// A slot with a tombstone may still be listed.
    needs_sweep: bool,
    /// By the slot, and the timeline of the twin that it came from.
    postponed: BTreeMap<(SlotId, TimelineId), (Arc<History>, SlotState)>,
}

impl Mirroring {
    /// Does blocking I/O.
    pub fn load(dir: &Dir) -> DiskResult<Mirroring> {
        let dropped = stored_tombstones(dir)?.map(Arc::new);
        Ok(Mirroring {
            needs_sweep: dropped.is_some(),
            dropped,
            ..Mirroring::default()
        })
    }
}

/// The tombstones in a data directory, or `None` if it has never had a twin. Does blocking I/O.
pub fn stored_tombstones(dir: &Dir) -> DiskResult<Option<Tombstones>> {
    dir.load(DROPPED_FILE, DROPPED)
}

enum Outcome {
    Unchanged,
    Moved,
    /// It was created, altered or invalidated, which is saved before the twin is answered.
    Changed,
    Postponed,
}

/// The error for a mirror that lacks data. It ends the connection if another host would do better.
pub fn not_ready(name: &str, why: String, twin: Option<String>) -> PgError {
    let message = format!("replication slot \"{name}\" is not ready on this relay");
    let error = match twin {
        Some(twin) => PgError::fatal(SqlState::CANNOT_CONNECT_NOW, message).with_hint(format!(
            "Connect again, with the twin at {twin} among the hosts. It can serve the slot."
        )),
        None => PgError::new(SqlState::CANNOT_CONNECT_NOW, message)
            .with_hint("Try again, with the relay's twins among the hosts."),
    };
    error.with_detail(why)
}

impl Slots {
    /// The warning for a slot whose last rewind or alteration no twin is known to have.
    pub fn unmirrored(&self, name: &str) -> Option<PgError> {
        let state = self.get(name)?.state;
        let is_missing = self.twins().are_expected() && !self.twins().has_alteration(&state);
        let message = format!("no twin has this change to replication slot \"{name}\" yet");
        let detail = "A consumer that moves to a twin before then finds the slot as it was.";
        (is_missing && !state.temporary).then(|| {
            PgError::new(SqlState::WARNING, message)
                .with_severity(Severity::Warning)
                .with_detail(detail)
        })
    }

    pub fn twins(&self) -> &Twins {
        &self.0.twins
    }

    /// Has those who [subscribe](Slots::subscribe) look at the slots' needs again.
    pub fn announce(&self) {
        self.0.changed.send_replace(());
    }

    /// Whether the data directory has ever had a twin.
    pub fn is_mirrored(&self) -> bool {
        self.0.mirroring.lock().dropped.is_some()
    }

    /// From now on drops leave tombstones. That must be durable before a twin learns of any slot.
    pub async fn begin_mirroring(&self) -> DiskResult<()> {
        {
            let mut mirroring = self.0.mirroring.lock();
            if mirroring.dropped.is_none() {
                (mirroring.dropped, mirroring.is_unsaved) = (Some(Arc::default()), true);
                self.0.dirty.store(true, Ordering::Release);
            }
        }
        self.save().await
    }

    pub fn tombstones(&self) -> Arc<Tombstones> {
        self.0.mirroring.lock().dropped.clone().unwrap_or_default()
    }

    fn change_tombstones(&self, change: impl FnOnce(&mut Tombstones)) {
        let mirroring = &mut *self.0.mirroring.lock();
        if let Some(dropped) = &mut mirroring.dropped {
            change(Arc::make_mut(dropped));
            (mirroring.is_unsaved, mirroring.needs_sweep) = (true, true);
            self.0.dirty.store(true, Ordering::Release);
        }
    }

    /// Stores the tombstone of a slot that has just been dropped. A crash before this lets a twin
    /// bring the slot back, but its client has not been answered yet. Does blocking I/O.
    pub(super) fn bury(&self, id: SlotId) {
        if self.is_mirrored() {
            self.change_tombstones(|dropped| dropped.bury(id, now()));
            // The slot is gone either way. The next save tries again, and logs a failure.
            let _ = self.save_now();
        }
    }

    /// A part of each save. Does blocking I/O.
    pub(super) fn store_tombstones(&self) -> DiskResult<()> {
        if !std::mem::take(&mut self.0.mirroring.lock().is_unsaved) {
            return Ok(());
        }
        let stored = self.0.dir.store(DROPPED_FILE, DROPPED, &self.tombstones());
        (stored.and_then(|()| self.0.log.expect_files(&[DROPPED_FILE]))).inspect_err(|_| {
            self.0.mirroring.lock().is_unsaved = true;
            self.0.dirty.store(true, Ordering::Release);
        })
    }

    /// Shows `each` every slot that is or will be permanent, with its user and whether it is
    /// finished. `each` runs under the slot's lock.
    pub fn each_permanent(&self, mut each: impl FnMut(&SlotState, Option<Pid>, bool)) {
        for slot in self.all() {
            let slot = slot.lock();
            if !slot.state.temporary {
                each(&slot.state, slot.owner, slot.stage == Stage::Persistent);
            }
        }
    }

    /// Takes in a twin's drops, and its slots with their positions in `history`. All but moves are
    /// durable when it returns. Does blocking I/O.
    pub fn merge(
        &self,
        dropped: Vec<(SlotId, Timestamp)>,
        history: &Arc<History>,
        slots: Vec<SlotState>,
    ) -> DiskResult<()> {
        let known = self.tombstones();
        let has_drops = dropped.iter().any(|(id, _)| !known.contains(*id));
        if has_drops {
            self.change_tombstones(|known| known.extend(dropped));
        }
        let swept = self.sweep();
        let has_changes = self.apply_all(slots.into_iter().map(|slot| (history.clone(), slot)));
        match has_drops || has_changes {
            true => self.save_now().and(swept),
            false => swept,
        }
    }

    /// Tries again what could not be applied. A failure to save is left to the next save.
    pub async fn merge_postponed(&self) {
        let has_work = {
            let mirroring = self.0.mirroring.lock();
            mirroring.needs_sweep || !mirroring.postponed.is_empty()
        };
        let slots = self.clone();
        let retry = move || {
            let _ = slots.sweep();
            let postponed = slots.0.mirroring.lock().postponed.clone();
            slots.apply_all(postponed.into_values());
        };
        if has_work {
            blocking(retry).await;
        }
    }

    /// Brings a slot up to date with the prompt twins if it would otherwise be refused, since that
    /// may rest on old news.
    pub async fn consult(&self, name: &str) {
        let is_usable = |slot: super::SlotInfo| slot.twin_user.is_none() && !slot.state.lacks_data;
        if self.twins().are_expected() && !self.get(name).is_some_and(is_usable) {
            self.twins().exchange().await;
        }
        self.merge_postponed().await;
    }

    /// Drops the slots that have tombstones. One that is in use has its connection ended first.
    fn sweep(&self) -> DiskResult<()> {
        if !std::mem::take(&mut self.0.mirroring.lock().needs_sweep) {
            return Ok(());
        }
        let (dropped, mut leaving, mut is_left) = (self.tombstones(), Vec::new(), false);
        for shared in self.all() {
            let mut slot = shared.lock();
            if !dropped.contains(slot.state.id) || slot.stage != Stage::Persistent {
                continue;
            }
            if self.evict(&slot) {
                is_left = true;
                continue;
            }
            audit!(None, "a twin has dropped the slot", slot = slot.state.name);
            (slot.owner, slot.acquired, slot.stage) = (Some(NOBODY), true, Stage::Transient);
            self.0.dirty.store(true, Ordering::Release);
            leaving.push(AcquiredSlot::new(self.clone(), shared.clone(), &slot));
        }
        // What they retain is kept until the file no longer lists them.
        let saved = match leaving.is_empty() {
            true => Ok(()),
            false => self.save_now(),
        };
        if saved.is_err() {
            (leaving.iter()).for_each(|left| left.slot.lock().stage = Stage::Persistent);
        }
        self.0.mirroring.lock().needs_sweep |= is_left || saved.is_err();
        saved
    }

    /// Ends the connection that has the slot, and says whether there is one.
    fn evict(&self, slot: &Slot) -> bool {
        if let Some(backend) = slot.owner.and_then(|pid| self.0.backends.get(pid)) {
            backend.terminate();
        }
        slot.owner.is_some()
    }

    /// Returns whether more than positions have changed.
    fn apply_all(&self, slots: impl Iterator<Item = (Arc<History>, SlotState)>) -> bool {
        let (own, mut has_changes) = (self.0.log.history(), false);
        let mut last: Option<(Arc<History>, Standing)> = None;
        for (history, twin) in slots {
            let standing = match &last {
                Some((known, standing)) if Arc::ptr_eq(known, &history) => *standing,
                _ => (last.insert((history.clone(), Standing::of(&history, &own)))).1,
            };
            let translated = standing.translate(&twin);
            match translated.map_or(Outcome::Postponed, |twin| self.apply(&twin, own.timeline())) {
                Outcome::Unchanged | Outcome::Moved => {}
                Outcome::Changed => has_changes = true,
                Outcome::Postponed => {
                    self.postpone(history, twin);
                    continue;
                }
            }
            // It stays listed until it is applied, so that `consult` cannot pass it over meanwhile.
            let (mut mirroring, key) = (self.0.mirroring.lock(), (twin.id, history.timeline()));
            if (mirroring.postponed.get(&key)).is_some_and(|(_, known)| *known == twin) {
                mirroring.postponed.remove(&key);
            }
        }
        has_changes
    }

    fn postpone(&self, history: Arc<History>, twin: SlotState) {
        let postponed = &mut self.0.mirroring.lock().postponed;
        let has_room = postponed.len() < MAX_POSTPONED;
        match postponed.entry((twin.id, history.timeline())) {
            Entry::Occupied(mut known) => known.get_mut().1 = merge::join(&known.get().1, &twin),
            Entry::Vacant(place) if has_room => _ = place.insert((history, twin)),
            Entry::Vacant(_) => {}
        }
    }

    /// `twin` has its positions on `timeline`.
    fn apply(&self, twin: &SlotState, timeline: TimelineId) -> Outcome {
        let mut all = self.0.slots.lock();
        let listed = all.get(&twin.name).cloned();
        let mut slot = listed.as_ref().map(|slot| slot.lock());
        // Looked at under these locks: a fork either finds the change, or has set its fence. And a
        // slot has its tombstone before its name is free.
        if self.fence(timeline).is_some() {
            return Outcome::Postponed;
        }
        let own = slot.as_ref().map(|slot| &slot.state);
        match (merge::step(own, twin, &self.tombstones()), &mut slot) {
            (Step::Nothing, _) => Outcome::Unchanged,
            (Step::Become(state), Some(slot)) if slot.stage == Stage::Persistent => {
                self.replace(slot, *state, twin)
            }
            (Step::Become(state), None)
                if all.len() < self.0.settings.get().max_replication_slots =>
            {
                audit!(None, "mirroring a twin's slot", slot = state.name);
                all.insert(
                    twin.name.clone(),
                    self.new_slot(*state, Stage::Persistent, None),
                );
                self.0.dirty.store(true, Ordering::Release);
                self.0.changed.send_replace(());
                self.twins().welcome_back(&twin.name);
                Outcome::Changed
            }
            _ => Outcome::Postponed,
        }
    }

    fn replace(&self, slot: &mut Slot, mut state: SlotState, twin: &SlotState) -> Outcome {
        let is_altered = merge::version(&state) != merge::version(&slot.state);
        let is_idle = |state: &SlotState| {
            (state.invalidated.as_ref())
                .is_some_and(|why| why.reason == InvalidationReason::IdleTimeout)
        };
        let timeout = self.0.settings.get().idle_replication_slot_timeout;
        let is_in_use = slot.owner.is_some()
            || (slot.released.zip(timeout)).is_some_and(|(at, timeout)| at.elapsed() < timeout);
        if is_in_use && is_idle(&state) && !is_idle(&slot.state) {
            // The twin could not see the consumer that is here, or that comes only to poll.
            self.change(slot, |own| {
                own.generation = state.generation.saturating_add(1)
            });
            return Outcome::Changed;
        }
        // The consumer would go on from its old position and with its old options. A new list of
        // skipped tables it follows by itself.
        let is_followed = merge::is_skip(&slot.state, &state);
        if is_altered && !is_followed && state.logical().is_some() && self.evict(slot) {
            return Outcome::Postponed;
        }
        if let (true, Some(mirror), Some(twin)) =
            (state.lacks_data, state.logical_mut(), twin.logical())
        {
            // The relay will connect to the database, which may have been renamed.
            mirror.database_name.clone_from(&twin.database_name);
        }
        if is_altered || state.position() > slot.state.position() {
            slot.inactive_since = slot.inactive_since.map(|_| now());
            slot.stopped = None;
        }
        if is_altered {
            audit!(
                None,
                "a twin has rewound or altered the slot",
                slot = state.name
            );
        }
        let changes_validity = state.invalidated.is_some() != slot.state.invalidated.is_some();
        if let Some(invalidation) = &state.invalidated {
            self.invalidate_slot(slot, invalidation.clone());
        }
        self.change(slot, |own| *own = state);
        match is_altered || changes_validity {
            true => Outcome::Changed,
            false => Outcome::Moved,
        }
    }

    /// Records that the relay has lost the change log of a slot, as it was `seen`.
    pub fn mark_lacking(&self, seen: &SlotState) {
        let Some(slot) = self.find(&seen.name).filter(|_| !seen.lacks_data) else {
            return;
        };
        let mut slot = slot.lock();
        if slot.state.is_same_slot(seen) {
            self.change(&mut slot, |state| state.lacks_data = true);
            // Its reader would go on in the next change log, which begins later.
            self.evict(&slot);
            self.twins().nudge();
        }
    }

    /// A twin that gives the name of `own` to another slot of its database, which is further back.
    /// A consumer that had been reading that one would miss changes here.
    pub fn earlier_namesake_of(&self, own: &SlotState) -> Option<String> {
        let (twin, id) = self.twins().namesake_of(own)?;
        let database = |state: &SlotState| state.logical().map(|slot| slot.database);
        let mirroring = self.0.mirroring.lock();
        let heard = (id, TimelineId(0))..=(id, TimelineId(u32::MAX));
        let (_, (_, other)) = mirroring.postponed.range(heard).next_back()?;
        let is_earlier = other.position().is_some_and(|at| Some(at) < own.position());
        (is_earlier && database(other) == database(own)).then_some(twin)
    }

    /// A later timeline on which a twin has served `own`, while this relay has yet to follow.
    pub fn later_timeline_of(&self, own: &SlotState) -> Option<TimelineId> {
        let next = TimelineId(self.0.log.history().timeline().0.saturating_add(1));
        let later = (own.id, next)..=(own.id, TimelineId(u32::MAX));
        let mirroring = self.0.mirroring.lock();
        let (&(_, timeline), _) = mirroring.postponed.range(later).next()?;
        Some(timeline)
    }

    /// Records that the relay has all that a logical slot needs, unless the slot has gone back
    /// since it was `seen`.
    pub fn mark_ready(&self, seen: &SlotState) {
        self.update(&seen.name, |state| {
            if state.is_same_slot(seen) && state.position() >= seen.position() {
                state.lacks_data = false;
                tracing::info!(slot = state.name, "the mirror is ready");
            }
        });
        self.twins().welcome_back(&seen.name);
        self.twins().nudge();
    }
}
