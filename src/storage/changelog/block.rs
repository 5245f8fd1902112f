//! Blocks: the unit in which entries and changes are compressed, checked and read.
//!
//! Positions in a change log count the bytes of its frames before compression, so that they do not
//! change when the frames in memory become a block. [`Blocks`] maps them to places in the file.

use std::cell::RefCell;

use bytes::Bytes;
use walrelay_wire::{Reader, Truncated};
use zstd::bulk::{Compressor, Decompressor};

use super::frame::{self, Frame, Malformed, Version, tag};
use crate::storage::disk::{DiskResult, OpenFile};

/// A block holds whole frames, from this many bytes of them to twice that, or one longer frame.
pub const BLOCK_BYTES: usize = 64 << 10;
/// A longer block is one large value, which PostgreSQL has nearly always compressed already.
const MAX_COMPRESSED_BYTES: usize = 8 << 20;
const LEVEL: i32 = 1;

const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = RefCell::new(Compressor::new(LEVEL).ok());
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Writes a checked frame that holds `head`, a method, and `bytes` compressed if that saves a
/// quarter. Less would not be worth decompressing at every read.
pub fn write_packed(
    file: &OpenFile,
    at: &mut u64,
    tag: u8,
    head: &[u8],
    bytes: &[u8],
) -> DiskResult<()> {
    let compress =
        |compressor: &mut Option<Compressor<'_>>| compressor.as_mut()?.compress(bytes).ok();
    let compressed = (bytes.len() <= MAX_COMPRESSED_BYTES)
        .then(|| COMPRESSOR.with_borrow_mut(compress))
        .flatten();
    match compressed.filter(|compressed| compressed.len() + 4 < bytes.len() - bytes.len() / 4) {
        Some(compressed) => {
            let head = [head, &[ZSTD], &(bytes.len() as u32).to_le_bytes()].concat();
            frame::write(file, at, tag, &head, &compressed)
        }
        None => frame::write(file, at, tag, &[head, &[PLAIN]].concat(), bytes),
    }
}

/// Reads the method and the bytes that [`write_packed`] wrote. `None` if they are not compressed,
/// and so are the rest of `fields`.
pub fn decompress(fields: &mut Reader<'_>) -> Result<Option<Vec<u8>>, Malformed> {
    match fields.u8()? {
        PLAIN => Ok(None),
        ZSTD => {
            let len = (fields.u32()? as usize).min(MAX_COMPRESSED_BYTES);
            let bytes = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(fields.rest(), len));
            bytes.map(Some).map_err(|_| Malformed::Unexpected)
        }
        _ => Err(Malformed::Unexpected),
    }
}

/// The length of the block at `at`, before compression and in the file. Only its header is read, and
/// not checked, so that a damaged block stops only the readers that come to it.
pub fn measure(file: &OpenFile, at: u64) -> DiskResult<(u64, u64)> {
    let mut header = [0; 14];
    file.read_exact_at(&mut header, at)?;
    let stored = Version::V1.claimed_len(&header).unwrap_or_default() as u64;
    match header {
        _ if at + stored > file.size()? => Err(Malformed::Truncated.at(file.path(), at)),
        [.., tag::BLOCK, PLAIN, _, _, _, _] => Ok((stored.saturating_sub(10), stored)),
        [.., tag::BLOCK, ZSTD, a, b, c, d] => Ok((u32::from_le_bytes([a, b, c, d]).into(), stored)),
        _ => Err(Malformed::Unexpected.at(file.path(), at)),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The position of its first frame.
    pub start: u64,
    /// Where it lies in the file, and how many bytes it takes there.
    pub at: u64,
    pub stored: u64,
}

/// A block, with the position at which its frames end. A rollback can have cut some off.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub block: Block,
    pub end: u64,
}

impl Span {
    pub fn len(self) -> usize {
        self.end.saturating_sub(self.block.start) as usize
    }

    /// Reads its frames. Does blocking I/O.
    pub fn read(self, file: &OpenFile) -> DiskResult<Bytes> {
        let Block { at, stored, .. } = self.block;
        // A frame cannot be longer, whatever a damaged index says.
        let mut bytes = vec![0; stored.min(u64::from(u32::MAX) + 9) as usize];
        file.read_exact_at(&mut bytes, at)?;
        let bytes = Bytes::from(bytes);
        let unpack = || {
            let mut fields = Frame::checked(&bytes)?.fields(tag::BLOCK)?;
            let frames = decompress(&mut fields)?
                .map_or_else(|| bytes.slice_ref(fields.rest()), Bytes::from);
            (self.len() <= frames.len())
                .then(|| frames.slice(..self.len()))
                .ok_or(Malformed::Truncated)
        };
        unpack().map_err(|error| error.at(file.path(), at))
    }
}

/// The blocks of one file, in order.
#[derive(Clone, Debug, Default)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    /// Writes `frames`, whose position is `start`, as blocks at `at`, which it moves past them.
    pub fn write(
        file: &OpenFile,
        at: &mut u64,
        mut start: u64,
        mut frames: &[u8],
    ) -> DiskResult<Blocks> {
        let mut blocks = Vec::new();
        while !frames.is_empty() {
            let (block, rest) = frames.split_at(first_block_len(frames));
            let from = *at;
            write_packed(file, at, tag::BLOCK, &[], block)?;
            blocks.push(Block {
                start,
                at: from,
                stored: *at - from,
            });
            (start, frames) = (start + block.len() as u64, rest);
        }
        Ok(Blocks(blocks))
    }

    /// The block that holds `position`. The last one's frames end at `end`.
    pub fn find(&self, position: u64, end: u64) -> Option<Span> {
        let after = self.0.partition_point(|block| block.start <= position);
        let block = self.0[after.checked_sub(1)?];
        let end = self.0.get(after).map_or(end, |next| next.start.min(end));
        (position < end).then_some(Span { block, end })
    }

    /// Drops the blocks that hold nothing before `position`.
    pub fn truncate(&mut self, position: u64) {
        let kept = self.0.partition_point(|block| block.start < position);
        self.0.truncate(kept);
    }

    /// Where the last one ends in the file.
    pub fn stored_end(&self) -> u64 {
        let last = self.0.last();
        last.map_or(frame::FILE_HEADER_LEN, |block| {
            block.at.saturating_add(block.stored)
        })
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        let rows = self.0.iter();
        frame::put_rows(out, rows.map(|block| [block.start, block.at, block.stored]));
    }

    pub fn parse(fields: &mut Reader<'_>) -> Result<Blocks, Truncated> {
        let blocks = frame::rows(fields)?.map(|[start, at, stored]| Block { start, at, stored });
        Ok(Blocks(blocks.collect()))
    }
}

fn first_block_len(frames: &[u8]) -> usize {
    if frames.len() <= 2 * BLOCK_BYTES {
        return frames.len();
    }
    let mut len = 0;
    while len < BLOCK_BYTES
        && let Some(next) = Version::V2.claimed_len(&frames[len..])
        && (len == 0 || next <= BLOCK_BYTES)
    {
        len += next;
    }
    len
}
