//! Frees room when the disk runs short, and logs why if that does not help.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use walrelay_wire::PgResult;

use crate::blocking::blocking;
use crate::node::Node;
use crate::storage::retention::history;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The interval while the disk is short. Data then passes in small portions, each of which waits
/// for the next round.
const SHORT_INTERVAL: Duration = Duration::from_millis(200);
/// How long the disk stays below `min_free_space` before a slot is given up, and then the next one.
/// Whatever else can be freed has been by then.
const GRACE: Duration = Duration::from_secs(3);

/// Frees room whenever the disk is short. Runs until it is dropped.
pub async fn keep_room(node: Arc<Node>) {
    let (mut logged, mut minimum) = (None, Minimum::default());
    loop {
        if node.log.is_short_of_space() {
            sleep(SHORT_INTERVAL).await;
        } else {
            let _ = timeout(CHECK_INTERVAL, node.log.segment_refused()).await;
        }
        if let Err(error) = make_room(&node, minimum.is_missed()).await {
            // The decoder and the upkeep report the failures of these same steps.
            tracing::debug!("could not make room: {error}");
        }
        minimum.enforce(&node).await;
        let node = node.clone();
        let wait = blocking(move || node.disk_wait()).await;
        if let Some(wait) = wait.as_ref().filter(|_| wait != logged) {
            tracing::warn!("waiting for room on the disk: {}", wait.reason);
        }
        logged = wait;
    }
}

/// The watch on `min_free_space`.
#[derive(Default)]
struct Minimum {
    /// Since when less has been free, or when a slot was last given up for that.
    missed_since: Option<Instant>,
    warned: bool,
}

impl Minimum {
    fn is_missed(&self) -> bool {
        self.missed_since.is_some()
    }

    async fn enforce(&mut self, node: &Arc<Node>) {
        let (measured, node) = (node.clone(), node.clone());
        let is_off = node.settings.get().min_free_space == 0;
        if is_off || blocking(move || measured.free_space_deficit()).await == 0 {
            *self = Minimum::default();
        } else if self.missed_since.get_or_insert_with(Instant::now).elapsed() >= GRACE {
            let why = match node.is_archiving() {
                true => "only the archive can make room: `walrelay status` says how that stands",
                false => "no slot holds enough of the disk to help",
            };
            if blocking(move || node.enforce_min_free_space()).await {
                self.missed_since = Some(Instant::now());
            } else if !std::mem::replace(&mut self.warned, true) {
                tracing::warn!("less than min_free_space is free, and {why}");
            }
        }
    }
}

/// Runs every step even if one fails, since a later step may free the room that it lacked.
async fn make_room(node: &Node, below_minimum: bool) -> PgResult<()> {
    let mut result = give_up_history(node).await;
    if below_minimum || node.log.is_short_of_space() {
        let made = node.logical.decoder().make_room().await;
        result = result.and(made).and(node.tidy().await);
    }
    let log = node.log.clone();
    blocking(move || log.make_room()).await?;
    result
}

/// Comes first, so that no WAL is given up while changes that no slot needs take room.
async fn give_up_history(node: &Node) -> PgResult<()> {
    let log = node.log.clone();
    let budget = blocking(move || log.budget()).await?;
    if budget.undecoded.is_some() && history::lacking(&budget, &node.settings.get()) > 0 {
        // A busy decoder trims at its next checkpoint, and must not hold up the other steps.
        let trimmed = timeout(CHECK_INTERVAL, node.logical.decoder().trim()).await;
        return trimmed.unwrap_or(Ok(()));
    }
    Ok(())
}
