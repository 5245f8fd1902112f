//! Orphans: a relay's slots whose database the upstream has dropped.
//!
//! PostgreSQL drops such slots with their database. A relay keeps them, so that a consumer that is
//! behind still gets its last changes. But an orphan is never shown as healthy, and gives its name
//! up to any new slot.

use walrelay_wire::{PgResult, SqlState};

use super::Logical;
use crate::backend::Pid;
use crate::slots::SlotState;

impl Logical {
    /// Whether the slot's database has been dropped.
    pub fn is_orphan(&self, slot: &SlotState) -> bool {
        let captured = (slot.logical()).and_then(|slot| self.0.decoder.database(slot.database));
        captured.is_some_and(|captured| captured.coverage.is_dropped())
    }

    /// Drops the slot `name` if it is an orphan, which fails while a consumer still reads it.
    pub async fn drop_orphan(&self, name: &str, owner: Pid) -> PgResult<()> {
        match self.0.slots.get(name) {
            Some(slot) if self.is_orphan(&slot.state) => {
                match self.0.slots.drop_slot(&slot.state, owner, false).await {
                    // Somebody else has dropped it meanwhile.
                    Err(error) if error.code == SqlState::UNDEFINED_OBJECT => Ok(()),
                    dropped => dropped,
                }
            }
            _ => Ok(()),
        }
    }
}
