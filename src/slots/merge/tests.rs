//! Relays that act on their own and hear of each other over a network that reorders, repeats and
//! loses messages.

use std::collections::BTreeSet;

use fastrand::Rng;
use walrelay_wire::{FullXid, Oid};

use super::*;
use crate::slots::{LogicalSlot, PhysicalSlot, SkippedTable};

const SEEDS: u64 = 300;
const REASONS: [InvalidationReason; 3] = [
    InvalidationReason::IdleTimeout,
    InvalidationReason::WalRemoved,
    InvalidationReason::TimelineForked,
];

fn logical(id: u64, position: u64) -> SlotState {
    let slot = LogicalSlot {
        confirmed: Some(Lsn(position)),
        sent_upto: Lsn(position),
        ..LogicalSlot::default()
    };
    SlotState {
        id: SlotId(id),
        ..SlotState::new("s", false, SlotKind::Logical(slot))
    }
}

fn physical(id: u64, position: u64) -> SlotState {
    let slot = PhysicalSlot {
        restart: Some(Lsn(position)),
        ..PhysicalSlot::default()
    };
    SlotState {
        id: SlotId(id),
        ..SlotState::new("s", false, SlotKind::Physical(slot))
    }
}

fn invalidated(mut state: SlotState, reason: InvalidationReason) -> SlotState {
    let detail = String::new();
    state.invalidated = Some(Invalidation { reason, detail });
    state
}

/// Does to a slot what a consumer or an operator might.
fn act(state: &mut SlotState, random: &mut Rng) {
    let (action, by) = (random.u8(..20), random.u64(1..4));
    match (action, &mut state.kind) {
        _ if state.invalidated.is_some() => {}
        (0, _) => *state = invalidated(state.clone(), REASONS[random.usize(..3)]),
        (1..4, SlotKind::Logical(slot)) => {
            match action {
                1 => slot.confirmed = slot.confirmed.map(|at| at.saturating_sub(by)),
                2 => slot.failover = !slot.failover,
                _ => {
                    let (oid, schema, name) = (Oid(by as u32), String::new(), String::new());
                    slot.skipped = vec![SkippedTable { oid, schema, name }];
                }
            }
            state.generation += 1;
        }
        (_, SlotKind::Logical(slot)) => {
            slot.confirmed = slot.confirmed.map(|at| at + by);
            slot.sent_upto = slot
                .sent_upto
                .max(slot.confirmed.unwrap() + random.u64(..2));
        }
        (_, SlotKind::Physical(_)) => state.follow_consumer(|state| {
            let slot = state.physical_mut().unwrap();
            match action {
                1..3 => slot.restart = slot.restart.map(|at| at.saturating_sub(by)),
                3..6 => slot.xmin = random.bool().then_some(FullXid(by)),
                _ => slot.restart = slot.restart.map(|at| at + by),
            }
        }),
    }
}

/// Without what is each relay's own.
fn shared(mut state: SlotState) -> SlotState {
    state.lacks_data = false;
    state
}

#[test]
fn a_join_ignores_order_grouping_and_repeats() {
    for seed in 0..10 * SEEDS {
        let random = &mut Rng::with_seed(seed);
        let first = [logical, physical][random.usize(..2)](1, 10);
        let [a, b, c] = [(); 3].map(|()| {
            let mut state = first.clone();
            (0..random.u8(..6)).for_each(|_| act(&mut state, random));
            state
        });
        let join = |a: &SlotState, b: &SlotState| shared(join(a, b));
        assert_eq!(join(&a, &a), a, "seed {seed}");
        assert_eq!(join(&a, &b), join(&b, &a), "seed {seed}");
        assert_eq!(
            join(&join(&a, &b), &c),
            join(&a, &join(&b, &c)),
            "seed {seed}"
        );
    }
}

#[derive(Clone, Default)]
struct Relay {
    slots: BTreeMap<String, SlotState>,
    dropped: Tombstones,
}

impl Relay {
    fn hear(&mut self, twin: &Relay) {
        self.dropped.extend(twin.dropped.iter());
        (self.slots).retain(|_, slot| !self.dropped.contains(slot.id));
        for slot in twin.slots.values() {
            let own = self.slots.get(&slot.name);
            if let Step::Become(new) = step(own, slot, &self.dropped) {
                let was_here = own.and_then(SlotState::position);
                if new.position().is_some() && was_here.is_none_or(|at| new.position() < Some(at)) {
                    assert!(new.lacks_data, "a position that is new here needs checking");
                }
                self.slots.insert(slot.name.clone(), *new);
            }
        }
    }
}

