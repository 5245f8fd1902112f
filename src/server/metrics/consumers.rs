//! The metrics of senders and slots.

use metrics_exporter_prometheus::LabelSet;

use super::page::{Page, labels};
use crate::node::{SlotCondition, SlotStatus, Status};
use crate::stats::{ReadSource, Reads, SenderIo, SenderKind, Stats};

type Described = (&'static str, &'static str);

/// Each sender's own IO. The order is that of [`io`].
#[rustfmt::skip]
const EACH: [Described; 6] = [
    ("walrelay_sender_sent_bytes_total", "Bytes sent to the consumer."),
    ("walrelay_sender_sent_messages_total", "Messages sent to the consumer."),
    ("walrelay_sender_wakeups_total", "Times that new data woke the sender."),
    ("walrelay_sender_reads_total", "The sender's reads of WAL or change log."),
    ("walrelay_sender_read_bytes_total", "Bytes that those reads returned."),
    ("walrelay_sender_read_seconds_total", "Time that those reads took."),
];

#[rustfmt::skip]
const TOTALS: [Described; 6] = [
    ("walrelay_all_senders_sent_bytes_total", "Bytes sent by all senders, past and present."),
    ("walrelay_all_senders_sent_messages_total", "Messages sent by them."),
    ("walrelay_all_senders_wakeups_total", "Times that new data woke one of them."),
    ("walrelay_all_senders_reads_total", "Their reads of WAL or change log."),
    ("walrelay_all_senders_read_bytes_total", "Bytes that their reads returned."),
    ("walrelay_all_senders_read_seconds_total", "Time that their reads took."),
];

const STAGES: [&str; 3] = ["write", "flush", "apply"];

fn io(page: &mut Page, described: [Described; 6], senders: &[(LabelSet, SenderIo)]) {
    let sent: [fn(&SenderIo) -> u64; 3] =
        [|io| io.sent_bytes, |io| io.sent_messages, |io| io.wakeups];
    for (&(name, help), value) in described[..3].iter().zip(sent) {
        page.metric(name, help).each(senders, |io| Some(value(io)));
    }
    let read: [fn(Reads) -> f64; 3] = [
        |r| r.count as f64,
        |r| r.bytes as f64,
        |r| r.time.as_secs_f64(),
    ];
    for (&(name, help), value) in described[3..].iter().zip(read) {
        let mut family = page.metric(name, help);
        for (labels, io) in senders {
            for source in ReadSource::ALL {
                let by = ("source", source.as_str());
                family.series_by(labels, by, value(io.reads_from(source)));
            }
        }
    }
}

pub fn senders(page: &mut Page, stats: &Stats, status: &Status) {
    let totals = SenderKind::ALL.map(|kind| {
        (
            labels(&[("kind", kind.as_str())]),
            stats.sender_totals(kind),
        )
    });
    io(page, TOTALS, &totals);

    let senders = labelled(&status.senders, |sender| {
        labels(&[
            ("pid", &sender.pid.to_string()),
            ("application_name", &sender.application_name),
            ("kind", &sender.kind),
            ("slot", sender.slot.as_deref().unwrap_or_default()),
        ])
    });
    let each = senders
        .iter()
        .map(|(labels, sender)| (labels.clone(), sender.io));
    io(page, EACH, &each.collect::<Vec<_>>());

    let help = "WAL between the end of the log and what the consumer was sent or has reported.";
    let mut lag = page.metric("walrelay_sender_lag_bytes", help);
    for (labels, sender) in &senders {
        if let Some(sent) = sender.sent_lsn {
            lag.series_by(
                labels,
                ("stage", "sent"),
                status.flushed_lsn.0.since(sent.0),
            );
        }
        for (name, stage) in STAGES.into_iter().zip(sender.stages()) {
            if let Some(stage) = stage {
                lag.series_by(labels, ("stage", name), stage.lag_bytes);
            }
        }
    }
    let help =
        "Time from sending to the consumer's report. It grows while the consumer is stalled.";
    let mut lag = page.metric("walrelay_sender_lag_seconds", help);
    for (labels, sender) in &senders {
        for (name, stage) in STAGES.into_iter().zip(sender.stages()) {
            if let Some(stage) = stage {
                lag.series_by(labels, ("stage", name), stage.lag_seconds);
            }
        }
    }
}

