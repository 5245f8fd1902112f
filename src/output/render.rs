//! Turns a change log's entries into a plugin's output, a chunk at a time.
//!
//! Chunks end at the same points whoever renders them and wherever they began: where the log's
//! positions cross a multiple of [`CHUNK_BYTES`]. So readers that start apart come to share them.

mod changes;
mod entries;
mod past;
mod pieces;
mod trial;

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use walrelay_values::Name;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::Request;
use super::announce::Absent;
use super::asking::Inquiry;
use super::chunk::{Chunk, Counts, Cursor};
use super::following::{Streamed, Task, Update};
use super::out::{Framing, Out};
use super::plugin::Plugin;
use super::selection::{Selection, blame, qualified};
use super::tables::Tables;
use crate::storage::changelog::{
    Definition, DefinitionId, Io, Piece, ReadError, ReadResult, Reader,
};
use past::Era;

const CHUNK_BYTES: u64 = 256 << 10;
/// Compressed values can make a chunk's output many times its input.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// About how many times more memory a parsed definition takes than a stored one.
const PARSED_WEIGHT: usize = 8;
/// The most definitions that the rendering of one chunk caches, however many tables a transaction
/// changes.
const MAX_AT_HAND: usize = 4096;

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
    /// Renders one chunk. An error that stops the reader is returned inside it, after the output
    /// that came first. The other errors ask for another try: with the disk, or, for
    /// [`ReadError::Large`], with the reader's [`Reader::max_change_bytes`] lifted. The chunk is void if
    /// `inquiry` then lacks answers.
    fn render(
        &self,
        reader: &mut Reader,
        task: &Task,
        from: Cursor,
        limits: Limits,
        io: Io,
        inquiry: &Inquiry<'_>,
    ) -> ReadResult<Chunk>;
}

/// What a plugin has made of one definition.
struct Known<T> {
    /// `None` for a list of publications, and for a table that is skipped.
    table: Option<T>,
    /// For errors.
    name: Name,
    /// Whether the slot skips a table that the plugin would otherwise get.
    is_skipped: bool,
    /// Those of the reader's publications that the definition shows not to have existed.
    absent: Option<Absent>,
}

impl<T> Known<T> {
    fn table(&self) -> PgResult<&T> {
        self.table
            .as_ref()
            .ok_or_else(|| damaged("it is not a table's"))
    }
}

fn damaged(reason: &str) -> PgError {
    let message = format!("a table's definition in the change log is unusable: {reason}");
    PgError::new(SqlState::DATA_CORRUPTED, message)
}

pub struct Renderer<P: Plugin> {
    plugin: P,
    framing: Framing,
    two_phase: bool,
    selection: Selection,
    tables: Mutex<Tables<Known<P::Table>>>,
    eras: Mutex<Tables<Era>>,
}

impl<P: Plugin> Renderer<P> {
    pub fn new(plugin: P, request: &Request, two_phase: bool) -> Renderer<P> {
        Renderer {
            plugin,
            framing: request.framing,
            selection: request.selection.clone(),
            eras: Mutex::new(Tables::new(Instant::now())),
            two_phase,
            tables: Mutex::new(Tables::new(Instant::now())),
        }
    }

    fn learn(
        &self,
        id: DefinitionId,
        content: &[u8],
        era: Option<&Era>,
    ) -> PgResult<Arc<Known<P::Table>>> {
        let mut stored = Definition::parse(content).ok_or_else(|| damaged("it is malformed"))?;
        era.inspect(|era| self.backdate(&mut stored, era));
        let absent = (stored.publications).map(|names| self.plugin.absent_publications(&names));
        let mut known = Known {
            absent: absent.transpose()?.flatten(),
            table: None,
            name: Name::default(),
            is_skipped: false,
        };
        if let Some(relation) = stored.table {
            known.name = qualified(&relation.namespace, &relation.name);
            match (self.selection.skips(&relation), self.plugin.table(relation)) {
                (true, Ok(table)) if self.plugin.ignores(&table) => known.table = Some(table),
                (true, _) => known.is_skipped = true,
                (false, table) => {
                    known.table = Some(table.map_err(|error| blame(&known.name, error))?)
                }
            }
        }
        let weight = content.len() * PARSED_WEIGHT;
        Ok(self.tables.lock().insert(id, known, weight, Instant::now()))
    }
}

