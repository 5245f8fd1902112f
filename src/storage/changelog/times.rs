//! A change log as history: how far back it is whole, and which position a time stands for.
//!
//! Commit times are not quite in the order of the WAL. The index has the latest time up to the end
//! of each run, so a search by it can start too early, and never too late.

use walrelay_wire::{Lsn, Timestamp};

use super::segment::{Segment, Step};
use super::{ChangeLog, Io, Place, ReadResult, Reader};
use crate::storage::retention::history::Span;

impl Step {
    /// `None` if nothing has committed up to here, and in version 1, whose index has no times.
    fn latest(&self) -> Option<Timestamp> {
        Some(self.time).filter(|time| time.0 != 0)
    }
}

impl Segment {
    /// The latest time before `time` that the index has ahead of the first commit at or after it.
    fn latest_before(&self, time: Timestamp) -> Option<Timestamp> {
        match self.offset_before_time(time) {
            None => self.last.latest(),
            Some(offset) => (self.run_at(offset - 1)?.1.latest()).filter(|&at| at < time),
        }
    }
}

impl ChangeLog {
    /// From where on no segment is lost or damaged.
    pub fn whole_from(&self) -> Lsn {
        let state = self.0.state.lock();
        let mut segments = state.segments.iter().rev();
        let mut from = segments.next().map_or(Lsn::INVALID, |(start, _)| *start);
        for (start, segment) in segments {
            if segment.damage.is_some() || segment.next != Some(from) {
                break;
            }
            from = *start;
        }
        from
    }

    /// The segments on the disk that hold nothing at or after `needed`, oldest first.
    pub fn spans_before(&self, needed: Lsn) -> Vec<Span> {
        let state = self.0.state.lock();
        let (mut spans, mut latest) = (Vec::new(), None);
        let mut next = None;
        for (&start, segment) in state.segments.iter().rev() {
            // A segment without a time is no younger than the next that has one.
            latest = segment.last.latest().or(latest);
            if let Some(end) = next.replace(start).filter(|&end| end <= needed) {
                let bytes = segment.last.bytes;
                spans.push(Span {
                    start,
                    end,
                    bytes,
                    latest,
                });
            }
        }
        spans.reverse();
        spans
    }

    /// The start of the segment that holds `position`, and a time after every commit in the
    /// segments before it, if the index has one.
    pub fn time_before(&self, position: Lsn) -> Option<(Lsn, Timestamp)> {
        let state = self.0.state.lock();
        let mut segments = state.segments.range(..=position);
        let (&start, _) = segments.next_back()?;
        let last = segments.next_back()?.1.last.latest()?;
        let latest = segments.fold(last, |latest, (_, segment)| latest.max(segment.last.time));
        Some((start, Timestamp(latest.0.saturating_add(1))))
    }

    /// The time of one of the first commits from `position` on, as far as the index tells.
    pub fn time_after(&self, position: Lsn) -> Option<Timestamp> {
        let state = self.0.state.lock();
        state.segments_from(position).find_map(|(_, segment)| {
            let first = segment.run_at(segment.offset_before(position));
            let first = first.and_then(|(_, step)| step.latest());
            (first.or(segment.last.latest())).filter(|_| segment.last.lsn >= position)
        })
    }

    /// A place that is not past the last commit before the first at or after `time`.
    fn near_time(&self, time: Timestamp, mut near: Place) -> Place {
        let (state, mut best) = (self.0.state.lock(), None);
        for (&start, segment) in state.segments.range(near.segment..) {
            let latest = segment.latest_before(time);
            if latest > best
                && let Some(offset) = latest.and_then(|at| segment.offset_before_time(at))
            {
                (best, near) = (
                    latest,
                    near.max(Place {
                        segment: start,
                        offset,
                    }),
                );
            }
            if segment.last.time >= time {
                break;
            }
        }
        near
    }
}

impl Reader {
    /// The position, from `from` on, of a slot whose first commit is the first in the WAL at or after
    /// `time`. It is the end of the commit before that, since a message or a prepare in between may
    /// be as late. Does blocking I/O.
    pub fn position_at(&mut self, time: Timestamp, from: Lsn) -> ReadResult<Lsn> {
        let mut place = self.log().near_time(time, self.near(from)?);
        let mut position = from;
        while let Some(found) = self.entry(&mut place, Io::Disk)? {
            match found.entry.commit_time() {
                _ if found.entry.at.start < from => {}
                Some(at) if at >= time => break,
                Some(_) => position = found.entry.at.end,
                None => {}
            }
            place = found.next;
        }
        Ok(position)
    }
}
