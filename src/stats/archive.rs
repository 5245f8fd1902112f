//! How the archive stands, as its thread last reported.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use walrelay_wire::{Lsn, TimelineId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArchiveState {
    /// This process has yet to finish its first attempt.
    Starting,
    Archiving,
    /// The last attempt failed, and another will follow.
    Failing,
    /// The archive is not this server's to write, and it no longer tries.
    Refused,
    /// `archive_url` is not set any more, but some files are only in the archive.
    Off,
}

impl ArchiveState {
    pub const ALL: [ArchiveState; 5] = [
        ArchiveState::Starting,
        ArchiveState::Archiving,
        ArchiveState::Failing,
        ArchiveState::Refused,
        ArchiveState::Off,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            ArchiveState::Starting => "starting",
            ArchiveState::Archiving => "archiving",
            ArchiveState::Failing => "failing",
            ArchiveState::Refused => "refused",
            ArchiveState::Off => "off",
        }
    }

    /// Whether the server archives, or is trying to.
    pub fn is_active(self) -> bool {
        !matches!(self, ArchiveState::Refused | ArchiveState::Off)
    }
}

#[derive(Clone, Debug)]
pub struct ArchiveProgress {
    pub url: String,
    pub state: ArchiveState,
    pub error: Option<String>,
    /// Where the archived WAL ends.
    pub archived: Option<(TimelineId, Lsn)>,
    /// The archive has all that was durable at this time.
    pub as_of: Instant,
    pub stored_bytes: u64,
    pub away_bytes: u64,
    pub uploaded_bytes: u64,
    pub fetched_bytes: u64,
    pub failures: u64,
    pub fetch_failures: u64,
}
