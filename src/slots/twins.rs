//! What a relay knows of its twins: which answer, which slots they use, and which they could serve.
//!
//! The links to the twins write it, and commands on slots read it. A command waits only for a twin
//! that has been answering promptly, and then for [`PATIENCE`] at most. So a twin that falls silent
//! delays the commands of that one moment, and a twin that is down or slow delays none.

mod detours;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use walrelay_wire::{Lsn, Oid};

use super::{SlotId, SlotState, Tombstones};
use crate::backend::Pid;
use crate::stats::Counter;

/// A twin that takes longer to answer is slow, and nobody waits for it until it is quick again.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// A twin that has been silent for so long counts as unreachable, and its slots as idle.
const SILENCE: Duration = Duration::from_secs(5);
/// How long logins wait after a start for the first word of the twins.
const INTRODUCTION: Duration = Duration::from_secs(3);
/// How long a new slot waits for the twins to decode its database.
const HEAD_START: Duration = Duration::from_secs(3);

/// One of a twin's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mirror {
    pub id: SlotId,
    pub generation: u64,
    pub user: Option<Pid>,
    /// Whether the twin could serve the slot from its position.
    pub is_ready: bool,
}

/// What a twin said last.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub slots: HashMap<String, Mirror>,
    /// Whether it gets WAL from its upstream.
    pub is_following: bool,
    /// It has come out of an archive, and cannot tell yet how far its slots were sent.
    pub is_restored: bool,
    pub flushed: Lsn,
    /// The databases that it decodes, each with the earliest position for a new slot.
    pub decoded: Vec<(Oid, Lsn)>,
    /// The databases in which it is creating slots.
    pub wanted: Vec<(Oid, String)>,
}

/// A connection to a twin, or a `--peer` that has none just now. Relays that name each other have
/// two.
#[derive(Debug, Default)]
pub struct Link {
    /// The twin's address.
    pub name: String,
    /// The twin made the connection.
    pub is_caller: bool,
    /// Tells the twin's process from others. It outlasts the connection.
    pub instance: Option<u64>,
    /// Why the last connection failed or ended.
    pub error: Option<String>,
    /// When the twin last spoke on this connection.
    pub heard: Option<Instant>,
    /// Since when a question has been open.
    pub asked: Option<Instant>,
    pub is_slow: bool,
    /// The last round that the twin has answered.
    pub answered: u64,
    pub report: Report,
}

impl Link {
    pub fn is_reachable(&self) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < SILENCE)
    }

    fn is_prompt(&self) -> bool {
        let is_overdue = self.asked.is_some_and(|asked| asked.elapsed() >= PATIENCE);
        self.is_reachable() && !self.is_slow && !is_overdue
    }

    /// The twin's state of `slot`, unless it has none or gives the name to another slot.
    pub fn mirror_of(&self, slot: &SlotState) -> Option<&Mirror> {
        (self.report.slots.get(&slot.name)).filter(|mirror| mirror.id == slot.id)
    }

    fn serves(&self, name: &str) -> bool {
        (self.report.slots.get(name)).is_some_and(|mirror| mirror.is_ready)
    }
}

/// Links are numbered in the order of their making, so those of `--peer` come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(u64);

/// A connection on a twin that has acquired a slot.
#[derive(Clone, Debug)]
pub struct TwinUser {
    pub twin: String,
    pub pid: Pid,
}

pub struct Twins {
    /// Tells this process from others.
    pub instance: u64,
    /// Where this relay listens.
    pub port: OnceLock<u16>,
    pub sent_bytes: Counter,
    /// When the first link was added. Opening the data directory can take long before that.
    started: OnceLock<Instant>,
    links: watch::Sender<BTreeMap<LinkId, Link>>,
    next_link: Mutex<u64>,
    /// Raised by each command that waits for the twins' answers.
    round: watch::Sender<u64>,
    /// Marked by changes that the twins should hear of soon.
    news: watch::Sender<()>,
    detours: Mutex<detours::Detours>,
    handed_over: CancellationToken,
}

impl Default for Twins {
    fn default() -> Twins {
        Twins {
            instance: SlotId::random().0,
            port: OnceLock::new(),
            sent_bytes: Counter::default(),
            started: OnceLock::new(),
            links: watch::Sender::default(),
            next_link: Mutex::default(),
            round: watch::Sender::default(),
            news: watch::Sender::default(),
            detours: Mutex::default(),
            handed_over: CancellationToken::new(),
        }
    }
}

impl Twins {
    /// Whether the relay has a `--peer`, or has been called by a twin since it started.
    pub fn are_expected(&self) -> bool {
        !self.links.borrow().is_empty()
    }

    pub fn add(&self, name: String, is_caller: bool) -> LinkId {
        self.started.get_or_init(Instant::now);
        let id = {
            let mut next = self.next_link.lock();
            *next += 1;
            LinkId(*next)
        };
        let link = Link {
            name,
            is_caller,
            ..Link::default()
        };
        self.links.send_modify(|links| {
            // A caller that has gone stays listed as missing, but only until the next one calls.
            links.retain(|_, link| !link.is_caller || link.error.is_none());
            links.insert(id, link);
        });
        id
    }

    pub fn remove(&self, id: LinkId) {
        self.links.send_modify(|links| _ = links.remove(&id));
    }

    pub fn update(&self, id: LinkId, change: impl FnOnce(&mut Link)) {
        (self.links).send_modify(|links| links.get_mut(&id).map_or((), change));
    }

    /// `look` must not touch the slots, whose locks come before this one.
    pub fn with_links<T>(&self, look: impl FnOnce(&BTreeMap<LinkId, Link>) -> T) -> T {
        look(&self.links.borrow())
    }

