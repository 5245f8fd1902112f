//! Self-contained descriptions of types: all that printing a value needs from the catalogs.

use std::sync::Arc;

use crate::relation::Missing;
use crate::{Extension, Name, Naming, Objects};
use walrelay_wal::heap::Align;
use walrelay_wire::Oid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    pub oid: Oid,
    pub namespace: Name,
    pub name: Name,
    /// The width in bytes, or -1 if values have a length header.
    pub len: i16,
    pub align: Align,
    /// What separates values of this type in an array's text.
    pub delimiter: u8,
    /// The other schemas that have a type of this name, and so can hide it in a search path.
    pub homonyms: Vec<Name>,
    pub send: SendFunction,
    pub modifier: Modifier,
    pub kind: Kind,
}

/// A type's `typsend`, which makes the binary form of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendFunction {
    /// The one that goes with its [`Kind`].
    Usual,
    /// That of another format than the one its text has.
    Of(Base),
    /// It has none, so pgoutput sends text even to a reader that asked for binary.
    Absent,
    /// One that walrelay cannot imitate.
    Unknown,
}

impl SendFunction {
    /// The send function that a type of this kind has by default.
    pub fn presumed(kind: &Kind) -> SendFunction {
        match kind {
            Kind::Named(objects) if objects.naming == Naming::Grant => SendFunction::Absent,
            Kind::Base(Base::Extension(known)) if known.send.is_none() => SendFunction::Absent,
            Kind::Domain { base, .. } => base.send,
            _ => SendFunction::Usual,
        }
    }
}

/// A type's `typmodout`, which prints a column's modifier after the type's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modifier {
    /// What the built-in type or the extension's type has, and otherwise [`Modifier::Number`].
    Usual,
    Number,
    /// That of `varchar`.
    Length,
    Numeric,
    Interval,
    /// That of `time`: a number, and then `without time zone`.
    WithoutZone,
    WithZone,
    /// One that walrelay cannot imitate.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Base(Base),
    /// The labels, in order of their OIDs.
    Enum(Vec<(Oid, Name)>),
    /// Holds the element type.
    Array(Arc<Type>),
    Domain {
        base: Arc<Type>,
        typmod: i32,
    },
    /// Holds the type of the bounds.
    Range(Arc<Type>),
    /// Holds the range type.
    Multirange(Arc<Type>),
    Composite(Vec<Field>),
    /// A `reg*` type or `aclitem`, with the objects that its values can name.
    Named(Objects),
    Unknown,
}

/// An attribute of a composite type. A dropped one has no type, but still takes up space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub ty: Option<Arc<Type>>,
    pub len: i16,
    pub align: Align,
    /// In a table's row type, the field's value in rows that were stored before the column was
    /// added.
    pub missing: Missing,
}

impl Field {
    pub fn new(ty: Arc<Type>) -> Field {
        Field {
            len: ty.len,
            align: ty.align,
            ty: Some(ty),
            missing: Missing::Null,
        }
    }
}

/// The stored format of a type that is not made of other types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Bool,
    Bytea,
    Char,
    Name,
    Int2,
    Int4,
    Int8,
    /// `oid`, `xid` and `cid`.
    Uint4,
    /// `xid8`.
    Uint8,
    Int2Vector,
    OidVector,
    /// Any type that is stored as its text.
    Text,
    Tid,
    Xml,
    Point,
    Lseg,
    Path,
    Box,
    Polygon,
    Line,
    Circle,
    Float4,
    Float8,
    Money,
    Macaddr,
    Macaddr8,
    Inet,
    Cidr,
    Date,
    Time,
    TimeTz,
    Timestamp,
    TimestampTz,
    Interval,
    Bit,
    Numeric,
    Uuid,
    Snapshot,
    Lsn,
    TsVector,
    TsQuery,
    Jsonb,
    JsonPath,
    Extension(&'static Extension),
}

