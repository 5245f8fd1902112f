//! Composite values, which are stored as heap tuples.

use super::nested::{Values, put_member, put_nullable};
use super::{Fault, Field, OutputSettings, Put, Type, Written};
use crate::Reader;

/// Calls `visit` with each field that is not dropped. Fields added to the type after the value
/// was stored are null.
fn each_field(
    fields: &[Field],
    stored: &[u8],
    mut visit: impl FnMut(&Type, Option<&[u8]>) -> Written,
) -> Written {
    /// The tuple's first four bytes are the varlena header, which `stored` lacks.
    const HEADER: usize = 4;
    const BEFORE_INFOMASK2: usize = 18 - HEADER;
    const COUNT: u16 = 0x07FF;
    const HAS_NULLS: u16 = 0x0001;
    let mut reader = Reader::new(stored);
    reader.take(BEFORE_INFOMASK2)?;
    let count = usize::from(reader.u16()? & COUNT);
    let has_nulls = reader.u16()? & HAS_NULLS != 0;
    let data = stored.get(usize::from(reader.u8()?).wrapping_sub(HEADER)..);
    let mut values = Values::new(data.ok_or(Fault::Malformed)?);
    let present = reader.take(if has_nulls { count.div_ceil(8) } else { 0 })?;
    for (index, field) in fields.iter().enumerate() {
        let is_null = index >= count || (has_nulls && present[index / 8] >> (index % 8) & 1 == 0);
        let value = (!is_null)
            .then(|| values.next(field.len, field.align))
            .transpose()?;
        if let Some(ty) = &field.ty {
            visit(ty, value.as_deref())?;
        }
    }
    Ok(())
}

pub(super) fn text(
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

pub(super) fn binary(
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
