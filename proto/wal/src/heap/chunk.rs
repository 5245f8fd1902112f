//! The rows of TOAST tables, each a piece of one value.

use super::{Align, Datum, Malformed, Tuple};
use walrelay_wire::{Oid, Reader};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk<'a> {
    pub value: Oid,
    /// The place of this chunk in its value, from 0.
    pub sequence: u32,
    pub data: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub fn parse(tuple: Tuple<'a>) -> Result<Chunk<'a>, Malformed> {
        let mut fields = tuple.fields();
        let mut next = |len| match fields.read(len, Align::Int)? {
            Some(Datum::Inline(bytes)) => Ok(bytes),
            _ => Err(Malformed("a TOAST chunk lacks a field")),
        };
        Ok(Chunk {
            value: Oid(Reader::new(next(4)?).u32()?),
            sequence: Reader::new(next(4)?).u32()?,
            data: next(-1)?,
        })
    }
}