#[test]
fn relays_agree_after_any_order_repeat_or_loss_of_messages() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut relays = [(); 3].map(|()| Relay::default());
        let mut in_flight: Vec<Relay> = Vec::new();
        // Every state that a relay gave a slot by itself, and the slots that were dropped.
        let (mut facts, mut dropped) = (Vec::<SlotState>::new(), BTreeSet::new());
        for now in 1..200 {
            let name = format!("s{}", random.u8(..3));
            let relay = &mut relays[random.usize(..3)];
            match (random.u8(..16), relay.slots.get_mut(&name)) {
                (0..4, _) => {
                    // A part of its state, as a link sends it.
                    let mut message = relay.clone();
                    message.slots.retain(|_, _| random.bool());
                    in_flight.push(message);
                }
                (4..8, _) if !in_flight.is_empty() => {
                    let before: Vec<_> = relay.slots.values().map(|slot| slot.id).collect();
                    relay.hear(&in_flight[random.usize(..in_flight.len())]);
                    let is_kept = |id| relay.slots.values().any(|slot| slot.id == id);
                    assert!(
                        before
                            .into_iter()
                            .all(|id| is_kept(id) || dropped.contains(&id))
                    );
                }
                (8, Some(slot)) => {
                    dropped.insert(slot.id);
                    relay.dropped.bury(slot.id, Timestamp(random.i64(..)));
                    relay.slots.remove(&name);
                }
                (_, Some(slot)) => {
                    slot.lacks_data = false;
                    act(slot, random);
                    facts.push(slot.clone());
                }
                (_, None) => {
                    let new = [logical, physical][random.usize(..2)](now, 10);
                    facts.push(SlotState { name, ..new });
                    relay.hear(&Relay {
                        slots: [(
                            facts[facts.len() - 1].name.clone(),
                            facts[facts.len() - 1].clone(),
                        )]
                        .into(),
                        ..Relay::default()
                    });
                }
            }
        }
        // One more comes with an empty directory, and all meet.
        let mut relays = [&relays[..], &[Relay::default()]].concat();
        for (to, from) in (0..3 * 16).map(|turn| (turn % 4, turn / 4 % 4)) {
            let twin = relays[from].clone();
            relays[to].hear(&twin);
        }
        for relay in &relays {
            assert_eq!(relay.dropped, relays[0].dropped, "seed {seed}");
            for fact in facts.iter().filter(|fact| !dropped.contains(&fact.id)) {
                assert!(relay.slots.contains_key(&fact.name), "seed {seed}");
            }
            for slot in relay.slots.values() {
                // Nothing is invented, and nothing is forgotten.
                let own = facts.iter().filter(|fact| fact.id == slot.id).cloned();
                let expected = own.reduce(|a, b| join(&a, &b)).unwrap();
                assert!(!dropped.contains(&slot.id), "seed {seed}");
                assert_eq!(shared(slot.clone()), shared(expected), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_rewind_beats_progress_and_only_a_fork_invalidates_a_slot_that_went_on() {
    let rewound = SlotState {
        generation: 1,
        ..logical(1, 5)
    };
    assert_eq!(join(&logical(1, 90), &rewound).position(), Some(Lsn(5)));
    for reason in REASONS {
        let lost = invalidated(logical(1, 10), reason);
        assert_eq!(join(&logical(1, 10), &lost).position(), None);
        let stays = reason == InvalidationReason::TimelineForked;
        assert_eq!(join(&lost, &logical(1, 11)).position().is_none(), stays);
    }
    let none = Tombstones::default();
    assert_eq!(
        step(Some(&logical(1, 10)), &logical(2, 99), &none),
        Step::Conflict
    );
}

#[test]
fn all_relays_forget_the_same_tombstones() {
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let mut drops: Vec<_> = (0..30)
            .map(|_| (SlotId(random.u64(..20)), Timestamp(random.i64(0..9))))
            .collect();
        let [first, second] = [(); 2].map(|()| {
            random.shuffle(&mut drops);
            let mut known = Tombstones::default();
            for some in drops.chunks(random.usize(1..9)) {
                known.extend_within(some.iter().copied(), 5);
            }
            known
        });
        assert_eq!((first.0.len(), &first), (5, &second), "seed {seed}");
    }
}

#[test]
fn a_position_counts_only_on_the_timeline_that_it_came_from() {
    let (old, new) = (
        History::first(),
        History::parse(TimelineId(2), b"1 0/A").unwrap(),
    );
    let (behind, ahead) = (Standing::of(&old, &new), Standing::of(&new, &old));
    assert_eq!(Standing::of(&new, &new), Standing::Same);
    for standing in [behind, ahead] {
        assert_eq!(standing.translate(&logical(1, 10)), Some(logical(1, 10)));
    }
    let mut sent_past = logical(1, 3);
    sent_past.logical_mut().unwrap().sent_upto = Lsn(11);
    assert!(has_forked(&behind.translate(&sent_past).unwrap()));
    assert_eq!(behind.translate(&physical(1, 11)), Some(physical(1, 10)));
    let forked = invalidated(logical(1, 3), InvalidationReason::TimelineForked);
    for early in [sent_past, physical(1, 11), forked] {
        assert_eq!(ahead.translate(&early), None);
    }
}
