//! Physical streaming: the log's bytes, on one timeline, from a position on.
//!
//! The flush position is cached, and looked at again only once it is reached.

use std::time::SystemTime;

use tokio::sync::{Semaphore, watch};
use walrelay_wal::Fork;
use walrelay_wire::replication::{HotStandbyFeedback, XLOG_DATA_HEADER_LEN, xlog_data_header};
use walrelay_wire::reply::{self, Column};
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

use super::restraint::Restraint;
use super::sendfile::{self, MESSAGE_BYTES};
use super::stream::{Ending, Feed, Filled};
use super::{Next, Sender};
use crate::blocking::blocking;
use crate::net::Connection;
use crate::slots::{AcquiredSlot, refusal};
use crate::stats::{ReadSource, SenderKind, SenderStats};
use crate::storage::wal::{Chunk, Flushed, Holder, Log, LogReader, Pin};

/// The most shared WAL that one fill queues.
const FILL_BYTES: u64 = 512 * 1024;

/// Limits how many senders read WAL files at once. Many that catch up together would otherwise take
/// every blocking thread.
static FILE_TURNS: Semaphore = Semaphore::const_new(32);
/// The same for WAL that is only in the archive, so that a slow store holds up no other sender.
static ARCHIVE_TURNS: Semaphore = Semaphore::const_new(32);

struct PhysicalFeed {
    log: Log,
    flushed: watch::Receiver<Flushed>,
    reader: LogReader,
    slot: Option<AcquiredSlot>,
    pin: Pin,
    timeline: TimelineId,
    cursor: Lsn,
    /// How far this timeline's WAL may be sent, as of the last [`Self::look`].
    limit: Lsn,
    /// Set once the timeline has been left.
    fork: Option<Fork>,
    restraint: Restraint,
    /// Whether `restraint` set the limit, and not the log.
    is_held: bool,
}

fn internal(message: String) -> PgError {
    PgError::new(SqlState::INTERNAL_ERROR, message)
}

/// Where `timeline` was left, or `None` if it is the newest.
fn fork_of(log: &Log, timeline: TimelineId) -> PgResult<Option<Fork>> {
    let history = log.history();
    if !history.contains(timeline) {
        return Err(internal(format!(
            "requested timeline {timeline} is not in this server's history"
        )));
    }
    Ok(history.end_of(timeline))
}

impl Sender<'_> {
    pub(super) async fn start_physical(
        &mut self,
        slot_name: Option<&str>,
        start: Lsn,
        timeline: Option<TimelineId>,
    ) -> PgResult<Next> {
        self.identity.require_physical("stream WAL")?;
        let admitted =
            (self.node.logical).admit_physical(slot_name, (timeline, start), self.backend);
        Box::pin(self.backend.interruptible(admitted)).await?;
        let slot = slot_name
            .map(|name| self.node.slots.acquire(name, self.backend.pid))
            .transpose()?;
        if slot
            .as_ref()
            .is_some_and(|slot| slot.state().logical().is_some())
        {
            let message = "cannot use a logical replication slot for physical replication";
            return Err(refusal(message));
        }
        let log = self.node.log.clone();
        let timeline = timeline.unwrap_or(log.flushed().timeline);
        let mut fork = fork_of(&log, timeline)?;
        if let Some(fork) = fork.filter(|fork| fork.at < start) {
            let message = format!(
                "requested starting point {start} on timeline {timeline} is not in this server's history"
            );
            let detail = format!(
                "This server's history forked from timeline {timeline} at {}.",
                fork.at
            );
            return Err(internal(message).with_detail(detail));
        }
        if fork.is_none_or(|fork| start < fork.at) {
            slot.iter().for_each(AcquiredSlot::note_consumer);
            self.begin_copy(SenderKind::Physical, slot_name);
            let restraint = Restraint::new(self.node, slot_name);
            let mut feed = PhysicalFeed::new(log, slot, restraint, timeline, start)?;
            if self.stream(&mut feed).await? == Ending::Close {
                return Ok(Next::Close);
            }
            fork = feed.fork;
        }
        if let Some(fork) = fork {
            let columns = [Column::int8("next_tli"), Column::text("next_tli_startpos")];
            self.row(
                &columns,
                &[Some(&fork.to.to_string()), Some(&fork.at.to_string())],
            );
        }
        reply::command_complete(self.client.out(), "START_STREAMING");
        Ok(Next::Ready)
    }
}

impl PhysicalFeed {
    fn new(
        log: Log,
        slot: Option<AcquiredSlot>,
        restraint: Restraint,
        timeline: TimelineId,
        start: Lsn,
    ) -> PgResult<PhysicalFeed> {
        let end = log.flushed().lsn;
        if start > end {
            return Err(internal(format!(
                "requested starting point {start} is ahead of the WAL flush position of this server {end}"
            )));
        }
        let mut feed = PhysicalFeed {
            pin: log.pin(start, Holder::Sender)?,
            flushed: log.subscribe(),
            reader: log.reader(),
            log,
            slot,
            timeline,
            cursor: start,
            limit: start,
            fork: None,
            restraint,
            is_held: false,
        };
        feed.look()?;
        Ok(feed)
    }

