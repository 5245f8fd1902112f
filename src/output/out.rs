//! Framed messages: how plugins write them, and how a reader gets them with the table
//! descriptions that it lacks and the warnings that it is due.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Buf, BufMut, Bytes};
use walrelay_wal::Stale;
use walrelay_wire::replication::{XLOG_DATA_HEADER_LEN, xlog_data_header};
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, Timestamp, Xid};

use super::announce::{Absent, Announced, Announcement, skipped_publication};

/// PostgreSQL and its clients take no longer message.
const MAX_MESSAGE_BYTES: usize = (1 << 30) - 1;
const ROW_HEADER_LEN: usize = 16;
/// The most warnings in one chunk. Only a message that holds a whole transaction can reach it.
const MAX_WARNINGS: usize = 10_000;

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
    fn finish(self, message: &mut [u8], at: Label, now: Timestamp, last: bool) {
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

/// The position and the transaction that a message is sent with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub lsn: Lsn,
    pub xid: Xid,
}

/// Something at an offset of the output, between two messages, that is not the same for all readers.
enum Splice {
    /// A table's description, for readers that lack it. In a streamed block it names
    /// [`Out::subxact`].
    Announce(Arc<Announcement>, Label, Option<Xid>),
    Forget(Stale),
    /// Subtransactions of this streamed transaction are gone, with the descriptions among them.
    RollBackStream(Xid),
    EndStream(Xid),
    WarnAbsent(Absent),
    Warn(Arc<PgError>),
}

/// A piece of what one reader gets.
pub enum Part<'a> {
    /// Whole messages, each in its frame.
    Messages(Bytes),
    Warning(&'a PgError),
}

/// Where a plugin writes.
pub struct Out {
    framing: Framing,
    now: Timestamp,
    pub(super) at: Label,
    /// The transaction that the output is a streamed block of, if it is one.
    stream: Option<Xid>,
    /// In such a block, the transaction or subtransaction that made the present change.
    pub(super) subxact: Option<Xid>,
    bytes: Vec<u8>,
    /// Where the unfinished message starts.
    open: Option<usize>,
    /// The position at which it was started.
    opened_at: Lsn,
    pub(super) messages: u64,
    splices: Vec<(usize, Splice)>,
    /// The descriptions that earlier splices of this output give to every reader, and so need no
    /// repeating.
    announced: Announced,
    warnings: usize,
}

