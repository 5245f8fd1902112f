//! Starts decoding a database when it gets its first slot, and stops when its last is dropped.
//!
//! Each change is durable before its call returns, so no slot outlives its database's change log.

use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use walrelay_values::Encoding;
use walrelay_wire::{Lsn, Oid, PgResult, Xid};

use super::Engine;
use crate::capture::decode::database::Database;
use crate::capture::decode::seeded::Seeded;
use crate::capture::decode::state::{self, Coverage};
use crate::pgclient::Upstream;
use crate::storage::changelog::Writer;

impl Engine {
    /// Tells the catalogs that were loaded where to get WAL that the relay lacks.
    pub fn with_upstream(mut self, upstream: Option<&Upstream>) -> Engine {
        for database in self.reassembly.databases.values_mut() {
            if let (Some(catalog), Some(upstream)) = (&mut database.catalog, upstream) {
                catalog.set_upstream(upstream.clone());
            }
        }
        self
    }

    /// Whether a step over new WAL could wait for the upstream.
    pub fn may_wait_for_upstream(&self) -> bool {
        let databases = self.reassembly.databases.values();
        let mut catalogs = databases.filter_map(|database| database.catalog.as_ref());
        catalogs.any(|catalog| catalog.may_wait_for_upstream())
    }

    /// Starts decoding a primary's database. Slots can start in it after [`Engine::complete`].
    pub fn capture(&mut self, database: Oid) -> PgResult<()> {
        self.finish_replay()?;
        if !self.reassembly.databases.contains_key(&database) {
            let from = match self.is_idle() {
                true => self.log.flushed().record_end,
                false => self.position(),
            };
            self.add(database, Encoding::UTF8, from)?;
        }
        self.checkpoint()
    }

    /// [`Engine::capture`] for a relay's database, whether it is new or its decoding had stopped.
    /// The inner error concerns only this database, and leaves the engine usable.
    pub fn capture_seeded(&mut self, mut seeded: Seeded) -> PgResult<PgResult<()>> {
        self.finish_replay()?;
        let position = if self.is_idle() {
            seeded.position
        } else {
            self.position()
        };
        let encoding = match seeded
            .advance(position)
            .and_then(|()| seeded.catalog.encoding())
        {
            Ok(encoding) => encoding,
            Err(error) => return Ok(Err(error)),
        };
        let database = self.add(seeded.database, encoding, seeded.position)?;
        database.catalog_from = seeded.position;
        database.catalog = Some(seeded.catalog);
        self.checkpoint().map(Ok)
    }

    fn add(&mut self, oid: Oid, encoding: Encoding, from: Lsn) -> PgResult<&mut Database> {
        if self.is_idle() {
            self.read_from(from);
            (self.reassembly.restart, self.reassembly.decoded) = (from, from);
        }
        let mut coverage = Coverage {
            database: oid,
            encoding,
            from,
            complete_from: None,
            gaps: Vec::new(),
            dated: None,
        };
        let writer = match self.reassembly.databases.remove(&oid) {
            Some(lost) => {
                coverage.gaps = lost.coverage.gaps;
                // A gap at `from` would read as a loss of the new catalogs.
                coverage.from = coverage
                    .gaps
                    .iter()
                    .fold(from, |from, gap| from.max(gap.from + 1));
                lost.writer
            }
            None => Writer::create(self.dir.ensure_sub(&state::log_name(oid))?, from)?,
        };
        self.reassembly.coverage_changed = true;
        let entry = self.reassembly.databases.entry(oid);
        Ok(entry.or_insert(Database::new(
            coverage,
            writer.beside(self.log.layout().segment_size),
        )))
    }

    /// Lets slots start at `lsn` or later. The caller knows that every transaction which was open
    /// when decoding of the database began has ended by then.
    pub fn complete(&mut self, database: Oid, lsn: Lsn) -> PgResult<()> {
        self.finish_replay()?;
        // No entry has gone to the change log so far, so no slot can start earlier.
        let from = lsn.max(self.position());
        if let Some(Database { coverage, .. }) = self.reassembly.databases.get_mut(&database)
            && coverage.complete_from.is_none()
            && !coverage.is_lost()
        {
            let from = from.max(coverage.from);
            coverage.complete_from = Some(from);
            coverage.dated = Some((from, SystemTime::now().into()));
            for gap in &mut coverage.gaps {
                gap.until.get_or_insert(from);
            }
            self.reassembly.coverage_changed = true;
        }
        self.checkpoint()
    }

    /// Returns those of `xids` that are not open at the decoder's position: they have ended, or
    /// have logged nothing yet.
    pub fn not_open(&mut self, mut xids: HashSet<Xid>) -> PgResult<HashSet<Xid>> {
        self.finish_replay()?;
        xids.retain(|&xid| !self.reassembly.transactions.is_open(xid));
        Ok(xids)
    }

    /// Keeps each database's changes from the position given, and drops the other databases.
    pub fn retain(&mut self, needs: &HashMap<Oid, Lsn>) -> PgResult<()> {
        let databases = &mut self.reassembly.databases;
        let dropped: Vec<_> = databases
            .extract_if(|oid, _| !needs.contains_key(oid))
            .map(|(oid, _)| oid)
            .collect();
        for (oid, database) in databases.iter_mut() {
            database.needed = needs[oid];
        }
        if !dropped.is_empty() {
            self.reassembly.coverage_changed = true;
            self.state
                .databases
                .retain(|(coverage, _)| needs.contains_key(&coverage.database));
            if self.is_idle() {
                self.state.points.clear();
                self.reassembly.transactions.clear();
                self.reassembly.publish()?;
            }
            self.state.store(&self.dir)?;
            for oid in dropped {
                self.dir.remove_sub(&state::log_name(oid))?;
                self.dir.remove_sub(&state::catalog_name(oid))?;
            }
            self.pin_wal()?;
        }
        self.trim()
    }
}
