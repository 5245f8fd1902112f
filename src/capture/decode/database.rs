//! One database that has logical slots: its change log, and in a relay its catalogs.

use walrelay_wal::{Contents, Record};
use walrelay_wire::{Cause, Lsn, PgError, PgResult, Xid};

use super::definitions::Definitions;
use super::state::{Coverage, Gap};
use crate::capture::catalog::Catalog;
use crate::storage::changelog::{
    Body, ChangeLog, Entry, EntryKind, Invalidated, Stamp, Stop, Writer,
};
use crate::storage::disk::DiskResult;

pub struct Database {
    pub coverage: Coverage,
    pub writer: Writer,
    /// `None` on a primary, and once decoding of the database has stopped.
    pub catalog: Option<Catalog>,
    /// The catalog is shown the records from here on.
    pub catalog_from: Lsn,
    pub definitions: Definitions,
    /// The oldest position that a slot may ask for.
    pub needed: Lsn,
}

/// What the decoder publishes about a database, for the readers of its slots.
#[derive(Clone)]
pub struct Captured {
    pub coverage: Coverage,
    pub log: ChangeLog,
    /// In a relay, as of when this was published.
    pub name: Option<String>,
}

impl Database {
    pub fn new(coverage: Coverage, writer: Writer) -> Database {
        Database {
            coverage,
            writer,
            catalog: None,
            catalog_from: Lsn::MAX,
            definitions: Definitions::default(),
            needed: Lsn::INVALID,
        }
    }

    /// Whether the record at `lsn` is decoded.
    #[inline]
    pub fn decodes(&self, lsn: Lsn) -> bool {
        lsn >= self.coverage.from && !self.coverage.is_lost()
    }

    /// Whether a transaction that ends at `lsn` was decoded from its start, and so goes to the log.
    #[inline]
    pub fn delivers(&self, lsn: Lsn) -> bool {
        self.coverage.open_from().is_some_and(|from| lsn >= from)
    }

    /// Applies a record to the catalog history. Returns whether [`Database::captured`] has changed.
    /// It returns only errors that a retry may get past: any other stops this database's slots.
    #[inline]
    pub fn observe(
        &mut self,
        record: &Record<'_>,
        contents: &Contents<'_>,
        decoded: Lsn,
    ) -> PgResult<bool> {
        if record.start >= self.catalog_from
            && let Some(catalog) = &mut self.catalog
            && let Err(error) = catalog.observe(record, contents)
        {
            if error.is(Cause::Io) || error.is(Cause::DiskFull) {
                return Err(error);
            }
            self.lose(record.start.max(decoded), error)?;
            return Ok(true);
        }
        Ok(self.catalog.as_mut().is_some_and(Catalog::take_renamed))
    }

    /// Stops every slot of the database at `lsn`.
    #[cold]
    pub fn lose(&mut self, lsn: Lsn, error: PgError) -> DiskResult<()> {
        let (database, lsn) = (self.coverage.database, lsn.max(self.coverage.from));
        tracing::error!(%database, %lsn, "logical decoding of a database has stopped: {error}");
        let stop = Stop::from(error);
        let entry = Entry {
            kind: EntryKind::Stop(Box::new(stop.clone())),
            xid: Xid::INVALID,
            first: lsn,
            invalidated: Invalidated::default(),
            at: Stamp {
                start: lsn,
                end: lsn + 1,
                ..Stamp::default()
            },
        };
        self.catalog = None;
        self.coverage.gaps.push(Gap {
            from: lsn,
            until: None,
            stop,
        });
        self.writer.append(&entry, Body::default())?;
        self.writer.publish()
    }

    pub fn captured(&self) -> Captured {
        let catalog = self.catalog.as_ref();
        Captured {
            coverage: self.coverage.clone(),
            log: self.writer.log().clone(),
            name: catalog.map(|catalog| catalog.database_name().to_string()),
        }
    }
}
