//! The server at one moment, as `walrelay status` and the metrics show it.
//!
//! Its JSON is what `walrelay_status()` returns and `walrelay status --json` prints, so field
//! names are part of the released interface.

mod archive;
mod disk_wait;
mod gather;
mod twins;

use std::fmt;

use serde::{Deserialize, Serialize};
use walrelay_wire::{Lsn, PgError};

pub use self::archive::ArchiveStatus;
pub use self::disk_wait::DiskWait;
pub use self::twins::{Mirrored, TwinStatus};
use crate::auth::Identity;
use crate::pgclient::UpstreamSlot;
use crate::stats::SenderIo;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// `primary` or `relay`.
    pub mode: String,
    pub pg_version: u32,
    /// Text, since many JSON readers round numbers this large.
    pub system_id: String,
    /// Why `/readyz` fails, if it does.
    pub not_ready: Option<String>,
    pub timeline: u32,
    pub oldest_lsn: Position,
    pub flushed_lsn: Position,
    /// `None` while there are no logical slots.
    pub decoded_lsn: Option<Position>,
    /// Why the decoder last failed, while it tries again.
    pub decoder_error: Option<String>,
    /// The cause is only in the log: it can quote a file that not every user may read.
    #[serde(default)]
    pub reload_failed: bool,
    pub wal_bytes: u64,
    pub changelogs: Vec<ChangeLogStatus>,
    pub disk_size_bytes: Option<u64>,
    pub disk_available_bytes: Option<u64>,
    #[serde(default)]
    pub min_free_bytes: u64,
    /// Why the log or the decoder waits for room on the disk, if one does.
    pub disk_wait: Option<DiskWait>,
    pub archive: Option<ArchiveStatus>,
    pub synchronous: Option<SynchronousStatus>,
    pub upstream: Option<UpstreamStatus>,
    #[serde(default)]
    pub twins: Vec<TwinStatus>,
    pub senders: Vec<SenderStatus>,
    pub slots: Vec<SlotStatus>,
}

impl Status {
    /// Leaves out why a slot has stopped, unless `identity` has a right to it. The error of a row
    /// filter can quote a row.
    pub fn shown_to(mut self, identity: &Identity) -> Status {
        for slot in &mut self.slots {
            let is_closed = |name: &str| identity.require_database(name).is_err();
            if slot.state == SlotCondition::Stopped
                && !identity.rights.admin
                && slot.database.as_deref().is_some_and(is_closed)
            {
                slot.reason = Some("only a user with the right to its database is told why".into());
            }
        }
        self
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ChangeLogStatus {
    pub database: String,
    pub bytes: u64,
    /// The part of that which no slot needs.
    #[serde(default)]
    pub history_bytes: u64,
    /// How far back a slot can go: to this position, and to this time, which was so long ago.
    pub history_lsn: Option<Position>,
    pub history_time: Option<String>,
    pub history_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SynchronousStatus {
    pub standby_names: String,
    pub quorum_missing: bool,
    pub waiting_commits: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub state: String,
    pub error: Option<String>,
    pub host: Option<String>,
    pub slot: String,
    /// WAL that the upstream is known to have, and the relay has not received or acknowledged.
    pub lag_bytes: u64,
    pub unacknowledged_bytes: u64,
    /// All the WAL that the upstream holds for the relay, as far as is known.
    #[serde(default)]
    pub retained_bytes: u64,
    pub silent_seconds: Option<f64>,
    /// WAL that is not decoded yet because of `synchronized_standby_slots`, if that is set.
    pub held_back_bytes: Option<u64>,
    /// Why that WAL stays held back, unless the standbys are getting on.
    pub held_back_error: Option<String>,
    /// The logical slots on the upstream itself, unless the relay could not ask for them.
    pub logical_slots: Option<Vec<UpstreamSlot>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SenderStatus {
    pub pid: i32,
    pub application_name: String,
    pub user: String,
    pub client: String,
    pub kind: String,
    pub slot: Option<String>,
    pub state: String,
    pub sync_state: String,
    pub sent_lsn: Option<Position>,
    pub write: Option<Stage>,
    pub flush: Option<Stage>,
    pub apply: Option<Stage>,
    pub sent_bytes: u64,
    #[serde(skip)]
    pub io: SenderIo,
}

impl SenderStatus {
    pub fn stages(&self) -> [Option<Stage>; 3] {
        [self.write, self.flush, self.apply]
    }
}

/// A position that a consumer has reported, and how far that is behind the log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub lsn: Position,
    pub lag_bytes: u64,
    pub lag_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SlotStatus {
    pub name: String,
    /// Tells it from others that have had its name. Twins have the same.
    pub id: Option<String>,
    pub kind: String,
    pub database: Option<String>,
    pub plugin: Option<String>,
    pub temporary: bool,
    pub state: SlotCondition,
    /// Why it is invalidated, stopped or waiting.
    pub reason: Option<String>,
    pub active_pid: Option<i32>,
    pub lsn: Option<Position>,
    pub lag_bytes: Option<u64>,
    /// WAL for a physical slot, and change log for a logical one.
    pub retained_bytes: u64,
    /// How much more it may hold, if there is a cap.
    pub safe_bytes: Option<u64>,
    /// The tables that it leaves out, and how many of their changes it has since the server started.
    #[serde(default)]
    pub skipped_tables: Vec<String>,
    #[serde(default)]
    pub skipped_changes: u64,
    /// `None` without twins, and for a slot that is temporary or invalidated.
    pub mirrored: Option<Mirrored>,
}

impl SlotStatus {
    /// The twin on which it is in use.
    pub fn active_on(&self) -> Option<&str> {
        self.mirrored.as_ref()?.active_on.as_deref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlotCondition {
    Active,
    Inactive,
    /// The slot is being read, but a row filter needs the upstream, which does not answer.
    Waiting,
    /// The slot has reached a change that cannot be decoded.
    Stopped,
    Invalidated,
}

impl SlotCondition {
    pub const ALL: [Self; 5] = [
        Self::Active,
        Self::Inactive,
        Self::Waiting,
        Self::Stopped,
        Self::Invalidated,
    ];

    pub fn as_str(self) -> &'static str {
        ["active", "inactive", "waiting", "stopped", "invalidated"][self as usize]
    }
}

/// An LSN that JSON holds in PostgreSQL's notation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub Lsn);

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Position> for String {
    fn from(position: Position) -> String {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = PgError;

    fn try_from(text: String) -> Result<Position, PgError> {
        text.parse().map(Position)
    }
}
