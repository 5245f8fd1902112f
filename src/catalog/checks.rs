//! What keeps a database, or one of its columns, from being decoded, and the remedy.

use walrelay_proto::values::{self, Encoding, Format, OutputSettings};
use walrelay_proto::{Lsn, PgError, PgResult, PgVersion, SqlState};

use super::define::describe;
use super::history::View;
use super::publications::FIRST_USER_OID;
use super::rows::{Class, Table};
use super::types::Types;

/// More would bury the first.
const MAX_WARNINGS: usize = 50;

fn unmet(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

pub fn wal_level() -> PgError {
    unmet("logical decoding requires \"wal_level\" >= \"logical\" on the upstream")
        .with_hint("Set wal_level = logical there and restart it, then create the slot anew.")
}

pub fn full_page_writes() -> PgError {
    unmet("logical decoding in a relay requires \"full_page_writes\" = on on the upstream")
        .with_hint("Turn full_page_writes on there and run CHECKPOINT, then create the slot anew.")
}

pub fn missed_image(table: Table, at: Lsn) -> PgError {
    let name = table.name();
    full_page_writes().with_detail(format!(
        "The change to catalog \"{name}\" at {at} came without an image of its page."
    ))
}

pub fn needs_new_slots(message: impl Into<String>) -> PgError {
    unmet(message).with_hint("Create this database's slots anew.")
}

pub fn undecodable_columns(
    view: View<'_>,
    version: PgVersion,
    encoding: PgResult<Encoding>,
) -> Vec<PgError> {
    let settings = OutputSettings::new(version, encoding.unwrap_or(Encoding::SQL_ASCII));
    let mut types = Types::default();
    let mut warnings = Vec::new();
    let is_decoded = |class: &&Class| {
        class.oid >= FIRST_USER_OID
            && class.relpersistence == b'p'
            && b"rm".contains(&class.relkind)
    };
    let tables = view.all::<Class>().filter(is_decoded);
    for table in tables.filter_map(|class| describe(view, class, &mut types).ok()) {
        for column in &table.columns {
            let Some(Err(cause)) = column
                .ty
                .as_ref()
                .map(|ty| values::supported(ty, Format::Text, &settings))
            else {
                continue;
            };
            let message = format!(
                "column \"{}\" of table \"{}.{}\" cannot be decoded: {}",
                column.name, table.namespace, table.name, cause.message
            );
            let hint = "A slot that is sent this column stops. Leave the table or the column out of \
                        what the slot reads, or change the column's type.";
            let warning = PgError::new(cause.code, message).with_hint(hint);
            warnings.push(warning.with_severity(walrelay_proto::Severity::Warning));
        }
    }
    warnings.truncate(MAX_WARNINGS);
    warnings
}
