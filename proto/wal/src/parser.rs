//! Cuts raw WAL, in chunks of any size, into records.
//!
//! A record is returned only once every byte up to its end has been given, and only if page
//! headers, checksum and back link are right. After an error the parser is of no further use.
//! Input that has been checked before can be [trusted](Parser::trust), which spares most of that.

use crate::body::xlog;
use crate::page::{LONG_LEN, Opening};
use crate::record::{CRC_AT, HEADER_LEN, first_database};
use crate::{Layout, MAX_RECORD_BYTES, PAGE_SIZE, Record, Rmgr, WalError};
use walrelay_wire::{Lsn, Oid, Reader, Truncated, Xid};

/// An assembly buffer that grew past this is freed after use.
const MAX_IDLE_BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Parser {
    layout: Layout,
    /// The position of the next byte of input.
    at: Lsn,
    /// Input up to here is passed over unread.
    skip_to: Lsn,
    state: State,
    /// The start of the last record.
    prev: Option<Lsn>,
    /// The part of a page header that has arrived so far.
    header: Vec<u8>,
    /// A record that spans pages or chunks.
    assembled: Vec<u8>,
    trusting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Started at a page boundary, perhaps inside a record.
    Searching,
    /// Skipping the record in which the search began. The next page must say that this much of it
    /// remains.
    Skipping {
        remaining: usize,
    },
    /// The few bytes skipped at a segment's start may have been the end of a switch record.
    AfterPossibleSwitch,
    Between,
    Assembling {
        start: Lsn,
    },
    /// Holding a switch record until the rest of its segment has passed.
    Switching {
        start: Lsn,
    },
}

impl Parser {
    /// Starts at a record's start or end, or at a page boundary.
    pub fn new(layout: Layout, at: Lsn) -> Parser {
        let searching = at.0.is_multiple_of(PAGE_SIZE);
        Parser {
            layout,
            at,
            skip_to: at,
            state: if searching {
                State::Searching
            } else {
                State::Between
            },
            prev: None,
            header: Vec::with_capacity(LONG_LEN),
            assembled: Vec::new(),
            trusting: false,
        }
    }

    /// Starts at `end`, and expects a link back to the record that starts at `prev`.
    pub fn after(layout: Layout, prev: Lsn, end: Lsn) -> Parser {
        Parser {
            state: State::Between,
            prev: Some(prev),
            ..Parser::new(layout, end)
        }
    }

    /// The position of the next byte that the parser expects.
    pub fn position(&self) -> Lsn {
        self.at
    }

    /// With `trusting`, the parser skips most checks. That is safe only for WAL that was checked
    /// before and has stayed in memory since.
    pub fn trust(&mut self, trusting: bool) {
        self.trusting = trusting;
    }

