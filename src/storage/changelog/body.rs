//! The changes of one transaction, while it is being put together.
//!
//! They are framed as a change log frames them, so a small body is copied into a segment as it is
//! and a spill file becomes part of the log by being renamed.

use std::sync::Arc;

use foldhash::HashSet;

use super::definition::Definition;
use super::entry::{Action, Change, Extent, Use};
use super::frame::{self, FILE_HEADER_LEN};
use crate::storage::disk::{Dir, DiskResult, Open};

const COPY_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Body {
    /// What follows the spilled part.
    buffer: Vec<u8>,
    spill: Option<Spill>,
    uses: Vec<FirstUse>,
    used: HashSet<Use>,
}

struct FirstUse {
    offset: u64,
    definition: Arc<Definition>,
    action: Action,
    short: Option<u16>,
}

impl FirstUse {
    fn key(&self) -> Use {
        Use {
            table: self.definition.id,
            action: self.action,
            short: self.short,
        }
    }
}

struct Spill {
    dir: Dir,
    name: String,
    /// Without the file's header.
    len: u64,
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
        let is_first = self.used.insert(Use {
            table,
            action,
            short,
        });
        if is_first {
            self.uses.push(FirstUse {
                offset: self.len(),
                definition: definition.clone(),
                action,
                short,
            });
        }
        is_first
    }

    #[inline]
    pub fn push(&mut self, change: &Change<'_>) {
        change.put(&mut self.buffer);
    }

    /// Forgets all that was added since the body was `len` long.
    pub fn truncate(&mut self, len: u64) {
        while let Some(dropped) = self.uses.pop_if(|first| first.offset >= len) {
            self.used.remove(&dropped.key());
        }
        if let Some(spill) = &mut self.spill {
            spill.len = spill.len.min(len);
        }
        self.buffer.truncate((len - self.spilled_len()) as usize);
    }

    /// Moves the buffer to the end of the spill file, which is made in `dir` the first time. The
    /// buffer keeps room for `keep` bytes.
    pub fn spill(
        &mut self,
        dir: &Dir,
        name: impl FnOnce() -> String,
        keep: usize,
    ) -> DiskResult<()> {
        let (spill, file) = match &mut self.spill {
            Some(spill) => {
                let file = spill.dir.open(&spill.name, Open::Write)?;
                (spill, file)
            }
            unspilled => {
                let (dir, name) = (dir.clone(), name());
                let file = dir.open(&name, Open::Create)?;
                file.write_all_at(&frame::file_header(), 0)?;
                (unspilled.insert(Spill { dir, name, len: 0 }), file)
            }
        };
        file.write_all_at(&self.buffer, FILE_HEADER_LEN + spill.len)?;
        spill.len += self.buffer.len() as u64;
        self.buffer.clear();
        self.buffer.shrink_to(keep);
        Ok(())
    }

    pub(super) fn extent(&self) -> Extent {
        Extent {
            len: self.len(),
            spilled: self.is_spilled(),
        }
    }

    pub(super) fn uses(&self) -> impl Iterator<Item = Use> {
        self.uses.iter().map(FirstUse::key)
    }

    pub(super) fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.uses.iter().map(|first| &*first.definition)
    }

    /// The changes, unless they are spilled.
    pub(super) fn inline(&self) -> &[u8] {
        if self.is_spilled() { &[] } else { &self.buffer }
    }

    /// Makes a spilled body the file `name` in `dir`, and leaves this one without it.
    pub(super) fn move_to(&mut self, dir: &Dir, name: &str) -> DiskResult<()> {
        let Some(spill) = &self.spill else {
            return Ok(());
        };
        let file = spill.dir.open(&spill.name, Open::Write)?;
        file.write_all_at(&self.buffer, FILE_HEADER_LEN + spill.len)?;
        file.set_len(FILE_HEADER_LEN + self.len())?;
        spill.dir.rename(&spill.name, dir, name)?;
        self.spill = None;
        Ok(())
    }

    /// Writes a spilled body as the file `name` in `dir`.
    pub(super) fn copy_to(&self, dir: &Dir, name: &str) -> DiskResult<()> {
        let Some(spill) = &self.spill else {
            return Ok(());
        };
        let from = spill.dir.open(&spill.name, Open::Read)?;
        let to = dir.open(name, Open::Create)?;
        let end = FILE_HEADER_LEN + spill.len;
        let mut block = vec![0; COPY_BYTES];
        for offset in (0..end).step_by(COPY_BYTES) {
            let block = &mut block[..(end - offset).min(COPY_BYTES as u64) as usize];
            from.read_exact_at(block, offset)?;
            to.write_all_at(block, offset)?;
        }
        to.write_all_at(&self.buffer, end)
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.spill.take().map(|spill| spill.dir.remove(&spill.name)) {
            tracing::warn!(%error, "could not remove a spill file; the next start will");
        }
    }
}
