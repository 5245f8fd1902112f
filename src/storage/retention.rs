//! Decides how much WAL and change log may be removed, and which slots have passed a cap.
//!
//! [`plan`] holds every rule, and does no I/O. The log, the slots and the decoder each carry out
//! their part of its answer.
//!
//! | Data | Is kept |
//! |---|---|
//! | WAL that recovery would read, or that a slot, a backup, the decoder or the archive has pinned | Always |
//! | WAL that a sender has pinned | Up to `max_slot_wal_keep_size` |
//! | The newest `wal_keep_size` of WAL | Always |
//! | The newest `max_wal_size` of WAL | While the disk has room; see [`kept_on_full_disk`] |
//! | A database's change log | From the oldest position at which one of its slots can restart |
//! | Older changes | As [`history`] says |
//!
//! A cap never takes data from a valid slot. The slot is invalidated first, and its data goes in a
//! later plan, once the invalidation has been saved.

pub mod free_space;
pub mod history;

use foldhash::HashMap;
use walrelay_wal::SegmentSize;
use walrelay_wire::{Lsn, Oid};

use super::disk::Budget;
use crate::settings::Settings;

/// Who has pinned WAL, to keep it from being removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    Slot,
    /// Loses WAL beyond `max_slot_wal_keep_size`, after which its reads fail.
    Sender,
    Backup,
    Decoder,
    Archive,
}

impl Holder {
    pub const ALL: [Holder; 5] = [
        Holder::Slot,
        Holder::Sender,
        Holder::Backup,
        Holder::Decoder,
        Holder::Archive,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Holder::Slot => "slot",
            Holder::Sender => "sender",
            Holder::Backup => "backup",
            Holder::Decoder => "decoder",
            Holder::Archive => "archive",
        }
    }
}

/// Where the log and its readers stand.
#[derive(Clone, Copy, Debug)]
pub struct LogPositions<'a> {
    pub segment_size: SegmentSize,
    /// The first WAL that is still stored.
    pub oldest: Lsn,
    /// Where recovery would start to read after a crash.
    pub recovery_start: Lsn,
    pub flushed: Lsn,
    pub pins: &'a [(Holder, Lsn)],
    pub slots: &'a [SlotPosition],
}

#[derive(Clone, Copy, Debug)]
pub enum SlotPosition {
    Physical {
        restart: Lsn,
    },
    Logical {
        database: Oid,
        /// `None` while the slot is being created.
        confirmed: Option<Lsn>,
        /// The position that the slot would have after a crash.
        saved: Option<Lsn>,
        invalidated: bool,
        /// The size of the change log after `confirmed`.
        bytes: u64,
    },
}

#[derive(Debug)]
pub struct Plan {
    /// The segments before this one may be removed.
    pub wal_from: Lsn,
    /// Each database's changes before its position may be removed. A database that is not listed
    /// needs no change log.
    pub changes_from: HashMap<Oid, Lsn>,
    /// One for each of [`LogPositions::slots`], in the same order.
    pub slots: Vec<Retention>,
}

/// What one slot retains: bytes of WAL if it is physical, and of change log if it is logical.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub bytes: u64,
    /// `None` for a slot that has no position yet.
    pub status: Option<WalStatus>,
    /// How much more may be written before the slot is lost, if there is a cap.
    pub safe_bytes: Option<i64>,
    /// By how much the slot has passed its cap. If it has, it must be invalidated.
    pub excess: Option<u64>,
}

/// The `wal_status` of `pg_replication_slots`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalStatus {
    /// The slot retains no more than `max_wal_size` allows for.
    Reserved,
    /// The slot retains more than that.
    Extended,
    /// The slot is past its cap, and about to be invalidated.
    Unreserved,
    Lost,
}

impl WalStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            WalStatus::Reserved => "reserved",
            WalStatus::Extended => "extended",
            WalStatus::Unreserved => "unreserved",
            WalStatus::Lost => "lost",
        }
    }
}

