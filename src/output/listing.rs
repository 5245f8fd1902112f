//! What `walrelay changes` prints: a line for each change, as text or as JSON.
//!
//! It is for finding out what happened, so it leaves out no change and stops at no value. One that
//! cannot be printed is marked as such.

use std::io::Write;

use walrelay_values::relation::{Generated, Relation};
use walrelay_values::{
    self as values, OutputSettings, Put, json_string, quote_identifier, quote_tail,
};
use walrelay_wal::heap::Tuple;
use walrelay_wire::{PgResult, PgVersion};

use super::Request;
use super::out::Out;
use super::plugin::{
    Message, Outcome, Plugin, RowChange, Transaction, Truncate, TwoPhase, Value, check_use, flag,
    is_number, unknown_option,
};
use super::selection::{Selection, qualified};
use crate::storage::changelog::{Action, Use};

pub struct Listing {
    json: bool,
    selection: Selection,
    version: PgVersion,
    settings: OutputSettings,
    /// For commit times.
    times: OutputSettings,
}

impl Listing {
    /// Appends what `put` makes of `text`, in the reader's encoding. Bytes that are no text in that
    /// are shown as `bytea` shows them.
    fn put_text(&self, text: &[u8], put: impl Fn(&[u8], &mut Vec<u8>), out: &mut Vec<u8>) {
        let start = out.len();
        put(text, out);
        let is_utf8 = self.settings.server_encoding() == values::Encoding::UTF8;
        let is_malformed = text.contains(&0) || (is_utf8 && str::from_utf8(text).is_err());
        if is_malformed || self.settings.to_client(out, start).is_err() {
            out.truncate(start);
            let mut hex = br"\x".to_vec();
            hex.put_hex(text);
            put(&hex, out);
        }
    }

    fn put_string(&self, text: &[u8], out: &mut Vec<u8>) {
        let literal = |text: &[u8], out: &mut Vec<u8>| {
            let start = out.len();
            out.put(text);
            quote_tail(out, start, b'\'', |byte| (byte == b'\'').then_some(byte));
        };
        match self.json {
            true => self.put_text(text, json_string, out),
            false => self.put_text(text, literal, out),
        }
    }

