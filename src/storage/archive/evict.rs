//! Which archived files leave the disk.
//!
//! The newest WAL and change log stay as a cache while there is room. What recovery and the decoder
//! read always stays, and so do tables' definitions, so that neither a start nor a consumer that
//! keeps up depends on the store.

use super::Tier;
use super::tier::Place;
use crate::settings::Settings;
use crate::storage::changelog;
use crate::storage::disk::{Budget, DiskResult};
use crate::storage::wal::Log;

/// How much may stay on the disk, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The most archived WAL, and the most archived change log.
    pub cached: u64,
    /// What must be freed whatever that allows.
    pub lacking: u64,
}

impl Room {
    /// Room is made well before the log runs short, so that it need not wait for the archive.
    pub fn of(budget: &Budget, settings: &Settings) -> Room {
        let cached = settings.max_wal_size.max(settings.wal_keep_size);
        let spare = (budget.space.total / 4).min(settings.max_wal_size) + settings.min_free_space;
        Room {
            cached,
            lacking: (spare.saturating_sub(budget.space.available)).max(budget.shortfall()),
        }
    }

    /// How many of these files, oldest first, must leave. Their sizes come off `lacking`.
    fn take(&mut self, sizes: impl Iterator<Item = u64> + Clone) -> usize {
        let mut local: u64 = sizes.clone().sum();
        let leaves = |size: &u64| {
            let leaves = local > self.cached || self.lacking > 0;
            (local, self.lacking) = (local - size, self.lacking.saturating_sub(*size));
            leaves
        };
        sizes.take_while(leaves).count()
    }
}

pub(super) fn evict(tier: &Tier, log: &Log, mut room: Room) -> DiskResult<u64> {
    let (mut wal, mut changes, needed) = (Vec::new(), Vec::new(), log.needed_on_disk());
    for (path, known) in &tier.table().files {
        if known.place == Place::Local && known.entry.sealed.is_some() {
            let file = |lsn| (lsn, path.clone(), known.entry.len());
            match log.segment_at(path) {
                Some(start) => wal.extend((start < needed).then(|| file(start))),
                None => changes.extend(changelog::may_leave(path).map(file)),
            }
        }
    }
    // WAL goes first, since logical slots do not read it.
    for mut files in [wal, changes] {
        files.sort();
        files.truncate(room.take(files.iter().map(|(.., size)| *size)));
        if !files.is_empty() {
            tier.save()?;
        }
        for (_, path, _) in files {
            // Under the lock, so that nobody opens the file for writing meanwhile. A crash may undo
            // the removal, which does no harm.
            if let Some(known) = tier.table().files.get_mut(&path) {
                tier.local().remove(&path)?;
                known.place = Place::Away;
            }
        }
    }
    Ok(room.lacking)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_leave_until_the_cache_fits_and_nothing_is_lacking() {
        for (cached, lacking, leaving, left) in [
            (40, 0, 0, 0),
            (39, 0, 1, 0),
            (40, 11, 2, 0),
            (10, 5, 3, 0),
            (40, 45, 4, 5),
        ] {
            let mut room = Room { cached, lacking };
            assert_eq!(
                (room.take([10; 4].into_iter()), room.lacking),
                (leaving, left)
            );
        }
    }
}
