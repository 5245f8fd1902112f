//! What is wrong with a server, the most serious first, and what to do about each.

use super::layout::Line;
use super::{size, tables, time};
use crate::node::{SlotCondition, SlotStatus, Status, UpstreamStatus};
use crate::pgclient::LinkState;

/// How many slots with one kind of trouble are named.
const MAX_SLOTS: usize = 5;

#[derive(Default)]
struct Problems(Vec<Line>);

/// Empty if nothing is wrong.
pub fn problems(status: &Status) -> Vec<Line> {
    let mut found = Problems::default();
    found.server(status);
    if let Some(link) = &status.upstream {
        found.link(link);
        found.holdback(link);
    }
    found.slots(&status.slots);
    found.spares(status);
    found.leftovers(status);
    found.0
}

impl Problems {
    fn add(&mut self, label: &'static str, what: impl Into<String>, remedy: &str) {
        self.0.push((label, what.into()));
        self.remedy(remedy);
    }

    fn remedy(&mut self, remedy: &str) {
        self.0.push(("", format!("To do: {remedy}")));
    }

    fn server(&mut self, status: &Status) {
        let not_ready = status.not_ready.clone();
        self.0.extend(not_ready.map(|why| ("NOT READY", why)));
        let space = status.disk_available_bytes.zip(status.disk_size_bytes);
        if let Some(wait) = &status.disk_wait {
            // The reason ends with its remedy.
            self.0.push(("NO ROOM", wait.reason.clone()));
        } else if let Some((free, total)) = space
            && free < status.min_free_bytes.max(total / 10)
        {
            let mut what = format!("only {} of {} is free", size(free), size(total));
            if let Some(slot) = status.slots.iter().max_by_key(|slot| slot.retained_bytes) {
                let (name, held) = (&slot.name, size(slot.retained_bytes));
                what += &format!(", and the slot that holds most is {name}, with {held}");
            }
            let remedy = "free some space, or drop slots that nobody reads";
            self.add("LOW DISK", what, remedy);
        }
        if let Some(error) = &status.decoder_error {
            let remedy = "remove the cause; the decoder keeps trying";
            self.add("NOT DECODING", error, remedy);
        }
        if let Some(sync) = (status.synchronous.as_ref()).filter(|sync| sync.quorum_missing) {
            let effect = match status.upstream {
                Some(_) => "the upstream keeps its WAL",
                None => "commits wait",
            };
            let what = format!("too few of {} stream, so {effect}", sync.standby_names);
            let remedy = "start them, or change synchronous_standby_names";
            self.add("NO QUORUM", what, remedy);
        }
    }

    fn link(&mut self, link: &UpstreamStatus) {
        let mut states = LinkState::ALL.into_iter();
        let remedy = match states.find(|state| state.as_str() == link.state) {
            Some(LinkState::Streaming) => return,
            Some(LinkState::Refused) => "remove the cause; the relay keeps trying",
            Some(LinkState::DiskFull) => "make room here, since WAL piles up on the upstream",
            _ => "see that the upstream runs and can be reached; the relay keeps trying",
        };
        let what = link.error.as_deref().unwrap_or("not connected yet");
        self.add("NO UPSTREAM", what, remedy);
    }

    fn holdback(&mut self, link: &UpstreamStatus) {
        if let Some(error) = &link.held_back_error {
            let what = format!("logical output waits for standbys: {error}");
            let remedy = "bring them back, or change synchronized_standby_slots";
            self.add("HELD BACK", what, remedy);
        }
    }

    fn slots(&mut self, slots: &[SlotStatus]) {
        for (label, state, remedy) in [
            (
                "SLOT LOST",
                SlotCondition::Invalidated,
                "walrelay slots drop NAME, and start its consumer afresh",
            ),
            (
                "SLOT STOPPED",
                SlotCondition::Stopped,
                "remove the cause, skip the table with walrelay slots alter, or drop the slot",
            ),
            (
                "SLOT WAITS",
                SlotCondition::Waiting,
                "bring the upstream back; the slot then goes on by itself",
            ),
        ] {
            let troubled = slots.iter().filter(|slot| slot.state == state);
            self.of_slots(label, troubled.filter_map(tables::trouble), remedy);
        }
        let remedy = "see walrelay status on the twin; if no twin has its data, drop the slot";
        self.of_slots("NOT SERVED", slots.iter().filter_map(unserved), remedy);
        let remedy = "get its consumer going, or raise the cap, before the slot is invalidated";
        self.of_slots("NEAR CAP", slots.iter().filter_map(near_cap), remedy);
    }