    /// Updates `limit` and `fork` from the log.
    fn look(&mut self) -> PgResult<()> {
        // Read first, so that a position on a newer timeline is never applied to this one's WAL.
        let allowed = self.restraint.limit();
        let flushed = *self.flushed.borrow_and_update();
        self.limit = flushed.lsn;
        if flushed.timeline != self.timeline || flushed.generation != self.reader.generation() {
            // The reader is made first, so that a fork after this point fails its reads and cannot
            // be missed.
            self.reader = self.log.reader();
            self.fork = fork_of(&self.log, self.timeline)?;
            self.limit = self.fork.map_or(self.log.flushed().lsn, |fork| fork.at);
        }
        self.is_held = allowed.max(self.cursor) < self.limit;
        self.limit = self.limit.min(allowed);
        Ok(())
    }

    fn queue(&mut self, chunk: Chunk, client: &mut Connection, stats: &mut SenderStats) {
        let len = chunk.bytes.len();
        let header = xlog_data_header(self.cursor, self.limit, SystemTime::now().into(), len);
        client.out().extend_from_slice(&header);
        client.send(chunk.bytes);
        stats.read(chunk.source, len as u64, chunk.time);
        stats.sent((XLOG_DATA_HEADER_LEN + len) as u64, 1);
        self.cursor += len as u64;
    }

    async fn fill_from_files(
        &mut self,
        client: &mut Connection,
        stats: &mut SenderStats,
    ) -> PgResult<()> {
        let is_away = self.log.is_away(self.cursor);
        let _turn = if is_away { &ARCHIVE_TURNS } else { &FILE_TURNS }
            .acquire()
            .await;
        let Some(socket) = client.plain_socket() else {
            let chunk = self
                .reader
                .read(self.cursor, self.limit, MESSAGE_BYTES)
                .await?;
            self.queue(chunk, client, stats);
            return Ok(());
        };
        let (mut reader, from, limit) = (self.reader.clone(), self.cursor, self.limit);
        let send = move || (sendfile::send(&socket, &mut reader, from, limit), reader);
        let (sent, reader) = blocking(send).await;
        // A file in the archive holds the part that it has fetched. One on the disk is closed, or it
        // would keep its space while the consumer stalls.
        let is_kept = reader.is_in_archive();
        self.reader = if is_kept { reader } else { reader.closed() };
        let sent = sent?;
        client.send(sent.unsent);
        stats.read(ReadSource::Disk, sent.bytes, sent.time);
        stats.sent(
            sent.bytes + sent.messages * XLOG_DATA_HEADER_LEN as u64,
            sent.messages,
        );
        self.cursor += sent.bytes;
        Ok(())
    }
}

impl Feed for PhysicalFeed {
    const KIND: SenderKind = SenderKind::Physical;

    async fn fill(&mut self, client: &mut Connection, stats: &mut SenderStats) -> PgResult<Filled> {
        if self.cursor >= self.limit {
            self.look()?;
        }
        let start = self.cursor;
        while self.cursor < self.limit.min(start + FILL_BYTES)
            && let Some(chunk) = self
                .reader
                .read_memory(self.cursor, self.limit, MESSAGE_BYTES)
        {
            self.queue(chunk, client, stats);
        }
        if self.cursor == start
            && start < self.limit
            && let Err(error) = self.fill_from_files(client, stats).await
        {
            if self.log.reader().generation() == self.reader.generation() {
                return Err(error);
            }
            // A fork took WAL back before any of it was sent. The next look finds the new limit.
            self.limit = self.cursor;
            return Ok(Filled::More);
        }
        self.pin.advance(self.cursor);
        Ok(match self.fork {
            _ if self.cursor < self.limit => Filled::More,
            Some(_) if !self.is_held => Filled::Ended,
            _ => Filled::CaughtUp,
        })
    }

    async fn changed(&mut self, _eager: bool) {
        // `self.log` holds the sending side, so the wait cannot fail.
        tokio::select! {
            biased;
            _ = self.flushed.changed() => {}
            () = self.restraint.changed(), if self.is_held => {}
        }
    }

    fn position(&self) -> Lsn {
        self.cursor
    }

    fn end_of_timeline(&self, newest: TimelineId) -> Option<Lsn> {
        let fork = (self.timeline != newest).then(|| self.log.history().end_of(self.timeline));
        fork.flatten().map(|fork| fork.at)
    }

    fn confirm(&mut self, lsn: Lsn) {
        if let Some(slot) = &self.slot {
            slot.confirm(self.timeline, lsn);
        }
    }

    fn hot_standby_feedback(&mut self, feedback: &HotStandbyFeedback, stats: &SenderStats) {
        let xmins = (feedback.xmin, feedback.catalog_xmin);
        match &self.slot {
            Some(slot) => {
                _ = slot.update(|state| {
                    state
                        .physical_mut()
                        .map(|slot| (slot.xmin, slot.catalog_xmin) = xmins)
                })
            }
            None => stats.set_xmin(xmins.0.into_iter().chain(xmins.1).min()),
        }
    }
}
