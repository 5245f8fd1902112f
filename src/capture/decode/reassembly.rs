//! Turns WAL records, in order, into change log entries.
//!
//! A change is resolved against the catalogs when its record is read, which is exact: the
//! transaction holds a lock that keeps others from changing its table's definition.

use foldhash::HashMap;
use walrelay_wal::body::{LogicalMessage, RunningXacts, XactKind, XactRecord, standby, xact};
use walrelay_wal::{Contents, Invalidations, Record, Rmgr, Stale};
use walrelay_wire::{Lsn, Oid, PgResult, PgVersion, Timestamp, Xid};

use super::database::Database;
use super::tables::{self, SHARED};
use super::transactions::Transactions;
use crate::stats::Stats;
use crate::storage::changelog::{
    Abort, Body, Change, ChangeKind, Entry, EntryKind, Invalidated, Origin, Prepared, Stamp,
};

pub struct Reassembly {
    version: PgVersion,
    stats: Stats,
    /// Only a relay has catalogs to follow.
    has_tables: bool,
    pub transactions: Transactions,
    pub databases: HashMap<Oid, Database>,
    /// After a start, earlier records are read only for the catalogs' sake.
    pub restart: Lsn,
    /// After a start, the change logs already have the entries of earlier records.
    pub decoded: Lsn,
    /// Set when a database's coverage changes, for readers to be told.
    pub coverage_changed: bool,
    /// The databases with entries that are not published, or with transactions that are streamed.
    appended: Vec<Oid>,
    /// The end of the last record that was applied.
    applied: Lsn,
    ended: u64,
}

impl Reassembly {
    pub fn new(
        version: PgVersion,
        has_tables: bool,
        transactions: Transactions,
        stats: Stats,
    ) -> Reassembly {
        Reassembly {
            version,
            stats,
            has_tables,
            transactions,
            databases: HashMap::default(),
            restart: Lsn::INVALID,
            decoded: Lsn::INVALID,
            coverage_changed: false,
            appended: Vec::new(),
            applied: Lsn::INVALID,
            ended: 0,
        }
    }

    /// Whether the decoder may skip a record of `xid` that changes a page of `database`. It may not
    /// if the record would reveal which database an open transaction belongs to.
    #[inline]
    pub fn ignores(&self, database: Oid, xid: Xid) -> bool {
        database != SHARED
            && !self.databases.contains_key(&database)
            && !self.transactions.is_unplaced(xid)
    }

    /// Applies one record. It fails only for a disk error or invalid WAL: a change that cannot be
    /// decoded stops the slots of its own database instead.
    #[inline]
    pub fn apply(&mut self, record: &Record<'_>) -> PgResult<()> {
        let contents = record.contents()?;
        let current = record.start >= self.restart;
        self.applied = record.end;
        if let Some(top) = contents.top_xid.filter(|_| current) {
            self.transactions
                .begin_subxact(record.xid, top, record.start);
        }
        match record.rmgr {
            Rmgr::LOGICAL_MESSAGE if current => return self.message(record, &contents),
            Rmgr::LOGICAL_MESSAGE => return Ok(()),
            Rmgr::XACT => {
                let xact = XactRecord::read(self.version, record.info, contents.main);
                if let Some(xact) = xact.map_err(|_| record.malformed())? {
                    return self.xact(record, &contents, &xact);
                }
            }
            Rmgr::STANDBY if record.info == standby::RUNNING_XACTS => {
                let running = RunningXacts::read(contents.main).map_err(|_| record.malformed())?;
                self.transactions.expire(running.oldest_running);
            }
            _ => {}
        }
        if self.has_tables {
            self.other(record, &contents)?;
        }
        Ok(())
    }

    fn observe_in(
        &mut self,
        record: &Record<'_>,
        contents: &Contents<'_>,
        concerns: impl Fn(&Database) -> bool,
    ) -> PgResult<()> {
        for database in self
            .databases
            .values_mut()
            .filter(|database| concerns(database))
        {
            self.coverage_changed |= database.observe(record, contents, self.decoded)?;
        }
        Ok(())
    }

