//! A connection's transaction and savepoints, and the WAL records that they leave.
//!
//! Identifiers are assigned, and commits and aborts logged, when PostgreSQL would do so: only a
//! transactional message needs an identifier, and only what has one logs its end.

use std::time::SystemTime;

use walrelay_wal::{Batch, Message, Outcome};
use walrelay_wire::reply::TransactionStatus;
use walrelay_wire::{FullXid, Lsn, Oid, PgError, PgResult, SqlState, Timestamp, Xid};

use crate::settings::{self, SessionSettings};
use crate::storage::wal::{Primary, Running};

const MAX_SAVEPOINTS: usize = 10_000;
/// A `SET` between two savepoints has each keep its own copy of the connection's parameters.
const MAX_SAVED_BYTES: usize = 256 << 20;
/// The limit exists because a commit record lists all subtransactions.
const MAX_SUBTRANSACTIONS: usize = 1 << 20;

pub struct Transaction {
    /// The status for ReadyForQuery, which is `Idle` during an implicit transaction too.
    pub status: TransactionStatus,
    /// `None` between transactions.
    pub started: Option<Timestamp>,
    /// `None` in a relay, where no transaction writes.
    primary: Option<Primary>,
    database: Oid,
    running: Option<Running>,
    top: Level,
    savepoints: Vec<Savepoint>,
    subtransactions: usize,
    batch: Batch,
}

/// The transaction itself, or a subtransaction.
#[derive(Default)]
struct Level {
    xid: Xid,
    /// The released subtransactions, which share its outcome.
    children: Vec<Xid>,
    /// Whether a WAL record has named this subtransaction's top-level transaction.
    linked: bool,
}

struct Savepoint {
    name: String,
    settings: settings::Savepoint,
    /// The memory of the `settings` of all savepoints up to this one, not counting the first's.
    saved_bytes: usize,
    level: Level,
}

fn limit(message: String) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}

impl Transaction {
    pub fn new(primary: Option<Primary>, database: Oid) -> Transaction {
        Transaction {
            status: TransactionStatus::Idle,
            started: None,
            primary,
            database,
            running: None,
            top: Level::default(),
            savepoints: Vec::new(),
            subtransactions: 0,
            batch: Batch::default(),
        }
    }

    pub fn xid(&self) -> Option<FullXid> {
        self.running.as_ref().map(Running::xid)
    }

    pub fn assign_xid(&mut self) -> Option<FullXid> {
        let primary = self.primary.as_ref()?;
        let xid = self.running.get_or_insert_with(|| primary.begin()).xid();
        self.top.xid = xid.xid();
        Some(xid)
    }

    /// Gives an identifier to the innermost subtransaction, and so to those around it.
    fn assign_xids(&mut self) -> PgResult<()> {
        self.assign_xid();
        let assigned = self
            .savepoints
            .partition_point(|s| s.level.xid != Xid::INVALID);
        for savepoint in &mut self.savepoints[assigned..] {
            if self.subtransactions == MAX_SUBTRANSACTIONS {
                return Err(limit(format!(
                    "a transaction can write in at most {MAX_SUBTRANSACTIONS} subtransactions"
                )));
            }
            self.subtransactions += 1;
            savepoint.level.xid = self
                .primary
                .as_ref()
                .map_or(Xid::INVALID, |p| p.assign_subxid().xid());
        }
        Ok(())
    }

    /// Logs a message `count` times in one append, and returns where each ends.
    #[inline]
    pub fn log_messages(
        &mut self,
        transactional: bool,
        prefix: &[u8],
        content: &[u8],
        count: usize,
    ) -> PgResult<&[Lsn]> {
        if transactional {
            self.assign_xids()?;
        }
        let (xid, mut top_xid) = match self.savepoints.last_mut().map(|s| &mut s.level) {
            None => (self.top.xid, None),
            Some(level) if level.linked || level.xid == Xid::INVALID => (level.xid, None),
            Some(level) => {
                level.linked = true;
                (level.xid, Some(self.top.xid))
            }
        };
        let database = self.database;
        self.batch.clear();
        for _ in 0..count {
            let top_xid = top_xid.take();
            self.batch.message(&Message {
                database,
                xid,
                top_xid,
                transactional,
                prefix,
                content,
            });
        }
        if let Some(primary) = &self.primary {
            primary.append(&mut self.batch, false);
        }
        Ok(self.batch.ends())
    }

