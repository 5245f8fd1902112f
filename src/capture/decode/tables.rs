//! Adds what heap records do to tables to their transactions.

use std::sync::Arc;

use walrelay_values::relation::{PAST_A_STOP, Relation, RelationKind};
use walrelay_wal::body::named_database;
use walrelay_wal::heap::{HeapRecord, Truncate, Tuple};
use walrelay_wal::{Contents, Record, RelFile, Rmgr};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState, Xid};

use super::database::Database;
use super::definitions::Definitions;
use super::speculative::Unconfirmed;
use super::transactions::Transaction;
use crate::capture::catalog::{Catalog, Target};
use crate::storage::changelog::{Action, Change, ChangeKind, Invalidated, Row, Stop, Toasted};

/// Shared catalogs belong to no database.
pub const SHARED: Oid = Oid(0);

/// The database whose pages or tables a record changes, if it says.
#[inline]
pub fn database_of(record: &Record<'_>, contents: &Contents<'_>) -> Option<Oid> {
    if let Some(block) = contents.blocks().next() {
        return Some(block.file.database);
    }
    if !matches!(record.rmgr, Rmgr::HEAP | Rmgr::HEAP2) {
        return named_database(record, contents.main);
    }
    match HeapRecord::parse(record, contents) {
        Ok(Some(HeapRecord::Truncate(truncate))) => Some(truncate.database),
        Ok(Some(HeapRecord::NewCid { file, .. })) => Some(file.database),
        _ => None,
    }
}

/// Decodes a heap record, or an extension's, of the top-level transaction `top`. A change that
/// cannot be decoded becomes the transaction's fault, which stops slots only if it commits.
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
            None if record.rmgr.is_custom() => None,
            None | Some(HeapRecord::NewCid { .. }) => return Ok(()),
            heap => heap,
        };
        transaction.wrote |= heap.is_some();
        transaction.has_unknown_changes |= heap.is_none() && contents.blocks().next().is_none();
        let Some(mut decoder) = HeapDecoder::new(record.start, top, transaction, database) else {
            return Ok(());
        };
        (decoder.origin, decoder.xid) = (contents.origin.unwrap_or_default(), record.xid);
        match heap {
            Some(heap) => decoder.decode(heap),
            None => (contents.blocks()).try_for_each(|block| decoder.unknown_change(block.file)),
        }
    })();
    if let Err(error) = decoded {
        transaction
            .fault
            .get_or_insert((record.xid, stop(record.start, error)));
    }
}

/// Takes the records of an extension that name no page for changes to each table that has another
/// access method than `heap`. PostgreSQL would have that extension decode them.
#[cold]
pub fn blame_unknown_changes(
    lsn: Lsn,
    top: Xid,
    transaction: &mut Transaction,
    database: Option<&mut Database>,
) {
    let Some(mut decoder) = HeapDecoder::new(lsn, top, transaction, database) else {
        return;
    };
    let tables = decoder.catalog.tables_outside_heap(top);
    let blamed = tables.into_iter().try_for_each(|oid| {
        if let Target::Table(relation) = decoder.catalog.resolve_oid(oid, top)? {
            decoder.note_unknown_change(&relation);
        }
        Ok(())
    });
    if let Err(error) = blamed {
        transaction.fault = Some((top, stop(lsn, error)));
    }
}

#[cold]
fn stop(lsn: Lsn, error: PgError) -> Box<Stop> {
    let mut stop = Box::new(Stop::from(error));
    stop.reason = format!("could not decode the change at {lsn}: {}", stop.reason);
    if stop.remedy.is_empty() {
        stop.remedy = PAST_A_STOP.to_owned();
    }
    stop
}

struct HeapDecoder<'a> {
    lsn: Lsn,
    origin: u16,
    /// The transaction or subtransaction that wrote the record, and its top-level transaction.
    xid: Xid,
    top: Xid,
    transaction: &'a mut Transaction,
    catalog: &'a mut Catalog,
    definitions: &'a mut Definitions,
}

/// Whether a row counts at once, or only when its transaction confirms it.
#[derive(Clone, Copy)]
enum Standing {
    Final,
    Speculative,
}