impl Retention {
    fn new(bytes: u64, extended: bool, safe_bytes: Option<i64>, excess: Option<u64>) -> Retention {
        let status = match excess {
            Some(_) => WalStatus::Unreserved,
            None if extended => WalStatus::Extended,
            None => WalStatus::Reserved,
        };
        Retention {
            bytes,
            status: Some(status),
            safe_bytes,
            excess,
        }
    }
}

/// Works out what may be removed. Without a `budget`, the disk is taken to have room.
pub fn plan(at: &LogPositions<'_>, settings: &Settings, budget: Option<&Budget>) -> Plan {
    let segment_behind = |bytes| at.segment_size.start(at.flushed.saturating_sub(bytes));
    let for_everyone = settings.max_wal_size.max(settings.wal_keep_size);
    let wal_cap = (settings.max_slot_wal_keep_size).map(|cap| cap.max(for_everyone));
    let horizon = wal_cap.map_or(Lsn::INVALID, segment_behind);

    let mut newest = for_everyone;
    if let Some(budget) = budget
        && let lacking @ 1.. = free_space::lacking(budget, settings)
    {
        let lacking = lacking.next_multiple_of(budget.segment);
        let fits = at.flushed.since(at.oldest).saturating_sub(lacking);
        let slot_pins = at.pins.iter().any(|(holder, _)| *holder == Holder::Slot);
        newest = newest.min(fits.max(kept_on_full_disk(settings, budget, slot_pins)));
    }
    let pinned = at.pins.iter().map(|&(holder, lsn)| match holder {
        Holder::Sender => lsn.max(horizon),
        Holder::Slot | Holder::Backup | Holder::Decoder | Holder::Archive => lsn,
    });
    let needed = pinned.fold(segment_behind(newest).min(at.recovery_start), Lsn::min);

    let mut changes_from = HashMap::<Oid, Lsn>::default();
    let slots = at.slots.iter().map(|slot| match *slot {
        SlotPosition::Physical { restart } => {
            let lost_at = wal_cap.map(|cap| at.segment_size.end(restart) + cap);
            Retention::new(
                at.flushed.since(restart),
                restart < segment_behind(for_everyone),
                lost_at.map(|lost_at| lost_at.0.wrapping_sub(at.flushed.0) as i64),
                (restart < horizon).then(|| horizon.since(restart)),
            )
        }
        SlotPosition::Logical {
            database,
            confirmed,
            saved,
            invalidated,
            bytes,
        } => {
            // A slot that is being created can end up anywhere, so it keeps the whole log.
            let unsaved = (!invalidated).then(|| confirmed.unwrap_or_default());
            // A slot that has been rewound is behind its saved position.
            if let Some(position) = saved.into_iter().chain(unsaved).min() {
                let from = changes_from.entry(database).or_insert(position);
                *from = position.min(*from);
            }
            let cap = settings.max_slot_changelog_size;
            Retention::new(
                bytes,
                bytes > settings.max_wal_size,
                cap.map(|cap| cap as i64 - bytes as i64),
                cap.filter(|cap| bytes > *cap).map(|cap| bytes - cap),
            )
        }
    });
    Plan {
        wal_from: at.oldest.max(at.segment_size.start(needed)),
        slots: slots.collect(),
        changes_from,
    }
}

/// How much of the newest WAL is kept even if the log then cannot grow. `slot_pins` says whether a
/// physical slot has pinned WAL.
///
/// Consumers without slots rely on `max_wal_size`, so all of it is given up only on a server whose
/// consumers use slots. Otherwise it is cut to half of the disk.
pub fn kept_on_full_disk(settings: &Settings, budget: &Budget, slot_pins: bool) -> u64 {
    let has_slots = slot_pins || budget.undecoded.is_some();
    let without_slots = settings.max_wal_size.min(budget.space.total / 2);
    (settings.wal_keep_size).max(if has_slots { 0 } else { without_slots })
}

#[cfg(test)]
mod tests;
