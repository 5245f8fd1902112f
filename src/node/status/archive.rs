//! The archive's part of a [`super::Status`].

use serde::{Deserialize, Serialize};
use walrelay_wire::Lsn;

use super::Position;
use crate::node::Node;
use crate::stats::ArchiveState;

#[derive(Debug, Serialize, Deserialize)]
pub struct ArchiveStatus {
    pub url: String,
    pub state: ArchiveState,
    pub error: Option<String>,
    pub archived_lsn: Option<Position>,
    /// Durable WAL that is not archived.
    pub lag_bytes: u64,
    /// The archive has all that was durable this long ago.
    pub lag_seconds: f64,
    /// Whether that is more than `archive_timeout` allows, although the last attempt succeeded.
    pub late: bool,
    pub stored_bytes: u64,
    /// The part of that which is not on the disk.
    pub away_bytes: u64,
}

impl Node {
    /// Where the archived WAL ends, as far as a fork has left it.
    pub fn archived_lsn(&self) -> Option<Lsn> {
        let (timeline, end) = self.stats.archive.lock().as_ref()?.archived?;
        let fork = self.log.history().end_of(timeline);
        Some(fork.map_or(end, |fork| end.min(fork.at)))
    }

    pub(in crate::node) fn archive_status(&self) -> Option<ArchiveStatus> {
        let progress = self.stats.archive.lock().clone()?;
        let archived = self.archived_lsn();
        let from = archived.unwrap_or_else(|| self.log.oldest());
        let lag = progress.as_of.elapsed();
        Some(ArchiveStatus {
            url: progress.url,
            state: progress.state,
            error: progress.error,
            archived_lsn: archived.map(Position),
            lag_bytes: self.log.flushed().record_end.since(from),
            lag_seconds: lag.as_secs_f64(),
            late: progress.state == ArchiveState::Archiving
                && lag > self.settings.get().archive_timeout,
            stored_bytes: progress.stored_bytes,
            away_bytes: progress.away_bytes,
        })
    }
}