    fn log_end(
        &mut self,
        level: &Level,
        record: fn(&mut Batch, &Outcome<'_>),
        flush: bool,
    ) -> Option<Lsn> {
        let (primary, xid) = self.primary.as_ref().zip(level.xid.valid())?;
        let time = SystemTime::now().into();
        self.batch.clear();
        record(
            &mut self.batch,
            &Outcome {
                database: self.database,
                xid,
                subxacts: &level.children,
                time,
            },
        );
        Some(primary.append(&mut self.batch, flush))
    }

    /// Commits. Returns the end of the commit record, if the transaction needed one.
    #[inline]
    pub fn commit(&mut self, flush: bool) -> Option<Lsn> {
        self.release_from(0);
        let top = std::mem::take(&mut self.top);
        let end = self.log_end(&top, Batch::commit, flush);
        self.finish();
        end
    }

    pub fn abort(&mut self) {
        self.abort_from(0);
        self.abort_innermost();
        self.finish();
    }

    #[inline]
    fn finish(&mut self) {
        (self.status, self.started) = (TransactionStatus::Idle, None);
        (self.running, self.subtransactions) = (None, 0);
        self.batch.clear();
    }

    /// Fails the transaction after an error. Its writes are aborted at once, so that no new slot
    /// waits for the client's ROLLBACK.
    pub fn fail(&mut self, settings: &mut SessionSettings) {
        match self.savepoints.last() {
            Some(savepoint) => settings.rollback_to(&savepoint.settings),
            None => settings.rollback(),
        }
        self.abort_innermost();
        match self.status {
            TransactionStatus::Idle => self.finish(),
            _ => self.status = TransactionStatus::Failed,
        }
    }

    fn innermost(&mut self) -> &mut Level {
        self.savepoints
            .last_mut()
            .map_or(&mut self.top, |savepoint| &mut savepoint.level)
    }

    fn abort_innermost(&mut self) {
        let level = std::mem::take(self.innermost());
        self.log_end(&level, Batch::abort, false);
        if self.savepoints.is_empty() {
            self.running = None;
        }
    }

    fn abort_from(&mut self, depth: usize) {
        while self.savepoints.len() > depth {
            self.abort_innermost();
            self.savepoints.pop();
        }
    }

    fn release_from(&mut self, depth: usize) {
        for Savepoint { level, .. } in self.savepoints.split_off(depth) {
            self.innermost()
                .children
                .extend(level.xid.valid().into_iter().chain(level.children));
        }
    }

    pub fn savepoint(&mut self, name: &str, settings: &SessionSettings) -> PgResult<()> {
        self.require_block("SAVEPOINT")?;
        if self.savepoints.len() == MAX_SAVEPOINTS {
            return Err(limit(format!(
                "a transaction can have at most {MAX_SAVEPOINTS} open savepoints"
            )));
        }
        let (name, settings) = (name.to_owned(), settings.savepoint());
        let saved_bytes = (self.savepoints.last()).map_or(0, |outer| {
            outer.saved_bytes + settings.bytes_beyond(&outer.settings)
        });
        if saved_bytes > MAX_SAVED_BYTES {
            return Err(limit(format!(
                "open savepoints can keep at most {} MB of parameters",
                MAX_SAVED_BYTES >> 20
            )));
        }
        self.savepoints.push(Savepoint {
            name,
            settings,
            saved_bytes,
            level: Level::default(),
        });
        Ok(())
    }

    pub fn release(&mut self, name: &str) -> PgResult<()> {
        self.require_block("RELEASE SAVEPOINT")?;
        self.release_from(self.depth_of(name)?);
        Ok(())
    }

    pub fn rollback_to(&mut self, name: &str, settings: &mut SessionSettings) -> PgResult<()> {
        self.require_block("ROLLBACK TO SAVEPOINT")?;
        let depth = self.depth_of(name)?;
        self.abort_from(depth + 1);
        self.abort_innermost();
        settings.rollback_to(&self.savepoints[depth].settings);
        self.status = TransactionStatus::InTransaction;
        Ok(())
    }

    fn depth_of(&self, name: &str) -> PgResult<usize> {
        self.savepoints
            .iter()
            .rposition(|savepoint| savepoint.name == name)
            .ok_or_else(|| {
                let message = format!("savepoint \"{name}\" does not exist");
                PgError::new(SqlState::INVALID_SAVEPOINT_SPECIFICATION, message)
            })
    }

    pub fn has_written(&self) -> bool {
        self.running.is_some()
    }

    pub fn require_block(&self, statement: &str) -> PgResult<()> {
        if self.status == TransactionStatus::Idle {
            let message = format!("{statement} can only be used in transaction blocks");
            return Err(PgError::new(SqlState::NO_ACTIVE_SQL_TRANSACTION, message));
        }
        Ok(())
    }

    #[inline]
    pub fn require_not_failed(&self) -> PgResult<()> {
        if self.status == TransactionStatus::Failed {
            let message =
                "current transaction is aborted, commands ignored until end of transaction block";
            return Err(PgError::new(SqlState::IN_FAILED_SQL_TRANSACTION, message));
        }
        Ok(())
    }
}

/// Logs an abort however the connection ends, so that the decoder does not keep the transaction
/// open.
impl Drop for Transaction {
    fn drop(&mut self) {
        self.abort();
    }
}
