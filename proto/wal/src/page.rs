//! The header that opens every WAL page. A segment's first page has a longer one.

use bytes::BufMut;

use crate::{Layout, PAGE_SIZE, WalError};
use walrelay_wire::{Lsn, PgVersion, Reader, TimelineId, Truncated};

const SHORT_LEN: usize = 24;
pub(crate) const LONG_LEN: usize = 40;

const FIRST_IS_CONTRECORD: u16 = 0x1;
const LONG_HEADER: u16 = 0x2;
const BKP_REMOVABLE: u16 = 0x4;
const FIRST_IS_OVERWRITE_CONTRECORD: u16 = 0x8;
const ALL_FLAGS: u16 = 0xF;

/// What follows a page's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Record,
    /// The rest of a record, of which this many bytes are still to come.
    Continuation(usize),
    /// A new record, where a crash lost the rest of the one before.
    Overwrite,
}

fn magic(version: PgVersion) -> u16 {
    match version {
        PgVersion::V15 => 0xD110,
        PgVersion::V16 => 0xD113,
        PgVersion::V17 => 0xD116,
        PgVersion::V18 => 0xD118,
    }
}

impl Layout {
    /// The length of the header of the page that starts at `page`.
    pub(crate) fn header_len(&self, page: Lsn) -> usize {
        match self.segment_size.offset(page) {
            0 => LONG_LEN,
            _ => SHORT_LEN,
        }
    }

    /// Where a record that follows `end` starts: past the page header, if one comes first.
    pub fn record_start(&self, end: Lsn) -> Lsn {
        match end.0 % PAGE_SIZE {
            0 => end + self.header_len(end) as u64,
            _ => end,
        }
    }

    pub(crate) fn write_header(
        &self,
        out: &mut impl BufMut,
        timeline: TimelineId,
        page: Lsn,
        remaining: usize,
    ) {
        let long = self.header_len(page) == LONG_LEN;
        let flag = |set, flag| if set { flag } else { 0 };
        out.put_u16_le(magic(self.version));
        out.put_u16_le(
            BKP_REMOVABLE | flag(long, LONG_HEADER) | flag(remaining > 0, FIRST_IS_CONTRECORD),
        );
        out.put_u32_le(timeline.0);
        out.put_u64_le(page.0);
        out.put_u32_le(remaining as u32);
        out.put_u32_le(0);
        if long {
            out.put_u64_le(self.system_id);
            out.put_u32_le(self.segment_size.bytes() as u32);
            out.put_u32_le(PAGE_SIZE as u32);
        }
    }

    pub(crate) fn read_header(&self, page: Lsn, header: &[u8]) -> Result<Opening, WalError> {
        let check = || -> Result<Result<Opening, String>, Truncated> {
            let mut fields = Reader::new(header);
            let (found, flags) = (fields.u16()?, fields.u16()?);
            let (_timeline, address, remaining, _padding) =
                (fields.u32()?, fields.lsn()?, fields.u32()?, fields.u32()?);
            let long = self.header_len(page) == LONG_LEN;
            let size = self.segment_size.bytes() as u32;
            Ok(if found != magic(self.version) {
                Err(format!(
                    "page magic {found:04X} is not PostgreSQL {}'s",
                    self.version
                ))
            } else if flags & !ALL_FLAGS != 0 || (flags & LONG_HEADER != 0) != long {
                Err(format!("invalid page flags {flags:04X}"))
            } else if address != page {
                Err(format!("the page claims to be at {address}"))
            } else if long && fields.u64()? != self.system_id {
                Err("the segment is from another database system".to_owned())
            } else if long && (fields.u32()?, fields.u32()?) != (size, PAGE_SIZE as u32) {
                Err("the segment has another segment or page size".to_owned())
            } else if flags & FIRST_IS_OVERWRITE_CONTRECORD != 0 {
                Ok(Opening::Overwrite)
            } else if flags & FIRST_IS_CONTRECORD != 0 {
                Ok(Opening::Continuation(remaining as usize))
            } else {
                Ok(Opening::Record)
            })
        };
        check()
            .map_err(|short| WalError::new(page, short))?
            .map_err(|reason| WalError::new(page, reason))
    }
}
