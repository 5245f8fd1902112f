//! Makes the mirrors of twins' slots ready, and admits consumers to slots that have twins.
//!
//! A relay can decode a database only from now on. So a mirror that it learns of late lacks data
//! until the slot has moved to where the relay's change log begins. Such a mirror is refused, and
//! never skips.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, Severity, TimelineId};

use super::Logical;
use crate::backend::Backend;
use crate::capture::decode::Captured;
use crate::slots::{PATIENCE, SlotState, not_ready};

/// How often mirrors are looked at while the relay has twins, if nothing else prompts it.
const TICK: Duration = Duration::from_millis(500);
/// Lets changes that come together be dealt with together.
const SETTLE: Duration = Duration::from_millis(10);
/// The pauses after a failure to start decoding a database, and after the same failure again.
const CAPTURE_RETRY: Duration = Duration::from_secs(1);
const LATER_CAPTURE_RETRY: Duration = Duration::from_secs(10);
/// How long a physical consumer waits for WAL that it has had from a twin.
const WAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Which slots the relay could serve, as of one moment.
pub struct Readiness(HashMap<Oid, Captured>);

impl Readiness {
    /// Whether a consumer could start at the slot's position.
    pub fn is_ready(&self, slot: &SlotState) -> bool {
        slot.invalidated.is_none() && !slot.lacks_data && !self.is_in_gap(slot)
    }

    fn is_in_gap(&self, slot: &SlotState) -> bool {
        let captured = slot.logical().and_then(|slot| self.0.get(&slot.database));
        let found = captured.zip(slot.position());
        found.is_some_and(|(captured, position)| captured.coverage.stop_at(position).is_some())
    }

    /// Whether the database's change log lacks nothing from `position` on.
    fn covers(&self, database: Oid, position: Lsn) -> bool {
        self.0.get(&database).is_some_and(|captured| {
            let is_kept = (captured.reach(position)).is_some_and(|reach| reach.from <= position);
            is_kept && captured.coverage.stop_at(position).is_none()
        })
    }

    /// The databases that are decoded, each with the earliest position for a new slot.
    pub fn decoded(&self) -> Vec<(Oid, Lsn)> {
        let open =
            |(oid, captured): (&Oid, &Captured)| Some((*oid, captured.coverage.open_from()?));
        self.0.iter().filter_map(open).collect()
    }

    /// Whether reading the database's catalogs could help a mirror.
    fn needs_capture(&self, database: Oid) -> bool {
        let coverage = self.0.get(&database).map(|captured| &captured.coverage);
        coverage.is_none_or(|coverage| coverage.open_from().is_none() && !coverage.is_dropped())
    }
}

impl Logical {
    pub fn readiness(&self) -> Readiness {
        Readiness(self.0.decoder.view().borrow().databases.clone())
    }

    /// Decodes the databases that the twins' slots need, and marks their mirrors ready.
    pub async fn keep_mirrors(self) {
        let (slots, twins) = (&self.0.slots, self.0.slots.twins());
        let (mut changed, mut links) = (slots.subscribe(), twins.subscribe_links());
        let (mut tasks, mut capturing) = (JoinSet::new(), BTreeMap::<Oid, AbortHandle>::new());
        let mut wanted = BTreeSet::new();
        loop {
            if slots.is_mirrored() {
                // A twin may have given a creation up, and nothing else would tell the decoder.
                let before = std::mem::replace(&mut wanted, BTreeSet::from_iter(twins.wanted()));
                if !before.is_subset(&wanted) {
                    slots.announce();
                }
                slots.merge_postponed().await;
                // The decoder logs its failures itself.
                let _ = self.mark_ready().await;
                let needed = self.undecoded();
                capturing.retain(|database, task| {
                    // A slot's creation was given up, or the slot was dropped.
                    if !needed.contains_key(database) && self.is_unneeded(*database) {
                        task.abort();
                    }
                    !task.is_finished()
                });
                for (database, name) in needed {
                    let capture = || tasks.spawn(self.clone().capture_for_twin(database, name));
                    capturing.entry(database).or_insert_with(capture);
                }
            }
            // `self` holds the sending sides, so those waits cannot fail.
            tokio::select! {
                _ = changed.changed() => {}
                _ = links.changed() => {}
                Some(_) = tasks.join_next() => {}
                () = sleep(TICK), if slots.is_mirrored() => {}
            }
            sleep(SETTLE).await;
        }
    }

    fn is_unneeded(&self, database: Oid) -> bool {
        !self.0.slots.changes_needed().contains_key(&database)
    }

