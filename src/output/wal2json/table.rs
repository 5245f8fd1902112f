//! What both formats print about a table and its values.

use std::sync::Arc;

use walrelay_values::relation::{Column, Relation, ReplicaIdentity};
use walrelay_values::{self as values, Format, Kind, Put, Type, json_string};
use walrelay_wal::heap::Tuple;
use walrelay_wire::{Oid, PgError, PgResult, Severity, SqlState};

use super::Wal2Json;
use super::options::Options;
use crate::output::plugin::{RowChange, Value, check_use, doubtful_columns, in_column, is_number};
use crate::storage::changelog::{Action, Use};

pub struct Table {
    relation: Arc<Relation>,
    /// As JSON strings, like the names of its fields.
    pub schema: Vec<u8>,
    pub name: Vec<u8>,
    /// One for each column, and `None` for a dropped one.
    fields: Vec<Option<Field>>,
    /// Whether its replica identity is an index.
    has_key: bool,
    pub doubtful: Vec<usize>,
    /// Whether the types of whole rows, and of the old rows of deletes, can be named. Whole
    /// rows also need their defaults.
    rows_named: PgResult<()>,
    keys_named: PgResult<()>,
    /// The warnings for an update and for a delete that are left out.
    unidentified: [Arc<PgError>; 2],
}

pub struct Field {
    relation: Arc<Relation>,
    ty: Arc<Type>,
    pub name: Vec<u8>,
    pub type_name: Vec<u8>,
    /// The type that is reported, which also decides how values are written.
    pub type_oid: Oid,
    pub position: usize,
    pub optional: bool,
    /// As JSON, if the reader wants it.
    pub default: Vec<u8>,
    primary_key: bool,
    identity_key: bool,
}

impl Table {
    pub fn new(plugin: &Wal2Json, relation: Relation) -> Table {
        let relation = Arc::new(relation);
        let check = |column| check_modifier(&plugin.options, &relation, column);
        let is_full = relation.identity == ReplicaIdentity::Full;
        let mut logged = relation
            .columns
            .iter()
            .filter(|column| is_full || column.identity_key);
        let (schema, name) = (&relation.namespace, &relation.name);
        let unidentified = ["UPDATE", "DELETE"].map(|verb| {
            let message = match plugin.options.format {
                1 => format!("table \"{name}\" without primary key or replica identity is nothing"),
                _ => format!("no tuple identifier for {verb} in table \"{schema}\".\"{name}\""),
            };
            Arc::new(PgError::new(SqlState::WARNING, message).with_severity(Severity::Warning))
        });
        let table = Table {
            unidentified,
            schema: json(&relation.namespace),
            name: json(&relation.name),
            fields: (1..=relation.columns.len())
                .map(|position| Field::new(plugin, &relation, position))
                .collect(),
            has_key: relation.columns.iter().any(|column| column.identity_key),
            doubtful: doubtful_columns(&relation, |_| Some(Format::Text), &plugin.settings),
            rows_named: (relation.columns.iter()).try_for_each(|column| {
                check(column).and(default(plugin, &relation, column).map(drop))
            }),
            keys_named: logged.try_for_each(check),
            relation,
        };
        if !table.can_identify(Action::Update) {
            let (schema, table) = (&table.relation.namespace, &table.relation.name);
            tracing::warn!(
                ?schema,
                ?table,
                "wal2json leaves out updates and deletes of a table without a replica identity"
            );
        }
        table
    }

    /// Whether a change of this kind says which row it is about.
    pub fn can_identify(&self, action: Action) -> bool {
        action == Action::Insert || self.has_key || self.relation.identity == ReplicaIdentity::Full
    }

    /// The warning for a change that it cannot identify.
    pub fn unidentified(&self, action: Action) -> &Arc<PgError> {
        &self.unidentified[usize::from(action == Action::Delete)]
    }

    pub fn check(&self, used @ Use { action, .. }: Use) -> PgResult<()> {
        check_use(&self.relation, used, |_| true)?;
        match action {
            Action::Delete => self.keys_named.clone(),
            Action::Insert | Action::Update if self.can_identify(action) => self.rows_named.clone(),
            _ => Ok(()),
        }
    }

    pub fn primary_key(&self) -> impl Iterator<Item = &Field> {
        self.fields
            .iter()
            .flatten()
            .filter(|field| field.primary_key)
    }

    pub fn is_identified_by_primary_key(&self) -> bool {
        self.has_key && self.relation.identity == ReplicaIdentity::Default
    }

