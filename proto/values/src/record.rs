//! Composite values, which are stored as heap tuples.

use std::borrow::Cow;

use crate::nested::{payload, put_member, put_nullable};
use crate::relation::Missing;
use crate::{Fault, Field, OutputSettings, Put, Type, Written};
use walrelay_wal::heap::{Datum, Tuple};

const UNKNOWN_DEFAULT: Fault = Fault::Unsupported(
    "a value is older than a column of its row type, whose default is not known",
);

/// Calls `visit` with each field that is not dropped. A field that was added to the type after the
/// value was stored has the default that it was added with.
pub(crate) fn each_field(
    fields: &[Field],
    stored: &[u8],
    mut visit: impl FnMut(&Type, Option<&[u8]>) -> Written,
) -> Written {
    /// Where a heap tuple has its visibility, a composite has its length, type and modifier.
    const BEFORE_TUPLE: usize = 14;
    let mut values = Tuple::parse(stored.get(BEFORE_TUPLE..).unwrap_or_default())?.fields();
    for field in fields {
        let value = match (values.read(field.len, field.align)?, &field.missing) {
            (Some(Datum::Null), _) | (None, Missing::Null) => None,
            (Some(datum), _) => Some(payload(datum)?),
            (None, Missing::Value(default)) => Some(Cow::Borrowed(&default[..])),
            (None, Missing::Unknown) => return Err(UNKNOWN_DEFAULT),
        };
        if let Some(ty) = &field.ty {
            visit(ty, value.as_deref())?;
        }
    }
    Ok(())
}

pub(crate) fn text(
    fields: &[Field],
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    out.push(b'(');
    let mut separator = "";
    each_field(fields, stored, |ty, value| {
        out.put(std::mem::replace(&mut separator, ","));
        value.map_or(Ok(()), |value| {
            put_member(ty, value, b"\"\\(),", settings, out)
        })
    })?;
    out.push(b')');
    Ok(())
}

pub(crate) fn binary(
    fields: &[Field],
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let count = fields.iter().filter(|field| field.ty.is_some()).count();
    out.put((count as u32).to_be_bytes());
    each_field(fields, stored, |ty, value| {
        out.put(ty.oid.0.to_be_bytes());
        put_nullable(ty, value, settings, out)
    })
}
