//! Checks a whole stored log, without changing it.

use walrelay_wal::{History, Layout, Parser};
use walrelay_wire::{Lsn, TimelineId};

use super::control::{Control, Mode};
use super::recovery::check_presence;
use super::segments::Segments;
use crate::storage::disk::{Dir, DiskResult};

#[derive(Clone, Copy, Debug)]
pub struct Verified {
    pub mode: Mode,
    pub layout: Layout,
    pub start: Lsn,
    /// The durable mark. What a crash left past it is for recovery to judge.
    pub end: Lsn,
    pub records: u64,
}

/// Checks every page header, checksum and back link. `progress` is told the bytes done and due.
pub fn verify(dir: &Dir, mut progress: impl FnMut(u64, u64)) -> DiskResult<Verified> {
    let control = Control::require(dir)?;
    let segments = Segments::new(dir, control.layout);
    let history = segments.history(control.timeline)?;
    let damage = |fault| segments.damage(&history, fault);
    check_presence(&segments, &history, &control)?;

    let (start, end) = (control.oldest, control.mark.end);
    let mut parser = Parser::new(control.layout, start);
    let mut records = 0;
    while parser.position() < end {
        let upto = segments.size().end(parser.position()).min(end);
        segments
            .scan(&history, &mut parser, upto, |_| records += 1)
            .map_err(damage)?;
        progress(upto.since(start), end.since(start));
    }
    Ok(Verified {
        mode: control.mode,
        layout: control.layout,
        start,
        end,
        records,
    })
}

/// Checks the history files of the timeline's ancestors, which the log keeps for consumers only.
/// Returns the paths of those that it lacks.
pub fn verify_older_histories(dir: &Dir) -> DiskResult<Vec<String>> {
    let control = Control::require(dir)?;
    let segments = Segments::new(dir, control.layout);
    let mut absent = Vec::new();
    for fork in segments.history(control.timeline)?.forks() {
        if segments.history_file(fork.from)?.is_none() && fork.from > TimelineId(1) {
            absent.push(format!("wal/{}", History::file_name(fork.from)));
        }
    }
    Ok(absent)
}
