//! The listed hosts that the relay is not following.
//!
//! Physical slots do not fail over, so each of them gets the relay's slot ahead of need. That slot
//! moves along with the relay, or it would hold the host's WAL for ever.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::future::join_all;
use walrelay_wire::Lsn;
use walrelay_wire::replication::{HotStandbyFeedback, StatusUpdate};

use super::attempt::in_time;
use super::candidate::Candidate;
use super::continuity::{compare, local};
use super::own_slot::WHO_DROPS_SLOTS;
use super::plan::{self, Obstacle, Plan, Remote};
use crate::node::Node;
use crate::pgclient::{Host, Upstream};
use crate::storage::wal::Log;

/// What has become of the relay's slot on one host.
#[derive(Clone, Copy, PartialEq)]
enum SlotThere {
    Unknown,
    Kept,
    /// Somebody else dropped it, and the log has said so.
    Vanishing,
}

/// Tends the other hosts. Returns one that was promoted past the host being followed.
pub async fn tend(node: &Node, upstream: &Upstream, followed: &Host, theirs: &Remote) -> Host {
    let hosts = upstream.conninfo().hosts.iter();
    let others: Vec<&Host> = hosts.filter(|&host| host != followed).collect();
    let mut complaints = BTreeMap::new();
    let slots = vec![Cell::new(SlotThere::Unknown); others.len()];
    while !others.is_empty() {
        let settings = node.settings.get();
        let visits = others
            .iter()
            .zip(&slots)
            .map(|(host, there)| visit(node, upstream, host, theirs, there));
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
    there: &Cell<SlotThere>,
) -> Result<bool, Obstacle> {
    // It stays unknown if this visit fails, or drops the slot itself.
    let before = there.replace(SlotThere::Unknown);
    // Taken first, or a busy primary could seem to be behind the relay.
    let ours = local(&node.log);
    let mut candidate = Candidate::connect(upstream, host).await?;
    let (remote, slot) = (
        candidate.remote.clone(),
        &node.settings.get().primary_slot_name,
    );
    let verdict = plan::plan(&ours, &remote);
    if remote.layout != followed.layout {
        return verdict.map(|_| false);
    }
    let (timeline, current) = (remote.history.timeline(), followed.history.timeline());
    if timeline < current && !remote.is_standby {
        // Its commits may wait for this name, and the relay will never have them.
        if candidate.drop_slot(slot).await? {
            tracing::warn!("dropped the relay's slot on {host}, a primary on an old timeline");
        }
        return Ok(false);
    }
    // A primary's commits may wait for what it is told, and two servers that were promoted at the
    // same point have the same history. So only its WAL says how much of it the relay has.
    let shared = match remote.is_standby && timeline <= current {
        true => Ok(remote.end),
        false => proven(&node.log, &mut candidate, verdict).await,
    };
    if let Err(Obstacle::Refusal(refusal)) = shared {
        // The slot would never move. A new connection, since a comparison may have broken off.
        Candidate::connect(upstream, host)
            .await?
            .drop_slot(slot)
            .await?;
        return Err(Obstacle::Refusal(refusal));
    }
    let was_missing = candidate.ensure_slot(slot).await?;
    there.set(match before {
        SlotThere::Kept if was_missing => {
            tracing::warn!(
                "the relay's slot \"{slot}\" has vanished from {host}. {WHO_DROPS_SLOTS}"
            );
            SlotThere::Vanishing
        }
        SlotThere::Vanishing => before,
        _ => SlotThere::Kept,
    });
    if timeline > current {
        return Ok(shared.is_ok() && candidate.suits(upstream.target()).is_ok());
    }
    let position = upstream.link().acknowledged.min(shared?);
    if position.valid().is_some() && candidate.start(Some(slot), remote.end, timeline).await? {
        let sent = SystemTime::now().into();
        let status = StatusUpdate {
            write: position,
            flush: position,
            sent,
            ..Default::default()
        };
        status.write(candidate.client.out());
        // An xmin from when this host was followed would hold vacuum back.
        let nothing = HotStandbyFeedback {
            sent,
            ..Default::default()
        };
        nothing.write(candidate.client.out());
        candidate.stop().await?;
    }
    Ok(false)
}

/// Up to where the server's WAL is shown to be the relay's. Invalid if nothing shows it.
async fn proven(
    log: &Log,
    candidate: &mut Candidate,
    verdict: Result<Plan, Obstacle>,
) -> Result<Lsn, Obstacle> {
    Ok(match verdict?.overlap {
        Some(span) if compare(log, candidate, span).await? => span.to,
        _ => Lsn::INVALID,
    })
}
