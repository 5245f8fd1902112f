//! The maintenance thread, which prepares the next segment and stores the durable mark, so that no
//! commit waits for either.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use walrelay_wire::{FullXid, Lsn};

use super::Log;
use super::control::Control;
use crate::storage::disk::{DiskError, DiskResult, Open, OpenFile};

/// How long the durable mark may lag the flush position. Recovery takes damage in newer WAL for a
/// torn write.
const MARK_DELAY: Duration = Duration::from_secs(1);
/// A segment is zero-filled in advance only if flushes average less than this. Zero-filling spares
/// each flush a sync of the file system's journal, but writes every byte twice.
const BULK_FLUSH_BYTES: u64 = 256 * 1024;

#[derive(Default)]
pub(super) struct Prepared {
    next: Option<(Lsn, OpenFile)>,
    /// The end of the last segment that the writer took. It may hold WAL that is not published.
    taken_upto: Lsn,
    bulk: bool,
}

impl Prepared {
    /// Empties the prepared segment, to give its space to the decoder.
    pub fn discard(&mut self) -> DiskResult<()> {
        self.next.take().map_or(Ok(()), |(_, file)| file.set_len(0))
    }
}

#[derive(Default)]
pub(super) struct Chores {
    due: Mutex<Due>,
    changed: Condvar,
}

#[derive(Default)]
struct Due {
    segment: bool,
    mark: Option<Instant>,
    stop: bool,
}

impl Chores {
    fn add(&self, change: impl FnOnce(&mut Due)) {
        change(&mut self.due.lock());
        self.changed.notify_one();
    }

    pub fn stop(&self) {
        self.add(|due| due.stop = true);
    }

    pub fn segment_is_needed(&self) {
        self.add(|due| due.segment = true);
    }

    pub fn mark_is_behind(&self) {
        if self.due.lock().mark.is_none() {
            self.add(|due| due.mark = Some(Instant::now() + MARK_DELAY));
        }
    }

    /// Waits for the next step to take, or for the end.
    fn next(&self) -> Option<fn(&Log) -> DiskResult<()>> {
        let mut due = self.due.lock();
        while !due.stop {
            if due.mark.take_if(|at| *at <= Instant::now()).is_some() {
                return Some(Log::record_mark);
            }
            if std::mem::take(&mut due.segment) {
                return Some(Log::prepare_ahead);
            }
            match due.mark {
                Some(at) => drop(self.changed.wait_until(&mut due, at)),
                None => self.changed.wait(&mut due),
            }
        }
        None
    }
}

impl Log {
    pub(super) fn run_maintenance(&self) {
        self.0.chores.segment_is_needed();
        while let Some(step) = self.0.chores.next() {
            // The writer reports a full disk once it is held up, and tries again itself.
            match step(self) {
                Err(error) if error.is_full() => self.0.chores.mark_is_behind(),
                Err(_) => return,
                Ok(()) => {}
            }
        }
    }

    /// Records that all published WAL is durable. Does blocking I/O.
    pub fn record_mark(&self) -> DiskResult<()> {
        self.update_control(|control| {
            control.mark = self.0.tail.lock().tip;
            // Read second, so that it is above all that the mark covers.
            control.next_xid = FullXid(self.0.next_xid.load(Ordering::Acquire));
        })
    }

    pub(super) fn update_control(&self, change: impl FnOnce(&mut Control)) -> DiskResult<()> {
        let mut control = self.0.control.lock();
        self.check_not_failed()?;
        let mut new = control.clone();
        change(&mut new);
        if new != *control {
            new.store(&self.0.dir)
                .map_err(|error| self.fail_unless_full(error))?;
            self.0.tail.lock().marked = new.mark.end;
            *control = new;
        }
        Ok(())
    }

    pub(super) fn fail_unless_full(&self, error: DiskError) -> DiskError {
        if error.is_full() {
            error
        } else {
            self.fail(error)
        }
    }

    /// Prepares the segment that the writer will need next, unless it is ready. Does blocking I/O.
    pub fn prepare_ahead(&self) -> DiskResult<()> {
        let mut prepared = self.0.prepared.lock();
        self.check_not_failed()?;
        if prepared.next.is_none() {
            let after_published = self.flushed().lsn.align_up(self.0.segments.size().bytes());
            let start = prepared.taken_upto.max(after_published);
            let file = self
                .prepare(start, prepared.bulk)
                .map_err(|error| self.fail_unless_full(error))?;
            prepared.next = Some((start, file));
        }
        Ok(())
    }

    /// Whether a segment that took this many flushes was written in large ones.
    pub(super) fn is_bulk(&self, flushes: u64) -> bool {
        flushes > 0 && self.0.segments.size().bytes() / flushes >= BULK_FLUSH_BYTES
    }

    /// The empty segment at `start`, for a writer that took `flushes` to fill the one before.
    pub(super) fn take_segment(&self, start: Lsn, flushes: u64) -> DiskResult<OpenFile> {
        let size = self.0.segments.size();
        let mut prepared = self.0.prepared.lock();
        prepared.bulk = self.is_bulk(flushes);
        let file = match prepared.next.take() {
            Some((at, file)) if at == start => file,
            _ => self.prepare(start, prepared.bulk)?,
        };
        prepared.taken_upto = size.end(start);
        self.0.chores.segment_is_needed();
        Ok(file)
    }

    fn prepare(&self, start: Lsn, bulk: bool) -> DiskResult<OpenFile> {
        let (segments, dir) = (&self.0.segments, self.0.segments.dir());
        let name = segments.name(&self.history(), start);
        let attempt = || {
            self.leave_room_for_decoder()?;
            dir.claim_reserve()?;
            let file = dir.open(&name, Open::Create)?;
            file.allocate(segments.size().bytes())?;
            if !bulk {
                segments.zero(&file, 0)?;
                // For speed alone: otherwise the first commit in the segment would write it all.
                file.sync()?;
            }
            dir.sync()?;
            self.0.stats.wal.segments_created.increment();
            Ok(file)
        };
        let recorded = attempt().and_then(|file| {
            // Recorded before any WAL goes in, so that losing the file is noticed while the mark is
            // still behind it.
            let end = Some(segments.size().end(start));
            self.update_control(|control| control.segments_end = control.segments_end.max(end))?;
            Ok(file)
        });
        recorded.inspect_err(|error: &DiskError| {
            if error.is_full() {
                // The file is emptied, to leave room for the state files, whose saves can free
                // more. It keeps its name, since the control file may expect it.
                drop(dir.open(&name, Open::Create));
                self.note_segment_refused();
            }
        })
    }
}
