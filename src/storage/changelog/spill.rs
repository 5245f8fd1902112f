//! The file of a transaction that is too large for memory, and how readers follow it as it grows.
//!
//! The decoder appends blocks, and takes some back when a subtransaction rolls back. While a reader
//! follows the file, no byte of it is overwritten. So a [`Piece`] can be read without a lock, and
//! holds what the transaction held when the piece was taken.

use std::ops::Range;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use walrelay_wire::{Lsn, Timestamp, Xid};

use super::block::{Blocks, Span};
use super::definition::{Definition, DefinitionId};
use super::entry::Origin;
use super::frame::{self, FILE_HEADER_LEN};
use crate::storage::disk::{Dir, DiskResult, Open, OpenFile};

const COPY_BYTES: usize = 1 << 20;
/// How many blocks a reader takes at a time.
const PIECE_BLOCKS: usize = 4;

/// The record that rolled a transaction or a subtransaction back. A crash logs none, and gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Abort {
    pub lsn: Lsn,
    pub time: Timestamp,
}

/// How far a transaction had come when the change log last published its entries. A reader that
/// has sent those entries may send this much of the transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reached {
    pub len: u64,
    /// The position of its last change, or of its abort.
    pub lsn: Lsn,
    pub aborted: Option<Abort>,
}

#[derive(Default)]
struct State {
    blocks: Blocks,
    now: Reached,
    published: Reached,
    /// The length that each rollback of a subtransaction cut it back to.
    rollbacks: Vec<(u64, Abort)>,
    published_rollbacks: usize,
    /// It has committed or been prepared, so it has an entry and gets no more changes.
    has_entry: bool,
    definitions: HashMap<DefinitionId, Arc<Definition>>,
}

/// The decoder's side of the file. Dropping it removes the file, unless the change log has taken it.
pub(super) struct Spill {
    dir: Dir,
    name: Option<String>,
    /// The length of the changes in it.
    pub len: u64,
    /// Where the next block goes.
    stored: u64,
    state: Arc<Mutex<State>>,
    open: Weak<OpenTransaction>,
}

impl Spill {
    pub fn create(dir: &Dir, name: String) -> DiskResult<Spill> {
        frame::write_header(&dir.open(&name, Open::Create)?)?;
        Ok(Spill {
            dir: dir.clone(),
            name: Some(name),
            len: 0,
            stored: FILE_HEADER_LEN,
            state: Arc::default(),
            open: Weak::new(),
        })
    }

    /// It is opened for each use, because thousands of transactions can have a file.
    fn file(&self, mode: Open) -> DiskResult<OpenFile> {
        self.dir
            .open(self.name.as_deref().unwrap_or_default(), mode)
    }

    /// Appends changes up to the position `lsn`, with the definitions that they are the first to use.
    pub fn append(
        &mut self,
        frames: &[u8],
        lsn: Lsn,
        definitions: impl Iterator<Item = Arc<Definition>>,
    ) -> DiskResult<()> {
        let blocks = Blocks::write(&self.file(Open::Write)?, &mut self.stored, self.len, frames)?;
        self.len += frames.len() as u64;
        let mut state = self.state.lock();
        state.blocks.0.extend(blocks.0);
        (state.now.len, state.now.lsn) = (self.len, lsn);
        (state.definitions).extend(definitions.map(|definition| (definition.id, definition)));
        Ok(())
    }

    /// Takes back the changes past `len`.
    pub fn truncate(&mut self, len: u64, abort: Abort) {
        let mut state = self.state.lock();
        state.blocks.truncate(len);
        (self.len, state.now.len) = (len, len);
        state.published.len = state.published.len.min(len);
        // The log holds one reference. A reader that takes another now has yet to get this lock.
        match self.open.strong_count() > 1 {
            true => state.rollbacks.push((len, abort)),
            false => self.stored = state.blocks.stored_end(),
        }
    }

    /// Says that the transaction has rolled back, unless it has an entry.
    pub fn abort(&self, abort: Abort) {
        let mut state = self.state.lock();
        if !state.has_entry && state.now.aborted.is_none() {
            (state.now.aborted, state.now.lsn) = (Some(abort), state.now.lsn.max(abort.lsn));
        }
    }

    pub fn follow(&mut self, xid: Xid, origin: Option<Origin>) -> DiskResult<Arc<OpenTransaction>> {
        let open = Arc::new(OpenTransaction {
            xid,
            origin,
            file: self.file(Open::Read)?,
            state: self.state.clone(),
        });
        self.open = Arc::downgrade(&open);
        Ok(open)
    }

