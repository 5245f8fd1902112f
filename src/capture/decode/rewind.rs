//! Takes the durable state back to before a fork.
//!
//! A rewind reuses crash recovery. It sets the state to a checkpoint before the fork, with the
//! length that each change log had then. Opening the change logs cuts off the rest, and the decoder
//! then turns the WAL between that checkpoint and the fork into the same entries again.

use walrelay_wal::History;
use walrelay_wire::{Cause, Lsn, PgResult};

use super::state::{Coverage, State, log_name, survives};
use crate::storage::changelog::{Io, Mark, Writer};
use crate::storage::disk::Dir;

/// Takes `state` back to a checkpoint whose WAL is part of `history` and at or after `oldest`. A
/// database whose change log cannot go back so far is removed, which invalidates its slots.
pub fn rewind(dir: &Dir, state: &mut State, history: &History, oldest: Lsn) -> PgResult<()> {
    let timeline = std::mem::replace(&mut state.timeline, history.timeline());
    let Some(newest) = state.points.last().copied() else {
        return Ok(());
    };
    let points = &mut state.points;
    points.retain(|point| survives(history, point.timeline, point.decoded));
    let Some(&point) = points.last().filter(|point| point.restart >= oldest) else {
        tracing::error!("logical decoding cannot go back to before the fork: that WAL is gone");
        state.points.clear();
        state.databases.clear();
        return Ok(());
    };
    let fork = history
        .end_of(timeline)
        .map_or(point.decoded, |fork| fork.at);
    for (mut coverage, mut mark) in std::mem::take(&mut state.databases) {
        if !take_back(&mut coverage, point.decoded, fork) {
            continue;
        }
        if point != newest {
            let writer = Writer::open(dir.sub(&log_name(coverage.database)), mark, newest.decoded)?;
            let start = writer.log().start();
            if start > fork {
                continue;
            }
            mark = match mark_at(&writer, point.decoded.max(start)) {
                Err(error) if error.is(Cause::Damaged) => continue,
                mark => mark?,
            };
        }
        state.databases.push((coverage, mark));
    }
    tracing::info!(%fork, from = %point.decoded, "logical decoding follows the new timeline");
    Ok(())
}

/// Returns whether the database's entries from `decoded` on can be made again.
fn take_back(coverage: &mut Coverage, decoded: Lsn, fork: Lsn) -> bool {
    if coverage.is_lost() {
        coverage.gaps.pop_if(|gap| gap.from >= decoded);
    }
    // A second seed replaced the catalogs that the earlier entries were made with.
    let reseeded = !coverage.gaps.is_empty() && coverage.from > decoded;
    !reseeded && coverage.complete_from.unwrap_or(coverage.from) <= fork
}

fn mark_at(writer: &Writer, position: Lsn) -> PgResult<Mark> {
    let mut reader = writer.log().reader();
    let mut place = reader.near(position)?;
    reader.skip(&mut place, position, Io::Disk)?;
    Ok(place.into())
}
