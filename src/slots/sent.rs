//! How far each logical slot's consumer has been sent, and the fences that stop it at a fork.
//!
//! `failover` decides when a timeline is fenced and its slots are invalidated. This file makes that
//! exact: a sender records each position under the slot's lock before it sends it, so the position
//! is either seen by the invalidation or refused by the fence.

use std::cell::LazyCell;
use std::sync::atomic::Ordering;

use walrelay_wal::Fork;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

use super::{AcquiredSlot, Invalidation, SlotKind, SlotState, Slots, refusal};
use crate::storage::disk::DiskResult;
use crate::storage::wal::Mode;

/// Where the log has left a timeline, or is about to.
#[derive(Clone, Copy)]
pub(super) struct Fence {
    timeline: TimelineId,
    at: Lsn,
}

impl AcquiredSlot {
    /// Refuses a start position that this slot never sent, if a fork lies between the slot and it.
    /// The consumer may have it from the old timeline, where it stands for other transactions.
    pub fn check_start(&self, from: Lsn) -> PgResult<()> {
        let Some((known, fork)) = self.slots.unvouched_fork(&self.state(), from) else {
            return Ok(());
        };
        let message = format!("cannot start at {from}, which may be on an abandoned timeline");
        let detail = format!(
            "The slot has given out nothing past {known}, and a failover left timeline {} at {}. \
             The consumer may hold changes that the new primary never had, and would miss that \
             primary's first.",
            fork.from, fork.at
        );
        let hint = "Copy the data again. If the position came from the new primary, move the slot \
                    there with pg_replication_slot_advance.";
        Err(refusal(message).with_detail(detail).with_hint(hint))
    }

    /// Saves that the slot is streaming, which a relay must do before the slot's first output.
    pub async fn begin_streaming(&self) -> DiskResult<()> {
        if self.slots.0.log.mode() == Mode::Primary {
            return Ok(());
        }
        self.update(|state| state.logical_mut().map(|slot| slot.streaming = true));
        self.save().await
    }

    /// Must succeed before the consumer is told of `lsn` in any way: by data, by a keepalive, or as
    /// the slot's position. `timeline` is the one that was being decoded when `lsn` was published.
    pub fn record_sent(&self, timeline: TimelineId, lsn: Lsn) -> PgResult<()> {
        {
            let state = &mut self.slot.lock().state;
            let is_valid = state.invalidated.is_none();
            if let Some(slot) = state.logical_mut().filter(|_| is_valid) {
                if self.slots.passes_fence(timeline, lsn) {
                    let message = "terminating connection because of a timeline switch";
                    return Err(PgError::fatal(SqlState::SERIALIZATION_FAILURE, message)
                        .with_hint("Connect again. The slot has lost nothing."));
                }
                slot.sent_upto = slot.sent_upto.max(lsn);
                return Ok(());
            }
        }
        self.check_valid()
    }

    /// Moves the slot to the position of `timeline` that its consumer has confirmed, but not past a
    /// fence, where it would count as a position on the new timeline. A physical slot can move
    /// back, as in PostgreSQL.
    pub fn confirm(&self, timeline: TimelineId, lsn: Lsn) {
        let mut slot = self.slot.lock();
        let lsn = self.slots.fence(timeline).map_or(lsn, |at| at.min(lsn));
        let moves = match slot.state.kind {
            SlotKind::Physical(_) => slot.state.position() != Some(lsn),
            SlotKind::Logical(_) => slot.state.position().is_some_and(|now| now < lsn),
        };
        if moves {
            let confirm = |state: &mut SlotState| match &mut state.kind {
                SlotKind::Physical(physical) => physical.restart = Some(lsn),
                SlotKind::Logical(logical) => {
                    logical.confirmed = Some(lsn);
                    logical.rewound.take_if(|rewound| rewound.at <= lsn);
                }
            };
            (self.slots).change(&mut slot, |state| state.follow_consumer(confirm));
        }
    }
}

impl Slots {
    /// The furthest position that a logical slot has given out, and a fork between it and `from`.
    pub fn unvouched_fork(&self, state: &SlotState, from: Lsn) -> Option<(Lsn, Fork)> {
        let slot = state.logical()?;
        let known = slot.sent_upto.max(slot.confirmed.unwrap_or_default());
        let history = self.0.log.history();
        let fork = (history.forks().iter()).find(|fork| (known..from).contains(&fork.at))?;
        Some((known, *fork))
    }

