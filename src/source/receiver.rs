//! Follows the upstream: one physical stream, stored byte for byte.
//!
//! Each round picks a host, checks that its WAL continues the relay's, changes timeline if that is
//! due, and streams until something ends it. A round after a [`gap`] tries the archive first. Stored
//! WAL is served throughout. Nothing is acknowledged before it is durable here and the relay's own
//! synchronous standbys have it.
//!
//! The receiver has a thread and a runtime of its own, so it may block to flush WAL. [`plan`],
//! [`timers`] and [`laziness`] make the decisions, without I/O.

mod attempt;
mod bootstrap;
mod candidate;
mod continuity;
mod fetch;
mod gap;
mod holdback;
mod hosts;
mod laziness;
mod own_slot;
mod plan;
mod stored;
mod stream;
mod timers;
mod waiters;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use bootstrap::{UPSTREAM_FILE, create, ensure_stored, probe, recall, stored_parameters};
use futures::FutureExt;
pub use own_slot::FIRST_SLOT;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use walrelay_wire::{Cause, Lsn, PgError, PgResult, SqlState, TimelineId};

use self::attempt::{Complaints, in_time, while_writable};
use self::candidate::Candidate;
use self::continuity::{compare, local};
use self::holdback::Holdback;
use self::own_slot::WHO_DROPS_SLOTS;
use self::plan::Obstacle;
use self::timers::Backoff;
use crate::blocking::blocking;
use crate::failover::Switch;
use crate::node::Node;
use crate::pgclient::{LinkState, Upstream};
use crate::stats::Positions;
use crate::storage::disk::DiskError;
use crate::storage::wal::Ingest;

/// After a connection that lasted this long, the pauses between attempts start short again.
const STEADY: Duration = Duration::from_secs(5);
/// The decoder's and the senders' work can run on top of the receiver's own.
const STACK_BYTES: usize = 8 << 20;

/// The receiver's thread.
pub struct Following {
    stop: CancellationToken,
    ended: oneshot::Receiver<()>,
}

impl Following {
    pub fn start(node: Arc<Node>, upstream: Upstream) -> std::io::Result<Following> {
        let stop = CancellationToken::new();
        let holdback = Holdback {
            node: node.clone(),
            upstream: upstream.clone(),
        };
        // It goes on during a shutdown, so that consumers are sent all that the standbys have.
        tokio::spawn(holdback.run());
        let receiver = Receiver {
            ingest: Ingest::new(node.log.clone()),
            acknowledged: Positions::default(),
            complaints: Complaints::default(),
            archive_error: None,
            pending: None,
            stop: stop.clone(),
            node,
            upstream,
        };
        receiver.upstream.update(|link| {
            link.slot_name = receiver.node.settings.get().primary_slot_name.clone();
            link.received = receiver.ingest.end();
        });
        let (end, ended) = oneshot::channel();
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().thread_name("walrelay");
        let (built, is_built) = std::sync::mpsc::channel();
        // The thread builds the runtime, because async code must not drop one.
        let run = move || match runtime.build() {
            Err(error) => drop(built.send(error)),
            Ok(runtime) => {
                drop(built);
                runtime.block_on(receiver.run());
                // A lookup of a host's name must not hold up the shutdown.
                runtime.shutdown_background();
                let _ = end.send(());
            }
        };
        let thread = std::thread::Builder::new().name("receiver".to_owned());
        thread.stack_size(STACK_BYTES).spawn(run)?;
        is_built.recv().map_or(Ok(Following { stop, ended }), Err)
    }

    /// Returns once nothing more will be appended to the log.
    pub async fn stop(self) {
        self.stop.cancel();
        if self.ended.await.is_err() {
            tracing::error!("the receiver failed");
        }
    }
}

struct Receiver {
    node: Arc<Node>,
    upstream: Upstream,
    ingest: Ingest,
    /// What the upstream has been told, or soon will be. Only a fork lowers it.
    acknowledged: Positions,
    complaints: Complaints,
    /// Why `restore_command` got no further, if this round has tried it.
    archive_error: Option<PgError>,
    /// The timeline and start of a stream that is open, but not yet announced.
    pending: Option<(TimelineId, Lsn)>,
    stop: CancellationToken,
}

