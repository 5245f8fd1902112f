//! The decoder's durable state, and where its files are.
//!
//! `logical/state` is written only after all that it speaks of has been synced. Whatever else is
//! found in `logical/` at a start is removed or cut back to what the state says.

use walrelay_proto::values::Encoding;
use walrelay_proto::wal::History;
use walrelay_proto::{Lsn, Oid, PgResult, TimelineId};

use super::stored::STATE;
use crate::catalog::Catalog;
use crate::changelog::{self, Mark, Stop};
use crate::disk::{Dir, DiskResult};

pub const DIRECTORY: &str = "logical";
pub const SPILLS: &str = "spill";
const FILE: &str = "state";

/// Older points are kept this far apart, which bounds what a rewind decodes again needlessly.
const POINT_SPACING: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// The log's newest timeline when this was written.
    pub timeline: TimelineId,
    /// Oldest first. Recovery starts from the last; the others serve a rewind.
    pub points: Vec<Point>,
    pub databases: Vec<(Coverage, Mark)>,
}

/// A position that decoding can be taken up from.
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

    /// Where a new slot can start at the earliest, unless it has to wait or to seed.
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

impl State {
    pub fn load(dir: &Dir) -> DiskResult<State> {
        Ok(dir.load(FILE, STATE)?.unwrap_or_default())
    }

    pub fn store(&self, dir: &Dir) -> DiskResult<()> {
        dir.store(FILE, STATE, self)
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

/// Checks the decoder's files in a data directory that no server is using, and changes nothing.
/// For each database it gives the number of entries in its change log, or what is wrong with that
/// or with its catalog history.
pub fn verify(data: &Dir) -> PgResult<Vec<(Oid, PgResult<u64>)>> {
    let dir = data.sub(DIRECTORY);
    let databases = State::load(&dir)?.databases;
    let names = if databases.is_empty() {
        Vec::new()
    } else {
        dir.list()?
    };
    let check = |(coverage, mark): (Coverage, Mark)| {
        let (database, catalog) = (coverage.database, catalog_name(coverage.database));
        let mut checked = changelog::verify(&dir.sub(&log_name(database)), mark);
        if names.contains(&catalog) && !coverage.is_lost() {
            checked = Catalog::verify(dir.sub(&catalog)).and(checked);
        }
        (database, checked)
    };
    Ok(databases.into_iter().map(check).collect())
}
