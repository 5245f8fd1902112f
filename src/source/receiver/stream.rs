//! One stream from the upstream: WAL into the log, and acknowledgements back.
//!
//! A receiver that has caught up flushes the WAL itself, since waking the writer for each commit
//! would cost about as much again. One that is behind leaves that to the writer, and reads on.
//! While acknowledgements are lazy, so that no commit can be kept waiting, the receiver also decodes
//! and sends small amounts of WAL itself.

use std::time::{Duration, Instant, SystemTime};

use futures::FutureExt;
use futures::future::{Fuse, FusedFuture};
use tokio::time::MissedTickBehavior;
use walrelay_wire::replication::{HotStandbyFeedback, Keepalive, StatusUpdate, Streamed};
use walrelay_wire::{Cause, Frame, Lsn, PgError, SqlState, Timestamp};

use super::laziness::Laziness;
use super::plan::{Obstacle, START_OVER};
use super::timers::{Due, Intervals, Timers, acknowledgement};
use super::waiters::{Names, may_wait};
use super::{Receiver, gap};
use crate::inline;
use crate::node::Node;
use crate::pgclient::{Client, parse_error, unexpected};
use crate::syncrep::Quorum;

/// An upstream that leaves this much feedback unread gets no more until it has read it.
const MAX_FEEDBACK_BACKLOG: usize = 64 * 1024;
/// A PostgreSQL standby passes its own standbys' feedback on every ten seconds.
const HORIZON_INTERVAL: Duration = Duration::from_secs(1);
/// A batch ends at this size although more has arrived.
const MAX_BATCH_BYTES: u64 = 1 << 20;
/// No `commit_delay` follows a batch of this size. WAL gathers in the socket's buffer during the
/// delay, and a full buffer would hold the upstream's sender back.
const LARGE_BATCH_BYTES: u64 = 64 << 10;

/// The oldest transactions that the relay's standbys need, be they connected or away on a slot.
fn oldest_xmins(node: &Node) -> HotStandbyFeedback {
    if !node.settings.get().hot_standby_feedback {
        return HotStandbyFeedback::default();
    }
    let (slots, senders) = (node.slots.list(), node.stats.senders());
    let valid = slots.iter().filter(|slot| slot.state.invalidated.is_none());
    let physical = valid.filter_map(|slot| slot.state.physical());
    let slotless = senders.iter().filter_map(|sender| sender.xmin);
    HotStandbyFeedback {
        xmin: physical
            .clone()
            .filter_map(|slot| slot.xmin)
            .chain(slotless)
            .min(),
        catalog_xmin: physical.filter_map(|slot| slot.catalog_xmin).min(),
        ..Default::default()
    }
}

fn lost(message: &str) -> Obstacle {
    Obstacle::Passing(PgError::new(SqlState::CONNECTION_FAILURE, message))
}

/// What the messages of one read said.
#[derive(Default)]
struct Batch {
    wal_bytes: u64,
    wal_messages: u32,
    upstream_end: Lsn,
    sent: Timestamp,
    keepalives: Vec<Keepalive>,
    timeline_ended: bool,
}

impl Receiver {
    /// Returns `Ok` at the end of the timeline. Cancel-safe.
    pub(super) async fn stream(&mut self, client: &mut Client) -> Result<(), Obstacle> {
        let node = self.node.clone();
        let mut flushed = node.log.subscribe();
        let mut quorum = node.syncrep.subscribe_quorum();
        let mut settings = node.settings.subscribe();
        let (mut horizon, mut told_horizon) = (oldest_xmins(&node), None);
        let mut horizon_checks = tokio::time::interval(HORIZON_INTERVAL);
        horizon_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut timers = Timers::new(Instant::now());
        let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        let names = Names {
            host: client.host().clone(),
            application_name: (client.parameter("application_name"))
                .unwrap_or(&self.upstream.conninfo().application_name)
                .to_owned(),
            slot: node.settings.get().primary_slot_name.clone(),
        };
        let mut laziness = Laziness::new(Instant::now());
        let mut question = Box::pin(Fuse::terminated());
        let mut gather_until: Option<Instant> = None;
        loop {
            let current = settings.borrow_and_update().clone();
            flushed.mark_unchanged();
            let quorum_now = *quorum.borrow_and_update();
            let durable = node.log.acknowledgeable();
            self.acknowledged = acknowledgement(self.acknowledged, durable, quorum_now);

            let now = Instant::now();
            let intervals = Intervals {
                timeout: current.wal_receiver_timeout,
                status: current.wal_receiver_status_interval,
                // A relay has synchronous standbys only so that something upstream can wait for them.
                progress: match quorum_now {
                    Quorum::NotRequired => laziness.interval(now),
                    _ => Duration::ZERO,
                },
            };
            let due = timers.poll(now, intervals, self.acknowledged);
            let is_read = client.backlog() < MAX_FEEDBACK_BACKLOG;
            match due {
                Some(Due::Silent) => {
                    return Err(lost("the upstream was silent for wal_receiver_timeout"));
                }
                Some(Due::ShutdownHeldUp) => {
                    return Err(lost(
                        "left the upstream, which is shutting down, because the relay's \
                         synchronous standbys have not acknowledged its last WAL",
                    ));
                }
                Some(Due::Status { reply_requested }) if is_read => {
                    self.report(client, reply_requested);
                    laziness.acknowledged(now);
                }
                _ => {}
            }
            if is_read && told_horizon.replace(horizon) != Some(horizon) {
                let sent = SystemTime::now().into();
                HotStandbyFeedback { sent, ..horizon }.write(client.out());
            }
            // A failure shows in the next read, after what the upstream said last.
            let _ = client.flush().now_or_never();
            if let Some(until) = gather_until.take() {
                // The thread sleeps, because under a Tokio timer each packet would still wake it.
                std::thread::sleep(until.saturating_duration_since(Instant::now()));
            }

            // A timer that is early costs one more turn, and moving it would cost on every turn.
            let deadline = timers.deadline(intervals).map(tokio::time::Instant::from);
            if let Some(deadline) = deadline
                && (timer.is_elapsed() || deadline < timer.deadline())
            {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                _ = horizon_checks.tick() => horizon = oldest_xmins(&node),
                waits = &mut question, if !question.is_terminated() => {
                    laziness.answered(Instant::now(), waits);
                }
                frame = client.read() => {
                    let began = Instant::now();
                    let (batch, outcome) = self.take_batch(frame?, client).await;
                    self.flush(&batch, !intervals.progress.is_zero());
                    outcome?;
                    if batch.timeline_ended {
                        return Ok(());
                    }
                    let now = Instant::now();
                    timers.heard(now);
                    if batch.wal_bytes > 0 && laziness.received(now, batch.wal_messages) {
                        question.set(may_wait(self.upstream.clone(), names.clone()).fuse());
                    }
                    if (1..LARGE_BATCH_BYTES).contains(&batch.wal_bytes) {
                        gather_until = Some(began + current.commit_delay).filter(|&at| at > now);
                    }
                    let withheld = self.acknowledged.flush < self.ingest.end();
                    for keepalive in batch.keepalives {
                        timers.keepalive(now, keepalive, withheld);
                    }
                }
                _ = flushed.changed() => {}
                _ = quorum.changed() => {}
                _ = settings.changed() => {}
                () = &mut timer, if deadline.is_some() => {}
            }
        }
    }

