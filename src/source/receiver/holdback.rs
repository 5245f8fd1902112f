//! The task behind `synchronized_standby_slots`: it finds out how much WAL the named standbys have,
//! and has the [`Gate`] raise the output limit to that.
//!
//! A name is one of the relay's physical slots if there is such a slot, and otherwise one of the
//! upstream's. A slot whose position is unknown counts as having no WAL. Under `ANY`, the slot of
//! the primary itself does not count at all.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use walrelay_wire::{Lsn, PgError, PgResult};

use super::candidate::{read_slot, show};
use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::failover::{Gate, OutputLimit};
use crate::node::{Node, Phase};
use crate::pgclient::{Client, Link, LinkState, Upstream};
use crate::settings::StandbySlots;
use crate::slots::refusal;

/// Between looks at the slots, while they move and while they do not.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// After this the connection that asks is replaced.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(15);
/// Slots that hold output where it is for this long are named in the log.
const STALL: Duration = Duration::from_secs(10);

pub struct Holdback {
    pub node: Arc<Node>,
    pub upstream: Upstream,
}

/// A connection to the followed host.
struct Asker {
    /// The number of the stream during which it was opened.
    stream: u64,
    client: Client,
    /// What the slot of that host itself may be called, if it is a primary.
    own: Vec<String>,
}

/// What the followed host said.
struct Answer {
    own: Vec<String>,
    /// Of each slot that was asked for, if it exists.
    positions: Vec<Option<Lsn>>,
}

fn covers(limit: OutputLimit, end: Lsn) -> bool {
    matches!(limit, OutputLimit::UpTo(limit) if limit >= end)
}

/// The slot names that a host's name stands for, by the rule that Patroni has for its members.
fn named_after(host: &str) -> Vec<String> {
    if host.parse::<IpAddr>().is_ok() {
        return Vec::new();
    }
    let short = host.split('.').next().unwrap_or_default();
    let slot = |name: &str| name.to_ascii_lowercase().replace(['-', '.'], "_");
    vec![slot(host), slot(short)]
}

/// The one `listed` slot that has any of the primary's `own` names. Of two, one is a standby's, as
/// when the primary's configuration was copied from that. Both must count then.
fn slot_of_primary<'s>(listed: &'s [String], own: &[String]) -> Option<&'s str> {
    let mut found = listed.iter().filter(|name| own.contains(name));
    let first = found.next()?;
    found.next().is_none().then_some(first.as_str())
}

impl Holdback {
    pub async fn run(self) {
        let (mut settings, mut flushed) =
            (self.node.settings.subscribe(), self.node.log.subscribe());
        let mut limit = self.node.gate.subscribe();
        let (mut asker, mut pause, mut complaint) = (None, SHORTEST_PAUSE, None);
        let mut moved = Instant::now();
        loop {
            let slots = settings
                .borrow_and_update()
                .synchronized_standby_slots
                .clone();
            let end = flushed.borrow_and_update().record_end;
            let before = *limit.borrow();
            let is_stalled = moved.elapsed() > STALL;
            let outcome = self.update(&slots, end, is_stalled, &mut asker).await;
            let after = *limit.borrow_and_update();
            if let Err(error) = &outcome
                && complaint.as_ref() != Some(error)
            {
                tracing::warn!("synchronized_standby_slots holds logical output back: {error}");
            }
            let is_settled = outcome.is_ok() && (slots.is_empty() || covers(after, end));
            complaint = outcome.err();
            *self.node.stats.holdback_error.lock() = complaint.as_ref().map(|e| e.message.clone());
            let got_on = is_settled || after != before;
            pause = match got_on {
                true => SHORTEST_PAUSE,
                false => LONGEST_PAUSE.min(pause * 2),
            };
            sleep(pause).await;
            if is_settled {
                tokio::select! {
                    _ = settings.changed() => {}
                    // A fork can lower the limit, or close the gate.
                    _ = limit.changed() => {}
                    _ = flushed.changed(), if !slots.is_empty() => {}
                }
            }
            if got_on {
                moved = Instant::now();
            }
        }
    }

    /// Raises the limit as far towards `end` as the slots allow. Fails if too few have a position,
    /// or if they have long allowed nothing.
    async fn update(
        &self,
        slots: &StandbySlots,
        end: Lsn,
        is_stalled: bool,
        asker: &mut Option<Asker>,
    ) -> PgResult<()> {
        if slots.is_empty() {
            *asker = None;
            return self.on_gate(Gate::open).await;
        }
        if !matches!(self.node.gate.limit(), OutputLimit::UpTo(_)) {
            self.on_gate(Gate::close).await;
            let frontier = self.node.logical.decoder().frontier().await?;
            self.on_gate(move |gate| gate.hold_at(&frontier)).await?;
        }
        if covers(self.node.gate.limit(), end) {
            return Ok(());
        }
        let timeline = self.node.log.flushed().timeline;
        let positions = self.positions(slots, asker).await;
        let known = |(_, position): &(_, PgResult<Lsn>)| position.clone().unwrap_or(Lsn::INVALID);
        let reached = end.min(slots.reached(positions.iter().map(known).collect()));
        let unknown = positions.iter().find_map(|(_, found)| found.as_ref().err());
        if let Some(error) = unknown.filter(|_| reached == Lsn::INVALID) {
            return Err(error.clone());
        }
        if is_stalled && covers(self.node.gate.limit(), reached) {
            let behind = positions.iter().filter(|slot| known(slot) <= reached);
            let names = behind.map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
            return Err(refusal(format!("these slots do not advance: {names}")));
        }
        (self.on_gate(move |gate| gate.raise(timeline, reached))).await
    }

