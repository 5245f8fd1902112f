//! What one reader has streamed of transactions that are still open, and what it sends next.
//!
//! A subscriber can apply a piece at once, and can acknowledge its position. So a piece, or an
//! abort, is sent only after every entry that comes before it in the WAL. To make sure of that, the
//! reader first notes how far a transaction has come, and then sends the entries up to there.
//!
//! An abort is also sent before every entry that comes after it. A later transaction may have waited
//! upstream for the aborted rows' locks, and would wait for them at a subscriber too.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_wire::{Lsn, Xid};

use super::plugin::Progress;
use super::render::Limits;
use crate::storage::changelog::{Abort, OpenTransaction, Piece, Reached};

/// What the next chunk is to hold.
pub enum Task {
    /// The change log's next entries, among which these transactions can end.
    Entries(Vec<Streamed>),
    Piece(PieceTask),
    Abort(AbortTask),
}

/// A transaction that the reader has been sent pieces of.
#[derive(Clone)]
pub struct Streamed {
    pub xid: Xid,
    pub progress: Progress,
    /// Whether the transaction has ended, and all its changes have been sent.
    pub is_whole: bool,
    open: Arc<OpenTransaction>,
    seen_rollbacks: usize,
    unsent_abort: Option<Abort>,
}

impl Streamed {
    /// Whether an abort must be sent before the entry that starts at `start`. It asks the decoder's
    /// present state, since the abort and the entry can both be newer than the task.
    pub fn aborts_before(&self, start: Lsn) -> bool {
        let status = self.open.status(self.seen_rollbacks);
        let unseen = status.rollback.map(|(_, abort)| abort);
        let first = self.unsent_abort.or(unseen).or(status.aborted);
        first.is_some_and(|abort| abort.lsn <= start)
    }
}

pub struct PieceTask {
    pub piece: Piece,
    pub progress: Progress,
    pub is_first: bool,
    /// Whether the reader has reached the transaction's commit or prepare, so that nothing of it
    /// can roll back.
    pub has_ended: bool,
}

pub struct AbortTask {
    pub xid: Xid,
    pub progress: Progress,
    /// The transaction itself, or some of its subtransactions.
    pub aborted: Vec<Xid>,
    pub abort: Abort,
    /// The position that the messages are labelled with.
    pub lsn: Lsn,
}

/// What a chunk has done about a transaction.
pub enum Update {
    Sent(Xid, Sent),
    /// A piece could not be rendered.
    Halted(Xid),
    /// The aborts of its subtransactions have been sent.
    RolledBack(Xid),
    /// The chunk has stopped at its entry, because some of its changes have yet to be sent.
    Met(Xid),
    /// The chunk has stopped at an entry that comes after an abort which has yet to be sent.
    AbortIsDue(Xid),
    Ended(Xid),
}

pub struct Sent {
    pub offset: u64,
    pub lsn: Lsn,
    pub progress: Progress,
    /// Each offset at which a subtransaction's changes begin or go on.
    pub subxacts: Vec<(u64, Xid)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Nothing has been sent, so the transaction can still be sent whole at its end.
    Watched,
    Begun,
    /// The reader has reached the transaction's commit or prepare.
    Ending,
}

struct Followed {
    open: Arc<OpenTransaction>,
    stage: Stage,
    /// How much of it has been sent, and the position of that.
    offset: u64,
    lsn: Lsn,
    progress: Progress,
    /// No more is sent until it ends or a subtransaction rolls back.
    is_halted: bool,
    /// How far the next pieces may go, and whether all entries that come earlier in the WAL have
    /// been sent.
    goal: Option<(Reached, bool)>,
    seen_rollbacks: usize,
    /// The subtransactions that have been sent, by the offset of their first change.
    subxacts: Vec<(u64, Xid)>,
    known_subxacts: HashSet<Xid>,
    /// In the order of the WAL.
    aborting: VecDeque<Aborting>,
}

/// A rollback of changes that were sent, of which the reader has yet to be told.
struct Aborting {
    /// The transaction itself, or some of its subtransactions.
    xids: Vec<Xid>,
    abort: Abort,
    /// Whether the entries before it are published, and it is within the reader's limits.
    is_ready: bool,
}

