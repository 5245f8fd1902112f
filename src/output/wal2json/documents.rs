//! Format 1: a document for each transaction, as one message or, with `write-in-chunks`, as one
//! for each change.

use walrelay_values::{Put, json_string};
use walrelay_wire::PgResult;

use super::table::{Field, Table};
use super::{Wal2Json, put_content};
use crate::output::out::Out;
use crate::output::plugin::{Message, RowChange, Transaction, Value, origin_of};
use crate::storage::changelog::Action;

/// Writes into the unfinished message.
struct Writer<'a> {
    plugin: &'a Wal2Json,
    json: &'a mut Vec<u8>,
    /// How many tabs a member gets.
    depth: usize,
}

impl<'a> Writer<'a> {
    fn new(plugin: &'a Wal2Json, depth: usize, out: &'a mut Out) -> Writer<'a> {
        Writer {
            plugin,
            json: out.message(),
            depth,
        }
    }

    /// Punctuation, whose white space is only for `pretty-print`.
    fn marks(&mut self, marks: &str) {
        let pretty = self.plugin.options.pretty;
        self.json.extend(
            marks
                .bytes()
                .filter(|mark| pretty || !mark.is_ascii_whitespace()),
        );
    }

    /// Starts a member, and returns where its value goes.
    fn member(&mut self, name: &str) -> &mut Vec<u8> {
        self.marks(&"\t\t\t\t"[..self.depth]);
        self.json.push(b'"');
        self.json.put(name);
        self.marks("\": ");
        self.json
    }

    /// A member that others follow.
    fn line(&mut self, name: &str, put: impl FnOnce(&mut Vec<u8>)) {
        put(self.member(name));
        self.marks(",\n");
    }

    /// A member that is an array, and `after` it.
    fn list<T>(
        &mut self,
        name: &str,
        items: impl Iterator<Item = T>,
        mut put: impl FnMut(T, &mut Vec<u8>),
        after: &str,
    ) {
        self.member(name).push(b'[');
        for (index, item) in items.enumerate() {
            self.marks(if index > 0 { ", " } else { "" });
            put(item, self.json);
        }
        self.json.push(b']');
        self.marks(after);
    }

    /// Starts an element of `change`. It is sent at once if `alone`.
    fn open_change(&mut self, kind: &str, first: bool, alone: bool) {
        self.marks(if alone { "\t\t" } else { "\n\t\t" });
        self.marks(if first { "{\n" } else { ",{\n" });
        self.line("kind", |json| json_string(kind.as_bytes(), json));
    }

    /// The new row as parallel lists, or with `is_old` the same within `oldkeys`.
    fn tuple(&mut self, values: &[(&Field, Value<'_>)], is_old: bool, after: &str) -> PgResult<()> {
        let plugin = self.plugin;
        let options = &plugin.options;
        let [names, types, oids, contents] = match is_old {
            true => ["keynames", "keytypes", "keytypeoids", "keyvalues"],
            false => [
                "columnnames",
                "columntypes",
                "columntypeoids",
                "columnvalues",
            ],
        };
        let fields = || values.iter().map(|(field, _)| *field);
        self.list(names, fields(), |field, json| json.put(&field.name), ",\n");
        if options.types {
            self.list(
                types,
                fields(),
                |field, json| json.put(&field.type_name),
                ",\n",
            );
        }
        if options.type_oids {
            self.list(
                oids,
                fields(),
                |field, json| json.put_decimal(field.type_oid.0),
                ",\n",
            );
        }
        if options.column_positions && !is_old {
            let put = |field: &Field, json: &mut Vec<u8>| json.put_decimal(field.position);
            self.list("columnpositions", fields(), put, ",\n");
        }
        if options.not_null && !is_old {
            let words = fields().map(|field| if field.optional { "true" } else { "false" });
            let words = words.filter(|_| options.types);
            self.list("columnoptionals", words, |word, json| json.put(word), ",\n");
        }
        if options.default && !is_old {
            let put = |field: &Field, json: &mut Vec<u8>| json.put(&field.default);
            self.list("columndefaults", fields(), put, ",\n");
        }
        let mut outcome = Ok(());
        let put = |(field, value): &(&Field, Value<'_>), json: &mut Vec<u8>| {
            if outcome.is_ok() {
                outcome = field.put_value(plugin, value, json);
            }
        };
        self.list(contents, values.iter(), put, after);
        outcome
    }

    /// A member that is an object, and `after` it.
    fn object<T>(&mut self, name: &str, fill: impl FnOnce(&mut Self) -> T, after: &str) -> T {
        self.member(name);
        self.marks("{\n");
        self.depth += 1;
        let filled = fill(self);
        self.depth -= 1;
        self.marks("\t\t\t}");
        self.marks(after);
        filled
    }
}

fn send_chunk(plugin: &Wal2Json, out: &mut Out) -> PgResult<()> {
    if plugin.options.in_chunks {
        out.send()
    } else {
        Ok(())
    }
}

fn is_first(transaction: &mut Transaction<'_>) -> bool {
    !std::mem::replace(&mut transaction.progress.has_changes, true)
}

pub fn begin(plugin: &Wal2Json, transaction: &Transaction<'_>, out: &mut Out) -> PgResult<()> {
    let (options, at) = (&plugin.options, transaction.at);
    let mut writer = Writer::new(plugin, 1, out);
    writer.marks("{\n");
    if options.xids {
        writer.line("xid", |json| json.put_decimal(transaction.xid.0));
    }
    if options.lsn {
        writer.line("nextlsn", |json| {
            json_string(at.end.to_string().as_bytes(), json)
        });
    }
    if options.timestamp {
        writer.line("timestamp", |json| plugin.put_time(at.time, json));
    }
    if options.origin {
        writer.line("origin", |json| json.put_decimal(origin_of(at)));
    }
    writer.member("change").push(b'[');
    send_chunk(plugin, out)
}

pub fn end(plugin: &Wal2Json, out: &mut Out) -> PgResult<()> {
    let marks = if plugin.options.in_chunks {
        "\t]\n}"
    } else {
        "\n\t]\n}"
    };
    Writer::new(plugin, 0, out).marks(marks);
    out.send()
}

pub fn row(
    plugin: &Wal2Json,
    transaction: &mut Transaction<'_>,
    table: &Table,
    row: &RowChange<'_>,
    out: &mut Out,
) -> PgResult<()> {
    let options = &plugin.options;
    // An update that leaves the identity alone logs no old row.
    let (kind, old) = match (row.action, row.old.or(row.new)) {
        (_, None) => return Ok(()),
        (Action::Insert, _) => ("insert", None),
        (Action::Update, old) => ("update", old),
        (_, old) => ("delete", old),
    };
    let with_key = options.pk && table.is_identified_by_primary_key();
    let separator = |more: bool| if more { ",\n" } else { "\n" };
    let mut writer = Writer::new(plugin, 3, out);
    writer.open_change(kind, is_first(transaction), options.in_chunks);
    if options.schemas {
        writer.line("schema", |json| json.put(&table.schema));
    }
    writer.line("table", |json| json.put(&table.name));
    if let Some(new) = row.new {
        let after = separator(with_key || old.is_some());
        writer.tuple(&table.values(row, new, false)?, false, after)?;
    }
    if with_key {
        let fill = |writer: &mut Writer<'_>| {
            let typed = table.primary_key().filter(|_| options.types);
            writer.list(
                "pknames",
                table.primary_key(),
                |field, json| json.put(&field.name),
                ",\n",
            );
            writer.list(
                "pktypes",
                typed,
                |field, json| json.put(&field.type_name),
                "\n",
            );
        };
        writer.object("pk", fill, separator(old.is_some()));
    }
    if let Some(old) = old {
        let mut values = table.values(row, old, true)?;
        values.retain(|(_, value)| !matches!(value, Value::Null));
        writer.object("oldkeys", |writer| writer.tuple(&values, true, "\n"), "\n")?;
    }
    writer.marks("\t\t}");
    send_chunk(plugin, out)
}

/// A message outside any transaction is a document of its own.
pub fn message(
    plugin: &Wal2Json,
    transaction: Option<&mut Transaction<'_>>,
    message: &Message<'_>,
    out: &mut Out,
) -> PgResult<()> {
    let transactional = transaction.is_some();
    let mut writer = Writer::new(plugin, 3, out);
    if !transactional {
        writer.marks("{\n\t\"change\": [\n");
    }
    let alone = plugin.options.in_chunks || !transactional;
    writer.open_change("message", transaction.is_none_or(is_first), alone);
    writer.line("transactional", |json| {
        json.put(if transactional { "true" } else { "false" })
    });
    writer.line("prefix", |json| json_string(message.prefix, json));
    put_content(message.content, writer.member("content"));
    writer.marks(if transactional {
        "\n\t\t}"
    } else {
        "\n\t\t}\n\t]\n}"
    });
    if alone { out.send() } else { Ok(()) }
}
