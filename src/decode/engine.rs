//! The decoder's steps: reading WAL, checkpoints, recovery, and taking databases on and off.
//!
//! Everything here blocks and nothing waits, so a test can take the place of the thread. After any
//! error the engine is dropped and opened again, which is the same as recovery from a crash.

use std::sync::Arc;

use foldhash::HashMap;
use walrelay_proto::values::Encoding;
use walrelay_proto::wal::{History, Parser};
use walrelay_proto::{Lsn, Oid, PgError, PgResult, SqlState, TimelineId};

use super::database::{Captured, Database};
use super::reassembly::Reassembly;
use super::rewind::rewind;
use super::seeded::Seeded;
use super::state::{self, Coverage, Point, State};
use super::transactions::Transactions;
use crate::catalog::Catalog;
use crate::changelog::{Unsynced, Writer};
use crate::disk::{Dir, DiskResult};
use crate::settings::SharedSettings;
use crate::stats::Stats;
use crate::wal::{Holder, Log, LogReader, Mode, Pin};

/// The most WAL that one step reads.
pub const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Decoded,
    /// All that is flushed, and not held back, has been read.
    Idle,
    /// The log has a new timeline, which the engine must be opened again to follow.
    Forked,
}

pub struct Engine {
    dir: Dir,
    log: Log,
    settings: SharedSettings,
    stats: Stats,
    history: Arc<History>,
    /// As it is on disk.
    state: State,
    reassembly: Reassembly,
    parser: Parser,
    reader: LogReader,
    /// The end of the last record read.
    read: Lsn,
    /// The databases that are decoded need the WAL from here on, should the process end now.
    pin: Option<Pin>,
}

/// A checkpoint whose files are written, and have yet to be synced.
pub struct Checkpoint {
    dir: Dir,
    state: State,
    unsynced: Vec<Unsynced>,
}

/// A checkpoint that is durable.
pub struct Synced(State);

impl Checkpoint {
    /// Can run beside [`Engine::step`], but beside nothing else of the engine.
    pub fn sync(self) -> DiskResult<Synced> {
        self.unsynced.into_iter().try_for_each(Unsynced::sync)?;
        self.state.store(&self.dir)?;
        Ok(Synced(self.state))
    }
}

impl Engine {
    /// Recovers from the last checkpoint, or from an earlier one if a fork has undone that.
    pub fn open(data: &Dir, log: Log, settings: SharedSettings, stats: Stats) -> PgResult<Engine> {
        let dir = data.ensure_sub(state::DIRECTORY)?;
        let (history, layout) = (log.history(), log.layout());
        // Keeps all WAL until it is known how much is needed.
        let pin = log.pin_at_least(Lsn::INVALID, Holder::Decoder);
        let mut state = State::load(&dir)?;
        if state.timeline != history.timeline() {
            rewind(&dir, &mut state, &history, pin.lsn())?;
            state.store(&dir)?;
        }
        state.remove_strays(&dir)?;
        let transactions = Transactions::new(dir.ensure_sub(state::SPILLS)?);
        let has_tables = log.mode() == Mode::Relay;
        let mut engine = Engine {
            reassembly: Reassembly::new(layout.version, has_tables, transactions, stats.clone()),
            parser: Parser::new(layout, Lsn::INVALID),
            reader: log.reader(),
            read: Lsn::INVALID,
            pin: Some(pin),
            dir,
            log,
            settings,
            stats,
            history,
            state,
        };
        if let Some(&point) = engine.state.points.last() {
            engine.recover(point)?;
        }
        engine.pin_wal()?;
        engine.watch_databases();
        Ok(engine)
    }

    fn recover(&mut self, point: Point) -> PgResult<()> {
        let mut from = point.restart;
        for (coverage, mark) in self.state.databases.clone() {
            let oid = coverage.database;
            let writer = Writer::open(self.dir.sub(&state::log_name(oid)), mark, point.decoded)?;
            let mut database =
                Database::new(coverage, writer.beside(self.log.layout().segment_size));
            if self.log.mode() == Mode::Relay && !database.coverage.is_lost() {
                match self.load_catalog(oid, point.restart.max(database.coverage.from)) {
                    Ok(catalog) => {
                        database.catalog_from = catalog.restart_lsn();
                        database.catalog = Some(catalog);
                        from = from.min(database.catalog_from);
                    }
                    Err(error)
                        if matches!(error.code, SqlState::IO_ERROR | SqlState::DISK_FULL) =>
                    {
                        return Err(error);
                    }
                    Err(error) => database.lose(point.decoded, error)?,
                }
            }
            self.reassembly.databases.insert(oid, database);
        }
        (self.reassembly.restart, self.reassembly.decoded) = (point.restart, point.decoded);
        self.read_from(from);
        Ok(())
    }

    fn load_catalog(&self, database: Oid, at: Lsn) -> PgResult<Catalog> {
        let dir = self.dir.sub(&state::catalog_name(database));
        let catalog = Catalog::load(dir, self.log.layout(), at)?;
        self.log.pin(catalog.restart_lsn(), Holder::Decoder)?;
        Ok(catalog)
    }

    fn read_from(&mut self, lsn: Lsn) {
        self.parser = Parser::new(self.log.layout(), lsn);
        self.read = lsn;
    }

