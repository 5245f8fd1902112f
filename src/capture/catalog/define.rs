//! Builds table definitions from catalog rows, and keeps them while those rows stand.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use walrelay_values::Name;
use walrelay_values::relation::{
    Column, Generated, Missing, Relation, RelationKind, ReplicaIdentity,
};
use walrelay_wal::RelFile;
use walrelay_wal::heap::Datum;
use walrelay_wire::{Oid, PgError, PgResult, PgVersion, SqlState, Xid};

use super::history::{CatalogState, View};
use super::objects::schema_name;
use super::publications;
use super::rows::{self, Attribute, Class, Index, Inherits, Publication, Space};
use super::types::{Allowance, Types};

/// Lower OIDs are the catalogs themselves.
const FIRST_UNPINNED_OID: Oid = Oid(12000);
/// Deeper partition trees would have to be cyclic.
const MAX_ANCESTORS: usize = 1000;

/// What a change to a file or a relation means for decoding.
#[derive(Clone, Debug)]
pub enum Target {
    Table(Arc<Relation>),
    /// Chunks of values, for a row that follows.
    Toast,
    /// A catalog, or the copy that a rewrite fills.
    Ignored,
    /// No row of `pg_class` names it, which is right only for a mapped catalog.
    Unknown,
}

/// The last definition of each table.
type Latest = HashMap<Oid, Arc<Relation>>;

/// What has been derived from one view of the catalogs.
#[derive(Default)]
struct Derived {
    files: HashMap<RelFile, Target>,
    types: Types,
    publication_names: Option<Arc<[Name]>>,
}

/// Finds what a file or an OID stands for, and remembers the answers until the catalogs change.
pub struct Resolver {
    version: PgVersion,
    /// For each transaction that has changed the catalogs, and under the invalid xid for the rest.
    views: HashMap<Xid, Derived>,
    /// Lets a definition that is built again, and is unchanged, keep its `Arc`.
    latest: Latest,
    latest_names: Arc<[Name]>,
}

fn viewer(state: &CatalogState, top: Xid) -> Xid {
    if state.has_own_view(top) {
        top
    } else {
        Xid::INVALID
    }
}

impl Resolver {
    pub fn new(version: PgVersion) -> Resolver {
        Resolver {
            version,
            views: HashMap::default(),
            latest: Latest::default(),
            latest_names: Arc::default(),
        }
    }

    #[inline]
    pub fn by_file(&mut self, state: &CatalogState, top: Xid, file: RelFile) -> PgResult<&Target> {
        let Derived { files, types, .. } = self.views.entry(viewer(state, top)).or_default();
        let vacant = match files.entry(file) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let view = state.view(top);
        let mut classes = view.linked::<Class>(Space::ClassByFile, file.number.0);
        let class = classes.find(|class| class.reltablespace == file.tablespace);
        Ok(vacant.insert(target(view, class, self.version, types, &mut self.latest)?))
    }

    pub fn by_oid(&mut self, state: &CatalogState, top: Xid, oid: Oid) -> PgResult<Target> {
        let (view, types) = (state.view(top), &mut Types::default());
        target(view, view.get(oid), self.version, types, &mut self.latest)
    }

    #[inline]
    pub fn publication_names(&mut self, state: &CatalogState, top: Xid) -> Arc<[Name]> {
        let derived = self.views.entry(viewer(state, top)).or_default();
        let names = derived.publication_names.get_or_insert_with(|| {
            let all = state.view(top).all::<Publication>();
            let names: Arc<[Name]> = all.map(|row| row.pubname.clone()).collect();
            if names != self.latest_names {
                self.latest_names = names;
            }
            self.latest_names.clone()
        });
        names.clone()
    }

    pub fn forget_own(&mut self, top: Xid) {
        self.views.remove(&top);
    }

    pub fn forget_open(&mut self) {
        self.views.retain(|top, _| *top == Xid::INVALID);
    }

    pub fn forget_committed(&mut self) {
        self.views.remove(&Xid::INVALID);
    }

    pub fn forget_dropped(&mut self, state: &CatalogState) {
        let view = state.view(Xid::INVALID);
        self.latest
            .retain(|oid, _| view.get::<Class>(*oid).is_some());
    }
}

fn target(
    view: View<'_>,
    class: Option<&Class>,
    version: PgVersion,
    types: &mut Types,
    latest: &mut Latest,
) -> PgResult<Target> {
    let Some(class) = class else {
        return Ok(Target::Unknown);
    };
    if class.oid < FIRST_UNPINNED_OID || class.relrewrite.0 != 0 || class.relpersistence != b'p' {
        return Ok(Target::Ignored);
    }
    match class.relkind {
        b't' => return Ok(Target::Toast),
        b'r' | b'p' | b'm' => {}
        _ => return Ok(Target::Ignored),
    }
    let relation = describe_published(view, class, version, types)?;
    let relation = match latest.get(&class.oid) {
        Some(same) if **same == relation => same.clone(),
        _ => Arc::new(relation),
    };
    latest.insert(class.oid, relation.clone());
    Ok(Target::Table(relation))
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

/// A table with its ancestors and publications.
pub fn describe_published(
    view: View<'_>,
    class: &Class,
    version: PgVersion,
    types: &mut Types,
) -> PgResult<Relation> {
    let allowance = &mut Allowance::default();
    let mut relation = describe(view, class, version, types, allowance)?;
    let ancestors = ancestors(view, class);
    for ancestor in &ancestors {
        relation
            .ancestors
            .push(describe(view, ancestor, version, types, allowance)?.into());
    }
    relation.publications = publications::of(view, class, &ancestors);
    Ok(relation)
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

/// A table by itself, without its ancestors and publications.
fn describe(
    view: View<'_>,
    class: &Class,
    version: PgVersion,
    types: &mut Types,
    allowance: &mut Allowance,
) -> PgResult<Relation> {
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
            ty: types.of_attribute(view, attribute, allowance),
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
