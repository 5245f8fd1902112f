//! PostgreSQL's logical replication protocol, versions 1 to 4.

mod filters;
mod options;
mod table;

use bytes::BufMut;
use foldhash::HashSet;
use walrelay_values::relation::Relation;
use walrelay_values::{Format, Name, OutputSettings};
use walrelay_wal::Stale;
use walrelay_wire::{PgError, PgResult, PgVersion, SqlState, Xid};

use super::Request;
use super::announce::Absent;
use super::out::Out;
use super::plugin::{
    Message, Outcome, Plugin, RowChange, StreamEvent, Transaction, Truncate, TwoPhase,
};
use crate::storage::changelog::{Action, Origin, Stamp, Use};
use options::Options;
use table::Table;

/// No message defines any flag yet.
const NO_FLAGS: u8 = 0;
/// A reader is warned of no more absent publications than this at a time.
const MAX_ABSENT: usize = 100;

pub struct PgOutput {
    options: Options,
    /// In the database's encoding.
    publications: Vec<Name>,
    format: Format,
    settings: OutputSettings,
}

fn put_stamp(at: &Stamp, out: &mut Vec<u8>) {
    out.put_u64(at.start.0);
    out.put_u64(at.end.0);
    out.put_i64(at.time.0);
}

impl PgOutput {
    fn put_string(&self, text: &[u8], out: &mut Vec<u8>) -> PgResult<()> {
        let start = out.len();
        out.put_slice(text);
        self.settings.to_client(out, start)?;
        out.push(0);
        Ok(())
    }

    fn put_prepared(&self, xid: Xid, gid: &[u8], out: &mut Vec<u8>) -> PgResult<()> {
        out.put_u32(xid.0);
        self.put_string(gid, out)
    }

    /// Sends Begin or Begin Prepare, and Origin, unless that has been done. A transaction with
    /// nothing for this reader is left out, unless it is prepared.
    #[inline]
    fn ensure_begun(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        if std::mem::replace(&mut transaction.progress.begun, true) {
            return Ok(());
        }
        let (at, message) = (transaction.at, out.message());
        if let Some(gid) = transaction.gid {
            message.push(b'b');
            put_stamp(at, message);
            self.put_prepared(transaction.xid, gid, message)?;
        } else {
            message.push(b'B');
            message.put_u64(at.start.0);
            message.put_i64(at.time.0);
            message.put_u32(transaction.xid.0);
        }
        self.send_with_origin(at.origin.as_ref(), out)
    }

    /// Finishes the message that begins a transaction, and follows it with Origin if there is one.
    #[inline]
    fn send_with_origin(&self, origin: Option<&Origin>, out: &mut Out) -> PgResult<()> {
        let Some(origin) = origin else {
            return out.send();
        };
        out.send_leading()?;
        if !origin.name.is_empty() {
            let message = out.message();
            message.push(b'O');
            message.put_u64(origin.lsn.0);
            self.put_string(&origin.name, message)?;
        }
        out.send()
    }

    /// Sends what has to come before a change to this table.
    #[inline]
    fn introduce(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Table,
        out: &mut Out,
    ) -> PgResult<()> {
        self.ensure_begun(transaction, out)?;
        out.announce(&table.announcement);
        Ok(())
    }

    /// Sends the Insert, Update or Delete that these rows make. `put` appends one as TupleData.
    #[inline]
    fn send_rows<T>(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Table,
        (action, old, new): (Action, Option<T>, Option<T>),
        put: impl Fn(T, &mut Vec<u8>) -> PgResult<()>,
        out: &mut Out,
    ) -> PgResult<()> {
        let tag = match action {
            _ if old.is_none() && new.is_none() => return Ok(()),
            Action::Insert => b'I',
            Action::Update => b'U',
            _ => b'D',
        };
        self.introduce(transaction, table, out)?;
        let message = out.change_message(tag);
        message.extend_from_slice(&table.target.0.to_be_bytes());
        if let Some(old) = old {
            message.push(table.old_tag);
            put(old, message)?;
        }
        if let Some(new) = new {
            message.push(b'N');
            put(new, message)?;
        }
        out.send()
    }
}

impl Plugin for PgOutput {
    /// `None` if it is in none of the reader's publications.
    type Table = Option<Table>;

    const SKIPS_EMPTY_TRANSACTIONS: bool = true;

    fn start(request: &Request) -> PgResult<PgOutput> {
        let settings = request.settings.clone();
        let options = Options::parse(&request.options, settings.server_encoding())?;
        Ok(PgOutput {
            publications: options.publications.clone(),
            format: if options.binary {
                Format::Binary
            } else {
                Format::Text
            },
            options,
            settings,
        })
    }

    fn streams(&self) -> bool {
        self.options.streaming || self.options.parallel
    }

    fn stream(
        &self,
        transaction: &mut Transaction<'_>,
        event: StreamEvent,
        out: &mut Out,
    ) -> PgResult<()> {
        let message = out.message();
        match event {
            StreamEvent::Start { is_first } => {
                transaction.progress.begun = true;
                message.push(b'S');
                message.put_u32(transaction.xid.0);
                message.push(is_first.into());
                return self
                    .send_with_origin(transaction.at.origin.as_ref().filter(|_| is_first), out);
            }
            StreamEvent::Stop => message.push(b'E'),
            StreamEvent::Abort(aborted, abort) => {
                message.push(b'A');
                message.put_u32(transaction.xid.0);
                message.put_u32(aborted.0);
                if self.options.parallel {
                    message.put_u64(abort.lsn.0);
                    message.put_i64(abort.time.0);
                }
            }
        }
        out.send()
    }