    fn find<T>(&self, look: impl FnMut(&Link) -> Option<T>) -> Option<T> {
        let links = self.links.borrow();
        let mut reachable = links.values().filter(|link| link.is_reachable());
        reachable.find_map(look)
    }

    /// Whether the relay should have twins, and reaches none.
    pub fn are_out_of_reach(&self) -> bool {
        self.are_expected() && self.find(|_| Some(())).is_none()
    }

    /// A reachable twin with a slot of this name that has not been `dropped`.
    pub fn holder_of(&self, name: &str, dropped: &Tombstones) -> Option<String> {
        self.find(|link| {
            let mirror = link.report.slots.get(name)?;
            (!dropped.contains(mirror.id)).then(|| link.name.clone())
        })
    }

    pub fn user_of(&self, slot: &SlotState) -> Option<TwinUser> {
        self.find(|link| {
            let pid = link.mirror_of(slot)?.user?;
            let twin = link.name.clone();
            Some(TwinUser { twin, pid })
        })
    }

    /// A reachable twin that could serve the slot of this name.
    pub fn server_of(&self, name: &str) -> Option<String> {
        self.find(|link| link.serves(name).then(|| link.name.clone()))
    }

    /// A reachable twin that could serve another slot under the name of `slot`, and that other.
    pub fn namesake_of(&self, slot: &SlotState) -> Option<(String, SlotId)> {
        self.find(|link| {
            let other = link.report.slots.get(&slot.name)?;
            (other.id != slot.id && other.is_ready).then(|| (link.name.clone(), other.id))
        })
    }

    /// Whether a reachable twin has all rewinds and alterations of `slot`.
    pub fn has_alteration(&self, slot: &SlotState) -> bool {
        (self.find(|link| (link.mirror_of(slot)?.generation >= slot.generation).then_some(())))
            .is_some()
    }

    /// Whether a reachable twin has been following `slot`, and holds it to be valid.
    pub fn vouch_for(&self, slot: &SlotState) -> bool {
        let is_valid = |link: &Link| link.mirror_of(slot).is_some_and(|mirror| mirror.is_ready);
        (self.find(|link| (is_valid(link) && !link.report.is_restored).then_some(()))).is_some()
    }

    /// The databases in which reachable twins are creating slots.
    pub fn wanted(&self) -> Vec<(Oid, String)> {
        let links = self.links.borrow();
        let reachable = links.values().filter(|link| link.is_reachable());
        (reachable.flat_map(|link| link.report.wanted.clone())).collect()
    }

    /// For the links: the rounds that commands wait for, and other news.
    pub fn subscribe(&self) -> (watch::Receiver<u64>, watch::Receiver<()>) {
        (self.round.subscribe(), self.news.subscribe())
    }

    /// Ticks whenever a twin speaks.
    pub fn subscribe_links(&self) -> watch::Receiver<BTreeMap<LinkId, Link>> {
        self.links.subscribe()
    }

    /// Has the links tell the twins of a change soon, and waits for nothing.
    pub fn nudge(&self) {
        self.news.send_replace(());
    }

    /// Waits until each prompt twin has stored all changes so far, and has told its own.
    pub async fn exchange(&self) {
        if !self.links.borrow().values().any(Link::is_prompt) {
            return;
        }
        let mut round = 0;
        self.round.send_modify(|last| {
            *last += 1;
            round = *last;
        });
        self.await_each(PATIENCE, |link| link.answered >= round)
            .await;
    }

    /// The last exchange of a relay that stops. The links of twins that called end with it.
    pub async fn hand_over(&self) {
        self.exchange().await;
        self.handed_over.cancel();
    }

    pub async fn handed_over(&self) {
        self.handed_over.cancelled().await;
    }

    /// Waits until `is_done` holds for each prompt twin, or for `limit`.
    async fn await_each(&self, limit: Duration, is_done: impl Fn(&Link) -> bool) {
        let mut links = self.links.subscribe();
        let all_done = async {
            // Time alone can make a twin slow, so this also looks when nothing has changed.
            while (links.borrow_and_update().values()).any(|l| l.is_prompt() && !is_done(l)) {
                drop(timeout(PATIENCE / 10, links.changed()).await);
            }
        };
        drop(timeout(limit, all_done).await);
    }

    /// Gives the twins a moment to start decoding the database of a slot that is being created.
    /// Returns the earliest position at which they can all serve it.
    pub async fn await_decoding(&self, database: Oid) -> Option<Lsn> {
        self.exchange().await;
        let from = |link: &Link| {
            let found = link.report.decoded.iter().find(|(oid, _)| *oid == database);
            found.map(|&(_, from)| from)
        };
        let is_done = |link: &Link| !link.report.is_following || from(link).is_some();
        self.await_each(HEAD_START, is_done).await;
        let links = self.links.borrow();
        let prompt = links.values().filter(|link| link.is_prompt());
        prompt.filter_map(from).max()
    }

    /// After a start, waits until each twin has spoken or has failed to. Until then the relay may
    /// lack slots, and have others that were dropped or have moved on.
    pub async fn await_introduction(&self) {
        let mut links = self.links.subscribe();
        let is_known = |link: &Link| link.heard.is_some() || link.error.is_some();
        let known = links.wait_for(|links| links.values().all(is_known));
        if let Some(&started) = self.started.get() {
            drop(timeout_at(started + INTRODUCTION, known).await);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_slow_start_does_not_use_up_the_wait_for_the_twins() {
        let twins = Twins::default();
        tokio::time::sleep(INTRODUCTION + PATIENCE / 10).await;
        twins.add("silent".to_owned(), false);
        assert!(twins.await_introduction().now_or_never().is_none());
    }
}