    /// What `input` has of the current page, if a record starts there.
    #[inline]
    fn rest_of_page<'i>(&self, input: &'i [u8]) -> &'i [u8] {
        let in_page = self.at.0 % PAGE_SIZE;
        if self.state == State::Between && in_page >= LONG_LEN as u64 && self.at >= self.skip_to {
            &input[..input.len().min((PAGE_SIZE - in_page) as usize)]
        } else {
            &[]
        }
    }

    /// Skips trusted records while `ignored` is true of their first page's database and their
    /// transaction. Returns the end of the last one skipped. It may stop early, so the caller must
    /// still expect such records from [`Parser::next`].
    #[inline]
    pub fn skim(&mut self, input: &mut &[u8], ignored: impl Fn(Oid, Xid) -> bool) -> Option<Lsn> {
        if !self.trusting {
            return None;
        }
        let page = self.rest_of_page(input);
        let (mut rest, mut last, mut known) = (page, None, None);
        while let Some((record, padded)) = whole_record(rest)
            && let Some(database) = first_database(&record[HEADER_LEN..])
            && let Ok(xid) = Reader::new(&record[4..]).u32().map(Xid)
            && (known == Some((database, xid)) || ignored(database, xid))
        {
            (last, known) = (Some(page.len() - rest.len()), Some((database, xid)));
            rest = &rest[padded..];
        }
        self.prev = Some(self.at + last? as u64);
        self.take(input, page.len() - rest.len());
        Some(self.at)
    }

    /// Consumes `input` up to the end of the next record, or all of it.
    #[inline]
    pub fn next<'a, 'i: 'a>(
        &'a mut self,
        input: &mut &'i [u8],
    ) -> Result<Option<Record<'a>>, WalError> {
        // Most records lie whole in one page of one chunk, and need no copy.
        if let Some((bytes, padded)) = whole_record(self.rest_of_page(input)) {
            let start = self.at;
            self.take(input, padded);
            if !self.trusting {
                check_sum(bytes, start)?;
            }
            return link(bytes, start, self.at, &mut self.prev).map(Some);
        }
        let Some(start) = self.assemble(input)? else {
            return Ok(None);
        };
        self.state = State::Between;
        let len = self.announced_len().unwrap_or_default();
        check_sum(&self.assembled[..len], start)?;
        link(&self.assembled[..len], start, self.at, &mut self.prev).map(Some)
    }

    #[inline]
    fn take<'i>(&mut self, input: &mut &'i [u8], max: usize) -> &'i [u8] {
        let (taken, rest) = input.split_at(max.min(input.len()));
        *input = rest;
        self.at += taken.len() as u64;
        taken
    }

    fn announced_len(&self) -> Option<usize> {
        Reader::new(&self.assembled)
            .u32()
            .ok()
            .map(|len| len as usize)
    }

    /// Returns the start of the record in `assembled`, once that is whole.
    fn assemble(&mut self, input: &mut &[u8]) -> Result<Option<Lsn>, WalError> {
        loop {
            self.take(input, self.skip_to.since(self.at) as usize);
            if let State::Switching { start } = self.state {
                return Ok((self.at >= self.skip_to).then_some(start));
            }
            if input.is_empty() {
                return Ok(None);
            }
            if self.at.0.is_multiple_of(PAGE_SIZE) || !self.header.is_empty() {
                self.read_page_header(input)?;
            } else if let Some(start) = self.gather(input)? {
                if !self.holds_switch() {
                    return Ok(Some(start));
                }
                // Checked now, or a torn record would pass a whole segment off as padding.
                check_sum(&self.assembled, start)?;
                link(&self.assembled, start, self.at, &mut self.prev.clone())?;
                self.skip_to = self.at.align_up(self.layout.segment_size.bytes());
                self.state = State::Switching { start };
            }
        }
    }

    fn holds_switch(&self) -> bool {
        self.assembled.len() == HEADER_LEN
            && self.assembled[16] & 0xF0 == xlog::SWITCH
            && Rmgr(self.assembled[17]) == Rmgr::XLOG
    }

    /// Adds what this page and chunk hold of the current record.
    fn gather(&mut self, input: &mut &[u8]) -> Result<Option<Lsn>, WalError> {
        let possible_switch = self.state == State::AfterPossibleSwitch;
        if possible_switch && input.starts_with(&[0; 4]) {
            self.skip_to = self.layout.segment_size.end(self.at);
            self.state = State::Between;
            return Ok(None);
        }
        let start = match self.state {
            State::Assembling { start } => start,
            _ => {
                self.assembled.clear();
                self.assembled.shrink_to(MAX_IDLE_BUFFER_BYTES);
                self.state = State::Assembling { start: self.at };
                self.at
            }
        };
        let wanted = self
            .announced_len()
            .map_or(4, |len| len.next_multiple_of(8));
        let room = (PAGE_SIZE - self.at.0 % PAGE_SIZE) as usize;
        let part = self.take(input, room.min(wanted - self.assembled.len()));
        self.assembled.extend_from_slice(part);
        match self.announced_len() {
            Some(len) if !(HEADER_LEN..=MAX_RECORD_BYTES).contains(&len) => {
                Err(WalError::new(start, format!("invalid record length {len}")))
            }
            Some(len) if self.assembled.len() == len.next_multiple_of(8) => Ok(Some(start)),
            _ => Ok(None),
        }
    }

    fn read_page_header(&mut self, input: &mut &[u8]) -> Result<(), WalError> {
        let page = self.at.align_down(PAGE_SIZE);
        let len = self.layout.header_len(page);
        let part = self.take(input, len - self.header.len());
        self.header.extend_from_slice(part);
        if self.header.len() < len {
            return Ok(());
        }
        let opening = self.layout.read_header(page, &self.header)?;
        self.header.clear();
        match (self.state, opening) {
            (State::Skipping { remaining }, _)
                if ![Opening::Continuation(remaining), Opening::Overwrite].contains(&opening) =>
            {
                let reason = "the page does not continue the record of the page before";
                return Err(WalError::new(page, reason));
            }
            (State::Searching | State::Skipping { .. }, Opening::Continuation(remaining)) => {
                let end = self.at + remaining.next_multiple_of(8) as u64;
                self.skip_to = end.min(page + PAGE_SIZE);
                if len == LONG_LEN && matches!(remaining, 8 | 16) {
                    self.state = State::AfterPossibleSwitch;
                } else if end == self.skip_to {
                    self.state = State::Between;
                } else {
                    let remaining = remaining - self.skip_to.since(self.at) as usize;
                    self.state = State::Skipping { remaining };
                }
            }
            (State::Assembling { start }, Opening::Continuation(remaining)) => {
                if self.announced_len() != Some(self.assembled.len() + remaining) {
                    let reason = format!("the page does not continue the record at {start}");
                    return Err(WalError::new(page, reason));
                }
            }
            (State::Assembling { start }, Opening::Record) => {
                let reason = format!("the rest of the record at {start} is missing");
                return Err(WalError::new(page, reason));
            }
            (_, Opening::Continuation(_)) => {
                return Err(WalError::new(
                    page,
                    "the page continues a record that has ended",
                ));
            }
            (_, Opening::Record | Opening::Overwrite) => self.state = State::Between,
        }
        Ok(())
    }
}

