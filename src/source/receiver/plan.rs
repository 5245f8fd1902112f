//! Whether a server's WAL continues the relay's, and where to take it up. No I/O.

use std::cmp::Reverse;
use std::fmt::Display;

use walrelay_wal::{History, Layout};
use walrelay_wire::{Lsn, PgError, SqlState, TimelineId};

/// How much of the stored WAL is fetched again and compared on connecting.
const OVERLAP_BYTES: u64 = 64 * 1024;

pub const START_OVER: &str = "Point --upstream at the server that this relay followed, or at one \
    promoted from it. To follow this one, start with an empty data directory.";

/// What a server says about its WAL.
#[derive(Clone, Debug)]
pub struct Remote {
    pub layout: Layout,
    pub history: History,
    pub end: Lsn,
    pub is_standby: bool,
}

/// The WAL that the relay holds.
#[derive(Clone, Debug)]
pub struct Local {
    pub layout: Layout,
    pub history: History,
    pub oldest: Lsn,
    pub end: Lsn,
}

/// Why a server is not being followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It may pass by itself.
    Passing(PgError),
    /// An operator has to act.
    Refusal(PgError),
}

impl Obstacle {
    pub fn refusal(message: impl Into<String>, remedy: impl Into<String>) -> Obstacle {
        let code = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
        Obstacle::Refusal(PgError::new(code, message).with_hint(remedy))
    }

    pub fn error(&self) -> &PgError {
        let (Obstacle::Passing(error) | Obstacle::Refusal(error)) = self;
        error
    }

    fn error_mut(&mut self) -> &mut PgError {
        let (Obstacle::Passing(error) | Obstacle::Refusal(error)) = self;
        error
    }

    /// Says which host it concerns.
    pub fn at(mut self, host: &impl Display) -> Obstacle {
        let error = self.error_mut();
        error.message = format!("{host}: {}", error.message);
        self
    }

    /// What stands in the way at every host, with the remedy of the first that needs one.
    pub fn of_all(obstacles: Vec<Obstacle>) -> Obstacle {
        let messages: Vec<&str> = obstacles.iter().map(|o| &*o.error().message).collect();
        let message = messages.join("; ");
        let is_passing = |obstacle: &Obstacle| matches!(obstacle, Obstacle::Passing(_));
        let first = obstacles.into_iter().min_by_key(is_passing);
        let mut all = first.unwrap_or_else(|| PgError::new(SqlState::UNABLE_TO_CONNECT, "").into());
        all.error_mut().message = message;
        all
    }
}

/// Sorts a server's errors, and adds the remedy where it gave none.
impl From<PgError> for Obstacle {
    fn from(mut error: PgError) -> Obstacle {
        let remedy = match error.code {
            SqlState::INSUFFICIENT_PRIVILEGE => {
                "Run ALTER ROLE ... REPLICATION for the relay's role. On another walrelay, give \
                 it the right \"physical\"."
            }
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION if error.message.contains("pg_hba") => {
                "Add a line for the database \"replication\", the relay's role and its address \
                 to the upstream's pg_hba.conf."
            }
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION
            | SqlState::INVALID_PASSWORD
            | SqlState::CONFIG_FILE_ERROR => "Check the login and SSL options in --upstream.",
            SqlState::CONFIGURATION_LIMIT_EXCEEDED => "Raise max_replication_slots upstream.",
            _ => return Obstacle::Passing(error),
        };
        error.hint.get_or_insert_with(|| remedy.into());
        Obstacle::Refusal(error)
    }
}

/// A stretch of WAL on one timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub timeline: TimelineId,
    pub from: Lsn,
    pub to: Lsn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// To compare first, if the server still has it. Identifiers and histories cannot tell a
    /// restored copy from its original.
    pub overlap: Option<Span>,
    /// The timeline to change to before streaming, and where it leaves ours.
    pub switch: Option<(TimelineId, Lsn)>,
}

