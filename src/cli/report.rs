//! A server's status as text for a person.

use super::printable;
use crate::node::{ArchiveStatus, SenderStatus, SlotStatus, Status, TwinStatus, UpstreamStatus};

pub fn status(status: &Status) -> String {
    let summary = summary(status).into_iter();
    let lines = summary.map(|(label, text)| format!("{label:<12} {}\n", printable(&text)));
    let (senders, slots) = (senders(&status.senders), slots(&status.slots));
    format!("{}\n{senders}\n{slots}", lines.collect::<String>())
}

fn summary(status: &Status) -> Vec<(&'static str, String)> {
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
    lines.extend(status.not_ready.clone().map(|why| ("NOT READY", why)));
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
    lines.extend(
        status
            .decoder_error
            .clone()
            .map(|why| ("NOT DECODING", why)),
    );
    if let (Some(free), Some(total)) = (status.disk_available_bytes, status.disk_size_bytes) {
        lines.push(("Disk", format!("{} free of {}", size(free), size(total))));
    }
    lines.extend((status.disk_wait.clone()).map(|wait| ("NO ROOM", wait.reason)));
    lines.extend(status.archive.iter().flat_map(archive));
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

fn twins(status: &Status) -> Vec<(&'static str, String)> {
    let line = |twin: &TwinStatus| {
        let behind = size(twin.lag_bytes.unwrap_or_default());
        let state = match &twin.error {
            Some(error) => format!("UNREACHABLE: {error}"),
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

fn archive(archive: &ArchiveStatus) -> Vec<(&'static str, String)> {
    let mut text = format!("{}, {}", archive.state.as_str(), archive.url);
    if let Some(lsn) = archive.archived_lsn {
        let (behind, age) = (size(archive.lag_bytes), time(archive.lag_seconds));
        text += &format!(", up to {lsn} ({behind} behind, {age} ago)");
        text += &format!(", {} stored", size(archive.stored_bytes));
    }
    text += &format!(", {} only there", size(archive.away_bytes));
    let error = archive.error.clone().map(|error| ("", error));
    [("Archive", text)].into_iter().chain(error).collect()
}

fn upstream(link: &UpstreamStatus) -> Vec<(&'static str, String)> {
    let mut text = link.state.replace('_', " ");
    if let Some(host) = &link.host {
        text += &format!(", {host}, slot {}", link.slot);
        text += &format!(", {} behind", size(link.lag_bytes));
        text += &format!(", {} unacknowledged", size(link.unacknowledged_bytes));
    }
    if let Some(seconds) = link.silent_seconds {
        text += &format!(", last heard {} ago", time(seconds));
    }
    let mut lines = vec![("Upstream", text)];
    lines.extend(link.error.clone().map(|error| ("", error)));
    if let Some(held) = link.held_back_bytes.map(size) {
        let text = format!("{held} of WAL waits for synchronized_standby_slots");
        lines.push(("Held back", text));
    }
    for slot in link.logical_slots.iter().flatten() {
        let state = if slot.active { "active" } else { "inactive" };
        let (name, database, held) = (&slot.name, &slot.database, size(slot.retained_bytes));
        let text = format!(
            "the upstream has its own logical slot {name} ({state}, database {database}), \
             which holds {held} of its WAL"
        );
        lines.push(("WARNING", text));
    }
    lines
}

fn senders(senders: &[SenderStatus]) -> String {
    if senders.is_empty() {
        return "No senders.\n".into();
    }
    let header = [
        "SENDER", "PID", "KIND", "SLOT", "STATE", "SYNC", "POSITION", "LAG", "DELAY", "SENT",
    ];
    let row = |sender: &SenderStatus| {
        // Shows the first position that the consumer reports, since an archiver flushes only whole
        // segments.
        let stage = sender.stages().into_iter().flatten().next();
        [
            Some(sender.application_name.clone()).filter(|name| !name.is_empty()),
            Some(sender.pid.to_string()),
            Some(sender.kind.clone()),
            sender.slot.clone(),
            Some(sender.state.clone()),
            Some(sender.sync_state.clone()),
            stage.map(|stage| stage.lsn.to_string()),
            stage.map(|stage| size(stage.lag_bytes)),
            stage.map(|stage| time(stage.lag_seconds)),
            Some(size(sender.sent_bytes)),
        ]
    };
    table(header, senders.iter().map(row))
}

pub fn slots(slots: &[SlotStatus]) -> String {
    if slots.is_empty() {
        return "No slots.\n".into();
    }
    let header = [
        "SLOT", "KIND", "DATABASE", "PLUGIN", "STATE", "POSITION", "LAG", "RETAINED",
    ];
    let row = |slot: &SlotStatus| {
        let temporary = if slot.temporary { ", temporary" } else { "" };
        [
            Some(slot.name.clone()),
            Some(format!("{}{temporary}", slot.kind)),
            slot.database.clone(),
            slot.plugin.clone(),
            Some(slot.state.as_str().to_owned()),
            slot.lsn.map(|lsn| lsn.to_string()),
            slot.lag_bytes.map(size),
            Some(size(slot.retained_bytes)),
        ]
    };
    let note = |slot: &SlotStatus| {
        let (state, reason) = (slot.state.as_str(), printable(slot.reason.as_ref()?));
        Some(format!("{} is {state}: {reason}\n", slot.name))
    };
    let skips = |slot: &SlotStatus| {
        let (name, tables) = (&slot.name, printable(&slot.skipped_tables.join(", ")));
        (!tables.is_empty()).then(|| format!("{name} skips {tables}\n"))
    };
    let mirror = |slot: &SlotStatus| {
        let mirrored = slot.mirrored.as_ref()?;
        let notes = [
            ("is in use on the twin at", &mirrored.active_on),
            ("is not ready on this relay:", &mirrored.not_ready),
            ("has no twin to take it over:", &mirrored.twin_not_ready),
        ];
        let line = |(what, text): (&str, &Option<String>)| {
            Some(format!(
                "{} {what} {}\n",
                slot.name,
                printable(text.as_ref()?)
            ))
        };
        Some(notes.into_iter().filter_map(line).collect())
    };
    let notes = (slots.iter()).flat_map(|slot| [note(slot), skips(slot), mirror(slot)]);
    table(header, slots.iter().map(row)) + &notes.flatten().collect::<String>()
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
) -> String {
    let cells =
        |row: [Option<String>; N]| row.map(|cell| printable(cell.as_deref().unwrap_or("-")));
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows.map(cells));
    let widths: [usize; N] = std::array::from_fn(|column| {
        let width = |line: &[String; N]| line[column].chars().count();
        lines.iter().map(width).max().unwrap_or(0)
    });
    let pad = |line: &[String; N]| {
        let cells = line.iter().zip(widths);
        let text: String = cells
            .map(|(cell, width)| format!("{cell:<width$}  "))
            .collect();
        format!("{}\n", text.trim_end())
    };
    lines.iter().map(pad).collect()
}

/// In PostgreSQL's units, which are powers of 1,024.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let (value, unit) = (
        bytes as f64 / 1024f64.powi(power as i32),
        ["B", "kB", "MB", "GB", "TB"][power as usize],
    );
    let decimals = usize::from(power > 0 && value < 100.0);
    format!("{value:.decimals$} {unit}")
}

fn time(seconds: f64) -> String {
    match seconds {
        ..0.01 => format!("{:.1} ms", seconds * 1000.0),
        0.01..1.0 => format!("{:.0} ms", seconds * 1000.0),
        1.0..120.0 => format!("{seconds:.1} s"),
        120.0..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        let sizes = [0, 1023, 1536, 300 << 20, 2048 << 40].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.5 kB", "300 MB", "2048 TB"]);
        let times = [0.0004, 0.25, 61.0, 600.0, 9000.0].map(time);
        assert_eq!(times, ["0.4 ms", "250 ms", "61.0 s", "10 min", "2.5 h"]);
    }

    #[test]
    fn a_table_aligns_and_cannot_drive_the_terminal() {
        let rows = [[Some("é\x1b".into()), None], [None, Some("x".into())]];
        let expected = "A        B\né\\u{1b}  -\n-        x\n";
        assert_eq!(table(["A", "B"], rows.into_iter()), expected);
    }
}
