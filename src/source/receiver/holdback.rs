//! `synchronized_standby_slots`: logical output waits until the named standbys have its WAL, so
//! that no promotion of one of them can take it back.
//!
//! A name is one of the relay's physical slots if there is such a slot, and otherwise one of the
//! upstream's. A position that is not known holds everything. The limit is durable before the
//! decoder may use it, since after a crash it is all that is known of what slots were given.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};
use walrelay_wire::{Lsn, PgResult};

use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::capture::decode;
use crate::node::Node;
use crate::pgclient::{Client, Link, Upstream, field, quote_ident};
use crate::slots::refusal;

/// Between looks at the slots, while they move and while they do not.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// After this the connection that asks is replaced.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Holdback {
    node: Arc<Node>,
    upstream: Upstream,
    /// `None` unless a limit is stored. It only rises, but for a fork.
    limit: Arc<Mutex<Option<Lsn>>>,
    /// Tells [`Holdback::run`] that a failed switch has taken the limit away.
    lost: Arc<Notify>,
}

/// A connection to the followed host, with the stream during which it was opened.
type Asker = Option<(u64, Client)>;

impl Holdback {
    /// Takes over the stored limit, at which the decoder has started.
    pub fn new(node: Arc<Node>, upstream: Upstream) -> Holdback {
        let stored = node.logical.decoder().limit().and_then(Lsn::valid);
        upstream.update(|link| link.released = stored);
        Holdback {
            node,
            upstream,
            limit: Arc::new(Mutex::new(stored)),
            lost: Arc::default(),
        }
    }

    /// Runs `switch`, which leaves the timeline at `fork`, with the limit standing there or before.
    pub async fn across(
        &self,
        fork: Lsn,
        switch: impl Future<Output = PgResult<()>>,
    ) -> PgResult<()> {
        let mut limit = self.limit.lock().await;
        if *limit <= Some(fork) {
            return switch.await;
        }
        self.apply(&mut limit, Some(fork));
        let carried = match switch.await {
            Ok(()) => self.promise(&mut limit, Some(fork)).await,
            failed => failed,
        };
        if carried.is_err() {
            // No limit may be stored now, so holding starts over.
            self.node.logical.decoder().hold_at(Some(Lsn::INVALID));
            *limit = None;
            self.lost.notify_one();
        }
        carried
    }

    pub async fn run(self) {
        let (mut settings, mut flushed) =
            (self.node.settings.subscribe(), self.node.log.subscribe());
        let (mut asker, mut pause, mut complaint) = (None, SHORTEST_PAUSE, None);
        loop {
            let names = settings
                .borrow_and_update()
                .synchronized_standby_slots
                .clone();
            let end = flushed.borrow_and_update().record_end;
            let before = *self.limit.lock().await;
            let outcome = self.update(&names, end, &mut asker).await;
            if let Err(error) = &outcome
                && complaint.as_ref() != Some(error)
            {
                tracing::warn!("synchronized_standby_slots holds logical output back: {error}");
            }
            let after = *self.limit.lock().await;
            let is_settled = outcome.is_ok() && (names.is_empty() || after >= Some(end));
            complaint = outcome.err();
            pause = match is_settled || after != before {
                true => SHORTEST_PAUSE,
                false => LONGEST_PAUSE.min(pause * 2),
            };
            sleep(pause).await;
            if is_settled {
                tokio::select! {
                    _ = settings.changed() => {}
                    () = self.lost.notified() => {}
                    _ = flushed.changed(), if !names.is_empty() => {}
                }
            }
        }
    }

    async fn update(&self, names: &[String], end: Lsn, asker: &mut Asker) -> PgResult<()> {
        if names.is_empty() {
            *asker = None;
            return self.promise(&mut *self.limit.lock().await, None).await;
        }
        if self.engage().await? >= end {
            return Ok(());
        }
        let timeline = self.node.log.flushed().timeline;
        let mut reached = end;
        for name in names {
            reached = reached.min(self.position(name, asker).await?);
        }
        // A position means nothing on a timeline that began after it was read.
        let mut limit = self.limit.lock().await;
        if timeline == self.node.log.flushed().timeline && limit.is_some_and(|now| reached > now) {
            self.promise(&mut limit, Some(reached)).await?;
        }
        Ok(())
    }

    /// Starts to hold, if that has not happened, at what has been let through. Returns the limit.
    async fn engage(&self) -> PgResult<Lsn> {
        let mut limit = self.limit.lock().await;
        if limit.is_none() {
            let decoder = self.node.logical.decoder();
            decoder.hold_at(Some(Lsn::INVALID));
            // Between two steps, the decoder has seen that.
            let standing = decoder.call(|engine| Ok((engine.timeline(), engine.position())));
            let (timeline, position) = standing.await?;
            if timeline != self.node.log.flushed().timeline {
                return Err(decode::interrupted());
            }
            // A decoder that has recovered stands before what it had let through.
            self.node.slots.save_given().await?;
            self.promise(&mut limit, Some(position)).await?;
        }
        Ok(limit.unwrap_or_default())
    }

    async fn promise(&self, limit: &mut Option<Lsn>, new: Option<Lsn>) -> PgResult<()> {
        // A log that has failed may be found on another timeline at the next start.
        self.node.log.check_not_failed()?;
        let slots = self.node.slots.clone();
        blocking(move || slots.set_released(new)).await?;
        self.apply(limit, new);
        Ok(())
    }

    fn apply(&self, limit: &mut Option<Lsn>, new: Option<Lsn>) {
        *limit = new;
        self.node.logical.decoder().hold_at(new);
        self.upstream.update(|link| link.released = new);
    }

    async fn position(&self, name: &str, asker: &mut Asker) -> PgResult<Lsn> {
        let position = match self.node.slots.get(name) {
            Some(slot) if slot.state.physical().is_some() => slot.state.position(),
            _ => (timeout(QUESTION_TIMEOUT, self.ask_upstream(name, asker)).await)
                .unwrap_or_else(|_| Err(refusal("the upstream does not answer")))?,
        };
        position.ok_or_else(|| refusal(format!("slot \"{name}\" has no position")))
    }

    async fn ask_upstream(&self, name: &str, asker: &mut Asker) -> PgResult<Option<Lsn>> {
        // Only the host that is being followed counts positions as the relay does.
        let stream = || {
            let link = self.upstream.link();
            let away = || refusal("the relay is not following its upstream");
            (link.state.is_connected().then_some(link.streams)).ok_or_else(away)
        };
        let (during, mut link) = (stream()?, self.upstream.subscribe());
        let question = async {
            let mut client = match asker.take() {
                Some((opened, client)) if opened == during => client,
                _ => self.upstream.connect("", ConnectionKind::Physical).await?,
            };
            let command = format!("READ_REPLICATION_SLOT {}", quote_ident(name));
            let row = client.query_one(&command).await?;
            *asker = Some((during, client));
            PgResult::Ok(row)
        };
        let is_over = |link: &Link| !link.state.is_connected() || link.streams != during;
        let row = tokio::select! {
            biased;
            _ = async { link.wait_for(is_over).await.is_ok() } => {
                return Err(refusal("the link to the upstream broke"));
            }
            row = question => row?,
        };
        if row.first().is_none_or(Option::is_none) {
            let message =
                format!("neither the relay nor its upstream has a physical slot \"{name}\"");
            return Err(refusal(message).with_hint("Create it, or take it out of the setting."));
        }
        Ok(field(&row, 1).ok())
    }
}
