//! Values inside arrays, ranges and composites: how they are found, quoted and framed.

use std::borrow::Cow;

use super::put::is_space;
use super::{
    Align, Fault, OutputSettings, Put, Type, Written, quote_tail, write_binary, write_text,
};
use crate::Reader;

/// Values stored one after another, from an offset that has the largest alignment.
pub(super) struct Values<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Values<'a> {
    pub fn new(bytes: &'a [u8]) -> Values<'a> {
        Values { bytes, offset: 0 }
    }

    #[inline]
    pub fn align(&mut self, align: Align) {
        self.offset = align.up(self.offset);
    }

    #[inline]
    pub fn next(&mut self, len: i16, align: Align) -> Result<Cow<'a, [u8]>, Fault> {
        if len != -1 || self.bytes.get(self.offset) == Some(&0) {
            self.align(align);
        }
        let rest = self.bytes.get(self.offset..).ok_or(Fault::Malformed)?;
        let (value, size) = match usize::try_from(len) {
            Ok(len) => (Reader::new(rest).take(len)?.into(), len),
            Err(_) => varlena(rest)?,
        };
        self.offset += size;
        Ok(value)
    }
}

/// The payload of the variable-width value at the start of `bytes`, and the space it takes.
pub(super) fn varlena(bytes: &[u8]) -> Result<(Cow<'_, [u8]>, usize), Fault> {
    let (header, size) = match Reader::new(bytes).u8()? {
        first if first & 1 == 1 => (1, usize::from(first >> 1)),
        first if first & 2 == 0 => (4, Reader::new(bytes).u32()? as usize >> 2),
        _ => return Err(Fault::Unsupported("it holds a compressed value")),
    };
    Ok((
        bytes.get(header..size).ok_or(Fault::Malformed)?.into(),
        size,
    ))
}

/// Appends the text of a field or bound, quoted if it is empty or has spaces or `special` bytes.
pub(super) fn put_member(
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
pub(super) fn put_nullable(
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
