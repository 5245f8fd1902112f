//! Takes a plugin through a change log, a chunk at a time.
//!
//! Chunks end at the same points whoever renders them and wherever they began: where the log's
//! bytes cross a multiple of [`CHUNK_BYTES`]. So readers that start apart come to share them.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use walrelay_wal::heap::Tuple;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::budget::LARGE_BYTES;
use super::chunk::{Chunk, Counts, Cursor};
use super::out::{Framing, Out, Source};
use super::plugin::{Message, Outcome, Plugin, RowChange, Transaction, Truncate, origin_of};
use super::tables::Tables;
use crate::storage::changelog::{
    Change, ChangeKind, Definition, DefinitionId, EntryKind, Found, Invalidated, Io, READ_BYTES,
    ReadError, ReadResult, Reader, Stamp,
};

/// A little less than one read, so that most chunks take only one.
const CHUNK_BYTES: u64 = (READ_BYTES - (8 << 10)) as u64;
/// Compressed values can make a chunk's output many times its input.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// Which entries a reader wants, and how.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Entries whose records start from here on.
    pub from: Lsn,
    pub before: Lsn,
    /// No entry is begun once this many messages have been made.
    pub messages: u64,
    /// A transaction that was prepared earlier is sent at its commit.
    pub two_phase_at: Lsn,
}

impl Limits {
    pub fn from(from: Lsn, two_phase_at: Lsn) -> Limits {
        Limits {
            from,
            before: Lsn::MAX,
            messages: u64::MAX,
            two_phase_at,
        }
    }
}

/// A [`Renderer`] of any plugin.
pub trait Render: Send + Sync {
    /// A failure that is not for the caller to get around is in the chunk. Unless the reader's
    /// [`Reader::max_change_bytes`] is lifted, a chunk that gets large is [`ReadError::Large`].
    fn render(
        &self,
        reader: &mut Reader,
        from: Cursor,
        limits: Limits,
        io: Io,
    ) -> ReadResult<Chunk>;
}

pub struct Renderer<P: Plugin> {
    plugin: P,
    framing: Framing,
    two_phase: bool,
    tables: Mutex<Tables<P::Table>>,
}

impl<P: Plugin> Renderer<P> {
    pub fn new(plugin: P, framing: Framing, two_phase: bool) -> Renderer<P> {
        Renderer {
            plugin,
            framing,
            two_phase,
            tables: Mutex::new(Tables::new(Instant::now())),
        }
    }

    fn table(
        &self,
        reader: &mut Reader,
        segment: Lsn,
        id: DefinitionId,
        io: Io,
    ) -> ReadResult<Arc<P::Table>> {
        if let Some(table) = self.tables.lock().get(id) {
            return Ok(table);
        }
        let stored = reader.definition(segment, id, io)?;
        let relation = Definition::relation(stored).ok_or_else(|| damaged("it is malformed"))?;
        let table = self.plugin.table(relation)?;
        Ok(self
            .tables
            .lock()
            .insert(id, table, stored.len(), Instant::now()))
    }
}

fn damaged(reason: &str) -> PgError {
    let message = format!("a table's definition in the change log is unusable: {reason}");
    PgError::new(SqlState::DATA_CORRUPTED, message)
}

impl<P: Plugin> Render for Renderer<P> {
    fn render(
        &self,
        reader: &mut Reader,
        from: Cursor,
        limits: Limits,
        io: Io,
    ) -> ReadResult<Chunk> {
        let mut pass = Pass {
            renderer: self,
            limits,
            io,
            max_bytes: reader.max_change_bytes,
            cursor: from,
            out: Out::new(self.framing),
            tables: HashMap::default(),
            counts: Counts::default(),
            oldest_prepare: Lsn::MAX,
        };
        if io == Io::Disk {
            pass.out.reserve(CHUNK_BYTES as usize * 5 / 4);
        }
        let error = match pass.run(reader) {
            Ok(()) => None,
            Err(ReadError::Failed(error)) => Some(error),
            Err(other) => return Err(other),
        };
        Ok(Chunk {
            output: pass.out.into_output(),
            end: pass.cursor,
            oldest_prepare: pass.oldest_prepare,
            counts: pass.counts,
            error,
            lease: Mutex::default(),
        })
    }
}

