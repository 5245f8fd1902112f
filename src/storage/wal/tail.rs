//! The newest flushed WAL, which all readers share in memory, with the log's end and timeline
//! history.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use walrelay_wal::History;
use walrelay_wire::Lsn;

use super::control::Tip;

/// Bounds the bookkeeping when flushes are tiny.
const MAX_BLOCKS: usize = 16 * 1024;
/// Smaller pieces are copied together, since a message for each would cost more.
const MIN_SHARED_BYTES: usize = 32 * 1024;

pub(super) struct Tail {
    pub history: Arc<History>,
    pub generation: u64,
    pub tip: Tip,
    /// A copy of the durable mark, for callers that must not wait for the control file's lock.
    pub marked: Lsn,
    /// Consecutive blocks with their starts. The last one ends at `tip`.
    blocks: VecDeque<(Lsn, Bytes)>,
    bytes: usize,
}

impl Tail {
    pub fn new(history: History, tip: Tip) -> Tail {
        Tail {
            history: Arc::new(history),
            generation: 0,
            tip,
            marked: tip.end,
            blocks: VecDeque::new(),
            bytes: 0,
        }
    }

    /// Adds flushed blocks. Returns the oldest ones that no longer fit in `limit`, for reuse.
    pub fn push(&mut self, mut blocks: Vec<Bytes>, tip: Tip, limit: usize) -> Vec<Bytes> {
        let mut start = self.tip.end;
        for block in blocks.drain(..) {
            let len = block.len();
            self.blocks.push_back((start, block));
            self.bytes += len;
            start += len as u64;
        }
        self.tip = tip;
        while (self.bytes > limit || self.blocks.len() > MAX_BLOCKS)
            && let Some((_, oldest)) = self.blocks.pop_front()
        {
            self.bytes -= oldest.len();
            blocks.push(oldest);
        }
        blocks
    }

    /// The bytes from `at` to `upto`, or to the end of a block before it.
    pub fn read(&self, at: Lsn, upto: Lsn) -> Option<Bytes> {
        let begins_by = |(start, _): &(Lsn, Bytes)| *start <= at;
        // A reader that keeps up needs the newest block, and is spared the search.
        let first = match begins_by(self.blocks.back()?) {
            true => self.blocks.len() - 1,
            false => self.blocks.partition_point(begins_by).checked_sub(1)?,
        };
        let wanted = upto.min(self.tip.end).since(at) as usize;
        let (start, block) = &self.blocks[first];
        let piece = block
            .get(at.since(*start) as usize..)
            .filter(|_| wanted > 0)?;
        if piece.len() >= wanted.min(MIN_SHARED_BYTES) {
            return Some(block.slice_ref(&piece[..wanted.min(piece.len())]));
        }
        let mut joined = BytesMut::with_capacity(wanted.min(4 * MIN_SHARED_BYTES));
        joined.extend_from_slice(piece);
        for (_, block) in self.blocks.range(first + 1..) {
            if joined.len() == wanted || block.len() >= MIN_SHARED_BYTES {
                break;
            }
            joined.extend_from_slice(&block[..block.len().min(wanted - joined.len())]);
        }
        Some(joined.freeze())
    }
}
