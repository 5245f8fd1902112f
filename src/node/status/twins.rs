//! The twins' part of a [`super::Status`].

use serde::{Deserialize, Serialize};
use walrelay_wire::Lsn;

use crate::logical::Readiness;
use crate::node::{Node, Phase};
use crate::slots::{Link, SlotInfo, SlotState};

#[derive(Debug, Serialize, Deserialize)]
pub struct TwinStatus {
    /// Its address.
    pub name: String,
    pub reachable: bool,
    /// Why it is not.
    pub error: Option<String>,
    /// Whether it receives and decodes the upstream's WAL.
    pub following: bool,
    /// WAL that this relay has and the twin has not.
    pub lag_bytes: Option<u64>,
}

/// How a valid, permanent slot stands between a relay and its twins.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mirrored {
    /// Why this relay cannot serve the slot from its position, if it cannot.
    pub not_ready: Option<String>,
    /// Whether a twin could take the slot over now.
    pub twin_ready: bool,
    pub twin_not_ready: Option<String>,
    /// The twin on which the slot is in use.
    pub active_on: Option<String>,
}

impl Node {
    /// Whether new changes upstream would reach this relay's consumers.
    pub fn is_following(&self) -> bool {
        *self.phase.borrow() == Phase::Running
            && (self.upstream()).is_some_and(|upstream| upstream.link().state.is_connected())
            && self.logical.decoder().failure().is_none()
            && !self.logical.waits_for_disk()
    }

    /// One for each twin, however many links there are to it.
    pub(super) fn twin_statuses(&self, end: Lsn) -> Vec<TwinStatus> {
        self.slots.twins().with_links(|links| {
            let mut shown: Vec<(&Link, &Link)> = Vec::new();
            for link in links.values() {
                let is_same = |(first, _): &&mut (&Link, &Link)| {
                    first.name == link.name
                        || (first.instance.is_some() && first.instance == link.instance)
                };
                match shown.iter_mut().find(is_same) {
                    Some((_, best)) if link.is_reachable() && !best.is_reachable() => *best = link,
                    Some(_) => {}
                    None => shown.push((link, link)),
                }
            }
            let describe = |(first, best): (&Link, &Link)| {
                let (reachable, silent) = (best.is_reachable(), "it does not answer");
                TwinStatus {
                    name: first.name.clone(),
                    reachable,
                    error: (!reachable).then(|| best.error.as_deref().unwrap_or(silent).to_owned()),
                    following: reachable && best.report.is_following,
                    lag_bytes: reachable.then(|| end.since(best.report.flushed)),
                }
            };
            shown.into_iter().map(describe).collect()
        })
    }

    pub(super) fn mirrored(&self, slot: &SlotInfo, readiness: &Readiness) -> Option<Mirrored> {
        let (state, twins) = (&slot.state, self.slots.twins());
        if state.temporary
            || state.invalidated.is_some()
            || !(twins.are_expected() || state.lacks_data)
        {
            return None;
        }
        let is_following = self.is_following();
        let twin_not_ready = twins.with_links(|links| {
            let reachable = links.values().filter(|link| link.is_reachable());
            // `None`, for a twin without an obstacle, is the least.
            let least = reachable
                .map(|link| obstacle(link, state, is_following))
                .min();
            least.unwrap_or_else(|| Some("no twin is reachable".to_owned()))
        });
        Some(Mirrored {
            not_ready: (!readiness.is_ready(state)).then(|| self.logical.explain_lack(state)),
            twin_ready: twin_not_ready.is_none(),
            twin_not_ready,
            active_on: slot.twin_user.as_ref().map(|user| user.twin.clone()),
        })
    }
}

/// Why a twin could not take `slot` over. An upstream that neither can follow is no reason.
fn obstacle(link: &Link, slot: &SlotState, is_following: bool) -> Option<String> {
    let why = match link.mirror_of(slot) {
        None if link.report.slots.contains_key(&slot.name) => "has another slot of this name",
        None => "does not have the slot",
        Some(mirror) if mirror.generation < slot.generation => {
            "has not applied its last alteration"
        }
        Some(mirror) if !mirror.is_ready => "lacks the data at its position",
        Some(_) if is_following && !link.report.is_following => "is not following the upstream",
        Some(_) => return None,
    };
    Some(format!("the twin at {} {why}", link.name))
}