/// The rendering of one chunk.
struct Pass<'a, P: Plugin> {
    renderer: &'a Renderer<P>,
    limits: Limits,
    io: Io,
    /// The most that one change may take once it is decompressed.
    max_bytes: usize,
    cursor: Cursor,
    out: Out,
    /// The tables of the entries so far.
    tables: HashMap<DefinitionId, Arc<P::Table>>,
    counts: Counts,
    oldest_prepare: Lsn,
}

fn crosses(from: u64, to: u64) -> bool {
    from / CHUNK_BYTES != to / CHUNK_BYTES
}

impl<P: Plugin> Pass<'_, P> {
    fn run(&mut self, reader: &mut Reader) -> ReadResult<()> {
        while let Some(found) = reader.entry(&mut self.cursor.place, self.io)? {
            let start = found.entry.at.start;
            let enough = start >= self.limits.before || self.out.messages >= self.limits.messages;
            if enough && self.cursor.within.is_none() {
                break;
            }
            self.cursor.reached = start;
            if start >= self.limits.from && !self.entry(reader, &found)? {
                break;
            }
            if start >= self.limits.from {
                self.invalidate(&found.entry.invalidated);
            }
            let place = std::mem::replace(&mut self.cursor.place, found.next);
            self.cursor.finished = found.entry.at.end;
            let full = self.out.len() >= MAX_OUTPUT_BYTES;
            if full || found.is_spilled() || crosses(place.offset, found.next.offset) {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn invalidate(&mut self, invalidated: &Invalidated) {
        for stale in invalidated.iter() {
            self.renderer.plugin.invalidate(stale, &mut self.out);
        }
    }

    /// Returns whether it came to the entry's end.
    fn entry(&mut self, reader: &mut Reader, found: &Found) -> ReadResult<bool> {
        let Renderer {
            plugin, two_phase, ..
        } = self.renderer;
        let (entry, at) = (&found.entry, &found.entry.at);
        let (prepared, committed) = match &entry.kind {
            EntryKind::Stop(stop) => return Err(stop.to_error().into()),
            _ if plugin.skips_origin(origin_of(at)) => return Ok(true),
            EntryKind::StopAtPrepare(stop, gid) if *two_phase && !plugin.defers(gid) => {
                return Err(stop.to_error().into());
            }
            // If it commits, that has a stop of its own.
            EntryKind::StopAtPrepare(..) | EntryKind::Invalidation => return Ok(true),
            EntryKind::Message => return self.lone_message(reader, found).map(|()| true),
            EntryKind::Commit => return self.transaction(reader, found, at, None),
            EntryKind::Prepare(prepared) => {
                let sent = *two_phase && !plugin.defers(&prepared.gid);
                return Ok(!sent || self.transaction(reader, found, at, Some(&prepared.gid))?);
            }
            EntryKind::CommitPrepared(prepared) => (prepared, true),
            EntryKind::RollbackPrepared(prepared) => (prepared, false),
        };
        if !two_phase || plugin.defers(&prepared.gid) {
            return Ok(!committed || self.transaction(reader, found, at, None)?);
        }
        if committed {
            self.oldest_prepare = self.oldest_prepare.min(prepared.at.start);
            if prepared.at.start < self.limits.two_phase_at
                && !self.transaction(reader, found, &prepared.at, Some(&prepared.gid))?
            {
                return Ok(false);
            }
        }
        let xid = entry.xid;
        self.out.at = Source { lsn: at.end, xid };
        let outcome = Outcome {
            xid,
            committed,
            at,
            prepared,
        };
        plugin.outcome(&outcome, &mut self.out)?;
        Ok(true)
    }

    fn lone_message(&mut self, reader: &mut Reader, found: &Found) -> ReadResult<()> {
        let (Change { lsn, kind, .. }, _) = reader.change(found, 0, self.io)?;
        if let ChangeKind::Message { prefix, content } = kind {
            let xid = found.entry.xid;
            self.out.at = Source { lsn, xid };
            let message = Message {
                lsn,
                prefix,
                content,
            };
            self.renderer
                .plugin
                .message(None, &message, &mut self.out)?;
        }
        Ok(())
    }

    /// Returns whether it came to the transaction's end.
    fn transaction(
        &mut self,
        reader: &mut Reader,
        found: &Found,
        at: &Stamp,
        gid: Option<&[u8]>,
    ) -> ReadResult<bool> {
        let plugin = &self.renderer.plugin;
        let (xid, first) = (found.entry.xid, found.entry.first);
        let begun = self.cursor.within.take();
        let (mut offset, progress) = begun.unwrap_or_default();
        let mut transaction = Transaction {
            xid,
            at,
            gid,
            progress,
        };
        for used in &found.uses {
            if !self.tables.contains_key(&used.table) {
                let table = self
                    .renderer
                    .table(reader, found.next.segment, used.table, self.io)?;
                self.tables.insert(used.table, table);
            }
            if begun.is_none() {
                plugin.check(&self.tables[&used.table], *used)?;
            }
        }
        self.out.at = Source { lsn: first, xid };
        if begun.is_none() {
            plugin.begin(&mut transaction, &mut self.out)?;
        }
        while offset < found.size() {
            let (change, size) = reader.change(found, offset, self.io)?;
            if !plugin.skips_origin(change.origin) {
                self.change(&mut transaction, change)?;
            }
            offset += size;
            if crosses(offset - size, offset) || self.out.len() >= MAX_OUTPUT_BYTES {
                self.out.check_length()?;
                if self.out.len().saturating_sub(LARGE_BYTES) > self.max_bytes {
                    return Err(ReadError::Large);
                }
                if self.out.is_between_messages() {
                    self.cursor.within = Some((offset, transaction.progress));
                    return Ok(false);
                }
            }
        }
        self.out.at.lsn = at.end;
        plugin.end(&mut transaction, &mut self.out)?;
        self.counts.transactions += 1;
        self.counts.bytes += found.size();
        if found.is_spilled() {
            self.counts.spilled_transactions += 1;
            self.counts.spilled_bytes += found.size();
        }
        Ok(true)
    }

    #[inline]
    fn change(&mut self, transaction: &mut Transaction<'_>, change: Change<'_>) -> ReadResult<()> {
        let (plugin, out, lsn) = (&self.renderer.plugin, &mut self.out, change.lsn);
        let table = |id| {
            self.tables
                .get(&id)
                .ok_or_else(|| damaged("it is not listed"))
        };
        out.at.lsn = lsn;
        let sent = match change.kind {
            ChangeKind::Invalidate(invalidated) => {
                self.invalidate(&invalidated);
                Ok(())
            }
            ChangeKind::Message { prefix, content } => plugin.message(
                Some(transaction),
                &Message {
                    lsn,
                    prefix,
                    content,
                },
                out,
            ),
            ChangeKind::Row(row) => {
                let tuple =
                    |bytes: Option<_>| bytes.map(Tuple::parse).transpose().map_err(PgError::from);
                let change = RowChange {
                    action: row.action,
                    old: tuple(row.old)?,
                    new: tuple(row.new)?,
                    toasted: row.toasted,
                    room: Cell::new(Some(self.max_bytes)),
                };
                let sent = plugin.row(transaction, table(row.table)?, &change, out);
                change.room.get().ok_or(ReadError::Large)?;
                sent
            }
            ChangeKind::Truncate {
                tables,
                cascade,
                restart_identity,
            } => {
                let tables = tables.into_iter().map(|id| table(id).cloned());
                let truncate = Truncate {
                    tables: tables.collect::<PgResult<_>>()?,
                    cascade,
                    restart_identity,
                };
                plugin.truncate(transaction, &truncate, out)
            }
        };
        Ok(sent?)
    }
}
