//! The stored form of each table's latest definition.
//!
//! A `reg*` type lists every object of its kind, so any DDL gives a table with such a column a new
//! and large definition. Its changes therefore get definitions with only the objects that they
//! name, until those have cost as much as the whole one, which then serves the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use walrelay_values::Name;
use walrelay_values::relation::{Missing, Relation};
use walrelay_wal::heap::Tuple;
use walrelay_wire::{Oid, PgResult};

use crate::storage::changelog::{Definition, Toasted};

/// About what one listed object adds to a stored definition.
const OBJECT_BYTES: usize = 30;

#[derive(Default)]
pub struct Definitions {
    tables: HashMap<Oid, Forms>,
    publications: Option<(Arc<[Name]>, Arc<Definition>)>,
}

/// What has been stored for one definition of a table.
pub struct Forms {
    relation: Arc<Relation>,
    whole: Option<Arc<Definition>>,
    narrowed: HashMap<BTreeSet<Oid>, Arc<Definition>>,
    /// How many more bytes of narrowed definitions are cheaper than the whole one.
    allowance: usize,
    /// A tuple with fewer fields needs a default that is not known.
    needed_fields: usize,
}

impl Definitions {
    #[inline]
    pub fn of(&mut self, relation: &Arc<Relation>) -> &mut Forms {
        let entry = self.tables.entry(relation.oid);
        let forms = entry.or_insert_with(|| Forms::new(relation));
        if !Arc::ptr_eq(&forms.relation, relation) {
            *forms = Forms::new(relation);
        }
        forms
    }

    /// The stored form of a list of all publications.
    #[inline]
    pub fn of_publications(&mut self, names: Arc<[Name]>) -> &Arc<Definition> {
        (self.publications).take_if(|(known, _)| !Arc::ptr_eq(known, &names));
        let store = || (names.clone(), Arc::new(Definition::of_publications(&names)));
        &self.publications.get_or_insert_with(store).1
    }

    /// Forgets the definitions that the catalog has let go of.
    pub fn prune(&mut self) {
        self.tables
            .retain(|_, forms| Arc::strong_count(&forms.relation) > 1);
    }
}

impl Forms {
    fn new(relation: &Arc<Relation>) -> Forms {
        let tables = std::iter::once(relation).chain(&relation.ancestors);
        let types = tables
            .flat_map(|table| &table.columns)
            .flat_map(|column| &column.ty);
        let mut columns = relation.columns.iter();
        let unknown = columns.rposition(|column| column.missing == Missing::Unknown);
        Forms {
            relation: relation.clone(),
            whole: None,
            narrowed: HashMap::default(),
            allowance: OBJECT_BYTES * types.map(|ty| ty.listed_objects()).sum::<usize>(),
            needed_fields: unknown.map_or(0, |index| index + 1),
        }
    }

    /// For [`crate::storage::changelog::Use::short`].
    #[inline]
    pub fn short(&self, tuples: [Option<Tuple<'_>>; 2]) -> Option<u16> {
        let fields = tuples.into_iter().flatten().map(Tuple::field_count).min()?;
        (fields < self.needed_fields).then_some(fields as u16)
    }

    /// A definition that is enough for a change with these tuples.
    #[inline]
    pub fn covering(
        &mut self,
        tuples: [Option<Tuple<'_>>; 2],
        toasted: Toasted<'_>,
    ) -> &Arc<Definition> {
        // A value that cannot be read is for the slots that are sent it to report.
        if self.allowance > 0
            && let Ok(oids) = named(&self.relation, tuples, toasted)
        {
            if !self.narrowed.contains_key(&oids) {
                let definition = Arc::new(Definition::of(&narrow(&self.relation, &oids)));
                self.allowance = self.allowance.saturating_sub(definition.content.len());
                self.narrowed.insert(oids.clone(), definition);
            }
            return &self.narrowed[&oids];
        }
        self.whole
            .get_or_insert_with(|| Arc::new(Definition::of(&self.relation)))
    }
}

/// The objects that the values of these tuples name.
fn named(
    relation: &Relation,
    tuples: [Option<Tuple<'_>>; 2],
    toasted: Toasted<'_>,
) -> PgResult<BTreeSet<Oid>> {
    let mut oids = BTreeSet::new();
    for tuple in tuples.into_iter().flatten() {
        for (column, datum) in relation.columns.iter().zip(relation.values(tuple)) {
            if let Some(ty) = column.ty.as_ref().filter(|ty| ty.listed_objects() > 0)
                && let Some(stored) = toasted.resolve(datum?).payload()?
            {
                ty.named_by(&stored, &mut oids)?;
            }
        }
    }
    Ok(oids)
}

fn narrow(relation: &Relation, oids: &BTreeSet<Oid>) -> Relation {
    let mut relation = relation.clone();
    for ty in relation
        .columns
        .iter_mut()
        .flat_map(|column| &mut column.ty)
    {
        *ty = ty.narrowed(oids);
    }
    for ancestor in &mut relation.ancestors {
        *ancestor = Arc::new(narrow(ancestor, oids));
    }
    relation
}