    /// Starts a line. A message outside any transaction has only its own position.
    fn open<'a>(
        &self,
        transaction: Option<&Transaction<'_>>,
        action: &str,
        out: &'a mut Out,
    ) -> &'a mut Vec<u8> {
        let lsn = transaction.map_or(out.at.lsn, |transaction| transaction.at.start);
        let known = transaction.map(|transaction| {
            let mut time = Vec::new();
            values::timestamptz(transaction.at.local_time().0, &self.times, &mut time);
            (
                String::from_utf8_lossy(&time).into_owned(),
                transaction.xid.0,
            )
        });
        let (line, word) = (out.message(), action.to_ascii_uppercase());
        let written = match (self.json, known) {
            (true, Some((time, xid))) => write!(
                line,
                r#"{{"time":"{time}","lsn":"{lsn}","xid":{xid},"action":"{action}""#
            ),
            (true, None) => write!(
                line,
                r#"{{"time":null,"lsn":"{lsn}","xid":null,"action":"{action}""#
            ),
            (false, Some((time, xid))) => write!(line, "{time:<29}  {lsn}  {xid}  {word}"),
            (false, None) => write!(line, "{:<29}  {lsn}  -  {word}", "-"),
        };
        written.expect("a vector takes any write");
        line
    }

    fn close(&self, out: &mut Out) -> PgResult<()> {
        out.message().put(if self.json { "}" } else { "" });
        out.send()
    }

    fn put_table(&self, table: &Relation, line: &mut Vec<u8>) {
        if self.json {
            line.put(r#","schema":"#);
            self.put_string(&table.namespace, line);
            line.put(r#","table":"#);
            self.put_string(&table.name, line);
        } else {
            line.push(b' ');
            let name = qualified(&table.namespace, &table.name);
            self.put_text(&name, |text, out| out.put(text), line);
        }
    }

    /// `label` is `new` or `old`. An old row has only the columns that were logged.
    fn put_row<'a>(
        &self,
        table: &'a Relation,
        row: &RowChange<'a>,
        (label, tuple): (&str, Tuple<'a>),
        line: &mut Vec<u8>,
    ) {
        let is_whole = label == "new" || !table.columns.iter().any(|column| column.identity_key);
        match (self.json, label) {
            (true, _) => line.put(format!(r#","{label}":{{"#)),
            (false, "old") if row.new.is_some() => line.put("  was"),
            (false, _) => {}
        }
        let (start, mut text) = (line.len(), Vec::new());
        for (column, datum) in table.columns.iter().zip(table.values(tuple)) {
            let Some(ty) = column
                .ty
                .as_ref()
                .filter(|_| is_whole || column.identity_key)
                // Its place in the tuple is null, whatever a query shows.
                .filter(|_| column.generated != Generated::Virtual)
            else {
                continue;
            };
            if self.json {
                line.put(if line.len() > start { "," } else { "" });
                self.put_string(&column.name, line);
                line.push(b':');
            } else {
                line.push(b' ');
                let identifier =
                    |name: &[u8], out: &mut Vec<u8>| quote_identifier(name, self.version, out);
                self.put_text(&column.name, identifier, line);
                line.push(b'=');
            }
            text.clear();
            let lacking = match datum.and_then(|datum| row.value(datum)) {
                Ok(Value::Null) => {
                    line.put("null");
                    continue;
                }
                Ok(Value::Stored(stored))
                    if values::text(ty, &stored, &self.settings, &mut text).is_ok() =>
                {
                    match is_number(ty.oid) && !self.json {
                        true => line.put(&text),
                        false => self.put_string(&text, line),
                    }
                    continue;
                }
                Ok(Value::Unchanged) => "unchanged",
                Ok(Value::Stored(_)) | Err(_) => "undecodable",
            };
            line.put(match self.json {
                true => format!(r#"{{"{lacking}":true}}"#),
                false => format!("({lacking})"),
            });
        }
        line.put(if self.json { "}" } else { "" });
    }
}

impl Plugin for Listing {
    /// `None` if it was not asked for.
    type Table = Option<Relation>;

    const SKIPS_EMPTY_TRANSACTIONS: bool = true;

    fn start(request: &Request) -> PgResult<Listing> {
        let mut json = false;
        for (name, value) in &request.options {
            json = match name.as_str() {
                "json" => flag(name, value.as_deref())?,
                _ => return Err(unknown_option(name, value.as_deref())),
            };
        }
        Ok(Listing {
            json,
            selection: request.selection.clone(),
            version: request.version,
            settings: request.settings.clone(),
            times: request.settings.clone().with_iso_dates(),
        })
    }

    fn ignores(&self, table: &Option<Relation>) -> bool {
        table.is_none()
    }

    fn is_binary(&self) -> bool {
        false
    }

    fn two_phase(&self) -> TwoPhase {
        TwoPhase::Never
    }

    fn skips_origin(&self, _: u16) -> bool {
        false
    }

    fn table(&self, relation: Relation) -> PgResult<Option<Relation>> {
        Ok(Some(relation).filter(|relation| self.selection.lists(relation)))
    }

    fn check(&self, table: &Option<Relation>, used: Use) -> PgResult<()> {
        (table.as_ref()).map_or(Ok(()), |table| check_use(table, used, |_| false))
    }

    fn doubtful<'t>(&self, _: &'t Option<Relation>) -> &'t [usize] {
        &[]
    }

    fn begin(&self, _: &mut Transaction<'_>, _: &mut Out) -> PgResult<()> {
        Ok(())
    }

    fn row(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Option<Relation>,
        row: &RowChange<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        let Some(table) = table else {
            return Ok(());
        };
        let action = match row.action {
            Action::Insert => "insert",
            Action::Update => "update",
            _ => "delete",
        };
        let line = self.open(Some(transaction), action, out);
        self.put_table(table, line);
        for (label, tuple) in [("new", row.new), ("old", row.old)] {
            if let Some(tuple) = tuple {
                self.put_row(table, row, (label, tuple), line);
            }
        }
        self.close(out)
    }

    fn truncate(
        &self,
        transaction: &mut Transaction<'_>,
        truncate: &Truncate<'_, Option<Relation>>,
        out: &mut Out,
    ) -> PgResult<()> {
        for table in truncate.tables.iter().copied().flatten() {
            self.put_table(table, self.open(Some(transaction), "truncate", out));
            self.close(out)?;
        }
        Ok(())
    }

    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        if !self.selection.listed.is_empty() {
            return Ok(());
        }
        let line = self.open(transaction.as_deref(), "message", out);
        line.put(if self.json {
            r#","prefix":"#
        } else {
            " prefix="
        });
        self.put_string(message.prefix, line);
        line.put(if self.json {
            r#","content":"#
        } else {
            " content="
        });
        self.put_string(message.content, line);
        self.close(out)
    }

    fn end(&self, _: &mut Transaction<'_>, _: &mut Out) -> PgResult<()> {
        Ok(())
    }

    /// It shows a prepared transaction at its commit, so there is no outcome to follow.
    fn outcome(&self, _: &Outcome<'_>, _: &mut Out) -> PgResult<()> {
        Ok(())
    }
}