/// OID, name, width, alignment and format, in order of OID.
pub(crate) const BUILTIN: &[(u32, &str, i16, Align, Base)] = &[
    (16, "bool", 1, Align::Char, Base::Bool),
    (17, "bytea", -1, Align::Int, Base::Bytea),
    (18, "char", 1, Align::Char, Base::Char),
    (19, "name", 64, Align::Char, Base::Name),
    (20, "int8", 8, Align::Double, Base::Int8),
    (21, "int2", 2, Align::Short, Base::Int2),
    (22, "int2vector", -1, Align::Int, Base::Int2Vector),
    (23, "int4", 4, Align::Int, Base::Int4),
    (25, "text", -1, Align::Int, Base::Text),
    (26, "oid", 4, Align::Int, Base::Uint4),
    (27, "tid", 6, Align::Short, Base::Tid),
    (28, "xid", 4, Align::Int, Base::Uint4),
    (29, "cid", 4, Align::Int, Base::Uint4),
    (30, "oidvector", -1, Align::Int, Base::OidVector),
    (114, "json", -1, Align::Int, Base::Text),
    (142, "xml", -1, Align::Int, Base::Xml),
    (194, "pg_node_tree", -1, Align::Int, Base::Text),
    (600, "point", 16, Align::Double, Base::Point),
    (601, "lseg", 32, Align::Double, Base::Lseg),
    (602, "path", -1, Align::Double, Base::Path),
    (603, "box", 32, Align::Double, Base::Box),
    (604, "polygon", -1, Align::Double, Base::Polygon),
    (628, "line", 24, Align::Double, Base::Line),
    (650, "cidr", -1, Align::Int, Base::Cidr),
    (700, "float4", 4, Align::Int, Base::Float4),
    (701, "float8", 8, Align::Double, Base::Float8),
    (718, "circle", 24, Align::Double, Base::Circle),
    (774, "macaddr8", 8, Align::Int, Base::Macaddr8),
    (790, "money", 8, Align::Double, Base::Money),
    (829, "macaddr", 6, Align::Int, Base::Macaddr),
    (869, "inet", -1, Align::Int, Base::Inet),
    (1042, "bpchar", -1, Align::Int, Base::Text),
    (1043, "varchar", -1, Align::Int, Base::Text),
    (1082, "date", 4, Align::Int, Base::Date),
    (1083, "time", 8, Align::Double, Base::Time),
    (1114, "timestamp", 8, Align::Double, Base::Timestamp),
    (1184, "timestamptz", 8, Align::Double, Base::TimestampTz),
    (1186, "interval", 16, Align::Double, Base::Interval),
    (1266, "timetz", 12, Align::Double, Base::TimeTz),
    (1560, "bit", -1, Align::Int, Base::Bit),
    (1562, "varbit", -1, Align::Int, Base::Bit),
    (1700, "numeric", -1, Align::Int, Base::Numeric),
    (1790, "refcursor", -1, Align::Int, Base::Text),
    (2950, "uuid", 16, Align::Char, Base::Uuid),
    (2970, "txid_snapshot", -1, Align::Double, Base::Snapshot),
    (3220, "pg_lsn", 8, Align::Double, Base::Lsn),
    (3614, "tsvector", -1, Align::Int, Base::TsVector),
    (3615, "tsquery", -1, Align::Int, Base::TsQuery),
    (3802, "jsonb", -1, Align::Int, Base::Jsonb),
    (4072, "jsonpath", -1, Align::Int, Base::JsonPath),
    (5038, "pg_snapshot", -1, Align::Double, Base::Snapshot),
    (5069, "xid8", 8, Align::Double, Base::Uint8),
];

fn builtin(oid: Oid) -> Option<(u32, &'static str, i16, Align, Base)> {
    let index = BUILTIN.binary_search_by_key(&oid.0, |row| row.0).ok()?;
    Some(BUILTIN[index])
}

impl Base {
    pub fn builtin(oid: Oid) -> Option<Base> {
        builtin(oid).map(|(.., base)| base)
    }
}

impl Type {
    /// A built-in base type.
    pub fn builtin(oid: Oid) -> Option<Type> {
        let (_, name, len, align, base) = builtin(oid)?;
        Some(Type {
            oid,
            namespace: "pg_catalog".into(),
            name: name.into(),
            len,
            align,
            delimiter: if base == Base::Box { b';' } else { b',' },
            homonyms: Vec::new(),
            send: SendFunction::Usual,
            modifier: Modifier::Usual,
            kind: Kind::Base(base),
        })
    }

    /// The type under any domains.
    pub fn base_type(&self) -> &Type {
        match &self.kind {
            Kind::Domain { base, .. } => base.base_type(),
            _ => self,
        }
    }

    /// Whether [`type_name`](crate::type_name) is exact with this modifier.
    pub fn knows_modifier(&self, typmod: i32) -> bool {
        match &self.kind {
            Kind::Array(element) => element.knows_modifier(typmod),
            _ => typmod < 0 || self.modifier != Modifier::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn builtin_types_are_in_search_order() {
        assert!(BUILTIN.is_sorted_by_key(|row| row.0));
    }
}
