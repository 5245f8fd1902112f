//! Version 1 of the slots' file, which is only read.

use serde::Deserialize;
use walrelay_wire::{FullXid, Lsn, Oid};

use crate::slots::{
    Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, SlotKind, SlotState,
};

#[derive(Deserialize)]
pub(super) struct SlotsV1(Vec<SlotV1>);

#[derive(Deserialize)]
struct SlotV1 {
    name: String,
    kind: KindV1,
    invalidated: Option<InvalidationV1>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum KindV1 {
    Physical(PhysicalV1),
    Logical(LogicalV1),
}

#[derive(Deserialize)]
struct PhysicalV1 {
    restart: Option<Lsn>,
    xmin: Option<FullXid>,
    catalog_xmin: Option<FullXid>,
}

#[derive(Deserialize)]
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

#[derive(Deserialize)]
struct InvalidationV1 {
    reason: ReasonV1,
    detail: String,
}

#[derive(Deserialize)]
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
                ..LogicalSlot::default()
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
