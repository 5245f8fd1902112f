//! The JSON that the wal2json extension prints, in its formats 1 and 2.
//!
//! Format 1 is a document for each transaction, and format 2 an object for each change.

mod documents;
mod objects;
mod options;
mod table;

use walrelay_values::relation::Relation;
use walrelay_values::{self as values, OutputSettings, json_string};
use walrelay_wire::{PgResult, Timestamp};

use super::Request;
use super::out::Out;
use super::plugin::{Message, Outcome, Plugin, RowChange, Transaction, Truncate, TwoPhase};
use crate::storage::changelog::{Action, Use};
use options::Options;
use table::Table;

pub struct Wal2Json {
    options: Options,
    settings: OutputSettings,
    /// For commit times.
    times: OutputSettings,
}

impl Wal2Json {
    fn put_time(&self, time: Timestamp, out: &mut Vec<u8>) {
        out.push(b'"');
        values::timestamptz(time.0, &self.times, out);
        out.push(b'"');
    }
}

/// A message's content, which wal2json takes to end at its first zero byte.
fn put_content(content: &[u8], out: &mut Vec<u8>) {
    json_string(
        &content[..memchr::memchr(0, content).unwrap_or(content.len())],
        out,
    );
}

impl Plugin for Wal2Json {
    /// `None` if the options leave it out.
    type Table = Option<Table>;

    fn start(request: &Request) -> PgResult<Wal2Json> {
        Ok(Wal2Json {
            options: Options::parse(&request.options)?,
            settings: request.settings.clone(),
            // Commit times are in ISO format, whatever the reader's DateStyle.
            times: request.settings.clone().with_iso_dates(),
        })
    }

    fn is_binary(&self) -> bool {
        false
    }

    fn two_phase(&self) -> TwoPhase {
        TwoPhase::Never
    }

    fn skips_origin(&self, origin: u16) -> bool {
        origin != 0 && self.options.filter_origins.contains(&origin.into())
    }

    fn table(&self, relation: Relation) -> PgResult<Option<Table>> {
        Ok(self
            .options
            .selects(&relation)
            .then(|| Table::new(self, relation)))
    }

    fn ignores(&self, table: &Option<Table>) -> bool {
        table.is_none()
    }

    fn check(&self, table: &Option<Table>, used: Use) -> PgResult<()> {
        match table {
            Some(table) if used.action == Action::Unknown => table.check(used),
            Some(table) if self.options.actions.contains(&used.action) => table.check(used),
            _ => Ok(()),
        }
    }

    fn doubtful<'t>(&self, table: &'t Option<Table>) -> &'t [usize] {
        table.as_ref().map_or(&[], |table| &table.doubtful)
    }

    fn begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        match self.options.format {
            1 => documents::begin(self, transaction, out),
            _ => objects::boundary(self, b'B', transaction, out),
        }
    }

    fn row(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Option<Table>,
        row: &RowChange<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        let wanted = self.options.actions.contains(&row.action);
        match table.as_ref().filter(|_| wanted) {
            None => Ok(()),
            Some(table) if !table.can_identify(row.action) => {
                out.warn(table.unidentified(row.action));
                Ok(())
            }
            Some(table) if self.options.format == 1 => {
                documents::row(self, transaction, table, row, out)
            }
            Some(table) => objects::row(self, transaction, table, row, out),
        }
    }

    fn truncate(
        &self,
        transaction: &mut Transaction<'_>,
        truncate: &Truncate<'_, Option<Table>>,
        out: &mut Out,
    ) -> PgResult<()> {
        if self.options.format == 1 || !self.options.actions.contains(&Action::Truncate) {
            return Ok(());
        }
        let mut tables = truncate.tables.iter().filter_map(|table| table.as_ref());
        tables.try_for_each(|table| objects::truncate(self, transaction, table, out))
    }

    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        match self.options.format {
            _ if !self.options.selects_prefix(message.prefix) => Ok(()),
            1 => documents::message(self, transaction, message, out),
            _ => objects::message(self, transaction.as_deref(), message, out),
        }
    }

    fn end(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        match self.options.format {
            1 => documents::end(self, out),
            _ => objects::boundary(self, b'C', transaction, out),
        }
    }

    /// It sends nothing at a prepare, so there is no outcome to follow.
    fn outcome(&self, _: &Outcome<'_>, _: &mut Out) -> PgResult<()> {
        Ok(())
    }
}
