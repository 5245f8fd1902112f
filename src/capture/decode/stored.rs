//! The stored form of the decoder's [`State`]. A released version is frozen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use walrelay_values::Encoding;
use walrelay_wire::{Lsn, Oid, TimelineId, Timestamp};

use super::state::{Coverage, Gap, Point, State};
use crate::storage::changelog::{Mark, Stop};
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const STATE: Format<State> = Format {
    kind: "decoder",
    read: &[from_json::<StateV1, _>, from_json::<StateV2, _>],
    write: to_json::<StateV2, _>,
};

#[derive(Serialize, Deserialize)]
struct StateV1 {
    timeline: TimelineId,
    points: Vec<PointV1>,
    databases: Vec<(CoverageV1, MarkV1)>,
}

#[derive(Serialize, Deserialize)]
struct PointV1 {
    timeline: TimelineId,
    decoded: Lsn,
    restart: Lsn,
}

#[derive(Serialize, Deserialize)]
struct CoverageV1 {
    database: Oid,
    encoding: Encoding,
    from: Lsn,
    complete_from: Option<Lsn>,
    gaps: Vec<GapV1>,
}

#[derive(Serialize, Deserialize)]
struct GapV1 {
    from: Lsn,
    until: Option<Lsn>,
    stop: StopV1,
}

#[derive(Serialize, Deserialize)]
struct StopV1 {
    reason: String,
    remedy: String,
}

#[derive(Serialize, Deserialize)]
struct MarkV1 {
    segment: Lsn,
    offset: u64,
}

impl From<StateV1> for State {
    fn from(stored: StateV1) -> State {
        let point = |stored: PointV1| Point {
            timeline: stored.timeline,
            decoded: stored.decoded,
            restart: stored.restart,
        };
        let database = |(coverage, MarkV1 { segment, offset })| {
            (Coverage::from(coverage), Mark { segment, offset })
        };
        State {
            timeline: stored.timeline,
            points: stored.points.into_iter().map(point).collect(),
            databases: stored.databases.into_iter().map(database).collect(),
            oldest: BTreeMap::new(),
        }
    }
}

impl From<&State> for StateV1 {
    fn from(live: &State) -> StateV1 {
        let point = |live: &Point| PointV1 {
            timeline: live.timeline,
            decoded: live.decoded,
            restart: live.restart,
        };
        let database = |(coverage, mark): &(Coverage, Mark)| {
            let (segment, offset) = (mark.segment, mark.offset);
            (CoverageV1::from(coverage), MarkV1 { segment, offset })
        };
        StateV1 {
            timeline: live.timeline,
            points: live.points.iter().map(point).collect(),
            databases: live.databases.iter().map(database).collect(),
        }
    }
}

impl From<CoverageV1> for Coverage {
    fn from(stored: CoverageV1) -> Coverage {
        let gap = |stored: GapV1| Gap {
            from: stored.from,
            until: stored.until,
            stop: Stop {
                reason: stored.stop.reason,
                remedy: stored.stop.remedy,
            },
        };
        Coverage {
            database: stored.database,
            encoding: stored.encoding,
            from: stored.from,
            complete_from: stored.complete_from,
            gaps: stored.gaps.into_iter().map(gap).collect(),
            dated: None,
        }
    }
}

impl From<&Coverage> for CoverageV1 {
    fn from(live: &Coverage) -> CoverageV1 {
        let gap = |live: &Gap| GapV1 {
            from: live.from,
            until: live.until,
            stop: StopV1 {
                reason: live.stop.reason.clone(),
                remedy: live.stop.remedy.clone(),
            },
        };
        CoverageV1 {
            database: live.database,
            encoding: live.encoding,
            from: live.from,
            complete_from: live.complete_from,
            gaps: live.gaps.iter().map(gap).collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct StateV2 {
    #[serde(flatten)]
    v1: StateV1,
    oldest: Vec<(Oid, Lsn)>,
    #[serde(default)]
    dated: Vec<(Oid, Lsn, i64)>,
}

impl From<StateV2> for State {
    fn from(stored: StateV2) -> State {
        let mut state = State {
            oldest: stored.oldest.into_iter().collect(),
            ..stored.v1.into()
        };
        let dated = |(database, before, time)| (database, (before, Timestamp(time)));
        let dated = BTreeMap::from_iter(stored.dated.into_iter().map(dated));
        for (coverage, _) in &mut state.databases {
            coverage.dated = dated.get(&coverage.database).copied();
        }
        state
    }
}

impl From<&State> for StateV2 {
    fn from(live: &State) -> StateV2 {
        let dated = |(coverage, _): &(Coverage, Mark)| {
            (coverage.dated).map(|(before, time)| (coverage.database, before, time.0))
        };
        StateV2 {
            v1: live.into(),
            dated: live.databases.iter().filter_map(dated).collect(),
            oldest: live.oldest.clone().into_iter().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_version_1() {
        let state = STATE.pinned(
            "walrelay decoder 1 e4faf544",
            r#"{"timeline":2,"points":[{"timeline":1,"decoded":10486608,"restart":10486608},{"timeline":1,"decoded":10486752,"restart":10486752}],"databases":[[{"database":16384,"encoding":6,"from":10486608,"complete_from":10486752,"gaps":[]},{"segment":10486608,"offset":29}]]}"#,
        );
        let (first, second) = (Lsn(10486608), Lsn(10486752));
        assert_eq!(state.timeline, TimelineId(2));
        let points = state.points.iter().map(|p| (p.timeline.0, p.decoded));
        assert_eq!(points.collect::<Vec<_>>(), [(1, first), (1, second)]);
        let (coverage, mark) = &state.databases[0];
        assert_eq!(coverage.database, Oid(16384));
        assert_eq!(coverage.encoding, Encoding::UTF8);
        assert_eq!(
            (coverage.from, coverage.complete_from),
            (first, Some(second))
        );
        assert_eq!((mark.segment, mark.offset), (first, 29));
    }

    #[test]
    fn state_version_2() {
        let state = STATE.pinned_json(
            2,
            r#"{"timeline":1,"points":[{"timeline":1,"decoded":9,"restart":8}],"databases":[[{"database":5,"encoding":6,"from":1,"complete_from":2,"gaps":[]},{"segment":7,"offset":29}]],"oldest":[[5,4]],"dated":[[5,4,60]]}"#,
        );
        assert_eq!(state.databases[0].0.dated, Some((Lsn(4), Timestamp(60))));
        assert_eq!(state.databases[0].1.segment, Lsn(7));
        assert_eq!(state.oldest, [(Oid(5), Lsn(4))].into());
    }

    #[test]
    fn a_gap_in_version_1() {
        let state = STATE.pinned_json(
            1,
            r#"{"timeline":1,"points":[{"timeline":1,"decoded":9,"restart":8}],"databases":[[{"database":5,"encoding":0,"from":1,"complete_from":null,"gaps":[{"from":2,"until":3,"stop":{"reason":"why","remedy":"how"}}]},{"segment":1,"offset":29}]]}"#,
        );
        assert_eq!(state.points[0].restart, Lsn(8));
        let gap = &state.databases[0].0.gaps[0];
        assert_eq!((gap.from, gap.until), (Lsn(2), Some(Lsn(3))));
        assert_eq!((&*gap.stop.reason, &*gap.stop.remedy), ("why", "how"));
    }
}