pub fn plan(local: &Local, remote: &Remote) -> Result<Plan, Obstacle> {
    let refuse = |message: String| Err(Obstacle::refusal(message, START_OVER));
    let behind = |message: String| match remote.is_standby {
        true => Err(Obstacle::Passing(PgError::new(
            SqlState::CANNOT_CONNECT_NOW,
            format!("the standby has not caught up: {message}"),
        ))),
        false => refuse(format!("the server has a different history: {message}")),
    };
    let (ours, theirs) = (local.layout, remote.layout);
    if ours.system_id != theirs.system_id {
        return refuse(format!(
            "the server is another cluster: its system identifier is {}, and the relay's is {}",
            theirs.system_id, ours.system_id
        ));
    }
    if ours != theirs {
        let describe = |layout: Layout| {
            let megabytes = layout.segment_size.bytes() >> 20;
            format!("version {} with {megabytes}MB segments", layout.version)
        };
        let (theirs, ours) = (describe(theirs), describe(ours));
        return refuse(format!(
            "the server is {theirs}, and the relay holds {ours}"
        ));
    }

    let (timeline, newest) = (local.history.timeline(), remote.history.timeline());
    if newest < timeline {
        return behind(format!(
            "it is on timeline {newest}, and the relay on {timeline}"
        ));
    }
    let fork = remote.history.end_of(timeline).map(|fork| fork.at);
    let divergence = local.history.divergence(&remote.history);
    if divergence != fork || !remote.history.contains(timeline) {
        return refuse(format!(
            "the server has a different history: its timeline {newest} does not descend from \
             the relay's timeline {timeline}"
        ));
    }
    if let Some(fork) = fork.filter(|&fork| fork < local.oldest) {
        return refuse(format!(
            "the server left timeline {timeline} at {fork}, before the relay's oldest WAL at {}",
            local.oldest
        ));
    }
    let shared = local.end.min(fork.unwrap_or(Lsn::MAX));
    if remote.end < shared {
        let end = remote.end;
        return behind(format!(
            "its WAL ends at {end}, before the relay's {shared}"
        ));
    }

    // The segment of the last shared byte is the one that the relay's slot most likely kept.
    let last = shared.saturating_sub(1);
    let from = shared.saturating_sub(OVERLAP_BYTES).max(local.oldest);
    let from = from.max(ours.segment_size.start(last));
    let next = |fork| (remote.history.timeline_at(fork), fork);
    Ok(Plan {
        overlap: (from < shared).then(|| Span {
            timeline: remote.history.timeline_at(last),
            from,
            to: shared,
        }),
        switch: fork.filter(|&fork| fork <= local.end).map(next),
    })
}

/// Where a new relay begins, given the oldest position that its slot keeps. It takes the segment
/// from the last timeline in it, whose file holds the earlier part too.
pub fn beginning(remote: &Remote, kept_from: Option<Lsn>) -> (TimelineId, Lsn) {
    let size = remote.layout.segment_size;
    let first = kept_from.unwrap_or(Lsn::MAX).min(remote.end);
    let last = size.end(first).saturating_sub(1);
    (remote.history.timeline_at(last), size.start(first))
}

/// Sorts the servers that could be followed, best first. After a failover the old primary may
/// still answer, so the newest timeline counts for more than the order of the list.
pub fn preference(remote: &Remote, prefer_standby: bool, index: usize) -> impl Ord + use<> {
    let second_choice = prefer_standby && !remote.is_standby;
    (Reverse(remote.history.timeline()), second_choice, index)
}

#[cfg(test)]
mod tests {
    use walrelay_wal::SegmentSize;
    use walrelay_wire::PgVersion;

    use super::*;

    const LAYOUT: Layout = Layout {
        version: PgVersion::V15,
        system_id: 7,
        segment_size: SegmentSize::MIN,
    };
    const FIRST: (u32, &str) = (1, "");
    const SECOND: (u32, &str) = (2, "1 0/380000");

    fn history((timeline, text): (u32, &str)) -> History {
        History::parse(TimelineId(timeline), text.as_bytes()).unwrap()
    }

