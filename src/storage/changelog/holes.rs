//! Finds the segments that a change log has lost, from its listing and the segments' indexes.

use std::path::PathBuf;

use walrelay_wire::Lsn;

use super::Mark;
use super::segment::{FileName, Segment};
use crate::storage::disk::{Dir, DiskError, DiskResult};

/// A lost segment, or the log's whole directory.
#[derive(Debug)]
pub struct Hole {
    pub path: PathBuf,
    /// The log has its entries again from here on.
    pub until: Lsn,
}

/// What the durable state says of a log.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// Its first segment. Trimming may have removed this and more since.
    pub oldest: Lsn,
    pub mark: Mark,
    /// It holds the entries before this.
    pub decoded: Lsn,
}

/// The holes that a reader at `position` would come to, or only a lost directory if there is no
/// reader. Changes nothing.
pub fn holes(dir: &Dir, bounds: Bounds, position: Option<Lsn>) -> DiskResult<Vec<Hole>> {
    let names = match dir.list() {
        Err(error) if error.is_not_found() => {
            let (path, until) = (dir.path().to_owned(), bounds.decoded);
            return Ok(vec![Hole { path, until }]);
        }
        names => names?,
    };
    let Some(position) = position else {
        return Ok(Vec::new());
    };
    let starts = names.iter().filter_map(|name| match FileName::parse(name) {
        Some(FileName::Segment(start)) if start <= bounds.mark.segment => Some(start),
        _ => None,
    });
    let mut starts: Vec<_> = starts.collect();
    // Each lost segment's start, and where the log goes on.
    let mut lost = Vec::new();
    if starts.last() != Some(&bounds.mark.segment) {
        lost.push((bounds.mark.segment, bounds.decoded));
        starts.push(bounds.mark.segment);
    }
    if position >= bounds.oldest {
        lost.push((bounds.oldest, starts[0]));
    }
    for (&start, &following) in starts.iter().zip(&starts[1..]) {
        if position < following {
            match Segment::open(dir, start) {
                // Readers stop at a damaged segment, so none gets to a hole behind it.
                Err(DiskError::Damaged { .. }) => {}
                segment => lost.extend(segment?.next.map(|next| (next, following))),
            }
        }
    }
    lost.retain(|&(start, until)| start < until && position < until);
    lost.sort();
    let hole = |(start, until)| Hole {
        path: dir.join(&FileName::Segment(start).text()),
        until,
    };
    Ok(lost.into_iter().map(hole).collect())
}