/// The record that `bytes` begin with and its length with padding, if it has a body and they hold
/// all of it.
#[inline]
fn whole_record(bytes: &[u8]) -> Option<(&[u8], usize)> {
    let len = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    let padded = len.next_multiple_of(8);
    (len > HEADER_LEN && padded <= bytes.len()).then(|| (&bytes[..len], padded))
}

/// `bytes` is a whole record, without its padding.
#[inline]
fn check_sum(bytes: &[u8], start: Lsn) -> Result<(), WalError> {
    let (header, body) = bytes.split_at(HEADER_LEN);
    let (summed, stored) = header.split_at(CRC_AT);
    if crc32c::crc32c_append(crc32c::crc32c(body), summed).to_le_bytes() != stored {
        return Err(WalError::new(start, "the record's checksum does not match"));
    }
    Ok(())
}

/// Reads the header of a whole record, checks that it links back to `prev`, and sets `prev` to it.
#[inline]
fn link<'a>(
    bytes: &'a [u8],
    start: Lsn,
    end: Lsn,
    prev: &mut Option<Lsn>,
) -> Result<Record<'a>, WalError> {
    let mut fields = Reader::new(bytes);
    let mut header = || {
        let (_len, xid, link) = (fields.u32()?, fields.u32()?, fields.lsn()?);
        Ok::<_, Truncated>((xid, link, fields.array::<8>()?))
    };
    let (xid, link, [info, rmgr, ..]) = header().map_err(|short| WalError::new(start, short))?;
    if prev.map_or(link >= start, |prev| link != prev) {
        return Err(WalError::new(
            start,
            format!("the record has the wrong back link {link}"),
        ));
    }
    *prev = Some(start);
    Ok(Record {
        start,
        end,
        prev: link,
        xid: Xid(xid),
        rmgr: Rmgr(rmgr),
        info: info & 0xF0,
        body: fields.rest(),
    })
}
