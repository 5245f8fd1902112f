//! A table's definition at one position in the WAL: all that is needed to render its rows.
//!
//! A [`Relation`] is self-contained and immutable, so a change log can store it beside the rows.

mod backdated;
mod publication;

use std::sync::Arc;

pub use backdated::{Listing, Publication};
pub use publication::{Actions, Coverage, Published};

use crate::expression::ColumnDefault;
use crate::{Name, OutputSettings, Type};
use walrelay_wal::heap::{Align, Datum, Tuple};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

/// The end of the hint for a slot that has stopped at a change: the ways to go on, and what each
/// loses.
pub const PAST_A_STOP: &str = "For a slot that has stopped, either drop it and start its consumer \
    from a new snapshot, or move it past the transaction with pg_replication_slot_advance(), which \
    loses that whole transaction for the consumer.";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Relation {
    pub oid: Oid,
    pub namespace: Name,
    pub name: Name,
    pub kind: RelationKind,
    pub identity: ReplicaIdentity,
    /// Whether it has an extension's access method.
    pub outside_heap: bool,
    /// In `attnum` order from 1, dropped ones included.
    pub columns: Vec<Column>,
    /// The tables that this is a partition of, parent first. They list no ancestors or
    /// publications of their own.
    pub ancestors: Vec<Arc<Relation>>,
    /// The publications that carry this table's changes.
    pub publications: Vec<Coverage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RelationKind {
    #[default]
    Table,
    Partitioned,
    MaterializedView,
}

/// What updates and deletes log of the old row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReplicaIdentity {
    /// The primary key, if there is one.
    #[default]
    Default,
    Nothing,
    Full,
    Index,
}

impl ReplicaIdentity {
    /// As `pg_class.relreplident` has it.
    pub fn code(self) -> u8 {
        match self {
            ReplicaIdentity::Default => b'd',
            ReplicaIdentity::Nothing => b'n',
            ReplicaIdentity::Full => b'f',
            ReplicaIdentity::Index => b'i',
        }
    }

    pub fn from_code(code: u8) -> Option<ReplicaIdentity> {
        let all = [Self::Default, Self::Nothing, Self::Full, Self::Index];
        all.into_iter().find(|identity| identity.code() == code)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: Name,
    /// `None` once dropped. Old tuples still hold the column's bytes.
    pub ty: Option<Arc<Type>>,
    pub typmod: i32,
    pub len: i16,
    pub align: Align,
    pub not_null: bool,
    pub generated: Generated,
    pub missing: Missing,
    /// Left out in a table's ancestors.
    pub default: ColumnDefault,
    /// Whether it is a key of the replica identity's index. Never set under `FULL`.
    pub identity_key: bool,
    pub primary_key: bool,
}

impl Column {
    /// A nullable column with no other properties.
    pub fn new(name: impl Into<Name>, ty: Arc<Type>) -> Column {
        Column {
            name: name.into(),
            typmod: -1,
            len: ty.len,
            align: ty.align,
            ty: Some(ty),
            not_null: false,
            generated: Generated::No,
            missing: Missing::Null,
            default: ColumnDefault::None,
            identity_key: false,
            primary_key: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generated {
    No,
    Stored,
    /// Computed on reading, and null in the tuple.
    Virtual,
}

/// A column's value in rows that are older than the column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Missing {
    #[default]
    Null,
    /// As [`Datum::Inline`] holds it.
    Value(Vec<u8>),
    /// The upstream has such a value, but its stored form could not be learned.
    Unknown,
}

impl Relation {
    /// One datum for each of `columns`. A column that was added after the tuple was written gets
    /// the default that it was added with.
    #[inline]
    pub fn values<'a>(
        &'a self,
        tuple: Tuple<'a>,
    ) -> impl Iterator<Item = PgResult<Datum<'a>>> + use<'a> {
        let mut fields = tuple.fields();
        self.columns.iter().map(move |column| {
            match (fields.read(column.len, column.align)?, &column.missing) {
                (Some(datum), _) => Ok(datum),
                (None, Missing::Null) => Ok(Datum::Null),
                (None, Missing::Value(value)) => Ok(Datum::Inline(value)),
                (None, Missing::Unknown) => Err(self.unknown_default(column)),
            }
        })
    }

    /// Fails if a tuple of only `fields` fields needs a [`Missing::Unknown`] in a column whose
    /// index `is_needed`.
    pub fn check_defaults(&self, fields: u16, is_needed: impl Fn(usize) -> bool) -> PgResult<()> {
        let mut absent = self.columns.iter().enumerate().skip(fields.into());
        absent
            .find(|(index, column)| column.missing == Missing::Unknown && is_needed(*index))
            .map_or(Ok(()), |(_, column)| Err(self.unknown_default(column)))
    }

    /// A column's default as SQL, in the server's encoding.
    pub fn default_text(
        &self,
        column: &Column,
        settings: &OutputSettings,
    ) -> PgResult<Option<Vec<u8>>> {
        column.default.text(settings).map_err(|cause| {
            let message = format!(
                "the default of column \"{}\" of table \"{}.{}\" cannot be printed: {}",
                column.name, self.namespace, self.name, cause.message
            );
            PgError::new(cause.code, message)
                .with_hint("It stops only wal2json's include-default. Read without that option.")
        })
    }

    /// The error for a row that needs a [`Missing::Unknown`].
    #[cold]
    pub fn unknown_default(&self, column: &Column) -> PgError {
        let message = format!(
            "the value of column \"{}\" in older rows of table \"{}.{}\" is not known",
            column.name, self.namespace, self.name
        );
        PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(format!(
            "Rewrite the table with VACUUM FULL, which helps later changes only. {PAST_A_STOP}"
        ))
    }
}
