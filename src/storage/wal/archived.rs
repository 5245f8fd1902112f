//! The log's side of the archive: what a snapshot takes of it, and what must stay on the disk.

use std::path::Path;

use walrelay_wal::Layout;
use walrelay_wire::{FullXid, Lsn};

use super::control::{self, Control};
use super::segments::{DIRECTORY, Segments};
use super::stored::{CONTROL, HISTORY};
use super::{Holder, Log};
use crate::storage::archive::{ArchiveError, ArchiveResult, Extent, Snapshot};
use crate::storage::disk::{Dir, DiskError, DiskResult, Open};

/// The layout that an archived control file gives.
pub fn check_control(content: &[u8]) -> DiskResult<Layout> {
    Ok(CONTROL.decode(Path::new(control::NAME), content)?.layout)
}

/// PostgreSQL's history file, from the content of the stored one called `name`.
pub fn history_content(name: &str, stored: &[u8]) -> DiskResult<Vec<u8>> {
    HISTORY.decode(Path::new(name), stored)
}

/// Stores an archived control file, and brings the WAL that recovery reads to the disk. Does
/// blocking I/O.
pub fn restore_control(dir: &Dir, content: &[u8]) -> DiskResult<()> {
    let control = CONTROL.decode(&dir.join(control::NAME), content)?;
    let segments = Segments::new(dir, control.layout);
    let history = segments.history(control.timeline)?;
    let starts =
        (control.scan_start().0..control.mark.end.0).step_by(segments.size().bytes() as usize);
    for start in starts {
        (segments.dir()).open(&segments.name(&history, Lsn(start)), Open::Write)?;
    }
    control.store(dir)
}

impl Log {
    /// Adds the log to `snapshot`, around what `add_others` adds. So it has all the WAL that those
    /// files refer to. Does blocking I/O.
    pub fn add_to(
        &self,
        snapshot: &mut Snapshot,
        add_others: impl FnOnce(&mut Snapshot) -> DiskResult<()>,
    ) -> ArchiveResult<()> {
        let _pin = self.pin_at_least(Lsn::INVALID, Holder::Archive);
        let (history, segments) = (self.history(), &self.0.segments);
        add_others(snapshot)?;
        // A fork holds this lock, so the tip is of the control file's timeline.
        let stored = self.0.control.lock();
        // It starts where the stored one does. After a trim that failed, that is before the oldest
        // WAL that can be read, and the next start looks for those segments, which may be away.
        let mut control = Control {
            mark: self.0.tail.lock().tip,
            next_xid: FullXid(self.0.next_xid.load(std::sync::atomic::Ordering::Acquire)),
            ..stored.clone()
        };
        drop(stored);
        self.check_not_failed()?;
        if control.timeline != history.timeline() {
            return Err(ArchiveError::Overtaken(DIRECTORY.to_owned()));
        }
        if let Some(name) = control.state_files.iter().find(|name| !snapshot.has(name)) {
            return Err(match self.0.dir.has(name)? {
                true => ArchiveError::Overtaken(name.clone()),
                false => DiskError::missing(&self.0.dir.join(name)).into(),
            });
        }
        control.end_segments_at_mark();
        let (size, end) = (segments.size(), control.mark.end);
        for start in (control.oldest.0..end.0)
            .step_by(size.bytes() as usize)
            .map(Lsn)
        {
            let path = format!("{DIRECTORY}/{}", segments.name(&history, start));
            match size.end(start) <= end {
                true => snapshot.add_sealed(&path, |_| Ok(Vec::new())),
                false => snapshot.add_prefix(&path, end.since(start)),
            }
        }
        let unencoded = |error| DiskError::io("encode", Path::new(control::NAME), error);
        let content = CONTROL
            .encode(&control)
            .map_err(|error| unencoded(error.into()))?;
        let extent = Extent {
            timeline: control.timeline,
            oldest: control.oldest,
            end: control.mark.record_end,
            time: snapshot.time(),
        };
        snapshot.set_log(String::from_utf8_lossy(&content).into_owned(), extent);
        Ok(())
    }

    /// Where the segment at this path in the data directory starts, if it is one.
    pub fn segment_at(&self, path: &str) -> Option<Lsn> {
        let name = path.strip_prefix(DIRECTORY)?.strip_prefix('/')?;
        Some(self.0.segments.size().parse_file_name(name)?.1)
    }

    /// Whether the WAL at `lsn` is only in the archive.
    pub fn is_away(&self, lsn: Lsn) -> bool {
        let segments = &self.0.segments;
        segments
            .dir()
            .away(&segments.name(&self.history(), lsn))
            .is_some()
    }

    /// The first segment from `lsn` on that the archive wants kept.
    pub fn first_kept(&self, lsn: Lsn) -> Lsn {
        let (segments, history, end) = (&self.0.segments, self.history(), self.flushed().lsn);
        let mut start = segments.size().start(lsn);
        while start < end && !segments.dir().is_kept(&segments.name(&history, start)) {
            start = segments.size().end(start);
        }
        start
    }

    /// The first segment that recovery or the decoder would read. Does blocking I/O.
    pub fn needed_on_disk(&self) -> Lsn {
        let recovery = self.0.control.lock().scan_start();
        let needed = recovery.min(self.pinned_by(Holder::Decoder).unwrap_or(Lsn::MAX));
        self.0.segments.size().start(needed)
    }

    /// How far back a fork must be able to take the decoder. WAL that only the archive keeps does
    /// not count, or the decoder's checkpoints and catalog history would grow with the archive.
    pub fn rewindable_from(&self) -> Lsn {
        if self.pinned_by(Holder::Archive).is_none() {
            return self.oldest();
        }
        let settings = self.0.settings.get();
        let kept = settings.max_wal_size.max(settings.wal_keep_size);
        let decoder = self.pinned_by(Holder::Decoder).unwrap_or(Lsn::INVALID);
        let from = self.flushed().lsn.saturating_sub(kept).min(decoder);
        self.0.segments.size().start(from).max(self.oldest())
    }
}
