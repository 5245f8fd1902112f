//! Arrays, and the two vector types that are stored like them.

use std::borrow::Cow;

use crate::nested::{next_value, put_nullable};
use crate::put::is_space;
use crate::{Base, Fault, OutputSettings, Put, Type, Written, quote_tail, write_text};
use walrelay_wal::heap::Fields;
use walrelay_wire::{Oid, Reader};

const MAX_DIMENSIONS: usize = 6;

/// A stored array, read one element at a time in row-major order.
pub(crate) struct Array<'a> {
    element: &'a Type,
    lengths: &'a [[u8; 4]],
    lower_bounds: &'a [[u8; 4]],
    /// Whether it has a null bitmap, which can outlast its last null.
    has_nulls: bool,
    values: Fields<'a>,
    count: usize,
    index: usize,
}

impl<'a> Array<'a> {
    pub fn parse(element: &'a Type, stored: &'a [u8]) -> Result<Array<'a>, Fault> {
        /// Offsets count from the varlena header, which `stored` lacks.
        const HEADER: usize = 4;
        let mut reader = Reader::new(stored);
        let (dimensions, data_offset) = (reader.u32()? as usize, reader.u32()? as usize);
        let _element_type = reader.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(Fault::Malformed);
        }
        let lengths: &[[u8; 4]] = reader.take(4 * dimensions)?.as_chunks().0;
        let lower_bounds = reader.take(4 * dimensions)?.as_chunks().0;
        let multiply = |count: u32, len: &[u8; 4]| count.checked_mul(u32::from_le_bytes(*len));
        let count = lengths.iter().try_fold(dimensions.min(1) as u32, multiply);
        let count = count.ok_or(Fault::Malformed)? as usize;
        let (present, data) = match data_offset {
            0 => (None, Some(reader.rest())),
            _ => (
                Some(reader.take(count.div_ceil(8))?),
                stored.get(data_offset.wrapping_sub(HEADER)..),
            ),
        };
        let values = Fields::new(data.ok_or(Fault::Malformed)?, count, present);
        Ok(Array {
            element,
            lengths,
            lower_bounds,
            has_nulls: present.is_some(),
            values,
            count,
            index: 0,
        })
    }

    /// Each dimension's length and lower bound.
    pub fn dimensions(&self) -> impl DoubleEndedIterator<Item = (u32, i32)> + use<'a> {
        let pairs = self.lengths.iter().zip(self.lower_bounds);
        pairs.map(|(len, lower)| (u32::from_le_bytes(*len), i32::from_le_bytes(*lower)))
    }

    /// How many dimensions start at the element `index`, and so end just before it.
    #[inline]
    fn boundaries(&self, index: usize) -> usize {
        let mut stride = 1;
        let divides = |&(len, _): &(u32, i32)| {
            stride *= len as usize;
            index.is_multiple_of(stride)
        };
        self.dimensions().rev().take_while(divides).count()
    }
}

impl<'a> Iterator for Array<'a> {
    /// `None` for a null.
    type Item = Result<Option<Cow<'a, [u8]>>, Fault>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        (self.index < self.count).then(|| {
            self.index += 1;
            next_value(&mut self.values, self.element.len, self.element.align)
        })
    }
}

pub(crate) fn text(
    element: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut array = Array::parse(element, stored)?;
    if array.count == 0 {
        out.put("{}");
        return Ok(());
    }
    if array.dimensions().any(|(_, lower)| lower != 1) {
        for (len, lower) in array.dimensions() {
            out.push(b'[');
            out.put_decimal(lower);
            out.push(b':');
            out.put_decimal(i64::from(lower) + i64::from(len) - 1);
            out.push(b']');
        }
        out.push(b'=');
    }
    let special = |&b: &u8| b"\"\\{}".contains(&b) || b == element.delimiter || is_space(b);
    let mut braces = array.lengths.len();
    while let Some(value) = array.next() {
        out.resize(out.len() + braces, b'{');
        if let Some(value) = value? {
            let start = out.len();
            write_text(element, &value, settings, out)?;
            let text = &out[start..];
            if text.is_empty() || text.eq_ignore_ascii_case(b"NULL") || text.iter().any(special) {
                quote_tail(out, start, b'"', |b| {
                    matches!(b, b'"' | b'\\').then_some(b'\\')
                });
            }
        } else {
            out.put("NULL");
        }
        braces = array.boundaries(array.index);
        out.resize(out.len() + braces, b'}');
        out.push(element.delimiter);
    }
    out.pop();
    Ok(())
}

pub(crate) fn binary(
    element: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let mut array = Array::parse(element, stored)?;
    let header = [
        array.lengths.len() as u32,
        array.has_nulls.into(),
        element.oid.0,
    ];
    out.extend(header.into_iter().flat_map(u32::to_be_bytes));
    for (len, lower) in array.dimensions() {
        out.put(len.to_be_bytes());
        out.put(lower.to_be_bytes());
    }
    array.try_for_each(|value| put_nullable(element, value?.as_deref(), settings, out))
}

fn vector_element(base: Base) -> Result<Type, Fault> {
    Type::builtin(Oid(if base == Base::Int2Vector { 21 } else { 26 })).ok_or(Fault::Malformed)
}

pub(crate) fn vector_text(
    base: Base,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    let element = vector_element(base)?;
    for (index, value) in Array::parse(&element, stored)?.enumerate() {
        out.put(if index > 0 { " " } else { "" });
        write_text(&element, &value?.ok_or(Fault::Malformed)?, settings, out)?;
    }
    Ok(())
}

pub(crate) fn vector_binary(
    base: Base,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> Written {
    binary(&vector_element(base)?, stored, settings, out)
}
