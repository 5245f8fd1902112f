//! What a reader's publications send of one table, worked out once for each of its definitions.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use walrelay_values::relation::{
    Actions, Column, Generated, Missing, Published, Relation, ReplicaIdentity,
};
use walrelay_values::{self as values, Format, Put, SendFunction, Type};
use walrelay_wal::heap::{Datum, Tuple};
use walrelay_wire::{Oid, PgError, PgResult};

use super::PgOutput;
use super::filters::{Filters, publishes};
use crate::output::announce::{Announcement, Description};
use crate::output::plugin::{RowChange, Value, check_use, doubtful_columns, in_column};
use crate::storage::changelog::{Action, Use};

/// Every server knows the types below this, so no Type message describes them.
const FIRST_DESCRIBED_TYPE: Oid = Oid(10_000);

/// A table that at least one of the publications covers.
pub struct Table {
    /// The table that holds the rows.
    relation: Relation,
    /// The table that they are sent as: that one or an ancestor.
    pub target: Oid,
    /// Marks an old row as whole, or as only its key.
    pub old_tag: u8,
    actions: Actions,
    /// For each of the target's columns, its type and form if it is sent.
    sent: Vec<Option<(Arc<Type>, Format)>>,
    sent_count: u16,
    /// For each of the target's columns, its place in `relation`. `None` for a table's own rows.
    sources: Option<Vec<Option<usize>>>,
    pub filters: Filters,
    /// Why its updates and its deletes cannot be sent. See [`check_identity`].
    misfits: [PgResult<()>; 2],
    pub announcement: Arc<Announcement>,
    pub doubtful: Vec<usize>,
}

impl Table {
    pub fn new(plugin: &PgOutput, relation: Relation) -> PgResult<Option<Table>> {
        let Some(published) = relation.publish(&plugin.publications)? else {
            return Ok(None);
        };
        let target = published.target;
        let sent = || {
            published
                .columns
                .iter()
                .map(|&index| &target.columns[index])
        };
        let own = relation.columns.iter().enumerate();
        let live = own.filter(|(_, column)| column.ty.is_some());
        let places = HashMap::from_iter(live.map(|(index, column)| (column.name.clone(), index)));
        let source = |wanted: &Column| places.get(&wanted.name).copied();
        // A type that has no binary form is sent as text even to a reader of binary.
        let format = |column: &Column| match &column.ty {
            Some(ty) if ty.send == SendFunction::Absent => Format::Text,
            _ => plugin.format,
        };
        let names = HashSet::from_iter(sent().map(|column| &column.name));
        let sent_as = |column: &Column| names.contains(&column.name).then(|| format(column));
        let doubtful = doubtful_columns(&relation, sent_as, &plugin.settings);
        let mut types = vec![None; target.columns.len()];
        for (&index, column) in published.columns.iter().zip(sent()) {
            types[index] = column.ty.clone().map(|ty| (ty, format(column)));
        }
        let filters = Filters::new(&published, &plugin.settings);
        let misfits = [Action::Update, Action::Delete]
            .map(|action| check_identity(&relation, &published, &filters, action));
        let is_own = target.oid == relation.oid;
        let mut descriptions = vec![describe(plugin, target, sent().collect())?];
        if !is_own {
            descriptions.push(describe(
                plugin,
                &relation,
                partition_columns(&relation, &published),
            )?);
        }
        Ok(Some(Table {
            target: target.oid,
            old_tag: if target.identity == ReplicaIdentity::Full {
                b'O'
            } else {
                b'K'
            },
            actions: published.actions,
            sent: types,
            sent_count: published.columns.len() as u16,
            sources: (!is_own).then(|| target.columns.iter().map(source).collect()),
            filters,
            misfits,
            announcement: Arc::new(Announcement {
                table: relation.oid,
                descriptions,
            }),
            doubtful,
            relation,
        }))
    }

