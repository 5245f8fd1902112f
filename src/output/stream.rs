//! One reader's way through a change log, in chunks that it renders or finds rendered.

use std::sync::Arc;

use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::JoinHandle;
use walrelay_proto::Lsn;

use super::chunk::{Chunk, Cursor};
use super::render::{Limits, Render};
use super::share::{Group, Key, Renderings};
use super::{Format, Framing};
use crate::changelog::{ChangeLog, Io, ReadError, ReadResult, Reader, Reads};

pub enum Next {
    Chunk(Arc<Chunk>),
    /// The stream has been through all that is published.
    CaughtUp,
    /// The next entry is outside its [`Limits`].
    AtLimit,
}

type Rendered = ReadResult<Arc<Chunk>>;

pub struct Stream {
    renderings: Renderings,
    group: Arc<Group>,
    log: ChangeLog,
    changed: watch::Receiver<()>,
    /// Away while `job` runs.
    reader: Option<Reader>,
    job: Option<JoinHandle<(Reader, Rendered)>>,
    cursor: Cursor,
    limits: Limits,
    reads: Reads,
}

/// The rendering of one chunk, and the turn to do it for the group.
struct Job {
    render: Arc<dyn Render>,
    renderings: Renderings,
    cursor: Cursor,
    limits: Limits,
    turn: Option<Turn>,
}

struct Turn {
    key: Key,
    cell: OwnedMutexGuard<Option<Arc<Chunk>>>,
}

impl Job {
    fn run(&mut self, reader: &mut Reader, io: Io) -> Rendered {
        let chunk = Arc::new(self.render.render(reader, self.cursor, self.limits, io)?);
        let stats = &self.renderings.stats.decoder;
        stats.rendered_bytes.add(chunk.output.len() as u64);
        if let Some(Turn { key, mut cell }) = self.turn.take() {
            let common = chunk.error.is_none() && chunk.oldest_prepare >= self.limits.two_phase_at;
            *cell = common.then(|| chunk.clone());
            let bytes = if common { chunk.output.weight } else { 0 };
            self.renderings.taken(key, bytes);
        }
        Ok(chunk)
    }
}

impl Stream {
    pub fn new(
        renderings: &Renderings,
        log: &ChangeLog,
        format: Format,
        limits: Limits,
    ) -> ReadResult<Stream> {
        let reader = log.reader();
        let cursor = Cursor {
            place: reader.near(limits.from)?,
            within: None,
            reached: Lsn::INVALID,
            finished: Lsn::INVALID,
        };
        Ok(Stream {
            renderings: renderings.clone(),
            group: renderings.join(log, format),
            log: log.clone(),
            changed: log.subscribe(),
            reader: Some(reader),
            job: None,
            cursor,
            limits,
            reads: Reads::default(),
        })
    }

    /// The same stream in a log that has been opened anew, unless it is inside a transaction.
    pub fn reopen(&self, log: &ChangeLog) -> ReadResult<Stream> {
        if self.cursor.within.is_some() {
            return Err(ReadError::Closed);
        }
        let limits = Limits {
            from: self.finished().max(self.limits.from),
            ..self.limits
        };
        Stream::new(&self.renderings, log, self.group.format.clone(), limits)
    }

    /// The end of the last entry that has been returned whole, or was not asked for.
    pub fn finished(&self) -> Lsn {
        self.cursor.finished
    }

    /// No position in what has been returned is later than this. BEGIN can name its commit's.
    pub fn reached(&self) -> Lsn {
        self.cursor.finished.max(self.cursor.reached + 1)
    }

    /// Lets no further entry begin once `messages` more have been made.
    pub fn limit_messages(&mut self, messages: u64) {
        self.limits.messages = messages;
    }

    /// What has been read since the last call. Another reader's rendering counts as memory.
    pub fn take_reads(&mut self) -> Reads {
        std::mem::take(&mut self.reads)
    }

    /// Whether [`Stream::next`] would find nothing.
    pub fn is_caught_up(&mut self) -> bool {
        let has_entry = self
            .reader
            .as_mut()
            .map(|reader| reader.has_entry(&mut self.cursor.place));
        matches!(has_entry, Some(Ok(false)))
    }

    /// Waits until there may be more than when [`Stream::next`] last began.
    pub async fn changed(&mut self) {
        // This stream's own handle keeps the sender alive.
        let _ = self.changed.changed().await;
    }

    /// Cancel-safe: a rendering that has begun goes on, for this reader and for the others.
    pub async fn next(&mut self) -> ReadResult<Next> {
        if self.job.is_none() {
            self.changed.mark_unchanged();
            let reader = self.reader.get_or_insert_with(|| self.log.reader());
            if !reader.has_entry(&mut self.cursor.place)? {
                reader.rest();
                return Ok(Next::CaughtUp);
            }
            if let Some(chunk) = self.begin().await? {
                return Ok(self.pass(chunk));
            }
        }
        let Some(job) = &mut self.job else {
            return Ok(Next::CaughtUp);
        };
        let (mut reader, chunk) = crate::disk::joined(job).await;
        self.reads.add(reader.take_reads());
        (self.job, self.reader) = (None, Some(reader));
        Ok(self.pass(chunk?))
    }

    /// Finds or renders the next chunk, or else starts the job that will.
    async fn begin(&mut self) -> ReadResult<Option<Arc<Chunk>>> {
        let mut job = Job {
            render: self.group.format.render.clone(),
            renderings: self.renderings.clone(),
            cursor: self.cursor,
            limits: self.limits,
            turn: None,
        };
        // Until it has come to its own start, a reader leaves out entries that others send.
        let readers = Arc::strong_count(&self.group);
        let streams = self.group.format.request.framing == Framing::Stream;
        let key = self.group.key(&self.cursor);
        if streams
            && self.cursor.reached >= self.limits.from
            && let Some(cell) = self.renderings.cell(key, readers)
        {
            let cell = cell.lock_owned().await;
            match &*cell {
                Some(chunk) if chunk.oldest_prepare >= self.limits.two_phase_at => {
                    self.renderings.taken(key, 0);
                    self.renderings
                        .stats
                        .decoder
                        .shared_bytes
                        .add(chunk.output.len() as u64);
                    self.reads.memory_bytes += chunk.output.len() as u64;
                    return Ok(Some(chunk.clone()));
                }
                Some(_) => {}
                None => job.turn = Some(Turn { key, cell }),
            }
        }
        let mut reader = self.reader.take().unwrap_or_else(|| self.log.reader());
        match job.run(&mut reader, Io::Memory) {
            Err(ReadError::NeedsDisk) => {
                let turn = self.renderings.disk_turns.clone().acquire_owned().await;
                self.job = Some(tokio::task::spawn_blocking(move || {
                    let _turn = turn;
                    let chunk = job.run(&mut reader, Io::Disk);
                    reader.release_buffers();
                    (reader, chunk)
                }));
                Ok(None)
            }
            chunk => {
                self.reads.add(reader.take_reads());
                self.reader = Some(reader);
                chunk.map(Some)
            }
        }
    }

    fn pass(&mut self, chunk: Arc<Chunk>) -> Next {
        let before = self.group.key(&self.cursor);
        self.cursor = chunk.end;
        if before == self.group.key(&self.cursor) && chunk.error.is_none() {
            return Next::AtLimit;
        }
        Next::Chunk(chunk)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if Arc::strong_count(&self.group) == 1 {
            self.renderings.disband(&self.group);
        }
    }
}
