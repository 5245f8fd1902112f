//! A relay's data directory before its log opens: making a new one, and what is remembered of the
//! upstream so that an old one can start without it.

use std::collections::BTreeMap;

use walrelay_wire::{Lsn, PgResult, TimelineId};

use super::attempt::{Complaints, in_time};
use super::candidate::Candidate;
use super::own_slot;
use super::plan::{self, Obstacle};
use super::stored::UPSTREAM;
use super::timers::Backoff;
use crate::blocking::blocking;
use crate::pgclient::Upstream;
use crate::settings::{Settings, SharedSettings};
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::{Log, Mode, Origin};

pub const UPSTREAM_FILE: &str = "upstream";

type Parameters = BTreeMap<String, String>;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Remembered {
    /// The name of the relay's slot upstream. It is missing only after the file was lost.
    pub slot: Option<String>,
    pub parameters: Parameters,
}

fn load(dir: &Dir) -> DiskResult<Remembered> {
    Ok(dir.load(UPSTREAM_FILE, UPSTREAM)?.unwrap_or_default())
}

/// Reads what an earlier run stored about the upstream. Does blocking I/O.
pub fn stored_parameters(dir: &Dir) -> DiskResult<Parameters> {
    Ok(load(dir)?.parameters)
}

/// Makes the file exist durably. Does blocking I/O.
pub fn ensure_stored(dir: &Dir) -> DiskResult<()> {
    dir.ensure(UPSTREAM_FILE, UPSTREAM, &Remembered::default())
}

/// Takes up what an earlier run stored. From here on `primary_slot_name` is never empty. Does
/// blocking I/O.
pub fn recall(dir: &Dir, upstream: &Upstream, settings: &SharedSettings) -> PgResult<()> {
    let Remembered { slot, parameters } = load(dir)?;
    upstream.set_parameters(parameters);
    settings.default_slot_name(slot.map_or_else(own_slot::unique_name, Ok)?);
    Ok(())
}

/// Stores the slot's name and the upstream's parameters, if they have changed. Returns the name
/// that the slot had before, if that was another.
pub(super) async fn remember(
    dir: &Dir,
    upstream: &Upstream,
    slot: &str,
    parameters: Parameters,
) -> PgResult<Option<String>> {
    upstream.set_parameters(parameters.clone());
    let (dir, slot) = (dir.clone(), Some(slot.to_owned()));
    let new = Remembered { slot, parameters };
    let store = move || match load(&dir) {
        Ok(old) if old == new => Ok(None),
        old => {
            let former = old.ok().and_then(|old| old.slot);
            let former = former.filter(|former| new.slot.as_ref() != Some(former));
            dir.store(UPSTREAM_FILE, UPSTREAM, &new).map(|()| former)
        }
    };
    Ok(blocking(store).await?)
}

/// Creates a log that starts where the relay's slot upstream does. It waits for an upstream that
/// is away, and fails on what only an operator can put right.
pub async fn create(dir: &Dir, upstream: &Upstream, settings: &SharedSettings) -> PgResult<()> {
    let (mut backoff, mut complaints) = (Backoff::default(), Complaints::default());
    // A first start that was interrupted may have made a slot already.
    let dir = dir.clone();
    if let Some(slot) = load(&dir).unwrap_or_default().slot {
        settings.default_slot_name(slot);
    }
    let origin = loop {
        let current = settings.get();
        match in_time(&current, survey(&dir, upstream, settings)).await {
            Ok(found) => break found,
            Err(Obstacle::Refusal(error)) => return Err(error),
            Err(obstacle) => complaints.log(&obstacle),
        }
        tokio::time::sleep(backoff.next(current.wal_retrieve_retry_interval)).await;
    };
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

async fn survey(
    dir: &Dir,
    upstream: &Upstream,
    settings: &SharedSettings,
) -> Result<Origin, Obstacle> {
    let mut candidate = Candidate::choose(upstream, |_| Ok(())).await?;
    let parameters = candidate.parameters().await?;
    let is_named = !settings.get().primary_slot_name.is_empty();
    if !is_named {
        settings.default_slot_name(own_slot::claim(upstream, &mut candidate).await?);
    }
    let slot = &settings.get().primary_slot_name;
    remember(dir, upstream, slot, parameters).await?;
    if !candidate.ensure_slot(slot).await? && is_named {
        own_slot::take_over(&mut candidate, slot).await?;
    }
    let kept_from = candidate.slot(slot).await?.and_then(Lsn::valid);
    let (timeline, start) = plan::beginning(&candidate.remote, kept_from);
    Ok(Origin {
        mode: Mode::Relay,
        layout: candidate.remote.layout,
        timeline,
        history: required_history(&mut candidate, timeline, "").await?,
        start,
    })
}

/// `or_else` ends the hint, with another remedy that the caller has.
pub(super) async fn required_history(
    candidate: &mut Candidate,
    timeline: TimelineId,
    or_else: &str,
) -> Result<Vec<u8>, Obstacle> {
    candidate.history_file(timeline).await?.ok_or_else(|| {
        let message = format!("the upstream lacks the history file of timeline {timeline}");
        Obstacle::refusal(
            message,
            format!("Copy it to its pg_wal from an archive or another server{or_else}."),
        )
    })
}
