//! Adds what heap records do to tables to their transactions.

use walrelay_proto::heap::{HeapRecord, Truncate, Tuple};
use walrelay_proto::wal::{Contents, Record, RelFile, Rmgr};
use walrelay_proto::{Lsn, Oid, PgError, PgResult, SqlState, Xid};

use super::database::Database;
use super::definitions::Definitions;
use super::transactions::Transaction;
use crate::catalog::{Catalog, Target};
use crate::changelog::{Action, Change, ChangeKind, Row, Stop, Toasted};

/// Shared catalogs belong to no database.
pub const SHARED: Oid = Oid(0);

/// The database whose pages or tables a record changes, if it says.
#[inline]
pub fn database_of(record: &Record<'_>, contents: &Contents<'_>) -> Option<Oid> {
    if let Some(block) = contents.blocks().next() {
        return Some(block.file.database);
    }
    if !matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2) {
        return None;
    }
    match HeapRecord::parse(record, contents) {
        Ok(Some(HeapRecord::Truncate(truncate))) => Some(truncate.database),
        Ok(Some(HeapRecord::NewCid { file, .. })) => Some(file.database),
        _ => None,
    }
}

/// Decodes a heap record of the top-level transaction `top`. A change that cannot be decoded
/// becomes the transaction's fault, which stops slots only if it commits.
#[inline]
pub fn decode(
    record: &Record<'_>,
    contents: &Contents<'_>,
    top: Xid,
    transaction: &mut Transaction,
    database: Option<&mut Database>,
) {
    let decoded = (|| {
        let heap = match HeapRecord::parse(record, contents)? {
            None | Some(HeapRecord::NewCid { .. }) => return Ok(()),
            Some(heap) => heap,
        };
        transaction.wrote = true;
        let Some(Database {
            catalog: Some(catalog),
            definitions,
            ..
        }) = database
        else {
            return Ok(());
        };
        if transaction.fault.is_some() {
            return Ok(());
        }
        let mut decoder = HeapDecoder {
            lsn: record.start,
            origin: contents.origin.unwrap_or_default(),
            top,
            transaction,
            catalog,
            definitions,
        };
        decoder.decode(heap)
    })();
    if let Err(error) = decoded {
        transaction
            .fault
            .get_or_insert((record.xid, stop(record.start, error)));
    }
}

#[cold]
fn stop(lsn: Lsn, error: PgError) -> Box<Stop> {
    let mut stop = Box::new(Stop::from(error));
    stop.reason = format!("could not decode the change at {lsn}: {}", stop.reason);
    if stop.remedy.is_empty() {
        stop.remedy = "Drop the slot and start its consumer from a new snapshot, or do without \
            the transaction by moving the slot past it with pg_replication_slot_advance()."
            .to_owned();
    }
    stop
}

struct HeapDecoder<'a> {
    lsn: Lsn,
    origin: u16,
    top: Xid,
    transaction: &'a mut Transaction,
    catalog: &'a mut Catalog,
    definitions: &'a mut Definitions,
}

impl HeapDecoder<'_> {
    #[inline]
    fn decode(&mut self, heap: HeapRecord<'_>) -> PgResult<()> {
        if matches!(heap, HeapRecord::Confirm { .. }) {
            self.transaction.speculative = None;
            return Ok(());
        }
        // Anything but its confirmation means that a speculative insert met a conflict.
        self.transaction.drop_speculative();
        match heap {
            HeapRecord::Insert(insert) if insert.is_logical() => {
                let offset = self.transaction.body.len();
                if self.row(insert.file, Action::Insert, None, Some(insert.tuple()?))? {
                    self.transaction.toast.clear();
                }
                self.transaction.speculative = insert.is_speculative().then_some(offset);
            }
            HeapRecord::MultiInsert(insert) if insert.is_logical() => {
                for tuple in insert.tuples() {
                    self.row(insert.file, Action::Insert, None, Some(tuple?))?;
                }
                if insert.is_last() {
                    self.transaction.toast.clear();
                }
            }
            HeapRecord::Update(update) => {
                if let Some(new) = update.new_tuple()? {
                    self.row(update.file, Action::Update, update.old_tuple()?, Some(new))?;
                    self.transaction.toast.clear();
                }
            }
            HeapRecord::Delete(delete) if !delete.is_speculative_abort() => {
                self.row(delete.file, Action::Delete, delete.old_tuple()?, None)?;
            }
            HeapRecord::Truncate(truncate) => self.truncate(&truncate)?,
            _ => {}
        }
        Ok(())
    }

    /// Returns whether it was a row, and not a TOAST chunk.
    #[inline]
    fn row(
        &mut self,
        file: RelFile,
        action: Action,
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
    ) -> PgResult<bool> {
        let transaction = &mut *self.transaction;
        let relation = match self.catalog.resolve(file, self.top)? {
            Target::Table(relation) => relation,
            Target::Toast => {
                new.map(|chunk| transaction.toast.add(chunk)).transpose()?;
                return Ok(false);
            }
            Target::Unknown if old.or(new).is_some() => {
                let message = format!("no table is known to have the file number {}", file.number);
                return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
            }
            Target::Ignored | Target::Unknown => return Ok(true),
        };
        let toasted = match new {
            Some(new) => transaction.toast.take_for(relation, new)?,
            None => Vec::new(),
        };
        let forms = self.definitions.of(relation);
        let short = forms.short([old, new]);
        let definition = forms.covering([old, new], Toasted(&toasted))?;
        transaction.body.note_use(definition, action, short);
        transaction.body.push(&Change {
            lsn: self.lsn,
            origin: self.origin,
            kind: ChangeKind::Row(Row {
                action,
                table: definition.id,
                old: old.map(Tuple::bytes),
                new: new.map(Tuple::bytes),
                toasted: Toasted(&toasted),
            }),
        });
        Ok(true)
    }

    fn truncate(&mut self, truncate: &Truncate<'_>) -> PgResult<()> {
        let mut tables = Vec::new();
        for oid in truncate.relations() {
            match self.catalog.resolve_oid(oid, self.top)? {
                Target::Table(relation) => {
                    let forms = self.definitions.of(&relation);
                    let definition = forms.covering([None, None], Toasted::default())?;
                    self.transaction
                        .body
                        .note_use(definition, Action::Truncate, None);
                    tables.push(definition.id);
                }
                Target::Unknown => {
                    let message = format!("no table is known to have the OID {oid}");
                    return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
                }
                Target::Toast | Target::Ignored => {}
            }
        }
        if !tables.is_empty() {
            self.transaction.body.push(&Change {
                lsn: self.lsn,
                origin: self.origin,
                kind: ChangeKind::Truncate {
                    tables,
                    cascade: truncate.cascade,
                    restart_identity: truncate.restart_identity,
                },
            });
        }
        Ok(())
    }
}
