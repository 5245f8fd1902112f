//! Variable-length values: inline, compressed, or moved to a TOAST table.

use std::borrow::Cow;

use super::Malformed;
use crate::compression::Method;
use walrelay_wire::{Oid, PgResult, Reader};

/// Sizes take 30 bits of a word. Where the word also names a compression method, it has the rest.
const SIZE_MASK: u32 = (1 << 30) - 1;
const TAG_ON_DISK: u8 = 18;

/// One field of a tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datum<'a> {
    Null,
    /// A fixed-size value, or a varlena's payload without its header.
    Inline(&'a [u8]),
    Compressed(Compressed<'a>),
    External(ToastPointer),
}

impl<'a> Datum<'a> {
    /// The value's bytes, decompressed if need be. `None` if it is null or external.
    #[inline]
    pub fn payload(self) -> PgResult<Option<Cow<'a, [u8]>>> {
        match self {
            Datum::Inline(bytes) => Ok(Some(bytes.into())),
            Datum::Compressed(compressed) => {
                let mut bytes = Vec::new();
                compressed.decompress(&mut bytes)?;
                Ok(Some(bytes.into()))
            }
            Datum::Null | Datum::External(_) => Ok(None),
        }
    }

    /// Reads the varlena that `bytes` starts with. Also returns how many bytes it takes.
    #[inline]
    pub fn varlena(bytes: &'a [u8]) -> Result<(Datum<'a>, usize), Malformed> {
        const OVERRUN: Malformed = Malformed("a value runs past its tuple");
        let first = *bytes.first().ok_or(OVERRUN)?;
        if first == 1 {
            return ToastPointer::parse(&bytes[1..])
                .map(|pointer| (Datum::External(pointer), TAG_ON_DISK.into()));
        }
        if first & 1 == 1 {
            let len = usize::from(first >> 1);
            return Ok((Datum::Inline(bytes.get(1..len).ok_or(OVERRUN)?), len));
        }
        let len = (Reader::new(bytes).u32()? >> 2) as usize;
        let payload = bytes.get(4..len).ok_or(OVERRUN)?;
        match first & 2 {
            0 => Ok((Datum::Inline(payload), len)),
            _ => Ok((Datum::Compressed(Compressed(payload)), len)),
        }
    }
}

/// A word with the original size and the method, then the compressed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed<'a>(pub &'a [u8]);

impl Compressed<'_> {
    /// How long the payload is once it is decompressed.
    pub fn raw_len(self) -> usize {
        let word = Reader::new(self.0).u32().unwrap_or_default();
        (word & SIZE_MASK) as usize
    }

    /// Appends the value's payload to `out`.
    pub fn decompress(self, out: &mut Vec<u8>) -> PgResult<()> {
        let mut reader = Reader::new(self.0);
        let word = reader.u32().map_err(Malformed::from)?;
        let method = match word >> 30 {
            0 => Method::Pglz,
            1 => Method::Lz4,
            _ => return Err(Malformed("a value has an unknown compression method").into()),
        };
        method.decompress(reader.rest(), (word & SIZE_MASK) as usize, out)
    }
}

/// What a tuple holds in place of a value that lies in a TOAST table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToastPointer {
    /// The size of the payload once decompressed.
    raw_size: u32,
    /// The size of all chunks together.
    pub stored_size: u32,
    /// The `chunk_id` of the chunks.
    pub value: Oid,
}

impl ToastPointer {
    fn parse(bytes: &[u8]) -> Result<ToastPointer, Malformed> {
        let mut reader = Reader::new(bytes);
        if reader.u8()? != TAG_ON_DISK {
            return Err(Malformed("a TOAST pointer points into memory"));
        }
        let (raw, stored) = (reader.u32()?, reader.u32()?);
        let (value, _table) = (Oid(reader.u32()?), reader.u32()?);
        Ok(ToastPointer {
            raw_size: raw.saturating_sub(4),
            stored_size: stored & SIZE_MASK,
            value,
        })
    }

    /// Whether the joined chunks are a [`Compressed`] and not the payload itself.
    pub fn is_compressed(self) -> bool {
        self.stored_size < self.raw_size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_header_form_is_told_apart() {
        let short = Datum::varlena(b"\x07hi...").unwrap();
        assert_eq!(short, (Datum::Inline(b"hi"), 3));
        let long = Datum::varlena(b"\x18\0\0\0hi...").unwrap();
        assert_eq!(long, (Datum::Inline(b"hi"), 6));

        let (datum, 13) = Datum::varlena(b"\x36\0\0\0\x06\0\0\0\x02a\x02\x01b").unwrap() else {
            panic!("wrong length");
        };
        assert_eq!(
            datum,
            Datum::Compressed(Compressed(b"\x06\0\0\0\x02a\x02\x01b"))
        );

        let words = [10_004u32, 900 | 1 << 30, 7, 8].map(u32::to_le_bytes);
        let bytes = [&[1, 18], words.as_flattened()].concat();
        let Ok((Datum::External(pointer), 18)) = Datum::varlena(&bytes) else {
            panic!("not a pointer");
        };
        assert_eq!((pointer.raw_size, pointer.stored_size), (10_000, 900));
        assert!(pointer.is_compressed());
    }

    #[test]
    fn a_compressed_value_expands() {
        let mut out = Vec::new();
        let value = Compressed(b"\x07\0\0\0\x02a\x02\x01b");
        value.decompress(&mut out).unwrap();
        assert_eq!(out, b"aaaaaab");
    }

    #[test]
    fn a_length_outside_the_bytes_is_an_error() {
        for bad in [
            &b""[..],
            b"\x09hi",
            b"\x08\0\0\0",
            b"\x40\0\0\0hi",
            b"\x01\x01",
        ] {
            assert!(Datum::varlena(bad).is_err(), "{bad:?}");
        }
    }
}