    /// Ends the file with its index, and returns its length.
    fn close(&self) -> DiskResult<u64> {
        let mut index = Vec::new();
        let mut state = self.state.lock();
        state.has_entry = true;
        state.blocks.put(&mut index);
        drop(state);
        let file = self.file(Open::Write)?;
        let len = frame::write_index(&file, self.stored, &index)?;
        file.set_len(len).map(|()| len)
    }

    /// Makes this the file `name` in `dir`, and returns its length.
    pub fn move_to(&mut self, dir: &Dir, name: &str) -> DiskResult<u64> {
        let len = self.close()?;
        (self.dir).rename(self.name.as_deref().unwrap_or_default(), dir, name)?;
        self.name = None;
        Ok(len)
    }

    /// Writes a copy as the file `name` in `dir`, and returns its length.
    pub fn copy_to(&self, dir: &Dir, name: &str) -> DiskResult<u64> {
        let len = self.close()?;
        let (from, to) = (self.file(Open::Read)?, dir.open(name, Open::Create)?);
        let mut buffer = vec![0; COPY_BYTES];
        for offset in (0..len).step_by(COPY_BYTES) {
            let part = &mut buffer[..(len - offset).min(COPY_BYTES as u64) as usize];
            from.read_exact_at(part, offset)?;
            to.write_all_at(part, offset)?;
        }
        Ok(len)
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.abort(Abort::default());
        if let Some(Err(error)) = self.name.take().map(|name| self.dir.remove(&name)) {
            tracing::warn!(%error, "could not remove a spill file; the next start will");
        }
    }
}

/// A large transaction that readers may stream before it ends. It stays readable after its end.
pub struct OpenTransaction {
    pub xid: Xid,
    /// The server that it is being replayed from.
    pub origin: Option<Origin>,
    file: OpenFile,
    state: Arc<Mutex<State>>,
}

/// What a reader needs to know of an [`OpenTransaction`], all from one moment.
pub struct Status {
    pub published: Reached,
    /// Its final length, once it has an entry.
    pub final_len: Option<u64>,
    pub aborted: Option<Abort>,
    /// The first rollback of a subtransaction that the reader has not seen, and the length it left.
    pub rollback: Option<(u64, Abort)>,
    /// Whether every entry that comes before any of these aborts has been published.
    pub are_aborts_published: bool,
}

impl OpenTransaction {
    pub fn status(&self, seen_rollbacks: usize) -> Status {
        let state = self.state.lock();
        // An abort without a record counts only once it is published, because a decoder that
        // recovers from an error also drops its open transactions.
        let logged = state.now.aborted.filter(|abort| abort.lsn != Lsn::INVALID);
        Status {
            published: state.published,
            final_len: state.has_entry.then_some(state.now.len),
            aborted: logged.or(state.published.aborted),
            rollback: state.rollbacks.get(seen_rollbacks).copied(),
            are_aborts_published: state.published.aborted == state.now.aborted
                && state.published_rollbacks == state.rollbacks.len(),
        }
    }

    /// The first few blocks of `range`. `None` if there has been a rollback that the reader has not
    /// seen, since the range may now hold other changes.
    pub fn piece(self: &Arc<Self>, range: Range<u64>, seen_rollbacks: usize) -> Option<Piece> {
        let state = self.state.lock();
        let next = |span: &Span| state.blocks.find(span.end, range.end);
        let spans = std::iter::successors(state.blocks.find(range.start, range.end), next);
        let spans: Vec<_> = spans.take(PIECE_BLOCKS).collect();
        let range = range.start..spans.last()?.end;
        (state.rollbacks.len() == seen_rollbacks).then(|| Piece {
            transaction: self.clone(),
            range,
            spans,
        })
    }

    /// Lets readers see how far it has come. Returns whether that is news, and whether it has ended.
    pub(super) fn publish(&self) -> (bool, bool) {
        let state = &mut *self.state.lock();
        let before = (state.published, state.published_rollbacks);
        (state.published, state.published_rollbacks) = (state.now, state.rollbacks.len());
        let is_news = before != (state.published, state.published_rollbacks);
        (is_news, state.has_entry || state.now.aborted.is_some())
    }
}

/// Some changes of an [`OpenTransaction`].
#[derive(Clone)]
pub struct Piece {
    pub transaction: Arc<OpenTransaction>,
    pub range: Range<u64>,
    spans: Vec<Span>,
}

impl Piece {
    pub fn definition(&self, id: DefinitionId) -> Option<Arc<Definition>> {
        self.transaction.state.lock().definitions.get(&id).cloned()
    }

    pub(super) fn file(&self) -> &OpenFile {
        &self.transaction.file
    }

    pub(super) fn span(&self, offset: u64) -> Option<Span> {
        self.spans.iter().find(|span| offset < span.end).copied()
    }
}
