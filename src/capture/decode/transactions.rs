//! The transactions that are open at the decoder's position, and the memory that they take.
//!
//! A subtransaction's changes go straight into its top-level transaction's [`Body`]. While it is
//! open nothing else adds to that, so rolling it back is a truncation.

use foldhash::HashMap;
use walrelay_wire::{Lsn, Oid, Xid};

use super::speculative::Speculative;
use super::toast::Toast;
use crate::storage::changelog::{
    Abort, Body, Change, ChangeKind, Entry, EntryKind, Invalidated, Prepared, Stamp, Stop,
};
use crate::storage::disk::{Dir, DiskResult};

/// A larger transaction is written to a file even while memory is left: the change log adopts the
/// file, so this costs less than keeping the changes and copying them at the commit.
const INLINE_BYTES: usize = 4 << 20;
/// How much a transaction that has a file collects between writes.
const WRITE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Transaction {
    /// Where its first record starts.
    pub first: Lsn,
    pub body: Body,
    /// Whether it wrote a row or a message, even one to a catalog or one since rolled back.
    /// PostgreSQL shows plugins no other transaction.
    pub wrote: bool,
    pub prepared: Option<Box<Prepared>>,
    /// The first change that could not be decoded, and the (sub)transaction that made it.
    pub fault: Option<(Xid, Box<Stop>)>,
    /// The TOAST values logged so far for the transaction's next row.
    pub toast: Toast,
    pub speculative: Speculative,
    /// Known once it has written a row or a message in a decoded database.
    pub database: Option<Oid>,
    /// Whether it wrote a record of an extension that names no page.
    pub has_unknown_changes: bool,
    /// All that its DDL, and others' DDL while it was open, have made out of date.
    invalidated: Invalidated,
    /// The part of that which is not in the body yet. It goes there only if a change follows.
    newly_invalidated: Invalidated,
    /// The part that came from other transactions, and the body's length when the last of it did.
    distributed: (Invalidated, u64),
    subxacts: Vec<Xid>,
    /// Whether it has been listed in [`Transactions::large`].
    is_large: bool,
    /// Its share of [`Transactions::buffered`].
    counted: usize,
}

impl Transaction {
    pub fn invalidate(&mut self, invalidated: &Invalidated) {
        self.invalidated.extend(invalidated.iter());
        self.newly_invalidated.extend(invalidated.iter());
    }

    /// The body to add a table change at `lsn` to. Any pending invalidations are written to it
    /// first.
    #[inline]
    pub fn body_at(&mut self, lsn: Lsn) -> &mut Body {
        if !self.newly_invalidated.is_empty() {
            let kind = ChangeKind::Invalidate(std::mem::take(&mut self.newly_invalidated));
            let (origin, xid) = (0, Xid::INVALID);
            self.body.push(&Change {
                lsn,
                origin,
                xid,
                kind,
            });
        }
        &mut self.body
    }

    /// Forgets its changes, for a rollback that is logged with only what it invalidated.
    pub fn roll_back(&mut self) {
        (self.body, self.fault) = (Body::default(), None);
    }

    /// The change log entry for the transaction's commit or prepare, or a stop marker if one of its
    /// changes could not be decoded.
    #[inline]
    pub fn entry(&self, kind: EntryKind, xid: Xid, at: Stamp) -> Entry {
        let stop = self.fault.as_ref().map(|(_, stop)| {
            let mut stop = stop.clone();
            stop.reason += &format!(" (in transaction {xid}, which ends at {})", at.end);
            stop
        });
        let kind = match (stop, kind) {
            (None, kind) => kind,
            (Some(stop), EntryKind::Prepare(prepared)) => {
                EntryKind::StopAtPrepare(stop, prepared.gid)
            }
            (Some(stop), _) => EntryKind::Stop(stop),
        };
        Entry {
            kind,
            xid,
            first: self.first,
            invalidated: self.invalidated.clone(),
            at,
        }
    }

    fn spill(&mut self, dir: &Dir, xid: Xid, keep: usize) -> DiskResult<()> {
        let name = || format!("{:016X}-{xid}", self.first.0);
        self.body.spill(dir, name, keep)
    }
}

#[derive(Clone, Copy)]
struct Subxact {
    top: Xid,
    /// The length of the body when it began.
    offset: u64,
}

pub struct Transactions {
    open: HashMap<Xid, Transaction>,
    subxacts: HashMap<Xid, Subxact>,
    spills: Dir,
    /// The bytes of changes in memory.
    buffered: usize,
    /// `logical_decoding_work_mem`.
    pub max_buffered: usize,
    /// Those that have grown past `max_buffered`, and have yet to be offered for streaming.
    pub large: Vec<Xid>,
}

impl Transactions {
    pub fn new(spills: Dir) -> Transactions {
        Transactions {
            open: HashMap::default(),
            subxacts: HashMap::default(),
            spills,
            buffered: 0,
            max_buffered: usize::MAX,
            large: Vec::new(),
        }
    }

    pub fn buffered(&self) -> usize {
        self.buffered
    }

    pub fn clear(&mut self) {
        *self = Transactions::new(self.spills.clone());
    }

    pub fn is_open(&self, top: Xid) -> bool {
        self.open.contains_key(&top)
    }

    pub fn get_mut(&mut self, top: Xid) -> Option<&mut Transaction> {
        self.open.get_mut(&top)
    }

    pub fn of_database(&self, database: Oid) -> impl Iterator<Item = (Xid, &Transaction)> {
        let all = self.open.iter().map(|(xid, open)| (*xid, open));
        all.filter(move |(_, open)| open.database == Some(database))
    }

