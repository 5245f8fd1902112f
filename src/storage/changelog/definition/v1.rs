//! Version 1 of a stored definition: JSON, in which each use of a type repeats the type.

use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use walrelay_values::expression::ColumnDefault;
use walrelay_values::relation::{
    Actions, Column, Coverage, Generated, Missing, Relation, RelationKind, ReplicaIdentity,
};
use walrelay_values::{
    Base, Field, Kind, Modifier, Name, Naming, Object, Objects, SendFunction, Type,
};
use walrelay_wal::heap::Align;
use walrelay_wire::Oid;

use super::Stored;
use super::names::Named;

pub fn read(content: &[u8]) -> Option<Stored> {
    let mut stored: RelationV1 = serde_json::from_slice(content).ok()?;
    let mut names = std::mem::take(&mut stored.other_publications);
    names.extend(
        stored
            .publications
            .iter()
            .map(|terms| terms.publication.clone()),
    );
    Some(Stored {
        // No publication is looked up for a materialized view.
        publications: (stored.kind.0 != RelationKind::MaterializedView).then_some(names),
        table: Some(stored.into()),
    })
}

struct Word<T>(T);

impl<'de, T: Named> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Word<T>, D::Error> {
        let word = <&str>::deserialize(deserializer)?;
        let named = T::from_word(word.as_bytes());
        named.map(Word).ok_or(D::Error::custom("an unknown word"))
    }
}

#[derive(Deserialize)]
struct RelationV1 {
    oid: Oid,
    namespace: Name,
    name: Name,
    kind: Word<RelationKind>,
    identity: Word<ReplicaIdentity>,
    columns: Vec<ColumnV1>,
    ancestors: Vec<RelationV1>,
    publications: Vec<CoverageV1>,
    other_publications: Vec<Name>,
}

#[derive(Deserialize)]
struct ColumnV1 {
    name: Name,
    ty: Option<TypeV1>,
    typmod: i32,
    len: i16,
    align: Word<Align>,
    not_null: bool,
    generated: Word<Generated>,
    missing: MissingV1,
    identity_key: bool,
    primary_key: bool,
}

#[derive(Deserialize)]
enum MissingV1 {
    Null,
    Value(Vec<u8>),
    Unknown,
}

#[derive(Deserialize)]
struct CoverageV1 {
    publication: Name,
    actions: ActionsV1,
    level: usize,
    columns: Option<Vec<i16>>,
    filter: Option<Name>,
    generated: bool,
}

#[derive(Deserialize)]
struct ActionsV1 {
    insert: bool,
    update: bool,
    delete: bool,
    truncate: bool,
}

#[derive(Deserialize)]
struct TypeV1 {
    oid: Oid,
    namespace: Name,
    name: Name,
    len: i16,
    align: Word<Align>,
    delimiter: u8,
    homonyms: Vec<Name>,
    kind: Box<KindV1>,
}

#[derive(Deserialize)]
enum KindV1 {
    Base(Word<Base>),
    Enum(Vec<(Oid, Name)>),
    Array(TypeV1),
    Domain {
        base: TypeV1,
        typmod: i32,
    },
    Range(TypeV1),
    Multirange(TypeV1),
    Composite(Vec<FieldV1>),
    Named {
        naming: Word<Naming>,
        named: Vec<ObjectV1>,
        types: Vec<ObjectV1>,
    },
    Unknown,
}

#[derive(Deserialize)]
struct FieldV1 {
    ty: Option<TypeV1>,
    len: i16,
    align: Word<Align>,
}

#[derive(Deserialize)]
struct ObjectV1 {
    oid: Oid,
    schema: Name,
    name: Name,
    #[serde(default)]
    types: Vec<Oid>,
    encoding: Option<i32>,
}

fn each<S: Into<T>, T>(stored: Vec<S>) -> Vec<T> {
    stored.into_iter().map(S::into).collect()
}

impl From<RelationV1> for Relation {
    fn from(stored: RelationV1) -> Relation {
        Relation {
            oid: stored.oid,
            namespace: stored.namespace,
            name: stored.name,
            kind: stored.kind.0,
            identity: stored.identity.0,
            outside_heap: false,
            columns: each(stored.columns),
            ancestors: each(each::<_, Relation>(stored.ancestors)),
            publications: each(stored.publications),
        }
    }
}

impl From<ColumnV1> for Column {
    fn from(stored: ColumnV1) -> Column {
        Column {
            name: stored.name,
            ty: stored.ty.map(TypeV1::into_type),
            typmod: stored.typmod,
            len: stored.len,
            align: stored.align.0,
            not_null: stored.not_null,
            generated: stored.generated.0,
            missing: match stored.missing {
                MissingV1::Null => Missing::Null,
                MissingV1::Value(value) => Missing::Value(value),
                MissingV1::Unknown => Missing::Unknown,
            },
            identity_key: stored.identity_key,
            primary_key: stored.primary_key,
            default: ColumnDefault::not_kept(),
        }
    }
}

impl From<CoverageV1> for Coverage {
    fn from(stored: CoverageV1) -> Coverage {
        Coverage {
            publication: stored.publication,
            actions: Actions {
                insert: stored.actions.insert,
                update: stored.actions.update,
                delete: stored.actions.delete,
                truncate: stored.actions.truncate,
            },
            level: stored.level,
            columns: stored.columns,
            filter: stored.filter,
            generated: stored.generated,
            backdated: false,
        }
    }
}

impl TypeV1 {
    fn into_type(self) -> Arc<Type> {
        let kind = Kind::from(*self.kind);
        Arc::new(Type {
            oid: self.oid,
            namespace: self.namespace,
            name: self.name,
            len: self.len,
            align: self.align.0,
            delimiter: self.delimiter,
            homonyms: self.homonyms,
            send: SendFunction::presumed(&kind),
            modifier: Modifier::Usual,
            kind,
        })
    }
}

impl From<KindV1> for Kind {
    fn from(stored: KindV1) -> Kind {
        match stored {
            KindV1::Base(base) => Kind::Base(base.0),
            KindV1::Enum(labels) => Kind::Enum(labels),
            KindV1::Array(element) => Kind::Array(element.into_type()),
            KindV1::Domain { base, typmod } => Kind::Domain {
                base: base.into_type(),
                typmod,
            },
            KindV1::Range(bound) => Kind::Range(bound.into_type()),
            KindV1::Multirange(range) => Kind::Multirange(range.into_type()),
            KindV1::Composite(fields) => Kind::Composite(each(fields)),
            KindV1::Named {
                naming,
                named,
                types,
            } => Kind::Named(Objects {
                naming: naming.0,
                named: each(named),
                types: each(types),
            }),
            KindV1::Unknown => Kind::Unknown,
        }
    }
}

impl From<FieldV1> for Field {
    fn from(stored: FieldV1) -> Field {
        Field {
            ty: stored.ty.map(TypeV1::into_type),
            len: stored.len,
            align: stored.align.0,
            missing: Missing::Null,
        }
    }
}

impl From<ObjectV1> for Object {
    fn from(stored: ObjectV1) -> Object {
        Object {
            oid: stored.oid,
            schema: stored.schema,
            name: stored.name,
            types: stored.types,
            encoding: stored.encoding,
        }
    }
}