    #[inline]
    pub fn publishes(&self, action: Action) -> bool {
        publishes(self.actions, action)
    }

    /// Whether its changes are sent as an ancestor's.
    pub fn is_redirected(&self) -> bool {
        self.sources.is_some()
    }

    pub fn check(&self, used @ Use { action, .. }: Use) -> PgResult<()> {
        if action == Action::Truncate || !self.publishes(action) {
            return Ok(());
        }
        self.filters.of(action)?;
        match action {
            Action::Update => self.misfits[0].clone()?,
            Action::Delete => self.misfits[1].clone()?,
            _ => {}
        }
        check_use(&self.relation, used, |index| !self.can_do_without(index))
    }

    /// A tuple's fields in the order of the target's columns, with the TOAST values that the change
    /// logged in place of their pointers.
    pub fn fields<'a>(&'a self, row: &RowChange<'a>, tuple: Tuple<'a>) -> PgResult<Vec<Datum<'a>>> {
        let own = self
            .own_fields(tuple)
            .map(|datum| Ok(row.toasted.resolve(datum?)));
        let own: Vec<_> = own.collect::<PgResult<_>>()?;
        Ok(match &self.sources {
            Some(sources) => sources
                .iter()
                .map(|at| at.map_or(Datum::Null, |at| own[at]))
                .collect(),
            None => own,
        })
    }

    /// A tuple's fields as they lie. A default that is not known matters only in a column that is
    /// sent or filtered on.
    #[inline]
    pub fn own_fields<'a>(&'a self, tuple: Tuple<'a>) -> impl Iterator<Item = PgResult<Datum<'a>>> {
        let fields = self.relation.values(tuple).enumerate();
        fields.map(move |(index, datum)| match datum {
            Err(_) if index >= tuple.field_count() && self.can_do_without(index) => Ok(Datum::Null),
            datum => datum,
        })
    }

    #[cold]
    fn can_do_without(&self, index: usize) -> bool {
        let place = match &self.sources {
            Some(sources) => sources.iter().position(|&source| source == Some(index)),
            None => Some(index),
        };
        let is_needed = |place: usize| self.sent[place].is_some() || self.filters.reads(place);
        self.relation.columns[index].missing == Missing::Unknown && !place.is_some_and(is_needed)
    }

    /// `place` is among the target's columns.
    #[cold]
    fn in_column(&self, place: usize, cause: PgError) -> PgError {
        let mut ancestors = self.relation.ancestors.iter();
        let target = ancestors.find(|ancestor| ancestor.oid == self.target);
        let target = target.map_or(&self.relation, Arc::as_ref);
        in_column(target, &target.columns[place], cause)
    }

    /// Appends fields, which are in the order of the target's columns, as TupleData.
    #[inline]
    pub fn put_fields<'a>(
        &self,
        plugin: &PgOutput,
        row: &RowChange<'a>,
        fields: impl Iterator<Item = PgResult<Datum<'a>>>,
        out: &mut Vec<u8>,
    ) -> PgResult<()> {
        let settings = &plugin.settings;
        out.put(self.sent_count.to_be_bytes());
        for (place, (sent, datum)) in self.sent.iter().zip(fields).enumerate() {
            let (datum, Some((ty, format))) = (datum?, sent) else {
                continue;
            };
            // Wide tables are mostly NULL, and this spares them the search for TOAST values.
            if matches!(datum, Datum::Null) {
                out.push(b'n');
                continue;
            }
            let explain = |cause| self.in_column(place, cause);
            match (row.value(datum)?, format) {
                (Value::Null, _) => out.push(b'n'),
                (Value::Unchanged, _) => out.push(b'u'),
                (Value::Stored(stored), Format::Binary) => {
                    out.push(b'b');
                    out.put_counted(|out| values::binary(ty, &stored, settings, out))
                        .map_err(explain)?;
                }
                (Value::Stored(stored), Format::Text) => {
                    out.push(b't');
                    out.put_counted(|out| {
                        let start = out.len();
                        values::text(ty, &stored, settings, out).map_err(explain)?;
                        settings.to_client(out, start)
                    })?;
                }
            }
        }
        Ok(())
    }
}

