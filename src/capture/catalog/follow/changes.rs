//! Turns heap records on catalog pages into writes of rows.

use walrelay_wal::heap::{Compressed, HeapRecord, Place, ToastPointer};
use walrelay_wal::{Contents, Record};
use walrelay_wire::{PgResult, Xid};

use super::Catalog;
use crate::capture::catalog::checks;
use crate::capture::catalog::history::{CatalogFile, Step, Write};
use crate::capture::catalog::rows::{Class, DefaultChunk, FilterChunk, OriginChunk, Row, Table};

impl Catalog {
    /// Applies a heap record on a catalog's page.
    pub(super) fn change(
        &mut self,
        record: &Record<'_>,
        contents: &Contents<'_>,
        file: CatalogFile,
        table: Table,
    ) -> PgResult<()> {
        let Some(heap) = HeapRecord::parse(record, contents)? else {
            return Ok(());
        };
        let shelf = self.state.shelf();
        self.pages.revive(&heap, contents, shelf, record.start);
        let old = match &heap {
            // Chunks are forgotten when their transaction ends, so their removal means nothing.
            _ if table.is_toast() => None,
            HeapRecord::Update(update) => Some(update.from),
            HeapRecord::Delete(delete) => Some(delete.place),
            _ => None,
        };
        if let Some(old) = old
            && !self.is_replaying()
            && self.pages.get(file, old).is_none()
        {
            self.reread(file, old)?;
        }
        self.pages.apply(&heap, contents, record.start)?;
        if self.is_replaying() {
            return Ok(());
        }
        let xid = record.xid;
        let known_top = self.state.top_of(xid).or(self.parents.get(&xid).copied());
        let writer = Writer {
            xid,
            top: known_top.or(contents.top_xid).unwrap_or(xid),
            file,
            table,
        };
        match heap {
            HeapRecord::Insert(insert) => self.write(writer, None, Some(insert.place))?,
            HeapRecord::Update(update) => self.write(writer, old, Some(update.to))?,
            HeapRecord::Delete(_) => self.write(writer, old, None)?,
            HeapRecord::MultiInsert(insert) => {
                insert
                    .places()
                    .try_for_each(|place| self.write(writer, None, Some(place)))?;
            }
            _ => {}
        }
        self.store.save_if_due()
    }

    /// Records that the tuple at `old` became the one at `new`.
    fn write(&mut self, writer: Writer, old: Option<Place>, new: Option<Place>) -> PgResult<()> {
        let mut is_whole = true;
        let old = old
            .map(|place| self.row(writer, place, &mut true))
            .transpose()?;
        let new = new
            .map(|place| self.row(writer, place, &mut is_whole))
            .transpose()?;
        if !is_whole {
            // The value was logged before the first redo pointer, so the seed has the row.
            let name = writer.table.name();
            let message = format!("a long value in catalog \"{name}\" cannot be followed");
            let in_seed = self.observed < self.facts.exact_from;
            return if in_seed {
                Ok(())
            } else {
                Err(checks::needs_new_slots(message))
            };
        }
        if let Some(Row::Class(class)) = &new {
            self.follow_rewrite(class);
        }
        let [old, mut new] = [old, new].map(|row| row.map(Row::entries).unwrap_or_default());
        let gone = old
            .iter()
            .filter(|(key, _)| new.iter().all(|(kept, _)| kept != key));
        let mut writes: Vec<_> = gone.map(|(key, _)| (*key, None)).collect();
        new.retain(|entry| !old.contains(entry));
        writes.extend(new.into_iter().map(|(key, row)| (key, Some(row))));
        for (key, row) in writes {
            let write = Write {
                lsn: self.observed,
                xid: writer.xid,
                key,
                row,
            };
            self.step(Step::Write {
                top: writer.top,
                write,
            });
        }
        Ok(())
    }

    /// `VACUUM FULL` and `CLUSTER` of a catalog first make a table whose `relrewrite` names it. That
    /// table's file will be the catalog's, so it is followed from here on.
    fn follow_rewrite(&mut self, class: &Class) {
        let table = Table::from_oid(class.relrewrite).filter(|table| !table.is_shared());
        let Some(table) = table.filter(|_| self.observed >= self.facts.files_from) else {
            return;
        };
        // A mapped catalog's row has no file number. A new file is named after the OID.
        let number = if class.relfilenode.0 == 0 {
            class.oid
        } else {
            class.relfilenode
        };
        let file = CatalogFile::of(table, number);
        if self.state.table_in(file).is_none() {
            self.step(Step::Track(file, table));
        }
    }

    fn row(&self, writer: Writer, place: Place, is_whole: &mut bool) -> PgResult<Row> {
        let layout = self
            .layouts
            .iter()
            .find(|layout| layout.table == writer.table);
        let (Some(layout), Some(tuple)) = (layout, self.pages.get(writer.file, place)) else {
            return Err(checks::missed_image(writer.table, self.observed));
        };
        layout.read(tuple, |pointer| {
            let (view, id) = (self.state.view(writer.top), pointer.value);
            let chunks: Vec<&[u8]> = match writer.table {
                Table::PublishedRel => view
                    .under::<FilterChunk>(id)
                    .map(|chunk| &*chunk.chunk_data)
                    .collect(),
                Table::AttributeDefault => view
                    .under::<DefaultChunk>(id)
                    .map(|chunk| &*chunk.chunk_data)
                    .collect(),
                Table::Origin => view
                    .under::<OriginChunk>(id)
                    .map(|chunk| &*chunk.chunk_data)
                    .collect(),
                // The body or the library of a function. No known type's is as long as that.
                _ => return Ok(None),
            };
            let value = join(&chunks, pointer)?;
            // Few readers want a default, so one that is lost must not stop the others.
            let can_lack =
                writer.table == Table::AttributeDefault && self.observed >= self.facts.exact_from;
            *is_whole &= value.is_some() || can_lack;
            Ok(value)
        })
    }
}

/// Joins the chunks that a transaction wrote ahead of a row. `None` if some are lacking.
fn join(chunks: &[&[u8]], pointer: ToastPointer) -> PgResult<Option<Vec<u8>>> {
    let stored = chunks.concat();
    if stored.len() != pointer.stored_size as usize {
        return Ok(None);
    }
    if !pointer.is_compressed() {
        return Ok(Some(stored));
    }
    let mut value = Vec::new();
    Compressed(&stored).decompress(&mut value)?;
    Ok(Some(value))
}

/// The transaction that changes a catalog, and that catalog.
#[derive(Clone, Copy)]
struct Writer {
    xid: Xid,
    top: Xid,
    file: CatalogFile,
    table: Table,
}
