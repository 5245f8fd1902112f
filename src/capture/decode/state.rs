//! The decoder's durable state, and where its files are.
//!
//! `logical/state` is written only after every file that it refers to has been synced. At a start,
//! any other file in `logical/` is removed, and longer files are cut to the lengths that it
//! records.

use std::collections::BTreeMap;

use walrelay_values::Encoding;
use walrelay_wal::History;
use walrelay_wire::{Lsn, Oid, TimelineId, Timestamp};

use super::stored::STATE;
use crate::storage::changelog::{Mark, Stop};
use crate::storage::disk::{Dir, DiskError, DiskResult};

pub const DIRECTORY: &str = "logical";
pub const SPILLS: &str = "spill";
pub(super) const FILE: &str = "state";
/// Its path in the data directory.
pub const STATE_FILE: &str = "logical/state";

/// Older points are kept this far apart, which bounds what a rewind decodes again needlessly.
const POINT_SPACING: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// The log's newest timeline when this was written.
    pub timeline: TimelineId,
    /// Oldest first. Recovery starts from the last; the others serve a rewind.
    pub points: Vec<Point>,
    pub databases: Vec<(Coverage, Mark)>,
    /// Where each change log's first segment starts, so that the loss of that file is noticed. It
    /// is stored after old segments are removed, so after a crash it can name one that is gone.
    pub oldest: BTreeMap<Oid, Lsn>,
}

/// A checkpoint: a position from which decoding can resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// The timeline that wrote the last byte decoded.
    pub timeline: TimelineId,
    /// The change logs hold the entries of all records before this.
    pub decoded: Lsn,
    /// Where the oldest transaction that was still open began.
    pub restart: Lsn,
}

/// Which of a database's changes its log holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage {
    pub database: Oid,
    pub encoding: Encoding,
    /// Its records are decoded from here on.
    pub from: Lsn,
    /// No transaction that ends from here on began before `from`. Slots start here or later.
    pub complete_from: Option<Lsn>,
    pub gaps: Vec<Gap>,
    /// Every commit before this position is earlier than this time. It dates the start of the log.
    pub dated: Option<(Lsn, Timestamp)>,
}

/// A stretch of WAL in which a database could not be decoded. A stop marker lies at its start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub from: Lsn,
    /// `None` until a new slot has had the database's catalogs read again.
    pub until: Option<Lsn>,
    pub stop: Stop,
}

impl Coverage {
    /// Whether decoding has stopped, and has not been started again.
    #[inline]
    pub fn is_lost(&self) -> bool {
        self.gaps.last().is_some_and(|gap| gap.from >= self.from)
    }

    /// Whether decoding stopped because the database was dropped. A stored stop has only its text.
    pub fn is_dropped(&self) -> bool {
        let reason = self.gaps.last().map_or("", |gap| &gap.stop.reason);
        self.is_lost() && reason.starts_with("database \"") && reason.contains("\" was dropped")
    }

    /// The earliest position at which a new slot can start. `None` if it must first wait for open
    /// transactions to end, or have the catalogs read again.
    #[inline]
    pub fn open_from(&self) -> Option<Lsn> {
        self.complete_from.filter(|_| !self.is_lost())
    }

    /// Why a slot at `position` cannot go on, if it is past a stop marker and inside its gap.
    pub fn stop_at(&self, position: Lsn) -> Option<&Stop> {
        let holds = |gap: &&Gap| gap.from < position && gap.until.is_none_or(|end| position < end);
        self.gaps.iter().find(holds).map(|gap| &gap.stop)
    }
}

/// Whether the WAL before `lsn` on `timeline` is part of `history`.
pub fn survives(history: &History, timeline: TimelineId, lsn: Lsn) -> bool {
    history.contains(timeline) && history.end_of(timeline).is_none_or(|fork| lsn <= fork.at)
}

pub fn log_name(database: Oid) -> String {
    database.to_string()
}

pub fn catalog_name(database: Oid) -> String {
    format!("{database}.catalog")
}

/// Whether `dir` has files of some database.
pub fn has_databases(dir: &Dir) -> DiskResult<bool> {
    let is_database = |name: &String| name.starts_with(|c: char| c.is_ascii_digit());
    match dir.list() {
        Err(error) if error.is_not_found() => Ok(false),
        names => Ok(names?.iter().any(is_database)),
    }
}

impl State {
    /// Loads the state. A missing file is an error if change logs exist, because starting with an
    /// empty state would delete them.
    pub fn load(dir: &Dir) -> DiskResult<State> {
        match dir.load(FILE, STATE)? {
            Some(state) => Ok(state),
            None if has_databases(dir)? => Err(DiskError::missing(&dir.join(FILE))),
            None => Ok(State::default()),
        }
    }

    pub fn store(&self, dir: &Dir) -> DiskResult<()> {
        dir.store(FILE, STATE, self)
    }

    /// The change logs hold the entries of all records before this.
    pub fn decoded(&self) -> Lsn {
        self.points
            .last()
            .map_or(Lsn::INVALID, |point| point.decoded)
    }

    /// Adds the newest point, and forgets those whose WAL lies before `oldest`.
    pub fn add_point(&mut self, point: Point, oldest: Lsn) {
        if let [.., before, last] = self.points[..]
            && last.decoded.since(before.decoded) < POINT_SPACING
        {
            self.points.pop();
        }
        self.points.retain(|point| point.restart >= oldest);
        self.points.push(point);
    }

    /// Removes from `dir` what belongs to no database of this state.
    pub fn remove_strays(&self, dir: &Dir) -> DiskResult<()> {
        let databases = || self.databases.iter().map(|(coverage, _)| coverage.database);
        for name in dir.list()? {
            let kept = databases().any(|oid| name == log_name(oid) || name == catalog_name(oid));
            if !kept && !name.starts_with(FILE) {
                dir.remove_sub(&name)?;
            }
        }
        Ok(())
    }
}