    /// Such a publication is an error before version 18.
    fn absent_publications(&self, existed: &[Name]) -> PgResult<Option<Absent>> {
        let existed: HashSet<_> = existed.iter().collect();
        let absent = self
            .publications
            .iter()
            .filter(|name| !existed.contains(name));
        let absent: Absent = absent.take(MAX_ABSENT).cloned().collect();
        match absent.first() {
            Some(name) if self.settings.version < PgVersion::V18 => {
                let message = format!("publication \"{name}\" does not exist");
                Err(PgError::new(SqlState::UNDEFINED_OBJECT, message))
            }
            Some(_) => Ok(Some(absent)),
            None => Ok(None),
        }
    }

    fn ignores(&self, table: &Option<Table>) -> bool {
        table.is_none()
    }

    fn is_binary(&self) -> bool {
        true
    }

    fn two_phase(&self) -> TwoPhase {
        if self.options.two_phase {
            TwoPhase::Requested
        } else {
            TwoPhase::AsSlot
        }
    }

    fn skips_origin(&self, origin: u16) -> bool {
        self.options.only_local && origin != 0
    }

    fn table(&self, relation: Relation) -> PgResult<Option<Table>> {
        Table::new(self, relation)
    }

    fn check(&self, table: &Option<Table>, used: Use) -> PgResult<()> {
        table.as_ref().map_or(Ok(()), |table| table.check(used))
    }

    fn doubtful<'t>(&self, table: &'t Option<Table>) -> &'t [usize] {
        table.as_ref().map_or(&[], |table| &table.doubtful)
    }

    fn begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        match transaction.gid {
            Some(_) => self.ensure_begun(transaction, out),
            None => Ok(()),
        }
    }

    fn row(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Option<Table>,
        row: &RowChange<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        let Some(table) = table.as_ref().filter(|table| table.publishes(row.action)) else {
            return Ok(());
        };
        let filters = table.filters.of(row.action)?;
        if filters.is_empty() && !table.is_redirected() {
            let put = |tuple, out: &mut Vec<u8>| {
                table.put_fields(self, row, table.own_fields(tuple), out)
            };
            return self.send_rows(transaction, table, (row.action, row.old, row.new), put, out);
        }
        let fields = |tuple: Option<_>| tuple.map(|tuple| table.fields(row, tuple)).transpose();
        let seen = filters::apply(
            filters,
            (row.action, fields(row.old)?, fields(row.new)?),
            row.inquiry,
        )?;
        let put = |fields: Vec<_>, out: &mut Vec<u8>| {
            table.put_fields(self, row, fields.into_iter().map(Ok), out)
        };
        self.send_rows(transaction, table, seen, put, out)
    }

    fn truncate(
        &self,
        transaction: &mut Transaction<'_>,
        truncate: &Truncate<'_, Option<Table>>,
        out: &mut Out,
    ) -> PgResult<()> {
        // Emptying a partition does not empty the ancestor that it is sent as.
        let tables = truncate.tables.iter().filter_map(|table| table.as_ref());
        let is_sent = |table: &&Table| table.publishes(Action::Truncate) && !table.is_redirected();
        let tables: Vec<_> = tables.filter(is_sent).collect();
        if tables.is_empty() {
            return Ok(());
        }
        for table in &tables {
            self.introduce(transaction, table, out)?;
        }
        let message = out.change_message(b'T');
        message.put_u32(tables.len() as u32);
        message.push(u8::from(truncate.cascade) | u8::from(truncate.restart_identity) << 1);
        tables
            .iter()
            .for_each(|table| message.put_u32(table.target.0));
        out.send()
    }

    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        if !self.options.messages {
            return Ok(());
        }
        let transactional = transaction.is_some();
        if let Some(transaction) = transaction {
            self.ensure_begun(transaction, out)?;
        }
        let bytes = out.change_message(b'M');
        bytes.push(transactional.into());
        bytes.put_u64(message.lsn.0);
        self.put_string(message.prefix, bytes)?;
        bytes.put_u32(message.content.len() as u32);
        bytes.put_slice(message.content);
        out.send()
    }

    fn invalidate(&self, stale: Stale, out: &mut Out) {
        out.forget(stale);
    }

    fn end(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        if let Some(gid) = transaction.gid {
            let message = out.message();
            message.put_slice(&[if transaction.is_streamed { b'p' } else { b'P' }, NO_FLAGS]);
            put_stamp(transaction.at, message);
            self.put_prepared(transaction.xid, gid, message)?;
        } else if transaction.is_streamed {
            let message = out.message();
            message.push(b'c');
            message.put_u32(transaction.xid.0);
            message.push(NO_FLAGS);
            put_stamp(transaction.at, message);
        } else if transaction.progress.begun {
            let message = out.message();
            message.put_slice(&[b'C', NO_FLAGS]);
            put_stamp(transaction.at, message);
        }
        out.send()
    }

    fn outcome(&self, outcome: &Outcome<'_>, out: &mut Out) -> PgResult<()> {
        let (at, prepare, message) = (outcome.at, &outcome.prepared.at, out.message());
        if outcome.committed {
            message.put_slice(&[b'K', NO_FLAGS]);
            put_stamp(at, message);
        } else {
            message.put_slice(&[b'r', NO_FLAGS]);
            message.put_u64(prepare.end.0);
            message.put_u64(at.end.0);
            message.put_i64(prepare.time.0);
            message.put_i64(at.time.0);
        }
        self.put_prepared(outcome.xid, &outcome.prepared.gid, message)?;
        out.send()
    }
}
