//! The index of a segment of version 1, whose entries and definitions lie in the file as they are.

use walrelay_wire::{Lsn, Reader, Timestamp};

use super::{Scanned, Segment, Step};
use crate::storage::changelog::definition::{DefinitionId, Location};
use crate::storage::changelog::entry::Entry;
use crate::storage::changelog::frame::{self, FILE_HEADER_LEN, Frame, Malformed, Version, tag};
use crate::storage::disk::{DiskResult, OpenFile};

/// The most that lies between two steps of the index, one entry aside.
const STEP_BYTES: u64 = 64 << 10;

/// Version 1 has no index of times, so any commit may be in it.
fn step(lsn: Lsn, offset: u64, bytes: u64) -> Step {
    Step {
        lsn,
        offset,
        bytes,
        time: Timestamp(i64::MAX),
        summary_at: 0,
    }
}

fn in_segment(offset: u64) -> Location {
    let file = Lsn::INVALID;
    Location { file, offset }
}

pub fn parse_index(frame: Frame<'_>) -> Result<Segment, Malformed> {
    let mut fields = Reader::new(frame.payload);
    let mut segment = Segment::empty();
    segment.next = Some(fields.lsn()?);
    let steps = fields.u32()?;
    segment.last = step(fields.lsn()?, fields.u64()?, fields.u64()?);
    for _ in 0..steps {
        (segment.steps).push(step(fields.lsn()?, fields.u64()?, fields.u64()?));
    }
    let definitions = frame::rows(&mut fields)?;
    (segment.definitions)
        .extend(definitions.map(|[id, offset]| (DefinitionId(id), in_segment(offset))));
    Ok(segment)
}

pub fn scan(file: &OpenFile, end: u64) -> DiskResult<Scanned> {
    let mut bytes = vec![0; end.min(file.size()?) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    let mut segment = Segment::empty();
    segment.version = Version::V1;
    let mut offset = FILE_HEADER_LEN;
    while offset < end {
        offset = scan_frame(&mut segment, &bytes, offset)
            .map_err(|error| error.at(file.path(), offset))?;
    }
    if segment.written().offset < segment.end() {
        segment.steps.push(segment.last);
    }
    Ok(Scanned {
        segment,
        stored: end,
        definitions_len: 0,
        can_grow: false,
    })
}

/// Takes in the definition or entry at `offset`, and returns where it ends.
fn scan_frame(segment: &mut Segment, bytes: &[u8], offset: u64) -> Result<u64, Malformed> {
    let frame = Frame::checked(bytes.get(offset as usize..).unwrap_or_default())?;
    if let Ok(mut fields) = frame.fields(tag::DEFINITION) {
        (segment.definitions).insert(DefinitionId(fields.u64()?), in_segment(offset));
        return Ok(offset + frame.size);
    }
    let (entry, extent, _) = Entry::parse(frame)?;
    let end = offset + frame.size + extent.inline_len();
    if end > bytes.len() as u64 {
        return Err(Malformed::Truncated);
    }
    let own_file = extent.len - extent.inline_len();
    let bytes = (segment.last.bytes.saturating_add(end - segment.end())).saturating_add(own_file);
    segment.last = step(entry.at.start, end, bytes);
    if bytes - segment.written().bytes >= STEP_BYTES {
        segment.steps.push(segment.last);
    }
    Ok(end)
}
