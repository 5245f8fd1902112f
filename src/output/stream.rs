//! One reader's position in a change log. It gets each chunk from another reader of its group, or
//! renders it.

use std::sync::Arc;

use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::JoinHandle;
use walrelay_wire::{Lsn, Oid};

use super::asking::{Asking, Batch, Database, Delay, Inquiry, Known};
use super::budget::{LARGE_BYTES, Lease, Permit, Waiting};
use super::chunk::{Chunk, Cursor};
use super::following::{Following, Task};
use super::render::{Limits, Render};
use super::share::{Group, Key, Renderings};
use super::{Format, Framing, Request, Selection};
use crate::storage::changelog::{ChangeLog, Io, ReadError, ReadResult, Reader, Reads};

pub enum Next {
    Chunk(Arc<Chunk>),
    /// The stream has returned everything that the decoder has published.
    CaughtUp,
    /// The next entry is outside its [`Limits`].
    AtLimit,
    /// The next chunk is large, and other readers hold all the memory for such chunks. Or a row
    /// filter needs the upstream's answers.
    Waiting,
}

/// A chunk, with its share of the budget if it is large.
type Held = (Arc<Chunk>, Option<Arc<Lease>>);

enum Rendered {
    Chunk(Held),
    /// There is no chunk until the upstream has answered these.
    Lacking(Vec<Batch>),
}

enum Begun {
    Done(Rendered),
    Job,
    Waiting,
}

pub struct Stream {
    renderings: Renderings,
    group: Arc<Group>,
    log: ChangeLog,
    changed: watch::Receiver<()>,
    open_changed: watch::Receiver<()>,
    following: Following,
    /// `None` while `job` has borrowed it.
    reader: Option<Reader>,
    job: Option<JoinHandle<(Reader, ReadResult<Rendered>)>>,
    database: Database,
    asking: Option<Asking>,
    known: Known,
    cursor: Cursor,
    limits: Limits,
    reads: Reads,
    /// Set from when the next chunk proves to be large until it has been rendered or found.
    waiting: Option<Waiting>,
    freed: watch::Receiver<()>,
    /// The memory budget of the last chunk returned. It is given back when the caller asks for the
    /// next, having sent that one.
    lease: Option<Arc<Lease>>,
}

/// A chunk that is being rendered on another thread, and the lock that makes the group's other
/// readers wait for it.
struct Job {
    render: Arc<dyn Render>,
    renderings: Renderings,
    task: Task,
    cursor: Cursor,
    limits: Limits,
    database: Oid,
    known: Known,
    turn: Option<Turn>,
    permit: Option<Permit>,
}

struct Turn {
    key: Key,
    cell: OwnedMutexGuard<Option<Arc<Chunk>>>,
}

impl Job {
    fn run(&mut self, reader: &mut Reader, io: Io) -> ReadResult<Rendered> {
        reader.max_change_bytes = match self.permit {
            Some(_) => usize::MAX,
            None => LARGE_BYTES,
        };
        let inquiry = Inquiry::new(self.renderings.asker.as_ref(), self.database, &self.known);
        let chunk =
            (self.render).render(reader, &self.task, self.cursor, self.limits, io, &inquiry)?;
        if inquiry.is_lacking() {
            return Ok(Rendered::Lacking(inquiry.into_batches()));
        }
        let chunk = Arc::new(chunk);
        let lease = chunk.lease(&self.renderings.budget);
        let stats = &self.renderings.stats.decoder;
        stats.rendered_bytes.add(chunk.output.len() as u64);
        if chunk.counts.streamed_blocks > 0 {
            (stats.streamed_transactions).add(chunk.counts.streamed_transactions);
            stats.streamed_bytes.add(chunk.counts.streamed_bytes);
        }
        if let Some(Turn { key, mut cell }) = self.turn.take() {
            let common = chunk.error.is_none() && chunk.oldest_prepare >= self.limits.two_phase_at;
            *cell = common.then(|| chunk.clone());
            let bytes = if common { chunk.output.weight } else { 0 };
            self.renderings.taken(key, bytes);
        }
        Ok(Rendered::Chunk((chunk, lease)))
    }
}