impl Out {
    pub(super) fn new(framing: Framing) -> Out {
        Out {
            framing,
            now: SystemTime::now().into(),
            at: Label::default(),
            stream: None,
            subxact: None,
            bytes: Vec::new(),
            open: None,
            opened_at: Lsn::INVALID,
            messages: 0,
            splices: Vec::new(),
            announced: Announced::default(),
            warnings: 0,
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

    /// Starts one of pgoutput's messages about a change, which in a streamed block names its
    /// transaction.
    #[inline]
    pub fn change_message(&mut self, tag: u8) -> &mut Vec<u8> {
        let subxact = self.subxact;
        let message = self.message();
        message.push(tag);
        subxact.inspect(|xid| message.put_u32(xid.0));
        message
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

    /// Has the announcement sent here to readers that lack it.
    #[inline]
    pub fn announce(&mut self, announcement: &Arc<Announcement>) {
        if self.announced.learn(announcement) {
            self.splice(Splice::Announce(
                announcement.clone(),
                self.at,
                self.subxact,
            ));
        }
    }

    /// Has the `stale` tables and types described again before their next change, to every reader.
    pub fn forget(&mut self, stale: Stale) {
        self.announced.forget(stale);
        self.splice(Splice::Forget(stale));
    }

    /// Warns the readers that do not know yet that these publications are skipped.
    pub fn warn_absent(&mut self, absent: &Absent) {
        if self.announced.learn_absent(absent) {
            self.splice(Splice::WarnAbsent(absent.clone()));
        }
    }

    pub fn warn(&mut self, warning: &Arc<PgError>) {
        if self.warnings < MAX_WARNINGS {
            self.warnings += 1;
            self.splice(Splice::Warn(warning.clone()));
        }
    }

    /// Makes all of the output one block of a streamed transaction.
    pub(super) fn begin_block(&mut self, xid: Xid) {
        self.stream = Some(xid);
    }

    pub(super) fn roll_back_stream(&mut self, xid: Xid) {
        self.splice(Splice::RollBackStream(xid));
    }

    pub(super) fn end_stream(&mut self, xid: Xid) {
        self.announced = Announced::default();
        self.splice(Splice::EndStream(xid));
    }

    /// Adds a splice at the end of the finished messages.
    fn splice(&mut self, splice: Splice) {
        let offset = self.open.unwrap_or(self.bytes.len());
        self.splices.push((offset, splice));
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
            stream: self.stream,
        }
    }
}

pub struct Output {
    pub(super) framing: Framing,
    now: Timestamp,
    bytes: Bytes,
    /// The memory that it takes.
    pub(super) weight: usize,
    messages: u64,
    splices: Vec<(usize, Splice)>,
    stream: Option<Xid>,
}

impl Output {
    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Hands over the output, with the announcements that this reader lacks. Returns how many
    /// messages that is.
    pub fn deliver(&self, announced: &mut Announced, mut send: impl FnMut(Part<'_>)) -> u64 {
        announced.prune();
        let (mut sent, mut messages) = (0, self.messages);
        for (offset, splice) in &self.splices {
            let mut before = || {
                Part::Messages(
                    self.bytes
                        .slice(std::mem::replace(&mut sent, *offset)..*offset),
                )
            };
            match splice {
                Splice::Announce(announcement, at, subxact) => {
                    let is_lacking = match self.stream {
                        Some(xid) => announced.learn_streamed(xid, announcement),
                        None => announced.learn(announcement),
                    };
                    if !is_lacking {
                        continue;
                    }
                    send(before());
                    for message in announcement
                        .descriptions
                        .iter()
                        .flat_map(|each| &each.messages)
                    {
                        let mut framed = vec![0; self.framing.header_len()];
                        framed.push(message[0]);
                        subxact.inspect(|xid| framed.put_u32(xid.0));
                        framed.extend_from_slice(&message[1..]);
                        self.framing.finish(&mut framed, *at, self.now, false);
                        send(Part::Messages(framed.into()));
                        messages += 1;
                    }
                }
                Splice::WarnAbsent(absent) if announced.learn_absent(absent) => {
                    send(before());
                    tracing::warn!(publications = ?absent, "skipped publications that did not exist at a change");
                    for name in absent.iter() {
                        send(Part::Warning(&skipped_publication(name)));
                    }
                }
                Splice::Warn(warning) => {
                    send(before());
                    send(Part::Warning(warning));
                }
                Splice::Forget(stale) => match self.stream {
                    Some(xid) => announced.streams.entry(xid).or_default().forget(*stale),
                    None => announced.forget(*stale),
                },
                Splice::RollBackStream(xid) => {
                    (announced.streams.entry(*xid).or_default()).forget(Stale::AllTables);
                }
                Splice::EndStream(xid) => announced.end_stream(*xid),
                Splice::WarnAbsent(_) => {}
            }
        }
        send(Part::Messages(self.bytes.slice(sent..)));
        messages
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wire::Oid;

    use super::*;
    use crate::output::announce::{Description, MAX_ANNOUNCED};

    fn change_to(table: u32) -> Output {
        let mut out = Out::new(Framing::Rows);
        out.reserve(4096);
        let (table, messages) = (Oid(table), vec![b"relation".into()]);
        let descriptions = vec![Arc::new(Description { table, messages })];
        out.announce(&Arc::new(Announcement {
            table,
            descriptions,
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
        let mut messages = |table| change_to(table).deliver(&mut announced, |_| {});
        assert_eq!([messages(0), messages(0)], [2, 1]);
        assert!((1..=MAX_ANNOUNCED as u32).all(|table| messages(table) == 2));
        assert_eq!([messages(0), messages(0)], [2, 1]);
        assert_eq!(messages(1), 2);
    }
}
