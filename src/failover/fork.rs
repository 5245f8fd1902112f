//! The steps by which a relay follows its upstream to a new timeline.
//!
//! Moving the WAL commits the fork. What comes before is durable first, and is safe if the fork
//! then never happens. What comes after is done again by the next start, should the process crash.

use walrelay_wire::{Lsn, PgResult, TimelineId};

use super::{Gate, OutputLimit, stored_limit};
use crate::storage::disk::DiskResult;
use crate::storage::wal::Ingest;

/// A change of timeline.
pub struct Switch {
    pub timeline: TimelineId,
    /// Where the new timeline leaves the log's.
    pub fork: Lsn,
    /// The content of the new timeline's history file.
    pub history: Vec<u8>,
}

impl Gate {
    /// Moves the log, which must be flushed, to a new timeline. An error can come before or after
    /// the move: the log's timeline says which. Does blocking I/O.
    pub fn fork(&self, ingest: &mut Ingest, switch: &Switch) -> PgResult<()> {
        let _changing = self.0.changing.lock();
        let (log, slots, fork) = (&self.0.log, &self.0.slots, switch.fork);
        let old = log.flushed().timeline;

        // 1. Close the gate, if its limit would let the new timeline's first WAL through.
        let is_limit_past = matches!(self.limit(), OutputLimit::UpTo(limit) if limit > fork);
        if is_limit_past {
            self.publish(OutputLimit::UpTo(fork));
        }

        // 2. End the streams at the fork. From here on, how far each slot was sent is final.
        slots.fence_timeline(old, fork);

        let mut steps = || {
            // 3. Invalidate the slots that were sent more, and save all slots.
            self.invalidate_restored(old, fork)?;
            slots.invalidate_past(old, fork)?;

            // 4. Leave no stored limit that the next start would apply to the new timeline.
            self.withdraw_stored_past(fork)?;

            // 5. Move the WAL. That also takes the decoder back: its next step finds the new
            //    timeline, and it recovers from a checkpoint before the fork, as a start would.
            ingest.switch_timeline(switch.timeline, &switch.history)?;

            // 6. Open the gate as far as the fork.
            match is_limit_past {
                true => self.set(fork),
                false => Ok(()),
            }
        };
        steps().inspect_err(|_| {
            // Slots go on with the old timeline, unless the log has failed: the next start may
            // then find it on the new one.
            if log.flushed().timeline == old && log.check_not_failed().is_ok() {
                slots.lift_fence(old);
            }
            // The stored limit may be gone, so holding starts over.
            if is_limit_past {
                self.publish(OutputLimit::Closed);
            }
        })
    }

    /// Lowers the stored limit to `fork` if no whole record lies between, and else removes it. Such
    /// a record may have been decoded, and slots would be sent it if the fork then failed.
    fn withdraw_stored_past(&self, fork: Lsn) -> DiskResult<()> {
        match stored_limit(&self.0.dir)?.filter(|&limit| limit > fork) {
            None => Ok(()),
            Some(limit) if self.0.log.record_end_by(limit) <= fork => self.store(fork),
            Some(_) => self.remove_stored(),
        }
    }
}