impl Receiver {
    async fn run(mut self) {
        let (stop, mut backoff) = (self.stop.clone(), Backoff::default());
        while !stop.is_cancelled() {
            let (before, began) = (self.position(), Instant::now());
            let outcome = self.round().await;
            let got_on = self.position() != before;
            if got_on || began.elapsed() > STEADY {
                backoff = Backoff::default();
            }
            let (state, error) = match &outcome {
                Ok(()) => (LinkState::Connecting, None),
                Err(Obstacle::Passing(error)) if error.is(Cause::DiskFull) => {
                    (LinkState::DiskFull, Some(error.clone()))
                }
                Err(Obstacle::Passing(error)) => (LinkState::Connecting, Some(error.clone())),
                Err(Obstacle::Refusal(error)) => (LinkState::Refused, Some(error.clone())),
            };
            (self.upstream).update(|link| (link.state, link.error) = (state, error));
            if let Err(obstacle) = &outcome {
                self.node.stats.upstream.failures.increment();
                self.complaints.log(obstacle);
            }
            if outcome.is_err() || !got_on {
                let pause = backoff.next(self.node.settings.get().wal_retrieve_retry_interval);
                stop.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
        }
    }

    fn position(&self) -> (TimelineId, Lsn) {
        (self.node.log.flushed().timeline, self.ingest.end())
    }

    /// One connection. It is `Ok` if it ended for a change of timeline or host.
    async fn round(&mut self) -> Result<(), Obstacle> {
        let (node, stop) = (self.node.clone(), self.stop.clone());
        let settings = node.settings.get();
        let preparation = while_writable(&node.log, in_time(&settings, self.prepare()));
        match stop.run_until_cancelled(preparation).await.transpose()? {
            None => Ok(()),
            Some((_, Some(switch))) => Ok(self.switch(switch).await?),
            Some((candidate, None)) => {
                let host = candidate.client.host().clone();
                let following = while_writable(&node.log, self.restore_or_follow(candidate));
                let outcome = stop.run_until_cancelled(following).await;
                outcome.unwrap_or(Ok(())).map_err(|o| o.at(&host))
            }
        }
    }

    /// Finds a server whose WAL continues ours, and changes nothing in the log.
    async fn prepare(&self) -> Result<(Candidate, Option<Switch>), Obstacle> {
        self.node.log.flush(self.ingest.end()).await;
        let local = local(&self.node.log);
        let accept = |remote: &_| plan::plan(&local, remote).map(drop);
        let mut candidate = Candidate::choose(&self.upstream, accept).await?;
        let host = candidate.client.host().clone();
        let checks = async {
            let plan = plan::plan(&local, &candidate.remote)?;
            if let Some(span) = plan.overlap {
                compare(&self.node.log, &mut candidate, span).await?;
            }
            let settings = self.node.settings.get();
            let slot = &settings.primary_slot_name;
            let parameters = candidate.parameters().await?;
            let former =
                bootstrap::remember(&self.node.dir, &self.upstream, slot, parameters).await?;
            if let Some(former) = &former {
                tracing::warn!(
                    "the relay's slot was \"{former}\" and is now \"{slot}\". Unless another relay \
                     uses the old one, drop it on every host of the upstream, since it holds WAL"
                );
            }
            if candidate.ensure_slot(slot).await? && former.is_none() {
                tracing::warn!(
                    "{host} did not have the relay's slot \"{slot}\", so nothing kept WAL for the \
                     relay there. {WHO_DROPS_SLOTS}"
                );
            }
            self.fetch_older_histories(&mut candidate).await?;
            let Some((timeline, fork)) = plan.switch else {
                return Ok(None);
            };
            let or_else = ", or set restore_command";
            let history = bootstrap::required_history(&mut candidate, timeline, or_else);
            let history = match history.await {
                Err(Obstacle::Refusal(mut lack)) if settings.restore_command.is_some() => {
                    let newest = &candidate.remote.history;
                    (gap::history_file(&self.node, timeline, newest).await).map_err(|error| {
                        lack.message = format!("{}; {}", lack.message, error.message);
                        Obstacle::Refusal(lack)
                    })?
                }
                history => history?,
            };
            Ok(Some(Switch {
                timeline,
                fork,
                history,
            }))
        };
        let switch = checks
            .await
            .map_err(|obstacle: Obstacle| obstacle.at(&host))?;
        let timeline = candidate.remote.history.timeline();
        self.upstream.follow(host, timeline);
        Ok((candidate, switch))
    }

    /// A standby asks for the history file of each timeline between its own and the relay's.
    async fn fetch_older_histories(&self, candidate: &mut Candidate) -> PgResult<()> {
        let log = &self.node.log;
        let known = log.history();
        let ancestors = known.forks().iter().map(|fork| fork.from.0);
        // Those in between are branches that were given up. Only recent ones can still be asked for.
        let newest = known.timeline().0;
        let recent = newest.saturating_sub(16)..newest;
        for timeline in ancestors.chain(recent).filter(|&n| n > 1).map(TimelineId) {
            let (reading, writing) = (log.clone(), log.clone());
            let is_stored = match blocking(move || reading.history_file(timeline)).await {
                Err(DiskError::Damaged { .. }) => false,
                stored => stored?.is_some(),
            };
            if !is_stored && let Some(content) = candidate.history_file(timeline).await? {
                blocking(move || writing.store_history_file(timeline, &content)).await?;
            }
        }
        Ok(())
    }

    /// Has the gate carry out a fork, then forgets what was acknowledged past it. Not cancel-safe.
    async fn switch(&mut self, switch: Switch) -> PgResult<()> {
        let (timeline, fork, before) = (switch.timeline, switch.fork, self.position().0);
        let (gate, surplus) = (self.node.gate.clone(), self.ingest.end().since(fork));
        let mut ingest = Ingest::new(self.node.log.clone());
        let outcome;
        (outcome, self.ingest) = blocking(move || (gate.fork(&mut ingest, &switch), ingest)).await;
        if self.position().0 == before {
            return outcome;
        }
        self.node.syncrep.rewind(fork);
        self.acknowledged = self.acknowledged.to_array().map(|lsn| lsn.min(fork)).into();
        self.upstream.update(|link| {
            (link.received, link.acknowledged) = (fork, self.acknowledged.flush);
        });
        self.node.stats.upstream.timeline_switches.increment();
        tracing::info!("switched to timeline {timeline} at {fork}");
        if surplus > 0 {
            tracing::warn!("set aside {surplus} bytes of WAL past the fork at {fork}");
        }
        outcome
    }

    async fn restore_or_follow(&mut self, mut candidate: Candidate) -> Result<(), Obstacle> {
        self.archive_error = None;
        if self.upstream.link().has_gap && self.node.settings.get().restore_command.is_some() {
            let before = self.ingest.end();
            self.archive_error = self.fill_gap(&mut candidate).await?;
            if self.ingest.end() > before {
                return Ok(());
            }
        }
        self.follow(candidate).await
    }

    /// Says that the stream which was opened last works.
    fn announce_stream(&mut self) {
        let Some((timeline, start)) = self.pending.take() else {
            return;
        };
        self.node.stats.upstream.connects.increment();
        self.upstream.update(|link| {
            (link.state, link.error, link.has_gap) = (LinkState::Streaming, None, false);
            link.streams += 1;
            (link.start, link.start_timeline) = (start, timeline);
            link.last_received = Some(SystemTime::now().into());
        });
        if let Some(host) = self.upstream.link().host {
            tracing::info!("streaming from {host} at {start} on timeline {timeline}");
        }
        self.complaints = Complaints::default();
    }

    async fn follow(&mut self, mut candidate: Candidate) -> Result<(), Obstacle> {
        let (node, upstream) = (self.node.clone(), self.upstream.clone());
        let (timeline, start) = self.position();
        let settings = node.settings.get();
        let opening = open(&mut candidate, &settings.primary_slot_name, start, timeline);
        if !in_time(&settings, opening).await? {
            return Ok(());
        }
        let Candidate { mut client, remote } = candidate;
        let host = client.host().clone();
        upstream.update(|link| link.upstream_end = remote.end);
        self.pending = Some((timeline, start));
        // A server opens the stream before it looks for the WAL, so only a message ends a gap.
        if !upstream.link().has_gap || remote.end <= start {
            self.announce_stream();
        }
        let stop = self.stop.clone();
        tokio::select! {
            biased;
            () = stop.cancelled() => {
                // A lazy acknowledgement may be owed, without which the upstream keeps more WAL.
                self.report(&mut client, false);
                let _ = client.flush().now_or_never();
                Ok(())
            }
            outcome = self.stream(&mut client) => outcome,
            promoted = hosts::tend(&node, &upstream, &host, &remote) => {
                tracing::warn!("leaving {host}, because {promoted} is on a newer timeline");
                Ok(())
            }
        }
    }
}

async fn open(
    candidate: &mut Candidate,
    slot: &str,
    start: Lsn,
    timeline: TimelineId,
) -> Result<bool, Obstacle> {
    match candidate.start(Some(slot), start, timeline).await {
        // PostgreSQL 18 refuses a slot that it has invalidated, even if the WAL is there.
        Err(error) if error.code == SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE => {
            tracing::warn!("replacing the relay's slot upstream: {error}");
            candidate.drop_slot(slot).await?;
            candidate.ensure_slot(slot).await?;
            Ok(candidate.start(Some(slot), start, timeline).await?)
        }
        Err(error) if error.code == SqlState::OBJECT_IN_USE => Err(error
            .with_hint(
                "A lost connection frees it within the upstream's wal_sender_timeout. If another \
                 relay uses it, give each its own primary_slot_name.",
            )
            .into()),
        Err(error) if error.code == SqlState::UNDEFINED_OBJECT => {
            Err(error.with_hint(WHO_DROPS_SLOTS).into())
        }
        outcome => Ok(outcome?),
    }
}