    /// A record that is neither a message nor a transaction's end.
    #[inline]
    fn other(&mut self, record: &Record<'_>, contents: &Contents<'_>) -> PgResult<()> {
        let owner = tables::database_of(record, contents).filter(|&owner| owner != SHARED);
        let database = match owner {
            None => self.observe_in(record, contents, |_| true).map(|()| None)?,
            Some(owner) => {
                let Some(database) = self.databases.get_mut(&owner) else {
                    // CREATE DATABASE makes the files and pages of another database than its own.
                    if !matches!(record.rmgr, Rmgr::XLOG | Rmgr::STORAGE) {
                        self.transactions.disown(record.xid);
                    }
                    return Ok(());
                };
                self.coverage_changed |= database.observe(record, contents, self.decoded)?;
                Some(database).filter(|database| database.decodes(record.start))
            }
        };
        if record.start < self.restart {
            return Ok(());
        }
        if (record.rmgr, record.info & xact::KIND_MASK) == (Rmgr::XACT, xact::INVALIDATIONS) {
            return self.invalidations(owner.unwrap_or(SHARED), record, contents);
        }
        if record.xid == Xid::INVALID {
            return Ok(());
        }
        let top = self.transactions.top(record.xid);
        let transaction = self.transactions.enter(top, record.start);
        if matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2) || record.rmgr.is_custom() {
            tables::decode(record, contents, top, transaction, database);
            self.transactions.settle(top)?;
        }
        Ok(())
    }

    /// The end of a command that changed the catalogs.
    fn invalidations(
        &mut self,
        database: Oid,
        record: &Record<'_>,
        contents: &Contents<'_>,
    ) -> PgResult<()> {
        let messages = Invalidations::read(contents.main).map_err(|_| record.malformed())?;
        let top = self.transactions.top(record.xid);
        let invalidated = self.invalidated(database, top, messages);
        if top != Xid::INVALID {
            let transaction = self.transactions.enter(top, record.start);
            transaction.invalidate(&invalidated);
        } else if !invalidated.is_empty() {
            let entry = Entry {
                kind: EntryKind::Invalidation,
                xid: top,
                first: record.start,
                at: self.stamp(
                    database,
                    record,
                    contents,
                    Timestamp::default(),
                    Lsn::INVALID,
                ),
                invalidated,
            };
            self.append(database, &entry, Body::default())?;
        }
        Ok(())
    }

    /// The tables and types that these invalidation messages make stale for readers. Most messages
    /// name indexes and temporary tables, and are left out.
    fn invalidated(&self, database: Oid, top: Xid, messages: Invalidations<'_>) -> Invalidated {
        let database = self.databases.get(&database);
        let catalog = database.and_then(|database| database.catalog.as_ref());
        let matters = |stale: &Stale| match stale {
            Stale::Table(oid) => catalog.is_some_and(|catalog| catalog.is_publishable(*oid, top)),
            // The message for all tables names no database.
            Stale::AllTables | Stale::Publications => true,
        };
        messages.stale(self.version).filter(matters).collect()
    }

    #[inline]
    fn message(&mut self, record: &Record<'_>, contents: &Contents<'_>) -> PgResult<()> {
        let message = LogicalMessage::read(contents.main).map_err(|_| record.malformed())?;
        let Some(database) = self.databases.get(&message.database) else {
            self.transactions.disown(record.xid);
            return Ok(());
        };
        if !database.decodes(record.start) {
            return Ok(());
        }
        let change = Change {
            lsn: record.end,
            origin: contents.origin.unwrap_or_default(),
            xid: record.xid,
            kind: ChangeKind::Message {
                prefix: message.prefix,
                content: message.content,
            },
        };
        let top = self.transactions.top(record.xid);
        if message.transactional {
            let transaction = self.transactions.enter(top, record.start);
            (transaction.wrote, transaction.database) = (true, Some(message.database));
            transaction.body.push(&change);
            return Ok(self.transactions.settle(top)?);
        }
        if top != Xid::INVALID {
            self.transactions.enter(top, record.start);
        }
        let mut body = Body::default();
        body.push(&change);
        let entry = Entry {
            kind: EntryKind::Message,
            xid: record.xid,
            first: record.start,
            invalidated: Invalidated::default(),
            at: self.stamp(
                message.database,
                record,
                contents,
                Timestamp::default(),
                Lsn::INVALID,
            ),
        };
        self.append(message.database, &entry, body)
    }

    #[inline]
    fn stamp(
        &self,
        database: Oid,
        record: &Record<'_>,
        contents: &Contents<'_>,
        time: Timestamp,
        lsn: Lsn,
    ) -> Stamp {
        Stamp {
            start: record.start,
            end: record.end,
            time,
            origin: (self.databases.get(&database))
                .and_then(|database| origin(database, contents.origin?, lsn)),
        }
    }

    #[inline]
    fn xact(
        &mut self,
        record: &Record<'_>,
        contents: &Contents<'_>,
        xact: &XactRecord<'_>,
    ) -> PgResult<()> {
        if self.has_tables {
            self.observe_in(record, contents, |database| {
                xact.database
                    .is_none_or(|owner| owner == database.coverage.database)
                    || database
                        .catalog
                        .as_ref()
                        .is_some_and(|catalog| catalog.has_open_changes())
            })?;
        }
        let xid = xact.prepared_xid.unwrap_or(record.xid);
        if xact.kind == XactKind::Abort {
            let (lsn, time) = (record.end, xact.origin.map_or(xact.time, |(_, time)| time));
            (self.transactions).abort(xid, xact.subxacts(), Abort { lsn, time });
            return Ok(());
        }
        let database = xact
            .database
            .filter(|database| self.databases.contains_key(database));
        let Some(database) = database.filter(|_| record.start >= self.restart) else {
            self.transactions.finish(xid, xact.subxacts());
            return Ok(());
        };
        // A replayed transaction has the time of its original.
        let (origin_lsn, time) = match xact.origin {
            Some((lsn, Timestamp(0))) if xact.kind == XactKind::Prepare => (lsn, xact.time),
            Some(origin) => origin,
            None => (Lsn::INVALID, xact.time),
        };
        let mut at = self.stamp(database, record, contents, time, origin_lsn);
        if xact.kind == XactKind::Prepare {
            return self.prepare(database, xid, xact.gid, at);
        }
        if let Some(origin) = &mut at.origin {
            origin.replayed = Some(xact.time);
        }
        let finished = self.transactions.finish(xid, xact.subxacts());
        if !xact.invalidations.is_empty() {
            let invalidated = self.invalidated(database, Xid::INVALID, xact.invalidations);
            if !invalidated.is_empty() {
                self.transactions.distribute(database, &invalidated);
            }
        }
        let Some(mut transaction) = finished else {
            return Ok(());
        };
        if transaction.has_unknown_changes {
            let database = self.databases.get_mut(&database);
            tables::blame_unknown_changes(record.start, xid, &mut transaction, database);
        }
        let kind = match (xact.kind, transaction.prepared.take()) {
            // PostgreSQL also shows one that only invalidated caches, as a vacuum can.
            (XactKind::Commit, _) if transaction.wrote || !xact.invalidations.is_empty() => {
                EntryKind::Commit
            }
            (XactKind::CommitPrepared, Some(prepared)) => EntryKind::CommitPrepared(prepared),
            (XactKind::AbortPrepared, Some(prepared)) => {
                transaction.roll_back();
                EntryKind::RollbackPrepared(prepared)
            }
            _ => return Ok(()),
        };
        self.ended += 1;
        self.append(
            database,
            &transaction.entry(kind, xid, at),
            transaction.body,
        )
    }

    /// A prepared transaction stays open, for the slots that send it only at its commit.
    fn prepare(&mut self, database: Oid, xid: Xid, gid: &[u8], at: Stamp) -> PgResult<()> {
        let transaction = self.transactions.enter(xid, at.start);
        if transaction.has_unknown_changes {
            let database = self.databases.get_mut(&database);
            tables::blame_unknown_changes(at.start, xid, transaction, database);
        }
        if !transaction.wrote {
            return Ok(());
        }
        let prepared = Box::new(Prepared {
            gid: gid.to_vec(),
            at: at.clone(),
        });
        transaction.prepared = Some(prepared.clone());
        let entry = transaction.entry(EntryKind::Prepare(prepared), xid, at);
        if let Some(target) = self.databases.get_mut(&database)
            && entry.at.start >= self.decoded
            && target.delivers(entry.at.start)
        {
            target.writer.append_copy(&entry, &mut transaction.body)?;
            self.appended.push(database);
        }
        Ok(())
    }

    #[inline]
    fn append(&mut self, database: Oid, entry: &Entry, body: Body) -> PgResult<()> {
        if let Some(target) = self.databases.get_mut(&database)
            && entry.at.start >= self.decoded
            && target.delivers(entry.at.start)
        {
            if body.is_spilled() {
                self.stats.decoder.spilled_transactions.increment();
                self.stats.decoder.spilled_bytes.add(body.len());
            }
            target.writer.append(entry, body)?;
            if self.appended.last() != Some(&database) {
                self.appended.push(database);
            }
        }
        Ok(())
    }

    /// Lets readers stream the transactions that have become large. This is put off while the
    /// decoder rereads WAL after a start, because a transaction that is open in that WAL may
    /// already be in the change log.
    fn offer_large_transactions(&mut self) -> PgResult<()> {
        while self.applied >= self.decoded
            && let Some(xid) = self.transactions.large.pop()
        {
            if let Some(open) = self.transactions.get_mut(xid)
                && open.prepared.is_none()
                && let Some(database) = open.database.and_then(|oid| self.databases.get_mut(&oid))
            {
                let origin = origin(database, open.body.origin(), Lsn::INVALID);
                database.writer.offer(&mut open.body, xid, origin)?;
                self.appended.push(database.coverage.database);
            }
        }
        Ok(())
    }

    /// Shows readers the new entries. Only the readers of their databases wake.
    pub fn publish(&mut self) -> PgResult<()> {
        self.offer_large_transactions()?;
        let stats = &self.stats.decoder;
        self.appended.sort_unstable();
        self.appended.dedup();
        for oid in &self.appended {
            if let Some(database) = self.databases.get_mut(oid) {
                database.writer.publish()?;
                (stats.changelog_written_bytes).add(database.writer.take_written_bytes());
            }
        }
        let streams = |database: &Database| database.writer.has_open_transactions();
        (self.appended).retain(|oid| self.databases.get(oid).is_some_and(streams));
        stats.transactions.add(std::mem::take(&mut self.ended));
        stats.memory_bytes.set(self.transactions.buffered() as u64);
        Ok(())
    }
}

/// The replication origin `id`, unless that is zero. `lsn` is the transaction's end on that server.
#[inline]
fn origin(database: &Database, id: u16, lsn: Lsn) -> Option<Origin> {
    (id != 0).then(|| {
        let name = (database.catalog.as_ref()).and_then(|catalog| catalog.origin_name(id));
        let name = name.map(|name| name.to_vec()).unwrap_or_default();
        Origin {
            id,
            lsn,
            name,
            replayed: None,
        }
    })
}
