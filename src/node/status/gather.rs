//! Reads a [`Status`] off a running node.

use std::collections::BTreeMap;
use std::time::SystemTime;

use walrelay_wire::{Lsn, Timestamp};

use super::disk_wait::Holdings;
use super::{
    ChangeLogStatus, DiskWait, Mirrored, Position, SenderStatus, SlotCondition, SlotStatus, Stage,
    Status, SynchronousStatus, UpstreamStatus,
};
use crate::capture::decode::Decoder;
use crate::failover::OutputLimit;
use crate::logical::in_utc;
use crate::node::{Node, Phase};
use crate::output::qualified;
use crate::pgclient::Upstream;
use crate::slots::SlotInfo;
use crate::stats::{SenderSnapshot, Stats};
use crate::storage::wal::{Health, Holder};
use crate::syncrep::{Quorum, SyncState};

impl Node {
    /// Why the server should not be given new work. A relay without its upstream still serves.
    pub fn unreadiness(&self) -> Option<String> {
        let has_gap = self.upstream().is_some_and(|up| up.link().has_gap);
        match &*self.log.health().borrow() {
            _ if *self.phase.borrow() != Phase::Running => Some("shutting down".into()),
            Health::Good => has_gap.then(|| "there is a gap in the WAL".into()),
            Health::Full(error) => Some(format!("the disk is full: {error}")),
            Health::Failed(error) => Some(format!("the log has failed: {error}")),
        }
    }

    /// Why the log or the decoder has waited a while for room, if one has. Does blocking I/O.
    pub fn disk_wait(&self) -> Option<DiskWait> {
        if !self.logical.waits_for_disk() {
            return None;
        }
        let (log, decoder, slots) = (&self.log, self.logical.decoder(), self.slots.list());
        let (budget, end) = (log.budget().ok()?, log.flushed().lsn);
        let largest = |logical: bool| {
            let of_kind = |slot: &&SlotInfo| slot.state.logical().is_some() == logical;
            let held = (slots.iter().filter(of_kind))
                .map(|slot| (slot.retention.bytes, slot.state.name.as_str()));
            held.max().unwrap_or_default()
        };
        let pinned = |holder| log.pinned_by(holder).map_or(0, |lsn| end.since(lsn));
        let (decoded, stored) = (decoder.position(), end.since(log.oldest()));
        let restart = decoder.oldest_open().unwrap_or(decoded);
        let logs = changelogs(decoder, &slots);
        let own = stored + logs.iter().map(|log| log.bytes).sum::<u64>();
        let used = budget.space.total.saturating_sub(budget.space.available);
        let running = decoder.stalled_since().is_none();
        let holdings = Holdings {
            segment: budget.segment,
            logical_slot: largest(true),
            physical_slot: largest(false),
            sender: pinned(Holder::Sender).max(pinned(Holder::Backup)),
            undecoded: budget.undecoded.filter(|_| running).unwrap_or(0),
            transaction: decoded.since(restart),
            checkpoint: (log.pinned_by(Holder::Decoder)).map_or(0, |lsn| restart.since(lsn)),
            settings: log.firmly_kept(&budget).min(stored),
            crowded: used.saturating_sub(own + budget.reserve) > budget.space.total / 2,
        };
        Some(match self.archive_status() {
            Some(archive) if archive.state.is_active() => holdings.explain_archived(&archive),
            _ => holdings.explain(),
        })
    }

    /// Brings the part of [`Node::status`] that only the upstream knows up to date.
    pub async fn refresh_upstream_slots(&self) {
        if let Some(upstream) = self.upstream() {
            let own = (self.slots.list().into_iter())
                .filter(|slot| !self.logical.is_orphan(&slot.state))
                .find_map(|slot| Some(slot.state.logical()?.database_name.clone()));
            upstream.refresh_slots(own).await;
        }
    }