    async fn on_gate<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Gate) -> T + Send + 'static,
    ) -> T {
        let gate = self.node.gate.clone();
        blocking(move || work(&gate)).await
    }

    /// Each slot that counts, with its position or why that is not known.
    async fn positions<'s>(
        &self,
        slots: &'s StandbySlots,
        asker: &mut Option<Asker>,
    ) -> Vec<(&'s str, PgResult<Lsn>)> {
        let position = |name: &str, found: Option<Lsn>| {
            let found = found.ok_or_else(|| missing(name))?.valid();
            found.ok_or_else(|| refusal(format!("slot \"{name}\" has no position")))
        };
        let (mut positions, mut theirs) = (Vec::new(), Vec::new());
        for name in slots.names.iter().map(String::as_str) {
            match self.node.slots.get(name) {
                Some(slot) if slot.state.physical().is_some() => {
                    let found = slot.state.position().unwrap_or(Lsn::INVALID);
                    positions.push((name, position(name, Some(found))));
                }
                _ => theirs.push(name),
            }
        }
        if theirs.is_empty() && slots.any.is_none() {
            return positions;
        }
        let answer = (timeout(QUESTION_TIMEOUT, self.ask_upstream(&theirs, asker)).await)
            .unwrap_or_else(|_| Err(refusal("the upstream does not answer")));
        for (index, name) in theirs.into_iter().enumerate() {
            let found = answer.as_ref().map_err(PgError::clone);
            positions.push((name, found.and_then(|a| position(name, a.positions[index]))));
        }
        if let (Some(_), Ok(Answer { own, .. })) = (slots.any, answer) {
            let own = slot_of_primary(&slots.names, &own);
            positions.retain(|(name, _)| Some(*name) != own);
        }
        positions
    }

    async fn ask_upstream(&self, names: &[&str], asker: &mut Option<Asker>) -> PgResult<Answer> {
        // Only the host that is being followed counts positions as the relay does. A shutdown stops
        // the stream first, and a connection that outlasts it still leads to that server.
        let is_followed =
            |link: &Link| matches!(link.state, LinkState::Streaming | LinkState::Restoring);
        let is_closing = || *self.node.phase.borrow() != Phase::Running;
        let (now, mut link) = (self.upstream.link(), self.upstream.subscribe());
        let open = asker.take().filter(|asker| asker.stream == now.streams);
        if !(is_followed(&now) || is_closing() && open.is_some()) {
            return Err(refusal("the relay is not following its upstream"));
        }
        let question = async {
            let mut open = match open {
                Some(open) => open,
                None => self.connect(now.streams).await?,
            };
            let mut positions = Vec::new();
            for name in names {
                positions.push(read_slot(&mut open.client, name).await?);
            }
            let own = asker.insert(open).own.clone();
            Ok(Answer { own, positions })
        };
        let is_over =
            |link: &Link| link.streams != now.streams || !(is_followed(link) || is_closing());
        tokio::select! {
            biased;
            _ = async { link.wait_for(is_over).await.is_ok() } => {
                Err(refusal("the link to the upstream broke"))
            }
            answer = question => answer,
        }
    }

    async fn connect(&self, stream: u64) -> PgResult<Asker> {
        let mut client = self.upstream.connect("", ConnectionKind::Physical).await?;
        let mut own = Vec::new();
        if !client.is_standby() {
            own = named_after(&client.host().name);
            // A promoted standby still has the setting, unless a cluster manager removed it.
            own.extend(show(&mut client, "primary_slot_name").await?);
        }
        Ok(Asker {
            stream,
            client,
            own,
        })
    }
}

fn missing(name: &str) -> PgError {
    let message = format!("neither the relay nor its upstream has a physical slot \"{name}\"");
    refusal(message).with_hint("Create it, or take it out of the setting.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_stands_for_the_slot_of_its_name() {
        assert_eq!(named_after("DB-1.example"), ["db_1_example", "db_1"]);
        assert!(named_after("127.0.0.1").is_empty() && named_after("::1").is_empty());
    }

    #[test]
    fn a_primary_has_one_slot_at_most() {
        let listed = ["db1", "db2"].map(String::from);
        let of = |host, primary_slot_name: &str| {
            let own = [named_after(host), vec![primary_slot_name.to_owned()]].concat();
            slot_of_primary(&listed, &own)
        };
        assert_eq!(of("db1", "db1"), Some("db1"));
        assert_eq!(of("db1.example", ""), Some("db1"));
        assert_eq!(of("10.0.0.2", "db2"), Some("db2"));
        assert_eq!(of("db1", "db2"), None);
    }
}