    /// Where the oldest one began.
    pub fn oldest(&self) -> Option<Lsn> {
        self.open.values().map(|open| open.first).min()
    }

    #[inline]
    pub fn top(&self, xid: Xid) -> Xid {
        self.subxacts.get(&xid).map_or(xid, |subxact| subxact.top)
    }

    /// The top-level transaction `top`, which begins at `lsn` if it is new.
    #[inline]
    pub fn enter(&mut self, top: Xid, lsn: Lsn) -> &mut Transaction {
        self.open.entry(top).or_insert_with(|| Transaction {
            first: lsn,
            ..Transaction::default()
        })
    }

    pub fn begin_subxact(&mut self, xid: Xid, top: Xid, lsn: Lsn) {
        if !self.subxacts.contains_key(&xid) {
            let transaction = self.enter(top, lsn);
            transaction.subxacts.push(xid);
            let offset = transaction.body_at(lsn).len();
            self.subxacts.insert(xid, Subxact { top, offset });
        }
    }

    /// Whether this transaction or subtransaction is open here, and its database is not known.
    #[inline]
    pub fn is_unplaced(&self, xid: Xid) -> bool {
        let open = self.open.get(&self.top(xid));
        open.is_some_and(|open| open.database.is_none())
    }

    /// Drops a transaction that has turned out to run in a database which is not decoded, so that
    /// it keeps no WAL.
    #[inline]
    pub fn disown(&mut self, xid: Xid) {
        if self.is_unplaced(xid) {
            self.remove(self.top(xid));
        }
    }

    /// Passes what a commit invalidated on to the open transactions of its database, as PostgreSQL
    /// does. Their earlier changes are sent after that commit, and still need the old description.
    pub fn distribute(&mut self, database: Oid, invalidated: &Invalidated) {
        for open in self.open.values_mut() {
            if open.database == Some(database) && open.prepared.is_none() {
                open.invalidate(invalidated);
                open.distributed.0.extend(invalidated.iter());
                open.distributed.1 = open.body.len();
            }
        }
    }

    /// Counts the memory that `top` has gained, and moves transactions to files if that passes the
    /// limit.
    #[inline]
    pub fn settle(&mut self, top: Xid) -> DiskResult<()> {
        let Some(transaction) = self.open.get_mut(&top) else {
            return Ok(());
        };
        let limit = match transaction.body.is_spilled() {
            true => WRITE_BYTES,
            false => INLINE_BYTES,
        };
        let is_newly_large =
            !transaction.is_large && transaction.body.len() > self.max_buffered as u64;
        if is_newly_large {
            transaction.is_large = true;
            self.large.push(top);
        }
        if is_newly_large || transaction.body.buffered() >= limit {
            transaction.spill(&self.spills, top, 2 * WRITE_BYTES)?;
        }
        let buffered = transaction.body.buffered();
        self.buffered = self.buffered + buffered - transaction.counted;
        transaction.counted = buffered;
        if self.buffered > self.max_buffered {
            self.spill_largest()?;
        }
        Ok(())
    }

    /// Frees half of the memory at once, so that sorting is rare.
    #[cold]
    fn spill_largest(&mut self) -> DiskResult<()> {
        let mut by_size: Vec<_> = self.open.iter_mut().collect();
        by_size.sort_unstable_by_key(|(_, open)| (open.counted, open.first));
        while self.buffered > self.max_buffered / 2
            && let Some((xid, transaction)) = by_size.pop()
        {
            transaction.spill(&self.spills, *xid, 0)?;
            self.buffered -= std::mem::take(&mut transaction.counted);
        }
        Ok(())
    }

    /// Takes out a transaction that has ended.
    #[inline]
    pub fn finish(&mut self, xid: Xid, subxacts: impl Iterator<Item = Xid>) -> Option<Transaction> {
        // One that began before the decoder did was taken for a transaction of its own.
        subxacts.for_each(|subxact| drop(self.remove(subxact)));
        self.remove(xid)
    }

    #[inline]
    fn remove(&mut self, xid: Xid) -> Option<Transaction> {
        let transaction = self.open.remove(&xid)?;
        self.buffered -= transaction.counted;
        for subxact in &transaction.subxacts {
            self.subxacts.remove(subxact);
        }
        Some(transaction)
    }

    /// Rolls back a transaction or a subtransaction, with those that were released into it.
    pub fn abort(&mut self, xid: Xid, subxacts: impl Iterator<Item = Xid>, abort: Abort) {
        for aborted in std::iter::once(xid).chain(subxacts) {
            if let Some(transaction) = self.remove(aborted) {
                transaction.body.abort(abort);
            }
            if let Some(Subxact { top, offset }) = self.subxacts.remove(&aborted)
                && let Some(transaction) = self.open.get_mut(&top)
            {
                transaction.speculative.abort(aborted);
                // Other transactions' DDL is not undone by this rollback.
                let (distributed, at) = &mut transaction.distributed;
                transaction.newly_invalidated = match *at >= offset {
                    true => distributed.clone(),
                    false => Invalidated::default(),
                };
                *at = offset.min(*at);
                transaction.body.truncate(offset, abort);
                transaction.toast.clear();
                transaction.fault.take_if(|(by, _)| *by == aborted);
                transaction.subxacts.pop_if(|last| *last == aborted);
            }
        }
    }

    /// Drops the transactions that ended in a crash, which logs no abort.
    pub fn expire(&mut self, oldest_running: Xid) {
        let open = self.open.keys().copied();
        let ended: Vec<_> = open.filter(|xid| xid.precedes(oldest_running)).collect();
        for xid in ended {
            self.remove(xid);
        }
    }
}