    fn of_slots(&mut self, label: &'static str, all: impl Iterator<Item = String>, remedy: &str) {
        let all: Vec<_> = all.collect();
        let more = all.len().saturating_sub(MAX_SLOTS);
        if all.is_empty() {
            return;
        }
        (self.0).extend(all.into_iter().take(MAX_SLOTS).map(|what| (label, what)));
        if more > 0 {
            let what = format!("and {more} more, which walrelay slots list shows");
            self.0.push(("", what));
        }
        self.remedy(remedy);
    }

    /// Consumers are served, but would not outlast the loss of this server or its disk.
    fn spares(&mut self, status: &Status) {
        if let Some(error) = status.archive.as_ref().and_then(|one| one.error.as_ref()) {
            let remedy = "check the store, its keys and archive_url";
            self.add("NO ARCHIVE", error, remedy);
        } else if let Some(archive) = status.archive.as_ref().filter(|archive| archive.late) {
            let age = time(archive.lag_seconds);
            let what = format!("the archive is {age} behind, which is more than archive_timeout");
            self.add(
                "ARCHIVE LATE",
                what,
                "see that the store answers, and is fast enough",
            );
        }
        for twin in &status.twins {
            if let Some(error) = &twin.error {
                let what = format!("{} is unreachable: {error}", twin.name);
                self.add("NO TWIN", what, "start it, or correct --peer");
            }
        }
        if status.twins.iter().any(|twin| twin.reachable) {
            let unprotected = status.slots.iter().filter_map(tables::lack_of_twin);
            let remedy = "keep this relay running, and see walrelay status on the twin";
            self.of_slots("NO TAKEOVER", unprotected, remedy);
        }
    }

    fn leftovers(&mut self, status: &Status) {
        if status.reload_failed {
            let what = "the last reload failed, so the old settings and rules are in force";
            self.add(
                "NOT RELOADED",
                what,
                "correct the fault that the log names, and reload",
            );
        }
        let slots = (status.upstream.iter()).flat_map(|link| link.logical_slots.iter().flatten());
        let warnings = slots.map(|slot| {
            let state = if slot.active { "active" } else { "inactive" };
            let (name, database, held) = (&slot.name, &slot.database, size(slot.retained_bytes));
            format!(
                "the upstream has its own logical slot {name} ({state}, database {database}), \
                 which holds {held} of its WAL"
            )
        });
        let before = self.0.len();
        self.0.extend(warnings.map(|what| ("WARNING", what)));
        if self.0.len() > before {
            self.remedy("walrelay slots adopt NAME, or drop it there, unless it is meant to stay");
        }
    }
}

/// A slot whose data neither this relay nor a twin can give.
fn unserved(slot: &SlotStatus) -> Option<String> {
    let mirrored = slot
        .mirrored
        .as_ref()
        .filter(|it| !it.twin_ready && it.active_on.is_none())?;
    // A slot that has stopped is among the problems already.
    let why = mirrored
        .not_ready
        .as_ref()
        .filter(|_| slot.reason.is_none())?;
    Some(format!(
        "{} is not ready here, and no twin can take it. {why}",
        slot.name
    ))
}

/// By the rule of the alert `WalrelaySlotNearItsCap`.
fn near_cap(slot: &SlotStatus) -> Option<String> {
    let safe = (slot.safe_bytes).filter(|&safe| safe < slot.retained_bytes / 4)?;
    let (held, safe) = (size(slot.retained_bytes), size(safe));
    Some(format!(
        "{} holds {held}, and may hold only {safe} more",
        slot.name
    ))
}
