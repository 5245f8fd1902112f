//! A change log's files, and the index of a segment.
//!
//! `START.log` holds the entries whose records start from `START` up to the next segment's start. A
//! full segment ends with its index. `START.def` holds the definitions that were new when that
//! segment was written. `START.txn` holds the changes of a large entry whose record starts there.

mod v1;

use bytes::BufMut;
use foldhash::HashMap;
use walrelay_wire::{Lsn, Timestamp};

use super::block::{self, Block, Blocks};
use super::definition::{DefinitionId, Location};
use super::entry::Entry;
use super::frame::{self, FILE_HEADER_LEN, Frame, Malformed, Version, tag};
use super::summary::Summary;
use crate::storage::disk::{DiskError, DiskResult, OpenFile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileName {
    Segment(Lsn),
    Definitions(Lsn),
    Changes(Lsn),
}

impl FileName {
    pub fn parse(name: &str) -> Option<FileName> {
        let (digits, extension) = name.split_at_checked(16)?;
        let lsn = Lsn(u64::from_str_radix(digits, 16).ok()?);
        match extension {
            ".log" => Some(FileName::Segment(lsn)),
            ".def" => Some(FileName::Definitions(lsn)),
            ".txn" => Some(FileName::Changes(lsn)),
            _ => None,
        }
    }

    pub fn text(self) -> String {
        match self {
            FileName::Segment(lsn) => format!("{:016X}.log", lsn.0),
            FileName::Definitions(lsn) => format!("{:016X}.def", lsn.0),
            FileName::Changes(lsn) => format!("{:016X}.txn", lsn.0),
        }
    }
}

/// The end of an entry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    /// Where the entry's record starts.
    pub lsn: Lsn,
    pub offset: u64,
    /// What the segment takes on the disk up to here, with its other files.
    pub bytes: u64,
    /// No commit of the segment up to here has a later time.
    pub time: Timestamp,
    /// Where the file has the summary of the run that ends here, or zero if it has none.
    pub summary_at: u64,
}

#[derive(Debug, Default)]
pub struct Segment {
    pub version: Version,
    /// The ends of the runs that are in the file.
    steps: Vec<Step>,
    /// The end of its last entry, which may be only in memory.
    pub last: Step,
    pub blocks: Blocks,
    /// The definitions that its entries use.
    pub definitions: HashMap<DefinitionId, Location>,
    /// Where the next segment starts, once this one is full.
    pub next: Option<Lsn>,
    /// Set while its index is not loaded, to the files of the definitions that it uses. Only `last`
    /// and `next` are known then.
    pub outline: Option<Vec<Lsn>>,
    /// Why it could not be opened. Only slots that need it are stopped.
    pub damage: Option<DiskError>,
}

/// The last segment, as far as the durable mark.
pub struct Scanned {
    pub segment: Segment,
    /// The lengths to cut its file, and its file of definitions, back to.
    pub stored: u64,
    pub definitions_len: u64,
    /// False for an old version, and if the mark lies inside a block, whose rest is still there.
    pub can_grow: bool,
}

impl Segment {
    pub fn empty() -> Segment {
        let mut segment = Segment::default();
        segment.last.offset = FILE_HEADER_LEN;
        segment
    }

    /// The position past its last entry.
    pub fn end(&self) -> u64 {
        self.last.offset
    }

    /// The end of the last run in the file.
    pub fn written(&self) -> Step {
        self.step(self.steps.len())
    }

    /// The end of its first `count` runs.
    fn step(&self, count: usize) -> Step {
        let last = self.steps[..count].last().copied();
        last.unwrap_or(Segment::empty().last)
    }

    /// Takes in a run that lies at `summary_at` in the file.
    pub fn add_run(&mut self, summary: &Summary, summary_at: u64, blocks: Blocks) {
        let before = self.written();
        let stored = blocks.stored_end().saturating_sub(summary_at);
        self.last = Step {
            lsn: summary.last_start,
            offset: before.offset.saturating_add(summary.len),
            bytes: (before.bytes.saturating_add(stored)).saturating_add(summary.other_bytes),
            time: before.time.max(summary.latest()),
            summary_at,
        };
        self.steps.push(self.last);
        self.blocks.0.extend(blocks.0);
    }

    /// The last known point that has only entries before `position` in front of it.
    fn step_before(&self, position: Lsn) -> Step {
        if self.last.lsn < position {
            return self.last;
        }
        self.step(self.steps.partition_point(|step| step.lsn < position))
    }

    /// Where to start looking for the first entry at or after `position`.
    pub fn offset_before(&self, position: Lsn) -> u64 {
        self.step_before(position).offset
    }

