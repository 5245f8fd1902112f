//! The two ends of a link's bookkeeping, which let an update hold only what has changed. Pure logic.

use std::sync::Arc;

use foldhash::HashMap;
use walrelay_wal::History;
use walrelay_wire::{Lsn, PgResult};

use super::protocol::{MAX_SLOTS, Move, Offer, Update, violation};
use crate::backend::Pid;
use crate::slots::{Mirror, SlotKind, SlotState, Tombstones};

fn place(slot: &SlotState) -> (Option<Lsn>, Lsn) {
    let sent = slot.logical().map_or(Lsn::INVALID, |slot| slot.sent_upto);
    (slot.last_position(), sent)
}

fn move_to(slot: &mut SlotState, position: Lsn, sent: Lsn) {
    match &mut slot.kind {
        SlotKind::Physical(slot) => slot.restart = Some(position),
        SlotKind::Logical(slot) => (slot.confirmed, slot.sent_upto) = (Some(position), sent),
    }
}

/// What the twin has been told.
#[derive(Default)]
pub struct Told {
    history: Option<Arc<History>>,
    dropped: Arc<Tombstones>,
    /// Each with the number of the last update for which it was listed.
    slots: HashMap<String, (Offer, u64)>,
    updates: u64,
}

impl Told {
    /// Adds a slot to `update` if it has changed. One that has not costs no allocation.
    pub fn list(&mut self, slot: &SlotState, user: Option<Pid>, ready: bool, update: &mut Update) {
        let user = user.map(|pid| pid.0);
        if let Some((told, listed)) = self.slots.get_mut(&slot.name) {
            *listed = self.updates;
            let moved = match place(slot) {
                now if now == place(&told.slot) => None,
                (position, sent) => position.map(|position| (position, sent)),
            };
            if let Some((position, sent)) = moved {
                move_to(&mut told.slot, position, sent);
            }
            if (&told.slot, told.user, told.ready) == (slot, user, ready) {
                let step = moved.map(|(position, sent)| Move(slot.name.clone(), position, sent));
                return update.moves.extend(step);
            }
        }
        let slot = slot.clone();
        let offer = Offer { slot, user, ready };
        update.slots.push(offer.clone());
        (self.slots).insert(offer.slot.name.clone(), (offer, self.updates));
    }

    /// Completes an update, once every slot has been listed.
    pub fn finish(&mut self, history: Arc<History>, dropped: Arc<Tombstones>, update: &mut Update) {
        let gone = (self.slots).extract_if(|_, (_, listed)| *listed != self.updates);
        update.gone = gone.map(|(name, _)| name).collect();
        self.updates += 1;
        if !Arc::ptr_eq(&dropped, &self.dropped) {
            let new = dropped.since(&self.dropped).into_iter();
            update.dropped = new.map(|(id, at)| (id.0, at.0)).collect();
            self.dropped = dropped;
        }
        if self.history.as_ref() != Some(&history) {
            update.history = Some(history.as_ref().into());
            self.history = Some(history);
        }
    }

    /// Has the next update offer every slot in full, as after one that was not sent.
    pub fn forget_slots(&mut self) {
        // No slot has this user. The names stay, so that those that go are reported.
        (self.slots.values_mut()).for_each(|(told, _)| told.user = Some(i32::MIN));
    }
}

/// What the twin has said.
#[derive(Default)]
pub struct Heard {
    history: Option<Arc<History>>,
    slots: HashMap<String, SlotState>,
}

/// The slots that an update has changed.
pub struct News {
    pub history: Arc<History>,
    pub slots: Vec<SlotState>,
    /// `None` for a slot that has gone.
    pub mirrors: Vec<(String, Option<Mirror>)>,
}

impl Heard {
    /// Takes the slots out of `update`.
    pub fn take(&mut self, update: &mut Update) -> PgResult<News> {
        if let Some(timelines) = &update.history {
            self.history = Some(Arc::new(timelines.to_history()?));
        }
        let history = self.history.clone();
        let history = history.ok_or_else(|| violation("it has not named its timeline"))?;
        let (mut slots, mut mirrors) = (Vec::new(), Vec::new());
        for name in update.gone.drain(..) {
            self.slots.remove(&name);
            mirrors.push((name, None));
        }
        for Offer { slot, user, ready } in update.slots.drain(..) {
            let mirror = Mirror {
                id: slot.id,
                generation: slot.generation,
                user: user.map(Pid),
                is_ready: ready,
            };
            mirrors.push((slot.name.clone(), Some(mirror)));
            self.slots.insert(slot.name.clone(), slot.clone());
            slots.push(slot);
        }
        if self.slots.len().max(update.moves.len()) > MAX_SLOTS {
            return Err(violation(format!("more than {MAX_SLOTS} slots")));
        }
        let mut moved = foldhash::HashSet::default();
        for Move(name, position, sent) in &update.moves {
            let slot = self.slots.get_mut(name).filter(|_| moved.insert(name));
            let slot = slot.ok_or_else(|| violation("it moves an unknown slot, or one twice"))?;
            move_to(slot, *position, *sent);
            slots.push(slot.clone());
        }
        Ok(News {
            history,
            slots,
            mirrors,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::slots::{LogicalSlot, PhysicalSlot, SlotId};

    fn new_slot(name: &str, random: &mut fastrand::Rng) -> SlotState {
        let kind = match random.bool() {
            true => SlotKind::Physical(PhysicalSlot::default()),
            false => SlotKind::Logical(LogicalSlot {
                confirmed: Some(Lsn(1)),
                ..LogicalSlot::default()
            }),
        };
        SlotState {
            id: SlotId(random.u64(1..)),
            ..SlotState::new(name, false, kind)
        }
    }

    #[test]
    fn the_twin_rebuilds_every_slot_from_the_changes() {
        for seed in 0..50 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let (mut told, mut heard) = (Told::default(), Heard::default());
            let mut own = BTreeMap::<String, SlotState>::new();
            for _ in 0..100 {
                let name = format!("s{}", random.u8(..4));
                let action = random.u8(..8);
                match (action, own.get_mut(&name)) {
                    (0, _) | (_, None) => _ = own.insert(name.clone(), new_slot(&name, random)),
                    (1, _) => _ = own.remove(&name),
                    (2, Some(slot)) => slot.generation += 1,
                    (_, Some(slot)) => move_to(slot, Lsn(random.u64(..9)), Lsn(random.u64(..9))),
                }
                let mut update = Update::default();
                if random.u8(..10) == 0 {
                    own.values()
                        .for_each(|slot| told.list(slot, None, true, &mut Update::default()));
                    told.forget_slots();
                }
                own.values()
                    .for_each(|slot| told.list(slot, None, true, &mut update));
                told.finish(Arc::new(History::first()), Arc::default(), &mut update);
                let mut update = Update::parse(&serde_json::to_vec(&update).unwrap()).unwrap();
                heard.take(&mut update).unwrap();
                assert_eq!(BTreeMap::from_iter(heard.slots.clone()), own, "seed {seed}");
            }
            let mut update = Update::default();
            own.values()
                .for_each(|slot| told.list(slot, None, true, &mut update));
            assert!(update.slots.is_empty() && update.moves.is_empty());
        }
    }
}
