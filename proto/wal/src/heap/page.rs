//! Heap pages, restored from the images that WAL records carry.

use super::{Malformed, Tuple};
use crate::compression::Method;
use crate::{Image, ImageCompression};
use walrelay_wire::{PgResult, Reader};

const PAGE_SIZE: usize = crate::PAGE_SIZE as usize;
const HEADER: usize = 24;
const LOWER_AT: usize = 12;
const SPECIAL_AT: usize = 16;
const ITEM_IN_USE: u32 = 1;

pub struct Page(Vec<u8>);

impl Page {
    /// Decompresses an image and puts its unused middle back.
    pub fn restore(image: &Image<'_>) -> PgResult<Page> {
        let (hole_at, hole) = (
            usize::from(image.hole_offset),
            usize::from(image.hole_length),
        );
        let size = PAGE_SIZE.saturating_sub(hole);
        let mut bytes = Vec::with_capacity(PAGE_SIZE);
        let method = image.compression.map(|compression| match compression {
            ImageCompression::Pglz => Method::Pglz,
            ImageCompression::Lz4 => Method::Lz4,
            ImageCompression::Zstd => Method::Zstd,
        });
        match method {
            Some(method) => method.decompress(image.bytes, size, &mut bytes)?,
            None => bytes.extend_from_slice(image.bytes),
        }
        if bytes.len() + hole != PAGE_SIZE || hole_at > size {
            return Err(Malformed("a page image has the wrong size").into());
        }
        bytes.splice(hole_at..hole_at, std::iter::repeat_n(0, hole));
        Ok(Page(bytes))
    }

    fn offset_at(&self, at: usize) -> usize {
        u16::from_le_bytes([self.0[at], self.0[at + 1]]).into()
    }

    /// False for an index's page, which keeps a special area at its end, and for a blank one.
    pub fn is_heap(&self) -> bool {
        self.offset_at(SPECIAL_AT) == PAGE_SIZE
    }

    /// Every tuple that is still stored, live or dead, with its offset number.
    pub fn tuples(&self) -> impl Iterator<Item = Result<(u16, Tuple<'_>), Malformed>> {
        let items = self.0.get(HEADER..self.offset_at(LOWER_AT));
        let mut items = Reader::new(items.unwrap_or_default());
        (1..)
            .zip(std::iter::from_fn(move || items.u32().ok()))
            .filter(|(_, item)| item >> 15 & 3 == ITEM_IN_USE)
            .map(|(number, item)| {
                let (start, len) = ((item & 0x7fff) as usize, (item >> 17) as usize);
                let bytes = self.0.get(start..start + len);
                let bytes = bytes.ok_or(Malformed("a tuple lies outside its page"))?;
                Ok((number, Tuple::stored(bytes)?))
            })
    }
}
