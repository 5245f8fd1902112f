//! A change log's files, and the index of a segment.
//!
//! `START.log` holds the entries whose records start from `START` up to the next segment's start,
//! each preceded by those of its definitions that the segment does not have yet. A full segment
//! ends with its index. `START.txn` holds the changes of a large entry whose record starts there.

use bytes::BufMut;
use foldhash::HashMap;
use walrelay_wire::{Lsn, Reader};

use super::definition::{Definition, DefinitionId};
use super::entry::{Entry, Extent};
use super::frame::{self, FILE_HEADER_LEN, Frame, Malformed, tag};
use crate::storage::disk::{DiskError, DiskResult, OpenFile};

/// The most that lies between two steps of the index, one entry aside.
const STEP_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileName {
    Segment(Lsn),
    Changes(Lsn),
}

impl FileName {
    pub fn parse(name: &str) -> Option<FileName> {
        let (digits, extension) = name.split_at_checked(16)?;
        let lsn = Lsn(u64::from_str_radix(digits, 16).ok()?);
        match extension {
            ".log" => Some(FileName::Segment(lsn)),
            ".txn" => Some(FileName::Changes(lsn)),
            _ => None,
        }
    }

    pub fn text(self) -> String {
        match self {
            FileName::Segment(lsn) => format!("{:016X}.log", lsn.0),
            FileName::Changes(lsn) => format!("{:016X}.txn", lsn.0),
        }
    }
}

/// The end of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Step {
    /// Where the entry's record starts.
    lsn: Lsn,
    offset: u64,
    /// What the segment takes up to here, with its entries' own files.
    bytes: u64,
}

#[derive(Debug, Default)]
pub struct Segment {
    steps: Vec<Step>,
    last: Step,
    pub definitions: HashMap<DefinitionId, u64>,
    /// Where the next segment starts, once this one is full.
    pub next: Option<Lsn>,
    /// Why it could not be opened. Only slots that need it are stopped.
    pub damage: Option<DiskError>,
}

impl Segment {
    pub fn empty() -> Segment {
        let mut segment = Segment::default();
        segment.last.offset = FILE_HEADER_LEN;
        segment
    }

    /// The offset past its last entry.
    pub fn end(&self) -> u64 {
        self.last.offset
    }

    /// Where the record of its last entry starts, if it has one.
    pub fn last_entry(&self) -> Option<Lsn> {
        self.last.lsn.valid()
    }

    pub fn bytes(&self) -> u64 {
        self.last.bytes
    }

    /// Records an entry whose record starts at `lsn`, and which ends at `offset`.
    pub(super) fn add(&mut self, lsn: Lsn, offset: u64, extent: Extent) {
        let own_file = extent.len - extent.inline_len();
        let bytes = (self.last.bytes + offset - self.last.offset).saturating_add(own_file);
        self.last = Step { lsn, offset, bytes };
        if bytes - self.steps.last().map_or(0, |step| step.bytes) >= STEP_BYTES {
            self.steps.push(self.last);
        }
    }

    /// The last known point that has only entries before `position` in front of it.
    fn step_before(&self, position: Lsn) -> Step {
        if self.last.lsn < position {
            return self.last;
        }
        let passed = self.steps.partition_point(|step| step.lsn < position);
        let before = self.steps[..passed].last().copied();
        before.unwrap_or(Segment::empty().last)
    }

    /// Where to start looking for the first entry at or after `position`.
    pub fn offset_before(&self, position: Lsn) -> u64 {
        self.step_before(position).offset
    }

    pub fn bytes_from(&self, position: Lsn) -> u64 {
        self.bytes()
            .saturating_sub(self.step_before(position).bytes)
    }

    /// Appends the index, whose last eight bytes give its own offset.
    pub fn put_index(&self, out: &mut Vec<u8>, next: Lsn) {
        frame::put(out, tag::INDEX, |out| {
            out.put_u64_le(next.0);
            out.put_u32_le(self.steps.len() as u32);
            for step in std::iter::once(&self.last).chain(&self.steps) {
                for field in [step.lsn.0, step.offset, step.bytes] {
                    out.put_u64_le(field);
                }
            }
            out.put_u32_le(self.definitions.len() as u32);
            for (id, offset) in &self.definitions {
                out.put_u64_le(id.0);
                out.put_u64_le(*offset);
            }
            out.put_u64_le(self.end());
        });
    }

    fn parse_index(bytes: &[u8]) -> Result<Segment, Malformed> {
        let frame = Frame::parse(bytes)?;
        if frame.tag != tag::INDEX {
            return Err(Malformed::Unexpected);
        }
        let step = |fields: &mut Reader<'_>| {
            let (lsn, offset, bytes) = (fields.lsn()?, fields.u64()?, fields.u64()?);
            Ok::<_, Malformed>(Step { lsn, offset, bytes })
        };
        let mut fields = Reader::new(frame.payload);
        let mut segment = Segment::empty();
        segment.next = Some(fields.lsn()?);
        let steps = fields.u32()?;
        segment.last = step(&mut fields)?;
        for _ in 0..steps {
            segment.steps.push(step(&mut fields)?);
        }
        for _ in 0..fields.u32()? {
            let id = DefinitionId(fields.u64()?);
            segment.definitions.insert(id, fields.u64()?);
        }
        Ok(segment)
    }

    /// Reads the index of a full segment.
    pub fn load(file: &OpenFile) -> DiskResult<Segment> {
        check_header(file)?;
        let size = file.size()?;
        let mut pointer = [0; 8];
        file.read_exact_at(&mut pointer, size.saturating_sub(8))?;
        let offset = u64::from_le_bytes(pointer).min(size);
        let mut index = vec![0; (size - offset) as usize];
        file.read_exact_at(&mut index, offset)?;
        Segment::parse_index(&index).map_err(|error| error.at(file.path(), offset))
    }

    /// Makes the index of a segment from its first `len` bytes.
    pub fn scan(file: &OpenFile, len: u64) -> DiskResult<Segment> {
        check_header(file)?;
        let mut bytes = vec![0; len.min(file.size()?) as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let mut segment = Segment::empty();
        let mut offset = FILE_HEADER_LEN;
        while offset < len {
            offset = segment
                .scan_frame(&bytes, offset)
                .map_err(|error| error.at(file.path(), offset))?;
        }
        Ok(segment)
    }

    /// Takes in the definition or entry at `offset`, and returns where it ends.
    fn scan_frame(&mut self, bytes: &[u8], offset: u64) -> Result<u64, Malformed> {
        let frame = Frame::parse(bytes.get(offset as usize..).unwrap_or_default())?;
        if frame.tag == tag::DEFINITION {
            self.definitions.insert(Definition::parse(frame)?.0, offset);
            return Ok(offset + frame.size());
        }
        let (entry, extent, _) = Entry::parse(frame)?;
        let end = offset + frame.size() + extent.inline_len();
        if end > bytes.len() as u64 {
            return Err(Malformed::Truncated);
        }
        self.add(entry.at.start, end, extent);
        Ok(end)
    }
}

/// Returns the file's format version.
pub fn check_header(file: &OpenFile) -> DiskResult<u32> {
    let mut header = [0; FILE_HEADER_LEN as usize];
    file.read_exact_at(&mut header, 0)?;
    frame::check_file_header(file.path(), &header)
}
