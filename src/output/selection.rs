//! What an operator has chosen for a reader, beyond its plugin's options.
//!
//! It is part of the [`Request`](super::Request), so readers that differ in it share no output.

use std::sync::Arc;

use walrelay_values::relation::{Publication, Relation};
use walrelay_values::{Name, quote_identifier};
use walrelay_wire::{Lsn, Oid, PgError, PgVersion};

/// Ends the hint of an error that one table has caused. [`name_stop`] fills in the slot.
const REMEDY: &str = "To go on without only this table's changes, run: walrelay slots alter SLOT";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// The tables to leave out with their partitions, in order.
    pub skipped: Vec<Oid>,
    /// For a listing, the tables to show with their partitions. With none it shows all.
    pub listed: Vec<TableName>,
    /// Transactions that end before this position also get these publications, if they predate them.
    pub backdated: Option<(Lsn, Arc<[Publication]>)>,
}

/// A table that an operator has named, in its database's encoding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableName {
    pub schema: Name,
    pub name: Name,
    /// Of the table that has this name now.
    pub oid: Option<Oid>,
}

impl TableName {
    pub fn is_name_of(&self, table: &Relation) -> bool {
        table.name == self.name && table.namespace == self.schema
    }
}

impl Selection {
    pub(super) fn skips(&self, table: &Relation) -> bool {
        (table.lineage()).any(|table| self.skipped.binary_search(&table.oid).is_ok())
    }

    pub(super) fn lists(&self, table: &Relation) -> bool {
        let is_listed = |table: &Relation| {
            (self.listed.iter()).any(|own| own.oid == Some(table.oid) || own.is_name_of(table))
        };
        self.listed.is_empty() || table.lineage().any(is_listed)
    }
}

/// `schema.table` as SQL has it.
pub fn qualified(schema: &[u8], table: &[u8]) -> Name {
    let mut name = Vec::new();
    // The newest version has the most keywords, and quotes do no harm in the others.
    quote_identifier(schema, PgVersion::V18, &mut name);
    name.push(b'.');
    quote_identifier(table, PgVersion::V18, &mut name);
    name.as_slice().into()
}

/// Adds the way on to an error that a change to `table`, a [`qualified`] name, has caused.
#[cold]
pub(super) fn blame(table: &Name, mut error: PgError) -> PgError {
    let argument = match table.to_string() {
        name if name.contains('"') => format!("'{}'", name.replace('\'', r"'\''")),
        name => name,
    };
    let others = error.hint.take().map(|hint| hint + " ").unwrap_or_default();
    error.with_hint(format!("{others}{REMEDY} --skip-table {argument}"))
}

/// If one table has caused `error`, completes it with the slot and the transaction that it stopped at.
pub fn name_stop(mut error: PgError, slot: &str, at: Lsn) -> PgError {
    if let Some(hint) = error.hint.as_mut().filter(|hint| hint.contains(REMEDY)) {
        let remedy = REMEDY.replace("SLOT", slot);
        let named = format!("The slot stopped before the transaction that ends at {at}. {remedy}");
        *hint = hint.replacen(REMEDY, &named, 1);
    }
    error
}

#[cfg(test)]
mod tests {
    use walrelay_wire::SqlState;

    use super::*;

    #[test]
    fn the_remedy_can_be_pasted_into_a_shell() {
        let hint = |schema: &str, table: &str| {
            let error = PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "no").with_hint("Or else.");
            let error = blame(&qualified(schema.as_bytes(), table.as_bytes()), error);
            name_stop(error, "s", Lsn(16)).hint.clone().unwrap()
        };
        assert_eq!(
            hint("public", "t"),
            "Or else. The slot stopped before the transaction that ends at 0/10. To go on without \
             only this table's changes, run: walrelay slots alter s --skip-table public.t"
        );
        assert!(hint("a b", "it's $x").ends_with(r#" '"a b"."it'\''s $x"'"#));
    }
}
