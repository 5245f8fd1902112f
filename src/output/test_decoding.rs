//! The text that PostgreSQL's `test_decoding` prints.

use walrelay_values::relation::Relation;
use walrelay_values::{self as values, OutputSettings, Put, quote_identifier, quote_tail};
use walrelay_wal::heap::Tuple;
use walrelay_wire::{Oid, PgError, PgResult, PgVersion, SqlState, Timestamp, Xid};

use super::Request;
use super::out::Out;
use super::plugin::{
    Message, Outcome, Plugin, RowChange, StreamEvent, Transaction, Truncate, TwoPhase, Value,
    check_use, doubtful_columns, flag, in_column, is_number, unknown_option,
};
use crate::storage::changelog::{Action, Use};

pub struct TestDecoding {
    version: PgVersion,
    settings: OutputSettings,
    /// For commit times, with `include-timestamp`.
    times: Option<OutputSettings>,
    include_xids: bool,
    skip_empty: bool,
    /// Whether a transaction with only messages is not empty. Before version 17 it is, but all of a
    /// primary's transactions are such.
    messages_count: bool,
    only_local: bool,
    binary: bool,
    streams: bool,
}

pub struct Table {
    relation: Relation,
    name: Vec<u8>,
    /// For each column, ` name[type]:` and how its values are written.
    columns: Vec<(Vec<u8>, Literal)>,
    doubtful: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Literal {
    Number,
    Bits,
    Boolean,
    Quoted,
}

impl Literal {
    fn of(ty: Oid) -> Literal {
        match ty.0 {
            _ if is_number(ty) => Literal::Number,
            1560 | 1562 => Literal::Bits,
            16 => Literal::Boolean,
            _ => Literal::Quoted,
        }
    }
}

/// Appends a string as `quote_literal` does.
fn quote_literal(text: &[u8], out: &mut Vec<u8>) {
    if text.contains(&b'\\') {
        out.push(b'E');
    }
    let start = out.len();
    out.put(text);
    quote_tail(out, start, b'\'', |byte| {
        matches!(byte, b'\'' | b'\\').then_some(byte)
    });
}

impl TestDecoding {
    fn put_begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) {
        transaction.progress.begun = true;
        let line = out.message();
        if transaction.is_streamed {
            line.put(b"opening a streamed block for transaction");
            self.put_xid(b" TXN ", transaction.xid, line);
        } else {
            line.put(b"BEGIN");
            self.put_xid(b" ", transaction.xid, line);
        }
    }

    /// Sends the BEGIN that `skip-empty-xacts` has put off.
    #[inline]
    fn before_change(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        transaction.progress.has_changes = true;
        if self.skip_empty && !transaction.progress.begun {
            self.put_begin(transaction, out);
            out.send_leading()?;
        }
        Ok(())
    }

    /// A streamed change is only mentioned, since it may yet be rolled back.
    fn send_streamed(&self, what: &str, xid: Xid, out: &mut Out) -> PgResult<()> {
        let line = out.message();
        line.put(what);
        match self.include_xids {
            true => self.put_xid(b" for TXN ", xid, line),
            false => line.put(b" for transaction"),
        }
        out.send()
    }

    fn put_xid(&self, label: &[u8], xid: Xid, line: &mut Vec<u8>) {
        if self.include_xids {
            line.put(label);
            line.put_decimal(xid.0);
        }
    }

    /// `label` comes before the identifier of a transaction that has no `gid`.
    fn send_end(
        &self,
        (word, label): (&str, &str),
        gid: Option<&[u8]>,
        xid: Xid,
        time: Timestamp,
        out: &mut Out,
    ) -> PgResult<()> {
        let line = out.message();
        line.put(word.as_bytes());
        match gid {
            Some(gid) => {
                quote_literal(gid, line);
                self.put_xid(b", txid ", xid, line);
            }
            None => self.put_xid(label.as_bytes(), xid, line),
        }
        if let Some(settings) = &self.times {
            line.put(b" (at ");
            values::timestamptz(time.0, settings, line);
            line.push(b')');
        }
        out.send()
    }

