//! The control file: what a log is, where it begins, and how far it is known to be durable.

use std::collections::BTreeSet;
use std::fmt;

use walrelay_wal::Layout;
use walrelay_wire::{FullXid, Lsn, TimelineId, Xid};

use super::stored::CONTROL;
use crate::storage::disk::{Dir, DiskResult};

pub const NAME: &str = "control";

/// Where a log's WAL comes from. It is fixed when the log is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Primary,
    Relay,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Mode::Primary => "primary",
            Mode::Relay => "relay",
        })
    }
}

/// How a new log begins.
#[derive(Clone, Debug)]
pub struct Origin {
    pub mode: Mode,
    pub layout: Layout,
    pub timeline: TimelineId,
    /// The timeline's history file, which is empty for timeline 1.
    pub history: Vec<u8>,
    /// The log starts with the segment that holds this position.
    pub start: Lsn,
}

impl Origin {
    /// The origin of a new primary. As in PostgreSQL the first segment is left out, so that no
    /// position is `0/0`.
    pub fn primary(layout: Layout) -> Origin {
        Origin {
            mode: Mode::Primary,
            layout,
            timeline: TimelineId(1),
            history: Vec::new(),
            start: Lsn(layout.segment_size.bytes()),
        }
    }
}

/// The end of some WAL, with the position of its last whole record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tip {
    pub end: Lsn,
    /// The end of the last whole record, or where the WAL starts if it has none.
    pub record_end: Lsn,
    /// The start of that record, or `0/0` if it is not known.
    pub last_record: Lsn,
}

impl Tip {
    /// An end between two records.
    pub fn at(last_record: Lsn, end: Lsn) -> Tip {
        Tip {
            end,
            record_end: end,
            last_record,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Control {
    pub mode: Mode,
    pub layout: Layout,
    pub timeline: TimelineId,
    /// The start of the first segment. Older files are left over from an interrupted removal.
    pub oldest: Lsn,
    /// The durable mark. WAL up to here was synced, so a fault below it is damage, not a torn
    /// write.
    pub mark: Tip,
    /// Above every transaction that a primary logged below the mark.
    pub next_xid: FullXid,
    /// Every segment before this has been created, so a missing one is lost, even past the mark.
    /// `None` in a version 1 file.
    pub segments_end: Option<Lsn>,
    /// The other files that must exist, by their paths in the data directory.
    pub state_files: BTreeSet<String>,
}

impl Control {
    pub fn new(origin: &Origin) -> Control {
        let start = origin.layout.segment_size.start(origin.start);
        Control {
            mode: origin.mode,
            layout: origin.layout,
            timeline: origin.timeline,
            oldest: start,
            mark: Tip::at(Lsn::INVALID, start),
            next_xid: FullXid::new(0, Xid::FIRST_NORMAL),
            segments_end: None,
            state_files: BTreeSet::new(),
        }
    }

    pub fn load(dir: &Dir) -> DiskResult<Option<Control>> {
        dir.load(NAME, CONTROL)
    }

    pub fn require(dir: &Dir) -> DiskResult<Control> {
        dir.require(NAME, CONTROL)
    }

    pub fn store(&self, dir: &Dir) -> DiskResult<()> {
        dir.store(NAME, CONTROL, self)
    }

    /// Stops requiring the segments that lie wholly past the mark.
    pub fn end_segments_at_mark(&mut self) {
        self.segments_end = Some(self.mark.end.align_up(self.layout.segment_size.bytes()));
    }

    /// Where recovery starts to read: the segment in which the mark's last record starts.
    pub fn scan_start(&self) -> Lsn {
        let from = self
            .mark
            .last_record
            .valid()
            .unwrap_or(self.mark.record_end);
        self.layout.segment_size.start(from).max(self.oldest)
    }
}
