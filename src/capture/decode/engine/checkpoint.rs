//! Makes what has been decoded durable, and then unpins the WAL that it came from.
//!
//! The state file is stored only after every file that it refers to has been synced.

use std::collections::BTreeMap;

mod room;

use walrelay_wire::{Lsn, Oid, PgResult};

use super::Engine;
use crate::capture::decode::state::{Point, State};
use crate::storage::changelog::Unsynced;
use crate::storage::disk::{Dir, DiskResult};

/// A checkpoint whose files are written, and have yet to be synced.
pub struct Checkpoint {
    dir: Dir,
    state: State,
    unsynced: Vec<Unsynced>,
}

/// A checkpoint that is durable.
pub struct Synced(State);

impl Checkpoint {
    /// Does blocking I/O. Meanwhile [`Engine::step`] may run, but no other method of the engine.
    pub fn sync(self) -> DiskResult<Synced> {
        self.unsynced.into_iter().try_for_each(Unsynced::sync)?;
        self.state.store(&self.dir)?;
        Ok(Synced(self.state))
    }
}

impl Engine {
    pub(in crate::capture::decode) fn points(&self) -> &[Point] {
        &self.state.points
    }

    /// Writes out all that has been decoded. `None` if no database is decoded, or recovery has yet
    /// to pass the last checkpoint.
    pub fn begin_checkpoint(&mut self) -> PgResult<Option<Checkpoint>> {
        if self.is_idle() || self.is_replaying() {
            return Ok(None);
        }
        let decoded = self.position();
        let restart = self.reassembly.transactions.oldest().unwrap_or(decoded);
        let point = Point {
            timeline: self.history.timeline_at(decoded.saturating_sub(1)),
            decoded,
            restart,
        };
        let oldest = self.log.rewindable_from();
        let mut state = self.state.clone();
        state.add_point(point, oldest);
        state.databases.clear();
        state.oldest = self.oldest_segments();
        let mut unsynced = Vec::new();
        for database in self.reassembly.databases.values_mut() {
            if let Some(catalog) = &mut database.catalog {
                // A newly read catalog can be ahead of the decoder.
                catalog.save(decoded.max(database.catalog_from))?;
                // Pruning writes a copy of the catalogs before it frees anything.
                if !self.log.is_short_of_space() {
                    catalog.prune(oldest)?;
                }
            }
            database.definitions.prune();
            let (mark, files) = database.writer.flush()?;
            state.databases.push((database.coverage.clone(), mark));
            unsynced.push(files);
        }
        state
            .databases
            .sort_by_key(|(coverage, _)| coverage.database);
        let dir = self.dir.clone();
        Ok(Some(Checkpoint {
            dir,
            state,
            unsynced,
        }))
    }

    /// Unpins the WAL, and removes the change log, that recovery and the slots no longer need.
    pub fn finish_checkpoint(&mut self, Synced(state): Synced) -> PgResult<()> {
        self.state = state;
        self.pin_wal()?;
        self.trim()
    }

    pub fn checkpoint(&mut self) -> PgResult<()> {
        match self.begin_checkpoint()? {
            Some(checkpoint) => self.finish_checkpoint(checkpoint.sync()?),
            None => Ok(()),
        }
    }

    fn oldest_segments(&self) -> BTreeMap<Oid, Lsn> {
        let databases = self.reassembly.databases.iter();
        databases
            .map(|(oid, database)| (*oid, database.writer.log().start()))
            .collect()
    }

    pub fn trim(&mut self) -> PgResult<()> {
        let before = self.oldest_segments();
        self.trim_logs()?;
        let after = self.oldest_segments();
        if after != before {
            self.state.oldest = after;
            match self.state.store(&self.dir) {
                // The next checkpoint stores it, and only the name in an error depends on it.
                Err(error) if error.is_full() => {}
                stored => stored?,
            }
        }
        Ok(())
    }
}