    pub(super) fn report(&self, client: &mut Client, reply_requested: bool) {
        let status = StatusUpdate {
            write: self.acknowledged.write,
            flush: self.acknowledged.flush,
            apply: self.acknowledged.apply,
            sent: SystemTime::now().into(),
            reply_requested,
        };
        status.write(client.out());
        self.node.stats.upstream.status_updates.increment();
        self.upstream
            .update(|link| link.acknowledged = status.flush);
    }

    /// Handles `first` and the messages that have arrived behind it, up to an obstacle.
    async fn take_batch(
        &mut self,
        first: Frame,
        client: &mut Client,
    ) -> (Batch, Result<(), Obstacle>) {
        let (mut batch, before) = (Batch::default(), self.ingest.end());
        let mut outcome = self.take(first, &mut batch).await;
        while outcome.is_ok()
            && !batch.timeline_ended
            && self.ingest.end().since(before) < MAX_BATCH_BYTES
            && let Some(frame) = client.read().now_or_never()
        {
            outcome = match frame {
                Ok(frame) => self.take(frame, &mut batch).await,
                Err(error) => Err(error.into()),
            };
        }
        let (received, now) = (self.ingest.end(), Some(SystemTime::now().into()));
        batch.wal_bytes = received.since(before);
        (self.node.stats.upstream.received_bytes).add(batch.wal_bytes);
        self.upstream.update(|link| {
            (link.received, link.last_received) = (received, now);
            if batch.upstream_end != Lsn::INVALID {
                link.last_sent = Some(batch.sent);
            }
            if batch.upstream_end > link.upstream_end {
                (link.upstream_end, link.upstream_end_time) = (batch.upstream_end, link.last_sent);
            }
        });
        (batch, outcome)
    }

    /// Has a batch flushed. Can do blocking I/O.
    fn flush(&self, batch: &Batch, is_lazy: bool) {
        if batch.upstream_end > self.ingest.end() || batch.wal_bytes >= MAX_BATCH_BYTES {
            self.ingest.flush_in_background();
        } else if batch.wal_bytes > 0 {
            let woken = inline::collect(|| self.ingest.flush_here());
            if is_lazy {
                woken.poll();
            }
        }
    }

    async fn take(&mut self, frame: Frame, batch: &mut Batch) -> Result<(), Obstacle> {
        match frame.tag {
            b'd' => match Streamed::parse(&frame.body)? {
                Streamed::Data {
                    start,
                    wal_end,
                    sent,
                    data,
                } => {
                    self.ingest.append(start, data).await.map_err(bad_wal)?;
                    batch.wal_messages += 1;
                    (batch.upstream_end, batch.sent) = (wal_end, sent);
                }
                Streamed::Keepalive(keepalive) => {
                    (batch.upstream_end, batch.sent) = (keepalive.position, keepalive.sent);
                    batch.keepalives.push(keepalive);
                }
            },
            b'c' => batch.timeline_ended = true,
            b'C' => return Err(lost("the upstream has shut down")),
            b'E' => return Err(self.gap_or(parse_error(&frame.body))),
            b'N' | b'S' => {}
            _ => return Err(unexpected(&frame).into()),
        }
        if frame.tag == b'd' && self.pending.is_some() {
            self.announce_stream();
        }
        Ok(())
    }

    fn gap_or(&self, error: PgError) -> Obstacle {
        if error.code != SqlState::UNDEFINED_FILE {
            return error.into();
        }
        self.upstream.update(|link| link.has_gap = true);
        gap::obstacle(&self.node, &error, self.archive_error.as_ref())
    }
}

fn bad_wal(error: PgError) -> Obstacle {
    if !error.is(Cause::Damaged) {
        return Obstacle::Passing(error);
    }
    let message = format!("its WAL does not continue the relay's: {}", error.message);
    Obstacle::refusal(message, START_OVER)
}