    fn remote(theirs: (u32, &str), end: u64) -> Remote {
        Remote {
            layout: LAYOUT,
            history: history(theirs),
            end: Lsn(end),
            is_standby: false,
        }
    }

    fn attempt(ours: (u32, &str), end: u64, remote: &Remote) -> Result<Plan, Obstacle> {
        let local = Local {
            layout: LAYOUT,
            history: history(ours),
            oldest: Lsn(0x200000),
            end: Lsn(end),
        };
        plan(&local, remote)
    }

    #[test]
    fn the_overlap_stays_in_one_segment_and_in_stored_wal() {
        let overlap = |end| {
            let plan = attempt(FIRST, end, &remote(FIRST, 0x900000)).unwrap();
            plan.overlap.map(|span| (span.from.0, span.to.0))
        };
        assert_eq!(overlap(0x380000), Some((0x370000, 0x380000)));
        assert_eq!(overlap(0x300010), Some((0x300000, 0x300010)));
        assert_eq!(overlap(0x300000), Some((0x2F0000, 0x300000)));
        assert_eq!(overlap(0x200000), None);
    }

    #[test]
    fn a_timeline_is_left_once_its_end_is_reached() {
        let promoted = remote(SECOND, 0x390000);
        let step = |end| attempt(FIRST, end, &promoted).unwrap();
        assert_eq!(step(0x37FFF8).switch, None);
        for end in [0x380000, 0x500000] {
            assert_eq!(step(end).switch, Some((TimelineId(2), Lsn(0x380000))));
            assert_eq!(step(end).overlap.unwrap().to, Lsn(0x380000));
        }
        let cut_short = remote((3, "1 0/380000\n2 0/370000"), 0x390000);
        let switch = attempt(FIRST, 0x380000, &cut_short).unwrap().switch;
        assert_eq!(switch, Some((TimelineId(3), Lsn(0x370000))));
    }

    #[test]
    fn other_histories_are_refused() {
        let mut stranger = remote(SECOND, 0x900000);
        stranger.layout.system_id = 8;
        let mut upgraded = remote(SECOND, 0x900000);
        upgraded.layout.version = PgVersion::V16;
        let cases = [
            (SECOND, stranger, "another cluster"),
            (SECOND, upgraded, "version 16"),
            (SECOND, remote(FIRST, 0x900000), "on timeline 1"),
            (SECOND, remote(SECOND, 0x3FFFF8), "ends at 0/3FFFF8"),
            (SECOND, remote((2, "1 0/390000"), 0x900000), "descend"),
            (SECOND, remote((3, "1 0/380000"), 0x900000), "descend"),
            (
                SECOND,
                remote((3, "1 0/390000\n2 0/500000"), 0x900000),
                "descend",
            ),
            (FIRST, remote((2, "1 0/100000"), 0x900000), "oldest WAL"),
        ];
        for (ours, remote, expected) in cases {
            let Err(Obstacle::Refusal(error)) = attempt(ours, 0x400000, &remote) else {
                panic!("not refused: {expected}");
            };
            assert!(error.message.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_standby_that_is_behind_is_waited_for() {
        for mut standby in [remote(FIRST, 0x300000), remote(SECOND, 0x390000)] {
            standby.is_standby = true;
            let outcome = attempt(SECOND, 0x400000, &standby);
            assert!(matches!(outcome, Err(Obstacle::Passing(_))));
        }
    }

    #[test]
    fn a_new_relay_begins_at_the_segment_that_its_slot_keeps() {
        let begin = |kept: Option<u64>| {
            let (timeline, start) = beginning(&remote(SECOND, 0x512345), kept.map(Lsn));
            (timeline.0, start.0)
        };
        assert_eq!(begin(Some(0x2FFFF8)), (1, 0x200000));
        assert_eq!(begin(Some(0x300028)), (2, 0x300000));
        assert_eq!(begin(None), (2, 0x500000));
    }
}