    /// The databases that a mirror or a twin's new slot needs, and that are not decoded.
    fn undecoded(&self) -> BTreeMap<Oid, String> {
        let (readiness, twins) = (self.readiness(), self.0.slots.twins());
        let mut needed = BTreeMap::from_iter(twins.wanted());
        self.0.slots.each_permanent(|state, _, is_finished| {
            let is_behind_twin =
                || readiness.is_in_gap(state) && twins.server_of(&state.name).is_some();
            if let Some(slot) = state.logical()
                && is_finished
                && state.invalidated.is_none()
                && (state.lacks_data || is_behind_twin())
            {
                (needed.entry(slot.database)).or_insert_with(|| slot.database_name.clone());
            }
        });
        needed.retain(|&database, _| readiness.needs_capture(database));
        needed
    }

    async fn capture_for_twin(self, database: Oid, name: String) {
        // A slot whose change log a fork has taken must be found out before there is a new one.
        self.review();
        let captured = async {
            self.await_switch().await;
            if let Some(defaults) = &self.0.defaults {
                defaults.ensure_stored(&name).await?;
            }
            let from = self.capture(database, &name).await?;
            self.prepare_for_outage(database, &name)
                .await
                .map(|()| from)
        };
        let mut pause = CAPTURE_RETRY;
        match captured.await {
            Ok(from) => {
                self.0.mirror_complaints.lock().remove(&database);
                tracing::info!(database = name, %from, "decoding for a twin's slots");
                self.0.slots.twins().nudge();
            }
            Err(error) => {
                let mut complaints = self.0.mirror_complaints.lock();
                if complaints.insert(database, error.clone()).as_ref() == Some(&error) {
                    pause = LATER_CAPTURE_RETRY;
                } else {
                    tracing::warn!(database = name, "cannot decode for a twin's slots: {error}");
                }
            }
        }
        if self.readiness().needs_capture(database) {
            sleep(pause).await;
        }
    }

    /// Marks the mirrors whose positions the change logs have.
    async fn mark_ready(&self) -> PgResult<()> {
        let is_covered = |readiness: &Readiness, state: &SlotState| {
            let found = state.logical().zip(state.position());
            found.is_some_and(|(slot, position)| readiness.covers(slot.database, position))
        };
        let (readiness, mut candidates) = (self.readiness(), Vec::new());
        self.0.slots.each_permanent(|state, _, _| {
            if state.lacks_data && is_covered(&readiness, state) {
                candidates.push(state.clone());
            }
        });
        if !candidates.is_empty() {
            let readiness = self.hold_changes().await?;
            let covered = candidates
                .iter()
                .filter(|state| is_covered(&readiness, state));
            covered.for_each(|state| self.0.slots.mark_ready(state));
        }
        Ok(())
    }

    /// Has the decoder keep what the slots need now, and returns what it has then.
    async fn hold_changes(&self) -> PgResult<Readiness> {
        let slots = self.0.slots.clone();
        slots.save().await?;
        self.0
            .decoder
            .retain(move || slots.changes_needed())
            .await?;
        Ok(self.readiness())
    }

    /// Fails if `state` is a mirror that cannot be read from `from` on.
    pub(super) fn check_ready(&self, state: &SlotState, from: Lsn) -> PgResult<()> {
        match state.logical().zip(state.position()) {
            Some((slot, position)) if state.lacks_data => {
                match self.readiness().covers(slot.database, from.max(position)) {
                    true => Ok(()),
                    false => Err(self.not_ready(state)),
                }
            }
            _ => Ok(()),
        }
    }

    /// Why a mirror lacks data, in a sentence.
    pub fn explain_lack(&self, state: &SlotState) -> String {
        let position = state.position().unwrap_or_default();
        let Some(slot) = state.logical() else {
            let oldest = self.0.log.oldest();
            return format!("It is at {position}, and the relay has WAL from {oldest} on.");
        };
        let captured = self.0.decoder.database(slot.database);
        let from = captured.and_then(|captured| Some(captured.reach(position)?.from));
        match (from, self.0.mirror_complaints.lock().get(&slot.database)) {
            (Some(from), _) => {
                format!("It is at {position}, and the relay has its changes from {from} on.")
            }
            (None, Some(error)) => {
                format!("The relay cannot decode its database: {}.", error.message)
            }
            (None, None) => "The relay is starting to decode its database.".to_owned(),
        }
    }

    /// Fails for a mirror that lacks data. An alteration of one would take its twin back to a
    /// position that neither may have.
    pub fn require_data(&self, state: &SlotState) -> PgResult<()> {
        match state.lacks_data {
            true => Err(self.not_ready(state).with_severity(Severity::Error)),
            false => Ok(()),
        }
    }

