//! Checking a change log that is not in use, without changing it.

use std::collections::BTreeMap;

use walrelay_wire::{Lsn, PgError, PgResult};

use super::segment::{FileName, Segment};
use super::{ChangeLog, Io, Mark, ReadResult};
use crate::storage::disk::{Dir, DiskError, Open};

/// Reads every entry, change and definition up to the durable `mark`, and counts the entries.
pub fn verify(dir: &Dir, mark: Mark) -> PgResult<u64> {
    let mut segments = BTreeMap::new();
    for name in dir.list()? {
        if let Some(FileName::Segment(start)) = FileName::parse(&name)
            && start < mark.segment
        {
            segments.insert(start, Segment::load(&dir.open(&name, Open::Read)?)?);
        }
    }
    let last = dir.open(&FileName::Segment(mark.segment).text(), Open::Read)?;
    segments.insert(mark.segment, Segment::scan(&last, mark.offset)?.segment);
    let mut nexts = segments.values().filter_map(|segment| segment.next);
    if let Some(missing) = nexts.find(|next| !segments.contains_key(next)) {
        let path = dir.join(&FileName::Segment(missing).text());
        return Err(DiskError::missing(&path).into());
    }
    let log = ChangeLog::new(dir.clone(), segments);
    read_all(&log, log.start()).map_err(PgError::from)
}

fn read_all(log: &ChangeLog, from: Lsn) -> ReadResult<u64> {
    let mut reader = log.reader();
    let mut place = reader.near(from)?;
    let mut entries = 0;
    while let Some(found) = reader.entry(&mut place, Io::Disk)? {
        reader.summary(place)?;
        let mut offset = 0;
        while offset < found.size() {
            offset += reader.change(&found, offset, Io::Disk)?.1;
        }
        place = found.next;
        entries += 1;
    }
    let state = log.0.state.lock();
    let segments = state.segments.iter();
    let definitions: Vec<_> = segments
        .flat_map(|(start, segment)| segment.definitions.keys().map(|id| (*start, *id)))
        .collect();
    drop(state);
    for (segment, id) in definitions {
        reader.definition(segment, id, Io::Disk)?;
    }
    Ok(entries)
}
