//! Framed messages: how plugins write them, and how a reader gets them with the table
//! descriptions that it lacks.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use walrelay_proto::replication::{XLOG_DATA_HEADER_LEN, xlog_data_header};
use walrelay_proto::{Lsn, Oid, PgError, PgResult, SqlState, Timestamp, Xid};

/// PostgreSQL and its clients take no longer message.
const MAX_MESSAGE_BYTES: usize = (1 << 30) - 1;
const ROW_HEADER_LEN: usize = 16;
/// Nothing says when a table is dropped, so past this a reader's list starts over. That only has
/// tables described again, which the protocol allows at any time.
const MAX_ANNOUNCED: usize = 16 << 10;

/// What goes around each of a plugin's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Framing {
    /// A CopyData message, ready for the socket.
    Stream,
    /// Position, transaction and length, for [`Framing::split_row`].
    Rows,
}

impl Framing {
    fn header_len(self) -> usize {
        match self {
            Framing::Stream => XLOG_DATA_HEADER_LEN,
            Framing::Rows => ROW_HEADER_LEN,
        }
    }

    /// Fills in the header that `message` begins with.
    #[inline]
    fn finish(self, message: &mut [u8], at: Source, now: Timestamp, last: bool) {
        let len = message.len() - self.header_len();
        let mut header = message;
        match self {
            Framing::Stream => {
                // A consumer may acknowledge a position, so only a change's last message has it.
                let lsn = if last { at.lsn } else { Lsn::INVALID };
                header.put_slice(&xlog_data_header(lsn, lsn, now, len));
            }
            Framing::Rows => {
                header.put_u64(at.lsn.0);
                header.put_u32(at.xid.0);
                header.put_u32(len as u32);
            }
        }
    }

    /// Takes the first message off output that was framed as [`Framing::Rows`].
    pub fn split_row(rows: &mut Bytes) -> Option<(Lsn, Xid, Bytes)> {
        let (lsn, xid) = (rows.try_get_u64().ok()?, rows.get_u32());
        let len = rows.get_u32() as usize;
        Some((Lsn(lsn), Xid(xid), rows.split_to(len)))
    }
}

/// What a message is about.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub lsn: Lsn,
    pub xid: Xid,
}

/// The messages that describe a table. A reader is sent them before the table's first change, and
/// again when they are no longer the same.
#[derive(Debug, PartialEq, Eq)]
pub struct Announcement {
    pub table: Oid,
    pub messages: Vec<Vec<u8>>,
}

/// A point in a chunk from which a reader has to know an announcement.
struct Splice {
    offset: usize,
    at: Source,
    announcement: Arc<Announcement>,
}

/// Where a plugin writes.
pub struct Out {
    framing: Framing,
    now: Timestamp,
    pub(super) at: Source,
    bytes: Vec<u8>,
    /// Where the unfinished message starts.
    open: Option<usize>,
    /// The position at which it was started.
    opened_at: Lsn,
    pub(super) messages: u64,
    splices: Vec<Splice>,
    /// Each table's latest splice.
    spliced: HashMap<Oid, usize>,
}

impl Out {
    pub(super) fn new(framing: Framing) -> Out {
        Out {
            framing,
            now: SystemTime::now().into(),
            at: Source::default(),
            bytes: Vec::new(),
            open: None,
            opened_at: Lsn::INVALID,
            messages: 0,
            splices: Vec::new(),
            spliced: HashMap::default(),
        }
    }

    /// The buffer to append to the unfinished message, which this starts if there is none. A
    /// message may go on over several of a plugin's calls, at the cost of being held in memory.
    #[inline]
    pub fn message(&mut self) -> &mut Vec<u8> {
        if self.open.is_none() {
            self.open = Some(self.bytes.len());
            self.opened_at = self.at.lsn;
            self.bytes.put_bytes(0, self.framing.header_len());
        }
        &mut self.bytes
    }

    /// Finishes the message.
    #[inline]
    pub fn send(&mut self) -> PgResult<()> {
        self.finish(true)
    }

    /// Finishes a message that only leads up to another for the same change.
    pub fn send_leading(&mut self) -> PgResult<()> {
        self.finish(false)
    }

