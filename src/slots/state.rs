//! What is stored of a slot.

use std::sync::Arc;

use walrelay_values::relation::Publication;
use walrelay_wire::{FullXid, Lsn, MAX_NAME_BYTES, Oid, PgError, PgResult, SqlState, TimelineId};

use crate::auth::Identity;

/// Tells a slot from others that have had its name, on this relay and on its twins. A position
/// would not: a slot can be dropped and made again while no WAL is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub u64);

impl SlotId {
    /// 62 random bits, in a number that always has 19 digits.
    pub fn random() -> SlotId {
        let bits = getrandom::u64().expect("the operating system has random numbers");
        SlotId(bits >> 2 | 1 << 62)
    }

    /// A slot gets its identifier when it is first listed.
    pub fn is_set(self) -> bool {
        self != SlotId::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotState {
    pub name: String,
    pub id: SlotId,
    /// Raised by each rewind or alteration. Of two states of one slot, that with the higher
    /// generation is the later, whatever their positions.
    pub generation: u64,
    pub temporary: bool,
    pub kind: SlotKind,
    pub invalidated: Option<Invalidation>,
    /// The position came from a twin, and this relay may not have the data from there on.
    pub lacks_data: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotKind {
    Physical(PhysicalSlot),
    Logical(LogicalSlot),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PhysicalSlot {
    /// `None` until WAL is reserved or acknowledged.
    pub restart: Option<Lsn>,
    /// The standby's last hot standby feedback, which stays in force while it is away.
    pub xmin: Option<FullXid>,
    pub catalog_xmin: Option<FullXid>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogicalSlot {
    pub database: Oid,
    pub database_name: String,
    pub plugin: String,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    pub two_phase: bool,
    pub two_phase_at: Option<Lsn>,
    pub failover: bool,
    /// No consumer of this slot was sent a later position, by data or by keepalive.
    pub sent_upto: Lsn,
    /// A consumer is reading the slot, so the stored `sent_upto` may be behind.
    pub streaming: bool,
    /// The tables whose changes are left out, in the order of their OIDs.
    pub skipped: Vec<SkippedTable>,
    /// Set by a rewind or a creation in the past, until the slot has caught up with that moment.
    pub rewound: Option<Rewound>,
    /// Where it began, if no twin could be asked for a slot of its name and none has mirrored it
    /// since.
    pub made_alone_at: Option<Lsn>,
}

/// A table that an operator has told a slot to leave out, together with its partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SkippedTable {
    /// This alone decides, so the table stays skipped under another name.
    pub oid: Oid,
    /// What the operator called it.
    pub schema: String,
    pub name: String,
}

/// What lets a slot read changes through publications that are younger than they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewound {
    /// How far the database was decoded when the slot went back.
    pub at: Lsn,
    /// The database's publications as they stood there.
    pub publications: Arc<[Publication]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalidation {
    pub reason: InvalidationReason,
    /// Whole sentences, for the consumer's error.
    pub detail: String,
}

impl Invalidation {
    /// For a slot that was `sent` a position of `timeline`, which a failover has left at `at`.
    pub fn forked(sent: Lsn, timeline: TimelineId, at: Lsn) -> Invalidation {
        Invalidation {
            reason: InvalidationReason::TimelineForked,
            detail: format!(
                "Its consumer was given position {sent}, but a failover left timeline {timeline} \
                 at {at}. It may hold changes that the new primary never had, and would miss that \
                 primary's first."
            ),
        }
    }
}

/// Of two that twins give for one slot, the greater stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InvalidationReason {
    IdleTimeout,
    /// A cap on retained WAL or change log was passed.
    WalRemoved,
    /// The consumer may have data that a failover lost.
    TimelineForked,
}

impl InvalidationReason {
    /// The `invalidation_reason` of `pg_replication_slots`.
    pub fn as_str(self) -> &'static str {
        match self {
            InvalidationReason::WalRemoved => "wal_removed",
            InvalidationReason::IdleTimeout => "idle_timeout",
            InvalidationReason::TimelineForked => "timeline_forked",
        }
    }
}

impl SlotState {
    pub fn new(name: &str, temporary: bool, kind: SlotKind) -> SlotState {
        SlotState {
            name: name.to_owned(),
            id: SlotId::default(),
            generation: 0,
            temporary,
            kind,
            invalidated: None,
            lacks_data: false,
        }
    }

    pub fn physical(&self) -> Option<&PhysicalSlot> {
        match &self.kind {
            SlotKind::Physical(slot) => Some(slot),
            SlotKind::Logical(_) => None,
        }
    }

    pub fn physical_mut(&mut self) -> Option<&mut PhysicalSlot> {
        match &mut self.kind {
            SlotKind::Physical(slot) => Some(slot),
            SlotKind::Logical(_) => None,
        }
    }

    pub fn logical(&self) -> Option<&LogicalSlot> {
        match &self.kind {
            SlotKind::Physical(_) => None,
            SlotKind::Logical(slot) => Some(slot),
        }
    }

    pub fn logical_mut(&mut self) -> Option<&mut LogicalSlot> {
        match &mut self.kind {
            SlotKind::Physical(_) => None,
            SlotKind::Logical(slot) => Some(slot),
        }
    }

    /// Moves a logical slot back to `position`. One that is being created gets that later.
    pub fn go_back(&mut self, position: Lsn, rewound: Option<Rewound>) {
        let SlotKind::Logical(slot) = &mut self.kind else {
            return;
        };
        slot.rewound = rewound;
        if let Some(confirmed) = &mut slot.confirmed {
            slot.sent_upto = slot.sent_upto.max(std::mem::replace(confirmed, position));
            // The prepares from here on are sent as such, so their commits must not repeat them.
            slot.two_phase_at = slot.two_phase_at.map(|at| at.min(position));
            self.generation += 1;
        }
    }

    /// Fails unless `identity` may alter, advance or drop this slot.
    pub fn authorize(&self, identity: &Identity) -> PgResult<()> {
        match &self.kind {
            _ if identity.rights.admin => Ok(()),
            SlotKind::Physical(_) => identity.require_physical("use a physical replication slot"),
            SlotKind::Logical(slot) => identity.require_database(&slot.database_name),
        }
    }

    /// From where on the slot needs data. An invalidated one needs none.
    pub fn position(&self) -> Option<Lsn> {
        self.last_position().filter(|_| self.invalidated.is_none())
    }

    /// Where the slot is, or was when it was invalidated.
    pub fn last_position(&self) -> Option<Lsn> {
        match &self.kind {
            SlotKind::Physical(slot) => slot.restart,
            SlotKind::Logical(slot) => slot.confirmed,
        }
    }

    /// Whether both are states of one slot.
    pub fn is_same_slot(&self, other: &SlotState) -> bool {
        let database = |state: &SlotState| state.logical().map(|slot| slot.database);
        self.id == other.id && database(self) == database(other)
    }

    /// Makes a change that a consumer asks for. A standby can move its slot back, or withdraw its
    /// feedback. That raises the generation, or a twin's older state would count as the later.
    pub(super) fn follow_consumer<T>(&mut self, change: impl FnOnce(&mut SlotState) -> T) -> T {
        let needs = |state: &SlotState| {
            state
                .physical()
                .map(|s| (s.restart, s.xmin, s.catalog_xmin))
        };
        let (before, result) = (needs(self), change(self));
        if needs(self) < before {
            self.generation = self.generation.saturating_add(1);
        }
        result
    }
}

pub fn check_name(name: &str) -> PgResult<()> {
    let invalid = |code, fault| {
        Err(PgError::new(
            code,
            format!("replication slot name \"{name}\" {fault}"),
        ))
    };
    if name.is_empty() {
        invalid(SqlState::INVALID_NAME, "is too short")
    } else if name.len() > MAX_NAME_BYTES {
        invalid(SqlState::NAME_TOO_LONG, "is too long")
    } else if !name
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    {
        invalid(SqlState::INVALID_NAME, "contains invalid character").map_err(|error: PgError| {
            error.with_hint("Replication slot names may only contain lower case letters, numbers, and the underscore character.")
        })
    } else {
        Ok(())
    }
}
