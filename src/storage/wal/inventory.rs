//! What the control file expects to exist: state files, and the segments past the durable mark.

use std::collections::BTreeSet;
use std::path::PathBuf;

use walrelay_wal::Parser;
use walrelay_wire::Lsn;

use super::Log;
use super::control::Control;
use super::recovery::scan_past_mark;
use super::segments::Segments;
use crate::storage::disk::{Dir, DiskResult, Open};

/// The state files that the control file names, by their paths in the data directory. Does blocking
/// I/O.
pub fn state_files(dir: &Dir) -> DiskResult<BTreeSet<String>> {
    Ok(Control::require(dir)?.state_files)
}

/// [`Log::forget_file`] for a directory that no server is using. Does blocking I/O.
pub fn give_up_file(dir: &Dir, name: &str) -> DiskResult<()> {
    let mut control = Control::require(dir)?;
    control.state_files.remove(name);
    control.store(dir)
}

/// The path and start of a missing segment past the durable mark that may have held WAL. Recovery
/// reports any other fault in the WAL. Does blocking I/O.
pub fn lost_segment(dir: &Dir) -> DiskResult<Option<(PathBuf, Lsn)>> {
    let control = Control::require(dir)?;
    let segments = Segments::new(dir, control.layout);
    let history = segments.history(control.timeline)?;
    let (size, stored) = (segments.size().bytes(), segments.list().unwrap_or_default());
    let mut next = control.mark.end.align_up(size);
    while stored.contains(&(segments.name(&history, next), next)) {
        next += size;
    }
    // As a rule the listing settles it, and no WAL is read.
    let is_expected = match control.segments_end {
        Some(end) => next < end,
        None => stored.iter().any(|(_, start)| *start > next),
    };
    let mut parser = Parser::new(control.layout, control.scan_start());
    if !is_expected || (segments.scan(&history, &mut parser, control.mark.end, |_| {})).is_err() {
        return Ok(None);
    }
    let lost = scan_past_mark(&segments, &history, &control, parser, |_| {})?;
    Ok(lost.map(|start| (segments.dir().join(&segments.name(&history, start)), start)))
}

/// Puts an empty file in the place of a [`lost_segment`], so that recovery ends the log before
/// it. Does blocking I/O.
pub fn give_up_segment(dir: &Dir, start: Lsn) -> DiskResult<()> {
    let control = Control::require(dir)?;
    let segments = Segments::new(dir, control.layout);
    let name = segments.name(&segments.history(control.timeline)?, start);
    segments.dir().open(&name, Open::Create)?;
    segments.dir().sync()
}

impl Log {
    /// Records that these state files, which are durable, must be found at every start. Does
    /// blocking I/O.
    pub fn expect_files(&self, names: &[&str]) -> DiskResult<()> {
        let names = names.iter().map(|&name| name.to_owned());
        self.update_control(|control| control.state_files.extend(names))
    }

    /// Undoes [`Log::expect_files`] for one file, which may then be removed. Does blocking I/O.
    pub fn forget_file(&self, name: &str) -> DiskResult<()> {
        self.update_control(|control| control.state_files.retain(|file| file != name))
    }
}
