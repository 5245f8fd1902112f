//! The file of persistent slots, and the release of what a save has made needless.

use std::sync::atomic::Ordering;

use super::{SlotState, Slots, Stage};
use crate::disk::{self, Dir, DiskResult, Format};

const NAME: &str = "slots";
const FORMAT: Format = Format {
    kind: "slots",
    version: 1,
};

/// The slots in a data directory. Blocks.
pub fn stored_slots(dir: &Dir) -> DiskResult<Vec<SlotState>> {
    Ok(dir.load(NAME, FORMAT)?.unwrap_or_default())
}

impl Slots {
    /// Makes every change so far durable. Callers that overlap share one write.
    pub async fn save(&self) -> DiskResult<()> {
        let slots = self.clone();
        disk::blocking(move || slots.save_now()).await
    }

    /// [`Slots::save`], blocking.
    pub fn save_now(&self) -> DiskResult<()> {
        let mut stored = self.0.stored.lock();
        if !self.0.dirty.swap(false, Ordering::AcqRel) {
            return Ok(());
        }
        let (mut persistent, mut positions) = (Vec::new(), Vec::new());
        for shared in self.all() {
            let slot = shared.lock();
            if slot.stage == Stage::Persistent {
                persistent.push(slot.state.clone());
            }
            positions.push((slot.state.position(), shared.clone()));
        }
        if stored.take().is_none_or(|stored| stored != persistent) {
            let result = self.0.dir.store(NAME, FORMAT, &persistent);
            result.inspect_err(|_| self.0.dirty.store(true, Ordering::Release))?;
        }
        *stored = Some(persistent);
        for (position, slot) in positions {
            let mut slot = slot.lock();
            slot.saved = position;
            // The slot may have moved back, or got its first position, since it was copied.
            match position.into_iter().chain(slot.state.position()).min() {
                Some(needed) => slot.pin.iter().for_each(|pin| pin.advance(needed)),
                None => slot.pin = None,
            }
        }
        self.0.changed.send_replace(());
        Ok(())
    }
}
