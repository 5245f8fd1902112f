//! The changes of one transaction, while it is being put together.
//!
//! They are framed as a change log frames them, so a small body is copied into a segment as it is,
//! and a spill file becomes part of the log by being renamed.

use std::sync::Arc;

use foldhash::HashSet;
use walrelay_wire::{Lsn, Xid};

use super::definition::Definition;
use super::entry::{Action, Change, ChangeKind, Extent, Origin, Use};
use super::spill::{Abort, OpenTransaction, Spill};
use crate::storage::disk::{Dir, DiskResult};

#[derive(Default)]
pub struct Body {
    /// The changes that follow those in the spill file.
    buffer: Vec<u8>,
    spill: Option<Spill>,
    uses: Vec<FirstUse>,
    used: HashSet<Use>,
    has_messages: bool,
    /// The position of the latest change.
    lsn: Lsn,
    /// The replication origin that its changes came from, or zero.
    origin: u16,
}

struct FirstUse {
    offset: u64,
    definition: Arc<Definition>,
    used: Use,
}

impl Body {
    pub fn len(&self) -> u64 {
        self.spilled_len() + self.buffer.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How much of it is in memory.
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    pub fn is_spilled(&self) -> bool {
        self.spill.is_some()
    }

    pub fn origin(&self) -> u16 {
        self.origin
    }

    fn spilled_len(&self) -> u64 {
        self.spill.as_ref().map_or(0, |spill| spill.len)
    }

    /// Says that the next change does `action` to a table, and returns whether it is the first to.
    /// See [`Use::short`].
    #[inline]
    pub fn note_use(
        &mut self,
        definition: &Arc<Definition>,
        action: Action,
        short: Option<u16>,
    ) -> bool {
        let table = definition.id;
        let used = Use {
            table,
            action,
            short,
        };
        let is_first = self.used.insert(used);
        if is_first {
            self.uses.push(FirstUse {
                offset: self.len(),
                definition: definition.clone(),
                used,
            });
        }
        is_first
    }

    #[inline]
    pub fn push(&mut self, change: &Change<'_>) {
        self.has_messages |= matches!(change.kind, ChangeKind::Message { .. });
        (self.lsn, self.origin) = (self.lsn.max(change.lsn), self.origin.max(change.origin));
        change.put(&mut self.buffer);
    }

    /// Rolls a subtransaction back: forgets all that was added since the body was `len` long.
    pub fn truncate(&mut self, len: u64, abort: Abort) {
        while let Some(dropped) = self.uses.pop_if(|first| first.offset >= len) {
            self.used.remove(&dropped.used);
        }
        if let Some(spill) = self.spill.as_mut().filter(|spill| len < spill.len) {
            spill.truncate(len, abort);
        }
        self.buffer.truncate((len - self.spilled_len()) as usize);
    }

    /// Tells the readers that are streaming the transaction that it has rolled back.
    pub fn abort(self, abort: Abort) {
        self.spill.inspect(|spill| spill.abort(abort));
    }

    /// Moves the buffer to the end of the spill file, which is made in `dir` the first time. The
    /// buffer keeps room for `keep` bytes. Does blocking I/O.
    pub fn spill(
        &mut self,
        dir: &Dir,
        name: impl FnOnce() -> String,
        keep: usize,
    ) -> DiskResult<()> {
        if self.spill.is_none() {
            self.spill = Some(Spill::create(dir, name())?);
        }
        self.spilled()?;
        self.buffer.shrink_to(keep);
        Ok(())
    }

    /// If it has a spill file, moves the buffer there and returns the file.
    pub(super) fn spilled(&mut self) -> DiskResult<Option<&mut Spill>> {
        let Some(spill) = &mut self.spill else {
            return Ok(None);
        };
        let known = self.uses.partition_point(|first| first.offset < spill.len);
        let new = self.uses[known..].iter();
        spill.append(
            &self.buffer,
            self.lsn,
            new.map(|first| first.definition.clone()),
        )?;
        self.buffer.clear();
        Ok(Some(spill))
    }

    /// A handle by which readers can follow its spill file, if it has one.
    pub(super) fn follow(
        &mut self,
        xid: Xid,
        origin: Option<Origin>,
    ) -> DiskResult<Option<Arc<OpenTransaction>>> {
        let spill = self.spill.as_mut();
        spill.map(|spill| spill.follow(xid, origin)).transpose()
    }

    pub(super) fn extent(&self) -> Extent {
        Extent {
            len: self.len(),
            spilled: self.is_spilled(),
            only_tables: !self.has_messages,
        }
    }

    pub(super) fn uses(&self) -> impl Iterator<Item = Use> {
        self.uses.iter().map(|first| first.used)
    }

    /// The list of the publications that existed at its first change to a table.
    pub fn first_publications(&self) -> Option<&Definition> {
        let mut uses = self.uses.iter();
        let first = uses.find(|first| first.used.action == Action::Publications)?;
        Some(&first.definition)
    }

    pub(super) fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.uses.iter().map(|first| &*first.definition)
    }

    /// The changes, unless they are spilled.
    pub(super) fn inline(&self) -> &[u8] {
        if self.is_spilled() { &[] } else { &self.buffer }
    }
}