    /// Does blocking I/O.
    pub fn status(&self) -> Status {
        let (senders, slots) = (self.stats.senders(), self.slots.list());
        // Read after the consumers, so that none of them is ahead of it.
        let flushed = self.log.flushed();
        let (layout, oldest) = (self.log.layout(), self.log.oldest());
        let (space, sync_states) = (self.dir.space().ok(), self.syncrep.states());
        let sender = |snapshot: SenderSnapshot| {
            let state = sync_states.get(&snapshot.backend.pid).copied();
            sender_status(snapshot, state.unwrap_or_default().1, flushed.lsn)
        };
        let readiness = self.logical.readiness();
        let slot = |mut info: SlotInfo| {
            if self.logical.is_orphan(&info.state) {
                info.stopped = Some("its database was dropped".to_owned());
            }
            let mirrored = self.mirrored(&info, &readiness);
            slot_status(info, mirrored, flushed.lsn, &self.stats)
        };
        let names = self.settings.get().synchronous_standby_names.clone();
        let decoder = self.logical.decoder();
        let changelogs = changelogs(decoder, &slots);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            mode: self.log.mode().to_string(),
            pg_version: layout.version.major(),
            system_id: layout.system_id.to_string(),
            not_ready: self.unreadiness(),
            timeline: flushed.timeline.0,
            oldest_lsn: Position(oldest),
            flushed_lsn: Position(flushed.lsn),
            decoded_lsn: (!changelogs.is_empty()).then(|| Position(decoder.position())),
            decoder_error: decoder.failure().map(|error| error.to_string()),
            reload_failed: self.stats.reload_failed.get() != 0,
            wal_bytes: flushed.lsn.since(oldest),
            changelogs,
            disk_size_bytes: space.map(|space| space.total),
            disk_available_bytes: space.map(|space| space.available),
            min_free_bytes: self.settings.get().min_free_space,
            disk_wait: self.disk_wait(),
            archive: self.archive_status(),
            synchronous: names.map(|names| SynchronousStatus {
                standby_names: names.to_string(),
                quorum_missing: self.syncrep.quorum() == Quorum::Missing,
                waiting_commits: self.syncrep.waiting(),
            }),
            upstream: self
                .upstream()
                .map(|upstream| link_status(upstream, self.gate.limit(), &self.stats)),
            twins: self.twin_statuses(flushed.lsn),
            senders: senders.into_iter().map(sender).collect(),
            slots: slots.into_iter().map(slot).collect(),
        }
    }
}

fn changelogs(decoder: &Decoder, slots: &[SlotInfo]) -> Vec<ChangeLogStatus> {
    let mut databases = BTreeMap::new();
    for state in slots.iter().map(|slot| &slot.state) {
        if let Some(slot) = state.logical() {
            let (_, needed) =
                (databases.entry(slot.database)).or_insert((&slot.database_name, Lsn::MAX));
            *needed = state
                .position()
                .map_or(*needed, |position| position.min(*needed));
        }
    }
    // A dropped database's slots can outlast it, beside those of a new one of its name.
    let (mut logs, now) = (
        BTreeMap::<_, ChangeLogStatus>::new(),
        Timestamp::from(SystemTime::now()),
    );
    for (database, (name, needed)) in databases {
        let Some(captured) = decoder.database(database) else {
            continue;
        };
        let (log, bytes) = (
            logs.entry(name).or_default(),
            captured.log.bytes_from(Lsn::INVALID),
        );
        log.database.clone_from(name);
        log.bytes += bytes;
        log.history_bytes += bytes.saturating_sub(captured.log.bytes_from(needed));
        if let Some(reach) = captured.reach(decoder.position())
            && (log.history_lsn.is_none() || !captured.coverage.is_dropped())
        {
            log.history_lsn = Some(Position(reach.from));
            log.history_time = Some(in_utc(reach.time));
            log.history_seconds = Some(now.0.saturating_sub(reach.time.0).max(0) as f64 / 1e6);
        }
    }
    logs.into_values().collect()
}

