//! Lays new records out as WAL: fills in their back links and checksums, and adds page headers.

use bytes::{BufMut, BytesMut};

use crate::record::{CRC_AT, HEADER_LEN, PREV_AT};
use crate::{Batch, Layout, PAGE_SIZE};
use walrelay_wire::{Lsn, TimelineId};

/// Tracks the end of a log. Each call appends the log's next bytes to a buffer, in whole records.
#[derive(Clone, Debug)]
pub struct Encoder {
    layout: Layout,
    timeline: TimelineId,
    end: Lsn,
    prev: Lsn,
}

impl Encoder {
    /// Continues a log whose last record runs from `prev` to `end`. A new log starts at a segment
    /// boundary, with `prev` at `0/0`.
    pub fn new(layout: Layout, timeline: TimelineId, prev: Lsn, end: Lsn) -> Encoder {
        Encoder {
            layout,
            timeline,
            end,
            prev,
        }
    }

    pub fn end(&self) -> Lsn {
        self.end
    }

    /// The start of the last record.
    pub fn last_record(&self) -> Lsn {
        self.prev
    }

    /// Appends the records, and notes their ends in the batch.
    #[inline]
    pub fn append(&mut self, batch: &mut Batch, out: &mut BytesMut) {
        batch.ends.clear();
        let mut rest = &batch.bytes[..];
        while let Some((&header, _)) = rest.split_first_chunk::<HEADER_LEN>() {
            let field = |at: usize| {
                u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
            };
            let len = field(0) as usize;
            let record;
            (record, rest) = rest.split_at(len.next_multiple_of(8));

            let mut linked = header;
            linked[PREV_AT..PREV_AT + 8].copy_from_slice(&self.prev.0.to_le_bytes());
            let crc = crc32c::crc32c_append(field(CRC_AT), &linked[..CRC_AT]);
            linked[CRC_AT..].copy_from_slice(&crc.to_le_bytes());

            if self.end.0.is_multiple_of(PAGE_SIZE) {
                self.open_page(out, 0);
            }
            self.prev = self.end;
            self.put(out, &linked, len);
            self.put(out, &record[HEADER_LEN..], len - HEADER_LEN);
            batch.ends.push(self.end);
        }
    }

    /// Ends the segment, unless nothing is in it. Returns the end of the switch record, which zeros
    /// follow up to the next segment.
    pub fn switch(&mut self, out: &mut BytesMut) -> Lsn {
        let size = self.layout.segment_size;
        if size.offset(self.end) == 0 {
            return self.end;
        }
        let mut batch = Batch::default();
        batch.switch();
        self.append(&mut batch, out);
        let record_end = self.end;
        self.end = record_end.align_up(size.bytes());
        out.put_bytes(0, self.end.since(record_end) as usize);
        record_end
    }

    /// `remaining` counts the record's bytes from the start of `bytes`, without its padding.
    #[inline]
    fn put(&mut self, out: &mut BytesMut, mut bytes: &[u8], mut remaining: usize) {
        while !bytes.is_empty() {
            if self.end.0.is_multiple_of(PAGE_SIZE) {
                self.open_page(out, remaining);
            }
            let room = (PAGE_SIZE - self.end.0 % PAGE_SIZE) as usize;
            let part;
            (part, bytes) = bytes.split_at(room.min(bytes.len()));
            out.extend_from_slice(part);
            self.end += part.len() as u64;
            remaining = remaining.saturating_sub(part.len());
        }
    }

    fn open_page(&mut self, out: &mut BytesMut, remaining: usize) {
        self.layout
            .write_header(out, self.timeline, self.end, remaining);
        self.end = self.layout.record_start(self.end);
    }
}