/// PostgreSQL refuses an update or a delete that would log too little of the old row for a
/// publication. One that is backdated was not there to be asked, and would lose such a change.
fn check_identity(
    relation: &Relation,
    published: &Published<'_>,
    filters: &Filters,
    action: Action,
) -> PgResult<()> {
    let mut terms = published.deciding.iter();
    let terms = terms.find(|terms| terms.backdated && publishes(terms.actions, action));
    let Some(terms) = terms.filter(|_| relation.identity != ReplicaIdentity::Full) else {
        return Ok(());
    };
    let keys = relation.columns.iter().filter(|column| column.identity_key);
    let keys = HashSet::from_iter(keys.map(|column| &column.name));
    let columns = &published.target.columns;
    let is_key = |place: &usize| keys.contains(&columns[*place].name);
    let filters = filters.of(action)?;
    let mut read = (0..columns.len()).filter(|&at| filters.iter().any(|filter| filter.reads(at)));
    let fault = if action == Action::Delete && keys.is_empty() {
        "The table had no replica identity, so its deletes do not say which row went."
    } else if !read.all(|place| is_key(&place)) {
        "Its row filter reads a column that was not part of the table's replica identity."
    } else if published.columns.iter().copied().filter(is_key).count() < keys.len() {
        "Its column list lacks a column that was part of the table's replica identity."
    } else {
        return Ok(());
    };
    Err(terms.misfit(relation, fault))
}

/// PostgreSQL also describes the partition itself, though no change refers to it. It applies the
/// ancestor's column list by number, whatever the partition has in those places.
fn partition_columns<'a>(partition: &'a Relation, published: &Published<'_>) -> Vec<&'a Column> {
    let terms = published.deciding[0];
    let is_shown = |&(index, column): &(usize, &Column)| match (&terms.columns, column.generated) {
        (Some(_), _) => published.columns.contains(&index),
        (None, generated) => {
            generated == Generated::No || (generated == Generated::Stored && terms.generated)
        }
    };
    let live = partition
        .columns
        .iter()
        .enumerate()
        .filter(|(_, column)| column.ty.is_some());
    live.filter(is_shown).map(|(_, column)| column).collect()
}

/// A Type message for each column that needs one, and the Relation message.
fn describe(
    plugin: &PgOutput,
    relation: &Relation,
    columns: Vec<&Column>,
) -> PgResult<Arc<Description>> {
    let header = |tag: u8, oid: Oid, schema: &[u8], name: &[u8]| {
        let mut message = vec![tag];
        message.put(oid.0.to_be_bytes());
        plugin.put_string(
            if schema == b"pg_catalog" { b"" } else { schema },
            &mut message,
        )?;
        plugin.put_string(name, &mut message).map(|()| message)
    };
    let mut messages = Vec::new();
    let mut description = header(b'R', relation.oid, &relation.namespace, &relation.name)?;
    description.push(relation.identity.code());
    description.put((columns.len() as u16).to_be_bytes());
    for (column, ty) in columns
        .iter()
        .filter_map(|column| Some((column, column.ty.as_ref()?)))
    {
        if ty.oid >= FIRST_DESCRIBED_TYPE {
            let base = ty.base_type();
            messages.push(header(b'Y', ty.oid, &base.namespace, &base.name)?);
        }
        description
            .push((relation.identity == ReplicaIdentity::Full || column.identity_key).into());
        plugin.put_string(&column.name, &mut description)?;
        description.put(ty.oid.0.to_be_bytes());
        description.put(column.typmod.to_be_bytes());
    }
    messages.push(description);
    Ok(Arc::new(Description {
        table: relation.oid,
        messages,
    }))
}
