//! The chunks that one reader has rendered and others have yet to send.
//!
//! Readers of one database with the same plugin and options form a group. A chunk is kept until
//! each reader of the group has taken it, it is too old, or newer chunks need the memory. Nobody
//! waits for a slow reader, which renders the chunk again if it is gone.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::asking::Asker;
use super::budget::Budget;
use super::chunk::{Chunk, Cursor};
use super::{Format, Request};
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::storage::changelog::{ChangeLog, Place};

/// The most memory that the kept chunks of all groups take.
const MAX_BYTES: usize = 64 << 20;
/// Older chunks are dropped. One stalled reader would otherwise fill all that memory with its
/// group's chunks.
const MAX_AGE: Duration = Duration::from_secs(30);
/// The most chunks that are rendered from files at once. Each takes a thread.
const MAX_DISK_RENDERINGS: usize = 16;
/// About what a chunk takes besides its output.
const OVERHEAD_BYTES: usize = 512;

/// The readers of one change log in one format. Each holds one reference.
pub(super) struct Group {
    id: u64,
    log: ChangeLog,
    pub format: Format,
}

/// A group, and where a chunk starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64, Place, Option<u64>);

impl Group {
    pub fn key(&self, cursor: &Cursor) -> Key {
        Key(
            self.id,
            cursor.place,
            cursor.within.map(|(offset, _)| offset),
        )
    }
}

/// Whoever locks it while it is empty renders the chunk, and the others wait for that.
pub(super) type Cell = Arc<tokio::sync::Mutex<Option<Arc<Chunk>>>>;

struct Kept {
    cell: Cell,
    age: u64,
    made: Instant,
    bytes: usize,
    /// How many more readers are expected.
    awaited: usize,
    /// The largest number of readers that its group has had since the chunk was made.
    readers: usize,
}

#[derive(Default)]
struct State {
    groups: HashMap<Request, Vec<Weak<Group>>>,
    kept: HashMap<Key, Kept>,
    by_age: BTreeMap<u64, Key>,
    bytes: usize,
    /// The source of unique numbers for groups and chunks.
    counter: u64,
}

impl State {
    fn forget(&mut self, key: Key) {
        if let Some(kept) = self.kept.remove(&key) {
            self.by_age.remove(&kept.age);
            self.bytes -= kept.bytes;
        }
    }

    fn evict(&mut self, now: Instant) {
        while let Some((_, &oldest)) = self.by_age.first_key_value()
            && (self.bytes > MAX_BYTES || now >= self.kept[&oldest].made + MAX_AGE)
        {
            self.forget(oldest);
        }
    }
}

#[derive(Clone)]
pub struct Renderings {
    state: Arc<Mutex<State>>,
    pub(super) disk_turns: Arc<Semaphore>,
    /// As many again for files that only the archive has, so a slow store holds up nobody else.
    pub(super) archive_turns: Arc<Semaphore>,
    pub(super) budget: Budget,
    pub(super) stats: Stats,
    /// Only a relay has one.
    pub(super) asker: Option<Asker>,
}

impl Renderings {
    pub fn new(settings: SharedSettings, stats: Stats, asker: Option<Asker>) -> Renderings {
        Renderings {
            budget: Budget::new(settings, stats.clone()),
            state: Arc::default(),
            disk_turns: Arc::new(Semaphore::new(MAX_DISK_RENDERINGS)),
            archive_turns: Arc::new(Semaphore::new(MAX_DISK_RENDERINGS)),
            stats,
            asker,
        }
    }

    /// Drops old chunks also while nothing is being read. It never ends.
    pub async fn expire(&self) {
        loop {
            tokio::time::sleep(MAX_AGE).await;
            let mut state = self.state.lock();
            state.evict(Instant::now());
            state.kept.shrink_to_fit();
        }
    }

    pub(super) fn join(&self, log: &ChangeLog, format: Format) -> Arc<Group> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let groups = state.groups.get(&format.request).into_iter().flatten();
        if let Some(group) = groups
            .filter_map(Weak::upgrade)
            .find(|group| group.log.is_same(log))
        {
            return group;
        }
        state.counter += 1;
        let request = format.request.clone();
        let (id, log) = (state.counter, log.clone());
        let group = Arc::new(Group { id, log, format });
        state.groups.retain(|_, groups| {
            groups.retain(|group| group.strong_count() > 0);
            !groups.is_empty()
        });
        state
            .groups
            .entry(request)
            .or_default()
            .push(Arc::downgrade(&group));
        group
    }

    /// Drops what was kept for a group that its last reader is leaving.
    pub(super) fn disband(&self, group: &Group) {
        let mut state = self.state.lock();
        let keys = state.kept.keys().filter(|key| key.0 == group.id);
        for key in keys.copied().collect::<Vec<_>>() {
            state.forget(key);
        }
    }

    /// The cell for the chunk at `key`. None is made for a group of one reader.
    pub(super) fn cell(&self, key: Key, readers: usize) -> Option<Cell> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if readers == 1 {
            return state.kept.get(&key).map(|kept| kept.cell.clone());
        }
        let kept = state.kept.entry(key).or_insert_with(|| {
            state.counter += 1;
            state.by_age.insert(state.counter, key);
            state.bytes += OVERHEAD_BYTES;
            Kept {
                cell: Cell::default(),
                age: state.counter,
                made: Instant::now(),
                bytes: OVERHEAD_BYTES,
                awaited: readers,
                readers,
            }
        });
        // Readers have joined since, and they join behind.
        kept.awaited += readers.saturating_sub(kept.readers);
        kept.readers = kept.readers.max(readers);
        Some(kept.cell.clone())
    }

    /// Notes that a reader is done with the cell at `key`, and has added `bytes` to it.
    pub(super) fn taken(&self, key: Key, bytes: usize) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let Some(kept) = state.kept.get_mut(&key) else {
            return;
        };
        kept.awaited -= 1;
        kept.bytes += bytes;
        state.bytes += bytes;
        if kept.awaited == 0 {
            state.forget(key);
        }
        state.evict(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_is_not_kept_for_a_stalled_reader_for_good() {
        let renderings = Renderings::new(
            SharedSettings::new(Default::default()),
            Stats::default(),
            None,
        );
        let key = Key(
            1,
            Place {
                segment: walrelay_wire::Lsn(8),
                offset: 0,
            },
            None,
        );
        renderings.cell(key, 2);
        let mut state = renderings.state.lock();
        let made = state.kept[&key].made;
        state.evict(made);
        assert_eq!(state.bytes, OVERHEAD_BYTES);
        state.evict(made + MAX_AGE);
        assert_eq!((state.bytes, state.kept.len()), (0, 0));
    }
}
