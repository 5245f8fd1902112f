//! A relay's data directory before its log opens: making a new one, and what is remembered of the
//! upstream so that an old one can start without it.

use std::collections::BTreeMap;

use walrelay_wire::{PgResult, TimelineId};

use super::attempt::{Complaints, in_time};
use super::candidate::Candidate;
use super::plan::{self, Obstacle};
use super::stored::UPSTREAM;
use super::timers::Backoff;
use crate::blocking::blocking;
use crate::pgclient::Upstream;
use crate::settings::{Settings, SharedSettings};
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::{Log, Mode, Origin};

pub const UPSTREAM_FILE: &str = "upstream";

pub(super) type Parameters = BTreeMap<String, String>;

/// Reads what an earlier run stored about the upstream. Does blocking I/O.
pub fn stored_parameters(dir: &Dir) -> DiskResult<Parameters> {
    Ok(dir.load(UPSTREAM_FILE, UPSTREAM)?.unwrap_or_default())
}

/// Makes the file exist durably. Does blocking I/O.
pub fn ensure_stored(dir: &Dir) -> DiskResult<()> {
    dir.ensure(UPSTREAM_FILE, UPSTREAM, &Parameters::new())
}

pub(super) async fn remember(dir: &Dir, upstream: &Upstream, new: Parameters) -> PgResult<()> {
    if upstream.set_parameters(new.clone()) {
        let dir = dir.clone();
        blocking(move || dir.store(UPSTREAM_FILE, UPSTREAM, &new)).await?;
    }
    Ok(())
}

/// Creates a log that starts where the relay's slot upstream does. It waits for an upstream that
/// is away, and fails on what only an operator can put right.
pub async fn create(dir: &Dir, upstream: &Upstream, settings: &SharedSettings) -> PgResult<()> {
    let (mut backoff, mut complaints) = (Backoff::default(), Complaints::default());
    let (origin, parameters) = loop {
        let settings = settings.get();
        match in_time(&settings, survey(upstream, &settings.primary_slot_name)).await {
            Ok(found) => break found,
            Err(Obstacle::Refusal(error)) => return Err(error),
            Err(obstacle) => complaints.log(&obstacle),
        }
        tokio::time::sleep(backoff.next(settings.wal_retrieve_retry_interval)).await;
    };
    remember(dir, upstream, parameters).await?;
    let dir = dir.clone();
    Ok(blocking(move || Log::create(&dir, &origin)).await?)
}

/// Says which server a new relay would follow, or why it could follow none. Changes nothing.
pub async fn probe(upstream: &Upstream) -> PgResult<String> {
    let chosen = in_time(
        &Settings::default(),
        Candidate::choose(upstream, |_| Ok(())),
    )
    .await;
    let Candidate { client, remote } = chosen.map_err(|obstacle| obstacle.error().clone())?;
    let role = if remote.is_standby {
        "standby"
    } else {
        "primary"
    };
    Ok(format!(
        "PostgreSQL {} {role} at {}",
        remote.layout.version,
        client.host()
    ))
}

async fn survey(upstream: &Upstream, slot: &str) -> Result<(Origin, Parameters), Obstacle> {
    let mut candidate = Candidate::choose(upstream, |_| Ok(())).await?;
    let kept_from = candidate.ensure_slot(slot).await?;
    let (timeline, start) = plan::beginning(&candidate.remote, kept_from);
    let origin = Origin {
        mode: Mode::Relay,
        layout: candidate.remote.layout,
        timeline,
        history: required_history(&mut candidate, timeline).await?,
        start,
    };
    Ok((origin, candidate.parameters().await?))
}

pub(super) async fn required_history(
    candidate: &mut Candidate,
    timeline: TimelineId,
) -> Result<Vec<u8>, Obstacle> {
    candidate.history_file(timeline).await?.ok_or_else(|| {
        let message = format!("the upstream lacks the history file of timeline {timeline}");
        Obstacle::refusal(
            message,
            "Copy it to its pg_wal from an archive or another server.",
        )
    })
}
