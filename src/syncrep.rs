//! Synchronous replication: commits wait here until enough standbys have them.
//!
//! Senders only post positions. One task, the waker, applies the quorum rule and releases every
//! committer that it can in one batch, so a sender never spends its time waking them. A sender
//! that `synchronous_standby_names` does not list never wakes the waker and is never looked at.
//!
//! A commit is released when the quorum has acknowledged it or when the setting is emptied, and
//! for no other reason. In a relay the upstream is the waiter, and follows [`Quorum`].

mod queue;
mod quorum;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use queue::Queue;
use quorum::Candidate;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use walrelay_wire::{Lsn, PgError, Severity, SqlState};

use crate::backend::Pid;
use crate::settings::{Method, SharedSettings, StandbyNames, SynchronousCommit};
use crate::stats::{Positions, Stats};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quorum {
    /// `synchronous_standby_names` is empty.
    NotRequired,
    /// Too few of the listed standbys are streaming.
    Missing,
    /// What the present synchronous standbys have. It can fall when they change.
    Reached(Positions),
}

/// The `sync_state` of `pg_stat_replication`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SyncState {
    #[default]
    Async,
    Potential,
    Sync,
    Quorum,
}

impl SyncState {
    pub fn as_str(self) -> &'static str {
        ["async", "potential", "sync", "quorum"][self as usize]
    }
}

#[derive(Clone)]
pub struct SyncRep {
    shared: Arc<Shared>,
    _waker: Arc<AbortOnDrop>,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Shared {
    settings: SharedSettings,
    stats: Stats,
    roster: Mutex<Roster>,
    /// The generation of the settings that the roster was built from.
    configured: AtomicU64,
    /// Waiters for write, flush and apply.
    queues: [Queue; 3],
    quorum: watch::Sender<Quorum>,
    news: Notify,
}

#[derive(Default)]
struct Roster {
    names: Option<StandbyNames>,
    members: BTreeMap<Pid, Arc<Member>>,
    /// The members that are listed, by priority and then by age.
    listed: BTreeMap<(usize, Pid), Arc<Member>>,
    /// Reused, so that a release allocates nothing.
    candidates: Vec<Candidate>,
}

struct Member {
    pid: Pid,
    application_name: String,
    /// 0 if it is not listed. Changes under the roster's lock.
    priority: AtomicUsize,
    streaming: AtomicBool,
    positions: Mutex<Positions>,
}

impl SyncRep {
    /// Spawns the waker, which stops with the last clone of the result.
    pub fn start(settings: SharedSettings, stats: Stats) -> SyncRep {
        let mut reloads = settings.subscribe();
        let shared = Arc::new(Shared {
            settings,
            stats,
            roster: Mutex::default(),
            configured: AtomicU64::new(0),
            queues: Default::default(),
            quorum: watch::Sender::new(Quorum::NotRequired),
            news: Notify::new(),
        });
        shared.configure();
        let state = shared.clone();
        let waker = tokio::spawn(async move {
            let releases = async {
                loop {
                    state.news.notified().await;
                    state.stats.syncrep.waker_wakeups.increment();
                    state.release(&mut state.roster.lock());
                }
            };
            let changes = async {
                while reloads.changed().await.is_ok() {
                    state.configure();
                }
            };
            tokio::join!(releases, changes)
        });
        let _waker = Arc::new(AbortOnDrop(waker.abort_handle()));
        SyncRep { shared, _waker }
    }

    /// Enrols a sender for the length of its stream.
    pub fn join(&self, pid: Pid, application_name: &str) -> Standby {
        let member = Arc::new(Member {
            pid,
            application_name: application_name.to_owned(),
            priority: AtomicUsize::new(0),
            streaming: AtomicBool::new(false),
            positions: Mutex::default(),
        });
        self.shared.roster.lock().enrol(member.clone());
        let shared = self.shared.clone();
        Standby { shared, member }
    }

    /// Whether commits wait for standbys.
    #[inline]
    pub fn is_required(&self) -> bool {
        self.shared.follow_reload();
        self.shared.queues[0].is_required()
    }

    /// Waits until the quorum has `lsn` at `level`, or none is required. Cancel-safe.
    pub async fn wait(&self, lsn: Lsn, level: SynchronousCommit) {
        let queue = match level {
            SynchronousCommit::Off | SynchronousCommit::Local => return,
            SynchronousCommit::RemoteWrite => &self.shared.queues[0],
            SynchronousCommit::On => &self.shared.queues[1],
            SynchronousCommit::RemoteApply => &self.shared.queues[2],
        };
        if self.is_required() {
            let start = Instant::now();
            queue.wait(lsn).await;
            let wait_time = &self.shared.stats.syncrep.wait_time;
            wait_time.record_time(start.elapsed());
        }
    }

    /// How many commits wait now.
    pub fn waiting(&self) -> usize {
        self.shared.queues.iter().map(Queue::waiting).sum()
    }

    pub fn quorum(&self) -> Quorum {
        self.shared.follow_reload();
        *self.shared.quorum.borrow()
    }

    pub fn subscribe_quorum(&self) -> watch::Receiver<Quorum> {
        self.shared.quorum.subscribe()
    }

    /// The priority and state of each listed standby. All others have `Default`'s.
    pub fn states(&self) -> BTreeMap<Pid, (usize, SyncState)> {
        self.shared.follow_reload();
        let roster = self.shared.roster.lock();
        let Some(names) = &roster.names else {
            return BTreeMap::new();
        };
        let mut places = names.count;
        let states = roster.listed.iter().map(|(&(priority, pid), member)| {
            let state = match (member.candidate(), names.method) {
                (Some(_), Method::Any) => SyncState::Quorum,
                (Some(_), Method::First) if places > 0 => {
                    places -= 1;
                    SyncState::Sync
                }
                _ => SyncState::Potential,
            };
            (pid, (priority, state))
        });
        states.collect()
    }

