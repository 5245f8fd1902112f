//! How the free space is shared out when there is little of it. No I/O and no clock.
//!
//! WAL can be removed only after it has been decoded, and decoding needs room for the change log.
//! So the log stops growing first, the decoder stops later, and the state files never do:
//!
//! | Who | Stops when the free space is below |
//! |---|---|
//! | The log | A segment, the decoder's backlog, and [`WORKING_ROOM`] |
//! | The decoder | What its next step can write |
//! | State files | Nothing: they borrow from the reserve |

use super::Space;
use super::reserve::RESERVE_BYTES;

/// The room that the log leaves for a decoder that has caught up. It is enough to decode any amount
/// of WAL in portions, as consumers confirm each.
const WORKING_ROOM: u64 = 4 << 20;
/// What one step of the decoder writes, open transactions and very large records aside.
const STEP_BYTES: u64 = 512 << 10;
/// A transaction that holds this much in memory goes to a file in one write.
const BURST_BYTES: u64 = 4 << 20;
/// The part of the reserve that the decoder leaves to the state files.
pub const STATE_FILE_RESERVE: u64 = 1 << 20;

/// What decides whether the log may grow. All are bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub space: Space,
    pub segment: u64,
    /// The present size of the reserve.
    pub reserve: u64,
    /// The stored WAL that the decoder has yet to read, or `None` without logical slots.
    pub undecoded: Option<u64>,
}

impl Space {
    /// The free bytes. A file system that reports no size counts as having room until a write
    /// fails.
    pub fn free(self) -> u64 {
        if self.total == 0 {
            u64::MAX
        } else {
            self.available
        }
    }

    /// Whether the decoder may take a step, with `buffered` bytes of open transactions in memory.
    pub fn admits_decoding(self, buffered: u64) -> bool {
        self.free() >= STEP_BYTES + buffered.min(BURST_BYTES)
    }

    /// Whether a change log can be closed and the decoder's state saved.
    pub fn admits_checkpoint(self) -> bool {
        self.free() >= STEP_BYTES / 32
    }
}

impl Budget {
    /// How much must be freed before the log may have another segment.
    pub fn shortfall(&self) -> u64 {
        // A change log is about as large as the WAL that it is made from, at most.
        let decoder = self.undecoded.map_or(0, |bytes| bytes + WORKING_ROOM);
        let needed = self.segment + RESERVE_BYTES.saturating_sub(self.reserve) + decoder;
        needed.saturating_sub(self.space.free())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    fn budget(available: u64, undecoded: Option<u64>) -> Budget {
        let total = 1000 * MB;
        Budget {
            space: Space { total, available },
            segment: 16 * MB,
            reserve: RESERVE_BYTES,
            undecoded,
        }
    }

    #[test]
    fn the_log_leaves_room_for_the_decoder_and_the_reserve() {
        assert_eq!(budget(16 * MB, None).shortfall(), 0);
        assert_eq!(budget(16 * MB, Some(0)).shortfall(), WORKING_ROOM);
        assert_eq!(budget(100 * MB, Some(90 * MB)).shortfall(), 10 * MB);
        let spent = Budget {
            reserve: MB,
            ..budget(16 * MB, None)
        };
        assert_eq!(spent.shortfall(), 3 * MB);
    }

    #[test]
    fn the_log_stops_before_the_decoder_and_the_decoder_before_its_checkpoint() {
        for available in (0..40 * MB).step_by(4096) {
            let budget = Budget {
                segment: MB,
                ..budget(available, Some(0))
            };
            assert!(budget.shortfall() > 0 || budget.space.admits_decoding(u64::MAX));
            assert!(!budget.space.admits_decoding(0) || budget.space.admits_checkpoint());
        }
    }

    #[test]
    fn a_file_system_without_a_size_holds_nobody_back() {
        let mut budget = budget(0, Some(100 * MB));
        budget.space.total = 0;
        assert!(budget.shortfall() == 0 && budget.space.admits_decoding(MB));
    }
}
