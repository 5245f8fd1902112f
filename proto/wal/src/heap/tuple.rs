//! Tuples, and the walk that splits one into fields.

use super::{Align, Datum, Malformed};

/// The part of a stored tuple's header that comes before the null bitmap.
const STORED_HEADER: usize = 23;
const COUNT_MASK: u16 = 0x07ff;
const HAS_NULLS: u8 = 1;

/// A row version without its visibility fields, as WAL logs it: five bytes of header
/// (`t_infomask2`, `t_infomask`, `t_hoff`), the null bitmap with padding, and the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    bytes: &'a [u8],
    data_at: usize,
}

impl<'a> Tuple<'a> {
    const HEADER: usize = 5;

    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Tuple<'a>, Malformed> {
        const BAD: Malformed = Malformed("a tuple's header does not fit it");
        let header = bytes.get(..Self::HEADER).ok_or(BAD)?;
        let bitmap = usize::from(header[4])
            .checked_sub(STORED_HEADER)
            .ok_or(BAD)?;
        let data_at = Self::HEADER + bitmap;
        let tuple = Tuple { bytes, data_at };
        let nulls_fit = !tuple.has_nulls() || tuple.field_count() <= bitmap * 8;
        (data_at <= bytes.len() && nulls_fit)
            .then_some(tuple)
            .ok_or(BAD)
    }

    /// Reads a tuple with its whole header, as a page holds it.
    pub(super) fn stored(bytes: &'a [u8]) -> Result<Tuple<'a>, Malformed> {
        Tuple::parse(
            bytes
                .get(STORED_HEADER - Self::HEADER..)
                .unwrap_or_default(),
        )
    }

    /// The whole tuple, in the form that [`Tuple::parse`] reads.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The header and the null bitmap.
    pub fn head(self) -> &'a [u8] {
        &self.bytes[..self.data_at]
    }

    /// The fields' bytes.
    #[inline]
    pub fn data(self) -> &'a [u8] {
        &self.bytes[self.data_at..]
    }

    /// How many columns its table had when the tuple was written.
    #[inline]
    pub fn field_count(self) -> usize {
        (u16::from_le_bytes([self.bytes[0], self.bytes[1]]) & COUNT_MASK).into()
    }

    #[inline]
    fn has_nulls(self) -> bool {
        self.bytes[2] & HAS_NULLS != 0
    }

    /// Whether it stores a null in this place. One that is older than the column stores nothing.
    pub fn is_null(self, index: usize) -> bool {
        index < self.field_count() && self.fields().is_null(index)
    }

    #[inline]
    pub fn fields(self) -> Fields<'a> {
        let present = self.has_nulls().then(|| &self.head()[Self::HEADER..]);
        Fields::new(self.data(), self.field_count(), present)
    }
}

/// A cursor over a tuple's fields. The caller supplies each one's storage properties.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    present: Option<&'a [u8]>,
    data: &'a [u8],
    count: usize,
    index: usize,
    offset: usize,
}

impl<'a> Fields<'a> {
    /// Arrays and ranges lay out their values as tuples do. `present` must have `count` bits.
    #[inline]
    pub fn new(data: &'a [u8], count: usize, present: Option<&'a [u8]>) -> Fields<'a> {
        Fields {
            present,
            data,
            count,
            index: 0,
            offset: 0,
        }
    }

    #[inline]
    fn is_null(&self, index: usize) -> bool {
        (self.present).is_some_and(|bits| bits[index / 8] >> (index % 8) & 1 == 0)
    }

    /// The next field, given its `attlen` and `attalign`. `None` for a column that was added
    /// after the tuple was written.
    #[inline]
    pub fn read(&mut self, len: i16, align: Align) -> Result<Option<Datum<'a>>, Malformed> {
        const OVERRUN: Malformed = Malformed("a tuple is shorter than its columns");
        let index = self.index;
        if index == self.count {
            return Ok(None);
        }
        self.index += 1;
        if self.is_null(index) {
            return Ok(Some(Datum::Null));
        }
        // Padding is zero, so anything else starts a varlena, which may be unaligned if short.
        if len != -1 || self.data.get(self.offset) == Some(&0) {
            self.offset = align.up(self.offset);
        }
        let rest = self.data.get(self.offset..).ok_or(OVERRUN)?;
        let (datum, size) = match usize::try_from(len) {
            Ok(len) => (Datum::Inline(rest.get(..len).ok_or(OVERRUN)?), len),
            Err(_) if len == -1 => Datum::varlena(rest)?,
            Err(_) => {
                let end = memchr::memchr(0, rest).ok_or(OVERRUN)?;
                (Datum::Inline(&rest[..end]), end + 1)
            }
        };
        self.offset += size;
        Ok(Some(datum))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn fields_follow_nulls_and_padding() {
        // (true, NULL, 'hi', 7::int8, a text with a long header)
        let bytes = b"\x05\0\x03\0\x18\x1d\x01\x07hi\0\0\0\0\x07\0\0\0\0\0\0\0\x14\0\0\0x";
        let mut fields = Tuple::parse(bytes).unwrap().fields();
        let mut next = |len, align| fields.read(len, align).unwrap();
        assert_eq!(next(1, Align::Char), Some(Datum::Inline(&[1])));
        assert_eq!(next(4, Align::Int), Some(Datum::Null));
        assert_eq!(next(-1, Align::Int), Some(Datum::Inline(b"hi")));
        assert_eq!(
            next(8, Align::Double),
            Some(Datum::Inline(&7u64.to_le_bytes()))
        );
        assert_eq!(next(-1, Align::Int), Some(Datum::Inline(b"x")));
        assert_eq!(next(4, Align::Int), None);
    }

    proptest! {
        #[test]
        fn noise_never_panics(
            count in 0..12u8,
            nulls in 0..2u8,
            noise: Vec<u8>,
            lens in prop::collection::vec(-2..9i16, 0..14),
        ) {
            let bytes = [&[count, 0, nulls, 0, 24], &noise[..]].concat();
            if let Ok(tuple) = Tuple::parse(&bytes) {
                let mut fields = tuple.fields();
                let read = lens.iter().filter_map(|&len| fields.read(len, Align::Int).transpose());
                prop_assert!(read.count() <= count.into());
            }
        }
    }
}
