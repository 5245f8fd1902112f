//! Replays WAL over a database's newly read catalogs, from the seed's redo pointer up to the
//! decoder's position. Most of that runs on another thread, so that other databases do not wait.

use walrelay_wal::Parser;
use walrelay_wire::{Lsn, Oid, PgResult};

use super::{READ_BYTES, state, tables};
use crate::capture::catalog::{Catalog, Seed};
use crate::storage::disk::Dir;
use crate::storage::wal::{Log, LogReader, Pin};

pub struct Seeded {
    pub(super) database: Oid,
    pub(super) catalog: Catalog,
    /// The end of the last record that the catalog has seen.
    pub(super) position: Lsn,
    parser: Parser,
    reader: LogReader,
    _pin: Pin,
}

impl Seeded {
    /// Stores the seed in the data directory, and replays WAL until it is exact. Does blocking I/O.
    pub fn new(data: &Dir, log: &Log, seed: Seed) -> PgResult<Seeded> {
        let dir = data
            .sub(state::DIRECTORY)
            .ensure_sub(&state::catalog_name(seed.database))?;
        let catalog = Catalog::create(dir, log, seed.base, seed.upstream)?;
        let mut seeded = Seeded {
            database: seed.database,
            position: seed.redo,
            parser: Parser::new(log.layout(), seed.redo),
            reader: log.reader(),
            catalog,
            _pin: seed.pin,
        };
        seeded.advance(seed.lsn)?;
        Ok(seeded)
    }

    /// Shows the catalog the records up to `upto`, which is flushed. Does blocking I/O.
    pub fn advance(&mut self, upto: Lsn) -> PgResult<()> {
        while self.parser.position() < upto {
            let chunk = self
                .reader
                .read_blocking(self.parser.position(), upto, READ_BYTES)?;
            let mut input = &chunk.bytes[..];
            while let Some(record) = self.parser.next(&mut input)? {
                let contents = record.contents()?;
                let owner = tables::database_of(&record, &contents);
                if owner.is_none_or(|owner| owner == self.database || owner == tables::SHARED) {
                    self.catalog.observe(&record, &contents)?;
                }
                self.position = record.end;
            }
        }
        Ok(())
    }
}
