//! What an output plugin implements, and what it is given.
//!
//! A plugin keeps no state between calls but a transaction's [`Progress`]: any reader may take up
//! a transaction where another's rendering ended.

use std::borrow::Cow;
use std::cell::Cell;

use walrelay_values::relation::{Column, PAST_A_STOP, Relation};
use walrelay_values::{self as values, OutputSettings};
use walrelay_wal::Stale;
use walrelay_wal::heap::{Datum, Tuple};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, Xid};

use super::Request;
use super::announce::Absent;
use super::asking::Inquiry;
use super::out::Out;
use crate::storage::changelog::{Abort, Action, Prepared, Stamp, Toasted, Use};

/// Whether a plugin sends prepared transactions at their prepare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TwoPhase {
    Never,
    AsSlot,
    /// A plugin option asks for it, which also turns on the slot's `two_phase`.
    Requested,
}

/// What a plugin has sent of a transaction so far. Only the plugin changes these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub begun: bool,
    pub has_changes: bool,
}

pub struct Transaction<'a> {
    pub xid: Xid,
    /// The record that ends it: its commit, or its prepare if it has a `gid`.
    pub at: &'a Stamp,
    /// Set if it is sent as a prepared transaction.
    pub gid: Option<&'a [u8]>,
    pub progress: Progress,
    /// Whether it is sent in blocks, which begin before its end. Until then `at` has only its origin.
    pub is_streamed: bool,
}

impl<'a> Transaction<'a> {
    pub(super) fn streamed(xid: Xid, at: &'a Stamp, progress: Progress) -> Transaction<'a> {
        Transaction {
            xid,
            at,
            gid: None,
            progress,
            is_streamed: true,
        }
    }
}

/// What happens to a streamed transaction, apart from its changes and its commit or prepare.
#[derive(Clone, Copy)]
pub enum StreamEvent {
    Start {
        is_first: bool,
    },
    Stop,
    /// The transaction, or this subtransaction of it, has rolled back.
    Abort(Xid, Abort),
}

/// The end of a transaction that was sent at its prepare.
pub struct Outcome<'a> {
    pub xid: Xid,
    pub committed: bool,
    pub at: &'a Stamp,
    pub prepared: &'a Prepared,
}

pub struct Message<'a> {
    pub lsn: Lsn,
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

pub struct Truncate<'a, T> {
    pub tables: Vec<&'a T>,
    pub cascade: bool,
    pub restart_identity: bool,
}

/// An insert, update or delete.
pub struct RowChange<'a> {
    pub action: Action,
    /// The replica identity, where PostgreSQL logged it.
    pub old: Option<Tuple<'a>>,
    pub new: Option<Tuple<'a>>,
    pub toasted: Toasted<'a>,
    /// For the row filters that the upstream evaluates.
    pub(super) inquiry: &'a Inquiry<'a>,
    /// How many more bytes may be decompressed. It is `None` once a value has been refused.
    pub(super) room: Cell<Option<usize>>,
}

pub enum Value<'a> {
    Null,
    /// A value in the TOAST table that the change left alone, and so did not log.
    Unchanged,
    /// As [`values::text`] takes it.
    Stored(Cow<'a, [u8]>),
}

impl<'a> RowChange<'a> {
    /// Fetches and decompresses a field of one of its tuples.
    #[inline]
    pub fn value(&self, datum: Datum<'a>) -> PgResult<Value<'a>> {
        let datum = self.toasted.resolve(datum);
        if let Datum::Compressed(compressed) = datum {
            let room = self.room.get();
            self.room
                .set(room.and_then(|room| room.checked_sub(compressed.raw_len())));
            if self.room.get().is_none() {
                return Err(PgError::new(
                    SqlState::PROGRAM_LIMIT_EXCEEDED,
                    "a row is too large",
                ));
            }
        }
        Ok(match datum {
            Datum::Null => Value::Null,
            Datum::Inline(stored) => Value::Stored(stored.into()),
            datum => datum.payload()?.map_or(Value::Unchanged, Value::Stored),
        })
    }
}

pub trait Plugin: Sized + Send + Sync + 'static {
    /// What the plugin computes once for each definition of a table, such as its Relation message.
    type Table: Send + Sync;

    /// Whether a committed transaction gives no output if it changes only tables that are ignored.
    const SKIPS_EMPTY_TRANSACTIONS: bool = false;

    fn start(request: &Request) -> PgResult<Self>;

    /// Whether it wants large transactions before their end. Only then is [`Plugin::stream`] called.
    fn streams(&self) -> bool {
        false
    }

    fn stream(&self, _: &mut Transaction<'_>, _: StreamEvent, _: &mut Out) -> PgResult<()> {
        Ok(())
    }

    /// Which of the reader's publications are not among those that `existed` at a change.
    fn absent_publications(&self, _existed: &[values::Name]) -> PgResult<Option<Absent>> {
        Ok(None)
    }

    /// Whether no change to this table gives any output.
    fn ignores(&self, _table: &Self::Table) -> bool {
        false
    }

    fn is_binary(&self) -> bool;

