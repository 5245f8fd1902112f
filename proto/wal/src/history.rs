//! Timeline histories: which timeline each part of the WAL was written on.

use walrelay_wire::{Lsn, PgError, PgResult, SqlState, TimelineId};

/// A timeline and its ancestors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    timeline: TimelineId,
    /// Oldest first. Timelines rise, and positions do not fall.
    forks: Vec<Fork>,
}

/// The position at which a promotion left an ancestor timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fork {
    pub from: TimelineId,
    pub to: TimelineId,
    pub at: Lsn,
}

impl History {
    /// Timeline 1, which has no history file.
    pub fn first() -> History {
        History {
            timeline: TimelineId(1),
            forks: Vec::new(),
        }
    }

    pub fn file_name(timeline: TimelineId) -> String {
        format!("{:08X}.history", timeline.0)
    }

    /// Reads the history file of `timeline`.
    pub fn parse(timeline: TimelineId, content: &[u8]) -> PgResult<History> {
        let invalid = |reason: String| {
            let message = format!(
                "invalid history file {}: {reason}",
                History::file_name(timeline)
            );
            PgError::new(SqlState::DATA_CORRUPTED, message)
        };
        let mut forks: Vec<Fork> = Vec::new();
        for (index, line) in String::from_utf8_lossy(content).lines().enumerate() {
            let mut fields = line.split_whitespace();
            let Some(first) = fields.next().filter(|field| !field.starts_with('#')) else {
                continue;
            };
            let (Ok(from), Some(Ok(at))) =
                (first.parse().map(TimelineId), fields.next().map(str::parse))
            else {
                return Err(invalid(format!(
                    "line {} is not a timeline and a position",
                    index + 1
                )));
            };
            if from >= timeline || forks.last().is_some_and(|last| last.from >= from) {
                return Err(invalid(format!("line {} is out of order", index + 1)));
            }
            if let Some(last) = forks.last_mut() {
                last.to = from;
            }
            // A recovery can stop before an earlier fork, which cuts that ancestor short.
            forks.iter_mut().for_each(|fork| fork.at = fork.at.min(at));
            forks.push(Fork {
                from,
                to: timeline,
                at,
            });
        }
        Ok(History { timeline, forks })
    }

    /// The newest timeline.
    pub fn timeline(&self) -> TimelineId {
        self.timeline
    }

    pub fn forks(&self) -> &[Fork] {
        &self.forks
    }

    pub fn contains(&self, timeline: TimelineId) -> bool {
        timeline == self.timeline || self.end_of(timeline).is_some()
    }

    /// Where an ancestor ends. `None` for any other timeline, the newest included.
    pub fn end_of(&self, timeline: TimelineId) -> Option<Fork> {
        self.forks
            .iter()
            .copied()
            .find(|fork| fork.from == timeline)
    }

    /// The timeline that wrote the byte at `lsn`.
    pub fn timeline_at(&self, lsn: Lsn) -> TimelineId {
        let fork = self.forks.iter().find(|fork| lsn < fork.at);
        fork.map_or(self.timeline, |fork| fork.from)
    }

    /// The first position whose byte the two histories have from different timelines, or `None` if
    /// there is none.
    pub fn divergence(&self, other: &History) -> Option<Lsn> {
        let forks = self.forks.iter().chain(&other.forks).map(|fork| fork.at);
        forks
            .chain([Lsn::INVALID])
            .filter(|&at| self.timeline_at(at) != other.timeline_at(at))
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(timeline: u32, text: &str) -> PgResult<History> {
        History::parse(TimelineId(timeline), text.as_bytes())
    }

    #[test]
    fn positions_belong_to_timelines() {
        let fourth = history(
            4,
            "1\t0/100\tno recovery target specified\n\n# note\n2\t0/200\tx\n",
        )
        .unwrap();
        let timelines = [0xFF, 0x100, 0x1FF, 0x200].map(|lsn| fourth.timeline_at(Lsn(lsn)).0);
        assert_eq!(timelines, [1, 2, 2, 4]);
        let fork = fourth.end_of(TimelineId(1)).unwrap();
        assert_eq!((fork.to, fork.at), (TimelineId(2), Lsn(0x100)));
        assert!(!fourth.contains(TimelineId(3)));

        let third = history(3, "1\t0/100\tx\n2\t0/180\tx\n").unwrap();
        assert_eq!(fourth.divergence(&third), Some(Lsn(0x180)));
        assert_eq!(History::first().divergence(&third), Some(Lsn(0x100)));
        assert_eq!(third.divergence(&third), None);
    }

    #[test]
    fn a_bad_line_is_named() {
        for text in ["1 0/1\nx", "1 0/1\n2", "1 0/1\n1 0/2", "1 0/1\n3 0/2"] {
            assert!(
                history(3, text).unwrap_err().message.contains("line 2"),
                "{text}"
            );
        }
    }
}
