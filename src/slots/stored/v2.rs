//! Version 2 of the slots' file: adds a slot's identity, its skipped tables and its last rewind.

use serde::{Deserialize, Serialize};
use walrelay_values::Name;
use walrelay_values::relation::{Actions, Listing, Publication};
use walrelay_wire::{FullXid, Lsn, Oid};

use crate::slots::{
    Invalidation, InvalidationReason, LogicalSlot, PhysicalSlot, Rewound, SkippedTable, SlotId,
    SlotKind, SlotState,
};

#[derive(Serialize, Deserialize)]
pub(super) struct SlotsV2(Vec<SlotV2>);

#[derive(Serialize, Deserialize)]
pub(super) struct SlotV2 {
    name: String,
    id: u64,
    generation: u64,
    lacks_data: bool,
    kind: KindV2,
    invalidated: Option<InvalidationV2>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KindV2 {
    Physical(PhysicalV2),
    Logical(LogicalV2),
}

#[derive(Serialize, Deserialize)]
struct PhysicalV2 {
    restart: Option<Lsn>,
    xmin: Option<FullXid>,
    catalog_xmin: Option<FullXid>,
}

#[derive(Serialize, Deserialize)]
struct LogicalV2 {
    database: Oid,
    database_name: String,
    plugin: String,
    confirmed: Option<Lsn>,
    two_phase: bool,
    two_phase_at: Option<Lsn>,
    failover: bool,
    given: Lsn,
    giving: bool,
    skipped: Vec<SkippedV2>,
    rewound: Option<RewoundV2>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made_alone_at: Option<Lsn>,
}

#[derive(Serialize, Deserialize)]
struct SkippedV2 {
    oid: Oid,
    schema: String,
    name: String,
}

#[derive(Serialize, Deserialize)]
struct RewoundV2 {
    at: Lsn,
    publications: Vec<PublicationV2>,
}

#[derive(Serialize, Deserialize)]
struct PublicationV2 {
    name: Name,
    insert: bool,
    update: bool,
    delete: bool,
    truncate: bool,
    all_tables: bool,
    via_root: bool,
    generated: bool,
    schemas: Vec<Name>,
    tables: Vec<ListingV2>,
}

/// A table with its column list and its row filter.
#[derive(Serialize, Deserialize)]
struct ListingV2(Oid, Option<Vec<i16>>, Option<Name>);

#[derive(Serialize, Deserialize)]
struct InvalidationV2 {
    reason: ReasonV2,
    detail: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ReasonV2 {
    WalRemoved,
    IdleTimeout,
    TimelineForked,
}

impl From<SlotsV2> for Vec<SlotState> {
    fn from(stored: SlotsV2) -> Vec<SlotState> {
        stored.0.into_iter().map(SlotState::from).collect()
    }
}

impl From<&Vec<SlotState>> for SlotsV2 {
    fn from(live: &Vec<SlotState>) -> SlotsV2 {
        SlotsV2(live.iter().map(SlotV2::from).collect())
    }
}

impl From<SlotV2> for SlotState {
    fn from(stored: SlotV2) -> SlotState {
        let kind = match stored.kind {
            KindV2::Physical(slot) => SlotKind::Physical(PhysicalSlot {
                restart: slot.restart,
                xmin: slot.xmin,
                catalog_xmin: slot.catalog_xmin,
            }),
            KindV2::Logical(slot) => SlotKind::Logical(LogicalSlot {
                database: slot.database,
                database_name: slot.database_name,
                plugin: slot.plugin,
                confirmed: slot.confirmed,
                two_phase: slot.two_phase,
                two_phase_at: slot.two_phase_at,
                failover: slot.failover,
                sent_upto: slot.given,
                streaming: slot.giving,
                made_alone_at: slot.made_alone_at,
                skipped: slot
                    .skipped
                    .into_iter()
                    .map(|SkippedV2 { oid, schema, name }| SkippedTable { oid, schema, name })
                    .collect(),
                rewound: slot.rewound.map(|stored| Rewound {
                    at: stored.at,
                    publications: stored.publications.into_iter().map(Into::into).collect(),
                }),
            }),
        };
        let invalidated = stored.invalidated.map(|stored| Invalidation {
            reason: match stored.reason {
                ReasonV2::WalRemoved => InvalidationReason::WalRemoved,
                ReasonV2::IdleTimeout => InvalidationReason::IdleTimeout,
                ReasonV2::TimelineForked => InvalidationReason::TimelineForked,
            },
            detail: stored.detail,
        });
        SlotState {
            id: SlotId(stored.id),
            lacks_data: stored.lacks_data,
            generation: stored.generation,
            invalidated,
            ..SlotState::new(&stored.name, false, kind)
        }
    }
}

impl From<&SlotState> for SlotV2 {
    fn from(live: &SlotState) -> SlotV2 {
        let kind = match &live.kind {
            SlotKind::Physical(live) => KindV2::Physical(PhysicalV2 {
                restart: live.restart,
                xmin: live.xmin,
                catalog_xmin: live.catalog_xmin,
            }),
            SlotKind::Logical(live) => KindV2::Logical(LogicalV2 {
                database: live.database,
                database_name: live.database_name.clone(),
                plugin: live.plugin.clone(),
                confirmed: live.confirmed,
                two_phase: live.two_phase,
                two_phase_at: live.two_phase_at,
                failover: live.failover,
                given: live.sent_upto,
                giving: live.streaming,
                made_alone_at: live.made_alone_at,
                skipped: live
                    .skipped
                    .iter()
                    .cloned()
                    .map(|SkippedTable { oid, schema, name }| SkippedV2 { oid, schema, name })
                    .collect(),
                rewound: live.rewound.as_ref().map(|live| RewoundV2 {
                    at: live.at,
                    publications: live.publications.iter().map(Into::into).collect(),
                }),
            }),
        };
        let invalidated = live.invalidated.as_ref().map(|live| InvalidationV2 {
            reason: match live.reason {
                InvalidationReason::WalRemoved => ReasonV2::WalRemoved,
                InvalidationReason::IdleTimeout => ReasonV2::IdleTimeout,
                InvalidationReason::TimelineForked => ReasonV2::TimelineForked,
            },
            detail: live.detail.clone(),
        });
        SlotV2 {
            name: live.name.clone(),
            id: live.id.0,
            lacks_data: live.lacks_data,
            generation: live.generation,
            kind,
            invalidated,
        }
    }
}

impl From<PublicationV2> for Publication {
    fn from(stored: PublicationV2) -> Publication {
        let listing = |ListingV2(oid, columns, filter)| (oid, Listing { columns, filter });
        Publication {
            name: stored.name,
            actions: Actions {
                insert: stored.insert,
                update: stored.update,
                delete: stored.delete,
                truncate: stored.truncate,
            },
            all_tables: stored.all_tables,
            via_root: stored.via_root,
            generated: stored.generated,
            schemas: stored.schemas,
            tables: stored.tables.into_iter().map(listing).collect(),
        }
    }
}

impl From<&Publication> for PublicationV2 {
    fn from(live: &Publication) -> PublicationV2 {
        let listing = |(oid, terms): (&Oid, &Listing)| {
            ListingV2(*oid, terms.columns.clone(), terms.filter.clone())
        };
        PublicationV2 {
            name: live.name.clone(),
            insert: live.actions.insert,
            update: live.actions.update,
            delete: live.actions.delete,
            truncate: live.actions.truncate,
            all_tables: live.all_tables,
            via_root: live.via_root,
            generated: live.generated,
            schemas: live.schemas.clone(),
            tables: live.tables.iter().map(listing).collect(),
        }
    }
}
