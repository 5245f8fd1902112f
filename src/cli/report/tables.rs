//! The tables of senders and slots, and what is said of single slots.

use super::layout::Width;
use super::{size, time};
use crate::node::{SenderStatus, SlotStatus};

pub fn senders(senders: &[SenderStatus], width: Width) -> String {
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
    let extra = ["KIND", "POSITION", "SENT"];
    width.table(header, &extra, senders.iter().map(row))
}

pub fn slots(slots: &[SlotStatus], width: Width) -> String {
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
    width.table(header, &["PLUGIN", "POSITION"], slots.iter().map(row))
}

/// Why a slot is invalidated, stopped or waiting.
pub fn trouble(slot: &SlotStatus) -> Option<String> {
    let (state, reason) = (slot.state.as_str(), slot.reason.as_ref()?);
    Some(format!("{} is {state}: {reason}", slot.name))
}

pub fn lack_of_twin(slot: &SlotStatus) -> Option<String> {
    let why = slot.mirrored.as_ref()?.twin_not_ready.as_ref()?;
    Some(format!("{} has no twin to take it over: {why}", slot.name))
}

/// What is worth knowing of a slot, and needs nobody to act.
pub fn remarks(slot: &SlotStatus) -> impl Iterator<Item = String> {
    let skipped = Some(slot.skipped_tables.join(", ")).filter(|tables| !tables.is_empty());
    let not_ready = (slot.mirrored.as_ref()).and_then(|mirrored| mirrored.not_ready.clone());
    let remarks = [
        ("skips", skipped),
        ("is in use on the twin at", slot.active_on().map(Into::into)),
        ("is not ready on this relay:", not_ready),
    ];
    (remarks.into_iter()).filter_map(|(what, text)| Some(format!("{} {what} {}", slot.name, text?)))
}
