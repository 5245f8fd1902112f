//! The stored form of the slots. A released version is frozen.

use serde::{Deserialize, Serialize};
use walrelay_wire::{FullXid, Lsn, Oid};

use super::{Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, SlotKind, SlotState};
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const SLOTS: Format<Vec<SlotState>> = Format {
    kind: "slots",
    read: &[from_json::<SlotsV1, _>],
    write: to_json::<SlotsV1, _>,
};

#[derive(Serialize, Deserialize)]
struct SlotsV1(Vec<SlotV1>);

#[derive(Serialize, Deserialize)]
struct SlotV1 {
    name: String,
    kind: KindV1,
    invalidated: Option<InvalidationV1>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KindV1 {
    Physical(PhysicalV1),
    Logical(LogicalV1),
}

#[derive(Serialize, Deserialize)]
struct PhysicalV1 {
    restart: Option<Lsn>,
    xmin: Option<FullXid>,
    catalog_xmin: Option<FullXid>,
}

#[derive(Serialize, Deserialize)]
struct LogicalV1 {
    database: Oid,
    database_name: String,
    plugin: String,
    confirmed: Option<Lsn>,
    two_phase: bool,
    two_phase_at: Option<Lsn>,
    failover: bool,
    given: Lsn,
    giving: bool,
}

#[derive(Serialize, Deserialize)]
struct InvalidationV1 {
    reason: ReasonV1,
    detail: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ReasonV1 {
    WalRemoved,
    IdleTimeout,
    TimelineForked,
}

impl From<SlotsV1> for Vec<SlotState> {
    fn from(stored: SlotsV1) -> Vec<SlotState> {
        stored.0.into_iter().map(SlotState::from).collect()
    }
}

impl From<&Vec<SlotState>> for SlotsV1 {
    fn from(live: &Vec<SlotState>) -> SlotsV1 {
        SlotsV1(live.iter().map(SlotV1::from).collect())
    }
}

impl From<SlotV1> for SlotState {
    fn from(stored: SlotV1) -> SlotState {
        let kind = match stored.kind {
            KindV1::Physical(slot) => SlotKind::Physical(PhysicalSlot {
                restart: slot.restart,
                xmin: slot.xmin,
                catalog_xmin: slot.catalog_xmin,
            }),
            KindV1::Logical(slot) => SlotKind::Logical(LogicalSlot {
                database: slot.database,
                database_name: slot.database_name,
                plugin: slot.plugin,
                confirmed: slot.confirmed,
                two_phase: slot.two_phase,
                two_phase_at: slot.two_phase_at,
                failover: slot.failover,
                sent_upto: slot.given,
                streaming: slot.giving,
            }),
        };
        let invalidated = stored.invalidated.map(|stored| Invalidation {
            reason: match stored.reason {
                ReasonV1::WalRemoved => InvalidationReason::WalRemoved,
                ReasonV1::IdleTimeout => InvalidationReason::IdleTimeout,
                ReasonV1::TimelineForked => InvalidationReason::TimelineForked,
            },
            detail: stored.detail,
        });
        SlotState {
            invalidated,
            ..SlotState::new(&stored.name, false, kind)
        }
    }
}

impl From<&SlotState> for SlotV1 {
    fn from(live: &SlotState) -> SlotV1 {
        let kind = match &live.kind {
            SlotKind::Physical(live) => KindV1::Physical(PhysicalV1 {
                restart: live.restart,
                xmin: live.xmin,
                catalog_xmin: live.catalog_xmin,
            }),
            SlotKind::Logical(live) => KindV1::Logical(LogicalV1 {
                database: live.database,
                database_name: live.database_name.clone(),
                plugin: live.plugin.clone(),
                confirmed: live.confirmed,
                two_phase: live.two_phase,
                two_phase_at: live.two_phase_at,
                failover: live.failover,
                given: live.sent_upto,
                giving: live.streaming,
            }),
        };
        let invalidated = live.invalidated.as_ref().map(|live| InvalidationV1 {
            reason: match live.reason {
                InvalidationReason::WalRemoved => ReasonV1::WalRemoved,
                InvalidationReason::IdleTimeout => ReasonV1::IdleTimeout,
                InvalidationReason::TimelineForked => ReasonV1::TimelineForked,
            },
            detail: live.detail.clone(),
        });
        SlotV1 {
            name: live.name.clone(),
            kind,
            invalidated,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_version_1() {
        let slots = SLOTS.pinned(
            "walrelay slots 1 b197d659",
            concat!(
                r#"[{"name":"archive","kind":{"physical":{"restart":9437184,"xmin":null,"catalog_xmin":null}},"invalidated":null},"#,
                r#"{"name":"events","kind":{"logical":{"database":16384,"database_name":"shop","plugin":"test_decoding","confirmed":10486752,"two_phase":false,"two_phase_at":null,"failover":false,"given":10486752,"giving":true}},"invalidated":null},"#,
                r#"{"name":"prepared","kind":{"logical":{"database":16384,"database_name":"shop","plugin":"pgoutput","confirmed":10486752,"two_phase":true,"two_phase_at":10486752,"failover":false,"given":10486752,"giving":false}},"invalidated":null}]"#,
            ),
        );
        let at = Lsn(10486752);
        let archive = PhysicalSlot {
            restart: Some(Lsn(9437184)),
            ..PhysicalSlot::default()
        };
        let events = LogicalSlot {
            database: Oid(16384),
            database_name: "shop".into(),
            plugin: "test_decoding".into(),
            confirmed: Some(at),
            sent_upto: at,
            streaming: true,
            ..LogicalSlot::default()
        };
        let prepared = LogicalSlot {
            plugin: "pgoutput".into(),
            two_phase: true,
            two_phase_at: Some(at),
            streaming: false,
            ..events.clone()
        };
        let expected = [
            SlotState::new("archive", false, SlotKind::Physical(archive)),
            SlotState::new("events", false, SlotKind::Logical(events)),
            SlotState::new("prepared", false, SlotKind::Logical(prepared)),
        ];
        assert_eq!(slots, expected);
    }

    #[test]
    fn invalidations_and_feedback_in_version_1() {
        for (text, reason) in [
            ("wal_removed", InvalidationReason::WalRemoved),
            ("idle_timeout", InvalidationReason::IdleTimeout),
            ("timeline_forked", InvalidationReason::TimelineForked),
        ] {
            let json = r#"[{"name":"s","kind":{"physical":{"restart":null,"xmin":7,"catalog_xmin":6}},"invalidated":{"reason":"REASON","detail":"Why."}}]"#;
            let slot = SLOTS
                .pinned_json(1, &json.replace("REASON", text))
                .remove(0);
            let physical = slot.physical().unwrap();
            assert_eq!(physical.xmin, Some(FullXid(7)));
            assert_eq!(physical.catalog_xmin, Some(FullXid(6)));
            let detail = "Why.".into();
            assert_eq!(slot.invalidated, Some(Invalidation { reason, detail }));
        }
    }
}