    #[inline]
    fn finish(&mut self, last: bool) -> PgResult<()> {
        self.check_length()?;
        if let Some(start) = self.open.take() {
            let message = &mut self.bytes[start..];
            // PostgreSQL labels a message in a stream when it starts, and a row when it ends.
            let mut at = self.at;
            if self.framing == Framing::Stream {
                at.lsn = self.opened_at;
            }
            self.framing.finish(message, at, self.now, last);
            self.messages += 1;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_length(&self) -> PgResult<()> {
        match self.open {
            Some(start) if self.bytes.len() - start > MAX_MESSAGE_BYTES => Err(PgError::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "a message of the output plugin is longer than 1 GB",
            )),
            _ => Ok(()),
        }
    }

    /// Has the announcement sent here, between two messages, to readers that lack it.
    #[inline]
    pub fn announce(&mut self, announcement: &Arc<Announcement>) {
        let latest = self.spliced.get(&announcement.table);
        if latest.is_some_and(|&i| self.splices[i].announcement == *announcement) {
            return;
        }
        self.spliced.insert(announcement.table, self.splices.len());
        self.splices.push(Splice {
            offset: self.bytes.len(),
            at: self.at,
            announcement: announcement.clone(),
        });
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    pub(super) fn is_between_messages(&self) -> bool {
        self.open.is_none()
    }

    /// Drops an unfinished message.
    pub(super) fn into_output(mut self) -> Output {
        self.bytes.truncate(self.open.unwrap_or(usize::MAX));
        // A stalled reader holds on to all of the allocation.
        if self.bytes.len() < self.bytes.capacity() / 2 {
            self.bytes.shrink_to_fit();
        }
        Output {
            framing: self.framing,
            now: self.now,
            weight: self.bytes.capacity(),
            bytes: self.bytes.into(),
            messages: self.messages,
            splices: self.splices,
        }
    }
}

pub struct Output {
    framing: Framing,
    now: Timestamp,
    bytes: Bytes,
    /// The memory that it takes.
    pub(super) weight: usize,
    messages: u64,
    splices: Vec<Splice>,
}

/// What one reader has been told about tables.
#[derive(Default)]
pub struct Announced(HashMap<Oid, Arc<Announcement>>);

impl Output {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Hands over the output, with the announcements that this reader lacks. Returns how many
    /// messages that is.
    pub fn deliver(&self, announced: &mut Announced, mut send: impl FnMut(Bytes)) -> u64 {
        if announced.0.len() > MAX_ANNOUNCED {
            *announced = Announced::default();
        }
        let (mut sent, mut messages) = (0, self.messages);
        for splice in &self.splices {
            let announcement = &splice.announcement;
            let known = announced.0.insert(announcement.table, announcement.clone());
            if known.as_ref() == Some(announcement) {
                continue;
            }
            send(self.bytes.slice(sent..splice.offset));
            sent = splice.offset;
            for message in &announcement.messages {
                let mut framed = vec![0; self.framing.header_len()];
                framed.extend_from_slice(message);
                self.framing.finish(&mut framed, splice.at, self.now, false);
                send(framed.into());
                messages += 1;
            }
        }
        send(self.bytes.slice(sent..));
        messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change_to(table: u32) -> Output {
        let mut out = Out::new(Framing::Rows);
        out.reserve(4096);
        out.announce(&Arc::new(Announcement {
            table: Oid(table),
            messages: vec![b"relation".into()],
        }));
        out.message().put_slice(b"change");
        out.send().unwrap();
        out.into_output()
    }

    #[test]
    fn small_output_gives_back_its_reserve() {
        assert_eq!(change_to(1).weight, ROW_HEADER_LEN + "change".len());
    }

    #[test]
    fn a_reader_does_not_remember_every_table_that_there_ever_was() {
        let mut announced = Announced::default();
        let mut messages = |table| change_to(table).deliver(&mut announced, drop);
        assert_eq!([messages(0), messages(0)], [2, 1]);
        assert!((1..=MAX_ANNOUNCED as u32).all(|table| messages(table) == 2));
        assert_eq!([messages(0), messages(0)], [2, 1]);
        assert_eq!(announced.0.len(), 1);
    }
}
