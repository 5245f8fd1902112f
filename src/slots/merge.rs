//! How two relays' states of one slot become one. Pure logic.
//!
//! There is no leader. [`join`] takes the later of two states, whichever relay has it, so relays
//! agree once each has heard the others' last word, in any order and however often. A state that is
//! too old costs a consumer a repeat, never a loss.
//!
//! A position stands for different WAL on different timelines, so a twin's state goes through
//! [`Standing::translate`] first.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use walrelay_wal::History;
use walrelay_wire::{Lsn, TimelineId, Timestamp};

use super::{Invalidation, InvalidationReason, SlotId, SlotKind, SlotState};

/// How many drops are remembered. A twin that was away for more brings the oldest slots back.
pub const MAX_TOMBSTONES: usize = 10_000;

/// The slots that were dropped, each with the time of that. Only this drops a twin's slot: a relay
/// that lacks a slot may just have lost its disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tombstones(BTreeMap<SlotId, Timestamp>);

impl Tombstones {
    pub fn contains(&self, id: SlotId) -> bool {
        self.0.contains_key(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SlotId, Timestamp)> {
        self.0.iter().map(|(&id, &at)| (id, at))
    }

    /// Those that `earlier` lacks.
    pub fn since(&self, earlier: &Tombstones) -> Vec<(SlotId, Timestamp)> {
        let is_new = |(id, at): &(SlotId, Timestamp)| earlier.0.get(id) != Some(at);
        self.iter().filter(is_new).collect()
    }

    /// Records a drop as the newest, even if a twin's clock is ahead of `now`.
    pub fn bury(&mut self, id: SlotId, now: Timestamp) {
        let after = self.0.values().map(|at| at.0.saturating_add(1));
        self.extend([(id, Timestamp(after.fold(now.0, i64::max)))]);
    }

    /// Every relay forgets the same ones, so none hands a forgotten one back.
    pub fn extend(&mut self, dropped: impl IntoIterator<Item = (SlotId, Timestamp)>) {
        self.extend_within(dropped, MAX_TOMBSTONES);
    }

    fn extend_within(&mut self, dropped: impl IntoIterator<Item = (SlotId, Timestamp)>, n: usize) {
        for (id, at) in dropped {
            let known = self.0.entry(id).or_insert(at);
            known.0 = known.0.max(at.0);
        }
        if self.0.len() > n {
            let mut ages: Vec<_> = self.iter().map(|(id, at)| (at.0, id)).collect();
            let (oldest, ..) = ages.select_nth_unstable(self.0.len() - n);
            oldest.iter().for_each(|(_, id)| _ = self.0.remove(id));
        }
    }
}

/// How a twin's timeline relates to this relay's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Same,
    /// The twin has followed a failover that this relay has yet to see. Their WAL is equal up to
    /// here.
    Ahead(Lsn),
    /// The twin is still on this timeline, which the relay has left at this position.
    Behind(TimelineId, Lsn),
}

impl Standing {
    pub fn of(twin: &History, own: &History) -> Standing {
        match (twin != own).then(|| own.divergence(twin)).flatten() {
            None => Standing::Same,
            Some(at) if twin.timeline() < own.timeline() => {
                Standing::Behind(twin.timeline_at(at), at)
            }
            Some(at) => Standing::Ahead(at),
        }
    }

    /// A twin's state as it counts on this relay's timeline. `None` until the relay has followed
    /// the twin, which it never does if the twin's upstream is only a copy of the cluster.
    pub fn translate(self, twin: &SlotState) -> Option<SlotState> {
        let sent = twin.logical().map(|slot| slot.sent_upto);
        let reach = twin.last_position().max(sent).unwrap_or_default();
        let mut state = twin.clone();
        match (self, &mut state.kind) {
            (Standing::Ahead(shared), _) if reach > shared || has_forked(twin) => return None,
            (Standing::Behind(_, at), SlotKind::Physical(slot)) => {
                slot.restart = slot.restart.map(|restart| restart.min(at));
            }
            (Standing::Behind(timeline, at), SlotKind::Logical(_))
                if reach > at && !has_forked(twin) =>
            {
                state.invalidated = Some(Invalidation::forked(reach, timeline, at));
            }
            _ => {}
        }
        Some(state)
    }
}

