//! Frees room when the disk runs short, and logs why if that does not help.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use walrelay_wire::PgResult;

use crate::blocking::blocking;
use crate::node::Node;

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
    let mut result = Ok(());
    if node.log.is_short_of_space() {
        result = (node.logical.decoder().make_room().await).and(node.tidy().await);
    }
    let log = node.log.clone();
    blocking(move || log.make_room()).await?;
    result
}
