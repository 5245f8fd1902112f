//! The labelled lines that say how a server's parts stand.

use super::layout::Line;
use super::{size, time};
use crate::node::{ArchiveStatus, Status, TwinStatus, UpstreamStatus};

pub fn summary(status: &Status) -> Vec<Line> {
    let Status {
        version,
        mode,
        pg_version,
        system_id,
        timeline,
        oldest_lsn,
        flushed_lsn,
        ..
    } = status;
    let mut lines = vec![(
        "Server",
        format!("walrelay {version}, {mode}, PostgreSQL {pg_version}, system {system_id}"),
    )];
    lines.extend(status.upstream.iter().flat_map(upstream));
    lines.extend(twins(status));
    let stored = size(status.wal_bytes);
    lines.push((
        "WAL",
        format!("{oldest_lsn} to {flushed_lsn} ({stored}), timeline {timeline}"),
    ));
    if let Some(decoded) = status.decoded_lsn {
        let behind = size(flushed_lsn.0.since(decoded.0));
        let logs = size(status.changelogs.iter().map(|log| log.bytes).sum());
        lines.push((
            "Decoder",
            format!("at {decoded}, {behind} behind, {logs} in change logs"),
        ));
    }
    for log in &status.changelogs {
        if let (Some(lsn), Some(time)) = (log.history_lsn, &log.history_time) {
            let (database, kept) = (&log.database, size(log.history_bytes));
            lines.push((
                "History",
                format!("{database} from {lsn} ({time}), {kept} behind its slots"),
            ));
        }
    }
    if let (Some(free), Some(total)) = (status.disk_available_bytes, status.disk_size_bytes) {
        lines.push(("Disk", format!("{} free of {}", size(free), size(total))));
    }
    lines.extend(status.archive.as_ref().map(archive));
    if let Some(sync) = &status.synchronous {
        let quorum = if sync.quorum_missing {
            "QUORUM MISSING"
        } else {
            "quorum present"
        };
        let mut text = format!("{}: {quorum}", sync.standby_names);
        if status.upstream.is_none() {
            text += &format!(", commits waiting: {}", sync.waiting_commits);
        }
        lines.push(("Synchronous", text));
    }
    lines
}

fn twins(status: &Status) -> Vec<Line> {
    let line = |twin: &TwinStatus| {
        let behind = size(twin.lag_bytes.unwrap_or_default());
        let state = match &twin.error {
            Some(_) => "unreachable".to_owned(),
            None if twin.following => format!("{behind} behind"),
            None => format!("{behind} behind, not following the upstream"),
        };
        ("Twin", format!("{}, {state}", twin.name))
    };
    let mut lines: Vec<_> = status.twins.iter().map(line).collect();
    let mirrored = || {
        status
            .slots
            .iter()
            .filter_map(|slot| slot.mirrored.as_ref())
    };
    let (ready, all) = (
        mirrored().filter(|slot| slot.twin_ready).count(),
        mirrored().count(),
    );
    if all > 0 {
        lines.push((
            "Takeover",
            format!("a twin could take over {ready} of {all} slots"),
        ));
    }
    lines
}

fn archive(archive: &ArchiveStatus) -> Line {
    let mut text = format!("{}, {}", archive.state.as_str(), archive.url);
    if let Some(lsn) = archive.archived_lsn {
        let (behind, age) = (size(archive.lag_bytes), time(archive.lag_seconds));
        text += &format!(", up to {lsn} ({behind} behind, {age} ago)");
        text += &format!(", {} stored", size(archive.stored_bytes));
    }
    text += &format!(", {} only there", size(archive.away_bytes));
    ("Archive", text)
}

fn upstream(link: &UpstreamStatus) -> Vec<Line> {
    let mut state = link.state.replace('_', " ");
    let mut lines = Vec::new();
    if let Some(host) = &link.host {
        state += &format!(", {host}, slot {}", link.slot);
        let (held, behind) = (size(link.retained_bytes), size(link.lag_bytes));
        let text = format!("holds {held} of WAL for this relay, which is {behind} behind");
        lines.push(("", text));
    }
    if let Some(seconds) = link.silent_seconds {
        state += &format!(", heard {} ago", time(seconds));
    }
    lines.insert(0, ("Upstream", state));
    if let Some(held) = link.held_back_bytes.map(size) {
        let text = format!("{held} of WAL waits for synchronized_standby_slots");
        lines.push(("Held back", text));
    }
    lines
}
