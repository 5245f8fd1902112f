//! The second slot that a relay with an archive has upstream, which trails at the archived position.
//!
//! The relay acknowledges WAL at its own disk, since commits may wait for that. If that disk is lost,
//! the restored relay needs the WAL after the archive's end, and this slot has kept it. It never
//! trails by more than `archive_upstream_keep_size`, so a store that is away cannot fill the
//! upstream's disk. Nor can a restore whose server is never started: a relay that has been refused
//! its archive leaves the slot to its successor, but still keeps it within that bound.
//!
//! On each host it exists where the relay's own slot does, and is never ahead of that. So it needs no
//! rules of its own for hosts that are behind, or on another timeline.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use walrelay_wire::replication::StatusUpdate;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId, reply};

use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::node::Node;
use crate::pgclient::{
    Client, ConnectOptions, Host, LinkState, Target, Upstream, field, quote_ident, trailing_name,
    unexpected,
};
use crate::stats::ArchiveState;
use crate::storage::archive::Tier;

/// A slot that need not move is looked at this often, in case it has been dropped.
const REVISIT: Duration = Duration::from_secs(60);
const VISIT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Trailing {
    pub node: Arc<Node>,
    pub upstream: Upstream,
    pub tier: Tier,
}

impl Trailing {
    pub async fn run(self) {
        tokio::join!(self.trail(), self.bound_restored_slots());
    }

    async fn trail(&self) {
        // No snapshot of this process ends before this.
        let first = self.node.log.flushed().record_end;
        let (mut visited, mut complaint, mut was_capped) = (None, None, false);
        loop {
            let _ = self
                .upstream
                .states()
                .wait_for(|state| state.is_connected())
                .await;
            let (settings, link) = (self.node.settings.get(), self.upstream.link());
            let state = (self.node.stats.archive.lock().as_ref()).map(|progress| progress.state);
            let cap = settings.archive_upstream_keep_size;
            let archived = self.node.archived_lsn().unwrap_or(first);
            let floor = cap.map_or(Lsn::INVALID, |cap| link.received.saturating_sub(cap));
            let is_off = state.is_none_or(|state| state == ArchiveState::Off);
            let is_refused = state == Some(ArchiveState::Refused);
            let aim = match (is_refused, is_off || cap == Some(0)) {
                (true, _) => Aim::Bound(floor),
                (false, true) => Aim::Drop,
                (false, false) => Aim::Keep(archived.max(floor)),
            };
            let is_capped = matches!(aim, Aim::Keep(_)) && floor > archived;
            if !std::mem::replace(&mut was_capped, is_capped) && is_capped {
                tracing::warn!(
                    "the archive is more than archive_upstream_keep_size behind, so the upstream no \
                     longer keeps all the WAL that a restore would need"
                );
            }
            let is_done = visited.is_some_and(|(done, at): (_, Instant)| {
                done == (aim, link.streams) && (aim == Aim::Drop || at.elapsed() < REVISIT)
            });
            let tier = self.tier.clone();
            if is_done || !(is_refused || blocking(move || tier.trails()).await) {
                sleep(Duration::from_millis(500)).await;
                continue;
            }
            let hosts = self.upstream.conninfo().hosts.iter();
            let outcomes =
                join_all(hosts.map(|host| self.visit_in_time(host, &link.slot_name, aim))).await;
            let error = outcomes.iter().find_map(|outcome| outcome.as_ref().err());
            if let Some(error) = error.filter(|error| complaint != Some(error.code)) {
                let name = trailing_name(&link.slot_name);
                tracing::warn!("could not keep the archive's slot \"{name}\" upstream: {error}");
            }
            complaint = error.map(|error| error.code);
            if outcomes.iter().all(|outcome| matches!(outcome, Ok(true))) {
                visited = Some(((aim, link.streams), Instant::now()));
                if is_off {
                    // If this fails, the next start looks for the slot once more.
                    let tier = self.tier.clone();
                    drop(blocking(move || tier.stop_trailing()).await);
                }
            }
            sleep(settings.wal_retrieve_retry_interval).await;
        }
    }

    async fn visit_in_time(&self, host: &Host, own: &str, aim: Aim) -> PgResult<bool> {
        let silent = |_| {
            PgError::new(
                SqlState::CONNECTION_FAILURE,
                format!("{host} does not answer"),
            )
        };
        (timeout(VISIT_TIMEOUT, self.visit(host, own, aim)).await).map_err(silent)?
    }

