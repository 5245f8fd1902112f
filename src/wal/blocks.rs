//! Consecutive WAL in memory, in blocks of a bounded size.
//!
//! A reader's slice keeps all of its block alive, so small blocks bound what a stalled one holds.
//! They also spare a large flush the copies and the waste of one buffer that keeps doubling.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// A block is closed by the append that takes it past this.
const BLOCK_BYTES: usize = 384 << 10;
/// Leaves room for that append, if it is one message of an upstream.
const BLOCK_CAPACITY: usize = BLOCK_BYTES + (128 << 10);

#[derive(Default)]
pub(super) struct Blocks {
    closed: Vec<Bytes>,
    closed_len: usize,
    open: BytesMut,
}

impl Blocks {
    #[inline]
    pub fn len(&self) -> usize {
        self.closed_len + self.open.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the next bytes are appended.
    #[inline]
    pub fn out(&mut self) -> &mut BytesMut {
        if self.open.len() >= BLOCK_BYTES {
            let full = std::mem::replace(&mut self.open, BytesMut::with_capacity(BLOCK_CAPACITY));
            self.closed_len += full.len();
            self.closed.push(full.freeze());
        }
        &mut self.open
    }

    /// Takes out all that has been appended. No block of the result is empty.
    pub fn take(&mut self) -> Vec<Bytes> {
        if !self.open.is_empty() {
            self.closed.push(self.open.split().freeze());
        }
        self.closed_len = 0;
        std::mem::take(&mut self.closed)
    }
}

/// The pieces of `blocks` that make up `range` of their bytes.
pub(super) fn pieces(blocks: &[Bytes], range: Range<usize>) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let pieces = blocks.iter().map(move |block| {
        let [from, to] =
            [range.start, range.end].map(|at| at.saturating_sub(start).min(block.len()));
        start += block.len();
        &block[from..to]
    });
    pieces.filter(|piece| !piece.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_from_bounded_blocks() {
        let wal: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 251) as u8).collect();
        let mut blocks = Blocks::default();
        for message in wal.chunks(100_000) {
            blocks.out().extend_from_slice(message);
        }
        assert_eq!(blocks.len(), wal.len());
        let taken = blocks.take();
        assert!(blocks.is_empty() && blocks.take().is_empty());
        assert!(taken.iter().all(|block| block.len() <= BLOCK_CAPACITY));
        for range in [0..wal.len(), 5..5, 399_999..400_001, 400_000..2_000_003] {
            assert!(Vec::from_iter(pieces(&taken, range.clone())).concat() == wal[range]);
        }
    }
}
