//! The decoder's steps: recovery and reading WAL here, [`checkpoint`]s, and the [`capture`] of
//! databases.
//!
//! These calls do blocking I/O but never wait for a task or a timer, so tests drive them without
//! the decoder's thread. After any error the caller drops the engine and opens a new one, which
//! recovers as it would from a crash.

mod capture;
mod checkpoint;
mod history;

use std::sync::Arc;

pub use checkpoint::Synced;
use foldhash::HashMap;
pub use history::Present;
use walrelay_wal::{History, PAGE_SIZE, Parser};
use walrelay_wire::{Cause, Lsn, Oid, PgResult, TimelineId};

use super::database::{Captured, Database};
use super::reassembly::Reassembly;
use super::rewind::rewind;
use super::state::{self, Coverage, Point, State};
use super::transactions::Transactions;
use super::{Frontier, OutputLimit, READ_BYTES};
use crate::capture::catalog::{Catalog, Warnings};
use crate::settings::SharedSettings;
use crate::stats::{ReadSource, Stats};
use crate::storage::changelog::Writer;
use crate::storage::disk::Dir;
use crate::storage::wal::{Chunk, Holder, Log, LogReader, Mode, Pin};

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
    /// The content of `logical/state`, as last stored.
    state: State,
    reassembly: Reassembly,
    parser: Parser,
    reader: LogReader,
    /// The end of the last record read.
    read: Lsn,
    /// No entry past this has been published, by this engine or by those before it in the process.
    furthest: Lsn,
    /// The databases that are decoded need the WAL from here on, should the process end now.
    pin: Option<Pin>,
}

impl Engine {
    /// Recovers from the last checkpoint, or from an earlier one if a fork has undone that.
    pub fn open(data: &Dir, log: Log, settings: SharedSettings, stats: Stats) -> PgResult<Engine> {
        let dir = data.ensure_sub(state::DIRECTORY)?;
        let (history, layout) = (log.history(), log.layout());
        // Keeps all WAL until it is known how much is needed.
        let pin = log.pin_at_least(Lsn::INVALID, Holder::Decoder);
        let mut state = State::load(&dir)?;
        for (coverage, _) in &state.databases {
            if log.mode() == Mode::Relay && !coverage.is_lost() {
                Catalog::check_files(dir.sub(&state::catalog_name(coverage.database)))?;
            }
        }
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
            furthest: Lsn::INVALID,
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
                let at = point.restart.max(database.coverage.from);
                match self.load_catalog(oid, at) {
                    Ok(catalog) => {
                        database.catalog_from = catalog.replay_from(at);
                        database.catalog = Some(catalog);
                        // A parser can start at any page, but `at` need not be a record's start.
                        from = from.min(database.catalog_from.align_down(PAGE_SIZE));
                    }
                    Err(error) if error.is(Cause::Io) || error.is(Cause::DiskFull) => {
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
        let catalog = Catalog::load(dir, &self.log, at)?;
        self.log.pin(catalog.replay_from(at), Holder::Decoder)?;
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
            Some(database.catalog.as_ref()?.replay_from(at))
        });
        let oldest = needs.chain(restart).min();
        self.pin = oldest
            .map(|lsn| self.log.pin(lsn, Holder::Decoder))
            .transpose()?;
        Ok(())
    }

    /// The timeline that this engine reads. A fork needs a new engine.
    pub fn timeline(&self) -> TimelineId {
        self.history.timeline()
    }

    /// The entries of all records before this have been published.
    pub fn position(&self) -> Lsn {
        self.read.max(self.reassembly.decoded)
    }

    /// The furthest position that any engine of this process has published.
    pub fn frontier(&self) -> Frontier {
        Frontier {
            history: self.history.clone(),
            lsn: self.furthest.max(self.position()),
        }
    }

    /// Takes over the frontier of the engine that this one replaces, as far as a fork has left it.
    pub fn after(mut self, before: &Frontier) -> Engine {
        let fork = before.history.divergence(&self.history);
        self.furthest = before.lsn.min(fork.unwrap_or(Lsn::MAX));
        self
    }

    /// Whether no database has a slot, so that the WAL is not even read.
    pub fn is_idle(&self) -> bool {
        self.reassembly.databases.is_empty()
    }

    /// Whether the engine is still rereading WAL from before its checkpoint, to rebuild the
    /// transactions that were open then.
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

    /// See [`Catalog::add_warnings`].
    pub fn add_warnings(&mut self, database: Oid, warnings: &mut Warnings) {
        let database = self.reassembly.databases.get_mut(&database);
        match database.and_then(|database| database.catalog.as_mut()) {
            Some(catalog) => catalog.add_warnings(warnings),
            None => warnings.next = None,
        }
    }

    /// See [`Catalog::take_redefined`].
    pub fn take_redefined(&mut self) -> Vec<Oid> {
        let databases = self.reassembly.databases.iter_mut();
        let redefined = databases.filter_map(|(oid, database)| {
            database.catalog.as_mut()?.take_redefined().then_some(*oid)
        });
        redefined.collect()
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
    pub fn step(&mut self, limit: OutputLimit) -> PgResult<Step> {
        let flushed = self.log.flushed();
        if flushed.timeline > self.timeline() {
            return Ok(Step::Forked);
        }
        if self.reader.generation() != flushed.generation {
            self.reader = self.log.reader();
        }
        let (at, upto) = (
            self.parser.position(),
            flushed
                .record_end
                .min(limit.end().max(self.reassembly.decoded)),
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
        // Noted first, since a step that fails can have published some of its entries.
        self.furthest = self.furthest.max(at + chunk.bytes.len() as u64);
        let read = self.decode(&chunk)?;
        self.reassembly.publish()?;
        self.read = read;
        self.pin.iter().for_each(|pin| pin.has_read(read));
        (self.stats.decoder.decoded_wal_bytes).add(chunk.bytes.len() as u64);
        Ok(Step::Decoded)
    }

    /// Returns the end of the last record read.
    fn decode(&mut self, chunk: &Chunk) -> PgResult<Lsn> {
        let (parser, reassembly) = (&mut self.parser, &mut self.reassembly);
        // What is still in memory was checked on its way into the log, or was made here.
        parser.trust(chunk.source == ReadSource::Memory);
        let (mut input, mut read) = (&chunk.bytes[..], self.read);
        loop {
            let ignored = |database, xid| reassembly.ignores(database, xid);
            read = parser.skim(&mut input, ignored).unwrap_or(read);
            let Some(record) = parser.next(&mut input)? else {
                return Ok(read);
            };
            reassembly.apply(&record)?;
            read = record.end;
        }
    }

    fn finish_replay(&mut self) -> PgResult<()> {
        while self.is_replaying() {
            if self.step(OutputLimit::Closed)? != Step::Decoded {
                return Err(super::interrupted());
            }
        }
        Ok(())
    }
}