    /// A tuple's values, but for TOAST values that the change left alone.
    pub fn values<'a>(
        &'a self,
        row: &RowChange<'a>,
        tuple: Tuple<'a>,
        only_identity: bool,
    ) -> PgResult<Vec<(&'a Field, Value<'a>)>> {
        let mut values = Vec::with_capacity(self.fields.len());
        let is_wanted = |field: &&Field| !(only_identity && self.has_key) || field.identity_key;
        for (field, datum) in self.fields.iter().zip(self.relation.values(tuple)) {
            if let (datum, Some(field)) = (datum?, field.as_ref().filter(is_wanted)) {
                match row.value(datum)? {
                    Value::Unchanged => {}
                    value => values.push((field, value)),
                }
            }
        }
        Ok(values)
    }
}

/// The type under which a column is reported, and its modifier.
fn shown_type<'a>(options: &Options, column: &'a Column) -> Option<(&'a Type, i32)> {
    let ty = column.ty.as_ref()?;
    Some(match &ty.kind {
        Kind::Domain { base, typmod } if options.domain_data_type && options.types => {
            (base, *typmod)
        }
        _ => (ty, column.typmod),
    })
}

/// Fails if the name of a column's type would have a modifier that walrelay cannot print.
fn check_modifier(options: &Options, relation: &Relation, column: &Column) -> PgResult<()> {
    let has_modifiers = options.types && (options.typmod || options.format != 1);
    match shown_type(options, column) {
        Some((ty, typmod)) if has_modifiers && !ty.knows_modifier(typmod) => {
            let (schema, name) = (&ty.namespace, &ty.name);
            let message = format!("walrelay cannot print the modifier of type {schema}.{name}");
            let cause = PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message);
            Err(in_column(relation, column, cause).with_hint("Read with include-types off."))
        }
        _ => Ok(()),
    }
}

fn default(plugin: &Wal2Json, relation: &Relation, column: &Column) -> PgResult<Vec<u8>> {
    if !plugin.options.default || column.ty.is_none() {
        return Ok(Vec::new());
    }
    let text = relation.default_text(column, &plugin.settings)?;
    Ok(text.map_or("null".into(), |text| json(&text)))
}

impl Field {
    fn new(plugin: &Wal2Json, relation: &Arc<Relation>, position: usize) -> Option<Field> {
        let column = &relation.columns[position - 1];
        let Options { format, typmod, .. } = plugin.options;
        let ty = column.ty.as_ref()?;
        let (shown, modifier) = shown_type(&plugin.options, column)?;
        let mut type_name = Vec::new();
        if typmod || format != 1 {
            values::type_name(shown, Some(modifier), &plugin.settings, &mut type_name);
        } else {
            type_name.put(&shown.name);
        }
        // The quotes of a name that is one quoted identifier serve as JSON's.
        let type_name = match type_name.as_slice() {
            [b'"', inner @ .., b'"'] if !inner.contains(&b'"') => json(inner),
            whole => json(whole),
        };
        Some(Field {
            relation: relation.clone(),
            ty: ty.clone(),
            name: json(&column.name),
            type_name,
            type_oid: if format == 1 { shown.oid } else { ty.oid },
            position,
            optional: !column.not_null,
            default: default(plugin, relation, column).unwrap_or_default(),
            primary_key: column.primary_key,
            identity_key: column.identity_key,
        })
    }

    pub fn put_value(
        &self,
        plugin: &Wal2Json,
        value: &Value<'_>,
        out: &mut Vec<u8>,
    ) -> PgResult<()> {
        let Value::Stored(stored) = value else {
            out.put("null");
            return Ok(());
        };
        let start = out.len();
        let put_text = |out: &mut Vec<u8>| {
            let column = || &self.relation.columns[self.position - 1];
            values::text(&self.ty, stored, &plugin.settings, out)
                .map_err(|cause| in_column(&self.relation, column(), cause))
        };
        match self.type_oid.0 {
            16 => out.put(if **stored == [0] { "false" } else { "true" }),
            17 => {
                out.push(b'"');
                out.put_hex(stored);
                out.push(b'"');
            }
            _ if is_number(self.type_oid) && !plugin.options.numbers_as_strings => {
                put_text(out)?;
                // JSON has no NaN or Infinity.
                if out.last().is_some_and(u8::is_ascii_alphabetic) {
                    out.truncate(start);
                    out.put("null");
                }
            }
            _ => {
                out.push(b'"');
                put_text(out)?;
                if out[start + 1..]
                    .iter()
                    .any(|&b| b < b' ' || b == b'"' || b == b'\\')
                {
                    json_string(&out.split_off(start)[1..], out);
                } else {
                    out.push(b'"');
                }
            }
        }
        Ok(())
    }
}

fn json(text: &[u8]) -> Vec<u8> {
    let mut string = Vec::new();
    json_string(text, &mut string);
    string
}
