//! The one loop of a running stream, physical or logical.
//!
//! The feed is asked for more only when all earlier output has reached the kernel, which bounds a
//! sender's memory. Feedback is read all the while, also when a write is blocked.
//!
//! At shutdown the loop delivers what remains, asks for a reply, and ends once it is acknowledged.

use std::pin::{Pin, pin};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;
use tokio::time::{Sleep, sleep_until};
use walrelay_wire::replication::{Feedback, HotStandbyFeedback, Keepalive, StatusUpdate};
use walrelay_wire::{Frame, Lsn, PgError, PgResult, SqlState, TimelineId, reply};

use super::Sender;
use super::liveness::{Liveness, Verdict};
use crate::net::{Connection, Progress};
use crate::node::Phase;
use crate::stats::{FLUSH_INTERVAL, SenderKind, SenderState, SenderStats};
use crate::syncrep::Standby;

/// Stands in for a deadline where there is none.
const NEVER: Duration = Duration::from_secs(24 * 60 * 60);
/// A consumer that reads none of its large output for this long is ended if others need the memory.
const STALL_LIMIT: Duration = Duration::from_secs(5);

/// Where a stream's bytes come from.
pub(super) trait Feed: Send {
    /// A logical stream also tells its position by keepalive, at its start and on catching up.
    const KIND: SenderKind;

    /// Appends a bounded amount of whole messages to the client's output, which is empty, and
    /// counts them. It always runs to its end, so it must not wait for long.
    fn fill(
        &mut self,
        client: &mut Connection,
        stats: &mut SenderStats,
    ) -> impl Future<Output = PgResult<Filled>> + Send;

    /// Waits until a fill could add output or move the position. Cancel-safe. `eager` says that a
    /// commit or a shutdown is waiting for this consumer, so every move of the position must end
    /// the wait.
    fn changed(&mut self, eager: bool) -> impl Future<Output = ()> + Send;

    /// All before this position has been put into the output, so a keepalive may carry it.
    fn position(&self) -> Lsn;

    /// Whether the last fill's output counts against the memory budget that all streams share.
    fn holds_memory(&self) -> bool {
        false
    }

    /// Whether other streams are waiting for memory from that budget.
    fn is_memory_wanted(&self) -> bool {
        false
    }

    /// Advances the position over WAL that has nothing to send. Called before a keepalive.
    fn refresh(&mut self) {}

    /// Where the timeline being sent was left, if it is not `newest`. What the consumer has past
    /// that point is not the log's WAL.
    fn end_of_timeline(&self, _newest: TimelineId) -> Option<Lsn> {
        None
    }

    /// The consumer has flushed up to `lsn`, which is not past the end of the log.
    fn confirm(&mut self, lsn: Lsn);

    fn hot_standby_feedback(&mut self, _feedback: &HotStandbyFeedback, _stats: &SenderStats) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Filled {
    /// There is more to send at once.
    More,
    CaughtUp,
    /// There is more, but no memory for it yet.
    Waiting,
    /// There will never be more: the timeline has ended.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// Both sides have sent CopyDone.
    Done,
    /// The connection must be closed. Its last message is already in the output.
    Close,
}

struct Stream<'s, 'a, F> {
    sender: &'s mut Sender<'a>,
    feed: &'s mut F,
    standby: Standby,
    liveness: Liveness,
    filled: Filled,
    /// Whether the feed has caught up at least once.
    streaming: bool,
    draining: bool,
    /// The positions last shown in the statistics, and last sent in a keepalive.
    shown: Lsn,
    announced: Lsn,
    /// What the consumer has flushed or, if it reports no flushes, written.
    acknowledged: Lsn,
    /// The position for which shutdown has asked for a reply.
    asked_at_shutdown: Option<Lsn>,
    /// Dirty statistics are flushed no sooner than this.
    stats_due: Instant,
    /// While large output waits for the consumer: when to look at it again, and how much was left.
    stall: Option<(Instant, usize)>,
}

impl Sender<'_> {
    /// Answers `START_REPLICATION` with CopyBothResponse. Errors from here on come after it.
    pub(super) fn begin_copy(&mut self, kind: SenderKind, slot: Option<&str>) {
        self.stats.begin_stream(kind, slot.map(str::to_owned));
        reply::copy_both_response(self.client.out());
    }

