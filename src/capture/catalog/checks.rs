//! What keeps a database, or one of its columns, from being decoded, and the remedy.

use walrelay_values::filter::Filter;
use walrelay_values::relation::{Missing, Relation};
use walrelay_values::{self as values, Encoding, Format, OutputSettings};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, PgVersion, Severity, SqlState};

use super::define::describe_published;
use super::history::View;
use super::rows::{Class, Table};
use super::types::Types;

/// The most warnings that the creation of a slot sends.
const MAX_WARNINGS: usize = 50;

fn unmet(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

pub fn wal_level() -> PgError {
    unmet("logical decoding requires \"wal_level\" >= \"logical\" on the upstream")
        .with_hint("Set wal_level = logical there and restart it. A slot that has stopped must be created anew.")
}

pub fn full_page_writes() -> PgError {
    unmet("logical decoding in a relay requires \"full_page_writes\" = on on the upstream")
        .with_hint("Turn full_page_writes on there and run CHECKPOINT. A slot that has stopped must be created anew.")
}

/// The warning while `full_page_writes` is off and no catalog change has needed it yet.
pub fn images_at_risk() -> PgError {
    unmet("\"full_page_writes\" has been turned off on the upstream")
        .with_severity(Severity::Warning)
        .with_detail("A change to this database's catalogs can now stop its logical slots.")
        .with_hint("Turn full_page_writes on there and run CHECKPOINT, before any DDL.")
}

pub fn missed_image(table: Table, at: Lsn) -> PgError {
    let name = table.name();
    full_page_writes().with_detail(format!(
        "The change to catalog \"{name}\" at {at} came without an image of its page, and no \
         WAL that remains has one. A promoted standby can leave one out even with the setting on."
    ))
}

pub fn needs_new_slots(message: impl Into<String>) -> PgError {
    unmet(message).with_hint("Create this database's slots anew.")
}

/// The tables whose changes are decoded.
pub fn decoded_tables(view: View<'_>) -> impl Iterator<Item = Relation> {
    let mut types = Types::default();
    let is_decoded = |class: &&Class| {
        class.oid >= Oid::FIRST_USER
            && class.relpersistence == b'p'
            && b"rm".contains(&class.relkind)
    };
    let tables = view.all::<Class>().filter(is_decoded);
    // The version decides only about partitioned tables' keys, which are no obstacle.
    tables.filter_map(move |class| describe_published(view, class, PgVersion::V18, &mut types).ok())
}

/// Each of a table's columns and row filters that would stop a slot.
pub fn obstacles(table: &Relation, settings: &OutputSettings) -> Vec<PgError> {
    let mut obstacles = Vec::new();
    if table.outside_heap {
        let (schema, name) = (&table.namespace, &table.name);
        let message = format!("table \"{schema}.{name}\" has another access method than heap");
        obstacles.push(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message).with_hint(
            "If that access method writes WAL records of its own, a slot that reads the table stops \
             at the first of them.",
        ));
    }
    for column in &table.columns {
        let Some(ty) = &column.ty else { continue };
        if let Err(cause) = values::supported(ty, Format::Text, settings) {
            let message = format!(
                "column \"{}\" of table \"{}.{}\" cannot be decoded: {}",
                column.name, table.namespace, table.name, cause.message
            );
            let hint = "A slot that is sent this column stops. Leave the table or the column out of \
                        what the slot reads, or change the column's type.";
            obstacles.push(PgError::new(cause.code, message).with_hint(hint));
        } else if column.missing == Missing::Unknown {
            obstacles.push(table.unknown_default(column));
        }
    }
    let filters = table.publications.iter().filter_map(|terms| {
        Filter::of(
            terms,
            table.ancestor(terms.level),
            settings.server_encoding(),
        )
    });
    obstacles.extend(filters.filter_map(Result::err));
    obstacles
}

pub fn undecodable_columns(
    view: View<'_>,
    version: PgVersion,
    encoding: PgResult<Encoding>,
) -> Vec<PgError> {
    let settings = OutputSettings::new(version, encoding.unwrap_or(Encoding::SQL_ASCII));
    let obstacles = decoded_tables(view).flat_map(|table| obstacles(&table, &settings));
    obstacles
        .take(MAX_WARNINGS)
        .map(|error| error.with_severity(Severity::Warning))
        .collect()
}
