//! The writer thread: writes and syncs the WAL buffer, then publishes it. One sync serves all
//! waiting commits. A relay's receiver that has caught up takes the same steps on its own thread.

use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use walrelay_wire::Lsn;

use super::blocks::{pieces, split_front};
use super::control::Tip;
use super::{Health, Log, Mode};
use crate::storage::disk::{DiskError, DiskResult, Open, OpenFile};

const FULL_DISK_RETRY: Duration = Duration::from_millis(100);
/// How long the log waits for room before it reports a full disk and leaves the upstream. Shorter
/// waits are normal while the decoder and the consumers free room.
pub const FULL_DISK_PATIENCE: Duration = Duration::from_secs(3);
/// Only this many of the newest segments are dropped from the page cache. Older ones are left to
/// the kernel.
const RECENT_SEGMENTS: u64 = 3;

#[derive(Clone, Debug)]
pub enum FlushError {
    /// No segment could be prepared for lack of space. Nothing is lost, and the flush may be tried
    /// again.
    Full(DiskError),
    /// The log takes no more until it has been recovered.
    Failed(DiskError),
}

impl FlushError {
    pub fn into_inner(self) -> DiskError {
        let (FlushError::Full(error) | FlushError::Failed(error)) = self;
        error
    }
}

pub(super) struct Writer {
    /// Synced up to here. It is ahead of what is published only inside a batch.
    written: Lsn,
    /// The segment that holds `written`, once it has been opened.
    file: Option<OpenFile>,
    /// The unpublished rest of a batch that a full disk interrupted.
    pending: Option<(Vec<Bytes>, Tip)>,
    /// Since when it has waited for a segment.
    full_since: Option<Instant>,
    /// Flushes into the current segment.
    flushes: u64,
    /// The segments from here on have not been dropped from the page cache.
    cached: Lsn,
}

impl Writer {
    pub fn new(tip: Tip) -> Writer {
        Writer {
            written: tip.end,
            file: None,
            pending: None,
            full_since: None,
            flushes: 0,
            cached: Lsn::INVALID,
        }
    }
}

impl Log {
    pub(super) fn run_writer(&self) {
        let mut idle_since = Instant::now();
        // A full disk can have interrupted the flush that a start makes.
        let mut interrupted = self.0.writer.lock().pending.is_some();
        while std::mem::take(&mut interrupted) || self.wait_for_work() {
            let started = Instant::now();
            while let Err(error) = self.flush_now() {
                if matches!(error, FlushError::Failed(_)) || self.0.buffer.lock().stopping {
                    return;
                }
                thread::sleep(FULL_DISK_RETRY);
            }
            let pause = started - std::mem::replace(&mut idle_since, Instant::now());
            self.0
                .buffer
                .lock()
                .group
                .record(pause, idle_since - started);
        }
    }

    /// Flushes all that has been appended. Does blocking I/O.
    pub fn flush_now(&self) -> Result<(), FlushError> {
        self.flush_buffer(&mut self.0.writer.lock())
    }

    /// Flushes all that has been appended, unless that could mean a wait for the writer thread or for
    /// a segment. Returns whether it did. Only the log's one appender may call it. Does blocking I/O.
    pub(super) fn flush_within_segment(&self) -> bool {
        let Some(mut writer) = self.0.writer.try_lock() else {
            return false;
        };
        let fits = self.end() <= self.0.segments.size().end(writer.written);
        // A failure reaches the caller through the log's health.
        fits && writer.file.is_some() && self.flush_buffer(&mut writer).is_ok()
    }

    fn flush_buffer(&self, writer: &mut Writer) -> Result<(), FlushError> {
        self.check_not_failed().map_err(FlushError::Failed)?;
        if let Some((blocks, tip)) = writer.pending.take() {
            self.flush_batch(writer, blocks, tip)?;
        }
        let (blocks, tip) = {
            let mut buffer = self.0.buffer.lock();
            buffer.requested = false;
            buffer.group.take();
            (buffer.bytes.take(), buffer.tip)
        };
        if blocks.is_empty() {
            return Ok(());
        }
        self.0.room.notify_waiters();
        self.flush_batch(writer, blocks, tip)
    }