    fn not_ready(&self, state: &SlotState) -> PgError {
        let twin = self.0.slots.twins().server_of(&state.name);
        not_ready(&state.name, self.explain_lack(state), twin)
    }

    /// Why a logical consumer that comes from a twin could get wrong changes here, or miss some.
    fn hazard(&self, state: &SlotState, from: Lsn) -> Option<String> {
        let slots = &self.0.slots;
        let (slot, position) = state.logical().zip(state.position())?;
        // Some consumers create their slot if they find none, and then ask for their old position.
        if slot.made_alone_at == Some(position) && from.valid().is_some_and(|from| from < position)
        {
            return Some(format!(
                "It was created at {position} while no twin could be reached. A twin may have an \
                 older slot of this name, with the changes from {from} on. To go on without them, \
                 move the slot with pg_replication_slot_advance."
            ));
        }
        if let Some(timeline) = slots.later_timeline_of(state) {
            return Some(format!(
                "A twin has served it on timeline {timeline}, which this relay has yet to follow."
            ));
        }
        slots.earlier_namesake_of(state).map(|twin| {
            format!("The twin at {twin} has another slot of this name, further back. Drop one.")
        })
    }

    /// Comes before a consumer acquires a slot to read it from `from` on. If the consumer would do
    /// better on a twin, it is sent on to that. It may fail here or when it acquires the slot.
    pub async fn admit(&self, name: &str, from: Lsn, backend: &Backend) -> PgResult<()> {
        let (slots, twins) = (&self.0.slots, self.0.slots.twins());
        if !slots.is_mirrored() && !twins.are_expected() {
            return Ok(());
        }
        slots.consult(name).await;
        let slot = slots.get(name);
        if slot.as_ref().is_some_and(|slot| slot.twin_user.is_some()) {
            return Ok(());
        }
        if let Some(why) = slot
            .as_ref()
            .and_then(|slot| self.hazard(&slot.state, from))
        {
            twins.send_on(&backend.client, name);
            return Err(not_ready(name, why, twins.server_of(name)));
        }
        let is_cut_off = twins.are_out_of_reach();
        let (twin_may_do_better, outcome) = match slot.map(|slot| slot.state) {
            None => (is_cut_off || twins.server_of(name).is_some(), Ok(())),
            Some(state) if state.lacks_data && state.logical().is_some() => {
                self.hold_changes().await?;
                let outcome = self.check_ready(&state, from);
                (outcome.is_err(), outcome)
            }
            Some(state) if is_cut_off => (slots.unvouched_fork(&state, from).is_some(), Ok(())),
            Some(state) => {
                let is_served = twins.server_of(name).is_some();
                (is_served && !self.readiness().is_ready(&state), Ok(()))
            }
        };
        if twin_may_do_better && twins.are_expected() {
            twins.send_on(&backend.client, name);
        }
        outcome
    }

    /// [`Logical::admit`] for a physical stream. A consumer that comes from a twin can be ahead of
    /// this relay, and then waits for the WAL.
    pub async fn admit_physical(
        &self,
        name: Option<&str>,
        (timeline, start): (Option<TimelineId>, Lsn),
        backend: &Backend,
    ) -> PgResult<()> {
        let (log, twins) = (&self.0.log, self.0.slots.twins());
        if !twins.are_expected() {
            return Ok(());
        }
        let mut flushed = log.subscribe();
        let arrived = flushed.wait_for(|now| match timeline {
            Some(timeline) if timeline != now.timeline => timeline < now.timeline,
            _ => start <= now.lsn,
        });
        let has_arrived = timeout(WAL_TIMEOUT, arrived).await.is_ok();
        let mut state = None;
        if let Some(name) = name {
            twins.exchange().await;
            self.admit(name, start, backend).await?;
            state = self.0.slots.get(name).map(|slot| slot.state);
        }
        let (name, is_gone) = (name.unwrap_or_default(), start < log.oldest());
        match state.filter(|state| state.lacks_data && state.physical().is_some()) {
            Some(state) if is_gone => {
                twins.send_on(&backend.client, name);
                return Err(self.not_ready(&state));
            }
            // The consumer is further than its slot.
            Some(_) if has_arrived => twins.welcome_back(name),
            _ if is_gone || !has_arrived => twins.send_on(&backend.client, name),
            _ => {}
        }
        Ok(())
    }

    /// Gives the twins a moment to decode the database of a new permanent slot. Afterwards the end
    /// of the log is a position from which they can serve it.
    pub(super) async fn await_twins(&self, database: Oid) {
        if let Some(from) = self.0.slots.twins().await_decoding(database).await {
            let mut flushed = self.0.log.subscribe();
            drop(timeout(PATIENCE, flushed.wait_for(|now| now.record_end >= from)).await);
        }
    }
}
