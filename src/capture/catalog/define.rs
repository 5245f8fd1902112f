//! Builds table definitions from catalog rows.

use std::sync::Arc;

use walrelay_values::expression::ColumnDefault;
use walrelay_values::relation::{
    Column, Generated, Missing, Relation, RelationKind, ReplicaIdentity,
};
use walrelay_wal::RelFile;
use walrelay_wal::heap::Datum;
use walrelay_wire::{Oid, PgError, PgResult, PgVersion, SqlState};

use super::objects::schema_name;
use super::resolver::Builder;
use super::rows::{self, Attribute, Class, Index, Inherits, Space};
use super::types::Allowance;
use super::view::View;

/// Lower OIDs are the catalogs themselves.
const FIRST_UNPINNED_OID: Oid = Oid(12000);
/// Deeper partition trees would have to be cyclic.
const MAX_ANCESTORS: usize = 1000;

/// What a change to a file or a relation means for decoding.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Table(Arc<Relation>),
    /// Chunks of values, for a row that follows.
    Toast,
    /// A catalog, or the copy that a rewrite fills.
    Ignored,
    /// No row of `pg_class` names it, which is right only for a mapped catalog.
    Unknown,
}

/// Whether a publication can carry this relation's changes.
pub fn is_publishable(class: &Class) -> bool {
    class.oid >= Oid::FIRST_USER && class.relpersistence == b'p' && b"rp".contains(&class.relkind)
}

/// Whether this is a logged table with another access method than PostgreSQL's own.
pub fn is_outside_heap(class: &Class) -> bool {
    const HEAP: Oid = Oid(2);
    let is_other = class.access_method.is_some_and(|method| method != HEAP);
    is_other && class.relpersistence == b'p' && b"rm".contains(&class.relkind)
}

/// The tables that this one is a partition of, parent first.
fn ancestors<'a>(view: View<'a>, class: &'a Class) -> Vec<&'a Class> {
    let parent = |child: &&Class| {
        let link = view.under::<Inherits>(child.oid).next()?;
        view.get(link.inhparent)
            .filter(|_| child.relispartition && !link.inhdetachpending)
    };
    std::iter::successors(Some(class), parent)
        .skip(1)
        .take(MAX_ANCESTORS)
        .collect()
}

