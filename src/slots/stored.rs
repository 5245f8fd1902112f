//! The stored form of the slots. A released version is frozen.

mod v1;
mod v2;

use serde::{Deserialize, Serialize};
use walrelay_wire::Timestamp;

use super::{SlotId, SlotState, Tombstones};
use crate::storage::disk::{Format, from_json, to_json};
use v1::SlotsV1;
use v2::SlotsV2;

pub(super) const SLOTS: Format<Vec<SlotState>> = Format {
    kind: "slots",
    read: &[from_json::<SlotsV1, _>, from_json::<SlotsV2, _>],
    write: to_json::<SlotsV2, _>,
};

pub(super) const DROPPED: Format<Tombstones> = Format {
    kind: "dropped",
    read: &[from_json::<DroppedV1, _>],
    write: to_json::<DroppedV1, _>,
};

/// Each dropped slot's identifier, with the time of its drop.
#[derive(Serialize, Deserialize)]
struct DroppedV1(Vec<(u64, i64)>);

impl From<DroppedV1> for Tombstones {
    fn from(stored: DroppedV1) -> Tombstones {
        let mut live = Tombstones::default();
        live.extend((stored.0.into_iter()).map(|(id, at)| (SlotId(id), Timestamp(at))));
        live
    }
}

impl From<&Tombstones> for DroppedV1 {
    fn from(live: &Tombstones) -> DroppedV1 {
        DroppedV1(live.iter().map(|(id, at)| (id.0, at.0)).collect())
    }
}

/// For `#[serde(with)]`: one slot in the form that version 2 of the file gives it.
pub mod as_version_2 {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::SlotState;
    use super::v2::SlotV2;

    pub fn serialize<S: Serializer>(slot: &SlotState, to: S) -> Result<S::Ok, S::Error> {
        SlotV2::from(slot).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SlotState, D::Error> {
        SlotV2::deserialize(from).map(SlotState::from)
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wire::{FullXid, Lsn, Oid};

    use super::*;
    use crate::slots::{Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, SlotKind};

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

    #[test]
    fn dropped_version_1() {
        let dropped = DROPPED.pinned_json(1, "[[7,851990400000000],[9,2]]");
        assert!(dropped.contains(SlotId(9)) && !dropped.contains(SlotId(2)));
    }

    #[test]
    fn slots_version_2() {
        let json = concat!(
            r#"[{"name":"s","id":80,"generation":3,"lacks_data":true,"kind":{"logical":{"database":5,"database_name":"shop","plugin":"pgoutput","confirmed":40,"two_phase":false,"two_phase_at":null,"failover":false,"given":96,"giving":false,"#,
            r#""skipped":[{"oid":16400,"schema":"public","name":"Odd one"}],"#,
            r#""rewound":{"at":96,"publications":[{"name":"p","insert":true,"update":false,"delete":true,"truncate":false,"all_tables":false,"via_root":true,"generated":false,"schemas":["app"],"tables":[[16390,[1,3],"{CONST}"]]}]}}},"invalidated":null}]"#,
        );
        let state = SLOTS.pinned_json(2, json).remove(0);
        assert_eq!((state.id, state.generation), (SlotId(80), 3));
        assert!(state.lacks_data);
        let slot = state.logical().unwrap();
        assert_eq!(slot.skipped[0].name, "Odd one");
        let publication = &slot.rewound.as_ref().unwrap().publications[0];
        assert_eq!(publication.tables[&Oid(16390)].columns, Some(vec![1, 3]));
    }
}
