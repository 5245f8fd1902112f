//! Reads published WAL: from the shared tail if it is there, otherwise from the segment files.

use std::time::{Duration, Instant};

use bytes::Bytes;
use walrelay_wal::PAGE_SIZE;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::Log;
use crate::blocking::blocking;
use crate::stats::ReadSource;
use crate::storage::disk::{Open, OpenFile};

pub struct Chunk {
    /// Never empty. It ends where the caller asked, at a page boundary or at the end of an append.
    pub bytes: Bytes,
    pub source: ReadSource,
    /// Spent reading a file.
    pub time: Duration,
}

/// Reads published WAL. Reads fail once a fork has discarded WAL, so no reader mixes two timelines.
#[derive(Clone)]
pub struct LogReader {
    log: Log,
    generation: u64,
    /// The last segment read, and its name.
    file: Option<(String, OpenFile)>,
}

impl Log {
    pub fn reader(&self) -> LogReader {
        LogReader {
            log: self.clone(),
            generation: self.0.tail.lock().generation,
            file: None,
        }
    }
}

/// Where a read of at most `max` bytes ends.
fn limit(at: Lsn, upto: Lsn, max: usize) -> Lsn {
    let (farthest, page) = (at + max as u64, (at + max as u64).align_down(PAGE_SIZE));
    if upto <= farthest {
        upto
    } else if page > at {
        page
    } else {
        farthest
    }
}

impl LogReader {
    /// The [`super::Flushed::generation`] that this reader is good for.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether the segment that it has open is only in the archive.
    pub fn is_in_archive(&self) -> bool {
        (self.file.as_ref()).is_some_and(|(_, file)| file.fd().is_none())
    }

    pub fn closed(self) -> LogReader {
        LogReader { file: None, ..self }
    }

    /// Reads without blocking, if the tail has `at`. In every read, `at` < `upto` ≤ flushed.
    #[inline]
    pub fn read_memory(&mut self, at: Lsn, upto: Lsn, max: usize) -> Option<Chunk> {
        let tail = self.log.0.tail.lock();
        let bytes = tail
            .read(at, limit(at, upto, max))
            .filter(|_| tail.generation == self.generation)?;
        drop(tail);
        // An open file would keep its space after the segment is removed.
        self.file = None;
        Some(Chunk {
            bytes,
            source: ReadSource::Memory,
            time: Duration::ZERO,
        })
    }

    pub fn read_blocking(&mut self, at: Lsn, upto: Lsn, max: usize) -> PgResult<Chunk> {
        if let Some(chunk) = self.read_memory(at, upto, max) {
            return Ok(chunk);
        }
        let started = Instant::now();
        let (file, offset, len) = self.locate(at, upto, max)?;
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(Chunk {
            bytes: bytes.into(),
            source: ReadSource::Disk,
            time: started.elapsed(),
        })
    }

    pub async fn read(&mut self, at: Lsn, upto: Lsn, max: usize) -> PgResult<Chunk> {
        if let Some(chunk) = self.read_memory(at, upto, max) {
            return Ok(chunk);
        }
        let mut reader = self.clone();
        let chunk;
        (*self, chunk) = blocking(move || {
            let chunk = reader.read_blocking(at, upto, max);
            (reader, chunk)
        })
        .await;
        chunk
    }

    /// The file, offset and length that [`LogReader::read_blocking`] would read. Does blocking I/O.
    ///
    /// Published bytes never change in their file, so they stay right whatever happens to the log.
    pub fn locate(&mut self, at: Lsn, upto: Lsn, max: usize) -> PgResult<(OpenFile, u64, usize)> {
        let segments = &self.log.0.segments;
        let name = segments.name(&self.log.history(), at);
        let opened = match self.file.take() {
            Some((open, file)) if open == name => Ok(file),
            _ => segments.dir().open(&name, Open::Read),
        };
        if self.log.0.tail.lock().generation != self.generation {
            let message = "the WAL being read was given up at a timeline switch";
            return Err(PgError::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        let file = match opened {
            Err(_) if at < self.log.oldest() => return Err(self.log.removed(at)),
            // A timeline switch has just given the segment a new name.
            Err(_) if name != segments.name(&self.log.history(), at) => {
                return self.locate(at, upto, max);
            }
            opened => opened?,
        };
        self.file = Some((name, file.clone()));
        let end = limit(at, upto, max).min(segments.size().end(at));
        Ok((file, segments.size().offset(at), end.since(at) as usize))
    }
}
