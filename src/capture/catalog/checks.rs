//! What keeps a database, or one of its columns, from being decoded, and the remedy.

use walrelay_values::filter::Filter;
use walrelay_values::relation::{Column, Missing, Relation};
use walrelay_values::{self as values, Format, OutputSettings, Type};
use walrelay_wire::{Lsn, Oid, PgError, Severity, SqlState};

use super::resolver::Builder;
use super::rows::{self, Class, Key, Space, Table};
use super::view::View;

/// How many relations and columns one call checks. That takes about a millisecond.
const CHECKED_AT_ONCE: usize = 2000;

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

/// The definition of a relation, if it is a table whose changes are decoded.
pub fn decoded_table(builder: &mut Builder<'_>, class: &Class) -> Option<Relation> {
    let is_decoded = class.oid >= Oid::FIRST_USER
        && class.relpersistence == b'p'
        && b"rm".contains(&class.relkind);
    is_decoded.then(|| builder.describe_published(class).ok())?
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
        } else if let Some((what, remedy)) = stops_some_readers(column, ty, settings) {
            let (schema, name) = (&table.namespace, &table.name);
            let message = format!(
                "column \"{}\" of table \"{schema}.{name}\" {what}",
                column.name
            );
            let warning = PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message);
            obstacles.push(warning.with_hint(remedy).with_severity(Severity::Warning));
        }
    }
    let filters = table
        .publications
        .iter()
        .filter_map(|terms| Filter::of(terms, table.ancestor(terms.level), settings));
    obstacles.extend(filters.filter_map(Result::err));
    obstacles
}

/// What keeps a column from the readers that give a certain option, and the remedy.
fn stops_some_readers(
    column: &Column,
    ty: &Type,
    settings: &OutputSettings,
) -> Option<(&'static str, &'static str)> {
    if values::supported(ty, Format::Binary, settings).is_err() {
        return Some((
            "cannot be sent in binary",
            "Read it without pgoutput's option binary.",
        ));
    }
    let remedy = "With wal2json, read it with include-types off.";
    (!ty.knows_modifier(column.typmod))
        .then_some(("has a type modifier that cannot be printed", remedy))
}

/// Whether any of these rows can make a difference to [`obstacles`]. Those of temporary tables,
/// which come and go all the time, cannot.
pub fn depend_on(view: View<'_>, keys: &[Key]) -> bool {
    keys.iter().any(|&Key(space, owner, _)| match space {
        Space::Rows(Table::Class | Table::Attribute | Table::Inherits | Table::PublishedRel) => {
            (view.get::<Class>(Oid(owner))).is_some_and(|class| class.relpersistence == b'p')
        }
        Space::Rows(Table::Type) => (view.get::<rows::Type>(Oid(owner)))
            .is_some_and(|ty| ty.typrelid == Oid(0) && ty.typelem == Oid(0)),
        Space::Rows(Table::Function | Table::Publication | Table::PublishedSchema) => true,
        _ => false,
    })
}

/// What would stop a slot. The tables are checked a few at a time, so that the decoder can serve
/// slots in between.
pub struct Warnings {
    pub found: Vec<PgError>,
    /// The search ends at so many.
    most: usize,
    /// Whether the upstream's settings count too.
    pub(super) with_settings: bool,
    /// The first relation that is not checked yet. `None` before the first call and after the last.
    pub next: Option<Oid>,
}

impl Warnings {
    pub fn for_new_slot() -> Warnings {
        Warnings {
            most: 50,
            with_settings: true,
            ..Warnings::of_tables()
        }
    }

    pub fn of_tables() -> Warnings {
        Warnings {
            found: Vec::new(),
            most: 1000,
            with_settings: false,
            next: None,
        }
    }

    pub(super) fn check_more(&mut self, builder: &mut Builder<'_>, settings: &OutputSettings) {
        let (first, mut checked) = (self.next.take().unwrap_or(Oid::FIRST_USER), 0);
        for class in builder.view.all_from::<Class>(first) {
            if checked >= CHECKED_AT_ONCE {
                self.next = Some(class.oid);
                return;
            }
            checked += 1;
            let Some(table) = decoded_table(builder, class) else {
                continue;
            };
            checked += table.columns.len() + table.publications.len();
            for error in obstacles(&table, settings) {
                if self.found.len() >= self.most {
                    return;
                }
                self.found.push(error.with_severity(Severity::Warning));
            }
        }
    }
}