    /// Works towards `aim` on one host, and returns whether it has been reached.
    async fn visit(&self, host: &Host, own: &str, aim: Aim) -> PgResult<bool> {
        let name = trailing_name(own);
        let mut options = ConnectOptions::new(ConnectionKind::Physical);
        // Under the relay's own name it would count as a second synchronous standby.
        (options.parameters).push(("application_name".to_owned(), name.clone()));
        let (conninfo, hosts) = (self.upstream.conninfo(), std::slice::from_ref(host));
        let mut client = Client::connect_among(conninfo, hosts, Target::Any, &options).await?;
        let system = client.query_one("IDENTIFY_SYSTEM").await?;
        if field::<u64>(&system, 0)? != self.node.log.layout().system_id {
            return Ok(true);
        }
        let (slot, mut present) = (quote_ident(&name), read_slot(&mut client, &name).await?);
        let limit = read_slot(&mut client, own).await?;
        let target = match aim {
            Aim::Bound(_) if present.flatten().and(limit).is_none() => return Ok(true),
            Aim::Keep(target) | Aim::Bound(target) => Some(target),
            Aim::Drop => None,
        };
        // One that has no position has been invalidated.
        if present == Some(None) || (present.is_some() && target.and(limit).is_none()) {
            client
                .query(&format!("DROP_REPLICATION_SLOT {slot}"))
                .await?;
            tracing::info!("dropped replication slot \"{name}\" on {host}");
            present = None;
        }
        let (Some(target), Some(limit)) = (target, limit.flatten()) else {
            return Ok(target.is_none());
        };
        if present.is_none() {
            let create = format!("CREATE_REPLICATION_SLOT {slot} PHYSICAL (RESERVE_WAL)");
            client.query(&create).await?;
            tracing::info!("created replication slot \"{name}\" on {host}");
        }
        // Only a new slot moves back. An older one may have been moved by this relay's successor.
        let position = target.min(limit);
        if present.flatten() < Some(position) {
            let (timeline, end) = (TimelineId(field(&system, 1)?), field(&system, 2)?);
            advance(&mut client, &slot, (timeline, end), position).await?;
        }
        Ok(position == target)
    }

    /// Tells the gate where the upstream's WAL ends, once it has been seen on the log's timeline.
    async fn bound_restored_slots(&self) {
        let mut states = self.upstream.states();
        loop {
            let _ = states
                .wait_for(|state| *state == LinkState::Streaming)
                .await;
            let (link, gate) = (self.upstream.link(), self.node.gate.clone());
            if link.state == LinkState::Streaming && link.host_timeline == link.start_timeline {
                let bound = move || gate.bound_restored(link.host_timeline, link.upstream_end);
                match blocking(bound).await {
                    Ok(()) => return,
                    Err(error) => tracing::warn!("could not save the restored slots: {error}"),
                }
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

/// What to do with the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Aim {
    /// Have it exist, and be at least here.
    Keep(Lsn),
    /// Have it be at least here, if it exists.
    Bound(Lsn),
    Drop,
}

/// `None` if there is no such slot, and otherwise its position, if it has one.
async fn read_slot(client: &mut Client, name: &str) -> PgResult<Option<Option<Lsn>>> {
    let row = (client.query_one(&format!("READ_REPLICATION_SLOT {}", quote_ident(name)))).await?;
    Ok(row
        .first()
        .is_some_and(Option::is_some)
        .then(|| field(&row, 1).ok()))
}

/// Moves a slot by a stream that carries one report and no WAL. Unlike the SQL function, that needs
/// no access to a database.
async fn advance(
    client: &mut Client,
    slot: &str,
    (timeline, end): (TimelineId, Lsn),
    flush: Lsn,
) -> PgResult<()> {
    client.send_query(&format!(
        "START_REPLICATION SLOT {slot} PHYSICAL {end} TIMELINE {timeline}"
    ))?;
    let frame = client.reply().await?;
    if frame.tag != b'W' {
        return Err(unexpected(&frame));
    }
    let report = StatusUpdate {
        flush,
        sent: SystemTime::now().into(),
        ..StatusUpdate::default()
    };
    report.write(client.out());
    reply::copy_done(client.out());
    while client.reply().await?.tag != b'Z' {}
    Ok(())
}
