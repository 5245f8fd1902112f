//! The catalog objects that values of the `reg*` types and of `aclitem` can name.
//!
//! Any value may name any object of its kind, so such a type's description lists them all.

use std::collections::{BTreeSet, HashSet};

use crate::Name;
use walrelay_wire::Oid;

/// What a type's values name, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    Relation,
    Type,
    Function,
    FunctionWithArguments,
    Operator,
    OperatorWithArguments,
    SearchConfiguration,
    SearchDictionary,
    Collation,
    Schema,
    Role,
    /// `aclitem`: two roles and what one grants the other.
    Grant,
}

/// The OIDs and names of the built-in types that name objects.
const TYPES: [(u32, &str, Naming); 12] = [
    (24, "regproc", Naming::Function),
    (1033, "aclitem", Naming::Grant),
    (2202, "regprocedure", Naming::FunctionWithArguments),
    (2203, "regoper", Naming::Operator),
    (2204, "regoperator", Naming::OperatorWithArguments),
    (2205, "regclass", Naming::Relation),
    (2206, "regtype", Naming::Type),
    (3734, "regconfig", Naming::SearchConfiguration),
    (3769, "regdictionary", Naming::SearchDictionary),
    (4089, "regnamespace", Naming::Schema),
    (4096, "regrole", Naming::Role),
    (4191, "regcollation", Naming::Collation),
];

impl Naming {
    pub fn of_type(oid: Oid) -> Option<Naming> {
        TYPES.iter().find(|row| row.0 == oid.0).map(|row| row.2)
    }

    pub(crate) fn of_type_named(name: &str) -> Option<Naming> {
        TYPES.iter().find(|row| row.1 == name).map(|row| row.2)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Object {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
    /// A function's or an operator's arguments, or an array type's element.
    pub types: Vec<Oid>,
    /// The one encoding that a collation works in.
    pub encoding: Option<i32>,
}

/// The objects that a type's values can name. Both lists are in order of OID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objects {
    pub naming: Naming,
    pub named: Vec<Object>,
    /// The types, where arguments are printed.
    pub types: Vec<Object>,
}

pub(crate) fn find(objects: &[Object], oid: Oid) -> Option<&Object> {
    objects
        .binary_search_by_key(&oid, |object| object.oid)
        .ok()
        .map(|index| &objects[index])
}

/// The objects with these OIDs, and all that share a name with one, since they can hide it.
fn with_homonyms(objects: &[Object], oids: impl Iterator<Item = Oid>) -> Vec<Object> {
    let found = oids.filter_map(|oid| find(objects, oid));
    let names: HashSet<&[u8]> = found.map(|object| &*object.name).collect();
    let kept = objects
        .iter()
        .filter(|object| names.contains(&*object.name));
    kept.cloned().collect()
}

/// The objects needed to print these types' names, including those of array types.
fn with_elements(types: &[Object], oids: impl Iterator<Item = Oid>) -> Vec<Object> {
    let found = oids.filter_map(|oid| find(types, oid));
    with_homonyms(
        types,
        found.flat_map(|ty| ty.types.iter().copied().chain([ty.oid])),
    )
}

impl Objects {
    /// How many objects both lists have.
    pub fn count(&self) -> usize {
        self.named.len() + self.types.len()
    }

    /// A copy with only the objects needed to print values that name `oids`.
    pub(crate) fn narrowed(&self, oids: &BTreeSet<Oid>) -> Objects {
        let named = match self.naming {
            Naming::Type => with_elements(&self.named, oids.iter().copied()),
            _ => with_homonyms(&self.named, oids.iter().copied()),
        };
        let arguments = named.iter().flat_map(|object| &object.types);
        Objects {
            naming: self.naming,
            types: with_elements(&self.types, arguments.copied()),
            named,
        }
    }
}
