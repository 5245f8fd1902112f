//! The tuples of one page, compressed for keeping.

use std::collections::BTreeMap;

use walrelay_wire::Reader;

/// Above the largest valid size, which is a page-sized tuple at every offset of a page.
const MAX_UNPACKED_BYTES: usize = 4 << 20;

/// The known tuples of a page, by offset number.
pub type Tuples = BTreeMap<u16, Box<[u8]>>;

/// [`Tuples`] in the form that `docs/formats.md` describes. It is stored, so it must not change.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed(pub Box<[u8]>);

impl Packed {
    pub fn new(tuples: &Tuples) -> Packed {
        let mut bytes = Vec::new();
        for (offset, tuple) in tuples {
            bytes.extend(offset.to_le_bytes());
            bytes.extend((tuple.len() as u32).to_le_bytes());
            bytes.extend_from_slice(tuple);
        }
        Packed(lz4_flex::block::compress_prepend_size(&bytes).into())
    }

    /// `None` if it is malformed.
    pub fn unpack(&self) -> Option<Tuples> {
        let (size, block) = lz4_flex::block::uncompressed_size(&self.0).ok()?;
        let bytes = lz4_flex::block::decompress(block, size.min(MAX_UNPACKED_BYTES)).ok()?;
        let (mut fields, mut tuples) = (Reader::new(&bytes), Tuples::new());
        while let Ok(offset) = fields.u16() {
            let length = fields.u32().ok()?;
            tuples.insert(offset, fields.take(length as usize).ok()?.into());
        }
        Some(tuples)
    }
}