    /// An old row leaves out its nulls, which are mostly the columns outside its key.
    fn put_tuple<'a>(
        &self,
        table: &'a Table,
        row: &RowChange<'a>,
        tuple: Option<Tuple<'a>>,
        with_nulls: bool,
        line: &mut Vec<u8>,
    ) -> PgResult<()> {
        let Some(tuple) = tuple else {
            line.put(b" (no-tuple-data)");
            return Ok(());
        };
        let columns = table.relation.columns.iter().zip(&table.columns);
        for ((column, (label, literal)), datum) in columns.zip(table.relation.values(tuple)) {
            let (datum, Some(ty)) = (datum?, &column.ty) else {
                continue;
            };
            let value = row.value(datum)?;
            if with_nulls || !matches!(value, Value::Null) {
                line.put(label);
            }
            let start = line.len();
            match (value, literal) {
                (Value::Null, _) if with_nulls => line.put(b"null"),
                (Value::Null, _) => {}
                (Value::Unchanged, _) => line.put(b"unchanged-toast-datum"),
                (Value::Stored(stored), Literal::Boolean) if *stored == [0] => line.put(b"false"),
                (Value::Stored(_), Literal::Boolean) => line.put(b"true"),
                (Value::Stored(stored), _) => {
                    values::text(ty, &stored, &self.settings, line)
                        .map_err(|cause| in_column(&table.relation, column, cause))?;
                    if !matches!(literal, Literal::Number) {
                        quote_tail(line, start, b'\'', |byte| (byte == b'\'').then_some(byte));
                    }
                    if matches!(literal, Literal::Bits) {
                        line.insert(start, b'B');
                    }
                }
            }
        }
        Ok(())
    }
}

impl Plugin for TestDecoding {
    type Table = Table;

    fn start(request: &Request) -> PgResult<TestDecoding> {
        let mut plugin = TestDecoding {
            version: request.version,
            settings: request.settings.clone(),
            times: None,
            include_xids: true,
            skip_empty: false,
            messages_count: request.version >= PgVersion::V17 || !request.is_relayed,
            only_local: false,
            binary: false,
            streams: false,
        };
        // Commit times are in ISO format, whatever the reader's DateStyle.
        let iso = request.settings.clone().with_iso_dates();
        for (name, value) in &request.options {
            let on = || flag(name, value.as_deref());
            match name.as_str() {
                "include-xids" => plugin.include_xids = on()?,
                "include-timestamp" => plugin.times = on()?.then(|| iso.clone()),
                "skip-empty-xacts" => plugin.skip_empty = on()?,
                "only-local" => plugin.only_local = on()?,
                // These three mean nothing without a value.
                "force-binary" => plugin.binary |= on()? && value.is_some(),
                "stream-changes" => plugin.streams = on()? && value.is_some(),
                "include-rewrites" if on()? && value.is_some() => {
                    let message = "option \"include-rewrites\" is not supported";
                    return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
                }
                "include-rewrites" => {}
                _ => return Err(unknown_option(name, value.as_deref())),
            }
        }
        Ok(plugin)
    }

    fn streams(&self) -> bool {
        self.streams
    }

    fn stream(
        &self,
        transaction: &mut Transaction<'_>,
        event: StreamEvent,
        out: &mut Out,
    ) -> PgResult<()> {
        let (text, xid) = match event {
            StreamEvent::Start { .. } => {
                transaction.progress.begun = false;
                return self.begin(transaction, out);
            }
            StreamEvent::Stop if transaction.progress.begun => {
                ("closing a streamed block for transaction", transaction.xid)
            }
            StreamEvent::Abort(xid, _) if transaction.progress.has_changes || !self.skip_empty => {
                ("aborting streamed (sub)transaction", xid)
            }
            StreamEvent::Stop | StreamEvent::Abort(..) => return Ok(()),
        };
        let line = out.message();
        line.put(text);
        self.put_xid(b" TXN ", xid, line);
        out.send()
    }

    fn is_binary(&self) -> bool {
        self.binary
    }

    fn two_phase(&self) -> TwoPhase {
        TwoPhase::AsSlot
    }

    fn defers(&self, gid: &[u8]) -> bool {
        memchr::memmem::find(gid, b"_nodecode").is_some()
    }

    fn skips_origin(&self, origin: u16) -> bool {
        self.only_local && origin != 0
    }

    fn table(&self, relation: Relation) -> PgResult<Table> {
        let mut name = Vec::new();
        quote_identifier(&relation.namespace, self.version, &mut name);
        name.push(b'.');
        quote_identifier(&relation.name, self.version, &mut name);
        let columns = relation.columns.iter().map(|column| {
            let Some(ty) = &column.ty else {
                return (Vec::new(), Literal::Quoted);
            };
            let mut label = vec![b' '];
            quote_identifier(&column.name, self.version, &mut label);
            label.push(b'[');
            values::type_name(ty, None, &self.settings, &mut label);
            label.put(b"]:");
            (label, Literal::of(ty.oid))
        });
        Ok(Table {
            name,
            columns: columns.collect(),
            doubtful: doubtful_columns(&relation, |_| Some(values::Format::Text), &self.settings),
            relation,
        })
    }