impl Aborting {
    fn new(xids: Vec<Xid>, abort: Abort) -> Aborting {
        Aborting {
            xids,
            abort,
            is_ready: false,
        }
    }
}

#[derive(Default)]
pub struct Following {
    transactions: HashMap<Xid, Followed>,
    /// The latest position up to which a transaction has been streamed. Every entry that starts
    /// before it has been sent.
    pub reached: Lsn,
    /// Pieces take turns with entries, so that a large transaction holds no small one up.
    had_turn: bool,
}

impl Following {
    /// Whether the reader holds pieces of a transaction whose end it has not been sent.
    pub fn has_begun(&self) -> bool {
        (self.transactions.values()).any(|followed| followed.stage != Stage::Watched)
    }

    /// Notes how far the open transactions have come. Call it before looking for new entries.
    pub fn look(&mut self, open: impl Iterator<Item = Arc<OpenTransaction>>, limits: Limits) {
        for open in open {
            (self.transactions.entry(open.xid)).or_insert_with(|| Followed::new(open));
        }
        self.transactions
            .retain(|_, followed| followed.look(limits));
    }

    /// The next task. `passed` is where the entries that have not been sent start at the earliest,
    /// which is [`Lsn::MAX`] if there were none after [`Following::look`].
    pub fn task(&mut self, passed: Lsn) -> Option<Task> {
        let has_entry = passed != Lsn::MAX;
        let may_go_on = !(has_entry && std::mem::take(&mut self.had_turn));
        let all = &mut self.transactions;
        let abort = all.values().find_map(|followed| followed.abort(passed));
        let task =
            abort.or_else(|| (all.values_mut()).find_map(|one| one.piece(passed, may_go_on)));
        self.had_turn = task.is_some();
        task.or_else(|| has_entry.then(|| self.entries()))
    }

    /// The next piece of a transaction that was left part of the way to its goal. A reader that has
    /// had enough messages still gets these, since its next call would start the transaction over.
    pub fn rest(&mut self) -> Option<Task> {
        let all = self.transactions.values_mut();
        let mut begun = all.filter(|followed| followed.stage == Stage::Begun);
        begun.find_map(|followed| followed.piece(Lsn::INVALID, true))
    }

    pub fn entries(&self) -> Task {
        let begun = self
            .transactions
            .values()
            .filter(|followed| followed.stage != Stage::Watched);
        Task::Entries(begun.map(Followed::streamed).collect())
    }

    pub fn apply(&mut self, update: &Update) {
        let (Update::Sent(xid, _)
        | Update::Halted(xid)
        | Update::RolledBack(xid)
        | Update::Met(xid)
        | Update::AbortIsDue(xid)
        | Update::Ended(xid)) = update;
        let Some(followed) = self.transactions.get_mut(xid) else {
            return;
        };
        match update {
            Update::Sent(_, sent) => {
                followed.sent(sent);
                let goal =
                    (followed.goal).filter(|&(goal, is_due)| is_due && sent.offset >= goal.len);
                let lsn = goal.map_or(sent.lsn, |(goal, _)| goal.lsn.max(sent.lsn));
                self.reached = self.reached.max(lsn);
            }
            Update::Halted(_) => followed.is_halted = true,
            Update::Met(_) => followed.stage = Stage::Ending,
            Update::AbortIsDue(_) => {}
            Update::RolledBack(_) | Update::Ended(_) => {
                if let Some(sent) = followed.aborting.pop_front() {
                    self.reached = self.reached.max(sent.abort.lsn);
                }
                if matches!(update, Update::Ended(_)) {
                    self.transactions.remove(xid);
                }
            }
        }
    }
}

impl Followed {
    fn new(open: Arc<OpenTransaction>) -> Followed {
        Followed {
            open,
            stage: Stage::Watched,
            offset: 0,
            lsn: Lsn::INVALID,
            progress: Progress::default(),
            is_halted: false,
            goal: None,
            seen_rollbacks: 0,
            subxacts: Vec::new(),
            known_subxacts: HashSet::default(),
            aborting: VecDeque::new(),
        }
    }