    fn flush_batch(
        &self,
        writer: &mut Writer,
        mut blocks: Vec<Bytes>,
        tip: Tip,
    ) -> Result<(), FlushError> {
        let size = self.0.segments.size();
        let len: usize = blocks.iter().map(Bytes::len).sum();
        let resumed_at = writer.written;
        let index = |lsn| len - tip.end.since(lsn) as usize;
        while writer.written < tip.end {
            let file = match writer
                .file
                .take()
                .map_or_else(|| self.enter_segment(writer), Ok)
            {
                Ok(file) => file,
                Err(error) if error.is_full() => {
                    if writer.written > resumed_at {
                        self.publish_written(&mut blocks, writer.written)
                            .map_err(|error| FlushError::Failed(self.fail(error)))?;
                    }
                    writer.pending = Some((blocks, tip));
                    let since = writer.full_since.get_or_insert_with(Instant::now);
                    if since.elapsed() >= FULL_DISK_PATIENCE {
                        self.set_full(Some(&error));
                    }
                    return Err(FlushError::Full(error));
                }
                Err(error) => return Err(FlushError::Failed(self.fail(error))),
            };
            let segment_end = size.end(writer.written);
            let upto = segment_end.min(tip.end);
            let part = pieces(&blocks, index(writer.written)..index(upto));
            self.write_and_sync(&file, part, size.offset(writer.written))
                .map_err(|error| FlushError::Failed(self.fail(error)))?;
            writer.written = upto;
            writer.flushes += 1;
            if writer.written < segment_end {
                writer.file = Some(file);
            } else if self.is_bulk(writer.flushes) {
                self.drop_from_cache(writer);
            }
        }
        self.0.stats.wal.batch_bytes.record(len as u64);
        self.publish(blocks, tip);
        Ok(())
    }

    /// Publishes what is written of a batch that a full disk has interrupted, and takes that out of
    /// `blocks`. Room comes only from WAL that has been read, so unpublished WAL could fill the disk
    /// for good.
    fn publish_written(&self, blocks: &mut Vec<Bytes>, written: Lsn) -> DiskResult<()> {
        let published = self.0.tail.lock().tip;
        let (_, mut tip) = self.parse_from(published, written)?;
        if self.mode() == Mode::Primary {
            // A crash would overwrite part of a record, so a primary publishes whole ones only.
            tip.end = tip.record_end;
        }
        let len = tip.end.since(published.end) as usize;
        if len > 0 {
            self.publish(split_front(blocks, len), tip);
        }
        Ok(())
    }

    /// Frees the pages of the recent segments that everyone has read, because the next one is
    /// written faster into pages that have just been freed.
    fn drop_from_cache(&self, writer: &mut Writer) {
        let (segments, size) = (&self.0.segments, self.0.segments.size());
        let recent = writer
            .written
            .saturating_sub(RECENT_SEGMENTS * size.bytes());
        let read = size.start(self.first_unread().min(writer.written));
        writer.cached = writer.cached.max(recent);
        while writer.cached < read {
            let name = segments.name(&self.history(), writer.cached);
            // It may have been removed, which frees its pages too.
            if let Ok(file) = segments.dir().open(&name, Open::Read) {
                file.drop_from_cache();
            }
            writer.cached += size.bytes();
        }
    }

    fn enter_segment(&self, writer: &mut Writer) -> DiskResult<OpenFile> {
        let (segments, at) = (&self.0.segments, writer.written);
        self.note_unpublished(at.since(self.flushed().lsn));
        let file = if segments.size().offset(at) == 0 {
            self.take_segment(at, writer.flushes)?
        } else {
            segments
                .dir()
                .open(&segments.name(&self.history(), at), Open::Write)?
        };
        (writer.flushes, writer.full_since) = (0, None);
        self.set_full(None);
        Ok(file)
    }

    fn write_and_sync<'a>(
        &self,
        file: &OpenFile,
        pieces: impl Iterator<Item = &'a [u8]>,
        mut offset: u64,
    ) -> DiskResult<()> {
        let stats = &self.0.stats.wal;
        let start = Instant::now();
        for piece in pieces {
            file.write_all_at(piece, offset)?;
            offset += piece.len() as u64;
            stats.written_bytes.add(piece.len() as u64);
            stats.writes.increment();
        }
        let written = Instant::now();
        file.sync()?;
        stats.write_time.record_time(written - start);
        stats.fsync_time.record_time(written.elapsed());
        stats.syncs.increment();
        Ok(())
    }

    fn publish(&self, blocks: Vec<Bytes>, tip: Tip) {
        let settings = self.0.settings.get();
        let old = (self.0.tail.lock()).push(blocks, tip, settings.wal_tail_size as usize);
        // The watch goes first, so that a committer who has been answered finds its commit there.
        self.0.flushed.send_modify(|flushed| {
            flushed.lsn = tip.end;
            flushed.record_end = tip.record_end;
        });
        self.note_unpublished(0);
        self.0.waiters.release(tip.end);
        self.0.chores.mark_is_behind();
        // One buffer is filled while another is written.
        (self.0.buffer.lock().bytes).reuse(old, 2 * settings.wal_buffers as usize);
    }

    fn set_full(&self, cause: Option<&DiskError>) {
        self.0.stats.wal.disk_full.set(cause.is_some().into());
        self.0.health.send_if_modified(|health| {
            *health = match (&*health, cause) {
                (Health::Good, Some(error)) => {
                    tracing::error!(%error, "the disk is full: no WAL is taken until there is room");
                    Health::Full(error.clone())
                }
                (Health::Full(_), None) => {
                    tracing::info!("the disk has room again");
                    Health::Good
                }
                _ => return false,
            };
            true
        });
    }
}