    fn two_phase(&self) -> TwoPhase;

    /// Whether the plugin wants this prepared transaction at its commit, although the slot has
    /// `two_phase`.
    fn defers(&self, _gid: &[u8]) -> bool {
        false
    }

    /// Whether it leaves out what was replayed from this replication origin, which is zero for
    /// the server's own changes.
    fn skips_origin(&self, origin: u16) -> bool;

    /// An error, here or from [`Plugin::check`], stops the slot before the transaction.
    fn table(&self, relation: Relation) -> PgResult<Self::Table>;

    /// Fails if it would have to send this action on this table, and cannot do so exactly.
    fn check(&self, table: &Self::Table, used: Use) -> PgResult<()>;

    /// The places of the columns that it may have to send, but cannot print every value of. A
    /// transaction with a value in one is rendered on trial first, so that it fails before it begins.
    fn doubtful<'t>(&self, table: &'t Self::Table) -> &'t [usize];

    fn begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()>;

    fn row(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Self::Table,
        row: &RowChange<'_>,
        out: &mut Out,
    ) -> PgResult<()>;

    fn truncate(
        &self,
        transaction: &mut Transaction<'_>,
        truncate: &Truncate<'_, Self::Table>,
        out: &mut Out,
    ) -> PgResult<()>;

    /// A message that is not transactional comes without a transaction.
    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()>;

    /// Called where DDL has changed tables or types that readers may have been sent descriptions
    /// of.
    fn invalidate(&self, _stale: Stale, _out: &mut Out) {}

    /// Writes the transaction's commit or prepare.
    fn end(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()>;

    fn outcome(&self, outcome: &Outcome<'_>, out: &mut Out) -> PgResult<()>;
}

/// Fails if an extension changed the table in a way that cannot be decoded, or if a row predates a
/// needed column whose default is not known.
pub fn check_use(
    relation: &Relation,
    used: Use,
    is_needed: impl Fn(usize) -> bool,
) -> PgResult<()> {
    if used.action == Action::Unknown {
        let (schema, table) = (&relation.namespace, &relation.name);
        let message = format!("cannot decode a change to table \"{schema}.{table}\"");
        return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .with_detail("Its access method writes WAL records that only its extension can read.")
            .with_hint(format!(
                "Leave the table out of what the slot reads, or set its access method to heap. \
                 Either helps later changes only. {PAST_A_STOP}"
            )));
    }
    (used.short).map_or(Ok(()), |fields| relation.check_defaults(fields, is_needed))
}

/// The answer to [`Plugin::doubtful`], given the form in which each column is sent, if it is.
pub fn doubtful_columns(
    relation: &Relation,
    format: impl Fn(&Column) -> Option<values::Format>,
    settings: &OutputSettings,
) -> Vec<usize> {
    let is_doubtful = |&place: &usize| {
        let column = &relation.columns[place];
        let sent = column.ty.as_ref().zip(format(column));
        sent.is_some_and(|(ty, format)| values::supported(ty, format, settings).is_err())
    };
    (0..relation.columns.len()).filter(is_doubtful).collect()
}

/// Names table, column and remedy in the error for a value that walrelay cannot print. Any other
/// error stays as it is.
#[cold]
pub fn in_column(relation: &Relation, column: &Column, cause: PgError) -> PgError {
    if cause.code != SqlState::FEATURE_NOT_SUPPORTED {
        return cause;
    }
    let message = format!(
        "cannot decode column \"{}\" of table \"{}.{}\"",
        column.name, relation.namespace, relation.name
    );
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
        .with_detail(format!("{}.", cause.message))
        .with_hint(format!(
            "Leave the column out of the publication, or change its type. Either helps later \
             changes only, and so does a new publication, which from version 18 silently \
             lacks all changes from before it was created. {PAST_A_STOP}"
        ))
}

/// Whether the text plugins write this type's values without quotes.
#[inline]
pub fn is_number(ty: Oid) -> bool {
    // int8, int2, int4, oid, float4, float8 and numeric.
    matches!(ty.0, 20 | 21 | 23 | 26 | 700 | 701 | 1700)
}

/// The replication origin of a record, which is zero for the server's own.
#[inline]
pub fn origin_of(at: &Stamp) -> u16 {
    at.origin.as_ref().map_or(0, |origin| origin.id)
}

/// The error for an option whose value makes no sense.
pub fn invalid_option(message: String) -> PgError {
    PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// An option that is true if it has no value, and otherwise any of SQL's spellings of a Boolean.
pub fn flag(name: &str, value: Option<&str>) -> PgResult<bool> {
    let Some(value) = value else {
        return Ok(true);
    };
    crate::settings::parse_bool(value).ok_or_else(|| {
        invalid_option(format!(
            "could not parse value \"{value}\" for parameter \"{name}\""
        ))
    })
}

/// The error for an option that a plugin does not have.
pub fn unknown_option(name: &str, value: Option<&str>) -> PgError {
    let value = value.unwrap_or("(null)");
    invalid_option(format!("option \"{name}\" = \"{value}\" is unknown"))
}