    /// Keeps the WAL that recovery from the durable state would read.
    fn pin_wal(&mut self) -> PgResult<()> {
        let restart = self.state.points.last().map(|point| point.restart);
        let needs = self.reassembly.databases.values().filter_map(|database| {
            let at = restart?.max(database.coverage.from);
            Some(database.catalog.as_ref()?.redo_for(at))
        });
        let oldest = needs.chain(restart).min();
        self.pin = oldest
            .map(|lsn| self.log.pin(lsn, Holder::Decoder))
            .transpose()?;
        Ok(())
    }

    /// The timeline that it follows for as long as it is open.
    pub fn timeline(&self) -> TimelineId {
        self.history.timeline()
    }

    /// The entries of all records before this have been published.
    pub fn position(&self) -> Lsn {
        self.read.max(self.reassembly.decoded)
    }

    /// Whether no database has a slot, so that the WAL is not even read.
    pub fn is_idle(&self) -> bool {
        self.reassembly.databases.is_empty()
    }

    /// Whether recovery is still reading WAL that had been decoded.
    fn is_replaying(&self) -> bool {
        !self.is_idle() && self.read < self.reassembly.decoded
    }

    /// How much WAL has been decoded since the last checkpoint.
    pub fn unsaved_bytes(&self) -> u64 {
        let point = self.state.points.last();
        point.map_or(0, |point| self.position().since(point.decoded))
    }

    pub fn databases(&self) -> HashMap<Oid, Captured> {
        let databases = self.reassembly.databases.iter();
        databases
            .map(|(oid, database)| (*oid, database.captured()))
            .collect()
    }

    pub fn coverage(&self, database: Oid) -> Option<Coverage> {
        Some(self.reassembly.databases.get(&database)?.coverage.clone())
    }

    /// Whether [`Engine::databases`] has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        let changed = std::mem::take(&mut self.reassembly.coverage_changed);
        if changed {
            self.watch_databases();
        }
        changed
    }

    fn watch_databases(&self) {
        self.log
            .interest()
            .watch(self.reassembly.databases.keys().copied());
    }

    /// Decodes some of the WAL before `limit`, and publishes its entries.
    pub fn step(&mut self, limit: Lsn) -> PgResult<Step> {
        let flushed = self.log.flushed();
        if flushed.timeline > self.timeline() {
            return Ok(Step::Forked);
        }
        if self.reader.generation() != flushed.generation {
            self.reader = self.log.reader();
        }
        let (at, upto) = (
            self.parser.position(),
            flushed.record_end.min(limit.max(self.reassembly.decoded)),
        );
        // While the log changes timeline, its history can be ahead of what it has published.
        let settled =
            flushed.timeline == self.timeline() && self.reader.generation() == flushed.generation;
        if self.is_idle() || at >= upto || !settled {
            return Ok(Step::Idle);
        }
        let chunk = match self.reader.read_blocking(at, upto, READ_BYTES) {
            Err(_) if self.log.history().timeline() != self.timeline() => return Ok(Step::Forked),
            chunk => chunk?,
        };
        self.reassembly.transactions.max_buffered =
            self.settings.get().logical_decoding_work_mem as usize;
        let (mut input, mut read) = (&chunk.bytes[..], self.read);
        while let Some(record) = self.parser.next(&mut input)? {
            self.reassembly.apply(&record)?;
            read = record.end;
        }
        self.reassembly.publish()?;
        self.read = read;
        self.stats
            .decoder
            .decoded_wal_bytes
            .add(chunk.bytes.len() as u64);
        Ok(Step::Decoded)
    }

    fn finish_replay(&mut self) -> PgResult<()> {
        while self.is_replaying() {
            if self.step(Lsn::INVALID)? != Step::Decoded {
                return Err(super::interrupted());
            }
        }
        Ok(())
    }

    /// Writes out all that has been decoded. `None` if the durable state is as good.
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
        let oldest = self.log.oldest();
        let mut state = self.state.clone();
        state.add_point(point, oldest);
        state.databases.clear();
        let mut unsynced = Vec::new();
        for database in self.reassembly.databases.values_mut() {
            if let Some(catalog) = &mut database.catalog {
                catalog.save()?;
                catalog.prune(oldest)?;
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

    /// Lets go of the WAL and the change log that the checkpoint has made needless.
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

    fn trim(&mut self) -> PgResult<()> {
        for (coverage, mark) in &self.state.databases {
            if let Some(database) = self.reassembly.databases.get_mut(&coverage.database) {
                database.writer.trim(database.needed, *mark)?;
            }
        }
        Ok(())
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

    /// [`Engine::capture`] for a relay's database, be it new or lost. The inner error is the
    /// catalog's own.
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

    /// Says that every transaction that began before the database's capture ended before `lsn`.
    pub fn complete(&mut self, database: Oid, lsn: Lsn) -> PgResult<()> {
        self.finish_replay()?;
        // Entries have not been kept so far.
        let from = lsn.max(self.position());
        if let Some(Database { coverage, .. }) = self.reassembly.databases.get_mut(&database)
            && coverage.complete_from.is_none()
            && !coverage.is_lost()
        {
            let from = from.max(coverage.from);
            coverage.complete_from = Some(from);
            for gap in &mut coverage.gaps {
                gap.until.get_or_insert(from);
            }
            self.reassembly.coverage_changed = true;
        }
        self.checkpoint()
    }

    /// What a new slot's owner should know about columns that cannot be decoded.
    pub fn warnings(&self, database: Oid) -> Vec<PgError> {
        let database = self.reassembly.databases.get(&database);
        let catalog = database.and_then(|database| database.catalog.as_ref());
        catalog.map(Catalog::warnings).unwrap_or_default()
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
