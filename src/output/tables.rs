//! What a plugin has worked out about tables, kept by definition for one group of readers.
//!
//! After DDL a table's old definition is rarely used again. Unused entries are therefore swept out
//! when a new one is added. If one is needed after all, it is read from the change log again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::storage::changelog::DefinitionId;

/// A definition goes once it has not been used for one whole such period.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// The cache is emptied when it passes this many tables, or the next constant's bytes.
const MAX_TABLES: usize = 128 << 10;
const MAX_BYTES: usize = 256 << 20;

pub struct Tables<T> {
    known: HashMap<DefinitionId, Known<T>>,
    bytes: usize,
    swept: Instant,
}

struct Known<T> {
    table: Arc<T>,
    bytes: usize,
    /// Whether it has been used since the last sweep.
    used: bool,
}

impl<T> Tables<T> {
    pub fn new(now: Instant) -> Tables<T> {
        Tables {
            known: HashMap::default(),
            bytes: 0,
            swept: now,
        }
    }

    pub fn get(&mut self, id: DefinitionId) -> Option<Arc<T>> {
        let known = self.known.get_mut(&id)?;
        known.used = true;
        Some(known.table.clone())
    }

    /// Returns the table that is kept, which is another reader's if that one came first.
    pub fn insert(&mut self, id: DefinitionId, table: T, bytes: usize, now: Instant) -> Arc<T> {
        if let Some(table) = self.get(id) {
            return table;
        }
        if now >= self.swept + SWEEP_INTERVAL {
            self.known
                .retain(|_, known| std::mem::take(&mut known.used));
            self.bytes = self.known.values().map(|known| known.bytes).sum();
            self.swept = now;
        }
        if self.known.len() >= MAX_TABLES || self.bytes + bytes > MAX_BYTES {
            *self = Tables::new(now);
        }
        let table = Arc::new(table);
        let known = Known {
            table: table.clone(),
            bytes,
            used: true,
        };
        self.known.insert(id, known);
        self.bytes += bytes;
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_fills_up_to_its_bounds_and_no_further() {
        for (bytes, room) in [(1, MAX_TABLES), (MAX_BYTES / 10, 10), (2 * MAX_BYTES, 1)] {
            let now = Instant::now();
            let mut tables = Tables::new(now);
            let sizes = (0..3 * room as u64).map(|id| {
                tables.insert(DefinitionId(id), (), bytes, now);
                tables.known.len()
            });
            assert_eq!(sizes.max(), Some(room));
        }
    }

    #[test]
    fn steady_ddl_leaves_only_what_is_in_use() {
        let (start, busy) = (Instant::now(), DefinitionId(0));
        let mut tables = Tables::new(start);
        tables.insert(busy, (), 100, start);
        for second in 1..1000 {
            tables.insert(
                DefinitionId(second),
                (),
                100,
                start + Duration::from_secs(second),
            );
            assert!(tables.get(busy).is_some());
            assert!(tables.known.len() as u64 <= 1 + 2 * SWEEP_INTERVAL.as_secs());
            assert_eq!(tables.bytes, 100 * tables.known.len());
        }
    }
}
