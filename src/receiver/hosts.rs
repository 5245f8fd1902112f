//! The listed hosts that the relay is not following.
//!
//! Physical slots do not fail over, so each of them gets the relay's slot ahead of need. That slot
//! moves along with the relay, or it would hold the host's WAL for ever.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::future::join_all;
use walrelay_proto::replication::{HotStandbyFeedback, StatusUpdate};

use super::plan::{self, Obstacle, Remote};
use super::source::Source;
use super::{in_time, local};
use crate::node::Node;
use crate::pgclient::{Host, Upstream};

/// Tends the other hosts. Returns one that was promoted past the host being followed.
pub async fn tend(node: &Node, upstream: &Upstream, followed: &Host, theirs: &Remote) -> Host {
    let hosts = upstream.conninfo().hosts.iter();
    let others: Vec<&Host> = hosts.filter(|&host| host != followed).collect();
    let mut complaints = BTreeMap::new();
    while !others.is_empty() {
        let settings = node.settings.get();
        let visits = others
            .iter()
            .map(|host| visit(node, upstream, host, theirs));
        let outcomes = join_all(visits.map(|visit| in_time(&settings, visit))).await;
        for (index, outcome) in outcomes.into_iter().enumerate() {
            match outcome {
                Ok(true) => return others[index].clone(),
                Ok(false) => drop(complaints.remove(&index)),
                Err(obstacle) => {
                    let (host, error) = (others[index], obstacle.error());
                    if complaints.insert(index, error.code) != Some(error.code) {
                        tracing::warn!("could not keep the relay's slot on {host}: {error}");
                    }
                }
            }
        }
        tokio::time::sleep(settings.wal_retrieve_retry_interval).await;
    }
    std::future::pending().await
}

/// Whether the relay should follow `host` instead.
async fn visit(
    node: &Node,
    upstream: &Upstream,
    host: &Host,
    followed: &Remote,
) -> Result<bool, Obstacle> {
    let mut source = Source::connect(upstream, host).await?;
    let (remote, slot) = (
        source.remote.clone(),
        &node.settings.get().primary_slot_name,
    );
    let verdict = plan::plan(&local(&node.log), &remote).map(drop);
    if remote.layout != followed.layout {
        return verdict.map(|()| false);
    }
    let (timeline, current) = (remote.history.timeline(), followed.history.timeline());
    if timeline < current && !remote.is_standby {
        // Its commits may wait for this name, and the relay will never have them.
        if source.drop_slot(slot).await? {
            tracing::warn!("dropped the relay's slot on {host}, a primary on an old timeline");
        }
        return Ok(false);
    }
    source.ensure_slot(slot).await?;
    if timeline > current {
        return Ok(verdict.is_ok() && source.suits(upstream.target()).is_ok());
    }
    let position = upstream.link().acknowledged.min(remote.end);
    if position.valid().is_some() && source.start(Some(slot), remote.end, timeline).await? {
        let sent = SystemTime::now().into();
        let status = StatusUpdate {
            write: position,
            flush: position,
            sent,
            ..Default::default()
        };
        status.write(source.client.out());
        // An xmin from when this host was followed would hold vacuum back.
        let nothing = HotStandbyFeedback {
            sent,
            ..Default::default()
        };
        nothing.write(source.client.out());
        source.stop().await?;
    }
    Ok(false)
}