impl<P: Plugin> Render for Renderer<P> {
    fn render(
        &self,
        reader: &mut Reader,
        task: &Task,
        from: Cursor,
        limits: Limits,
        io: Io,
        inquiry: &Inquiry<'_>,
    ) -> ReadResult<Chunk> {
        let mut pass = Pass {
            renderer: self,
            limits,
            io,
            inquiry,
            max_bytes: reader.max_change_bytes,
            cursor: from,
            out: Out::new(self.framing),
            at_hand: HashMap::default(),
            era: None,
            counts: Counts::default(),
            oldest_prepare: Lsn::MAX,
            streamed: Vec::new(),
            updates: Vec::new(),
        };
        if io == Io::Disk {
            pass.out.reserve(CHUNK_BYTES as usize * 5 / 4);
        }
        let rendered = match task {
            Task::Entries(streamed) => {
                pass.streamed.clone_from(streamed);
                pass.entries(reader)
            }
            Task::Piece(piece) => pass.piece(reader, piece),
            Task::Abort(abort) => pass.abort(abort).map_err(ReadError::from),
        };
        let error = match rendered {
            Ok(()) => None,
            Err(ReadError::Failed(error)) => Some(error),
            Err(other) => return Err(other),
        };
        Ok(Chunk {
            output: pass.out.into_output(),
            end: pass.cursor,
            oldest_prepare: pass.oldest_prepare,
            counts: pass.counts,
            updates: pass.updates,
            error,
            lease: Mutex::default(),
        })
    }
}

/// Where the definitions of some changes are to be found.
#[derive(Clone, Copy)]
enum Shelf<'a> {
    Segment(Lsn),
    Piece(&'a Piece),
}

/// The rendering of one chunk.
struct Pass<'a, P: Plugin> {
    renderer: &'a Renderer<P>,
    limits: Limits,
    io: Io,
    inquiry: &'a Inquiry<'a>,
    /// The most that one change may take once it is decompressed.
    max_bytes: usize,
    cursor: Cursor,
    out: Out,
    /// The definitions that this pass has used. Keeping them here avoids a lock on the shared cache
    /// for each change.
    at_hand: HashMap<DefinitionId, Arc<Known<P::Table>>>,
    /// What those were read for, if not for the present.
    era: Option<Arc<Era>>,
    counts: Counts,
    oldest_prepare: Lsn,
    /// The transactions that the reader has been sent pieces of, and not yet the end.
    streamed: Vec<Streamed>,
    updates: Vec<Update>,
}

impl<P: Plugin> Pass<'_, P> {
    /// Empties `at_hand` if it is full. Do not call it between loading a definition and using it.
    #[inline]
    fn tidy(&mut self) {
        if self.at_hand.len() > MAX_AT_HAND {
            self.at_hand.clear();
        }
    }

    /// Returns a definition, and keeps it in `at_hand`.
    #[inline]
    fn fetch(
        &mut self,
        reader: &mut Reader,
        shelf: Shelf<'_>,
        id: DefinitionId,
    ) -> ReadResult<&Known<P::Table>> {
        use std::collections::hash_map::Entry::{Occupied, Vacant};
        let vacant = match self.at_hand.entry(id) {
            Occupied(known) => return Ok(known.into_mut()),
            Vacant(vacant) => vacant,
        };
        let era = self.era.as_deref();
        let key = Era::key(era, id);
        let cached = self.renderer.tables.lock().get(key);
        let known = match (cached, shelf) {
            (Some(known), _) => known,
            (None, Shelf::Segment(start)) => {
                (self.renderer).learn(key, &reader.definition(start, id, self.io)?, era)?
            }
            (None, Shelf::Piece(piece)) => {
                let definition = piece
                    .definition(id)
                    .ok_or_else(|| damaged("it is not listed"))?;
                self.renderer.learn(key, &definition.content, era)?
            }
        };
        Ok(vacant.insert(known))
    }

    fn fetch_all(
        &mut self,
        reader: &mut Reader,
        shelf: Shelf<'_>,
        ids: Vec<DefinitionId>,
    ) -> ReadResult<()> {
        self.tidy();
        (ids.into_iter()).try_for_each(|id| self.fetch(reader, shelf, id).map(drop))
    }

    /// Whether the output so far is enough for a chunk. Fails if it is too much for one.
    #[inline]
    fn is_full(&self) -> ReadResult<bool> {
        if self.out.len() < MAX_OUTPUT_BYTES {
            return Ok(self.inquiry.is_full());
        }
        self.out.check_length()?;
        match self.out.len() - MAX_OUTPUT_BYTES > self.max_bytes {
            true => Err(ReadError::Large),
            false => Ok(true),
        }
    }
}