#[rustfmt::skip]
pub fn slots(page: &mut Page, status: &Status) {
    let mut counts = page.metric("walrelay_slots", "Slots in each state.");
    for state in SlotCondition::ALL {
        let count = status.slots.iter().filter(|slot| slot.state == state).count();
        counts.series(&labels(&[("state", state.as_str())]), count);
    }
    let slots = labelled(&status.slots, |slot| {
        let database = slot.database.as_deref().unwrap_or_default();
        labels(&[("slot", &slot.name), ("kind", &slot.kind), ("database", database)])
    });
    page.metric("walrelay_slot_active", "1 while a connection holds the slot, here or on a twin.")
        .each(&slots, |slot| Some(u8::from(slot.active_pid.is_some() || slot.active_on().is_some())));
    page.metric("walrelay_slot_ready", "1 while this relay has the data to serve a mirrored slot.")
        .each(&slots, |slot| Some(u8::from(slot.mirrored.as_ref()?.not_ready.is_none())));
    page.metric("walrelay_slot_twin_ready", "1 while a twin could take the slot over.")
        .each(&slots, |slot| Some(u8::from(slot.mirrored.as_ref()?.twin_ready)));
    page.metric("walrelay_slot_invalidated", "1 once the slot has lost data that it needs.")
        .each(&slots, |slot| Some(u8::from(slot.state == SlotCondition::Invalidated)));
    page.metric("walrelay_slot_stopped", "1 while the slot stands at a change that cannot be decoded.")
        .each(&slots, |slot| Some(u8::from(slot.state == SlotCondition::Stopped)));
    page.metric("walrelay_slot_waiting", "1 while the slot waits for the upstream to evaluate a row filter.")
        .each(&slots, |slot| Some(u8::from(slot.state == SlotCondition::Waiting)));
    page.metric("walrelay_slot_position_bytes", "The slot's LSN.")
        .each(&slots, |slot| slot.lsn.map(|position| position.0.0));
    page.metric("walrelay_slot_lag_bytes", "WAL between the end of the log and that LSN.")
        .each(&slots, |slot| slot.lag_bytes);
    page.metric("walrelay_slot_retained_bytes", "WAL that a physical slot holds, or change log that a logical one does.")
        .each(&slots, |slot| Some(slot.retained_bytes));
    page.metric("walrelay_slot_safe_bytes", "How much more it may hold before it is invalidated, if there is a cap.")
        .each(&slots, |slot| slot.safe_bytes);
    let skips = |slot: &SlotStatus| slot.skipped_changes > 0 || !slot.skipped_tables.is_empty();
    page.metric("walrelay_slot_skipped_changes_total", "Changes that the slot has left out because it skips their tables.")
        .each(&slots, |slot| skips(slot).then_some(slot.skipped_changes));

    let logs = labelled(&status.changelogs, |log| labels(&[("database", &log.database)]));
    page.metric("walrelay_history_bytes", "Change log that no slot needs, and that slots can go back to.")
        .each(&logs, |log| Some(log.history_bytes));
    page.metric("walrelay_history_position_bytes", "The earliest LSN to which a slot can go back.")
        .each(&logs, |log| log.history_lsn.map(|position| position.0.0));
    page.metric("walrelay_history_seconds", "How far back in time a slot can go.")
        .each(&logs, |log| log.history_seconds);
}

pub fn obstacles(page: &mut Page, counts: Vec<(String, usize)>) {
    let help =
        "Columns, tables and row filters that would stop a slot which is sent them, up to 1000.";
    let mut obstacles = page.metric("walrelay_schema_obstacles", help);
    for (database, count) in counts {
        obstacles.series(&labels(&[("database", &database)]), count);
    }
}

fn labelled<T>(items: &[T], labels: impl Fn(&T) -> LabelSet) -> Vec<(LabelSet, &T)> {
    items.iter().map(|item| (labels(item), item)).collect()
}
