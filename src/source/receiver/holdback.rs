//! The task behind `synchronized_standby_slots`: it finds out how much WAL the named standbys have,
//! and has the [`Gate`] raise the output limit to that.
//!
//! A name is one of the relay's physical slots if there is such a slot, and otherwise one of the
//! upstream's. While the position of any of them is unknown, the limit stays where it is.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use walrelay_wire::{Lsn, PgResult};

use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::failover::{Gate, OutputLimit};
use crate::node::Node;
use crate::pgclient::{Client, Link, Upstream, field, quote_ident};
use crate::slots::refusal;

/// Between looks at the slots, while they move and while they do not.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// After this the connection that asks is replaced.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Holdback {
    pub node: Arc<Node>,
    pub upstream: Upstream,
}

/// A connection to the followed host, with the number of the stream during which it was opened.
type Asker = Option<(u64, Client)>;

fn covers(limit: OutputLimit, end: Lsn) -> bool {
    matches!(limit, OutputLimit::UpTo(limit) if limit >= end)
}

impl Holdback {
    pub async fn run(self) {
        let (mut settings, mut flushed) =
            (self.node.settings.subscribe(), self.node.log.subscribe());
        let mut limit = self.node.gate.subscribe();
        let (mut asker, mut pause, mut complaint) = (None, SHORTEST_PAUSE, None);
        loop {
            let names = settings
                .borrow_and_update()
                .synchronized_standby_slots
                .clone();
            let end = flushed.borrow_and_update().record_end;
            let before = *limit.borrow();
            let outcome = self.update(&names, end, &mut asker).await;
            if let Err(error) = &outcome
                && complaint.as_ref() != Some(error)
            {
                tracing::warn!("synchronized_standby_slots holds logical output back: {error}");
            }
            let after = *limit.borrow_and_update();
            let is_settled = outcome.is_ok() && (names.is_empty() || covers(after, end));
            complaint = outcome.err();
            pause = match is_settled || after != before {
                true => SHORTEST_PAUSE,
                false => LONGEST_PAUSE.min(pause * 2),
            };
            sleep(pause).await;
            if is_settled {
                tokio::select! {
                    _ = settings.changed() => {}
                    // A fork can lower the limit, or close the gate.
                    _ = limit.changed() => {}
                    _ = flushed.changed(), if !names.is_empty() => {}
                }
            }
        }
    }

    async fn update(&self, names: &[String], end: Lsn, asker: &mut Asker) -> PgResult<()> {
        if names.is_empty() {
            *asker = None;
            return self.on_gate(Gate::open).await;
        }
        if !matches!(self.node.gate.limit(), OutputLimit::UpTo(_)) {
            self.on_gate(Gate::close).await;
            let frontier = self.node.logical.decoder().frontier().await?;
            self.on_gate(move |gate| gate.hold_at(&frontier)).await?;
        }
        if covers(self.node.gate.limit(), end) {
            return Ok(());
        }
        let timeline = self.node.log.flushed().timeline;
        let mut reached = end;
        for name in names {
            reached = reached.min(self.position(name, asker).await?);
        }
        (self.on_gate(move |gate| gate.raise(timeline, reached))).await
    }

    async fn on_gate<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Gate) -> T + Send + 'static,
    ) -> T {
        let gate = self.node.gate.clone();
        blocking(move || work(&gate)).await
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
