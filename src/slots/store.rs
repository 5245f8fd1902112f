//! Saves the persistent slots to their file, and then moves their pins on the WAL forward.

use std::sync::atomic::{AtomicU64, Ordering};

use super::stored::SLOTS;
use super::{SlotId, SlotState, Slots, Stage};
use crate::blocking::blocking;
use crate::storage::disk::{Dir, DiskResult};

pub const SLOTS_FILE: &str = "slots";

/// Numbers the saves, so that a caller who waited can tell that another's save included its change.
/// `dirty` cannot tell it that, since other consumers' feedback keeps setting it.
#[derive(Default)]
pub(super) struct Saves {
    begun: AtomicU64,
    /// The last that succeeded.
    done: AtomicU64,
    /// Tasks wait here, and not each on a thread of its own.
    turn: tokio::sync::Mutex<()>,
}

impl Saves {
    /// The first save that is sure to have every change so far.
    fn next(&self) -> u64 {
        self.begun.load(Ordering::SeqCst) + 1
    }

    fn has_done(&self, save: u64) -> bool {
        self.done.load(Ordering::SeqCst) >= save
    }
}

/// The slots in a data directory. Does blocking I/O.
pub fn stored_slots(dir: &Dir) -> DiskResult<Vec<SlotState>> {
    Ok(dir.load(SLOTS_FILE, SLOTS)?.unwrap_or_default())
}

/// Replaces the slots of a data directory that no server is using. Does blocking I/O.
pub fn store_slots(dir: &Dir, slots: &[SlotState]) -> DiskResult<()> {
    dir.store(SLOTS_FILE, SLOTS, &slots.to_vec())
}

/// Makes the file exist durably. Does blocking I/O.
pub fn ensure_stored(dir: &Dir) -> DiskResult<()> {
    dir.ensure(SLOTS_FILE, SLOTS, &Vec::new())
}

impl Slots {
    /// Makes every change so far durable. Callers that overlap share one write.
    pub async fn save(&self) -> DiskResult<()> {
        let saves = &self.0.saves;
        let needed = saves.next();
        let _turn = saves.turn.lock().await;
        if saves.has_done(needed) {
            return Ok(());
        }
        let slots = self.clone();
        blocking(move || slots.save_now()).await
    }

    /// [`Slots::save`] on the caller's thread. Does blocking I/O.
    pub fn save_now(&self) -> DiskResult<()> {
        let saves = &self.0.saves;
        let needed = saves.next();
        let mut stored = self.0.stored.lock();
        if !saves.has_done(needed) {
            let save = saves.begun.fetch_add(1, Ordering::SeqCst) + 1;
            self.store(&mut stored)?;
            saves.done.store(save, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Which slots are stored, and in which generation. Can wait for a save.
    pub fn stored_generations(&self) -> Vec<(SlotId, u64)> {
        let stored = self.0.stored.lock();
        Vec::from_iter((stored.iter().flatten()).map(|slot| (slot.id, slot.generation)))
    }

    fn store(&self, stored: &mut Option<Vec<SlotState>>) -> DiskResult<()> {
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
            let result = self.0.dir.store(SLOTS_FILE, SLOTS, &persistent);
            result.inspect_err(|_| self.0.dirty.store(true, Ordering::Release))?;
        }
        *stored = Some(persistent);
        self.store_tombstones()?;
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

#[cfg(test)]
mod tests {
    use futures::future::try_join_all;
    use tempfile::TempDir;
    use walrelay_wire::FullXid;

    use super::super::tests::{ONE, open};
    use super::*;

    #[tokio::test]
    async fn a_crowd_shares_its_saves_and_each_finds_its_change_stored() {
        let dir = TempDir::new().unwrap();
        let slots = open(&dir);
        slots.create_physical("s", true, false, ONE).await.unwrap();
        let first = slots.0.saves.next();
        let crowd = (1..=20).map(async |number| {
            let xmin = Some(FullXid(number));
            slots.update("s", |state| state.physical_mut().unwrap().xmin = xmin);
            slots.save().await?;
            let stored = stored_slots(&slots.0.dir)?;
            assert!(stored[0].physical().unwrap().xmin >= xmin);
            // As other consumers' feedback does.
            slots.update("s", |_| ());
            DiskResult::Ok(())
        });
        // Holding the turn has them all waiting before the first save begins.
        let turn = slots.0.saves.turn.lock().await;
        let mut crowd = std::pin::pin!(tokio::task::unconstrained(try_join_all(crowd)));
        assert!(futures::FutureExt::now_or_never(crowd.as_mut()).is_none());
        drop(turn);
        crowd.await.unwrap();
        assert_eq!(slots.0.saves.next(), first + 1);
    }
}
