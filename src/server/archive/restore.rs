//! Turns an archive into a data directory from which a server goes on.
//!
//! The files are as a crash could have left them. The difference from a crash is that the lost
//! server ran on after that moment, and consumers may have seen what it did then.

use std::path::Path;
use std::sync::Arc;

use walrelay_wire::{Lsn, TimelineId};

use crate::failover;
use crate::server::inventory;
use crate::settings::{Settings, SharedSettings};
use crate::slots::{store_slots, stored_slots};
use crate::stats::Stats;
use crate::storage::archive::{self, Extent, RESTORING_FILE, Store, Tier};
use crate::storage::disk::Disk;
use crate::storage::wal::{Ingest, Log, Mode};

pub struct Restored {
    pub tier: Tier,
    pub mode: Mode,
    pub extent: Extent,
    /// The timeline on which the server goes on.
    pub timeline: TimelineId,
    pub slots: usize,
}

/// Restores into the empty directory at `path`. `writer` is a random number, and `progress` is told
/// the bytes done and due. Does blocking I/O.
pub fn restore(
    disk: Arc<dyn Disk>,
    path: &Path,
    store: Arc<dyn Store>,
    writer: u64,
    progress: impl Fn(u64, u64),
) -> anyhow::Result<Restored> {
    let (tier, extent) = archive::restore(disk, path, store, writer, progress)?;
    let dir = tier.dir();
    inventory::check(&dir)?;
    let log = Log::open(
        &dir,
        SharedSettings::new(Settings::default()),
        Stats::default(),
    )?;
    let mut slots = stored_slots(&dir)?;
    match log.mode() {
        Mode::Relay => {
            failover::note_restored(&dir, &mut slots)?;
            store_slots(&dir, &slots)?;
        }
        Mode::Primary => begin_timeline(&log, extent.end)?,
    }
    dir.remove(RESTORING_FILE)?;
    dir.sync()?;
    Ok(Restored {
        mode: log.mode(),
        timeline: log.flushed().timeline,
        slots: slots.len(),
        tier,
        extent,
    })
}

/// A primary writes other WAL where it has lost some. As after PostgreSQL's own recovery from an
/// archive, that is on a new timeline, so a consumer that had the lost WAL is refused.
fn begin_timeline(log: &Log, at: Lsn) -> anyhow::Result<()> {
    let old = log.flushed().timeline;
    let mut history = log.history_file(old)?.unwrap_or_default();
    history.extend(format!("{old}\t{at}\trestored from an archive\n").bytes());
    Ok(Ingest::new(log.clone()).switch_timeline(TimelineId(old.0 + 1), &history)?)
}
