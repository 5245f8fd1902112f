//! What a reader of pgoutput has been told about tables and publications.
//!
//! Rendered output is shared, but each reader began at its own position. So the messages that
//! describe a table are not in the output: they are put in for each reader that lacks them.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_values::Name;
use walrelay_wal::Stale;
use walrelay_wire::{Oid, PgError, Severity, SqlState, Xid};

/// The most tables that are remembered for a reader, since dropped tables are never taken off its
/// list. Past this the list is emptied and tables are described again, which the protocol allows at
/// any time.
pub(super) const MAX_ANNOUNCED: usize = 128 << 10;

/// A table's Type messages and its Relation message.
#[derive(Debug, PartialEq, Eq)]
pub struct Description {
    pub table: Oid,
    pub messages: Vec<Vec<u8>>,
}

/// What comes before a table's first change, and again after DDL on it: its description, after
/// that of the ancestor whose changes it is published as.
#[derive(Debug)]
pub struct Announcement {
    pub table: Oid,
    pub descriptions: Vec<Arc<Description>>,
}

/// The publications that a reader named, and that did not exist at a change.
pub type Absent = Arc<[Name]>;

#[derive(Default)]
pub struct Announced {
    /// The last description that was sent of each table.
    described: HashMap<Oid, Arc<Description>>,
    /// The tables that have been announced since they were last invalidated.
    valid: HashSet<Oid>,
    absent: Option<Absent>,
    /// The same for each streamed transaction. A subscriber applies such a transaction's messages
    /// later, or in another process, so each needs descriptions of its own.
    pub(super) streams: HashMap<Xid, Announced>,
}

impl Announced {
    /// Returns whether the announcement has to be sent, and notes that it is.
    #[inline]
    pub(super) fn learn(&mut self, announcement: &Announcement) -> bool {
        let is_known = |own: &Arc<Description>| self.described.get(&own.table) == Some(own);
        if !self.valid.insert(announcement.table) && announcement.descriptions.iter().all(is_known)
        {
            return false;
        }
        for description in &announcement.descriptions {
            self.described
                .insert(description.table, description.clone());
        }
        true
    }

    /// Returns whether the reader has to be warned of these, and notes that it is.
    pub(super) fn learn_absent(&mut self, absent: &Absent) -> bool {
        self.absent.replace(absent.clone()).as_ref() != Some(absent)
    }

    pub(super) fn forget(&mut self, stale: Stale) {
        match stale {
            Stale::Table(table) => drop(self.valid.remove(&table)),
            Stale::AllTables => self.valid.clear(),
            Stale::Publications => self.absent = None,
        }
    }

    /// Like [`Announced::learn`], inside a block of the streamed transaction `xid`.
    pub(super) fn learn_streamed(&mut self, xid: Xid, announcement: &Announcement) -> bool {
        // With parallel apply the subscriber's leader takes these descriptions in at once.
        for new in &announcement.descriptions {
            if self.described.get(&new.table) != Some(new) {
                self.described.remove(&new.table);
            }
        }
        self.streams.entry(xid).or_default().learn(announcement)
    }

    /// A subscriber takes in a streamed transaction's descriptions when it applies the transaction,
    /// and they then replace any that were sent meanwhile.
    pub(super) fn end_stream(&mut self, xid: Xid) {
        for table in self
            .streams
            .remove(&xid)
            .unwrap_or_default()
            .described
            .keys()
        {
            self.described.remove(table);
        }
    }

    pub(super) fn prune(&mut self) {
        if self.described.len() > MAX_ANNOUNCED {
            (self.described, self.valid) = Default::default();
        }
    }
}

pub(super) fn skipped_publication(name: &Name) -> PgError {
    let message = format!("skipped loading publication \"{name}\"");
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .with_severity(Severity::Warning)
        .with_detail("The publication does not exist at this point in the WAL.")
        .with_hint("Create the publication if it does not exist.")
}
