//! Format 2: a message with one object for each change, and for each begin and commit.

use std::io::Write;

use walrelay_values::{Put, json_string};
use walrelay_wire::{Lsn, PgResult};

use super::table::{Field, Table};
use super::{Wal2Json, put_content};
use crate::output::out::Out;
use crate::output::plugin::{Message, RowChange, Transaction, Value, origin_of};
use crate::storage::changelog::Action;

/// Opens an object with the members that all have.
fn open<'a>(
    plugin: &Wal2Json,
    action: u8,
    transaction: Option<&Transaction<'_>>,
    lsn: Lsn,
    out: &'a mut Out,
) -> &'a mut Vec<u8> {
    let (options, json) = (&plugin.options, out.message());
    json.put(r#"{"action":""#);
    json.put([action, b'"']);
    let mut member = |included, name, put: &dyn Fn(&Transaction<'_>, &mut Vec<u8>)| {
        if included {
            json.put(name);
            match transaction {
                Some(transaction) => put(transaction, json),
                None => json.put("null"),
            }
        }
    };
    member(options.xids, r#","xid":"#, &|t, json| {
        json.put_decimal(t.xid.0)
    });
    member(options.timestamp, r#","timestamp":"#, &|t, json| {
        plugin.put_time(t.at.time, json)
    });
    member(options.origin, r#","origin":"#, &|t, json| {
        json.put_decimal(origin_of(t.at))
    });
    put_lsn(plugin, "lsn", lsn, json);
    json
}

fn put_lsn(plugin: &Wal2Json, name: &str, lsn: Lsn, json: &mut Vec<u8>) {
    if plugin.options.lsn {
        write!(json, r#","{name}":"{lsn}""#).expect("a vector takes any write");
    }
}

fn open_change<'a>(
    plugin: &Wal2Json,
    action: u8,
    transaction: &Transaction<'_>,
    table: &Table,
    out: &'a mut Out,
) -> &'a mut Vec<u8> {
    let json = open(plugin, action, Some(transaction), out.at.lsn, out);
    if plugin.options.schemas {
        json.put(r#","schema":"#);
        json.put(&table.schema);
    }
    json.put(r#","table":"#);
    json.put(&table.name);
    json
}

fn close(out: &mut Out) -> PgResult<()> {
    out.message().push(b'}');
    out.send()
}

/// A begin or a commit.
pub fn boundary(
    plugin: &Wal2Json,
    action: u8,
    transaction: &Transaction<'_>,
    out: &mut Out,
) -> PgResult<()> {
    if !plugin.options.transaction {
        return Ok(());
    }
    let json = open(plugin, action, Some(transaction), transaction.at.start, out);
    put_lsn(plugin, "nextlsn", transaction.at.end, json);
    close(out)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Columns,
    Identity,
    PrimaryKey,
}

pub fn row(
    plugin: &Wal2Json,
    transaction: &Transaction<'_>,
    table: &Table,
    row: &RowChange<'_>,
    out: &mut Out,
) -> PgResult<()> {
    let action = match row.action {
        Action::Insert => b'I',
        Action::Update => b'U',
        _ => b'D',
    };
    let json = open_change(plugin, action, transaction, table, out);
    if let Some(new) = row.new {
        put_list(plugin, List::Columns, &table.values(row, new, false)?, json)?;
    }
    // An update that leaves the identity alone logs no old row.
    if let Some(identified) = row.old.or(row.new) {
        if row.action != Action::Insert {
            put_list(
                plugin,
                List::Identity,
                &table.values(row, identified, true)?,
                json,
            )?;
        }
        if plugin.options.pk {
            let key: Vec<_> = table
                .primary_key()
                .map(|field| (field, Value::Null))
                .collect();
            put_list(plugin, List::PrimaryKey, &key, json)?;
        }
    }
    close(out)
}

fn put_list(
    plugin: &Wal2Json,
    list: List,
    values: &[(&Field, Value<'_>)],
    json: &mut Vec<u8>,
) -> PgResult<()> {
    let options = &plugin.options;
    json.put(match list {
        List::Columns => r#","columns":["#,
        List::Identity => r#","identity":["#,
        List::PrimaryKey => r#","pk":["#,
    });
    for (index, (field, value)) in values.iter().enumerate() {
        json.put(if index == 0 {
            r#"{"name":"#
        } else {
            r#",{"name":"#
        });
        json.put(&field.name);
        if options.types {
            json.put(r#","type":"#);
            json.put(&field.type_name);
        }
        if options.type_oids {
            json.put(r#","typeoid":"#);
            json.put_decimal(field.type_oid.0.cast_signed());
        }
        if list != List::PrimaryKey {
            json.put(r#","value":"#);
            field.put_value(plugin, value, json)?;
        }
        if list == List::Columns && options.not_null {
            json.put(if field.optional {
                r#","optional":true"#
            } else {
                r#","optional":false"#
            });
        }
        if list == List::Columns && options.column_positions {
            json.put(r#","position":"#);
            json.put_decimal(field.position);
        }
        if list == List::Columns && options.default {
            json.put(r#","default":"#);
            json.put(&field.default);
        }
        json.push(b'}');
    }
    json.push(b']');
    Ok(())
}

pub fn truncate(
    plugin: &Wal2Json,
    transaction: &Transaction<'_>,
    table: &Table,
    out: &mut Out,
) -> PgResult<()> {
    open_change(plugin, b'T', transaction, table, out);
    close(out)
}

pub fn message(
    plugin: &Wal2Json,
    transaction: Option<&Transaction<'_>>,
    message: &Message<'_>,
    out: &mut Out,
) -> PgResult<()> {
    let json = open(plugin, b'M', transaction, message.lsn, out);
    json.put(r#","transactional":"#);
    json.put(if transaction.is_some() {
        "true"
    } else {
        "false"
    });
    json.put(r#","prefix":"#);
    json_string(message.prefix, json);
    json.put(r#","content":"#);
    put_content(message.content, json);
    close(out)
}