    /// Streams from `feed` until one side ends the stream.
    pub(super) async fn stream<F: Feed>(&mut self, feed: &mut F) -> PgResult<Ending> {
        self.stats.set_state(SenderState::Catchup);
        let now = Instant::now();
        let mut stream = Stream {
            standby: self
                .node
                .syncrep
                .join(self.backend.pid, self.settings.application_name()),
            liveness: Liveness::new(self.settings.wal_sender_timeout(), now),
            sender: self,
            feed,
            filled: Filled::More,
            streaming: false,
            draining: false,
            shown: Lsn::INVALID,
            announced: Lsn::INVALID,
            acknowledged: Lsn::INVALID,
            asked_at_shutdown: None,
            stats_due: now,
            stall: None,
        };
        let ending = crate::inline::section(pin!(stream.run())).await;
        self.stats.flush();
        self.stats.set_state(SenderState::Startup);
        ending
    }
}

/// Waits for a reload. It owns the receiver, so that the loop can keep one future over many turns.
async fn next_reload<T>(mut reloads: watch::Receiver<T>) -> watch::Receiver<T> {
    // The node holds the sending side, so the wait cannot fail.
    let _ = reloads.changed().await;
    reloads
}

impl<F: Feed> Stream<'_, '_, F> {
    async fn run(&mut self) -> PgResult<Ending> {
        let (node, backend) = (self.sender.node, self.sender.backend);
        let mut reloaded = pin!(next_reload(node.settings.subscribe()));
        let mut interrupted = pin!(backend.interrupted());
        let mut drain = pin!(node.reached(Phase::Draining));
        let mut timer = pin!(sleep_until((Instant::now() + NEVER).into()));
        if F::KIND == SenderKind::Logical {
            self.keepalive(false);
        }
        loop {
            if self.filled == Filled::More && !self.sender.client.has_output() {
                self.fill().await?;
            }
            if self.draining && self.drained() {
                reply::command_complete(self.sender.client.out(), "COPY 0");
                return Ok(Ending::Close);
            }
            self.arm(timer.as_mut());
            let wanted = !self.sender.client.has_output();
            let eager = self.draining || self.standby.is_candidate();
            // Rare events come first, or a busy stream would starve them.
            tokio::select! {
                biased;
                error = &mut interrupted => return Err(error),
                () = &mut drain, if !self.draining => self.draining = true,
                () = &mut timer => {
                    if !self.check_liveness() || !self.check_stall() {
                        return Ok(Ending::Close);
                    }
                    timer.as_mut().reset((Instant::now() + NEVER).into());
                }
                reloads = &mut reloaded => {
                    self.liveness.set_timeout(self.sender.settings.wal_sender_timeout(), Instant::now());
                    reloaded.set(next_reload(reloads));
                    if self.filled == Filled::Waiting {
                        self.filled = Filled::More;
                    }
                }
                progress = self.sender.client.progress() => {
                    if let Progress::Received(frame) = progress?
                        && let Some(ending) = self.receive(&frame)?
                    {
                        return Ok(ending);
                    }
                }
                () = self.feed.changed(eager), if wanted && matches!(self.filled, Filled::CaughtUp | Filled::Waiting) => {
                    self.sender.stats.woke();
                    self.filled = Filled::More;
                }
                () = tokio::task::coop::consume_budget(), if wanted && self.filled == Filled::More => {}
            }
        }
    }

    async fn fill(&mut self) -> PgResult<()> {
        self.filled = self
            .feed
            .fill(self.sender.client, self.sender.stats)
            .await?;
        self.stall = None;
        let position = self.feed.position();
        if position != self.shown {
            self.shown = position;
            self.sender.stats.set_sent(position, Instant::now());
        }
        match self.filled {
            Filled::More | Filled::Waiting => {}
            Filled::Ended => reply::copy_done(self.sender.client.out()),
            Filled::CaughtUp => {
                if !std::mem::replace(&mut self.streaming, true) {
                    self.sender.stats.set_state(SenderState::Streaming);
                    self.standby.set_streaming();
                }
                if F::KIND == SenderKind::Logical
                    && position > self.announced.max(self.acknowledged)
                {
                    self.keepalive(false);
                }
            }
        }
        Ok(())
    }

    fn keepalive(&mut self, reply_requested: bool) {
        if self.filled != Filled::Ended {
            self.announced = self.feed.position();
            let keepalive = Keepalive {
                position: self.announced,
                sent: SystemTime::now().into(),
                reply_requested,
            };
            keepalive.write(self.sender.client.out());
        }
    }

    /// Whether the consumer has acknowledged the whole log. If all has been sent, asks it for a
    /// reply.
    fn drained(&mut self) -> bool {
        let position = self.feed.position();
        if self.filled != Filled::CaughtUp || position < self.sender.node.log.flushed().record_end {
            return false;
        }
        if self.acknowledged < position
            && self.asked_at_shutdown.replace(position) != Some(position)
        {
            self.sender.stats.set_state(SenderState::Stopping);
            self.keepalive(true);
        }
        self.acknowledged >= position
    }

