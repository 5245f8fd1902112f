//! The archive's metrics.

use super::page::{Page, labels};
use crate::node::{Node, Status};
use crate::stats::ArchiveState;

#[rustfmt::skip]
pub fn render(page: &mut Page, node: &Node, status: &Status) {
    let (archive, progress) = (status.archive.as_ref(), node.stats.archive.lock().clone());
    let mut states = page.metric("walrelay_archive_state", "1 for the state that the archive is in.");
    if let Some(archive) = archive {
        for state in ArchiveState::ALL {
            states.series(&labels(&[("state", state.as_str())]), u8::from(archive.state == state));
        }
    }
    let wanted = archive.filter(|archive| archive.state != ArchiveState::Off);
    page.metric("walrelay_archive_lag_bytes", "Durable WAL that is not archived.")
        .optional(wanted.map(|archive| archive.lag_bytes));
    page.metric("walrelay_archive_lag_seconds", "The age of the archived state.")
        .optional(wanted.map(|archive| archive.lag_seconds));
    page.metric("walrelay_archive_timeout_seconds", "The value of archive_timeout.")
        .optional(wanted.map(|_| node.settings.get().archive_timeout.as_secs_f64()));
    page.metric("walrelay_archive_stored_bytes", "The size of the files in the archive, before compression.")
        .optional(archive.map(|archive| archive.stored_bytes));
    page.metric("walrelay_archive_away_bytes", "The part of that which has left the disk.")
        .optional(archive.map(|archive| archive.away_bytes));
    let progress = progress.as_ref();
    page.metric("walrelay_archive_uploaded_bytes_total", "Bytes written to the store.")
        .optional(progress.map(|progress| progress.uploaded_bytes));
    page.metric("walrelay_archive_fetched_bytes_total", "Bytes fetched from the store for readers, after decompression.")
        .optional(progress.map(|progress| progress.fetched_bytes));
    page.metric("walrelay_archive_failures_total", "Attempts to archive that failed.")
        .optional(progress.map(|progress| progress.failures));
    page.metric("walrelay_archive_fetch_failures_total", "Fetches that failed, or found an object missing or damaged.")
        .optional(progress.map(|progress| progress.fetch_failures));
}
