//! Decides which slots are given up to keep `min_free_space`.
//!
//! An invalidated slot costs its consumer a full copy, so none goes where that would not help.

use walrelay_wire::Oid;

use crate::settings::Settings;
use crate::storage::disk::Budget;

/// A consumer that keeps up can be this many segments behind, since an archiver confirms only
/// whole ones.
const ORDINARY_SEGMENTS: u64 = 2;

/// What one slot, or one physical stream, keeps on the disk.
#[derive(Clone, Copy, Debug)]
pub struct Holding {
    /// Whose change log it is, or `None` for WAL. The slots of one log keep the same files.
    pub database: Option<Oid>,
    pub bytes: u64,
}

/// By how much the free space is below `min_free_space`.
pub fn deficit(budget: &Budget, settings: &Settings) -> u64 {
    (settings.min_free_space).saturating_sub(budget.space.free())
}

/// How much must be freed for the log to grow, and to keep `min_free_space`.
pub fn lacking(budget: &Budget, settings: &Settings) -> u64 {
    budget.shortfall().max(deficit(budget, settings))
}

/// The indexes of the holders to give up: the one that holds most, and those that would keep the
/// room from being freed.
pub fn victims(holdings: &[Holding], budget: &Budget, settings: &Settings) -> Vec<usize> {
    let deficit = deficit(budget, settings);
    let Some(largest) = holdings.iter().max_by_key(|holding| holding.bytes) else {
        return Vec::new();
    };
    // If other files are the cause, a slot is spared until it holds as much as is still free.
    let is_a_cause = |bytes: u64, freed: u64| {
        let free = budget.space.free().saturating_add(freed);
        freed < deficit && bytes >= free.min(deficit - freed)
    };
    let goes = |holding: &Holding| {
        holding.database == largest.database
            && holding.bytes >= ORDINARY_SEGMENTS * budget.segment
            && is_a_cause(holding.bytes, 0)
            // It must still be one when the slots that are further behind have gone.
            && is_a_cause(holding.bytes, largest.bytes - holding.bytes)
    };
    (0..holdings.len())
        .filter(|&at| goes(&holdings[at]))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::disk::Space;

    /// With segments of 1 byte. Database 0 stands for WAL.
    fn lost(min_free_space: u64, available: u64, slots: &[(u32, u64)]) -> Vec<usize> {
        let holding = |&(database, bytes): &(u32, u64)| Holding {
            database: (database > 0).then_some(Oid(database)),
            bytes,
        };
        let total = 1000;
        let budget = Budget {
            space: Space { total, available },
            segment: 1,
            reserve: u64::MAX,
            undecoded: None,
        };
        let settings = Settings {
            min_free_space,
            ..Settings::default()
        };
        let holdings: Vec<_> = slots.iter().map(holding).collect();
        victims(&holdings, &budget, &settings)
    }

    #[test]
    fn nothing_goes_while_there_is_room_or_the_setting_is_off() {
        assert!(lost(100, 100, &[(0, 800)]).is_empty());
        assert!(lost(0, 0, &[(0, 800)]).is_empty());
    }

    #[test]
    fn the_largest_goes_with_those_that_keep_the_same_files() {
        let slots = [(0, 300), (1, 500), (1, 491), (1, 490), (2, 499)];
        assert_eq!(lost(100, 99, &slots), [1]);
        assert_eq!(lost(100, 90, &slots), [1, 2]);
    }

    #[test]
    fn a_slot_that_is_not_the_cause_is_spared() {
        assert!(lost(100, 99, &[(0, 1)]).is_empty());
        assert!(lost(100, 0, &[(0, 1)]).is_empty());
        assert!(lost(500, 200, &[(1, 199)]).is_empty());
        assert_eq!(lost(500, 200, &[(1, 200), (1, 50)]), [0]);
    }

    #[test]
    fn a_small_slot_is_judged_by_the_room_that_the_largest_leaves() {
        assert_eq!(lost(500, 0, &[(0, 400), (0, 3)]), [0]);
        assert_eq!(lost(500, 10, &[(1, 20), (1, 300), (1, 290)]), [1, 2]);
    }
}