impl<'a> HeapDecoder<'a> {
    /// `None` if the database has no catalogs to decode by, or the transaction already has a fault.
    #[inline]
    fn new(
        lsn: Lsn,
        top: Xid,
        transaction: &'a mut Transaction,
        database: Option<&'a mut Database>,
    ) -> Option<HeapDecoder<'a>> {
        let database = database.filter(|_| transaction.fault.is_none())?;
        transaction.database = Some(database.coverage.database);
        Some(HeapDecoder {
            lsn,
            origin: 0,
            xid: top,
            top,
            transaction,
            catalog: database.catalog.as_mut()?,
            definitions: &mut database.definitions,
        })
    }

    #[inline]
    fn decode(&mut self, heap: HeapRecord<'_>) -> PgResult<()> {
        use Standing::{Final, Speculative};
        match heap {
            HeapRecord::Insert(insert) if insert.is_logical() => {
                let standing = if insert.is_speculative() {
                    Speculative
                } else {
                    Final
                };
                if self.row(
                    insert.file,
                    Action::Insert,
                    None,
                    Some(insert.tuple()?),
                    standing,
                )? {
                    self.transaction.toast.clear();
                }
            }
            HeapRecord::Confirm { file } => {
                if let Some(insert) = self.transaction.speculative.take(file) {
                    let body = self.transaction.body_at(self.lsn);
                    if body.note_use(&insert.definition, Action::Insert, insert.short) {
                        self.note_publications();
                    }
                    self.transaction.body.push(&insert.change());
                }
            }
            HeapRecord::Delete(delete) if delete.is_speculative_abort() => {
                self.transaction.speculative.take(delete.file);
            }
            HeapRecord::MultiInsert(insert) if insert.is_logical() => {
                for tuple in insert.tuples() {
                    self.row(insert.file, Action::Insert, None, Some(tuple?), Final)?;
                }
                if insert.is_last() {
                    self.transaction.toast.clear();
                }
            }
            HeapRecord::Update(update) => {
                if let Some(new) = update.new_tuple()? {
                    self.row(
                        update.file,
                        Action::Update,
                        update.old_tuple()?,
                        Some(new),
                        Final,
                    )?;
                    self.transaction.toast.clear();
                }
            }
            HeapRecord::Delete(delete) => {
                self.row(
                    delete.file,
                    Action::Delete,
                    delete.old_tuple()?,
                    None,
                    Final,
                )?;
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
        standing: Standing,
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
        let is_publishable = relation.kind != RelationKind::MaterializedView;
        let forms = self.definitions.of(relation);
        let short = forms.short([old, new]);
        let definition = forms.covering([old, new], Toasted(&toasted));
        if let (Standing::Speculative, Some(new)) = (standing, new) {
            transaction.speculative.push(Unconfirmed {
                xid: self.xid,
                file,
                lsn: self.lsn,
                origin: self.origin,
                definition: definition.clone(),
                short,
                tuple: new.bytes().to_vec(),
                toasted,
            });
            return Ok(true);
        }
        let table = definition.id;
        if transaction
            .body_at(self.lsn)
            .note_use(definition, action, short)
            && is_publishable
        {
            self.note_publications();
        }
        self.transaction.body.push(&Change {
            lsn: self.lsn,
            origin: self.origin,
            xid: self.xid,
            kind: ChangeKind::Row(Row {
                action,
                table,
                old: old.map(Tuple::bytes),
                new: new.map(Tuple::bytes),
                toasted: Toasted(&toasted),
            }),
        });
        Ok(true)
    }

    /// Records which publications exist at the next change. A reader that names another is warned,
    /// or stopped.
    #[inline]
    fn note_publications(&mut self) {
        let names = self.catalog.publication_names(self.top);
        let definition = self.definitions.of_publications(names);
        (self.transaction.body).note_use(definition, Action::Publications, None);
    }

    /// An extension's record changed a page of this file.
    #[cold]
    fn unknown_change(&mut self, file: RelFile) -> PgResult<()> {
        if let Target::Table(relation) = self.catalog.resolve(file, self.top)?.clone() {
            self.note_unknown_change(&relation);
        }
        Ok(())
    }

    /// Has the transaction stop the slots that read this table.
    fn note_unknown_change(&mut self, relation: &Arc<Relation>) {
        let forms = self.definitions.of(relation);
        let definition = forms.covering([None, None], Toasted::default());
        self.transaction.wrote = true;
        let body = &mut self.transaction.body;
        if body.note_use(definition, Action::Unknown, None) {
            // A use is rolled back with the change that follows it, so it needs one of its own.
            body.push(&Change {
                lsn: self.lsn,
                origin: 0,
                xid: Xid::INVALID,
                kind: ChangeKind::Invalidate(Invalidated::default()),
            });
        }
    }

    fn truncate(&mut self, truncate: &Truncate<'_>) -> PgResult<()> {
        let mut tables = Vec::new();
        for oid in truncate.relations() {
            match self.catalog.resolve_oid(oid, self.top)? {
                Target::Table(relation) => {
                    let forms = self.definitions.of(&relation);
                    let definition = forms.covering([None, None], Toasted::default());
                    self.transaction
                        .body_at(self.lsn)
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
            self.note_publications();
            self.transaction.body.push(&Change {
                xid: self.xid,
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