    /// Where to start looking for the first commit at or after `time`, if it can have one.
    pub fn offset_before_time(&self, time: Timestamp) -> Option<u64> {
        let passed = self.steps.partition_point(|step| step.time < time);
        (self.last.time >= time).then(|| self.step(passed).offset)
    }

    /// The run in the file that holds `offset`: where it starts, and its end.
    pub fn run_at(&self, offset: u64) -> Option<(u64, Step)> {
        let passed = self.steps.partition_point(|step| step.offset <= offset);
        Some((self.step(passed).offset, *self.steps.get(passed)?))
    }

    pub fn bytes_from(&self, position: Lsn) -> u64 {
        (self.last.bytes).saturating_sub(self.step_before(position).bytes)
    }

    pub fn index(&self, next: Lsn) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u64_le(next.0);
        let row = |step: &Step| {
            [
                step.lsn.0,
                step.offset,
                step.bytes,
                step.time.0 as u64,
                step.summary_at,
            ]
        };
        frame::put_rows(&mut out, self.steps.iter().map(row));
        self.blocks.put(&mut out);
        frame::put_rows(
            &mut out,
            self.definitions.iter().map(|(id, at)| at.to_row(*id)),
        );
        out
    }

    fn parse_index(frame: Frame<'_>) -> Result<Segment, Malformed> {
        if frame.tag == tag::INDEX_V1 {
            return v1::parse_index(frame);
        }
        let mut fields = frame.fields(tag::INDEX)?;
        let step = |[lsn, offset, bytes, time, summary_at]: [u64; 5]| Step {
            lsn: Lsn(lsn),
            offset,
            bytes,
            time: Timestamp(time as i64),
            summary_at,
        };
        let mut segment = Segment {
            next: Some(fields.lsn()?),
            steps: frame::rows(&mut fields)?.map(step).collect(),
            blocks: Blocks::parse(&mut fields)?,
            definitions: frame::rows(&mut fields)?.map(Location::from_row).collect(),
            ..Segment::default()
        };
        segment.last = segment.written();
        Ok(segment)
    }

    /// Reads the index of a full segment. Does blocking I/O.
    pub fn load(file: &OpenFile) -> DiskResult<Segment> {
        let version = frame::read_header(file)?;
        let segment = frame::read_index(file, Segment::parse_index)?;
        Ok(Segment { version, ..segment })
    }

    /// Makes the index of the last segment, up to the position `end`. Does blocking I/O.
    pub fn scan(file: &OpenFile, end: u64) -> DiskResult<Scanned> {
        if frame::read_header(file)? == Version::V1 {
            return v1::scan(file, end);
        }
        let (mut segment, mut at, mut definitions_len) = (Segment::empty(), FILE_HEADER_LEN, 0);
        let mut run_start = FILE_HEADER_LEN;
        while segment.end() < end {
            let summary_at = at;
            let (summary, size) =
                frame::read(file, at, |frame| Ok((Summary::parse(frame)?, frame.size)))?;
            (at, run_start) = (at + size, segment.end());
            let (mut blocks, mut start) = (Blocks::default(), run_start);
            while start - run_start < summary.len {
                let (len, stored) = block::measure(file, at)?;
                blocks.0.push(Block { start, at, stored });
                (start, at) = (start + len, at + stored);
            }
            segment.add_run(&summary, summary_at, blocks);
            segment.definitions.extend(summary.located);
            definitions_len = summary.definitions_len;
        }
        let can_grow = segment.end() == end;
        if !can_grow {
            segment.cut_last_run(file, run_start, end)?;
        }
        Ok(Scanned {
            segment,
            stored: at,
            definitions_len,
            can_grow,
        })
    }

    /// Ends the last run at `end`, where a fork has taken the log back to.
    fn cut_last_run(&mut self, file: &OpenFile, mut offset: u64, end: u64) -> DiskResult<()> {
        self.blocks.truncate(end);
        let mut lsn = Lsn::INVALID;
        while let Some(span) = self.blocks.find(offset, end) {
            let frames = span.read(file)?;
            while offset < span.end {
                let frame = Version::V2.frame(&frames[(offset - span.block.start) as usize..]);
                let parsed = frame.and_then(|frame| Ok((Entry::parse(frame)?, frame.size)));
                let ((entry, extent, _), size) =
                    parsed.map_err(|error| error.at(file.path(), span.block.at))?;
                (lsn, offset) = (entry.at.start, offset + size + extent.inline_len());
            }
        }
        self.steps.pop();
        (self.last.lsn, self.last.offset, self.last.summary_at) = (lsn, end, 0);
        self.steps.push(self.last);
        Ok(())
    }
}