fn link_status(upstream: &Upstream, limit: OutputLimit, stats: &Stats) -> UpstreamStatus {
    let link = upstream.link();
    let now = Timestamp::from(SystemTime::now());
    let silence = |last: Timestamp| now.0.saturating_sub(last.0).max(0) as f64 / 1e6;
    let end = link.upstream_end.max(link.received);
    let unacknowledged_bytes = end.since(link.acknowledged.valid().unwrap_or(link.start));
    UpstreamStatus {
        state: link.state.as_str().into(),
        error: link.error.as_ref().map(ToString::to_string),
        host: link.host.as_ref().map(ToString::to_string),
        lag_bytes: link.lag_bytes(),
        unacknowledged_bytes,
        retained_bytes: upstream.retained_bytes().max(unacknowledged_bytes),
        silent_seconds: link.last_received.map(silence),
        logical_slots: upstream.logical_slots(),
        held_back_bytes: match limit {
            OutputLimit::UpTo(limit) => Some(link.received.since(limit)),
            OutputLimit::Open | OutputLimit::Closed => None,
        },
        held_back_error: stats.holdback_error.lock().clone(),
        slot: link.slot_name,
    }
}

fn sender_status(sender: SenderSnapshot, sync_state: SyncState, end: Lsn) -> SenderStatus {
    let [write, flush, apply] = [0, 1, 2].map(|level| {
        let lsn = sender.acknowledged.to_array()[level].valid()?;
        Some(Stage {
            lsn: Position(lsn),
            lag_bytes: end.since(lsn),
            lag_seconds: sender.lag[level].unwrap_or_default().as_secs_f64(),
        })
    });
    let backend = &sender.backend;
    SenderStatus {
        pid: backend.pid.0,
        application_name: backend.application_name.lock().clone(),
        user: backend.client.user.clone(),
        client: backend.client.address.to_string(),
        kind: sender.kind.as_str().into(),
        slot: sender.slot,
        state: sender.state.as_str().into(),
        sync_state: sync_state.as_str().into(),
        sent_lsn: sender.sent.valid().map(Position),
        write,
        flush,
        apply,
        sent_bytes: sender.io.sent_bytes,
        io: sender.io,
    }
}

fn slot_status(info: SlotInfo, mirrored: Option<Mirrored>, end: Lsn, stats: &Stats) -> SlotStatus {
    let waiting = stats.slot_waiting(&info.state.name);
    let slot = &info.state;
    let (state, reason) = match (&slot.invalidated, info.owner) {
        (Some(invalidation), _) => (
            SlotCondition::Invalidated,
            Some(invalidation.detail.clone()),
        ),
        _ if info.stopped.is_some() => (SlotCondition::Stopped, info.stopped.clone()),
        _ if waiting.is_some() => (SlotCondition::Waiting, waiting),
        (None, Some(_)) => (SlotCondition::Active, None),
        (None, None) if info.twin_user.is_some() => (SlotCondition::Active, None),
        (None, None) => (SlotCondition::Inactive, None),
    };
    let logical = slot.logical();
    let skipped = logical.iter().flat_map(|slot| &slot.skipped);
    let skipped = skipped.map(|table| qualified(table.schema.as_bytes(), table.name.as_bytes()));
    SlotStatus {
        name: slot.name.clone(),
        id: Some(slot.id.0.to_string()),
        kind: logical.map_or("physical", |_| "logical").into(),
        database: logical.map(|slot| slot.database_name.clone()),
        plugin: logical.map(|slot| slot.plugin.clone()),
        temporary: slot.temporary,
        state,
        reason,
        active_pid: info.owner.map(|pid| pid.0),
        lsn: slot.position().map(Position),
        lag_bytes: slot.position().map(|lsn| end.since(lsn)),
        retained_bytes: info.retention.bytes,
        safe_bytes: info.retention.safe_bytes.map(|bytes| bytes.max(0) as u64),
        skipped_tables: skipped.map(|name| name.to_string()).collect(),
        skipped_changes: logical.map_or(0, |_| stats.slot(&slot.name).skipped_changes.get()),
        mirrored,
    }
}
