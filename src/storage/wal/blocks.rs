//! Consecutive WAL in memory, in reusable blocks of one size.
//!
//! A reader's slice keeps its whole block alive, so small blocks bound the memory that a stalled
//! reader holds. Blocks are reused because, if they were freed, the allocator would keep that much
//! memory for every thread that appends.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// An append that is longer gets a block of its own.
const BLOCK_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Blocks {
    closed: Vec<Bytes>,
    closed_len: usize,
    open: BytesMut,
    spare: Vec<BytesMut>,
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

    /// Where to append about `len` bytes.
    #[inline]
    pub fn out(&mut self, len: usize) -> &mut BytesMut {
        if self.open.capacity() - self.open.len() < len {
            self.close();
            let spare = self.spare.pop_if(|_| len <= BLOCK_BYTES);
            self.open = spare.unwrap_or_else(|| BytesMut::with_capacity(len.max(BLOCK_BYTES)));
        }
        &mut self.open
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            self.closed_len += self.open.len();
            self.closed.push(self.open.split().freeze());
        }
    }

    /// Takes out all that has been appended, in parts of which none is empty.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.close();
        self.closed_len = 0;
        std::mem::take(&mut self.closed)
    }

    /// Takes back for reuse the blocks of `parts` that no reader holds, up to `max_bytes`.
    pub fn reuse(&mut self, parts: Vec<Bytes>, max_bytes: usize) {
        for mut block in parts.into_iter().flat_map(Bytes::try_into_mut) {
            block.clear();
            let is_whole = block.try_reclaim(BLOCK_BYTES) && !block.try_reclaim(BLOCK_BYTES + 1);
            if is_whole && self.spare.len() * BLOCK_BYTES < max_bytes {
                self.spare.push(block);
            }
        }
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

/// Takes the first `len` bytes out of `blocks`. No part of either is left empty.
pub(super) fn split_front(blocks: &mut Vec<Bytes>, mut len: usize) -> Vec<Bytes> {
    let mut front = Vec::new();
    blocks.retain_mut(|block| {
        if len > 0 {
            let part = block.split_to(len.min(block.len()));
            len -= part.len();
            front.push(part);
        }
        !block.is_empty()
    });
    front
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(blocks: &mut Blocks, bytes: &[u8]) {
        blocks.out(bytes.len()).extend_from_slice(bytes);
    }

    #[test]
    fn any_range_reads_back_from_bounded_blocks() {
        let wal: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 251) as u8).collect();
        let mut blocks = Blocks::default();
        wal.chunks(100_000)
            .for_each(|message| append(&mut blocks, message));
        assert_eq!(blocks.len(), wal.len());
        let taken = blocks.take();
        assert!(blocks.is_empty() && blocks.take().is_empty());
        assert!(taken.iter().all(|block| block.len() <= BLOCK_BYTES));
        for range in [0..wal.len(), 5..5, 499_999..500_001, 500_000..2_000_003] {
            assert!(Vec::from_iter(pieces(&taken, range.clone())).concat() == wal[range]);
        }
        for at in [0, 7, 500_000, 1_200_000, wal.len()] {
            let mut back = taken.clone();
            let front = split_front(&mut back, at);
            assert!(front.concat() == wal[..at] && back.concat() == wal[at..]);
            assert!(front.iter().chain(&back).all(|part| !part.is_empty()));
        }
    }

    #[test]
    fn a_block_is_used_again_once_nobody_holds_a_part_of_it() {
        let mut blocks = Blocks::default();
        let mut parts = Vec::new();
        for len in [10, 20, BLOCK_BYTES, 2 * BLOCK_BYTES, 30] {
            append(&mut blocks, &vec![1; len]);
            parts.extend(blocks.take());
        }
        let (first, read) = (parts[0].as_ptr(), parts[2].slice(..5));
        blocks.reuse(parts, usize::MAX);
        assert_eq!(blocks.spare.len(), 1);
        append(&mut blocks, &vec![2; BLOCK_BYTES]);
        assert_eq!((blocks.take()[0].as_ptr(), &read[..]), (first, &[1; 5][..]));
    }
}
