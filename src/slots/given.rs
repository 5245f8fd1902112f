//! How far each logical slot's consumer has been taken, so that a fork invalidates exactly the
//! slots that were taken past it.
//!
//! The exact position is kept in memory. What is durable is that the slot was being read. After a
//! crash such a slot counts as given all that it could have been: the whole log, or what
//! `synchronized_standby_slots` had released of it.

use std::cell::LazyCell;
use std::sync::atomic::Ordering;

use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

use super::stored::RELEASED;
use super::{AcquiredSlot, Invalidation, InvalidationReason, SlotKind, SlotState, Slots, refusal};
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::Mode;

pub const RELEASED_FILE: &str = "released";

/// The promise of [`Slots::set_released`] in a data directory. Blocks.
pub fn stored_release(dir: &Dir) -> DiskResult<Option<Lsn>> {
    dir.load(RELEASED_FILE, RELEASED)
}

/// Where a timeline was left.
#[derive(Clone, Copy)]
pub(super) struct Fence {
    timeline: TimelineId,
    at: Lsn,
}

impl AcquiredSlot {
    /// Refuses a start that the consumer has from elsewhere, if a fork lies between the slot and
    /// it. Such a position may be of the old timeline, where it stands for other transactions.
    pub fn check_start(&self, from: Lsn) -> PgResult<()> {
        let known = (self.slot.lock().state.logical()).map_or(from, |slot| {
            slot.given.max(slot.confirmed.unwrap_or_default())
        });
        let history = self.slots.0.log.history();
        let Some(fork) = (history.forks().iter()).find(|fork| (known..from).contains(&fork.at))
        else {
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

    /// To be called before a logical slot's first output.
    pub async fn begin_giving(&self) -> DiskResult<()> {
        if self.slots.0.log.mode() == Mode::Primary {
            return Ok(());
        }
        self.update(|state| state.logical_mut().map(|slot| slot.giving = true));
        self.save().await
    }

    /// To be called before the consumer is told of `lsn` in any way, by data, by a keepalive, or as
    /// the slot's position. `timeline` is the one that was being decoded when `lsn` was published.
    pub fn give(&self, timeline: TimelineId, lsn: Lsn) -> PgResult<()> {
        {
            let state = &mut self.slot.lock().state;
            let is_valid = state.invalidated.is_none();
            if let Some(slot) = state.logical_mut().filter(|_| is_valid) {
                if self.slots.passes_fence(timeline, lsn) {
                    let message = "terminating connection because of a timeline switch";
                    return Err(PgError::fatal(SqlState::SERIALIZATION_FAILURE, message)
                        .with_hint("Connect again. The slot has lost nothing."));
                }
                slot.given = slot.given.max(lsn);
                return Ok(());
            }
        }
        self.check_valid()
    }

    /// Moves the slot to what its consumer has of `timeline`, but not past where that is left: the
    /// slots have been judged by then, and a later position would count for the new timeline. A
    /// physical slot can move back, as in PostgreSQL.
    pub fn confirm(&self, timeline: TimelineId, lsn: Lsn) {
        let mut slot = self.slot.lock();
        let lsn = self.slots.fence(timeline).map_or(lsn, |at| at.min(lsn));
        let moves = match slot.state.kind {
            SlotKind::Physical(_) => slot.state.position() != Some(lsn),
            SlotKind::Logical(_) => slot.state.position().is_some_and(|now| now < lsn),
        };
        if moves {
            self.slots.change(&mut slot, |state| match &mut state.kind {
                SlotKind::Physical(physical) => physical.restart = Some(lsn),
                SlotKind::Logical(logical) => logical.confirmed = Some(lsn),
            });
        }
    }
}

impl Slots {
    /// Accounts for what was given before a crash. Blocks.
    pub(super) fn recover_given(&self, states: &mut [SlotState]) -> DiskResult<()> {
        let released = self.released()?.unwrap_or(Lsn::MAX);
        // A standby's position can lie inside a record, and it would be promoted before that.
        // Finding the record reads WAL, which a start after a clean stop need not do.
        let bound = LazyCell::new(|| self.0.log.record_end_by(released));
        for slot in states.iter_mut().filter_map(SlotState::logical_mut) {
            if std::mem::take(&mut slot.giving) {
                slot.given = slot.given.max(*bound);
            }
        }
        Ok(())
    }

    /// How far logical output may go at a start: as far as it had been released, or nowhere if it
    /// is to be held and never has been. Blocks.
    pub fn limit_at_start(&self) -> DiskResult<Option<Lsn>> {
        if self.0.log.mode() == Mode::Primary
            || self.0.settings.get().synchronized_standby_slots.is_empty()
        {
            return Ok(None);
        }
        Ok(Some(self.released()?.unwrap_or(Lsn::INVALID)))
    }

    /// The promise of [`Slots::set_released`]. Blocks.
    pub fn released(&self) -> DiskResult<Option<Lsn>> {
        stored_release(&self.0.dir)
    }

    /// Saves how far each slot has been taken, which alone does not make a save due.
    pub async fn save_given(&self) -> DiskResult<()> {
        self.0.dirty.store(true, Ordering::Release);
        self.save().await
    }

    /// Promises durably that, until the next call, no slot is given a position past both `limit`
    /// and the one that is saved for it, or takes the promise back. Blocks.
    pub fn set_released(&self, limit: Option<Lsn>) -> DiskResult<()> {
        let (dir, log) = (&self.0.dir, &self.0.log);
        if let Some(limit) = limit {
            dir.store(RELEASED_FILE, RELEASED, &limit)?;
            return log.expect_files(&[RELEASED_FILE]);
        }
        log.forget_file(RELEASED_FILE)?;
        dir.remove(RELEASED_FILE)?;
        dir.sync()
    }

    /// Readies the slots, durably, for the log to leave its timeline at `at`. Blocks.
    pub fn prepare_fork(&self, at: Lsn) -> DiskResult<()> {
        let timeline = self.0.log.flushed().timeline;
        // From here on no slot is given more, so what is read of each below is final.
        self.0.fences.write().push(Fence { timeline, at });
        for slot in self.all() {
            let mut slot = slot.lock();
            let given = self.change(&mut slot, |state| match &mut state.kind {
                SlotKind::Physical(physical) => {
                    physical.restart = physical.restart.map(|restart| restart.min(at));
                    None
                }
                SlotKind::Logical(logical) => logical.confirmed.max(Some(logical.given)),
            });
            if let Some(given) = given.filter(|&given| given > at) {
                let reason = InvalidationReason::TimelineForked;
                let detail = format!(
                    "Its consumer was given position {given}, but a failover left timeline \
                     {timeline} at {at}. It may hold changes that the new primary never had, and \
                     would miss that primary's first."
                );
                self.invalidate_slot(&mut slot, Invalidation { reason, detail });
            }
        }
        self.save_now()?;
        // A promise past the fork must not hold for the new timeline. Nor can it be lowered yet if
        // more was decoded under it: should the fork not come about, slots go on to be given that.
        match self.released()? {
            Some(released) if released > at => {
                self.set_released((self.0.log.record_end_by(released) <= at).then_some(at))
            }
            _ => Ok(()),
        }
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

    /// Lets slots go on with the log's timeline, after a failure to leave it. A log that has
    /// failed may be found on the new one at the next start.
    pub fn call_off_fork(&self) {
        if self.0.log.check_not_failed().is_ok() {
            let timeline = self.0.log.flushed().timeline;
            (self.0.fences.write()).retain(|fence| fence.timeline != timeline);
        }
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;
    use walrelay_wal::{Batch, Message};
    use walrelay_wire::{Oid, Xid};

    use super::super::tests::{ONE, open, write_segments};
    use super::*;
    use crate::slots::{LogicalSlot, PhysicalSlot};
    use crate::storage::wal::Primary;

    const FIRST: TimelineId = TimelineId(1);
    const FORK: Lsn = Lsn(0x200000);

    fn create(slots: &Slots, name: &str, slot: LogicalSlot) -> AcquiredSlot {
        let state = SlotState::new(name, false, SlotKind::Logical(slot));
        let held = slots.create(state, ONE).unwrap();
        held.persist_now().unwrap();
        held
    }

    fn invalid(slots: &Slots) -> Vec<String> {
        let states = slots.list().into_iter().map(|slot| slot.state);
        let invalid = states.filter(|state| state.invalidated.is_some());
        invalid.map(|state| state.name).collect()
    }

    #[test]
    fn a_fork_invalidates_what_passed_it_and_stops_the_rest_short() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        let [at, past] = ["at", "past"].map(|name| create(&slots, name, LogicalSlot::default()));
        at.give(FIRST, FORK).unwrap();
        past.give(FIRST, FORK + 1).unwrap();
        let advanced = LogicalSlot {
            confirmed: Some(FORK + 1),
            ..Default::default()
        };
        let _advanced = create(&slots, "advanced", advanced);
        slots.prepare_fork(FORK).unwrap();
        assert_eq!(invalid(&open(&dir)), ["advanced", "past"]);

        assert!(past.give(TimelineId(2), FORK).unwrap_err().detail.is_some());
        assert!(at.give(FIRST, FORK + 1).unwrap_err().is_fatal());
        at.give(FIRST, FORK).unwrap();
        at.give(TimelineId(2), FORK + 1).unwrap();
        slots.call_off_fork();
        at.give(FIRST, FORK + 1).unwrap();
    }

    #[test]
    fn an_acknowledgement_that_comes_after_the_judging_stops_at_the_fork() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        write_segments(&slots, 3);
        let logical = LogicalSlot {
            confirmed: Some(Lsn(8)),
            ..Default::default()
        };
        let physical = SlotState::new("p", false, SlotKind::Physical(PhysicalSlot::default()));
        let held = [
            create(&slots, "l", logical),
            slots.create(physical, ONE).unwrap(),
        ];
        slots.prepare_fork(FORK).unwrap();
        for slot in held {
            slot.confirm(FIRST, FORK + 1);
            assert_eq!(slot.state().position(), Some(FORK));
            slot.confirm(TimelineId(2), FORK + 1);
            assert_eq!(slot.state().position(), Some(FORK + 1));
        }
    }

    fn write_record(primary: &Primary, len: usize) -> Lsn {
        let mut batch = Batch::default();
        batch.message(&Message {
            database: Oid(5),
            xid: Xid::INVALID,
            top_xid: None,
            transactional: false,
            prefix: b"p",
            content: &vec![0; len],
        });
        primary.append(&mut batch, true)
    }

    #[test]
    fn a_position_in_a_segments_first_record_counts_as_the_switch_before_it() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        let primary = Primary::new(slots.0.log.clone());
        primary.switch();
        let switched = slots.0.log.end();
        write_record(&primary, 100_000);
        slots.0.log.flush_now().unwrap();
        assert_eq!(slots.0.log.record_end_by(switched + 8192), switched);
    }

    /// Writes a record that ends at the fork and a long one after it. Returns both ends, and a slot
    /// that is being read.
    fn two_records(slots: &Slots) -> (Lsn, Lsn, AcquiredSlot) {
        let primary = Primary::new(slots.0.log.clone());
        let [fork, end] = [10, 100_000].map(|len| write_record(&primary, len));
        write_segments(slots, 1);
        let giving = LogicalSlot {
            giving: true,
            ..Default::default()
        };
        drop(create(slots, "finished", giving.clone()));
        (fork, end, create(slots, "reading", giving))
    }

    fn invalid_after_crash(dir: &TempDir, fork: Lsn) -> Vec<String> {
        let slots = open(dir);
        slots.prepare_fork(fork).unwrap();
        invalid(&slots)
    }

    #[test]
    fn a_crash_counts_every_released_record_against_a_slot_that_was_being_read() {
        for (case, expected) in [1, 1, 0, 0, 0].into_iter().enumerate() {
            let dir = TempDir::new().unwrap();
            let slots = open(&dir);
            let (fork, end, _reading) = two_records(&slots);
            let inside = [end.saturating_sub(8), fork + 1];
            let released = [
                None,
                Some(end),
                Some(inside[0]),
                Some(inside[1]),
                Some(fork),
            ];
            slots.set_released(released[case]).unwrap();
            let invalid = invalid_after_crash(&dir, fork);
            assert_eq!(invalid, ["reading"][..expected], "{:?}", released[case]);
        }
    }

    #[test]
    fn no_promise_past_a_fork_is_left_for_the_new_timeline() {
        for is_whole in [false, true] {
            let dir = TempDir::new().unwrap();
            let slots = open(&dir);
            let (fork, end, _reading) = two_records(&slots);
            let released = if is_whole { end } else { fork + 100 };
            slots.set_released(Some(released)).unwrap();
            slots.prepare_fork(fork).unwrap();
            assert_eq!(slots.released().unwrap(), (!is_whole).then_some(fork));
        }
    }

    #[test]
    fn what_is_given_after_a_fork_was_called_off_counts_after_a_crash() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        let (fork, end, reading) = two_records(&slots);
        slots.set_released(Some(end)).unwrap();
        slots.prepare_fork(fork).unwrap();
        slots.call_off_fork();
        reading.give(FIRST, end).unwrap();
        assert_eq!(invalid_after_crash(&dir, fork), ["reading"]);
    }

    #[tokio::test]
    async fn what_was_given_before_a_lower_promise_counts_after_a_crash() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        let (fork, end, reading) = two_records(&slots);
        reading.give(FIRST, end).unwrap();
        slots.save_given().await.unwrap();
        slots.set_released(Some(fork)).unwrap();
        assert_eq!(invalid_after_crash(&dir, fork), ["reading"]);
    }
}