    /// At a start, counts each slot that was streaming when the process ended as sent up to `bound`.
    /// That is called only if there is such a slot, since it may have to read WAL.
    pub fn end_interrupted_streams(&self, bound: impl FnOnce() -> Lsn) {
        let bound = LazyCell::new(bound);
        for slot in self.all() {
            if let Some(slot) = slot.lock().state.logical_mut()
                && std::mem::take(&mut slot.streaming)
            {
                slot.sent_upto = slot.sent_upto.max(*bound);
                self.0.dirty.store(true, Ordering::Release);
            }
        }
    }

    /// Saves the slots even if only `sent_upto` has changed, which an ordinary save passes over.
    /// Does blocking I/O.
    pub fn save_sent_upto(&self) -> DiskResult<()> {
        self.0.dirty.store(true, Ordering::Release);
        self.save_now()
    }

    /// From now on no slot is sent, or confirms, a position of `timeline` past `at`.
    pub fn fence_timeline(&self, timeline: TimelineId, at: Lsn) {
        self.0.fences.write().push(Fence { timeline, at });
    }

    /// Lets slots go on with `timeline`, after the log has failed to leave it.
    pub fn lift_fence(&self, timeline: TimelineId) {
        (self.0.fences.write()).retain(|fence| fence.timeline != timeline);
    }

    /// Invalidates the logical slots that have passed the fence at `at`, moves physical slots back
    /// to it, and saves them all. Does blocking I/O.
    pub fn invalidate_past(&self, timeline: TimelineId, at: Lsn) -> DiskResult<()> {
        for slot in self.all() {
            let mut slot = slot.lock();
            let sent = self.change(&mut slot, |state| match &mut state.kind {
                SlotKind::Physical(physical) => {
                    physical.restart = physical.restart.map(|restart| restart.min(at));
                    None
                }
                SlotKind::Logical(logical) => logical.confirmed.max(Some(logical.sent_upto)),
            });
            if let Some(sent) = sent.filter(|&sent| sent > at) {
                self.invalidate_slot(&mut slot, Invalidation::forked(sent, timeline, at));
            }
        }
        self.save_now()
    }

    /// Where the log has left `timeline`, or is about to.
    pub fn fence(&self, timeline: TimelineId) -> Option<Lsn> {
        let fences = self.0.fences.read();
        let since = fences.iter().filter(|fence| timeline <= fence.timeline);
        since.map(|fence| fence.at).min()
    }

    /// Whether `lsn` of `timeline` is in WAL that the log has given up, or is about to.
    pub fn passes_fence(&self, timeline: TimelineId, lsn: Lsn) -> bool {
        self.fence(timeline).is_some_and(|at| lsn > at)
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::slots::tests::{FIRST, ONE, create_logical, invalid, open, write_segments};
    use crate::slots::{LogicalSlot, PhysicalSlot, SlotState};

    const FORK: Lsn = Lsn(0x200000);

    fn fork(slots: &Slots) {
        slots.fence_timeline(FIRST, FORK);
        slots.invalidate_past(FIRST, FORK).unwrap();
    }

    #[test]
    fn a_fork_invalidates_what_passed_it_and_stops_the_rest_short() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        let [at, past] =
            ["at", "past"].map(|name| create_logical(&slots, name, LogicalSlot::default()));
        at.record_sent(FIRST, FORK).unwrap();
        past.record_sent(FIRST, FORK + 1).unwrap();
        let advanced = LogicalSlot {
            confirmed: Some(FORK + 1),
            ..Default::default()
        };
        let _advanced = create_logical(&slots, "advanced", advanced);
        fork(&slots);
        assert_eq!(invalid(&open(&dir)), ["advanced", "past"]);

        assert!(
            past.record_sent(TimelineId(2), FORK)
                .unwrap_err()
                .detail
                .is_some()
        );
        assert!(at.record_sent(FIRST, FORK + 1).unwrap_err().is_fatal());
        at.record_sent(FIRST, FORK).unwrap();
        at.record_sent(TimelineId(2), FORK + 1).unwrap();
        slots.lift_fence(FIRST);
        at.record_sent(FIRST, FORK + 1).unwrap();
    }

    #[test]
    fn an_acknowledgement_that_comes_after_the_fence_stops_at_the_fork() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        write_segments(&slots, 3);
        let logical = LogicalSlot {
            confirmed: Some(Lsn(8)),
            ..Default::default()
        };
        let physical = SlotState::new("p", false, SlotKind::Physical(PhysicalSlot::default()));
        let held = [
            create_logical(&slots, "l", logical),
            slots.create(physical, ONE).unwrap(),
        ];
        fork(&slots);
        for slot in held {
            slot.confirm(FIRST, FORK + 1);
            assert_eq!(slot.state().position(), Some(FORK));
            slot.confirm(TimelineId(2), FORK + 1);
            assert_eq!(slot.state().position(), Some(FORK + 1));
        }
    }
}
