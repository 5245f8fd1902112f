//! The reserve: an empty file that sets disk space aside for saving state files on a full disk.
//!
//! Removing WAL or change log begins with saving a state file, which a full disk would refuse. Such
//! a save shrinks the reserve and then grows it back as far as it can, so that another program that
//! keeps writing does not take that space too.

use parking_lot::Mutex;

use super::dir::if_found;
use super::{Dir, DiskResult, Open};

const NAME: &str = "reserve";
pub const RESERVE_BYTES: u64 = 4 << 20;
/// What a save borrows beyond its own size, for the file system's bookkeeping.
const OVERHEAD_BYTES: u64 = 64 << 10;

/// Held while the reserve's size changes, and for as long as part of it is lent.
static RESIZING: Mutex<()> = Mutex::new(());

impl Dir {
    /// The size of the reserve, which is zero if there is none.
    pub fn reserve_bytes(&self) -> DiskResult<u64> {
        if_found(self.root().open(NAME, Open::Read))?.map_or(Ok(0), |file| file.size())
    }

    /// Grows the reserve to its full size. On failure it keeps its present size.
    pub fn claim_reserve(&self) -> DiskResult<()> {
        let (_resizing, root) = (RESIZING.lock(), self.root());
        let file = match if_found(root.open(NAME, Open::Write))? {
            Some(file) => file,
            None => root.open(NAME, Open::Create)?,
        };
        let before = file.size()?;
        // Some file systems keep what they could allocate, which would be all that was free.
        (file.allocate(RESERVE_BYTES)).inspect_err(|_| drop(file.set_len(before)))
    }

    /// Gives up all but `keep` bytes of the reserve, until it is next claimed.
    pub fn shrink_reserve(&self, keep: u64) -> DiskResult<()> {
        let _resizing = RESIZING.lock();
        match if_found(self.root().open(NAME, Open::Write))? {
            Some(file) if file.size()? > keep => file.set_len(keep),
            _ => Ok(()),
        }
    }

    /// Runs `attempt`, which needs about `bytes` of room. While the disk is too full for it, it is
    /// run again with more of the reserve.
    pub(super) fn borrowing(
        &self,
        bytes: u64,
        attempt: impl Fn() -> DiskResult<()>,
    ) -> DiskResult<()> {
        let is_full = |result: &DiskResult<()>| result.as_ref().is_err_and(|e| e.is_full());
        let mut result = attempt();
        if !is_full(&result) {
            return result;
        }
        let _resizing = RESIZING.lock();
        let Some(reserve) = if_found(self.root().open(NAME, Open::Write))? else {
            return result;
        };
        let before = reserve.size()?;
        let (mut left, mut loan) = (before, bytes + OVERHEAD_BYTES);
        while left > 0 && is_full(&result) {
            (left, loan) = (left.saturating_sub(loan), loan * 2);
            reserve.set_len(left)?;
            result = attempt();
        }
        // If the saved file has grown, the reserve cannot get all its space back, so it takes what
        // it can.
        let _ = (reserve.allocate(before))
            .or_else(|_| reserve.allocate(before.saturating_sub(bytes + OVERHEAD_BYTES / 8)));
        result
    }
}