    /// Caps the standbys' positions at `fork`, since what they acknowledged past it is not on the
    /// new timeline.
    pub fn rewind(&self, fork: Lsn) {
        let mut roster = self.shared.roster.lock();
        for member in roster.members.values() {
            let mut positions = member.positions.lock();
            *positions = positions.to_array().map(|lsn| lsn.min(fork)).into();
        }
        self.shared.release(&mut roster);
    }
}

/// The warning for a client whose wait was ended by `interrupt`. The commit stands.
pub fn interrupted_wait(interrupt: &PgError) -> PgError {
    let (code, message) = if interrupt.is_fatal() {
        (
            SqlState::ADMIN_SHUTDOWN,
            "canceling the wait for synchronous replication and terminating connection due to administrator command",
        )
    } else {
        (
            SqlState::WARNING,
            "canceling wait for synchronous replication due to user request",
        )
    };
    PgError::new(code, message)
        .with_severity(Severity::Warning)
        .with_detail("The transaction has already committed locally, but might not have been replicated to the standby.")
}

impl Shared {
    /// Applies a reload that the waker has not seen yet, so that the next commit obeys it.
    #[inline]
    fn follow_reload(&self) {
        if self.configured.load(Ordering::Acquire) != self.settings.generation() {
            self.configure();
        }
    }

    fn configure(&self) {
        let mut roster = self.roster.lock();
        let generation = self.settings.generation();
        roster.names = self.settings.get().synchronous_standby_names.clone();
        roster.listed.clear();
        for member in std::mem::take(&mut roster.members).into_values() {
            roster.enrol(member);
        }
        for queue in &self.queues {
            queue.set_required(roster.names.is_some());
        }
        self.release(&mut roster);
        self.configured.store(generation, Ordering::Release);
    }

    fn release(&self, roster: &mut Roster) {
        let quorum = roster.quorum();
        if let Quorum::Reached(positions) = quorum {
            for (queue, lsn) in self.queues.iter().zip(positions.to_array()) {
                queue.release(lsn);
            }
        }
        let mut before = quorum;
        self.quorum.send_if_modified(|published| {
            before = std::mem::replace(published, quorum);
            before != quorum
        });
        match (before, quorum) {
            (Quorum::Missing, Quorum::Reached(_)) => {
                tracing::info!("the synchronous standbys are streaming");
            }
            (Quorum::Reached(_) | Quorum::NotRequired, Quorum::Missing) => {
                tracing::warn!("too few synchronous standbys are streaming: commits wait for them");
            }
            _ => {}
        }
    }
}

impl Roster {
    fn enrol(&mut self, member: Arc<Member>) {
        let names = self.names.as_ref();
        let priority = names.map_or(0, |names| names.priority(&member.application_name));
        member.priority.store(priority, Ordering::SeqCst);
        if priority > 0 {
            self.listed.insert((priority, member.pid), member.clone());
        }
        self.members.insert(member.pid, member);
    }

    fn quorum(&mut self) -> Quorum {
        let Some(names) = &self.names else {
            return Quorum::NotRequired;
        };
        let candidates = self.listed.values().filter_map(|member| member.candidate());
        quorum::decide(names.method, names.count, candidates, &mut self.candidates)
            .map_or(Quorum::Missing, |positions| {
                Quorum::Reached(positions.into())
            })
    }
}

impl Member {
    /// Its positions, if it has caught up and reports flushes, as PostgreSQL demands.
    fn candidate(&self) -> Option<Candidate> {
        let positions = *self.positions.lock();
        let counts = self.streaming.load(Ordering::SeqCst) && positions.flush != Lsn::INVALID;
        counts.then_some(positions.to_array())
    }
}

/// Keeps a sender among the standbys until it is dropped.
pub struct Standby {
    shared: Arc<Shared>,
    member: Arc<Member>,
}

impl Standby {
    /// Posts feedback, which the caller has capped at the end of what it sent.
    pub fn report(&self, write: Lsn, flush: Lsn, apply: Lsn) {
        let positions = [write, flush, apply].into();
        if std::mem::replace(&mut *self.member.positions.lock(), positions) != positions {
            self.announce();
        }
    }

    /// Says that the standby has caught up. It does not count before that.
    pub fn set_streaming(&self) {
        if !self.member.streaming.swap(true, Ordering::SeqCst) {
            self.announce();
        }
    }

    /// Whether `synchronous_standby_names` lists it.
    #[inline]
    pub fn is_candidate(&self) -> bool {
        self.member.priority.load(Ordering::SeqCst) > 0
    }

    /// Wakes the waker if this standby is listed. A reload sets the priority before it reads the
    /// positions, so a concurrent report is never missed.
    fn announce(&self) {
        if self.is_candidate() {
            self.shared.news.notify_one();
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        let mut roster = self.shared.roster.lock();
        let (priority, pid) = (self.member.priority.load(Ordering::SeqCst), self.member.pid);
        roster.members.remove(&pid);
        if priority > 0 {
            // Its last report counts, even if the waker has not seen it yet.
            self.shared.release(&mut roster);
            roster.listed.remove(&(priority, pid));
            self.shared.release(&mut roster);
        }
    }
}

#[cfg(test)]
mod tests;
