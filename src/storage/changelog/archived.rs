//! A change log's side of the archive: what a snapshot takes of it, and segments that are away.
//!
//! Of such a segment the log holds only an *outline*: where it ends, and which files of definitions
//! it uses. The archive's index has that as the file's note. So neither a start nor the log's memory
//! grows by more than that for each segment, and a reader fetches the index when it gets there.

use parking_lot::MutexGuard;
use walrelay_wire::{Lsn, Timestamp};

use super::segment::{FileName, Segment, Step};
use super::{ChangeLog, Io, Mark, ReadError, ReadResult, State};
use crate::storage::archive::Snapshot;
use crate::storage::disk::{Dir, DiskError, DiskResult, Open, OpenFile};

/// Adds the log in `dir`, which is at `path` in the data directory, as it was at `mark`, when it
/// held the entries before `decoded`. Its writer must be at rest. Does blocking I/O.
pub fn add_to(
    snapshot: &mut Snapshot,
    (dir, path): (&Dir, &str),
    mark: Mark,
    decoded: Lsn,
) -> DiskResult<()> {
    for name in dir.list()? {
        let path = format!("{path}/{name}");
        match FileName::parse(&name) {
            Some(FileName::Segment(start) | FileName::Definitions(start))
                if start == mark.segment =>
            {
                snapshot.add_file(&path)?;
            }
            Some(FileName::Segment(start)) if start < mark.segment => {
                snapshot.add_sealed(&path, note)
            }
            Some(FileName::Definitions(start)) if start < mark.segment => {
                snapshot.add_sealed(&path, |_| Ok(Vec::new()));
            }
            Some(FileName::Changes(lsn)) if lsn < decoded => {
                snapshot.add_sealed(&path, |_| Ok(Vec::new()));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Where the sealed file at `path` starts, if it is one that may leave the disk. Definitions stay,
/// since new entries use them.
pub fn may_leave(path: &str) -> Option<Lsn> {
    match FileName::parse(path.rsplit('/').next()?)? {
        FileName::Segment(start) | FileName::Changes(start) => Some(start),
        FileName::Definitions(_) => None,
    }
}

fn note(file: &OpenFile) -> DiskResult<Vec<u64>> {
    let outline = Segment::load(file)?.to_outline();
    let (next, last) = (outline.next.unwrap_or_default(), outline.last);
    let numbers = [
        next.0,
        last.lsn.0,
        last.offset,
        last.bytes,
        last.time.0 as u64,
    ];
    Ok((numbers
        .into_iter()
        .chain(outline.definition_files().map(|file| file.0)))
    .collect())
}

impl Segment {
    /// The index of the full segment at `start`, or its outline if it is away. Does blocking I/O.
    pub(super) fn open(dir: &Dir, start: Lsn) -> DiskResult<Segment> {
        let name = FileName::Segment(start).text();
        let Some(note) = dir.away(&name) else {
            return Segment::load(&dir.open(&name, Open::Read)?);
        };
        let [next, lsn, offset, bytes, time, ref files @ ..] = note[..] else {
            let reason = "its index was damaged when it was archived";
            return Err(DiskError::damaged(&dir.join(&name), reason));
        };
        let last = Step {
            lsn: Lsn(lsn),
            offset,
            bytes,
            time: Timestamp(time as i64),
            summary_at: 0,
        };
        Ok(Segment::outline(
            last,
            Some(Lsn(next)),
            files.iter().copied().map(Lsn),
        ))
    }

    fn outline(last: Step, next: Option<Lsn>, files: impl Iterator<Item = Lsn>) -> Segment {
        let mut segment = Segment::default();
        (segment.last, segment.next, segment.outline) = (last, next, Some(files.collect()));
        segment
    }

    fn to_outline(&self) -> Segment {
        Segment::outline(self.last, self.next, self.definition_files())
    }

    /// The files of the definitions that its entries use.
    pub(super) fn definition_files(&self) -> impl Iterator<Item = Lsn> + use<> {
        let mut files = self.outline.clone().unwrap_or_default();
        files.extend(self.definitions.values().map(|location| location.file));
        files
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
    }
}

impl ChangeLog {
    /// Whether the segment at `start` is only in the archive.
    pub fn is_away(&self, start: Lsn) -> bool {
        self.0.dir.away(&FileName::Segment(start).text()).is_some()
    }

    /// Locks the state, in which the segment at `start` then has its index.
    pub(super) fn indexed(&self, start: Lsn, io: Io) -> ReadResult<MutexGuard<'_, State>> {
        let state = self.0.state.lock();
        if state.segment(start)?.outline.is_none() {
            return Ok(state);
        }
        drop(state);
        if io == Io::Memory {
            return Err(ReadError::NeedsDisk);
        }
        let file = self
            .0
            .dir
            .open(&FileName::Segment(start).text(), Open::Read);
        let loaded = file.and_then(|file| Segment::load(&file));
        let mut state = self.0.state.lock();
        state.segment(start)?;
        state.segments.insert(start, loaded?);
        Ok(state)
    }

    /// Frees the indexes of the segments that are away.
    pub(super) fn keep_outlines(&self) {
        let state = self.0.state.lock();
        let is_indexed = |segment: &Segment| segment.outline.is_none() && segment.damage.is_none();
        let full = state.segments.iter().rev().skip(1);
        let mut starts =
            Vec::from_iter(full.filter_map(|(start, s)| is_indexed(s).then_some(*start)));
        drop(state);
        starts.retain(|start| self.is_away(*start));
        let mut state = self.0.state.lock();
        for start in starts {
            (state.segments.entry(start)).and_modify(|segment| *segment = segment.to_outline());
        }
    }

    /// The first segment before `limit` that the archive wants kept, or else `limit`.
    pub fn first_kept(&self, limit: Lsn) -> Lsn {
        let starts = Vec::from_iter(
            self.0
                .state
                .lock()
                .segments
                .range(..limit)
                .map(|(start, _)| *start),
        );
        let is_kept = |start: &Lsn| self.0.dir.is_kept(&FileName::Segment(*start).text());
        starts.into_iter().find(is_kept).unwrap_or(limit)
    }
}