    /// Flushes statistics that are due, and brings the timer forward to the next deadline. A timer
    /// that is early only costs one more turn of the loop, so it is never moved back here.
    fn arm(&mut self, timer: Pin<&mut Sleep>) {
        let mut deadline = self.liveness.deadline();
        if self.feed.holds_memory() {
            let watch = || {
                (
                    Instant::now() + STALL_LIMIT,
                    self.sender.client.queued_bytes(),
                )
            };
            let (due, _) = *self.stall.get_or_insert_with(watch);
            deadline = Some(deadline.map_or(due, |deadline| deadline.min(due)));
        }
        if self.sender.stats.is_dirty() {
            let now = Instant::now();
            if now >= self.stats_due {
                self.sender.stats.flush();
                self.stats_due = now + FLUSH_INTERVAL;
            } else {
                deadline =
                    Some(deadline.map_or(self.stats_due, |deadline| deadline.min(self.stats_due)));
            }
        }
        if let Some(deadline) = deadline.filter(|&deadline| deadline < timer.deadline().into_std())
        {
            timer.reset(deadline.into());
        }
    }

    /// False once the consumer has been silent for too long.
    fn check_liveness(&mut self) -> bool {
        match self.liveness.check(Instant::now()) {
            Verdict::Alive => {}
            Verdict::AskForReply => self.keepalive(true),
            Verdict::TimedOut => {
                let application_name = self.sender.settings.application_name();
                tracing::warn!(
                    application_name,
                    "terminating walsender process due to replication timeout"
                );
                self.sender.client.abandon();
                return false;
            }
        }
        true
    }

    /// False if the consumer has stopped reading large output, and others wait for that memory.
    fn check_stall(&mut self) -> bool {
        let Some((_, left)) = self.stall.take_if(|(due, _)| Instant::now() >= *due) else {
            return true;
        };
        if self.sender.client.queued_bytes() < left || !self.feed.is_memory_wanted() {
            return true;
        }
        tracing::warn!(
            application_name = self.sender.settings.application_name(),
            "ending a stream that has stopped reading large output, because other streams wait for \
             memory under \"max_logical_output_memory\""
        );
        self.sender.client.abandon();
        false
    }

    fn receive(&mut self, frame: &Frame) -> PgResult<Option<Ending>> {
        let now = Instant::now();
        self.liveness.heard(now);
        match frame.tag {
            b'd' => match Feedback::parse(&frame.body) {
                Ok(Feedback::Status(update)) => self.status_update(update, now),
                Ok(Feedback::HotStandby(feedback)) => {
                    self.feed.hot_standby_feedback(&feedback, self.sender.stats)
                }
                Err(error) if error.is_fatal() => {
                    tracing::warn!("ending a replication connection: {error}");
                    return Ok(Some(Ending::Close));
                }
                Err(error) => return Err(error),
            },
            b'c' => {
                if self.filled != Filled::Ended {
                    reply::copy_done(self.sender.client.out());
                }
                return Ok(Some(Ending::Done));
            }
            b'X' => {
                self.sender.client.abandon();
                return Ok(Some(Ending::Close));
            }
            tag => {
                let message = format!("invalid standby message type \"{}\"", tag.escape_ascii());
                return Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
            }
        }
        Ok(None)
    }

    fn status_update(&mut self, mut update: StatusUpdate, now: Instant) {
        // Positions are capped at the end of the log, and for synchronous commits at what this
        // consumer was sent.
        let flushed = self.sender.node.log.flushed();
        let end = self
            .feed
            .end_of_timeline(flushed.timeline)
            .unwrap_or(flushed.lsn);
        let sent = self.feed.position();
        for lsn in [&mut update.write, &mut update.flush, &mut update.apply] {
            *lsn = end.min(*lsn);
        }
        self.standby.report(
            update.write.min(sent),
            update.flush.min(sent),
            update.apply.min(sent),
        );
        self.sender.stats.feedback(&update, now);
        self.acknowledged = update.flush.valid().unwrap_or(update.write).min(sent);
        if let Some(flush) = update.flush.valid() {
            self.feed.confirm(flush);
        }
        // A consumer that asks and never reads must not grow the output without bound.
        if update.reply_requested && !self.sender.client.is_congested() {
            self.feed.refresh();
            self.keepalive(false);
        }
    }
}
