//! Warns of what would stop a slot as soon as DDL creates it, and so before any row does.
//!
//! After DDL a database's tables are all checked again, since one type or publication can concern
//! any number of them. That takes at most a twentieth of the time.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use walrelay_wire::{Oid, PgResult};

use super::Logical;
use crate::capture::catalog::Warnings;

/// Lets the statements of a migration be dealt with together.
const PAUSE: Duration = Duration::from_secs(1);
/// How many times as long as a check took the pause after it is at least.
const REST: u32 = 19;
/// A check also takes long if it waits behind the decoder's other work.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The messages for each database.
pub(super) type Obstacles = parking_lot::Mutex<HashMap<Oid, HashSet<String>>>;

impl Logical {
    /// How many things would stop a slot, for each of a relay's databases that has been checked.
    pub fn obstacle_counts(&self) -> Vec<(String, usize)> {
        let known = self.0.obstacles.lock().clone();
        let count =
            |(database, found): (Oid, HashSet<_>)| Some((self.name_of(database)?, found.len()));
        known.into_iter().filter_map(count).collect()
    }

    fn name_of(&self, database: Oid) -> Option<String> {
        let view = self.0.decoder.view();
        view.borrow().databases.get(&database)?.name.clone()
    }

    pub(super) async fn watch_for_obstacles(&self) {
        // A primary has no tables.
        if self.0.defaults.is_none() {
            return;
        }
        let decoder = &self.0.decoder;
        let (mut position, mut view) = (decoder.subscribe_position(), decoder.view());
        loop {
            let started = Instant::now();
            let databases = HashSet::from_iter(view.borrow_and_update().databases.keys().copied());
            (self.0.obstacles.lock()).retain(|database, _| databases.contains(database));
            let mut checking = Duration::ZERO;
            if !databases.is_empty() {
                // A decoder that fails loads the catalogs again, and all then count as changed.
                for database in decoder.take_redefined().await.unwrap_or_default() {
                    drop(self.check_tables(database).await);
                    checking = started.elapsed();
                }
            }
            tokio::time::sleep(PAUSE.max(checking * REST).min(LONGEST_PAUSE)).await;
            tokio::select! {
                _ = position.changed(), if !databases.is_empty() => {}
                _ = view.changed() => {}
            }
        }
    }

    async fn check_tables(&self, database: Oid) -> PgResult<()> {
        let found = self
            .0
            .decoder
            .warnings(database, Warnings::of_tables())
            .await?;
        let name = self.name_of(database).unwrap_or_default();
        let found = self.readable(database, &name, found).await;
        let now = found
            .iter()
            .map(|warning| warning.message.clone())
            .collect();
        let before = self
            .0
            .obstacles
            .lock()
            .insert(database, now)
            .unwrap_or_default();
        for new in found
            .iter()
            .filter(|warning| !before.contains(&warning.message))
        {
            let (obstacle, remedy) = (&new.message, new.hint.as_deref().unwrap_or_default());
            tracing::warn!(database = ?name, ?obstacle, remedy, "the schema has something that can stop a slot");
        }
        Ok(())
    }
}
