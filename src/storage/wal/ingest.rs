//! The writing side of a relay's log: the upstream's bytes, checked before they are stored.
//!
//! An incomplete last record is stored too, because an upstream that crashes there continues its
//! WAL from that byte.

use walrelay_wal::{PAGE_SIZE, Parser, Record, WalError};
use walrelay_wire::{FullXid, Lsn, PgResult, TimelineId, Xid};

use super::Log;
use super::control::Tip;
use crate::blocking::blocking;
use crate::storage::disk::DiskResult;

pub struct Ingest {
    log: Log,
    tip: Tip,
    /// Has parsed all WAL up to `tip`. `None` after it rejected some input.
    parser: Option<Parser>,
}

impl Ingest {
    pub fn new(log: Log) -> Ingest {
        let (tip, parser) = (log.0.buffer.lock().tip, log.0.parser.lock().take());
        Ingest { log, tip, parser }
    }

    /// The position from which the upstream must stream next.
    pub fn end(&self) -> Lsn {
        self.tip.end
    }

    /// Appends WAL, which [`Ingest::flush_here`] or [`Ingest::flush_in_background`] should follow.
    /// Bytes that do not continue the log are refused as a whole. It waits while the buffer is
    /// full, and appends nothing if it is dropped meanwhile.
    pub async fn append(&mut self, start: Lsn, bytes: &[u8]) -> PgResult<()> {
        if !self.log.has_room() {
            self.flush_in_background();
            self.log.room().await;
        }
        if self.parser.is_none() {
            self.log.flush(self.tip.end).await;
            let (log, tip) = (self.log.clone(), self.tip);
            self.parser = Some(blocking(move || log.parser_at(tip)).await?);
        }
        self.append_now(start, bytes)
    }

    /// [`Ingest::append`] without the wait for room. It blocks only after bytes were refused.
    pub fn append_now(&mut self, start: Lsn, bytes: &[u8]) -> PgResult<()> {
        if start != self.tip.end {
            let reason = format!("the stored WAL ends at {}", self.tip.end);
            return Err(WalError::new(start, reason).into());
        }
        let mut parser = match self.parser.take() {
            Some(parser) => parser,
            None => self.log.parser_at(self.tip)?,
        };
        let (mut tip, mut input, mut records) = (self.tip, bytes, 0);
        let mut newest: Option<Xid> = None;
        while let Some(record) = parser.next(&mut input)? {
            if record.xid.is_normal() && newest.is_none_or(|xid| xid.precedes(record.xid)) {
                newest = Some(record.xid);
            }
            tip = Tip::at(record.start, record.end);
            records += 1;
        }
        if let Some(xid) = newest {
            self.log.raise_next_xid(FullXid::new(0, xid).next().xid());
        }
        tip.end = parser.position();
        (self.tip, self.parser) = (tip, Some(parser));
        let mut buffer = self.log.0.buffer.lock();
        buffer.bytes.out(bytes.len()).extend_from_slice(bytes);
        buffer.tip = tip;
        drop(buffer);
        let stats = &self.log.0.stats.wal;
        stats.records.add(records);
        stats.bytes.add(bytes.len() as u64);
        Ok(())
    }

    /// Has the writer thread flush what was appended, so that the caller can receive more meanwhile.
    pub fn flush_in_background(&self) {
        (self.log).with_buffer(|buffer| buffer.requested = !buffer.bytes.is_empty());
    }

    /// Flushes what was appended on the caller's thread, which saves waking the writer. A flush that
    /// needs a new segment, or finds the writer busy, is left to the writer. Does blocking I/O.
    pub fn flush_here(&self) {
        if !self.log.flush_within_segment() {
            self.flush_in_background();
        }
    }

    /// Moves to `timeline`, whose history file is `history`, at the point where the stored WAL and
    /// that history part. The log must have reached that point, and `timeline` must be the one
    /// that follows it. WAL past it is set aside. The log must be flushed. Does blocking I/O.
    pub fn switch_timeline(&mut self, timeline: TimelineId, history: &[u8]) -> PgResult<()> {
        self.tip = self.log.fork(timeline, history)?;
        self.parser = None;
        Ok(())
    }
}

impl Log {
    /// The position to report upstream as flushed: recovery would find it again.
    pub fn acknowledgeable(&self) -> Lsn {
        let tail = self.0.tail.lock();
        tail.tip.record_end.max(tail.marked)
    }

    /// The last end of a record that is not past `lsn`, or `lsn` if the stored WAL does not show
    /// one. Does blocking I/O.
    pub fn record_end_by(&self, lsn: Lsn) -> Lsn {
        let (history, oldest, last) = (self.history(), self.oldest(), self.flushed().record_end);
        if lsn >= last {
            return last;
        }
        // Records can only be read forwards, and one can have any length.
        let mut span = PAGE_SIZE;
        loop {
            let from = lsn.saturating_sub(span).align_down(PAGE_SIZE).max(oldest);
            let (mut parser, mut found) = (Parser::new(self.layout(), from), None);
            let visit = |record: &Record<'_>| found = Some(record.end.min(lsn));
            let scanned = self.0.segments.scan(&history, &mut parser, lsn, visit);
            match (scanned, found) {
                (Ok(()), Some(end)) => return end,
                // A start in the padding after a segment switch fails too.
                (_, None) if from > oldest => span *= 2,
                _ => return lsn,
            }
        }
    }

    /// A parser that has read the last, partial record of flushed WAL that ends at `tip`.
    fn parser_at(&self, tip: Tip) -> DiskResult<Parser> {
        Ok(self.parse_from(tip, tip.end)?.0)
    }

    /// Reads the stored WAL from the last whole record of `tip` to `end`, and returns the tip there.
    pub(super) fn parse_from(&self, mut tip: Tip, end: Lsn) -> DiskResult<(Parser, Tip)> {
        let mut parser = match tip.last_record.valid() {
            Some(prev) => Parser::after(self.layout(), prev, tip.record_end),
            None => Parser::new(self.layout(), tip.record_end),
        };
        let (segments, history) = (&self.0.segments, self.history());
        let visit = |record: &Record<'_>| tip = Tip::at(record.start, record.end);
        let scanned = segments.scan(&history, &mut parser, end, visit);
        scanned.map_err(|fault| segments.damage(&history, fault))?;
        Ok((parser, Tip { end, ..tip }))
    }
}