    fn check(&self, table: &Table, used: Use) -> PgResult<()> {
        check_use(&table.relation, used, |_| true)
    }

    fn doubtful<'t>(&self, table: &'t Table) -> &'t [usize] {
        &table.doubtful
    }

    fn begin(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        if !self.skip_empty {
            self.put_begin(transaction, out);
        }
        out.send()
    }

    fn row(
        &self,
        transaction: &mut Transaction<'_>,
        table: &Table,
        row: &RowChange<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        self.before_change(transaction, out)?;
        if transaction.is_streamed {
            return self.send_streamed("streaming change", transaction.xid, out);
        }
        let line = out.message();
        line.put(b"table ");
        line.put(&table.name);
        if row.action == Action::Delete {
            line.put(b": DELETE:");
            self.put_tuple(table, row, row.old, false, line)?;
            return out.send();
        }
        line.put(if row.action == Action::Insert {
            b": INSERT:"
        } else {
            b": UPDATE:"
        });
        if row.old.is_some() {
            line.put(b" old-key:");
            self.put_tuple(table, row, row.old, false, line)?;
            line.put(b" new-tuple:");
        }
        self.put_tuple(table, row, row.new, true, line)?;
        out.send()
    }

    fn truncate(
        &self,
        transaction: &mut Transaction<'_>,
        truncate: &Truncate<'_, Table>,
        out: &mut Out,
    ) -> PgResult<()> {
        self.before_change(transaction, out)?;
        if transaction.is_streamed {
            return self.send_streamed("streaming truncate", transaction.xid, out);
        }
        let names: Vec<_> = truncate
            .tables
            .iter()
            .map(|table| &table.name[..])
            .collect();
        let line = out.message();
        line.put(b"table ");
        line.put(names.join(&b", "[..]));
        line.put(b": TRUNCATE:");
        line.put(match (truncate.restart_identity, truncate.cascade) {
            (true, true) => &b" restart_seqs cascade"[..],
            (true, false) => b" restart_seqs",
            (false, true) => b" cascade",
            (false, false) => b" (no-flags)",
        });
        out.send()
    }

    fn message(
        &self,
        transaction: Option<&mut Transaction<'_>>,
        message: &Message<'_>,
        out: &mut Out,
    ) -> PgResult<()> {
        let transactional = if transaction.is_some() { b'1' } else { b'0' };
        let is_streamed = transaction.as_ref().is_some_and(|open| open.is_streamed);
        if let Some(transaction) = transaction.filter(|_| self.messages_count) {
            self.before_change(transaction, out)?;
        }
        let line = out.message();
        line.put(if is_streamed { "streaming " } else { "" });
        line.put(b"message: transactional: ");
        line.push(transactional);
        line.put(b" prefix: ");
        line.put(message.prefix);
        line.put(b", sz: ");
        line.put_decimal(message.content.len());
        if !is_streamed {
            line.put(b" content:");
            line.put(message.content);
        }
        out.send()
    }

    fn end(&self, transaction: &mut Transaction<'_>, out: &mut Out) -> PgResult<()> {
        let Transaction {
            xid,
            at,
            gid,
            progress,
            is_streamed,
        } = *transaction;
        if self.skip_empty && !progress.has_changes {
            return Ok(());
        }
        let words = match (is_streamed, gid) {
            (false, None) => ("COMMIT", " "),
            (false, Some(_)) => ("PREPARE TRANSACTION ", ""),
            (true, None) => ("committing streamed transaction", " TXN "),
            (true, Some(_)) if self.include_xids => ("preparing streamed transaction TXN ", ""),
            (true, Some(_)) => ("preparing streamed transaction ", ""),
        };
        self.send_end(words, gid, xid, at.time, out)
    }

    fn outcome(&self, outcome: &Outcome<'_>, out: &mut Out) -> PgResult<()> {
        let word = if outcome.committed {
            "COMMIT PREPARED "
        } else {
            "ROLLBACK PREPARED "
        };
        self.send_end(
            (word, ""),
            Some(&outcome.prepared.gid),
            outcome.xid,
            outcome.at.time,
            out,
        )
    }
}
