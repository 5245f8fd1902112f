//! Values inside arrays, ranges and composites: how they are found, quoted and framed.

use std::borrow::Cow;

use crate::put::is_space;
use crate::{Fault, OutputSettings, Put, Type, Written, quote_tail, write_binary, write_text};
use walrelay_wal::heap::{Align, Datum, Fields};

/// The next value of a container. `None` if it is null, or newer than the container.
#[inline]
pub(crate) fn next_value<'a>(
    values: &mut Fields<'a>,
    len: i16,
    align: Align,
) -> Result<Option<Cow<'a, [u8]>>, Fault> {
    match values.read(len, align)? {
        None | Some(Datum::Null) => Ok(None),
        Some(datum) => payload(datum).map(Some),
    }
}

/// The payload of the variable-width value at the start of `bytes`.
pub(crate) fn varlena(bytes: &[u8]) -> Result<Cow<'_, [u8]>, Fault> {
    payload(Datum::varlena(bytes)?.0)
}

/// A nested value can be compressed, but never lies in a TOAST table.
#[inline]
pub(crate) fn payload(datum: Datum<'_>) -> Result<Cow<'_, [u8]>, Fault> {
    datum
        .payload()
        .map_err(|_| Fault::Malformed)?
        .ok_or(Fault::Malformed)
}

/// Appends the text of a field or bound, quoted if it is empty or has spaces or `special` bytes.
pub(crate) fn put_member(
    ty: &Type,
    stored: &[u8],
    special: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let start = out.len();
    write_text(ty, stored, settings, out)?;
    let text = &out[start..];
    if text.is_empty() || text.iter().any(|&b| is_space(b) || special.contains(&b)) {
        quote_tail(out, start, b'"', |b| matches!(b, b'"' | b'\\').then_some(b));
    }
    Ok(())
}

/// Appends a binary value after its length, which is -1 for a null.
pub(crate) fn put_nullable(
    ty: &Type,
    stored: Option<&[u8]>,
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let Some(stored) = stored else {
        out.put((-1i32).to_be_bytes());
        return Ok(());
    };
    out.put_counted(|out| write_binary(ty, stored, settings, out))
}