    /// Returns false once the transaction needs no more attention from this reader.
    fn look(&mut self, limits: Limits) -> bool {
        let mut status = self.open.status(self.seen_rollbacks);
        while let Some((len, abort)) = status.rollback {
            self.roll_back(len, abort);
            self.seen_rollbacks += 1;
            status = self.open.status(self.seen_rollbacks);
        }
        if self.stage == Stage::Watched && (status.aborted.is_some() || status.final_len.is_some())
        {
            return false;
        }
        if let Some(abort) = status.aborted.filter(|_| self.aborting.is_empty()) {
            (self.aborting).push_back(Aborting::new(vec![self.open.xid], abort));
        }
        if let Some(aborting) = self.aborting.front_mut() {
            aborting.is_ready |= status.are_aborts_published && aborting.abort.lsn <= limits.before;
        }
        let reached = status.published;
        let is_news = reached.len > self.offset && !self.is_halted;
        let is_wanted = limits.from < reached.lsn && reached.lsn < limits.before;
        self.goal = (self.goal.filter(|(goal, _)| goal.len > self.offset))
            .or((is_news && is_wanted).then_some((reached, false)));
        true
    }

    /// The changes past `len` are gone. All of them were made by subtransactions that began there.
    fn roll_back(&mut self, len: u64, abort: Abort) {
        (self.offset, self.is_halted) = (self.offset.min(len), false);
        if let Some((goal, _)) = &mut self.goal {
            goal.len = goal.len.min(len);
        }
        let mut xids = Vec::new();
        while let Some((_, xid)) = self.subxacts.pop_if(|(first, _)| *first >= len) {
            self.known_subxacts.remove(&xid);
            xids.push(xid);
        }
        if !xids.is_empty() {
            self.aborting.push_back(Aborting::new(xids, abort));
        }
    }

    /// The abort to send, once every entry before it has been sent.
    fn abort(&self, passed: Lsn) -> Option<Task> {
        let Aborting {
            xids,
            abort,
            is_ready,
        } = self.aborting.front()?;
        let is_due = match passed {
            Lsn::MAX => *is_ready,
            _ => passed >= abort.lsn,
        };
        is_due.then(|| {
            Task::Abort(AbortTask {
                xid: self.open.xid,
                progress: self.progress,
                aborted: xids.clone(),
                abort: *abort,
                lsn: self.lsn.max(abort.lsn),
            })
        })
    }

    /// The next changes to send, once every entry before them has been sent.
    fn piece(&mut self, passed: Lsn, may_go_on: bool) -> Option<Task> {
        let (status, progress) = (self.open.status(self.seen_rollbacks), self.progress);
        if !self.aborting.is_empty() || status.aborted.is_some() {
            return None;
        }
        let end = if self.stage == Stage::Ending {
            status.final_len?
        } else {
            let (goal, is_due) = self.goal.as_mut()?;
            *is_due |= passed >= goal.lsn;
            (*is_due && may_go_on && !self.is_halted).then_some(goal.len)?
        };
        Some(Task::Piece(PieceTask {
            piece: self.open.piece(self.offset..end, self.seen_rollbacks)?,
            progress,
            is_first: self.stage == Stage::Watched,
            has_ended: self.stage == Stage::Ending,
        }))
    }

    fn sent(&mut self, sent: &Sent) {
        if self.stage == Stage::Watched {
            self.stage = Stage::Begun;
        }
        (self.offset, self.lsn, self.progress) = (sent.offset, sent.lsn, sent.progress);
        let new = sent.subxacts.iter();
        (self.subxacts).extend(new.filter(|(_, xid)| self.known_subxacts.insert(*xid)));
    }

    fn streamed(&self) -> Streamed {
        let status = self.open.status(self.seen_rollbacks);
        Streamed {
            xid: self.open.xid,
            progress: self.progress,
            is_whole: status.final_len == Some(self.offset)
                && status.rollback.is_none()
                && self.aborting.is_empty(),
            open: self.open.clone(),
            seen_rollbacks: self.seen_rollbacks,
            unsent_abort: self.aborting.front().map(|aborting| aborting.abort),
        }
    }
}
