//! What a run of entries holds, so that a reader can pass over the run without decompressing it.
//!
//! A *run* is the entries that were written to the file together: a summary, then their blocks.

use bytes::BufMut;
use foldhash::HashSet;
use walrelay_wire::{Lsn, Timestamp};

use super::body::Body;
use super::definition::{DefinitionId, Location};
use super::entry::{Entry, EntryKind};
use super::frame::{self, Frame, Malformed, tag};

#[derive(Debug, Default)]
pub struct Summary {
    /// The length of its frames.
    pub(super) len: u64,
    pub entries: u64,
    /// The length of its entries' changes.
    pub change_bytes: u64,
    /// What its entries' own files and new definitions take on the disk.
    pub(super) other_bytes: u64,
    /// Where its last entry's record starts and ends.
    pub last_start: Lsn,
    pub last_end: Lsn,
    /// The earliest and the latest of its entries' times, which need not be in order.
    pub(super) times: Option<(Timestamp, Timestamp)>,
    /// Whether it holds more than committed changes to tables: a message, DDL, a prepare or a stop.
    pub is_mixed: bool,
    pub tables: HashSet<DefinitionId>,
    /// The definitions that no earlier run of the segment uses.
    pub(super) located: Vec<(DefinitionId, Location)>,
    /// The length of the segment's file of definitions after this run.
    pub(super) definitions_len: u64,
}

impl Summary {
    pub(super) fn add(&mut self, entry: &Entry, body: &Body) {
        self.entries += 1;
        self.change_bytes += body.len();
        (self.last_start, self.last_end) = (entry.at.start, entry.at.end);
        if let Some(time) = entry.commit_time() {
            let (earliest, latest) = self.times.unwrap_or((time, time));
            self.times = Some((earliest.min(time), latest.max(time)));
        }
        self.is_mixed |= entry.kind != EntryKind::Commit
            || !entry.invalidated.is_empty()
            || !body.extent().only_tables;
        self.tables.extend(body.uses().map(|used| used.table));
    }

    pub(super) fn latest(&self) -> Timestamp {
        self.times.map_or(Timestamp(0), |(_, latest)| latest)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let (mut out, (earliest, latest)) = (Vec::new(), self.times.unwrap_or_default());
        for number in [
            self.len,
            self.entries,
            self.change_bytes,
            self.other_bytes,
            self.definitions_len,
        ] {
            out.put_u64_le(number);
        }
        out.put_u64_le(self.last_start.0);
        out.put_u64_le(self.last_end.0);
        out.put_i64_le(earliest.0);
        out.put_i64_le(latest.0);
        out.push(self.is_mixed.into());
        frame::put_rows(&mut out, self.tables.iter().map(|id| [id.0]));
        frame::put_rows(&mut out, self.located.iter().map(|(id, at)| at.to_row(*id)));
        out
    }

    pub(super) fn parse(frame: Frame<'_>) -> Result<Summary, Malformed> {
        let mut fields = frame.fields(tag::SUMMARY)?;
        Ok(Summary {
            len: fields.u64()?,
            entries: fields.u64()?,
            change_bytes: fields.u64()?,
            other_bytes: fields.u64()?,
            definitions_len: fields.u64()?,
            last_start: fields.lsn()?,
            last_end: fields.lsn()?,
            times: Some((Timestamp(fields.i64()?), Timestamp(fields.i64()?))),
            is_mixed: fields.u8()? != 0,
            tables: frame::rows(&mut fields)?
                .map(|[id]| DefinitionId(id))
                .collect(),
            located: frame::rows(&mut fields)?.map(Location::from_row).collect(),
        })
    }
}
