//! The buffer between appenders and the writer, and the rule for when the writer is woken.

use std::thread;
use std::time::Instant;

use walrelay_wire::Lsn;

use super::Log;
use super::blocks::Blocks;
use super::control::Tip;
use super::group_commit::GroupCommit;
use crate::settings::Settings;

pub(super) struct Buffer {
    /// The WAL that ends at `tip`, and that the writer has not taken yet.
    pub bytes: Blocks,
    pub tip: Tip,
    /// Whether somebody waits for these bytes.
    pub requested: bool,
    pub stopping: bool,
    pub group: GroupCommit,
    writer: WriterState,
    capacity: usize,
    flush_after: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriterState {
    /// The writer is running, and will check the buffer before it sleeps.
    Busy,
    /// The writer sleeps until `wal_writer_delay` has passed.
    Timed,
    /// The writer waits briefly for more committers to join a flush.
    Gathering,
    Idle,
}

impl Buffer {
    pub fn new(tip: Tip, settings: &Settings) -> Buffer {
        let mut buffer = Buffer {
            bytes: Blocks::default(),
            tip,
            requested: false,
            stopping: false,
            group: GroupCommit::default(),
            writer: WriterState::Busy,
            capacity: 0,
            flush_after: 0,
        };
        buffer.configure(settings);
        buffer
    }

    fn configure(&mut self, settings: &Settings) {
        self.capacity = settings.wal_buffers as usize;
        self.flush_after = (settings.wal_writer_flush_after as usize).min(self.capacity);
    }

    /// Notes that a committer waits for what the buffer holds.
    pub fn request(&mut self) {
        if !self.bytes.is_empty() {
            self.requested = true;
            self.group.request();
        }
    }

    fn is_due(&self) -> bool {
        !self.bytes.is_empty() && (self.requested || self.bytes.len() >= self.flush_after)
    }

    /// Whether the caller must wake the writer. Only the first caller gets `true`.
    fn claim_wake_up(&mut self) -> bool {
        let wake = match self.writer {
            WriterState::Busy => false,
            WriterState::Timed => self.is_due(),
            WriterState::Gathering => self.group.gather().is_none(),
            WriterState::Idle => !self.bytes.is_empty(),
        };
        if wake {
            self.writer = WriterState::Busy;
        }
        wake
    }
}

impl Log {
    /// Runs `change` in the buffer's critical section, then wakes the writer if it has work.
    #[inline]
    pub(super) fn with_buffer<T>(&self, change: impl FnOnce(&mut Buffer) -> T) -> T {
        let mut buffer = self.0.buffer.lock();
        let result = change(&mut buffer);
        let wake = buffer.claim_wake_up();
        drop(buffer);
        if wake {
            self.0.wake_writer.notify_one();
        }
        result
    }

    /// Has the WAL up to `lsn` flushed now, without waiting for it.
    pub fn request_flush(&self, lsn: Lsn) {
        self.with_buffer(|buffer| {
            let start = buffer.tip.end.saturating_sub(buffer.bytes.len() as u64);
            if lsn > start {
                buffer.request();
            }
        });
    }

    /// Waits until the WAL up to `lsn` is durable.
    pub async fn flush(&self, lsn: Lsn) {
        if !self.is_flushed(lsn) {
            self.request_flush(lsn);
            self.wait_flushed(lsn).await;
        }
    }

    /// The end of all that has been appended, flushed or not.
    pub fn end(&self) -> Lsn {
        self.0.buffer.lock().tip.end
    }

    /// Whether the buffer is below `wal_buffers`. One append may take it past that.
    #[inline]
    pub fn has_room(&self) -> bool {
        let buffer = self.0.buffer.lock();
        buffer.bytes.len() < buffer.capacity
    }

    /// Waits until [`Log::has_room`].
    pub async fn room(&self) {
        while !self.has_room() {
            let taken = self.0.room.notified();
            if !self.has_room() {
                self.0.stats.wal.buffers_full.increment();
                taken.await;
            }
        }
    }

    /// Sleeps until a flush is due. Returns false once the log is stopping.
    ///
    /// The timer runs once more after the last flush, so that steady appenders never find the
    /// writer idle, and have to wake it only to start its timer.
    pub(super) fn wait_for_work(&self) -> bool {
        let until = self
            .0
            .buffer
            .lock()
            .group
            .spin()
            .map(|spin| Instant::now() + spin);
        while until.is_some_and(|until| Instant::now() < until) && !self.0.buffer.lock().is_due() {
            thread::yield_now();
        }
        let (wake, wakeups) = (&self.0.wake_writer, &self.0.stats.wal.writer_wakeups);
        loop {
            let settings = self.0.settings.get();
            let mut buffer = self.0.buffer.lock();
            buffer.configure(&settings);
            if !buffer.is_due() && !buffer.stopping {
                buffer.writer = WriterState::Timed;
                wake.wait_for(&mut buffer, settings.wal_writer_delay);
                buffer.writer = WriterState::Busy;
                wakeups.increment();
            }
            if let Some(moment) = buffer.group.gather() {
                buffer.writer = WriterState::Gathering;
                wake.wait_for(&mut buffer, moment);
                buffer.writer = WriterState::Busy;
                wakeups.increment();
            }
            if !buffer.bytes.is_empty() || buffer.stopping {
                return !buffer.stopping;
            }
            buffer.writer = WriterState::Idle;
            wake.wait(&mut buffer);
            buffer.writer = WriterState::Busy;
            wakeups.increment();
        }
    }
}