impl Builder<'_> {
    /// The tablespace of `file` is as `pg_class` has it: zero for the database's default.
    pub fn target_in(&mut self, file: RelFile) -> PgResult<Target> {
        let mut classes = self.view.linked::<Class>(Space::ClassByFile, file.number.0);
        self.target(classes.find(|class| class.reltablespace == file.tablespace))
    }

    pub fn target(&mut self, class: Option<&Class>) -> PgResult<Target> {
        let Some(class) = class else {
            return Ok(Target::Unknown);
        };
        if class.oid < FIRST_UNPINNED_OID || class.relrewrite.0 != 0 || class.relpersistence != b'p'
        {
            return Ok(Target::Ignored);
        }
        match class.relkind {
            b't' => return Ok(Target::Toast),
            b'r' | b'p' | b'm' => {}
            _ => return Ok(Target::Ignored),
        }
        let relation = self.describe_published(class)?;
        let relation = match self.latest.tables.get(&class.oid) {
            Some(same) if **same == relation => same.clone(),
            _ => Arc::new(relation),
        };
        self.latest.tables.insert(class.oid, relation.clone());
        Ok(Target::Table(relation))
    }

    /// A table with its ancestors and publications.
    pub fn describe_published(&mut self, class: &Class) -> PgResult<Relation> {
        let allowance = &mut Allowance::default();
        let mut relation = self.describe(class, allowance)?;
        let ancestors = ancestors(self.view, class);
        for ancestor in &ancestors {
            relation.ancestors.push(self.ancestor(ancestor, allowance)?);
        }
        let attributes = self.view.under::<Attribute>(class.oid);
        for (column, attribute) in relation.columns.iter_mut().zip(attributes) {
            column.default = self.column_default(attribute, allowance);
        }
        relation.publications = self.covering(class, &ancestors);
        Ok(relation)
    }

    /// Partitions share one definition of their ancestor, unless it exceeds their allowance.
    fn ancestor(&mut self, class: &Class, allowance: &mut Allowance) -> PgResult<Arc<Relation>> {
        let (shared, parts) = self.cached(
            |kinds| &mut kinds.ancestors,
            class.oid,
            |builder| {
                // Looking the row up again makes the entry depend on it.
                let class = builder.view.get(class.oid).unwrap_or(class);
                let mut whole = Allowance::default();
                Ok((builder.describe(class, &mut whole)?.into(), whole.spent()))
            },
        )?;
        match allowance.spend(parts) {
            true => Ok(shared),
            false => self.describe(class, allowance).map(Arc::new),
        }
    }

    /// A table by itself, without its ancestors and publications.
    fn describe(&mut self, class: &Class, allowance: &mut Allowance) -> PgResult<Relation> {
        let (view, version) = (self.view, self.version);
        let identity = ReplicaIdentity::from_code(class.relreplident).unwrap_or_default();
        let keys = |is_wanted: &dyn Fn(&Index) -> bool| {
            let mut indexes = view.under::<Index>(class.oid);
            let index = indexes.find(|index| index.indislive && is_wanted(index));
            let keys = index.and_then(|index| index.indkey.get(..index.indnkeyatts as usize));
            keys.unwrap_or_default()
        };
        // A partitioned table's key is not valid until each partition's is attached to it.
        let counts_early = version >= PgVersion::V18 && class.relkind == b'p';
        let is_primary = |index: &Index| index.indisprimary && (index.indisvalid || counts_early);
        let primary_key = keys(&is_primary);
        let identity_key = match identity {
            ReplicaIdentity::Default => keys(&|index| is_primary(index) && index.indimmediate),
            ReplicaIdentity::Index => {
                keys(&|index| index.indisreplident && index.indisvalid && index.indimmediate)
            }
            ReplicaIdentity::Full | ReplicaIdentity::Nothing => &[],
        };
        let mut columns = Vec::new();
        for (attribute, number) in view.under::<Attribute>(class.oid).zip(1..) {
            if attribute.attnum != number {
                let message = format!(
                    "the catalog history lacks column {number} of table \"{}\"",
                    class.relname
                );
                return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
            }
            columns.push(Column {
                name: attribute.attname.clone(),
                ty: self.column_type(attribute, allowance),
                typmod: attribute.atttypmod,
                len: attribute.attlen,
                align: rows::align(attribute.attalign),
                not_null: attribute.attnotnull,
                generated: match attribute.attgenerated {
                    b's' => Generated::Stored,
                    b'v' => Generated::Virtual,
                    _ => Generated::No,
                },
                missing: missing_value(attribute),
                default: ColumnDefault::None,
                identity_key: identity_key.contains(&number),
                primary_key: primary_key.contains(&number),
            });
        }
        Ok(Relation {
            oid: class.oid,
            namespace: schema_name(view, class.relnamespace),
            name: class.relname.clone(),
            kind: match class.relkind {
                b'p' => RelationKind::Partitioned,
                b'm' => RelationKind::MaterializedView,
                _ => RelationKind::Table,
            },
            identity,
            outside_heap: is_outside_heap(class),
            columns,
            ..Relation::default()
        })
    }
}

/// Takes the value out of its varlena header and padding.
pub fn missing_value(attribute: &Attribute) -> Missing {
    let element = match &attribute.attmissingval {
        _ if attribute.attisdropped => return Missing::Null,
        Missing::Value(element) => element,
        other => return other.clone(),
    };
    let value = match (usize::try_from(attribute.attlen), Datum::varlena(element)) {
        (Ok(len), _) => element.get(..len),
        (_, Ok((Datum::Inline(payload), _))) => Some(payload),
        _ => None,
    };
    value.map_or(Missing::Unknown, |value| Missing::Value(value.into()))
}
