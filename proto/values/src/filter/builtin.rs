//! The built-in types, which are all that a filter may use, and how their values travel upstream.

use std::sync::Arc;

use super::tree::Node;
use super::{malformed, unsupported};
use crate::{Base, Extension, Field, Kind, Naming, Type, search};
use walrelay_wal::heap::{Align, Datum};
use walrelay_wire::{Oid, PgResult, Reader};

pub(super) const TEXT: Oid = Oid(25);

/// Each range type, its multirange type and the type of its bounds.
const RANGES: [[u32; 3]; 6] = [
    [3904, 4451, 23],
    [3906, 4532, 1700],
    [3908, 4533, 1114],
    [3910, 4534, 1184],
    [3912, 4535, 1082],
    [3926, 4536, 20],
];

/// Takes the place of `tsquery`, whose binary form is refused for an empty query.
static EXACT_QUERY: Extension = Extension::new("ExactQuery", "", "", |stored, _, out| {
    search::exact_query_text(stored, out)
});

/// The type with this OID, unless it is an array, a row or `aclitem`.
pub(super) fn scalar(oid: Oid) -> Option<Type> {
    let like = |model| Type::builtin(Oid(model)).map(|model| Type { oid, ..model });
    if Naming::of_type(oid).is_some_and(|naming| naming != Naming::Grant) {
        return like(26);
    }
    let Some(&[range, _, bounds]) = RANGES.iter().find(|row| row[..2].contains(&oid.0)) else {
        return Type::builtin(oid);
    };
    let bounds = Type::builtin(Oid(bounds))?;
    Some(Type {
        align: match bounds.align {
            Align::Double => Align::Double,
            _ => Align::Int,
        },
        kind: match oid.0 == range {
            true => Kind::Range(bounds.into()),
            false => Kind::Multirange(scalar(Oid(range))?.into()),
        },
        ..like(TEXT.0)?
    })
}

/// The type of a stored array's elements.
pub(super) fn element_of(array: &[u8]) -> Option<Type> {
    scalar(Oid(Reader::new(array.get(8..)?).u32().ok()?))
}

/// A `CONST`'s stored value, unless it is null.
pub(super) fn stored(constant: Node<'_>) -> PgResult<Option<Vec<u8>>> {
    if constant.get("constisnull")? {
        return Ok(None);
    }
    let mut stored = constant.datum("constvalue")?;
    match constant.get::<i16>("constlen")? {
        len @ 1.. => stored.truncate(len as usize),
        // A C string, without its terminator.
        -2 => drop(stored.pop()),
        _ => match Datum::varlena(&stored)?.0 {
            Datum::Inline(payload) => stored = payload.to_vec(),
            _ => return Err(malformed()),
        },
    }
    Ok(Some(stored))
}

/// A type that prints the stored value of a constant of type `oid` so that the upstream reads it back.
pub(super) fn of_constant(oid: Oid, stored: &[u8]) -> PgResult<Type> {
    const UNKNOWN: u32 = 705;
    const CSTRING: u32 = 2275;
    // An array starts with its number of dimensions, and a row with a type modifier of -1.
    let array = || {
        let element = element_of(stored).filter(|_| stored[0] <= 6 && oid.0 != 1033)?;
        Some(Type {
            kind: Kind::Array(element.into()),
            ..Type::builtin(TEXT)?
        })
    };
    let ty = match oid.0 {
        UNKNOWN | CSTRING => Type::builtin(TEXT),
        _ => scalar(oid).or_else(array),
    };
    let refusal = || unsupported("a constant of type aclitem, or of a catalog's row type,");
    ty.as_ref().map(portable).ok_or_else(refusal)
}

/// The type under any domains, changed to print what reads back as the same value at any later time.
pub(super) fn portable(ty: &Type) -> Type {
    let mut ty = ty.base_type().clone();
    let inner = |ty: &Arc<Type>| Arc::new(portable(ty));
    ty.kind = match &ty.kind {
        // An object can be renamed or dropped, but its number is always accepted.
        Kind::Named(objects) if objects.naming != Naming::Grant => Kind::Base(Base::Uint4),
        // Printing it would drop its declaration.
        Kind::Base(Base::Xml) => Kind::Base(Base::Text),
        Kind::Base(Base::TsQuery) => Kind::Base(Base::Extension(&EXACT_QUERY)),
        Kind::Array(element) => Kind::Array(inner(element)),
        Kind::Composite(fields) => {
            let field = |field: &Field| Field {
                ty: field.ty.as_ref().map(inner),
                ..field.clone()
            };
            Kind::Composite(fields.iter().map(field).collect())
        }
        other => other.clone(),
    };
    // No `pg_node_tree` can be entered, and all that a filter can do with one is read it as text.
    if ty.oid.0 == 194 {
        ty.oid = TEXT;
    }
    ty
}

/// Whether a [`portable`] type's values can be sent as the elements of a binary array. The others
/// are sent as text, and cast: `unnest` would take arrays and rows apart.
pub(super) fn is_sent_in_binary(ty: &Type) -> bool {
    const XML: Oid = Oid(142);
    match ty.kind {
        // An empty one is refused in binary.
        Kind::Base(Base::Int2Vector | Base::OidVector | Base::Extension(_)) => false,
        Kind::Base(_) | Kind::Range(_) | Kind::Multirange(_) => ty.oid != XML,
        _ => false,
    }
}
