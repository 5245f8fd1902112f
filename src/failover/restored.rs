//! Slots that have come out of an archive, and so may have been sent more than they show.
//!
//! The lost relay ran on after its last snapshot, and its consumers may have got any WAL that the
//! upstream had. So until the restored relay has seen where that timeline ends upstream, any fork
//! invalidates them. A file lists them for that long.
//!
//! If output was held back, they were sent no more than the named standbys have, and a crash's rule
//! is enough. Nor is a slot invalidated that a twin vouches for, which would spread to that twin.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use walrelay_wire::{Lsn, TimelineId};

use super::{Gate, stored_limit};
use crate::slots::{Invalidation, InvalidationReason, SlotState};
use crate::storage::disk::{Dir, DiskResult, Format, from_json, to_json};

const FILE: &str = "restored";

/// The slots' names.
type Listed = Vec<String>;

const RESTORED: Format<Listed> = Format {
    kind: "restored",
    read: &[from_json::<RestoredV1, _>],
    write: to_json::<RestoredV1, _>,
};

#[derive(Serialize, Deserialize)]
struct RestoredV1(Vec<String>);

impl From<RestoredV1> for Listed {
    fn from(stored: RestoredV1) -> Listed {
        stored.0
    }
}

impl From<&Listed> for RestoredV1 {
    fn from(live: &Listed) -> RestoredV1 {
        RestoredV1(live.clone())
    }
}

/// Marks the `slots` of a relay's directory that is being restored. The caller stores them.
pub fn note_restored(dir: &Dir, slots: &mut [SlotState]) -> DiskResult<()> {
    let mut listed = Listed::new();
    for state in slots {
        if let Some(slot) = state.logical_mut() {
            slot.streaming = true;
            listed.push(state.name.clone());
        }
    }
    match stored_limit(dir)? {
        Some(_) => Ok(()),
        None => dir.store(FILE, RESTORED, &listed),
    }
}

/// Whether `dir` lists restored slots. Does blocking I/O.
pub(super) fn has_restored(dir: &Dir) -> DiskResult<bool> {
    dir.has(FILE)
}

impl Gate {
    /// Whether a fork would invalidate slots only because they were restored. It never blocks.
    pub fn is_restored(&self) -> bool {
        self.0.is_restored.load(Ordering::Acquire)
    }

    /// Calls `settle` for each slot that is listed, and then forgets them.
    fn settle_restored(&self, settle: impl Fn(&str)) -> DiskResult<()> {
        let (dir, slots) = (&self.0.dir, &self.0.slots);
        let Some(listed) = dir.load(FILE, RESTORED)? else {
            return Ok(());
        };
        listed.iter().for_each(|name| settle(name));
        slots.save_sent_upto()?;
        dir.remove(FILE)?;
        self.0.is_restored.store(false, Ordering::Release);
        dir.sync()
    }

    /// Takes note that the upstream is still on `timeline`, and that its WAL reaches `end`.
    pub fn bound_restored(&self, timeline: TimelineId, end: Lsn) -> DiskResult<()> {
        let _changing = self.0.changing.lock();
        if timeline != self.0.log.flushed().timeline {
            return Ok(());
        }
        self.settle_restored(|name| {
            self.0.slots.update(name, |state| {
                (state.logical_mut()).map(|slot| slot.sent_upto = slot.sent_upto.max(end))
            });
        })
    }

    /// A step of a fork, taken once the streams have been ended at `fork`.
    pub(super) fn invalidate_restored(&self, timeline: TimelineId, fork: Lsn) -> DiskResult<()> {
        self.settle_restored(|name| {
            let reason = InvalidationReason::TimelineForked;
            let detail = format!(
                "It was restored from an archive, which does not show how far its consumer had got, \
                 and a failover left timeline {timeline} at {fork}. The consumer may hold changes \
                 that the new primary never had."
            );
            let (slots, invalidation) = (&self.0.slots, Invalidation { reason, detail });
            if (slots.get(name)).is_some_and(|slot| slots.twins().vouch_for(&slot.state)) {
                return;
            }
            // An acknowledgement can move the slot between the look and the invalidation.
            while let Some(now) = slots.get(name).filter(|now| now.state.invalidated.is_none()) {
                slots.invalidate_at(&now.state, invalidation.clone());
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1() {
        assert_eq!(RESTORED.pinned_json(1, r#"["a","b"]"#), ["a", "b"]);
    }
}