impl Stream {
    pub fn new(
        renderings: &Renderings,
        log: &ChangeLog,
        database: Database,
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
            open_changed: log.subscribe_open(),
            following: Following::default(),
            reader: Some(reader),
            job: None,
            database,
            asking: None,
            known: Known::default(),
            cursor,
            limits,
            reads: Reads::default(),
            waiting: None,
            freed: renderings.budget.subscribe(),
            lease: None,
        })
    }

    /// The same stream in a log that has been opened anew, unless it is inside a transaction.
    pub fn reopen(&self, log: &ChangeLog) -> ReadResult<Stream> {
        if !self.is_between_transactions() {
            return Err(ReadError::Closed);
        }
        let limits = Limits {
            from: self.finished().max(self.limits.from),
            ..self.limits
        };
        let (database, format) = (self.database.clone(), self.group.format.clone());
        Stream::new(&self.renderings, log, database, format, limits)
    }

    /// Whether all that has been returned is whole transactions.
    pub fn is_between_transactions(&self) -> bool {
        self.cursor.within.is_none() && !self.following.has_begun()
    }

    /// A stream like this one that starts at `from`, with another selection.
    pub fn reselect(&self, selection: Selection, from: Lsn) -> ReadResult<Stream> {
        let request = self.group.format.request.clone();
        let format = Format::new(Request {
            selection,
            ..request
        })?;
        let limits = Limits {
            from,
            ..self.limits
        };
        let database = self.database.clone();
        Stream::new(&self.renderings, &self.log, database, format, limits)
    }

    /// The end of the last entry that has been returned whole, or was not asked for.
    pub fn finished(&self) -> Lsn {
        self.cursor.finished
    }

    /// Like [`Stream::finished`], or later if part of an open transaction has been returned since.
    /// A slot that is moved here misses no entry, and is not sent that part again unless it grows.
    pub fn passed(&self) -> Lsn {
        self.cursor.finished.max(self.following.reached)
    }

    /// The latest position that any returned message names. It can be ahead of
    /// [`Stream::finished`], because BEGIN names its commit's position.
    pub fn reached(&self) -> Lsn {
        self.passed().max(self.cursor.reached + 1)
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

    /// Waits until the decoder may have published more since the last call of [`Stream::next`]
    /// began, or until there is news of what that call was waiting for.
    pub async fn changed(&mut self) {
        if let Some(asking) = &mut self.asking {
            return asking.changed().await;
        }
        // This stream's own handles keep the senders alive.
        let waits = self.waiting.is_some();
        tokio::select! {
            biased;
            _ = self.freed.changed(), if waits => {}
            _ = self.changed.changed(), if !waits => {}
            _ = self.open_changed.changed(), if self.group.format.streams => {}
        }
    }

    /// Why it waits for the upstream, if that is failing or slow to answer.
    pub fn delay(&self) -> Option<Delay> {
        self.asking.as_ref()?.delay()
    }

    /// Whether the chunk that was returned last is large.
    pub fn holds_memory(&self) -> bool {
        self.lease.is_some()
    }

    /// Whether other streams wait for the memory that such chunks take.
    pub fn is_memory_wanted(&self) -> bool {
        self.renderings.budget.is_contended()
    }

    /// Cancel-safe: a rendering that has begun goes on, for this reader and for the others.
    pub async fn next(&mut self) -> ReadResult<Next> {
        self.lease = None;
        loop {
            match self.attempt().await {
                Err(ReadError::Large) => {
                    let framing = self.group.format.request.framing;
                    self.waiting = Some(self.renderings.budget.wait(framing));
                }
                next => return next,
            }
        }
    }

    async fn attempt(&mut self) -> ReadResult<Next> {
        if let Some(asking) = &mut self.asking {
            let Some(learned) = asking.take() else {
                return Ok(Next::Waiting);
            };
            self.known.learn(learned);
            self.asking = None;
        }
        if self.job.is_none() {
            self.freed.mark_unchanged();
            self.changed.mark_unchanged();
            let Some(task) = self.task()? else {
                self.waiting = None;
                return Ok(Next::CaughtUp);
            };
            match self.begin(task).await? {
                Begun::Done(rendered) => return Ok(self.finish(rendered)),
                Begun::Waiting => return Ok(Next::Waiting),
                Begun::Job => {}
            }
        }
        let Some(job) = &mut self.job else {
            return Ok(Next::CaughtUp);
        };
        let (mut reader, chunk) = crate::blocking::joined(job).await;
        self.reads.add(reader.take_reads());
        (self.job, self.reader) = (None, Some(reader));
        Ok(self.finish(chunk?))
    }

    /// What to render next, if anything.
    fn task(&mut self) -> ReadResult<Option<Task>> {
        let format = &self.group.format;
        let is_between_entries = self.cursor.within.is_none();
        if is_between_entries
            && self.limits.messages == 0
            && let Some(task) = self.following.rest()
        {
            return Ok(Some(task));
        }
        let may_stream = format.streams && is_between_entries && self.limits.messages > 0;
        if may_stream {
            self.open_changed.mark_unchanged();
            let open = self.log.open_transactions().into_iter();
            let wanted = open.filter(|open| open.origin.is_none() || !format.skips_replayed);
            self.following.look(wanted, self.limits);
        }
        let reader = self.reader.get_or_insert_with(|| self.log.reader());
        let has_entry = reader.has_entry(&mut self.cursor.place)?;
        let task = match (may_stream, has_entry) {
            (true, true) => self.following.task(self.cursor.reached),
            (true, false) => self.following.task(Lsn::MAX),
            (false, _) => has_entry.then(|| self.following.entries()),
        };
        if task.is_none() {
            reader.rest();
        }
        Ok(task)
    }

    /// Finds or renders the next chunk, or else starts the job that will.
    async fn begin(&mut self, task: Task) -> ReadResult<Begun> {
        let is_common = matches!(&task, Task::Entries(streamed) if streamed.is_empty());
        let mut job = Job {
            render: self.group.format.render.clone(),
            renderings: self.renderings.clone(),
            task,
            cursor: self.cursor,
            limits: self.limits,
            database: self.database.oid,
            known: self.known.clone(),
            turn: None,
            permit: None,
        };
        // Until it has come to its own start, a reader leaves out entries that others send.
        let readers = Arc::strong_count(&self.group);
        let framing = self.group.format.request.framing;
        let key = self.group.key(&self.cursor);
        if framing == Framing::Stream
            && is_common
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
                    let lease = chunk.lease(&self.renderings.budget);
                    return Ok(Begun::Done(Rendered::Chunk((chunk.clone(), lease))));
                }
                Some(_) => {}
                None => job.turn = Some(Turn { key, cell }),
            }
        }
        if self.waiting.is_some() {
            job.permit = self.renderings.budget.permit(framing);
            if job.permit.is_none() {
                return Ok(Begun::Waiting);
            }
        }
        let mut reader = self.reader.take().unwrap_or_else(|| self.log.reader());
        let in_memory = match job.permit {
            // It takes too long for a worker thread.
            Some(_) => Err(ReadError::NeedsDisk),
            None => job.run(&mut reader, Io::Memory),
        };
        match in_memory {
            Err(ReadError::NeedsDisk) => {
                let turns = match self.log.is_away(self.cursor.place.segment) {
                    true => &self.renderings.archive_turns,
                    false => &self.renderings.disk_turns,
                };
                let turn = turns.clone().acquire_owned().await;
                self.job = Some(tokio::task::spawn_blocking(move || {
                    let _turn = turn;
                    let chunk = job.run(&mut reader, Io::Disk);
                    reader.release_buffers();
                    (reader, chunk)
                }));
                Ok(Begun::Job)
            }
            chunk => {
                self.reads.add(reader.take_reads());
                self.reader = Some(reader);
                chunk.map(Begun::Done)
            }
        }
    }

    fn finish(&mut self, rendered: Rendered) -> Next {
        match rendered {
            Rendered::Chunk(held) => self.pass(held),
            Rendered::Lacking(batches) => {
                // Others can use the memory for large chunks while it waits.
                self.waiting = None;
                let asker = self.renderings.asker.as_ref();
                self.asking = asker.map(|asker| asker.ask(self.database.clone(), batches));
                Next::Waiting
            }
        }
    }

    fn pass(&mut self, (chunk, lease): Held) -> Next {
        self.known.pass_chunk();
        (self.lease, self.waiting) = (lease, None);
        let before = self.group.key(&self.cursor);
        self.cursor = chunk.end;
        (chunk.updates.iter()).for_each(|update| self.following.apply(update));
        if before == self.group.key(&self.cursor)
            && chunk.error.is_none()
            && chunk.updates.is_empty()
        {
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
