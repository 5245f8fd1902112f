//! What one reader has streamed of transactions that are still open, and what it sends next.
//!
//! A subscriber can apply a piece at once, and can acknowledge its position. So a piece, or an
//! abort, is sent only after every entry that comes before it in the WAL. To make sure of that, the
//! reader first notes how far a transaction has come, and then sends the entries up to there.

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
#[derive(Clone, Copy)]
pub struct Streamed {
    pub xid: Xid,
    pub progress: Progress,
    /// Whether the transaction has ended, and all its changes have been sent.
    pub is_whole: bool,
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
    /// Those that have rolled back since, and of which the reader has yet to be told.
    aborting: Option<(Vec<Xid>, Abort)>,
}

#[derive(Default)]
pub struct Following {
    transactions: HashMap<Xid, Followed>,
    /// The latest position that a piece or an abort was labelled with.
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
        let mut followed = self.transactions.values_mut();
        let task = followed.find_map(|followed| followed.task(passed, may_go_on));
        self.had_turn = task.is_some();
        task.or_else(|| has_entry.then(|| self.entries()))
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
        | Update::Ended(xid)) = update;
        let Some(followed) = self.transactions.get_mut(xid) else {
            return;
        };
        match update {
            Update::Sent(_, sent) => {
                followed.sent(sent);
                self.reached = self.reached.max(sent.lsn);
            }
            Update::Halted(_) => followed.is_halted = true,
            Update::RolledBack(_) => followed.aborting = None,
            Update::Met(_) => followed.stage = Stage::Ending,
            Update::Ended(_) => {
                let aborted = followed.goal.map(|(goal, _)| goal.lsn);
                self.reached = self.reached.max(aborted.unwrap_or_default());
                self.transactions.remove(xid);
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
            aborting: None,
        }
    }

    /// Returns false once the transaction needs no more attention from this reader.
    fn look(&mut self, limits: Limits) -> bool {
        let status = self.open.status(self.seen_rollbacks);
        if self.stage == Stage::Watched && (status.is_aborted || status.final_len.is_some()) {
            return false;
        }
        self.seen_rollbacks = status.rollbacks;
        if let Some((len, abort)) = status.rollback {
            self.roll_back(len, abort);
        }
        let reached = status.published;
        let is_news = reached.aborted.is_some() || (reached.len > self.offset && !self.is_halted);
        // What is left of a goal is of no use once the transaction has rolled back.
        let is_pursued = |(goal, _): &(Reached, bool)| {
            goal.aborted == reached.aborted && (goal.aborted.is_some() || goal.len > self.offset)
        };
        self.goal = self.goal.filter(is_pursued).or_else(|| {
            (is_news && (limits.from..limits.before).contains(&reached.lsn))
                .then_some((reached, false))
        });
        true
    }

    /// The changes past `len` are gone. All of them were made by subtransactions that began there.
    fn roll_back(&mut self, len: u64, abort: Abort) {
        (self.offset, self.is_halted) = (self.offset.min(len), false);
        if let Some((goal, _)) = &mut self.goal {
            goal.len = goal.len.min(len);
        }
        while let Some((_, xid)) = self.subxacts.pop_if(|(first, _)| *first >= len) {
            self.known_subxacts.remove(&xid);
            self.aborting.get_or_insert((Vec::new(), abort)).0.push(xid);
        }
    }

    fn task(&mut self, passed: Lsn, may_go_on: bool) -> Option<Task> {
        let (xid, progress) = (self.open.xid, self.progress);
        let abort_task = |aborted, abort, lsn| {
            Some(Task::Abort(AbortTask {
                xid,
                progress,
                aborted,
                abort,
                lsn,
            }))
        };
        if let Some((aborted, abort)) = self.aborting.clone() {
            return abort_task(aborted, abort, self.lsn);
        }
        let status = self.open.status(self.seen_rollbacks);
        let end = if self.stage == Stage::Ending {
            status.final_len?
        } else {
            let (goal, is_due) = self.goal.as_mut()?;
            *is_due |= passed >= goal.lsn;
            match goal.aborted {
                _ if !*is_due => return None,
                Some(abort) => return abort_task(vec![xid], abort, goal.lsn),
                None if may_go_on && !self.is_halted && !status.is_aborted => goal.len,
                None => return None,
            }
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
                && self.aborting.is_none(),
        }
    }
}
