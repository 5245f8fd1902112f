//! The files in `wal/`, under PostgreSQL's names.
//!
//! The log is one run of bytes. A segment that holds a fork is stored once, under the newer
//! timeline, and serves both. No segment is ever reused, so pages that `sendfile` left in a
//! socket's queue stay right.

use walrelay_wal::{History, Layout, PAGE_SIZE, Parser, Record, SegmentSize, WalError};
use walrelay_wire::{Lsn, TimelineId};

use super::stored::HISTORY;
use crate::storage::disk::{Dir, DiskError, DiskResult, Open, OpenFile};

pub const DIRECTORY: &str = "wal";
/// The directory for WAL that a fork discarded. It is kept for the operator, and never read or
/// removed.
pub const ABANDONED: &str = "abandoned";
pub(super) const BLOCK_BYTES: usize = 256 * 1024;
/// Linux caches a file in pieces as large as the writes that filled it, and each later flush goes
/// over a whole piece.
const ZERO_BYTES: usize = 32 * 1024;

pub(super) struct Segments {
    root: Dir,
    dir: Dir,
    layout: Layout,
}

/// Why a scan ended early.
pub(super) enum Fault {
    Invalid(WalError),
    /// There is no file for this position.
    Missing(Lsn),
    Disk(DiskError),
}

impl Segments {
    pub fn new(root: &Dir, layout: Layout) -> Segments {
        Segments {
            root: root.clone(),
            dir: root.sub(DIRECTORY),
            layout,
        }
    }

    pub fn create(&self, timeline: TimelineId, history: &[u8]) -> DiskResult<()> {
        self.root.ensure_sub(DIRECTORY)?;
        if history.is_empty() {
            Ok(())
        } else {
            self.store_history(timeline, history)
        }
    }

    pub fn dir(&self) -> &Dir {
        &self.dir
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn size(&self) -> SegmentSize {
        self.layout.segment_size
    }

    /// The file that holds `lsn`.
    pub fn name(&self, history: &History, lsn: Lsn) -> String {
        let last = self.size().end(lsn).saturating_sub(1);
        self.size().file_name(history.timeline_at(last), lsn)
    }

    /// Each segment file's name and first position.
    pub fn list(&self) -> DiskResult<Vec<(String, Lsn)>> {
        let names = self.dir.list()?.into_iter();
        Ok(names
            .filter_map(|name| {
                self.size()
                    .parse_file_name(&name)
                    .map(|(_, start)| (name, start))
            })
            .collect())
    }

    pub fn history_file(&self, timeline: TimelineId) -> DiskResult<Option<Vec<u8>>> {
        self.dir.load(&History::file_name(timeline), HISTORY)
    }

    pub fn store_history(&self, timeline: TimelineId, content: &[u8]) -> DiskResult<()> {
        self.dir
            .store(&History::file_name(timeline), HISTORY, &content.to_vec())
    }

    pub fn history(&self, timeline: TimelineId) -> DiskResult<History> {
        let path = self.dir.join(&History::file_name(timeline));
        match self.history_file(timeline)? {
            None if timeline == TimelineId(1) => Ok(History::first()),
            None => Err(DiskError::missing(&path)),
            Some(content) => {
                History::parse(timeline, &content).map_err(|error| DiskError::damaged(&path, error))
            }
        }
    }

    /// Writes zeros from `offset` to the end of a segment.
    pub fn zero(&self, file: &OpenFile, mut offset: u64) -> DiskResult<()> {
        let zeros = vec![0; ZERO_BYTES];
        while offset < self.size().bytes() {
            let len = ZERO_BYTES - offset as usize % ZERO_BYTES;
            file.write_all_at(&zeros[..len], offset)?;
            offset += len as u64;
        }
        Ok(())
    }

    /// Feeds `parser` the stored WAL up to `upto`, and shows `visit` each record.
    pub fn scan(
        &self,
        history: &History,
        parser: &mut Parser,
        upto: Lsn,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Result<(), Fault> {
        let mut block = vec![0; BLOCK_BYTES];
        while parser.position() < upto {
            let at = parser.position();
            let file = match self.dir.open(&self.name(history, at), Open::Read) {
                Err(error) if error.is_not_found() => return Err(Fault::Missing(at)),
                file => file.map_err(Fault::Disk)?,
            };
            let end = upto.min(self.size().end(at));
            while parser.position() < end {
                let at = parser.position();
                let wanted = BLOCK_BYTES.min(end.since(at) as usize);
                let read = file
                    .read_at(&mut block[..wanted], self.size().offset(at))
                    .map_err(Fault::Disk)?;
                if read == 0 {
                    return Err(Fault::Invalid(WalError::new(at, "the file ends early")));
                }
                let mut input = &block[..read];
                while let Some(record) = parser.next(&mut input).map_err(Fault::Invalid)? {
                    visit(&record);
                }
            }
        }
        Ok(())
    }

    /// The error for a fault in WAL that was synced.
    pub fn damage(&self, history: &History, fault: Fault) -> DiskError {
        match fault {
            Fault::Invalid(error) => {
                DiskError::damaged(&self.dir.join(&self.name(history, error.at)), error)
            }
            Fault::Missing(at) => self.missing(history, at),
            Fault::Disk(error) => error,
        }
    }

    /// The error for the loss of the segment that holds `lsn`.
    pub fn missing(&self, history: &History, lsn: Lsn) -> DiskError {
        DiskError::missing(&self.dir.join(&self.name(history, lsn)))
    }

    /// Clears away the segment files that are not part of `history`. Those with WAL move to
    /// `abandoned/`, unless they have left the disk.
    pub fn set_strays_aside(&self, history: &History) -> DiskResult<()> {
        for (name, start) in self.list()? {
            if name == self.name(history, start) {
                continue;
            }
            if self.dir.away(&name).is_none() && self.has_own_wal(&name, history)? {
                let abandoned = self.root.ensure_sub(ABANDONED)?;
                // A timeline can be left, rejoined and left again.
                let taken = abandoned
                    .list()?
                    .iter()
                    .filter(|taken| taken.starts_with(&name))
                    .count();
                let new_name = if taken == 0 {
                    name.clone()
                } else {
                    format!("{name}.{taken}")
                };
                self.dir.rename(&name, &abandoned, &new_name)?;
                tracing::warn!(file = %abandoned.join(&new_name).display(), "set WAL of an abandoned timeline aside");
            } else {
                self.dir.remove(&name)?;
            }
        }
        Ok(())
    }

    /// Whether a stray file has WAL past the point at which `history` leaves its timeline.
    fn has_own_wal(&self, name: &str, history: &History) -> DiskResult<bool> {
        let fork = self
            .size()
            .parse_file_name(name)
            .and_then(|(timeline, start)| Some(history.end_of(timeline)?.at.since(start)));
        let mut page = [0; PAGE_SIZE as usize];
        self.dir
            .open(name, Open::Read)?
            .read_at(&mut page, fork.unwrap_or(0))?;
        Ok(page.iter().any(|&byte| byte != 0))
    }
}
