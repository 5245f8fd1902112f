//! Frees room when the disk runs short, and logs why if that does not help.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use walrelay_wire::PgResult;

use crate::blocking::blocking;
use crate::node::Node;
use crate::storage::retention::history;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The interval while the disk is short. Data then passes in small portions, each of which waits
/// for the next round.
const SHORT_INTERVAL: Duration = Duration::from_millis(200);

/// Frees room whenever the disk is short. Runs until it is dropped.
pub async fn keep_room(node: Arc<Node>) {
    let mut logged = None;
    loop {
        if node.log.is_short_of_space() {
            sleep(SHORT_INTERVAL).await;
        } else {
            let _ = timeout(CHECK_INTERVAL, node.log.segment_refused()).await;
        }
        if let Err(error) = make_room(&node).await {
            // The decoder and the upkeep report the failures of these same steps.
            tracing::debug!("could not make room: {error}");
        }
        let node = node.clone();
        let wait = blocking(move || node.disk_wait()).await;
        if let Some(wait) = wait.as_ref().filter(|_| wait != logged) {
            tracing::warn!("waiting for room on the disk: {}", wait.reason);
        }
        logged = wait;
    }
}

/// Runs every step even if one fails, since a later step may free the room that it lacked.
async fn make_room(node: &Node) -> PgResult<()> {
    let mut result = give_up_history(node).await;
    if node.log.is_short_of_space() {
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
    if budget.undecoded.is_some() && history::lacking(&budget) > 0 {
        // A busy decoder trims at its next checkpoint, and must not hold up the other steps.
        let trimmed = timeout(CHECK_INTERVAL, node.logical.decoder().trim()).await;
        return trimmed.unwrap_or(Ok(()));
    }
    Ok(())
}