fn has_forked(state: &SlotState) -> bool {
    (state.invalidated.as_ref()).is_some_and(|why| why.reason == InvalidationReason::TimelineForked)
}

/// Orders the rewinds and alterations of a slot. The options decide between two that were made at
/// once on relays that were cut apart.
pub fn version(state: &SlotState) -> impl Ord + use<> {
    let options = state.logical().map(|slot| {
        let skipped: Vec<_> = slot.skipped.iter().map(|table| table.oid).collect();
        (slot.two_phase, slot.two_phase_at, slot.failover, skipped)
    });
    (state.generation, options)
}

/// Whether one change of the skipped tables, and so no rewind, lies between two states of a slot.
pub fn is_skip(before: &SlotState, after: &SlotState) -> bool {
    before.generation.checked_add(1) == Some(after.generation)
        && (before.logical().zip(after.logical())).is_some_and(|(before, after)| {
            before.skipped != after.skipped && before.two_phase_at == after.two_phase_at
        })
}

/// The later of two states of one slot.
///
/// A fork's invalidation is a fact about the consumer, and always stays. Any other says that one
/// relay gave up the data at one position, so it falls if the consumer has got further on another.
pub fn join(own: &SlotState, twin: &SlotState) -> SlotState {
    let order = |state: &SlotState| {
        let xmins = state.physical().map(|slot| (slot.xmin, slot.catalog_xmin));
        (version(state), state.last_position(), xmins)
    };
    let (later, earlier) = match order(twin) > order(own) {
        true => (twin, own),
        false => (own, twin),
    };
    let place = |state: &SlotState| (version(state), state.last_position());
    let counts = |state: &&SlotState| has_forked(state) || place(state) == place(later);
    let invalidations = [later, earlier].into_iter().filter(counts);
    let invalidations = invalidations.filter_map(|state| state.invalidated.as_ref());
    let mut joined = SlotState {
        invalidated: invalidations
            .max_by_key(|why| (why.reason, &why.detail))
            .cloned(),
        ..later.clone()
    };

    // What follows is each relay's own.
    let goes_back = match (joined.position(), own.position()) {
        (Some(new), Some(old)) => new < old,
        (new, _) => new.is_some(),
    };
    joined.lacks_data = own.lacks_data || goes_back;
    if let (Some(slot), Some(own), Some(twin)) =
        (joined.logical_mut(), own.logical(), twin.logical())
    {
        slot.sent_upto = own.sent_upto.max(twin.sent_upto);
        (slot.streaming, slot.made_alone_at) = (own.streaming, None);
        slot.database_name.clone_from(&own.database_name);
    }
    joined
}

/// What to do about a twin's slot.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    /// List it with this state, or give it that.
    Become(Box<SlotState>),
    /// The name belongs to another slot here. Neither replaces the other, since each may have a
    /// consumer.
    Conflict,
}

/// `own` is the relay's slot of the same name.
pub fn step(own: Option<&SlotState>, twin: &SlotState, dropped: &Tombstones) -> Step {
    match own {
        _ if dropped.contains(twin.id) => Step::Nothing,
        Some(own) if !own.is_same_slot(twin) => Step::Conflict,
        Some(own) => match join(own, twin) {
            joined if joined == *own => Step::Nothing,
            joined => Step::Become(Box::new(joined)),
        },
        None => {
            let mut mirror = twin.clone();
            mirror.lacks_data = mirror.position().is_some();
            if let Some(slot) = mirror.logical_mut() {
                (slot.streaming, slot.made_alone_at) = (false, None);
            }
            Step::Become(Box::new(mirror))
        }
    }
}
